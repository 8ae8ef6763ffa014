//! One thread without the scheduler's events. The kernel's totals say how long it ran and queued,
//! and the rest was blocked. A look now and then says on what.

use std::fs::File;
use std::mem::take;
use std::os::unix::fs::FileExt;

use kpx_records::{BlindTotals, Block};

use super::pace::Pace;
use super::timer::Timer;
use crate::collect::thread::WatchedThread;
use crate::collect::time_account::{CpuState, WaitKind};

/// A smaller share of a span is no sign of running, or of blocking: the kernel's totals lag by a tick of its own,
/// and leave out what a hypervisor takes.
const LEAST_SHARE: f64 = 0.03;
/// The switches of a shorter span do not tell their rate.
const TELLING_NS: u64 = 200_000_000;

/// Of /proc/PID/task/TID/schedstat.
#[derive(Clone, Copy, Default)]
pub struct KernelTotals {
    pub running_ns: u64,
    pub queued_ns: u64,
    switches: u64,
}

impl KernelTotals {
    fn read(file: &File) -> Option<Self> {
        let mut text = [0; 64];
        let length = file.read_at(&mut text, 0).ok()?;
        let mut numbers = str::from_utf8(&text[..length]).ok()?.split_whitespace();
        let mut next = || numbers.next()?.parse().ok();
        Some(Self {
            running_ns: next()?,
            queued_ns: next()?,
            switches: next()?,
        })
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            running_ns: self.running_ns.saturating_sub(earlier.running_ns),
            queued_ns: self.queued_ns.saturating_sub(earlier.queued_ns),
            switches: self.switches.saturating_sub(earlier.switches),
        }
    }
}

pub struct SampledThread {
    tid: u32,
    schedstat: File,
    /// As far as they are recorded, and their growth in the last span.
    totals: KernelTotals,
    growth: KernelTotals,
    span_ns: u64,
    pub timer: Option<Timer>,
    /// The kernel's total of its running when the repeating timer began.
    timer_from_ns: u64,
    /// It switches too often for a repeating timer, and gets single samples.
    switches_often: bool,
    unsampled_ns: u64,
    /// When its timer hung up.
    pub ended_ns: Option<u64>,
    /// These two are of the open span.
    samples: u64,
    migrations: u64,
    last_cpu: Option<u32>,
    /// What the looks have found since the last span in which any did, each with how often.
    waits: Vec<(Block, WaitKind, u64)>,
    has_new_waits: bool,
}

impl SampledThread {
    /// Its time counts from now or, if `from_birth`, from its start.
    pub fn new(pid: u32, tid: u32, age_ns: u64, from_birth: bool) -> Option<Self> {
        let schedstat = File::open(format!("/proc/{pid}/task/{tid}/schedstat")).ok()?;
        let growth = KernelTotals::read(&schedstat)?;
        Some(Self {
            tid,
            schedstat,
            totals: if from_birth {
                KernelTotals::default()
            } else {
                growth
            },
            growth,
            span_ns: age_ns,
            timer: None,
            timer_from_ns: 0,
            switches_often: false,
            unsampled_ns: 0,
            ended_ns: None,
            samples: 0,
            migrations: 0,
            last_cpu: None,
            waits: Vec::new(),
            has_new_waits: false,
        })
    }

    fn share(&self, time_ns: u64) -> f64 {
        (time_ns as f64 / self.span_ns.max(1) as f64).min(1.0)
    }

    /// These are of the last span.
    pub fn wanted_share(&self) -> f64 {
        self.share(self.growth.running_ns + self.growth.queued_ns)
    }
    pub fn running_share(&self) -> f64 {
        self.share(self.growth.running_ns)
    }

    fn has_blocked(&self) -> bool {
        self.wanted_share() < 1.0 - LEAST_SHARE
    }

    /// Whether a look could show another wait than the last one.
    pub fn wants_look(&self) -> bool {
        self.has_blocked() && (self.growth.switches > 0 || self.waits.is_empty())
    }

    /// Whether one look a tick is too few.
    pub fn wants_frequent_looks(&self) -> bool {
        self.running_share() >= LEAST_SHARE && (self.switches_often || self.has_blocked())
    }

    /// Gives it the timer that its last span calls for. Idle threads are many, and get none but for a task's main one.
    pub fn fit_timer(&mut self, leads_task: bool, pace: &Pace) {
        if self.span_ns >= TELLING_NS {
            self.switches_often = !pace.allows_switches(self.growth.switches, self.span_ns);
        }
        let is_wanted =
            !self.switches_often && (leads_task || self.running_share() >= LEAST_SHARE / 10.0);
        match &mut self.timer {
            Some(timer) if timer.is_single && !is_wanted => {}
            Some(timer) if !timer.is_single && !self.switches_often => {
                if timer.weight != pace.weight {
                    timer.reweigh(pace.period_ns, pace.weight);
                }
            }
            _ if is_wanted => {
                self.timer = Timer::repeating(self.tid, pace.period_ns, pace.weight).ok();
                self.timer_from_ns = KernelTotals::read(&self.schedstat)
                    .unwrap_or(self.totals)
                    .running_ns;
            }
            _ => self.timer = None,
        }
    }

