//! Writes one thread's single calls to its ring. A full ring drops them, and never waits.

use core::cell::Cell;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use kpx_common::calls::{Argument as A, Volume};
use kpx_common::capture::MAX_ARGUMENTS;
use kpx_common::events::{STATUS_WORDS, UNKNOWN_BYTES, slot};
use kpx_common::handles::{CONTEXT_FIELDS, Shape, WINDOW};
use kpx_common::recorder::ring::{
    ARRAY_WORDS, CALL_WORDS, CpuReading, Enter, Exit, Header, MOST_MEMBERS, Ring, WORDS, kind,
};
use kpx_common::recorder::table::traits;
use kpx_common::recorder::{Control, Site};

use crate::call::Call;
use crate::partners::Partners;
use crate::{communicators, memory, system};

/// The tracer is woken when so much is waiting, so one wake-up serves all threads.
const WORDS_PER_BELL: u64 = WORDS as u64 / 8;
/// Kept for the calls that bound or pause the run.
const RESERVE_WORDS: u64 = 1024;
const AHEAD_WORDS: usize = 128;

pub struct RingWriter {
    pub tid: Cell<u32>,
    is_full: Cell<bool>,
    written: Cell<u64>,
    /// Up to here a call may begin without a look at the tracer's position.
    free_until: Cell<u64>,
    /// Of the last entry or exit, while CPU times are wanted.
    last_ticks: Cell<u64>,
}

impl RingWriter {
    #[inline(always)]
    pub fn has_room(&self, ring: &Ring, is_needed: bool, ticks: u64) -> bool {
        self.written.get() < self.free_until.get() || self.look_for_room(ring, is_needed, ticks)
    }

    pub fn is_filling(&self, ring: &Ring) -> bool {
        self.written.get().saturating_sub(ring.read.0.load(Relaxed)) > 2 * WORDS_PER_BELL
    }

    #[cold]
    fn look_for_room(&self, ring: &Ring, is_needed: bool, ticks: u64) -> bool {
        let (written, read) = (
            self.written.get(),
            ring.read.0.load(Acquire).min(self.written.get()),
        );
        let limit = read + (WORDS - 2 * CALL_WORDS) as u64;
        self.is_full.set(self.is_full.get() && read != written);
        if !self.is_full.get() && written >= limit {
            self.is_full.set(true);
            self.put(ring, kind::FULL, 0, ticks, size_of::<Header>());
            memory::ring_bell();
        }
        if self.is_full.get() {
            return is_needed && written < limit + CALL_WORDS as u64 + RESERVE_WORDS;
        }
        let mut bell_at = read + WORDS_PER_BELL;
        if written >= bell_at {
            bell_at = written + WORDS_PER_BELL;
            memory::ring_bell();
        }
        self.free_until.set(limit.min(bell_at));
        true
    }

    /// There is room behind it for any one record, and the tracer is done with it.
    #[inline(always)]
    fn next<T>(&self, ring: &Ring) -> *mut T {
        ring.words
            .as_ptr()
            .wrapping_add(self.written.get() as usize % WORDS)
            .cast_mut()
            .cast()
    }

    /// Heads the record that has been filled in, and hands it over.
    #[inline(always)]
    fn put(&self, ring: &Ring, kind: u8, subject: u16, ticks: u64, bytes: usize) {
        let header = Header {
            kind,
            words: (bytes / 8) as u8,
            subject,
            tid: self.tid.get(),
            ticks,
        };
        // SAFETY: as `next` says.
        unsafe { self.next::<Header>(ring).write(header) };
        let payload = if matches!(kind, kind::ARRAY | kind::MEMBERS) {
            ticks.div_ceil(8)
        } else {
            0
        };
        self.written
            .set(self.written.get() + u64::from(header.words) + payload);
        ring.written.0.store(self.written.get(), Release);
    }

    #[inline(never)]
    fn put_array(&self, ring: &Ring, kind: u8, slot: u16, words: &[u32]) {
        let count = words.len().min(2 * ARRAY_WORDS);
        // SAFETY: as `next` says.
        unsafe {
            (self.next::<Header>(ring).add(1).cast::<u32>())
                .copy_from_nonoverlapping(words.as_ptr(), count)
        };
        self.put(ring, kind, slot, 4 * count as u64, size_of::<Header>());
    }

    #[inline(always)]
    fn put_list(&self, ring: &Ring, call: Call, (argument, slot): (A, u16), words: usize) {
        if let Some(words) = call.words(argument, 0, words) {
            self.put_array(ring, kind::ARRAY, slot, words);
        }
    }

    #[inline(always)]
    pub fn enter(&self, ring: &Ring, call: Call, site: Site, ticks: u64) {
        // The tracer's CPU has had these lines last.
        for line in [AHEAD_WORDS, AHEAD_WORDS + 8, AHEAD_WORDS + 16] {
            // SAFETY: a prefetch cannot fault.
            unsafe {
                core::arch::asm!("prefetchw [{}]", in(reg) self.next::<u64>(ring).wrapping_add(line), options(nostack, preserves_flags, readonly))
            };
        }
        let uses_up_handles = call.is(traits::USES_UP_HANDLES);
        if uses_up_handles {
            self.put_list(
                ring,
                call,
                (A::Requests, slot::REQUESTS),
                call.length() * call.handle_width(),
            );
        }
        let (enter, count) = (
            self.next::<Enter>(ring),
            usize::from(call.signature().arguments).min(MAX_ARGUMENTS),
        );
        // SAFETY: as `next` says. Volatile keeps the copies to whole words, as the stub has just stored them.
        unsafe {
            (*enter).site = site;
            (*enter).stack_pointer = call.frame.return_slot();
            (*enter).handle_in = uses_up_handles
                .then(|| call.handle_at(A::HandleIn, 0))
                .flatten()
                .unwrap_or(0);
            let copy = |place: usize| {
                (&raw mut (*enter).arguments[place]).write_volatile(call.frame.arguments[place])
            };
            (0..6).for_each(copy);
            (6..count).for_each(copy);
        }
        self.put(
            ring,
            kind::ENTER,
            call.frame.function() as u16,
            ticks,
            offset_of!(Enter, arguments) + 8 * count,
        );
    }

