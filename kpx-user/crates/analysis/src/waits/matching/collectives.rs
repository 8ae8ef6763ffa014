//! Groups the members' collective calls, which every member of a communicator makes in one order.
//!
//! After a gap each member is aligned with one that is in step. An instance can lack members: those
//! that are not traced, and those that could not be aligned.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::alignment::{self, MayBlock, OpTiming, Sequence};
use super::context::MatchContext;
use super::counts::MatchCounts;
use super::operations::{
    CallEntry, Dependence, MatchResult, Operation, OperationId, Operations, Side,
};
use crate::waits::communicator::CommunicatorId;
use crate::waits::directory::ProcessIndex;
use crate::waits::results::WaitKind;

/// How many calls of a member are kept in the hope that all are aligned, and how many in flight.
const MOST_UNALIGNED: usize = 256;
const MOST_IN_FLIGHT: usize = 1 << 18;
const FEWEST_SWEPT: usize = 1 << 10;

/// A member's place in a communicator.
#[derive(Clone, Copy)]
pub struct MemberSlot {
    pub communicator: CommunicatorId,
    pub is_world: bool,
    /// Of a persistent request, whose starts are seen when messages are.
    pub is_started: bool,
    pub process: ProcessIndex,
    /// The group of an intercommunicator, and the rank.
    pub place: (bool, u32),
    pub members: u32,
}

/// One collective call of a communicator.
#[derive(Clone, Default)]
pub struct Instance {
    /// In the order of time.
    pub entries: Vec<CallEntry>,
    pub is_whole: bool,
    /// How many entries the replay has reached, and the latest of them on the ideal network.
    pub reached: usize,
    pub ideal_ns: u64,
}

#[derive(Clone, Default)]
struct GroupMember {
    process: ProcessIndex,
    calls: VecDeque<OperationId>,
    /// `Some` while it is in step, with whether that is inferred.
    in_step: Option<bool>,
    /// The next so many instances lack it, as they came before its first call that was seen.
    absences: usize,
    tried: usize,
}

#[derive(Clone, Default)]
struct CommunicatorGroup {
    members: BTreeMap<(bool, u32), GroupMember>,
    size: u32,
    traced: u32,
    is_world: bool,
    is_started: bool,
    /// Whether any call has been matched or dropped.
    has_moved: bool,
    is_active: bool,
}

#[derive(Clone, Default)]
pub struct Collectives {
    groups: FxHashMap<CommunicatorId, CommunicatorGroup>,
    active: Vec<CommunicatorId>,
    instances: Instances,
    sweep_at: usize,
    pub counts: MatchCounts,
}

#[derive(Clone, Default)]
struct Instances {
    slots: Vec<Instance>,
    /// By slot.
    users: Vec<usize>,
    free: Vec<u32>,
    /// Those in use that the replay has yet to get.
    new: Vec<u32>,
}

impl Collectives {
    /// `traced` counts the members that are.
    pub fn enter(
        &mut self,
        slot: MemberSlot,
        id: OperationId,
        traced: impl FnOnce() -> u32,
        operations: &mut Operations,
    ) {
        let group = (self.groups.entry(slot.communicator)).or_insert_with(|| CommunicatorGroup {
            size: slot.members,
            traced: traced(),
            is_world: slot.is_world,
            is_started: slot.is_started,
            ..CommunicatorGroup::default()
        });
        let member = group
            .members
            .entry(slot.place)
            .or_insert_with(|| GroupMember {
                process: slot.process,
                in_step: (operations[id].follows_no_gap && !group.has_moved).then_some(false),
                ..GroupMember::default()
            });
        member.calls.push_back(id);
        // Another communicator has taken the identity.
        if std::mem::replace(&mut member.process, slot.process) != slot.process {
            group.lose(u64::MAX, operations);
        }
        if !std::mem::replace(&mut group.is_active, true) {
            self.active.push(slot.communicator);
        }
    }

