//! Records one process's finished calls: their bytes, requests and communicators.

use kpx_common::calls::Volume;
use kpx_common::events::Enter;
use kpx_common::status::Status;
use kpx_records::calls::{Argument, CallId, Mode, Operation};
use kpx_records::{ANY, NO_PEER, Outcome, RequestChange, SiteInterval, UNKNOWN_PEER, Underway};

use super::communicators::Communicators;
use super::invocation::Invocation;
use super::log::{CallLog, Envelope, FinishedCall};
use super::partners::GroupReadings;
use super::requests::{PendingReceive, PendingRequest, Requests};
use super::totals::{SiteIndex, SiteTable, SiteTotals};
use super::volume;
use crate::collect::code::ProcessCode;

/// A call whose exit is awaited.
pub struct OpenCall {
    pub enter: Enter,
    pub id: CallId,
    pub location: u32,
    /// `None` for the calls that bound the run, which are not reported.
    site: Option<SiteIndex>,
    /// How much of its time earlier intervals have had.
    recorded_ns: u64,
    /// As the recorder has measured it.
    pub volume: Option<Volume>,
}

#[derive(Default)]
pub struct CallTracker {
    sites: SiteTable,
    requests: Requests,
    pub communicators: Communicators,
    groups: GroupReadings,
    /// The recorder has the counts and the bytes, so single calls add only their times.
    pub is_counted_elsewhere: bool,
}

impl CallTracker {
    #[inline(always)]
    pub fn begin(&mut self, enter: &Enter, id: CallId, location: u32) -> OpenCall {
        let is_reported = !matches!(id.call().operation, Operation::Init | Operation::Finalize);
        let site = is_reported.then(|| self.sites.index(id, location));
        if let Some(site) = site.filter(|_| !self.is_counted_elsewhere) {
            self.sites.at(site).totals.count += 1;
        }
        match id.call().operation {
            _ if id.call().frees_communicator() => self.communicators.doubt(
                enter.handle_in | id.call().handle_mark(),
                enter.header.time_ns,
            ),
            Operation::Finalize => self.communicators.doubt_all(enter.header.time_ns),
            _ => {}
        }
        OpenCall {
            enter: *enter,
            id,
            location,
            site,
            recorded_ns: 0,
            volume: None,
        }
    }

    /// Records a call's time so far, so that a long call shows in every interval that it spans.
    #[inline]
    pub fn record_time(&mut self, open: &mut OpenCall, so_far_ns: u64) {
        if let Some(site) = open.site {
            let total_ns = &mut self.sites.at(site).totals.time_ns;
            *total_ns = total_ns.saturating_add(so_far_ns.saturating_sub(open.recorded_ns));
        }
        open.recorded_ns = so_far_ns;
    }

    pub fn underway(&self, open: &OpenCall) -> Underway {
        let argument = |argument| {
            let position = open.id.call().position(argument)?;
            open.enter.arguments.get(position).copied()
        };
        Underway {
            call: open.id.number(),
            start_ns: open.enter.header.time_ns,
            communicator: argument(Argument::Comm)
                .map_or(0, |handle| self.communicators.id_of(handle)),
            receive_tag: argument(Argument::RecvTag).map_or(ANY, |tag| ANY.max(tag as i32)),
        }
    }

    #[inline(always)]
    pub fn finish(
        &mut self,
        open: &OpenCall,
        call: &Invocation,
        log: &mut CallLog,
        code: &ProcessCode,
    ) {
        let outcome = match call.exit {
            None => Outcome::Unfinished,
            Some(exit) if exit.result != 0 => Outcome::Failed,
            Some(exit) if call.call.has(Argument::Flag) && exit.flag == 0 => Outcome::NothingYet,
            Some(_) => Outcome::Done,
        };
        let handle = call.handle(Argument::Comm);
        let destination = if call.call.has(Argument::Root) {
            Argument::Root
        } else {
            Argument::Dest
        };
        let start_ns = call.enter.header.time_ns;
        let mut finished = FinishedCall {
            call: open.id.number(),
            location: open.location,
            start_ns,
            end_ns: call.exit.map_or(start_ns, |exit| exit.header.time_ns),
            outcome,
            communicator: self.communicator(call, code),
            send: Envelope {
                peer: call.peer(destination),
                tag: call.send_tag(),
                bytes: Some(0),
            },
            receive: Envelope {
                peer: call.peer(Argument::Source),
                tag: call.tag(Argument::RecvTag),
                bytes: Some(0),
            },
            new_communicator: 0,
        };
        if let Some(site) = open.site {
            match outcome {
                Outcome::Unfinished => self.sites.at(site).totals.unfinished += 1,
                _ => self.sites.at(site).add_duration(open.recorded_ns),
            }
            if matches!(outcome, Outcome::Done | Outcome::Unfinished) {
                let neighbours = || self.communicators.neighbours(handle?, code);
                let volume = call.volume.unwrap_or_else(|| volume::of(call, neighbours));
                if call.call.has_partners() {
                    self.groups
                        .log_partners(call, &mut self.communicators, code, log);
                }
                let is_wildcard = finished.receive.peer == ANY;
                self.apply(site, call, volume, &mut finished, log);
                if is_wildcard && finished.receive.peer != ANY {
                    log.add_hidden_wildcard();
                }
            }
        }
        log.add_call(&finished);
    }

