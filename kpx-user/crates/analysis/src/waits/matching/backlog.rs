//! The sends and receives that wait in one queue for their partners.

use std::collections::VecDeque;

use super::alignment::{MayBlock, OpTiming};
use super::operations::{MatchResult, Operation, OperationId, Operations, Side};
use crate::waits::kinds::SendMode;

/// Below the first size every library sends eagerly, and above the second none does by default.
const ALWAYS_EAGER_BYTES: i64 = 4_000;
const NEVER_EAGER_BYTES: i64 = 256 << 10;
/// How far back to look for operations that another thread posted at the same time.
const MOST_RACING: usize = 64;

/// Up to when each side's operations are all there.
#[derive(Clone, Copy)]
pub struct KnownUntil {
    pub sends_ns: u64,
    pub receives_ns: u64,
    /// How many messages the sender has sent to the receiver since the last gap.
    pub pair_messages: u64,
    /// Whether both have finalized, so that every message has been received.
    pub is_final: bool,
    pub is_threaded: bool,
}

/// Wildcard receives that each took one of the queued sends, though it is not known which.
#[derive(Clone, Copy, Default)]
pub struct UnmatchedReceives {
    /// So many of the queued sends have been taken, all of which began by `until_ns`.
    pub receives: usize,
    pub until_ns: u64,
}

impl UnmatchedReceives {
    pub fn is_settled(self) -> bool {
        self.receives == 0
    }
}

/// Why no more of a backlog can be paired.
pub enum PairingEnd {
    /// More calls have to come first.
    Waiting,
    /// A receive will never be seen to end, so the counts say nothing up to this time.
    LostUntil(u64),
    /// The alignment is impossible.
    Contradiction,
}

#[derive(Clone, Default)]
pub struct Backlog {
    pub sends: VecDeque<OperationId>,
    pub receives: VecDeque<OperationId>,
    pub unmatched: UnmatchedReceives,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }

    #[inline]
    pub fn push(&mut self, id: OperationId, is_threaded: bool, operations: &mut Operations) {
        let new = &operations[id];
        let is_receive = new.side == Side::Receive;
        let ids = if is_receive {
            &mut self.receives
        } else {
            &mut self.sends
        };
        if is_threaded {
            let new = *new;
            for &earlier in ids.iter().rev().take(MOST_RACING) {
                let other = &mut operations[earlier];
                if other.posted.thread != new.posted.thread
                    && (is_receive || other.source == new.source)
                    && other.posted_until_ns > new.posted.time_ns
                {
                    other.is_racing = true;
                    operations[id].is_racing = true;
                }
            }
        }
        ids.push_back(id);
    }

    /// Leaves the operations that were posted before a time unmatched.
    pub fn drop_before(&mut self, until_ns: u64, known: KnownUntil, operations: &mut Operations) {
        let older = |ids: &VecDeque<OperationId>| {
            let is_older = |&id: &OperationId| operations[id].posted.time_ns < until_ns;
            ids.iter().rposition(is_older).map_or(0, |last| last + 1)
        };
        let counts = [older(&self.sends), older(&self.receives)];
        self.drop_first(counts, known, operations);
        self.unmatched = UnmatchedReceives::default();
    }

    /// Leaves so many sends and receives unmatched.
    pub fn drop_first(
        &mut self,
        counts: [usize; 2],
        known: KnownUntil,
        operations: &mut Operations,
    ) {
        let is_whole = self.unmatched.is_settled();
        let sides = [
            (&self.sends, &self.receives, known.receives_ns),
            (&self.receives, &self.sends, known.sends_ns),
        ];
        let mut results = Vec::new();
        for ((own, others, known_ns), count) in sides.into_iter().zip(counts) {
            let mut begun: Vec<u64> = (others.iter().filter(|_| count > 0))
                .map(|&id| operations[id].posted.time_ns)
                .collect();
            begun.sort_unstable();
            let known_ns = if is_whole { known_ns } else { 0 };
            let judged =
                |&id: &OperationId| (id, unmatched_result(&operations[id], &begun, known_ns));
            results.extend(own.iter().take(count).map(judged));
        }
        for (id, result) in results {
            operations.decide(id, result);
        }
        self.sends.drain(..counts[0].min(self.sends.len()));
        self.receives.drain(..counts[1].min(self.receives.len()));
    }
}

#[inline]
pub fn can_pair(send: &Operation, receive: &Operation) -> bool {
    let is_synchronous = send.side == Side::Send(SendMode::Synchronous);
    send.posted.time_ns <= receive.end_ns
        && receive.has_room_for(send)
        && !(is_synchronous && send.end_ns < receive.posted.time_ns)
}

/// An operation waited for nobody if no possible partner began while it blocked.
fn unmatched_result(operation: &Operation, partners_begun: &[u64], known_ns: u64) -> MatchResult {
    let later = partners_begun.partition_point(|&begun| begun <= operation.blocked_ns);
    let met_none = (partners_begun.get(later)).is_none_or(|&begun| begun > operation.end_ns);
    if met_none && operation.end_ns < known_ns {
        MatchResult::Clear
    } else {
        MatchResult::Unknown
    }
}

pub fn timing(operation: &Operation) -> OpTiming {
    let may_block = match (operation.side, operation.bytes) {
        _ if operation.is_racing => MayBlock::No,
        (Side::Send(SendMode::Standard | SendMode::Neighbour), NEVER_EAGER_BYTES..) => {
            MayBlock::Likely
        }
        (Side::Send(SendMode::Standard | SendMode::Neighbour), ALWAYS_EAGER_BYTES..) => {
            MayBlock::Perhaps
        }
        (Side::Send(SendMode::Opening | SendMode::Closing), _) => MayBlock::Perhaps,
        (Side::Send(SendMode::Synchronous) | Side::Receive, _) => MayBlock::Surely,
        _ => MayBlock::No,
    };
    let is_buffer = operation.side == Side::Receive && !operation.has_exact_size;
    OpTiming {
        posted_ns: operation.posted.time_ns,
        blocked_ns: operation.blocked_ns,
        end_ns: operation.end_ns,
        thread: operation.completing_thread,
        may_block,
        is_shared: operation.is_shared,
        bytes: operation.bytes.max(0) as u64,
        signature: match u64::try_from(operation.bytes) {
            Ok(bytes) if !operation.is_racing => [if is_buffer { 0 } else { bytes }, bytes],
            _ => [0, u64::MAX],
        },
    }
}
