//! What a call of unknown effect does to the counts by which calls are matched.

use super::communicator::CommunicatorId;

/// Which of a process's queues an operation of unknown effect may have belonged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AffectedQueues {
    Everything,
    /// Any but those of `MPI_COMM_WORLD`.
    OtherCommunicators,
    /// Of those, only the collective calls.
    OtherCollectives,
    /// Those in which it receives with this tag.
    Receives(CommunicatorId, i32),
    Pools,
    /// All that it sends and receives on one channel of a communicator.
    Channel(CommunicatorId),
}

impl AffectedQueues {
    /// Apart from `Everything`.
    pub fn has_other_collectives(self) -> bool {
        matches!(self, Self::OtherCommunicators | Self::OtherCollectives)
    }
}

/// A time in which a process's counts may have gone out of step.
#[derive(Clone, Copy)]
pub struct UncertainSpan {
    pub affected: AffectedQueues,
    pub from_ns: u64,
    pub to_ns: u64,
}
