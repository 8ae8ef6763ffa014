//! How many bytes a call sends and receives, from what the probes have copied of it.

use std::ops::Range;

use kpx_binary::accessors::Neighbours;
use kpx_common::calls::{Blocks, Collective, Partner, Volume};
use kpx_common::events::{COUNTS_FOLLOW, UNKNOWN_BYTES, slot};
use kpx_records::NO_PEER;
use kpx_records::calls::{Argument, Operation, Pattern, ProbeId};

use super::invocation::Invocation;
use crate::collect::event::decode;

/// One direction of a call.
struct Side<'a> {
    call: &'a Invocation<'a>,
    /// In `Enter::sides`, and also the slot of its vector.
    index: u16,
    buffer: Argument,
    count: Argument,
    counts: Argument,
    datatype: Argument,
}

fn known(bytes: u64) -> Option<u64> {
    (bytes != UNKNOWN_BYTES).then_some(bytes)
}

impl Side<'_> {
    fn is_vector(&self) -> bool {
        self.call.call.has(self.counts)
    }

    /// The bytes of these entries of a vector that the probe has copied, and not added up.
    fn copied_blocks(&self, entries: Range<u64>) -> Option<u64> {
        let width = if ProbeId(self.call.enter.header.subject).is_large() {
            8
        } else {
            4
        };
        let counts = self.call.array(self.index);
        let counts = counts.get(entries.start as usize * width..entries.end as usize * width)?;
        let sum = (counts.chunks_exact(width).map(decode::<u64>)).try_fold(0, u64::checked_add)?;
        sum.checked_mul(known(self.call.enter.sides[usize::from(self.index)].bytes)?)
    }

    /// `missing` is as in `Neighbours`.
    fn neighbours_blocks(&self, neighbours: Option<u32>, missing: u64) -> Option<u64> {
        if !self.is_vector() {
            return self.all_blocks(neighbours.map(|it| u64::from(it - missing.count_ones())));
        }
        let listed = self
            .call
            .array(self.index)
            .get(..8 * neighbours? as usize)?;
        let blocks = (0..).zip(listed.chunks_exact(8).map(decode::<u64>));
        (blocks.filter(|(place, _)| missing.unbounded_shr(*place) & 1 == 0))
            .try_fold(0_u64, |sum, (_, bytes)| sum.checked_add(bytes))
    }
}

impl Blocks for Side<'_> {
    fn block(&self) -> Option<u64> {
        let measured = self.call.enter.sides[usize::from(self.index)];
        if self.is_vector() {
            let own = u64::try_from(self.call.enter.shape.rank).ok();
            return match measured.own {
                COUNTS_FOLLOW => self.copied_blocks(own?..own? + 1),
                bytes => known(bytes),
            };
        }
        if !self.call.call.has(self.datatype) {
            return Some(0);
        }
        // The atomics have a datatype and no count.
        match if self.call.call.has(self.count) {
            self.call.count(self.count)?
        } else {
            1
        } {
            0 => Some(0),
            count => count.checked_mul(known(measured.bytes)?),
        }
    }

    fn all_blocks(&self, ranks: Option<u64>) -> Option<u64> {
        if self.is_vector() {
            let measured = self.call.enter.sides[usize::from(self.index)];
            return match measured.own {
                COUNTS_FOLLOW => self.copied_blocks(0..ranks?),
                _ => known(measured.bytes),
            };
        }
        self.block()?.checked_mul(ranks?)
    }

    fn is_in_place(&self) -> bool {
        self.call.is_in_place(self.buffer)
    }
}

fn sides<'a>(call: &'a Invocation) -> [Side<'a>; 2] {
    use Argument as A;
    let send = Side {
        call,
        index: slot::SEND_VECTOR,
        buffer: A::SendBuffer,
        count: A::SendCount,
        counts: A::SendCounts,
        datatype: A::SendType,
    };
    let receive = Side {
        call,
        index: slot::RECEIVE_VECTOR,
        buffer: A::RecvBuffer,
        count: A::RecvCount,
        counts: A::RecvCounts,
        datatype: A::RecvType,
    };
    [send, receive]
}

pub fn own_block(call: &Invocation) -> Option<Partner> {
    let [send, receive] = sides(call);
    Partner::own(call.enter.shape, &send, &receive)
}

/// The bytes at a place among a neighbourhood collective's sources or destinations.
pub fn of_neighbour(call: &Invocation, is_source: bool, place: u64) -> Option<u64> {
    match &sides(call)[usize::from(is_source)] {
        side if side.is_vector() => known(decode(
            call.array(side.index).chunks_exact(8).nth(place as usize)?,
        )),
        side => side.block(),
    }
}

/// A receive counts with the size of its buffer here.
pub fn of(call: &Invocation, neighbours: impl FnOnce() -> Option<Neighbours>) -> Volume {
    use Argument as A;
    let [send, receive] = sides(call);
    let (sent, received) = match call.call.operation {
        Operation::Collective(pattern @ (Pattern::NeighbourGather | Pattern::NeighbourToAll)) => {
            let neighbours = neighbours();
            let (sources, destinations) = neighbours
                .map(|counts| (counts.sources, counts.destinations))
                .unzip();
            let missing = neighbours.map_or(0, |it| it.missing);
            let sent = if pattern == Pattern::NeighbourGather {
                send.block()
            } else {
                send.neighbours_blocks(destinations, missing)
            };
            (sent, receive.neighbours_blocks(sources, missing))
        }
        Operation::Collective(pattern) => {
            let mark = call.abi.map_or(0, |abi| abi.root);
            let collective = Collective {
                pattern,
                shape: call.enter.shape,
                root: call.int(A::Root).map(|root| (root, mark)),
                leaves_out_first: call.call.leaves_out_first(),
            };
            return collective.volume(&send, &receive);
        }
        operation => {
            let is_void = |peer| call.call.has(peer) && call.peer(peer) == NO_PEER;
            let only_fetches = call
                .handle(A::Op)
                .is_some_and(|it| Some(it) == call.predefined.no_op);
            let source = if operation == Operation::OneSided {
                A::Dest
            } else {
                A::Source
            };
            (
                if is_void(A::Dest) || only_fetches {
                    Some(0)
                } else {
                    send.block()
                },
                if is_void(source) {
                    Some(0)
                } else {
                    receive.block()
                },
            )
        }
    };
    Volume { sent, received }
}
