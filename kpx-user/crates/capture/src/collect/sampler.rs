//! Records a job that nobody asked to have traced, at a tenth of a trace's cost.
//!
//! It places no probe, wakes no recorder and hooks nothing in the kernel, so jobs on one host pay nothing
//! for each other. Each busy thread has a timer for its stacks, and at each *tick* the kernel's totals say
//! how long every thread ran.

mod pace;
mod process;
mod thread;
mod timer;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use kpx_records::calls::CALLS;
use kpx_records::{
    Content, Coverage, Gap, Header, Host, KernelSource, Progress, RecordSink, WatchedJob,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::ClockId;

use self::pace::Pace;
pub use self::pace::check_budget;
use self::process::{SampledProcess, Tools, is_task};
use self::thread::SampledThread;
use super::budget_meter::tracer_cpu_ns;
use super::event::{clock_ns, monotonic_ns};
use super::process_table::ProcessTable;
use super::scanner::LibraryScanner;
use super::writer::{RecordWriter, header};
use super::{TraceSettings, host};
use crate::probes::calibration::measure_without_probes;
use crate::probes::costs::ProbeCosts;
use crate::probes::governor::Shedding;
use crate::probes::loader::online_cpus;
use crate::unprivileged::sample_own_thread;

/// The timers' periods from one look to the next, on average.
const PERIODS_PER_LOOK: u64 = 4;
/// With less than this share of a CPU, a job's scripts and launchers are only waiting.
const LEAST_BUSY: f64 = 0.1;
/// A shorter span does not tell.
const SHORTEST_SPAN_NS: u64 = 100_000_000;
/// With less than this share, nothing in a job runs.
const LEAST_RUNNING: f64 = 0.01;
/// Naming the code is left to the reader of a job that has not saved so much of its budget.
const NAMING_NS: f64 = 20e6;
/// The share of the work from which the reader is told that it has no stacks.
const MUCH_UNSEEN: f64 = 0.1;
const UNSEEN: &str = "much of the work was in threads or processes too brief to sample; it counts as computing, and is missing from the profile";

/// Measures the host and the cost of a timer's interrupt, once for all jobs.
pub fn measure_host() -> Result<(Host, u64)> {
    let costs = measure_without_probes(Some(sample_own_thread))
        .context("cannot sample on this host; see `kpx-trace doctor`")?;
    Ok((host::describe(&online_cpus()?), costs.sample_ns))
}

pub struct SamplerSettings {
    pub job: WatchedJob,
    /// Only this user's processes are looked into.
    pub uid: u32,
    pub budget: f64,
    pub host: Host,
    pub sample_ns: u64,
    /// How many threads are expected to run at once.
    pub threads: usize,
    /// That of an earlier recording of the job on this host, which this one goes on from.
    pub period_ns: Option<u64>,
}

pub struct JobSampler {
    uid: u32,
    header: Header,
    table: ProcessTable,
    /// By pid.
    processes: BTreeMap<u32, SampledProcess>,
    tools: Tools,
    /// The processes whose code the budget has not yet allowed to be read.
    waiting: Vec<u32>,
    /// The job starts steps, so a time in which none is seen says nothing about it.
    has_steps: bool,
    /// Up to when intervals are written, and whether any is. A later tick was in a gap.
    recorded_ns: u64,
    has_recorded: bool,
    tick_ns: u64,
    look_ns: u64,
    /// Since when nothing has shown that the job goes on.
    pub quiet_since_ns: u64,
    /// The sampler's CPU time: as of the last tick, what sampling has taken since, and what delayed no rank's work.
    charged_ns: u64,
    sampling_ns: u64,
    harmless_ns: u64,
    /// The job's CPU time, and the part of it that had no thread.
    work_ns: [u64; 2],
}

impl JobSampler {
    pub fn start(
        settings: SamplerSettings,
        pids: Vec<u32>,
        has_steps: bool,
        sink: Box<dyn RecordSink>,
    ) -> Result<Self> {
        let pace = Pace::new(
            settings.budget,
            settings.sample_ns,
            settings.threads,
            settings.period_ns,
        );
        let (start_ns, start_unix_ns) = (monotonic_ns(), clock_ns(ClockId::CLOCK_REALTIME));
        let mut sampler = Self {
            uid: settings.uid,
            header: Header {
                start_ns,
                start_unix_ns,
                sample_period_ns: pace.period_ns,
                kernel_source: KernelSource::PerfEvents.into(),
                job: Some(settings.job),
                ..header(settings.host, Some(settings.budget))
            },
            table: ProcessTable::new(ProbeCosts::of_samples(settings.sample_ns), false),
            processes: BTreeMap::new(),
            tools: Tools {
                scanner: LibraryScanner::new(
                    &TraceSettings {
                        budget: Some(settings.budget),
                        ..TraceSettings::default()
                    },
                    false,
                    true,
                ),
                out: RecordWriter::new(false)?,
                pace,
                walker: Default::default(),
                stack: Vec::new(),
            },
            waiting: pids,
            has_steps,
            recorded_ns: start_ns,
            has_recorded: false,
            tick_ns: start_ns,
            look_ns: start_ns,
            quiet_since_ns: start_ns,
            charged_ns: 0,
            sampling_ns: 0,
            harmless_ns: 0,
            work_ns: [0; 2],
        };
        sampler.tools.out.put(Content::Coverage(Coverage {
            time_ns: start_ns,
            shed_calls: (1..=CALLS.len() as u32).collect(),
            shed_network: true,
            lacks_network: true,
            shed_forks: true,
            ..Coverage::default()
        }));
        sampler.adopt();
        sampler.header.startup_ns = tracer_cpu_ns();
        (sampler.charged_ns, sampler.harmless_ns) = (sampler.header.startup_ns, 0);
        sampler.tools.out.sink.open(sink, sampler.header.clone());
        sampler.flush(Progress::default());
        Ok(sampler)
    }

    pub fn add(&mut self, pids: &[u32], has_steps: bool) {
        self.has_steps |= has_steps;
        self.waiting.extend(pids);
        if self.tools.pace.allows_one_off_work() {
            self.tick();
        }
    }

    /// Each of them after its parent. All go in at once, as a part of a step's ranks would mislead.
    fn adopt(&mut self) {
        let (cpu_ns, had_ranks) = (tracer_cpu_ns(), self.table.has_had_ranks);
        let waiting = std::mem::take(&mut self.waiting).into_iter();
        let mut new = Vec::from_iter(
            waiting.filter_map(|pid| Some((pid, SampledProcess::open(pid, self.uid)?))),
        );
        new.sort_by_cached_key(|(pid, it)| (it.born_ticks(), *pid));
        for (pid, sampled) in &new {
            let is_below_rank = self
                .table
                .get_mut(sampled.parent())
                .is_some_and(|it| it.is_in_rank());
            let process = self
                .table
                .add(*pid, Some(sampled.parent()), 0, &Shedding::default());
            process.is_below_rank = is_below_rank;
            self.tools.scanner.examine(process, &mut self.tools.out);
        }
        for (pid, mut sampled) in new {
            if let Some(process) = self.table.get_mut(pid) {
                // A rank may have spent its time so far in MPI, which only samples would have told.
                let earliest_ns = if self.has_steps || process.is_rank() {
                    u64::MAX
                } else {
                    self.header.start_ns
                };
                sampled.begin(process, earliest_ns, &mut self.tools);
                self.processes.insert(pid, sampled);
            }
        }
        self.tools
            .scanner
            .conclude(&mut self.table, &mut self.tools.out);
        let threads = self.threads().count();
        self.tools.pace.expect_threads(threads);
        if !had_ranks && self.table.has_had_ranks {
            self.harmless_ns += tracer_cpu_ns() - cpu_ns;
        }
    }

    /// Samples until the next tick has been made, or `other` is readable. Returns whether it is.
    pub fn run(&mut self, other: BorrowedFd) -> bool {
        // Hosts tick together, so that a report on a running job has as much of each.
        let length_ns = self.tools.pace.tick_ns(self.tick_ns - self.header.start_ns);
        let offset_ns = self.header.start_unix_ns - self.header.start_ns;
        let due_ns =
            (self.tick_ns + offset_ns + length_ns / 2).next_multiple_of(length_ns) - offset_ns;
        let cpu_ns = tracer_cpu_ns();
        let is_readable = loop {
            let look_ns = self.next_look_ns();
            let (is_readable, has_work_ended) = self.wait(other, look_ns.min(due_ns));
            let now_ns = monotonic_ns();
            if is_readable || has_work_ended || now_ns >= due_ns {
                break is_readable;
            }
            self.take_samples();
            if now_ns >= look_ns {
                self.look(now_ns);
            }
        };
        self.sampling_ns += tracer_cpu_ns() - cpu_ns;
        if !is_readable {
            self.tick();
        }
        is_readable
    }

    fn threads(&self) -> impl Iterator<Item = &SampledThread> {
        self.processes.values().flat_map(|it| it.threads.values())
    }

    fn next_look_ns(&self) -> u64 {
        let mean_ns = PERIODS_PER_LOOK * self.tools.pace.timer_ns();
        match self.threads().any(SampledThread::wants_frequent_looks) {
            true => self.look_ns + fastrand::u64(mean_ns / 2..mean_ns * 3 / 2),
            false => u64::MAX,
        }
    }

    /// Returns whether `other` is readable, and whether the last of the busy processes has ended.
    fn wait(&mut self, other: BorrowedFd, until_ns: u64) -> (bool, bool) {
        let mut polled = vec![PollFd::new(other, PollFlags::POLLIN)];
        // Each one's process and, for a timer, its thread.
        let mut owners = Vec::new();
        for (&pid, sampled) in self.processes.iter().filter(|it| it.1.ended_ns.is_none()) {
            let threads = sampled.threads.iter().filter(|it| it.1.ended_ns.is_none());
            let timers =
                threads.filter_map(|(&tid, it)| Some((Some(tid), it.timer.as_ref()?.as_fd())));
            for (tid, descriptor) in timers.chain(sampled.end.iter().map(|it| (None, it.as_fd()))) {
                polled.push(PollFd::new(descriptor, PollFlags::POLLIN));
                owners.push((pid, tid));
            }
        }
        let timeout_ms = until_ns.saturating_sub(monotonic_ns()).div_ceil(1_000_000);
        poll(
            &mut polled,
            PollTimeout::try_from(timeout_ms).unwrap_or(PollTimeout::MAX),
        )
        .ok();
        let events = Vec::from_iter(
            polled
                .iter()
                .map(|it| it.revents().unwrap_or(PollFlags::empty())),
        );
        let is_any_busy = |it: &Self| it.processes.values().any(|it| it.is_busy(LEAST_BUSY));
        let (was_busy, now_ns) = (is_any_busy(self), monotonic_ns());
        for ((pid, tid), events) in owners
            .into_iter()
            .zip(&events[1..])
            .filter(|it| !it.1.is_empty())
        {
            self.processes.entry(pid).and_modify(|sampled| {
                match tid.and_then(|it| sampled.threads.get_mut(&it)) {
                    Some(thread) if events.contains(PollFlags::POLLHUP) => {
                        thread.note_hang_up(now_ns)
                    }
                    Some(_) => {}
                    None => sampled.ended_ns = Some(now_ns),
                }
            });
        }
        (
            !events[0].is_empty(),
            was_busy && !is_any_busy(self) && self.allows_one_off_work(),
        )
    }

    fn each(
        &mut self,
        mut work: impl FnMut(&mut SampledProcess, &mut super::process::WatchedProcess, &mut Tools),
    ) {
        for (&pid, sampled) in &mut self.processes {
            (self.table.get_mut(pid).into_iter())
                .for_each(|process| work(sampled, process, &mut self.tools));
        }
    }

    fn take_samples(&mut self) {
        self.each(|sampled, process, tools| sampled.take_samples(process, tools));
    }

    fn look(&mut self, now_ns: u64) {
        let span_ns = now_ns - std::mem::replace(&mut self.look_ns, now_ns);
        let span_ns = span_ns.min(2 * PERIODS_PER_LOOK * self.tools.pace.timer_ns());
        self.each(|sampled, process, tools| {
            sampled.look(process, SampledThread::wants_frequent_looks, tools);
            (sampled.threads.values_mut())
                .for_each(|it| it.ask_for_single_sample(span_ns, &tools.pace));
        });
    }

    /// Ends every process's interval, and has the records written out.
    fn tick(&mut self) {
        let (cpu_ns, now_ns, uid) = (tracer_cpu_ns(), monotonic_ns(), self.uid);
        let span_ns = now_ns - self.tick_ns;
        self.take_samples();
        let sampled_ns = tracer_cpu_ns();
        let (mut ends, mut ended_threads) = (BTreeMap::new(), Vec::new());
        self.each(|sampled, process, tools| {
            let (pid, end_ns) = (
                process.record.pid,
                sampled.read(process, uid, now_ns, tools),
            );
            ends.extend(end_ns.map(|it| (pid, it)));
            let ended = sampled.read_threads(process, end_ns.unwrap_or(now_ns));
            ended_threads.extend(ended.into_iter().map(|it| (pid, it)));
        });
        for pid in ends.keys() {
            let child = &self.processes[pid];
            let (parent, explained_ns) = (child.parent(), child.explained_ns);
            self.processes
                .entry(parent)
                .and_modify(|it| it.explained_ns += explained_ns);
        }
        let busy = self
            .threads()
            .map(SampledThread::running_share)
            .sum::<f64>();
        self.note_progress(busy, now_ns);
        let timers_ns = self.record(busy, now_ns);
        for (pid, (tid, end_ns)) in ended_threads {
            self.processes
                .entry(pid)
                .and_modify(|it| drop(it.threads.remove(&tid)));
            (self.table.get_mut(pid).into_iter())
                .for_each(|it| it.end_thread(tid, end_ns, &mut self.tools.out));
        }
        for (pid, mut end_ns) in ends {
            self.processes.remove(&pid);
            // No record may have a time within a gap that is not written yet.
            if let Some(process) = self
                .table
                .get_mut(pid)
                .filter(|_| self.recorded_ns < now_ns)
            {
                end_ns = self.recorded_ns;
                process.begin(end_ns);
            }
            self.table
                .end(pid, None, end_ns, &mut None, &mut self.tools.out);
        }
        if self.recorded_ns == now_ns {
            self.each(|_, process, tools| {
                process.samples.take_ticks();
                process.residency.read_if_due(process.record.pid);
                process.end_interval(now_ns, &mut tools.out);
            });
        }
        self.tick_ns = now_ns;
        self.flush(Progress::default());

        let (pace, ticked_ns) = (&mut self.tools.pace, tracer_cpu_ns());
        pace.review_sampling(
            span_ns,
            busy,
            std::mem::take(&mut self.sampling_ns) + sampled_ns - cpu_ns,
        );
        pace.review_tick(ticked_ns - sampled_ns);
        pace.charge(
            span_ns,
            timers_ns + ticked_ns - std::mem::replace(&mut self.charged_ns, ticked_ns),
        );
        self.each(|sampled, process, tools| {
            sampled.fit_timers(process, &tools.pace);
            if process.needs_scan && tools.pace.allows_one_off_work() {
                tools.scanner.examine(process, &mut tools.out);
            }
        });
        if !self.waiting.is_empty() && self.allows_one_off_work() {
            self.adopt();
        }
        self.tools
            .scanner
            .conclude(&mut self.table, &mut self.tools.out);
    }

    /// Puts the spans that were read into the accounts, or leaves them out. Returns the most that its timer cost a thread.
    fn record(&mut self, busy: f64, now_ns: u64) -> u64 {
        let has_task = self.table.iter().any(is_task);
        self.has_steps |= has_task;
        let span_ns = now_ns - self.tick_ns;
        let is_idle = busy < LEAST_BUSY || span_ns < SHORTEST_SPAN_NS;
        if self.processes.is_empty()
            || !has_task
                && is_idle
                && (self.has_steps || !self.waiting.is_empty() && !self.allows_one_off_work())
        {
            self.each(|sampled, process, _| {
                sampled.take_unseen_ns(u64::MAX);
                (process.threads.values_mut()).for_each(|it| it.account.skip_to(now_ns));
                process.begin(now_ns);
            });
            return 0;
        }
        // Only now is it known to lie between two parts of the job.
        if self.has_recorded && self.recorded_ns < self.tick_ns {
            for to_ns in [None, Some(self.tick_ns)] {
                self.tools.out.put(Content::Gap(Gap {
                    from_ns: self.recorded_ns,
                    to_ns,
                }));
            }
        }
        (self.recorded_ns, self.has_recorded) = (now_ns, true);
        let cpus = self
            .header
            .host
            .as_ref()
            .map_or(1, |it| it.cpus.len() as u64);
        let (most_ns, has_steps) = (cpus * span_ns, self.has_steps);
        let (mut timers_ns, [mut work_ns, mut unseen_ns]) = (0, self.work_ns);
        self.each(|sampled, process, tools| {
            sampled.look(process, |it| !it.wants_frequent_looks(), tools);
            for (tid, thread) in &mut sampled.threads {
                let cost_ns = process
                    .threads
                    .get_mut(tid)
                    .map(|it| thread.record(it, &tools.pace));
                timers_ns = timers_ns.max(cost_ns.unwrap_or(0));
                work_ns += thread.running_ns();
            }
            let own_ns = sampled.take_unseen_ns(most_ns);
            // A launcher's is that of ranks, which may have been waiting in MPI.
            if own_ns > 0 && (!has_steps || is_task(process)) {
                process.add_unsampled_work(own_ns, tools.pace.period_ns, &mut tools.out);
                (work_ns, unseen_ns) = (work_ns + own_ns, unseen_ns + own_ns);
            }
        });
        self.work_ns = [work_ns, unseen_ns];
        if unseen_ns as f64 > (MUCH_UNSEEN * work_ns as f64).max(1e9) {
            self.tools.out.warn(UNSEEN.to_owned());
        }
        timers_ns
    }

    /// A rank spins while it waits, so only its stacks tell.
    fn note_progress(&mut self, busy: f64, now_ns: u64) {
        let mut has_moved = self.table.ranks().next().is_none()
            && (busy >= LEAST_RUNNING || self.has_steps && self.processes.is_empty());
        self.each(|sampled, process, _| {
            has_moved |= std::mem::take(&mut sampled.has_moved) && process.is_rank()
        });
        if has_moved || !self.waiting.is_empty() {
            self.quiet_since_ns = now_ns;
        }
    }

    fn progress(&self, flags: Progress) -> Progress {
        let collector_cpu_ns = tracer_cpu_ns() - self.header.startup_ns;
        Progress {
            time_ns: self.recorded_ns,
            collector_cpu_ns,
            blind_collector_ns: collector_cpu_ns - self.harmless_ns,
            ..flags
        }
    }

    fn flush(&mut self, flags: Progress) {
        let progress = self.progress(flags);
        self.tools.out.sink.flush(progress);
    }

    pub fn allows_one_off_work(&self) -> bool {
        self.tools.pace.allows_one_off_work()
    }

    /// Does work that is paid from the budget, but delays nobody if it finds that every rank only waits.
    pub fn inspect<T>(&mut self, work: impl FnOnce() -> Option<T>) -> Option<T> {
        let cpu_ns = tracer_cpu_ns();
        work().inspect(|_| self.harmless_ns += tracer_cpu_ns() - cpu_ns)
    }

    /// Each after its parent.
    pub fn pids(&self) -> Vec<u32> {
        let mut all = Vec::from_iter(self.table.iter().map(|it| (it.record.id, it.record.pid)));
        all.sort_unstable();
        all.into_iter().map(|it| it.1).collect()
    }

    /// How many MPI ranks the launcher has started, on all hosts.
    pub fn world_ranks(&self) -> Option<u32> {
        self.table
            .ranks()
            .filter_map(|it| it.record.launch?.ranks)
            .max()
    }

    /// Takes the timers out, and ends the recording.
    pub fn finish(mut self, job_has_ended: bool) {
        self.waiting.clear();
        self.tick();
        self.processes.clear();
        let last = self.progress(Progress {
            job_has_ended,
            finished: true,
            ..Progress::default()
        });
        if job_has_ended && self.tools.pace.has_saved(NAMING_NS) {
            self.tools.out.sink.flush(Progress {
                finished: false,
                ..last
            });
            self.tools.out.finish(last);
        } else {
            self.tools.out.sink.flush(last);
        }
    }
}
