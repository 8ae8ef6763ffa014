//! Takes one process's events from the scheduler, and gives each wait its stack.

use kpx_common::events::{Blocked, Header, Named, Sample, SystemCall, Wakeup, holder, kind};
use kpx_records::site::GIL;
use kpx_records::{Block, Cause, Content, FileAccess, FileCall, Variable};
use rustc_hash::FxHashMap;

use super::files::FileTracker;
use crate::collect::blocking;
use crate::collect::code::ProcessCode;
use crate::collect::event::decode;
use crate::collect::futexes::{self, Futexes};
use crate::collect::regions::RegionTracker;
use crate::collect::stack_walker::StackWalker;
use crate::collect::thread::{Threads, WatchedThread};
use crate::collect::time_account::{CpuState, WaitKind};
use crate::collect::writer::RecordWriter;
use crate::runtimes::runtime::{Runtime, StackClass};

/// Recursion can make new fingerprints for ever.
const MOST_WAIT_STACKS: usize = 20_000;

/// The latest stack that was taken with a fingerprint.
#[derive(Clone, Copy)]
struct WaitStack {
    frame: u32,
    class: StackClass,
    /// If the thread was in a futex call.
    futex: Cause,
    /// If it was in a page fault.
    fault: Option<FileAccess>,
}

#[derive(Default)]
pub struct SchedulingTracker {
    /// Its id in the recording.
    process: u32,
    pub are_probes_shed: bool,
    /// By fingerprint.
    wait_stacks: FxHashMap<u32, WaitStack>,
    futexes: Futexes,
    has_named_gil: bool,
    pub files: FileTracker,
}

impl SchedulingTracker {
    pub fn new(process: u32) -> Self {
        Self {
            process,
            ..Self::default()
        }
    }

    /// For an exec.
    pub fn clear(&mut self) {
        (self.wait_stacks, self.futexes, self.has_named_gil) = Default::default();
    }

    /// The stack that stands for a fingerprint; 0 for none.
    pub fn frame_of(&self, fingerprint: u32) -> u32 {
        self.wait_stacks.get(&fingerprint).map_or(0, |it| it.frame)
    }

    pub fn take_event(
        &mut self,
        header: &Header,
        bytes: &[u8],
        thread: &mut WatchedThread,
        code: &mut ProcessCode,
        regions: &mut RegionTracker,
        out: &mut RecordWriter,
    ) {
        let (account, time_ns) = (&mut thread.account, header.time_ns);
        match header.kind {
            kind::SWITCH_IN => {
                account.switch_in(time_ns, header.subject == holder::NOBODY);
                thread.off_cpu.switch_in(&decode(bytes), account);
            }
            kind::WAKEUP => {
                account.wake(time_ns);
                let Wakeup { futex, waker, .. } = decode(bytes);
                if futex != 0 {
                    let futex = code.runtimes.python.gil_at(futex).unwrap_or(futex);
                    thread
                        .off_cpu
                        .release(futex, waker as u32, self.frame_of(header.detail));
                }
            }
            kind::PREEMPTED if header.subject == holder::TRACER => {
                account.change(time_ns, CpuState::Displaced)
            }
            kind::PREEMPTED => {
                account.change(time_ns, CpuState::Runnable);
                thread.off_cpu.preempt(&decode::<Named>(bytes));
            }
            kind::BEHIND_TRACER => account.wait_for_tracer(time_ns),
            // The thread may have moved to another CPU meanwhile.
            kind::DISPLACED if account.cpu() == CpuState::Displaced => {
                account.change(time_ns, CpuState::Runnable)
            }
            kind::BLOCKED => {
                let call = decode::<Blocked>(bytes).call;
                let stack = self.wait_stacks.get(&header.detail).copied();
                let (mut block, mut wait) =
                    self.describe_wait(thread, &call, stack, code, regions, out);
                // A thread that is stopped is outside any call too, but a signal would wake it.
                if call.number < 0 && header.subject != 0 {
                    block.access = stack.and_then(|it| it.fault).or(Some(FileAccess {
                        call: FileCall::Fault.into(),
                        not_stored: true,
                        ..FileAccess::default()
                    }));
                    if wait == WaitKind::Sleep && block.access.is_some_and(|it| !it.not_stored) {
                        wait = WaitKind::Io;
                        block.set_cause(Cause::File);
                    }
                }
                thread.begin_wait(time_ns, block, wait);
                thread.unexamined = stack.is_none().then_some(call);
            }
            _ => {}
        }
        thread.timeline.schedule(header, bytes, &thread.account);
    }

    /// For a thread that /proc shows to be blocked.
    pub fn adopt_wait(
        &mut self,
        thread: &mut WatchedThread,
        time_ns: u64,
        call: SystemCall,
        code: &mut ProcessCode,
        regions: &mut RegionTracker,
        out: &mut RecordWriter,
    ) {
        let (block, wait) = self.describe_wait(thread, &call, None, code, regions, out);
        thread.begin_wait(time_ns, block, wait);
        thread.unexamined = Some(call);
    }

