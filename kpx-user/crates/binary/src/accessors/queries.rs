//! Asks a running rank's MPI library questions, by interpreting its code over the rank's memory.

use kpx_common::capture::MAX_NEIGHBOURS;
use kpx_common::handles::{Layout, Shape};

use super::call::{HEAP, LibraryInterpreter, LibraryPart, ReturnState};
use super::value::Value;

pub struct RunningLibrary<'a> {
    /// The one with the interface comes first.
    pub parts: Vec<LibraryPart<'a>>,
    /// With the rank's addresses.
    pub layout: &'a Layout,
    /// Returns the 8 bytes at an address of the rank, which is not disturbed.
    pub read: &'a dyn Fn(u64) -> Option<u64>,
}

/// The blocks that a neighbourhood collective receives and sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbours {
    pub sources: u32,
    pub destinations: u32,
    /// A bit for each block that stays where it is, since it would cross the edge of a grid.
    pub missing: u64,
}

pub(super) fn natural(value: &Value) -> Option<u32> {
    u32::try_from(value.known()? as i32).ok()
}

impl RunningLibrary<'_> {
    pub fn shape(&self, comm: u64) -> Shape {
        self.layout.shape(comm, &self.read)
    }

    pub(super) fn interpret<T>(
        &self,
        ask: impl FnOnce(&LibraryInterpreter) -> Option<T>,
    ) -> Option<T> {
        let memory = |address: Value, bytes| match address.known() {
            Some(HEAP..) => Value::Known(0),
            address => Value::from(address.and_then(self.read)).truncated(bytes),
        };
        ask(&LibraryInterpreter::running(&self.parts, &memory))
    }

    /// Each accessor fails on the other topologies, so no ABI's constants for them are needed.
    pub fn neighbours(&self, comm: u64) -> Option<Neighbours> {
        let handle = [Value::Known(comm)];
        let both = |count| Neighbours {
            sources: count,
            destinations: count,
            missing: 0,
        };
        let cartesian = |library: &LibraryInterpreter| {
            let dimensions = library.call("PMPI_Cartdim_get", &handle, |[it]| natural(&it))?;
            let mut neighbours = both(2 * dimensions);
            (neighbours.sources as usize <= MAX_NEIGHBOURS).then_some(())?;
            for dimension in 0..dimensions {
                let shift = [comm, dimension.into(), 1].map(Value::Known);
                neighbours.missing |=
                    library.call("PMPI_Cart_shift", &shift, |ranks: [_; 2]| {
                        let [lower, upper] =
                            ranks.map(|it| Some(u64::from((it.known()? as i32) < 0)));
                        Some((lower? | upper? << 1) << (2 * dimension))
                    })?;
            }
            Some(neighbours)
        };
        let distributed = |library: &LibraryInterpreter| {
            let function = "PMPI_Dist_graph_neighbors_count";
            library.call(function, &handle, |[sources, destinations, _]| {
                Some(Neighbours {
                    sources: natural(&sources)?,
                    ..both(natural(&destinations)?)
                })
            })
        };
        let graph = |library: &LibraryInterpreter| {
            let rank = library.call("PMPI_Comm_rank", &handle, |[rank]| Some(rank))?;
            let arguments = [Value::Known(comm), rank];
            library.call("PMPI_Graph_neighbors_count", &arguments, |[edges]| {
                natural(&edges).map(both)
            })
        };
        self.interpret(|it| {
            cartesian(it)
                .or_else(|| distributed(it))
                .or_else(|| graph(it))
        })
    }

    /// Whether several of the rank's threads may call MPI.
    pub fn allows_threads(&self) -> Option<bool> {
        // `MPI_THREAD_SERIALIZED` is 2 and the standard ABI's `MPI_THREAD_FUNNELED` 1024.
        let allows = |level: u64| level >= 2 && level != 1024;
        self.interpret(|it| {
            it.call("PMPI_Query_thread", &[], |[level]| {
                level.known().map(allows)
            })
        })
    }

    /// The sources and the destinations. One past the edge of a grid is negative.
    pub fn neighbour_ranks(&self, comm: u64, counts: Neighbours) -> Option<[Vec<i32>; 2]> {
        (counts.sources.max(counts.destinations) as usize <= MAX_NEIGHBOURS).then_some(())?;
        let (handle, output) = (Value::Known(comm), ReturnState::output);
        let [inwards, outwards] =
            [counts.sources, counts.destinations].map(|it| Value::Known(it.into()));
        let cartesian = |library: &LibraryInterpreter| {
            library.call("PMPI_Cartdim_get", std::slice::from_ref(&handle), |[it]| {
                natural(&it)
            })?;
            let shift = |dimension| {
                let arguments = [comm, dimension, 1].map(Value::Known);
                library.call("PMPI_Cart_shift", &arguments, |[lower, upper]| {
                    Some([lower.known()? as i32, upper.known()? as i32])
                })
            };
            let pairs: Vec<_> = (0..u64::from(counts.sources / 2))
                .map(shift)
                .collect::<Option<_>>()?;
            Some([pairs.concat(), pairs.concat()])
        };
        let distributed = |library: &LibraryInterpreter| {
            let arguments = [
                handle.clone(),
                inwards.clone(),
                output(0),
                output(2),
                outwards.clone(),
                output(1),
                output(2),
            ];
            library.call_after(None, "PMPI_Dist_graph_neighbors", &arguments, |it| {
                Some([
                    it.numbers(0, counts.sources)?,
                    it.numbers(1, counts.destinations)?,
                ])
            })
        };
        let graph = |library: &LibraryInterpreter| {
            let rank =
                library.call("PMPI_Comm_rank", std::slice::from_ref(&handle), |[rank]| {
                    Some(rank)
                })?;
            let arguments = [handle.clone(), rank, inwards.clone(), output(0)];
            let ranks = library.call_after(None, "PMPI_Graph_neighbors", &arguments, |it| {
                it.numbers(0, counts.sources)
            })?;
            Some([ranks.clone(), ranks])
        };
        self.interpret(|it| {
            cartesian(it)
                .or_else(|| distributed(it))
                .or_else(|| graph(it))
        })
    }
}
