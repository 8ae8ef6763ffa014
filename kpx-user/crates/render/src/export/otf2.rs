//! An OTF2 archive: calls as regions, and their messages, collectives and accesses between world ranks.

/// Calls a function of the library on the writer's archive, or on a writer of that archive.
macro_rules! call {
    ($self:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: handles come from the open archive and were checked for null, the pointers
        // outlive the call, and one thread makes all calls.
        $self.library.check(unsafe { ($self.library.$function)($($argument),*) })?
    };
}

mod collectives;
mod library;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Result, ensure};

pub use self::library::Otf2Library;
use kpx_analysis::events::{CallEvent, Event, EventIndex, Group};
use kpx_records::RequestChange;
use kpx_records::calls::{Call, CallId, Operation, Pattern};
use kpx_records::wording::plain;

use self::library::{ALWAYS_FLUSH, Handle};
use super::EventWriter;

/// The archive's name in its folder.
pub const NAME: &str = "traces";

const MODE_WRITE: u8 = 0;
const SUBSTRATE_POSIX: u8 = 1;
const COMPRESSION_NONE: u8 = 1;
/// The least allowed, as each thread has one in memory.
const EVENT_CHUNK_BYTES: u64 = 256 << 10;
/// A definition has to fit in a chunk, and that of the world has every rank.
const DEFINITION_BYTES_PER_RANK: u64 = 10;
const PARADIGM_MPI: u8 = 4;
const KIND_PROCESS: u8 = 1;
const KIND_CPU_THREAD: u8 = 1;
const GROUP_OF_LOCATIONS: u8 = 4;
const GROUP_OF_RANKS: u8 = 5;
const UNDEFINED: u32 = u32::MAX;
const WORLD: u32 = 0;
/// Events on its communicator name their peers by world rank.
const GLOBAL_MEMBERS: u32 = 1;

pub struct Otf2Writer<'a> {
    library: &'a Otf2Library,
    event_index: &'a EventIndex<'a>,
    archive: Handle,
    /// By track: its writer, and the number of its events.
    locations: Vec<(Handle, u64)>,
    /// By call: its region.
    regions: BTreeMap<u32, u32>,
    /// By their numbers in the messages: those but the world, each with its id and the ranks that used it.
    communicators: BTreeMap<u32, (u32, BTreeSet<u64>)>,
    /// By track: the requests that are yet to complete. A send's is even, and a receive's odd.
    pending: BTreeSet<(u32, u64)>,
    /// By region.
    calls: Vec<Option<&'static Call>>,
    collectives: collectives::OpenCollectives,
    windows: windows::Windows,
    last_ns: u64,
    strings: u32,
}

fn valid(handle: Handle) -> Result<Handle> {
    ensure!(!handle.is_null(), "OTF2 cannot make its files");
    Ok(handle)
}

impl<'a> Otf2Writer<'a> {
    pub fn new(
        library: &'a Otf2Library,
        event_index: &'a EventIndex<'a>,
        folder: &Path,
    ) -> Result<Self> {
        let (folder, name) = (
            CString::new(folder.as_os_str().as_bytes())?,
            CString::new(NAME)?,
        );
        let definition_bytes =
            EVENT_CHUNK_BYTES + DEFINITION_BYTES_PER_RANK * event_index.tracks.len() as u64;
        // SAFETY: both strings outlive the call, which copies them.
        let archive = valid(unsafe {
            (library.open)(
                folder.as_ptr(),
                name.as_ptr(),
                MODE_WRITE,
                EVENT_CHUNK_BYTES,
                definition_bytes,
                SUBSTRATE_POSIX,
                COMPRESSION_NONE,
            )
        })?;
        let mut writer = Self {
            library,
            event_index,
            archive,
            locations: Vec::new(),
            regions: BTreeMap::new(),
            communicators: BTreeMap::new(),
            pending: BTreeSet::new(),
            calls: Vec::new(),
            collectives: collectives::OpenCollectives::default(),
            windows: windows::Windows::default(),
            last_ns: event_index.start_ns,
            strings: 0,
        };
        call!(writer.set_flush(archive, &ALWAYS_FLUSH, null_mut()));
        call!(writer.set_serial(archive));
        call!(writer.set_creator(archive, c"kpx-trace".as_ptr()));
        call!(writer.open_events(archive));
        for location in 0..event_index.tracks.len() as u64 {
            // SAFETY: the archive is open.
            let handle = valid(unsafe { (library.event_writer)(archive, location) })?;
            writer.locations.push((handle, 0));
        }
        Ok(writer)
    }

    fn string(&mut self, global: Handle, text: &str) -> Result<u32> {
        let (text, id) = (CString::new(plain(text))?, self.strings);
        call!(self.string(global, id, text.as_ptr()));
        self.strings += 1;
        Ok(id)
    }

