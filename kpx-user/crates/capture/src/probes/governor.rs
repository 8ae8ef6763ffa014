//! Holds the overhead budget. Costs and times go in, and what to shed comes out; the log says why.
//!
//! Every probe stays in place while no two seconds can go over the budget. When that room runs out,
//! the hot functions lose their probes, and get them back for windows at random times. A window
//! closes when it has had its share, and one on a program that has calmed down never does.
//!
//! ```text
//! calm           hot                                 calm
//! |==============####.......##....#..........##.....==========|
//!                  spent   window  cut short  window
//! ```

mod choice;
mod ledger;
mod schedule;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use kpx_records::calls::{LinkGroup, Operation, ProbeId};
use log::info;

use self::choice::{Choice, Chooser};
use self::ledger::Ledger;

pub const PERIOD_NS: u64 = 1_000_000_000;
/// The budget holds for any span of this length.
const SPAN_NS: u64 = 2 * PERIOD_NS;
/// The share of the budget that is planned for. The rest is for the caches that a probe leaves cold,
/// which calibration cannot see.
const PLANNED: f64 = 0.95;
/// Shares of what is planned. A burst leaves this much for the windows after it, and for functions that
/// turn hot later. A window leaves half as much.
const RESERVE: f64 = 0.18;
/// The background is never taken to be more.
const MOST_BACKGROUND: f64 = 0.85;
/// A run that has shed nothing may be ahead of its average by a second of this. A polling loop may
/// not: it would never fit.
const ADVANCE: f64 = 0.8;
/// Of what sampling and the collector leave, the functions that keep their probes may use this share.
const STEADY: f64 = 0.45;
/// And this share of that if the room is spent, and would stay so.
const IN_DEBT: f64 = 0.25;
/// A gap has to be so long to tell the background.
const TELLING_GAP_NS: u64 = PERIOD_NS / 4;
/// After a burst of nothing but probes, other functions often have one. This is left for them too.
const AFTER_FLOOD_NS: f64 = 4e6;
/// One change of the probes, until it has been measured.
const TYPICAL_CHANGE_NS: f64 = 0.6e6;

/// The share of the budget for sampling.
pub const SAMPLING: f64 = 0.27;
/// And for the stacks of waiting threads, each of which a probe takes this long to copy.
const WAIT_STACKS: f64 = 0.04;
pub const COPY_NS: u64 = 5_000;
/// Sampling without a budget is as fine as under this one.
pub const DEFAULT_BUDGET: f64 = 0.02;
/// The collector's work on one sample, and on a second in which nothing happens.
pub const UNWIND_NS: u64 = 5_000;
const IDLE_COLLECTOR: f64 = 0.001;
/// The least share of the time that a budget has to leave beside sampling.
const LEAST_REST: f64 = 0.001_64;
/// The wake-ups in which a thread spends a second's budget, if a probe costs as it typically does.
const WAKES_PER_SECOND: f64 = 10.0;
const TYPICAL_PROBE_NS: f64 = 3_500.0;
const FEWEST_PROBES_PER_WAKE: u32 = 32;

/// After how many probes a thread has to wake the tracer.
pub fn wake_every(budget: Option<f64>) -> u32 {
    let probes = |budget| budget * PLANNED * PERIOD_NS as f64 / WAKES_PER_SECOND / TYPICAL_PROBE_NS;
    budget.map_or(u32::MAX, |budget| {
        (probes(budget) as u32).max(FEWEST_PROBES_PER_WAKE)
    })
}

/// How often a CPU may take the stack of a waiting thread. One collector unwinds them all.
pub fn wait_stack_period_ns(budget: Option<f64>, cpus: usize) -> u32 {
    let share = budget.unwrap_or(DEFAULT_BUDGET) * WAIT_STACKS;
    let cost_ns = (COPY_NS + cpus as u64 * UNWIND_NS) as f64;
    (cost_ns / share).min(PERIOD_NS as f64) as u32
}

