//! What the recorder costs, and which of the shed calls it may still time.

use std::collections::{BTreeMap, BTreeSet};
use std::hint::black_box;
use std::time::Instant;

use kpx_common::recorder::level;
use kpx_common::recorder::table::FUNCTIONS;
use kpx_records::calls::{LinkGroup, Operation, ProbeId};
use log::info;

use super::clock::TickClock;
use super::memory::Levels;
use crate::probes::governor::{self, PERIOD_NS, Shedding};

/// In the processor's cycles, as `cargo xtask bench recorder-call` finds them. Counting a call that repeats
/// the last one at its site, a poll that finds nothing, and any other call.
const REPEAT_CYCLES: f64 = 15.0;
const POLL_CYCLES: f64 = 22.0;
const COUNTING_CYCLES: f64 = 65.0;
/// What timing and its events add to that beside the clock, and the collector's work on those.
const TIMING_CYCLES: f64 = 15.0;
const EVENTS_CYCLES: f64 = 40.0;
const COLLECTOR_CYCLES: f64 = 600.0;
/// The share of the budget for timing the shed calls.
const SHARE: f64 = 0.3;
const SPAN_NS: u64 = 2 * PERIOD_NS;
/// What may be spent at once, as a time's worth of the share.
const ADVANCE_NS: u64 = PERIOD_NS / 2;

/// In nanoseconds a call.
#[derive(Clone, Copy)]
pub struct RecorderCosts {
    pub repeated: f64,
    pub polled: f64,
    pub counted: f64,
    pub timed: f64,
    pub with_events: f64,
    pub collector: f64,
    /// One reading, which is the part that lies between a call's two times.
    pub clock: f64,
}

/// The least time of a step, over a few rounds.
fn step_ns(mut step: impl FnMut(u64) -> u64) -> f64 {
    const STEPS: u32 = 500;
    let round = |_| {
        let start = Instant::now();
        black_box((0..STEPS).fold(1, |value, _| step(value)));
        start.elapsed().as_nanos() as f64 / f64::from(STEPS)
    };
    (0..5).map(round).fold(f64::INFINITY, f64::min)
}

/// Each of its multiplications waits three cycles for the one before.
#[cfg(target_arch = "x86_64")]
fn cycle_ns() -> f64 {
    let step = |mut value: u64| {
        // SAFETY: it changes only its own register.
        unsafe {
            std::arch::asm!(".rept 32", "imul {0}, {0}", ".endr", inout(reg) value, options(nomem, nostack))
        };
        value
    };
    step_ns(step) / 96.0
}

#[cfg(not(target_arch = "x86_64"))]
fn cycle_ns() -> f64 {
    0.0
}

impl RecorderCosts {
    /// The recorder runs only in the job, so this measures the clock and the processor's speed.
    pub fn measure(clock: &TickClock) -> Self {
        let (cycle, clock) = (cycle_ns(), step_ns(|_| black_box(clock.ticks())));
        let timed = (COUNTING_CYCLES + TIMING_CYCLES) * cycle + 2.0 * clock;
        Self {
            repeated: REPEAT_CYCLES * cycle,
            polled: POLL_CYCLES * cycle,
            counted: COUNTING_CYCLES * cycle,
            timed,
            with_events: timed + EVENTS_CYCLES * cycle,
            collector: COLLECTOR_CYCLES * cycle,
            clock,
        }
    }
}

/// Gives up the timing of polling calls first, and then that of the most frequent others.
pub struct TimingGovernor {
    /// A share of the time; `None` for no limit.
    allowed: Option<f64>,
    pub untimed: BTreeSet<ProbeId>,
    since_ns: u64,
    /// What timing its calls without events has cost the worst-hit thread since then, or would have.
    costs_ns: BTreeMap<ProbeId, f64>,
}

impl TimingGovernor {
    pub fn new(budget: Option<f64>) -> Self {
        Self {
            allowed: budget.map(|it| SHARE * it),
            untimed: BTreeSet::new(),
            since_ns: 0,
            costs_ns: BTreeMap::new(),
        }
    }

    pub fn charge(&mut self, function: ProbeId, cost_ns: f64) {
        *self.costs_ns.entry(function).or_default() += cost_ns;
    }

    /// Returns whether `untimed` has changed.
    pub fn review(&mut self, now_ns: u64, shedding: &Shedding) -> bool {
        let Some(allowed) = self.allowed else {
            return false;
        };
        let (before, elapsed_ns) = (self.untimed.clone(), now_ns - self.since_ns);
        let allowed_ns = allowed * elapsed_ns.clamp(ADVANCE_NS, SPAN_NS) as f64;
        let mut timed = Vec::from_iter(
            self.costs_ns
                .iter()
                .filter(|it| shedding.is_shed(*it.0) && !before.contains(it.0)),
        );
        let mut spent_ns: f64 = timed.iter().map(|it| it.1).sum();
        timed.sort_by(|a, b| b.1.total_cmp(a.1));
        timed.sort_by_key(|it| it.0.group() != LinkGroup::Polling || *it.1 < allowed_ns / 10.0);
        for (&function, cost_ns) in timed {
            if spent_ns > allowed_ns {
                info!(
                    "the recorder no longer times {}, which has cost {:.2} ms",
                    governor::name(function),
                    cost_ns / 1e6
                );
                self.untimed.insert(function);
                spent_ns -= cost_ns;
            }
        }
        if elapsed_ns >= SPAN_NS {
            // One at a time, while all of them take half of what they may.
            self.untimed.retain(|it| {
                let more_ns = self.costs_ns.get(it).copied().unwrap_or(0.0);
                let fits = before.contains(it) && spent_ns + more_ns < allowed_ns / 2.0;
                spent_ns += if fits { more_ns } else { 0.0 };
                !fits
            });
            (self.since_ns, self.costs_ns) = (now_ns, BTreeMap::new());
        }
        self.untimed != before
    }

    /// The numbers of the calls that are only counted now.
    pub fn untimed_calls(&self, shedding: &Shedding) -> Vec<u32> {
        let untimed = self.untimed.iter().filter(|&&it| shedding.is_shed(it));
        let mut calls = Vec::from_iter(untimed.filter_map(|it| Some(it.call_id()?.number())));
        calls.dedup();
        calls
    }

    pub fn levels(&self, shedding: &Shedding) -> Levels {
        let mut levels = [level::ASLEEP; FUNCTIONS];
        for function in ProbeId::of_mpi() {
            let bounds_run = function
                .call()
                .is_some_and(|it| matches!(it.operation, Operation::Init | Operation::Finalize));
            levels[function.index()] = match shedding.is_shed(function) && !bounds_run {
                // Its calls are not reported.
                true if function.is_pcontrol() => level::ASLEEP,
                true if self.untimed.contains(&function) => level::COUNTED,
                true => level::TIMED,
                false => level::EVENTS,
            };
        }
        levels
    }
}
