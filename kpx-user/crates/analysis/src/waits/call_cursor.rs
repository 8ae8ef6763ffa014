//! Reads one thread's `Calls` records row by row.

use std::collections::VecDeque;

use kpx_records::{Calls, Outcome, RequestChange, prefetch};

/// No time of a recording is taken to be later, so that sums of two cannot overflow.
pub const LATEST_NS: u64 = 1 << 62;

/// By their numbers. `try_from` is a call into another crate for each row.
const OUTCOMES: [Outcome; 5] = [
    Outcome::Done,
    Outcome::DoneWithStatus,
    Outcome::NothingYet,
    Outcome::Failed,
    Outcome::Unfinished,
];
const CHANGES: [RequestChange; 10] = [
    RequestChange::Posted,
    RequestChange::Prepared,
    RequestChange::Started,
    RequestChange::Completed,
    RequestChange::CancelAsked,
    RequestChange::Cancelled,
    RequestChange::Freed,
    RequestChange::Readied,
    RequestChange::SendsTo,
    RequestChange::ReceivesFrom,
];
/// In rows. There are more columns than a processor follows by itself.
const PREFETCHED_EVERY: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub peer: i32,
    pub tag: i32,
    /// Negative if unknown.
    pub bytes: i64,
}

#[derive(Clone, Copy)]
pub struct CallRow {
    pub call: u32,
    pub location: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub outcome: Outcome,
    pub communicator: u32,
    pub send: Envelope,
    pub receive: Envelope,
}

#[derive(Clone, Copy)]
pub struct RequestRow {
    pub request: u64,
    pub change: RequestChange,
    pub status: Envelope,
}

impl RequestRow {
    /// Whether it has a neighbour or a member of a group in `status`, and no request.
    pub fn is_partner(&self) -> bool {
        matches!(
            self.change,
            RequestChange::SendsTo | RequestChange::ReceivesFrom
        )
    }
}

#[derive(Clone, Default)]
pub struct CallCursor {
    pub thread: u32,
    batch: Calls,
    later: VecDeque<Calls>,
    row: usize,
    request_row: usize,
    request: u64,
    /// What the next gap counts from, and the time before which the next call cannot start.
    origin_ns: u64,
    last_end_ns: u64,
}

/// Whether the columns agree in length.
pub fn is_well_formed(calls: &Calls) -> bool {
    let by_call = [
        calls.location.len(),
        calls.gap_ns.len(),
        calls.duration_ns.len(),
        calls.outcome.len(),
        calls.communicator.len(),
        calls.send_peer.len(),
        calls.send_tag.len(),
        calls.send_bytes.len(),
        calls.receive_peer.len(),
        calls.receive_tag.len(),
        calls.receive_bytes.len(),
        calls.requests.len(),
    ];
    let by_request = [
        calls.request_delta.len(),
        calls.request_change.len(),
        calls.request_peer.len(),
        calls.request_tag.len(),
        calls.request_bytes.len(),
    ];
    let requests: u64 = calls.requests.iter().copied().map(u64::from).sum();
    by_call == [calls.call.len(); 12] && by_request.map(|length| length as u64) == [requests; 5]
}

impl CallCursor {
    pub fn new(thread: u32) -> Self {
        Self {
            thread,
            ..Self::default()
        }
    }

    /// The record has to be well formed.
    pub fn push(&mut self, calls: Calls) {
        if !calls.call.is_empty() {
            self.later.push_back(calls);
            self.next_batch();
        }
    }

    fn next_batch(&mut self) {
        if self.row == self.batch.call.len() {
            self.batch = self.later.pop_front().unwrap_or_default();
            (self.row, self.request_row, self.request) = (0, 0, 0);
            self.origin_ns = self.batch.start_ns;
        }
    }

    #[inline]
    pub fn next_start_ns(&self) -> Option<u64> {
        let gap_ns = *self.batch.gap_ns.get(self.row)?;
        Some((self.origin_ns.saturating_add(gap_ns)).clamp(self.last_end_ns, LATEST_NS))
    }

    fn prefetch(&self) {
        fn ahead<T>(row: usize, columns: &[&Vec<T>]) {
            let rows = row + PREFETCHED_EVERY..row + 2 * PREFETCHED_EVERY;
            (columns.iter().filter_map(|it| it.get(rows.clone()))).for_each(prefetch);
        }
        let (it, row) = (&self.batch, self.row);
        ahead(
            row,
            &[&it.call, &it.location, &it.communicator, &it.requests],
        );
        ahead(row, &[&it.gap_ns, &it.duration_ns]);
        ahead(row, &[&it.outcome, &it.send_peer, &it.send_tag]);
        ahead(row, &[&it.receive_peer, &it.receive_tag]);
        ahead(row, &[&it.send_bytes, &it.receive_bytes]);
        // A call has between one and two requests, as a rule.
        for row in [self.request_row, self.request_row + PREFETCHED_EVERY] {
            ahead(row, &[&it.request_delta, &it.request_bytes]);
            ahead(
                row,
                &[&it.request_change, &it.request_peer, &it.request_tag],
            );
        }
    }

    /// The next call, if it starts before a time. Its requests replace the content of `changes`.
    #[inline]
    pub fn next_before(&mut self, time_ns: u64, changes: &mut Vec<RequestRow>) -> Option<CallRow> {
        let start_ns = self.next_start_ns().filter(|&start| start < time_ns)?;
        let (calls, at) = (&self.batch, self.row);
        if at % PREFETCHED_EVERY == 0 {
            self.prefetch();
        }
        let row = CallRow {
            call: calls.call[at],
            location: calls.location[at],
            start_ns,
            end_ns: (start_ns.saturating_add(calls.duration_ns[at])).min(LATEST_NS),
            outcome: *(OUTCOMES.get(calls.outcome[at] as usize)).unwrap_or(&Outcome::Failed),
            communicator: calls.communicator[at],
            send: Envelope {
                peer: calls.send_peer[at],
                tag: calls.send_tag[at],
                bytes: calls.send_bytes[at],
            },
            receive: Envelope {
                peer: calls.receive_peer[at],
                tag: calls.receive_tag[at],
                bytes: calls.receive_bytes[at],
            },
        };
        changes.clear();
        let first = self.request_row;
        self.request_row += calls.requests[at] as usize;
        for at in first..self.request_row {
            self.request = self.request.wrapping_add_signed(calls.request_delta[at]);
            changes.push(RequestRow {
                request: self.request,
                change: *(CHANGES.get(calls.request_change[at] as usize))
                    .unwrap_or(&RequestChange::Freed),
                status: Envelope {
                    peer: calls.request_peer[at],
                    tag: calls.request_tag[at],
                    bytes: calls.request_bytes[at],
                },
            });
        }
        (self.row, self.origin_ns, self.last_end_ns) = (at + 1, row.end_ns, row.end_ns);
        if self.row == calls.call.len() {
            self.next_batch();
        }
        Some(row)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_hold_every_value_of_the_schema() {
        for number in 0..32_i32 {
            let place = number as usize;
            assert_eq!(OUTCOMES.get(place).copied(), number.try_into().ok());
            assert_eq!(CHANGES.get(place).copied(), number.try_into().ok());
        }
    }
}
