//! Fits the sampling and the rings to the threads that the job runs, at the start and as it grows.

use anyhow::Result;
use kpx_common::settings::Rates;
use log::info;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::host;
use super::process_table::ProcessTable;
use super::sample_rate::{CpuCounts, SamplePlan};
use super::writer::RecordWriter;
use crate::probes::governor::{self, PERIOD_NS};
use crate::probes::loader::Probes;
use crate::probes::rings::{JobSize, Rings};

/// A process that runs for one part in so many of the time can fill a ring in its bursts.
const BUSY_FRACTION: u64 = 16;
/// The collector's work on a call of each of so many ranks delays the job as much as the probe does.
const RANKS_PER_PROBE_COST: usize = 8;
/// Up to this many ticks a sample, the tests that name a function still have margin enough.
const HARMLESS_WEIGHT: u64 = 4;
const OUTGROWN: &str = "the job outgrew the sampling rate, so each sample stands for many, and a small difference between functions may be chance; attach once all its threads run";

pub struct Sizing {
    budget: Option<f64>,
    online_cpus: usize,
    tracer_cpus: usize,
    plan: SamplePlan,
    job: JobSize,
    /// What the probes were last told.
    rates: Option<Rates>,
    reviewed_ns: u64,
}

impl Sizing {
    pub fn new(budget: Option<f64>, online_cpus: usize, probes: &mut Option<Probes>) -> Self {
        let mut sizing = Self {
            budget,
            online_cpus,
            tracer_cpus: host::cpus_allowed().unwrap_or(online_cpus),
            plan: SamplePlan::default(),
            job: JobSize::default(),
            rates: None,
            reviewed_ns: 0,
        };
        sizing.set_rates(online_cpus, probes);
        sizing
    }

    /// Returns the mean sample period. `busy_threads` is by process, and `None` for a command that
    /// has yet to start.
    pub fn plan(
        &mut self,
        busy_threads: Option<Vec<usize>>,
        table: &mut ProcessTable,
        probes: &mut Option<Probes>,
        rings: Option<&mut Rings>,
    ) -> Result<u64> {
        let cpus = CpuCounts {
            for_job: allowed_cpus(table).unwrap_or(self.online_cpus),
            for_tracer: self.tracer_cpus,
        };
        let job = busy_threads.map(|busy| JobSize::of(busy, cpus.for_job));
        let (threads, sample_ns) = (job.map(|it| it.threads), table.costs.sample_ns);
        self.plan = SamplePlan::new(self.budget, sample_ns, cpus, threads)?;
        info!(
            "sampling at {} Hz (busy threads: {}; CPUs: {}); an interrupt costs {sample_ns} ns",
            self.plan.rate,
            threads.map_or("not known yet".to_owned(), |it| it.to_string()),
            cpus.for_job,
        );
        self.job = job.unwrap_or_default();
        self.set_rates(cpus.for_job, probes);
        if let Some(rings) = rings {
            rings.fit(self.job);
            while rings.grow() {}
        }
        let period_ns = PERIOD_NS / self.plan.rate;
        if let Some(memory) = &mut table.memory {
            memory.timer_period_ns = period_ns;
        }
        Ok(period_ns)
    }

    /// Goes by the samples since the last review, which show how many threads of each process ran
    /// at once. While `is_blind`, all the collector's work counts as the job's loss.
    pub fn review(
        &mut self,
        now_ns: u64,
        is_blind: bool,
        table: &mut ProcessTable,
        probes: &mut Option<Probes>,
        rings: Option<&mut Rings>,
        out: &mut RecordWriter,
    ) {
        let since_ns = std::mem::replace(&mut self.reviewed_ns, now_ns).max(table.start_ns);
        let elapsed_ns = now_ns.saturating_sub(since_ns).max(PERIOD_NS);
        let of_a_thread = self.plan.rate * elapsed_ns / PERIOD_NS;
        let counts = Vec::from_iter(table.iter_mut().map(|it| it.samples.take_ticks()));
        let spare_ticks = of_a_thread - of_a_thread.div_ceil(BUSY_FRACTION);
        let busy = counts
            .iter()
            .map(|it| (it.ticks + spare_ticks) / of_a_thread);
        self.job = JobSize::of(busy.map(|it| it as usize), usize::MAX);
        rings.into_iter().for_each(|it| it.fit(self.job));
        if counts
            .iter()
            .any(|it| it.ticks > HARMLESS_WEIGHT * it.samples)
        {
            out.warn(OUTGROWN.to_owned());
        }
        self.plan.has_spare_cpu = false;
        if self.limit().is_some() && !is_blind {
            self.plan.has_spare_cpu =
                host::runnable_threads().is_some_and(|it| it <= self.tracer_cpus);
        }
        self.set_rates(table.threads().count().min(self.online_cpus), probes);
    }

    fn limit(&self) -> Option<u32> {
        self.plan.limit(self.online_cpus)
    }

    /// `cpus` is on how many the job's threads can wait.
    fn set_rates(&mut self, cpus: usize, probes: &mut Option<Probes>) {
        let groups = (self.job.processes.min(self.online_cpus)).div_ceil(RANKS_PER_PROBE_COST);
        let rates = Some(Rates {
            probes_per_wake: governor::wake_every(self.budget).div_ceil(groups.max(1) as u32),
            samples_per_second: self.limit().unwrap_or(0),
            wait_stack_period_ns: governor::wait_stack_period_ns(self.budget, cpus),
        });
        if let Some((new, probes)) = rates.filter(|_| rates != self.rates).zip(probes.as_mut()) {
            self.rates = probes.set_rates(new).ok().and(rates);
        }
    }
}

/// How many CPUs some thread of the job may run on.
fn allowed_cpus(table: &ProcessTable) -> Option<usize> {
    let tids = table.iter().flat_map(|process| process.threads.keys());
    let sets = tids.filter_map(|&tid| sched_getaffinity(Pid::from_raw(tid as i32)).ok());
    let sets: Vec<CpuSet> = sets.collect();
    let is_allowed = |&cpu: &usize| sets.iter().any(|set| set.is_set(cpu) == Ok(true));
    (!sets.is_empty()).then(|| (0..CpuSet::count()).filter(is_allowed).count())
}
