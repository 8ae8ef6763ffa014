//! Builds the trace as an observer of the wait analysis.
//!
//! An operation's *op index* is its place among the trace's messages, receives or members. Its
//! partners are filled in when the matching finds them, and what never finds any is removed.

use kpx_records::calls::Pattern;
use rustc_hash::FxHashMap;

use super::{
    Burst, NOBODY, Op, OpKind, OwnTime, Protocol, ReplayTrace, ThreadSpan, ThreadTrace,
    TraceCollective, TraceMember, TraceMessage, TraceStep,
};
use crate::waits::WaitAnalyzer;
use crate::waits::kinds::SendMode;
use crate::waits::matching::{OperationId, Operations, Side};
use crate::waits::observer::{Access, Action, CallEnd, CallStart, PostedOperation, ReplayObserver};
use crate::waits::replay::{
    Absences, IncomingStep, NO_SPAN, ObservedSpan, Replay, ReplayThread, Step, WaitedStep, own_ns,
};
use crate::window::Window;

const NO_OP_INDEX: u32 = u32::MAX;
/// As a member's collective: one that need not be a barrier, and was none.
const LOOSE: u32 = NOBODY - 1;
/// Of each: about 2 GiB in all.
const MOST_STEPS: usize = 1 << 25;
const MOST_OPS: usize = 1 << 27;

#[derive(Clone, Default)]
pub struct ReplayTraceBuilder {
    trace: ReplayTrace,
    /// By the id of an operation in flight.
    op_indices: Vec<u32>,
    /// By op index, the message that it took.
    receives: Vec<u32>,
    /// By observed span: how many messages, receives and members came before it.
    span_starts: Vec<[u32; 3]>,
    /// The thread whose call is being taken in, if that is part of an observed span.
    current_thread: Option<u32>,
    pending: Vec<Op>,
    own_time: OwnTime,
    /// By thread: the puts and gets that no call has completed, with their windows.
    accesses: FxHashMap<u32, Vec<(u32, u32)>>,
    steps: usize,
    ops: usize,
    cut_ns: Option<u64>,
}

fn seconds(time_ns: u64) -> f32 {
    time_ns as f32 * 1e-9
}

impl ReplayTraceBuilder {
    fn counts(&self) -> [u32; 3] {
        let trace = &self.trace;
        [
            trace.messages.len(),
            self.receives.len(),
            trace.members.len(),
        ]
        .map(|it| it as u32)
    }

    /// `list` is the place in `counts`.
    fn span_of(&self, list: usize, op_index: u32) -> usize {
        match self.span_starts.last() {
            Some(last) if last[list] <= op_index => self.span_starts.len(),
            _ => self
                .span_starts
                .partition_point(|starts| starts[list] <= op_index),
        }
    }

    fn add_op(&mut self, kind: OpKind, op_index: usize) -> u32 {
        self.pending.push(Op::new(kind, op_index as u32));
        op_index as u32
    }

    fn send(&mut self, protocol: Protocol, bytes: i64, destination: u32, window: u32) -> u32 {
        let Some(sender) = self.current_thread else {
            return NO_OP_INDEX;
        };
        if bytes < 0 {
            self.own_time = OwnTime::AtLeast;
            self.trace.gaps.unmatched += 1;
        }
        self.trace.messages.push(TraceMessage {
            bytes: bytes.max(0) as f32,
            sender,
            // A process, until the message is received or the trace is closed.
            receiver: destination,
            protocol,
            is_received: false,
            window: window as u16,
        });
        self.add_op(OpKind::Send, self.trace.messages.len() - 1)
    }

    fn receive(&mut self, is_wildcard: bool) -> u32 {
        if self.current_thread.is_none() {
            return NO_OP_INDEX;
        }
        self.note_races(is_wildcard.into());
        self.receives.push(NOBODY);
        self.add_op(OpKind::Receive, self.receives.len() - 1)
    }

