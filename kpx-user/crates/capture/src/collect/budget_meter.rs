//! Adds up what tracing has cost the job, and asks the governor what to shed.

use kpx_records::calls::ProbeId;
use kpx_records::{Header, KernelSource, Progress};
use nix::time::ClockId;

use super::event::clock_ns;
use super::process_table::ProcessTable;
use super::writer::RecordWriter;
use crate::probes::governor::{Governor, Shedding, Spending};

/// Without the scheduler's probes, nothing shows whom the collector displaces. So all its CPU time
/// counts as the job's loss then.
#[derive(Default)]
struct UnattributedCpu {
    /// The tracer's CPU time when it began to count, if it does.
    since_ns: Option<u64>,
    earlier_ns: u64,
    /// Of `collector_ns`, in earlier periods.
    charged_ns: u64,
}

impl UnattributedCpu {
    fn collector_ns(&self, cpu_ns: impl FnOnce() -> u64) -> u64 {
        self.earlier_ns + self.since_ns.map_or(0, |since_ns| cpu_ns() - since_ns)
    }
}

/// Ranks that yield their CPUs to each other switch so often that the events would crowd out their calls. So even
/// without a budget, those probes go once they take this share of the host for this long.
const FLOOD: f64 = 0.02;
const FLOOD_NS: u64 = 10_000_000;

#[derive(Default)]
struct SwitchFlood {
    since_ns: u64,
    cost_ns: u64,
    shedding: Option<Shedding>,
}

impl SwitchFlood {
    fn review(&mut self, now_ns: u64, cpus: usize, table: &ProcessTable) -> Option<&Shedding> {
        let elapsed_ns = now_ns.saturating_sub(self.since_ns);
        if elapsed_ns >= FLOOD_NS {
            if self.cost_ns as f64 > FLOOD * cpus as f64 * elapsed_ns as f64 && table.is_crowded() {
                log::info!(
                    "shedding the scheduler's tracepoints, as the ranks share CPUs and switch too often"
                );
                self.shedding = Some(Shedding {
                    lacks_scheduler: true,
                    ..Shedding::default()
                });
            }
            (self.since_ns, self.cost_ns) = (now_ns, 0);
        }
        self.shedding.as_ref()
    }
}

pub fn tracer_cpu_ns() -> u64 {
    clock_ns(ClockId::CLOCK_PROCESS_CPUTIME_ID) + crate::lease::companions_cpu_ns()
}

pub struct BudgetMeter {
    budget: Option<f64>,
    pub online_cpus: usize,
    /// From the trace's start, if there is a budget.
    governor: Option<Governor>,
    flood: SwitchFlood,
    /// The collector's time in this period that sheds nothing.
    setup_ns: u64,
    /// The symbolizer's CPU time when the governor last looked.
    symbolizer_ns: u64,
    unattributed: UnattributedCpu,
    /// Perf events do not tell whom the collector displaces.
    sees_tracer: bool,
    /// When the ranks were last told of their delay: the threads' own costs and what the collector
    /// took, both in this period, and its CPU time.
    told_ns: [u64; 3],
}

impl BudgetMeter {
    pub fn new(budget: Option<f64>, online_cpus: usize) -> Self {
        Self {
            budget,
            online_cpus,
            governor: None,
            flood: SwitchFlood::default(),
            setup_ns: 0,
            symbolizer_ns: 0,
            unattributed: UnattributedCpu::default(),
            told_ns: [0; 3],
            sees_tracer: true,
        }
    }

    /// `reopens` is false where probes are too slow to remove for windows.
    pub fn begin(&mut self, header: &Header, sample_ns: u64, reopens: bool, shedding: &Shedding) {
        self.sees_tracer = header.kernel_source() == KernelSource::Probes;
        let sampling = sample_ns as f64 / header.sample_period_ns as f64;
        self.governor = self.budget.map(|budget| {
            let mut governor = Governor::new(budget, sampling, header.start_unix_ns);
            (governor.reopens, governor.shedding) = (reopens, shedding.clone());
            governor
        });
    }

    pub fn charge(&mut self, function: ProbeId, cost_ns: u64) {
        match &mut self.governor {
            Some(governor) => governor.charge(function, cost_ns),
            None if function == ProbeId::SCHEDULER => self.flood.cost_ns += cost_ns,
            None => {}
        }
    }

