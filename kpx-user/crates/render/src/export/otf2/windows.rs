//! The records of one-sided calls.

use std::collections::BTreeMap;
use std::ptr::null_mut;

use anyhow::Result;
use kpx_analysis::events::CallEvent;
use kpx_records::Outcome;
use kpx_records::calls::{Argument, Call, WindowCall};

use super::library::Handle;
use super::{GLOBAL_MEMBERS, GROUP_OF_RANKS, Otf2Writer, PARADIGM_MPI, UNDEFINED};

const BARRIER: u8 = 0;
const DESTROY_HANDLE: u8 = 18;
const SYNCHRONIZES_PROCESSES: u32 = 1;
const SYNCHRONIZES_ALL: u32 = 3;
/// After the two of the world.
const FIRST_GROUP: u32 = 2;

#[derive(Default)]
pub struct Windows {
    /// By their communicators' ids.
    ids: BTreeMap<u32, u32>,
    /// By their members.
    groups: BTreeMap<Vec<u64>, u32>,
    /// By track and window: the accesses that are under way, with their targets.
    accesses: BTreeMap<(u32, u32), Vec<(u32, u64)>>,
    /// By track, window and whether it is that of an exposure: the group of an open epoch.
    epochs: BTreeMap<(u32, u32, bool), u32>,
    last_access: u64,
}

/// `OTF2_RmaAtomicType`; `None` for a put or a get.
fn atomic_kind(call: &Call) -> Option<u8> {
    let name = call.name.to_ascii_lowercase();
    let kinds = [
        ("get_accumulate", 7),
        ("fetch_and_op", 7),
        ("compare_and_swap", 3),
        ("accumulate", 0),
    ];
    kinds
        .into_iter()
        .find(|it| name.contains(it.0))
        .map(|it| it.1)
}

