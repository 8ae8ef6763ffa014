//! The records of collective calls: blocking, non-blocking and persistent.

use std::collections::BTreeMap;
use std::ptr::null_mut;

use anyhow::Result;
use kpx_analysis::events::CallEvent;
use kpx_records::RequestChange;
use kpx_records::calls::{Argument, Call, Mode, Operation};

use super::library::Handle;
use super::{Otf2Writer, UNDEFINED};

/// By their numbers as `OTF2_CollectiveOp`.
const OPERATIONS: [&str; 17] = [
    "barrier",
    "bcast",
    "gather",
    "gatherv",
    "scatter",
    "scatterv",
    "allgather",
    "allgatherv",
    "alltoall",
    "alltoallv",
    "alltoallw",
    "allreduce",
    "reduce",
    "reduce_scatter",
    "scan",
    "exscan",
    "reduce_scatter_block",
];
const CREATE_HANDLE: u8 = 17;

#[derive(Clone, Copy)]
struct Collective {
    operation: u8,
    communicator: u32,
    root: u32,
    bytes: [u64; 2],
}

/// By rank and request, with whether it is under way and whether it is persistent.
#[derive(Default)]
pub struct OpenCollectives(BTreeMap<(usize, u64), (Collective, bool, bool)>);

fn operation(call: &Call) -> Option<u8> {
    if call.makes_communicator()
        && call.mode == Mode::Blocking
        && call.name != "MPI_Comm_create_group"
    {
        return Some(CREATE_HANDLE);
    }
    matches!(call.operation, Operation::Collective(_)).then_some(())?;
    let name = call.name["MPI_".len() + usize::from(call.mode == Mode::Immediate)..]
        .trim_end_matches("_init");
    OPERATIONS
        .iter()
        .position(|it| it.eq_ignore_ascii_case(name))
        .map(|it| it as u8)
}

impl Otf2Writer<'_> {
    fn collective(&mut self, known: Option<&Call>, call: &CallEvent) -> Option<Collective> {
        let (group, operation, row) = (call.group?, operation(known?)?, &call.row);
        let root = known?
            .has(Argument::Root)
            .then(|| group.places.get(row.send.peer as usize));
        Some(Collective {
            operation,
            communicator: self.communicator_of(group),
            root: root.flatten().copied().unwrap_or(UNDEFINED),
            bytes: [row.send.bytes, row.receive.bytes].map(|it| it.max(0) as u64),
        })
    }

    /// This and the next return the number of records.
    pub(super) fn begin_collectives(
        &mut self,
        handle: Handle,
        known: Option<&Call>,
        call: &CallEvent,
    ) -> Result<usize> {
        let (place, from_ns) = (
            self.event_index.tracks[call.track as usize].place,
            call.row.start_ns,
        );
        let (collective, mut records) = (self.collective(known, call), 0);
        if collective.is_some() && known.is_some_and(|it| it.mode == Mode::Blocking) {
            call!(self.begin_collective(handle, null_mut(), from_ns));
            return Ok(1);
        }
        for change in call.requests {
            let (key, is_prepared) = (
                (place, change.request),
                change.change == RequestChange::Prepared,
            );
            if is_prepared || change.change == RequestChange::Posted {
                self.collectives
                    .0
                    .extend(collective.map(|it| (key, (it, false, is_prepared))));
            }
            if matches!(
                change.change,
                RequestChange::Posted | RequestChange::Started
            ) && let Some((_, is_under_way, _)) = self.collectives.0.get_mut(&key)
            {
                *is_under_way = true;
                call!(self.start_collective(
                    handle,
                    null_mut(),
                    from_ns,
                    request_id(change.request)
                ));
                records += 1;
            }
        }
        Ok(records)
    }

    pub(super) fn end_collectives(
        &mut self,
        handle: Handle,
        known: Option<&Call>,
        call: &CallEvent,
    ) -> Result<usize> {
        let (place, to_ns) = (
            self.event_index.tracks[call.track as usize].place,
            call.row.end_ns,
        );
        if let Some(it) = self.collective(known.filter(|it| it.mode == Mode::Blocking), call) {
            call!(self.end_collective(
                handle,
                null_mut(),
                to_ns,
                it.operation,
                it.communicator,
                it.root,
                it.bytes[0],
                it.bytes[1]
            ));
            return Ok(1);
        }
        let mut records = 0;
        for change in call
            .requests
            .iter()
            .filter(|it| matches!(it.change, RequestChange::Completed | RequestChange::Freed))
        {
            let key = (place, change.request);
            let Some((it, is_under_way, is_persistent)) = self.collectives.0.remove(&key) else {
                continue;
            };
            if is_under_way {
                let id = request_id(change.request);
                call!(self.complete_collective(
                    handle,
                    null_mut(),
                    to_ns,
                    it.operation,
                    it.communicator,
                    it.root,
                    it.bytes[0],
                    it.bytes[1],
                    id
                ));
                records += 1;
            }
            if is_persistent && change.change == RequestChange::Completed {
                self.collectives.0.insert(key, (it, false, true));
            }
        }
        Ok(records)
    }
}

/// Even, as a send's is, with which it shares the numbers of requests.
fn request_id(request: u64) -> u64 {
    request << 1
}
