//! Questions to the MPI library. They come only after a call has succeeded, and are only about handles
//! that MPI has used in it, so none can reach an error handler.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kpx_common::capture::MAX_NEIGHBOURS;
use kpx_common::handles::{Shape, WINDOW};
use kpx_common::recorder::Settings;

use crate::objects::Object;

macro_rules! queries {
    ($($query:ident $name:literal,)*) => {
        #[derive(Clone, Copy)]
        enum Query { $($query,)* }
        const NAMES: &[&str] = &[$(concat!("PMPI_", $name),)*];
    };
}

queries! {
    Initialized "Initialized",
    TypeSize "Type_size_x",
    Rank "Comm_rank",
    Size "Comm_size",
    IsInter "Comm_test_inter",
    RemoteSize "Comm_remote_size",
    Group "Comm_group",
    RemoteGroup "Comm_remote_group",
    WindowGroup "Win_get_group",
    GroupRank "Group_rank",
    GroupSize "Group_size",
    Translate "Group_translate_ranks",
    FreeGroup "Group_free",
    Topology "Topo_test",
    Dimensions "Cartdim_get",
    Shift "Cart_shift",
    GraphNeighbours "Graph_neighbors_count",
    GraphRanks "Graph_neighbors",
    DistributedNeighbours "Dist_graph_neighbors_count",
    DistributedRanks "Dist_graph_neighbors",
}

static ADDRESSES: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];
/// The library's first address, and its length.
static EXTENT: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub fn bind(library: &Object) {
    for (address, name) in ADDRESSES.iter().zip(NAMES) {
        address.store(library.function(name.as_bytes()).unwrap_or(0), Relaxed);
    }
    let extent = library.extent();
    EXTENT[0].store(extent.start, Relaxed);
    EXTENT[1].store(extent.end - extent.start, Relaxed);
}

pub fn is_in_library(address: u64) -> bool {
    address.wrapping_sub(EXTENT[0].load(Relaxed)) < EXTENT[1].load(Relaxed)
}

/// Passes the given words, and then a place for each answer.
fn ask<const ANSWERS: usize>(query: Query, given: &[u64]) -> Option<[u64; ANSWERS]> {
    let address = Some(ADDRESSES[query as usize].load(Relaxed)).filter(|&it| it != 0)?;
    let mut answers = [0_u64; ANSWERS];
    let mut words =
        (given.iter().copied()).chain(answers.iter_mut().map(|it| core::ptr::from_mut(it) as u64));
    let [a, b, c, d, e, f, g] = core::array::from_fn(|_| words.next().unwrap_or(0));
    // SAFETY: each query takes at most seven integers or pointers, as its caller gives them, and ignores the rest.
    let result = unsafe {
        core::mem::transmute::<u64, extern "C" fn(u64, u64, u64, u64, u64, u64, u64) -> i32>(
            address,
        )(a, b, c, d, e, f, g)
    };
    (result == 0).then_some(answers)
}

fn number(query: Query, given: &[u64]) -> Option<i32> {
    ask(query, given).map(|[it]| it as i32)
}

pub fn datatype_size(datatype: u64) -> Option<u64> {
    let [bytes] = ask(Query::TypeSize, &[datatype])?;
    u64::try_from(bytes as i64).ok()
}

/// Lends the group of a communicator or a window.
fn with_group<T>(handle: u64, is_remote: bool, work: impl FnOnce(u64) -> Option<T>) -> Option<T> {
    let query = match is_remote {
        _ if handle & WINDOW != 0 => Query::WindowGroup,
        true => Query::RemoteGroup,
        false => Query::Group,
    };
    let [mut group] = ask(query, &[handle & !WINDOW])?;
    let result = work(group);
    ask::<0>(Query::FreeGroup, &[&raw mut group as u64]);
    result
}

