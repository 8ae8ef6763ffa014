//! Posts a neighbourhood collective as the messages that it stands for.

use kpx_records::{NO_PEER, Outcome, RequestChange, UNKNOWN_PEER};

use super::CallDecoder;
use super::requests::{Arguments, Posting};
use crate::waits::call_cursor::{CallRow, Envelope, RequestRow};
use crate::waits::communicator::Channel;
use crate::waits::kinds::{Role, SendMode};
use crate::waits::matching::CallEntry;
use crate::waits::observer::ReplayObserver;
use crate::waits::uncertainty::AffectedQueues;

impl<O: ReplayObserver> CallDecoder<'_, '_, O> {
    /// Sends to a partner in this mode, or else receives from it.
    pub(super) fn post_to_partner(
        &mut self,
        (send, channel): (Option<SendMode>, Channel),
        partner: Envelope,
        row: &CallRow,
        entry: CallEntry,
    ) -> Posting {
        let arguments = Arguments {
            role: Role::Message {
                send,
                receives: send.is_none(),
            },
            channel,
            communicator: row.communicator,
            send: partner,
            // One rank can be two neighbours, whose blocks then match in an order of the library's choosing.
            receive: Envelope {
                bytes: -1,
                ..partner
            },
        };
        Posting {
            bytes: partner.bytes.try_into().ok().filter(|&it| it > 0),
            has_status: false,
            ..self.post(arguments, row, entry)
        }
    }

    /// For a call whose partners are not known, so that their queues on a channel are out of step.
    pub(super) fn miss_partners(&mut self, channel: Channel, row: &CallRow) -> Posting {
        if let Some(identity) = self
            .communicator(row.communicator, row)
            .and_then(|it| it.1.identity)
        {
            self.mark_uncertain(
                AffectedQueues::Channel(identity.on(channel)),
                row.start_ns,
                row.end_ns,
            );
        }
        Posting::UNKNOWN
    }

    pub(super) fn post_to_neighbours(
        &mut self,
        row: &CallRow,
        changes: &[RequestRow],
        entry: CallEntry,
    ) -> Vec<Posting> {
        let partners = changes.iter().filter(|it| it.is_partner());
        if partners.clone().next().is_none() {
            if row.outcome != Outcome::Failed {
                self.count_message(
                    row.communicator,
                    Envelope {
                        peer: UNKNOWN_PEER,
                        ..row.send
                    },
                    false,
                    row,
                );
            }
            return vec![self.miss_partners(Channel::Neighbours, row)];
        }
        let post = |partner: &RequestRow| {
            let send = (partner.change == RequestChange::SendsTo).then_some(SendMode::Neighbour);
            self.post_to_partner(
                (send, Channel::Neighbours),
                Envelope {
                    tag: 0,
                    ..partner.status
                },
                row,
                entry,
            )
        };
        partners
            .filter(|it| it.status.peer != NO_PEER)
            .map(post)
            .collect()
    }
}