    /// Has the call wait for the earlier puts and gets that it concerns.
    fn complete_accesses(&mut self, access: Access, at_target: bool) -> Option<()> {
        let mut open = std::mem::take(self.accesses.get_mut(&self.current_thread?)?);
        open.retain(|&(window, op_index)| {
            let message = self.trace.messages[op_index as usize];
            let is_concerned =
                window == access.window && access.target.is_none_or(|it| it == message.receiver);
            let is_current = self.span_of(0, op_index) == self.span_starts.len();
            if is_concerned && is_current {
                self.add_op(
                    if at_target {
                        OpKind::AwaitTarget
                    } else {
                        OpKind::AwaitSend
                    },
                    op_index as usize,
                );
            }
            !is_concerned && is_current
        });
        self.accesses.insert(self.current_thread?, open).map(drop)
    }

    /// A call without a pattern is a barrier and some work.
    fn enter(&mut self, pattern: Option<Pattern>, bytes: [i64; 2]) -> u32 {
        let Some(thread) = self.current_thread else {
            return NO_OP_INDEX;
        };
        let [sent, received] = bytes.map(|it| pattern.map_or(0.0, |_| it.max(0) as f32));
        self.trace.members.push(TraceMember {
            thread,
            collective: NOBODY,
            place: 0,
            sent,
            received,
            own: None,
            pattern,
        });
        self.add_op(OpKind::Enter, self.trace.members.len() - 1)
    }

    fn note_races(&mut self, count: u64) {
        self.trace.gaps.racing = self.trace.gaps.racing.saturating_add(count);
    }

    fn pair(&mut self, send: u32, receive: u32, receiver: u32) {
        if ![send, receive].contains(&NO_OP_INDEX)
            && self.span_of(0, send) == self.span_of(1, receive)
        {
            self.receives[receive as usize] = send;
            let message = &mut self.trace.messages[send as usize];
            (message.receiver, message.is_received) = (receiver, true);
        }
    }

    /// Takes the op indices of all of a collective's members, in the order of their ranks, and whether all were in it at once.
    fn add_collective(
        &mut self,
        op_indices: impl Iterator<Item = u32> + Clone,
        root: u32,
        have_met: bool,
    ) {
        let Some(first) = op_indices.clone().next() else {
            return;
        };
        let span = self.span_of(2, first);
        if op_indices
            .clone()
            .any(|op_index| op_index == NO_OP_INDEX || self.span_of(2, op_index) != span)
        {
            return;
        }
        let trace = &mut self.trace;
        let pattern = trace.members[first as usize]
            .pattern
            .unwrap_or(Pattern::Barrier);
        if pattern == Pattern::Barrier && !have_met {
            return op_indices.for_each(|it| trace.members[it as usize].collective = LOOSE);
        }
        let from = trace.member_indices.len();
        for (op_index, place) in op_indices.zip(0..) {
            let member = &mut trace.members[op_index as usize];
            (member.collective, member.place) = (trace.collectives.len() as u32, place);
            trace.member_indices.push(op_index);
        }
        let member_indices = from..trace.member_indices.len();
        trace.collectives.push(TraceCollective {
            pattern,
            root: if (root as usize) < member_indices.len() {
                root
            } else {
                0
            },
            member_indices,
        });
    }

    /// Has a thread compute after its last call in each span, until the span ends or a time.
    fn end_thread_spans(
        &mut self,
        index: usize,
        thread: &ReplayThread,
        spans: &[ObservedSpan],
        until_ns: u64,
    ) {
        let until_ns = until_ns.min(self.cut_ns.unwrap_or(u64::MAX));
        let thread_trace = self
            .trace
            .threads
            .get_mut(index)
            .filter(|_| thread.clock.leads);
        for thread_span in thread_trace
            .into_iter()
            .flat_map(|thread_trace| &mut thread_trace.spans)
        {
            let to_ns = thread_span
                .to_ns
                .min(spans[thread_span.span as usize].to_ns)
                .min(until_ns);
            thread_span.tail = burst(
                &thread.history.absences,
                thread_span.last_end_ns,
                to_ns,
                u64::MAX,
            );
        }
    }

