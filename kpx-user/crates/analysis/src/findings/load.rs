//! How long each rank needs outside MPI, by the thread that sets its pace.
//!
//! ```text
//! rank 0  | work                  | blocked | MPI         |
//! rank 1  | work    | blocked               | MPI         |
//!                |<-- imbalance ->|<------->|<----------->|
//!             the mean              blocked   the least MPI
//! ```

use kpx_records::Cause;
use kpx_records::site::Site;

use crate::catalog::Catalog;
use crate::efficiency::times_with_files;
use crate::off_cpu::WaitKey;
use crate::ranks::RankTotals;
use crate::stats::{max, mean, total};
use crate::thread_totals::{PeerWaits, ThreadTotals};
use crate::time::Times;

/// Parts of the names of the C library's functions for files.
pub const FILE_CALLS: [&str; 8] = [
    "read", "write", "open", "close", "sync", "stat", "seek", "link",
];

pub struct Load<'a> {
    /// The leader of its OpenMP team, or else the thread that computes most.
    pub thread: &'a ThreadTotals,
    pub times: Times,
    /// With the waits for its team's work.
    pub work_s: f64,
    /// Asleep, in I/O, or waiting for something other than a CPU, a mutex, MPI or its team's work.
    pub blocked_s: f64,
    /// The part of that in which the kernel works on its files.
    pub files_s: f64,
    /// The part in which it waits for the job's other processes, if they meet outside MPI.
    peers_s: f64,
    /// Another part, in which it waits for a thread of its own that is asleep or in I/O.
    pub for_sleeper_s: f64,
    /// The mean of its threads' further sleep and I/O, which it does not wait for.
    pub others_asleep_s: f64,
    /// Its waits for files that have findings of their own, and are not in `blocked_s`.
    pub named_file_waits_s: f64,
}

impl<'a> Load<'a> {
    pub fn new(rank: &'a RankTotals, catalog: &Catalog) -> Self {
        let timed = |it: &'a ThreadTotals| (it, times_with_files(rank, it, catalog));
        let working = Vec::from_iter(rank.working_threads().map(timed));
        let has_team = has_team(rank);
        let weight = |(thread, times): &(&ThreadTotals, Times)| match has_team {
            true => leading_samples(thread),
            false => times.compute,
        };
        let heaviest = working
            .iter()
            .filter(|it| weight(it) > 0.0)
            .max_by(|a, b| weight(a).total_cmp(&weight(b)));
        let (thread, times) = heaviest
            .copied()
            .unwrap_or_else(|| timed(rank.main_thread()));
        let others = || working.iter().filter(|it| !std::ptr::eq(it.0, thread));
        // In a team, a wait without a stack is most likely the runtime's.
        let is_meeting = |it: &WaitKey| {
            it.cause > Cause::Mutex && is_own(it, catalog) && (it.frame != 0 || !has_team)
        };
        let meeting_s = thread.off_cpu.blocked_s(is_meeting).min(times.lock);
        // To wait for a thread that waits for a CPU is contention.
        let delayed_s = meeting_s.min(max(others().map(|it| it.1.preempted)));
        let asleep_s = |it: &Times| it.sleep + it.io;
        let longer_s = |it: &(_, Times)| (asleep_s(&it.1) - asleep_s(&times)).max(0.0);
        let for_team_s = times.openmp
            + if has_team {
                times.lock - meeting_s
            } else {
                0.0
            };
        let for_sleeper_s = max(working.iter().map(longer_s)).min(for_team_s + meeting_s);
        let for_teams_sleep_s = for_sleeper_s.min(for_team_s);
        Self {
            thread,
            times,
            work_s: times.compute + for_team_s - for_teams_sleep_s,
            blocked_s: asleep_s(&times) + meeting_s - delayed_s + for_teams_sleep_s,
            files_s: times.io - thread.times(catalog).io,
            peers_s: match rank.has_peer_waits() {
                true => times.idle + meeting_s - delayed_s,
                false => 0.0,
            },
            for_sleeper_s,
            named_file_waits_s: 0.0,
            others_asleep_s: mean(
                working
                    .iter()
                    .map(|it| (longer_s(it) - for_sleeper_s).max(0.0)),
            ),
        }
    }

    /// A rank that waits for another does not need that time, unless they all wait.
    pub fn discount_peer_waits(loads: &mut [Self]) {
        let common_s = loads.iter().map(|it| it.peers_s).fold(f64::MAX, f64::min);
        if loads
            .iter()
            .all(|it| it.thread.peer_waits != PeerWaits::None)
        {
            (loads.iter_mut()).for_each(|it| it.blocked_s -= it.peers_s - common_s);
        }
    }

    /// By how much the run would be shorter if each rank needed so much less.
    pub fn saving_s<'b>(less_s: impl Iterator<Item = (&'b Self, f64)>) -> f64
    where
        'a: 'b,
    {
        let (before_s, after_s) = less_s.fold(
            (0.0, 0.0),
            |(before_s, after_s): (f64, f64), (load, less_s)| {
                (
                    before_s.max(load.needed_s()),
                    after_s.max(load.needed_s() - less_s),
                )
            },
        );
        before_s - after_s
    }

    pub fn needed_s(&self) -> f64 {
        self.work_s + self.blocked_s
    }
}

pub fn has_team(rank: &RankTotals) -> bool {
    rank.team.len() > 1
}

/// Whether a wait is outside MPI and the OpenMP runtime.
pub fn is_own(wait: &WaitKey, catalog: &Catalog) -> bool {
    !wait.inside
        && (catalog.frame(wait.frame)).is_none_or(|leaf| leaf.call == 0 && leaf.openmp == 0)
}

/// Whether a stack ends in a system library's function with one of these in its name.
pub fn calls(catalog: &Catalog, leaf: u32, names: &[&str]) -> bool {
    // The system call itself may be made by a helper or two.
    let sites = catalog
        .stack(leaf)
        .take(3)
        .flat_map(|it| catalog.sites(it.location));
    let mut functions = sites
        .take_while(Site::is_system)
        .filter_map(|it| it.function);
    // "thread" has "read" in it.
    functions.any(|function| {
        !function.contains("thread") && names.iter().any(|it| function.contains(it))
    })
}

fn leading_samples(thread: &ThreadTotals) -> f64 {
    let leading = thread
        .team_samples
        .iter()
        .filter(|((_, (_, leads)), _)| *leads);
    total(leading.map(|(_, count)| count.outside + count.inside))
}
