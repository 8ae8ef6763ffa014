//! Replays the threads' calls in an order in which every partner comes first.
//!
//! Each thread has a second clock, on which calls take no time but for waiting: the ideal network.
//! The same pass measures each real wait, and has `origins` find where it began.

mod blame;
mod calling_thread;
mod clock;
mod critical_path;
mod dependency;
pub mod event_log;
mod history;
mod origins;
mod path_times;
mod progress;
mod search;
mod site;
mod slice_queue;
mod step;
mod step_builder;
mod step_queue;
mod thread;
mod time_series;

pub use calling_thread::CallingThread;
pub use clock::ObservedSpan;
pub use history::Absences;
pub use origins::{ComparedSamples, DelayOrigins};
pub use path_times::PathTimes;
pub use site::{SiteTimes, WaitCause};
pub use step::{Completions, NO_SPAN, Step, own_ns};
pub use step_builder::{IncomingStep, SMALL_MESSAGE_BYTES};
pub use thread::{ReplayThread, WaitedStep};

use self::critical_path::PathTracer;
use self::dependency::{Dependency, Partner};
use self::event_log::EventLog;
use self::history::PastWait;
use super::coverage::{CoverageGaps, CoverageSpan, ProbeCoverage};
use super::matching::{CallEntry, Instance};
use super::results::WaitKind;

/// The probes cannot resolve a shorter wait.
const SHORTEST_WAIT_NS: u64 = 1_000;
/// Steps that a thread keeps for its messages that are still in flight.
const KEPT_STEPS: usize = 32;

/// Why a thread cannot go on.
enum StopReason {
    For(CallEntry),
    Stalled,
}

#[derive(Clone, Default)]
pub struct Replay {
    pub threads: Vec<ReplayThread>,
    pub spans: Vec<ObservedSpan>,
    /// The matching's, under its numbers; and one of those for each member that is done with it.
    pub instances: Vec<Instance>,
    pub left_instances: Vec<u32>,
    pub origins: DelayOrigins,
    pub call_cost_ns: u64,
    pub clock_error_ns: u64,
    pub path: PathTracer,
    pub event_log: Option<Box<EventLog>>,
    /// If an observer wants them, until it takes them.
    pub waited_steps: Option<Vec<WaitedStep>>,
    round: u64,
}

impl Replay {
    /// For the latest span, or the next.
    pub fn set_span(&mut self, number: u32, span: CoverageSpan) {
        match self.spans.get_mut(number as usize) {
            Some(latest) => latest.to_ns = span.to_ns,
            None => self.spans.push(ObservedSpan {
                from_ns: span.from_ns,
                to_ns: span.to_ns,
                ideal_to_ns: 0,
            }),
        }
    }

    /// Runs, and then forgets what no call that ends after the slice, or is stalled, can need.
    pub fn run_slice(&mut self, end_ns: u64, coverage: &ProbeCoverage) {
        self.run(coverage);
        let reached_ns = self.stalled_ns().min(end_ns);
        for thread in &mut self.threads {
            thread.steps.forget(reached_ns, KEPT_STEPS);
        }
        let (gaps, event_log) = (&coverage.everything, self.event_log.as_deref_mut());
        self.path
            .settle_if_long(&mut self.threads, reached_ns, gaps, event_log);
    }

    /// Goes as far as the match results allow.
    pub fn run(&mut self, coverage: &ProbeCoverage) {
        self.round += 1;
        let mut stack: Vec<(u32, Option<u32>)> = Vec::new();
        for first in 0..self.threads.len() as u32 {
            stack.push((first, None));
            while let Some(&(index, until_step)) = stack.last() {
                self.threads[index as usize].search.is_on_stack = true;
                let stop = self.advance(index, until_step, coverage).err();
                if let Some(StopReason::For(entry)) = stop
                    && self.threads[entry.thread as usize].search.stalled_in != self.round
                {
                    stack.push((entry.thread, Some(entry.step)));
                    continue;
                }
                let thread = &mut self.threads[index as usize];
                thread.search.is_on_stack = false;
                if stop.is_some() {
                    thread.search.stalled_in = self.round;
                }
                stack.pop();
            }
        }
    }

