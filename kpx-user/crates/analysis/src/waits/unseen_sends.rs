//! Sorts one process's sends into the parts of its intervals, to estimate those that went unseen.

use std::collections::{BTreeMap, VecDeque};

use kpx_records::{Interval, IntervalPart};

use super::directory::Route;
use super::kinds::CallKinds;
use crate::estimate::{Estimate, TrafficEstimate};
use crate::extrapolation::{Extrapolation, Row};

/// The calls are worked through within a second or two of their intervals.
const MOST_WAITING_PARTS: usize = 64;

#[derive(Clone, Default)]
pub struct UnseenSends {
    /// Those whose sends may still come, with their starts.
    parts: VecDeque<(u64, IntervalPart)>,
    /// The messages and bytes of the first of them, by call and peer.
    sent: BTreeMap<(u32, Route), [u64; 2]>,
    extrapolation: Extrapolation<Route>,
}

impl UnseenSends {
    pub fn add_interval(&mut self, interval: &Interval) {
        let mut from_ns = interval.from_ns;
        for part in interval.parts.iter().cloned() {
            let to_ns = from_ns.saturating_add(part.length_ns);
            (self.parts).push_back((std::mem::replace(&mut from_ns, to_ns), part));
        }
        while self.parts.len() > MOST_WAITING_PARTS {
            self.end_part();
        }
    }

    pub fn add_send(&mut self, time_ns: u64, call: u32, peer: Route, bytes: u64) {
        while let Some((from_ns, part)) = self.parts.front()
            && let Some(since_ns) = time_ns.checked_sub(*from_ns)
        {
            if since_ns < part.length_ns {
                let sent = self.sent.entry((call, peer)).or_default();
                return *sent = [sent[0] + 1, sent[1].saturating_add(bytes)];
            }
            self.end_part();
        }
    }

    fn end_part(&mut self) {
        let row = |((call, key), [messages, bytes]): (_, [u64; 2])| Row {
            call,
            key,
            amounts: [messages, bytes, 0],
        };
        if let Some((_, part)) = self.parts.pop_front() {
            let rows = std::mem::take(&mut self.sent).into_iter().map(row);
            self.extrapolation.add_part(&part, rows);
        }
    }

    /// Gives a function that takes a peer, and the messages and bytes that were seen going to it.
    pub fn finish(
        &self,
        kinds: &CallKinds,
    ) -> impl Fn(Route, u64, Option<u64>) -> TrafficEstimate + use<> {
        let mut all = self.clone();
        while !all.parts.is_empty() {
            all.end_part();
        }
        let unseen = all.extrapolation.finish();
        let calls = Vec::from_iter(unseen.shed_calls().filter(|&it| kinds.of(it).may_send()));
        move |peer, messages, bytes| {
            let seen = TrafficEstimate {
                messages: Estimate::exactly(messages),
                bytes: Estimate::exactly(bytes),
            };
            calls.iter().fold(seen, |sum, &call| {
                let amounts = [messages, bytes.unwrap_or(0), 0];
                let [messages, bytes, _] = unseen.of(call, Some(peer), amounts);
                sum + TrafficEstimate { messages, bytes }
            })
        }
    }
}
