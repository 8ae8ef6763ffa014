//! Finds the partners of sends, receives and collective calls, by MPI's ordering rules.
//!
//! Counting gives the partners once the two sides' counts are in step. They are from `MPI_Init` or
//! a communicator's making. After a gap they are not, until `alignment` finds the difference.

mod address;
pub mod alignment;
mod backlog;
mod collectives;
mod context;
mod counts;
mod mailbox;
mod operations;
mod queue;
mod queues;
mod targets;
mod wildcards;

pub use address::{ANY_SOURCE, QueueAddress};
pub use collectives::{Collectives, Instance, MemberSlot};
pub use context::MatchContext;
pub use counts::MatchCounts;
pub use mailbox::Mailbox;
pub use operations::{
    CallEntry, Dependence, MatchResult, NEVER, NO_OPERATION, Operation, OperationId, Operations,
    PREFETCHED, Side,
};
pub use queues::MatchQueues;
pub use targets::{Lock, Release, TargetNeed, Targets};
