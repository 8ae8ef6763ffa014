//! One thread in the replay: its steps, its recent past, and its totals by call site.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::Span;
use super::blame::{Blame, Doing, Origins};
use super::critical_path::PathTimes;
use super::track::{Timed, Track};
use crate::analysis::waits::feed::{LATEST_NS, Row};
use crate::analysis::waits::matching::{NO_OPERATION, OperationId, Point};
use crate::analysis::waits::processes::ProcessIndex;
use crate::analysis::waits::results::WaitKind;
use crate::recording::Timeline;

/// A run of empty polls is a wait if the calls fill one part in so many of it.
const LEAST_POLLING_DENSITY: u64 = 5;
pub const SMALL_MESSAGE_BYTES: u64 = 1024;
/// A small message that takes longer was held up by something else than its own cost.
const LONGEST_SMALL_TRANSFER_NS: u64 = 50_000;
/// Beside the probes' cost, a shorter call cannot hide a wait.
const LONGEST_HARMLESS_NS: u64 = 2_000;
/// The probes' cost is an estimate, and never takes more of a call than all but one part in so many.
const LEAST_OWN_TIME: u64 = 8;
const MOST_CAUSES: usize = 24;

/// What a call completes.
#[derive(Clone, Copy)]
pub struct Needed {
    /// The first of a list.
    pub operations: OperationId,
    pub is_unknown: bool,
    /// The size of its largest message, if it has one.
    pub bytes: Option<u64>,
}

impl Needed {
    pub const NOTHING: Self = Self {
        operations: NO_OPERATION,
        is_unknown: false,
        bytes: None,
    };
}

/// A call, with the run of empty polls that led up to it.
#[derive(Clone, Copy)]
pub struct Step {
    pub start_ns: u64,
    pub end_ns: u64,
    /// The time in the call itself, and in the polls.
    busy_ns: u64,
    polled_ns: u64,
    /// Until the replay enters the step, the useful time since the step before. Then its start on
    /// the ideal network.
    pub ideal_ns: u64,
    /// The thread's time so far in calls but not waiting, once the replay has entered the step.
    pub inside_ns: u64,
    pub site: u32,
    operations: OperationId,
    span: Option<u32>,
    is_unknown: bool,
    is_small: bool,
    /// Whether all that it can depend on was probed, so that it counts in the totals.
    pub is_seen: bool,
}

impl Step {
    /// A part of the step, without the time between polls.
    pub fn time_in_calls_ns(&self, from_ns: u64, to_ns: u64) -> u64 {
        let (in_calls_ns, whole_ns) = (self.busy_ns + self.polled_ns, self.end_ns - self.start_ns);
        if in_calls_ns >= whole_ns {
            return to_ns - from_ns;
        }
        (u128::from(to_ns - from_ns) * u128::from(in_calls_ns) / u128::from(whole_ns)) as u64
    }
}

/// What the operations of the present step have turned out to depend on.
#[derive(Clone, Copy, Default)]
pub struct Gathered {
    pub remaining: OperationId,
    pub ideal_ns: u64,
    /// The last partner to arrive: of those that it needs data from, and of its receivers.
    pub latest: [Option<(Point, WaitKind)>; 2],
    pub is_unknown: bool,
}

#[derive(Clone, Copy)]
pub struct PastWait {
    pub from_ns: u64,
    pub to_ns: u64,
    pub peer: u32,
    /// `Step::inside_ns` at its end, of this thread and of the peer.
    pub inside_ns: u64,
    pub peer_inside_ns: Option<u64>,
    pub blame: Blame,
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub time_ns: u64,
    pub frame: u32,
}

#[derive(Clone, Copy)]
pub struct Absence {
    pub from_ns: u64,
    pub to_ns: u64,
    pub doing: Doing,
    pub in_call: bool,
}

impl Absence {
    pub fn overlap_ns(&self, from_ns: u64, to_ns: u64) -> u64 {
        (self.to_ns.min(to_ns)).saturating_sub(self.from_ns.max(from_ns))
    }
}

impl Timed for PastWait {
    fn end_ns(&self) -> u64 {
        self.to_ns
    }
}

impl Timed for Sample {
    fn end_ns(&self) -> u64 {
        self.time_ns
    }
}

