//! A recorded run that can be timed on any target.
//!
//! Where calls were seen in windows only, the time between two windows is taken to go on with the
//! loops at their edges. It slows down as those loops do in all the windows together.

use std::collections::BTreeMap;

use kpx_records::Host;

use super::caveats::NOTABLE;
use super::simulator::{self, SimResult, StepMarks};
use super::target::{PlatformOverrides, RecordedSystem, RelativeSpeed, TargetSystem};
use super::variation::variation;
use crate::AnalysisState;
use crate::call_patterns::sequence::CallSequence;
use crate::observers::ReplayObservers;
use crate::platform::Platform;
use crate::ranks::ranks;
use crate::replay_trace::{Burst, ReplayTrace, TraceStep};
use crate::report::{Rank, Report};
use crate::report_builder::build_report;
use crate::stats::{mean, ratio};
use crate::time::seconds;
use crate::waits::results::WaitKind;

/// Of a run that computes less, samples say too little about how much work it did unseen.
const LEAST_COMPUTING: f64 = 0.3;

pub struct RecordedRun {
    pub report: Report,
    pub trace: ReplayTrace,
    pub host: Host,
    /// The share of the recorded computing that is not the cost of sampling.
    pub untraced: f64,
    /// The share of the window that is in the trace.
    pub coverage: f64,
    pub extrapolation: Extrapolation,
    /// Of the busiest rank that makes no call at all.
    without_calls: Burst,
    /// The mean rank's time outside MPI, as far as it is in the trace.
    bursts_s: [f64; 3],
    /// How much the speed of computing varies within the run, as a share.
    pub variation: f64,
    call_names: Vec<String>,
}

/// The time outside the trace.
#[derive(Default)]
pub struct Extrapolation {
    marks: StepMarks,
    /// By pair of marks: how many times it is simulated again.
    repeats: Vec<f64>,
    /// The same for the whole trace, for the time beside which there is no loop.
    whole_repeats: f64,
    /// By how much the samples of the unseen time disagree with the windows, as a factor.
    pub disagreement: f64,
    /// The share that loops stand for.
    pub in_loops: f64,
}

pub struct RunTiming {
    pub time_s: f64,
    pub deadlocks: u64,
}

fn computing_s(steps: &[TraceStep]) -> f64 {
    steps.iter().map(|it| it.before.time_s(1.0, 1.0)).sum()
}

fn outside_mpi(rank: &Rank) -> Burst {
    let time = rank.time_s.as_process();
    Burst {
        compute_s: time.compute as f32,
        idle_s: (time.useful() - time.compute - time.preempted) as f32,
        preempted_s: time.preempted as f32,
    }
}

fn mean_bursts_s(trace: &ReplayTrace) -> [f64; 3] {
    let leaders = Vec::from_iter(
        trace
            .threads
            .iter()
            .filter(|it| it.leads && !it.spans.is_empty()),
    );
    let bursts = leaders.iter().flat_map(|it| {
        it.steps
            .iter()
            .map(|it| it.before)
            .chain(it.spans.iter().map(|it| it.tail))
    });
    let add = |sum: [f64; 3], it: Burst| {
        [
            sum[0] + f64::from(it.compute_s),
            sum[1] + f64::from(it.idle_s),
            sum[2] + f64::from(it.preempted_s),
        ]
    };
    bursts
        .fold([0.0; 3], add)
        .map(|it| it / leaders.len().max(1) as f64)
}

impl RecordedRun {
    /// An analysis that keeps what `new` needs.
    pub fn empty_analysis() -> AnalysisState {
        AnalysisState {
            observers: ReplayObservers::for_prediction(),
            ..AnalysisState::default()
        }
    }

