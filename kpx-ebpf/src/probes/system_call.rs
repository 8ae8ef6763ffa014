//! The system call that the current thread is in. Its saved registers name it, which spares the
//! host a syscall tracepoint.

use kpx_common::events::SystemCall;

use super::maps::setting;
use super::memory::{kernel, opaque};
use super::registers::{FUTEX, Registers, SYSCALL, SYSCALL_ARGUMENTS};
use super::task::Task;

#[inline(always)]
pub fn number(registers: Registers) -> i32 {
    registers.get(SYSCALL) as i32
}

#[inline(always)]
pub fn describe(registers: Registers, call: &mut SystemCall) {
    call.number = number(registers);
    for (argument, register) in call.arguments.iter_mut().zip(SYSCALL_ARGUMENTS) {
        *argument = registers.get(register);
    }
    (call.mode, call.inode) = (opaque(0) as u32, opaque(0));
    if call.number >= 0 && call.number != FUTEX {
        describe_file(call);
    }
}

#[inline(never)]
fn describe_file(call: &mut SystemCall) {
    let files = kernel(Task::current().0, setting!(kernel.task_files));
    let table = kernel(files, setting!(kernel.files_table));
    let descriptor = call.arguments[0] as u32;
    if descriptor >= kernel(table, setting!(kernel.table_length)) {
        return;
    }
    let array: u64 = kernel(table, setting!(kernel.table_files));
    let file = kernel(array + 8 * u64::from(descriptor), 0);
    // A read through a null pointer faults, which is slow.
    if file != 0 {
        let inode = kernel(file, setting!(kernel.file_inode));
        call.mode = kernel::<u16>(inode, setting!(kernel.inode_mode)).into();
        call.inode = kernel(inode, setting!(kernel.inode_number));
    }
}
