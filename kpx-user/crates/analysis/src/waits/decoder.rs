//! Turns one process's calls into operations for the matching and steps for the replay.

mod collectives;
mod messages;
mod neighbours;
mod requests;
mod windows;

use std::cell::Cell;

use kpx_records::calls::Mode;
use kpx_records::{NO_PEER, Outcome, RequestChange, UNKNOWN_PEER};
use rustc_hash::FxHashMap;

pub use self::requests::Requests;
use self::requests::{Arguments, Posting, let_go};
use super::call_cursor::{CallRow, Envelope, RequestRow};
use super::communicator::{LocalCommunicator, ResolvedCommunicator};
use super::coverage::{CoverageSpan, CoverageView};
use super::directory::{ProcessIndex, RankDirectory};
use super::kinds::{CallKind, CallKinds, Role, SendMode};
use super::matching::{
    CallEntry, Collectives, Mailbox, MatchQueues, NO_OPERATION, OperationId, Operations, Side,
    Targets,
};
use super::observer::{CallEnd, CallStart, ReplayObserver};
use super::processes::MpiProcess;
use super::replay::{CallingThread, Completions, NO_SPAN};
use super::resolver::CommunicatorResolver;
use super::uncertainty::{AffectedQueues, UncertainSpan};

/// No library makes a smaller message wait for its receiver.
const NEVER_BLOCKING_BYTES: i64 = 256;
/// Only requests whose completions go unseen come to so many.
const MOST_REQUESTS: usize = 1 << 18;
const MOST_UNCERTAIN_SPANS: usize = 16;

/// What the processes share.
pub struct DecoderContext<'a, O> {
    pub kinds: &'a CallKinds,
    pub directory: &'a RankDirectory,
    pub communicators: &'a CommunicatorResolver,
    pub operations: &'a mut Operations,
    pub queues: &'a mut MatchQueues,
    pub collectives: &'a mut Collectives,
    pub targets: &'a mut Targets,
    pub threads: &'a mut [CallingThread],
    pub observer: &'a mut O,
    pub view: CoverageView,
    /// The replay's number for the latest span in which everything is seen.
    pub span: u32,
}

struct CallDecoder<'a, 'b, O> {
    context: &'a mut DecoderContext<'b, O>,
    process: &'a mut MpiProcess,
    requests: &'a mut Requests,
    mailbox: &'a mut Mailbox,
    index: ProcessIndex,
    locals: &'a FxHashMap<u32, LocalCommunicator>,
    /// The one that was last looked up, by its id.
    last_local: Cell<Option<(u32, &'a LocalCommunicator)>>,
    freed: Vec<u32>,
}

/// Takes the process's calls that begin before a time, in that order. Returns how many.
pub fn take_calls(
    context: &mut DecoderContext<impl ReplayObserver>,
    (process, index): (&mut MpiProcess, ProcessIndex),
    (requests, mailbox): (&mut Requests, &mut Mailbox),
    until_ns: u64,
) -> usize {
    let mut cursors = std::mem::take(&mut process.cursors);
    let mut locals = std::mem::take(&mut process.communicators);
    let (mut changes, mut needed) = (Vec::new(), Completions::default());
    let mut decoder = CallDecoder {
        context,
        process,
        requests,
        mailbox,
        index,
        locals: &locals,
        last_local: Cell::new(None),
        freed: Vec::new(),
    };
    let mut due: Vec<_> = (cursors.iter_mut())
        .filter(|cursor| cursor.next_start_ns().is_some_and(|start| start < until_ns))
        .collect();
    let mut count = 0;
    while let Some(cursor) = match &mut due[..] {
        [only] => Some(only),
        all => (all.iter_mut()).min_by_key(|it| it.next_start_ns().unwrap_or(u64::MAX)),
    } && let Some(row) = cursor.next_before(until_ns, &mut changes)
    {
        decoder.take(&row, &changes, cursor.thread, &mut needed);
        count += 1;
    }
    for id in decoder.freed {
        locals.remove(&id);
        let exposure = requests
            .epochs
            .remove(&id)
            .into_iter()
            .flat_map(|it| it.exposure);
        exposure.for_each(|it| let_go(it, context.operations));
    }
    (process.cursors, process.communicators) = (cursors, locals);
    count
}

impl<'a, O: ReplayObserver> CallDecoder<'a, '_, O> {
    fn take(
        &mut self,
        row: &CallRow,
        changes: &[RequestRow],
        thread: u32,
        needed: &mut Completions,
    ) {
        let kind = self.context.kinds.of(row.call);
        match kind.role {
            Role::Init => return self.process.initialised_ns = Some(row.end_ns),
            Role::Finalize => return self.process.finalize = Some((thread, *row)),
            Role::Resume => {
                return self.mark_uncertain(AffectedQueues::Everything, row.start_ns, row.end_ns);
            }
            _ if kind.frees => self.freed.push(row.communicator),
            _ => {}
        }
        let view = &self.context.view;
        let coverage = if kind.is_collective() {
            view.collectives
        } else {
            view.messages
        };
        let is_followed = self.follows(coverage, row);
        let is_seen = is_followed && row.end_ns <= coverage.to_ns;
        let is_spanned = view.everything.sees(row.start_ns, row.end_ns);
        let own = &mut self.context.threads[thread as usize];
        if row.outcome == Outcome::NothingYet {
            if is_seen {
                own.add_empty_poll(row);
            }
            return;
        }
        let entry = CallEntry {
            time_ns: row.start_ns,
            thread,
            step: own.next_step,
        };
        self.context.observer.begin_call(CallStart {
            thread,
            span: if is_followed && is_spanned {
                self.context.span
            } else {
                NO_SPAN
            },
            start_ns: row.start_ns,
            kind,
        });
        needed.clear();
        self.apply(row, kind, changes, entry, needed);
        if is_followed {
            (self.context.operations).share_call(&needed.operations, needed.is_unknown);
            let own = &mut self.context.threads[thread as usize];
            let is_first = !std::mem::replace(&mut self.process.has_communicated, true);
            own.leads |= is_first;
            let is_timed = row.outcome != Outcome::Unfinished;
            let span = if is_spanned && is_timed {
                self.context.span
            } else {
                NO_SPAN
            };
            let incoming = own.add_step(row, needed, is_seen, span);
            let (process, coverage) = (&self.process, self.context.view.everything);
            self.context.observer.end_call(&CallEnd {
                index: thread,
                thread: own,
                step: own.last_step(),
                incoming: &incoming,
                is_first,
                world_rank: process.world_rank,
                coverage,
                began_ns: coverage.from_ns.max(process.began_ns()),
            });
        }
        if self.requests.pending.len() > MOST_REQUESTS {
            self.requests.abandon(self.context.operations);
            self.mark_uncertain(AffectedQueues::Everything, row.start_ns, row.end_ns);
        }
    }

