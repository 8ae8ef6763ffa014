//! The view by host, and what a run on several hosts lacks.

use std::collections::BTreeMap;

use kpx_records::wording::{self, plain};
use serde::Serialize;

use crate::fold::{AnalysisState, HostTotals};
use crate::overhead::host_overhead;
use crate::ranks::{RankTotals, by_host};
use crate::time::{Times, seconds};
use crate::window::Window;

const MOST_NAMED: usize = 8;

#[derive(Serialize)]
pub struct Host {
    pub name: String,
    pub ranks: Vec<u32>,
    pub complete: bool,
    /// The mean over its ranks; `None` without any.
    pub time_s: Option<Times>,
    pub overhead: Option<f64>,
    /// Against the first host's clock.
    pub clock_error_s: Option<f64>,
    pub clock_drift_ppm: Option<f64>,
    #[serde(skip)]
    pub(crate) speed: f64,
}

/// `working_times` are in the order of `totals`.
pub fn host_rows(
    analysis: &AnalysisState,
    totals: &[RankTotals],
    working_times: &[Times],
    window: Window,
) -> Vec<Host> {
    let places = by_host(totals);
    let traced = analysis.hosts.iter().enumerate().map(|(index, host)| {
        let places = places.get(&index).map_or(&[][..], Vec::as_slice);
        let times: Vec<Times> = places.iter().map(|&it| working_times[it]).collect();
        Host {
            name: host.name().to_owned(),
            ranks: places.iter().map(|&it| totals[it].number).collect(),
            complete: host.is_complete(),
            time_s: (!times.is_empty()).then(|| Times::mean(&times)),
            overhead: (!times.is_empty()).then(|| {
                host_overhead(host, places.iter().map(|&it| &totals[it]), window).estimated
            }),
            clock_error_s: Some(seconds(host.clock.error_ns)),
            clock_drift_ppm: host.clock.drift_ppm,
            speed: host
                .header
                .host
                .as_ref()
                .map_or(0.0, |it| it.dependent_flops),
        }
    });
    let lost = analysis
        .lost_hosts
        .iter()
        .filter(|(name, _)| analysis.hosts.iter().all(|it| it.name() != name));
    let lost = lost.map(|(name, _)| Host {
        name: name.clone(),
        ranks: Vec::new(),
        complete: false,
        time_s: None,
        overhead: None,
        clock_error_s: None,
        clock_drift_ppm: None,
        speed: 0.0,
    });
    traced.chain(lost).collect()
}

/// A watched job's recordings are open while it runs, and have gaps between its steps.
fn watched_host_warnings(analysis: &AnalysisState) -> Option<String> {
    let cut = analysis
        .hosts
        .iter()
        .filter(|it| !it.progress.job_has_ended);
    let names = Vec::from_iter(cut.map(HostTotals::name));
    let why = "as the service stopped, its disk was full, or the job opted out";
    (!names.is_empty() && !analysis.is_running()).then(|| {
        format!(
            "the recording of {} stops before the job's end, {why}",
            names_text(&names)
        )
    })
}

pub fn host_warnings(analysis: &AnalysisState) -> Vec<String> {
    if analysis.is_watched() {
        return Vec::from_iter(watched_host_warnings(analysis));
    }
    let mut by_reason = BTreeMap::<String, Vec<&str>>::new();
    for (name, reason) in &analysis.lost_hosts {
        by_reason
            .entry(format!("failed: {reason}"))
            .or_default()
            .push(name);
    }
    for (place, host) in analysis.hosts.iter().enumerate() {
        let covered = wording::seconds(seconds(
            host.progress.time_ns.saturating_sub(host.header.start_ns),
        ));
        let missing_ns = analysis.selection.gaps.missing_ns(place);
        let reason = if host.is_complete() && missing_ns == 0 {
            continue;
        } else if host.is_complete() {
            let missing = wording::seconds(seconds(missing_ns));
            format!("had no probes for {missing} in which other hosts had theirs")
        } else if analysis.hosts.len() == 1 && analysis.lost_hosts.is_empty() {
            return vec![format!(
                "the recording is torn: this report covers its first {covered}"
            )];
        } else {
            format!("has a recording that is torn after {covered}")
        };
        let effect = if analysis.is_left_out(place) {
            ", so its ranks are left out; report on its file alone to see them"
        } else {
            ""
        };
        let names = by_reason.entry(reason + effect).or_default();
        names.push(host.name());
    }
    by_reason
        .iter()
        .map(|(reason, names)| format!("{} {reason}", names_text(names)))
        .collect()
}

pub fn names_text(names: &[&str]) -> String {
    let shown: Vec<String> = names.iter().take(MOST_NAMED).map(|it| plain(it)).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