    /// Runs a thread until it has entered a step, or as far as it can.
    fn advance(
        &mut self,
        index: u32,
        until_step: Option<u32>,
        coverage: &ProbeCoverage,
    ) -> Result<(), StopReason> {
        loop {
            let thread = &mut self.threads[index as usize];
            let has_step = thread.go_on(&mut self.spans);
            if until_step.is_some_and(|step| !thread.steps.is_before(step)) {
                return Ok(());
            }
            if !has_step {
                return Err(StopReason::Stalled);
            }
            let step = thread.steps.present();
            let times_ns = [step.start_ns, step.end_ns];
            for _ in 0..step.dependencies {
                let dependency = self.threads[index as usize].steps.next_dependency();
                let is_known =
                    self.follow(index, dependency.ok_or(StopReason::Stalled)?, times_ns)?;
                self.threads[index as usize].steps.pass_dependency(is_known);
            }
            self.leave(index, coverage);
        }
    }

    /// Makes a thread's present step, which has these times, depend on the partners of one of its
    /// operations. Returns whether they are known.
    #[inline(always)]
    fn follow(
        &mut self,
        index: u32,
        dependency: Dependency,
        times_ns: [u64; 2],
    ) -> Result<bool, StopReason> {
        match dependency {
            Dependency::Partner(partner) => {
                self.follow_partner(index, &partner, times_ns)?;
                Ok(true)
            }
            Dependency::Members {
                instance,
                surely,
                kind,
            } => {
                let is_known = self.follow_members(index, (instance, kind), surely, times_ns)?;
                self.left_instances.push(instance);
                Ok(is_known)
            }
            Dependency::Nobody => Ok(true),
            Dependency::Unknown => Ok(false),
        }
    }

    #[inline]
    fn follow_partner(
        &mut self,
        index: u32,
        partner: &Partner,
        times_ns: [u64; 2],
    ) -> Result<(), StopReason> {
        self.depend(
            index,
            (partner.entry, partner.kind),
            partner.binds,
            times_ns,
        )?;
        self.depend_on_return(index, partner, times_ns)?;
        if let Some(event_log) = self.event_log.as_mut().filter(|_| partner.is_paired) {
            event_log.add_message(event_log::Message {
                sender: partner.entry.thread,
                receiver: index,
                sent_ns: partner.entry.time_ns,
                received_ns: times_ns[1],
                posted_ns: (partner.posted.thread == index).then_some(partner.posted.time_ns),
                communicator: partner.communicator,
                tag: partner.tag,
                bytes: partner.bytes,
            });
        }
        Ok(())
    }

    /// Returns whether the last member to come is known.
    fn follow_members(
        &mut self,
        index: u32,
        (instance, kind): (u32, WaitKind),
        surely: bool,
        times_ns @ [start_ns, end_ns]: [u64; 2],
    ) -> Result<bool, StopReason> {
        let (instance, end_ns) = (
            &mut self.instances[instance as usize],
            end_ns + self.clock_error_ns,
        );
        let begun = match instance.entries.last() {
            Some(last) if last.time_ns <= end_ns => instance.entries.len(),
            _ => (instance.entries).partition_point(|it| it.time_ns <= end_ns),
        };
        let Some(&last) = instance.entries[..begun].last() else {
            return Ok(true);
        };
        // A member that is not known may have come later still, unless little time is left.
        if !instance.is_whole && last.time_ns.saturating_sub(start_ns) < end_ns - last.time_ns {
            return Ok(false);
        }
        while surely && instance.reached < begun {
            let member = step_at(&self.threads, instance.entries[instance.reached])?;
            instance.ideal_ns = instance.ideal_ns.max(member.map_or(0, |it| it.ideal_ns));
            instance.reached += 1;
        }
        let ideal_ns = instance.ideal_ns;
        self.depend(index, (last, kind), false, times_ns)?;
        if surely {
            self.threads[index as usize].clock.wait_until(ideal_ns);
        }
        Ok(true)
    }

    /// A partner that does not bind the step counts only if it really was waited for.
    #[inline(always)]
    fn depend(
        &mut self,
        index: u32,
        (entry, kind): (CallEntry, WaitKind),
        binds: bool,
        [start_ns, end_ns]: [u64; 2],
    ) -> Result<(), StopReason> {
        let waited = entry.time_ns > start_ns;
        // On another host's clock, the partner can seem to come after the end.
        if entry.time_ns > end_ns + self.clock_error_ns || !waited && !binds {
            return Ok(());
        }
        let entry = CallEntry {
            time_ns: entry.time_ns.min(end_ns),
            ..entry
        };
        let ideal_ns = step_at(&self.threads, entry)?.map_or(0, |partner| partner.ideal_ns);
        let thread = &mut self.threads[index as usize];
        thread.clock.wait_until(ideal_ns);
        let latest = &mut thread.search.latest[usize::from(kind == WaitKind::LateReceiver)];
        if waited && latest.is_none_or(|(other, _)| other.time_ns < entry.time_ns) {
            *latest = Some((entry, kind));
        }
        Ok(())
    }