    /// Whether the call is in an unbroken sequence of its kind.
    #[inline]
    fn follows(&self, coverage: CoverageSpan, row: &CallRow) -> bool {
        coverage.sees(row.start_ns, row.start_ns) && row.start_ns >= self.process.probed_ns
    }

    #[inline]
    fn apply(
        &mut self,
        row: &CallRow,
        kind: CallKind,
        changes: &[RequestRow],
        entry: CallEntry,
        needed: &mut Completions,
    ) {
        let arguments = Arguments {
            role: kind.role,
            channel: kind.channel,
            communicator: row.communicator,
            send: row.send,
            receive: row.receive,
        };
        let made = |wanted| changes.iter().find(|it| it.change == wanted);
        match (kind.role, kind.mode) {
            (Role::Requests, _) => {
                needed.is_unknown = matches!(row.outcome, Outcome::Failed | Outcome::Unfinished);
                for change in changes {
                    self.change_request(change, row, entry, needed);
                }
            }
            (Role::Message { .. } | Role::Probe { .. }, _) if row.outcome == Outcome::Failed => {
                needed.is_unknown = true;
                self.mark_uncertain(AffectedQueues::Everything, row.start_ns, row.end_ns);
            }
            (Role::Collective(_) | Role::Neighbours, Mode::Persistent) => {
                made(RequestChange::Prepared)
                    .inspect(|it| self.prepare_collective(it.request, row, changes));
            }
            (Role::Neighbours, mode) => {
                let postings = self.post_to_neighbours(row, changes, entry);
                match (mode, row.outcome) {
                    (Mode::Immediate, _) | (_, Outcome::Unfinished) => self.await_all(
                        made(RequestChange::Posted).map_or(0, |it| it.request),
                        postings,
                        row,
                    ),
                    _ => self.complete_all(postings, row, entry, needed),
                }
            }
            (Role::Window(call), _) => self.apply_to_window(call, row, changes, entry, needed),
            (_, Mode::Persistent) => {
                let persistent = &mut self.requests.persistent;
                if persistent.len() > MOST_REQUESTS {
                    persistent.clear();
                }
                persistent.extend(made(RequestChange::Prepared).map(|it| (it.request, arguments)));
            }
            (Role::Probe { takes: false }, _) => self.peek(row, entry, needed),
            (_, Mode::Immediate) => {
                let posting = self.post(arguments, row, entry);
                self.note_own_block(kind, changes);
                needed.bytes = posting.bytes;
                let request = made(RequestChange::Posted).map_or(0, |it| it.request);
                self.await_completion(request, posting, row);
            }
            _ => {
                let posting = self.post(arguments, row, entry);
                self.note_own_block(kind, changes);
                if row.outcome == Outcome::Unfinished {
                    return self.await_completion(0, posting, row);
                }
                let status = (row.outcome == Outcome::DoneWithStatus).then_some(row.receive);
                self.complete(posting, status, row, entry, needed);
            }
        }
    }

