//! One rank prepares the run while the others wait, in a mix of ways that no other kind explains.

use kpx_records::wording::seconds;

use super::load_imbalance::{self, Imbalance};
use super::{blocked, file_work};
use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::{ContestedTime, Cost};
use crate::findings::inputs::FindingInputs;
use crate::findings::phrases::others_wait_at;
use crate::report::{FindingKind, Symptom};
use crate::stages::LoneStart;
use crate::stats::mean;

pub const KIND: FindingKind = FindingKind {
    key: "serial_start_up",
    title: "Serial start-up",
    sections: &["waits", "timeline", "ranks"],
    symptom: Symptom::Wait,
};
const LEAST_SHARE: f64 = 0.05;
/// With this share of the time, an imbalance or blocking is the better explanation.
const EXPLAINED: f64 = 0.5;
/// The time that kpx took is told from this share of the wait.
const LEAST_MENTIONED: f64 = 0.1;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    Vec::from_iter(candidate(inputs))
}

fn candidate<'a>(inputs: &'a FindingInputs) -> Option<Candidate<'a>> {
    let start = inputs.report.stages.lone_start()?;
    let (lone, others): (Vec<_>, Vec<_>) =
        (inputs.ranks.iter()).partition(|it| it.row.rank == start.rank);
    let load = &lone.first()?.load;
    let more_work_s = (load.work_s - mean(others.iter().map(|it| it.load.work_s))).max(0.0);
    if start.own_s < LEAST_SHARE * inputs.window_s
        || more_work_s.max(start.blocked_s) >= EXPLAINED * start.own_s
    {
        return None;
    }
    let mut replaces = Vec::new();
    if start.blocked_s >= EXPLAINED * inputs.most(|it| it.blocked_s) {
        replaces.extend([blocked::KIND, file_work::KIND]);
    }
    if (Imbalance::new(inputs).slow.iter()).all(|it| it.row.rank == start.rank) {
        replaces.push(load_imbalance::KIND);
    }
    // What the whole run's totals do not show of it passes for taking turns.
    let in_turn_s = start.own_s - more_work_s - start.blocked_s;
    let cost = Cost::Measured {
        time_s: start.own_s,
        overlaps_s: vec![(ContestedTime::Serialization, in_turn_s)],
    };
    let candidate = Candidate::new(KIND, cost, 0.0, move || describe(inputs, &start));
    Some(candidate.replacing(&replaces).bound_if(true))
}

fn describe(inputs: &FindingInputs, start: &LoneStart) -> Description {
    // Sites have the whole run's waiting, so only one with about as much can be start-up's.
    let all_s = start.waited_s * (inputs.ranks.len() - 1) as f64;
    let waited_at = (inputs.report.waits)
        .longest_wait_for(|it| it.rank == start.rank)
        .filter(|it| (0.5 * all_s..1.5 * all_s).contains(&it.time.waiting_s));
    let causes = waited_at.iter().flat_map(|it| &it.causes);
    let site = (causes.map(|it| &it.rank_activity))
        .filter(|it| it.rank == start.rank)
        .find_map(|it| it.site.clone());
    let mostly =
        (site.as_ref()).map(|it| format!(", most of all in {}", kpx_records::wording::site(it)));
    let tracing = (start.tracing_s >= LEAST_MENTIONED * start.waited_s).then(|| {
        format!(
            " The ~{} for which kpx held it up are not counted.",
            seconds(start.tracing_s)
        )
    });
    Description {
        ranks: vec![start.rank],
        message: format!(
            "Rank {} works alone for ~{}{}{}.{}",
            start.rank,
            seconds(start.own_s),
            mostly.unwrap_or_default(),
            waited_at.map(others_wait_at).unwrap_or_default(),
            tracing.unwrap_or_default()
        ),
        advice:
            "If runs are this short, shorten what that rank does first, or let all ranks share it."
                .into(),
        site,
        ..Description::default()
    }
}
