//! The records in the rings. All of a process's events go through one ring, in order.

use bytemuck::{Pod, Zeroable};

use crate::capture::MAX_ARGUMENTS;
use crate::handles::Shape;
use crate::python::Position;

/// A size that could not be read.
pub const UNKNOWN_BYTES: u64 = u64::MAX;
/// As `SideBytes::own`: the vector was too long to add up, and its counts are in the side's array.
pub const COUNTS_FOLLOW: u64 = u64::MAX - 1;
/// The bytes below the stack pointer that a function may use.
pub const RED_ZONE: u64 = 128;
/// The most stack that a sample copies.
pub const SAMPLE_STACK_BYTES: usize = 28 << 10;
/// The stack copied to find the caller of a language binding.
pub const CALLER_STACK_BYTES: u64 = 4096;
/// And to find the caller of an allocator.
pub const ALLOCATOR_STACK_BYTES: u64 = 1024;
pub const SAMPLED_REGISTERS: usize = 15;
pub const WARM_NS: u64 = 10_000;
pub const STATUS_WORDS: usize = 8;
/// The signal that stops a launched process at a library load. Its default action is none, so
/// the process goes on if the tracer dies.
pub const HOLD_SIGNAL: u32 = 23;
/// An unannounced thread or process is announced if it is sampled at this age.
pub const BRIEF_NS: u64 = 100_000_000;

/// A kind with no structure below is a bare `Header`.
pub mod kind {
    pub const ENTER: u16 = 1;
    pub const EXIT: u16 = 2;
    pub const ARRAY: u16 = 3;
    /// A counted instruction ran; `detail` is as `Enter::warm_up_ns`.
    pub const HIT: u16 = 4;
    /// Carries who had the CPU, as `PREEMPTED` does; `detail` is the CPU.
    pub const SWITCH_IN: u16 = 5;
    pub const WAKEUP: u16 = 6;
    pub const EXEC: u16 = 7;
    /// `subject` is a `load`, and `detail` how many pages of code the process now has.
    pub const LIBRARY_LOAD: u16 = 8;
    /// The tracer gave up the CPU that it took from the thread.
    pub const DISPLACED: u16 = 9;
    pub const THREAD_END: u16 = 10;
    /// A thread or, if `pid == tid`, a process began; `detail` is the process that made it, and
    /// `subject` has bits of `start`.
    pub const THREAD_START: u16 = 11;
    /// A process outside the job ran into a shared link.
    pub const OUTSIDER: u16 = 12;
    /// `detail` is the stack's fingerprint; `subject` is 1 if no signal would end the wait.
    pub const BLOCKED: u16 = 13;
    /// Carries the name of the process that took the CPU; `subject` is a `holder`.
    pub const PREEMPTED: u16 = 14;
    pub const RENAMED: u16 = 15;
    /// `detail` is the CPU; `subject` is 1 if the thread was not in the kernel.
    pub const SAMPLE: u16 = 16;
    /// The process made an MPI error handler.
    pub const ERROR_HANDLER: u16 = 17;
    /// The last thread ended; `detail` is the wait status. Here and in `THREAD_END`, a bare header says
    /// that neither that nor the usage is known.
    pub const PROCESS_END: u16 = 18;
    /// A `Sample` of a thread that blocks or wakes another or, if `subject` is 1, ends a file call. `detail` is
    /// its fingerprint.
    pub const WAIT_STACK: u16 = 19;
    /// `detail` is as `Enter::warm_up_ns`.
    pub const FORK: u16 = 20;
    /// The last reading of a connection.
    pub const CONNECTION: u16 = 21;
    /// The socket probes have run `detail` times on one CPU.
    pub const SOCKET_CALLS: u16 = 22;
    /// The link `subject` has trapped `detail` times behind a shut gate.
    pub const STRAY: u16 = 23;
    /// The thread is about to get a CPU that the tracer has had since the event's time.
    pub const BEHIND_TRACER: u16 = 28;
    /// The thread's next sample comes while it is unannounced. `detail` is its owner, and `subject`
    /// has bits of `start`.
    pub const BRIEF_TASK: u16 = 29;
    /// `detail` is as `Enter::warm_up_ns`. The caller's stack precedes it, if it makes a block.
    pub const ALLOCATOR: u16 = 30;
    pub const FILE_CALL: u16 = 31;
    pub const FILE_NAME: u16 = 32;
    /// The job has made `detail` system calls on one CPU that were no file calls.
    pub const OTHER_CALLS: u16 = 33;
    /// It precedes a `Sample` of the same thread and time.
    pub const SCRIPT_STACK: u16 = 34;
    /// It only wakes the tracer.
    pub const WAKE: u16 = 35;

    /// Those with which a thread's state in the probes can begin.
    pub const OF_UPROBES: [u16; 5] = [ENTER, ARRAY, HIT, FORK, ALLOCATOR];
}

/// What is known of a thread or process that went unannounced.
pub mod start {
    /// It has run for a while.
    pub const LATE: u16 = 1;
    /// It no longer has its owner's code.
    pub const EXECED: u16 = 2;
    /// The tracer has been woken to read its code.
    pub const AWAITED: u16 = 4;
}

/// How a process's code is known to have changed.
pub mod load {
    pub const LOADED: u16 = 0;
    /// Loaded, by a thread that has a seccomp filter.
    pub const FILTERED: u16 = 1;
    pub const UNLOADED: u16 = 2;
    /// It has more or less of it at the sample that follows.
    pub const SAMPLED: u16 = 3;
}

