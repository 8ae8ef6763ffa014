//! Hooks: the cpu-clock timers on each CPU; the scheduler's probes call in too.
//! Outputs: `SAMPLE` and `WAIT_STACK`, with the user registers and stack of a watched thread.

use aya_ebpf::EbpfContext;
use aya_ebpf::btf_maps::{Array, PerCpuArray};
use aya_ebpf::macros::{btf_map, perf_event};
use aya_ebpf::programs::PerfEventContext;
use kpx_common::events::{Header, RED_ZONE, SAMPLE_STACK_BYTES, Sample, kind};
use kpx_common::sampling::TickCount;

use super::lifecycle::{introduce, unannounced};
use super::loads::note_new_code;
use super::maps::{CpuState, FINGERPRINTS, RATES, file_subject, is_watched, this_cpu};
use super::memory::{MIXER, PAGE_BYTES, copy_user, opaque};
use super::output::{Wake, header, now, send_in_place};
use super::registers::{FRAME_POINTER, INSTRUCTION_POINTER, Registers, STACK_POINTER};
use super::scripts::{script_fingerprint, send_script_stack};
use super::system_call;
use super::task::{Ids, Task, current_cpu};
use super::thread_state::ThreadState;

/// The ring wants a constant size, so a stack gets the least of these that holds it.
const STACK_CAPACITIES: [usize; 6] = [
    2 << 10,
    4 << 10,
    7 << 10,
    11 << 10,
    18 << 10,
    SAMPLE_STACK_BYTES,
];
/// How far stacks with a new fingerprint may run ahead of their rate.
const NEW_STACKS_AHEAD: u64 = 32;
/// A fingerprint is new again after about a second.
const EPOCH_BITS: u32 = 30;

/// Of all CPUs. A race can only make the count a little low.
#[btf_map]
static TICKS: Array<TickCount, 1> = Array::new();

#[perf_event]
fn on_timer(context: PerfEventContext) -> Option<()> {
    let ids = Ids::current();
    let is_jobs = is_watched(ids.pid) || unannounced(ids.pid).is_some();
    let (cpu, time_ns) = (this_cpu().filter(|_| is_jobs)?, now());
    // SAFETY: the value lives as long as the map, and any bytes are valid in it.
    let ticks = unsafe { &mut *TICKS.get_ptr_mut(0)? };
    cpu.ticks += 1;
    if cpu.ticks < ticks.stride(time_ns, RATES.get(0)?.samples_per_second) {
        return None;
    }
    let interrupted = Registers(context.as_ptr().cast()).get(INSTRUCTION_POINTER);
    let event = Header {
        subject: (interrupted == Task::current_user_registers()?.get(INSTRUCTION_POINTER)).into(),
        ..header(kind::SAMPLE, ids, current_cpu(), time_ns)
    };
    send_stack(
        &event,
        core::mem::take(&mut cpu.ticks),
        Occasion::Scheduling,
    )
}

/// Returns a fingerprint of the current thread's stack: where it stopped, and how deep. Threads
/// can wait too often for each stack to be copied, so this sends a sample of them, new
/// fingerprints first, and the tracer lets the latest stack stand for its fingerprint.
#[inline(always)]
pub fn fingerprint_stack(
    cpu: &mut CpuState,
    registers: Registers,
    event: &Header,
    (salt, occasion): (u64, Occasion),
) -> u32 {
    let depth = Task::current()
        .thread_pointer()
        .wrapping_sub(registers.get(STACK_POINTER));
    let place = registers.get(INSTRUCTION_POINTER) ^ u64::from(event.pid) << 40;
    let mixed = (place.wrapping_mul(MIXER) ^ script_fingerprint(event.pid))
        .wrapping_add(depth ^ salt << 32);
    let fingerprint = (mixed.wrapping_mul(MIXER) >> 32) as u32;

    let dated = fingerprint ^ (event.time_ns >> EPOCH_BITS) as u32;
    let known = &mut cpu.fingerprints[fingerprint as usize % FINGERPRINTS];
    let period_ns = RATES.get(0).map_or(0, |it| it.wait_stack_period_ns.into());
    let credit_ns = if *known == dated {
        0
    } else {
        NEW_STACKS_AHEAD * period_ns
    };
    let paid_ns = &mut cpu.stacks_paid_ns[occasion as usize];
    // A file call's stack only names its line, so a known one is not worth another look.
    if *paid_ns <= event.time_ns + credit_ns
        && (*known != dated || matches!(occasion, Occasion::Scheduling))
    {
        *known = dated;
        *paid_ns = (*paid_ns).max(event.time_ns) + period_ns;
        let event = Header {
            kind: kind::WAIT_STACK,
            subject: occasion as u16,
            detail: fingerprint,
            ..*event
        };
        send_stack(&event, 1, occasion);
    }
    fingerprint
}

