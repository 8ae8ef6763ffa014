//! Replays the threads' calls in an order in which every partner comes first.
//!
//! Each thread has a second clock, on which calls take no time but for waiting: the ideal network.
//! The same pass measures each real wait, and has `blame` find where it began.

mod blame;
mod critical_path;
mod thread;
mod track;

pub use blame::{Doing, Origin, Origins};
pub use critical_path::PathTimes;
pub use thread::{Cause, Needed, SMALL_MESSAGE_BYTES, SiteTimes, Thread};

use self::thread::{Gathered, Step};
use super::matching::{
    Collectives, Dependence, Lanes, NO_OPERATION, Operations, Point, Side, Verdict,
};
use super::results::WaitKind;
use super::sight::Gaps;

/// The probes cannot resolve a shorter wait.
const SHORTEST_WAIT_NS: u64 = 1_000;
/// Steps that a thread keeps for its messages that are still in flight.
const KEPT_STEPS: usize = 64;

/// A stretch in which all calls were seen.
#[derive(Clone, Copy)]
pub struct Span {
    pub from_ns: u64,
    pub to_ns: u64,
    /// When its last thread would be done on the ideal network.
    pub ideal_to_ns: u64,
}

pub struct Matches<'a> {
    pub operations: &'a mut Operations,
    pub lanes: &'a Lanes,
    pub collectives: &'a mut Collectives,
    /// A step that ended before this goes on without the verdicts that it lacks.
    pub overdue_ns: u64,
}

/// Why a thread cannot go on.
enum Halt {
    For(Point),
    Stalled,
}

#[derive(Clone, Default)]
pub struct Replay {
    pub threads: Vec<Thread>,
    pub spans: Vec<Span>,
    pub origins: Origins,
    pub call_cost_ns: u64,
    /// The critical path is known up to here, and what came before is forgotten.
    pub settled_ns: u64,
    round: u64,
}

impl Replay {
    /// Goes as far as the verdicts allow.
    pub fn run(&mut self, matches: &mut Matches) {
        self.round += 1;
        let mut stack: Vec<(u32, Option<u32>)> = Vec::new();
        for first in 0..self.threads.len() as u32 {
            stack.push((first, None));
            while let Some(&(index, until_step)) = stack.last() {
                self.threads[index as usize].is_on_stack = true;
                let halt = self.advance(index, until_step, matches).err();
                if let Some(Halt::For(entry)) = halt
                    && self.threads[entry.thread as usize].stalled_in != self.round
                {
                    stack.push((entry.thread, Some(entry.step)));
                    continue;
                }
                let thread = &mut self.threads[index as usize];
                thread.is_on_stack = false;
                if halt.is_some() {
                    thread.stalled_in = self.round;
                }
                stack.pop();
            }
        }
    }

    fn advance(
        &mut self,
        index: u32,
        until_step: Option<u32>,
        matches: &mut Matches,
    ) -> Result<(), Halt> {
        loop {
            let thread = &mut self.threads[index as usize];
            let (number, step) = thread.enter(&mut self.spans).ok_or(Halt::Stalled)?;
            if until_step == Some(number) {
                return Ok(());
            }
            while let id = self.threads[index as usize].gathered.remaining
                && id != NO_OPERATION
            {
                let mut gathered = self.threads[index as usize].gathered;
                let operation = &matches.operations[id];
                let (next, verdict, side) = (operation.next, operation.verdict, operation.side);
                self.gather((verdict, side), &step, &mut gathered, matches)?;
                matches.operations.release(id);
                gathered.remaining = next;
                self.threads[index as usize].gathered = gathered;
            }
            self.leave(index, &step);
        }
    }

    /// The step at an entry, once the replay has come to it; `None` if it is no longer kept.
    fn step_at(&self, entry: Point) -> Result<Option<&Step>, Halt> {
        let thread = &self.threads[entry.thread as usize];
        // Calls that wait for each other in a circle are not those of a real run.
        if thread.is_before(entry.step) && !thread.is_on_stack {
            return Err(Halt::For(entry));
        }
        Ok(thread.entered_step(entry.step))
    }

