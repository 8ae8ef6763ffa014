//! Times a trace on a target system, as a simulation of discrete events.
//!
//! A thread runs ahead on its own clock until it needs something that others share, and then waits
//! for its turn. So messages reach a link in the order of their times.
//!
//! ```text
//! eager       send ──data──▶ receive
//! rendezvous  send ──offer──▶ receive is posted ──answer──▶ ──data──▶ receive
//! ```
//! An offer is answered only while its receiver is in MPI, unless the link works in the background.

mod collectives;
mod messages;
mod one_sided;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use kpx_records::prefetch;

use super::network::Network;
use super::target::TargetSystem;
use crate::replay_trace::{Op, OpKind, OwnTime, ReplayTrace, TraceStep};
use crate::time::seconds;

const PREFETCHED: usize = 4;

/// What a trace takes.
#[derive(Default)]
pub struct SimResult {
    /// By observed span.
    pub spans_s: Vec<f64>,
    /// The marked thread's clock before each of the marked steps.
    pub marks_s: Vec<f64>,
    /// Sends that would have waited for ever, had they not been let through.
    pub deadlocks: u64,
    /// By thread and site, if the marks ask for it: the time in calls.
    pub sites_s: Vec<Vec<f64>>,
}

/// The first steps and the ends of runs of one thread's steps, in order.
#[derive(Clone, Default)]
pub struct StepMarks {
    pub thread: usize,
    pub steps: Vec<usize>,
    pub wants_sites: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SimEvent {
    /// Of a message.
    Offer(u32),
    Answer(u32),
    /// Of a thread.
    Turn(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SimState {
    Computing,
    Posting,
    Blocked,
    /// It knows when all that it waits for will be done.
    Leaving,
    Done,
}

struct SimThread<'a> {
    clock_s: f64,
    state: SimState,
    steps: &'a [TraceStep],
    /// From the present step's first that is still to do.
    ops: &'a [Op],
    ops_left: usize,
    tail_s: f64,
    /// The marked step that comes next has so many steps from it on.
    mark: usize,
    entered_s: f64,
    /// The end of its last call that looked at the network.
    polled_s: f64,
    awaited: u32,
    /// Its handshakes that will need it.
    open_handshakes: u32,
    inbox: Vec<SimEvent>,
}

struct Simulator<'a> {
    trace: &'a ReplayTrace,
    target: &'a TargetSystem,
    network: Network<'a>,
    threads: Vec<SimThread<'a>>,
    /// Times are never negative, so their bits sort as they do.
    events: BinaryHeap<Reverse<(u64, SimEvent)>>,
    /// For each send, receive and member: when it is done; 0 until that is known, or less, for the
    /// thread that waits for it.
    done_s: Vec<f64>,
    /// By message: when its offer came, if before its receive; below 0 if the receive came first.
    offers_s: Vec<f64>,
    open_collectives: collectives::OpenCollectives,
    locks: one_sided::Locks,
    arrivals: Vec<(f64, f64)>,
    marks: &'a StepMarks,
    /// Without them, only handshakes need the order of time.
    has_queues: bool,
    span_end: usize,
    result: SimResult,
}

pub fn simulate(trace: &ReplayTrace, target: &TargetSystem, marks: &StepMarks) -> SimResult {
    let ranks = target.places.iter().map(|it| it.rank as usize + 1).max();
    let mut simulator = Simulator {
        trace,
        target,
        network: Network::new(&target.links, 0),
        threads: Vec::new(),
        events: BinaryHeap::new(),
        done_s: vec![0.0; 2 * trace.messages.len() + trace.members.len()],
        offers_s: vec![0.0; trace.messages.len()],
        open_collectives: collectives::OpenCollectives::new(trace),
        locks: one_sided::Locks::default(),
        arrivals: Vec::new(),
        marks,
        has_queues: target.links.iter().any(|it| it.bandwidth.0.is_finite()),
        span_end: 0,
        result: SimResult::default(),
    };
    let sites = trace.threads.iter().filter(|_| marks.wants_sites);
    simulator.result.sites_s = sites.map(|it| vec![0.0; it.sites.len()]).collect();
    for (span, times_ns) in trace.spans.iter().enumerate() {
        simulator.network = Network::new(&target.links, ranks.unwrap_or(0));
        let length_s = simulator.simulate_span(span, times_ns);
        simulator.result.spans_s.push(length_s);
    }
    simulator.result
}

impl<'a> Simulator<'a> {
    fn simulate_span(&mut self, span: usize, times_ns: &Range<u64>) -> f64 {
        let trace = self.trace;
        self.threads.clear();
        self.locks.clear();
        for (thread, thread_trace) in trace.threads.iter().enumerate() {
            let thread_span = thread_trace.thread_span(span);
            let clock_s = thread_span
                .map_or(0.0, |it| seconds(it.from_ns.saturating_sub(times_ns.start)))
                * self.target.preemption;
            self.threads.push(SimThread {
                clock_s,
                state: SimState::Computing,
                steps: thread_span.map_or(&[], |it| &thread_trace.steps[it.steps.clone()]),
                ops: thread_span.map_or(&[], |it| &thread_trace.ops[it.first_op..]),
                ops_left: 0,
                tail_s: thread_span.map_or(0.0, |it| {
                    it.tail.time_s(self.target.compute, self.target.preemption)
                }),
                mark: usize::MAX,
                entered_s: 0.0,
                polled_s: 0.0,
                awaited: 0,
                open_handshakes: 0,
                inbox: Vec::new(),
            });
            if let Some(thread_span) = thread_span.filter(|_| thread == self.marks.thread) {
                self.span_end = thread_span.steps.end;
                self.threads[thread].mark = self.next_mark();
            }
            self.schedule(clock_s, SimEvent::Turn(thread as u32));
        }
        loop {
            while let Some(Reverse((bits, event))) = self.events.pop() {
                match event {
                    SimEvent::Turn(thread) => self.run(thread as usize),
                    _ => self.deliver(event, f64::from_bits(bits)),
                }
            }
            if !self.break_deadlock() {
                break;
            }
        }
        let leaders = self
            .threads
            .iter()
            .zip(&trace.threads)
            .filter(|it| it.1.leads);
        leaders.map(|it| it.0.clock_s).fold(0.0, f64::max)
    }

