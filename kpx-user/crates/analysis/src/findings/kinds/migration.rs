//! The scheduler moves threads between CPUs while they run.

use kpx_records::wording::{capitalised, count, ranks_text};

use crate::findings::advice;
use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::Cost;
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::report::{FindingKind, Symptom};
use crate::thread_totals::ThreadCounter;

pub const KIND: FindingKind = FindingKind {
    key: "migration",
    title: "Migration",
    sections: &["system", "ranks"],
    symptom: Symptom::Preemption,
};
const LEAST_MIGRATIONS_PER_S: f64 = 20.0;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let least = LEAST_MIGRATIONS_PER_S * inputs.window_s.max(1.0);
    let moves =
        |rank: &RankInputs| rank.worst_thread(|it| it.counter(ThreadCounter::ForcedMigrations));
    let Some(affected) = inputs.ranks_reaching(least, moves) else {
        return Vec::new();
    };
    let cost_s = affected
        .worst
        .worst_thread(|it| it.counter(ThreadCounter::MigratingNs))
        / 1e9;
    let describe = move || Description {
        message: format!(
            "{} moved between CPUs {} times while running; the cost leaves out the caches that go cold.",
            capitalised(&ranks_text(&affected.numbers)),
            count(affected.most as u64)
        ),
        ranks: affected.numbers,
        advice: advice::bind(inputs, affected.worst.totals),
        ..Description::default()
    };
    vec![Candidate::new(KIND, Cost::measured(cost_s), 0.0, describe)]
}
