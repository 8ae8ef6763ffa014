//! Takes what a recorder's counters have gained into the current interval.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use kpx_common::recorder::table::FUNCTIONS;
use kpx_common::recorder::{ROWS, Row, Site, Slot, level, row};
use kpx_records::calls::{LinkGroup, Operation, ProbeId};
use kpx_records::{Interval, Traffic};
use rustc_hash::FxHashMap;

use crate::collect::process::WatchedProcess;
use crate::collect::writer::RecordWriter;
use crate::lease;

/// Calls, ticks, bytes sent, bytes received, and messages of the row's size class.
type Amounts = [u64; 5];

fn amounts(row: &Row) -> Amounts {
    [
        &row.calls,
        &row.ticks,
        &row.bytes_sent,
        &row.bytes_received,
        &row.sized,
    ]
    .map(|it| it.load(Relaxed))
}

#[derive(Default)]
pub struct SlotCounters {
    /// By row, as of the last reading.
    rows: Vec<Amounts>,
    /// A call is added to its row when it returns. These calls and ticks, by function and site, were
    /// taken before that.
    advances: FxHashMap<(u64, Site), [u64; 2]>,
    eventless_calls: Vec<u64>,
    looked_up_calls: u64,
}

impl SlotCounters {
    pub fn skip_all(&mut self, slot: &Slot, now_ticks: u64) {
        self.read(slot, now_ticks, |_, _, _| {});
        self.read_eventless(slot, |_, _| {});
        self.read_looked_up(slot);
    }

    fn read_looked_up(&mut self, slot: &Slot) -> u64 {
        let now = slot.looked_up_calls.load(Relaxed);
        now.saturating_sub(std::mem::replace(&mut self.looked_up_calls, now))
    }

    /// Gives each row's kind, its site and what it has gained.
    fn read(&mut self, slot: &Slot, now_ticks: u64, mut take: impl FnMut(u64, Site, Amounts)) {
        let used = (slot.rows_used.load(Acquire) as usize).clamp(self.rows.len(), ROWS - 1);
        self.rows.resize(used, Amounts::default());
        for (row, before) in slot.rows.iter().zip(&mut self.rows) {
            let now = amounts(row);
            let (kind, site) = (
                row.kind.load(Relaxed),
                row.site.each_ref().map(|it| it.load(Relaxed)),
            );
            if now == *before {
                continue;
            }
            let mut gain: Amounts = std::array::from_fn(|it| now[it].saturating_sub(before[it]));
            *before = now;
            let advance = self
                .advances
                .get_mut(&(kind & (row::FUNCTION | row::TRAFFIC), site));
            for (gain, advance) in gain.iter_mut().zip(advance.into_iter().flatten()) {
                let repaid = (*gain).min(*advance);
                (*gain, *advance) = (*gain - repaid, *advance - repaid);
            }
            take(kind, site, gain);
        }
        self.advances.retain(|_, it| it[0] != 0);
        if let Some(function) = slot
            .open_function
            .load(Acquire)
            .checked_sub(1)
            .filter(|_| self.advances.len() < ROWS)
        {
            let (site, since) = (
                slot.open_site.each_ref().map(|it| it.load(Relaxed)),
                slot.open_since.load(Relaxed),
            );
            // The thread may have gone on to another call meanwhile.
            if slot.open_function.load(Acquire) == function + 1 {
                let [calls, ticks] = self
                    .advances
                    .entry((function & row::FUNCTION, site))
                    .or_default();
                let so_far = if since == 0 {
                    0
                } else {
                    now_ticks.saturating_sub(since)
                };
                take(
                    function & row::FUNCTION,
                    site,
                    [
                        u64::from(*calls == 0),
                        so_far.saturating_sub(*ticks),
                        0,
                        0,
                        0,
                    ],
                );
                (*calls, *ticks) = (1, so_far.max(*ticks));
            }
        }
    }

    fn read_eventless(&mut self, slot: &Slot, mut take: impl FnMut(ProbeId, u64)) {
        self.eventless_calls.resize(FUNCTIONS, 0);
        for (function, (now, before)) in
            ProbeId::of_mpi().zip(slot.eventless_calls.iter().zip(&mut self.eventless_calls))
        {
            let now = now.load(Relaxed);
            if let more @ 1.. = now.saturating_sub(std::mem::replace(before, now)) {
                take(function, more);
            }
        }
    }
}

#[derive(Default)]
pub struct TrafficTotals {
    /// What was sent, and what was fetched.
    by_peer: [BTreeMap<Option<u32>, Traffic>; 2],
    unknown_starts: u64,
}

