//! Splits one thread's time into parts that do not overlap.
//!
//! A thread is always in one state on each of two axes: what the scheduler is doing with it, and
//! whether it is inside a probed call. Every event first books the time since the last one under the
//! old state, so the parts add up to the thread's life by construction.
//!
//! A probe's cost has no timestamps of its own. It is a debt, which the thread's next running time
//! pays before anything else is booked. So no part can go negative.
//!
//! Events can be lost, or stamped just before a preemption and written after it. Hence time never
//! runs backwards here, and any event may follow any other.

use std::mem::take;

use crate::recording::{Preemption, ThreadInterval};

/// A debt above this was an overestimate, and is not carried into unrelated time.
const MOST_OWED_NS: u64 = 200_000;
const MOST_PREEMPTORS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Lock,
    Io,
    Sleep,
    /// In an MPI call whose entry was not seen.
    UnprobedMpi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    Running,
    /// With the name of the process that took the CPU, if one did.
    Runnable(Option<[u8; 16]>),
    /// Runnable, while the tracer has its CPU.
    Displaced,
    Blocked(Wait),
}

#[derive(Clone, Copy)]
pub enum Instrument {
    Probe,
    Sample,
    Switch,
}

pub struct Ledger {
    since_ns: u64,
    cpu: Cpu,
    /// The time so far of the probed call that the thread is in.
    call_ns: Option<u64>,
    owed_ns: [u64; 3],
    times: ThreadInterval,
    preemptors: Vec<([u8; 16], u64)>,
    /// For the governor, which resets them.
    pub spent_ns: u64,
    pub displaced_ns: u64,
}

impl Ledger {
    pub fn new(since_ns: u64, cpu: Cpu) -> Self {
        let times = ThreadInterval::default();
        Self {
            since_ns,
            cpu,
            call_ns: None,
            owed_ns: [0; 3],
            times,
            preemptors: Vec::new(),
            spent_ns: 0,
            displaced_ns: 0,
        }
    }

    pub fn cpu(&self) -> Cpu {
        self.cpu
    }

    /// Notes that the thread has been blocked on something else than was thought.
    pub fn correct_wait(&mut self, wait: Wait) {
        self.cpu = Cpu::Blocked(wait);
    }

    pub fn change(&mut self, time_ns: u64, cpu: Cpu) {
        self.advance(time_ns);
        self.cpu = cpu;
    }

    pub fn wake(&mut self, time_ns: u64) {
        // A wake-up can also reach a thread that has not yet left its CPU.
        if let Cpu::Blocked(_) = self.cpu {
            self.change(time_ns, Cpu::Runnable(None));
        }
    }

    pub fn switch_in(&mut self, time_ns: u64) {
        // It only seemed to run: /proc does not tell running from runnable.
        if self.cpu == Cpu::Running {
            self.cpu = Cpu::Runnable(None);
        }
        self.change(time_ns, Cpu::Running);
    }

    pub fn owe(&mut self, instrument: Instrument, cost_ns: u64) {
        let owed = &mut self.owed_ns[instrument as usize];
        *owed = (*owed + cost_ns).min(MOST_OWED_NS);
        self.spent_ns += cost_ns;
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

    /// Hands over the time booked up to now, and starts afresh.
    pub fn close(&mut self, time_ns: u64) -> ThreadInterval {
        self.advance(time_ns);
        let named = |(name, time_ns): ([u8; 16], u64)| Preemption {
            by: super::event::text(&name),
            time_ns,
        };
        ThreadInterval {
            preemptions: self.preemptors.drain(..).map(named).collect(),
            ..take(&mut self.times)
        }
    }

    fn advance(&mut self, time_ns: u64) {
        let mut elapsed = time_ns.saturating_sub(self.since_ns);
        self.since_ns += elapsed;
        let times = &mut self.times;
        if self.cpu == Cpu::Displaced {
            times.collector_ns += elapsed;
            self.displaced_ns += elapsed;
            return;
        }
        if self.cpu == Cpu::Running {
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
        if let Some(call_ns) = &mut self.call_ns {
            *call_ns += elapsed;
            let running = self.cpu == Cpu::Running;
            *(if running {
                &mut times.running_inside_ns
            } else {
                &mut times.waiting_inside_ns
            }) += elapsed;
            return;
        }
        *match self.cpu {
            Cpu::Running => &mut times.running_outside_ns,
            Cpu::Runnable(_) | Cpu::Displaced => &mut times.preempted_outside_ns,
            Cpu::Blocked(Wait::Lock) => &mut times.lock_ns,
            Cpu::Blocked(Wait::Io) => &mut times.io_ns,
            Cpu::Blocked(Wait::Sleep) => &mut times.sleep_ns,
            Cpu::Blocked(Wait::UnprobedMpi) => &mut times.blocked_unprobed_ns,
        } += elapsed;
        if let Cpu::Runnable(Some(name)) = self.cpu {
            if let Some((_, total)) = self.preemptors.iter_mut().find(|(known, _)| *known == name) {
                *total += elapsed;
            } else if self.preemptors.len() < MOST_PREEMPTORS {
                self.preemptors.push((name, elapsed));
            }
        }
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
            + t.blocked_unprobed_ns;
        outside
            + t.running_inside_ns
            + t.waiting_inside_ns
            + t.probes_ns
            + t.sampling_ns
            + t.scheduler_ns
            + t.collector_ns
    }

    /// ```text
    /// 0        100      150   160       200  203      250      270   300
    /// | compute | io     |ready| compute  |probe| MPI   | tracer | MPI |
    /// ```
    #[test]
    fn a_timeline_falls_into_its_parts() {
        let mut ledger = Ledger::new(0, Cpu::Running);
        ledger.change(100, Cpu::Blocked(Wait::Io));
        ledger.wake(150);
        ledger.switch_in(160);
        ledger.change(200, Cpu::Running);
        ledger.enter_call();
        ledger.owe(Instrument::Probe, 3);
        ledger.change(250, Cpu::Displaced);
        ledger.switch_in(270);
        ledger.change(300, Cpu::Running);
        assert_eq!(ledger.leave_call(), 77);
        let expected = ThreadInterval {
            running_outside_ns: 140,
            io_ns: 50,
            preempted_outside_ns: 10,
            probes_ns: 3,
            running_inside_ns: 77,
            collector_ns: 20,
            ..ThreadInterval::default()
        };
        assert_eq!(ledger.close(300), expected);
    }

    #[test]
    fn a_thread_first_seen_switching_in_was_waiting_for_a_cpu() {
        let mut ledger = Ledger::new(0, Cpu::Running);
        ledger.switch_in(40);
        assert_eq!(ledger.close(100).preempted_outside_ns, 40);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn parts_add_up_in_any_order_of_events(events in prop::collection::vec((0..9u8, 0..10_000u64), 0..200)) {
            let mut ledger = Ledger::new(0, Cpu::Running);
            let mut booked = 0;
            for (kind, time_ns) in events {
                match kind {
                    0 => ledger.change(time_ns, Cpu::Blocked(Wait::Lock)),
                    1 => ledger.change(time_ns, Cpu::Runnable(Some([b'x'; 16]))),
                    2 => ledger.change(time_ns, Cpu::Displaced),
                    3 => ledger.wake(time_ns),
                    4 => ledger.switch_in(time_ns),
                    5 => ledger.owe(Instrument::Sample, time_ns),
                    6 => ledger.enter_call(),
                    7 => drop(ledger.leave_call()),
                    _ => booked += total(&ledger.close(time_ns)),
                }
            }
            prop_assert_eq!(booked + total(&ledger.close(10_000)), 10_000);
        }
    }
}
