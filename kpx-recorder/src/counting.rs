//! What happens around each call of MPI while the recorder is awake. It takes no lock, allocates nothing,
//! and makes a system call only to wake the tracer or, where ranks share CPUs, to read its thread's CPU time.

mod outcomes;
mod traffic;

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::compiler_fence;

use kpx_common::calls::{Argument as A, Partner, Volume};
use kpx_common::capture::MAX_NEIGHBOURS;
use kpx_common::handles::Shape;
use kpx_common::recorder::table::{FUNCTIONS, action, traits};
use kpx_common::recorder::{level, row};

use crate::call::Call;
use crate::rows::add;
use crate::stubs::Frame;
use crate::system::{self, PAGE_BYTES};
use crate::thread::{MOST_HANDLES, Thread};
use crate::{memory, mpi, polls, repeats, sizes};

/// A call that is only counted reads no clock, so the lease is looked at only so often.
pub const CALLS_PER_LOOK: u64 = 1024;
/// The tracer has to see in time that timing costs too much.
const TIMED_CALLS_PER_BELL: u64 = 32 * CALLS_PER_LOOK;
const LINGERING_TICKS: u64 = 5_000;
/// A call from further down is on another stack.
const DEEPEST_CALLBACK_BYTES: u64 = 8 << 20;

/// Its usual way calls nothing, and so has no registers to save.
pub extern "C" fn enter(frame: &Frame) {
    match Thread::current() {
        Some(thread) if thread.open.return_slot.get() == 0 && !thread.is_behind() => {
            open(thread, frame)
        }
        _ => enter_after_change(frame),
    }
}

#[cold]
extern "C" fn enter_after_change(frame: &Frame) {
    let Some(thread) = Thread::current().or_else(Thread::start) else {
        return;
    };
    if thread.open.return_slot.get() != 0 {
        if is_nested(thread, frame) {
            return;
        }
        abandon(thread);
    }
    // A signal handler's call then counts as nested.
    mark_open(thread, frame);
    if thread.is_behind() {
        thread.catch_up();
    }
    open(thread, frame);
}

/// Whether the open call is still on the stack. It is not after an exception, a jump or a switch of coroutines.
fn is_nested(thread: &Thread, frame: &Frame) -> bool {
    let (outer, own) = (thread.open.return_slot.get(), frame.return_slot());
    let page = |address| address / PAGE_BYTES as u64;
    mpi::is_in_library(frame.return_address())
        || (1..DEEPEST_CALLBACK_BYTES).contains(&outer.wrapping_sub(own))
            && (page(outer) == page(own) || system::is_readable(outer))
            // SAFETY: it is readable.
            && unsafe { (outer as *const u64).read_volatile() } == thread.open.return_address.get()
}

/// Counts a call whose return was not seen.
fn abandon(thread: &Thread) {
    let slot = thread.rows.slot;
    if let Some(function) = slot.open_function.swap(0, Relaxed).checked_sub(1) {
        let unfinished = if thread.open.level.get() == level::EVENTS {
            0
        } else {
            row::UNFINISHED
        };
        add(
            &thread.rows.row(thread.site(), function | unfinished).calls,
            1,
        );
    }
    slot.open_since.store(0, Relaxed);
}

#[inline(always)]
fn mark_open(thread: &Thread, frame: &Frame) {
    thread.open.return_address.set(frame.return_address());
    compiler_fence(SeqCst);
    thread.open.return_slot.set(frame.return_slot());
    compiler_fence(SeqCst);
}

#[inline(always)]
fn open(thread: &Thread, frame: &Frame) {
    let call = Call {
        frame,
        settings: thread.settings(),
    };
    let level = thread.control.levels[frame.function()].load(Relaxed);
    mark_open(thread, frame);
    thread.open.level.set(level);
    if level > level::COUNTED || call.settings.all_bindings.contains(frame.return_address()) {
        return open_fully(thread, frame);
    }
    keep_handles(thread, call);
    publish(thread, frame, [frame.return_address(), 0]);
}

#[inline(always)]
fn keep_handles(thread: &Thread, call: Call) {
    if let Some((argument, count)) = call.kept_handles() {
        let words = count.min(MOST_HANDLES) * call.handle_width();
        let words = call.words(argument, 0, words).unwrap_or_default();
        // Volatile keeps a few words from becoming a call of `memcpy`.
        // SAFETY: each is a word of the slice.
        (thread.handle_words.iter().zip(words))
            .for_each(|(to, from)| to.set(unsafe { core::ptr::read_volatile(from) }));
    }
}

/// The tracer counts the call from here on.
#[inline(always)]
fn publish(thread: &Thread, frame: &Frame, site: [u64; 2]) {
    let slot = thread.rows.slot;
    slot.open_site[0].store(site[0], Relaxed);
    slot.open_site[1].store(site[1], Relaxed);
    slot.open_function
        .store(frame.function() as u64 + 1, Release);
}

