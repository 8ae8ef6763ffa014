//! Holds the sampler's budget. What it does all the time is paced to fit a share, by what that has
//! lately cost. What it does once, such as reading a new process's code, is paid from the rest.

use anyhow::{Result, ensure};

use crate::probes::costs::ProbeCosts;

const SECOND_NS: u64 = 1_000_000_000;
/// Shares of the budget: the timers' interrupts with the unwinding, the ticks, and what a timer adds
/// to its thread's switches. Few jobs use all three.
const SAMPLING: f64 = 0.45;
const TICKS: f64 = 0.25;
const SWITCHES: f64 = 0.2;
/// How far sampling may exceed its share before the timers are slowed.
const TOLERANCE: f64 = 1.25;
/// The work on one sample with cold caches, until it has been measured.
const TYPICAL_UNWIND_NS: f64 = 20_000.0;
/// The weight of a second's measurement in that mean.
const SMOOTHING: f64 = 0.15;
/// The same for a tick's work on one thread.
const TYPICAL_TICK_NS: f64 = 30_000.0;
/// The part of their shares that sampling and ticks keep while the job is over its budget.
const IN_DEBT: f64 = 0.6;

/// A period is whole milliseconds and this, so that it locks onto no program's round one.
const ODD_NS: u64 = 381_966;
const PERIODS_NS: std::ops::RangeInclusive<u64> = 5_000_000..=3600 * SECOND_NS;
/// A job is ticked often while it is young, so that a short one has a first and a last.
const YOUNG_NS: u64 = 20 * SECOND_NS;
const TICKS_NS: [u64; 2] = [2 * SECOND_NS, 5 * SECOND_NS];
/// How far one-off work may run ahead of the budget, and how much unused budget is kept for it.
const ADVANCE_NS: f64 = 50e6;
const MOST_SAVED_NS: f64 = 2e9;
/// With a smaller budget, a job of one thread would be sampled less than once a minute.
const LEAST_BUDGET: f64 = 1e-5;

pub fn check_budget(budget: f64) -> Result<()> {
    ensure!(
        budget >= LEAST_BUDGET,
        "that budget leaves room for no sample; give --budget {}% or more",
        100.0 * LEAST_BUDGET
    );
    Ok(())
}

pub struct Pace {
    budget: f64,
    /// The cost of an interrupt to its thread.
    pub sample_ns: u64,
    /// The recording's. A timer takes one sample in `weight` of them.
    pub period_ns: u64,
    pub weight: u32,
    unwind_ns: f64,
    tick_cost_ns: f64,
    credit_ns: f64,
}

impl Pace {
    /// `period_ns` is that of an earlier recording of the job, if there is one.
    pub fn new(budget: f64, sample_ns: u64, threads: usize, period_ns: Option<u64>) -> Self {
        let mut pace = Self {
            budget,
            sample_ns,
            period_ns: 0,
            weight: 1,
            unwind_ns: TYPICAL_UNWIND_NS,
            tick_cost_ns: 0.0,
            credit_ns: 0.0,
        };
        let planned_ns = (pace.needed_period_ns(threads as f64) as u64)
            .clamp(*PERIODS_NS.start(), *PERIODS_NS.end());
        let earlier_ns = period_ns.filter(|it| PERIODS_NS.contains(it));
        pace.period_ns = earlier_ns.unwrap_or(planned_ns.next_multiple_of(1_000_000) + ODD_NS);
        pace
    }

    fn allowed(&self) -> f64 {
        self.budget * if self.credit_ns < 0.0 { IN_DEBT } else { 1.0 }
    }

    /// An interrupt delays its own thread, but the sampler may hold up all of them.
    fn needed_period_ns(&self, busy_threads: f64) -> f64 {
        (self.sample_ns as f64 + busy_threads.max(1.0) * self.unwind_ns)
            / (SAMPLING * self.allowed())
    }

