//! Even the busiest rank spends much time in MPI, which no other finding explains.

use kpx_records::site::Site;
use kpx_records::wording;

use super::tcp_within_host::socket_times_s;
use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::{Cost, MPI};
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::findings::phrases::{about, about_share};
use crate::findings::preemption::queued_in_mpi_s;
use crate::report::{CallSite, FindingKind, Symptom};
use crate::stats::{ranked, ratio, total};

pub const KIND: FindingKind = FindingKind {
    key: "communication",
    title: "Communication",
    sections: &["waits", "timeline", "calls"],
    symptom: Symptom::Wait,
};
/// Less is the normal price of running in parallel.
const LEAST_SHARE: f64 = 0.2;
/// Of the rank's time in MPI: one call site with less explains little, and less polling is not told.
const LEAST_TELLING: f64 = 1.0 / 3.0;
const LEAST_POLLING: f64 = 0.05;
const MOST_CALLS: usize = 3;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let own_s = |(rank, socket_s): (&RankInputs, f64)| {
        rank.load.times.mpi - queued_in_mpi_s(rank) - socket_s
    };
    let ranks = inputs.ranks.iter().zip(socket_times_s(inputs));
    let least = ranks
        .map(|it| (it.0, own_s(it)))
        .min_by(|a, b| a.1.total_cmp(&b.1));
    let Some((busiest, least_s)) = least else {
        return Vec::new();
    };
    let cost = Cost::UpTo(least_s, MPI);
    if total(busiest.row.call_sites.iter().map(|it| it.totals.time_s)) < LEAST_TELLING * least_s {
        let describe = move || in_unseen_calls(busiest.row.rank, least_s);
        return vec![Candidate::new(KIND, cost, LEAST_SHARE, describe)];
    }
    // The other ranks' costliest call may be where they wait for this one. Polling is its own finding.
    let sites = busiest
        .call_sites()
        .map(|(site, losses)| (site, site.totals.time_s - losses.polling_s));
    let Some((costliest, costliest_s)) = sites.max_by(|a, b| a.1.total_cmp(&b.1)) else {
        return Vec::new();
    };
    let describe = move || {
        let calls = busiest
            .call_sites()
            .map(|(site, losses)| (&site.call, site.totals.time_s - losses.polling_s));
        let calls = ranked(calls);
        let all_s = total(calls.iter().map(|it| it.1));
        let share = |time_s| about_share(ratio(time_s, all_s));
        let place = match costliest_s >= LEAST_TELLING * all_s {
            true => format!(
                "{} of it in {}",
                share(costliest_s),
                wording::call_at(&costliest.call, &costliest.site)
            ),
            false => {
                let largest = calls.iter().take(MOST_CALLS);
                let largest =
                    Vec::from_iter(largest.map(|it| format!("{} in {}", share(it.1), it.0)));
                format!("at many places: {}", largest.join(", "))
            }
        };
        let polling_s = total(busiest.call_sites().map(|it| it.1.polling_s)).min(least_s);
        let time = match polling_s >= LEAST_POLLING * least_s {
            true => format!(
                "{} in MPI besides {} of polling",
                about(least_s - polling_s),
                about(polling_s)
            ),
            false => format!("{} in MPI", about(least_s)),
        };
        let is_there = |it: &&CallSite| (&it.call, &it.site) == (&costliest.call, &costliest.site);
        Description {
            ranks: inputs
                .report
                .call_sites
                .iter()
                .find(is_there)
                .unwrap_or(costliest)
                .ranks
                .clone(),
            message: format!(
                "Even rank {}, the busiest, spends {time}, {place}.",
                busiest.row.rank
            ),
            advice: match costliest.call.starts_with("MPI_File_") {
                true => "Read and write less often and in larger pieces, with the collective calls.",
                false => "Communicate less often, overlap it with computing, or give each rank more work.",
            }
            .into(),
            site: Some(Site::clone(&costliest.site)),
            ..Description::default()
        }
    };
    vec![Candidate::new(KIND, cost, LEAST_SHARE, describe)]
}

/// A call that was under way at the attach has time in MPI, but no site.
fn in_unseen_calls(rank: u32, time_s: f64) -> Description {
    Description {
        ranks: vec![rank],
        message: format!(
            "Even rank {rank}, the busiest, spends {} in MPI, mostly in calls whose start was not seen.",
            about(time_s)
        ),
        advice: "If the job hangs, kpx-trace stuck says who waits for whom.".into(),
        ..Description::default()
    }
}
