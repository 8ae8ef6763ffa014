//! The job has more busy threads than the CPUs that they may use, and keeps those CPUs full.
//!
//! Every wait is then mostly one for a thread that has no CPU, so the costs come from the work:
//!
//! ```text
//! | the busiest thread's work | the rest of a CPU's share of all work | switching and spinning |
//!                             |<------------ more CPUs -------------->|<--- fewer threads ---->|
//! ```

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::Cause;
use kpx_records::wording::{count, list_text, plain};

use super::{blocked, file_work, migration, openmp_overhead, serial_start_up};
use crate::efficiency::times_with_files;
use crate::findings::advice;
use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::{Cost, MPI};
use crate::findings::inputs::{FindingInputs, RankInputs, distinct};
use crate::findings::load::has_team;
use crate::findings::phrases::about_share;
use crate::findings::preemption::{CONTENTION, LEAST_RUNQUEUE_SHARE};
use crate::report::{FindingKind, Method, Symptom};
use crate::stats::{max, total};
use crate::thread_totals::ThreadTotals;

pub const TOO_FEW_CPUS: FindingKind = FindingKind {
    key: "too_few_cpus",
    title: "The lack of CPUs",
    sections: &["system", "ranks"],
    symptom: Symptom::Preemption,
};
/// The share of the window for which a busy thread wants a CPU.
const BUSY: f64 = 0.25;
/// The share of their time for which the job keeps full CPUs.
const FULL: f64 = 0.75;
/// If fewer threads would save a smaller share of the window, only more CPUs are a cure.
const LEAST_SAVED: f64 = 0.05;

#[derive(Clone, Copy)]
struct BusyThread<'a> {
    rank: &'a RankInputs<'a>,
    tid: u32,
    totals: &'a ThreadTotals,
}

/// Busy threads of one host that outnumber their CPUs.
pub struct Crowd<'a> {
    threads: Vec<BusyThread<'a>>,
    /// `None` if even all the host's CPUs are too few.
    bound_to: Option<Vec<u32>>,
    cpus: usize,
    /// Different ranks take each other's CPUs, so that their time in MPI tells nothing.
    ranks_compete: bool,
}

/// Each host's worst crowd, the densest first.
pub fn crowds<'a>(inputs: &'a FindingInputs) -> Vec<Crowd<'a>> {
    let mut hosts = BTreeMap::<usize, Vec<&RankInputs>>::new();
    for rank in &inputs.ranks {
        hosts
            .entry(rank.totals.process.host)
            .or_default()
            .push(rank);
    }
    let mut crowds = Vec::from_iter(hosts.values().filter_map(|it| Crowd::on_host(inputs, it)));
    crowds.sort_by(|a, b| b.density().total_cmp(&a.density()));
    crowds
}

/// While the scheduler's probes are shed, a wait for a CPU can pass for sleep.
fn is_blind(inputs: &FindingInputs) -> bool {
    let basis = inputs.report.basis.get("scheduler").copied().flatten();
    basis.is_some_and(|it| it.method != Method::Exact)
}

impl<'a> Crowd<'a> {
    fn on_host(inputs: &FindingInputs, ranks: &[&'a RankInputs<'a>]) -> Option<Self> {
        let host_cpus = ranks[0].totals.host.cpus();
        let all = ranks.iter().flat_map(|&rank| {
            (rank.totals.workers_by_tid()).map(move |(tid, totals)| BusyThread {
                rank,
                tid,
                totals,
            })
        });
        let working: usize = ranks.iter().map(|it| it.totals.workers.len()).sum();
        let fair_share = (host_cpus as f64 / working as f64).min(1.0);
        let (least_s, is_blind) = (BUSY * inputs.window_s, is_blind(inputs));
        let busy = Vec::from_iter(all.filter(|it| {
            let on_cpu_s = it.totals.on_cpu_s();
            on_cpu_s + it.totals.off_cpu.runqueue_s() >= least_s
                || is_blind && on_cpu_s >= fair_share * least_s
        }));
        let mut groups = BTreeMap::<Vec<u32>, Vec<BusyThread>>::new();
        for thread in &busy {
            if let Some(cpus) = thread.rank.totals.process.allowed_cpus.get(&thread.tid) {
                groups.entry(cpus.clone()).or_default().push(*thread);
            }
        }
        let all_cpus = distinct(groups.keys().flatten().copied());
        groups.retain(|cpus, threads| threads.len() > cpus.len());
        let has_several_ranks =
            |it: &[BusyThread]| it.iter().any(|other| !std::ptr::eq(other.rank, it[0].rank));
        let ranks_compete = match groups.is_empty() {
            true => has_several_ranks(&busy),
            false => groups.values().any(|it| has_several_ranks(it)),
        };
        let (bound_to, threads) = if busy.len() > host_cpus {
            (None, busy)
        } else {
            let tightest = groups
                .into_iter()
                .max_by_key(|(cpus, threads)| threads.len() / cpus.len());
            let (cpus, threads) = tightest.unwrap_or((all_cpus, busy));
            (Some(cpus), threads)
        };
        let cpus = bound_to.as_ref().map_or(host_cpus, Vec::len);
        (1..threads.len()).contains(&cpus).then_some(Self {
            threads,
            bound_to,
            cpus,
            ranks_compete,
        })
    }

