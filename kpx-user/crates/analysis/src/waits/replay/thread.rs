//! One thread in the replay.

use super::clock::{ObservedSpan, ReplayClock};
use super::history::ThreadHistory;
use super::path_times::PathTimes;
use super::site::SiteTimes;
use super::step::own_ns;
use super::step_queue::StepQueue;
use crate::waits::call_cursor::CallRow;
use crate::waits::directory::ProcessIndex;
use crate::waits::matching::CallEntry;
use crate::waits::results::WaitKind;

/// Where the replay's search through the partners stands with a thread.
#[derive(Clone, Default)]
pub struct PartnerSearch {
    /// The last partners of the present step to arrive: of those that it needs data from, of its
    /// receivers, and of those that had to call MPI again.
    pub latest: [Option<(CallEntry, WaitKind)>; 3],
    pub is_on_stack: bool,
    /// The last round in which it could not go on.
    pub stalled_in: u64,
}

#[derive(Clone, Default)]
pub struct ReplayThread {
    pub process: ProcessIndex,
    /// The start of the call that it is in at the end of the records.
    pub unfinished_ns: Option<u64>,
    half_call_cost_ns: u64,
    pub steps: StepQueue,
    pub clock: ReplayClock,
    pub search: PartnerSearch,
    pub history: ThreadHistory,
    pub calls: u64,
    pub sites: Vec<SiteTimes>,
    pub path: Box<PathTimes>,
}

/// A wait within a step, by what the thread did meanwhile.
#[derive(Clone, Copy)]
pub struct WaitedStep {
    pub thread: u32,
    pub step: u32,
    pub preempted_ns: u64,
    pub spun_ns: u64,
}

impl WaitedStep {
    /// Of the thread's present step.
    pub fn of(index: u32, thread: &ReplayThread, [from_ns, to_ns]: [u64; 2]) -> Self {
        let [_, preempted_ns, traced_ns] = thread.history.absences.times_ns(from_ns, to_ns);
        Self {
            thread: index,
            step: thread.steps.present_number(),
            preempted_ns,
            spun_ns: (to_ns - from_ns).saturating_sub(preempted_ns + traced_ns),
        }
    }
}

impl ReplayThread {
    pub fn new(process: ProcessIndex, half_call_cost_ns: u64) -> Self {
        Self {
            process,
            half_call_cost_ns,
            ..Self::default()
        }
    }

    /// The place in `sites` of a call that is no step, once all the steps are in.
    pub fn site_of(&mut self, row: &CallRow) -> u32 {
        let is_it = |it: &SiteTimes| (it.call, it.location) == (row.call, row.location);
        let site = self.sites.iter().position(is_it).unwrap_or_else(|| {
            self.sites.push(SiteTimes::new(row.call, row.location));
            self.sites.len() - 1
        });
        site as u32
    }

    /// Passes the steps that depend on nothing. Returns whether it has come to one that does.
    #[inline]
    pub fn go_on(&mut self, spans: &mut [ObservedSpan]) -> bool {
        while let Some(step) = self.steps.enter() {
            self.clock.enter(step, spans);
            if step.dependencies == 0 {
                let start_ns = step.start_ns;
                self.leave(start_ns, 0);
            }
        }
        self.steps.has_entered()
    }

    /// Records the present step, which waited until a time, and so long inside its calls.
    #[inline]
    pub fn leave(&mut self, waited_until_ns: u64, waited_ns: u64) {
        let step = self.steps.leave();
        // After a wait come the rest of the partner's entry probe and the start of the own exit's.
        let cost_ns = self.half_call_cost_ns << u32::from(waited_ns > 0);
        self.clock.inside_ns += own_ns(step.end_ns - waited_until_ns, cost_ns);
        self.clock.end_ns = step.end_ns;
        if step.is_seen {
            self.sites[step.site as usize].add_step(step, waited_ns, cost_ns);
        }
    }

    pub fn forget_history(&mut self, until_ns: u64) {
        if let Some(last) = self.history.forget_until(until_ns) {
            self.path.anchor = (last.to_ns, last.inside_ns);
        }
    }
}
