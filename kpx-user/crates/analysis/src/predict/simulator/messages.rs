//! The eager and rendezvous protocols.

use super::{SimEvent, SimState, Simulator};
use crate::platform::Rendezvous;
use crate::predict::network::ThreadLocation;
use crate::replay_trace::{NOBODY, Protocol};

impl Simulator<'_> {
    #[inline]
    pub(super) fn ends(&self, index: usize) -> [ThreadLocation; 2] {
        let (message, places) = (&self.trace.messages[index], &self.target.places);
        let receiver = if message.receiver == NOBODY {
            message.sender
        } else {
            message.receiver
        };
        [message.sender, receiver].map(|thread| places[thread as usize])
    }

    /// `None` for an eager message.
    #[inline]
    pub(super) fn handshake(&self, index: usize) -> Option<Rendezvous> {
        let (message, [from, to]) = (&self.trace.messages[index], self.ends(index));
        let link = &self.target.links[usize::from(from.host != to.host)];
        match message.protocol {
            Protocol::BySize if f64::from(message.bytes) <= link.eager_limit.0 => None,
            Protocol::Eager => None,
            Protocol::BySize | Protocol::Synchronous => Some(link.rendezvous),
            Protocol::AfterPost => Some(Rendezvous::Background),
            _ if link.rendezvous == Rendezvous::Pull && !self.target.needs_targets => {
                Some(Rendezvous::Background)
            }
            _ => Some(link.rendezvous),
        }
    }

    /// The CPU time that the call which completes a receive still has to spend on it.
    #[inline]
    pub(super) fn receive_s(&mut self, index: usize) -> f64 {
        if self.handshake(index) == Some(Rendezvous::Pull) {
            return 0.0;
        }
        let ([from, to], bytes) = (self.ends(index), self.trace.messages[index].bytes);
        self.network.level(from, to).cost(bytes.into()).receive.0
    }

    #[inline]
    pub(super) fn send(&mut self, index: usize) {
        let (message, [from, to]) = (&self.trace.messages[index], self.ends(index));
        if message.protocol.is_one_sided() {
            return self.access(index);
        }
        let Some(style) = self.handshake(index) else {
            return self.push(index, self.threads[message.sender as usize].clock_s, true);
        };
        let sender = &mut self.threads[message.sender as usize];
        let offered_s = self.network.signal(from, to, sender.clock_s);
        sender.clock_s += self.network.level(from, to).empty.send.0;
        sender.open_handshakes += u32::from(style == Rendezvous::Push);
        self.schedule(offered_s, SimEvent::Offer(index as u32));
    }

    /// Puts the data on the link.
    #[inline]
    fn push(&mut self, index: usize, now_s: f64, takes_cpu: bool) {
        let (message, [from, to]) = (&self.trace.messages[index], self.ends(index));
        let bytes = f64::from(message.bytes);
        let transfer = self.network.transfer([from, to], bytes, 1.0, now_s);
        if takes_cpu {
            let cost_s = self.network.level(from, to).cost(bytes).send.0;
            self.spend(message.sender as usize, now_s, cost_s);
        }
        self.settle(2 * index, transfer.sent_s);
        self.settle(2 * index + 1, transfer.arrived_s);
    }

    #[inline]
    fn spend(&mut self, thread: usize, now_s: f64, cost_s: f64) {
        let sim_thread = &mut self.threads[thread];
        if sim_thread.state != SimState::Done {
            sim_thread.clock_s = sim_thread.clock_s.max(now_s) + cost_s;
        }
    }

    /// Posts the receive of a message that is not eager.
    pub(super) fn expect(&mut self, index: usize) {
        let is_offloaded = self.handshake(index) == Some(Rendezvous::Background);
        let receiver = &mut self.threads[self.trace.messages[index].receiver as usize];
        let (offer, now_s) = (SimEvent::Offer(index as u32), receiver.clock_s);
        receiver.open_handshakes += u32::from(!is_offloaded);
        match std::mem::replace(&mut self.offers_s[index], -1.0) {
            0.0 => {}
            // A call that ends with one message does not see the offer behind it.
            offered_s if is_offloaded || offered_s < receiver.polled_s => self.handle(offer, now_s),
            _ => receiver.inbox.push(offer),
        }
    }

    pub(super) fn deliver(&mut self, event: SimEvent, now_s: f64) {
        let (index, thread) = match event {
            SimEvent::Offer(index) if self.offers_s[index as usize] == 0.0 => {
                return self.offers_s[index as usize] = now_s.max(f64::MIN_POSITIVE);
            }
            SimEvent::Offer(index) => (index, self.trace.messages[index as usize].receiver),
            SimEvent::Answer(index) => (index, self.trace.messages[index as usize].sender),
            SimEvent::Turn(_) => return,
        };
        let is_offloaded = self.handshake(index as usize) == Some(Rendezvous::Background);
        let sim_thread = &mut self.threads[thread as usize];
        match sim_thread.state {
            _ if is_offloaded => self.handle(event, now_s),
            SimState::Posting if sim_thread.steps[0].polls => self.handle(event, now_s),
            SimState::Posting | SimState::Computing => sim_thread.inbox.push(event),
            SimState::Blocked | SimState::Leaving | SimState::Done => {
                let start_s = now_s.max(sim_thread.clock_s);
                self.handle(event, start_s);
            }
        }
    }

    /// The thread looks at what has come while it was away.
    #[inline]
    pub(super) fn handle_inbox(&mut self, thread: usize) {
        if self.threads[thread].inbox.is_empty() {
            return;
        }
        let mut inbox = std::mem::take(&mut self.threads[thread].inbox);
        for event in inbox.drain(..) {
            self.handle(event, self.threads[thread].clock_s);
        }
        self.threads[thread].inbox = inbox;
    }

    fn handle(&mut self, event: SimEvent, now_s: f64) {
        let (SimEvent::Offer(number) | SimEvent::Answer(number)) = event else {
            return;
        };
        let index = number as usize;
        let (message, [from, to]) = (&self.trace.messages[index], self.ends(index));
        if message.protocol.is_one_sided() {
            return self.answer(index, now_s);
        }
        let (receiver, bytes) = (message.receiver as usize, f64::from(message.bytes));
        let style = self.handshake(index).unwrap_or_default();
        let level = self.network.level(from, to);
        let (link, signal_s) = (level.link, level.empty.send.0);
        match (event, style) {
            (SimEvent::Answer(_), style) => {
                let takes_cpu = style == Rendezvous::Push;
                self.threads[message.sender as usize].open_handshakes -= u32::from(takes_cpu);
                self.push(index, now_s, takes_cpu);
            }
            (_, Rendezvous::Pull) => {
                let (cost_s, asked_s) = (level.cost(bytes).receive.0, now_s + link.latency.0);
                let transfer = self.network.transfer([from, to], bytes, 1.0, asked_s);
                self.threads[receiver].open_handshakes -= 1;
                self.spend(receiver, now_s, cost_s);
                let done_s = transfer.arrived_s.max(now_s + cost_s);
                self.settle(2 * index, done_s);
                self.settle(2 * index + 1, done_s);
            }
            (_, style) => {
                let answered_s = self.network.signal(to, from, now_s);
                self.schedule(answered_s, SimEvent::Answer(number));
                if style == Rendezvous::Push {
                    self.threads[receiver].open_handshakes -= 1;
                    self.spend(receiver, now_s, signal_s);
                }
            }
        }
    }
}