    /// Moves the new instances to the same places in the replay's list.
    pub fn hand_over(&mut self, replayed: &mut Vec<Instance>) {
        replayed.resize_with(self.instances.slots.len(), Instance::default);
        for index in self.instances.new.drain(..).map(|it| it as usize) {
            std::mem::swap(&mut self.instances.slots[index], &mut replayed[index]);
        }
    }

    pub fn advance(
        &mut self,
        context: &MatchContext,
        ends_messages: bool,
        operations: &mut Operations,
    ) {
        let is_last = |group: &CommunicatorGroup| {
            if group.is_started {
                ends_messages
            } else {
                context.is_last
            }
        };
        for index in operations.left_instances.drain(..) {
            let users = &mut self.instances.users[index as usize];
            *users -= 1;
            (self.instances.free).extend((*users == 0).then_some(index));
        }
        self.apply_uncertain_spans(context, operations);
        self.active.retain(|&identity| {
            let Some(group) = self.groups.get_mut(&identity) else {
                return false;
            };
            let context = &MatchContext {
                is_last: is_last(group),
                ..*context
            };
            group.align(identity, context, operations);
            group.emit_all(context, &mut self.instances, operations, &mut self.counts);
            if context.is_last || group.longest_queue() > MOST_IN_FLIGHT {
                group.lose(u64::MAX, operations);
            }
            group.is_active = group.longest_queue() > 0;
            group.is_active
        });
        if context.is_last || ends_messages {
            self.groups.retain(|_, it| !is_last(it));
        } else if self.groups.len() > self.sweep_at.max(FEWEST_SWEPT) {
            (self.groups).retain(|_, it| it.is_active || it.is_world || !it.is_all_in_step());
            self.sweep_at = self.groups.len() + FEWEST_SWEPT;
        }
    }

    /// A call on a communicator that is not known may have belonged to any but the world.
    fn apply_uncertain_spans(&mut self, context: &MatchContext, operations: &mut Operations) {
        let uncertain_until_ns = |process: ProcessIndex| {
            let uncertain_spans = context.processes[process as usize].uncertain_spans.iter();
            let uncertain_spans =
                uncertain_spans.filter(|span| span.affected.has_other_collectives());
            uncertain_spans.map(|span| span.to_ns).max()
        };
        if (0..context.processes.len() as u32).all(|process| uncertain_until_ns(process).is_none())
        {
            return;
        }
        for group in self.groups.values_mut().filter(|group| !group.is_world) {
            let uncertain_spans = group
                .members
                .values()
                .filter_map(|it| uncertain_until_ns(it.process));
            if let Some(until_ns) = uncertain_spans.max() {
                group.lose(until_ns + 1, operations);
            }
        }
    }
}

impl CommunicatorGroup {
    fn longest_queue(&self) -> usize {
        let lengths = self.members.values().map(|member| member.calls.len());
        lengths.max().unwrap_or(0)
    }

    fn in_step(&self) -> impl Iterator<Item = (&(bool, u32), &GroupMember)> {
        self.members.iter().filter(|(_, it)| it.in_step.is_some())
    }

    fn is_all_in_step(&self) -> bool {
        self.in_step().count() >= self.members.len().max(self.traced as usize)
    }

    /// Forgets the alignment, and the calls that began before a time.
    fn lose(&mut self, until_ns: u64, operations: &mut Operations) {
        self.has_moved = true;
        for member in self.members.values_mut() {
            (member.in_step, member.absences, member.tried) = (None, 0, 0);
            member.drop_while(operations, |call, _| call.posted.time_ns < until_ns);
        }
    }

    /// The member to align the others with: a root if possible, as all exchange data with it.
    fn pivot(&self, operations: &Operations) -> Option<(bool, u32)> {
        let is_anyone_in_step = self.in_step().next().is_some();
        let candidates = self.members.iter().filter(|(_, member)| {
            !member.calls.is_empty() && (member.in_step.is_some() || !is_anyone_in_step)
        });
        let is_root = |rank: u32, member: &GroupMember| operations[member.calls[0]].source == rank;
        let best = candidates.min_by_key(|(place, member)| !is_root(place.1, member));
        best.map(|(&place, _)| place)
    }

