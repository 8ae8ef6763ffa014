//! Numbers a process's communicators, windows and files, and finds out who is in them.
//!
//! The members are read from the process's memory some time after the call that used the
//! communicator, when it may have been freed and its handle reused. The event of that free is then
//! already in the ring, so a reading is withdrawn when an earlier free turns up. In a gap
//! frees have no events, so a reading that ends in one is not used.

use kpx_binary::accessors::value::mask;
use kpx_binary::accessors::{Group, Neighbours};
use kpx_common::events::decode;
use kpx_common::handles::{CONTEXT_FIELDS, FILE, Shape, WINDOW};
use kpx_records::calls::Argument;
use kpx_records::{ANY, Birth, Communicator, Content, Membership, RecordSink};
use rustc_hash::{FxHashMap, FxHashSet};

use super::communicator_reader::ask;
use super::invocation::Invocation;
use super::log::FinishedCall;
use crate::collect::code::ProcessCode;
use crate::collect::event::monotonic_ns;
use crate::lease;

/// Translating a rank takes time in proportion to the group's size. So a larger group is not read
/// whole, but for each peer as it is named.
const MOST_READ_WHOLE: u32 = 64;
/// Bounds the tracer's work for a program that makes communicators in a loop. One on which a call
/// names a peer is read regardless, or that message would have none. So is one that the recorder has listed.
const READINGS_AT_ONCE: u32 = 128;
const READINGS_PER_INTERVAL: u32 = 8;
/// More than any MPI has at a time.
const MOST_LISTED: usize = 1 << 17;

#[derive(Default)]
struct KnownCommunicator {
    id: u32,
    /// `None` until a call has used it.
    shape: Option<Shape>,
    /// A window's or a file's, from its parent.
    inherited: Option<Shape>,
    /// Its handle as the library takes it.
    raw: u64,
    neighbours: Option<Neighbours>,
    neighbour_ranks: Option<Option<[Vec<i32>; 2]>>,
    /// When the latest reading ended; 0 for none.
    read_ns: u64,
    /// The peers that have been looked up, while there are others to look up.
    asked: Option<FxHashSet<u32>>,
    /// Its members are still to be read.
    is_postponed: bool,
}

enum CommunicatorRecord {
    Shape(Communicator),
    Members(Membership),
    Birth(Birth),
}

#[derive(Default)]
pub struct Communicators {
    by_handle: FxHashMap<u64, KnownCommunicator>,
    last_id: u32,
    readings: u32,
    /// While the budget is spent, only the communicators of messages are read.
    pub is_paused: bool,
    /// By handle: the members and context as the recorder has last listed them, which no free can put in doubt.
    listed: FxHashMap<u64, (Membership, [u16; CONTEXT_FIELDS])>,
    /// Yet to be written.
    unwritten: Vec<CommunicatorRecord>,
}

impl Communicators {
    /// 0 if the handle is not known. `argument` may hold a 32-bit handle under other bits.
    pub fn id_of(&self, argument: u64) -> u32 {
        let known = |handle| self.by_handle.get(&handle);
        known(argument)
            .or_else(|| known((argument as u32).into()))
            .map_or(0, |known| known.id)
    }

    /// Returns the id of the communicator on which a call named these peers.
    #[inline(always)]
    pub fn used(
        &mut self,
        handle: u64,
        shape: Shape,
        peers: [i32; 2],
        world: Option<u64>,
        code: &ProcessCode,
    ) -> u32 {
        match self.by_handle.get(&handle) {
            Some(known)
                if known.shape == Some(shape) && !known.is_postponed && known.asked.is_none() =>
            {
                known.id
            }
            _ => self.learn([handle; 2], shape, peers, world, code),
        }
    }