impl Otf2Writer<'_> {
    /// Returns the number of records.
    pub(super) fn write_access(
        &mut self,
        handle: Handle,
        known: &Call,
        call: &CallEvent,
    ) -> Result<usize> {
        let Some((group, kind)) = call.group.zip(known.on_window()) else {
            return Ok(0);
        };
        let (communicator, new) = (self.communicator_of(group), self.windows.ids.len() as u32);
        let window = *self.windows.ids.entry(communicator).or_insert(new);
        let (row, place) = (&call.row, |rank: i32| {
            group.places.get(rank as usize).copied()
        });
        let (from_ns, to_ns, target) = (row.start_ns, row.end_ns, place(row.send.peer));
        let epoch = (
            call.track,
            window,
            matches!(kind, WindowCall::Post | WindowCall::Wait),
        );
        match kind {
            WindowCall::Transfer => target.map_or(Ok(0), |it| {
                self.write_transfer(handle, known, call, [window, it])
            }),
            WindowCall::Fence | WindowCall::Free => {
                call!(self.begin_on_window(handle, null_mut(), from_ns));
                let completed = self.complete_accesses(handle, call, window, None)?;
                let operation = if kind == WindowCall::Fence {
                    BARRIER
                } else {
                    DESTROY_HANDLE
                };
                call!(self.end_on_window(
                    handle,
                    null_mut(),
                    to_ns,
                    operation,
                    SYNCHRONIZES_ALL,
                    window,
                    UNDEFINED,
                    0,
                    0
                ));
                Ok(completed + 2)
            }
            WindowCall::Post | WindowCall::Start if !call.requests.is_empty() => {
                let members = call
                    .requests
                    .iter()
                    .filter_map(|it| place(it.status.peer).map(u64::from));
                let new = FIRST_GROUP + self.windows.groups.len() as u32;
                let id = *self.windows.groups.entry(members.collect()).or_insert(new);
                self.windows.epochs.insert(epoch, id);
                call!(self.group_sync(
                    handle,
                    null_mut(),
                    to_ns,
                    SYNCHRONIZES_PROCESSES,
                    window,
                    id
                ));
                Ok(1)
            }
            WindowCall::Complete | WindowCall::Wait if row.outcome != Outcome::NothingYet => {
                let completed = if epoch.2 {
                    0
                } else {
                    self.complete_accesses(handle, call, window, None)?
                };
                let Some(id) = self.windows.epochs.remove(&epoch) else {
                    return Ok(completed);
                };
                call!(self.group_sync(handle, null_mut(), to_ns, SYNCHRONIZES_ALL, window, id));
                Ok(completed + 1)
            }
            WindowCall::Lock => {
                let is_shared = row.send.tag != 1;
                call!(self.lock(
                    handle,
                    null_mut(),
                    from_ns,
                    window,
                    target.unwrap_or(UNDEFINED),
                    0,
                    is_shared.into()
                ));
                Ok(1)
            }
            WindowCall::Unlock => {
                let completed = self.complete_accesses(handle, call, window, target)?;
                call!(self.unlock(
                    handle,
                    null_mut(),
                    to_ns,
                    window,
                    target.unwrap_or(UNDEFINED),
                    0
                ));
                Ok(completed + 1)
            }
            WindowCall::Flush { .. } => self.complete_accesses(handle, call, window, target),
            _ => Ok(0),
        }
    }

    fn write_transfer(
        &mut self,
        handle: Handle,
        known: &Call,
        call: &CallEvent,
        [window, target]: [u32; 2],
    ) -> Result<usize> {
        self.windows.last_access += 1;
        let (id, from_ns) = (self.windows.last_access, call.row.start_ns);
        let [sent, received] =
            [call.row.send.bytes, call.row.receive.bytes].map(|it| it.max(0) as u64);
        match atomic_kind(known) {
            Some(kind) => call!(self.atomic(
                handle,
                null_mut(),
                from_ns,
                window,
                target,
                kind,
                sent,
                received,
                id
            )),
            None if known.has(Argument::SendType) => {
                call!(self.put(handle, null_mut(), from_ns, window, target, sent, id))
            }
            None => call!(self.get(handle, null_mut(), from_ns, window, target, received, id)),
        }
        self.windows
            .accesses
            .entry((call.track, window))
            .or_default()
            .push((target, id));
        Ok(1)
    }

    fn complete_accesses(
        &mut self,
        handle: Handle,
        call: &CallEvent,
        window: u32,
        target: Option<u32>,
    ) -> Result<usize> {
        let open = self
            .windows
            .accesses
            .entry((call.track, window))
            .or_default();
        let completed =
            Vec::from_iter(open.extract_if(.., |it| target.is_none_or(|target| target == it.0)));
        for &(_, id) in &completed {
            call!(self.complete_access(handle, null_mut(), call.row.end_ns, window, id));
        }
        Ok(completed.len())
    }

    /// Returns the first id of a group that is left.
    pub(super) fn define_epochs(&mut self, global: Handle) -> Result<u32> {
        let groups = std::mem::take(&mut self.windows.groups);
        for (id, members) in BTreeMap::from_iter(groups.iter().map(|(members, &id)| (id, members)))
        {
            let name = self.string(global, "group of an epoch")?;
            call!(self.group(
                global,
                id,
                name,
                GROUP_OF_RANKS,
                PARADIGM_MPI,
                GLOBAL_MEMBERS,
                members.len() as u32,
                members.as_ptr()
            ));
        }
        Ok(FIRST_GROUP + groups.len() as u32)
    }

    pub(super) fn define_windows(&mut self, global: Handle) -> Result<()> {
        for (id, communicator) in BTreeMap::from_iter(
            std::mem::take(&mut self.windows.ids)
                .into_iter()
                .map(|(communicator, id)| (id, communicator)),
        ) {
            let name = self.string(global, &format!("window {id}"))?;
            call!(self.window(global, id, name, communicator, 0));
        }
        Ok(())
    }
}
