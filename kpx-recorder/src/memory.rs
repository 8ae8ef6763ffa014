//! The memory that the process shares with a tracer, and its two ways to get that one's attention.

use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use kpx_common::recorder::{
    Control, MEMORY_NAME, SLOTS, Slot, TRACER_VARIABLE, level, slot_offset,
};

use crate::stubs;
use crate::system::{self, call, number};

const CLOSE_ON_EXEC: usize = 0x8_0000;
const NON_BLOCKING: usize = 0x800;
/// Programs count on getting the low numbers.
const FIRST_DESCRIPTOR: usize = 200;
/// How long a launched rank waits, once, for a tracer that is alive but does not answer.
const PATIENCE_MS: usize = 2000;

static CONTROL: AtomicPtr<Control> = AtomicPtr::new(core::ptr::null_mut());
static MEMORY: Descriptor = Descriptor::new();
static BELL: Descriptor = Descriptor::new();
static SLOT_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The program may close it, and open a file of its own under the same number.
struct Descriptor {
    fd: AtomicUsize,
    identity: [AtomicU64; 2],
}

/// Device and inode.
fn identity(fd: usize) -> Option<[u64; 2]> {
    let mut status = [0; 18];
    // SAFETY: the array is as long as a `stat`.
    unsafe { call(number::FSTAT, [fd, &raw mut status as usize]) }.ok()?;
    Some([status[0], status[1]])
}

fn close(fd: usize) {
    // SAFETY: the recorder has just opened it.
    unsafe { call(number::CLOSE, [fd]) }.ok();
}

impl Descriptor {
    const fn new() -> Self {
        Self {
            fd: AtomicUsize::new(0),
            identity: [const { AtomicU64::new(0) }; 2],
        }
    }

    fn keep(&self, opened: usize) -> Option<usize> {
        const DUPLICATE_CLOSE_ON_EXEC: usize = 1030;
        // SAFETY: it takes a number that is free.
        let moved = unsafe {
            call(
                number::FCNTL,
                [opened, DUPLICATE_CLOSE_ON_EXEC, FIRST_DESCRIPTOR],
            )
        };
        let fd = moved.inspect(|_| close(opened)).unwrap_or(opened);
        self.fd.store(fd, Relaxed);
        (self.identity.iter().zip(identity(fd)?)).for_each(|(to, from)| to.store(from, Relaxed));
        Some(fd)
    }

    fn get(&self) -> Option<usize> {
        let known = self.identity.each_ref().map(|it| it.load(Relaxed));
        Some(self.fd.load(Relaxed)).filter(|&fd| identity(fd) == Some(known))
    }
}

/// `None` until the memory is shared.
pub fn control() -> Option<&'static Control> {
    // SAFETY: it is null, or a mapping that stays, of atomics alone.
    unsafe { CONTROL.load(Acquire).as_ref() }
}

/// The pages cost nothing until a thread writes to them.
pub fn share(library_bias: u64) -> Option<()> {
    const FILE_SIZE_LIMIT: usize = 1;
    const CLOSE_ON_EXEC_AND_SEALABLE: usize = 3;
    const ADD_SEALS: usize = 1033;
    const SEAL_SIZE_FOR_GOOD: usize = 7;
    let mut limit = [0_usize; 2];
    // SAFETY: the array has an `rlimit`'s layout. A longer file than that allows would end the process.
    let (fd, slots) = unsafe {
        call(
            number::GETRLIMIT,
            [FILE_SIZE_LIMIT, &raw mut limit as usize],
        )
        .ok()?;
        let slots = (limit[0].checked_sub(slot_offset(1))? / size_of::<Slot>() + 1).min(SLOTS);
        let name = MEMORY_NAME.as_ptr() as usize;
        let fd =
            MEMORY.keep(call(number::MEMFD_CREATE, [name, CLOSE_ON_EXEC_AND_SEALABLE]).ok()?)?;
        call(number::FTRUNCATE, [fd, slot_offset(slots)]).ok()?;
        call(number::FCNTL, [fd, ADD_SEALS, SEAL_SIZE_FOR_GOOD]).ok()?;
        (fd, slots)
    };
    SLOT_COUNT.store(slots, Relaxed);
    CONTROL.store(system::map(Some((fd, 0)))?, Release);
    let control = control()?;
    control.bell.store(BELL.keep(open_bell()?)? as u32, Relaxed);
    control.pid.store(system::pid(), Relaxed);
    control.library_bias.store(library_bias, Relaxed);
    stubs::follow(control)?;
    control.checksum.store(stubs::TABLE.checksum, Release);
    Some(())
}