    pub fn new(mut analysis: AnalysisState) -> Self {
        let (totals, window) = ranks(&analysis);
        let places = totals
            .iter()
            .zip(0..)
            .map(|(rank, place)| (rank.process.record.id, place));
        let places: rustc_hash::FxHashMap<u32, u32> = places.collect();
        analysis.waits.finish(&mut analysis.observers);
        let builder = analysis.observers.trace.take().unwrap_or_default();
        let trace = builder.close(&analysis.waits, window, |id| {
            places.get(&id).copied().unwrap_or(u32::MAX)
        });
        let report = build_report(&analysis);
        let seen_s: f64 = trace
            .spans
            .iter()
            .map(|span| seconds(span.end - span.start))
            .sum();
        let mut has_calls = vec![false; report.ranks.len()];
        for thread_trace in trace.threads.iter().filter(|it| !it.spans.is_empty()) {
            has_calls
                .get_mut(thread_trace.rank as usize)
                .into_iter()
                .for_each(|it| *it = true);
        }
        let without_calls = report.ranks.iter().zip(has_calls).filter(|it| !it.1);
        let mut run = Self {
            host: analysis
                .hosts
                .first()
                .and_then(|it| it.header.host.clone())
                .unwrap_or_default(),
            untraced: (1.0 - report.overhead.sampling - report.overhead.scheduler).clamp(0.5, 1.0),
            coverage: window.share(seen_s).min(1.0),
            extrapolation: Extrapolation::default(),
            without_calls: (without_calls.map(|it| outside_mpi(it.0)))
                .max_by(|a, b| a.time_s(1.0, 1.0).total_cmp(&b.time_s(1.0, 1.0)))
                .unwrap_or_default(),
            bursts_s: mean_bursts_s(&trace),
            variation: variation(&trace),
            call_names: analysis.header.call_names.clone(),
            report,
            trace,
        };
        let sequence = (analysis.observers.patterns.sequences)
            .clearest(|thread| run.trace.threads[thread as usize].rank);
        if let Some(sequence) = sequence.filter(|_| run.coverage < 1.0) {
            run.extrapolation = run.extrapolate(sequence, &sequence.unseen_s(window), seen_s);
        }
        run
    }

    fn extrapolate(&self, sequence: &CallSequence, loops_s: &[f64], seen_s: f64) -> Extrapolation {
        let (thread_trace, overhead) = (
            &self.trace.threads[sequence.thread as usize],
            &self.report.overhead,
        );
        let places = |steps: &std::ops::Range<u32>| steps.start as usize..steps.end as usize;
        let is_kept = |it: &&_| places(it).end <= thread_trace.steps.len();
        let runs: Vec<_> = sequence
            .runs
            .iter()
            .filter(|it| is_kept(&&it.steps))
            .collect();
        let mut kept_s = vec![0.0; loops_s.len()];
        runs.iter().for_each(|it| kept_s[it.loop_index] += it.own_s);
        let unseen_s = (self.report.elapsed_s - seen_s).max(0.0);
        let in_loops_s: f64 = loops_s
            .iter()
            .zip(&kept_s)
            .filter(|it| *it.1 > 0.0)
            .map(|it| it.0)
            .sum();
        let own_s =
            (seen_s - thread_trace.steps.len() as f64 * overhead.call_cost_s).max(seen_s / 8.0);
        let mut extrapolation = Extrapolation {
            marks: StepMarks {
                thread: sequence.thread as usize,
                steps: runs
                    .iter()
                    .flat_map(|it| [it.steps.start as usize, it.steps.end as usize])
                    .collect(),
                wants_sites: false,
            },
            repeats: runs
                .iter()
                .map(|it| ratio(loops_s[it.loop_index], kept_s[it.loop_index]))
                .collect(),
            whole_repeats: ratio((unseen_s - in_loops_s).max(0.0), own_s),
            disagreement: 1.0,
            in_loops: ratio(in_loops_s, unseen_s).min(1.0),
        };
        // Probes slow a window down by an amount that is only estimated, but samples count all computing.
        let computed_s = computing_s(&thread_trace.steps)
            + thread_trace
                .spans
                .iter()
                .map(|it| it.tail.time_s(1.0, 1.0))
                .sum::<f64>();
        let repeated = runs.iter().zip(&extrapolation.repeats);
        let expected_s = extrapolation.whole_repeats * computed_s
            + repeated
                .map(|(it, count)| count * computing_s(&thread_trace.steps[places(&it.steps)]))
                .sum::<f64>();
        let useful_s = (self.report.ranks.get(thread_trace.rank as usize))
            .map_or(0.0, |it| it.time_s.as_process().useful());
        let sampled_s = useful_s / self.untraced - computed_s;
        if expected_s > 0.0 && sampled_s >= LEAST_COMPUTING * unseen_s && self.coverage < 0.9 {
            let factor = sampled_s / expected_s;
            extrapolation
                .repeats
                .iter_mut()
                .for_each(|it| *it *= factor);
            extrapolation.whole_repeats *= factor;
            extrapolation.disagreement = factor.max(1.0 / factor);
        }
        extrapolation
    }

