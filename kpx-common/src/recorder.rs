//! The memory that the recorder shares with the tracer: a `Control`, and then a `Slot` for each
//! thread that calls MPI.
//!
//! ```text
//! | Control | Slot: counters, rows, ring | Slot | ...
//! ```
//! Each field has one writer, but for `Control::changes` and the levels. The job can write to all of
//! it, so the tracer trusts none.

pub mod ring;
pub mod table;

use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

use self::ring::Ring;
use self::table::FUNCTIONS;
use crate::handles::Layout;
use crate::python::Interpreter;
use crate::settings::{AddressRange, MAX_BINDINGS};
use crate::status::StatusLayout;

pub const MEMORY_NAME: &core::ffi::CStr = c"kpx-recorder";
/// What `/proc/PID/fd` shows of it.
pub const MEMORY_LINK: &str = "/memfd:kpx-recorder (deleted)";
/// Names the abstract socket of a tracer that wants to hear of each new recorder.
pub const TRACER_VARIABLE: &core::ffi::CStr = c"KPX_TRACER";

/// The threads that can call MPI at a time.
pub const SLOTS: usize = 1024;
pub const ROWS: usize = 1 << 15;
const PAGE_BYTES: usize = 4096;

/// What is done at a function's calls. Each level includes those before it.
pub mod level {
    pub const ASLEEP: u8 = 0;
    pub const COUNTED: u8 = 1;
    pub const TIMED: u8 = 2;
    pub const EVENTS: u8 = 3;
}

#[repr(C, align(4096))]
pub struct Control {
    /// By function. The recorder clears them when the lease runs out.
    pub levels: [AtomicU8; FUNCTIONS],
    /// Grows whenever a thread's caches no longer hold, and is odd while `settings` are being written.
    pub changes: AtomicU32,
    /// Grows at each waking, after which any request may have changed hands.
    pub wakings: AtomicU32,
    /// In the recorder's ticks.
    pub lease_until: AtomicU64,
    /// Unless it is 0, a thread reads its CPU time after a call, or a time between calls, of so many ticks.
    pub cpu_reading_ticks: AtomicU64,
    pub settings: [AtomicU64; size_of::<Settings>() / 8],

    /// The recorder writes the rest, and this last: the checksum of its file.
    pub checksum: AtomicU64,
    /// What the addresses of the MPI library that it serves are shifted by.
    pub library_bias: AtomicU64,
    /// As the process knows it.
    pub pid: AtomicU32,
    /// The descriptor of a pipe, to which a thread writes when it wants the tracer.
    pub bell: AtomicU32,
    pub slots_used: AtomicU32,
    /// Non-zero once a thread has found no slot, so that its calls were not counted.
    pub lacks_slots: AtomicU32,
}

/// What the recorder is told of the process and its MPI. All zeroes give counts and times.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Settings {
    /// The bits of an argument that belong to a handle.
    pub handle_mask: u64,
    pub comm_world: u64,
    pub no_op: u64,
    pub in_place: u64,
    pub proc_null: i32,
    pub root: i32,
    /// What `MPI_Topo_test` answers for a grid, and for a graph that is not distributed.
    pub topologies: [i32; 2],
    pub status: StatusLayout,
    pub status_bytes: u32,
    pub describes_exchanges: u32,
    pub follows_pcontrol: u32,
    /// Non-zero for the processor's cycle counter, and not the nanoseconds of `CLOCK_MONOTONIC`.
    pub counts_cycles: u64,
    /// The datatypes that are never freed.
    pub predefined: [AddressRange; 2],
    pub bindings: [AddressRange; MAX_BINDINGS],
    pub all_bindings: AddressRange,
    pub python: Interpreter,
    pub layout: Layout,
}

/// Where a call was made: its return address and 0, or a Python code object and an instruction.
pub type Site = [u64; 2];
/// Marks a code object.
pub const IN_SCRIPT: u64 = 1 << 63;

#[repr(C, align(4096))]
pub struct Slot {
    /// As the process knows it. A new thread takes over the slot of one that has ended.
    pub tid: AtomicU32,
    pub rows_used: AtomicU32,
    /// The function that the thread is in, plus 1; or 0.
    pub open_function: AtomicU64,
    pub open_site: [AtomicU64; 2],
    /// When that call began, if it is timed and has no events; or 0.
    pub open_since: AtomicU64,
    /// Of the calls that were only counted, those that took the long way.
    pub looked_up_calls: AtomicU64,
    /// By function: the calls that had no events.
    pub eventless_calls: [AtomicU64; FUNCTIONS],
    pub rows: [Row; ROWS],
    pub ring: Ring,
}

pub const fn slot_offset(slot: usize) -> usize {
    size_of::<Control>() + slot * size_of::<Slot>()
}

const _: () = assert!(size_of::<Control>() == PAGE_BYTES);

/// Totals since the recorder was loaded. A key never changes once `rows_used` includes it.
#[repr(C, align(64))]
pub struct Row {
    pub site: [AtomicU64; 2],
    /// Bits of `row`.
    pub kind: AtomicU64,
    pub calls: AtomicU64,
    /// Of the calls that were timed and had no events.
    pub ticks: AtomicU64,
    pub bytes_sent: AtomicU64,
    pub bytes_received: AtomicU64,
    /// How many messages have the row's size class.
    pub sized: AtomicU64,
}

/// The parts of `Row::kind`.
pub mod row {
    pub const FUNCTION: u64 = 0xffff;
    /// From here, 7 bits say how many significant bits the sizes have.
    pub const SIZE_SHIFT: u32 = 16;
    pub const SIZE_MASK: u64 = 0x7f;
    pub const SENT_UNKNOWN: u64 = 1 << 24;
    pub const RECEIVED_UNKNOWN: u64 = 1 << 25;
    pub const RECEIVED_AT_MOST: u64 = 1 << 26;
    /// Left by an exception or a jump, without events.
    pub const UNFINISHED: u64 = 1 << 27;
    /// Made while `MPI_Pcontrol` had paused the recording.
    pub const PAUSED: u64 = 1 << 28;
    /// Its `calls` are the messages to the world rank in `site[0]`, which may be negative for unknown.
    pub const TRAFFIC: u64 = 1 << 29;
    /// With `TRAFFIC`: the messages came from that rank, by one-sided calls.
    pub const FETCHED: u64 = 1 << 30;
    /// As `site[0]` of such a row: its `calls` started persistent requests that were made unseen.
    pub const UNKNOWN_STARTS: u64 = -2_i64 as u64;
}
