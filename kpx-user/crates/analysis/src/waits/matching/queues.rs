//! Sorts sends and receives into their queues, and advances those that have any.

use kpx_records::ANY;
use rustc_hash::{FxHashMap, FxHashSet};

use super::address::{ANY_SOURCE, QueueAddress};
use super::backlog::KnownUntil;
use super::context::MatchContext;
use super::counts::MatchCounts;
use super::mailbox::PostedReceive;
use super::operations::{MatchResult, OperationId, Operations};
use super::queue::{MatchQueue, QueueState};
use crate::waits::communicator::CommunicatorId;
use crate::waits::directory::ProcessIndex;
use crate::waits::directory::Route;
use crate::waits::processes::MpiProcess;
use crate::waits::uncertainty::{AffectedQueues, UncertainSpan};

/// Idle queues are cleared away when there are this many, as in a program that never reuses a tag.
const FEWEST_SWEPT: usize = 1 << 14;
/// Beyond so many pools, one takes all of a communicator's messages to the receiver.
const MOST_POOLS: usize = 64;

/// Which of a receiver's messages on a communicator are pooled.
#[derive(Clone, Default)]
struct Pooling {
    tags: Vec<i32>,
    sources: Vec<ProcessIndex>,
    is_whole: bool,
}

#[derive(Clone, Default)]
pub struct MatchQueues {
    queues: Vec<MatchQueue>,
    by_address: FxHashMap<QueueAddress, u32>,
    free: Vec<u32>,
    active: Vec<u32>,
    pooling: FxHashMap<(CommunicatorId, ProcessIndex), Pooling>,
    /// The communicators, receivers and tags for which a new queue is not in step.
    uncertain_tags: FxHashSet<(CommunicatorId, ProcessIndex, i32)>,
    sweep_at: usize,
    pub counts: MatchCounts,
}

impl MatchQueues {
    #[inline]
    fn pooled(&self, address: QueueAddress) -> QueueAddress {
        if self.pooling.is_empty() {
            return address;
        }
        let (source, tag) = match self
            .pooling
            .get(&(address.communicator, address.destination))
        {
            Some(it) if it.is_whole => (ANY_SOURCE, ANY),
            Some(it) if it.tags.contains(&address.tag) => (ANY_SOURCE, address.tag),
            Some(it) if it.sources.contains(&address.source) => (address.source, ANY),
            _ => return address,
        };
        QueueAddress {
            source,
            tag,
            ..address
        }
    }

    #[inline]
    fn queue(&mut self, address: QueueAddress, is_world: bool) -> u32 {
        let address = self.pooled(address);
        let known = self.by_address.get(&address).copied();
        let index = known.unwrap_or_else(|| self.add_queue(address, is_world));
        let queue = &mut self.queues[index as usize];
        queue.was_used = true;
        if !std::mem::replace(&mut queue.is_active, true) {
            self.active.push(index);
        }
        index
    }

    #[cold]
    fn add_queue(&mut self, address: QueueAddress, is_world: bool) -> u32 {
        let is_uncertain =
            |tag| (self.uncertain_tags).contains(&(address.communicator, address.destination, tag));
        let state = if is_uncertain(address.tag) || is_uncertain(ANY) {
            QueueState::Lost
        } else {
            QueueState::Fresh
        };
        let queue = MatchQueue::new(address, is_world, state);
        let index = self.free.pop().unwrap_or(self.queues.len() as u32);
        match self.queues.get_mut(index as usize) {
            Some(slot) => *slot = queue,
            None => self.queues.push(queue),
        }
        self.by_address.insert(address, index);
        index
    }

    /// `place` counts the messages between the same two ranks since the last gap.
    #[inline]
    pub fn send(
        &mut self,
        (address, is_world): (QueueAddress, bool),
        (id, place): (OperationId, u64),
        is_threaded: bool,
        operations: &mut Operations,
    ) {
        let index = self.queue(address, is_world);
        let queue = &mut self.queues[index as usize];
        queue.pair_places.get_or_insert([place; 2])[1] = place;
        // The queue's result on the sends before it does not cover this one.
        queue.clear_until_ns = 0;
        queue.backlog.push(id, is_threaded, operations);
        operations[id].result = MatchResult::Queued(index);
    }