    /// `rank` gives a process's place in the report.
    pub fn close(
        mut self,
        waits: &WaitAnalyzer,
        window: Window,
        rank: impl Fn(u32) -> u32,
    ) -> ReplayTrace {
        let (threads, processes) = (&waits.replay.threads, &waits.processes.list);
        let end_ns = window.to_ns.min(self.cut_ns.unwrap_or(u64::MAX));
        let trace = &mut self.trace;
        trace.gaps.is_cut = self.cut_ns.is_some();
        trace.spans = (waits.replay.spans.iter())
            .map(|span| span.from_ns.max(window.from_ns)..span.to_ns.min(end_ns))
            .map(|span| span.start..span.end.max(span.start))
            .collect();
        trace
            .threads
            .resize_with(threads.len(), ThreadTrace::default);
        let mut receivers = vec![NOBODY; processes.len()];
        for ((thread_trace, thread), index) in trace.threads.iter_mut().zip(threads).zip(0..) {
            let process = &processes[thread.process as usize];
            (thread_trace.rank, thread_trace.leads) = (rank(process.id), thread.clock.leads);
            thread_trace.sites = thread
                .sites
                .iter()
                .map(|it| [it.call, it.location])
                .collect();
            receivers[thread.process as usize] = index;
        }
        for message in trace.messages.iter_mut().filter(|it| !it.is_received) {
            message.receiver = receivers[message.receiver as usize];
            if !message.protocol.is_one_sided() {
                message.protocol = Protocol::Eager;
            }
        }
        for index in 0..trace.threads.len() {
            let mut thread_trace = std::mem::take(&mut self.trace.threads[index]);
            self.remove_unmatched(&mut thread_trace);
            self.trace.threads[index] = thread_trace;
        }
        self.trace
    }

    /// A call that waits for something without a partner keeps its recorded time.
    fn remove_unmatched(&mut self, thread_trace: &mut ThreadTrace) {
        let (trace, mut read, mut written) = (&mut self.trace, 0, 0);
        for thread_span in &mut thread_trace.spans {
            thread_span.first_op = written;
            for step in &mut thread_trace.steps[thread_span.steps.clone()] {
                let first = written;
                for _ in 0..step.ops {
                    let (kind, mut index) = (
                        thread_trace.ops[read].kind(),
                        thread_trace.ops[read].index(),
                    );
                    let is_matched = match kind {
                        OpKind::Send | OpKind::AwaitSend | OpKind::AwaitTarget => {
                            trace.messages[index].is_received
                                || trace.messages[index].protocol.is_one_sided()
                        }
                        OpKind::Receive | OpKind::AwaitReceive => {
                            index = self.receives[index] as usize;
                            index != NOBODY as usize
                        }
                        _ => trace.members[index].collective != NOBODY,
                    };
                    let is_post = kind <= OpKind::Enter;
                    trace.gaps.operations += u64::from(is_post);
                    trace.gaps.unmatched += u64::from(is_post && !is_matched);
                    if !is_post && !is_matched {
                        step.own_time = OwnTime::AtLeast;
                    }
                    let is_loose = matches!(kind, OpKind::Enter | OpKind::AwaitCollective)
                        && trace.members[index].collective == LOOSE;
                    if is_matched && !is_loose || kind == OpKind::Send {
                        thread_trace.ops[written] = Op::new(kind, index as u32);
                        written += 1;
                    }
                    read += 1;
                }
                step.ops = (written - first) as u32;
                step.kept_s = if step.own_time == OwnTime::Modelled {
                    0.0
                } else {
                    step.kept_s
                };
            }
        }
        thread_trace.ops.truncate(written);
    }
}

impl ReplayObserver for ReplayTraceBuilder {
    fn hidden_wildcards(&mut self, count: u32) {
        self.note_races(count.into());
    }

    fn begin_call(&mut self, call: CallStart) {
        let CallStart {
            thread,
            span,
            start_ns,
            kind,
        } = call;
        self.note_races((kind.takes_any && span != NO_SPAN).into());

        if self.steps >= MOST_STEPS || self.ops >= MOST_OPS {
            self.cut_ns.get_or_insert(start_ns);
        }
        self.current_thread = Some(thread).filter(|_| span != NO_SPAN && self.cut_ns.is_none());
        self.pending.clear();

        self.own_time = if kind.is_on_file {
            OwnTime::Files
        } else {
            OwnTime::Modelled
        };
        while self.current_thread.is_some() && self.span_starts.len() <= span as usize {
            self.span_starts.push(self.counts());
        }
    }

