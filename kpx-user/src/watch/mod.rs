//! The service that records every job of a host.
//!
//! ```text
//! /proc ─► finder ─► service ── pids ──► worker, one a job ─► DIR/JOB/HOST.kpx, HOST.stall
//!                       │    ◄─ status ──┘
//!                       └─► /metrics            pruning ─► DIR
//! ```
//!
//! Each job has a process of its own, so that one whose files hang or crash the reader takes no other along, and
//! so that all its memory goes with it.

mod finder;
pub mod folder;
pub mod metrics;
mod new_pids;
mod protocol;
pub mod pruning;
pub mod service;
mod stalls;
mod totals;
pub mod worker;
