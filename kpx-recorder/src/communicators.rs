//! What a thread has learnt of communicators, until any is freed.

use core::cell::Cell;

use kpx_common::handles::Shape;
use kpx_common::recorder::ring::MOST_MEMBERS;
use kpx_common::recorder::{Row, Settings, row};

use crate::mpi;
use crate::rows::{Rows, hash};

const KNOWN_COMMUNICATORS: usize = 1024;
const KNOWN_PEERS: usize = 4096;

#[derive(Clone, Copy)]
struct Communicator {
    handle: u64,
    generation: u64,
    shape: Shape,
    /// The ring has had its members.
    is_announced: bool,
}

#[derive(Clone, Copy)]
struct Peer {
    communicator: u64,
    generation: u64,
    /// Under the further bits of the row's kind.
    rank: u64,
    traffic: Option<&'static Row>,
}

pub struct Communicators {
    /// Entries of an earlier one are void.
    generation: Cell<u64>,
    known: [Cell<Communicator>; KNOWN_COMMUNICATORS],
    peers: [Cell<Peer>; KNOWN_PEERS],
}

pub fn traffic_to(rows: &Rows, world_rank: i32, more_kind: u64) -> &'static Row {
    rows.row(
        [i64::from(world_rank.max(-1)) as u64, 0],
        row::TRAFFIC | more_kind,
    )
}

impl Communicators {
    pub fn forget(&self) {
        self.generation.set(self.generation.get() + 1);
    }

    #[inline(always)]
    fn entry(&self, handle: u64) -> (&Cell<Communicator>, bool) {
        let entry = &self.known[hash(handle) % KNOWN_COMMUNICATORS];
        (
            entry,
            entry.get().handle == handle && entry.get().generation == self.generation.get(),
        )
    }

    /// For a handle that may be no communicator.
    pub fn known_shape(&self, handle: u64) -> Shape {
        match self.entry(handle) {
            (entry, true) => entry.get().shape,
            _ => Shape::UNKNOWN,
        }
    }

    #[inline(always)]
    pub fn shape(&self, handle: u64) -> Shape {
        let (entry, is_known) = self.entry(handle);
        if !is_known {
            self.learn(entry, handle);
        }
        entry.get().shape
    }

    #[cold]
    fn learn(&self, entry: &Cell<Communicator>, handle: u64) {
        let shape = mpi::shape(handle).unwrap_or(Shape::UNKNOWN);
        entry.set(Communicator {
            handle,
            generation: self.generation.get(),
            shape,
            is_announced: false,
        });
    }

    /// Also returns whether this is the first call with events on the communicator.
    #[inline(always)]
    pub fn announce(&self, handle: u64) -> (Shape, bool) {
        let (shape, entry) = (self.shape(handle), self.entry(handle).0);
        let is_first = !entry.get().is_announced;
        if is_first {
            entry.set(Communicator {
                is_announced: true,
                ..entry.get()
            });
        }
        (shape, is_first)
    }

    /// Negative if it is not known.
    pub fn world_rank(&self, communicator: u64, rank: i32, settings: &Settings) -> i32 {
        let mut world_rank = [rank];
        let is_known = communicator != 0
            && (communicator == settings.comm_world
                || mpi::world_ranks(
                    communicator,
                    self.shape(communicator).remote_size > 0,
                    &[rank],
                    &mut world_rank,
                    settings,
                )
                .is_some());
        if is_known { world_rank[0] } else { -1 }
    }

    /// The row of the messages to a peer or, with `row::FETCHED`, from it.
    #[inline(always)]
    pub fn traffic(
        &self,
        communicator: u64,
        (rank, more_kind): (i32, u64),
        rows: &Rows,
        settings: &Settings,
    ) -> &'static Row {
        let rank = rank as u64 | more_kind << 32;
        let entry = &self.peers
            [hash(communicator).wrapping_add((rank ^ rank >> 51) as usize) % KNOWN_PEERS];
        let peer = entry.get();
        match peer.traffic {
            Some(row)
                if (peer.communicator, peer.rank, peer.generation)
                    == (communicator, rank, self.generation.get()) =>
            {
                row
            }
            _ => self.meet(entry, (communicator, rank), rows, settings),
        }
    }

    #[cold]
    fn meet(
        &self,
        entry: &Cell<Peer>,
        (communicator, rank): (u64, u64),
        rows: &Rows,
        settings: &Settings,
    ) -> &'static Row {
        let row = traffic_to(
            rows,
            self.world_rank(communicator, rank as i32, settings),
            rank >> 32,
        );
        entry.set(Peer {
            communicator,
            generation: self.generation.get(),
            rank,
            traffic: Some(row),
        });
        row
    }
}

/// Fills in the world ranks of a communicator's rank 0 and of its peers, and returns those.
pub fn members<'a>(
    handle: u64,
    shape: Shape,
    to: &'a mut [i32],
    settings: &Settings,
) -> Option<&'a [i32]> {
    let is_inter = shape.remote_size > 0;
    let count = usize::try_from(if is_inter {
        shape.remote_size
    } else {
        shape.size
    })
    .ok()?;
    let ranks: [i32; MOST_MEMBERS] = core::array::from_fn(|it| it as i32);
    let (peers, to) = (ranks.get(..count)?, to.get_mut(..=count)?);
    mpi::world_ranks(handle, false, &[0], to, settings)?;
    mpi::world_ranks(handle, is_inter, peers, to.get_mut(1..)?, settings)?;
    Some(to)
}
