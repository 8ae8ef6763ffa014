//! Threads stand still because their control group's CPU quota is spent.

use kpx_records::wording::{capitalised, ranks_text};

use super::{crowding, migration};
use crate::findings::candidate::{Candidate, Description};
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::findings::phrases::about;
use crate::findings::preemption::{self, CONTENTION, LEAST_RUNQUEUE_SHARE, runqueue_s};
use crate::report::{FindingKind, Symptom};

const KIND: FindingKind = FindingKind {
    key: "cpu_throttling",
    title: "The CPU quota",
    sections: &["system", "ranks"],
    symptom: Symptom::Preemption,
};

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let least_s = LEAST_RUNQUEUE_SHARE * inputs.window_s;
    let Some(affected) = inputs.ranks_reaching(least_s, throttled_s) else {
        return Vec::new();
    };
    let cost = preemption::cost(inputs, affected.most, 0.0);
    let describe = move || Description {
        message: format!(
            "{} stood still for {} because the control group's CPU quota was spent.",
            capitalised(&ranks_text(&affected.numbers)),
            about(affected.most)
        ),
        ranks: affected.numbers,
        advice:
            "Raise the container's or the job's CPU limit, or run no more threads than it allows."
                .into(),
        ..Description::default()
    };
    vec![Candidate::new(KIND, cost, 0.0, describe).replacing(&[
        CONTENTION,
        crowding::TOO_FEW_CPUS,
        migration::KIND,
    ])]
}

/// 0 unless the quota is behind most of the rank's waiting for a CPU.
fn throttled_s(rank: &RankInputs) -> f64 {
    let all = &rank.row.scheduler;
    if all.throttled_s > all.runqueue_s / 2.0 {
        runqueue_s(rank) * all.throttled_s / all.runqueue_s
    } else {
        0.0
    }
}