impl TrafficTotals {
    fn add(&mut self, kind: u64, peer: u64, [messages, _, bytes, ..]: Amounts) {
        if peer == row::UNKNOWN_STARTS {
            return self.unknown_starts = self.unknown_starts.saturating_add(messages);
        }
        let world_rank = u32::try_from(peer).ok();
        let totals = self.by_peer[usize::from(kind & row::FETCHED != 0)]
            .entry(world_rank)
            .or_insert(Traffic {
                world_rank,
                messages: 0,
                bytes: Some(0),
            });
        totals.messages = totals.messages.saturating_add(messages);
        totals.bytes = totals
            .bytes
            .filter(|_| kind & row::SENT_UNKNOWN == 0)
            .map(|it| it.saturating_add(bytes));
    }

    pub fn move_into(&mut self, interval: &mut Interval) {
        let Self {
            by_peer,
            unknown_starts,
        } = std::mem::take(self);
        [interval.traffic, interval.fetched] = by_peer.map(|it| it.into_values().collect());
        interval.unknown_starts = unknown_starts;
    }
}

impl WatchedProcess {
    /// Books what the calls without events have cost. `charge` gets each function's count in a thread.
    pub fn read_eventless_calls(&mut self, mut charge: impl FnMut(ProbeId, u64)) -> Option<()> {
        let recorded = self.recorded.as_mut()?;
        for place in 0..recorded.counters.len() {
            let (slot, costs) = (recorded.memory.slot(place), recorded.costs);
            let mut cost_ns = recorded.counters[place].read_looked_up(slot) as f64
                * (costs.counted - costs.repeated);
            recorded.counters[place].read_eventless(slot, |function, calls| {
                let level = recorded.levels[function.index()];
                cost_ns += calls as f64
                    * match level {
                        level::COUNTED if function.group() == LinkGroup::Polling => costs.polled,
                        level::COUNTED => costs.repeated,
                        _ => costs.timed,
                    };
                recorded.dropped_calls = (recorded.dropped_calls)
                    .saturating_add(if level == level::EVENTS { calls } else { 0 });
                charge(function, calls);
            });
            let tid = slot.tid.load(Relaxed);
            if cost_ns > 0.0
                && let Some(thread) = recorded
                    .tracers_tid(self.record.pid, tid)
                    .and_then(|it| self.threads.get_mut(&it))
            {
                thread.account.owe_for_interval(cost_ns as u64);
            }
        }
        Some(())
    }

    /// A paused interval is not reported, so what was counted around a pause waits for one that is.
    pub fn read_counters(&mut self, out: &mut RecordWriter) -> Option<()> {
        self.read_eventless_calls(|_, _| {});
        let recorded = self.recorded.as_mut().filter(|_| !self.calls.is_paused)?;
        let clock = recorded.clock;
        let now_ticks =
            lease::lapsed_at_ns().map_or_else(|| clock.ticks(), |it| clock.ticks_at(it));
        for place in 0..recorded.counters.len() {
            let (slot, mut timed_ns) = (recorded.memory.slot(place), 0_u64);
            recorded.counters[place].read(slot, now_ticks, |kind, site, gain| {
                let function = ProbeId((kind & row::FUNCTION) as u16);
                let is_reported = |it: &kpx_records::calls::CallId| {
                    !matches!(
                        it.call().operation,
                        Operation::Init | Operation::Finalize | Operation::Pcontrol
                    )
                };
                if kind & row::PAUSED != 0 {
                    return;
                }
                if kind & row::TRAFFIC != 0 {
                    recorded.traffic.add(kind, site[0], gain);
                } else if let Some(call) = function.call_id().filter(is_reported)
                    && let Some(location) = self.code.recorded_site(site, out)
                {
                    let [calls, ticks, sent, received, sized] = gain;
                    let clock_ns = if recorded.levels[function.index()] != level::COUNTED {
                        recorded.costs.clock * calls as f64
                    } else {
                        0.0
                    };
                    let time_ns = clock.duration_ns(ticks).saturating_sub(clock_ns as u64);
                    timed_ns = timed_ns.saturating_add(time_ns);
                    self.calls
                        .tracker
                        .site(call, location)
                        .add_counted(kind, [calls, time_ns, sent, received, sized]);
                }
            });
            let tid = slot.tid.load(Relaxed);
            if let Some(thread) = recorded
                .tracers_tid(self.record.pid, tid)
                .and_then(|it| self.threads.get_mut(&it))
            {
                thread.has_entered_mpi = true;
                thread.account.add_timed(timed_ns);
            }
        }
        Some(())
    }
}
