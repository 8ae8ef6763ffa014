//! Looks at where a job's ranks are now, without probes. It never stops, traces or writes to them.

mod arguments;
mod call_site;
mod descriptors;
mod function_graph;
mod obstacles;
mod process;
mod progress_check;
mod saved_arguments;
mod stacks;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod waits;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kpx_binary::symbols::Symbolizer;
use kpx_binary::unwind::Unwinder;
use kpx_records::observation::{Observation, State, ThreadObservation};

use self::arguments::PendingCall;
use self::descriptors::Holders;
use self::process::{ObjectRoles, RankProcess};
use self::progress_check::ProgressCheck;
use self::stacks::{InspectedThread, ThreadStack};
use crate::job::discovery::ProcessTree;
use crate::job::identity::RankIdentity;

const LOOKS: u32 = 9;
const ATTEMPTS: usize = 4;

/// The MPI ranks among some processes or, if there is none, all of them.
pub struct RankInspector(BTreeMap<u32, RankProcess>);

impl RankInspector {
    /// `pids` has each process after its parent.
    pub fn among(pids: &[u32], tree: &ProcessTree) -> Result<Self> {
        let mut roles = ObjectRoles::default();
        let mut ranks = BTreeMap::<u32, RankProcess>::new();
        // A process that cannot be read has ended meanwhile.
        let processes = pids
            .iter()
            .filter_map(|&pid| RankProcess::read(pid as i32, &mut roles).ok());
        let (with_mpi, others): (Vec<_>, Vec<_>) =
            processes.partition(|process| process.mpi.is_some());
        if with_mpi.is_empty() {
            return Self::without_mpi(others);
        }
        for process in with_mpi {
            let (pid, rank) = (process.pid as u32, process.world_rank());
            let Some(first) = ranks.get(&rank).map(|first| first.pid as u32) else {
                ranks.insert(rank, process);
                continue;
            };
            let is_its_fork = tree.with_descendants(&[first]).contains(&pid);
            ensure!(
                is_its_fork,
                "processes {first} and {pid} are both rank {rank}; name the launcher of one job"
            );
        }
        Ok(Self(ranks))
    }

    /// Each keeps the number that its launcher has given it, and the others follow.
    fn without_mpi(processes: Vec<RankProcess>) -> Result<Self> {
        ensure!(
            !processes.is_empty(),
            "the process has ended, or cannot be read; try sudo"
        );
        let (mut ranks, mut others) = (BTreeMap::new(), Vec::new());
        for process in processes {
            match RankIdentity::of(process.pid as u32).world_rank {
                Some(rank) if !ranks.contains_key(&rank) => drop(ranks.insert(rank, process)),
                _ => others.push(process),
            }
        }
        let next = ranks
            .last_key_value()
            .map_or(0, |it| it.0.saturating_add(1));
        ranks.extend((next..=u32::MAX).zip(others));
        Ok(Self(ranks))
    }

    pub fn has_mpi(&self) -> bool {
        self.0.values().any(|it| it.mpi.is_some())
    }
}

/// The breakpoints that an observation leaves on the return addresses of the calls that did not return.
pub struct PendingReturns(Vec<ProgressCheck>);

impl PendingReturns {
    pub fn has_any_returned(&self) -> bool {
        self.0
            .iter()
            .any(|it| it.returns().is_some_and(|count| count > 0))
    }
}

/// Watches the ranks for about `duration`.
pub fn observe(ranks: &RankInspector, duration: Duration) -> Result<Vec<Observation>> {
    Ok(observe_and_follow(ranks, duration)?.0)
}