    #[inline]
    fn post(&mut self, arguments: Arguments, row: &CallRow, entry: CallEntry) -> Posting {
        match arguments.role {
            Role::Message { send, receives } => {
                self.post_messages(arguments, send, receives, row, entry)
            }
            Role::Probe { .. } => {
                let unsized_receive = Envelope {
                    bytes: -1,
                    ..arguments.receive
                };
                let arguments = Arguments {
                    receive: unsized_receive,
                    ..arguments
                };
                self.post_messages(arguments, None, true, row, entry)
            }
            Role::Collective(flow) => self.post_collective(flow, row, None, entry),
            Role::Opaque => Posting::UNKNOWN,
            _ => Posting::NOTHING,
        }
    }

    /// Request 0 is one that cannot be followed.
    #[inline(always)]
    fn await_completion(&mut self, request: u64, posting: Posting, row: &CallRow) {
        let unfollowed = if request != 0 && self.follows(self.context.view.messages, row) {
            self.requests.pending.insert(request, posting)
        } else {
            Some(posting)
        };
        if let Some(posting) = unfollowed {
            self.drop_wildcard(posting, row);
            let_go(posting, self.context.operations);
        }
    }

    /// The same for a request with several postings.
    fn await_all(&mut self, request: u64, postings: Vec<Posting>, row: &CallRow) {
        self.await_completion(request, Posting::NOTHING, row);
        let unfollowed = match self.requests.pending.get_mut(request) {
            Some(_) => self.requests.parts.insert(request, postings),
            None => Some(postings),
        };
        (unfollowed.into_iter().flatten()).for_each(|it| let_go(it, self.context.operations));
    }

    fn complete_all(
        &mut self,
        postings: Vec<Posting>,
        row: &CallRow,
        entry: CallEntry,
        needed: &mut Completions,
    ) {
        (postings.into_iter()).for_each(|it| self.complete(it, None, row, entry, needed));
    }

    #[inline]
    fn start(&mut self, request: u64, row: &CallRow, entry: CallEntry, needed: &mut Completions) {
        let Some(&arguments) = self.requests.persistent.get(&request) else {
            if self.start_collective(request, row, entry).is_none() {
                self.process.unknown_starts += 1;
                self.mark_uncertain(AffectedQueues::Everything, row.start_ns, row.end_ns);
            }
            return;
        };
        let posting = match arguments.role {
            Role::Message {
                send: Some(SendMode::Partitioned),
                ..
            } if arguments.send.peer != NO_PEER => {
                self.count_message(arguments.communicator, arguments.send, false, row);
                Posting::UNKNOWN
            }
            _ => self.post(arguments, row, entry),
        };
        needed.bytes = needed.bytes.max(posting.bytes);
        self.await_completion(request, posting, row);
    }

    #[inline]
    fn change_request(
        &mut self,
        change: &RequestRow,
        row: &CallRow,
        entry: CallEntry,
        needed: &mut Completions,
    ) {
        let requests = &mut *self.requests;
        match change.change {
            RequestChange::Started => self.start(change.request, row, entry, needed),
            RequestChange::Readied => {
                if let Some(&arguments) = requests.persistent.get(&change.request) {
                    let posting = self.post(arguments, row, entry);
                    self.await_completion(change.request, posting, row);
                }
            }
            RequestChange::Completed | RequestChange::Cancelled => {
                let Some(mut posting) = requests.pending.remove(change.request) else {
                    needed.is_unknown = true;
                    // A receive from before the gap may have taken a pool's message.
                    if !self.began_in(self.context.view.messages, self.process.initialised_ns) {
                        self.mark_uncertain(AffectedQueues::Pools, row.start_ns, row.end_ns);
                    }
                    return;
                };
                let status = Some(change.status).filter(|it| it.peer != UNKNOWN_PEER);
                if change.change == RequestChange::Cancelled {
                    self.cancel(&mut posting, true, row);
                } else if posting.is_cancelling && status.is_none() {
                    self.cancel(&mut posting, false, row);
                }
                self.complete(posting, status, row, entry, needed);
                if !self.requests.parts.is_empty()
                    && let Some(parts) = self.requests.parts.remove(&change.request)
                {
                    self.complete_all(parts, row, entry, needed);
                }
            }
            RequestChange::CancelAsked => {
                if let Some(posting) = requests.pending.get_mut(change.request) {
                    posting.is_cancelling = true;
                    // Whether a send was cancelled is never recorded.
                    if posting.bytes.is_some() && !posting.has_status {
                        self.mark_uncertain(AffectedQueues::Everything, 0, row.end_ns);
                    }
                }
            }
            RequestChange::Freed => {
                requests.persistent.remove(&change.request);
                requests.prepared_collectives.remove(&change.request);
                let parts = requests.parts.remove(&change.request).into_iter().flatten();
                parts.for_each(|it| let_go(it, self.context.operations));
                if let Some(mut posting) = requests.pending.remove(change.request) {
                    if posting.is_cancelling {
                        self.cancel(&mut posting, false, row);
                    }
                    self.await_completion(0, posting, row);
                }
            }
            RequestChange::Posted
            | RequestChange::Prepared
            | RequestChange::SendsTo
            | RequestChange::ReceivesFrom => {}
        }
    }

