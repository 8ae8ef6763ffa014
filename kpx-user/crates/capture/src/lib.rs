//! Finds a job, probes it within the budget, and turns what it sees into records.

pub mod collect;
mod companion;
pub mod host_check;
pub mod import;
pub mod inspect;
pub mod job;
mod lease;
mod perf;
pub mod probes;
pub mod recorder;
pub mod runtimes;
mod unprivileged;
