//! A process's requests, from their posting to their completion.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::waits::call_cursor::{CallRow, Envelope, RequestRow};
use crate::waits::communicator::Channel;
use crate::waits::directory::ProcessIndex;
use crate::waits::kinds::Role;
use crate::waits::matching::{Lock, MatchResult, NEVER, NO_OPERATION, OperationId, Operations};

/// What one process has open on a window.
#[derive(Clone, Default)]
pub struct Epochs {
    /// By target, or `None` for all.
    pub locks: BTreeMap<Option<ProcessIndex>, Lock>,
    /// The bytes that are under way, by target.
    pub unflushed: BTreeMap<ProcessIndex, i64>,
    /// The group of `MPI_Win_start`, if it is known.
    pub access: Option<Vec<i32>>,
    /// The receives of `MPI_Win_post`; empty if they were not seen.
    pub exposure: Vec<Posting>,
}

/// The operations that one call, or one start of a persistent request, has posted.
#[derive(Clone, Copy)]
pub struct Posting {
    /// A send or a collective call.
    pub outgoing: OperationId,
    pub receive: OperationId,
    pub communicator: u32,
    /// It may wait for something that is not followed.
    pub is_unknown: bool,
    /// The size of its largest message; `None` if it has none.
    pub bytes: Option<u64>,
    pub is_cancelling: bool,
    /// Whether its status describes its receive.
    pub has_status: bool,
}

impl Posting {
    pub const NOTHING: Self = Self {
        outgoing: NO_OPERATION,
        receive: NO_OPERATION,
        communicator: 0,
        is_unknown: false,
        bytes: None,
        is_cancelling: false,
        has_status: false,
    };
    pub const UNKNOWN: Self = Self {
        is_unknown: true,
        ..Self::NOTHING
    };
}

/// The arguments of a call that posts something.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub role: Role,
    pub channel: Channel,
    pub communicator: u32,
    pub send: Envelope,
    pub receive: Envelope,
}

/// The call that made a persistent collective.
#[derive(Clone)]
pub struct PreparedCollective {
    pub row: CallRow,
    pub partners: Arc<[RequestRow]>,
    /// Members may start them in any order, but make them in one.
    pub ordinal: u32,
}

/// Requests are numbered in turn, and most complete before so many more are made.
const RECENT_REQUESTS: usize = 16;

/// By their numbers.
#[derive(Clone, Default)]
pub struct PendingRequests {
    /// Each at the remainder of its number, until a later one takes that place.
    recent: Vec<Option<(u64, Posting)>>,
    in_recent: usize,
    older: FxHashMap<u64, Posting>,
}

impl PendingRequests {
    #[inline]
    pub fn len(&self) -> usize {
        self.in_recent + self.older.len()
    }

    /// Returns the posting that had the number.
    #[inline]
    pub fn insert(&mut self, request: u64, posting: Posting) -> Option<Posting> {
        let replaced = self.remove(request);
        if self.recent.is_empty() {
            self.recent = vec![None; RECENT_REQUESTS];
        }
        let slot = &mut self.recent[request as usize % RECENT_REQUESTS];
        match *slot {
            Some((request, posting)) => drop(self.older.insert(request, posting)),
            None => self.in_recent += 1,
        }
        *slot = Some((request, posting));
        replaced
    }

    #[inline]
    pub fn remove(&mut self, request: u64) -> Option<Posting> {
        let slot = self.recent.get_mut(request as usize % RECENT_REQUESTS)?;
        match slot.take_if(|it| it.0 == request) {
            Some((_, posting)) => {
                self.in_recent -= 1;
                Some(posting)
            }
            None if self.older.is_empty() => None,
            None => self.older.remove(&request),
        }
    }

    pub fn get_mut(&mut self, request: u64) -> Option<&mut Posting> {
        match self.recent.get_mut(request as usize % RECENT_REQUESTS)? {
            Some((number, posting)) if *number == request => Some(posting),
            _ => self.older.get_mut(&request),
        }
    }

    fn drain(&mut self) -> impl Iterator<Item = Posting> {
        self.in_recent = 0;
        let recent = self.recent.iter_mut().filter_map(Option::take);
        recent.chain(self.older.drain()).map(|it| it.1)
    }
}

#[derive(Clone, Default)]
pub struct Requests {
    pub pending: PendingRequests,
    /// The postings of those pending ones that have several.
    pub parts: FxHashMap<u64, Vec<Posting>>,
    pub persistent: FxHashMap<u64, Arguments>,
    pub prepared_collectives: FxHashMap<u64, PreparedCollective>,
    /// By communicator and call, how many of those have been made.
    pub prepared_counts: FxHashMap<(u32, u32), u32>,
    /// By window.
    pub epochs: FxHashMap<u32, Epochs>,
    /// The receive of a message that a probe has seen, and its communicator and source as named.
    pub peeked: Option<(OperationId, u32, i32)>,
}

impl Requests {
    /// For when completions will go unseen.
    pub fn abandon(&mut self, operations: &mut Operations) {
        let parts = self.parts.drain().flat_map(|it| it.1);
        let exposures = self.epochs.drain().flat_map(|it| it.1.exposure);
        for posting in self.pending.drain().chain(parts).chain(exposures) {
            let_go(posting, operations);
        }
        self.forget_peek(operations);
    }

    pub fn forget_peek(&mut self, operations: &mut Operations) {
        if let Some((id, ..)) = self.peeked.take() {
            operations.decide(id, MatchResult::Unknown);
        }
    }
}

/// For operations that will not be seen to complete.
pub fn let_go(posting: Posting, operations: &mut Operations) {
    for id in [posting.outgoing, posting.receive] {
        if id != NO_OPERATION {
            operations[id].end_ns = NEVER;
            operations.release(id);
        }
    }
}