fn translate(group: u64, ranks: &[i32], other: u64, to: &mut [i32]) -> Option<()> {
    let (count, to) = (ranks.len(), to.get_mut(..ranks.len())?);
    ask::<0>(
        Query::Translate,
        &[
            group,
            count as u64,
            ranks.as_ptr() as u64,
            other,
            to.as_mut_ptr() as u64,
        ],
    )
    .map(drop)
}

pub fn shape(communicator: u64) -> Option<Shape> {
    if communicator & WINDOW != 0 {
        return with_group(communicator, false, |group| {
            Some(Shape {
                rank: number(Query::GroupRank, &[group])?,
                size: number(Query::GroupSize, &[group])?,
                remote_size: 0,
            })
        });
    }
    let of = |query| number(query, &[communicator]);
    Some(Shape {
        rank: of(Query::Rank)?,
        size: of(Query::Size)?,
        remote_size: if of(Query::IsInter)? == 0 {
            0
        } else {
            of(Query::RemoteSize)?
        },
    })
}

/// A rank of another world comes out negative. A program that has only sessions has no world to ask about.
pub fn world_ranks(
    communicator: u64,
    is_remote: bool,
    ranks: &[i32],
    to: &mut [i32],
    settings: &Settings,
) -> Option<()> {
    (number(Query::Initialized, &[])? != 0).then_some(())?;
    with_group(communicator, is_remote, |group| {
        with_group(settings.comm_world, false, |world| {
            translate(group, ranks, world, to)
        })
    })
}

/// The ranks that a group's members have in a window.
pub fn ranks_in_window(group: u64, window: u64, to: &mut [i32; MAX_NEIGHBOURS]) -> Option<&[i32]> {
    let all: [i32; MAX_NEIGHBOURS] = core::array::from_fn(|it| it as i32);
    let ranks = all.get(..number(Query::GroupSize, &[group])? as usize)?;
    with_group(window, false, |whole| translate(group, ranks, whole, to))?;
    to.get(..ranks.len())
}

/// Returns how many sources and destinations there are, and fills in their ranks if both fit. One past the edge
/// of a grid is negative.
pub fn neighbours(
    communicator: u64,
    rank: i32,
    to: &mut [[i32; MAX_NEIGHBOURS]; 2],
    settings: &Settings,
) -> Option<[usize; 2]> {
    let ([grid, graph], [sources, destinations]) = (settings.topologies, to);
    let counts = match number(Query::Topology, &[communicator])? {
        kind if kind == grid => {
            let dimensions = number(Query::Dimensions, &[communicator])? as usize;
            for (dimension, pair) in (0..).zip(sources.get_mut(..2 * dimensions)?.as_chunks_mut().0)
            {
                *pair = ask::<2>(Query::Shift, &[communicator, dimension, 1])?.map(|it| it as i32);
            }
            [2 * dimensions; 2]
        }
        kind if kind == graph => {
            let count = number(Query::GraphNeighbours, &[communicator, rank as u64])? as usize;
            if (1..=MAX_NEIGHBOURS).contains(&count) {
                ask::<0>(
                    Query::GraphRanks,
                    &[
                        communicator,
                        rank as u64,
                        count as u64,
                        sources.as_mut_ptr() as u64,
                    ],
                )?;
            }
            [count; 2]
        }
        _ => {
            let [inwards, outwards, _] = ask(Query::DistributedNeighbours, &[communicator])?;
            if inwards.max(outwards) <= MAX_NEIGHBOURS as u64 {
                let mut weights = [0_i32; MAX_NEIGHBOURS];
                let [from, to, weights] =
                    [sources, destinations, &mut weights].map(|it| it.as_mut_ptr() as u64);
                ask::<0>(
                    Query::DistributedRanks,
                    &[communicator, inwards, from, weights, outwards, to, weights],
                )?;
            }
            return Some([inwards as usize, outwards as usize]);
        }
    };
    *destinations = *sources;
    Some(counts)
}