    fn post(&mut self, id: OperationId, operation: PostedOperation) {
        let op_index = match operation {
            PostedOperation::Send {
                mode,
                bytes,
                destination,
            } => {
                let protocol = match mode {
                    SendMode::Synchronous => Protocol::Synchronous,
                    SendMode::Buffered | SendMode::Closing => Protocol::Eager,
                    SendMode::Opening => Protocol::AfterPost,
                    SendMode::Standard | SendMode::Partitioned | SendMode::Neighbour => {
                        Protocol::BySize
                    }
                };
                self.send(protocol, bytes, destination, 0)
            }
            PostedOperation::Target { has_request } => {
                let last = self
                    .pending
                    .last()
                    .filter(|it| has_request && it.kind() == OpKind::Send);
                last.map_or(NO_OP_INDEX, |it| it.index() as u32)
            }
            PostedOperation::Receive { is_wildcard } => self.receive(is_wildcard),
            PostedOperation::Collective {
                pattern,
                bytes,
                is_between_groups: false,
            } if pattern.is_none() || bytes.iter().all(|&it| it >= 0) => self.enter(pattern, bytes),
            PostedOperation::Collective { .. } => NO_OP_INDEX,
        };
        let length = self.op_indices.len().max(id as usize + 1);
        self.op_indices.resize(length, NO_OP_INDEX);
        self.op_indices[id as usize] = op_index;
    }

    fn keep_bytes(&mut self, bytes: i64) {
        if let Some(op) = self.pending.last().filter(|it| it.kind() == OpKind::Enter) {
            self.trace.members[op.index()].own = Some(bytes.max(0) as f32);
        }
    }

    fn access(&mut self, access: Access) {
        let (protocol, bytes) = match access.action {
            Action::Complete { at_target } => {
                self.complete_accesses(access, at_target);
                return;
            }
            Action::Put(bytes) => (Protocol::Put, bytes),
            Action::Get(bytes) => (Protocol::Get, bytes),
            Action::Lock { is_exclusive: true } => (Protocol::ExclusiveLock, 0),
            Action::Lock { .. } => (Protocol::SharedLock, 0),
            Action::Unlock => (Protocol::Unlock, 0),
        };
        let Some((thread, target)) = self.current_thread.zip(access.target) else {
            return;
        };
        let op_index = self.send(protocol, bytes, target, access.window);
        match access.action {
            Action::Lock { .. } => _ = self.add_op(OpKind::AwaitTarget, op_index as usize),
            Action::Unlock => {}
            _ => self
                .accesses
                .entry(thread)
                .or_default()
                .push((access.window, op_index)),
        }
    }

    fn complete(&mut self, id: OperationId, side: Side) {
        let op_index = self.op_indices[id as usize];

        let (list, kind) = match side {
            Side::Target if op_index == NO_OP_INDEX => return,
            Side::Send(_) | Side::Target => (0, OpKind::AwaitSend),
            Side::Receive => (1, OpKind::AwaitReceive),
            Side::Collective(_) => (2, OpKind::AwaitCollective),
        };
        if op_index != NO_OP_INDEX && self.span_of(list, op_index) == self.span_starts.len() {
            self.pending.push(Op::new(kind, op_index));
            if kind == OpKind::AwaitCollective
                && self.trace.members[op_index as usize].pattern.is_none()
            {
                self.own_time = self.own_time.max(OwnTime::Work);
            }
        } else {
            self.own_time = self.own_time.max(OwnTime::AtLeast);
        }
    }

