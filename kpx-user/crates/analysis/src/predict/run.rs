//! A recorded run that can be timed on any target.

use std::collections::BTreeMap;

use kpx_records::Host;

use super::simulator::{self, StepMarks};
use super::target::{
    PlatformOverrides, RecordedSystem, RelativeSpeed, TargetSystem, is_same_processor,
};
use super::unseen::{Extrapolation, PartlySeen};
use super::variation::variation;
use crate::AnalysisState;
use crate::observers::ReplayObservers;
use crate::platform::quantity::Bandwidth;
use crate::platform::{Link, Platform, RankCount};
use crate::ranks::ranks;
use crate::replay_trace::{Burst, ReplayTrace};
use crate::report::{Rank, Report};
use crate::report_builder::build_report;
use crate::stats::{mean, ratio};
use crate::time::seconds;
use crate::waits::results::WaitKind;

/// A smaller share of the run or of its calls is not worth a word.
pub(super) const NOTABLE: f64 = 0.01;
const LEAST_ON_CPU: f64 = 0.9;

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

pub struct RunTiming {
    pub time_s: f64,
    pub deadlocks: u64,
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
            let seen = PartlySeen {
                report: &run.report,
                trace: &run.trace,
                untraced: run.untraced,
                coverage: run.coverage,
                has_reference: run.has_reference(),
            };
            run.extrapolation = seen.extrapolate(sequence, &sequence.unseen_s(window), seen_s);
        }
        run
    }

    /// Whether it ran on one host with a CPU for each rank, so that its own platform is roughly known.
    pub(super) fn has_reference(&self) -> bool {
        self.report
            .ranks
            .iter()
            .all(|it| it.host == self.report.ranks[0].host)
            && self.on_cpu() >= LEAST_ON_CPU
    }

    /// A replay on the recording's own platform misses its time for two reasons. Windows only stand for the rest. And
    /// a program's calls find colder caches than a benchmark's, which shows if the platform was measured on its
    /// processor, and holds for the messages that stay within a host.
    pub(super) fn target(
        &self,
        platform: &Platform,
        overrides: &PlatformOverrides,
        speed: RelativeSpeed,
    ) -> TargetSystem {
        let mut target = self.uncorrected_target(platform, overrides, speed);
        let is_own = !platform.nominal && is_same_processor(&platform.processor, &self.host);
        let measured = platform
            .within_host
            .clone()
            .filter(|_| is_own && self.has_reference());
        let is_extrapolated = self.extrapolation.follows_counts;
        let share = if measured.is_some() && !is_extrapolated {
            self.share_within_hosts(&target)
        } else {
            0.0
        };
        if is_extrapolated || share > 0.0 {
            let own = Platform {
                ranks_per_host: RankCount(u32::MAX),
                within_host: measured,
                ..Platform::default()
            };
            let replayed_s = self
                .time(&self.uncorrected_target(
                    &own,
                    &PlatformOverrides::default(),
                    RelativeSpeed::SAME,
                ))
                .time_s;
            let missed_s = (self.report.elapsed_s - self.tracing_s() - replayed_s) / self.untraced;
            target.corrections_s = if is_extrapolated {
                [missed_s, 0.0]
            } else {
                [0.0, share * missed_s.max(0.0)]
            };
        }
        target
    }

    /// Of the messages, or without any, of the pairs of ranks.
    fn share_within_hosts(&self, target: &TargetSystem) -> f64 {
        let host = |thread: u32| target.places.get(thread as usize).map(|it| it.host);
        let (messages, ranks) = (&self.trace.messages, self.report.ranks.len() as f64);
        match messages.len() {
            0 => ratio(ranks / f64::from(target.hosts) - 1.0, ranks - 1.0),
            all => {
                messages
                    .iter()
                    .filter(|it| host(it.sender) == host(it.receiver))
                    .count() as f64
                    / all as f64
            }
        }
    }

    pub(super) fn uncorrected_target(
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
        let resized = self.extrapolation.sizes.map(|factor| {
            target.with_links(|it| Link {
                bandwidth: Bandwidth(it.bandwidth.0 / factor),
                ..it.clone()
            })
        });
        let result = simulator::simulate(
            &self.trace,
            resized.as_ref().unwrap_or(target),
            &self.extrapolation.marks,
        );
        let without_calls_s = self
            .without_calls
            .time_s(target.compute / self.untraced, target.preemption);
        RunTiming {
            time_s: (self.extrapolation.extended(&result) + target.correction_s())
                .max(without_calls_s),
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
