//! The tracer's lease on its links. If the tracer does not renew it, the watchdog removes them.
//!
//! The two processes share their descriptor table. The watchdog removes a link by putting
//! `/dev/null` in its place, so the number stays the tracer's to close.
//!
//! ```text
//!         watchdog            watchdog           tracer              tracer
//! Placed ─────────► Removing ─────────► Removed ───────► Restoring ─────────► Placed
//!                      ▲                                     │
//!                      └───────────── watchdog ──────────────┘
//! ```

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::companion::Companion;

/// The tracer wakes at least once a second.
const TERM: Duration = Duration::from_millis(1500);
/// Without a budget there is no hurry, and the rings keep what they can.
const TERM_WITHOUT_BUDGET: Duration = Duration::from_secs(30);
const MOST_LASTING_LINKS: usize = 16;
const PHASE_BITS: u32 = 2;

static LEASE: OnceLock<Lease> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Placed,
    Removing,
    Removed,
    Restoring,
}

/// In memory that both processes map. It starts as zeroes.
pub struct Shared {
    /// The phase, below the time at which it left `Placed`.
    state: AtomicU64,
    pub renewals: AtomicU64,
    /// Since its last renewal, the tracer may be waiting for the kernel to change a probe.
    pub is_changing_probes: AtomicBool,
    pub is_suspended: AtomicBool,
    /// The last removal was for a tracer that was starved or blocked, and not stopped.
    pub was_stalled: AtomicBool,
    /// The ring in which the probes note each wake-up of the tracer; 0 until the lease begins.
    pub wakes: AtomicI32,
    /// Plain perf events can be uprobes too.
    pub is_classic: AtomicBool,
    /// The links that stay, to follow forks, execs and exits.
    pub lasting: [AtomicI32; MOST_LASTING_LINKS],
    companions_cpu_ns: AtomicU64,
}

pub struct Lease {
    pub shared: &'static Shared,
    /// Readable once the lease has run out.
    pub timer: TimerFd,
    /// The ends through which the tracer has the watchdog look at `shared`.
    pub requests: (UnixDatagram, UnixDatagram),
    pub null: File,
    pub watchdog: OnceLock<Companion>,
    terms: Mutex<Option<(Duration, Option<RingBuf<MapData>>)>>,
}

fn phase_of(state: u64) -> Phase {
    use Phase::*;
    [Placed, Removing, Removed, Restoring][(state % (1 << PHASE_BITS)) as usize]
}

impl Shared {
    pub fn phase(&self) -> Phase {
        phase_of(self.state.load(SeqCst))
    }

    /// The start of a gap that is under way stays as it is.
    pub fn begin_removal(&self, now_ns: u64) {
        let removing = |state: u64| {
            let from_ns = Some(state >> PHASE_BITS).filter(|&it| it != 0);
            Some(from_ns.unwrap_or(now_ns) << PHASE_BITS | Phase::Removing as u64)
        };
        self.state.fetch_update(SeqCst, SeqCst, removing).ok();
    }

    /// Returns whether the phase was `from`.
    pub fn advance(&self, from: Phase, to: Phase) -> bool {
        let advanced = |state| {
            (phase_of(state) == from).then(|| match to {
                Phase::Placed => 0,
                _ => state - from as u64 + to as u64,
            })
        };
        self.state.fetch_update(SeqCst, SeqCst, advanced).is_ok()
    }
}

