//! Records a process's memory samples, from the timer, the hardware and the watchpoints, and its allocations.

use std::collections::VecDeque;
use std::sync::Arc;

use kpx_binary::address_space::{AddressSpace, page_nodes};
use kpx_binary::instruction::{GeneralRegisters, MemoryOperand, SampleSkid};
use kpx_binary::unwind::{RED_ZONE, StackSnapshot};
use kpx_common::capture::role;
use kpx_common::events::{Allocator, Sample};
use kpx_records::memory::{MemorySample, Operation, Origin, SNOOPED};
use kpx_records::{Content, DataObject, Frame, MemorySamples, data_object, wording};

use crate::collect::code::ProcessCode;
use crate::collect::event::monotonic_ns;
use crate::collect::event::sampled_registers;
use crate::collect::locations::SymbolDetail;
use crate::collect::memory::blocks::Callers;
use crate::collect::memory::data_objects::{DataObjectMap, KERNEL_START, NewDataObject};
use crate::collect::memory::sharing_candidates::SharingCandidates;
use crate::collect::memory::{MemoryContext, with_operand};
use crate::collect::stack_walker::StackWalker;
use crate::collect::writer::RecordWriter;
use crate::perf::perf_sample::PerfSample as HardwareSample;
use crate::probes::watchpoint::{WORD_BYTES, WatchpointHit};

/// A thread's own frames lie within this of its stack pointer.
const OWN_FRAMES_BYTES: u64 = 4096;

#[derive(Default)]
pub struct MemoryTracker {
    /// Its id in the recording.
    process: u32,
    pub data_objects: DataObjectMap,
    /// When its mappings were last read.
    mapped_ns: u64,
    pub candidates: SharingCandidates,
    /// The hardware's samples, in order, until the allocations before them have been taken.
    pub pending: VecDeque<HardwareSample>,
    rows: Vec<MemorySample>,
    /// The first rows, whose pages have been asked for their node.
    located: usize,
    /// Whether the host has several nodes, as of the latest row.
    is_numa: bool,
    unlisted_ns: u64,
}

impl MemoryTracker {
    pub fn new(process: u32) -> Self {
        Self {
            process,
            ..Self::default()
        }
    }

    /// `frames` is empty unless the sample is of the program's own work.
    pub fn take_timer_sample(
        &mut self,
        sample: &Sample,
        weight: u32,
        frames: &[u64],
        code: &mut ProcessCode,
        context: &mut MemoryContext,
        out: &mut RecordWriter,
    ) {
        let (header, weight_ns) = (&sample.header, u64::from(weight) * context.timer_period_ns);
        let stack = (sample.stack_pointer, sample.thread_pointer);
        self.data_objects.stacks.insert(header.tid, stack);
        if header.subject == 0 || frames.is_empty() {
            self.unlisted_ns += weight_ns;
            return;
        }
        context.timed_ns += weight_ns;
        let mut row = MemorySample {
            weight_ns,
            ..context.row(
                Origin::Timer,
                header.time_ns,
                header.tid,
                Some(header.detail),
            )
        };
        let mut instruction = sample.instruction_pointer;
        let registers = sampled_registers(sample);
        let stops = match (context.has_hardware(), context.source.nodes > 1) {
            (true, _) => &[][..],
            (false, false) => &[(SampleSkid::Interrupt, Origin::Timer)],
            (false, true) => &[
                (SampleSkid::Interrupt, Origin::Timer),
                (SampleSkid::Ahead, Origin::Ahead),
            ],
        };
        let decode =
            |&(stop, origin)| Some((operand_at(instruction, stop, code, context)?, origin));
        if let Some(((operand, bias), origin)) = stops.iter().find_map(decode) {
            let address = operand.address(&registers, bias);
            row = with_operand(MemorySample { origin, ..row }, &operand, address);
            instruction = operand.instruction.wrapping_add(bias);
        }
        let is_own = row.address.abs_diff(sample.stack_pointer) < OWN_FRAMES_BYTES;
        let is_stall = row.has_address() && row.origin == Origin::Timer;
        self.candidates.note(&row, is_stall && !is_own);

        let depth = system_frames(&code.space, frames);
        let mut chain = frames[..frames.len().min(depth + 1)].to_vec();
        chain[0] = instruction;
        self.add_row(row, &chain, code, context, out);
    }

    pub fn take_hardware_sample(
        &mut self,
        sample: &HardwareSample,
        code: &mut ProcessCode,
        context: &mut MemoryContext,
        out: &mut RecordWriter,
    ) {
        if sample.instruction >= KERNEL_START {
            return;
        }
        let operand = operand_at(sample.instruction, SampleSkid::Exact, code, context);
        let row = context.hardware_row(sample, operand.as_ref().map(|it| &it.0));
        // Only hardware that cannot see a modified line needs the watchpoints.
        self.candidates.note(&row, row.flags & SNOOPED == 0);
        self.add_row(row, &[sample.instruction], code, context, out);
    }

    pub fn take_hit(
        &mut self,
        hit: &WatchpointHit,
        code: &mut ProcessCode,
        context: &mut MemoryContext,
        out: &mut RecordWriter,
    ) {
        let sample = &hit.sample;
        let Some((operand, bias)) = operand_at(sample.instruction, SampleSkid::Trap, code, context)
        else {
            return;
        };
        let registers = GeneralRegisters {
            general: hit.registers,
            thread_pointer: self.data_objects.stacks.get(&sample.tid).map(|it| it.1),
        };
        let touches_word = |&address: &u64| {
            address < sample.address + WORD_BYTES
                && sample.address < address.saturating_add(operand.width.into())
        };
        // An access of a whole word can be no other; a narrower one could be either half.
        let whole = (u64::from(operand.width) == WORD_BYTES).then_some(sample.address);
        let address = operand
            .address(&registers, bias)
            .filter(touches_word)
            .or(whole);
        let row = context.row(Origin::Watch, sample.time_ns, sample.tid, sample.cpu);
        let row = with_operand(row, &operand, address);
        if row.operation != Operation::Dropped {
            self.add_row(
                row,
                &[operand.instruction.wrapping_add(bias)],
                code,
                context,
                out,
            );
        }
    }

