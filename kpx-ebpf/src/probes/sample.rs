//! Hooks: a cpu-clock timer on each CPU.
//! Outputs: `SAMPLE`, with the user registers and stack of a watched thread.

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::{btf_map, perf_event};
use aya_ebpf::programs::PerfEventContext;
use bytemuck::Zeroable;
use kpx_common::events::{RED_ZONE, SAMPLE_STACK_BYTES, Sample, kind};

use super::arguments::python_position;
use super::maps::{thread_state, watched};
use super::memory::{PAGE_BYTES, copy_user, opaque};
use super::output::{Wake, header, now, send_prefix};
use super::registers::{FRAME_POINTER, INSTRUCTION_POINTER, STACK_POINTER};
use super::task::{Ids, Task};

const STACK_PAGES: usize = SAMPLE_STACK_BYTES / PAGE_BYTES as usize;

#[repr(C)]
struct Scratch {
    sample: Sample,
    stack: [u8; SAMPLE_STACK_BYTES],
}

#[btf_map]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

#[perf_event]
fn on_timer(_context: PerfEventContext) -> Option<()> {
    let ids = Ids::current();
    let process = watched(ids.pid)?;
    // SAFETY: the value is this CPU's own, and the timer interrupt does not nest.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(0)? };
    let registers = Task::current_user_registers();
    let stack_pointer = registers.get(STACK_POINTER);
    let (return_slot, return_address) = match thread_state(ids.tid) {
        Some(state) => (state.enter.stack_pointer, state.enter.return_address),
        None => (0, 0),
    };
    scratch.sample = Sample {
        header: header(kind::SAMPLE, ids, 0, now()),
        instruction_pointer: registers.get(INSTRUCTION_POINTER),
        stack_pointer,
        frame_pointer: registers.get(FRAME_POINTER),
        return_slot,
        return_address,
        python: python_position(process).unwrap_or(Zeroable::zeroed()),
    };
    let copied = copy_stack(&mut scratch.stack, stack_pointer.wrapping_sub(RED_ZONE));
    send_prefix(
        scratch,
        opaque(size_of::<Sample>() as u64 + copied),
        ids.pid,
        Wake::IfFilling,
    );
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
