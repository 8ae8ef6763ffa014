//! Writes events to their process's ring, and counts those that do not fit.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_NOEXIST, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated;
use kpx_common::events::{Array, Header, kind};
use kpx_common::settings::RING_BYTES;

use super::maps::{CpuState, LOST, RINGS, Ring, setting};
use super::memory::{copy_user, opaque};
use super::task::Ids;

const FILL_MARK: u64 = RING_BYTES as u64 / 8;
const EVENTS_PER_PROBE: u32 = 8;
const EVENTS_PER_FILL_CHECK: u32 = 256;

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { generated::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn header(kind: u16, ids: Ids, detail: u32, time_ns: u64) -> Header {
    Header {
        kind,
        subject: 0,
        detail,
        pid: ids.pid,
        tid: ids.tid,
        time_ns,
    }
}

/// When an event wakes the tracer. A wake-up costs more than ten probes.
#[derive(Clone, Copy)]
pub enum Wake {
    Now,
    IfFilling,
    Never,
}

/// For a tracepoint that has run `events` times. It has no trap, so many cost as much as one probe.
#[inline(always)]
pub fn pace(cpu: &mut CpuState, events: u32) -> Wake {
    let before = cpu.unannounced;
    cpu.unannounced += events;
    if cpu.unannounced / EVENTS_PER_PROBE >= setting!(wake_every) {
        cpu.unannounced = 0;
        Wake::Now
    } else if cpu.unannounced / EVENTS_PER_FILL_CHECK != before / EVENTS_PER_FILL_CHECK {
        Wake::IfFilling
    } else {
        Wake::Never
    }
}

#[inline(always)]
pub fn send<T>(event: &T, pid: u32) {
    send_prefix(event, size_of::<T>() as u64, pid, Wake::IfFilling);
}

#[inline(always)]
pub fn announce<T>(event: &T, pid: u32) {
    send_prefix(event, size_of::<T>() as u64, pid, Wake::Now);
}

/// Sends the first `bytes` of an event.
#[inline(always)]
pub fn send_prefix<T>(event: &T, bytes: u64, pid: u32, wake: Wake) {
    let Some(ring) = ring_of(pid) else { return };
    let flags = wakeup(ring, wake);
    let bytes = bytes.min(size_of::<T>() as u64);
    let event = core::ptr::from_ref(event).cast_mut().cast();
    // SAFETY: `event` holds at least `bytes` bytes, which the helper only reads.
    if unsafe { generated::bpf_ringbuf_output(as_map(ring), event, bytes, flags) } != 0 {
        count_loss(pid);
    }
}

/// Sends up to 64 KiB of the target's memory as part of `call`. The ring wants a constant size,
/// hence the classes.
#[inline(never)]
pub fn send_array(call: &Header, slot: u16, address: u64, length: u64) {
    if length <= 256 {
        send_array_in::<256>(call, slot, address, length);
    } else if length <= 4096 {
        send_array_in::<4096>(call, slot, address, length);
    } else {
        send_array_in::<65536>(call, slot, address, length);
    }
}

#[inline(always)]
fn send_array_in<const N: usize>(call: &Header, slot: u16, address: u64, length: u64) {
    #[repr(C)]
    struct Record<const N: usize>(Array, [u8; N]);

    let Some(ring) = ring_of(call.pid) else {
        return;
    };
    let flags = wakeup(ring, Wake::IfFilling);
    let Some(mut entry) = ring.reserve_untyped::<Record<N>>(0) else {
        return count_loss(call.pid);
    };
    // SAFETY: the ring's memory is initialised, and any bytes are valid in a `Record`.
    let record = unsafe { entry.assume_init_mut() };
    let length = opaque(length).min(N as u64);
    let copied = copy_user(&mut record.1[..length as usize], address);
    record.0.header = Header {
        kind: kind::ARRAY,
        subject: slot,
        ..*call
    };
    record.0.length = if copied { length } else { 0 };
    entry.submit(flags);
}

#[inline(always)]
pub fn count_loss(pid: u32) {
    match LOST.get_ptr_mut(pid) {
        // SAFETY: RCU keeps the value alive. A race can only make the count a little low.
        Some(count) => unsafe { *count += 1 },
        None => drop(LOST.insert(pid, 1, BPF_NOEXIST.into())),
    }
}

#[inline(always)]
fn ring_of(pid: u32) -> Option<&'static Ring> {
    RINGS.get(pid.checked_rem(setting!(rings))?)
}

#[inline(always)]
fn as_map(ring: &Ring) -> *mut c_void {
    core::ptr::from_ref(ring).cast_mut().cast()
}

#[inline(always)]
fn wakeup(ring: &Ring, wake: Wake) -> u64 {
    let wakes = match wake {
        Wake::Now => true,
        Wake::Never => false,
        Wake::IfFilling => {
            // SAFETY: `ring` is a ring buffer map.
            let filled =
                unsafe { generated::bpf_ringbuf_query(as_map(ring), BPF_RB_AVAIL_DATA.into()) };
            filled > FILL_MARK
        }
    };
    (if wakes {
        BPF_RB_FORCE_WAKEUP
    } else {
        BPF_RB_NO_WAKEUP
    })
    .into()
}
