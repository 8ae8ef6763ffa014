//! Books samples, and the stacks of threads that sleep.

use super::Process;
use crate::collect::ledger::{Cpu, Instrument, Wait};
use crate::collect::mpi::OpenCall;
use crate::collect::stacks::Tools;
use crate::collect::unwind::Snapshot;
use crate::probes::calibration::Costs;
use crate::recording::Samples;
use crate::runtimes::calls::FunctionId;
use kpx_common::events::Sample;

/// Past this, the unknown code is generated, and reading the mappings again would not help.
const MOST_REREADS: u32 = 3;

impl Process {
    pub(super) fn sample(
        &mut self,
        sample: &Sample,
        stack: &[u8],
        costs: &Costs,
        tools: &mut Tools,
    ) {
        let Some(thread) = self.threads.get_mut(&sample.header.tid) else {
            return;
        };
        thread.ledger.change(sample.header.time_ns, Cpu::Running);
        thread.ledger.owe(Instrument::Sample, costs.sample_ns);
        let code = &mut self.books.code;
        let hijacked =
            (sample.return_slot != 0).then_some((sample.return_slot, sample.return_address));
        let snapshot = Snapshot {
            ip: sample.instruction_pointer,
            sp: sample.stack_pointer,
            bp: sample.frame_pointer,
            stack,
            hijacked,
        };
        let in_probe = code.space.in_probe_page(snapshot.ip);
        // The kernel maps its pages for probes, unannounced, at the first hit.
        if !in_probe && code.space.locate(snapshot.ip).is_none() && self.rereads < MOST_REREADS {
            self.rereads += u32::from(!std::mem::replace(&mut self.stale, true));
            return;
        }
        let mut frames = std::mem::take(&mut tools.frames);
        let complete = tools.unwinder.unwind(&code.space, &snapshot, &mut frames);
        let mut mpi = code.mpi_call(&frames);

        // A call that was thrown or jumped out of has left the stack.
        let has_left = |open: &OpenCall| {
            snapshot.sp > open.enter.stack_pointer && complete && mpi.is_none() && !in_probe
        };
        if thread.open.as_ref().is_some_and(has_left) && !frames.contains(&sample.return_address) {
            self.books.finish_call(thread, None, tools);
        }
        let inside = thread.open.is_some();
        if let (Some(open), Some(mpi)) = (&thread.open, &mut mpi) {
            mpi.call = Some(open.id);
        }
        // A sample that fell in the trap itself is the tracer's time, which is booked already.
        let is_probed = |function: FunctionId| self.target.settings.gates[function.index()] != 0;
        let in_trap = !inside
            && thread.has_entered_mpi
            && mpi.and_then(|mpi| mpi.leaf).is_some_and(is_probed);
        if !in_probe && !in_trap && !frames.is_empty() {
            let frame = self
                .books
                .code
                .record_stack(&frames, complete, mpi, sample.python, tools);
            let samples = thread.samples.entry(frame).or_insert(Samples {
                frame,
                outside: 0,
                inside: 0,
            });
            *(if inside {
                &mut samples.inside
            } else {
                &mut samples.outside
            }) += 1;
        }
        tools.frames = frames;
    }

    /// A sleeping thread takes no samples, so only its stack can show that it sleeps inside MPI.
    pub fn examine_sleepers(&mut self, tools: &mut Tools) {
        let code = &mut self.books.code;
        for (&tid, thread) in &mut self.threads {
            if code.library.is_none()
                || thread.wait_examined
                || thread.open.is_some()
                || !matches!(thread.ledger.cpu(), Cpu::Blocked(_))
            {
                continue;
            }
            thread.wait_examined = true;
            if tools
                .unwinder
                .unwind_sleeper(&code.space, code.pid as i32, tid as i32, &mut tools.frames)
                .is_some()
                && code
                    .mpi_call(&tools.frames)
                    .is_some_and(|mpi| mpi.call.is_some())
            {
                thread.ledger.correct_wait(Wait::UnprobedMpi);
            }
        }
    }
}
