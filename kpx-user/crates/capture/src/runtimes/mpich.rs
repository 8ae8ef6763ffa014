//! The ABI that MPICH shares with Intel MPI, MVAPICH and Cray MPI.

use kpx_binary::accessors::HandleRepresentation;
use kpx_binary::image::Image;

use kpx_common::status::StatusLayout;

use super::abi::{Abi, Predefined, text_of, with_version};

pub const ABI: Abi = Abi {
    handles: HandleRepresentation::Integers,
    handle_bytes: 4,
    status_bytes: 20,
    any_source: -2,
    proc_null: -1,
    root: -3,
    in_place: u64::MAX,
    comm_world: Predefined::Value(0x4400_0000),
    comm_self: Predefined::Value(0x4400_0001),
    request_null: Predefined::Value(0x2c00_0000),
    no_op: Predefined::Value(0x5800_000e),
    describes_exchanges: false,
    predefined_prefix: None,
    status: StatusLayout::MPICH,
    topologies: [2, 1],
    exclusive_lock: 234,
};

/// A shared library exports the first, and a static link keeps the second.
pub fn is_implemented_by(image: &Image) -> bool {
    ["MPIR_Dup_fn", "MPIR_Process"]
        .iter()
        .any(|it| image.symbol(it).is_some())
}

pub fn name(image: &Image) -> String {
    // Intel's version string names the MPICH that it came from.
    match image.symbol("I_MPI_Check_image_status") {
        Some(_) => "Intel MPI".to_owned(),
        None => with_version("MPICH", text_of(image, "MPII_Version_string")),
    }
}
