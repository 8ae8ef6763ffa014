//! The processes of a run, and what is known of the calls that each has yet to show.

use kpx_records::ANY;
use rustc_hash::FxHashMap;

use super::call_cursor::{CallCursor, CallRow};
use super::communicator::{CommunicatorId, LocalCommunicator};
use super::directory::{ProcessIndex, RankDirectory, Route};
use super::kinds::CallKind;
use super::uncertainty::UncertainSpan;
use super::unseen_sends::UnseenSends;
use crate::id_map::IdMap;

/// The messages of one process on one route.
#[derive(Clone, Copy, Default)]
pub struct SentMessages {
    pub messages: u64,
    pub bytes: u64,
    pub has_unknown_size: bool,
    /// The messages since the last gap.
    pub lately: u64,
    pub peer: Option<ProcessIndex>,
}

/// A call that has begun, and whose row is still to come.
#[derive(Clone, Copy)]
pub struct UnfinishedCall {
    pub kind: CallKind,
    pub start_ns: u64,
    /// `None` for any.
    pub communicator: Option<CommunicatorId>,
    pub receive_tag: i32,
}

#[derive(Clone, Default)]
pub struct MpiProcess {
    pub id: u32,
    pub pid: u32,
    pub job: Option<u64>,
    pub world_rank: Option<u32>,
    pub world_size: Option<u32>,
    /// As its launcher tells it.
    pub launched_ranks: Option<u32>,
    pub is_spawned: bool,
    /// Known ahead of the calls; 0 if it was not seen.
    pub init_return_ns: u64,
    /// Its calls before this time are not all there.
    pub probed_ns: u64,
    pub initialised_ns: Option<u64>,
    /// The thread that called `MPI_Finalize`, and that call.
    pub finalize: Option<(u32, CallRow)>,
    /// The end of its last interval.
    pub alive_until_ns: u64,
    pub cursors: Vec<CallCursor>,
    /// Whether more than one thread has called MPI.
    pub is_threaded: bool,
    /// Whether any has communicated.
    pub has_communicated: bool,
    pub unfinished: Vec<UnfinishedCall>,
    pub communicators: FxHashMap<u32, LocalCommunicator>,

    /// What has put its counts out of step in this slice of time.
    pub uncertain_spans: Vec<UncertainSpan>,
    /// When that last happened: on `MPI_COMM_WORLD`, and on the others.
    pub uncertain_until_ns: [u64; 2],
    /// The end of its last collective call on a communicator that is not known.
    pub unknown_collective_ns: u64,
    pub traffic: FxHashMap<Route, SentMessages>,
    /// `None` if the recording's windows are no fair sample.
    pub unseen_sends: Option<Box<UnseenSends>>,
    /// Starts of persistent requests whose making was not seen.
    pub unknown_starts: u64,
}

impl MpiProcess {
    /// From when its time counts.
    pub fn began_ns(&self) -> u64 {
        self.initialised_ns.unwrap_or(self.probed_ns)
    }

    fn known_until_ns(&self, now_ns: u64, matters: impl Fn(&UnfinishedCall) -> bool) -> u64 {
        let calls = self.unfinished.iter().filter(|call| matters(call));
        calls.fold(now_ns, |until, call| until.min(call.start_ns))
    }

    /// Every send that began before this time has been seen. `None` is for any communicator.
    pub fn sends_known_ns(&self, communicator: Option<CommunicatorId>, now_ns: u64) -> u64 {
        self.known_until_ns(now_ns, |call| {
            call.kind.may_send() && communicator.is_none_or(|it| call.is_on(it))
        })
    }

    pub fn receives_known_ns(&self, communicator: CommunicatorId, tag: i32, now_ns: u64) -> u64 {
        self.known_until_ns(now_ns, |call| {
            let fits = tag == ANY || [ANY, tag].contains(&call.receive_tag);
            call.kind.may_receive() && call.is_on(communicator) && fits
        })
    }

    pub fn collectives_known_ns(&self, communicator: CommunicatorId, now_ns: u64) -> u64 {
        self.known_until_ns(now_ns, |call| {
            call.kind.hides_collectives() && call.is_on(communicator)
        })
    }
}

impl UnfinishedCall {
    fn is_on(&self, communicator: CommunicatorId) -> bool {
        self.communicator.is_none_or(|it| it.is_like(communicator))
    }
}

#[derive(Clone, Default)]
pub struct ProcessTable {
    pub list: Vec<MpiProcess>,
    pub directory: RankDirectory,
    by_id: IdMap<ProcessIndex>,
}

impl ProcessTable {
    pub fn index(&mut self, id: u32) -> ProcessIndex {
        *self.by_id.entry(id).or_insert_with(|| {
            self.list.push(MpiProcess {
                id,
                ..MpiProcess::default()
            });
            self.list.len() as ProcessIndex - 1
        })
    }

    pub fn with_id(&mut self, id: u32) -> &mut MpiProcess {
        let index = self.index(id);
        &mut self.list[index as usize]
    }

    /// The spawned jobs' numbers, from 1 in the order of their starts.
    pub fn worlds(&self) -> FxHashMap<Option<u64>, u32> {
        let mut spawned = Vec::from_iter(self.list.iter().filter(|it| it.is_spawned));
        spawned.sort_by_key(|it| it.probed_ns);
        let mut worlds = FxHashMap::default();
        for process in spawned {
            let next = worlds.len() as u32 + 1;
            worlds.entry(process.job).or_insert(next);
        }
        worlds
    }

    pub fn register_rank(&mut self, index: ProcessIndex, has_called: bool) {
        let process = &self.list[index as usize];
        if let Some(rank) = process.world_rank {
            self.directory
                .register((process.job, rank), index, has_called);
        }
    }
}
