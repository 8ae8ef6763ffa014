//! How many bytes a call has moved, as MPI itself tells the sizes.

use core::cell::Cell;

use kpx_common::calls::{Argument as A, Blocks, Collective, Partner, Pattern, Volume};
use kpx_common::capture::MAX_NEIGHBOURS;
use kpx_common::handles::{Shape, integer, standard};
use kpx_common::recorder::Settings;
use kpx_common::recorder::table::{action, traits};

use crate::call::Call;
use crate::mpi;
use crate::partners::Partners;
use crate::rows::hash;

const KNOWN_DATATYPES: usize = 32;

/// Handles and sizes of predefined datatypes. Another's handle may change hands at any time.
pub struct DatatypeSizes([Cell<(u64, u64)>; KNOWN_DATATYPES]);

impl DatatypeSizes {
    /// The datatype of no elements may be null.
    #[inline(always)]
    pub fn bytes(&self, count: u64, datatype: u64, settings: &Settings) -> Option<u64> {
        let known = &self.0[hash(datatype) % KNOWN_DATATYPES];
        match known.get() {
            _ if count == 0 => Some(0),
            (handle, size) if handle == datatype && size != 0 => count.checked_mul(size),
            _ => count.checked_mul(ask_size(known, datatype, settings)?),
        }
    }

    pub fn is_predefined(&self, datatype: u64) -> bool {
        self.0[hash(datatype) % KNOWN_DATATYPES].get().0 == datatype
    }
}

#[inline(never)]
fn ask_size(known: &Cell<(u64, u64)>, datatype: u64, settings: &Settings) -> Option<u64> {
    let size = mpi::datatype_size(Some(datatype).filter(|&it| it != 0)?)?;
    let is_predefined = match settings.handle_mask {
        u64::MAX => {
            datatype < standard::LIMIT || settings.predefined.iter().any(|it| it.contains(datatype))
        }
        _ => datatype as u32 & integer::STORAGE == integer::BUILTIN,
    };
    if is_predefined {
        known.set((datatype, size));
    }
    Some(size)
}

/// One direction of a call.
struct Side<'a> {
    call: Call<'a>,
    sizes: &'a DatatypeSizes,
    own_rank: i32,
    /// Its buffer, count, counts, datatype and datatypes.
    arguments: [A; 5],
}

#[inline(always)]
fn sides<'a>(call: Call<'a>, sizes: &'a DatatypeSizes, own_rank: i32) -> [Side<'a>; 2] {
    [
        [
            A::SendBuffer,
            A::SendCount,
            A::SendCounts,
            A::SendType,
            A::SendTypes,
        ],
        [
            A::RecvBuffer,
            A::RecvCount,
            A::RecvCounts,
            A::RecvType,
            A::RecvTypes,
        ],
    ]
    .map(|arguments| Side {
        call,
        sizes,
        own_rank,
        arguments,
    })
}

impl Side<'_> {
    fn is_vector(&self) -> bool {
        self.call.has(self.arguments[2])
    }

    fn entry(&self, place: u64) -> Option<u64> {
        let (call, [_, _, counts, datatype, datatypes]) = (self.call, self.arguments);
        let datatype = call
            .handle(datatype)
            .or_else(|| call.handle_at(datatypes, place as usize));
        self.sizes.bytes(
            call.count_at(counts, place as usize)?,
            datatype.unwrap_or(0),
            call.settings,
        )
    }

    /// `missing` has a bit for each block that does not move.
    fn blocks(&self, count: u64, missing: u64) -> Option<u64> {
        if !self.is_vector() {
            return match count.checked_sub(missing.count_ones().into())? {
                0 => Some(0),
                count => self.block()?.checked_mul(count),
            };
        }
        let mut moving = (0..count).filter(|&place| missing.unbounded_shr(place as u32) & 1 == 0);
        moving.try_fold(0_u64, |sum, place| sum.checked_add(self.entry(place)?))
    }
}

impl Blocks for Side<'_> {
    #[inline]
    fn block(&self) -> Option<u64> {
        let (call, [_, count, _, datatype, _]) = (self.call, self.arguments);
        if self.is_vector() {
            return self.entry(self.own_rank.try_into().ok()?);
        }
        let Some(datatype) = call.raw(datatype) else {
            return Some(0);
        };
        // The atomics have a datatype and no count.
        let count = call.raw(count).map_or(1, |it| {
            if call.is(traits::LARGE_COUNTS) {
                it as i64
            } else {
                (it as i32).into()
            }
        });
        let count =
            u64::try_from(count.checked_mul(call.int(A::Partitions).unwrap_or(1).into())?).ok()?;
        self.sizes
            .bytes(count, datatype & call.settings.handle_mask, call.settings)
    }

    fn all_blocks(&self, ranks: Option<u64>) -> Option<u64> {
        self.blocks(ranks?, 0)
    }

    fn is_in_place(&self) -> bool {
        self.call.raw(self.arguments[0]) == Some(self.call.settings.in_place)
    }
}

/// Of a message, a one-sided transfer or a file access. A receive counts with the size of its buffer here.
#[inline]
pub fn of_transfer(call: Call, sizes: &DatatypeSizes) -> Volume {
    let [send, receive] = sides(call, sizes, 0);
    let only_fetches = call.handle(A::Op) == Some(call.settings.no_op);
    let source = if call.signature().action == action::ONE_SIDED {
        A::Dest
    } else {
        A::Source
    };
    Volume {
        sent: if call.names_nobody(A::Dest) || only_fetches {
            Some(0)
        } else {
            send.block()
        },
        received: if call.names_nobody(source) {
            Some(0)
        } else {
            receive.block()
        },
    }
}

pub fn of_collective(call: Call, shape: Shape, sizes: &DatatypeSizes) -> Option<Volume> {
    let [send, receive] = sides(call, sizes, shape.rank);
    let collective = Collective {
        pattern: *Pattern::ALL.get(usize::from(call.signature().pattern))?,
        shape,
        root: call.int(A::Root).map(|root| (root, call.settings.root)),
        leaves_out_first: call.is(traits::LEAVES_OUT_FIRST),
    };
    Some(collective.volume(&send, &receive))
}

pub fn own_block(call: Call, shape: Shape, sizes: &DatatypeSizes) -> Option<Partner> {
    let [send, receive] = sides(call, sizes, shape.rank);
    Partner::own(shape, &send, &receive)
}

/// Lists the neighbours too.
#[inline(never)]
pub fn among_neighbours(
    call: Call,
    shape: Shape,
    sizes: &DatatypeSizes,
    partners: &Partners,
) -> Option<Volume> {
    let [send, receive] = sides(call, sizes, shape.rank);
    let mut ranks = [[0; MAX_NEIGHBOURS]; 2];
    let [sources, destinations] =
        mpi::neighbours(call.handle(A::Comm)?, shape.rank, &mut ranks, call.settings)?;
    if let Some(lists) = ranks[0].get(..sources).zip(ranks[1].get(..destinations)) {
        partners.set(Partner::among_neighbours(
            lists.into(),
            |is_source, place| match if is_source { &receive } else { &send } {
                side if side.is_vector() => side.entry(place),
                side => side.block(),
            },
        ));
    }
    let missing = (ranks[0].iter().rev()).fold(0, |bits, &it| bits << 1 | u64::from(it < 0));
    Some(Volume {
        sent: match call.signature().pattern == Pattern::NeighbourGather as u8 {
            true => send.block(),
            false => send.blocks(destinations as u64, missing),
        },
        received: receive.blocks(sources as u64, missing),
    })
}
