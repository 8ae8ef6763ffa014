//! Puts, gets and locks. Each goes to its target, which answers at once or when it is next in MPI.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::{SimEvent, Simulator};
use crate::replay_trace::Protocol;

/// By target and window.
pub type Locks = FxHashMap<(u32, u16), Lock>;

#[derive(Default)]
pub struct Lock {
    /// The messages that asked for it: those that have it, and those that wait their turn.
    holders: Vec<usize>,
    queue: VecDeque<(usize, f64)>,
    released_s: f64,
}

impl Simulator<'_> {
    pub(super) fn access(&mut self, index: usize) {
        let (messages, ends @ [from, to]) = (&self.trace.messages, self.ends(index));
        let (message, origin) = (
            &messages[index],
            &mut self.threads[messages[index].sender as usize],
        );
        let bytes = if message.protocol == Protocol::Put {
            message.bytes.into()
        } else {
            0.0
        };
        let transfer = self.network.transfer(ends, bytes, 1.0, origin.clock_s);
        let level = self.network.level(from, to);
        origin.clock_s += level.cost(bytes).send.0;
        // In shared memory the origin does the copying.
        if from.host == to.host {
            origin.clock_s = origin
                .clock_s
                .max(transfer.arrived_s - level.link.latency.0);
        }
        let key = (message.receiver, message.window);
        match message.protocol {
            Protocol::Put => {
                self.settle(2 * index, transfer.sent_s);
                return self.reach_target(index, transfer.arrived_s);
            }
            Protocol::Get => return self.reach_target(index, transfer.arrived_s),
            Protocol::Unlock => {
                let lock = self.locks.entry(key).or_default();
                lock.holders
                    .retain(|&it| messages[it].sender != message.sender);
                lock.queue
                    .retain(|it| messages[it.0].sender != message.sender);
                lock.released_s = lock.released_s.max(transfer.arrived_s);
            }
            _ => self
                .locks
                .entry(key)
                .or_default()
                .queue
                .push_back((index, transfer.arrived_s)),
        }
        let is_shared = |index: usize| messages[index].protocol == Protocol::SharedLock;
        while let Some(lock) = self.locks.get_mut(&key)
            && let Some((next, asked_s)) = (lock.queue).pop_front_if(|next| {
                lock.holders
                    .first()
                    .is_none_or(|&it| is_shared(it) && is_shared(next.0))
            })
        {
            let free_s = if lock.holders.is_empty() {
                lock.released_s
            } else {
                0.0
            };
            lock.holders.push(next);
            self.reach_target(next, asked_s.max(free_s));
        }
    }

    fn reach_target(&mut self, index: usize, time_s: f64) {
        // No receive has to come first.
        self.offers_s[index] = -1.0;
        self.schedule(time_s, SimEvent::Offer(index as u32));
    }

    pub(super) fn answer(&mut self, index: usize, now_s: f64) {
        let (message, [from, to]) = (&self.trace.messages[index], self.ends(index));
        let done_s = match message.protocol {
            Protocol::Get => {
                self.network
                    .transfer([to, from], message.bytes.into(), 1.0, now_s)
                    .arrived_s
            }
            _ => self.network.signal(to, from, now_s),
        };
        self.settle(2 * index, done_s);
        self.settle(2 * index + 1, done_s);
    }
}