    fn define_regions(&mut self, global: Handle) -> Result<()> {
        let nothing = self.string(global, "")?;
        let by_region: BTreeMap<u32, u32> = self.regions.iter().map(|(&a, &b)| (b, a)).collect();
        for (id, call) in by_region {
            let text = self.event_index.catalog.call_name(call);
            let (name, role) = (self.string(global, text)?, role(text));
            call!(self.region(
                global,
                id,
                name,
                name,
                nothing,
                role,
                PARADIGM_MPI,
                0,
                nothing,
                0,
                0
            ));
        }
        Ok(())
    }

    fn define_system(&mut self, global: Handle) -> Result<()> {
        let tracks = &self.event_index.tracks;
        let (machine, node) = (
            self.string(global, "machine")?,
            self.string(global, "node")?,
        );
        call!(self.node(global, 0, machine, machine, UNDEFINED));
        let hosts: BTreeSet<&str> = tracks.iter().map(|it| it.host.as_str()).collect();
        let hosts: BTreeMap<&str, u32> = hosts.into_iter().zip(1..).collect();
        for (host, &id) in &hosts {
            let name = self.string(global, host)?;
            call!(self.node(global, id, name, node, 0));
        }
        let mut main_threads = Vec::new();
        for (location, track) in (0..).zip(tracks) {
            let (process, host) = (track.place as u32, hosts[track.host.as_str()]);
            if track.is_main {
                let name = self.string(global, &format!("MPI Rank {}", track.rank))?;
                call!(self.process(global, process, name, KIND_PROCESS, host, UNDEFINED));
                main_threads.push(location);
            }
            let name = self.string(global, &format!("{} {}", track.name, track.tid))?;
            let events = self.locations[location as usize].1;
            call!(self.location(global, location, name, KIND_CPU_THREAD, events, process));
        }
        let (name, size) = (
            self.string(global, "MPI_COMM_WORLD")?,
            main_threads.len() as u32,
        );
        let ranks: Vec<u64> = (0..size.into()).collect();
        for (id, kind, members) in [
            (0, GROUP_OF_LOCATIONS, main_threads.as_ptr()),
            (1, GROUP_OF_RANKS, ranks.as_ptr()),
        ] {
            call!(self.group(global, id, name, kind, PARADIGM_MPI, 0, size, members));
        }
        call!(self.communicator(global, WORLD, name, 1, UNDEFINED, 0));
        let first_group = self.define_epochs(global)?;
        let others = BTreeMap::from_iter(std::mem::take(&mut self.communicators).into_values());
        for (id, ranks) in others {
            let (name, ranks) = (
                self.string(global, &format!("communicator {id}"))?,
                Vec::from_iter(ranks),
            );
            let (size, members) = (ranks.len() as u32, ranks.as_ptr());
            call!(self.group(
                global,
                first_group + id - 1,
                name,
                GROUP_OF_RANKS,
                PARADIGM_MPI,
                GLOBAL_MEMBERS,
                size,
                members
            ));
            call!(self.communicator(global, id, name, first_group + id - 1, WORLD, 0));
        }
        self.define_windows(global)
    }

    /// The id of a communicator that has at least these members.
    fn communicator(&mut self, number: u32, places: impl IntoIterator<Item = u64>) -> u32 {
        if number == 0 {
            return WORLD;
        }
        let new = (self.communicators.len() as u32 + 1, BTreeSet::new());
        let (id, ranks) = self.communicators.entry(number).or_insert(new);
        ranks.extend(places);
        *id
    }

    fn communicator_of(&mut self, group: &Group) -> u32 {
        let known = self
            .communicators
            .get(&group.number)
            .map_or(0, |it| it.1.len());
        let places = if known < group.places.len() {
            &group.places[..]
        } else {
            &[]
        };
        self.communicator(group.number, places.iter().map(|&it| it.into()))
    }

    /// The peer, communicator, tag and size of a message, as its sender or its receiver gives them.
    fn envelope(&mut self, message: u32, is_sent: bool) -> (u32, u32, u32, u64) {
        let it = self.event_index.messages[message as usize];
        let places =
            [it.sender, it.receiver].map(|it| self.event_index.tracks[it as usize].place as u64);
        let communicator = self.communicator(it.communicator, places);
        (
            places[usize::from(is_sent)] as u32,
            communicator,
            it.tag as u32,
            it.bytes.max(0) as u64,
        )
    }

