//! The maps and settings that the probe families share.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, HashMap, PerCpuArray, RingBuf};
use aya_ebpf::macros::btf_map;
use kpx_common::capture::{Capture, MAX_FUNCTIONS};
use kpx_common::events::Header;
use kpx_common::pace::{Pace, paced};
use kpx_common::settings::{HINTS, ProcessSettings, RING_BYTES, RING_SLOTS, Rates, Settings};

use super::memory::{opaque, reread};

pub const ON_DEMAND: usize = if super::BASIC {
    0
} else {
    BPF_F_NO_PREALLOC as usize
};

pub type Ring = RingBuf<Header, RING_BYTES>;

pub const FINGERPRINTS: usize = 256;

/// What the tracepoints keep for one CPU.
#[repr(C)]
pub struct CpuState {
    /// The thread from which the tracer took this CPU, and when; a time of 0 for none.
    pub displaced: Header,
    /// When the tracer last got this CPU.
    pub tracer_since_ns: u64,
    /// Events since this CPU last woke the tracer.
    pub unannounced: u32,
    pub socket_calls: u32,
    /// System calls that were no file calls, since their last event.
    pub other_calls: u32,
    /// The timers' ticks in watched threads since the last sample.
    pub ticks: u32,
    /// When the stacks taken so far will have been paid for: those of waits, and those of file calls.
    pub stacks_paid_ns: [u64; 2],
    /// Of the stacks taken in this second.
    pub fingerprints: [u32; FINGERPRINTS],
}

#[unsafe(no_mangle)]
pub static SETTINGS: core::mem::MaybeUninit<Settings> = core::mem::MaybeUninit::zeroed();

/// Reads a field of the settings. The verifier sees a constant, and prunes the dead branches.
macro_rules! setting {
    ($($field:ident).+ $([$place:literal])?) => {
        // SAFETY: the static is initialised; the read is volatile since the loader rewrites it.
        unsafe { (&raw const (*$crate::probes::maps::SETTINGS.as_ptr()).$($field).+ $([$place])?).read_volatile() }
    };
}
pub(crate) use setting;

/// One of `files::subject`.
#[inline(always)]
pub fn file_subject(number: i32) -> u8 {
    // SAFETY: as in `setting`.
    let table = unsafe { &(*SETTINGS.as_ptr()).file_calls };
    (table.get(opaque(u64::from(number as u32)) as usize)).map_or(0, reread)
}

/// By pid. Several slots can hold the same ring.
#[btf_map]
pub static RINGS: ArrayOfMaps<Ring, { RING_SLOTS as usize }> = ArrayOfMaps::new();
/// A record for each wake-up that the tracer has yet to answer. The watchdog waits on it.
#[btf_map]
pub static WAKES: RingBuf<u64, 4096> = RingBuf::new();
#[btf_map]
pub static PROCESSES: HashMap<u32, ProcessSettings, 16384, ON_DEMAND> = HashMap::new();
#[btf_map]
pub static RATES: Array<Rates, 1> = Array::new();
/// The tracer counts its changes to `PROCESSES` here.
#[btf_map]
pub static SETTINGS_VERSION: Array<u64, 1> = Array::new();
/// What a process starts with after fork or exec.
#[btf_map]
pub static NEW_PROCESS: Array<ProcessSettings, 1> = Array::new();
#[btf_map]
pub static CAPTURES: Array<Capture, MAX_FUNCTIONS> = Array::new();
/// Events that did not fit their ring, by process.
#[btf_map]
pub static LOST: HashMap<u32, u64, 4096> = HashMap::new();

/// Non-zero at the hash of every pid that has been watched.
#[btf_map]
pub static WATCH_HINTS: Array<u8, { HINTS as usize }> = Array::new();

/// For probes that every process of the host passes. Unlike a hash map, an array takes no call.
#[inline(always)]
pub fn may_be_watched(pid: u32) -> bool {
    WATCH_HINTS.get(pid % HINTS).is_some_and(|&hint| hint != 0)
}

#[inline(always)]
pub fn is_watched(pid: u32) -> bool {
    may_be_watched(pid) && watched(pid).is_some()
}

#[inline(always)]
pub fn watched(pid: u32) -> Option<&'static mut ProcessSettings> {
    // SAFETY: RCU keeps a map value alive while the program runs; any bytes are valid in it.
    PROCESSES
        .get_ptr_mut(pid)
        .map(|process| unsafe { &mut *process })
}

#[btf_map]
static PACES: Array<Pace, { paced::COUNT }> = Array::new();

/// `kind` is one of `paced`.
#[inline(always)]
pub fn is_in_pace(kind: usize, time_ns: u64, weight: u64) -> bool {
    // SAFETY: the value lives as long as the map. A race can only admit a few too many.
    (PACES.get_ptr_mut(kind as u32))
        .is_none_or(|pace| unsafe { &mut *pace }.admits(time_ns, weight))
}

#[btf_map]
static CPUS: PerCpuArray<CpuState, 1> = PerCpuArray::new();

#[inline(always)]
pub fn this_cpu() -> Option<&'static mut CpuState> {
    // SAFETY: the value is this CPU's own. An interrupt's probe can only upset a counter.
    CPUS.get_ptr_mut(0).map(|state| unsafe { &mut *state })
}
