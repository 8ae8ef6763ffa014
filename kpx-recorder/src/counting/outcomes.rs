//! Adds a call that has returned to the counters, by the rules with which the tracer adds up the probes' events.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kpx_common::calls::{Argument as A, Volume};
use kpx_common::recorder::table::{action, traits};
use kpx_common::recorder::{Row, row};
use kpx_common::status::Status;

use super::traffic::{self, add_message};
use crate::call::Call;
use crate::requests::{self, Receive, Transfer};
use crate::rows::{add, size_class};
use crate::sizes;
use crate::thread::{PAUSED_IN, Thread};

/// The handle that a matched probe of `MPI_PROC_NULL` has given.
static EMPTY_MESSAGE: AtomicU64 = AtomicU64::new(0);

/// Returns its row, and what it has posted.
#[inline(always)]
pub fn count(thread: &Thread, call: Call, result: i32, ticks: u64) -> (&'static Row, Volume) {
    thread.rows.slot.open_function.store(0, Relaxed);
    let (row, volume) = match call.signature().action {
        _ if result != 0 => (site_row(thread, call, 0), Volume::NOTHING),
        action::SEND => send(thread, call),
        _ if call.has_found_nothing() => (site_row(thread, call, 0), Volume::NOTHING),
        _ => count_other(thread, call),
    };
    add(&row.calls, 1);
    if ticks != 0 {
        add(&row.ticks, ticks);
    }
    (row, volume)
}

#[inline(always)]
fn site_row(thread: &Thread, call: Call, more_kind: u64) -> &'static Row {
    thread
        .rows
        .row(thread.site(), call.frame.function() as u64 | more_kind)
}

/// What `transfer` does, for the commonest call.
#[inline(always)]
fn send(thread: &Thread, call: Call) -> (&'static Row, Volume) {
    let ([_, count, datatype, peer, _, communicator, ..], settings) =
        (&call.frame.arguments, call.settings);
    let has_peer = *peer as i32 >= 0;
    let count = if has_peer { *count as u32 } else { 0 };
    let Some(bytes) = thread
        .sizes
        .bytes(count.into(), datatype & settings.handle_mask, settings)
    else {
        return count_other(thread, call);
    };
    if has_peer {
        let traffic = (thread.communicators).traffic(
            communicator & settings.handle_mask,
            (*peer as i32, 0),
            &thread.rows,
            settings,
        );
        add_message(traffic, bytes);
    }
    let row = site_row(thread, call, size_class(Some(bytes)));
    add(&row.bytes_sent, bytes);
    add(&row.sized, 1);
    (
        row,
        Volume {
            sent: Some(bytes),
            received: Some(0),
        },
    )
}

#[inline(never)]
fn count_other(thread: &Thread, call: Call) -> (&'static Row, Volume) {
    match call.signature().action {
        action::RECEIVE => return receive(thread, call),
        action::SEND | action::MESSAGE | action::ONE_SIDED | action::FILE => {
            return transfer(thread, call, sizes::of_transfer(call, &thread.sizes));
        }
        action::COLLECTIVE if call.is_among_neighbours() => {
            thread.partners.clear();
            let of = |handle| {
                sizes::among_neighbours(
                    call,
                    thread.communicators.shape(handle),
                    &thread.sizes,
                    &thread.partners,
                )
            };
            return transfer(
                thread,
                call,
                call.handle(A::Comm).and_then(of).unwrap_or(Volume::UNKNOWN),
            );
        }
        action::COLLECTIVE => {
            let of = |handle| {
                sizes::of_collective(call, thread.communicators.shape(handle), &thread.sizes)
            };
            let unknown = if call.is(traits::SENDS) {
                Volume::UNKNOWN
            } else {
                Volume::NOTHING
            };
            return transfer(
                thread,
                call,
                call.handle(A::Comm).and_then(of).unwrap_or(unknown),
            );
        }
        action::PROBE if call.names_nobody(A::Source) => {
            call.handle_at(A::HandleOut, 0)
                .inspect(|&it| EMPTY_MESSAGE.store(it, Relaxed));
        }
        action::START => start(thread, call),
        action::COMPLETE => complete(thread, call),
        action::FREE_REQUEST => {
            if let Some(entry) = requests::find(thread.handle(0)) {
                entry.forget_persistent();
                entry
                    .take_pending(thread.waking.get())
                    .and_then(|it| arrive(thread, &it, None));
            }
        }
        action::FREE_COMMUNICATOR => thread.announce_change(),
        action::PCONTROL if call.settings.follows_pcontrol != 0 => {
            if let Some(level @ (0 | 1)) = call.int(A::Level) {
                PAUSED_IN.store(if level == 0 { thread.waking.get() } else { 0 }, Relaxed);
                thread.announce_change();
            }
        }
        _ => {}
    }
    (site_row(thread, call, 0), Volume::NOTHING)
}

/// What `transfer` does, for the other commonest call.
#[inline(always)]
fn receive(thread: &Thread, call: Call) -> (&'static Row, Volume) {
    let [_, count, datatype, ..] = &call.frame.arguments;
    if call.names_nobody(A::Source) {
        return (site_row(thread, call, 0), Volume::NOTHING);
    }
    let received = (thread.sizes).bytes(
        (*count as u32).into(),
        datatype & call.settings.handle_mask,
        call.settings,
    );
    let receive = pending(thread, call, received, false);
    let row = await_receive(thread, call, &receive, call.handle_at(A::HandleOut, 0));
    (
        row.unwrap_or_else(|| site_row(thread, call, 0)),
        Volume {
            sent: Some(0),
            received,
        },
    )
}

