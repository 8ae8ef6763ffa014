//! What the end-to-end tests and the benchmarks share.
//!
//! A test builds a [`Program`] for an [`Mpi`], starts it as a [`Job`] on a [`Stage`] of its own,
//! points a [`Tracer`] at it and examines the [`Report`]. Programs stop at gates, which the test
//! opens, so nothing depends on how long a step takes. Whatever goes wrong here is a panic.
//!
//! | Variable | Meaning |
//! | --- | --- |
//! | `KPX_TRACE` | The binary under test. |
//! | `KPX_CACHE` | Where `cargo xtask test` keeps what it has fetched, if not in `~/.cache/kpx-dev`. |
//! | `KPX_GUEST_KERNEL` | A kernel image for the [`Guest`] to boot in place of Debian's. |
//! | `KPX_PYTHON` | A Python that has the packages of `python-packages.txt`. |
//! | `KPX_PROMETHEUS` | The folder of `prometheus` and `promtool`, if they are not on the search path. |
//! | `KPX_SHARE_MACHINE` | If set, tests do not wait for each other. It is for the parallel ones of `schedule.txt`. |
//! | `KPX_MPI_PREFIXES` | Conda prefixes, separated by colons, with MPIs to test beside Debian's two. |

mod checker;
mod cluster;
pub mod corpus;
mod guest;
mod job;
mod mpi;
pub mod perf_data;
mod prediction;
mod process;
mod program;
mod report;
mod rules;
mod stage;
mod terminal;
mod tracer;
mod wait;
pub mod wasteful;
mod watcher;

pub use checker::{browse, check};
pub use cluster::Cluster;
pub use guest::Guest;
pub use job::Job;
pub use mpi::{Family, Mpi};
pub use nix::sys::signal::Signal;
pub use prediction::{calibrate, predict, predicted_and_simgrid_s, record_shape};
pub use process::{Outcome, Process, descendants, mapped_file, patched_bytes, run, signal};
pub use program::{Program, marked_line, source};
pub use report::{Json, Report, assert_near};
pub use stage::{Figures, Stage};
pub use terminal::Terminal;
pub use tracer::{Tracer, kpx_trace, recorder};
pub use wait::{wait_for, wait_until};
pub use watcher::{Watcher, prometheus_tool};