/// Who has a CPU that a watched thread wants.
pub mod holder {
    pub const OUTSIDER: u16 = 0;
    pub const WATCHED: u16 = 1;
    pub const TRACER: u16 = 2;
    pub const NOBODY: u16 = 3;
    /// Perf events do not tell.
    pub const UNKNOWN: u16 = 4;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    pub kind: u16,
    /// A function id, or in an `ARRAY` its slot.
    pub subject: u16,
    /// In the events of a call, its number within the thread.
    pub detail: u32,
    pub pid: u32,
    pub tid: u32,
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
}

/// The sizes of one direction of a call.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SideBytes {
    /// Of one element or, if the call has a vector of counts, of them all.
    pub bytes: u64,
    /// Of the vector's entry for this rank.
    pub own: u64,
}

/// Sent without the arguments that the function does not have.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Enter {
    pub header: Header,
    pub return_address: u64,
    pub stack_pointer: u64,
    pub frame_pointer: u64,
    pub python: Position,
    pub handle_in: u64,
    /// How long the probe's first, fixed steps took, which shows how cold the caches are. It is 0
    /// within `WARM_NS` of the thread's last call, to spare a tight loop the clock.
    pub warm_up_ns: u64,
    pub sides: [SideBytes; 2],
    pub shape: Shape,
    pub link: u16,
    /// Non-zero if a probe will see the exit.
    pub timed: u16,
    pub arguments: [u64; MAX_ARGUMENTS],
}

/// Sent without `status` where there is none.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Exit {
    pub header: Header,
    pub handle: u64,
    pub flag: i32,
    pub index: i32,
    pub result: i32,
    pub has_status: u32,
    pub status: [u32; STATUS_WORDS],
}

/// The arrays of a call; each precedes the `Enter` or `Exit` that it belongs to.
pub mod slot {
    /// Each neighbour's bytes, or a long vector's counts.
    pub const SEND_VECTOR: u16 = 0;
    pub const RECEIVE_VECTOR: u16 = 1;
    pub const REQUESTS: u16 = 2;
    pub const STATUSES: u16 = 3;
    pub const INDICES: u16 = 4;
    pub const CALLER_STACK: u16 = 5;
    /// Of `Partner`s. Only the recorder has it.
    pub const PARTNERS: u16 = 6;
    pub const COUNT: usize = 7;
}

/// Followed by `length` bytes, then padding.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Array {
    pub header: Header,
    pub length: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SystemCall {
    /// Negative outside a system call.
    pub number: i32,
    /// This and `inode` describe the open file that the first argument would be, else are 0.
    pub mode: u32,
    pub inode: u64,
    pub arguments: [u64; 3],
    /// The key of its file, or 0.
    pub file: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Blocked {
    pub header: Header,
    pub call: SystemCall,
}

/// Sent as a bare header unless a thread of the same process wakes through a futex. Then `detail`
/// is the fingerprint of that thread's stack.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Wakeup {
    pub header: Header,
    pub futex: u64,
    pub waker: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Fork {
    pub header: Header,
    /// One of them is the region's body.
    pub arguments: [u64; 3],
    pub return_address: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Allocator {
    pub header: Header,
    pub role: u64,
    pub arguments: [u64; 3],
    pub result: u64,
    /// What `posix_memalign` has stored, at its exit.
    pub stored: u64,
    pub instruction_pointer: u64,
    pub stack_pointer: u64,
    pub frame_pointer: u64,
}

pub const USAGE_COUNTERS: usize = 8;

/// A `THREAD_END` or `PROCESS_END`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ended {
    pub header: Header,
    /// The thread's minor and major faults, its bytes read and written, those of storage, and its reads and writes.
    pub usage: [u64; USAGE_COUNTERS],
    /// The most memory that its process has had, once that ends.
    pub peak_pages: u64,
}

/// The unannounced threads and processes that have ended.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct BriefSums {
    /// All their threads.
    pub tasks: u64,
    pub processes: u64,
    /// The processes that ran another program.
    pub execs: u64,
    /// As in `Ended`.
    pub usage: [u64; USAGE_COUNTERS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Named {
    pub header: Header,
    pub name: [u8; 16],
}

/// Followed by `stack_bytes` of the stack, from `stack_pointer - RED_ZONE`, then padding.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sample {
    pub header: Header,
    pub instruction_pointer: u64,
    pub stack_pointer: u64,
    pub frame_pointer: u64,
    /// Where the thread's latest probed call keeps its return address, and that address.
    pub return_slot: u64,
    pub return_address: u64,
    pub call: SystemCall,
    /// The first words of `pt_regs`.
    pub registers: [u64; SAMPLED_REGISTERS],
    pub thread_pointer: u64,
    pub stack_bytes: u32,
    /// How many of the timers' ticks it stands for.
    pub weight: u32,
}

/// An event's structure; the fields that the probe left off are zero.
#[inline]
pub fn decode<T: Pod>(bytes: &[u8]) -> T {
    // A copy of a known length takes no call.
    if let Some(whole) = bytes.get(..size_of::<T>()) {
        return bytemuck::pod_read_unaligned(whole);
    }
    let mut event = T::zeroed();
    bytemuck::bytes_of_mut(&mut event)[..bytes.len()].copy_from_slice(bytes);
    event
}
