//! The meanings of MPI's arguments, and what a call moves. The tracer and the recorder count by these
//! same rules.

use bytemuck::{Pod, Zeroable};

use crate::events::UNKNOWN_BYTES;
use crate::handles::Shape;

/// The meaning of one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// Of no interest.
    X,
    SendBuffer,
    SendCount,
    SendCounts,
    SendType,
    SendTypes,
    RecvBuffer,
    RecvCount,
    RecvCounts,
    RecvType,
    RecvTypes,
    /// A count or datatype that serves both directions.
    Count,
    Type,
    Partitions,
    Dest,
    SendTag,
    Source,
    RecvTag,
    Root,
    Comm,
    Status,
    Flag,
    /// Of `MPI_Pcontrol`.
    Level,
    /// Points to a request, message or communicator that the call uses up.
    HandleIn,
    /// Points to where the call puts a request, message or communicator.
    HandleOut,
    /// The same for the request of a call that makes a communicator too.
    RequestOut,
    /// Of a one-sided call that may only fetch.
    Op,
    Window,
    /// Of a collective call on it.
    File,
    Group,
    /// A lock's kind, or a fence's assertions.
    Manner,
    /// A partitioned request, and the range of its partitions that is ready.
    Request,
    FirstPartition,
    LastPartition,
    /// The length of `Requests`, or of a list of partitions.
    Length,
    Requests,
    Statuses,
    /// The one request that completed or, with `Indices`, how many did.
    Index,
    Indices,
}

pub const ARGUMENT_KINDS: usize = Argument::Indices as usize + 1;

/// Who sends how much to whom in a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    ReduceScatter,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    NeighbourGather,
    NeighbourToAll,
}

impl Pattern {
    #[inline]
    pub fn is_among_neighbours(number: u8) -> bool {
        number >= Self::NeighbourGather as u8
    }

    /// In the order of their numbers.
    pub const ALL: [Self; 11] = [
        Self::Barrier,
        Self::Broadcast,
        Self::Reduce,
        Self::AllReduce,
        Self::ReduceScatter,
        Self::Gather,
        Self::Scatter,
        Self::AllGather,
        Self::AllToAll,
        Self::NeighbourGather,
        Self::NeighbourToAll,
    ];
}

/// The payload that a rank contributes and obtains, counted once, whatever algorithm carries it.
/// `None` means that the size could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Volume {
    pub sent: Option<u64>,
    pub received: Option<u64>,
}

impl Volume {
    pub const UNKNOWN: Self = Self {
        sent: None,
        received: None,
    };
    pub const NOTHING: Self = Self {
        sent: Some(0),
        received: Some(0),
    };

    /// What a histogram of sizes has for a call that sends. Unless it `receives` a message too, that
    /// may be what it only obtains.
    #[inline]
    pub fn size(self, receives: bool) -> Option<u64> {
        if self.sent == Some(0) && !receives {
            self.received
        } else {
            self.sent
        }
    }
}

/// A rank that a call names through a topology or a group, and the bytes that go to it or come from it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Partner {
    /// In the call's communicator or window; negative for nobody.
    pub rank: i32,
    pub is_source: u32,
    /// `UNKNOWN_BYTES` if they are.
    pub bytes: u64,
}

impl Partner {
    /// Ends each list, so that an empty one differs from one that is not known.
    pub const END: Self = Self {
        rank: -1,
        is_source: 0,
        bytes: 0,
    };

    /// The block of an all-to-all that stays where it is.
    pub fn own<Side: Blocks>(shape: Shape, send: &Side, receive: &Side) -> Option<Self> {
        let source = if send.is_in_place() { receive } else { send };
        (shape.remote_size == 0).then_some(())?;
        Some(Self {
            rank: shape.rank,
            is_source: 0,
            bytes: source.block()?,
        })
    }

    pub fn in_group(rank: i32) -> Self {
        Self { rank, ..Self::END }
    }

    /// `block` gives the bytes at a place among the sources or the destinations. Libraries may skip an empty one.
    pub fn among_neighbours<'a>(
        [sources, destinations]: [&'a [i32]; 2],
        block: impl Fn(bool, u64) -> Option<u64> + 'a,
    ) -> impl Iterator<Item = Self> + 'a {
        let side = |ranks: &'a [i32], is_source| (0..).zip(ranks).map(move |it| (is_source, it));
        (side(sources, true).chain(side(destinations, false)))
            .filter(|(_, (_, rank))| **rank >= 0)
            .map(move |(is_source, (place, &rank))| Self {
                rank,
                is_source: is_source.into(),
                bytes: block(is_source, place).unwrap_or(UNKNOWN_BYTES),
            })
            .filter(|it| it.bytes != 0)
    }
}

/// One direction of a call's data. It is asked only for what MPI itself looks at in that call.
pub trait Blocks {
    /// The block that goes to, or comes from, this rank itself; without a vector, any rank.
    fn block(&self) -> Option<u64>;
    fn all_blocks(&self, ranks: Option<u64>) -> Option<u64>;
    fn is_in_place(&self) -> bool;
}

/// A rank's call of a collective that is not among neighbours.
pub struct Collective {
    pub pattern: Pattern,
    pub shape: Shape,
    /// The argument, and the value in it that marks an intercommunicator's root.
    pub root: Option<(i32, i32)>,
    /// As in `MPI_Exscan`.
    pub leaves_out_first: bool,
}

impl Collective {
    #[inline]
    pub fn volume<Side: Blocks>(&self, send: &Side, receive: &Side) -> Volume {
        let shape = self.shape;
        let group = u64::try_from(shape.size).ok();
        let peers = if shape.remote_size > 0 {
            Some(shape.remote_size as u64)
        } else {
            group
        };
        // The root of an intercommunicator has no block of its own, and its group's other ranks idle.
        let (is_root, has_block) = match self.root {
            None => (false, true),
            Some(_) if shape.rank < 0 => return Volume::UNKNOWN,
            Some((root, mark)) if shape.remote_size > 0 => (root == mark, root >= 0),
            Some((root, _)) => (root == shape.rank, true),
        };
        let one = |applies: bool, side: &Side| if applies { side.block() } else { Some(0) };
        let all = |applies: bool, side: &Side| {
            if applies {
                side.all_blocks(peers)
            } else {
                Some(0)
            }
        };
        let source = if send.is_in_place() { receive } else { send };
        let target = if receive.is_in_place() { send } else { receive };
        let (sent, received) = match self.pattern {
            Pattern::Barrier | Pattern::NeighbourGather | Pattern::NeighbourToAll => {
                (Some(0), Some(0))
            }
            Pattern::Broadcast => (one(is_root, send), one(has_block && !is_root, receive)),
            Pattern::Reduce => (one(has_block, send), one(is_root, receive)),
            Pattern::AllReduce => (
                send.block(),
                one(!(self.leaves_out_first && shape.rank == 0), receive),
            ),
            Pattern::ReduceScatter => (receive.all_blocks(group), receive.block()),
            Pattern::Gather => (one(has_block, source), all(is_root, receive)),
            Pattern::Scatter => (all(is_root, send), one(has_block, target)),
            Pattern::AllGather => (source.block(), receive.all_blocks(peers)),
            Pattern::AllToAll => (source.all_blocks(peers), receive.all_blocks(peers)),
        };
        Volume { sent, received }
    }
}