    /// The same for a window or a file, of which only the recorder gives a shape.
    pub fn used_object(
        &mut self,
        call: &Invocation,
        raw: u64,
        peers: [i32; 2],
        code: &ProcessCode,
    ) -> u32 {
        let handle =
            raw & call.abi.map_or(0, |it| mask(it.handle_bytes.into())) | call.call.handle_mark();
        let known = self.by_handle.get(&handle);
        let shape = Some(call.enter.shape)
            .filter(|it| it.size > 0)
            .or_else(|| known?.shape.or(known?.inherited))
            .or_else(|| {
                ask(code, |it| {
                    it.group_shape(raw, peer_group(handle, Shape::UNKNOWN))
                })
            });
        self.learn(
            [handle, raw],
            shape.unwrap_or(Shape::UNKNOWN),
            peers,
            call.predefined.comm_world,
            code,
        )
    }

    fn learn(
        &mut self,
        [handle, raw]: [u64; 2],
        shape: Shape,
        peers: [i32; 2],
        world: Option<u64>,
        code: &ProcessCode,
    ) -> u32 {
        let (id, is_unread, lacks_peers) = match self.by_handle.get(&handle) {
            Some(known) if known.shape == Some(shape) => {
                (known.id, known.is_postponed, known.asked.is_some())
            }
            _ => (self.describe([handle, raw], shape, world), true, true),
        };
        let names_peer = peers.iter().any(|&it| it >= 0 || it == ANY);
        if is_unread && (names_peer || self.listed.contains_key(&handle) || self.may_read()) {
            self.read(handle, shape, world, code);
        }
        let has_unread = is_unread || lacks_peers;
        if let Some(world) = world.filter(|_| has_unread) {
            for peer in peers.into_iter().flat_map(u32::try_from) {
                self.look_up([handle, world], peer, code);
            }
        }
        id
    }

    fn describe(&mut self, [handle, raw]: [u64; 2], shape: Shape, world: Option<u64>) -> u32 {
        let (id, is_derived) = match self.by_handle.get(&handle) {
            Some(known) if known.shape.is_none() => (known.id, known.inherited.is_some()),
            _ => (self.introduce(handle), false),
        };
        let [rank, size, remote_size] =
            [shape.rank, shape.size, shape.remote_size].map(|value| u32::try_from(value).ok());
        self.unwritten.push(CommunicatorRecord::Shape(Communicator {
            process: 0,
            id,
            handle,
            rank,
            size,
            remote_size,
            world: Some(handle) == world,
        }));
        // Its shape tells all of a communicator that has no other member.
        let has_others = shape.size > 1 || shape.size >= 0 && shape.remote_size > 0;
        let known = KnownCommunicator {
            id,
            shape: Some(shape),
            raw,
            is_postponed: has_others && Some(handle) != world && !is_derived,
            ..KnownCommunicator::default()
        };
        self.by_handle.insert(handle, known);
        id
    }

    fn read(
        &mut self,
        handle: u64,
        shape: Shape,
        world: Option<u64>,
        code: &ProcessCode,
    ) -> Option<()> {
        let known = self.by_handle.get_mut(&handle)?;
        std::mem::take(&mut known.is_postponed).then_some(())?;
        // Windows, or files, of the same members count as one. Their collective calls have to be in one order anyway.
        let shared_context = Some(((handle & (WINDOW | FILE)) >> 32) as u32).filter(|&it| it != 0);
        let members = match self.listed.get(&handle) {
            Some((members, fields)) => Membership {
                context: shared_context.or_else(|| context_among(*fields, world?, code)),
                ..members.clone()
            },
            None => {
                let members = read_members(
                    [known.raw, world?],
                    (peer_group(handle, shape), shape),
                    shared_context,
                    code,
                )?;
                known.read_ns = end_of_reading_ns()?;
                members
            }
        };
        known.asked = (peer_count(shape) > MOST_READ_WHOLE).then(FxHashSet::default);
        self.unwritten.push(CommunicatorRecord::Members(Membership {
            communicator: known.id,
            ..members
        }));
        Some(())
    }