/// Both ends of a pipe in one descriptor, so that a write can never raise SIGPIPE.
fn open_bell() -> Option<usize> {
    const READ_AND_WRITE: usize = 2;
    let mut ends = [0_u32; 2];
    // SAFETY: the array has room for both.
    unsafe { call(number::PIPE2, [&raw mut ends as usize, CLOSE_ON_EXEC]) }.ok()?;
    let mut path = *b"/proc/self/fd/\0\0\0\0\0\0\0\0\0\0\0";
    let digits = (0..=ends[0].checked_ilog10().unwrap_or(0)).rev();
    for (to, place) in path.iter_mut().skip_while(|it| **it != 0).zip(digits) {
        *to = b'0' + (ends[0].checked_div(10_u32.wrapping_pow(place))? % 10) as u8;
    }
    // SAFETY: the path ends in a zero.
    let both = unsafe {
        call(
            number::OPEN,
            [
                path.as_ptr() as usize,
                READ_AND_WRITE | NON_BLOCKING | CLOSE_ON_EXEC,
            ],
        )
    };
    ends.into_iter().for_each(|it| close(it as usize));
    both.ok()
}

pub fn map_slot(slot: usize) -> Option<&'static Slot> {
    let fd = MEMORY.get().filter(|_| slot < SLOT_COUNT.load(Relaxed))?;
    // SAFETY: the mapping stays, lies within a file that cannot shrink, and has only atomics.
    Some(unsafe { &*system::map(Some((fd, slot_offset(slot))))? })
}

#[cold]
pub fn ring_bell() {
    if let Some(fd) = BELL.get() {
        // SAFETY: it reads one byte. A full pipe refuses that at once.
        unsafe { call(number::WRITE, [fd, c"".as_ptr() as usize, 1]) }.ok();
    }
}

#[cold]
pub fn fall_asleep(control: &Control) {
    control
        .levels
        .iter()
        .for_each(|it| it.store(level::ASLEEP, Relaxed));
}

/// Lets the tracer that launched the job wake the recorder before the first call. It answers by hanging up.
pub fn greet_tracer() -> Option<()> {
    const UNIX: u8 = 1;
    const STREAM: usize = 1;
    const READABLE: u32 = 1;
    unsafe extern "C" {
        fn getenv(name: *const c_char) -> *const c_char;
    }
    // SAFETY: both strings end in a zero.
    let name = unsafe {
        CStr::from_ptr(Some(getenv(TRACER_VARIABLE.as_ptr())).filter(|it| !it.is_null())?)
    }
    .to_bytes();
    let mut address = [0; 110];
    address[0] = UNIX;
    (address.get_mut(3..3 + name.len())?.iter_mut().zip(name)).for_each(|(to, from)| *to = *from);
    // SAFETY: the arrays have the layouts of a `sockaddr_un` and a `pollfd`.
    unsafe {
        let fd = call(
            number::SOCKET,
            [UNIX.into(), STREAM | NON_BLOCKING | CLOSE_ON_EXEC, 0],
        )
        .ok()?;
        if call(
            number::CONNECT,
            [fd, address.as_ptr() as usize, 3 + name.len()],
        )
        .is_ok()
        {
            let mut waited = [fd as u32, READABLE];
            call(number::POLL, [&raw mut waited as usize, 1, PATIENCE_MS]).ok();
        }
        close(fd);
    }
    Some(())
}