impl Timed for Absence {
    fn end_ns(&self) -> u64 {
        self.to_ns
    }
}

#[derive(Clone, Copy)]
pub struct Cause {
    pub kind: WaitKind,
    /// The thread that was waited for, and where the delay began; `None` for the many small causes.
    pub source: Option<(u32, u32)>,
    pub time_ns: f64,
}

#[derive(Clone, Default)]
pub struct SiteTimes {
    pub call: u32,
    pub location: u32,
    /// The calls' time as measured, and without the probes' cost.
    pub measured_ns: u64,
    pub own_ns: u64,
    /// Parts of `own_ns`. Small messages are a part of the transfer, which is the rest.
    pub causes: Vec<Cause>,
    pub unknown_ns: u64,
    pub polling_ns: u64,
    pub small_ns: u64,
    /// The thread's latest run of empty polls here: its number, its start, and the time in them.
    polls: (u64, u64, u64),
}

impl SiteTimes {
    pub fn add_wait(&mut self, kind: WaitKind, peer: u32, blame: Blame, time_ns: u64) {
        for (origin, share) in blame.shares() {
            self.add(
                kind,
                Some((peer, origin)),
                time_ns as f64 * f64::from(share),
            );
        }
    }

    fn add(&mut self, kind: WaitKind, source: Option<(u32, u32)>, time_ns: f64) {
        let is_same = |it: &&mut Cause| it.source == source && it.kind == kind;
        if let Some(cause) = self.causes.iter_mut().find(is_same) {
            return cause.time_ns += time_ns;
        }
        let mut cause = Cause {
            kind,
            source,
            time_ns,
        };
        if source.is_none() || self.causes.len() < MOST_CAUSES {
            return self.causes.push(cause);
        }
        let named = self.causes.iter_mut().filter(|it| it.source.is_some());
        if let Some(smallest) = named.min_by(|a, b| a.time_ns.total_cmp(&b.time_ns)) {
            std::mem::swap(smallest, &mut cause);
        }
        self.add(cause.kind, None, cause.time_ns);
    }
}

#[derive(Clone, Default)]
pub struct Thread {
    pub process: ProcessIndex,
    /// Whether the run is taken to last as long as this thread does.
    pub leads: bool,
    /// The start of the call that it is in at the end of the records.
    pub unfinished_ns: Option<u64>,
    pub sites: Vec<SiteTimes>,
    site_indices: FxHashMap<(u32, u32), u32>,
    pub samples: Track<Sample>,
    pub absences: Track<Absence>,
    pub waits: Track<PastWait>,
    pub path: PathTimes,

    /// The absences for the tracer that no call has passed yet.
    displacements: VecDeque<Absence>,
    last_call_end_ns: u64,
    useful_since_step_ns: u64,
    half_call_cost_ns: u64,
    poll_run: u64,

    steps: VecDeque<Step>,
    first_step: u32,
    /// The place in `steps` of the first one that the replay has not left.
    cursor: usize,
    has_entered: bool,
    pub gathered: Gathered,
    pub is_on_stack: bool,
    pub stalled_in: u64,
    span: Option<u32>,
    last_span: Option<u32>,
    ideal_ns: u64,
    pub inside_ns: u64,
    /// The end of the last step that the replay has left.
    pub end_ns: u64,
    /// Time outside calls, within the spans.
    pub useful_ns: u64,
    pub began_ns: u64,
}

impl Thread {
    pub fn new(process: ProcessIndex, leads: bool, call_cost_ns: u64) -> Self {
        Self {
            process,
            leads,
            half_call_cost_ns: call_cost_ns / 2,
            poll_run: 1,
            ..Self::default()
        }
    }

    pub fn take_timeline(&mut self, timeline: &Timeline, origins: &mut Origins) {
        let mut time_ns = 0;
        for (&gap_ns, &frame) in timeline.sample_gap_ns.iter().zip(&timeline.sample_frame) {
            time_ns = gap_ns.saturating_add(time_ns).min(LATEST_NS);
            self.samples.push(Sample { time_ns, frame });
        }
        for recorded in &timeline.absences {
            let absence = Absence {
                from_ns: recorded.from_ns.min(LATEST_NS),
                to_ns: (recorded.from_ns.saturating_add(recorded.duration_ns)).min(LATEST_NS),
                doing: origins.doing(recorded),
                in_call: recorded.in_call,
            };
            self.absences.push(absence);
            (self.displacements).extend((absence.doing == Doing::Tracing).then_some(absence));
        }
    }

