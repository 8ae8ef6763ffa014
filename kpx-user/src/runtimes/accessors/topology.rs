//! Counts a rank's neighbours by interpreting the topology accessors over the target's memory.

use super::call::Library;
use super::value::Value;
use crate::job::image::Image;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbours {
    pub sources: u32,
    pub destinations: u32,
}

/// How many blocks a neighbourhood collective on `comm` receives and sends. On a Cartesian
/// communicator that includes the missing neighbours at an edge.
pub fn neighbours(
    image: &Image,
    bias: u64,
    comm: u64,
    read: &impl Fn(u64) -> Option<u64>,
) -> Option<Neighbours> {
    let memory =
        |address: Value, bytes| Value::from(address.known().and_then(read)).truncated(bytes);
    let library = Library {
        image,
        bias,
        memory: &memory,
        explore: false,
    };
    let comm = [Value::Known(comm)];
    let count = |value: &Value| u32::try_from(value.known()? as i32).ok();
    let both = |count| Neighbours {
        sources: count,
        destinations: count,
    };
    // Each accessor fails on the other topologies, so no ABI's constants for them are needed.
    let cartesian = || {
        library.call("PMPI_Cartdim_get", &comm, |[dimensions]| {
            Some(both(2 * count(&dimensions)?))
        })
    };
    let distributed = || {
        library.call(
            "PMPI_Dist_graph_neighbors_count",
            &comm,
            |[sources, destinations, _]| {
                Some(Neighbours {
                    sources: count(&sources)?,
                    destinations: count(&destinations)?,
                })
            },
        )
    };
    let graph = || {
        let rank = library.call("PMPI_Comm_rank", &comm, |[rank]| Some(rank))?;
        library.call(
            "PMPI_Graph_neighbors_count",
            &[comm[0].clone(), rank],
            |[edges]| count(&edges).map(both),
        )
    };
    cartesian().or_else(distributed).or_else(graph)
}