    fn look_up(&mut self, handles: [u64; 2], peer: u32, code: &ProcessCode) -> Option<()> {
        let known = self.by_handle.get_mut(&handles[0])?;
        known.asked.as_mut()?.insert(peer).then_some(())?;
        let shape = known.shape.filter(|&shape| peer < peer_count(shape))?;
        let world_rank = ask(code, |it| {
            it.world_ranks(
                [known.raw, handles[1]],
                peer_group(handles[0], shape),
                &[peer],
            )
        })?;
        known.read_ns = end_of_reading_ns()?;
        self.unwritten.push(CommunicatorRecord::Members(Membership {
            communicator: known.id,
            peer: vec![peer],
            world_rank,
            ..Membership::default()
        }));
        Some(())
    }

    /// Takes a handle and its fields, and then the world ranks of its rank 0 and of its peers, if those are known.
    pub fn take_members(&mut self, bytes: &[u8]) {
        let (handle, rest) = bytes.split_at(bytes.len().min(8));
        let (fields, ranks) = rest.split_at(rest.len().min(2 * CONTEXT_FIELDS));
        let ranks = ranks
            .chunks_exact(4)
            .map(|it| u32::try_from(decode::<i32>(it)).ok());
        match ranks.collect::<Option<Vec<u32>>>().as_deref() {
            Some([leader, peers @ ..]) if self.listed.len() < MOST_LISTED => {
                let members = Membership {
                    leader: Some(*leader),
                    peer: (0..peers.len() as u32).collect(),
                    world_rank: peers.to_vec(),
                    ..Membership::default()
                };
                self.listed
                    .insert(decode(handle), (members, decode(fields)));
            }
            _ => drop(self.listed.remove(&decode(handle))),
        }
    }

    fn may_read(&mut self) -> bool {
        let may = self.readings < READINGS_AT_ONCE && !self.is_paused;
        self.readings += u32::from(may);
        may
    }

    pub fn renew_allowance(&mut self) {
        self.readings = self.readings.saturating_sub(READINGS_PER_INTERVAL);
    }

    fn introduce(&mut self, handle: u64) -> u32 {
        self.last_id += 1;
        let known = KnownCommunicator {
            id: self.last_id,
            ..KnownCommunicator::default()
        };
        self.by_handle.insert(handle, known);
        self.last_id
    }

    /// Returns the id of the communicator that a call has made.
    pub fn made(&mut self, handle: u64, call: &Invocation, finished: &FinishedCall) -> u32 {
        let handle = handle | call.call.handle_mark();
        let (communicator, split) = (self.introduce(handle), as_split(call));
        if let Some(known) = self
            .by_handle
            .get_mut(&handle)
            .filter(|_| call.call.handle_mark() != 0)
        {
            known.inherited = Some(call.enter.shape);
        }
        self.unwritten.push(CommunicatorRecord::Birth(Birth {
            process: 0,
            communicator,
            parent: finished.communicator,
            call: finished.call,
            from_ns: finished.start_ns,
            to_ns: finished.end_ns,
            colour: split.map(|[colour, _]| colour),
            key: split.map_or(0, |[_, key]| key),
            keeps_ranks: split.is_some() && call.call.name != "MPI_Comm_split",
            spawns: call.call.name.starts_with("MPI_Comm_spawn"),
            merges: call.call.name == "MPI_Intercomm_merge",
        }));
        communicator
    }

    /// Returns the id that the handle had.
    pub fn freed(&mut self, handle: u64) -> u32 {
        self.listed.remove(&handle);
        self.by_handle.remove(&handle).map_or(0, |known| known.id)
    }

    /// For a communicator that the process began to free at this time.
    pub fn doubt(&mut self, handle: u64, time_ns: u64) {
        let Some(known) = self.by_handle.get_mut(&handle) else {
            return;
        };
        known.asked = None;
        if std::mem::take(&mut known.read_ns) > time_ns {
            self.unwritten.push(CommunicatorRecord::Members(Membership {
                communicator: known.id,
                withdrawn: true,
                ..Membership::default()
            }));
        }
    }

    pub fn doubt_all(&mut self, time_ns: u64) {
        let mut handles: Vec<u64> = self.by_handle.keys().copied().collect();
        handles.sort_unstable();
        for handle in handles {
            self.doubt(handle, time_ns);
        }
    }

