//! Turns the events of MPI calls into totals by call site and a log of single calls.

mod communicator_reader;
mod communicators;
mod invocation;
mod log;
mod partners;
mod requests;
mod totals;
mod tracker;
mod volume;

pub use invocation::{Arrays, Invocation};
pub use log::CallLog;
pub use tracker::{CallTracker, OpenCall};
