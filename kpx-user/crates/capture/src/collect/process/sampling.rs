//! Records the samples that show the job's own work, and counts all of them by CPU.

use std::collections::BTreeMap;

use kpx_binary::address_space::AddressSpace;
use kpx_common::events::Sample;
use kpx_records::{Cause, CpuSamples};

use super::WatchedProcess;
use crate::collect::blocking;
use crate::collect::code::ProcessCode;
use crate::collect::event::{self, decode};
use crate::collect::memory::MemoryContext;
use crate::collect::stack_walker::StackWalker;
use crate::collect::time_account::CostSource;
use crate::collect::writer::RecordWriter;
use crate::probes::target::ProbeTarget;
use crate::runtimes::library;
use crate::runtimes::runtime::{Runtime, StackClass};

/// At once, and then one an interval. A JIT compiler can map new code all the time.
const MOST_RESCANS: u32 = 3;
/// How far a thread gets past a probe while the kernel has it: a breakpoint, or an emulated `push`.
const LONGEST_TRAP_STEP: u64 = 2;

const MEMORY_CALLS: [i64; 5] = [
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_brk,
    libc::SYS_madvise,
];

#[derive(Default)]
pub struct TickTotals {
    /// Of the timers, in the process's threads.
    pub ticks: u64,
    /// Those at which a sample was taken.
    pub samples: u64,
}

#[derive(Default)]
pub struct SampleTracker {
    totals: TickTotals,
    by_cpu: BTreeMap<u32, u32>,
    /// How often a sample outside all known code has had the mappings read again.
    rescans: u32,
}

impl SampleTracker {
    pub fn count(&mut self, sample: &Sample) {
        *self.by_cpu.entry(sample.header.detail).or_default() += sample.weight;
        self.totals.ticks += u64::from(sample.weight);
        self.totals.samples += 1;
    }

    pub fn take_ticks(&mut self) -> TickTotals {
        self.rescans = self.rescans.saturating_sub(1);
        std::mem::take(&mut self.totals)
    }

    /// Whether the mappings are to be read again for a sample at this address. Generated code comes
    /// unannounced, and so do the kernel's pages for probes.
    pub fn asks_for_scan(&mut self, address: u64, space: &AddressSpace) -> bool {
        let asks = !space.is_code(address) && self.rescans < MOST_RESCANS;
        self.rescans += u32::from(asks);
        asks
    }

    pub fn take_cpus(&mut self) -> Vec<CpuSamples> {
        let cpus = std::mem::take(&mut self.by_cpu).into_iter();
        cpus.map(|(cpu, count)| CpuSamples { cpu, count }).collect()
    }
}

/// Whether the thread was in the kernel, and had made no system call.
fn is_in_trap(sample: &Sample) -> bool {
    sample.header.subject == 0 && sample.call.number < 0
}

/// Whether a thread that is in MPI without an open call is only on its way to the entry probe, or
/// from an exit probe. The probes time that call, so the sample must not stand for it again.
fn is_at_call_probe(
    sample: &Sample,
    frames: &[u64],
    code: &mut ProcessCode,
    target: &ProbeTarget,
) -> bool {
    let (mpi, space) = (&mut code.runtimes.mpi, &code.space);
    mpi.outermost_frame(space, frames) == Some(0)
        && (is_in_trap(sample)
            || (mpi.prologue_at(space, sample.instruction_pointer))
                .is_some_and(|function| target.settings.gates[function.index()] != 0))
}

/// Whether the thread is in the trap of a counter, a fork or an allocator.
fn is_at_counting_probe(sample: &Sample, space: &AddressSpace, target: &ProbeTarget) -> bool {
    let address = sample.instruction_pointer;
    is_in_trap(sample)
        && space.locate(address).is_some_and(|loaded| {
            let own = address.wrapping_sub(loaded.bias);
            (target
                .counted()
                .filter(|site| site.object.id == loaded.object.id))
            .flat_map(|site| &site.addresses)
            .any(|&probe| own.wrapping_sub(probe) <= LONGEST_TRAP_STEP)
        })
}

