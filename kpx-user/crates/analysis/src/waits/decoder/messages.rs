//! Posts sends and receives, counts the traffic, and learns from statuses what wildcards took.

use kpx_records::{ANY, NO_PEER, Outcome};

use super::requests::{Arguments, Posting};
use super::{CallDecoder, NEVER_BLOCKING_BYTES};
use crate::waits::call_cursor::{CallRow, Envelope};
use crate::waits::communicator::{Channel, ResolvedCommunicator};
use crate::waits::directory::ProcessIndex;
use crate::waits::directory::Route;
use crate::waits::kinds::SendMode;
use crate::waits::matching::{
    ANY_SOURCE, CallEntry, MatchResult, NO_OPERATION, Operation, QueueAddress, Side,
};
use crate::waits::observer::{PostedOperation, ReplayObserver};
use crate::waits::replay::Completions;
use crate::waits::uncertainty::AffectedQueues;

enum Source {
    Traced(ProcessIndex),
    NotTraced,
    Unknown,
}

impl<O: ReplayObserver> CallDecoder<'_, '_, O> {
    #[inline]
    pub(super) fn post_messages(
        &mut self,
        arguments: Arguments,
        send: Option<SendMode>,
        receives: bool,
        row: &CallRow,
        entry: CallEntry,
    ) -> Posting {
        let mut posting = Posting {
            communicator: arguments.communicator,
            // Not every library fills in the status of a combined send and receive.
            has_status: receives && send.is_none() && arguments.channel == Channel::Plain,
            ..Posting::NOTHING
        };
        if let Some(mode) = send.filter(|_| arguments.send.peer != NO_PEER) {
            self.post_send(
                mode,
                (arguments.send, arguments.channel),
                row,
                entry,
                &mut posting,
            );
        }
        if receives && arguments.receive.peer != NO_PEER {
            self.post_receive(
                (arguments.receive, arguments.channel),
                row,
                entry,
                &mut posting,
            );
        }
        posting
    }

    /// Adds it to the traffic. Returns its peer, and its place among the messages between them since the last gap.
    #[inline(always)]
    pub(super) fn count_message(
        &mut self,
        communicator: u32,
        envelope: Envelope,
        is_fetched: bool,
        row: &CallRow,
    ) -> (Option<ProcessIndex>, u64) {
        let world_rank =
            (self.communicator(communicator, row)).and_then(|(_, it)| it.world_rank(envelope.peer));
        let is_followed = self.follows(self.context.view.messages, row);
        let (route, bytes) = (
            Route {
                world_rank,
                is_fetched,
            },
            u64::try_from(envelope.bytes).ok(),
        );
        if let Some(sends) = &mut self.process.unseen_sends {
            sends.add_send(row.start_ns, row.call, route, bytes.unwrap_or(0));
        }
        if let Some(bytes) = bytes.filter(|_| is_followed) {
            self.context.observer.send_bytes(bytes);
        }
        let sent = self.process.traffic.entry(route).or_default();
        sent.messages += 1;
        sent.bytes = sent.bytes.saturating_add(bytes.unwrap_or(0));
        sent.has_unknown_size |= bytes.is_none();
        sent.lately += u64::from(is_followed);
        if sent.peer.is_none() {
            sent.peer =
                world_rank.and_then(|rank| self.context.directory.find(self.process.job, rank));
        }
        (sent.peer, sent.lately)
    }

