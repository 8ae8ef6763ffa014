//! The standard ABI of MPI 5. It fixes the constants, but leaves what a handle points to, and where a
//! status has its size, to the implementation.

use kpx_binary::accessors::HandleRepresentation;
use kpx_binary::image::Image;
use kpx_common::handles::standard;

use kpx_common::status::StatusLayout;

use super::abi::{Abi, Predefined};
use super::open_mpi;

pub const OF_ANOTHER: Abi = Abi {
    handles: HandleRepresentation::Pointers,
    handle_bytes: 8,
    status_bytes: 32,
    any_source: -1,
    proc_null: -3,
    root: -4,
    in_place: 1,
    comm_world: Predefined::Value(standard::COMM_WORLD),
    comm_self: Predefined::Value(standard::COMM_SELF),
    request_null: Predefined::Value(0x180),
    no_op: Predefined::Value(0x3d),
    describes_exchanges: false,
    predefined_prefix: None,
    status: StatusLayout::UNKNOWN,
    topologies: [211, 212],
    exclusive_lock: 301,
};

pub const OF_OPEN_MPI: Abi = Abi {
    describes_exchanges: open_mpi::ABI.describes_exchanges,
    status: open_mpi::ABI.status,
    ..OF_ANOTHER
};

pub const OF_MPICH: Abi = Abi {
    handles: HandleRepresentation::PointersToIntegers,
    status: StatusLayout::STANDARD_MPICH,
    ..OF_ANOTHER
};

/// The second sign is for MPICH linked statically.
pub fn is_offered_by(image: &Image) -> bool {
    image
        .soname()
        .is_some_and(|it| it.starts_with("libmpi_abi"))
        || image.symbol("abi_datatype_builtins").is_some()
}

/// From the first datatype's handle on. The sizes of Fortran's default kinds depend on its compiler,
/// so they stay unknown.
pub fn datatype_sizes() -> [u8; standard::DATATYPES] {
    std::array::from_fn(|place| match place {
        // A type of a fixed size has the logarithm of that in its handle.
        0x40.. => 1 << (place >> 3 & 7),
        // Packed, Fortran's character, and C's and C++'s bool.
        0x07 | 0x1e | 0x38 | 0x39 => 1,
        0x08 | 0x0c => 2,
        0x09 | 0x0d | 0x10 | 0x3c => 4,
        0x01..=0x03 | 0x0a | 0x0b | 0x0e | 0x0f | 0x12..=0x14 => 8,
        0x16 | 0x17 | 0x20 => 16,
        0x24 | 0x25 => 32,
        // An int, paired with a short, a float or an int, a double or a long, and a long double.
        0x2c => 6,
        0x28 | 0x2b => 8,
        0x29 | 0x2a => 12,
        0x2d => 20,
        _ => 0,
    })
}