impl WatchedProcess {
    pub fn take_sample(
        &mut self,
        bytes: &[u8],
        tick_ns: u64,
        walker: &mut StackWalker,
        memory: Option<&mut MemoryContext>,
        out: &mut RecordWriter,
    ) {
        let sample: &Sample = &decode(bytes);
        let Some(thread) = self.threads.get_mut(&sample.header.tid) else {
            return;
        };
        let (weight, cost_ns) = (sample.weight, u64::from(sample.weight) * tick_ns);
        (thread.account).owe_running(sample.header.time_ns, CostSource::Sample, cost_ns);
        self.samples.count(sample);
        let code = &mut self.code;
        // A sample that fell in a trap or in the recorder is the tracer's time, which is recorded already.
        let is_recorders = code
            .space
            .locate(sample.instruction_pointer)
            .is_some_and(|it| library::is_recorder(&it.object));
        if is_recorders || code.space.in_probe_page(sample.instruction_pointer) {
            return;
        }
        walker.unwind_sample(&code.space, sample, event::sampled_stack(bytes));
        let class = code.runtimes.classify(&code.space, &walker.frames);
        if let Some(context) = memory {
            let frames = class.leaf.map_or(&walker.frames[..], |_| &[]);
            (self.memory).take_timer_sample(sample, weight, frames, code, context, out);
        }
        if class.leaf.is_none() && blocking::cause_of(&sample.call) == Cause::File {
            walker.restore_tail_caller(&code.space);
        }
        self.record_sample(sample, weight, walker, class, out);
    }

    pub fn record_sample(
        &mut self,
        sample: &Sample,
        weight: u32,
        stack: &StackWalker,
        mut class: StackClass,
        out: &mut RecordWriter,
    ) {
        let (tid, code, is_in_call) = (sample.header.tid, &mut self.code, class.is_in_call());
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        // A call that was thrown or jumped out of has left the stack.
        if (thread.open.as_ref()).is_some_and(|it| sample.stack_pointer > it.enter.stack_pointer)
            && stack.is_complete
            && !is_in_call
            && !stack.frames.contains(&sample.return_address)
        {
            self.calls.finish_call(thread, None, code, out);
        }
        if let (true, Some(open), Some(leaf)) = (is_in_call, &thread.open, &mut class.leaf) {
            leaf.frame.call = open.id.number();
        }
        let has_unseen_call = is_in_call && thread.open.is_none();
        if stack.frames.is_empty()
            || has_unseen_call && is_at_call_probe(sample, &stack.frames, code, &self.target)
            || is_at_counting_probe(sample, &code.space, &self.target)
        {
            return;
        }
        let frame = code.record_stack(stack, &class, &sample.header, out);
        let team = self.regions.team(class.region, code, out);
        let is_timed = (self.recorded.as_ref().zip(class.leaf))
            .is_some_and(|(recorded, leaf)| recorded.times(leaf.frame.call));
        thread.add_sample(tid, (frame, team), is_timed, &sample.call, weight);
        // Inside a runtime, a trap may be a probe's.
        let is_fault = is_in_trap(sample) && class.leaf.is_none();
        let access = match is_fault {
            true => Some(self.scheduling.files.fault(sample, &code.space, out)),
            false => self.scheduling.files.under_way(&sample.call),
        };
        let is_paging =
            is_fault || class.leaf.is_none() && MEMORY_CALLS.contains(&sample.call.number.into());
        thread.add_kernel_sample(frame, access, is_paging, weight);
        let time_ns = sample.header.time_ns;
        if let (true, Some(leaf)) = (has_unseen_call, &class.leaf) {
            self.parts.add_sample(leaf.frame.call, time_ns);
        }
        if is_in_call {
            let is_idle = code.runtimes.mpi.is_idle(&code.space, &stack.frames);
            let sample = kpx_records::CallSample {
                time_ns,
                frame,
                is_idle,
            };
            thread.timeline.call_sample(sample, weight);
        } else if thread.open.is_none() {
            thread.timeline.sample(time_ns, frame, weight);
        }
    }

    /// Takes the hardware's samples from up to a time.
    pub fn take_hardware_samples(
        &mut self,
        until_ns: u64,
        cost_ns: u64,
        context: &mut MemoryContext,
        out: &mut RecordWriter,
    ) {
        while let Some(sample) = (self.memory.pending).pop_front_if(|it| it.time_ns <= until_ns) {
            self.owe(sample.tid, CostSource::Sample, cost_ns);
            (self.memory).take_hardware_sample(&sample, &mut self.code, context, out);
        }
    }
}
