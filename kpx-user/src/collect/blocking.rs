//! Says what a blocked thread waits for, from the system call that it is in.

use procfs::process::{Syscall, Task};

use super::ledger::{Cpu, Wait};

const SYS_FUTEX_WAIT: i64 = 455;
const SYS_EPOLL_PWAIT2: i64 = 441;

/// `syscall` is negative in a page fault.
pub fn wait_of(syscall: i64, [first, second]: [u64; 2]) -> Wait {
    // With no descriptors, these are old ways to sleep.
    let io_if = |descriptors: u64| {
        if descriptors as u32 == 0 {
            Wait::Sleep
        } else {
            Wait::Io
        }
    };
    match syscall {
        libc::SYS_futex | libc::SYS_futex_waitv | SYS_FUTEX_WAIT => Wait::Lock,
        libc::SYS_ppoll => io_if(second),
        libc::SYS_pselect6 => io_if(first),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => io_if(second),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => io_if(first),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open
        | libc::SYS_creat
        | libc::SYS_stat
        | libc::SYS_lstat
        | libc::SYS_access
        | libc::SYS_rename
        | libc::SYS_unlink
        | libc::SYS_mkdir
        | libc::SYS_rmdir
        | libc::SYS_epoll_wait
        | libc::SYS_sendfile
        | libc::SYS_sync_file_range => Wait::Io,
        libc::SYS_read
        | libc::SYS_write
        | libc::SYS_readv
        | libc::SYS_writev
        | libc::SYS_pread64
        | libc::SYS_pwrite64
        | libc::SYS_preadv
        | libc::SYS_pwritev
        | libc::SYS_preadv2
        | libc::SYS_pwritev2
        | libc::SYS_openat
        | libc::SYS_openat2
        | libc::SYS_close
        | libc::SYS_fsync
        | libc::SYS_fdatasync
        | libc::SYS_sync
        | libc::SYS_syncfs
        | libc::SYS_msync
        | libc::SYS_fstat
        | libc::SYS_newfstatat
        | libc::SYS_statx
        | libc::SYS_getdents64
        | libc::SYS_flock
        | libc::SYS_fcntl
        | libc::SYS_ftruncate
        | libc::SYS_truncate
        | libc::SYS_fallocate
        | libc::SYS_unlinkat
        | libc::SYS_mkdirat
        | libc::SYS_renameat2
        | libc::SYS_lseek
        | libc::SYS_splice
        | libc::SYS_copy_file_range
        | libc::SYS_connect
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_sendto
        | libc::SYS_recvfrom
        | libc::SYS_sendmsg
        | libc::SYS_recvmsg
        | libc::SYS_sendmmsg
        | libc::SYS_recvmmsg
        | libc::SYS_epoll_pwait
        | SYS_EPOLL_PWAIT2
        | libc::SYS_io_getevents
        | libc::SYS_io_submit
        | libc::SYS_io_uring_enter => Wait::Io,
        _ => Wait::Sleep,
    }
}

/// The state of a thread about which no event has come yet.
pub fn current_state(task: &Task) -> Cpu {
    match task.syscall() {
        Ok(Syscall::Blocked {
            syscall_number,
            argument_registers: [first, second, ..],
            ..
        }) => Cpu::Blocked(wait_of(syscall_number, [first, second])),
        Ok(_) => Cpu::Running,
        // The line is shorter for a thread that is stopped outside any system call.
        Err(_) => Cpu::Blocked(Wait::Sleep),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_nothing_is_sleep() {
        assert_eq!(wait_of(libc::SYS_ppoll, [0, 0]), Wait::Sleep);
        assert_eq!(wait_of(libc::SYS_ppoll, [0x1000, 2]), Wait::Io);
        assert_eq!(wait_of(libc::SYS_pselect6, [0, 0]), Wait::Sleep);
    }
}
