//! Open MPI's ABI.

use kpx_binary::accessors::HandleRepresentation;
use kpx_binary::image::Image;

use kpx_common::status::StatusLayout;

use super::abi::{Abi, Predefined, text_of, with_version};

/// From version 6 this is in a library of its own, with the predefined objects.
const START: &str = "ompi_mpi_init";

pub const ABI: Abi = Abi {
    handles: HandleRepresentation::Pointers,
    handle_bytes: 8,
    status_bytes: 24,
    any_source: -1,
    proc_null: -2,
    root: -4,
    in_place: 1,
    comm_world: Predefined::AddressOf("ompi_mpi_comm_world"),
    comm_self: Predefined::AddressOf("ompi_mpi_comm_self"),
    request_null: Predefined::AddressOf("ompi_request_null"),
    no_op: Predefined::AddressOf("ompi_mpi_op_no_op"),
    describes_exchanges: true,
    predefined_prefix: Some("ompi_mpi_"),
    status: StatusLayout::OPEN_MPI,
    topologies: [1, 2],
    exclusive_lock: 1,
};

pub fn is_implemented_by(image: &Image) -> bool {
    (image.symbols_starting(&[START]).iter()).any(|it| it.0 == START)
}

pub fn name(image: &Image) -> String {
    with_version("Open MPI", text_of(image, "ompi_version_string"))
}