    /// A run that starts where this span ends belongs to the next.
    fn next_mark(&self) -> usize {
        let taken = self.result.marks_s.len();
        let left = (self.marks.steps.get(taken)).and_then(|&step| self.span_end.checked_sub(step));
        left.filter(|&left| left > 0 || taken % 2 == 1)
            .unwrap_or(usize::MAX)
    }

    #[inline]
    fn schedule(&mut self, time_s: f64, event: SimEvent) {
        self.events.push(Reverse((time_s.to_bits(), event)));
    }

    /// Whether a thread has to let earlier events go first, in which case it gets a turn at the time.
    #[inline]
    fn yields(&mut self, thread: usize, time_s: f64) -> bool {
        let is_ahead = (self.events.peek()).is_some_and(|next| next.0.0 < time_s.to_bits());
        if is_ahead {
            self.prefetch_turn(thread);
            self.schedule(time_s, SimEvent::Turn(thread as u32));
        }
        is_ahead
    }

    /// Among many threads, all that a turn reads has left the cache since the last.
    #[inline]
    fn prefetch_turn(&self, thread: usize) {
        let sim_thread = &self.threads[thread];
        sim_thread
            .steps
            .get(PREFETCHED)
            .into_iter()
            .for_each(prefetch);
        sim_thread
            .ops
            .get(4 * PREFETCHED)
            .into_iter()
            .for_each(prefetch);
        for op in sim_thread.ops.iter().take(PREFETCHED) {
            if let Some(message) = self.trace.messages.get(op.index()) {
                prefetch(message);
                prefetch(&self.done_s[2 * op.index()]);
                prefetch(&self.offers_s[op.index()]);
            }
        }
    }