    #[inline(always)]
    fn communicator(&mut self, call: &Invocation, code: &ProcessCode) -> u32 {
        let peers = [call.peer(Argument::Dest), call.peer(Argument::Source)];
        match call.handle(Argument::Comm) {
            Some(handle) => (self.communicators).used(
                handle,
                call.enter.shape,
                peers,
                call.predefined.comm_world,
                code,
            ),
            None => call.object().map_or(0, |raw| {
                self.communicators.used_object(call, raw, peers, code)
            }),
        }
    }

    fn apply(
        &mut self,
        site: SiteIndex,
        call: &Invocation,
        volume: Volume,
        finished: &mut FinishedCall,
        log: &mut CallLog,
    ) {
        let made = call.made(Argument::HandleOut);
        match call.call.operation {
            _ if call.call.makes_communicator() => {
                finished.new_communicator =
                    made.map_or(0, |handle| self.communicators.made(handle, call, finished));
                self.post(call.made(Argument::RequestOut), None, log);
            }
            _ if call.call.frees_communicator() => {
                finished.communicator = self
                    .communicators
                    .freed(call.enter.handle_in | call.call.handle_mark())
            }
            Operation::Message
            | Operation::Collective(_)
            | Operation::OneSided
            | Operation::File => self.transfer(site, call, volume, made, finished, log),
            Operation::Probe => {
                note_status(call, finished);
                if let Some(message) = made {
                    if finished.receive.peer == NO_PEER {
                        self.requests.empty_message = made;
                    }
                    log.add_request(
                        self.requests.match_message(message),
                        RequestChange::Posted,
                        finished.receive,
                    );
                }
            }
            Operation::Start => self.start(site, call, log),
            Operation::Complete if call.exit.is_some() => self.complete(call, log),
            Operation::Cancel => log.add_request(
                self.requests.number(call.enter.handle_in),
                RequestChange::CancelAsked,
                Envelope::UNKNOWN,
            ),
            Operation::FreeRequest => log.add_request(
                self.requests.free(call.enter.handle_in),
                RequestChange::Freed,
                Envelope::UNKNOWN,
            ),
            Operation::Other => {
                let request = call.handle(Argument::Request);
                if let Some(number) =
                    request.and_then(|it| self.requests.mark_ready(it, call.ready_partitions()))
                {
                    log.add_request(number, RequestChange::Readied, Envelope::UNKNOWN);
                }
                self.post(made, None, log)
            }
            _ => {}
        }
    }

    fn post(&mut self, request: Option<u64>, receive: Option<PendingReceive>, log: &mut CallLog) {
        if let Some(handle) = request {
            let number = self.requests.post(handle, receive);
            log.add_request(number, RequestChange::Posted, Envelope::UNKNOWN);
        }
    }

    fn transfer(
        &mut self,
        site: SiteIndex,
        call: &Invocation,
        mut volume: Volume,
        request: Option<u64>,
        finished: &mut FinishedCall,
        log: &mut CallLog,
    ) {
        let (sends, receives) = (call.call.sends(), call.call.receives());
        let has_sender = match call.call.has(Argument::HandleIn) {
            true => Some(call.enter.handle_in) != self.requests.empty_message,
            false => call.int(Argument::Source).is_none() || finished.receive.peer != NO_PEER,
        };
        if !has_sender {
            volume.received = Some(0);
        }
        let receives = receives && has_sender;
        (finished.send.bytes, finished.receive.bytes) = (volume.sent, volume.received);
        if call.call.has(Argument::HandleIn) {
            finished.receive.peer = UNKNOWN_PEER;
            log.add_request(
                self.requests.take_message(call.enter.handle_in),
                RequestChange::Completed,
                Envelope::UNKNOWN,
            );
        }
        if call.call.mode == Mode::Persistent {
            let number = request.map_or(0, |handle| {
                self.requests.prepare(
                    handle,
                    volume,
                    [sends, receives],
                    call.int(Argument::Partitions).unwrap_or(0) as u64,
                )
            });
            return log.add_request(number, RequestChange::Prepared, Envelope::UNKNOWN);
        }
        let receive = self.record_posting(site, volume, sends, receives);
        if request.is_some() {
            self.post(request, receive, log);
        } else if let Some(receive) = receive {
            let status = note_status(call, finished);
            self.record_arrival(receive, status);
        }
    }

