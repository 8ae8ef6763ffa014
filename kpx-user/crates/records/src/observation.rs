//! Where one rank was seen to be, and what it waits for.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::site::Site;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// In one MPI call for as long as it was watched.
    Blocked,
    /// In an MPI call whenever it was seen, but a return could have gone unnoticed.
    Waiting,
    /// Mostly in MPI calls, which return.
    Progressing,
    Running,
    Asleep,
    /// By a signal or a debugger.
    Stopped,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Communicator {
    World {
        size: u32,
    },
    /// The world ranks of its members. Duplicates of one communicator are not told apart.
    Other(Arc<[u32]>),
}

impl Communicator {
    pub fn world_rank(&self, rank: u32) -> Option<u32> {
        match self {
            Self::World { size } => (rank < *size).then_some(rank),
            Self::Other(members) => members.get(rank as usize).copied(),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = u32> {
        (0..).map_while(|rank| self.world_rank(rank))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub is_send: bool,
    /// A world rank, or `None` for `MPI_ANY_SOURCE`.
    pub peer: Option<u32>,
    pub tag: Option<i32>,
    pub communicator: Communicator,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
    /// At least one of these is still pending.
    Messages(Vec<Message>),
    Collective {
        communicator: Communicator,
        /// Whether no member can finish before every member has begun.
        synchronizes: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObstacleKind {
    Lock,
    Condition,
    /// For its end.
    Thread,
    Child,
    Pipe,
    Socket,
    File,
    /// A device, or descriptors that are not known.
    Other,
    Timer,
}

/// What a thread waits for in the kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Obstacle {
    pub kind: ObstacleKind,
    /// A lock's variable or address, a file's path, or a socket's addresses.
    pub object: Option<String>,
    /// The thread that holds the lock, or is to end.
    pub holder: Option<i32>,
    /// The processes at the other end, or the children.
    pub peers: Vec<i32>,
    /// It has not woken while it was watched, and nothing can wake it but its holder, its peers or, if there are
    /// none, its own process.
    pub is_firm: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThreadObservation {
    pub tid: i32,
    pub name: String,
    /// The innermost first.
    pub stack: Vec<Site>,
    /// `None` while it runs.
    pub blocked_on: Option<Obstacle>,
}

/// What was seen of one rank or, in a job without MPI, of one process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Observation {
    pub rank: u32,
    /// In a cluster.
    pub host: Option<String>,
    pub pid: i32,
    pub state: State,
    pub call: Option<String>,
    pub site: Option<Site>,
    /// Whether another of its threads may yet call MPI.
    pub other_threads: bool,
    /// Of the thread that `site` is about, the innermost first.
    pub stack: Vec<Site>,
    /// What that thread waits for outside MPI.
    pub blocked_on: Option<Obstacle>,
    /// Only without MPI. The main one is first.
    pub threads: Vec<ThreadObservation>,
    #[serde(skip)]
    pub wait: Option<Wait>,
}

impl Observation {
    pub fn is_held(&self) -> bool {
        matches!(self.state, State::Blocked | State::Waiting)
    }

    pub fn messages(&self) -> &[Message] {
        match &self.wait {
            Some(Wait::Messages(messages)) => messages,
            _ => &[],
        }
    }
}

/// What a host tells of a watched job whose ranks there have all stood still. Times are since the Unix epoch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StallNote {
    /// Since when no sample has shown progress, and from when to when no call has returned.
    pub quiet_s: f64,
    pub from_s: f64,
    /// It is the file's time, so that the note is written only once.
    #[serde(skip)]
    pub to_s: f64,
    /// How long a deadlock has to last.
    pub patience_s: f64,
    /// Of the whole job, if its launcher says.
    pub world_ranks: Option<u32>,
    pub ranks: Vec<(Observation, Option<Wait>)>,
}