    /// Returns the number of records. Readers pair messages in the order in which they were posted.
    fn write_messages(&mut self, handle: Handle, call: &CallEvent) -> Result<usize> {
        let (track, from_ns, to_ns) = (call.track, call.row.start_ns, call.row.end_ns);
        let of_receive = |message: u32| 2 * u64::from(message) + 1;
        let with_change = |change| {
            (call.requests.iter())
                .filter(move |it| it.change == change)
                .map(|it| it.request << 1)
        };
        let mut records = call.sent.len() + call.received.len();
        for &message in call.sent {
            let (peer, comm, tag, bytes) = self.envelope(message, true);
            match with_change(RequestChange::Posted).next() {
                Some(request) if self.pending.insert((track, request)) => {
                    call!(self.start_send(
                        handle,
                        null_mut(),
                        from_ns,
                        peer,
                        comm,
                        tag,
                        bytes,
                        request
                    ));
                }
                _ => call!(self.send(handle, null_mut(), from_ns, peer, comm, tag, bytes)),
            }
        }
        for &message in call.posted.iter().filter(|it| !call.received.contains(it)) {
            self.pending.insert((track, of_receive(message)));
            call!(self.start_receive(handle, null_mut(), from_ns, of_receive(message)));
            records += 1;
        }
        for &message in call.received {
            let ((peer, comm, tag, bytes), request) =
                (self.envelope(message, false), of_receive(message));
            match self.pending.remove(&(track, request)) {
                true => call!(self.end_receive(
                    handle,
                    null_mut(),
                    to_ns,
                    peer,
                    comm,
                    tag,
                    bytes,
                    request
                )),
                false => call!(self.receive(handle, null_mut(), to_ns, peer, comm, tag, bytes)),
            }
        }
        for request in
            with_change(RequestChange::Completed).chain(with_change(RequestChange::Freed))
        {
            if self.pending.remove(&(track, request)) {
                call!(self.end_send(handle, null_mut(), to_ns, request));
                records += 1;
            }
        }
        Ok(records)
    }
}

impl EventWriter for Otf2Writer<'_> {
    fn write(&mut self, event: Event) -> Result<()> {
        let Event::Call(call) = event else {
            return Ok(());
        };
        let new = self.regions.len() as u32;
        let region = *self.regions.entry(call.row.call).or_insert(new);
        if region == new {
            self.calls.push(
                CallId::of_symbol(self.event_index.catalog.call_name(call.row.call))
                    .map(CallId::call),
            );
        }
        let (handle, _) = self.locations[call.track as usize];
        let (from_ns, to_ns) = (call.row.start_ns, call.row.end_ns);
        call!(self.enter(handle, null_mut(), from_ns, region));
        let records = 2 + match self.calls[region as usize] {
            Some(known)
                if known.operation == Operation::OneSided && !known.makes_communicator() =>
            {
                self.write_access(handle, known, &call)?
            }
            known => {
                let begun = self.begin_collectives(handle, known, &call)?;
                begun
                    + self.write_messages(handle, &call)?
                    + self.end_collectives(handle, known, &call)?
            }
        };
        self.locations[call.track as usize].1 += records as u64;
        call!(self.leave(handle, null_mut(), to_ns, region));
        self.last_ns = self.last_ns.max(to_ns);
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        let archive = self.archive;
        for &(handle, _) in &self.locations {
            call!(self.close_event_writer(archive, handle));
        }
        call!(self.close_events(archive));
        // Readers expect each location's file of definitions, though it is empty.
        call!(self.open_locals(archive));
        for location in 0..self.locations.len() as u64 {
            // SAFETY: the archive is open.
            let local = valid(unsafe { (self.library.local_writer)(archive, location) })?;
            call!(self.close_local_writer(archive, local));
        }
        call!(self.close_locals(archive));
        // SAFETY: the archive is open.
        let global = valid(unsafe { (self.library.global_writer)(archive) })?;
        let (start_ns, unix_ns) = (self.event_index.start_ns, self.event_index.start_unix_ns);
        let length_ns = self.last_ns - start_ns + 1;
        call!(self.clock(global, 1_000_000_000, start_ns, length_ns, unix_ns));
        self.define_regions(global)?;
        self.define_system(global)?;
        call!(self.close(archive));
        Ok(())
    }
}

/// `OTF2_RegionRole`.
fn role(call: &str) -> u8 {
    use Operation::{Collective, Complete, File, Message, OneSided, Probe, Start};
    match CallId::of_symbol(call).map(|id| id.call().operation) {
        Some(Collective(Pattern::Barrier)) => 15,
        Some(Collective(Pattern::Broadcast | Pattern::Scatter)) => 23,
        Some(Collective(Pattern::Reduce | Pattern::Gather)) => 24,
        Some(Collective(_)) => 25,
        Some(File) => 27,
        Some(Message | Probe | Start | Complete) => 28,
        Some(OneSided) => 29,
        _ => 1,
    }
}
