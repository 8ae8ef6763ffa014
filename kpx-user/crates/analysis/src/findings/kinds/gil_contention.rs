//! Threads of Python take turns, as only the one with the GIL runs.

use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::Cost;
use crate::findings::inputs::FindingInputs;
use crate::findings::phrases::{about, inside};
use crate::locks::Lock;
use crate::report::{FindingKind, Symptom};

pub const KIND: FindingKind = FindingKind {
    key: "gil_contention",
    title: "Waiting for the GIL",
    sections: &["locks", "flames"],
    symptom: Symptom::Blocking,
};

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let candidate = |lock: &'a Lock| {
        let lacks_cpus = inputs
            .ranks
            .iter()
            .any(|it| it.totals.workers.len() > it.totals.host.cpus());
        Candidate::new(KIND, Cost::measured(lock.cost_s), NOTICEABLE, || {
            describe(lock)
        })
        .bound_if(lacks_cpus)
    };
    (inputs
        .report
        .locks
        .iter()
        .filter(|it| it.is_gil())
        .map(candidate))
    .collect()
}

fn describe(lock: &Lock) -> Description {
    let holding = lock.releasers.first().and_then(|it| it.site.as_ref());
    let site = holding.or(lock.waiters.first().and_then(|it| it.stack.first()));
    Description {
        ranks: lock.ranks.clone(),
        message: format!(
            "Only one thread at a time runs Python, so threads waited {} for the GIL{}.",
            about(lock.wait_s),
            holding.map_or_else(|| inside(site), |it| format!(", which was held{}", inside(Some(it))))
        ),
        advice: "Use processes in place of threads, or move that work into NumPy or compiled code that releases the GIL.".into(),
        site: site.cloned(),
        ..Description::default()
    }
}