    /// Every step of the replay gets one here, under the same number.
    fn end_call(&mut self, call: &CallEnd) {
        let CallEnd {
            index,
            thread,
            step,
            incoming,
            began_ns,
            ..
        } = *call;

        if self.cut_ns.is_some() {
            return;
        }
        let (call, threads) = (step, &mut self.trace.threads);
        threads.resize_with(threads.len().max(index as usize + 1), ThreadTrace::default);
        let thread_trace = &mut threads[index as usize];
        self.steps += 1;
        if self.current_thread.is_none() {
            if let Some(thread_span) = thread_trace.spans.last_mut() {
                thread_span.to_ns = thread_span.to_ns.min(call.start_ns);
            }
            return thread_trace.steps.push(TraceStep::default());
        }
        let (span, from_ns) = (
            self.span_starts.len() as u32 - 1,
            incoming.from_ns.max(began_ns),
        );
        if thread_trace
            .spans
            .last()
            .is_none_or(|thread_span| thread_span.span != span)
        {
            thread_trace.spans.push(ThreadSpan {
                span,
                steps: thread_trace.steps.len()..0,
                first_op: thread_trace.ops.len(),
                from_ns,
                tail: Burst::default(),
                last_end_ns: 0,
                to_ns: u64::MAX,
            });
        }
        thread_trace.steps.push(TraceStep {
            ops: self.pending.len() as u32,
            own_time: if call.is_unknown {
                OwnTime::AtLeast
            } else {
                self.own_time
            },
            site: call.site.try_into().unwrap_or(u16::MAX),
            ..timed_step(&thread.absences, call, incoming, from_ns)
        });
        if let Some(thread_span) = thread_trace.spans.last_mut() {
            (thread_span.steps.end, thread_span.last_end_ns) =
                (thread_trace.steps.len(), call.end_ns);
        }
        self.trace.gaps.empty_polls += incoming.empty_polls;
        self.trace.gaps.without_exit += u64::from(call.span == NO_SPAN);
        self.ops += self.pending.len();
        self.pending.sort_by_key(|op| op.kind());
        thread_trace.ops.append(&mut self.pending);
    }

    /// A wait is no part of a call's own time.
    fn wait(&mut self, waited: WaitedStep) {
        let thread_trace = self.trace.threads.get_mut(waited.thread as usize);
        if let Some(step) = thread_trace.and_then(|it| it.steps.get_mut(waited.step as usize)) {
            step.held_s = (step.held_s - seconds(waited.preempted_ns)).max(0.0);
            step.kept_s = (step.kept_s - seconds(waited.spun_ns)).max(0.0);
        }
    }

    fn wants_matches(&self) -> bool {
        true
    }

    fn take_matches(&mut self, operations: &Operations) {
        let op_indices = std::mem::take(&mut self.op_indices);
        let op_index = |id: &OperationId| op_indices[*id as usize];
        for [send, receive] in &operations.log.pairs {
            self.pair(
                op_index(send),
                op_index(receive),
                operations[*receive].posted.thread,
            );
        }
        for (members, _) in operations
            .log
            .collectives()
            .filter(|&(_, is_whole)| is_whole)
        {
            let last_ns = members
                .iter()
                .map(|&id| operations[id].posted.time_ns)
                .max();
            let have_met = members
                .iter()
                .all(|&id| Some(operations[id].end_ns) >= last_ns);
            self.add_collective(
                members.iter().map(op_index),
                operations[members[0]].source,
                have_met,
            );
        }
        self.op_indices = op_indices;
    }

    fn finish(&mut self, replay: &Replay, until_ns: &impl Fn(&ReplayThread) -> u64) {
        for (index, thread) in replay.threads.iter().enumerate() {
            self.end_thread_spans(index, thread, &replay.spans, until_ns(thread));
        }
    }
}

/// `most_ns` is its length without the calls in it, and their probes.
fn burst(absences: &Absences, from_ns: u64, to_ns: u64, most_ns: u64) -> Burst {
    let [idle_ns, preempted_ns, traced_ns] = absences.times_ns(from_ns, to_ns);
    let length_ns = to_ns
        .saturating_sub(from_ns)
        .saturating_sub(traced_ns)
        .min(most_ns);
    Burst {
        compute_s: seconds(length_ns.saturating_sub(idle_ns + preempted_ns)),
        idle_s: seconds(idle_ns),
        preempted_s: seconds(preempted_ns),
    }
}

fn timed_step(
    absences: &Absences,
    call: &Step,
    incoming: &IncomingStep,
    from_ns: u64,
) -> TraceStep {
    let [_, held_ns, _] = absences.times_ns(call.start_ns, call.end_ns);
    let busy_ns = (call.busy_ns + call.polled_ns).saturating_sub(held_ns);
    TraceStep {
        before: burst(absences, from_ns, call.start_ns, incoming.burst_ns),
        held_s: seconds(held_ns),
        kept_s: seconds(own_ns(busy_ns, incoming.half_call_cost_ns)),
        polls: incoming.empty_polls > 0,
        ..TraceStep::default()
    }
}