    /// The ideal network needs no further call of the partner, so its clock stays as it is.
    #[inline]
    fn depend_on_return(
        &mut self,
        index: u32,
        partner: &Partner,
        times_ns: [u64; 2],
    ) -> Result<(), StopReason> {
        let threads = [index, partner.entry.thread].map(|it| &self.threads[it as usize]);
        if let Some(entry) = progress::awaited_return(threads, partner, times_ns) {
            step_at(&self.threads, entry)?;
            let [.., latest] = &mut self.threads[index as usize].search.latest;
            *latest = (*latest).max(Some((entry, partner.kind)));
        }
        Ok(())
    }

    /// A call waits for data first, then for its receivers, and then for a partner's return to MPI.
    fn leave(&mut self, index: u32, coverage: &ProbeCoverage) {
        let (mut from_ns, mut waited_ns) =
            (self.threads[index as usize].steps.present().start_ns, 0);
        for role in 0..3 {
            let latest = self.threads[index as usize].search.latest[role].take();
            let Some((entry, kind)) = latest
                .filter(|it| it.0.time_ns >= from_ns + SHORTEST_WAIT_NS.max(self.clock_error_ns))
            else {
                continue;
            };
            let partner = self.threads[entry.thread as usize]
                .steps
                .entered(entry.step);
            let peer_inside_ns = partner.map(|it| it.inside_ns);
            let wait = (from_ns, entry, partner.map(|it| it.site));
            let floor_ns = coverage.known_from_ns(from_ns).max(self.path.settled_ns);
            let blame = (self.origins).explain(&self.threads, index, wait, floor_ns);
            let thread = &mut self.threads[index as usize];
            let step = thread.steps.present();
            let time_ns = step.time_in_calls_ns(from_ns, entry.time_ns);
            if let Some(site) = step.is_seen.then_some(step.site as usize) {
                thread.sites[site].add_wait(kind, entry.thread, &blame, time_ns);
            }
            if let Some(event_log) = &mut self.event_log {
                event_log.add_wait(event_log::Wait {
                    thread: index,
                    peer: entry.thread,
                    from_ns,
                    to_ns: entry.time_ns,
                    kind,
                });
            }
            // Whether a message needs another call depends on the network, which a prediction models.
            if let Some(waited) = self.waited_steps.as_mut().filter(|_| role < 2) {
                waited.push(WaitedStep::of(index, thread, [from_ns, entry.time_ns]));
            }
            thread.history.waits.push(PastWait {
                from_ns,
                to_ns: entry.time_ns,
                peer: entry.thread,
                inside_ns: thread.clock.inside_ns,
                peer_inside_ns,
                blame,
            });
            (from_ns, waited_ns) = (entry.time_ns, waited_ns + time_ns);
        }
        self.threads[index as usize].leave(from_ns, waited_ns);
    }

    /// The earliest end of a call that the replay has not got past.
    pub fn stalled_ns(&self) -> u64 {
        let ends = self
            .threads
            .iter()
            .filter_map(|it| it.steps.pending_end_ns());
        ends.min().unwrap_or(u64::MAX)
    }

    pub fn kept_steps(&self) -> usize {
        self.threads.iter().map(|it| it.steps.kept()).sum()
    }

    /// Those that it has not got past.
    pub fn pending_steps(&self) -> usize {
        self.threads.iter().map(|it| it.steps.pending()).sum()
    }

    /// Ends the threads, each at its time, and the critical path with the last of them.
    pub fn finish(&mut self, until_ns: impl Fn(&ReplayThread) -> u64, gaps: &CoverageGaps) {
        for thread in &mut self.threads {
            thread.clock.leave_span(until_ns(thread), &mut self.spans);
        }
        let last = critical_path::last_thread(&self.threads, |it| (until_ns(it), it.clock.end_ns));
        let last_ns = last.map_or(0, |last| until_ns(&self.threads[last]));
        let event_log = self.event_log.as_deref_mut();
        self.path
            .settle(&mut self.threads, last, last_ns, gaps, event_log);
    }
}

/// The step at an entry, once the replay has come to it; `None` if it is no longer kept.
#[inline]
fn step_at(threads: &[ReplayThread], entry: CallEntry) -> Result<Option<&Step>, StopReason> {
    let thread = &threads[entry.thread as usize];
    // Calls that wait for each other in a circle are not those of a real run.
    if thread.steps.is_before(entry.step) && !thread.search.is_on_stack {
        return Err(StopReason::For(entry));
    }
    Ok(thread.steps.entered(entry.step))
}