#[inline(always)]
fn pending(thread: &Thread, call: Call, buffer_bytes: Option<u64>, is_exchange: bool) -> Receive {
    Receive {
        site: thread.site(),
        function: call.frame.function() as u16,
        buffer_bytes,
        is_exchange,
    }
}

fn transfer(thread: &Thread, call: Call, mut volume: Volume) -> (&'static Row, Volume) {
    let has_sender = match call.has(A::HandleIn) {
        true => thread.handle(0) != EMPTY_MESSAGE.load(Relaxed),
        false => !call.names_nobody(A::Source),
    };
    if !has_sender {
        volume.received = Some(0);
    }
    let transfer = Transfer {
        volume,
        sends: call.is(traits::SENDS),
        receives: call.is(traits::RECEIVES) && has_sender,
    };
    let request = call.handle_at(A::HandleOut, 0);
    if call.is(traits::PERSISTENT) {
        request
            .and_then(requests::add)
            .inspect(|it| traffic::prepare(thread, call, it, transfer));
        return (site_row(thread, call, 0), volume);
    }
    traffic::count(thread, call, volume);
    (post(thread, call, transfer, request), volume)
}

/// Counts what is known when an operation begins.
#[inline]
fn post(thread: &Thread, call: Call, transfer: Transfer, request: Option<u64>) -> &'static Row {
    let Transfer {
        volume,
        sends,
        receives,
    } = transfer;
    let (size, received) = (
        volume.size(receives).filter(|_| sends),
        if receives { Some(0) } else { volume.received },
    );
    let unknown = u64::from(volume.sent.is_none()) * row::SENT_UNKNOWN
        + u64::from(received.is_none()) * row::RECEIVED_UNKNOWN;
    let row = site_row(thread, call, size_class(size) | unknown);
    add(&row.bytes_sent, volume.sent.unwrap_or(0));
    add(&row.bytes_received, received.unwrap_or(0));
    add(&row.sized, size.is_some().into());
    if receives {
        await_receive(
            thread,
            call,
            &pending(thread, call, volume.received, sends),
            request,
        );
    }
    row
}

/// Returns a row of the call's own site, if it has counted anything there.
#[inline(always)]
fn await_receive(
    thread: &Thread,
    call: Call,
    receive: &Receive,
    request: Option<u64>,
) -> Option<&'static Row> {
    let Some(entry) = request.and_then(requests::add) else {
        return arrive(thread, receive, call.status(0));
    };
    // A receive in progress never shares its handle, so one that is still here has long finished.
    if let Some(stale) = entry.take_pending(thread.waking.get()) {
        arrive(thread, &stale, None);
    }
    entry.post(thread.waking.get(), *receive);
    None
}

/// Without a status, a receive counts with the size of its buffer.
#[inline]
fn arrive(thread: &Thread, receive: &Receive, status: Option<Status>) -> Option<&'static Row> {
    status.is_none_or(|it| !it.cancelled).then_some(())?;
    let exact = status.and_then(|it| it.bytes_within(receive.buffer_bytes));
    let bytes = exact.or(receive.buffer_bytes);
    let certainty = match bytes {
        None => row::RECEIVED_UNKNOWN,
        Some(1..) if exact.is_none() => row::RECEIVED_AT_MOST,
        Some(_) => 0,
    };
    let size = bytes.filter(|_| !receive.is_exchange);
    let row = thread.rows.row(
        receive.site,
        u64::from(receive.function) | size_class(size) | certainty,
    );
    add(&row.bytes_received, bytes.unwrap_or(0));
    add(&row.sized, size.is_some().into());
    Some(row)
}

fn start(thread: &Thread, call: Call) {
    for handle in (0..call.length()).map(|it| thread.handle(it)) {
        match requests::find(handle).and_then(|it| Some((it, it.persistent(thread.waking.get())?)))
        {
            Some((entry, (transfer, destination))) => {
                traffic::start(thread, entry, destination, transfer.volume.sent);
                post(thread, call, transfer, Some(handle));
            }
            None => {
                // A tick, as the tracer takes only the rows that have changed.
                add(
                    &site_row(thread, call, row::SENT_UNKNOWN | row::RECEIVED_UNKNOWN).ticks,
                    1,
                );
                add(
                    &thread
                        .rows
                        .row([row::UNKNOWN_STARTS, 0], row::TRAFFIC)
                        .calls,
                    1,
                );
            }
        }
    }
}

#[inline(always)]
fn complete(thread: &Thread, call: Call) {
    let finish = |place: usize, status_place: usize| {
        let handle = (place < call.length()).then(|| thread.handle(place))?;
        let receive = requests::find(handle)?.take_pending(thread.waking.get())?;
        let is_described = !receive.is_exchange || call.settings.describes_exchanges != 0;
        arrive(
            thread,
            &receive,
            call.status(status_place).filter(|_| is_described),
        )
    };
    let index = call.int_at(A::Index, 0).map(|it| it as usize);
    let count = match index {
        Some(count) if call.has(A::Indices) => (count as isize).max(0) as usize,
        Some(_) => 1,
        None => call.length(),
    };
    for place in 0..count {
        finish(
            call.int_at(A::Indices, place)
                .map(|it| it as usize)
                .or(index)
                .unwrap_or(place),
            place,
        );
    }
}
