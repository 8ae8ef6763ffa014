//! Splits one thread's time into parts that do not overlap.
//!
//! A thread is always in one state on each of two axes: what the scheduler is doing with it, and
//! whether it is inside a probed call. Every event first records the time since the last one under the
//! old state, so the parts add up to the thread's life by construction.
//!
//! A probe's cost has no timestamps of its own. It is a debt, which the thread's next running time
//! pays before anything else is recorded. So no part can go negative.
//!
//! Events can be lost, or stamped just before a preemption and written after it. Hence time never
//! runs backwards here, and any event may follow any other.

use std::mem::take;

use kpx_records::ThreadInterval;

use super::schedstat::AccountTotals;
use crate::lease::observed;
use crate::runtimes::runtime::RuntimeWait;

/// A debt above this was an overestimate, and is not carried into unrelated time.
const MOST_OWED_NS: u64 = 200_000;
/// Keeps the sums in range, whatever a job writes into its counters.
const MOST_AT_ONCE_NS: u64 = 1 << 36;
const LONGEST_ROUSING_NS: u64 = 500_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitKind {
    Lock,
    Io,
    Sleep,
    Runtime(RuntimeWait),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuState {
    Running,
    Runnable,
    /// Runnable after this wait.
    Woken(WaitKind),
    /// Runnable, while the tracer has its CPU.
    Displaced,
    Blocked(WaitKind),
    /// The scheduler's probes are shed, or no event has come since they were.
    Unknown,
}

#[derive(Clone, Copy)]
pub enum CostSource {
    Probe,
    Sample,
    Switch,
}

pub struct ThreadTimeAccount {
    since_ns: u64,
    cpu: CpuState,
    /// The time so far of the probed call that the thread is in.
    call_ns: Option<u64>,
    owed_ns: [u64; 3],
    times: ThreadInterval,
    /// Of the calls without events in this interval: what the recorder's work on them cost, and the time that it
    /// measured in them.
    recorder_ns: u64,
    timed_ns: u64,
    /// When the scheduler's probes came back; `u64::MAX` while they are shed.
    blind_until_ns: u64,
    /// When they were shed, until the events from before have been taken.
    blind_from_ns: Option<u64>,
    began_blind: bool,
    pub totals: AccountTotals,
    /// For `OffCpuTracker`, which takes them.
    pub blocked_ns: u64,
    pub queued_ns: u64,
    /// For the governor, which resets them.
    pub spent_ns: u64,
    pub displaced_ns: u64,
}

impl ThreadTimeAccount {
    pub fn new(since_ns: u64, cpu: CpuState) -> Self {
        let times = ThreadInterval::default();
        Self {
            since_ns: observed(since_ns),
            cpu,
            call_ns: None,
            owed_ns: [0; 3],
            times,
            recorder_ns: 0,
            timed_ns: 0,
            blind_until_ns: 0,
            blind_from_ns: None,
            began_blind: false,
            totals: AccountTotals::default(),
            blocked_ns: 0,
            queued_ns: 0,
            spent_ns: 0,
            displaced_ns: 0,
        }
    }

    /// Up to when the time is recorded.
    pub fn since_ns(&self) -> u64 {
        self.since_ns
    }

    pub fn cpu(&self) -> CpuState {
        self.cpu
    }

    /// Notes that the thread has been blocked on something else than was thought.
    pub fn correct_wait(&mut self, wait: WaitKind) {
        self.cpu = CpuState::Blocked(wait);
    }

    /// Notes that the tracer has kept the thread stopped up to now, and from `noticed_ns` at the latest.
    pub fn end_hold(&mut self, noticed_ns: u64, time_ns: u64) {
        if !matches!(self.cpu, CpuState::Blocked(_)) {
            self.advance(noticed_ns);
        }
        let elapsed = observed(time_ns).saturating_sub(self.since_ns);
        self.since_ns += elapsed;
        self.times.held_ns += elapsed;
        self.displaced_ns += elapsed;
    }

    /// For a thread that is about to get a CPU, which the tracer has had since `from_ns`.
    pub fn wait_for_tracer(&mut self, from_ns: u64) {
        if matches!(self.cpu, CpuState::Runnable | CpuState::Woken(_)) {
            self.change(from_ns, CpuState::Displaced);
        }
    }

    /// For probes that have run in this interval without events. Returns what its time could pay.
    pub fn pay_for_past(&mut self, cost_ns: u64) -> u64 {
        let paid_ns = self.pay_from_outside(cost_ns);
        self.spent_ns += paid_ns;
        paid_ns
    }

    fn pay_from_outside(&mut self, cost_ns: u64) -> u64 {
        let (times, mut left_ns) = (&mut self.times, cost_ns);
        for part in [&mut times.blind_ns, &mut times.running_outside_ns] {
            let paid_ns = left_ns.min(*part);
            (*part, left_ns) = (*part - paid_ns, left_ns - paid_ns);
        }
        times.probes_ns += cost_ns - left_ns;
        cost_ns - left_ns
    }

    /// For the recorder's work at unknown times of the interval, which pays when it ends.
    pub fn owe_for_interval(&mut self, cost_ns: u64) {
        let cost_ns = cost_ns.min(MOST_AT_ONCE_NS);
        self.recorder_ns += cost_ns;
        self.spent_ns += cost_ns;
    }

    pub fn add_timed(&mut self, time_ns: u64) {
        self.timed_ns = self.timed_ns.saturating_add(time_ns);
    }

    /// Moves the time of the calls without events inside. Nothing tells whether the thread had a CPU in them,
    /// so it is taken to have had one as often as in the rest.
    fn settle(&mut self) {
        let (cost_ns, timed_ns) = (take(&mut self.recorder_ns), take(&mut self.timed_ns));
        let times = &mut self.times;
        let outside_ns = times.running_outside_ns + times.blind_ns + times.preempted_outside_ns;
        let share = (timed_ns.saturating_sub(times.blocked_unprobed_ns) as f64
            / outside_ns.max(1) as f64)
            .min(1.0);
        let parts = [
            &mut times.running_outside_ns,
            &mut times.blind_ns,
            &mut times.preempted_outside_ns,
        ];
        let [running_ns, blind_ns, preempted_ns] = parts.map(|part| {
            let moved_ns = ((*part as f64 * share) as u64).min(*part);
            *part -= moved_ns;
            moved_ns
        });
        times.running_inside_ns += running_ns + blind_ns;
        times.blind_inside_ns += blind_ns;
        times.waiting_inside_ns += preempted_ns;
        // It is only an estimate, so it gets no more than the measured time has left.
        self.pay_from_outside(cost_ns);
    }

    /// Without the scheduler's events: records the next so much time under this state.
    pub fn spend(&mut self, cpu: CpuState, length_ns: u64) {
        self.cpu = cpu;
        self.advance(self.since_ns + length_ns);
    }

    /// The same for running, of which timers took so much in interrupts and in switches.
    pub fn run(&mut self, length_ns: u64, sampling_ns: u64, switching_ns: u64) {
        self.spend(CpuState::Running, length_ns);
        let times = &mut self.times;
        for (part, cost_ns) in [
            (&mut times.sampling_ns, sampling_ns),
            (&mut times.scheduler_ns, switching_ns),
        ] {
            let paid_ns = cost_ns.min(times.running_outside_ns);
            (*part, times.running_outside_ns) =
                (*part + paid_ns, times.running_outside_ns - paid_ns);
        }
    }

    /// Leaves the time up to here unrecorded, and takes the thread to run.
    pub fn skip_to(&mut self, time_ns: u64) {
        self.since_ns = self.since_ns.max(time_ns);
        self.change(time_ns, CpuState::Running);
    }

    /// For when the events up to this time were lost. A ring fills because threads run, so one that
    /// wanted a CPU is taken to have had it.
    pub fn run_through_loss(&mut self, time_ns: u64) {
        if !matches!(self.cpu, CpuState::Blocked(_) | CpuState::Unknown) {
            self.cpu = CpuState::Running;
            self.advance(time_ns);
        }
    }

    #[inline]
    pub fn change(&mut self, time_ns: u64, cpu: CpuState) {
        self.advance(time_ns);
        if time_ns >= self.blind_until_ns {
            self.cpu = cpu;
        }
    }

    pub fn wake(&mut self, time_ns: u64) {
        match self.cpu {
            CpuState::Blocked(wait) => self.change(time_ns, CpuState::Woken(wait)),
            CpuState::Unknown => self.change(time_ns, CpuState::Runnable),
            // A wake-up can also reach a thread that has not yet left its CPU.
            _ => {}
        }
    }

    /// `was_idle` says that the CPU had nothing else to do.
    pub fn switch_in(&mut self, time_ns: u64, was_idle: bool) {
        match self.cpu {
            // It only seemed to run: /proc does not tell running from runnable.
            CpuState::Running => self.cpu = CpuState::Runnable,
            // Nobody kept it waiting: rousing a CPU is part of the wait itself.
            CpuState::Woken(wait) if was_idle && time_ns < self.since_ns + LONGEST_ROUSING_NS => {
                self.totals.rousing_ns += time_ns.saturating_sub(self.since_ns);
                self.cpu = CpuState::Blocked(wait)
            }
            _ => {}
        }
        self.totals.switch_ins += 1;
        self.change(time_ns, CpuState::Running);
    }

    /// Says when the scheduler's probes were shed, while events from before and after are yet to come.
    pub fn expect_blind(&mut self, time_ns: u64) {
        self.blind_from_ns = Some(time_ns);
    }

    pub fn was_blind_since(&self, time_ns: u64) -> bool {
        self.blind_until_ns > time_ns || self.blind_from_ns.is_some()
    }

    /// For when the scheduler's probes are shed, and when they are back.
    pub fn set_blind(&mut self, time_ns: u64, blind: bool) {
        if blind {
            self.change(time_ns, CpuState::Unknown);
        }
        self.blind_until_ns = if blind { u64::MAX } else { time_ns };
    }

    #[inline]
    pub fn owe(&mut self, source: CostSource, cost_ns: u64) {
        let owed = &mut self.owed_ns[source as usize];
        *owed = (*owed + cost_ns).min(MOST_OWED_NS);
        self.spent_ns += cost_ns;
    }

    /// For a probe or a sample, which shows that the thread runs.
    pub fn owe_running(&mut self, time_ns: u64, source: CostSource, cost_ns: u64) {
        self.note_running(time_ns);
        self.owe(source, cost_ns);
    }

    /// A recorder reads the clock before it writes its event, and the thread may lose its CPU in between.
    pub fn note_running(&mut self, time_ns: u64) {
        if time_ns >= self.since_ns {
            self.change(time_ns, CpuState::Running);
        }
    }

    pub fn is_in_call(&self) -> bool {
        self.call_ns.is_some()
    }

    pub fn enter_call(&mut self) {
        self.call_ns = Some(0);
    }

    pub fn call_ns(&self) -> u64 {
        self.call_ns.unwrap_or(0)
    }

    /// Returns the call's time, without the tracer's cost.
    pub fn leave_call(&mut self) -> u64 {
        self.call_ns.take().unwrap_or(0)
    }

    /// Hands over the time recorded up to now, and starts afresh.
    pub fn close(&mut self, time_ns: u64) -> ThreadInterval {
        self.advance(time_ns);
        self.settle();
        let is_blind = self.cpu == CpuState::Unknown;
        ThreadInterval {
            is_window: std::mem::replace(&mut self.began_blind, is_blind) && is_blind,
            ..take(&mut self.times)
        }
    }

    fn add_to_totals(&mut self, elapsed_ns: u64) {
        let totals = &mut self.totals;
        match self.cpu {
            CpuState::Unknown => return totals.blind_ns += elapsed_ns,
            CpuState::Running => totals.running_ns += elapsed_ns,
            CpuState::Blocked(_) => {}
            _ => totals.queued_ns += elapsed_ns,
        }
        totals.seen_ns += elapsed_ns;
    }

    #[inline]
    pub fn advance(&mut self, time_ns: u64) {
        if let Some(from_ns) = self.blind_from_ns.take_if(|it| *it <= time_ns) {
            self.set_blind(from_ns, true);
        }
        let mut elapsed = observed(time_ns).saturating_sub(self.since_ns);
        self.since_ns += elapsed;
        self.add_to_totals(elapsed);
        let times = &mut self.times;
        if self.cpu == CpuState::Displaced {
            times.collector_ns += elapsed;
            self.displaced_ns += elapsed;
            return;
        }
        let may_run = matches!(self.cpu, CpuState::Running | CpuState::Unknown);
        if may_run {
            let parts = [
                &mut times.probes_ns,
                &mut times.sampling_ns,
                &mut times.scheduler_ns,
            ];
            for (owed, part) in self.owed_ns.iter_mut().zip(parts) {
                let paid = elapsed.min(*owed);
                *owed -= paid;
                *part += paid;
                elapsed -= paid;
            }
        }
        match self.cpu {
            CpuState::Runnable | CpuState::Woken(_) => self.queued_ns += elapsed,
            CpuState::Blocked(_) => self.blocked_ns += elapsed,
            _ => {}
        }
        if let Some(call_ns) = &mut self.call_ns {
            *call_ns += elapsed;
            if self.cpu == CpuState::Unknown {
                times.blind_inside_ns += elapsed;
            }
            *(if may_run {
                &mut times.running_inside_ns
            } else {
                &mut times.waiting_inside_ns
            }) += elapsed;
            return;
        }
        *match self.cpu {
            CpuState::Running => &mut times.running_outside_ns,
            CpuState::Unknown => &mut times.blind_ns,
            CpuState::Blocked(WaitKind::Lock) => &mut times.lock_ns,
            CpuState::Blocked(WaitKind::Io) => &mut times.io_ns,
            CpuState::Blocked(WaitKind::Sleep) => &mut times.sleep_ns,
            CpuState::Blocked(WaitKind::Runtime(RuntimeWait::UnprobedCall))
            | CpuState::Woken(WaitKind::Runtime(RuntimeWait::UnprobedCall)) => {
                &mut times.blocked_unprobed_ns
            }
            CpuState::Blocked(WaitKind::Runtime(RuntimeWait::Team))
            | CpuState::Woken(WaitKind::Runtime(RuntimeWait::Team)) => &mut times.blocked_openmp_ns,
            CpuState::Runnable | CpuState::Woken(_) | CpuState::Displaced => {
                &mut times.preempted_outside_ns
            }
        } += elapsed;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn total(t: &ThreadInterval) -> u64 {
        let outside = t.running_outside_ns
            + t.preempted_outside_ns
            + t.lock_ns
            + t.io_ns
            + t.sleep_ns
            + t.blocked_unprobed_ns
            + t.blocked_openmp_ns
            + t.blind_ns;
        outside
            + t.running_inside_ns
            + t.waiting_inside_ns
            + t.probes_ns
            + t.sampling_ns
            + t.scheduler_ns
            + t.collector_ns
            + t.held_ns
    }

    #[test]
    fn a_call_that_began_before_a_displacement_does_not_end_it() {
        let mut account = ThreadTimeAccount::new(0, CpuState::Running);
        account.change(100, CpuState::Displaced);
        account.note_running(99);
        account.switch_in(400, false);
        assert_eq!(account.close(500).collector_ns, 300);
    }

    /// ```text
    /// 0        100      150   160       200  203      250      270   300
    /// | compute | io     |ready| compute  |probe| MPI   | tracer | MPI |
    /// ```
    #[test]
    fn a_timeline_falls_into_its_parts() {
        let mut account = ThreadTimeAccount::new(0, CpuState::Running);
        account.change(100, CpuState::Blocked(WaitKind::Io));
        account.wake(150);
        account.switch_in(160, false);
        account.change(200, CpuState::Running);
        account.enter_call();
        account.owe(CostSource::Probe, 3);
        account.change(250, CpuState::Displaced);
        account.switch_in(270, false);
        account.change(300, CpuState::Running);
        assert_eq!(account.leave_call(), 77);
        let expected = ThreadInterval {
            running_outside_ns: 140,
            io_ns: 50,
            preempted_outside_ns: 10,
            probes_ns: 3,
            running_inside_ns: 77,
            collector_ns: 20,
            ..ThreadInterval::default()
        };
        assert_eq!(account.close(300), expected);
    }

    /// ```text
    /// 0     100      130      150       200     240   260
    /// | io   | ready  | tracer | compute | held  | ... |
    /// ```
    #[test]
    fn waking_up_behind_the_tracer_and_being_held_by_it_are_its_cost() {
        let mut account = ThreadTimeAccount::new(0, CpuState::Blocked(WaitKind::Io));
        account.wake(100);
        account.wait_for_tracer(130);
        account.switch_in(150, false);
        account.change(200, CpuState::Blocked(WaitKind::Sleep));
        account.end_hold(210, 240);
        let times = account.close(260);
        let parts = (
            times.preempted_outside_ns,
            times.collector_ns,
            times.held_ns,
        );
        assert_eq!((parts, account.displaced_ns), ((30, 20, 40), 60));
    }

    #[test]
    fn a_thread_first_seen_switching_in_was_waiting_for_a_cpu() {
        let mut account = ThreadTimeAccount::new(0, CpuState::Running);
        account.switch_in(40, false);
        assert_eq!(account.close(100).preempted_outside_ns, 40);
    }

    /// ```text
    /// 0        100            300   350      400
    /// | compute | probes shed  | ... | compute |
    /// ```
    #[test]
    fn a_thread_stays_unknown_until_an_event_after_the_probes_are_back() {
        let mut account = ThreadTimeAccount::new(0, CpuState::Running);
        account.set_blind(100, true);
        account.change(200, CpuState::Running);
        account.set_blind(300, false);
        account.switch_in(350, false);
        let times = account.close(400);
        assert_eq!((times.running_outside_ns, times.blind_ns), (150, 250));
    }

    #[test]
    fn a_probe_that_is_taken_late_does_not_show_a_thread_running_once_it_is_blind() {
        let mut account = ThreadTimeAccount::new(0, CpuState::Running);
        account.expect_blind(100);
        account.change(60, CpuState::Runnable);
        account.owe_running(150, CostSource::Probe, 0);
        account.set_blind(300, true);
        let times = account.close(400);
        let seen = (times.running_outside_ns, times.preempted_outside_ns);
        assert_eq!((seen, times.blind_ns), ((60, 40), 300));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn parts_add_up_in_any_order_of_events(events in prop::collection::vec((0..14u8, 0..10_000u64), 0..200)) {
            let mut account = ThreadTimeAccount::new(0, CpuState::Running);
            let mut recorded = 0;
            for (kind, time_ns) in events {
                match kind {
                    0 => account.change(time_ns, CpuState::Blocked(WaitKind::Lock)),
                    1 => account.change(time_ns, CpuState::Runnable),
                    2 => account.change(time_ns, CpuState::Displaced),
                    3 => account.wake(time_ns),
                    4 => account.switch_in(time_ns, false),
                    5 => account.owe(CostSource::Sample, time_ns),
                    6 => account.enter_call(),
                    7 => drop(account.leave_call()),
                    8 | 9 => account.set_blind(time_ns, kind == 8),
                    10 => account.end_hold(time_ns / 2, time_ns),
                    11 => account.wait_for_tracer(time_ns),
                    12 => drop(account.pay_for_past(time_ns)),
                    _ => recorded += total(&account.close(time_ns)),
                }
            }
            prop_assert_eq!(recorded + total(&account.close(10_000)), 10_000);
        }
    }
}
