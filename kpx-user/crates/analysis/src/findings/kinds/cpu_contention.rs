//! Other processes, or the job's own threads, take the CPUs that the job wants.

use kpx_records::preemption::Holder;
use kpx_records::wording::{capitalised, plain, ranks_text};

use super::crowding::{self, Crowd};
use super::migration;
use crate::findings::advice;
use crate::findings::candidate::{Candidate, Description, WHEN_NEEDED};
use crate::findings::claims::Cost;
use crate::findings::inputs::{AffectedRanks, FindingInputs, RankInputs, distinct};
use crate::findings::phrases::about;
use crate::findings::preemption::{
    self, CONTENTION, LEAST_RUNQUEUE_SHARE, preempted_on_path, queued_in_mpi_s, runqueue_s,
};
use crate::stats::{max, total};
use crate::time::Times;

/// For contention that only the critical path shows.
const LEAST_SHARE_ON_PATH: f64 = 0.05;
/// For contention among the job's own threads.
const LEAST_OWN_SHARE: f64 = 0.04;
/// For contention from other processes, which may strike only ranks that wait anyway.
const LEAST_FOREIGN_SHARE: f64 = 0.01;
/// A rank is named beside the worst, and a process alone, with this share of the time.
const LEAST_NAMED: f64 = 0.5;
const CHECK_BINDING: &str = "Check the job's CPU binding, and what else runs on its cores.";

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let crowds = crowding::crowds(inputs);
    let crowded = crowding::candidates(inputs, &crowds);
    if !crowded.is_empty() {
        return crowded;
    }
    let crowd = crowds.into_iter().next();
    Vec::from_iter(
        match inputs.ranks_reaching(LEAST_RUNQUEUE_SHARE * inputs.window_s, runqueue_s) {
            Some(affected) => Some(in_totals(inputs, affected, crowd)),
            None => on_critical_path(inputs).or_else(|| slight(inputs)),
        },
    )
}

fn in_totals<'a>(
    inputs: &'a FindingInputs,
    affected: AffectedRanks<'a>,
    crowd: Option<Crowd<'a>>,
) -> Candidate<'a> {
    let preemptor = affected.worst.row.scheduler.preempted_by.first();
    let (cost, least_share) = match preemptor.is_some_and(|it| it.own) {
        // Ranks that only spin for the busiest may queue for long, but no cure shortens its work.
        true => {
            let spare_s = inputs.mpi.run_s - most_s(inputs, Times::undisturbed);
            (
                preemption::cost(inputs, affected.most.min(spare_s), 0.0),
                LEAST_OWN_SHARE,
            )
        }
        false => {
            // What every rank loses inside MPI is no waiting for another.
            let in_mpi_s = inputs.ranks.iter().map(queued_in_mpi_s).reduce(f64::min);
            let cost = preemption::cost(inputs, delay_s(inputs), in_mpi_s.unwrap_or(0.0));
            (cost, LEAST_FOREIGN_SHARE)
        }
    };
    Candidate::new(CONTENTION, cost, least_share, move || {
        describe(inputs, affected, crowd)
    })
    .replacing(&[migration::KIND])
}

fn slight<'a>(inputs: &'a FindingInputs) -> Option<Candidate<'a>> {
    let affected = inputs.worst_ranks(|it| runqueue_s(it) - maybe_for_tracer_s(it))?;
    let cost = Cost::measured(delay_s(inputs) - max(inputs.ranks.iter().map(maybe_for_tracer_s)));
    Some(Candidate::new(CONTENTION, cost, WHEN_NEEDED, move || {
        describe(inputs, affected, None)
    }))
}

/// A thread that wakes while kpx has its CPU queues behind no known process. In a rank that kpx
/// is known to have delayed as much, such time is not put down to the job or to its host.
fn maybe_for_tracer_s(rank: &RankInputs) -> f64 {
    rank.worst_thread(|thread| {
        let queued = thread.off_cpu.queued_s.iter();
        let unknown = queued.filter(|it| it.0.kind == Holder::Unknown);
        total(unknown.map(|it| *it.1)).min(thread.tracing_s())
    })
}