    fn describe_wait(
        &mut self,
        thread: &WatchedThread,
        call: &SystemCall,
        stack: Option<WaitStack>,
        code: &mut ProcessCode,
        regions: &mut RegionTracker,
        out: &mut RecordWriter,
    ) -> (Block, WaitKind) {
        let mut block = Block {
            inside: thread.open.is_some(),
            access: self.files.under_way(call),
            ..Block::default()
        };
        let mut cause = blocking::cause_of(call);
        let mut wait = match cause {
            Cause::Futex => WaitKind::Lock,
            Cause::Sleep => WaitKind::Sleep,
            _ => WaitKind::Io,
        };
        if let Some(stack) = stack {
            let team = regions.team(stack.class.region, code, out);
            (block.frame, block.region, block.leads) = (stack.frame, team.region, team.leads);
            if let Some(in_runtime) = stack.class.wait {
                wait = WaitKind::Runtime(in_runtime);
            } else if cause == Cause::Futex {
                cause = futexes::refine(stack.futex, call);
            }
        }
        if cause == Cause::Socket {
            block.object = call.inode;
        } else if let Some(gil) = code
            .runtimes
            .python
            .gil_at(call.arguments[0])
            .filter(|_| wait == WaitKind::Lock)
        {
            (cause, block.object) = (Cause::Mutex, gil);
            if !std::mem::replace(&mut self.has_named_gil, true) {
                out.put(Content::Variable(Variable {
                    process: self.process,
                    address: gil,
                    name: GIL.to_owned(),
                }));
            }
        } else if wait == WaitKind::Lock && cause != Cause::Join && !block.inside {
            block.object = call.arguments[0];
            if let Some(variable) = self
                .futexes
                .variable(&code.space, self.process, block.object)
            {
                out.put(Content::Variable(variable));
            }
        }
        block.set_cause(cause);
        (block, wait)
    }

    pub fn take_wait_stack(
        &mut self,
        sample: &Sample,
        stack: &[u8],
        code: &mut ProcessCode,
        walker: &mut StackWalker,
        out: &mut RecordWriter,
    ) {
        walker.unwind_sample(&code.space, sample, stack);
        if self.wait_stacks.len() >= MOST_WAIT_STACKS {
            self.wait_stacks.clear();
        }
        let mut stack = self.record_wait_stack(walker, &sample.call, &sample.header, code, out);
        stack.fault = (sample.call.number < 0).then(|| self.files.fault(sample, &code.space, out));
        self.wait_stacks.insert(sample.header.detail, stack);
    }

    fn record_wait_stack(
        &mut self,
        stack: &mut StackWalker,
        call: &SystemCall,
        taken: &Header,
        code: &mut ProcessCode,
        out: &mut RecordWriter,
    ) -> WaitStack {
        let class = code.runtimes.classify(&code.space, &stack.frames);
        let mut futex = Cause::Futex;
        if class.leaf.is_none() && blocking::cause_of(call) == Cause::Futex {
            futex = self.futexes.cause(&code.space, &stack.frames, call);
        }
        if class.leaf.is_none() && matches!(blocking::cause_of(call), Cause::Futex | Cause::File) {
            stack.restore_tail_caller(&code.space);
        }
        WaitStack {
            frame: code.record_stack(stack, &class, taken, out),
            class,
            futex,
            fault: None,
        }
    }

    /// What a thread waits for in a system call, with its stack from /proc. `None` if it has woken.
    pub fn sleepers_wait(
        &mut self,
        (tid, thread): (u32, &WatchedThread),
        call: &SystemCall,
        code: &mut ProcessCode,
        regions: &mut RegionTracker,
        walker: &mut StackWalker,
        out: &mut RecordWriter,
    ) -> Option<(Block, WaitKind)> {
        walker
            .unwind_sleeper(&code.space, code.pid, tid)
            .then_some(())?;
        let taken = code.read_sleepers_script(tid, out);
        let stack = self.record_wait_stack(walker, call, &taken, code, out);
        Some(self.describe_wait(thread, call, Some(stack), code, regions, out))
    }

    /// Reads, through /proc, the stacks of up to `most` sleeping threads for which the probes took none.
    pub fn examine_sleepers(
        &mut self,
        most: usize,
        threads: &mut Threads,
        code: &mut ProcessCode,
        regions: &mut RegionTracker,
        walker: &mut StackWalker,
        out: &mut RecordWriter,
    ) {
        let sleepers = (threads.iter_mut())
            .filter(|(_, it)| matches!(it.account.cpu(), CpuState::Blocked(_)))
            .filter_map(|(&tid, it)| Some((tid, it.unexamined.take()?, it)));
        for (tid, call, thread) in sleepers.take(most) {
            let Some((block, wait)) =
                self.sleepers_wait((tid, thread), &call, code, regions, walker, out)
            else {
                continue;
            };
            thread.off_cpu.block = Block {
                access: thread.off_cpu.block.access,
                ..block
            };
            thread.account.correct_wait(wait);
        }
    }
}