pub fn observe_and_follow(
    RankInspector(ranks): &RankInspector,
    duration: Duration,
) -> Result<(Vec<Observation>, PendingReturns)> {
    let mut owners = Vec::new();
    let mut threads = Vec::new();
    for process in ranks.values() {
        for tid in thread_ids(process.pid) {
            owners.push(process);
            threads.push(InspectedThread {
                pid: process.pid,
                tid,
                space: &process.space,
            });
        }
    }
    let mut checks: Vec<ProgressCheck> = threads.iter().map(|_| ProgressCheck::default()).collect();
    let switches = Vec::from_iter(threads.iter().map(|it| obstacles::switches(&task_of(it)?)));
    let mut unwinder = Unwinder::default();
    let mut first_look = None;
    for look in 0..LOOKS {
        if let Some(first_look) = first_look {
            std::thread::sleep(
                (duration / (LOOKS - 1) * look).saturating_sub(Instant::elapsed(&first_look)),
            );
        }
        stacks::take_all(&threads, &mut unwinder, |index, stack| {
            checks[index].note(owners[index], threads[index].tid, stack)
        })?;
        first_look.get_or_insert_with(Instant::now);
    }

    let (mut symbolizer, holders) = (Symbolizer::default(), Holders::default());
    let conclude = |(&rank, process): (&u32, &RankProcess)| {
        let pid = process.pid;
        let unseen = Observation {
            rank,
            pid,
            ..Observation::default()
        };
        let places = || (0..threads.len()).filter(|&it| threads[it].pid == pid);
        let own = Vec::from_iter(places().map(|it| (threads[it].tid, &checks[it])));
        let look_at = |place: usize, stack: &ThreadStack, symbolizer: &mut Symbolizer| {
            let (task, tid) = (task_of(&threads[place])?, threads[place].tid);
            let has_woken = obstacles::switches(&task) != switches[place];
            Some(ThreadObservation {
                tid,
                name: task.stat().ok()?.comm,
                stack: process.sites(tid, stack, symbolizer),
                blocked_on: obstacles::obstacle(process, (&task, stack, has_woken), &holders),
            })
        };
        let Some((tid, mut seen)) = describe(process, &own, &unseen, &mut symbolizer) else {
            return unseen;
        };
        let shown = places().filter(|&it| process.mpi.is_none() || threads[it].tid == tid);
        let shown = shown.filter_map(|it| {
            look_at(
                it,
                checks[it].conclude().1.or(checks[it].outside())?,
                &mut symbolizer,
            )
        });
        let mut shown = Vec::from_iter(shown);
        shown.sort_by_key(|it| it.tid != tid);
        if let Some(first) = shown.first() {
            seen.stack.clone_from(&first.stack);
            seen.blocked_on = first.blocked_on.clone().filter(|_| seen.call.is_none());
        }
        if process.mpi.is_none() {
            seen.site = seen
                .stack
                .iter()
                .find(|it| !it.is_system())
                .cloned()
                .or(seen.site);
            seen.threads = shown;
        }
        seen
    };
    let observations = ranks.iter().map(conclude).collect();
    checks.retain(|it| it.conclude().0 == State::Blocked);
    checks.iter_mut().for_each(|it| it.inside.clear());
    Ok((observations, PendingReturns(checks)))
}

fn task_of(thread: &InspectedThread) -> Option<procfs::process::Task> {
    procfs::process::Process::new(thread.pid)
        .ok()?
        .task_from_tid(thread.tid)
        .ok()
}

fn thread_ids(pid: i32) -> Vec<i32> {
    let tasks = procfs::process::Process::new(pid).and_then(|process| process.tasks());
    tasks
        .into_iter()
        .flatten()
        .flatten()
        .map(|task| task.tid)
        .collect()
}

/// A rank is where its first thread inside MPI is, or else where its main thread is. Returns that thread too.
fn describe(
    process: &RankProcess,
    threads: &[(i32, &ProgressCheck)],
    unseen: &Observation,
    symbolizer: &mut Symbolizer,
) -> Option<(i32, Observation)> {
    let &(tid, check) = threads
        .iter()
        .min_by_key(|(tid, check)| (check.conclude().2.is_none(), *tid != process.pid))?;
    let (mut state, stack, mpi_frame) = check.conclude();
    let stack = stack?;
    match procfs::process::Process::new(process.pid)
        .and_then(|process| process.stat())
        .ok()?
        .state
    {
        'T' | 't' => state = State::Stopped,
        'Z' | 'X' => return None,
        _ => {}
    }
    let is_held = matches!(state, State::Blocked | State::Waiting);
    // A look may catch the thread where some of its registers cannot be told.
    let looks = check.inside.iter().rev().take(ATTEMPTS).filter(|_| is_held);
    let mut tail_jump = None;
    let mut waits = looks.filter_map(|(stack, mpi_frame)| {
        let pending = PendingCall::new(process, stack, *mpi_frame);
        tail_jump = tail_jump.or(pending.tail_jump);
        waits::recover(process, &pending, mpi_frame.call)
    });
    let wait = waits.next();
    let callers = &stack.frames[mpi_frame.map_or(0, |mpi_frame| mpi_frame.index + 1)..];
    let has_others = threads
        .iter()
        .any(|(other, check)| *other != tid && check.may_call_mpi());
    let seen = Observation {
        state,
        call: mpi_frame.map(|mpi_frame| mpi_frame.call.name.clone()),
        site: process.site(tid, &[tail_jump.as_slice(), callers].concat(), symbolizer),
        other_threads: is_held && has_others && process.allows_threads(),
        wait,
        ..unseen.clone()
    };
    Some((tid, seen))
}
