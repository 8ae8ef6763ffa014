//! Takes the entries and exits of one process's MPI calls.

use kpx_binary::accessors::value::mask;
use kpx_common::events::{Enter, Exit};
use kpx_records::calls::{Argument, LinkGroup, Operation, ProbeId};
use kpx_records::{Content, mark};

use crate::collect::code::ProcessCode;
use crate::collect::mpi::{CallLog, CallTracker, Invocation};
use crate::collect::thread::WatchedThread;
use crate::collect::time_account::CostSource;
use crate::collect::writer::RecordWriter;
use crate::probes::costs::CallCost;
use crate::runtimes::loaded_library::PredefinedHandles;

#[derive(Default)]
pub struct ProcessCalls {
    /// Its id in the recording.
    process: u32,
    pub tracker: CallTracker,
    has_used_world: bool,
    pub is_finalizing: bool,
    /// How many intervals `MPI_Pcontrol` may end before the governor's next review.
    pub intervals_left: Option<u64>,
    /// By `MPI_Pcontrol`.
    pub is_paused: bool,
    /// In this pause.
    pub has_missed_messages: bool,
    /// The call that its main thread was in when it ended.
    pub last_call: u32,
}

impl ProcessCalls {
    pub fn new(process: u32) -> Self {
        Self {
            process,
            ..Self::default()
        }
    }

    /// Its rank, if this is its first call on `MPI_COMM_WORLD`.
    #[inline]
    pub fn first_world_rank(&mut self, enter: &Enter, code: &ProcessCode) -> Option<u32> {
        let rank = u32::try_from(enter.shape.rank)
            .ok()
            .filter(|_| !self.has_used_world)?;
        let position = ProbeId(enter.header.subject)
            .call()?
            .position(Argument::Comm)?;
        let mpi = code.runtimes.mpi.loaded.as_ref()?;
        let handle = enter.arguments[position] & mask(mpi.layout().handle_bytes);
        self.has_used_world = Some(handle) == mpi.predefined.comm_world;
        self.has_used_world.then_some(rank)
    }

    /// `location` is `None` if MPI made the call for its own ends. Returns the mark that the entry sets, if any.
    #[inline(always)]
    pub fn enter(
        &mut self,
        enter: &Enter,
        location: Option<u32>,
        cost: CallCost,
        thread: &mut WatchedThread,
        code: &ProcessCode,
        out: &mut RecordWriter,
    ) -> Option<mark::Kind> {
        let id = ProbeId(enter.header.subject).call_id()?;
        thread.has_entered_mpi = true;
        thread.timeline.lose_track();
        thread.account.note_running(enter.header.time_ns);
        if thread.open.is_some() {
            self.finish_call(thread, None, code, out);
        }
        let Some(location) = location else {
            thread.account.owe(CostSource::Probe, cost.total_ns());
            return None;
        };
        thread.open = Some(self.tracker.begin(enter, id, location));
        thread.account.enter_call();
        if enter.timed == 0 {
            thread.account.owe(CostSource::Probe, cost.total_ns());
            self.finish_call(thread, None, code, out);
        } else {
            thread.account.owe(CostSource::Probe, cost.inside_ns.into());
        }
        match id.call().operation {
            Operation::Init => Some(mark::Kind::InitEntry),
            Operation::Finalize => {
                self.is_finalizing = true;
                Some(mark::Kind::FinalizeEntry)
            }
            _ => None,
        }
    }

    /// `cost` gives the probes' cost for the entry's `warm_up_ns`. Returns the mark that the exit
    /// sets, if any.
    #[inline(always)]
    pub fn exit(
        &mut self,
        exit: &Exit,
        cost: impl FnOnce(u64) -> CallCost,
        thread: &mut WatchedThread,
        code: &ProcessCode,
        out: &mut RecordWriter,
    ) -> Option<mark::Kind> {
        let open = thread.open.as_ref()?;
        let cost_ns = cost(open.enter.warm_up_ns).outside_ns.into();
        let operation = open.id.call().operation;
        let is_its_exit = open.enter.header.detail == exit.header.detail;
        (thread.account).owe_running(exit.header.time_ns, CostSource::Probe, cost_ns);
        self.finish_call(thread, is_its_exit.then_some(exit), code, out);
        match operation {
            Operation::Init => Some(mark::Kind::InitReturn),
            Operation::Finalize => Some(mark::Kind::FinalizeReturn),
            _ => None,
        }
    }

    /// Ends the thread's open call, with its exit if that was seen.
    pub fn finish_call(
        &mut self,
        thread: &mut WatchedThread,
        exit: Option<&Exit>,
        code: &ProcessCode,
        out: &mut RecordWriter,
    ) {
        let Some(open) = &mut thread.open else {
            return;
        };
        self.tracker.record_time(open, thread.account.leave_call());
        let mpi = code.runtimes.mpi.loaded.as_ref();
        let call = Invocation {
            call: open.id.call(),
            abi: mpi.and_then(|it| it.library.abi),
            predefined: mpi.map_or(&PredefinedHandles::UNKNOWN, |it| &it.predefined),
            enter: &open.enter,
            exit,
            arrays: &thread.arrays,
            volume: open.volume,
        };
        if self.is_paused && !call.call.has_lasting_effect() {
            self.has_missed_messages |= call.call.group() == LinkGroup::PointToPoint;
            (self.tracker).finish(open, &call, &mut CallLog::default(), code);
        } else {
            self.tracker.finish(open, &call, &mut thread.log, code);
        }
        thread.open = None;
        if thread.log.is_full() {
            self.write_log(thread, out);
        }
    }

    pub fn end_thread(
        &mut self,
        thread: &mut WatchedThread,
        tid: u32,
        time_ns: u64,
        code: &ProcessCode,
        out: &mut RecordWriter,
    ) {
        if let Some(open) = &thread.open
            && (tid == code.pid || self.last_call == 0)
        {
            self.last_call = open.id.number();
        }
        self.finish_call(thread, None, code, out);
        self.end_interval(thread, tid, time_ns, code, out);
    }

    /// Writes out the thread's calls and its timeline.
    pub fn end_interval(
        &mut self,
        thread: &mut WatchedThread,
        tid: u32,
        time_ns: u64,
        code: &ProcessCode,
        out: &mut RecordWriter,
    ) {
        if let Some(open) = &mut thread.open {
            self.tracker.record_time(open, thread.account.call_ns());
        }
        self.write_log(thread, out);
        let underway = (thread.open.as_ref()).map(|open| self.tracker.underway(open));
        let calls_mpi =
            thread.has_entered_mpi || tid == code.pid && code.runtimes.mpi.loaded.is_some();
        let timeline = thread
            .timeline
            .take(self.process, thread.row, time_ns, underway);
        if let Some(timeline) = timeline.filter(|_| calls_mpi) {
            out.put(Content::Timeline(timeline));
        }
    }

    fn write_log(&mut self, thread: &mut WatchedThread, out: &mut RecordWriter) {
        self.tracker
            .communicators
            .write(self.process, &mut out.sink);
        if let Some(calls) = thread.log.take(self.process, thread.row) {
            out.put(Content::Calls(calls));
        }
    }
}