    #[inline]
    pub fn receive(
        &mut self,
        posted: PostedReceive,
        (destination, is_threaded): (ProcessIndex, bool),
        operations: &mut Operations,
    ) {
        let receive = &operations[posted.operation];
        let address = QueueAddress {
            communicator: posted.communicator,
            source: receive.source,
            destination,
            tag: receive.tag,
        };
        if address.is_pool() {
            self.make_pool(address, posted, operations);
        }
        let index = self.queue(address, posted.is_world);
        self.queues[index as usize]
            .backlog
            .push(posted.operation, is_threaded, operations);
    }

    /// Merges the queues from which a wildcard receive can take, unless they are merged already.
    fn make_pool(
        &mut self,
        wanted: QueueAddress,
        posted: PostedReceive,
        operations: &mut Operations,
    ) {
        let mailbox = (wanted.communicator, wanted.destination);
        let pooling = self.pooling.entry(mailbox).or_default();
        match (wanted.source, wanted.tag) {
            _ if pooling.is_whole => return,
            (ANY_SOURCE, ANY) => pooling.is_whole = true,
            (ANY_SOURCE, tag) if pooling.tags.contains(&tag) => return,
            (ANY_SOURCE, tag) => pooling.tags.push(tag),
            (source, _) if pooling.sources.contains(&source) => return,
            (source, _) => pooling.sources.push(source),
        }
        let counts = [pooling.tags.len(), pooling.sources.len()];
        pooling.is_whole |= !counts.contains(&0) || counts[0] + counts[1] > MOST_POOLS;
        let is_merged = |address: QueueAddress| {
            (address.communicator, address.destination) == mailbox
                && self.pooled(address) != address
        };
        let merged = self.by_address.iter().filter(|(it, _)| is_merged(**it));
        let mut merged: Vec<u32> = merged.map(|(_, &index)| index).collect();
        merged.sort_unstable();
        let index = self.queue(wanted, posted.is_world);
        let mut is_in_step = operations[posted.operation].follows_no_gap
            && !(self.uncertain_tags.iter()).any(|it| (it.0, it.1) == mailbox);
        for old in merged {
            let queue = &mut self.queues[old as usize];
            self.by_address.remove(&queue.address);
            is_in_step &= queue.backlog.unmatched.is_settled()
                && matches!(
                    queue.state,
                    QueueState::Fresh | QueueState::Aligned { is_inferred: false }
                );
            let queues =
                [&mut queue.backlog.sends, &mut queue.backlog.receives].map(std::mem::take);
            // An active one is freed when it is next visited.
            if !queue.is_active {
                self.free.push(old);
            }
            let ([sends, receives], pool) = (queues, &mut self.queues[index as usize]);
            for &send in &sends {
                operations[send].result = MatchResult::Queued(index);
                is_in_step &= operations[send].follows_no_gap;
            }
            pool.backlog.sends.extend(sends);
            pool.backlog.receives.extend(receives);
        }
        let pool = &mut self.queues[index as usize];
        (pool.backlog.receives.make_contiguous()).sort_by_key(|&id| operations[id].posted.time_ns);
        if !is_in_step {
            pool.state = QueueState::Lost;
        }
    }

    /// Whether a queued send that ended at this time cannot have waited for its receive.
    pub fn is_clear(&self, queue: u32, end_ns: u64) -> bool {
        end_ns < self.queues[queue as usize].clear_until_ns
    }

    pub fn advance(&mut self, context: &MatchContext, operations: &mut Operations) {
        let uncertain_processes: Vec<ProcessIndex> = (0..)
            .zip(context.processes)
            .filter(|(_, process)| !process.uncertain_spans.is_empty())
            .map(|(index, _)| index)
            .collect();
        self.note_uncertain_spans(&uncertain_processes, context);
        let any_sender = (context.processes.iter())
            .map(|process| process.sends_known_ns(None, context.now_ns))
            .fold(context.now_ns, u64::min);
        self.active.retain(|&index| {
            let queue = &mut self.queues[index as usize];
            let known = known(queue.address, any_sender, context);
            if let Some((from_ns, to_ns)) =
                uncertain_times(queue, &uncertain_processes, context.processes)
            {
                queue.advance(known, from_ns, context, operations, &mut self.counts);
                queue.lose(to_ns + 1, known, operations);
            }
            queue.advance(known, u64::MAX, context, operations, &mut self.counts);
            if context.is_last {
                queue.lose(u64::MAX, known, operations);
            }
            queue.is_active = !queue.backlog.is_empty();
            if !queue.is_active && self.by_address.get(&queue.address) != Some(&index) {
                self.free.push(index);
            }
            queue.is_active
        });
        if context.is_last {
            *self = Self {
                counts: self.counts,
                ..Self::default()
            };
        } else if self.by_address.len() > self.sweep_at.max(FEWEST_SWEPT) {
            self.sweep();
        }
    }