    /// Records what is known when an operation begins, and returns what is not.
    fn record_posting(
        &mut self,
        index: SiteIndex,
        volume: Volume,
        sends: bool,
        receives: bool,
    ) -> Option<PendingReceive> {
        if !self.is_counted_elsewhere {
            let site = self.sites.at(index);
            site.add_sent(volume.sent);
            if sends {
                site.add_size(volume.size(receives));
            }
            if !receives {
                site.add_received(volume.received, false);
            }
        }
        receives.then_some(PendingReceive {
            site: index,
            buffer_bytes: volume.received,
            is_exchange: sends,
        })
    }

    fn record_arrival(&mut self, receive: PendingReceive, status: Option<Status>) {
        if self.is_counted_elsewhere || status.is_some_and(|it| it.cancelled) {
            return;
        }
        let bytes = status.and_then(|it| it.bytes_within(receive.buffer_bytes));
        let site = self.sites.at(receive.site);
        site.add_received(bytes.or(receive.buffer_bytes), bytes.is_none());
        if !receive.is_exchange {
            site.add_size(bytes.or(receive.buffer_bytes));
        }
    }

    fn start(&mut self, site: SiteIndex, call: &Invocation, log: &mut CallLog) {
        for index in 0..call.int(Argument::Length).unwrap_or(1).max(0) as usize {
            let handle = call.request(index);
            let Some((handle, request)) =
                handle.and_then(|handle| Some((handle, self.requests.start(handle)?)))
            else {
                self.record_posting(site, Volume::UNKNOWN, false, false);
                log.add_request(0, RequestChange::Started, Envelope::UNKNOWN);
                if handle.is_none() {
                    break;
                }
                continue;
            };
            let receive =
                self.record_posting(site, request.volume, request.sends, request.receives);
            self.requests.push(
                handle,
                PendingRequest {
                    number: request.number,
                    receive,
                },
            );
            log.add_request(request.number, RequestChange::Started, Envelope::UNKNOWN);
        }
    }

    fn complete(&mut self, call: &Invocation, log: &mut CallLog) {
        for (position, status_position) in call.completed() {
            let Some(handle) = call.request(position) else {
                break;
            };
            if Some(handle) == call.predefined.request_null {
                continue;
            }
            let request = self.requests.complete(handle);
            // The status of a send holds nothing.
            let is_described = |it: PendingReceive| {
                !it.is_exchange || call.abi.is_some_and(|abi| abi.describes_exchanges)
            };
            let status = call
                .status(status_position)
                .filter(|_| request.is_none_or(|it| it.receive.is_some_and(is_described)));
            if let Some(receive) = request.and_then(|request| request.receive) {
                self.record_arrival(receive, status);
            }
            let cancelled = status.is_some_and(|status| status.cancelled);
            let change = if cancelled {
                RequestChange::Cancelled
            } else {
                RequestChange::Completed
            };
            log.add_request(
                request.map_or(0, |request| request.number),
                change,
                status.map_or(Envelope::UNKNOWN, |status| envelope(call, status)),
            );
        }
    }

    /// For when calls that make or complete requests went unseen.
    pub fn lose_track(&mut self, of_persistent_too: bool) {
        self.requests.abandon_pending();
        if of_persistent_too {
            self.requests.forget_persistent();
        }
    }

    pub fn site(&mut self, call: CallId, location: u32) -> &mut SiteTotals {
        let index = self.sites.index(call, location);
        self.sites.at(index)
    }

    pub fn take_sites(&mut self) -> Vec<SiteInterval> {
        for receive in std::mem::take(&mut self.requests.abandoned) {
            self.record_arrival(receive, None);
        }
        self.communicators.renew_allowance();
        self.groups.end_interval();
        self.sites.take()
    }
}

fn envelope(call: &Invocation, status: Status) -> Envelope {
    Envelope {
        peer: call.translate_peer(status.source),
        tag: status.tag.max(ANY),
        bytes: Some(status.bytes),
    }
}

/// Puts the call's own status, if it has one, in the place of what was posted.
fn note_status(call: &Invocation, finished: &mut FinishedCall) -> Option<Status> {
    let status = call.status(0)?;
    finished.outcome = Outcome::DoneWithStatus;
    finished.receive.bytes = Some(status.bytes);
    if call.call.operation != Operation::File {
        finished.receive = envelope(call, status);
    }
    Some(status)
}
