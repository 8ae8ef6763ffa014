//! The sends, receives and collective calls that are in flight.

use std::ops::{Index, IndexMut, Range};

use kpx_records::prefetch;

use crate::waits::directory::ProcessIndex;
use crate::waits::kinds::SendMode;
use crate::waits::results::WaitKind;

pub type OperationId = u32;
pub const NO_OPERATION: OperationId = u32::MAX;

/// How far ahead in a list of operations to ask for their memory.
pub const PREFETCHED: usize = 8;

/// The end of an operation that has not completed, and of one that will not be seen to.
pub const UNDER_WAY: u64 = u64::MAX;
pub const NEVER: u64 = u64::MAX - 1;

/// The entry into a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallEntry {
    pub time_ns: u64,
    pub thread: u32,
    /// Counts the thread's steps, and wraps.
    pub step: u32,
}

/// Whom a member of a collective may have to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dependence {
    Nobody,
    Root,
    LowerRanks,
    /// `surely` if it cannot return before the last has entered.
    Everyone {
        surely: bool,
        kind: WaitKind,
    },
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Send(SendMode),
    Receive,
    Collective(Dependence),
    /// What a one-sided call may need of its target, or of the holder of a lock.
    Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatchResult {
    Pending,
    /// A send that is pending in this queue.
    Queued(u32),
    /// `binds` if the operation cannot complete before the partner's entry on any network.
    Partner {
        entry: CallEntry,
        kind: WaitKind,
        binds: bool,
    },
    /// One of the members of this instance of a collective.
    Members(u32),
    /// It waited for nobody, whoever its partner is.
    Clear,
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Operation {
    pub side: Side,
    pub posted: CallEntry,
    /// When the call that posted it returned.
    pub posted_until_ns: u64,
    /// The call that completed it.
    pub blocked_ns: u64,
    pub end_ns: u64,
    pub completing_thread: u32,
    /// The `end_ns` of a message's other side, when they were paired.
    pub partner_end_ns: u64,
    /// A message's sender, or a collective's root.
    pub source: ProcessIndex,
    /// A message's tag, or a collective's call.
    pub tag: i32,
    /// Of a receive: its communicator's number, or 0 for the world.
    pub communicator: u32,
    /// Negative if unknown.
    pub bytes: i64,
    /// Whether a receive's bytes are the message's, not the buffer's.
    pub has_exact_size: bool,
    /// Every earlier operation of its process on the communicator was seen.
    pub follows_no_gap: bool,
    /// Another thread posted a like one at the same time, so their order is unknown.
    pub is_racing: bool,
    /// The call that completed it also depends on others.
    pub is_shared: bool,
    /// A receive whose own send is known, and not just the last of several.
    pub is_paired: bool,
    pub result: MatchResult,
    holders: u8,
}

impl Operation {
    #[inline]
    pub fn new(side: Side, posted: CallEntry, posted_until_ns: u64) -> Self {
        Self {
            side,
            posted,
            posted_until_ns,
            blocked_ns: UNDER_WAY,
            end_ns: UNDER_WAY,
            completing_thread: posted.thread,
            partner_end_ns: 0,
            source: 0,
            tag: 0,
            communicator: 0,
            bytes: -1,
            has_exact_size: false,
            follows_no_gap: false,
            is_racing: false,
            is_shared: false,
            is_paired: false,
            result: MatchResult::Pending,
            holders: 2,
        }
    }

    /// Whether a receive can have taken a send, as far as their sizes tell.
    #[inline]
    pub fn has_room_for(&self, send: &Self) -> bool {
        self.bytes < 0
            || send.bytes < 0
            || self.bytes == send.bytes
            || self.bytes > send.bytes && !self.has_exact_size
    }
}

/// The matches of one slice of time. Their operations can be read until the next one is added.
#[derive(Clone, Default)]
pub struct MatchLog {
    pub is_on: bool,
    /// Each send and its receive.
    pub pairs: Vec<[OperationId; 2]>,
    members: Vec<OperationId>,
    collectives: Vec<(Range<usize>, bool)>,
}

impl MatchLog {
    pub fn add_collective(&mut self, members: impl Iterator<Item = OperationId>, is_whole: bool) {
        if self.is_on {
            let first = self.members.len();
            self.members.extend(members);
            self.collectives.push((first..self.members.len(), is_whole));
        }
    }

    /// The calls of each, in the order of their ranks, and whether every member is among them.
    pub fn collectives(&self) -> impl Iterator<Item = (&[OperationId], bool)> {
        (self.collectives.iter())
            .map(|(places, is_whole)| (&self.members[places.clone()], *is_whole))
    }

    pub fn clear(&mut self) {
        self.pairs.clear();
        self.members.clear();
        self.collectives.clear();
    }
}

/// An operation has two holders: the matching, until it has a result, and whatever completes it.
#[derive(Clone, Default)]
pub struct Operations {
    /// How much later than its call's end an operation is taken to end, since a partner on another
    /// host can seem to begin that much too late.
    pub clock_error_ns: u64,
    slots: Vec<Operation>,
    free: Vec<OperationId>,
    /// Since they were last tidied.
    added: usize,
    /// The instances of collectives that operations have stopped referring to.
    pub left_instances: Vec<u32>,
    pub log: MatchLog,
}

impl Operations {
    #[inline(always)]
    pub fn add(&mut self, operation: Operation) -> OperationId {
        self.added += 1;
        if let Some(id) = self.free.pop() {
            self.prefetch(self.free.iter().nth_back(PREFETCHED));
            self[id] = operation;
            return id;
        }
        self.slots.push(operation);
        self.slots.len() as OperationId - 1
    }

    #[inline]
    pub fn prefetch(&self, id: Option<&OperationId>) {
        id.into_iter().for_each(|&id| prefetch(&self[id]));
    }

    /// Has the free slots used in order, so that a process's operations lie together in memory.
    pub fn tidy(&mut self) {
        if self.free.len() < self.slots.len() / 2 || self.added < self.slots.len() / 8 {
            return;
        }
        let mut is_free = vec![false; self.slots.len()];
        (self.free.drain(..)).for_each(|id| is_free[id as usize] = true);
        let ids = (0..self.slots.len() as OperationId).rev();
        self.free.extend(ids.filter(|&id| is_free[id as usize]));
        self.added = 0;
    }

    #[inline]
    pub fn release(&mut self, id: OperationId) {
        let operation = &mut self.slots[id as usize];
        operation.holders -= 1;
        if operation.holders == 0 {
            if let MatchResult::Members(instance) = operation.result {
                self.left_instances.push(instance);
            }
            self.free.push(id);
        }
    }

    /// Lets go for the step that completed it. The replay will leave its instance, if it has one.
    #[inline]
    pub fn release_to_replay(&mut self, id: OperationId) {
        if let MatchResult::Members(_) = self[id].result {
            self[id].result = MatchResult::Clear;
        }
        self.release(id);
    }

    /// Notes whether the call that completed these depends on several things.
    #[inline]
    pub fn share_call(&mut self, ids: &[OperationId], has_others: bool) {
        if has_others || ids.len() > 1 {
            ids.iter().for_each(|&id| self[id].is_shared = true);
        }
    }

    /// Gives the result, and lets go for the matching.
    #[inline]
    pub fn decide(&mut self, id: OperationId, result: MatchResult) {
        self[id].result = result;
        self.release(id);
    }

    #[inline]
    pub fn pair(&mut self, send: OperationId, receive: OperationId) {
        let (sent, received) = (self[send].posted, self[receive].posted);
        if self.log.is_on {
            self.log.pairs.push([send, receive]);
        }
        // The receive may know only its buffer's size, and a wildcard.
        (self[receive].bytes, self[receive].tag) = (self[send].bytes, self[send].tag);
        self[receive].is_paired = true;
        self[receive].partner_end_ns = self[send].end_ns;
        self[send].partner_end_ns = self[receive].end_ns;
        let kinds = match self[send].side {
            Side::Send(SendMode::Neighbour) => [WaitKind::WaitAtCollective; 2],
            Side::Send(SendMode::Opening) => [WaitKind::LatePost, WaitKind::LateComplete],
            Side::Send(SendMode::Closing) => [WaitKind::LateTarget, WaitKind::LateComplete],
            _ => [WaitKind::LateReceiver, WaitKind::LateSender],
        };
        let for_send = MatchResult::Partner {
            entry: received,
            kind: kinds[0],
            binds: self[send].side == Side::Send(SendMode::Synchronous),
        };
        let for_receive = MatchResult::Partner {
            entry: sent,
            kind: kinds[1],
            binds: true,
        };
        self.decide(send, for_send);
        self.decide(receive, for_receive);
    }

    #[cfg(test)]
    pub fn in_flight(&self) -> usize {
        self.slots.len() - self.free.len()
    }
}

impl Index<OperationId> for Operations {
    type Output = Operation;

    #[inline]
    fn index(&self, id: OperationId) -> &Operation {
        &self.slots[id as usize]
    }
}

impl IndexMut<OperationId> for Operations {
    #[inline]
    fn index_mut(&mut self, id: OperationId) -> &mut Operation {
        &mut self.slots[id as usize]
    }
}