/// The sample that is being taken. On the program's stack, every way of filling it would make the
/// verifier go through the copies again.
#[btf_map]
static SAMPLE: PerCpuArray<Sample, 2> = PerCpuArray::new();

/// Each has one of those.
#[derive(Clone, Copy)]
pub enum Occasion {
    /// The timer too. These run with interrupts off.
    Scheduling,
    /// One program, which the kernel never runs twice at a time on a CPU.
    FileCall,
}

#[inline(always)]
fn scratch_sample(place: u32) -> Option<&'static mut Sample> {
    // SAFETY: the value is this CPU's own, and `Occasion` keeps its users apart.
    SAMPLE.get_ptr_mut(place).map(|it| unsafe { &mut *it })
}

#[inline(always)]
fn send_stack(event: &Header, weight: u32, occasion: Occasion) -> Option<()> {
    let sample = scratch_sample(occasion as u32)?;
    (sample.header, sample.weight) = (*event, weight);
    finish_sample(occasion as u32);
    Some(())
}

/// Its name is not mangled, so that the verifier goes through it only once.
#[cfg_attr(not(feature = "basic"), unsafe(no_mangle))]
#[inline(never)]
extern "C" fn finish_sample(place: u32) -> u32 {
    let Some(sample) = scratch_sample(place) else {
        return 0;
    };
    let event = &{ sample.header };
    introduce(event);
    note_new_code(event);
    let file = describe(sample);
    if event.kind == kind::SAMPLE {
        let place = file_subject(sample.call.number);
        system_call::name_file(&mut sample.call, file, place, event);
    }
    send_script_stack(
        event.pid,
        event.tid,
        event.time_ns,
        (event.kind == kind::SAMPLE).into(),
    );
    if !send_whole(sample) {
        send_by_pages(sample);
    }
    opaque(0) as u32
}

/// Returns what `system_call::describe` does.
#[inline(never)]
fn describe(sample: &mut Sample) -> u64 {
    let (task, Some(registers)) = (Task::current(), Task::current_user_registers()) else {
        return 0;
    };
    sample.instruction_pointer = registers.get(INSTRUCTION_POINTER);
    sample.stack_pointer = registers.get(STACK_POINTER);
    sample.frame_pointer = registers.get(FRAME_POINTER);
    for (word, value) in sample.registers.iter_mut().enumerate() {
        *value = registers.get(word);
    }
    sample.thread_pointer = task.thread_pointer();
    // A thread's control block lies just above its stack.
    let start = stack_start(sample);
    sample.stack_bytes = (task.main_stack_top().wrapping_sub(start))
        .min(sample.thread_pointer.wrapping_sub(start))
        .min(SAMPLE_STACK_BYTES as u64) as u32;
    let call = ThreadState::current().map(|state| &state.enter);
    (sample.return_slot, sample.return_address) =
        call.map_or((0, 0), |it| (it.stack_pointer, it.return_address));
    opaque(system_call::describe(registers, &mut sample.call))
}

#[inline(always)]
fn stack_start(sample: &Sample) -> u64 {
    sample.stack_pointer.wrapping_sub(RED_ZONE)
}

/// Copies the stack once, straight into the ring. Returns false if a page of it is missing.
#[inline(never)]
fn send_whole(sample: &Sample) -> bool {
    let length = || opaque(sample.stack_bytes.into()) as usize;
    let wanted = length();
    let capacity = STACK_CAPACITIES.into_iter().find(|&it| wanted <= it);
    let capacity = capacity.unwrap_or(SAMPLE_STACK_BYTES);
    send_in_place(
        sample.header.pid,
        capacity,
        Wake::IfHalfFull,
        |event, stack| {
            *event = *sample;
            (stack.get_mut(..length())).is_some_and(|stack| copy_user(stack, stack_start(sample)))
        },
    )
}

#[inline(never)]
fn send_by_pages(sample: &Sample) {
    let capacity = SAMPLE_STACK_BYTES + PAGE_BYTES as usize;
    send_in_place(
        sample.header.pid,
        capacity,
        Wake::IfHalfFull,
        |event, stack| {
            *event = *sample;
            copy_by_pages(stack, stack_start(sample), sample.stack_bytes.into());
            true
        },
    );
}

/// A page that a large frame never touched is not there, and must not cost the frames above it.
/// The verifier wants `stack` a page longer than `bytes`.
#[inline(always)]
fn copy_by_pages(stack: &mut [u8], start: u64, bytes: u64) {
    let mut copied = 0;
    for _ in 0..=SAMPLE_STACK_BYTES / PAGE_BYTES as usize {
        let address = start.wrapping_add(copied);
        let length = opaque((PAGE_BYTES - address % PAGE_BYTES).min(bytes - copied));
        let offset = opaque(copied);
        if length == 0 || length > PAGE_BYTES || offset > SAMPLE_STACK_BYTES as u64 {
            break;
        }
        copy_user(&mut stack[offset as usize..][..length as usize], address);
        copied += length;
    }
}