    /// Returns what is to be shed from now on, if anything can be.
    pub fn review(
        &mut self,
        unix_ns: u64,
        table: &mut ProcessTable,
        out: &RecordWriter,
    ) -> Option<&Shedding> {
        if self.budget.is_none() {
            return self.flood.review(unix_ns, self.online_cpus, table);
        }
        // Reading an object's symbols is start-up work. It runs idle, within the budget's reserve.
        let before_ns = std::mem::replace(&mut self.symbolizer_ns, out.symbolizer_ns());
        if self.governor.as_ref()?.shedding.hot.is_empty() {
            self.setup_ns += self.symbolizer_ns.saturating_sub(before_ns);
        }
        let spending = self.measure(table);
        let governor = self.governor.as_mut()?;
        if governor.review(unix_ns, spending) {
            let [.., cpu_ns] = self.told_ns;
            self.unattributed.charged_ns = self.unattributed.collector_ns(|| cpu_ns);
            (self.setup_ns, self.told_ns) = (0, [0, 0, cpu_ns]);
            for thread in table.threads_mut() {
                (thread.account.spent_ns, thread.account.displaced_ns) = (0, 0);
            }
        }
        Some(&governor.shedding)
    }

    /// Adds up the period's costs so far, and tells the ranks by how much they have been delayed since the last time.
    pub fn measure(&mut self, table: &mut ProcessTable) -> Spending {
        let cpu_ns = tracer_cpu_ns();
        let (mut worst_ns, mut total_ns) = (0, 0);
        let mut displaced_ns =
            self.unattributed.collector_ns(|| cpu_ns) - self.unattributed.charged_ns;
        for thread in table.threads() {
            worst_ns = thread.account.spent_ns.max(worst_ns);
            total_ns += thread.account.spent_ns;
            displaced_ns += thread.account.displaced_ns;
        }
        if table.is_starting_up() {
            self.setup_ns = displaced_ns;
        }
        // Threads that share a CPU delay each other, and any displaced rank can delay all.
        let own_ns = worst_ns.max(total_ns / self.online_cpus as u64);
        let now_ns = [own_ns, displaced_ns, cpu_ns];
        let before_ns = std::mem::replace(&mut self.told_ns, now_ns);
        let [own, displaced, cpu] = [0, 1, 2].map(|it| now_ns[it].saturating_sub(before_ns[it]));
        // A rank is seen displaced only afterwards, so a window would get the cost of its own opening.
        (table.iter_mut()).for_each(|it| it.parts.add_delay(own + displaced.min(cpu)));
        Spending {
            delay_ns: own_ns + displaced_ns.saturating_sub(self.setup_ns),
            concentration: own_ns as f64 / total_ns.max(1) as f64,
        }
    }

    pub fn is_overspending(&self) -> bool {
        self.governor.as_ref().is_some_and(|it| it.is_overspending)
    }

    pub fn note_opening(&mut self, cpu_ns: u64, elapsed_ns: u64) {
        (self.governor.iter_mut()).for_each(|it| it.note_opening(cpu_ns, elapsed_ns));
    }

    /// When the next window may open, since the Unix epoch.
    pub fn due_ns(&self) -> Option<u64> {
        self.governor.as_ref()?.due_ns()
    }

    /// The report's window lies between `MPI_Init` and `MPI_Finalize`, and what comes before or after
    /// is no share of it.
    pub fn track_unattributed_cpu(&mut self, shedding: &Shedding, table: &ProcessTable) {
        if table.is_starting_up() && !self.sees_tracer {
            self.unattributed = UnattributedCpu::default();
        }
        let counts = (shedding.is_shed(ProbeId::SCHEDULER) || !self.sees_tracer)
            && !table.is_starting_up()
            && (!table.has_had_ranks || table.ranks().any(|it| !it.calls.is_finalizing));
        if counts != self.unattributed.since_ns.is_some() {
            let cpu_ns = tracer_cpu_ns();
            self.unattributed.earlier_ns = self.unattributed.collector_ns(|| cpu_ns);
            self.unattributed.since_ns = counts.then_some(cpu_ns);
        }
    }

    pub fn progress(&self, header: &Header, time_ns: u64) -> Progress {
        let cpu_ns = tracer_cpu_ns();
        Progress {
            time_ns,
            collector_cpu_ns: cpu_ns - header.startup_ns,
            blind_collector_ns: self.unattributed.collector_ns(|| cpu_ns),
            ..Progress::default()
        }
    }
}