    /// Takes a span in which so many threads ran at once, and what the sampler spent in it between the ticks.
    pub fn review_sampling(&mut self, span_ns: u64, busy_threads: f64, spent_ns: u64) {
        let samples = busy_threads.max(1.0) * span_ns as f64 / self.timer_ns() as f64;
        let share = (SMOOTHING * span_ns as f64 / SECOND_NS as f64).min(0.5);
        self.unwind_ns += share * (spent_ns as f64 / samples.max(1.0) - self.unwind_ns);
        let needed = self.needed_period_ns(busy_threads) / self.period_ns as f64;
        if needed > TOLERANCE * f64::from(self.weight) || needed < f64::from(self.weight - 1) {
            self.weight = needed.ceil() as u32;
        }
    }

    pub fn review_tick(&mut self, spent_ns: u64) {
        self.tick_cost_ns = self.tick_cost_ns.midpoint(spent_ns as f64);
    }

    /// For when threads have been added.
    pub fn expect_threads(&mut self, threads: usize) {
        self.tick_cost_ns = self.tick_cost_ns.max(threads as f64 * TYPICAL_TICK_NS);
    }

    pub fn timer_ns(&self) -> u64 {
        self.period_ns * u64::from(self.weight)
    }

    pub fn tick_ns(&self, age_ns: u64) -> u64 {
        let affordable_ns = (self.tick_cost_ns / (TICKS * self.allowed())) as u64;
        TICKS_NS[usize::from(age_ns > YOUNG_NS)].max(affordable_ns.next_multiple_of(SECOND_NS))
    }

    pub fn switch_ns(&self) -> u64 {
        ProbeCosts::of_samples(self.sample_ns).tracepoint_ns
    }

    /// Whether a thread that switches so often in a span can keep a timer.
    pub fn allows_switches(&self, switches: u64, span_ns: u64) -> bool {
        (switches * self.switch_ns()) as f64 <= SWITCHES * self.budget * span_ns as f64
    }

    /// Takes a span, and all that the job has paid in it. The worker's start is the service's to pay.
    pub fn charge(&mut self, span_ns: u64, cost_ns: u64) {
        self.credit_ns =
            (self.credit_ns + self.budget * span_ns as f64 - cost_ns as f64).min(MOST_SAVED_NS);
    }

    pub fn allows_one_off_work(&self) -> bool {
        self.credit_ns > -ADVANCE_NS
    }

    pub fn has_saved(&self, time_ns: f64) -> bool {
        self.credit_ns >= time_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the time that sampling and ticks take, once the pace has settled.
    fn settled(planned: usize, threads: u64, unwind_ns: u64, tick_cost_ns: u64) -> f64 {
        let mut pace = Pace::new(0.002, 25_000, planned, None);
        let mut share = 0.0;
        for _ in 0..30 {
            let span_ns = pace.tick_ns(u64::MAX);
            let samples = span_ns as f64 / pace.timer_ns() as f64;
            let spent_ns = samples * (threads * unwind_ns) as f64;
            share =
                (samples * 25_000.0 + spent_ns + (threads * tick_cost_ns) as f64) / span_ns as f64;
            pace.review_sampling(span_ns, threads as f64, spent_ns as u64);
            pace.review_tick(threads * tick_cost_ns);
        }
        share
    }

    #[test]
    fn a_job_of_any_size_settles_within_the_budget() {
        for (planned, threads) in [(1, 1), (2, 2), (1, 128), (128, 128), (8, 4096)] {
            for unwind_ns in [5_000, 20_000, 300_000] {
                let share = settled(planned, threads, unwind_ns, 60_000);
                assert!(
                    share < 0.0017,
                    "{share} with {threads} threads at {unwind_ns} ns"
                );
            }
        }
    }

    #[test]
    fn hundreds_of_steps_get_only_the_work_that_the_budget_pays_for() {
        let (mut pace, mut spent_ns) = (Pace::new(0.002, 25_000, 2, None), 0);
        for _ in 0..1000 {
            let cost_ns = 20_000_000 * u64::from(pace.allows_one_off_work());
            pace.charge(SECOND_NS, cost_ns);
            spent_ns += cost_ns;
        }
        assert!(
            (1_950_000_000..2_100_000_000).contains(&spent_ns),
            "{spent_ns}"
        );
    }
}
