//! The tracer's side of the recorder: its file, its memory, its clock and its cost.

pub(crate) mod clock;
pub mod greeting;
pub mod library;
pub(crate) mod memory;
pub(crate) mod timing;