#[inline(never)]
extern "C" fn open_fully(thread: &Thread, frame: &Frame) {
    let (call, slot) = (
        Call {
            frame,
            settings: thread.settings(),
        },
        thread.rows.slot,
    );
    let site = match call.settings.all_bindings.contains(frame.return_address()) {
        true => thread.callers.site(frame, call.settings),
        false => [frame.return_address(), 0],
    };
    keep_handles(thread, call);
    publish(thread, frame, site);
    if thread.open.level.get() <= level::COUNTED {
        return;
    }
    let ticks = system::ticks(call.settings.counts_cycles != 0);
    if ticks > thread.control.lease_until.load(Relaxed) {
        memory::fall_asleep(thread.control);
    }
    let is_needed = call.signature().action >= action::PCONTROL;
    if thread.open.level.get() == level::EVENTS
        && thread.ring.has_room(&slot.ring, is_needed, ticks)
    {
        thread
            .ring
            .read_cpu(&slot.ring, thread.control, false, ticks);
        thread.ring.enter(&slot.ring, call, site, ticks);
        if is_needed && call.signature().action == action::BOUNDARY {
            memory::ring_bell();
        }
    } else {
        thread.open.level.set(level::TIMED);
        slot.open_since.store(ticks, Relaxed);
    }
}

/// Returns the result.
pub extern "C" fn exit(frame: &Frame, result: i32) -> i32 {
    match Thread::current().filter(|it| it.open.return_slot.get() == frame.return_slot()) {
        Some(thread) if thread.open.level.get() <= level::COUNTED => {
            close_counted(thread, frame, result)
        }
        Some(thread) => close_timed(thread, frame, result),
        None => result,
    }
}

#[inline(never)]
extern "C" fn close_counted(thread: &Thread, frame: &Frame, result: i32) -> i32 {
    let call = Call {
        frame,
        settings: thread.settings(),
    };
    let (row, volume) = outcomes::count(thread, call, result, 0);
    add(&thread.rows.slot.looked_up_calls, 1);
    match result {
        0 if call.has_found_nothing() => polls::remember(thread, call, row),
        0 => repeats::remember(thread, call, row, volume),
        _ => None,
    };
    note_eventless(thread, frame.function());
    thread.open.return_slot.set(0);
    result
}

#[inline(never)]
extern "C" fn close_timed(thread: &Thread, frame: &Frame, result: i32) -> i32 {
    let (call, slot) = (
        Call {
            frame,
            settings: thread.settings(),
        },
        thread.rows.slot,
    );
    let has_events = thread.open.level.get() == level::EVENTS;
    if has_events && call.has_found_nothing() && thread.ring.is_filling(&slot.ring) {
        linger(call.settings.counts_cycles != 0);
    }
    let (ticks, since) = (
        system::ticks(call.settings.counts_cycles != 0),
        slot.open_since.load(Relaxed),
    );
    slot.open_since.store(0, Relaxed);
    let (_, volume) = outcomes::count(
        thread,
        call,
        result,
        if has_events {
            0
        } else {
            ticks.saturating_sub(since)
        },
    );
    if has_events {
        write_exit(thread, call, (result, volume), ticks);
    } else {
        note_eventless(thread, frame.function());
    }
    thread.open.return_slot.set(0);
    result
}

/// A loop of empty polls would fill the ring, and the calls that matter would be dropped. So they take about as long
/// as a probe while the tracer is behind.
#[cold]
fn linger(counts_cycles: bool) {
    let from = system::ticks(counts_cycles);
    while system::ticks(counts_cycles).wrapping_sub(from) < LINGERING_TICKS {
        core::hint::spin_loop();
    }
}

#[inline(always)]
fn write_exit(thread: &Thread, call: Call, (result, volume): (i32, Volume), ticks: u64) {
    let ring = &thread.rows.slot.ring;
    if call.is(traits::HAS_PARTNERS) && result == 0 {
        write_partners(thread, call);
    }
    let shape = match call.communicator() {
        Some(handle) if result == 0 => {
            let (shape, is_first) = thread.communicators.announce(handle);
            if is_first {
                thread.ring.members(ring, call, handle, shape);
            }
            shape
        }
        Some(handle) => thread.communicators.known_shape(handle),
        None => Shape::UNKNOWN,
    };
    thread.ring.exit(ring, call, (result, volume, shape), ticks);
    thread.ring.read_cpu(ring, thread.control, true, ticks);
    if call.signature().action == action::BOUNDARY {
        memory::ring_bell();
    }
}

/// The counting has listed a neighbourhood collective's.
#[inline(never)]
fn write_partners(thread: &Thread, call: Call) {
    if let Some((group, window)) = call.handle(A::Group).zip(call.communicator()) {
        match mpi::ranks_in_window(group, window, &mut [0; MAX_NEIGHBOURS]) {
            Some(ranks) => thread
                .partners
                .set(ranks.iter().copied().map(Partner::in_group)),
            None => thread.partners.clear(),
        }
    } else if !call.is_among_neighbours() {
        let own =
            |handle| sizes::own_block(call, thread.communicators.shape(handle), &thread.sizes);
        thread
            .partners
            .set(call.communicator().and_then(own).into_iter());
    }
    thread
        .ring
        .partners(&thread.rows.slot.ring, &thread.partners);
}

#[inline(always)]
fn note_eventless(thread: &Thread, function: usize) {
    let calls = &thread.rows.slot.eventless_calls[function % FUNCTIONS];
    add(calls, 1);
    if calls.load(Relaxed).is_multiple_of(CALLS_PER_LOOK) {
        check_in(thread, calls.load(Relaxed));
    }
}

#[cold]
fn check_in(thread: &Thread, calls: u64) {
    if system::ticks(thread.settings().counts_cycles != 0)
        > thread.control.lease_until.load(Relaxed)
    {
        memory::fall_asleep(thread.control);
    } else if thread.open.level.get() == level::TIMED && calls.is_multiple_of(TIMED_CALLS_PER_BELL)
    {
        memory::ring_bell();
    }
}
