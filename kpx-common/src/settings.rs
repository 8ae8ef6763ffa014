//! What the tracer tells the probes: once at load time, as the job grows, and for each process.

use bytemuck::{Pod, Zeroable};

use crate::capture::MAX_FUNCTIONS;
use crate::events::USAGE_COUNTERS;
use crate::files::SYSTEM_CALLS;
use crate::handles::Layout;
use crate::python::Interpreter;

pub const RING_SLOTS: u32 = 32;
/// Of a small job's rings, and before Linux 5.10 of all.
pub const RING_BYTES: usize = 8 << 20;
pub const HINTS: u32 = 16384;
pub const MAX_BINDINGS: usize = 6;

/// Byte offsets of kernel fields, from the running kernel's BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct KernelOffsets {
    pub task_pid: u32,
    pub task_tgid: u32,
    pub task_state: u32,
    pub task_comm: u32,
    pub task_exit_code: u32,
    pub task_group_leader: u32,
    pub task_thread_pid: u32,
    pub task_thread_pointer: u32,
    pub task_stack: u32,
    pub task_start_time: u32,
    pub task_ptrace: u32,
    /// 0 in a kernel without seccomp.
    pub task_seccomp_mode: u32,
    pub task_signal: u32,
    pub signal_live: u32,
    pub signal_peak_pages: u32,
    pub task_mm: u32,
    pub mm_start_stack: u32,
    pub mm_exec_vm: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_namespace: u32,
    pub namespace_inode: u32,
    /// As in `Ended`; 0 for a counter that the kernel does not keep.
    pub task_usage: [u32; USAGE_COUNTERS],
    pub task_files: u32,
    pub files_table: u32,
    pub table_length: u32,
    pub table_files: u32,
    pub file_inode: u32,
    pub inode_mode: u32,
    pub inode_number: u32,
    pub file_flags: u32,
    pub paths: PathOffsets,
    pub tcp: TcpOffsets,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PathOffsets {
    pub file_path: u32,
    pub task_fs: u32,
    pub fs_working_folder: u32,
    pub path_mount: u32,
    pub path_entry: u32,
    pub entry_parent: u32,
    pub entry_name: u32,
    pub entry_hash: u32,
    /// Where a `mount` has the `vfsmount` to which paths point.
    pub mount_inner: u32,
    pub mount_root: u32,
    pub mount_parent: u32,
    pub mount_point: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TcpOffsets {
    pub family: u32,
    pub kind: u32,
    pub protocol: u32,
    pub socket: u32,
    pub socket_file: u32,
    /// Local, then remote.
    pub ports: [u32; 2],
    pub addresses: [u32; 2],
    pub addresses_v6: [u32; 2],
    /// Sending, then receiving.
    pub delivered: [u32; 2],
    pub sequences: [u32; 2],
    /// The sequence number after the last that has arrived.
    pub arrived: u32,
    pub flags: u32,
    pub retransmissions: u32,
    pub smoothed_rtt: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    pub kernel: KernelOffsets,
    /// The inode of the tracer's pid namespace; 0 if that is the initial one.
    pub pid_namespace: u32,
    pub tracer_pid: u32,
    /// A thread wakes the tracer after this many probes, so that the governor can act in time.
    pub wake_every: u32,
    /// 0 keeps the names of files from the tracer.
    pub names_files: u32,
    /// By number: one of `files::subject`.
    pub file_calls: [u8; SYSTEM_CALLS],
}

/// The tracer changes these as the job grows.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Rates {
    /// On all CPUs together; 0 for no limit.
    pub samples_per_second: u32,
    /// A CPU takes one stack of a waiting thread in this time, on average.
    pub wait_stack_period_ns: u32,
    /// Stands in for `wake_every` if it is less but not 0, as many ranks make a long backlog sooner.
    pub probes_per_wake: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct AddressRange {
    pub start: u64,
    pub length: u64,
}

impl AddressRange {
    #[inline(always)]
    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.length
    }
}

/// What happens when a process loads a library.
pub mod at_load {
    /// Nothing: it is too young to be worth a probe, and its samples tell.
    pub const UNPROBED: u16 = 0;
    /// The tracer is woken if it has not been too often.
    pub const NOTE: u16 = 1;
    pub const WAKE: u16 = 2;
    /// It stops, for its ptracer.
    pub const HOLD: u16 = 3;
}

/// A watched process.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProcessSettings {
    pub layout: Layout,
    pub python: Interpreter,
    /// Code that calls MPI on the program's behalf; the call site lies further up the stack.
    pub bindings: [AddressRange; MAX_BINDINGS],
    /// From the first of them to the last.
    pub all_bindings: AddressRange,
    /// Where predefined objects lie. They are never freed, so their sizes can be remembered.
    pub predefined: [AddressRange; 2],
    /// Where the dynamic loader says what it is doing, or 0, and what it last said.
    pub loader_state: u64,
    pub last_loader_state: u32,
    /// Its pages of code, as far as the tracer has been woken for them; 0 after an exec.
    pub code_pages: u32,
    pub handle_bytes: u16,
    pub status_bytes: u16,
    /// One of `at_load`.
    pub at_load: u16,
    /// Non-zero once the process can get no return probe.
    pub may_make_error_handlers: u16,
    /// For each function, the link whose entry probe counts; 0 for none.
    pub gates: [u16; MAX_FUNCTIONS],
}