    fn align(
        &mut self,
        identity: CommunicatorId,
        context: &MatchContext,
        operations: &mut Operations,
    ) {
        if self.members.values().all(|member| member.in_step.is_some()) {
            return;
        }
        // A pivot that nobody follows is in step with nothing.
        if self.in_step().count() == 1 {
            (self.members.values_mut()).for_each(|it| (it.in_step, it.absences) = (None, 0));
        }
        let Some((place, pivot)) =
            (self.pivot(operations)).and_then(|place| Some((place, self.members.get_mut(&place)?)))
        else {
            return;
        };
        let is_pivot_inferred = *pivot.in_step.get_or_insert(false);
        let pivot = pivot.clone();
        for (&(_, rank), member) in &mut self.members {
            let calls = member.calls.len() + pivot.calls.len();
            let is_due = calls > member.tried + member.tried / 2
                || context.is_last
                || context.overdue_ns > 0
                || calls > MOST_UNALIGNED;
            if member.in_step.is_some() || member.calls.is_empty() || !is_due {
                continue;
            }
            member.tried = calls;
            let left = pivot.sequence(rank, identity, context, operations);
            let right = member.sequence(place.1, identity, context, operations);
            let Some(found) = alignment::align(&left, &right, context.preempted_ns) else {
                continue;
            };
            let offset = found.offset + pivot.absences as isize;
            let kept = (member.calls.len()).saturating_sub((-offset).max(0) as usize);
            member.drop_while(operations, |_, left| left > kept);
            member.absences = offset.max(0) as usize;
            member.in_step = Some(found.is_inferred || is_pivot_inferred);
        }
        // A member that joins later cannot count from the communicator's making.
        self.has_moved = true;
    }

    fn emit_all(
        &mut self,
        context: &MatchContext,
        instances: &mut Instances,
        operations: &mut Operations,
        counts: &mut MatchCounts,
    ) {
        let is_complete = self.is_all_in_step();
        let is_urgent = |call: &Operation, left: usize| {
            context.is_last || call.posted.time_ns < context.overdue_ns || left > MOST_UNALIGNED
        };
        let mut heads = Vec::new();
        loop {
            heads.clear();
            let mut is_due = is_complete;
            for (place, member) in self.in_step().filter(|(_, it)| it.absences == 0) {
                let Some(&head) = member.calls.front() else {
                    heads.clear();
                    break;
                };
                is_due = is_due || is_urgent(&operations[head], member.calls.len());
                heads.push((place.1, head));
            }
            if heads.is_empty() || !is_due {
                break;
            }
            if !is_consistent(&heads, operations) {
                counts.contradictions += 1;
                let first_ns = heads.iter().map(|it| operations[it.1].posted.time_ns).min();
                self.lose(first_ns.unwrap_or(0) + 1, operations);
                break;
            }
            let mut is_inferred = false;
            for member in self.members.values_mut().filter(|it| it.in_step.is_some()) {
                is_inferred |= member.in_step == Some(true);
                match member.absences {
                    0 => drop(member.calls.pop_front()),
                    _ => member.absences -= 1,
                }
            }
            let is_whole = heads.len() == self.size as usize;
            if heads.len() > 1 || is_whole {
                counts.add_matched(heads.len() as u64, is_inferred);
            }
            instances.emit(&heads, is_whole, operations);
            self.has_moved = true;
        }
        for member in self.members.values_mut().filter(|it| it.in_step.is_none()) {
            member.drop_while(operations, is_urgent);
        }
    }
}

impl GroupMember {
    /// `is_dropped` is also told how many calls are left.
    fn drop_while(
        &mut self,
        operations: &mut Operations,
        is_dropped: impl Fn(&Operation, usize) -> bool,
    ) {
        while let Some(&id) = self.calls.front()
            && is_dropped(&operations[id], self.calls.len())
        {
            let result = match dependence(&operations[id]) {
                Dependence::Nobody => MatchResult::Clear,
                _ => MatchResult::Unknown,
            };
            operations.decide(id, result);
            self.calls.pop_front();
        }
    }