    /// For when frees went unseen, and any handle may have changed hands. A withdrawal does not
    /// reach back past a `Progress`, so old readings stay in force for the old calls.
    pub fn lose_track(&mut self) {
        self.doubt_all(0);
        self.by_handle.clear();
    }

    pub fn neighbours(&mut self, handle: u64, code: &ProcessCode) -> Option<Neighbours> {
        let known = self.by_handle.get_mut(&handle)?;
        known.neighbours = (known.neighbours).or_else(|| ask(code, |it| it.neighbours(handle)));
        known.neighbours
    }

    pub fn neighbour_ranks(&mut self, handle: u64, code: &ProcessCode) -> Option<&[Vec<i32>; 2]> {
        let counts = self.neighbours(handle, code)?;
        let known = &mut self.by_handle.get_mut(&handle)?.neighbour_ranks;
        known
            .get_or_insert_with(|| ask(code, |it| it.neighbour_ranks(handle, counts)))
            .as_ref()
    }

    pub fn write(&mut self, process: u32, sink: &mut dyn RecordSink) {
        for note in self.unwritten.drain(..) {
            sink.put(match note {
                CommunicatorRecord::Shape(it) => {
                    Content::Communicator(Communicator { process, ..it })
                }
                CommunicatorRecord::Members(it) => {
                    Content::Membership(Membership { process, ..it })
                }
                CommunicatorRecord::Birth(it) => Content::Birth(Birth { process, ..it }),
            });
        }
    }
}

fn end_of_reading_ns() -> Option<u64> {
    Some(monotonic_ns()).filter(|_| lease::lapsed_at_ns().is_none())
}

fn peer_group(handle: u64, shape: Shape) -> Group {
    match handle & (WINDOW | FILE) {
        WINDOW => Group::Window,
        FILE => Group::File,
        _ if shape.remote_size > 0 => Group::Remote,
        _ => Group::Local,
    }
}

fn peer_count(shape: Shape) -> u32 {
    (if shape.remote_size > 0 {
        shape.remote_size
    } else {
        shape.size
    }) as u32
}

fn context_among(fields: [u16; CONTEXT_FIELDS], world: u64, code: &ProcessCode) -> Option<u32> {
    let own = code.runtimes.mpi.loaded.as_ref()?.predefined.comm_self?;
    ask(code, |reader| reader.context_among(fields, [world, own]))
}

fn read_members(
    handles: [u64; 2],
    (group, shape): (Group, Shape),
    context: Option<u32>,
    code: &ProcessCode,
) -> Option<Membership> {
    let own = code.runtimes.mpi.loaded.as_ref()?.predefined.comm_self?;
    let whole = Some(peer_count(shape)).filter(|&count| count <= MOST_READ_WHOLE);
    let peer: Vec<u32> = (0..whole.unwrap_or(1)).collect();
    ask(code, |reader| {
        let world_rank = reader.world_ranks(handles, group, &peer)?;
        let leader = match group {
            Group::Remote => reader.world_ranks(handles, Group::Local, &[0])?.pop(),
            _ => world_rank.first().copied(),
        };
        Some(Membership {
            context: context.or_else(|| reader.context([handles[0], handles[1], own])),
            leader,
            peer,
            world_rank,
            ..Membership::default()
        })
    })
}

/// The colour and key with which `MPI_Comm_split` would order the ranks as this call does.
fn as_split(call: &Invocation) -> Option<[i32; 2]> {
    let int = |position: usize| Some(*call.enter.arguments.get(position)? as i32);
    match call.call.name.as_str() {
        _ if call.call.handle_mark() != 0 => Some([0, 0]),
        "MPI_Comm_split" => Some([int(1)?, int(2)?]),
        "MPI_Comm_dup" | "MPI_Comm_dup_with_info" => Some([0, 0]),
        "MPI_Cart_create"
        | "MPI_Graph_create"
        | "MPI_Dist_graph_create"
        | "MPI_Dist_graph_create_adjacent" => {
            let reorder = int(call.call.position(Argument::HandleOut)? - 1)?;
            (reorder == 0).then_some([0, 0])
        }
        _ => None,
    }
}