    fn add_row(
        &mut self,
        mut row: MemorySample,
        chain: &[u64],
        code: &mut ProcessCode,
        context: &mut MemoryContext,
        out: &mut RecordWriter,
    ) {
        row.frame = record_chain(chain, code, out);
        if row.has_address() {
            if row.time_ns > self.mapped_ns && !self.data_objects.knows(&row) {
                self.read_mappings(code.pid);
            }
            let (images, variables) = (code.space.loaded(), &mut context.variables);
            if let Some(NewDataObject(mut object, callers)) =
                self.data_objects.identify(&mut row, images, variables)
            {
                let is_code = |name: &str| {
                    code.space
                        .loaded()
                        .iter()
                        .any(|it| it.object.name() == name)
                };
                if !out.files.records_paths
                    && object.kind() == data_object::Kind::Mapping
                    && !is_code(&object.name)
                {
                    object.name = format!("[mapping, {}]", wording::bytes(object.bytes));
                }
                let frame = record_chain(&callers.unwrap_or_default(), code, out);
                out.put(Content::DataObject(DataObject {
                    process: self.process,
                    frame,
                    ..object
                }));
            }
        }
        self.is_numa = context.source.nodes > 1;
        self.rows.push(row);
    }

    fn read_mappings(&mut self, pid: u32) {
        self.mapped_ns = monotonic_ns();
        let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        self.data_objects
            .read_mappings(&String::from_utf8_lossy(&maps));
    }

    /// `stack` is there if the call makes a block.
    pub fn take_allocation(
        &mut self,
        event: &Allocator,
        stack: &[u8],
        space: &AddressSpace,
        walker: &mut StackWalker,
    ) {
        let role = event.role as u16;
        let (mut callers, mut is_internal) = (Callers::default(), false);
        if !matches!(role, role::FREE | role::ALLOCATED) {
            let snapshot = StackSnapshot {
                ip: event.instruction_pointer,
                sp: event.stack_pointer,
                bp: event.frame_pointer,
                stack: &[&[0; RED_ZONE], stack].concat(),
                hijacked: None,
            };
            walker.unwind(space, &snapshot);
            let outer = walker.frames.get(1..).unwrap_or_default();
            let internal = system_frames(space, outer);
            is_internal = internal > 0;
            for (caller, &frame) in callers.iter_mut().zip(&outer[internal..]) {
                *caller = frame;
            }
        }
        self.data_objects.blocks.take(event, callers, is_internal);
        if role >= role::MMAP {
            // Whatever was mapped there has gone.
            Arc::make_mut(&mut self.data_objects.mappings)
                .evict(&(event.result..event.result.saturating_add(event.arguments[1])));
        }
    }

    /// For when events were lost, and any block may have been freed.
    pub fn lose_track(&mut self, time_ns: u64) {
        let blocks = &mut self.data_objects.blocks;
        for table in [&mut blocks.heap, &mut blocks.mapped] {
            table.seen_since_ns = table.seen_since_ns.max(time_ns);
        }
    }

    /// Asks which nodes hold the pages of the latest rows, while they are still there.
    pub fn locate_pages(&mut self, pid: u32) {
        let first = std::mem::replace(&mut self.located, self.rows.len());
        if !self.is_numa {
            return;
        }
        let rows = self.rows[first..].iter_mut().filter(|it| it.has_address());
        let mut rows: Vec<&mut MemorySample> = rows.collect();
        let addresses: Vec<u64> = rows.iter().map(|row| row.address).collect();
        for (row, node) in rows.iter_mut().zip(page_nodes(pid, &addresses)) {
            row.page_node = node.map_or(0, |node| node + 1);
        }
    }

    pub fn end_interval(
        &mut self,
        pid: u32,
        is_alive: impl Fn(u32) -> bool,
        out: &mut RecordWriter,
    ) {
        self.locate_pages(pid);
        self.data_objects.stacks.retain(|&tid, _| is_alive(tid));
        self.located = 0;
        if !self.rows.is_empty() || self.unlisted_ns > 0 {
            out.put(Content::MemorySamples(MemorySamples {
                unlisted_ns: std::mem::take(&mut self.unlisted_ns),
                ..MemorySamples::of(self.process, std::mem::take(&mut self.rows))
            }));
        }
    }
}

/// With the bias of its code.
fn operand_at(
    address: u64,
    stop: SampleSkid,
    code: &ProcessCode,
    context: &mut MemoryContext,
) -> Option<(MemoryOperand, u64)> {
    let loaded = code.space.locate(address)?;
    Some((context.operands.at(loaded, address, stop)?, loaded.bias))
}

/// How many of the innermost frames are the C library's.
fn system_frames(space: &AddressSpace, frames: &[u64]) -> usize {
    let is_system = |&&it: &&u64| space.locate(it).is_some_and(|it| it.object.is_system());
    frames.iter().take_while(is_system).count()
}

/// The innermost address comes first.
fn record_chain(addresses: &[u64], code: &mut ProcessCode, out: &mut RecordWriter) -> u32 {
    let addresses = addresses.iter().rev().filter(|&&address| address != 0);
    addresses.fold(0, |caller, &address| {
        let location = code.location(address, SymbolDetail::Function, out);
        out.frame(Frame {
            caller,
            location,
            ..Frame::default()
        })
    })
}