    #[inline]
    fn post_send(
        &mut self,
        mode: SendMode,
        (envelope, channel): (Envelope, Channel),
        row: &CallRow,
        entry: CallEntry,
        posting: &mut Posting,
    ) {
        let communicator = self.communicator(posting.communicator, row);
        let world_rank = communicator.and_then(|(_, it)| it.world_rank(envelope.peer));
        let coverage = self.context.view.messages;
        let (receiver, place) = match mode {
            // One was counted at its start, and the others carry no data.
            SendMode::Partitioned | SendMode::Opening | SendMode::Closing => (
                world_rank.and_then(|rank| self.context.directory.find(self.process.job, rank)),
                0,
            ),
            _ => self.count_message(posting.communicator, envelope, false, row),
        };
        posting.bytes = Some(envelope.bytes.try_into().unwrap_or(u64::MAX));
        let may_block = match mode {
            SendMode::Standard | SendMode::Neighbour => {
                !(0..NEVER_BLOCKING_BYTES).contains(&envelope.bytes)
            }
            SendMode::Buffered => false,
            _ => true,
        };
        posting.is_unknown = may_block;
        if !self.follows(coverage, row) {
            return;
        }
        self.context.queues.counts.seen += 1;
        let Some((local, resolved, identity)) = communicator
            .and_then(|(local, resolved)| Some((local, resolved, resolved.identity?)))
            .filter(|_| world_rank.is_some() && envelope.tag >= 0)
        else {
            return self.mark_uncertain(
                AffectedQueues::OtherCommunicators,
                row.start_ns,
                row.end_ns,
            );
        };
        let Some(destination) = receiver else {
            return;
        };
        let mut send = Operation::new(Side::Send(mode), entry, row.end_ns);
        (send.source, send.tag, send.bytes) = (self.index, envelope.tag, envelope.bytes);
        send.follows_no_gap = self.follows_no_gap(local, resolved.is_world, coverage);
        let address = QueueAddress {
            communicator: identity.on(channel),
            source: self.index,
            destination,
            tag: envelope.tag,
        };
        let operations = &mut *self.context.operations;
        let (id, is_threaded) = (operations.add(send), self.process.is_threaded);
        let bytes = envelope.bytes;
        self.context.observer.post(
            id,
            PostedOperation::Send {
                mode,
                bytes,
                destination,
            },
        );
        let queue = (address, resolved.is_world);
        (self.context.queues).send(queue, (id, place), is_threaded, operations);
        posting.is_unknown = false;
        if may_block {
            posting.outgoing = id;
        } else {
            operations.release(id);
        }
    }

    #[inline]
    fn source(&self, communicator: &ResolvedCommunicator, peer: i32) -> Source {
        let find = |rank| self.context.directory.find(self.process.job, rank);
        match communicator.world_rank(peer) {
            Some(rank) => find(rank).map_or(Source::NotTraced, Source::Traced),
            None => (self.context.communicators.sender(communicator, peer))
                .map_or(Source::Unknown, Source::Traced),
        }
    }

    #[inline]
    fn post_receive(
        &mut self,
        (envelope, channel): (Envelope, Channel),
        row: &CallRow,
        entry: CallEntry,
        posting: &mut Posting,
    ) {
        let buffer = u64::try_from(envelope.bytes).unwrap_or(u64::MAX);
        posting.bytes = posting.bytes.max(Some(buffer));
        let coverage = self.context.view.messages;
        if !self.follows(coverage, row) {
            return posting.is_unknown = true;
        }
        self.context.queues.counts.seen += 1;
        let Some((local, resolved, identity)) = (self.communicator(posting.communicator, row))
            .and_then(|(local, resolved)| Some((local, resolved, resolved.identity?)))
        else {
            posting.is_unknown = true;
            return self.mark_uncertain(
                AffectedQueues::OtherCommunicators,
                row.start_ns,
                row.end_ns,
            );
        };
        let identity = identity.on(channel);
        let peeked =
            (channel == Channel::Plain).then(|| self.claim_peek(posting.communicator, envelope));
        let id = match peeked.flatten() {
            Some(peeked) => peeked,
            None => {
                let source = match envelope.peer {
                    ANY => ANY_SOURCE,
                    peer => match self.source(resolved, peer) {
                        Source::Traced(source) => source,
                        Source::NotTraced => return posting.is_unknown = true,
                        Source::Unknown => {
                            posting.is_unknown = true;
                            let affected =
                                AffectedQueues::Receives(identity, envelope.tag.max(ANY));
                            return self.mark_uncertain(affected, row.start_ns, row.end_ns);
                        }
                    },
                };
                let is_wildcard = source == ANY_SOURCE;
                let mut receive = Operation::new(Side::Receive, entry, row.end_ns);
                (receive.source, receive.tag) = (source, envelope.tag.max(ANY));
                // A status has replaced the buffer's size, though not always with the message's.
                if posting.has_status || row.outcome != Outcome::DoneWithStatus {
                    receive.bytes = envelope.bytes;
                }
                posting.receive = self.context.operations.add(receive);
                self.context
                    .observer
                    .post(posting.receive, PostedOperation::Receive { is_wildcard });
                posting.receive
            }
        };
        let follows_no_gap = self.follows_no_gap(local, resolved.is_world, coverage);
        let receive = &mut self.context.operations[id];
        (receive.posted, receive.posted_until_ns) = (entry, row.end_ns);
        receive.follows_no_gap = follows_no_gap;
        receive.communicator = if resolved.is_world && channel == Channel::Plain {
            0
        } else {
            identity.number()
        };
        self.mailbox.post(id, identity, resolved.is_world);
    }

