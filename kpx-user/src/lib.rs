//! The commands of `kpx-trace`, which wire the five crates together.

mod calibrate;
pub mod cli;
mod cluster;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod logging;
mod naming;
mod run_folder;
mod watch;
