//! The matched calls of a run, kept so that they can be simulated on any platform.

pub(crate) mod builder;

use std::ops::Range;

use kpx_records::calls::Pattern;

pub const NOBODY: u32 = u32::MAX;

#[derive(Clone, Default)]
pub struct ReplayTrace {
    /// By thread, as the replay numbers them.
    pub threads: Vec<ThreadTrace>,
    pub messages: Vec<TraceMessage>,
    pub members: Vec<TraceMember>,
    pub collectives: Vec<TraceCollective>,
    /// The members of each collective, in the order of their ranks.
    pub member_indices: Vec<u32>,
    /// By the replay's spans: the times in which all calls were seen.
    pub spans: Vec<Range<u64>>,
    pub gaps: TraceGaps,
}

/// What the trace does not hold, or holds only as it happened to be.
#[derive(Clone, Copy, Default)]
pub struct TraceGaps {
    /// Sends, receives and collective calls: all, and those without their partners.
    pub operations: u64,
    pub unmatched: u64,
    /// Calls whose order was up to the timing: wildcard receives, and waits for any of several.
    pub racing: u64,
    pub empty_polls: u64,
    pub without_exit: u64,
    /// It ends before the recording does, for its size.
    pub is_cut: bool,
}

#[derive(Clone, Default)]
pub struct ThreadTrace {
    /// Its rank's place in the report.
    pub rank: u32,
    /// Whether the run lasts as long as this thread does.
    pub leads: bool,
    /// Each one's call and location.
    pub sites: Vec<[u32; 2]>,
    pub steps: Vec<TraceStep>,
    pub ops: Vec<Op>,
    pub spans: Vec<ThreadSpan>,
}

/// What one thread does in one observed span.
#[derive(Clone)]
pub struct ThreadSpan {
    pub span: u32,
    pub steps: Range<usize>,
    pub first_op: usize,
    pub from_ns: u64,
    /// After its last call.
    pub tail: Burst,
    last_end_ns: u64,
    to_ns: u64,
}

/// Time outside MPI.
#[derive(Clone, Copy, Default)]
pub struct Burst {
    pub compute_s: f32,
    /// Asleep or in I/O.
    pub idle_s: f32,
    pub preempted_s: f32,
}

impl Burst {
    /// Takes what computing and preemption are multiplied by.
    #[inline]
    pub fn time_s(self, compute: f64, preemption: f64) -> f64 {
        f64::from(self.compute_s) * compute
            + f64::from(self.idle_s)
            + f64::from(self.preempted_s) * preemption
    }
}

/// A step of the replay, with the time that led up to it.
#[derive(Clone, Copy, Default)]
pub struct TraceStep {
    pub before: Burst,
    /// Preempted in the call, once nobody was waited for.
    pub held_s: f32,
    /// The call's recorded time without its waits, unless it is `Modelled`.
    pub kept_s: f32,
    pub ops: u32,
    /// It called MPI while it computed.
    pub polls: bool,
    pub own_time: OwnTime,
    /// Its place among its thread's `sites`.
    pub site: u16,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnTime {
    #[default]
    Modelled,
    /// It follows the call's waits: making or freeing something, and using a file.
    Work,
    Files,
    /// It may hold waits for partners that are not known.
    AtLeast,
}

/// In a step they are in this order, and each has the index of its message or member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OpKind {
    Receive,
    Send,
    Enter,
    AwaitSend,
    AwaitReceive,
    AwaitCollective,
    /// The answer to a one-sided access.
    AwaitTarget,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Op(u32);

impl Op {
    const INDEX_BITS: u32 = 29;

    fn new(kind: OpKind, index: u32) -> Self {
        Self((kind as u32) << Self::INDEX_BITS | index)
    }

    #[inline]
    pub fn kind(self) -> OpKind {
        match self.0 >> Self::INDEX_BITS {
            0 => OpKind::Receive,
            1 => OpKind::Send,
            2 => OpKind::Enter,
            3 => OpKind::AwaitSend,
            4 => OpKind::AwaitReceive,
            5 => OpKind::AwaitCollective,
            _ => OpKind::AwaitTarget,
        }
    }

    #[inline]
    pub fn index(self) -> usize {
        (self.0 & ((1 << Self::INDEX_BITS) - 1)) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    BySize,
    Synchronous,
    /// A buffered send, or one whose receive is not in the trace.
    Eager,
    /// It ends once its receive is posted, whatever the link.
    AfterPost,
    /// These are one-sided. The sender is their origin, whichever way the bytes go.
    Put,
    Get,
    SharedLock,
    ExclusiveLock,
    Unlock,
}

impl Protocol {
    #[inline]
    pub fn is_one_sided(self) -> bool {
        self as u8 >= Self::Put as u8
    }
}

#[derive(Clone, Copy)]
pub struct TraceMessage {
    pub bytes: f32,
    pub sender: u32,
    /// Without a receive, a thread of the rank that it went to, or `NOBODY`.
    pub receiver: u32,
    pub protocol: Protocol,
    pub is_received: bool,
    /// Tells a target's locks apart.
    pub window: u16,
}

#[derive(Clone, Copy, Default)]
pub struct TraceMember {
    pub thread: u32,
    /// `NOBODY` unless all members are in the trace.
    pub collective: u32,
    /// Its rank in the communicator.
    pub place: u32,
    /// As in the report's `calls`.
    pub sent: f32,
    pub received: f32,
    /// The part of `sent` that stays with it, if the blocks of an all-to-all differ.
    pub own: Option<f32>,
    pattern: Option<Pattern>,
}

#[derive(Clone)]
pub struct TraceCollective {
    pub pattern: Pattern,
    pub root: u32,
    pub member_indices: Range<usize>,
}

impl TraceMember {
    /// What it sends to each other member of an all-to-all, on average.
    #[inline]
    pub fn block(&self, size: usize) -> f64 {
        match self.own {
            Some(own) => f64::from(self.sent - own).max(0.0) / (size.max(2) - 1) as f64,
            None => f64::from(self.sent) / size as f64,
        }
    }
}

impl ReplayTrace {
    pub fn calls(&self) -> usize {
        let spans = self
            .threads
            .iter()
            .flat_map(|thread_trace| &thread_trace.spans);
        spans.map(|thread_span| thread_span.steps.len()).sum()
    }

    pub fn members_of(
        &self,
        collective: &TraceCollective,
    ) -> impl Iterator<Item = &TraceMember> + Clone {
        let member_indices = self.member_indices[collective.member_indices.clone()].iter();
        member_indices.map(|&member| &self.members[member as usize])
    }

    /// The ranks that have more than one thread in it.
    pub fn threaded_ranks(&self) -> Vec<u32> {
        let active = self
            .threads
            .iter()
            .filter(|thread_trace| !thread_trace.spans.is_empty());
        let mut ranks: Vec<u32> = active.map(|thread_trace| thread_trace.rank).collect();
        ranks.sort_unstable();
        let runs = ranks.chunk_by(|a, b| a == b).filter(|run| run.len() > 1);
        runs.map(|run| run[0]).collect()
    }
}

impl ThreadTrace {
    pub fn thread_span(&self, span: usize) -> Option<&ThreadSpan> {
        let place = self
            .spans
            .binary_search_by_key(&span, |it| it.span as usize);
        Some(&self.spans[place.ok()?])
    }
}
