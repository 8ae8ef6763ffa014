//! Takes one process's calls of `MPI_Pcontrol`.

use kpx_common::events::Enter;
use kpx_records::calls::CallId;
use kpx_records::mark::Kind;

use super::WatchedProcess;
use crate::collect::writer::RecordWriter;
use crate::probes::costs::ProbeCosts;

/// What it takes the collector to end an interval and write it. The governor counts that for the call.
pub const INTERVAL_NS: u64 = 30_000;
/// For a rank between two reviews, however many share the budget.
pub const FEWEST_INTERVALS: u64 = 16;
const MENTION: &str = "the program calls MPI_Pcontrol, which is ignored; trace with --pcontrol to record only what it asks for";

/// What to do at a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PcontrolUse {
    Follow,
    Mention,
    Ignore,
}

impl WatchedProcess {
    /// Returns the call's cost, for the governor.
    pub fn take_pcontrol(
        &mut self,
        enter: &Enter,
        usage: &mut PcontrolUse,
        costs: &ProbeCosts,
        out: &mut RecordWriter,
    ) -> Option<u64> {
        let cost = costs.adjusted(self.warm_cost(&enter.header), enter.warm_up_ns);
        let cost_ns = self.owe_probe(&enter.header, cost.total_ns())?;
        let (code, caller) = (&mut self.code, enter.return_address.wrapping_sub(1));
        let has_ended_interval = code.runtimes.mpi.calls_pcontrol(&code.space, caller)
            && self.follow_pcontrol(enter.arguments[0] as i32, enter.header.time_ns, usage, out);
        Some(cost_ns + INTERVAL_NS * u64::from(has_ended_interval))
    }

    /// A recorder's ring holds far more calls than a budget affords. Past its limit, the process is recorded for good.
    pub(super) fn follow_pcontrol_within_limit(
        &mut self,
        level: i32,
        time_ns: u64,
        usage: &mut PcontrolUse,
        out: &mut RecordWriter,
    ) {
        if self.calls.intervals_left != Some(0) && self.follow_pcontrol(level, time_ns, usage, out)
        {
            self.calls.intervals_left = self.calls.intervals_left.map(|it| it - 1);
            if self.calls.intervals_left == Some(0) {
                self.set_paused(false, time_ns, out);
            }
        }
    }

    /// Returns whether the call has ended an interval.
    fn follow_pcontrol(
        &mut self,
        level: i32,
        time_ns: u64,
        usage: &mut PcontrolUse,
        out: &mut RecordWriter,
    ) -> bool {
        // The other levels mean different things to different tools.
        match (*usage, level) {
            (PcontrolUse::Follow, 0 | 1) if self.calls.is_paused != (level == 0) => {
                self.set_paused(level == 0, time_ns, out);
                return true;
            }
            (PcontrolUse::Mention, _) => {
                out.warn(MENTION.to_owned());
                *usage = PcontrolUse::Ignore;
            }
            _ => {}
        }
        false
    }

    pub fn set_paused(&mut self, is_paused: bool, time_ns: u64, out: &mut RecordWriter) {
        self.read_counters(out);
        if std::mem::replace(&mut self.calls.is_paused, is_paused) != is_paused {
            self.mark(
                if is_paused {
                    Kind::Paused
                } else {
                    Kind::Resumed
                },
                time_ns,
                out,
            );
        }
        // A message may have crossed the pause's edge, so the matching has to find its order anew.
        if std::mem::take(&mut self.calls.has_missed_messages)
            && let Some(call) = CallId::of_symbol("MPI_Pcontrol")
            && let Some(thread) = self.threads.get_mut(&self.record.pid)
        {
            thread.log.add_moment(call.number(), time_ns);
        }
    }
}
