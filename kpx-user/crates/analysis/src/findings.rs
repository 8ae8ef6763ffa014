//! Names the causes of lost time. A cost is the wall time that the cure could save.
//!
//! ```text
//! detectors (kinds/*) -> candidates -> claim time -> thresholds -> words -> the costliest first
//! ```
//!
//! The thresholds keep noise out of a healthy run's report. If a run loses much, they are lowered
//! until the findings account for most of that.

mod advice;
mod candidate;
mod claims;
mod file_time;
mod inputs;
mod kinds;
mod load;
mod memory;
mod phrases;
mod preemption;
mod slow_code;

use self::candidate::Candidate;
use self::claims::UnclaimedTime;
pub use self::inputs::FindingInputs;
use crate::report::{Finding, FindingKind};
use crate::stats::total;

/// A larger loss of overall efficiency has to be accounted for.
const LARGE_LOSS: f64 = 0.15;
/// Ever smaller factors on the thresholds, each with the share of the loss that the findings must
/// have for it not to be needed. The smallest causes are named only to make a majority.
const LOWERINGS: [(f64, f64); 9] = [
    (0.8, 0.7),
    (0.65, 0.7),
    (0.5, 0.7),
    (0.4, 0.7),
    (0.33, 0.55),
    (0.25, 0.55),
    (0.18, 0.55),
    (0.12, 0.55),
    (0.05, 0.55),
];

#[derive(Default)]
pub struct Findings {
    /// The costliest first, but for one that leads.
    pub list: Vec<Finding>,
    pub warnings: Vec<String>,
    /// Whether some cost is a sum of samples, however exact the ranks' times are.
    pub is_sampled: bool,
}

pub fn find(inputs: &FindingInputs) -> Findings {
    let candidates = detect(inputs);
    let costs_s = account(&candidates, inputs);
    let found = candidates.into_iter().zip(costs_s);
    let mut found = Vec::from_iter(found.filter_map(|(it, cost_s)| Some((it, cost_s?))));
    fit_to_window(&mut found, inputs.report.elapsed_s);
    let mut findings = Findings::default();
    for (candidate, cost_s) in found {
        let description = (candidate.describe)();
        let has_gpu = inputs.report.job.gpu.is_some();
        findings.is_sampled |= candidate.is_sampled;
        findings.warnings.extend(description.warning);
        findings.list.push(Finding {
            kind: candidate.kind,
            cost_s,
            cost_at_most: candidate.is_bound || has_gpu,
            ranks: description.ranks,
            message: description.message,
            advice: match has_gpu && kinds::MAY_OVERLAP_A_GPU.contains(&candidate.kind) {
                true => advice::PROFILE_THE_GPU.to_owned(),
                false => (description.advice_for_more_ranks)
                    .filter(|_| inputs.has_cpus_for_more_ranks())
                    .unwrap_or(description.advice),
            },
            site: description.site,
            waiting_site: description.waiting_site,
            object: description.object,
            stage: None,
        });
    }
    findings
}

/// Sorts the findings. Causes on different ranks can overlap in time, but their cures together cannot
/// save more than the run, so each gets at most what those before it leave.
fn fit_to_window(found: &mut Vec<(Candidate, f64)>, window_s: f64) {
    let sort = |found: &mut [(Candidate, f64)]| {
        found.sort_by(|a, b| b.0.leads.cmp(&a.0.leads).then(b.1.total_cmp(&a.1)));
    };
    sort(found);
    let mut left_s = window_s;
    found.retain_mut(|(candidate, cost_s)| {
        if candidate.is_bound || candidate.has_own_samples {
            *cost_s = cost_s.min(window_s);
            return true;
        }
        let has_room = left_s > 0.0;
        *cost_s = cost_s.min(left_s);
        left_s -= *cost_s;
        has_room
    });
    sort(found);
}

fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let mut candidates: Vec<Candidate> = kinds::DETECTORS
        .iter()
        .flat_map(|detect| detect(inputs))
        .filter(|it| it.has_own_samples || inputs.window_s >= inputs.report.shortest_window_s())
        .collect();
    let with_gpu = inputs.report.job.gpu.map(|_| kinds::NORMAL_WITH_A_GPU);
    let replaced: Vec<FindingKind> = candidates
        .iter()
        .map(|it| it.replaces.as_slice())
        .chain(with_gpu)
        .flatten()
        .copied()
        .collect();
    candidates.retain(|it| !replaced.contains(&it.kind));
    candidates
}

/// Each candidate's cost, or `None` if it is no finding.
fn account(candidates: &[Candidate], inputs: &FindingInputs) -> Vec<Option<f64>> {
    let mut costs_s = claim(candidates, inputs, |it| it.least_share);
    let loss = inputs.report.efficiency.overall.map_or(0.0, |it| 1.0 - it);
    if loss <= LARGE_LOSS || inputs.report.job.gpu.is_some() {
        return costs_s;
    }
    for (factor, enough) in LOWERINGS {
        let lost = candidates.iter().zip(&costs_s).filter(|it| !it.0.is_work);
        if total(lost.filter_map(|it| *it.1)) >= enough * loss * inputs.mpi.run_s {
            break;
        }
        costs_s = claim(candidates, inputs, |it| it.lowered_share(factor));
    }
    costs_s
}

/// Of a watched job, whose samples are few: half the widest 95% interval of a thread's time in anything.
fn chance_s(inputs: &FindingInputs) -> f64 {
    let period_s =
        (inputs.report.job.watched.as_ref()).map_or(0.0, |_| inputs.report.samples.period_s);
    (inputs.window_s * period_s).sqrt()
}

/// The same, with these thresholds.
fn claim(
    candidates: &[Candidate],
    inputs: &FindingInputs,
    least_share: impl Fn(&Candidate) -> f64,
) -> Vec<Option<f64>> {
    let mut unclaimed = UnclaimedTime::new(inputs);
    let mut in_turn = Vec::from_iter(candidates.iter().enumerate());
    in_turn.sort_by_key(|(_, it)| it.cost.turn());
    let mut costs_s = vec![None; candidates.len()];
    for (place, candidate) in in_turn {
        let least_s = least_share(candidate) * inputs.window_s;
        let least_s = if candidate.leads {
            least_s
        } else {
            least_s.max(chance_s(inputs))
        };
        costs_s[place] = unclaimed.claim(&candidate.cost, least_s);
    }
    costs_s
}