    fn density(&self) -> f64 {
        self.threads.len() as f64 / self.cpus as f64
    }

    fn on_cpu_s(&self) -> f64 {
        total(self.threads.iter().map(|it| it.totals.on_cpu_s()))
    }

    fn is_full(&self, inputs: &FindingInputs) -> bool {
        let used = self
            .threads
            .iter()
            .filter_map(|it| it.rank.totals.process.allowed_cpus.get(&it.tid));
        let used = BTreeSet::from_iter(used.flatten()).len();
        let cpus = if used > 0 { used } else { self.cpus };
        let queued_s = max(self.threads.iter().map(|it| it.totals.off_cpu.runqueue_s()));
        self.on_cpu_s() >= FULL * cpus as f64 * inputs.window_s
            && (queued_s >= LEAST_RUNQUEUE_SHARE * inputs.window_s || is_blind(inputs))
    }

    /// A CPU's share of the work, if all the host's CPUs took part.
    fn work_a_cpu_s(&self, inputs: &FindingInputs) -> f64 {
        let work = self
            .threads
            .iter()
            .map(|it| it.totals.times(inputs.catalog).compute);
        total(work) / self.threads[0].rank.totals.host.cpus() as f64
    }

    fn ranks(&self) -> Vec<u32> {
        distinct(self.threads.iter().map(|it| it.rank.row.rank))
    }

    /// `4 threads are busy in 2 ranks, and the host has 2 CPUs`.
    pub fn counts(&self, inputs: &FindingInputs) -> String {
        let (threads, ranks) = (count(self.threads.len() as u64), self.ranks().len());
        let host = (inputs.report.hosts.len() > 1).then(|| plain(&self.threads[0].rank.row.host));
        if let Some(cpus) = &self.bound_to {
            let host = host.map(|it| format!(" of {it}")).unwrap_or_default();
            return format!(
                "{threads} busy threads are bound to {}{host}",
                list_text("CPU", cpus)
            );
        }
        let ranks = (2..self.threads.len())
            .contains(&ranks)
            .then(|| format!(" in {} ranks", count(ranks as u64)));
        format!(
            "{threads} {} are busy{}, and {} has {}",
            self.noun(),
            ranks.unwrap_or_default(),
            host.as_deref().unwrap_or("the host"),
            self.cpus_text()
        )
    }

    fn noun(&self) -> &'static str {
        match self.ranks().len() == self.threads.len() {
            true => "ranks",
            false => "threads",
        }
    }

    fn cpus_text(&self) -> String {
        format!("{} CPU{}", self.cpus, if self.cpus == 1 { "" } else { "s" })
    }

    pub fn advice(&self, inputs: &FindingInputs) -> String {
        let ranks = self.ranks().len();
        if self.bound_to.is_some() {
            let threads = self.threads.len().div_ceil(ranks);
            return advice::widen_binding(inputs, self.threads[0].rank.totals, threads);
        }
        let after_colon = |how: Option<String>| how.map(|it| format!(": {it}")).unwrap_or_default();
        let threads = (self.cpus / ranks).max(1);
        let helpers = self.threads.iter().filter(|it| it.tid != it.rank.row.pid);
        let variables = BTreeSet::from_iter(helpers.filter_map(|it| {
            let is_in_team = has_team(it.rank.totals) && it.rank.totals.team.contains(&it.tid);
            advice::thread_variable(it.totals, is_in_team, inputs.catalog)
        }));
        let set = (!variables.is_empty())
            .then(|| advice::set(inputs.report.job.launcher, &variables, threads));
        if ranks <= self.cpus {
            let noun = if threads == 1 { "thread" } else { "threads" };
            return format!("Run at most {threads} {noun} a rank{}.", after_colon(set));
        }
        let fewer = after_colon(advice::ranks_a_host(inputs, self.cpus));
        let also = set.map(|it| format!(", and {it}")).unwrap_or_default();
        format!("Run no more ranks than CPUs{fewer}{also}.")
    }
}

