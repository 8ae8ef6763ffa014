//! How other analyses follow the calls, their matches and their waits.

use kpx_records::calls::Pattern;

use super::coverage::CoverageSpan;
use super::directory::ProcessIndex;
use super::kinds::{CallKind, SendMode};
use super::matching::{OperationId, Operations, Side};
use super::replay::{CallingThread, IncomingStep, Replay, ReplayThread, Step, WaitedStep};

#[derive(Clone, Copy)]
pub struct CallStart {
    pub thread: u32,
    /// The observed span that holds the call, or `NO_SPAN`.
    pub span: u32,
    pub start_ns: u64,
    pub kind: CallKind,
}

/// Sizes are negative if unknown.
#[derive(Clone, Copy)]
pub enum PostedOperation {
    Send {
        mode: SendMode,
        bytes: i64,
        destination: ProcessIndex,
    },
    Receive {
        is_wildcard: bool,
    },
    Collective {
        /// `None` for a call that makes or frees something, or works on a file.
        pattern: Option<Pattern>,
        /// Sent and received.
        bytes: [i64; 2],
        is_between_groups: bool,
    },
    /// A request is done when its call's last access is.
    Target {
        has_request: bool,
    },
}

/// What a one-sided call does to a window, which goes by its communicator's number.
#[derive(Clone, Copy)]
pub struct Access {
    pub window: u32,
    /// `None` for any.
    pub target: Option<ProcessIndex>,
    pub action: Action,
}

#[derive(Clone, Copy)]
pub enum Action {
    /// With bytes that are negative if unknown.
    Put(i64),
    Get(i64),
    Lock {
        is_exclusive: bool,
    },
    Unlock,
    /// Waits for the earlier puts and gets: until they have left, or until they have arrived.
    Complete {
        at_target: bool,
    },
}

/// A call that has become a step of the replay.
pub struct CallEnd<'a> {
    pub index: u32,
    pub thread: &'a CallingThread,
    pub step: &'a Step,
    pub incoming: &'a IncomingStep,
    /// Whether it is its process's first step.
    pub is_first: bool,
    pub world_rank: Option<u32>,
    /// Of all calls, at this one.
    pub coverage: CoverageSpan,
    /// When that span began for the process.
    pub began_ns: u64,
}

/// A slice's calls come first, each from `begin_call` on; then their matches; then the waits.
/// Threads go by their index in the replay. An operation's id is used again once it is done with.
#[allow(unused_variables, reason = "the names say what the hooks are told")]
pub trait ReplayObserver {
    /// So many calls asked for any source, though their rows name one.
    fn hidden_wildcards(&mut self, count: u32) {}

    fn begin_call(&mut self, call: CallStart) {}

    /// The call sends a message, or contributes to a collective, whether or not it can be matched.
    fn send_bytes(&mut self, bytes: u64) {}

    fn post(&mut self, id: OperationId, operation: PostedOperation) {}

    /// So many of the bytes of the all-to-all that was just posted stay with its rank.
    fn keep_bytes(&mut self, bytes: i64) {}

    fn access(&mut self, access: Access) {}

    fn complete(&mut self, id: OperationId, side: Side) {}

    /// Not for a call in a gap.
    fn end_call(&mut self, call: &CallEnd) {}

    /// Whether `Operations::log` is to be kept for `take_matches`. Only such an observer is told of waits.
    fn wants_matches(&self) -> bool {
        false
    }

    fn take_matches(&mut self, operations: &Operations) {}

    fn wait(&mut self, waited: WaitedStep) {}

    /// `until_ns` gives the time up to which a thread ran.
    fn finish(&mut self, replay: &Replay, until_ns: &impl Fn(&ReplayThread) -> u64) {}
}
