//! The system call that the current thread is in. Its saved registers name it, so samples and waits
//! need no syscall tracepoint.

use kpx_common::events::{Header, SystemCall};
use kpx_common::files::{SYNCHRONOUS, subject};

use super::file_names::key_of_path;
use super::maps::{file_subject, setting};
use super::memory::{kernel, opaque};
use super::registers::{FUTEX, Registers, SYSCALL, SYSCALL_ARGUMENTS};
use super::task::Task;

const MAP_ANONYMOUS: u64 = 0x20;
const O_DSYNC: u32 = 0o10000;
const AT_FDCWD: i32 = -100;
const FILE_TYPE: u32 = 0o170_000;
/// A regular file, a folder and a block device.
const STORED_TYPES: [u32; 3] = [0o100_000, 0o040_000, 0o060_000];

#[inline(always)]
pub fn number(registers: Registers) -> i32 {
    registers.get(SYSCALL) as i32
}

/// Leaves its file without a key. Returns the kernel's `file` for the descriptor that it is given, or 0.
#[inline(always)]
pub fn describe(registers: Registers, call: &mut SystemCall) -> u64 {
    call.number = number(registers);
    for (argument, register) in call.arguments.iter_mut().zip(SYSCALL_ARGUMENTS) {
        *argument = registers.get(register);
    }
    (call.mode, call.inode, call.file) = (opaque(0) as u32, opaque(0), opaque(0));
    let descriptor = match file_subject(call.number) {
        subject::MAPPING if registers.get(SYSCALL_ARGUMENTS[3]) & MAP_ANONYMOUS != 0 => return 0,
        subject::MAPPING => registers.get(SYSCALL_ARGUMENTS[4]),
        _ if call.number < 0 || call.number == FUTEX => return 0,
        _ => call.arguments[0],
    };
    describe_file(call, opaque(descriptor) as u32)
}

/// Returns the kernel's `file`, or 0.
#[inline(never)]
pub fn describe_file(call: &mut SystemCall, descriptor: u32) -> u64 {
    let files = kernel(Task::current().0, setting!(kernel.task_files));
    let table = kernel(files, setting!(kernel.files_table));
    if descriptor >= kernel(table, setting!(kernel.table_length)) {
        return 0;
    }
    let array: u64 = kernel(table, setting!(kernel.table_files));
    let file = kernel(array + 8 * u64::from(descriptor), 0);
    // A read through a null pointer faults, which is slow.
    if file != 0 {
        let inode = kernel(file, setting!(kernel.file_inode));
        let flags: u32 = kernel(file, setting!(kernel.file_flags));
        call.mode = u32::from(kernel::<u16>(inode, setting!(kernel.inode_mode)))
            | ((flags & O_DSYNC) * (SYNCHRONOUS / O_DSYNC));
        call.inode = kernel(inode, setting!(kernel.inode_number));
    }
    file
}

#[inline(always)]
pub fn is_on_stored_file(call: &SystemCall) -> bool {
    STORED_TYPES.contains(&(call.mode & FILE_TYPE))
}

/// Gives a call the key of its file. `file` is what `describe` has returned, and `place` one of `subject`.
#[inline(never)]
pub fn name_file(call: &mut SystemCall, file: u64, place: u8, event: &Header) {
    if setting!(names_files) == 0 {
        return;
    }
    let is_stored = is_on_stored_file(call);
    let [first, second, _] = call.arguments;
    let (folder, path) = match place & subject::MASK {
        subject::PATH => (0, first),
        subject::PATH_AT if first as i32 == AT_FDCWD => (0, second),
        subject::PATH_AT if is_stored => (file, second),
        subject::DESCRIPTOR..=subject::MAPPING if is_stored => (file, 0),
        _ => return,
    };
    let start = match opaque(folder) {
        0 => {
            let folders: u64 = kernel(Task::current().0, setting!(kernel.paths.task_fs));
            folders + u64::from(setting!(kernel.paths.fs_working_folder))
        }
        file => file + u64::from(setting!(kernel.paths.file_path)),
    };
    call.file = key_of_path(start, path, event.pid, event.tid, event.time_ns);
}