/// None unless some crowd keeps its CPUs full, and that delays the run.
pub fn candidates<'a>(inputs: &'a FindingInputs, crowds: &[Crowd<'a>]) -> Vec<Candidate<'a>> {
    let full = Vec::from_iter(crowds.iter().filter(|it| it.is_full(inputs)));
    let Some(worst) = full.first() else {
        return Vec::new();
    };
    let threads = inputs
        .ranks
        .iter()
        .flat_map(|rank| rank.totals.working_threads().map(move |it| (rank, it)));
    let busiest_s = max(threads.map(|(rank, it)| {
        let mutexes_s = it
            .off_cpu
            .blocked_s(|wait| wait.cause == Cause::Mutex && !wait.inside);
        let times = times_with_files(rank.totals, it, inputs.catalog);
        times.compute + times.io + mutexes_s.min(times.lock)
    }));
    let ranks_compete = full.iter().any(|it| it.ranks_compete);
    let mpi_s = if ranks_compete {
        0.0
    } else {
        inputs.mpi.least_mpi_s
    };
    let whole_s = inputs.mpi.run_s - mpi_s - busiest_s;
    if whole_s < NOTICEABLE * inputs.window_s {
        return Vec::new();
    }
    let lack_s =
        (max(full.iter().map(|it| it.work_a_cpu_s(inputs))) - busiest_s).clamp(0.0, whole_s);
    let has_two_cures =
        whole_s - lack_s >= LEAST_SAVED * inputs.window_s && lack_s >= NOTICEABLE * inputs.window_s;
    let ranks = distinct(full.iter().flat_map(|it| it.ranks()));
    let on_cpu_s = worst.on_cpu_s() / worst.threads.len() as f64;
    let running = about_share((on_cpu_s / inputs.window_s).min(1.0 / worst.density()));
    let needs_cpus = !has_two_cures && lack_s > whole_s / 2.0;
    let contention = Description {
        ranks: ranks.clone(),
        message: format!(
            "{}, so each runs for only {running} of the time.",
            worst.counts(inputs)
        ),
        advice: match needs_cpus {
            true => format!(
                "{} To save most of this, give the job more CPUs instead.",
                worst.advice(inputs)
            ),
            false => worst.advice(inputs),
        },
        ..Description::default()
    };
    let cost = Cost::Measured {
        time_s: if has_two_cures {
            whole_s - lack_s
        } else {
            whole_s
        },
        overlaps_s: Vec::from_iter(
            MPI.iter()
                .filter(|_| ranks_compete)
                .map(|&it| (it, f64::INFINITY)),
        ),
    };
    let contention = Candidate {
        leads: true,
        is_bound: !has_two_cures && lack_s > whole_s / 5.0,
        replaces: vec![
            blocked::KIND,
            file_work::KIND,
            migration::KIND,
            openmp_overhead::KIND,
            serial_start_up::KIND,
        ],
        ..Candidate::new(CONTENTION, cost, 0.0, || contention)
    };
    let lack = Description {
        ranks,
        message: format!(
            "Even without that contention, {} must do the work of {} {}.",
            worst.cpus_text(),
            count(worst.threads.len() as u64),
            worst.noun()
        ),
        advice: format!(
            "To save this too, keep the {} and give the job a CPU for each.",
            worst.noun()
        ),
        ..Description::default()
    };
    let lack = has_two_cures
        .then(|| Candidate::new(TOO_FEW_CPUS, Cost::measured(lack_s), 0.0, || lack).bound_if(true));
    [contention].into_iter().chain(lack).collect()
}