    /// A probe waits in the place of the receive that follows it.
    pub(super) fn peek(&mut self, row: &CallRow, entry: CallEntry, needed: &mut Completions) {
        let (requests, envelope) = (&mut *self.requests, row.receive);
        requests.forget_peek(self.context.operations);
        if envelope.peer == NO_PEER {
            return;
        }
        let is_usable = self.follows(self.context.view.messages, row)
            && row.outcome != Outcome::Unfinished
            && envelope.tag >= 0
            && !self.process.is_threaded;
        let communicator = self
            .communicator(row.communicator, row)
            .filter(|_| is_usable);
        let Some(Source::Traced(source)) = communicator.map(|it| self.source(it.1, envelope.peer))
        else {
            return needed.is_unknown = true;
        };
        let mut receive = Operation::new(Side::Receive, entry, row.end_ns);
        (receive.source, receive.tag) = (source, envelope.tag);
        if row.outcome == Outcome::DoneWithStatus {
            (receive.bytes, receive.has_exact_size) = (envelope.bytes, true);
        }
        let id = self.context.operations.add(receive);
        self.context
            .observer
            .post(id, PostedOperation::Receive { is_wildcard: false });
        self.requests.peeked = Some((id, row.communicator, envelope.peer));
        self.attach(id, row, entry, needed);
    }

    #[inline]
    fn claim_peek(&mut self, communicator: u32, envelope: Envelope) -> Option<u32> {
        let (requests, operations) = (&mut *self.requests, &mut *self.context.operations);
        let (id, peeked_communicator, peer) = requests.peeked?;
        let peeked = (peeked_communicator, peer, operations[id].tag);
        if peeked != (communicator, envelope.peer, envelope.tag) {
            requests.forget_peek(operations);
        }
        requests.peeked.take().map(|_| id)
    }

    #[inline]
    pub(super) fn take_status(
        &mut self,
        posting: Posting,
        status: Option<Envelope>,
        row: &CallRow,
    ) {
        let status = status.filter(|_| posting.has_status);
        let receive = &mut self.context.operations[posting.receive];
        if let Some(status) = status {
            if receive.tag == ANY {
                receive.tag = status.tag.max(ANY);
            }
            if receive.bytes < 0 || status.bytes <= receive.bytes {
                (receive.bytes, receive.has_exact_size) = (status.bytes, true);
            }
        }
        if receive.source != ANY_SOURCE || receive.result != MatchResult::Pending {
            return;
        }
        let communicator = self.communicator(posting.communicator, row);
        let source = match (communicator, status) {
            (Some((_, resolved)), Some(status)) => self.source(resolved, status.peer),
            (Some((_, it)), None)
                if it.is_all_traced(
                    (self.process.job, self.process.world_size),
                    self.context.directory,
                ) =>
            {
                return;
            }
            _ => Source::Unknown,
        };
        let receive = &mut self.context.operations[posting.receive];
        match source {
            Source::Traced(source) => receive.source = source,
            Source::NotTraced => receive.result = MatchResult::Unknown,
            Source::Unknown => self.withdraw(posting, MatchResult::Unknown, row),
        }
    }

    /// Takes out a receive of which it is not known whether, or from whom, it took a message.
    fn withdraw(&mut self, posting: Posting, result: MatchResult, row: &CallRow) {
        let communicator = self.communicator(posting.communicator, row);
        let identity = communicator.and_then(|(_, resolved)| resolved.identity);
        let receive = &mut self.context.operations[posting.receive];
        if receive.result == MatchResult::Pending {
            receive.result = result;
            let (tag, from_ns) = (receive.tag, receive.posted.time_ns);
            let affected = identity.map_or(AffectedQueues::Everything, |it| {
                AffectedQueues::Receives(it, tag)
            });
            self.mark_uncertain(affected, from_ns, row.end_ns);
        }
    }

    /// For a receive whose completion will not be seen.
    pub(super) fn drop_wildcard(&mut self, posting: Posting, row: &CallRow) {
        if posting.receive != NO_OPERATION {
            let receive = &self.context.operations[posting.receive];
            if receive.source == ANY_SOURCE || receive.tag == ANY {
                self.withdraw(posting, MatchResult::Unknown, row);
            }
        }
    }

    /// Without a status, it is not certain that a cancellation succeeded.
    pub(super) fn cancel(&mut self, posting: &mut Posting, is_certain: bool, row: &CallRow) {
        if posting.receive == NO_OPERATION {
            return;
        }
        let receive = &mut self.context.operations[posting.receive];
        if is_certain && receive.result == MatchResult::Pending {
            receive.result = MatchResult::Clear;
        } else {
            self.withdraw(*posting, MatchResult::Clear, row);
        }
        let seen = &mut self.context.queues.counts.seen;
        *seen = seen.saturating_sub(1);
        posting.bytes = None;
    }
}
