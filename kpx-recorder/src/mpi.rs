//! Questions to the MPI library. They come only after a call has succeeded, and are only about handles
//! that MPI has used in it, so none can reach an error handler.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kpx_common::handles::Shape;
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
    Translate "Group_translate_ranks",
    FreeGroup "Group_free",
    Topology "Topo_test",
    Dimensions "Cartdim_get",
    Shift "Cart_shift",
    GraphNeighbours "Graph_neighbors_count",
    DistributedNeighbours "Dist_graph_neighbors_count",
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
    let [a, b, c, d, e] = core::array::from_fn(|_| words.next().unwrap_or(0));
    // SAFETY: each query takes at most five integers or pointers, as its caller gives them, and ignores the
    // other registers.
    let result = unsafe {
        core::mem::transmute::<u64, extern "C" fn(u64, u64, u64, u64, u64) -> i32>(address)(
            a, b, c, d, e,
        )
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

pub fn shape(communicator: u64) -> Option<Shape> {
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
    (number(Query::Initialized, &[])? != 0 && ranks.len() <= to.len()).then_some(())?;
    let [group] = ask(
        if is_remote {
            Query::RemoteGroup
        } else {
            Query::Group
        },
        &[communicator],
    )?;
    let world = ask(Query::Group, &[settings.comm_world]).map(|[it]| it);
    let (count, from, to) = (
        ranks.len() as u64,
        ranks.as_ptr() as u64,
        to.as_mut_ptr() as u64,
    );
    let done = world.and_then(|world| ask::<0>(Query::Translate, &[group, count, from, world, to]));
    for mut group in world.into_iter().chain([group]) {
        ask::<0>(Query::FreeGroup, &[&raw mut group as u64]);
    }
    done.map(drop)
}

/// How many sources and destinations there are, and a bit for each that would lie past the edge of a grid.
pub fn neighbours(communicator: u64, rank: i32, settings: &Settings) -> Option<([u64; 2], u64)> {
    let [grid, graph] = settings.topologies;
    match number(Query::Topology, &[communicator])? {
        kind if kind == grid => {
            let (dimensions, mut missing) = (number(Query::Dimensions, &[communicator])? as u64, 0);
            for dimension in 0..dimensions {
                let [lower, upper] = ask(Query::Shift, &[communicator, dimension, 1])?
                    .map(|it| u64::from((it as i32) < 0));
                missing |= (lower | upper << 1).checked_shl(2 * dimension as u32)?;
            }
            Some(([2 * dimensions; 2], missing))
        }
        kind if kind == graph => Some((
            [number(Query::GraphNeighbours, &[communicator, rank as u64])? as u64; 2],
            0,
        )),
        _ => ask(Query::DistributedNeighbours, &[communicator])
            .map(|[sources, destinations, _]| ([sources, destinations], 0)),
    }
}