    pub fn absences_within(&self, from_ns: u64, to_ns: u64) -> impl Iterator<Item = &Absence> {
        (self.absences.after(from_ns)).take_while(move |it| it.from_ns < to_ns)
    }

    pub fn samples_within(&self, from_ns: u64, to_ns: u64) -> impl Iterator<Item = &Sample> {
        (self.samples.after(from_ns)).take_while(move |it| it.time_ns <= to_ns)
    }

    pub fn next_step(&self) -> u32 {
        self.first_step.wrapping_add(self.steps.len() as u32)
    }

    /// Returns the call's site, and its time without what the tracer took from it.
    fn pass_call(&mut self, row: &Row) -> (u32, u64) {
        let gap = (self.last_call_end_ns, row.start_ns);
        let mut gap_ns = (gap.1.saturating_sub(gap.0)).saturating_sub(self.half_call_cost_ns);
        let mut busy_ns = row.end_ns - row.start_ns;
        while let Some(absence) = self
            .displacements
            .pop_front_if(|it| it.from_ns < row.end_ns)
        {
            gap_ns = gap_ns.saturating_sub(absence.overlap_ns(gap.0, gap.1));
            busy_ns = busy_ns.saturating_sub(absence.overlap_ns(row.start_ns, row.end_ns));
        }
        self.useful_since_step_ns += gap_ns;
        self.last_call_end_ns = row.end_ns;
        let site = (self.site_indices.entry((row.call, row.location))).or_insert_with(|| {
            self.sites.push(SiteTimes {
                call: row.call,
                location: row.location,
                ..SiteTimes::default()
            });
            self.sites.len() as u32 - 1
        });
        (*site, busy_ns)
    }

    pub fn add_empty_poll(&mut self, row: &Row) {
        let (site, busy_ns) = self.pass_call(row);
        let site = &mut self.sites[site as usize];
        if site.polls.0 != self.poll_run {
            site.polls = (self.poll_run, row.start_ns, 0);
        }
        site.polls.2 += busy_ns;
        site.measured_ns += busy_ns;
        site.own_ns += busy_ns;
        site.polling_ns += busy_ns;
    }

    pub fn add_step(&mut self, row: &Row, needed: Needed, is_seen: bool, span: Option<u32>) {
        let (site, busy_ns) = self.pass_call(row);
        let (run, polled_from_ns, polled_ns) = self.sites[site as usize].polls;
        let is_polled = run == self.poll_run
            && polled_ns >= (row.start_ns - polled_from_ns) / LEAST_POLLING_DENSITY;
        self.poll_run += 1;
        self.steps.push_back(Step {
            start_ns: if is_polled {
                polled_from_ns
            } else {
                row.start_ns
            },
            end_ns: row.end_ns,
            busy_ns,
            polled_ns: if is_polled { polled_ns } else { 0 },
            ideal_ns: std::mem::take(&mut self.useful_since_step_ns),
            inside_ns: 0,
            site,
            operations: needed.operations,
            span,
            is_unknown: needed.is_unknown,
            is_small: needed
                .bytes
                .is_some_and(|bytes| bytes <= SMALL_MESSAGE_BYTES),
            is_seen,
        });
    }

    fn entered_steps(&self) -> usize {
        self.cursor + usize::from(self.has_entered)
    }

    /// Whether the step is one that the replay has yet to enter.
    pub fn is_before(&self, step: u32) -> bool {
        let place = step.wrapping_sub(self.first_step) as usize;
        (self.entered_steps()..self.steps.len()).contains(&place)
    }

    pub fn entered_step(&self, step: u32) -> Option<&Step> {
        let place = step.wrapping_sub(self.first_step) as usize;
        self.steps
            .get(place)
            .filter(|_| place < self.entered_steps())
    }