    /// With the time outside the trace, for something that is spread evenly over it.
    fn extended(&self, result: &SimResult) -> f64 {
        let runs = result
            .marks_s
            .chunks_exact(2)
            .zip(&self.extrapolation.repeats);
        (1.0 + self.extrapolation.whole_repeats) * result.spans_s.iter().sum::<f64>()
            + runs
                .map(|(marks_s, count)| count * (marks_s[1] - marks_s[0]).max(0.0))
                .sum::<f64>()
    }

    pub(super) fn target(
        &self,
        platform: &Platform,
        overrides: &PlatformOverrides,
        speed: RelativeSpeed,
    ) -> TargetSystem {
        let recorded = RecordedSystem {
            ranks: self.report.ranks.len() as u32,
            thread_ranks: self.trace.threads.iter().map(|it| it.rank).collect(),
            untraced: self.untraced,
            copy_bandwidth: self.host.copy_bandwidth,
            on_cpu: self.on_cpu(),
            needs_targets: (self.report.waits.wait_states.iter().flatten()).any(|it| {
                it.kind == WaitKind::LateTarget && it.time_s > NOTABLE * self.report.elapsed_s
            }),
        };
        TargetSystem::new(&recorded, platform, overrides, speed)
    }

    pub(super) fn time(&self, target: &TargetSystem) -> RunTiming {
        let result = simulator::simulate(&self.trace, target, &self.extrapolation.marks);
        let without_calls_s = self
            .without_calls
            .time_s(target.compute / self.untraced, target.preemption);
        RunTiming {
            time_s: self.extended(&result).max(without_calls_s),
            deadlocks: result.deadlocks,
        }
    }

    /// The mean rank's time in each call on a target, by the call's number, as far as it is in the trace.
    pub(super) fn calls_s(&self, target: &TargetSystem) -> BTreeMap<u32, f64> {
        let marks = StepMarks {
            wants_sites: true,
            ..StepMarks::default()
        };
        let (result, mut all) = (
            simulator::simulate(&self.trace, target, &marks),
            BTreeMap::new(),
        );
        for (thread, sites_s) in self.trace.threads.iter().zip(result.sites_s) {
            for (&[call, _], time_s) in thread.sites.iter().zip(sites_s) {
                *all.entry(call).or_default() += time_s / self.report.ranks.len() as f64;
            }
        }
        all
    }

    /// The mean rank's computing on a target, its time asleep or in I/O, and its time without a CPU.
    pub(super) fn outside_mpi_s(&self, target: &TargetSystem) -> [f64; 3] {
        let of_ranks = |part: fn(Burst) -> f32| {
            mean(
                self.report
                    .ranks
                    .iter()
                    .map(|it| part(outside_mpi(it)).into()),
            )
        };
        let [compute_s, idle_s, preempted_s] = match self.coverage >= 1.0 - NOTABLE {
            true => self.bursts_s,
            false => [
                of_ranks(|it| it.compute_s) / self.untraced,
                of_ranks(|it| it.idle_s),
                of_ranks(|it| it.preempted_s),
            ],
        };
        [
            compute_s * target.compute,
            idle_s,
            preempted_s * target.preemption,
        ]
    }

    /// The share of the run for which the mean rank did not wait for a CPU.
    pub(super) fn on_cpu(&self) -> f64 {
        let waited_s = mean(
            self.report
                .ranks
                .iter()
                .map(|it| it.scheduler.runqueue_s / it.workers.len().max(1) as f64),
        );
        (1.0 - ratio(waited_s, self.report.elapsed_s)).max(0.0)
    }

    /// Whether the time between calls holds waits for a CPU that the ranks are known to have had.
    pub(super) fn hides_preemption(&self) -> bool {
        let [compute_s, idle_s, preempted_s] = self.bursts_s;
        let on_cpu_s = self.on_cpu() * self.coverage * self.report.elapsed_s;
        self.report
            .basis
            .get("scheduler")
            .copied()
            .flatten()
            .is_none_or(|it| it.coverage < 0.9)
            && (compute_s + idle_s > 1.1 * on_cpu_s || preempted_s == 0.0 && self.on_cpu() < 0.9)
    }

    pub(super) fn call_name(&self, call: u32) -> Option<String> {
        self.call_names
            .get((call as usize).wrapping_sub(1))
            .cloned()
    }

    pub fn tracing_s(&self) -> f64 {
        mean(self.report.ranks.iter().map(|rank| rank.time_s.tracing))
    }
}
