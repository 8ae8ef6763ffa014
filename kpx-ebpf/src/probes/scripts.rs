//! Outputs: `SCRIPT_STACK`, with the current thread's Python frames.
//!
//! The verifier goes through a function with an unmangled name once, and through any other for each way to it.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use kpx_common::events::{Header, kind};
use kpx_common::python::{Interpreter, Position, ScriptStack};

use super::maps::watched;
use super::memory::{MIXER, opaque, reread, user_word};
use super::output::{Wake, announce, header, send_in_place};
use super::task::{Ids, Task};

/// The tracer reads code objects once a second, by when the script may have ended. So a function that has this many
/// samples in its first second wakes it.
const HOT_SAMPLES: u32 = 5;
const YOUNG_NS: u64 = 1_000_000_000;
const CODE_SLOTS: u32 = 4096;

#[repr(C)]
struct SampledCode {
    key: u32,
    samples: u32,
    first_ns: u64,
}

#[btf_map]
static SAMPLED_CODE: Array<SampledCode, { CODE_SLOTS as usize }> = Array::new();

#[inline(always)]
fn read(address: u64) -> Option<u64> {
    Some(user_word(address))
}

/// 0 in a thread that runs no script.
#[cfg_attr(not(feature = "basic"), unsafe(no_mangle))]
#[inline(never)]
extern "C" fn innermost_frame(pid: u32) -> u64 {
    let python = watched(pid)
        .map(|it| &it.python)
        .filter(|it| it.is_present());
    let own = Task::current().thread_pointer();
    let frame = python.and_then(|it| it.innermost_frame(|thread| thread == own, &read));
    opaque(frame.unwrap_or(0))
}

/// Zeroes in a thread that runs no script.
#[inline(always)]
pub fn script_position(pid: u32, python: &Interpreter) -> Position {
    let frame = python
        .is_present()
        .then(|| innermost_frame(pid))
        .filter(|&it| it != 0);
    (frame.and_then(|it| python.position_of(it, &read))).unwrap_or_default()
}

/// All of a script's calls can have the same native stack. This tells them apart.
#[cfg_attr(not(feature = "basic"), unsafe(no_mangle))]
#[inline(never)]
pub extern "C" fn script_fingerprint(pid: u32) -> u64 {
    let position = watched(pid).map(|it| script_position(pid, &it.python));
    position.map_or(0, |it| it.code.wrapping_mul(MIXER) ^ it.instruction)
}

#[cfg_attr(not(feature = "basic"), unsafe(no_mangle))]
#[inline(never)]
pub extern "C" fn send_script_stack(pid: u32, tid: u32, time_ns: u64, is_timers: u32) -> u32 {
    let sample = header(kind::SCRIPT_STACK, Ids { pid, tid }, 0, time_ns);
    let code = send_frames(&sample).filter(|_| is_timers != 0);
    if code.is_some_and(|it| has_turned_hot(it ^ u64::from(pid), time_ns)) {
        announce(
            &Header {
                kind: kind::WAKE,
                ..sample
            },
            pid,
        );
    }
    opaque(0) as u32
}

/// Returns the innermost code object.
#[inline(always)]
fn send_frames(sample: &Header) -> Option<u64> {
    let frame = Some(innermost_frame(sample.pid)).filter(|&it| it != 0)?;
    let (python, mut code) = (&watched(sample.pid)?.python, 0);
    send_in_place(sample.pid, 0, Wake::Never, |stack: &mut ScriptStack, _| {
        stack.header = *sample;
        python.walk(frame, stack, &read);
        code = reread(&stack.frames[0].position.code);
        true
    });
    Some(code)
}

#[inline(always)]
fn has_turned_hot(code: u64, time_ns: u64) -> bool {
    let key = (code.wrapping_mul(MIXER) >> 32) as u32;
    // SAFETY: the value lives as long as the map. A race can only miscount.
    let Some(seen) = SAMPLED_CODE
        .get_ptr_mut(key % CODE_SLOTS)
        .map(|it| unsafe { &mut *it })
    else {
        return false;
    };
    if seen.key != key {
        (seen.key, seen.samples, seen.first_ns) = (key, 0, time_ns);
    }
    seen.samples += 1;
    seen.samples == HOT_SAMPLES && time_ns < seen.first_ns + YOUNG_NS
}
