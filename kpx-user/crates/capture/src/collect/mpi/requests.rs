//! Follows requests from the call that makes them to the call that completes them.
//!
//! Handles do not identify requests. A library reuses them, and gives one shared handle to every
//! send that finished at once, and to a receive from `MPI_PROC_NULL`.
//! So each handle has a queue, and each request a number of its own.

use std::collections::VecDeque;

use kpx_common::calls::Volume;
use rustc_hash::FxHashMap;

use super::totals::SiteIndex;

/// A queue grows only on a shared handle, or while completions are not probed.
const LONGEST_QUEUE: usize = 4096;
const MOST_HANDLES: usize = 1 << 18;

/// A receive whose size is known only when it completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingReceive {
    pub site: SiteIndex,
    pub buffer_bytes: Option<u64>,
    /// Its call sends too, and the site's histogram of sizes has that message.
    pub is_exchange: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingRequest {
    pub number: u64,
    pub receive: Option<PendingReceive>,
}

#[derive(Clone, Copy, Debug)]
pub struct PersistentRequest {
    pub number: u64,
    pub volume: Volume,
    pub sends: bool,
    pub receives: bool,
    /// Those that it has, if any, and those that have been marked ready since its start.
    pub partitions: u64,
    pub ready: u64,
}

#[derive(Default)]
pub struct Requests {
    last_number: u64,
    pending: FxHashMap<u64, VecDeque<PendingRequest>>,
    persistent: FxHashMap<u64, PersistentRequest>,
    /// Matched messages, which have handles of their own.
    messages: FxHashMap<u64, u64>,
    /// The handle that a probe of `MPI_PROC_NULL` has given.
    pub empty_message: Option<u64>,
    /// Receives whose completion will never be seen.
    pub abandoned: Vec<PendingReceive>,
}

impl Requests {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn post(&mut self, handle: u64, receive: Option<PendingReceive>) -> u64 {
        let number = self.next_number();
        self.persistent.remove(&handle);
        self.push(handle, PendingRequest { number, receive });
        number
    }

    pub fn prepare(
        &mut self,
        handle: u64,
        volume: Volume,
        [sends, receives]: [bool; 2],
        partitions: u64,
    ) -> u64 {
        let number = self.next_number();
        self.persistent.insert(
            handle,
            PersistentRequest {
                number,
                volume,
                sends,
                receives,
                partitions,
                ready: 0,
            },
        );
        number
    }

    pub fn start(&mut self, handle: u64) -> Option<PersistentRequest> {
        let request = self.persistent.get_mut(&handle)?;
        request.ready = 0;
        Some(*request)
    }

    /// Returns the request's number if these were its last partitions.
    pub fn mark_ready(&mut self, handle: u64, partitions: u64) -> Option<u64> {
        let request = self.persistent.get_mut(&handle)?;
        request.ready = request.ready.saturating_add(partitions);
        (partitions > 0 && request.ready == request.partitions).then_some(request.number)
    }

    pub fn push(&mut self, handle: u64, request: PendingRequest) {
        if self.pending.len() > MOST_HANDLES {
            self.abandon_pending();
        }
        let queue = self.pending.entry(handle).or_default();
        // A receive in progress never shares its handle, so what is in the queue has long finished.
        let is_receive = |request: &PendingRequest| request.receive.is_some();
        if is_receive(&request)
            || queue.front().is_some_and(is_receive)
            || queue.len() >= LONGEST_QUEUE
        {
            self.abandoned
                .extend(queue.drain(..).filter_map(|stale| stale.receive));
        }
        queue.push_back(request);
    }

    pub fn number(&self, handle: u64) -> u64 {
        self.pending
            .get(&handle)
            .and_then(VecDeque::front)
            .map_or(0, |request| request.number)
    }

    pub fn complete(&mut self, handle: u64) -> Option<PendingRequest> {
        self.pending.get_mut(&handle)?.pop_front()
    }

    pub fn free(&mut self, handle: u64) -> u64 {
        let pending = self.complete(handle);
        self.abandoned
            .extend(pending.and_then(|request| request.receive));
        let persistent = self
            .persistent
            .remove(&handle)
            .map(|request| request.number);
        pending
            .map(|request| request.number)
            .or(persistent)
            .unwrap_or(0)
    }

    pub fn match_message(&mut self, handle: u64) -> u64 {
        let number = self.next_number();
        self.messages.insert(handle, number);
        number
    }

    pub fn take_message(&mut self, handle: u64) -> u64 {
        self.messages.remove(&handle).unwrap_or(0)
    }

    /// For when calls went unseen, and any handle may have changed hands.
    pub fn abandon_pending(&mut self) {
        self.abandoned.extend(
            self.pending
                .drain()
                .flat_map(|(_, queue)| queue)
                .filter_map(|request| request.receive),
        );
        self.messages.clear();
    }

    pub fn forget_persistent(&mut self) {
        self.persistent.clear();
    }
}

#[cfg(test)]
mod tests {
    use kpx_records::calls::CallId;

    use super::super::totals::SiteTable;
    use super::*;

    #[test]
    fn sends_that_share_a_handle_complete_in_order() {
        let mut requests = Requests::default();
        let numbers = [requests.post(7, None), requests.post(7, None)];
        assert_eq!(
            [0, 1].map(|_| requests.complete(7).unwrap().number),
            numbers
        );
        assert_eq!(requests.complete(7), None);
    }

    #[test]
    fn a_reused_handle_abandons_the_receive_that_had_it() {
        let site = SiteTable::default().index(CallId::of_symbol("MPI_Irecv").unwrap(), 1);
        let receive = PendingReceive {
            site,
            buffer_bytes: Some(64),
            is_exchange: false,
        };
        let mut requests = Requests::default();
        requests.post(7, Some(receive));
        let send = requests.post(7, None);
        assert_eq!(requests.abandoned, [receive]);
        assert_eq!(
            requests.complete(7),
            Some(PendingRequest {
                number: send,
                receive: None
            })
        );
    }
}
