//! Finds whom a one-sided call has waited for, where the target makes no call of its own.
//!
//! No order ties these calls together, so their times have to tell.
//!
//! ```text
//! rank 0  |Lock|update      |Unlock|
//! rank 1     |Lock ···········|         waits for rank 0's update
//!
//! rank 0  |solve            |Barrier|
//! rank 1     |Flush ··········|         waits for rank 0's solve
//! ```

use rustc_hash::FxHashMap;

use super::context::MatchContext;
use super::operations::{
    CallEntry, MatchResult, NEVER, Operation, OperationId, Operations, UNDER_WAY,
};
use crate::waits::communicator::CommunicatorId;
use crate::waits::directory::ProcessIndex;
use crate::waits::results::WaitKind;

/// Of a window, for the calls that are still under way; and those that one call looks at.
const KEPT_RELEASES: usize = 4096;
const MOST_LOOKED_BACK: usize = 256;
const MOST_WINDOWS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Lock {
    pub holder: ProcessIndex,
    /// `None` for every rank of the window.
    pub target: Option<ProcessIndex>,
    pub is_exclusive: bool,
    pub asked_ns: u64,
}

#[derive(Clone, Copy)]
pub struct Release {
    pub lock: Lock,
    pub entry: CallEntry,
    pub end_ns: u64,
}

#[derive(Clone, Copy)]
pub struct TargetNeed {
    pub operation: OperationId,
    pub window: CommunicatorId,
    pub target: Option<ProcessIndex>,
    /// A library may put off taking it until any later call.
    pub lock: Option<Lock>,
}

#[derive(Clone, Default)]
pub struct Targets {
    needs: Vec<TargetNeed>,
    releases: FxHashMap<CommunicatorId, Vec<Release>>,
}

impl Lock {
    fn excludes(self, other: Self) -> bool {
        let is_on_one_target = self
            .target
            .zip(other.target)
            .is_none_or(|(own, other)| own == other);
        self.holder != other.holder && is_on_one_target && (self.is_exclusive || other.is_exclusive)
    }
}

impl Targets {
    pub fn need(&mut self, need: TargetNeed) {
        self.needs.push(need);
    }

    pub fn release(&mut self, window: CommunicatorId, release: Release) {
        self.releases.entry(window).or_default().push(release);
    }

    /// `latest_step` gives that of a process's first thread.
    pub fn advance(
        &mut self,
        context: &MatchContext,
        latest_step: impl Fn(ProcessIndex) -> Option<CallEntry>,
        operations: &mut Operations,
    ) {
        if !self.needs.is_empty() {
            (self.releases.values_mut()).for_each(|it| it.sort_by_key(|it| it.entry.time_ns));
        }
        self.needs.retain(|need| {
            let operation = &mut operations[need.operation];
            let is_due = context.is_last || operation.end_ns < context.overdue_ns;
            let result = match operation.end_ns {
                NEVER => Some(MatchResult::Unknown),
                end_ns if end_ns == UNDER_WAY || end_ns >= context.now_ns => None,
                _ => (self.releases.get(&need.window))
                    .and_then(|releases| awaited_release(need.lock?, operation, releases))
                    .or_else(|| awaited_target(need.target, operation, context, &latest_step)),
            };
            let result = result.or(is_due.then_some(MatchResult::Unknown));
            result
                .map(|it| operations.decide(need.operation, it))
                .is_none()
        });
        if self.releases.len() > MOST_WINDOWS {
            self.releases.clear();
        }
        for releases in self
            .releases
            .values_mut()
            .filter(|it| it.len() > 2 * KEPT_RELEASES)
        {
            releases.sort_by_key(|it| it.entry.time_ns);
            releases.drain(..releases.len() - KEPT_RELEASES);
        }
    }
}

/// The last one during the call, by a rank that had asked first or was done first.
fn awaited_release(lock: Lock, call: &Operation, releases: &[Release]) -> Option<MatchResult> {
    let begun = releases.partition_point(|it| it.entry.time_ns <= call.end_ns);
    let latest_first = releases[..begun].iter().rev().take(MOST_LOOKED_BACK);
    let mut during = latest_first.take_while(|it| it.entry.time_ns > call.blocked_ns);
    let release = during.find(|it| {
        it.lock.excludes(lock) && (it.lock.asked_ns <= lock.asked_ns || it.end_ns <= call.end_ns)
    })?;
    Some(MatchResult::Partner {
        entry: release.entry,
        kind: WaitKind::LateUnlock,
        binds: false,
    })
}

/// Leaves it to the replay to look for the target's return to MPI. `None` while that call has yet to end.
fn awaited_target(
    target: Option<ProcessIndex>,
    call: &mut Operation,
    context: &MatchContext,
    latest_step: impl Fn(ProcessIndex) -> Option<CallEntry>,
) -> Option<MatchResult> {
    let unfinished = target
        .iter()
        .flat_map(|&it| &context.processes[it as usize].unfinished);
    let inside_ns = unfinished.map(|it| it.start_ns).min().unwrap_or(u64::MAX);
    match target
        .and_then(latest_step)
        .filter(|_| inside_ns > call.blocked_ns)
    {
        None => Some(MatchResult::Clear),
        Some(_) if inside_ns <= call.end_ns => None,
        Some(entry) => {
            call.partner_end_ns = NEVER;
            Some(MatchResult::Partner {
                entry,
                kind: WaitKind::LateTarget,
                binds: false,
            })
        }
    }
}
