//! Records a job that nobody asked to have traced, at a tenth of a trace's cost.
//!
//! It places no probe, wakes no recorder and hooks nothing in the kernel, so jobs on one host pay nothing
//! for each other. Each busy thread has a timer for its stacks, and at each *tick* the kernel's totals say
//! how long every thread ran.

mod pace;
mod process;
mod sampling;
mod thread;
mod tick;
mod timer;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kpx_records::calls::CALLS;
use kpx_records::{
    Content, Coverage, Header, Host, KernelSource, Progress, RecordSink, WatchedJob,
};

use nix::time::ClockId;

use self::pace::Pace;
pub use self::pace::check_budget;
use self::process::{SampledProcess, Tools, is_task};
use self::thread::SampledThread;
use super::budget_meter::tracer_cpu_ns;
use super::event::{clock_ns, monotonic_ns};
use super::process::WatchedProcess;
use super::process_table::ProcessTable;
use super::scanner::LibraryScanner;
use super::writer::{RecordWriter, header};
use super::{TraceSettings, host};
use crate::probes::calibration::measure_without_probes;
use crate::probes::costs::ProbeCosts;
use crate::probes::governor::Shedding;
use crate::probes::loader::online_cpus;
use crate::unprivileged::sample_own_thread;

/// With less than this share of a CPU, a job's scripts and launchers are only waiting.
const LEAST_BUSY: f64 = 0.1;

/// Naming the code is left to the reader of a job that has not saved so much of its budget.
const NAMING_NS: f64 = 100e6;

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
        sampler.tools.out.locations.is_watching = true;
        sampler.adopt();
        sampler.begin_recording(sink);
        Ok(sampler)
    }

    /// It starts with its first process's time, after their code has been read.
    fn begin_recording(&mut self, sink: Box<dyn RecordSink>) {
        let first_ns = self.table.iter().map(|it| it.interval_from_ns()).min();
        let start_ns = first_ns.unwrap_or(self.header.start_ns);
        self.header.start_unix_ns += start_ns - self.header.start_ns;
        (self.header.start_ns, self.recorded_ns, self.tick_ns) = (start_ns, start_ns, start_ns);
        self.tools.out.put(Content::Coverage(Coverage {
            time_ns: start_ns,
            shed_calls: (1..=CALLS.len() as u32).collect(),
            shed_network: true,
            lacks_network: true,
            shed_forks: true,
            ..Coverage::default()
        }));
        self.header.startup_ns = tracer_cpu_ns();
        (self.charged_ns, self.harmless_ns) = (self.header.startup_ns, 0);
        self.tools.out.sink.open(sink, self.header.clone());
        self.flush(Progress::default());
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
        let had_task = self.table.iter().any(is_task);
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
        // The time up to a step's first sample must not pass for its loss.
        if !had_task && self.table.iter().any(is_task) {
            let now_ns = monotonic_ns();
            self.leave_out(now_ns);
            self.tools.pace.charge(now_ns - self.tick_ns, 0);
            (self.tick_ns, self.has_steps) = (now_ns, true);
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

    fn threads(&self) -> impl Iterator<Item = &SampledThread> {
        self.processes.values().flat_map(|it| it.threads.values())
    }

    fn each(&mut self, mut work: impl FnMut(&mut SampledProcess, &mut WatchedProcess, &mut Tools)) {
        for (&pid, sampled) in &mut self.processes {
            (self.table.get_mut(pid).into_iter())
                .for_each(|process| work(sampled, process, &mut self.tools));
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
            (self.tools.out.locations).reopen(&mut self.tools.scanner.objects);
            self.tools.out.finish(last);
        } else {
            self.tools.out.sink.flush(last);
        }
    }
}
