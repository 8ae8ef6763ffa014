//! The time that threads were blocked: by stack, and by lock with the threads that released it.

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::Cause;
use kpx_records::site::Site;
use serde::Serialize;

use crate::catalog::Catalog;
use crate::off_cpu::{WaitKey, WaitTotals};
use crate::ranks::RankTotals;
use crate::stats::{ranked, total};
use crate::window::Window;

const MOST_ROWS: usize = 100;
const MOST_PARTIES: usize = 10;
const DEEPEST_STACK: usize = 32;

/// Summed over threads and ranks.
#[derive(Serialize)]
pub struct BlockedStack {
    pub cause: &'static str,
    pub time_s: f64,
    pub waits: u64,
    /// The program's own frames, innermost first; empty if no stack was taken.
    pub stack: Vec<Site>,
}

/// The futexes of one variable or, without a name, those that are waited for in one place.
#[derive(Serialize)]
pub struct Lock {
    pub kind: &'static str,
    pub name: Option<String>,
    /// Of the one that is waited for most, in its rank.
    pub address: String,
    pub ranks: Vec<u32>,
    pub wait_s: f64,
    pub waits: u64,
    pub threads: usize,
    pub waiters: Vec<BlockedStack>,
    pub releasers: Vec<Releaser>,
    /// The wall time that its contention costs the worst-hit rank.
    #[serde(skip)]
    pub cost_s: f64,
}

#[derive(Serialize)]
pub struct Releaser {
    pub rank: u32,
    pub tid: u32,
    pub thread: String,
    pub site: Option<Site>,
    /// The length of the waits that it ended.
    pub wait_s: f64,
}

pub(super) fn cause_name(cause: Cause) -> &'static str {
    match cause {
        Cause::Sleep => "sleep",
        Cause::File => "file",
        Cause::Socket => "socket",
        Cause::OtherIo => "other_io",
        Cause::Mutex => "mutex",
        Cause::Condition => "condition",
        Cause::Barrier => "barrier",
        Cause::Join => "join",
        Cause::Semaphore => "semaphore",
        Cause::Futex => "futex",
    }
}

/// Waits inside MPI and OpenMP, and those of a library's own threads, are not the program's.
fn is_own(wait: &WaitKey, catalog: &Catalog) -> bool {
    let sites = || {
        catalog
            .stack(wait.frame)
            .flat_map(|it| catalog.sites(it.location))
    };
    !wait.inside
        && catalog
            .frame(wait.frame)
            .is_none_or(|leaf| leaf.call == 0 && leaf.openmp == 0)
        && (sites().any(|it| !it.is_system()) || !sites().any(|it| it.is_runtime()))
}

fn by_stack<'a>(
    waits: impl Iterator<Item = (&'a WaitKey, &'a WaitTotals)>,
    catalog: &Catalog,
    most: usize,
) -> Vec<BlockedStack> {
    let mut by_frame = BTreeMap::<(Cause, u32), WaitTotals>::new();
    for (wait, &waited) in waits {
        by_frame
            .entry((wait.cause, wait.frame))
            .or_default()
            .add(waited, 1.0);
    }
    let mut stacks = BTreeMap::<(Cause, Vec<Site>), WaitTotals>::new();
    for ((cause, frame), waited) in by_frame {
        let own = catalog.own_stack(frame).filter(|site| !site.is_system());
        stacks
            .entry((cause, own.take(DEEPEST_STACK).collect()))
            .or_default()
            .add(waited, 1.0);
    }
    let row = |((cause, stack), waited): (_, WaitTotals)| BlockedStack {
        cause: cause_name(cause),
        time_s: waited.time_s,
        waits: waited.count.round() as u64,
        stack,
    };
    let mut rows: Vec<BlockedStack> = stacks.into_iter().map(row).collect();
    rows.sort_by(|a, b| b.time_s.total_cmp(&a.time_s));
    rows.truncate(most);
    rows
}

pub fn blocked(ranks: &[RankTotals], catalog: &Catalog) -> Vec<BlockedStack> {
    let waits = ranks.iter().flat_map(|rank| {
        let working = BTreeSet::from_iter(rank.workers.iter().flat_map(|it| &it.tids));
        rank.threads.iter().flat_map(move |(tid, thread)| {
            // Without a stack, an idle thread's waits cannot be told from those of a library's helper.
            let counts = working.contains(tid) || *tid == rank.process.record.pid;
            let waits = thread.off_cpu.waits.iter();
            waits.filter(move |(wait, _)| counts || wait.frame != 0)
        })
    });
    by_stack(
        waits.filter(|(wait, _)| is_own(wait, catalog)),
        catalog,
        MOST_ROWS,
    )
}

/// One thread's waits on one futex, from one stack.
struct FutexWait<'a> {
    rank: &'a RankTotals<'a>,
    tid: u32,
    wait: &'a WaitKey,
    waited: &'a WaitTotals,
}

