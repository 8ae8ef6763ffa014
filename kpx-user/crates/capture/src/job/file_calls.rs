//! The system calls that work on files.

use kpx_common::files::SYSTEM_CALLS;
use kpx_common::files::subject::{
    DESCRIPTOR, MAPPING, NAMELESS, NONE, OPENS, PATH, PATH_AT, TRANSFER,
};
use kpx_records::FileCall::{self, Map, Metadata, Open, Other, Read, Sync, Write};

/// What a call does, and where it has its file.
pub fn of(number: i32) -> Option<(FileCall, u8)> {
    Some(match i64::from(number) {
        libc::SYS_read
        | libc::SYS_pread64
        | libc::SYS_readv
        | libc::SYS_preadv
        | libc::SYS_preadv2 => (Read, TRANSFER),
        libc::SYS_write
        | libc::SYS_pwrite64
        | libc::SYS_writev
        | libc::SYS_pwritev
        | libc::SYS_pwritev2 => (Write, TRANSFER),
        libc::SYS_fsync | libc::SYS_fdatasync | libc::SYS_syncfs => (Sync, DESCRIPTOR),
        libc::SYS_sync | libc::SYS_msync => (Sync, NAMELESS),
        libc::SYS_openat | libc::SYS_openat2 => (Open, PATH_AT | OPENS),
        // The descriptor is gone by the time that `close` waits, which it does to write a file back.
        libc::SYS_close => (Metadata, NAMELESS),
        libc::SYS_fstat | libc::SYS_fstatfs | libc::SYS_getdents64 | libc::SYS_fchmod => {
            (Metadata, DESCRIPTOR)
        }
        libc::SYS_statfs | libc::SYS_truncate => (Metadata, PATH),
        libc::SYS_newfstatat
        | libc::SYS_statx
        | libc::SYS_faccessat
        | libc::SYS_faccessat2
        | libc::SYS_readlinkat
        | libc::SYS_unlinkat
        | libc::SYS_mkdirat
        | libc::SYS_linkat
        | libc::SYS_fchmodat
        | libc::SYS_renameat2 => (Metadata, PATH_AT),
        libc::SYS_mmap => (Map, MAPPING),
        libc::SYS_lseek
        | libc::SYS_flock
        | libc::SYS_fcntl
        | libc::SYS_ftruncate
        | libc::SYS_fallocate
        | libc::SYS_splice
        | libc::SYS_copy_file_range => (Other, DESCRIPTOR),
        libc::SYS_io_getevents | libc::SYS_io_submit => (Other, NAMELESS),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open | libc::SYS_creat => (Open, PATH | OPENS),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_stat
        | libc::SYS_lstat
        | libc::SYS_access
        | libc::SYS_readlink
        | libc::SYS_rename
        | libc::SYS_link
        | libc::SYS_chmod
        | libc::SYS_unlink
        | libc::SYS_mkdir
        | libc::SYS_rmdir => (Metadata, PATH),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_renameat => (Metadata, PATH_AT),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_sendfile => (Write, TRANSFER),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_sync_file_range => (Sync, DESCRIPTOR),
        _ => return None,
    })
}

/// Whether a call's third argument is its size.
pub fn has_size(number: i32) -> bool {
    [
        libc::SYS_read,
        libc::SYS_pread64,
        libc::SYS_write,
        libc::SYS_pwrite64,
    ]
    .contains(&number.into())
}

pub fn is_stored(mode: u32) -> bool {
    matches!(
        mode & libc::S_IFMT,
        libc::S_IFREG | libc::S_IFDIR | libc::S_IFBLK
    )
}

/// For the probes.
pub fn subjects() -> [u8; SYSTEM_CALLS] {
    std::array::from_fn(|number| of(number as i32).map_or(NONE, |it| it.1))
}