impl Lease {
    /// A process has one.
    pub fn create() -> io::Result<&'static Self> {
        let (access, sharing) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS,
        );
        // SAFETY: a new mapping overlaps nothing.
        let memory = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                size_of::<Shared>(),
                access,
                sharing,
                -1,
                0,
            )
        };
        nix::Error::result(memory)?;
        let requests = UnixDatagram::pair()?;
        requests.0.set_nonblocking(true)?;
        requests.1.set_nonblocking(true)?;
        let lease = Self {
            // SAFETY: the mapping is aligned and never unmapped, and zeroes are valid in atomics.
            shared: unsafe { &*memory.cast() },
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
            requests,
            null: File::open("/dev/null")?,
            watchdog: OnceLock::new(),
            terms: Mutex::default(),
        };
        Ok(LEASE.get_or_init(|| lease))
    }

    fn renew(&self, is_changing_probes: bool) {
        let mut terms = self.terms.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((term, wakes)) = &mut *terms {
            while wakes.as_mut().is_some_and(|it| it.next().is_some()) {}
            let expiration = Expiration::OneShot((*term).into());
            self.timer.set(expiration, TimerSetTimeFlags::empty()).ok();
            (self.shared.is_changing_probes).store(is_changing_probes, SeqCst);
            // Last, so that a watchdog that found the lease overdue cannot miss its renewal.
            self.shared.renewals.fetch_add(1, SeqCst);
        }
    }

    fn wake_watchdog(&self) {
        self.requests.0.send(&[0]).ok();
    }

    fn has_watchdog(&self) -> bool {
        (self.watchdog.get()).is_some_and(|it| !it.has_ended())
    }

    fn await_watchdog(&self, is_done: impl Fn(Phase) -> bool) {
        while !is_done(self.shared.phase()) && self.has_watchdog() {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn shared() -> Option<&'static Shared> {
    LEASE.get().map(|it| it.shared)
}

pub fn term(has_budget: bool) -> Duration {
    if has_budget {
        TERM
    } else {
        TERM_WITHOUT_BUDGET
    }
}

/// From here on the tracer has to `renew`.
pub fn begin(
    wakes: Option<RingBuf<MapData>>,
    lasting: impl Iterator<Item = RawFd>,
    is_classic: bool,
    has_budget: bool,
) {
    let Some(lease) = LEASE.get() else { return };
    // Without probes, only the term tells that the tracer is overdue.
    let (shared, ring) = (
        lease.shared,
        wakes
            .as_ref()
            .map_or(lease.timer.as_fd().as_raw_fd(), AsRawFd::as_raw_fd),
    );
    (shared.lasting.iter().zip(lasting)).for_each(|(slot, link)| slot.store(link, SeqCst));
    shared.is_classic.store(is_classic, SeqCst);
    let term = term(has_budget);
    *lease.terms.lock().unwrap_or_else(PoisonError::into_inner) = Some((term, wakes));
    lease.renew(true);
    shared.wakes.store(ring, SeqCst);
    lease.wake_watchdog();
}

/// Says that every wake-up so far has been answered. It comes just before the tracer sleeps.
pub fn renew() {
    LEASE.get().inspect(|it| it.renew(false));
}

/// Comes before a wait for the kernel to change a probe. Returns whether links may be made.
pub fn renew_for_change() -> bool {
    LEASE.get().is_none_or(|lease| {
        lease.renew(true);
        [Phase::Placed, Phase::Restoring].contains(&lease.shared.phase())
    })
}

/// Has the watchdog look at the tracer now, whatever the term.
pub fn expire() {
    let now = Expiration::OneShot(Duration::from_nanos(1).into());
    if let Some(lease) = LEASE.get() {
        lease.timer.set(now, TimerSetTimeFlags::empty()).ok();
    }
}

/// Closes a link, but keeps its number from being reused while the watchdog may yet replace it.
pub fn close(mut link: OwnedFd) {
    if let Some(lease) = LEASE.get() {
        rustix::io::dup3(&lease.null, &mut link, rustix::io::DupFlags::CLOEXEC).ok();
        await_removal();
    }
}

/// Waits out a removal that is under way.
pub fn await_removal() {
    if let Some(lease) = LEASE.get() {
        lease.await_watchdog(|phase| phase != Phase::Removing);
    }
}

/// When the watchdog took the links, unless they are back.
#[inline]
pub fn lapsed_at_ns() -> Option<u64> {
    Some(shared()?.state.load(SeqCst) >> PHASE_BITS).filter(|&it| it != 0)
}

/// Stops a clock when the links go. The tracer can wake up anywhere in its work, and must not take
/// the time since then for time that it saw.
#[inline]
pub fn observed(time_ns: u64) -> u64 {
    lapsed_at_ns().map_or(time_ns, |it| it.min(time_ns))
}

/// Has `place` make the links anew, unless the tracer is suspended. Returns whether they are there.
pub fn restore(place: impl FnOnce()) -> bool {
    let Some(lease) = LEASE.get() else {
        return true;
    };
    let shared = lease.shared;
    lease.renew(true);
    if shared.is_suspended.load(SeqCst) || !shared.advance(Phase::Removed, Phase::Restoring) {
        return false;
    }
    lease.wake_watchdog();
    place();
    shared.advance(Phase::Restoring, Phase::Placed)
}

/// Returns once the links are gone. They stay so until `resume`.
pub fn suspend() {
    let Some(lease) = LEASE.get() else { return };
    lease.shared.is_suspended.store(true, SeqCst);
    lease.wake_watchdog();
    if lease.shared.wakes.load(SeqCst) != 0 {
        lease.await_watchdog(|phase| phase == Phase::Removed);
    }
}

pub fn resume() {
    shared().inspect(|it| it.is_suspended.store(false, SeqCst));
}

pub fn was_stalled() -> bool {
    shared().is_some_and(|it| it.was_stalled.load(SeqCst))
}

pub fn has_lost_watchdog() -> bool {
    LEASE.get().is_some_and(|it| !it.has_watchdog())
}

/// Adds a companion's CPU time to the tracer's account.
#[derive(Default)]
pub struct CpuCounter(Duration);

impl CpuCounter {
    pub fn count(&mut self) {
        let clock = nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID;
        let all = clock.now().map_or(self.0, Duration::from);
        let more_ns = all
            .saturating_sub(std::mem::replace(&mut self.0, all))
            .as_nanos() as u64;
        if let Some(shared) = shared() {
            shared.companions_cpu_ns.fetch_add(more_ns, SeqCst);
        }
    }
}

pub fn companions_cpu_ns() -> u64 {
    shared().map_or(0, |it| it.companions_cpu_ns.load(SeqCst))
}
