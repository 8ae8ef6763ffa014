//! Says what a blocked thread waits for, from the system call that it is in.

use kpx_common::events::SystemCall;
use kpx_common::files::subject;
use kpx_records::Cause;

use crate::job::file_calls;

const SYS_FUTEX_WAIT: i64 = 455;
const SYS_EPOLL_PWAIT2: i64 = 441;

/// Any futex is `Cause::Futex` here, since only the stack tells its kind.
pub fn cause_of(call: &SystemCall) -> Cause {
    // With no descriptors, these are old ways to sleep.
    let io_if = |descriptors: u64| {
        if descriptors as u32 == 0 {
            Cause::Sleep
        } else {
            Cause::OtherIo
        }
    };
    let [first, second, _] = call.arguments;
    match i64::from(call.number) {
        libc::SYS_futex | libc::SYS_futex_waitv | SYS_FUTEX_WAIT => Cause::Futex,
        libc::SYS_ppoll => io_if(second),
        libc::SYS_pselect6 => io_if(first),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => io_if(second),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => io_if(first),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => Cause::OtherIo,
        libc::SYS_epoll_pwait | SYS_EPOLL_PWAIT2 | libc::SYS_io_uring_enter => Cause::OtherIo,
        libc::SYS_connect
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_sendto
        | libc::SYS_recvfrom
        | libc::SYS_sendmsg
        | libc::SYS_recvmsg
        | libc::SYS_sendmmsg
        | libc::SYS_recvmmsg => by_file_type(call.mode),
        _ => match file_calls::of(call.number) {
            Some((_, subject::DESCRIPTOR | subject::TRANSFER)) => by_file_type(call.mode),
            Some((_, subject::MAPPING)) if !file_calls::is_stored(call.mode) => Cause::Sleep,
            Some(_) => Cause::File,
            None => Cause::Sleep,
        },
    }
}

fn by_file_type(mode: u32) -> Cause {
    match mode & libc::S_IFMT {
        _ if file_calls::is_stored(mode) => Cause::File,
        libc::S_IFSOCK => Cause::Socket,
        _ => Cause::OtherIo,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(number: i64, arguments: [u64; 3], mode: u32) -> Cause {
        cause_of(&SystemCall {
            number: number as i32,
            mode,
            inode: 0,
            arguments,
            file: 0,
        })
    }

    #[test]
    fn polling_nothing_is_sleep() {
        assert_eq!(cause(libc::SYS_ppoll, [0; 3], 0), Cause::Sleep);
        assert_eq!(cause(libc::SYS_ppoll, [0x1000, 2, 0], 0), Cause::OtherIo);
        assert_eq!(cause(libc::SYS_pselect6, [0; 3], 0), Cause::Sleep);
    }

    #[test]
    fn a_read_goes_by_what_is_read() {
        let read = |mode| cause(libc::SYS_read, [3, 0, 0], mode | 0o644);
        assert_eq!(
            [libc::S_IFREG, libc::S_IFSOCK, libc::S_IFIFO].map(read),
            [Cause::File, Cause::Socket, Cause::OtherIo]
        );
    }
}
