//! One thread's single calls, in the columns of a `Calls` record.

use kpx_common::calls::Partner;
use kpx_records::{ANY, Calls, NO_PEER, Outcome, RequestChange, UNKNOWN_PEER};

/// Long enough to compress well, short enough to cost a thousand threads little memory.
const BATCH_CALLS: usize = 2048;

/// One end of a message.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub peer: i32,
    pub tag: i32,
    pub bytes: Option<u64>,
}

impl Envelope {
    pub const UNKNOWN: Self = Self {
        peer: UNKNOWN_PEER,
        tag: ANY,
        bytes: None,
    };

    fn stored_bytes(self) -> i64 {
        self.bytes
            .and_then(|bytes| bytes.try_into().ok())
            .unwrap_or(-1)
    }
}

#[derive(Clone, Copy)]
pub struct FinishedCall {
    pub call: u32,
    pub location: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub outcome: Outcome,
    pub communicator: u32,
    pub send: Envelope,
    pub receive: Envelope,
    pub new_communicator: u32,
}

#[derive(Default)]
pub struct CallLog {
    /// All but the calls' own.
    columns: Calls,
    /// With their numbers of request rows. Filling a column at a time later is faster.
    calls: Vec<(FinishedCall, u32)>,
    last_request: u64,
    /// Request rows that belong to the next call.
    requests: u32,
}

impl CallLog {
    pub fn add_request(&mut self, number: u64, change: RequestChange, status: Envelope) {
        let columns = &mut self.columns;
        columns
            .request_delta
            .push(number.wrapping_sub(self.last_request) as i64);
        columns.push_request_change(change);
        columns.request_peer.push(status.peer);
        columns.request_tag.push(status.tag);
        columns.request_bytes.push(status.stored_bytes());
        self.last_request = number;
        self.requests += 1;
    }

    pub fn add_partner(&mut self, partner: Partner) {
        let change = if partner.is_source == 0 {
            RequestChange::SendsTo
        } else {
            RequestChange::ReceivesFrom
        };
        let peer = if partner.rank < 0 {
            NO_PEER
        } else {
            partner.rank
        };
        self.add_request(
            self.last_request,
            change,
            Envelope {
                peer,
                tag: ANY,
                bytes: Some(partner.bytes),
            },
        );
    }

    pub fn add_hidden_wildcard(&mut self) {
        self.columns.hidden_wildcards += 1;
    }

    #[inline]
    pub fn add_call(&mut self, finished: &FinishedCall) {
        self.calls
            .push((*finished, std::mem::take(&mut self.requests)));
    }

    /// For a call that only marks a moment.
    pub fn add_moment(&mut self, call: u32, time_ns: u64) {
        let nothing = Envelope {
            peer: NO_PEER,
            tag: ANY,
            bytes: Some(0),
        };
        self.add_call(&FinishedCall {
            call,
            location: 0,
            start_ns: time_ns,
            end_ns: time_ns,
            outcome: Outcome::Done,
            communicator: 0,
            send: nothing,
            receive: nothing,
            new_communicator: 0,
        });
    }

    pub fn is_full(&self) -> bool {
        self.calls.len().max(self.columns.request_delta.len()) >= BATCH_CALLS
    }

    pub fn take(&mut self, process: u32, tid: u32) -> Option<Calls> {
        let Some(start_ns) = self.calls.first().map(|it| it.0.start_ns) else {
            *self = Self::default();
            return None;
        };
        let next = with_room(self.columns.request_delta.len());
        let ends_ns = std::iter::once(start_ns).chain(self.calls.iter().map(|it| it.0.end_ns));
        let calls = Calls {
            process,
            tid,
            start_ns,
            call: column(&self.calls, |it| it.call),
            location: column(&self.calls, |it| it.location),
            gap_ns: self
                .calls
                .iter()
                .zip(ends_ns)
                .map(|(it, end_ns)| it.0.start_ns.saturating_sub(end_ns))
                .collect(),
            duration_ns: column(&self.calls, |it| it.end_ns.saturating_sub(it.start_ns)),
            outcome: column(&self.calls, |it| it.outcome.into()),
            communicator: column(&self.calls, |it| it.communicator),
            send_peer: column(&self.calls, |it| it.send.peer),
            send_tag: column(&self.calls, |it| it.send.tag),
            send_bytes: column(&self.calls, |it| it.send.stored_bytes()),
            receive_peer: column(&self.calls, |it| it.receive.peer),
            receive_tag: column(&self.calls, |it| it.receive.tag),
            receive_bytes: column(&self.calls, |it| it.receive.stored_bytes()),
            new_communicator: column(&self.calls, |it| it.new_communicator),
            requests: self.calls.iter().map(|it| it.1).collect(),
            ..std::mem::replace(&mut self.columns, next)
        };
        self.calls.clear();
        (self.last_request, self.requests) = (0, 0);
        Some(calls)
    }
}

fn column<T>(calls: &[(FinishedCall, u32)], field: impl Fn(&FinishedCall) -> T) -> Vec<T> {
    calls.iter().map(|it| field(&it.0)).collect()
}

/// Growing the columns from nothing would take dozens of allocations for each record.
fn with_room(requests: usize) -> Calls {
    Calls {
        request_delta: Vec::with_capacity(requests),
        request_change: Vec::with_capacity(requests),
        request_peer: Vec::with_capacity(requests),
        request_tag: Vec::with_capacity(requests),
        request_bytes: Vec::with_capacity(requests),
        ..Calls::default()
    }
}