    #[inline(always)]
    pub fn read_cpu(&self, ring: &Ring, control: &Control, is_exit: bool, ticks: u64) {
        let least = control.cpu_reading_ticks.load(Relaxed);
        if least != 0 && ticks.wrapping_sub(self.last_ticks.replace(ticks)) >= least {
            self.put_cpu_reading(ring, is_exit, ticks);
        }
    }

    #[cold]
    fn put_cpu_reading(&self, ring: &Ring, is_exit: bool, ticks: u64) {
        if let Some([cpu_ns, sleeps]) = system::cpu_use() {
            let reading = self.next::<CpuReading>(ring);
            // SAFETY: as `next` says.
            unsafe { ((*reading).cpu_ns, (*reading).sleeps) = (cpu_ns, sleeps) };
            self.put(
                ring,
                kind::CPU_READING,
                is_exit.into(),
                ticks,
                size_of::<CpuReading>(),
            );
        }
    }

    pub fn partners(&self, ring: &Ring, partners: &Partners) {
        self.put_array(ring, kind::ARRAY, slot::PARTNERS, partners.words());
    }

    #[cold]
    pub fn members(&self, ring: &Ring, call: Call, handle: u64, shape: Shape) {
        const HEAD: usize = 2 + CONTEXT_FIELDS / 2;
        let mut words = [0; HEAD + 1 + MOST_MEMBERS];
        (words[0], words[1]) = (handle as i32, (handle >> 32) as i32);
        // SAFETY: the handle is valid, and MPI_Comm_rank follows the same pointers to just beyond these fields.
        let read = |address| Some(unsafe { (address as *const u64).read_unaligned() });
        let fields = (handle & WINDOW == 0)
            .then(|| call.settings.layout.fields_ahead_of_rank(handle, &read))
            .flatten();
        words[2..HEAD].copy_from_slice(&bytemuck::cast::<_, [i32; HEAD - 2]>(
            fields.unwrap_or_default(),
        ));
        let known = (handle != call.settings.comm_world)
            .then(|| communicators::members(handle, shape, &mut words[HEAD..], call.settings));
        let count = HEAD + known.flatten().map_or(0, <[_]>::len);
        self.put_array(
            ring,
            kind::MEMBERS,
            0,
            bytemuck::cast_slice(words.get(..count).unwrap_or_default()),
        );
    }

    #[inline(always)]
    pub fn exit(
        &self,
        ring: &Ring,
        call: Call,
        (result, volume, shape): (i32, Volume, Shape),
        ticks: u64,
    ) {
        let bytes = if call.is(traits::HAS_OUTPUTS) && result == 0 {
            self.outputs(ring, call)
        } else {
            offset_of!(Exit, handle)
        };
        let exit = self.next::<Exit>(ring);
        // SAFETY: as `next` says.
        unsafe {
            ((*exit).sent, (*exit).received) = (
                volume.sent.unwrap_or(UNKNOWN_BYTES),
                volume.received.unwrap_or(UNKNOWN_BYTES),
            );
            ((*exit).shape, (*exit).result) = (shape, result);
        }
        self.put(ring, kind::EXIT, call.frame.function() as u16, ticks, bytes);
    }

    /// Writes the exit's arrays, and fills in its last fields. Returns its length.
    #[inline(never)]
    fn outputs(&self, ring: &Ring, call: Call) -> usize {
        let (has_found, width) = (
            !call.has_found_nothing(),
            call.settings.status_bytes as usize / 4,
        );
        let index = call.int_at(A::Index, 0).unwrap_or(0);
        if has_found && call.has(A::Statuses) {
            let count = if call.has(A::Indices) {
                index.max(0) as usize
            } else {
                call.length()
            };
            self.put_list(ring, call, (A::Statuses, slot::STATUSES), count * width);
            self.put_list(ring, call, (A::Indices, slot::INDICES), count);
        }
        // A status's place serves for a second handle too.
        let status = (call.words(A::Status, 0, width.min(STATUS_WORDS)))
            .or_else(|| call.words(A::RequestOut, 0, call.handle_width()));
        // SAFETY: as `next` says.
        let exit = unsafe { &mut *self.next::<Exit>(ring) };
        exit.handle = call.handle_at(A::HandleOut, 0).unwrap_or(0);
        (exit.flag, exit.index) = (call.int_at(A::Flag, 0).unwrap_or(0), index);
        match status.filter(|it| has_found && !it.is_empty()) {
            Some(words) => {
                exit.status = core::array::from_fn(|place| words.get(place).copied().unwrap_or(0))
            }
            None => return offset_of!(Exit, status),
        }
        size_of::<Exit>()
    }
}
