//! Hooks: a cpu-clock timer on each CPU; the scheduler's probes call in too.
//! Outputs: `SAMPLE` and `WAIT_STACK`, with the user registers and stack of a watched thread.

use aya_ebpf::EbpfContext;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::{btf_map, perf_event};
use aya_ebpf::programs::PerfEventContext;
use bytemuck::Zeroable;
use kpx_common::events::{Header, RED_ZONE, SAMPLE_STACK_BYTES, Sample, kind};

use super::arguments::python_position;
use super::maps::{CpuState, FINGERPRINTS, setting, thread_state, watched};
use super::memory::{MIXER, PAGE_BYTES, copy_user, opaque};
use super::output::{Wake, header, now, send_prefix};
use super::registers::{FRAME_POINTER, INSTRUCTION_POINTER, Registers, STACK_POINTER};
use super::system_call;
use super::task::{Ids, Task, current_cpu};

const STACK_PAGES: usize = SAMPLE_STACK_BYTES / PAGE_BYTES as usize;
/// How far stacks with a new fingerprint may run ahead of their rate.
const NEW_STACKS_AHEAD: u64 = 32;
/// A fingerprint is new again after about a second.
const EPOCH_BITS: u32 = 30;

#[repr(C)]
struct Scratch {
    sample: Sample,
    stack: [u8; SAMPLE_STACK_BYTES],
}

#[btf_map]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

#[perf_event]
fn on_timer(context: PerfEventContext) -> Option<()> {
    let ids = Ids::current();
    watched(ids.pid)?;
    let interrupted = Registers(context.as_ptr().cast()).get(INSTRUCTION_POINTER);
    send_stack(&Header {
        subject: (interrupted == Task::current_user_registers()?.get(INSTRUCTION_POINTER)).into(),
        ..header(kind::SAMPLE, ids, current_cpu(), now())
    })
}

/// Returns a fingerprint of the current thread's stack: where it stopped, and how deep. Threads
/// can wait too often for each stack to be copied, so this sends a sample of them, new
/// fingerprints first, and the tracer lets the latest stack stand for its fingerprint.
#[inline(always)]
pub fn fingerprint_stack(cpu: &mut CpuState, registers: Registers, event: &Header) -> u32 {
    let depth = Task::current()
        .thread_pointer()
        .wrapping_sub(registers.get(STACK_POINTER));
    let place = registers.get(INSTRUCTION_POINTER) ^ u64::from(event.pid) << 40;
    let mixed = place.wrapping_mul(MIXER).wrapping_add(depth);
    let fingerprint = (mixed.wrapping_mul(MIXER) >> 32) as u32;

    let dated = fingerprint ^ (event.time_ns >> EPOCH_BITS) as u32;
    let known = &mut cpu.fingerprints[fingerprint as usize % FINGERPRINTS];
    let period_ns = u64::from(setting!(wait_stack_period_ns));
    let credit_ns = if *known == dated {
        0
    } else {
        NEW_STACKS_AHEAD * period_ns
    };
    if cpu.stacks_paid_ns <= event.time_ns + credit_ns {
        *known = dated;
        cpu.stacks_paid_ns = cpu.stacks_paid_ns.max(event.time_ns) + period_ns;
        send_stack(&Header {
            kind: kind::WAIT_STACK,
            detail: fingerprint,
            ..*event
        });
    }
    fingerprint
}

#[inline(never)]
fn send_stack(event: &Header) -> Option<()> {
    let process = watched(event.pid)?;
    // SAFETY: the value is this CPU's own, and every caller runs with interrupts off.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(0)? };
    let (sample, registers) = (&mut scratch.sample, Task::current_user_registers()?);
    sample.header = *event;
    sample.instruction_pointer = registers.get(INSTRUCTION_POINTER);
    sample.stack_pointer = registers.get(STACK_POINTER);
    sample.frame_pointer = registers.get(FRAME_POINTER);
    for (word, value) in sample.registers.iter_mut().enumerate() {
        *value = registers.get(word);
    }
    sample.thread_pointer = Task::current().thread_pointer();
    (sample.return_slot, sample.return_address) = match thread_state(event.tid) {
        Some(state) => (state.enter.stack_pointer, state.enter.return_address),
        None => (0, 0),
    };
    sample.python = python_position(process).unwrap_or(Zeroable::zeroed());
    system_call::describe(registers, &mut sample.call);
    let start = sample.stack_pointer.wrapping_sub(RED_ZONE);
    let bytes = size_of::<Sample>() as u64 + copy_stack(&mut scratch.stack, start);
    send_prefix(scratch, opaque(bytes), event.pid, Wake::IfFilling);
    Some(())
}

/// Copies up to the stack's top, a page at a time: a page that a large frame never touched is not
/// there, and must not cost the frames above it.
#[inline(always)]
fn copy_stack(stack: &mut [u8; SAMPLE_STACK_BYTES], start: u64) -> u64 {
    let task = Task::current();
    // A thread's control block lies just above its stack.
    let to_top = task
        .main_stack_top()
        .wrapping_sub(start)
        .min(task.thread_pointer().wrapping_sub(start));
    let mut copied = 0;
    for _ in 0..STACK_PAGES {
        let address = start.wrapping_add(copied);
        let length = opaque((PAGE_BYTES - address % PAGE_BYTES).min(to_top - copied));
        let offset = opaque(copied);
        if length == 0 || length > PAGE_BYTES || offset > SAMPLE_STACK_BYTES as u64 - PAGE_BYTES {
            break;
        }
        copy_user(&mut stack[offset as usize..][..length as usize], address);
        copied += length;
    }
    copied
}
