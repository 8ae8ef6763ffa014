//! A watched job has stopped making progress.

use kpx_records::wording::{call_at, capitalised, ranks_text, seconds, site};

use super::{blocked, lock_contention};
use crate::deadlock::RankWaitState;
use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::{ContestedTime, Cost};
use crate::findings::inputs::FindingInputs;
use crate::report::{FindingKind, JobState, Symptom};
use crate::stall::Stall;

const KIND: FindingKind = FindingKind {
    key: "stuck",
    title: "No progress",
    sections: &["stall", "calls"],
    symptom: Symptom::Call,
};
/// Of the ranks, so many are spelled out.
const MOST_NAMED: usize = 2;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let job = inputs.report.job.watched.as_ref();
    let Some((stall, state)) = job.and_then(|it| Some((it.stall.as_ref()?, it.state))) else {
        return Vec::new();
    };
    let time_s = stall.duration_s.min(inputs.window_s);
    let cost = Cost::Measured {
        time_s,
        overlaps_s: vec![(ContestedTime::Transfer, time_s)],
    };
    let candidate = Candidate::new(KIND, cost, 0.0, move || {
        describe(stall, state == JobState::Stuck)
    });
    // Threads that wait outside MPI are in no pool, and would be named twice.
    let is_in_mpi = stall.answer.ranks.iter().all(|it| it.seen.call.is_some());
    let replaced = if is_in_mpi {
        &[][..]
    } else {
        &[blocked::KIND, lock_contention::KIND]
    };
    vec![Candidate {
        leads: true,
        ..candidate.replacing(replaced)
    }]
}

fn describe(
    Stall {
        answer, duration_s, ..
    }: &Stall,
    is_still: bool,
) -> Description {
    let is_deadlock = answer.deadlock == Some(true);
    let held = Vec::from_iter(
        answer
            .ranks
            .iter()
            .filter(|it| it.deadlocked || !is_deadlock),
    );
    let ranks = Vec::from_iter(held.iter().map(|it| it.seen.rank));
    let in_cycle = |it: &&&RankWaitState| {
        answer
            .cycles
            .first()
            .is_none_or(|cycle| cycle.contains(&it.seen.rank))
    };
    let places = Vec::from_iter(
        held.iter()
            .filter(in_cycle)
            .take(MOST_NAMED)
            .map(|it| place(it)),
    );
    let what = if is_deadlock {
        "A deadlock has lasted"
    } else {
        "All ranks have only waited for"
    };
    let end_it = match (is_still, is_deadlock) {
        (true, true) => "End the job, which cannot go on. ",
        (true, false) => "End the job, unless one transfer can take so long. ",
        (false, _) => "",
    };
    Description {
        message: format!(
            "{what} {}. {}.",
            seconds(*duration_s),
            capitalised(&places.join("; "))
        ),
        advice: format!("{end_it}--details shows where each one stood, and for whom it waited."),
        site: held
            .iter()
            .find(in_cycle)
            .and_then(|it| it.seen.site.clone()),
        ranks,
        ..Description::default()
    }
}

fn place(
    RankWaitState {
        seen, waits_for, ..
    }: &RankWaitState,
) -> String {
    let who = match seen.threads.is_empty() {
        true => format!("rank {}", seen.rank),
        false => format!("process {}", seen.pid),
    };
    let whom = waits_for
        .as_ref()
        .filter(|it| !it.is_empty())
        .map(|it| format!(" for {}", ranks_text(it)));
    let at = match (&seen.call, &seen.site) {
        (Some(call), Some(at)) => format!(" in {}", call_at(call, at)),
        (Some(call), None) => format!(" in {call}"),
        (None, Some(at)) => format!(" in {}", site(at)),
        (None, None) => String::new(),
    };
    format!("{who} waits{}{at}", whom.unwrap_or_default())
}
