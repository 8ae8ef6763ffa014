//! The constants and layouts in which MPI libraries differ.

use kpx_binary::accessors::HandleRepresentation;
use kpx_binary::image::Image;

use kpx_common::status::StatusLayout;

/// A predefined handle.
#[derive(Clone, Copy, Debug)]
pub enum Predefined {
    Value(u64),
    /// The address of this variable, which a copy relocation may have moved to the executable.
    AddressOf(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Abi {
    pub handles: HandleRepresentation,
    pub handle_bytes: u16,
    pub status_bytes: u16,
    pub any_source: i32,
    pub proc_null: i32,
    /// Marks the root of an intercommunicator's collective.
    pub root: i32,
    pub in_place: u64,
    pub comm_world: Predefined,
    pub comm_self: Predefined,
    pub request_null: Predefined,
    pub no_op: Predefined,
    /// Whether the status of `MPI_Isendrecv`'s request is that of its receive.
    pub describes_exchanges: bool,
    /// Starts the names of the variables to which predefined handles point.
    pub predefined_prefix: Option<&'static str>,
    pub status: StatusLayout,
    /// What `MPI_Topo_test` answers for a grid, and for a graph that is not distributed.
    pub topologies: [i32; 2],
    pub exclusive_lock: i32,
}

/// The text in a `char[]` variable.
pub(super) fn text_of(image: &Image, variable: &str) -> Option<String> {
    const LONGEST_VERSION: usize = 32;
    let bytes = image.bytes_at(image.symbol(variable)?.address)?;
    let text =
        std::ffi::CStr::from_bytes_until_nul(&bytes[..bytes.len().min(LONGEST_VERSION)]).ok()?;
    Some(text.to_string_lossy().into_owned())
}

pub(super) fn with_version(name: &str, version: Option<String>) -> String {
    version.map_or_else(|| name.to_owned(), |version| format!("{name} {version}"))
}
