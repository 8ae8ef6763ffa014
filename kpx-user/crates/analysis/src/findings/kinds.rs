//! The kinds of finding, each with its detection, its threshold, its message and its advice.

mod allocation;
mod blocked;
mod communication;
mod cpu_contention;
mod cpu_throttling;
mod crowding;
mod dram_contention;
mod file_work;
mod files;
mod gil_contention;
mod load_imbalance;
mod lock_contention;
mod migration;
mod numa_imbalance;
mod openmp_overhead;
mod page_faults;
mod polling;
mod scalar_loop;
mod serial_section;
mod serial_start_up;
mod serialization;
mod sharing;
mod slow_host;
mod slow_library;
mod small_messages;
mod stuck;
mod tcp_within_host;
mod thread_imbalance;
mod untraced_ranks;
mod unused_cores;

use super::candidate::Candidate;
use super::inputs::FindingInputs;
use crate::report::FindingKind;

type Detector = for<'a> fn(&'a FindingInputs) -> Vec<Candidate<'a>>;

/// Of two that cost as much, or want the same time, the earlier comes first.
pub const DETECTORS: &[Detector] = &[
    stuck::detect,
    unused_cores::detect,
    files::detect,
    slow_host::detect,
    load_imbalance::detect,
    cpu_throttling::detect,
    cpu_contention::detect,
    blocked::detect,
    file_work::detect,
    serial_start_up::detect,
    migration::detect,
    tcp_within_host::detect,
    gil_contention::detect,
    lock_contention::detect,
    serial_section::detect,
    thread_imbalance::detect,
    openmp_overhead::detect,
    untraced_ranks::detect,
    serialization::detect,
    polling::detect,
    small_messages::detect,
    allocation::detect,
    page_faults::detect,
    slow_library::detect,
    scalar_loop::detect,
    sharing::detect,
    dram_contention::detect,
    numa_imbalance::detect,
    // It takes the time in MPI that the others leave.
    communication::detect,
];

/// Threads that feed a GPU, or wait for it, look like these.
pub const NORMAL_WITH_A_GPU: &[FindingKind] = &[
    blocked::KIND,
    file_work::KIND,
    serial_start_up::KIND,
    serial_section::KIND,
    thread_imbalance::KIND,
];
/// These cost nothing while a GPU works, and may be waits for another rank's.
pub const MAY_OVERLAP_A_GPU: &[FindingKind] = &[
    communication::KIND,
    load_imbalance::KIND,
    polling::KIND,
    serialization::KIND,
    slow_host::KIND,
];
