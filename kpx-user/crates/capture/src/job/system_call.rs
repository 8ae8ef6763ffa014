//! The system call in which /proc shows a thread to be blocked, or a sample shows it to run.

use kpx_binary::address_space::read_memory;
use kpx_common::events::SystemCall;
use procfs::process::{Syscall, Task};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::file_calls;

/// `None` if the thread is runnable.
pub fn current(task: &Task) -> Option<SystemCall> {
    match task.syscall() {
        Ok(state) => describe(task, Some(state)),
        // The line is shorter for a thread that is stopped outside any system call, and Yama hides it.
        Err(_) if task.stat().is_ok_and(|it| it.state == 'R') => None,
        Err(_) => describe(task, None),
    }
}

pub fn describe(task: &Task, state: Option<Syscall>) -> Option<SystemCall> {
    let (number, arguments) = match state {
        Some(Syscall::Blocked {
            syscall_number,
            argument_registers: [first, second, third, ..],
            ..
        }) => (syscall_number as i32, [first, second, third]),
        Some(_) => return None,
        None => (-1, [u64::MAX; 3]),
    };
    Some(with_descriptor(task.pid, number, arguments))
}

/// For a thread in the kernel. Perf does not give the call's number, but the C library sets it just before.
pub fn returning_to(pid: i32, address: u64, argument: u64) -> Option<SystemCall> {
    let mut code = [0; 7];
    read_memory(pid, address.wrapping_sub(code.len() as u64), &mut code);
    let number = match code {
        // `mov eax, NUMBER` or `xor eax, eax`, and then `syscall`.
        [0xb8, low, high, 0, 0, 0x0f, 0x05] => i32::from_le_bytes([low, high, 0, 0]),
        [.., 0x31, 0xc0, 0x0f, 0x05] => 0,
        _ => return None,
    };
    file_calls::of(number).map(|_| with_descriptor(pid, number, [argument, 0, 0]))
}

fn with_descriptor(pid: i32, number: i32, arguments: [u64; 3]) -> SystemCall {
    // A plain `stat` would have NFS flush the job's writes.
    let path = format!("/proc/{pid}/fd/{}", arguments[0]);
    let file = statx(
        CWD,
        path,
        AtFlags::STATX_DONT_SYNC,
        StatxFlags::TYPE | StatxFlags::INO,
    );
    let (mode, inode) = file.map_or((0, 0), |it| (it.stx_mode.into(), it.stx_ino));
    SystemCall {
        number,
        mode,
        inode,
        arguments,
        file: 0,
    }
}
