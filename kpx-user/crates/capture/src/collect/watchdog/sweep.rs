//! Finds the links in the descriptor table, and removes them all at once. The recorders go to sleep.
//!
//! It goes by the table itself, since a tracer can be stopped between making a link and noting it.
//! Each link gets a process, so that they share the grace periods that closing takes.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use kpx_common::recorder::table::FUNCTIONS;
use kpx_common::recorder::{MEMORY_LINK, level};
use memmap2::MmapMut;
use rustix::fs::{Mode, OFlags, RawDir, SealFlags, fcntl_get_seals, open, openat, readlinkat_raw};

use crate::lease::Lease;

const MOST_CLOSERS: usize = 1024;
const STACK_BYTES: usize = 16 << 10;

/// Lists a folder of /proc without allocating. `take` gets each number, and its name.
pub fn for_each_number(folder: BorrowedFd, mut take: impl FnMut(i32, &CStr)) {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        let name = entry.file_name();
        if let Some(number) = name.to_str().ok().and_then(|it| it.parse().ok()) {
            take(number, name);
        }
    }
}

/// Returns whether there was a link that `goes`.
pub fn remove_links(lease: &Lease, goes: impl Fn(RawFd) -> bool, with_perf_events: bool) -> bool {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(table) = open(c"/proc/self/fd", flags, Mode::empty()) else {
        return false;
    };
    let mut stacks = MmapMut::map_anon(MOST_CLOSERS * STACK_BYTES).ok();
    let mut found = 0;
    for_each_number(table.as_fd(), |link, name| {
        let mut target = [0; 32];
        let length = readlinkat_raw(&table, name, &mut target).unwrap_or(0);
        let is_link = match &target[..length] {
            b"anon_inode:bpf_link" => true,
            b"anon_inode:[perf_event]" => with_perf_events,
            target if target == MEMORY_LINK.as_bytes() => return put_to_sleep(table.as_fd(), name),
            _ => false,
        };
        if !is_link || !goes(link) {
            return;
        }
        if found % MOST_CLOSERS == 0 {
            await_closers();
        }
        let mut stacks = stacks.iter_mut().flat_map(|it| it.chunks_mut(STACK_BYTES));
        start_closer(
            lease.null.as_raw_fd(),
            link,
            stacks.nth(found % MOST_CLOSERS),
        );
        found += 1;
    });
    await_closers();
    found > 0
}

/// The lease would do it too, but later than the gap begins.
fn put_to_sleep(table: BorrowedFd, name: &CStr) {
    // The tracer may have closed the number and reused it meanwhile, but no other file of its own has seals.
    if let Ok(memory) = openat(
        table,
        name,
        OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    ) && fcntl_get_seals(&memory).is_ok_and(|it| it.contains(SealFlags::SHRINK))
    {
        rustix::io::pwrite(&memory, &[level::ASLEEP; FUNCTIONS], 0).ok();
    }
}

/// Does the work itself if no process can be made.
fn start_closer(null: RawFd, link: RawFd, stack: Option<&mut [u8]>) {
    extern "C" fn replace(both: *mut c_void) -> i32 {
        let (null, link) = ((both.addr() >> 32) as RawFd, both.addr() as RawFd);
        // SAFETY: the link's owner only ever closes it, and its number stays open for that.
        unsafe { libc::dup3(null, link, libc::O_CLOEXEC) }
    }
    let both = std::ptr::without_provenance_mut((null as usize) << 32 | link as usize);
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: the stack is the closer's alone until `await_closers`, and it makes one system call.
    let start = |stack: &mut [u8]| unsafe {
        libc::clone(replace, stack.as_mut_ptr_range().end.cast(), flags, both)
    };
    if stack.is_none_or(|stack| start(stack) < 0) {
        replace(both);
    }
}

fn await_closers() {
    while nix::sys::wait::wait().is_ok() {}
}