    fn gather(
        &self,
        (verdict, side): (Verdict, Side),
        step: &Step,
        gathered: &mut Gathered,
        matches: &mut Matches,
    ) -> Result<(), Halt> {
        match (verdict, side) {
            (Verdict::Clear, _) => {}
            (Verdict::Queued(lane), _) if matches.lanes.is_clear(lane, step.end_ns) => {}
            (Verdict::Pending | Verdict::Queued(_), _) if step.end_ns >= matches.overdue_ns => {
                return Err(Halt::Stalled);
            }
            (Verdict::Partner { entry, kind, binds }, _) => {
                self.depend(entry, kind, binds, step, gathered)?;
            }
            (Verdict::Members(index), Side::Collective(Dependence::Everyone { surely, kind })) => {
                let instance = matches.collectives.instance(index);
                let begun = (instance.entries).partition_point(|it| it.time_ns <= step.end_ns);
                let Some(&last) = instance.entries[..begun].last() else {
                    return Ok(());
                };
                // A member that is not known may have come later still, unless little time is left.
                let waited_ns = last.time_ns.saturating_sub(step.start_ns);
                if !instance.is_whole && waited_ns < step.end_ns - last.time_ns {
                    gathered.is_unknown = true;
                    return Ok(());
                }
                while surely && instance.reached < begun {
                    let member = self.step_at(instance.entries[instance.reached])?;
                    instance.ideal_ns = instance.ideal_ns.max(member.map_or(0, |it| it.ideal_ns));
                    instance.reached += 1;
                }
                self.depend(last, kind, false, step, gathered)?;
                if surely {
                    gathered.ideal_ns = gathered.ideal_ns.max(instance.ideal_ns);
                }
            }
            _ => gathered.is_unknown = true,
        }
        Ok(())
    }

    fn depend(
        &self,
        entry: Point,
        kind: WaitKind,
        binds: bool,
        step: &Step,
        gathered: &mut Gathered,
    ) -> Result<(), Halt> {
        let waited = entry.time_ns > step.start_ns;
        if entry.time_ns > step.end_ns || !waited && !binds {
            return Ok(());
        }
        let partner = self.step_at(entry)?;
        gathered.ideal_ns = gathered.ideal_ns.max(partner.map_or(0, |it| it.ideal_ns));
        let latest = &mut gathered.latest[usize::from(kind == WaitKind::LateReceiver)];
        if waited && latest.is_none_or(|(other, _)| other.time_ns < entry.time_ns) {
            *latest = Some((entry, kind));
        }
        Ok(())
    }

    /// A call that both receives and sends waits for data first, and for its receivers only beyond that.
    fn leave(&mut self, index: u32, step: &Step) {
        let gathered = self.threads[index as usize].gathered;
        let (mut from_ns, mut waited_ns) = (step.start_ns, 0);
        for (entry, kind) in gathered.latest.into_iter().flatten() {
            if entry.time_ns < from_ns + SHORTEST_WAIT_NS {
                continue;
            }
            let time_ns = step.time_in_calls_ns(from_ns, entry.time_ns);
            let blame =
                (self.origins).explain(&self.threads, index, (from_ns, entry), self.settled_ns);
            let partner = self.threads[entry.thread as usize].entered_step(entry.step);
            let partner_inside_ns = partner.map(|it| it.inside_ns);
            let thread = &mut self.threads[index as usize];
            thread.note_wait((from_ns, entry), partner_inside_ns, blame);
            if step.is_seen {
                thread.sites[step.site as usize].add_wait(kind, entry.thread, blame, time_ns);
            }
            (from_ns, waited_ns) = (entry.time_ns, waited_ns + time_ns);
        }
        self.threads[index as usize].leave(step, from_ns, waited_ns, self.call_cost_ns);
    }

    /// The earliest end of a call that the replay has not got past.
    pub fn stalled_ns(&self) -> u64 {
        let ends = self.threads.iter().filter_map(Thread::pending_end_ns);
        ends.min().unwrap_or(u64::MAX)
    }

    pub fn kept_steps(&self) -> usize {
        self.threads.iter().map(Thread::kept_steps).sum()
    }

    /// Forgets what no call that ends after `now_ns`, or is stalled, can need.
    pub fn forget(&mut self, now_ns: u64, gaps: &Gaps) {
        let reached_ns = self.stalled_ns().min(now_ns);
        for thread in &mut self.threads {
            thread.forget_steps(reached_ns, KEPT_STEPS);
        }
        self.settle_path_if_long(reached_ns, gaps);
    }
}