pub fn locks(ranks: &[RankTotals], catalog: &Catalog, window: Window) -> Vec<Lock> {
    let mut groups = BTreeMap::<(Cause, Result<&String, Option<Site>>), Vec<FutexWait>>::new();
    for rank in ranks {
        let mut futexes = BTreeMap::<u64, Vec<FutexWait>>::new();
        for (&tid, thread) in &rank.threads {
            for (wait, waited) in &thread.off_cpu.waits {
                if wait.cause >= Cause::Mutex && wait.object != 0 && is_own(wait, catalog) {
                    futexes.entry(wait.object).or_default().push(FutexWait {
                        rank,
                        tid,
                        wait,
                        waited,
                    });
                }
            }
        }
        for (address, futex_waits) in futexes {
            // A wait without a stack has no kind of its own.
            let known = futex_waits.iter().map(|it| {
                (
                    (it.wait.cause, it.wait.frame),
                    if it.wait.frame == 0 {
                        0.0
                    } else {
                        it.waited.time_s
                    },
                )
            });
            let (cause, frame) = ranked(known)[0].0;
            let name = rank
                .process
                .variables
                .get(&address)
                .ok_or_else(|| catalog.own_stack(frame).next());
            groups.entry((cause, name)).or_default().extend(futex_waits);
        }
    }
    let wait_s = |futex_waits: &[FutexWait]| total(futex_waits.iter().map(|it| it.waited.time_s));
    let mut groups: Vec<_> = groups
        .into_iter()
        .map(|(key, futex_waits)| (wait_s(&futex_waits), key, futex_waits))
        .collect();
    groups.sort_by(|a, b| b.0.total_cmp(&a.0));
    let row = |(wait_s, (cause, name), futex_waits): (
        f64,
        (Cause, Result<&String, _>),
        Vec<FutexWait>,
    )| {
        let by_rank = || futex_waits.chunk_by(|a, b| std::ptr::eq(a.rank, b.rank));
        let mut releasers: Vec<_> = by_rank().flat_map(|it| releasers(it, catalog)).collect();
        releasers.sort_by(|a, b| b.wait_s.total_cmp(&a.wait_s));
        releasers.truncate(MOST_PARTIES);
        let busiest = ranked(
            futex_waits
                .iter()
                .map(|it| (it.wait.object, it.waited.time_s)),
        )[0]
        .0;
        let costs_s = by_rank()
            .filter(|_| cause == Cause::Mutex)
            .map(|it| cost_s(it, catalog, window));
        Lock {
            kind: cause_name(cause),
            name: name.ok().cloned(),
            address: format!("{busiest:#x}"),
            ranks: by_rank().map(|it| it[0].rank.number).collect(),
            wait_s,
            waits: total(futex_waits.iter().map(|it| it.waited.count)).round() as u64,
            threads: BTreeSet::from_iter(futex_waits.iter().map(|it| (it.rank.number, it.tid)))
                .len(),
            waiters: by_stack(
                futex_waits.iter().map(|it| (it.wait, it.waited)),
                catalog,
                MOST_PARTIES,
            ),
            releasers,
            cost_s: costs_s.fold(0.0, f64::max),
        }
    };
    groups.into_iter().take(MOST_ROWS).map(row).collect()
}

/// For one rank's waits: the releasing thread and stack, and the time waited.
fn releases(futex_waits: &[FutexWait]) -> Vec<((u32, u32), f64)> {
    let futexes = BTreeSet::from_iter(futex_waits.iter().map(|it| it.wait.object));
    let waiters = BTreeSet::from_iter(futex_waits.iter().map(|it| it.tid));
    let all = waiters
        .iter()
        .flat_map(|tid| &futex_waits[0].rank.threads[tid].off_cpu.releases_s);
    let own = all.filter(|(release, _)| futexes.contains(&release.futex));
    ranked(own.map(|(release, &time_s)| ((release.by_tid, release.frame), time_s)))
}

fn releasers(futex_waits: &[FutexWait], catalog: &Catalog) -> Vec<Releaser> {
    let rank = futex_waits[0].rank;
    let sites = releases(futex_waits)
        .into_iter()
        .map(|((tid, frame), time_s)| ((tid, catalog.own_stack(frame).next()), time_s));
    let row = |((tid, site), wait_s)| Releaser {
        rank: rank.number,
        tid,
        thread: rank.thread_name(tid),
        site,
        wait_s,
    };
    ranked(sites).into_iter().map(row).collect()
}

/// The mean wait of the threads that use a mutex, as far as they have work to do. In some pools the
/// idle threads queue on a mutex while its holder waits for work, which costs nothing.
fn cost_s(futex_waits: &[FutexWait], catalog: &Catalog, window: Window) -> f64 {
    let releasing = releases(futex_waits).into_iter().map(|((tid, _), _)| tid);
    let users: BTreeSet<u32> = futex_waits
        .iter()
        .map(|it| it.tid)
        .chain(releasing)
        .collect();
    let threads = || {
        users
            .iter()
            .filter_map(|tid| futex_waits[0].rank.threads.get(tid))
    };
    let at_once = window
        .share(total(threads().map(|it| it.life_s())))
        .max(1.0);
    let idle =
        window.share(total(threads().map(|it| {
            it.off_cpu.blocked_s(|wait| wait.cause == Cause::Condition)
        })));
    let wait_s = total(futex_waits.iter().map(|it| it.waited.time_s)) / at_once;
    let useful_s = total(threads().map(|it| it.times(catalog).useful()));
    (wait_s * (1.0 - idle).max(0.0)).min(useful_s)
}

impl Lock {
    pub(crate) fn is_gil(&self) -> bool {
        self.name.as_deref() == Some(kpx_records::site::GIL)
    }
}
