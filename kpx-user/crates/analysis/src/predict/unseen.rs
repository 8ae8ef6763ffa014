//! Extends a replay over the time in which calls went unseen.
//!
//! The time between two windows is taken to go on with the loops at their edges. It slows down as those loops do in
//! all the windows together, and has as many calls and bytes as the report counts or estimates.

use super::simulator::{SimResult, StepMarks};
use crate::call_patterns::sequence::CallSequence;
use crate::replay_trace::{OpKind, ReplayTrace, ThreadTrace, TraceStep};
use crate::report::Report;
use crate::stats::{ratio, total};
use crate::waits::kinds::CallKind;

/// Of a run that computes less, samples say too little about how much work it did unseen.
const LEAST_COMPUTING: f64 = 0.3;

/// The time outside the trace.
#[derive(Default)]
pub struct Extrapolation {
    pub marks: StepMarks,
    /// By pair of marks: how many times it is simulated again.
    repeats: Vec<f64>,
    /// The same for the whole trace, for the time beside which there is no loop.
    whole_repeats: f64,
    /// By how much the samples of the unseen time disagree with the windows, as a factor.
    pub disagreement: f64,
    /// The share that loops stand for.
    pub in_loops: f64,
    /// What the sizes of the messages in the windows are multiplied by, if they are not typical.
    pub sizes: Option<f64>,
    /// Whether it was scaled to the calls, and no longer to the time.
    pub follows_counts: bool,
    /// Of the bytes that it was scaled to, as a share of them.
    pub bytes_error: f64,
}

fn computing_s(steps: &[TraceStep]) -> f64 {
    steps.iter().map(|it| it.before.time_s(1.0, 1.0)).sum()
}

impl Extrapolation {
    /// With the time outside the trace, for something that is spread evenly over it.
    pub fn extended(&self, result: &SimResult) -> f64 {
        let runs = result.marks_s.chunks_exact(2).zip(&self.repeats);
        (1.0 + self.whole_repeats) * result.spans_s.iter().sum::<f64>()
            + runs
                .map(|(marks_s, count)| count * (marks_s[1] - marks_s[0]).max(0.0))
                .sum::<f64>()
    }

    /// What the marked thread has of something outside the trace, given its amounts by step.
    fn unseen(&self, amounts: &[f64]) -> f64 {
        let runs = self.marks.steps.chunks_exact(2).zip(&self.repeats);
        self.whole_repeats * total(amounts.iter().copied())
            + total(
                runs.map(|(ends, count)| count * total(amounts[ends[0]..ends[1]].iter().copied())),
            )
    }

    fn scale(&mut self, factor: f64) {
        self.repeats.iter_mut().for_each(|it| *it *= factor);
        self.whole_repeats *= factor;
    }
}

/// A run, with the fields of `RecordedRun`.
pub struct PartlySeen<'a> {
    pub report: &'a Report,
    pub trace: &'a ReplayTrace,
    pub untraced: f64,
    pub coverage: f64,
    pub has_reference: bool,
}

impl PartlySeen<'_> {
    pub(super) fn extrapolate(
        &self,
        sequence: &CallSequence,
        loops_s: &[f64],
        seen_s: f64,
    ) -> Extrapolation {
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
            sizes: None,
            follows_counts: false,
            in_loops: ratio(in_loops_s, unseen_s).min(1.0),
            bytes_error: 0.0,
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
            extrapolation.scale(factor);
            extrapolation.disagreement = factor.max(1.0 / factor);
        }
        // Only where a replay of the recording's own platform can give the time back.
        if self.has_reference
            && self.report.ranks.len() == self.trace.threads.len()
            && self.coverage < 0.9
        {
            self.scale_to_counts(&mut extrapolation);
        }
        extrapolation
    }

    /// By step: the calls that post something, and the bytes that they send.
    fn postings(&self, thread: &ThreadTrace) -> [Vec<f64>; 2] {
        let (trace, mut ops) = (&self.trace, thread.ops.iter());
        let of_step = |step: &TraceStep| {
            let sent = ops
                .by_ref()
                .take(step.ops as usize)
                .filter_map(|op| match op.kind() {
                    OpKind::Send => Some(f64::from(trace.messages[op.index()].bytes)),
                    OpKind::Enter => Some(f64::from(trace.members[op.index()].sent)),
                    _ => None,
                });
            sent.fold((0.0, 0.0), |(_, sum), bytes| (1.0, sum + bytes))
        };
        <(Vec<_>, Vec<_>)>::into(thread.steps.iter().map(of_step).unzip())
    }

    /// Windows can favour a phase of many calls, which the report's estimates allow for.
    fn scale_to_counts(&self, extrapolation: &mut Extrapolation) -> Option<()> {
        let thread = &self.trace.threads[extrapolation.marks.thread];
        let calls = self.report.ranks.get(thread.rank as usize)?.calls.iter();
        let sends = |name: &str| {
            Some(CallKind::named(name)).is_some_and(|it| it.may_send() || it.is_collective())
        };
        let calls = calls.filter(|it| sends(it.0)).map(|it| it.1);
        let whole = Vec::from_iter(calls.clone().map(|it| it.whole()));
        // Where nothing bounds an estimate, all that was not seen is in doubt.
        let errors = calls.zip(&whole).map(|(seen, whole)| {
            let unseen = whole
                .bytes_sent
                .value
                .unwrap_or(0)
                .saturating_sub(seen.bytes_sent.unwrap_or(0));
            whole.bytes_sent.error.unwrap_or(unseen) as f64
        });
        let bytes_error = total(errors.map(|it| it * it)).sqrt();
        let counted: [Option<u64>; 2] = [
            whole.iter().map(|it| it.count.value).sum(),
            whole.iter().map(|it| it.bytes_sent.value).sum(),
        ];
        let [calls, bytes] = self.postings(thread);
        let factor = |whole: u64, amounts: &[f64]| {
            Some(
                (whole as f64 - total(amounts.iter().copied())).max(0.0)
                    / extrapolation.unseen(amounts),
            )
            .filter(|it| it.is_finite())
        };
        extrapolation.scale(factor(counted[0]?, &calls)?);
        extrapolation.follows_counts = true;
        extrapolation.bytes_error = ratio(bytes_error, counted[1]? as f64);
        extrapolation.sizes = Some(
            counted[1]? as f64 / (total(bytes.iter().copied()) + extrapolation.unseen(&bytes)),
        )
        .filter(|it| it.is_normal());
        Some(())
    }
}
