//! The report. Its JSON form is a public interface: add fields, but never rename or remove one.

use std::collections::BTreeMap;
use std::sync::Arc;

use kpx_records::site::Site;
use serde::Serialize;

use crate::character::Characterization;
use crate::computation::Computation;
use crate::files::File;
use crate::footprint::Footprint;
use crate::hosts::Host;
use crate::locks::{BlockedStack, Lock};
use crate::network::Network;
use crate::openmp::OpenMp;
use crate::profile::{CallNode, Profile};
use crate::scheduler::{FileIo, Scheduler};
use crate::selection::{Pauses, Span};
use crate::stages::{StageName, Stages};
use crate::waits::results::WaitReport;

pub use crate::efficiency::{Efficiency, Factors, Grade};
pub use crate::estimate::{CallEstimate, Estimate, TrafficEstimate};
pub use crate::job::{Job, JobState, WatchedJob};
pub use crate::overhead::Overhead;
pub use crate::probe_coverage::ProbedSpan;
pub use crate::site_totals::CallTotals;
pub use crate::small_map::SmallMap;
pub use crate::stats::Bucket;
pub use crate::time::{TimePart, Times};

pub(crate) const SCHEMA: u32 = 1;
/// A shorter window shows start-up, not the program.
const SHORTEST_WINDOW_S: f64 = 0.05;
/// That of a watched job, which has a sample or two in the other.
const SHORTEST_WATCHED_S: f64 = 0.5;

#[derive(Serialize)]
pub struct Report {
    pub schema: u32,
    pub program: String,
    pub elapsed_s: f64,
    /// When the window opened, since the Unix epoch.
    pub start_unix_s: Option<f64>,
    pub complete: bool,
    /// The window is the whole run, and not the part of it that an attach saw.
    pub whole_run: bool,
    /// The part of the trace that was asked for.
    pub span: Option<Span>,
    /// What `MPI_Pcontrol` has left out.
    pub pauses: Option<Pauses>,
    /// What is left out because the probes were, as the tracer was not awake.
    pub gaps: Option<Pauses>,
    pub warnings: Vec<String>,
    pub overhead: Overhead,
    /// `None` for a section that was not measured.
    pub basis: BTreeMap<&'static str, Option<Basis>>,
    pub job: Job,
    pub efficiency: Efficiency,
    /// `None` if the trace cannot tell.
    pub verdict: Option<Grade>,
    pub stages: Stages,
    pub findings: Vec<Finding>,
    pub characterization: Option<Characterization>,
    pub hosts: Vec<Host>,
    /// The most by which two hosts' times can be off from each other.
    pub clock_error_s: f64,
    pub ranks: Vec<Rank>,
    pub call_sites: Vec<CallSite>,
    pub openmp: Option<OpenMp>,
    pub locks: Vec<Lock>,
    pub blocked: Vec<BlockedStack>,
    /// `None` if they were not looked at.
    pub files: Option<Vec<File>>,
    pub computation: Option<Computation>,
    pub network: Network,
    pub memory: Option<crate::memory::results::MemoryReport>,
    pub shed: Vec<ShedCall>,
    pub samples: SampleCounts,
    pub call_tree: Vec<CallNode>,
    pub unnamed_code: Vec<crate::unnamed_code::UnnamedCode>,
    #[serde(flatten)]
    pub profile: Profile,
    #[serde(flatten)]
    pub waits: WaitReport,
}

impl Report {
    pub(crate) fn shortest_window_s(&self) -> f64 {
        match self.job.watched {
            Some(_) => SHORTEST_WATCHED_S,
            None => SHORTEST_WINDOW_S,
        }
    }

    pub(crate) fn is_long_enough(&self) -> bool {
        self.elapsed_s >= self.shortest_window_s()
    }

    pub fn why_no_finding(&self) -> &'static str {
        if !self.is_long_enough() {
            "the window is too short to judge"
        } else if self.job.gpu.is_some() {
            "what the CPUs wait for may be the GPU"
        } else if self.verdict != Some(Grade::Good) {
            "no single cause that kpx knows costs much"
        } else if self.files.is_some() {
            "little time is lost to waiting, files or a known kind of slow code"
        } else {
            "little time is lost to waiting or a known kind of slow code"
        }
    }

    /// How many ranks of the job are known to be missing.
    pub fn untraced_ranks(&self) -> usize {
        (self.job.ranks).map_or(0, |all| (all as usize).saturating_sub(self.ranks.len()))
    }

    /// The weakest of the ranks'.
    pub fn call_source(&self) -> Option<Source> {
        self.ranks.iter().filter_map(|it| it.call_source).max()
    }

    /// Such a report has memory samples and nothing else.
    pub fn is_imported(&self) -> bool {
        self.memory.as_ref().is_some_and(|it| it.is_imported())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Exact,
    Sampled,
    Windows,
}