    fn run(&mut self, thread: usize) {
        loop {
            let goes_on = match self.threads[thread].state {
                SimState::Computing => self.compute(thread),
                SimState::Posting => self.post(thread),
                SimState::Leaving => self.leave(thread),
                SimState::Blocked | SimState::Done => false,
            };
            if !goes_on {
                return;
            }
        }
    }

    #[inline]
    fn compute(&mut self, thread: usize) -> bool {
        while self.threads[thread].mark == self.threads[thread].steps.len() {
            self.result.marks_s.push(self.threads[thread].clock_s);
            self.threads[thread].mark = self.next_mark();
        }
        let sim_thread = &mut self.threads[thread];
        let Some(step) = sim_thread.steps.first() else {
            (sim_thread.clock_s, sim_thread.state) =
                (sim_thread.clock_s + sim_thread.tail_s, SimState::Done);
            self.handle_inbox(thread);
            return false;
        };
        (sim_thread.state, sim_thread.ops_left) = (SimState::Posting, step.ops as usize);
        if step.polls {
            self.handle_inbox(thread);
        }
        let sim_thread = &mut self.threads[thread];
        sim_thread.clock_s += step
            .before
            .time_s(self.target.compute, self.target.preemption);
        sim_thread.entered_s = sim_thread.clock_s;
        true
    }

    #[inline]
    fn post(&mut self, thread: usize) -> bool {
        while let sim_thread = &self.threads[thread]
            && let Some(&op) = sim_thread.ops[..sim_thread.ops_left].first()
        {
            let (kind, index, clock_s, open_handshakes) = (
                op.kind(),
                op.index(),
                sim_thread.clock_s,
                sim_thread.open_handshakes,
            );
            let is_shared = match kind {
                OpKind::Send => {
                    self.has_queues || open_handshakes > 0 || self.handshake(index).is_some()
                }
                OpKind::Enter => self.has_queues || open_handshakes > 0,
                OpKind::Receive => self.handshake(index).is_some(),
                _ => open_handshakes > 0,
            };
            if is_shared && self.yields(thread, clock_s) {
                return false;
            }
            match kind {
                OpKind::Receive if is_shared => self.expect(index),
                OpKind::Receive => {}
                OpKind::Send => self.send(index),
                OpKind::Enter => self.enter(index),
                _ => break,
            }
            let sim_thread = &mut self.threads[thread];
            (sim_thread.ops, sim_thread.ops_left) = (&sim_thread.ops[1..], sim_thread.ops_left - 1);
        }
        self.block(thread)
    }

    #[inline]
    fn slot(&self, op: Op) -> usize {
        match op.kind() {
            OpKind::AwaitSend => 2 * op.index(),
            OpKind::AwaitReceive | OpKind::AwaitTarget => 2 * op.index() + 1,
            _ => self.member_slot(op.index()),
        }
    }

    fn member_slot(&self, member: usize) -> usize {
        2 * self.trace.messages.len() + member
    }

    #[inline]
    fn awaited(&self, thread: usize) -> &'a [Op] {
        let sim_thread = &self.threads[thread];
        &sim_thread.ops[..sim_thread.ops_left]
    }

    #[inline]
    fn block(&mut self, thread: usize) -> bool {
        let mut unknown = 0;
        for &op in self.awaited(thread) {
            let slot = self.slot(op);
            if self.done_s[slot] == 0.0 {
                self.done_s[slot] = -1.0 - thread as f64;
                unknown += 1;
            }
        }
        let sim_thread = &mut self.threads[thread];
        sim_thread.awaited = unknown;
        sim_thread.state = if unknown > 0 {
            SimState::Blocked
        } else {
            SimState::Leaving
        };
        if unknown > 0 {
            self.prefetch_turn(thread);
            self.handle_inbox(thread);
        }
        unknown == 0
    }

