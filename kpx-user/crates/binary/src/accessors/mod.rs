//! Learns what an MPI library's handles point to from the machine code of its own accessors.
//!
//! Offsets differ between versions and builds, and production libraries carry no debug information,
//! but `MPI_Comm_rank` has to know where the rank is.

mod call;
mod context;
mod groups;
pub mod machine;
mod offsets;
mod queries;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
pub mod value;

pub use call::LibraryPart;
pub use groups::Group;
pub use offsets::layout;
pub use queries::{Neighbours, RunningLibrary};

/// What an ABI's handles are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandleRepresentation {
    Pointers,
    Integers,
    /// Pointers to objects that begin with the integer by which the library knows them.
    PointersToIntegers,
}
