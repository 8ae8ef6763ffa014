//! The ranks take turns, so that they would wait even on an ideal network.

use kpx_records::wording::{self, ranks_text};

use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::{ContestedTime, Cost};
use crate::findings::inputs::{FindingInputs, distinct};
use crate::findings::phrases::about;
use crate::report::{FindingKind, Symptom};
use crate::waits::results::{Activity, RootCause};

pub const KIND: FindingKind = FindingKind {
    key: "serialization",
    title: "Serialization",
    sections: &["waits", "timeline", "calls"],
    symptom: Symptom::Wait,
};
/// A cause is named beside the largest if it has this share of its time.
const LEAST_NAMED: f64 = 0.5;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    Vec::from_iter(candidate(inputs))
}

fn is_the_programs(cause: &&RootCause) -> bool {
    !matches!(
        cause.rank_activity.activity,
        Activity::Mpi | Activity::Preempted | Activity::Tracing
    )
}

fn candidate<'a>(inputs: &'a FindingInputs) -> Option<Candidate<'a>> {
    let waits = &inputs.report.waits;
    let causes = waits.root_causes.as_ref()?.iter().filter(is_the_programs);
    let worst = causes.clone().next()?;
    let longest = waits.wait_sites.first()?;
    let wait_kind = longest.kind?;
    let describe = move || {
        let named = causes.filter(|cause| cause.time_s >= LEAST_NAMED * worst.time_s);
        let site = (worst.rank_activity.site.as_ref())
            .or(worst.mostly_in.as_ref())
            .or(worst.late_at.as_ref().map(|call| &call.site));
        Description {
            ranks: distinct(named.map(|cause| cause.rank_activity.rank)),
            message: format!(
                "The ranks take turns: {} waited {} while rank {} was {}. Most waiting is in {} ({}).",
                ranks_text(&worst.waiting_ranks),
                about(worst.time_s),
                worst.rank_activity.rank,
                worst.rank_activity.text(),
                wording::call_at(&longest.call, &longest.site),
                wait_kind.name(),
            ),
            advice: "Balance each step and not only the totals, send results as soon as they exist, or compute while waiting.".into(),
            site: site.cloned(),
            ..Description::default()
        }
    };
    let cost = Cost::UpTo(f64::INFINITY, &[ContestedTime::Serialization]);
    Some(Candidate::new(KIND, cost, NOTICEABLE, describe))
}