    #[inline]
    fn settle(&mut self, slot: usize, time_s: f64) {
        let before = self.done_s[slot];
        if before > 0.0 {
            return;
        }
        self.done_s[slot] = time_s.max(f64::MIN_POSITIVE);
        if before < 0.0 {
            let thread = (-1.0 - before) as u32;
            let sim_thread = &mut self.threads[thread as usize];
            sim_thread.awaited -= 1;
            if sim_thread.awaited == 0 {
                sim_thread.state = SimState::Leaving;
                self.schedule(time_s, SimEvent::Turn(thread));
            }
        }
    }

    /// A receive ends when its message has arrived and the thread has had the time to take it.
    #[inline]
    fn leave(&mut self, thread: usize) -> bool {
        let (awaited, mut known_s) = (self.awaited(thread), 0.0_f64);
        self.arrivals.clear();
        for &op in awaited {
            let done_s = self.done_s[self.slot(op)];
            known_s = known_s.max(done_s);
            if op.kind() == OpKind::AwaitReceive {
                let cost_s = self.receive_s(op.index());
                self.arrivals.push((done_s, cost_s));
            }
        }
        let looks = !self.arrivals.is_empty() || known_s > self.threads[thread].clock_s;
        if looks {
            self.handle_inbox(thread);
        }
        self.arrivals.sort_unstable_by_key(|it| it.0.to_bits());
        let sim_thread = &self.threads[thread];
        let taken =
            |clock_s: f64, &(arrived_s, cost_s): &(f64, f64)| arrived_s.max(clock_s + cost_s);
        let end_s = self
            .arrivals
            .iter()
            .fold(sim_thread.clock_s, taken)
            .max(known_s);
        if looks && sim_thread.open_handshakes > 0 && self.yields(thread, end_s) {
            return false;
        }
        let sim_thread = &mut self.threads[thread];
        let step = &sim_thread.steps[0];
        let held_s = f64::from(step.held_s) * self.target.preemption;
        let kept_from_s = if step.own_time == OwnTime::AtLeast {
            sim_thread.entered_s
        } else {
            end_s
        };
        sim_thread.clock_s =
            end_s.max(kept_from_s + f64::from(step.kept_s) * self.target.kept) + held_s;
        if let Some(site_s) =
            (self.result.sites_s.get_mut(thread)).and_then(|it| it.get_mut(usize::from(step.site)))
        {
            *site_s += sim_thread.clock_s - sim_thread.entered_s;
        }
        if looks || step.polls {
            sim_thread.polled_s = end_s;
        }
        (sim_thread.steps, sim_thread.ops) =
            (&sim_thread.steps[1..], &sim_thread.ops[awaited.len()..]);
        sim_thread.state = SimState::Computing;
        true
    }

    /// Lets the blocked sends through; or, failing that, whatever the earliest blocked thread waits
    /// for. Returns whether any thread was blocked.
    fn break_deadlock(&mut self) -> bool {
        let blocked: Vec<usize> = (0..self.threads.len())
            .filter(|&thread| self.threads[thread].state == SimState::Blocked)
            .collect();
        let earliest = blocked
            .iter()
            .min_by_key(|&&it| self.threads[it].clock_s.to_bits());
        let Some(&earliest) = earliest else {
            return false;
        };
        let is_open = |op: &&Op| self.done_s[self.slot(**op)] < 0.0;
        let open = |&thread: &usize| {
            self.awaited(thread)
                .iter()
                .filter(is_open)
                .map(move |&it| (thread, it))
        };
        let mut freed: Vec<_> = (blocked.iter().flat_map(open))
            .filter(|it| it.1.kind() == OpKind::AwaitSend)
            .collect();
        if freed.is_empty() {
            freed.extend(open(&earliest));
        }
        // A lock may have been released past the span's end.
        self.result.deadlocks += freed
            .iter()
            .filter(|it| it.1.kind() != OpKind::AwaitTarget)
            .count() as u64;
        for (thread, op) in freed {
            self.settle(self.slot(op), self.threads[thread].clock_s);
        }
        true
    }
}
