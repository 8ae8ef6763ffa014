//! System calls, made directly: those of the C library change `errno`, and other tools wrap them.

use core::arch::asm;

pub const PAGE_BYTES: usize = 4096;
pub const READ: usize = 1;
pub const WRITE: usize = 2;
pub const EXECUTE: usize = 4;

pub mod number {
    pub const WRITE: usize = 1;
    pub const OPEN: usize = 2;
    pub const CLOSE: usize = 3;
    pub const FSTAT: usize = 5;
    pub const POLL: usize = 7;
    pub const MMAP: usize = 9;
    pub const MPROTECT: usize = 10;
    pub const SIGPROCMASK: usize = 14;
    pub const MADVISE: usize = 28;
    pub const GETPID: usize = 39;
    pub const SOCKET: usize = 41;
    pub const CONNECT: usize = 42;
    pub const FCNTL: usize = 72;
    pub const FTRUNCATE: usize = 77;
    pub const GETRLIMIT: usize = 97;
    pub const GETRUSAGE: usize = 98;
    pub const GETTID: usize = 186;
    pub const CLOCK_GETTIME: usize = 228;
    pub const TGKILL: usize = 234;
    pub const PIPE2: usize = 293;
    pub const MEMFD_CREATE: usize = 319;
}

/// Fails with the error's number.
///
/// # Safety
/// The arguments have to suit the call, and its effect must not break the process.
pub unsafe fn call<const N: usize>(number: usize, given: [usize; N]) -> Result<usize, isize> {
    let at = |place: usize| given.get(place).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: the kernel changes only these registers, and the caller answers for the rest.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") at(0), in("rsi") at(1), in("rdx") at(2),
            in("r10") at(3), in("r8") at(4), in("r9") at(5), lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    usize::try_from(result).map_err(|_| -result)
}

pub fn pid() -> u32 {
    // SAFETY: it has no arguments and no effect.
    unsafe { call(number::GETPID, []) }.unwrap_or(0) as u32
}

pub fn tid() -> u32 {
    // SAFETY: as above.
    unsafe { call(number::GETTID, []) }.unwrap_or(0) as u32
}

pub fn has_ended(tid: u32) -> bool {
    const NO_SUCH_THREAD: isize = 3;
    // SAFETY: signal 0 is never sent.
    unsafe { call(number::TGKILL, [pid() as usize, tid as usize, 0]) == Err(NO_SUCH_THREAD) }
}

pub fn is_readable(address: u64) -> bool {
    const FAULT: isize = 14;
    // SAFETY: the kernel reads the word, and then refuses the request, which names no operation.
    unsafe { call(number::SIGPROCMASK, [usize::MAX, address as usize, 0, 8]) != Err(FAULT) }
}

/// Maps zeroes of the process's own, or a part of a file at an offset. Core dumps leave it out.
pub fn map<T>(file: Option<(usize, usize)>) -> Option<*mut T> {
    const SHARED: usize = 1;
    const ANONYMOUS: usize = 0x4022;
    const DO_NOT_DUMP: usize = 16;
    let (flags, (fd, offset)) = file.map_or((ANONYMOUS, (usize::MAX, 0)), |it| (SHARED, it));
    // SAFETY: a new mapping overlaps nothing, and the advice is about it alone.
    unsafe {
        let address = call(
            number::MMAP,
            [0, size_of::<T>(), READ | WRITE, flags, fd, offset],
        )
        .ok()?;
        call(number::MADVISE, [address, size_of::<T>(), DO_NOT_DUMP]).ok();
        Some(address as *mut T)
    }
}

/// The thread's CPU time, and how often it has blocked.
pub fn cpu_use() -> Option<[u64; 2]> {
    const THREADS_CLOCK: usize = 3;
    const THREADS_USAGE: usize = 1;
    const VOLUNTARY_SWITCHES: usize = 16;
    let (mut time, mut usage) = ([0_u64; 2], [0_u64; 18]);
    // SAFETY: the arrays have the layouts of a `timespec` and an `rusage`.
    unsafe {
        call(
            number::CLOCK_GETTIME,
            [THREADS_CLOCK, &raw mut time as usize],
        )
        .ok()?;
        call(number::GETRUSAGE, [THREADS_USAGE, &raw mut usage as usize]).ok()?;
    }
    Some([
        time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1]),
        usage[VOLUNTARY_SWITCHES],
    ])
}

/// The cycle counter, or nanoseconds.
#[inline(always)]
pub fn ticks(counts_cycles: bool) -> u64 {
    if counts_cycles {
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { core::arch::x86_64::_rdtsc() }
    } else {
        monotonic_ns()
    }
}

#[inline(never)]
fn monotonic_ns() -> u64 {
    unsafe extern "C" {
        fn clock_gettime(clock: i32, time: *mut [u64; 2]) -> i32;
    }
    const MONOTONIC: i32 = 1;
    let mut time = [0; 2];
    // SAFETY: the array has a `timespec`'s layout.
    unsafe { clock_gettime(MONOTONIC, &raw mut time) };
    time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1])
}
