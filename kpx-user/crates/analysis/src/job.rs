//! What the traced ranks tell of the whole job.

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::{GpuRuntime, Launcher};
use serde::Serialize;

use crate::fold::{AnalysisState, HostTotals};
use crate::ranks::RankTotals;
use crate::stall::Stall;

#[derive(Default, Serialize)]
pub struct Job {
    /// How many MPI ranks it has, traced or not.
    pub ranks: Option<u32>,
    /// The runtime through which a rank uses a GPU.
    pub gpu: Option<&'static str>,
    /// Only from `watch`.
    #[serde(flatten)]
    pub watched: Option<WatchedJob>,
    #[serde(skip)]
    pub(crate) launcher: Launcher,
    #[serde(skip)]
    pub(crate) slurm_id: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Stuck,
    Ended,
}

#[derive(Serialize)]
pub struct WatchedJob {
    pub id: String,
    pub user: String,
    pub state: JobState,
    /// What Slurm gave it or, without Slurm, what it could use.
    pub cores: u32,
    /// It stays after the end of a step that never went on.
    pub stall: Option<Stall>,
}

impl WatchedJob {
    fn new(analysis: &AnalysisState, ranks: &[RankTotals]) -> Option<Self> {
        let job = analysis.header.job.as_ref()?;
        let workers = |place: usize| {
            ranks
                .iter()
                .filter(|it| it.process.host == place)
                .map(|it| it.workers.len())
                .sum()
        };
        let hosts = analysis.hosts.iter().enumerate();
        Some(Self {
            id: job.id.clone(),
            user: job.user.clone(),
            state: match (analysis.is_running(), analysis.is_stall_fresh) {
                (false, _) => JobState::Ended,
                (true, true) => JobState::Stuck,
                (true, false) => JobState::Running,
            },
            cores: hosts
                .map(|(place, host)| cores(host, workers(place)))
                .sum::<usize>() as u32,
            stall: analysis.stall.clone(),
        })
    }
}

/// Slurm counts a core's hyperthreads as CPUs, and leaving those idle wastes nothing.
fn cores(host: &HostTotals, workers: usize) -> usize {
    let Some(given) = host.header.job.as_ref().and_then(|it| it.cpus) else {
        return workers.min(host.cpus());
    };
    let cpus = host.header.host.iter().flat_map(|it| &it.cpus);
    let cores = BTreeSet::from_iter(cpus.map(|it| (it.package, it.core.unwrap_or(it.id)))).len();
    let given = (given as usize).min(host.cpus());
    (given * cores)
        .div_ceil(host.cpus().max(1))
        .max(workers.min(given))
}

impl Job {
    pub(crate) fn new(analysis: &AnalysisState, ranks: &[RankTotals]) -> Self {
        let records = || ranks.iter().map(|it| &it.process.record);
        let launch = records().find_map(|it| it.launch);
        Self {
            ranks: size(analysis, ranks),
            gpu: records().find_map(|it| match it.gpu() {
                GpuRuntime::None => None,
                GpuRuntime::Cuda => Some("CUDA"),
                GpuRuntime::Hip => Some("HIP"),
                GpuRuntime::LevelZero => Some("Level Zero"),
            }),
            watched: WatchedJob::new(analysis, ranks),
            launcher: launch.map_or_else(|| usual_launcher(ranks), |it| it.launcher()),
            slurm_id: launch.and_then(|it| it.slurm_job),
        }
    }
}

/// The sum of the worlds' sizes. `MPI_COMM_WORLD` knows better than the launcher, if it was used.
fn size(analysis: &AnalysisState, ranks: &[RankTotals]) -> Option<u32> {
    let processes = analysis.waits.processes.list.iter();
    let read: BTreeMap<u32, u32> =
        (processes.filter_map(|it| Some((it.id, it.world_size?)))).collect();
    let mut worlds = BTreeMap::<Option<u64>, [Option<u32>; 2]>::new();
    for record in ranks
        .iter()
        .map(|it| &it.process.record)
        .filter(|it| it.mpi.is_some())
    {
        // A watched job's steps follow each other in the same ranks.
        let world = record.job.filter(|_| !analysis.is_watched());
        let [own, launchers] = worlds.entry(world).or_default();
        *own = read.get(&record.id).copied().max(*own);
        *launchers = record.launch.and_then(|it| it.ranks).max(*launchers);
    }
    let sizes = worlds
        .into_values()
        .filter_map(|[own, launchers]| own.or(launchers));
    sizes.reduce(u32::saturating_add)
}

/// For a recording that does not say: the one that comes with the library.
fn usual_launcher(ranks: &[RankTotals]) -> Launcher {
    let mut numbered = ranks
        .iter()
        .map(|it| &it.process.record)
        .filter(|it| it.world_rank.is_some());
    match numbered.find_map(|it| it.mpi.as_deref()) {
        Some(name) if name.starts_with("Open MPI") => Launcher::OpenMpi,
        Some(name) if name.starts_with("MPICH") => Launcher::Hydra,
        _ => Launcher::None,
    }
}
