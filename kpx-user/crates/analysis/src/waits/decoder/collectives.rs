//! Posts collective calls, each with whom it may have to wait for.

use kpx_records::{NO_PEER, Outcome, UNKNOWN_PEER};

use super::requests::{Posting, PreparedCollective};
use super::{CallDecoder, MOST_REQUESTS, NEVER_BLOCKING_BYTES};
use crate::waits::call_cursor::{CallRow, RequestRow};
use crate::waits::communicator::{CommunicatorId, ResolvedCommunicator};
use crate::waits::kinds::{CallKind, Flow, Role};
use crate::waits::matching::{CallEntry, Dependence, MemberSlot, Operation, Side};
use crate::waits::observer::{PostedOperation, ReplayObserver};
use crate::waits::results::WaitKind;
use crate::waits::uncertainty::AffectedQueues;

impl<O: ReplayObserver> CallDecoder<'_, '_, O> {
    pub(super) fn prepare_collective(
        &mut self,
        request: u64,
        row: &CallRow,
        changes: &[RequestRow],
    ) {
        let requests = &mut *self.requests;
        if requests
            .prepared_collectives
            .len()
            .max(requests.prepared_counts.len())
            > MOST_REQUESTS
        {
            (requests.prepared_collectives, requests.prepared_counts) = Default::default();
        }
        let count = requests
            .prepared_counts
            .entry((row.communicator, row.call))
            .or_default();
        *count = count.wrapping_add(1);
        let prepared = PreparedCollective {
            row: *row,
            partners: changes.into(),
            ordinal: *count,
        };
        requests.prepared_collectives.insert(request, prepared);
    }

    /// `None` if the request is none.
    pub(super) fn start_collective(
        &mut self,
        request: u64,
        start: &CallRow,
        entry: CallEntry,
    ) -> Option<()> {
        let prepared = self.requests.prepared_collectives.get(&request)?.clone();
        let row = CallRow {
            start_ns: start.start_ns,
            end_ns: start.end_ns,
            ..prepared.row
        };
        if let Role::Collective(flow) = self.context.kinds.of(row.call).role {
            let posting = self.post_collective(flow, &row, Some(&prepared), entry);
            self.note_own_block(self.context.kinds.of(row.call), &prepared.partners);
            self.await_completion(request, posting, start);
        } else {
            let postings = self.post_to_neighbours(
                &CallRow {
                    call: start.call,
                    ..row
                },
                &prepared.partners,
                entry,
            );
            self.await_all(request, postings, start);
        }
        Some(())
    }

    #[inline]
    pub(super) fn note_own_block(&mut self, kind: CallKind, changes: &[RequestRow]) {
        if kind.pattern.is_some()
            && let Some(own) = changes
                .first()
                .filter(|it| it.is_partner() && it.status.peer >= 0)
        {
            self.context.observer.keep_bytes(own.status.bytes);
        }
    }

    pub(super) fn post_collective(
        &mut self,
        flow: Flow,
        row: &CallRow,
        prepared: Option<&PreparedCollective>,
        entry: CallEntry,
    ) -> Posting {
        let (view, kind) = (&self.context.view, self.context.kinds.of(row.call));
        let coverage = prepared.map_or(view.collectives, |_| view.messages);
        // A call on a window or file that is not known puts no communicator's calls out of step.
        let is_unknown = || {
            self.communicator(row.communicator, row)
                .and_then(|it| it.1.identity)
                .is_none()
        };
        if !self.follows(coverage, row) || kind.has_object && is_unknown() {
            return Posting::UNKNOWN;
        }
        self.context.collectives.counts.seen += 1;
        let Some((local, resolved, communicator)) = (self.communicator(row.communicator, row))
            .and_then(|(local, resolved)| Some((local, resolved, resolved.identity?)))
        else {
            self.mark_uncertain(AffectedQueues::OtherCollectives, row.start_ns, row.end_ns);
            return Posting::UNKNOWN;
        };
        let is_inter = resolved.remote_size > 0;
        let root = u32::try_from(row.send.peer).ok().filter(|_| !is_inter);
        let side = Side::Collective(dependence(flow, row, resolved));
        let mut operation = Operation::new(side, entry, row.end_ns);
        operation.is_shared = resolved.members() > 2 && side != Side::Collective(Dependence::Root);
        operation.source = root.unwrap_or(u32::MAX);
        (operation.tag, operation.bytes) = (row.call as i32, row.receive.bytes);
        operation.follows_no_gap = match prepared {
            Some(prepared) => self.began_in(coverage, Some(prepared.row.start_ns)),
            None => {
                self.follows_no_gap(local, resolved.is_world, coverage)
                    && (resolved.is_world
                        || local.born_ns > Some(self.process.unknown_collective_ns))
            }
        };
        let slot = MemberSlot {
            communicator: prepared.map_or(communicator, |it| {
                CommunicatorId::of((communicator, row.call, it.ordinal))
            }),
            is_world: resolved.is_world && prepared.is_none(),
            is_started: prepared.is_some(),
            process: self.index,
            place: (resolved.is_second_group, resolved.rank),
            members: resolved.members(),
        };
        let context = &mut *self.context;
        let outgoing = context.operations.add(operation);
        let bytes = [row.send.bytes, row.receive.bytes];
        if kind.pattern.is_some() && row.send.bytes > 0 {
            context.observer.send_bytes(row.send.bytes as u64);
        }
        let posted = PostedOperation::Collective {
            pattern: kind.pattern,
            bytes,
            is_between_groups: is_inter,
        };
        context.observer.post(outgoing, posted);
        let traced = || resolved.traced(self.process.job, context.directory);
        (context.collectives).enter(slot, outgoing, traced, context.operations);
        Posting {
            outgoing,
            ..Posting::NOTHING
        }
    }
}

fn dependence(flow: Flow, row: &CallRow, communicator: &ResolvedCommunicator) -> Dependence {
    let is_inter = communicator.remote_size > 0;
    let root = row.send.peer;
    // The recording has no number for `MPI_ROOT`.
    let is_root = match is_inter {
        true => root == UNKNOWN_PEER,
        false => u32::try_from(root) == Ok(communicator.rank),
    };
    let obtains_data = row.receive.bytes > 0 && row.outcome != Outcome::Failed;
    let everyone = |kind, surely: bool| Dependence::Everyone {
        surely: surely && !is_inter && row.outcome != Outcome::Failed,
        kind,
    };
    match flow {
        Flow::Barrier => everyone(WaitKind::WaitAtCollective, true),
        Flow::AmongAll => everyone(WaitKind::WaitAtCollective, obtains_data),
        Flow::AmongSome => everyone(WaitKind::WaitAtCollective, false),
        Flow::Prefix if obtains_data => Dependence::LowerRanks,
        Flow::Prefix => everyone(WaitKind::WaitAtCollective, false),
        _ if root == NO_PEER => Dependence::Nobody,
        Flow::ToRoot { needs_all } if is_root => {
            everyone(WaitKind::EarlyReduce, needs_all && obtains_data)
        }
        Flow::FromRoot if !is_root && obtains_data && !is_inter => Dependence::Root,
        Flow::FromRoot if !is_root => everyone(WaitKind::LateBroadcast, false),
        // What is left only sends.
        _ if (0..NEVER_BLOCKING_BYTES).contains(&row.send.bytes) => Dependence::Nobody,
        _ => everyone(WaitKind::LateReceiver, false),
    }
}
