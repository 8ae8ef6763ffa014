//! The system call in which /proc shows a thread to be blocked.

use kpx_common::events::SystemCall;
use procfs::process::{Syscall, Task};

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
    let file = nix::sys::stat::stat(&*format!("/proc/{}/fd/{}", task.pid, arguments[0]));
    let (mode, inode) = file.map_or((0, 0), |file| (file.st_mode, file.st_ino));
    Some(SystemCall {
        number,
        mode,
        inode,
        arguments,
        file: 0,
    })
}
