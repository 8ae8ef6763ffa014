//! From a job's world ranks to the traced processes.

use rustc_hash::FxHashMap;

/// A process's place in `ProcessTable`.
pub type ProcessIndex = u32;

/// Marks a rank of another job than the one that names it. That job's place in the directory follows,
/// and then the rank.
const FOREIGN: u32 = 1 << 31;
const RANK_BITS: u32 = 20;

/// Where a process's messages go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    pub world_rank: Option<u32>,
    /// They come from that rank instead, by the process's one-sided calls.
    pub is_fetched: bool,
}

impl Route {
    #[inline]
    pub fn to(world_rank: Option<u32>) -> Self {
        Self {
            world_rank,
            is_fetched: false,
        }
    }
}

/// Which process is which rank.
#[derive(Clone, Default)]
pub struct RankDirectory {
    by_rank: FxHashMap<(Option<u64>, u32), ProcessIndex>,
    ranks_by_job: FxHashMap<Option<u64>, u32>,
    /// Those that another job has dealings with.
    foreign_jobs: Vec<Option<u64>>,
}

impl RankDirectory {
    #[inline]
    pub fn find(&self, job: Option<u64>, world_rank: u32) -> Option<ProcessIndex> {
        self.by_rank.get(&self.explain(job, world_rank)).copied()
    }

    /// The job and rank that a process of `job` means by a number from `number_for`.
    #[inline]
    pub fn explain(&self, job: Option<u64>, number: u32) -> (Option<u64>, u32) {
        let place = number.checked_sub(FOREIGN).map(|it| it >> RANK_BITS);
        match place.and_then(|it| self.foreign_jobs.get(it as usize)) {
            Some(&other) => (other, number & ((1 << RANK_BITS) - 1)),
            None => (job, number),
        }
    }

    /// What stands for a rank of any job among the world ranks of `own_job`.
    pub fn number_for(
        &mut self,
        own_job: Option<u64>,
        (job, rank): (Option<u64>, u32),
    ) -> Option<u32> {
        if job == own_job {
            return Some(rank);
        }
        let known = self.foreign_jobs.iter().position(|&it| it == job);
        let place = known.unwrap_or(self.foreign_jobs.len()) as u32;
        (place < FOREIGN >> RANK_BITS && rank < 1 << RANK_BITS).then_some(())?;
        self.foreign_jobs.extend(known.is_none().then_some(job));
        Some(FOREIGN | place << RANK_BITS | rank)
    }

    /// How many of a job's ranks are traced.
    pub fn traced(&self, job: Option<u64>) -> u32 {
        self.ranks_by_job.get(&job).copied().unwrap_or(0)
    }

    /// A wrapper can have a rank's number too, so a process that `has_called` MPI takes precedence.
    pub fn register(
        &mut self,
        (job, rank): (Option<u64>, u32),
        index: ProcessIndex,
        has_called: bool,
    ) {
        let holder = self.by_rank.entry((job, rank)).or_insert_with(|| {
            *self.ranks_by_job.entry(job).or_default() += 1;
            index
        });
        if has_called {
            *holder = index;
        }
    }
}