    /// For a look, which comes so long after the one before.
    pub fn ask_for_single_sample(&mut self, span_ns: u64, pace: &Pace) {
        if self.switches_often && self.timer.is_none() {
            self.unsampled_ns += (self.running_share() * span_ns as f64) as u64;
            let weight = self.unsampled_ns / pace.period_ns;
            if weight > 0 {
                self.unsampled_ns %= pace.period_ns;
                self.timer = Timer::single(self.tid, weight as u32).ok();
            }
        }
    }

    /// A single timer also hangs up when it has had its sample. If it had none, it is of no more use either.
    pub fn note_hang_up(&mut self, now_ns: u64) {
        match &mut self.timer {
            Some(timer) if timer.is_single => timer.is_spent = true,
            _ => self.ended_ns = Some(now_ns),
        }
    }

    pub fn count_sample(&mut self, cpu: u32) {
        self.samples += 1;
        self.migrations += u64::from(self.last_cpu.replace(cpu).is_some_and(|it| it != cpu));
    }

    pub fn note_wait(&mut self, block: Block, wait: WaitKind) {
        if !std::mem::replace(&mut self.has_new_waits, true) {
            self.waits.clear();
        }
        match self.waits.iter_mut().find(|it| it.0 == block) {
            Some((.., looks)) => *looks += 1,
            None => self.waits.push((block, wait, 1)),
        }
    }

    /// Ends a span, and returns whether the thread is still there.
    pub fn read(&mut self, span_ns: u64) -> bool {
        let now = KernelTotals::read(&self.schedstat).filter(|_| self.ended_ns.is_none());
        self.growth = now.map_or_else(|| self.last_growth(span_ns), |it| it.since(self.totals));
        (self.totals, self.span_ns) = (now.unwrap_or(self.totals), span_ns);
        now.is_some()
    }

    /// /proc forgets a thread as it ends. A repeating timer still knows how long it ran, and for the rest its
    /// last span is taken to be like the one before.
    fn last_growth(&self, span_ns: u64) -> KernelTotals {
        let timed_ns = self
            .timer
            .as_ref()
            .filter(|it| !it.is_single)
            .and_then(Timer::running_ns);
        let like_before = |time_ns| (self.share(time_ns) * span_ns as f64) as u64;
        let running_ns =
            timed_ns.map(|it| (self.timer_from_ns + it).saturating_sub(self.totals.running_ns));
        KernelTotals {
            running_ns: running_ns.unwrap_or_else(|| like_before(self.growth.running_ns)),
            queued_ns: like_before(self.growth.queued_ns),
            switches: 0,
        }
    }

    pub fn running_ns(&self) -> u64 {
        self.growth.running_ns
    }

    /// Puts the span that was read into the thread's account. Returns what its timer cost it.
    pub fn record(&mut self, thread: &mut WatchedThread, pace: &Pace) -> u64 {
        let KernelTotals {
            running_ns,
            queued_ns,
            switches,
        } = self.growth;
        let queued_ns = queued_ns.min(self.span_ns.saturating_sub(running_ns));
        let is_chance = !self.has_blocked() && !self.has_new_waits;
        let running_ns = if is_chance {
            self.span_ns - queued_ns
        } else {
            running_ns.min(self.span_ns)
        };
        let is_timed = self.timer.as_ref().is_some_and(|it| !it.is_single);
        let sampling_ns = take(&mut self.samples) * pace.sample_ns;
        let switching_ns = u64::from(is_timed) * switches * pace.switch_ns();
        let (account, off_cpu) = (&mut thread.account, &mut thread.off_cpu);
        let mut blocked_ns = self.span_ns - running_ns - queued_ns;
        let (mut looks, mut waits) = (
            self.waits.iter().map(|it| it.2).sum::<u64>(),
            switches.max(self.has_new_waits.into()),
        );
        for &(block, wait, own) in &self.waits {
            let (time_ns, count) = (blocked_ns * own / looks, waits * own / looks);
            account.spend(CpuState::Blocked(wait), time_ns);
            off_cpu.add_waits(block, count, account);
            (blocked_ns, waits, looks) = (blocked_ns - time_ns, waits - count, looks - own);
        }
        // The analysis shares it out among the waits that later looks find.
        account.spend(CpuState::Unknown, blocked_ns);
        thread.blind_totals = (blocked_ns > 0).then(|| BlindTotals {
            time_ns: blocked_ns,
            ..BlindTotals::default()
        });
        account.spend(CpuState::Runnable, queued_ns);
        account.run(running_ns, sampling_ns, switching_ns);
        off_cpu.add_switches(switches, take(&mut self.migrations));
        self.has_new_waits = false;
        sampling_ns + switching_ns
    }
}