    /// Has the idle queues that are uncertain visited too.
    fn note_uncertain_spans(
        &mut self,
        uncertain_processes: &[ProcessIndex],
        context: &MatchContext,
    ) {
        for &process in uncertain_processes {
            for span in &context.processes[process as usize].uncertain_spans {
                if let AffectedQueues::Receives(communicator, tag) = span.affected {
                    let is_full = self.uncertain_tags.len() > FEWEST_SWEPT;
                    let tag = if is_full { ANY } else { tag };
                    self.uncertain_tags.insert((communicator, process, tag));
                }
            }
        }
        for &index in self
            .by_address
            .values()
            .filter(|_| !uncertain_processes.is_empty())
        {
            let queue = &mut self.queues[index as usize];
            if !queue.is_active
                && uncertain_times(queue, uncertain_processes, context.processes).is_some()
            {
                queue.state = QueueState::Lost;
            }
        }
    }

    /// A queue that is in step and empty is the same as none, if no gap has come before.
    fn sweep(&mut self) {
        self.by_address.retain(|_, &mut index| {
            let queue = &mut self.queues[index as usize];
            let is_kept = std::mem::take(&mut queue.was_used)
                || queue.is_active
                || queue.address.is_pool()
                || !matches!(queue.state, QueueState::Aligned { .. });
            self.free.extend((!is_kept).then_some(index));
            is_kept
        });
        self.sweep_at = self.by_address.len() + FEWEST_SWEPT;
    }
}

fn known(address: QueueAddress, any_sender_ns: u64, context: &MatchContext) -> KnownUntil {
    let (communicator, now_ns) = (address.communicator, context.now_ns);
    let receiver = &context.processes[address.destination as usize];
    let sender = context.processes.get(address.source as usize);
    let has_finalized = |process: &MpiProcess| process.finalize.is_some();
    let pair = sender.and_then(|sender| sender.traffic.get(&Route::to(receiver.world_rank)));
    KnownUntil {
        sends_ns: sender.map_or(any_sender_ns, |sender| {
            sender.sends_known_ns(Some(communicator), now_ns)
        }),
        receives_ns: (receiver.receives_known_ns(communicator, address.tag, now_ns))
            .min(context.mailboxes[address.destination as usize].placed_until_ns(address)),
        pair_messages: pair.map_or(0, |sent| sent.lately),
        is_final: context.is_last && has_finalized(receiver) && sender.is_some_and(has_finalized),
        is_threaded: receiver.is_threaded || sender.is_some_and(|sender| sender.is_threaded),
    }
}

/// From the first to the last uncertain span of this slice that concerns the queue.
fn uncertain_times(
    queue: &MatchQueue,
    uncertain_processes: &[ProcessIndex],
    processes: &[MpiProcess],
) -> Option<(u64, u64)> {
    if uncertain_processes.is_empty() {
        return None;
    }
    let address = queue.address;
    let ends = [address.source, address.destination];
    let concerned = if address.source == ANY_SOURCE {
        uncertain_processes
    } else {
        &ends
    };
    let times = concerned.iter().flat_map(|&process| {
        let receives = process == address.destination;
        let affects = move |span: &&UncertainSpan| match span.affected {
            AffectedQueues::Everything => true,
            AffectedQueues::OtherCommunicators => !queue.is_world,
            AffectedQueues::OtherCollectives => false,
            AffectedQueues::Receives(communicator, tag) => {
                let fits = tag == address.tag || [tag, address.tag].contains(&ANY);
                receives && communicator == address.communicator && fits
            }
            AffectedQueues::Pools => receives && address.is_pool(),
            AffectedQueues::Channel(communicator) => communicator == address.communicator,
        };
        let uncertain_spans = processes[process as usize]
            .uncertain_spans
            .iter()
            .filter(affects);
        uncertain_spans.map(|span| (span.from_ns, span.to_ns))
    });
    times.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}