    /// Its calls, as far as they depend on the member with rank `other`.
    fn sequence(
        &self,
        other: u32,
        identity: CommunicatorId,
        context: &MatchContext,
        operations: &Operations,
    ) -> Sequence {
        let timing_of = |&id: &OperationId| {
            let call = &operations[id];
            OpTiming {
                may_block: match dependence(call) {
                    Dependence::Everyone { surely: true, .. } => MayBlock::Surely,
                    Dependence::Root if call.source == other => MayBlock::Surely,
                    Dependence::Everyone {
                        kind: WaitKind::WaitAtCollective,
                        ..
                    } => MayBlock::Likely,
                    _ => MayBlock::No,
                },
                signature: [signature(call); 2],
                ..super::backlog::timing(call)
            }
        };
        let process = &context.processes[self.process as usize];
        Sequence {
            timings: self.calls.iter().map(timing_of).collect(),
            known_ns: process.collectives_known_ns(identity, context.now_ns),
        }
    }
}

fn dependence(call: &Operation) -> Dependence {
    match call.side {
        Side::Collective(dependence) => dependence,
        _ => Dependence::Unknown,
    }
}

fn signature(call: &Operation) -> u64 {
    u64::from(call.tag as u32) << 32 | u64::from(call.source)
}

fn root_entry(calls: &[(u32, OperationId)], operations: &Operations) -> Option<CallEntry> {
    let root = calls
        .iter()
        .find(|&&(rank, id)| operations[id].source == rank)?;
    Some(operations[root.1].posted)
}

/// Whether the members' calls can be one collective.
fn is_consistent(calls: &[(u32, OperationId)], operations: &Operations) -> bool {
    let all = || calls.iter().map(|&(_, id)| &operations[id]);
    let last_ns = all().map(|call| call.posted.time_ns).max().unwrap_or(0);
    let root_ns = root_entry(calls, operations).map_or(0, |entry| entry.time_ns);
    all().all(|call| {
        let needed_ns = match dependence(call) {
            Dependence::Everyone { surely: true, .. } => last_ns,
            Dependence::Root => root_ns,
            _ => 0,
        };
        needed_ns <= call.end_ns && signature(call) == signature(&operations[calls[0].1])
    })
}

impl Instances {
    /// `calls` are in the order of their ranks.
    fn emit(&mut self, calls: &[(u32, OperationId)], is_whole: bool, operations: &mut Operations) {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Instance::default());
            self.users.push(0);
            self.slots.len() as u32 - 1
        });
        let instance = &mut self.slots[index as usize];
        instance.entries.clear();
        (instance.is_whole, instance.reached, instance.ideal_ns) = (is_whole, 0, 0);
        operations
            .log
            .add_collective(calls.iter().map(|&(_, id)| id), is_whole);
        let root = root_entry(calls, operations);

        let mut latest_lower = None;
        for &(_, id) in calls {
            let call = &operations[id];
            let partner = |entry, kind, binds| MatchResult::Partner { entry, kind, binds };
            let result = match dependence(call) {
                Dependence::Nobody => MatchResult::Clear,
                Dependence::Root => root.map_or(MatchResult::Unknown, |root| {
                    partner(root, WaitKind::LateBroadcast, true)
                }),
                Dependence::LowerRanks if is_whole => latest_lower
                    .map_or(MatchResult::Clear, |entry| {
                        partner(entry, WaitKind::WaitAtCollective, true)
                    }),
                Dependence::Everyone { .. } => {
                    self.users[index as usize] += 1;
                    MatchResult::Members(index)
                }
                Dependence::LowerRanks | Dependence::Unknown => MatchResult::Unknown,
            };
            latest_lower = latest_lower.max(Some(call.posted));
            instance.entries.push(call.posted);

            operations.decide(id, result);
        }
        instance.entries.sort_unstable();
        match self.users[index as usize] {
            0 => self.free.push(index),
            _ => self.new.push(index),
        }
    }
}