    /// Returns the present step and its number.
    pub fn enter(&mut self, spans: &mut [Span]) -> Option<(u32, Step)> {
        let mut step = *self.steps.get(self.cursor)?;
        if !std::mem::replace(&mut self.has_entered, true) {
            if step.span.is_some() && step.span == self.span {
                self.useful_ns += step.ideal_ns;
                self.ideal_ns += step.ideal_ns;
            } else {
                self.change_span(&step, spans);
            }
            (step.ideal_ns, step.inside_ns) = (self.ideal_ns, self.inside_ns);
            self.steps[self.cursor] = step;
            self.gathered = Gathered {
                remaining: step.operations,
                is_unknown: step.is_unknown,
                ..Gathered::default()
            };
        }
        Some((self.first_step.wrapping_add(self.cursor as u32), step))
    }

    /// In each span, the ideal clock starts from the real one.
    fn change_span(&mut self, step: &Step, spans: &mut [Span]) {
        self.leave_span(step.start_ns, spans);
        (self.span, self.ideal_ns) = (step.span, step.start_ns);
        if let Some(span) = step.span.filter(|_| step.span != self.last_span) {
            let from_ns = spans[span as usize].from_ns.max(self.began_ns);
            self.useful_ns += step.start_ns.saturating_sub(from_ns);
            self.last_span = step.span;
        }
    }

    /// The thread computes from its last step until a time, or the span's end.
    pub fn leave_span(&mut self, until_ns: u64, spans: &mut [Span]) {
        if let Some(span) = self.span.take().map(|span| &mut spans[span as usize]) {
            let tail_ns = until_ns.min(span.to_ns).saturating_sub(self.end_ns);
            self.useful_ns += tail_ns;
            if self.leads {
                span.ideal_to_ns = span.ideal_to_ns.max(self.ideal_ns + tail_ns);
            }
        }
    }

    pub fn note_wait(
        &mut self,
        (from_ns, late): (u64, Point),
        peer_inside_ns: Option<u64>,
        blame: Blame,
    ) {
        self.waits.push(PastWait {
            from_ns,
            to_ns: late.time_ns,
            peer: late.thread,
            inside_ns: self.inside_ns,
            peer_inside_ns,
            blame,
        });
    }

    /// Books the present step, which waited until a time, and so long inside its calls.
    pub fn leave(&mut self, step: &Step, waited_until_ns: u64, waited_ns: u64, call_cost_ns: u64) {
        self.ideal_ns = self.ideal_ns.max(self.gathered.ideal_ns).min(LATEST_NS);
        // After a wait come the rest of the partner's entry probe and the start of the own exit's.
        let cost_ns = call_cost_ns / if waited_ns > 0 { 1 } else { 2 };
        let net_ns = |time_ns: u64| {
            time_ns
                .saturating_sub(cost_ns)
                .max(time_ns / LEAST_OWN_TIME)
        };
        self.inside_ns += net_ns(step.end_ns - waited_until_ns);
        (self.cursor, self.has_entered, self.end_ns) = (self.cursor + 1, false, step.end_ns);
        if !step.is_seen {
            return;
        }
        let site = &mut self.sites[step.site as usize];
        let in_polls_ns = waited_ns.min(step.polled_ns);
        let in_call_ns = waited_ns - in_polls_ns;
        let own_ns = net_ns(step.busy_ns.saturating_sub(in_call_ns));
        site.polling_ns = site.polling_ns.saturating_sub(in_polls_ns);
        site.measured_ns += step.busy_ns;
        site.own_ns += in_call_ns + own_ns;
        if self.gathered.is_unknown && own_ns > LONGEST_HARMLESS_NS {
            site.unknown_ns += own_ns;
        } else if step.is_small && own_ns <= LONGEST_SMALL_TRANSFER_NS {
            site.small_ns += own_ns;
        }
    }

    pub fn pending_end_ns(&self) -> Option<u64> {
        Some(self.steps.get(self.cursor)?.end_ns)
    }

    pub fn kept_steps(&self) -> usize {
        self.steps.len()
    }

    /// Forgets the steps that ended before a time, but for the last `spare`.
    pub fn forget_steps(&mut self, time_ns: u64, spare: usize) {
        let ended = self.steps.partition_point(|step| step.end_ns < time_ns);
        let count = ended.min(self.cursor).saturating_sub(spare);
        self.steps.drain(..count);
        self.cursor -= count;
        self.first_step = self.first_step.wrapping_add(count as u32);
    }

    pub fn forget_displacements(&mut self, time_ns: u64) {
        self.displacements.retain(|absence| absence.to_ns > time_ns);
    }
}
