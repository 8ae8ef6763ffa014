//! What the recorder keeps for each thread that calls MPI.

use core::arch::asm;
use core::cell::{Cell, UnsafeCell};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32, fence};

use kpx_common::recorder::{Control, SLOTS, Settings, Site, row};

use crate::callers::Callers;
use crate::communicators::Communicators;
use crate::events::RingWriter;
use crate::partners::Partners;
use crate::polls::Polls;
use crate::repeats::Repeats;
use crate::rows::Rows;
use crate::sizes::DatatypeSizes;
use crate::{memory, system};

/// The requests of a call that are followed.
pub const MOST_HANDLES: usize = 1 << 16;

/// The waking in which `MPI_Pcontrol` has paused the recording; 0 for none.
pub static PAUSED_IN: AtomicU32 = AtomicU32::new(0);

/// By slot: the thread that has it, and its state.
static OWNERS: [(AtomicU32, AtomicPtr<Thread>); SLOTS] =
    [const { (AtomicU32::new(0), AtomicPtr::new(core::ptr::null_mut())) }; SLOTS];

/// The call that a thread is in. A signal handler or a callback may read it at any time.
pub struct OpenCall {
    /// Where its return address lies; 0 for no call.
    pub return_slot: Cell<u64>,
    pub return_address: Cell<u64>,

    pub level: Cell<u8>,
}

/// But for its references, it starts as zeroes. What every call touches comes first.
#[repr(C)]
pub struct Thread {
    pub open: OpenCall,
    pub control: &'static Control,
    /// The control block's, when the caches were last made to fit.
    pub changes: Cell<u32>,
    pub waking: Cell<u32>,
    pub ring: RingWriter,
    settings: UnsafeCell<Settings>,
    pub sizes: DatatypeSizes,
    pub repeats: Repeats,
    pub polls: Polls,
    pub rows: Rows,
    pub communicators: Communicators,
    pub callers: Callers,
    pub partners: Partners,
    /// The open call's, from before it overwrote them.
    pub handle_words: [Cell<u32>; 2 * MOST_HANDLES],
}

// Stable Rust has no thread-local variables without `std`.
core::arch::global_asm!(
    ".section .tbss, \"awT\", @nobits",
    ".balign 8",
    ".globl kpx_thread",
    ".hidden kpx_thread",
    "kpx_thread:",
    ".zero 8",
    ".text"
);

/// As a thread's variable: it has found no slot.
pub const WITHOUT_SLOT: usize = 1;

#[inline(always)]
fn variable() -> usize {
    let value;
    // SAFETY: a preloaded library's thread-local variables lie at a fixed distance from the thread pointer.
    unsafe {
        asm!("mov {0}, [rip + kpx_thread@gottpoff]", "mov {0}, fs:[{0}]", out(reg) value, options(nostack, readonly, preserves_flags))
    };
    value
}

fn set_variable(value: usize) {
    // SAFETY: as above.
    unsafe {
        asm!("mov {0}, [rip + kpx_thread@gottpoff]", "mov fs:[{0}], {1}", out(reg) _, in(reg) value, options(nostack, preserves_flags))
    };
}

impl Thread {
    #[inline(always)]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: a state is never freed, and no other living thread has this one.
        Some(variable())
            .filter(|&it| it > WITHOUT_SLOT)
            .map(|it| unsafe { &*(it as *const Self) })
    }

    /// Gives the thread a state, at its first call.
    #[cold]
    pub fn start() -> Option<&'static Self> {
        let control = memory::control().filter(|_| variable() == 0)?;
        set_variable(WITHOUT_SLOT);
        match claim_slot(control) {
            Some(thread) => set_variable(thread as usize),
            None => control.lacks_slots.store(1, Relaxed),
        }
        Self::current()
    }

    #[inline(always)]
    pub fn settings(&self) -> &Settings {
        // SAFETY: they change only in `catch_up`, which comes before a call looks at them.
        unsafe { &*self.settings.get() }
    }

    #[inline(always)]
    pub fn site(&self) -> Site {
        self.rows
            .slot
            .open_site
            .each_ref()
            .map(|it| it.load(Relaxed))
    }

    #[inline(always)]
    pub fn is_behind(&self) -> bool {
        self.control.changes.load(Relaxed) != self.changes.get()
    }

    /// Settings that the tracer is in the midst of writing are left for the next call.
    #[cold]
    pub fn catch_up(&self) {
        let changes = self.control.changes.load(Acquire);
        let settings: Settings =
            bytemuck::cast(self.control.settings.each_ref().map(|it| it.load(Relaxed)));
        fence(Acquire);
        if changes.is_multiple_of(2) && self.control.changes.load(Relaxed) == changes {
            // SAFETY: the thread is between calls, so nothing refers to them.
            unsafe { *self.settings.get() = settings };
            self.changes.set(changes);
            self.callers.follow(&settings);
        }
        self.waking.set(self.control.wakings.load(Relaxed));
        let is_paused =
            self.settings().follows_pcontrol != 0 && PAUSED_IN.load(Relaxed) == self.waking.get();
        self.rows.pause.set(if is_paused { row::PAUSED } else { 0 });
        self.communicators.forget();
    }

    /// One of those that the open call was given; 0 for none.
    #[inline(always)]
    pub fn handle(&self, place: usize) -> u64 {
        let word = |place: usize| {
            self.handle_words
                .get(place)
                .map_or(0, |it| u64::from(it.get()))
        };
        match self.settings().handle_mask {
            0 => 0,
            u64::MAX => word(2 * place) | word(2 * place + 1) << 32,
            _ => word(place),
        }
    }

    /// Has every thread's caches go before its next call.
    pub fn announce_change(&self) {
        self.control.changes.fetch_add(2, AcqRel);
    }
}

/// Takes the first slot that is free, or whose thread has ended.
fn claim_slot(control: &'static Control) -> Option<*mut Thread> {
    let tid = system::tid();
    let (place, (_, state)) = OWNERS.iter().enumerate().find(|(_, (owner, _))| {
        let last = owner.load(Acquire);
        (last == 0 || last == tid || system::has_ended(last))
            && owner.compare_exchange(last, tid, AcqRel, Relaxed).is_ok()
    })?;
    if state.load(Acquire).is_null() {
        let (slot, new) = (memory::map_slot(place)?, system::map::<Thread>(None)?);
        // SAFETY: the mapping is this thread's alone, and zeroes are valid in all its other fields.
        unsafe {
            (&raw mut (*new).control).write(control);
            (&raw mut (*new).rows.slot).write(slot);
        }
        state.store(new, Release);
    }
    // SAFETY: it is whole by now, and its last thread has ended.
    let thread = unsafe { &*state.load(Acquire) };
    thread.open.return_slot.set(0);
    thread.ring.tid.set(tid);
    thread.rows.slot.tid.store(tid, Relaxed);
    thread.catch_up();
    control.slots_used.fetch_max(place as u32 + 1, Release);
    Some(state.load(Relaxed))
}