/// A thread that would only have waited for the others meanwhile has lost nothing.
fn delay_s(inputs: &FindingInputs) -> f64 {
    most_s(inputs, Times::useful) - most_s(inputs, Times::undisturbed)
}

fn most_s(inputs: &FindingInputs, part: fn(&Times) -> f64) -> f64 {
    let threads = inputs.ranks.iter().flat_map(|rank| &rank.row.workers);
    max(threads.map(part))
}

fn describe(inputs: &FindingInputs, affected: AffectedRanks, crowd: Option<Crowd>) -> Description {
    let AffectedRanks {
        numbers: ranks,
        worst,
        most: lost_s,
    } = affected;
    let up_to = if ranks.len() == 1 { "" } else { "up to " };
    let amount = |time_s: f64| format!("{up_to}{}", about(time_s.min(inputs.window_s)));
    let (what, advice) = match worst.row.scheduler.preempted_by.first() {
        Some(preemptor) if preemptor.own => {
            let (why, advice) = match crowd {
                Some(it) => (format!(": {}", it.counts(inputs)), it.advice(inputs)),
                None => (String::new(), advice::bind(inputs, worst.totals)),
            };
            let lost = amount(lost_s);
            (
                format!("lost {lost} to the job's own ranks or threads{why}"),
                advice,
            )
        }
        Some(preemptor) => {
            let taken_s = worst.worst_thread(|thread| {
                let queued = thread.off_cpu.queued_s.iter();
                total(
                    queued
                        .filter(|it| it.0.name == preemptor.name)
                        .map(|it| *it.1),
                )
            });
            let (taken, name) = (amount(taken_s), plain(&preemptor.name));
            let what = match taken_s >= LEAST_NAMED * lost_s {
                true => format!("lost {taken} to \"{name}\""),
                false => format!(
                    "waited {} for a CPU, {taken} of it behind \"{name}\"",
                    amount(lost_s)
                ),
            };
            let others = worst.row.scheduler.preempted_by.iter().filter(|it| !it.own);
            match total(others.map(|it| it.time_s)) >= LEAST_NAMED * lost_s {
                true => (what, advice::move_other_process(inputs)),
                false => (what, CHECK_BINDING.into()),
            }
        }
        None => (
            format!("waited {} for a CPU", amount(lost_s)),
            CHECK_BINDING.into(),
        ),
    };
    Description {
        message: format!("{} {what}.", capitalised(&ranks_text(&ranks))),
        ranks,
        advice,
        ..Description::default()
    }
}

fn on_critical_path<'a>(inputs: &'a FindingInputs) -> Option<Candidate<'a>> {
    let parts = preempted_on_path(inputs);
    let worst = *parts.first()?;
    if total(parts.iter().map(|it| it.time_s)) < LEAST_RUNQUEUE_SHARE * inputs.window_s {
        return None;
    }
    let describe = move || {
        let named = parts
            .iter()
            .filter(|it| it.time_s >= LEAST_NAMED * worst.time_s);
        Description {
            ranks: distinct(named.map(|part| part.rank_activity.rank)),
            message: format!(
                "Rank {} was {} for {} while the others depended on it.",
                worst.rank_activity.rank,
                worst.rank_activity.text(),
                about(worst.time_s)
            ),
            advice: match &worst.rank_activity.process {
                Some(name) => match inputs.ranks.iter().find(|it| it.row.name == *name) {
                    Some(own) => advice::bind(inputs, own.totals),
                    None => advice::move_other_process(inputs),
                },
                None => CHECK_BINDING.into(),
            },
            ..Description::default()
        }
    };
    Some(Candidate::new(
        CONTENTION,
        preemption::cost(inputs, 0.0, 0.0),
        LEAST_SHARE_ON_PATH,
        describe,
    ))
}