    #[inline(always)]
    fn complete(
        &mut self,
        posting: Posting,
        status: Option<Envelope>,
        row: &CallRow,
        entry: CallEntry,
        needed: &mut Completions,
    ) {
        needed.is_unknown |= posting.is_unknown;
        let received = status.and_then(|status| status.bytes.try_into().ok());
        let bytes = received.filter(|_| posting.has_status).or(posting.bytes);
        needed.bytes = needed.bytes.max(bytes);
        if posting.receive != NO_OPERATION {
            self.take_status(posting, status, row);
        }
        for id in [posting.outgoing, posting.receive] {
            if id != NO_OPERATION {
                self.attach(id, row, entry, needed);
            }
        }
    }

    /// Makes the call one that completes an operation.
    #[inline(always)]
    fn attach(
        &mut self,
        id: OperationId,
        row: &CallRow,
        entry: CallEntry,
        needed: &mut Completions,
    ) {
        let end_ns = row.end_ns + self.context.operations.clock_error_ns;
        let operation = &mut self.context.operations[id];
        (operation.blocked_ns, operation.end_ns) = (row.start_ns, end_ns);
        operation.completing_thread = entry.thread;
        let view = &self.context.view;
        let coverage = match operation.side {
            Side::Collective(_) if operation.posted == entry => view.collectives,
            _ => view.messages,
        };
        self.context.observer.complete(id, operation.side);
        // A call that is not followed makes no step, which would let go of the operation.
        if self.follows(coverage, row) {
            needed.operations.push(id);
        } else {
            self.context.operations.release(id);
        }
    }

    /// The communicator, if its handle can be trusted at this call.
    #[inline]
    fn communicator(
        &self,
        id: u32,
        row: &CallRow,
    ) -> Option<(&'a LocalCommunicator, &'a ResolvedCommunicator)> {
        let local = match self.last_local.get() {
            Some((last, local)) if last == id => local,
            _ => self.locals.get(&id)?,
        };
        self.last_local.set(Some((id, local)));
        let resolved = local.resolved.as_ref()?;
        let is_certain =
            self.context.view.frees.is_seen || row.start_ns < self.context.view.frees.from_ns;
        (resolved.is_world || is_certain).then_some((local, resolved))
    }

    fn began_in(&self, coverage: CoverageSpan, time_ns: Option<u64>) -> bool {
        time_ns.is_some_and(|time_ns| time_ns >= coverage.from_ns)
    }

    /// Whether all of the process's calls on the communicator have been counted.
    #[inline]
    fn follows_no_gap(
        &self,
        local: &LocalCommunicator,
        is_world: bool,
        coverage: CoverageSpan,
    ) -> bool {
        let process = &self.process;
        let born_ns = if is_world {
            process.initialised_ns
        } else {
            local.born_ns
        };
        self.began_in(coverage, born_ns)
            && born_ns > Some(process.uncertain_until_ns[usize::from(!is_world)])
    }

    fn mark_uncertain(&mut self, mut affected: AffectedQueues, from_ns: u64, to_ns: u64) {
        let process = &mut self.process;
        if process.uncertain_spans.len() >= MOST_UNCERTAIN_SPANS
            && !affected.has_other_collectives()
        {
            affected = AffectedQueues::Everything;
        }
        match affected {
            AffectedQueues::Everything => process.uncertain_until_ns = [to_ns; 2],
            AffectedQueues::OtherCommunicators => process.uncertain_until_ns[1] = to_ns,
            AffectedQueues::OtherCollectives => process.unknown_collective_ns = to_ns,
            AffectedQueues::Receives(..) | AffectedQueues::Pools | AffectedQueues::Channel(_) => {}
        }
        match process
            .uncertain_spans
            .iter_mut()
            .find(|it| it.affected == affected)
        {
            Some(it) => (it.from_ns, it.to_ns) = (it.from_ns.min(from_ns), it.to_ns.max(to_ns)),
            None => process.uncertain_spans.push(UncertainSpan {
                affected,
                from_ns,
                to_ns,
            }),
        }
    }
}
