//! Counts a call's messages by peer.

use kpx_common::calls::{Argument as A, Volume};
use kpx_common::events::UNKNOWN_BYTES;
use kpx_common::recorder::table::action;
use kpx_common::recorder::{Row, row};

use crate::call::Call;
use crate::communicators::traffic_to;
use crate::requests::{Destination, Entry, Transfer};
use crate::rows::add;
use crate::thread::Thread;

fn known(bytes: u64) -> Option<u64> {
    (bytes != UNKNOWN_BYTES).then_some(bytes)
}

#[inline(always)]
pub fn add_message(traffic: &Row, bytes: u64) {
    add(&traffic.calls, 1);
    add(&traffic.bytes_sent, bytes);
}

fn add_for_world_rank(thread: &Thread, (world_rank, more_kind): (i32, u64), bytes: Option<u64>) {
    let unknown = u64::from(bytes.is_none()) * row::SENT_UNKNOWN;
    add_message(
        traffic_to(&thread.rows, world_rank, more_kind | unknown),
        bytes.unwrap_or(0),
    );
}

fn world_rank(thread: &Thread, call: Call, rank: i32) -> i32 {
    (thread.communicators).world_rank(call.communicator().unwrap_or(0), rank, call.settings)
}

#[inline]
fn add_for_peer(thread: &Thread, call: Call, peer: (i32, u64), bytes: Option<u64>) {
    let communicator = call.communicator().unwrap_or(0);
    match bytes {
        Some(bytes) => add_message(
            thread
                .communicators
                .traffic(communicator, peer, &thread.rows, call.settings),
            bytes,
        ),
        None => add_for_world_rank(thread, (world_rank(thread, call, peer.0), peer.1), None),
    }
}

#[inline]
pub fn count(thread: &Thread, call: Call, volume: Volume) {
    match call.int(A::Dest).filter(|&it| it >= 0) {
        Some(target) if call.signature().action == action::ONE_SIDED => {
            let ways = [(0, volume.sent), (row::FETCHED, volume.received)];
            for (more_kind, bytes) in ways.into_iter().filter(|it| it.1 != Some(0)) {
                add_for_peer(thread, call, (target, more_kind), bytes);
            }
        }
        Some(peer) => add_for_peer(thread, call, (peer, 0), volume.sent),
        None if !call.is_among_neighbours() => {}
        None if !thread.partners.are_known() => add_for_world_rank(thread, (-1, 0), volume.sent),
        None => (thread.partners.destinations())
            .for_each(|it| add_for_peer(thread, call, (it.rank, 0), known(it.bytes))),
    }
}

pub fn prepare(thread: &Thread, call: Call, entry: &Entry, transfer: Transfer) {
    let destination = match call.int(A::Dest).filter(|&it| it >= 0) {
        Some(peer) => Destination::WorldRank(world_rank(thread, call, peer)),
        None if !call.is_among_neighbours() => Destination::Nobody,
        None if !thread.partners.are_known() || entry.neighbours().is_empty() => {
            Destination::WorldRank(-1)
        }
        None => {
            let places = entry
                .neighbours()
                .iter()
                .zip(thread.partners.destinations());
            Destination::Neighbours(
                places
                    .map(|(place, it)| place.set((world_rank(thread, call, it.rank), it.bytes)))
                    .count(),
            )
        }
    };
    entry.prepare(thread.waking.get(), transfer, destination);
}

pub fn start(thread: &Thread, entry: &Entry, destination: Destination, bytes: Option<u64>) {
    match destination {
        Destination::Nobody => {}
        Destination::WorldRank(rank) => add_for_world_rank(thread, (rank, 0), bytes),
        Destination::Neighbours(count) => {
            for (rank, bytes) in entry.neighbours().iter().take(count).map(|it| it.get()) {
                add_for_world_rank(thread, (rank, 0), known(bytes));
            }
        }
    }
}