#[derive(Clone, Copy, Serialize)]
pub struct Basis {
    pub method: Method,
    pub coverage: f64,
    pub source: Source,
}

/// The instrument behind a figure. Of several, the weakest counts, and that comes last here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Recorder,
    Probes,
    PerfEvents,
    Samples,
    /// What the kernel counts for each thread anyway.
    KernelTotals,
}

impl Basis {
    /// The report's builder names the source, once all the sections are there.
    pub const fn new(method: Method, coverage: f64) -> Self {
        Self {
            method,
            coverage,
            source: Source::Probes,
        }
    }
}

/// Each is a constant in its file under `findings/kinds`. JSON has only the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct FindingKind {
    pub(crate) key: &'static str,
    #[serde(skip)]
    pub(crate) title: &'static str,
    #[serde(skip)]
    pub(crate) sections: &'static [&'static str],
    #[serde(skip)]
    pub(crate) symptom: Symptom,
}

/// What an instance of a finding is on the timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    /// Of other ranks for the finding's.
    Wait,
    Call,
    Preemption,
    Blocking,
    /// Samples in its function.
    Code,
}

impl FindingKind {
    pub fn title(self) -> &'static str {
        self.title
    }

    pub fn symptom(self) -> Symptom {
        self.symptom
    }

    /// The ids of the sections that bear a finding out.
    pub fn sections(self) -> &'static [&'static str] {
        self.sections
    }
}

#[derive(Clone, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub cost_s: f64,
    /// The cost is only a bound.
    pub cost_at_most: bool,
    pub ranks: Vec<u32>,
    pub message: String,
    pub advice: String,
    pub site: Option<Site>,
    /// Where the time is lost, if `site` is where the cause is.
    #[serde(skip)]
    pub waiting_site: Option<Site>,
    pub object: Option<String>,
    /// The one that has most of its cost.
    pub stage: Option<StageName>,
}

#[derive(Serialize)]
pub struct Rank {
    pub rank: u32,
    /// 0, or from 1 on a job that was spawned.
    pub world: u32,
    pub host: String,
    pub pid: u32,
    pub name: String,
    pub mpi: Option<String>,
    /// `None` without MPI.
    pub call_source: Option<Source>,
    pub return_probes: Option<&'static str>,
    /// Why return probes were withheld.
    pub return_probes_withheld: Option<String>,
    pub end: RankEnd,
    pub time_s: Times,
    /// The mean of its working threads.
    pub working_time_s: Times,
    /// The part of that mean's `io` and `sleep` that is waiting for the job's other processes.
    pub idle_s: f64,
    /// The part of that mean's `mpi` that is waiting for a CPU.
    #[serde(skip)]
    pub queued_in_mpi_s: f64,
    /// Its working threads, of which those that replace each other are one.
    pub workers: Vec<Times>,
    pub scheduler: Scheduler,
    pub file_io: FileIo,
    pub memory: Footprint,
    pub threads: Vec<RankThread>,
    pub calls: SmallMap<String, CallTotals>,
    pub call_sites: Vec<CallSite>,
}

impl Rank {
    /// The mean of these ranks' working threads.
    pub fn mean_times(ranks: &[Self]) -> Times {
        Times::mean(&Vec::from_iter(ranks.iter().map(|it| it.working_time_s)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RankEnd {
    pub how: &'static str,
    pub status: Option<i32>,
    pub signal: Option<i32>,
    pub in_call: Option<String>,
}

#[derive(Serialize)]
pub struct RankThread {
    pub tid: u32,
    /// How many threads or children that replaced each other it stands for; `None` for a single thread.
    pub summed: Option<u64>,
    pub pid: u32,
    pub name: String,
    pub working: bool,
    /// Its place among its rank's `workers`.
    pub worker: Option<u32>,
    /// The CPUs that it may use; `None` if it took no sample.
    pub cpus: Option<Vec<u32>>,
    pub time_s: Times,
}

#[derive(Clone, Serialize)]
pub struct CallSite {
    pub call: String,
    pub site: Arc<Site>,
    pub ranks: Vec<u32>,
    #[serde(flatten)]
    pub totals: CallTotals,
    /// In bytes.
    pub sizes: Vec<Bucket<u64>>,
    /// In seconds.
    pub durations: Vec<Bucket<f64>>,
}

#[derive(Serialize)]
pub struct ShedCall {
    pub call: String,
    /// Of the window, in which the call was probed.
    pub share: f64,
    pub probed: Vec<ProbedSpan>,
}

#[derive(Serialize)]
pub struct SampleCounts {
    pub count: u64,
    pub cut_short: u64,
    pub period_s: f64,
}