/// The smallest budget under which sampling may take this share of the time.
pub fn least_budget(sampling: f64) -> f64 {
    (sampling / SAMPLING).max(sampling + LEAST_REST)
}

/// What the log calls a function, or a family of probes that is shed as one.
pub fn name(function: ProbeId) -> String {
    let family = match function {
        ProbeId::SCHEDULER => "the scheduler's tracepoints",
        ProbeId::NETWORK => "the sockets' tracepoints",
        ProbeId::FILES => "the system calls' tracepoint",
        ProbeId::HEAP => "malloc and its kin",
        ProbeId::MAPPINGS => "mmap and mremap",
        _ if function.is_fork() => "the forks of parallel regions",
        _ => {
            let counter = || format!("counter {}", function.counter().unwrap_or(0));
            return function.symbol().unwrap_or_else(counter);
        }
    };
    family.to_owned()
}

fn names(functions: &BTreeSet<ProbeId>) -> String {
    Vec::from_iter(functions.iter().copied().map(name)).join(", ")
}

fn milliseconds(time_ns: f64) -> String {
    format!("{:.2} ms", time_ns / 1e6)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shedding {
    pub hot: BTreeSet<ProbeId>,
    /// Those that have been hot, and no longer are.
    pub cooled: BTreeSet<ProbeId>,
    /// Whether the hot functions are without probes now.
    pub hot_probes_off: bool,
    /// Until the next window, all the calls of these are without probes too.
    pub whole_groups: BTreeSet<LinkGroup>,
    /// `MPI_Pcontrol` was hot, and is never probed again: a part of its calls would tell nothing.
    pub pcontrol_off: bool,
    /// The tracer has no way to see the scheduler, or has given that up for good.
    pub lacks_scheduler: bool,
}

impl Shedding {
    pub fn is_shed(&self, function: ProbeId) -> bool {
        self.hot_probes_off && self.hot.contains(&function)
            || self.whole_groups.contains(&function.group())
            || self.pcontrol_off && function.is_pcontrol()
            || self.lacks_scheduler && function == ProbeId::SCHEDULER
    }

    pub fn shed(&self) -> impl Iterator<Item = ProbeId> {
        let calls = (!self.whole_groups.is_empty())
            .then(ProbeId::of_mpi)
            .into_iter()
            .flatten();
        let mut shed =
            BTreeSet::from_iter(calls.filter(|it| self.whole_groups.contains(&it.group())));
        shed.extend(self.hot.iter().filter(|_| self.hot_probes_off));
        shed.into_iter()
    }

    /// The numbers of the MPI calls among those.
    pub fn shed_calls(&self) -> Vec<u32> {
        let mut calls = Vec::from_iter(self.shed().filter_map(|it| Some(it.call_id()?.number())));
        calls.dedup();
        calls
    }
}

/// What tracing has cost the job in this second.
#[derive(Clone, Copy, Debug)]
pub struct Spending {
    /// The delay to the job: the worst-hit thread's, and the CPU time that the collector took.
    pub delay_ns: u64,
    /// The worst-hit thread's share of all the threads' costs.
    pub concentration: f64,
}

/// A time, and the whole delay up to it.
#[derive(Clone, Copy)]
struct Moment {
    time_ns: u64,
    total_ns: f64,
}

pub struct Governor {
    pub shedding: Shedding,
    /// False where probes are too slow to remove for windows: what is shed stays so.
    pub reopens: bool,
    /// The program has all its probes, and has lately spent faster than it can go on.
    pub is_overspending: bool,
    /// These three are shares of the time: what tracing may take, what it takes without any probe, and
    /// what it took in the last gap between windows.
    ceiling: f64,
    fixed: f64,
    background: f64,
    /// What a thread spends without waking the tracer.
    unannounced_ns: f64,
    /// The collector's work on a change of the probes, and how long that takes: some kernels wait meanwhile.
    change_ns: f64,
    change_lag_ns: f64,
    ledger: Ledger,
    chooser: Chooser,
    /// Since the last review: each function's cost over all threads, and the functions that have one.
    costs_ns: Vec<u64>,
    charged: Vec<ProbeId>,
    period: u64,
    /// The delay of all earlier periods.
    earlier_ns: u64,
    reviewed: Moment,
    /// When the probes last changed, and whether a window opened then that has yet to prove the program calm.
    changed: Moment,
    is_window: bool,
    /// When the hot probes last went.
    gap_start: Moment,
    next_window_ns: u64,
    /// Where the report begins, which is after `MPI_Init`.
    run_start: Moment,
    is_initialising: bool,
}

impl Governor {
    /// Times are since the Unix epoch. `sampling` is the share of time that sampling takes.
    pub fn new(budget: f64, sampling: f64, now_ns: u64) -> Self {
        let ceiling = budget * PLANNED;
        let fixed = (sampling + IDLE_COLLECTOR).min(MOST_BACKGROUND * ceiling);
        let start = Moment {
            time_ns: now_ns,
            total_ns: 0.0,
        };
        Self {
            shedding: Shedding::default(),
            reopens: true,
            is_overspending: false,
            ceiling,
            fixed,
            background: fixed,
            unannounced_ns: f64::from(wake_every(Some(budget))) * TYPICAL_PROBE_NS,
            change_ns: TYPICAL_CHANGE_NS,
            change_lag_ns: 2.0 * TYPICAL_CHANGE_NS,
            ledger: Ledger::new(now_ns, fixed),
            chooser: Chooser::new(ceiling),
            costs_ns: vec![0; kpx_common::capture::MAX_FUNCTIONS],
            charged: Vec::new(),
            period: now_ns / PERIOD_NS,
            earlier_ns: 0,
            reviewed: start,
            changed: start,
            is_window: false,
            gap_start: start,
            next_window_ns: schedule::next_window_ns(now_ns),
            run_start: start,
            is_initialising: false,
        }
    }

    pub fn charge(&mut self, function: ProbeId, cost_ns: u64) {
        let sum_ns = &mut self.costs_ns[function.index()];
        if *sum_ns == 0 && cost_ns > 0 {
            self.charged.push(function);
        }
        *sum_ns += cost_ns;
    }

    /// Takes the CPU time and the time in which a window was opened. Closing takes about twice as much.
    pub fn note_opening(&mut self, cpu_ns: u64, elapsed_ns: u64) {
        self.change_ns = self.change_ns.midpoint(1.5 * cpu_ns as f64);
        self.change_lag_ns = self.change_lag_ns.midpoint(2.0 * elapsed_ns as f64);
    }

    /// When a review is due even if no event comes.
    pub fn due_ns(&self) -> Option<u64> {
        (self.shedding.hot_probes_off && self.reopens).then_some(self.next_window_ns)
    }

    /// Returns whether a new second begins, in which the spending starts again from 0.
    pub fn review(&mut self, now_ns: u64, spending: Spending) -> bool {
        let closing_ns = self.enter(now_ns, spending);
        let is_due = now_ns >= self.next_window_ns;
        if is_due {
            self.next_window_ns = schedule::next_window_ns(now_ns);
        }
        match self.shedding.hot_probes_off {
            true => self.review_gap(closing_ns, is_due && self.reopens),
            false => self.review_probed(closing_ns),
        }
        let is_new = std::mem::replace(&mut self.period, now_ns / PERIOD_NS) != self.period;
        self.earlier_ns += if is_new { spending.delay_ns } else { 0 };
        is_new
    }

    /// Books the spending. Returns what more would be spent before the hot probes were gone, if they
    /// stayed until the next review.
    fn enter(&mut self, time_ns: u64, spending: Spending) -> f64 {
        let total_ns = (self.earlier_ns + spending.delay_ns) as f64;
        self.reviewed = Moment { time_ns, total_ns };
        let calls = || self.charged.iter().filter_map(|it| it.call());
        if calls().next().is_some() {
            self.is_initialising = calls().all(|it| it.operation == Operation::Init);
        }
        if self.is_initialising {
            self.run_start = self.reviewed;
        }
        let mut step_ns = 0.0;
        let costs_ns = self.charged.drain(..).map(|function| {
            let cost_ns = std::mem::take(&mut self.costs_ns[function.index()]) as f64;
            step_ns += cost_ns * spending.concentration;
            (function, cost_ns * spending.concentration)
        });
        self.ledger.add(time_ns, total_ns, costs_ns);
        // One wake-up's events can take several reviews, moments apart, so the rate is that of more.
        let (latest, elapsed_ns) = self.ledger.latest_costs(0, 1.25 * self.unannounced_ns);
        let rate = (latest.values().sum::<f64>() / elapsed_ns).min(1.0);
        self.unannounced_ns.max(step_ns)
            + rate * (self.change_lag_ns + AFTER_FLOOD_NS)
            + self.change_ns
    }

    fn review_probed(&mut self, closing_ns: f64) {
        let (open_ns, spent_ns) = self.since(self.changed);
        if self.is_window && open_ns >= PERIOD_NS as f64 {
            info!(
                "restored, as the window never had to close: {}",
                names(&self.shedding.hot)
            );
            (self.is_window, self.background) = (false, self.fixed);
        }
        self.is_overspending = !self.is_window
            && -self.ledger.room_ns(self.ceiling, self.ceiling) > self.unannounced_ns / 4.0;
        // A program that the budget can afford never gets ahead of the ceiling, and so keeps its window.
        let ahead_ns = spent_ns - self.ceiling * open_ns;
        let has_had_share = self.is_window && ahead_ns + closing_ns / 2.0 >= self.window_share_ns();
        // The first wake-up may come at once, and the window had the room for a whole step.
        if self.is_window && spent_ns < self.change_ns + self.unannounced_ns / 2.0 {
            return;
        }
        let reserve = RESERVE * self.ceiling * if self.is_window { 0.5 } else { 1.0 };
        let room_ns = |kept: f64, may_advance: bool| {
            let background = self.background.max(self.fixed + kept) + reserve;
            let advance = ADVANCE * f64::from(may_advance);
            self.room_ns(background, Some(advance).filter(|_| !self.is_window))
        };
        if (has_had_share || room_ns(self.steady(), false) <= closing_ns)
            && let Some(choice) = self.choose(self.steady())
            && let room_ns = room_ns(choice.kept, !choice.is_polling_loop())
            && (has_had_share || room_ns <= closing_ns)
        {
            self.chooser.note_window(&choice);
            self.gap_start = self.reviewed;
            self.shed(choice, room_ns);
        }
    }

    fn review_gap(&mut self, closing_ns: f64, is_due: bool) {
        let (gap_ns, spent_ns) = self.since(self.gap_start);
        if is_due && gap_ns >= TELLING_GAP_NS as f64 {
            self.background = ((spent_ns - self.change_ns) / gap_ns).max(self.fixed);
        }
        let room_ns = self.room_ns(self.background, None);
        // A small budget may never have the room, and then has to do with nearly all that it has.
        let least_ns = (2.0 * self.change_ns + self.unannounced_ns).min(0.9 * self.spare_ns());
        if is_due && room_ns >= least_ns {
            info!(
                "opening a window on {}, with {} allowed",
                names(&self.shedding.hot),
                milliseconds(room_ns.min(self.window_share_ns())),
            );
            (self.shedding.hot_probes_off, self.is_window) = (false, true);
            self.shedding.whole_groups.clear();
            self.changed = self.reviewed;
        } else if (is_due || room_ns <= closing_ns)
            && let Some(choice) = self.choose(self.steady_in_gap(room_ns))
        {
            self.shed(choice, room_ns);
        } else if is_due {
            let (hot, room) = (names(&self.shedding.hot), milliseconds(room_ns));
            info!("skipping the window on {hot}, as only {room} is allowed");
        }
    }

    fn choose(&self, steady: f64) -> Option<Choice> {
        (self.chooser).choose(&self.ledger, &self.shedding, self.changed.time_ns, steady)
    }

    fn shed(&mut self, Choice { mut hot, rates, .. }: Choice, room_ns: f64) {
        let share = |(&it, rate): (&ProbeId, &f64)| format!("{} {:.2}%", name(it), 100.0 * rate);
        info!(
            "shedding {}: the last two seconds have spent {}, and {} more is allowed; the probes take {}",
            names(&hot),
            milliseconds((self.ledger).spent_since(self.reviewed.time_ns.saturating_sub(SPAN_NS))),
            milliseconds(room_ns),
            Vec::from_iter(rates.iter().map(share)).join(", "),
        );
        let drops_pcontrol = hot.extract_if(.., |it| it.is_pcontrol()).count() > 0;
        let before = &self.shedding;
        // In debt, one function after another would each add a burst and a new link to it.
        let mut whole_groups = before.whole_groups.clone();
        if before.hot_probes_off && room_ns < 0.0 && self.reopens {
            let groups = hot.difference(&before.hot).map(|it| it.group());
            whole_groups.extend(groups.filter(|&it| it != LinkGroup::Rest));
        }
        if whole_groups != before.whole_groups {
            info!(
                "over the budget, so until the next window these groups go whole: {whole_groups:?}"
            );
        }
        self.shedding = Shedding {
            cooled: &(&before.cooled | &before.hot) - &hot,
            hot,
            hot_probes_off: true,
            whole_groups,
            pcontrol_off: before.pcontrol_off || drops_pcontrol,
            lacks_scheduler: before.lacks_scheduler,
        };
        (self.changed, self.is_window) = (self.reviewed, false);
    }

    /// What can be spent at once, if `background` follows. A report gives the whole run's average, which
    /// a short run could otherwise take over the budget. `advance` is for a program that is not being shed.
    fn room_ns(&self, background: f64, advance: Option<f64>) -> f64 {
        let background = background.min(MOST_BACKGROUND * self.ceiling);
        let (run_ns, spent_ns) = self.since(self.run_start);
        let earned_ns = match advance {
            Some(advance) => self.ceiling * (run_ns + advance * PERIOD_NS as f64),
            // Another function may turn hot at any time, and costs this much until it is shed.
            None => {
                self.ceiling * run_ns.max(PERIOD_NS as f64) - self.unannounced_ns - self.change_ns
            }
        };
        (self.ledger.room_ns(self.ceiling, background)).min(earned_ns - spent_ns)
    }

    /// What the background leaves of a span's budget.
    fn spare_ns(&self) -> f64 {
        (self.ceiling - self.background.min(MOST_BACKGROUND * self.ceiling)) * SPAN_NS as f64
    }

    /// Where windows crowd, the last has less room than this. A smaller share would mostly go on opening
    /// and closing.
    fn window_share_ns(&self) -> f64 {
        (self.spare_ns() / schedule::SLOTS as f64).max(4.0 * self.change_ns)
    }

    /// The share of the time for the functions that keep their probes.
    fn steady(&self) -> f64 {
        STEADY * (self.ceiling - self.fixed)
    }

    /// A function that has only just turned up may be a flood that began a moment ago, which its rate
    /// since the last review hides. Without room, a second look would cost too much.
    fn steady_in_gap(&self, room_ns: f64) -> f64 {
        let has_new_function = || {
            let [(latest, _), (all, _)] =
                [1.0, f64::INFINITY].map(|it| self.ledger.latest_costs(0, it));
            (latest.iter()).any(|(it, &cost_ns)| cost_ns >= all[it].max(self.unannounced_ns / 2.0))
        };
        // The collector's work on the calls that are left can cost more than their probes.
        let leaves_no_window = self.background > MOST_BACKGROUND * self.ceiling;
        match room_ns < 0.0 && (leaves_no_window || has_new_function()) {
            true => IN_DEBT * self.steady(),
            false => self.steady(),
        }
    }

    /// The time that has passed, and the delay in it.
    fn since(&self, moment: Moment) -> (f64, f64) {
        let time_ns = self.reviewed.time_ns.saturating_sub(moment.time_ns);
        (time_ns as f64, self.reviewed.total_ns - moment.total_ns)
    }
}
