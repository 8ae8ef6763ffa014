//! What a launcher's environment variables say about a process. No other variable is kept.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use kpx_binary::process::live_thread;
use procfs::process::Process;

const OPEN_MPI_RANK: &str = "OMPI_COMM_WORLD_RANK";
/// PyTorch's, which says nothing of MPI.
const PLAIN_RANK: &str = "RANK";
/// Variables with a rank's number, each with one that has to be set beside it. A launcher may itself
/// have been started by another, whose variables its ranks inherit, so the inner ones come first.
const RANK: [(&str, Option<&str>); 12] = [
    (PLAIN_RANK, Some("TORCHELASTIC_RUN_ID")),
    (OPEN_MPI_RANK, None),
    ("MV2_COMM_WORLD_RANK", None),
    // Hydra's, in its port mode and otherwise.
    ("PMI_ID", Some("MPI_LOCALNRANKS")),
    ("PMI_RANK", Some("MPI_LOCALNRANKS")),
    ("PMIX_RANK", None),
    ("PMI_RANK", None),
    ("PMI_ID", None),
    ("PALS_RANKID", None),
    ("FLUX_TASK_RANK", None),
    // A batch script has the number 0, but no step.
    ("SLURM_PROCID", Some("SLURM_STEP_ID")),
    (PLAIN_RANK, None),
];

const JOB: [&str; 8] = [
    "PMIX_NAMESPACE",
    "OMPI_MCA_orte_precondition_transports",
    "PMI_KVSNAME",
    "PMI_JOBID",
    "PALS_APID",
    "FLUX_JOB_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
];
const LOCAL_RANKS: [&str; 4] = [
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RankIdentity {
    pub world_rank: Option<u32>,
    /// The variable that gave the rank.
    pub rank_variable: Option<&'static str>,
    pub job: Option<u64>,
    /// How many ranks the job has on this host.
    pub local_ranks: Option<u32>,
    /// By `MPI_Comm_spawn`.
    pub is_spawned: bool,
}

impl RankIdentity {
    pub fn of(pid: u32) -> Self {
        let environment = environment(pid).unwrap_or_default();
        Self::from_variables(|name| environment.get(OsStr::new(name))?.to_str())
    }

    /// A number that only the ranks of this launch have, on all its hosts. Open MPI draws one at random.
    pub fn launch_key(&self) -> Option<u64> {
        self.job
            .filter(|_| self.rank_variable == Some(OPEN_MPI_RANK))
    }

    /// Its number in `MPI_COMM_WORLD`.
    pub fn mpi_rank(&self) -> Option<u32> {
        self.world_rank
            .filter(|_| self.rank_variable != Some(PLAIN_RANK))
    }

    fn from_variables<'a>(variable: impl Fn(&str) -> Option<&'a str>) -> Self {
        let number = |name| variable(name)?.parse::<u32>().ok();
        let mut usable = RANK
            .iter()
            .filter(|it| it.1.is_none_or(|it| variable(it).is_some()));
        let rank = usable.find_map(|&(name, _)| Some((name, number(name)?)));
        let job = JOB.map(&variable);
        Self {
            world_rank: rank.map(|(_, rank)| rank),
            rank_variable: rank.map(|(name, _)| name),
            job: job.iter().any(Option::is_some).then(|| hash(job)),
            is_spawned: variable("OMPI_PARENT_PORT").is_some() || number("PMI_SPAWNED") == Some(1),
            local_ranks: LOCAL_RANKS.into_iter().find_map(number),
        }
    }
}

fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

pub fn environment(pid: u32) -> Option<HashMap<OsString, OsString>> {
    Process::new(live_thread(pid as i32)).ok()?.environ().ok()
}

/// Tells apart the jobs that Hydra spawns, which no variable does. It starts one's ranks at a time.
#[derive(Default)]
pub struct SpawnCounter {
    jobs: u64,
    /// The latest job's ranks that are yet to come.
    awaited: u32,
}

impl SpawnCounter {
    /// For each rank of this host, once.
    pub fn job_of(&mut self, rank: &RankIdentity) -> Option<u64> {
        if !rank.is_spawned || rank.rank_variable == Some(OPEN_MPI_RANK) {
            return rank.job;
        }
        if self.awaited == 0 {
            (self.jobs, self.awaited) = (self.jobs + 1, rank.local_ranks.unwrap_or(1));
        }
        self.awaited = self.awaited.saturating_sub(1);
        Some(hash((rank.job, self.jobs)))
    }
}

/// A hash of a process's command line. Digits are left out, as the workers of a pool differ in those.
pub fn command(pid: u32) -> u64 {
    let mut line =
        std::fs::read(format!("/proc/{}/cmdline", live_thread(pid as i32))).unwrap_or_default();
    line.retain(|byte| !byte.is_ascii_digit());
    hash(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(variables: &[(&str, &str)]) -> RankIdentity {
        RankIdentity::from_variables(|wanted| {
            variables
                .iter()
                .find(|(name, _)| *name == wanted)
                .map(|(_, value)| *value)
        })
    }

    #[test]
    fn the_mpi_launcher_outranks_slurm() {
        let in_step = [("SLURM_PROCID", "2"), ("SLURM_STEP_ID", "0")];
        for (own, rank) in [
            (&[("PMI_RANK", "3")][..], 3),
            (&[("PMI_RANK", "x")], 2),
            (
                &[
                    ("PMIX_RANK", "1"),
                    ("PMI_RANK", "3"),
                    ("MPI_LOCALNRANKS", "2"),
                ],
                3,
            ),
            (
                &[("PMI_RANK", "1"), ("PMI_ID", "3"), ("MPI_LOCALNRANKS", "2")],
                3,
            ),
            (&[("MV2_COMM_WORLD_RANK", "3"), ("PMI_ID", "3")], 3),
        ] {
            assert_eq!(
                identity(&[&in_step, own].concat()).world_rank,
                Some(rank),
                "{own:?}"
            );
        }
    }

    #[test]
    fn a_batch_script_is_no_rank() {
        assert_eq!(
            identity(&[("SLURM_PROCID", "0"), ("SLURM_JOB_ID", "7")]).world_rank,
            None
        );
    }

    #[test]
    fn only_torchruns_own_rank_outranks_slurm() {
        let both = [
            ("SLURM_PROCID", "1"),
            ("SLURM_STEP_ID", "0"),
            ("RANK", "5"),
            ("TORCHELASTIC_RUN_ID", "none"),
        ];
        assert_eq!(identity(&both[..3]).mpi_rank(), Some(1));
        let torch = identity(&both);
        assert_eq!((torch.world_rank, torch.mpi_rank()), (Some(5), None));
    }

    #[test]
    fn steps_of_one_allocation_are_different_jobs() {
        let step = |step| identity(&[("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", step)]).job;
        assert_ne!(step("0"), step("1"));
        assert_eq!(identity(&[]).job, None);
    }
}
