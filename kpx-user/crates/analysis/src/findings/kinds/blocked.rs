//! Working threads sleep, or block on a child, a pipe, a socket, a file or each other.

use kpx_records::Cause;
use kpx_records::site::Site;

use super::load_imbalance::{self, Imbalance};
use super::{file_work, slow_host};
use crate::catalog::Catalog;
use crate::efficiency::times_with_files;
use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::{ContestedTime, Cost};
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::findings::load::{Load, calls, is_own};
use crate::findings::phrases::{about, inside, others_wait, others_wait_at, ranks_spend};
use crate::report::{FindingKind, Symptom};
use crate::stats::{mean, ranked, total};
use crate::thread_totals::ThreadTotals;
use crate::waits::results::{Activity, RankActivity, WaitSite};

pub const KIND: FindingKind = FindingKind {
    key: "blocked",
    title: "Blocking",
    sections: &["blocked", "ranks", "flames"],
    symptom: Symptom::Blocking,
};
/// Parts of the names of the C library's functions.
const CHILD_WAITS: [&str; 4] = ["wait3", "wait4", "waitpid", "waitid"];
const TIMERS: [&str; 3] = ["sleep", "select", "poll"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    Timer,
    Child,
    /// Of a thread that the rank waits for. Its own is a finding of another kind.
    FileWork,
    Other(Cause),
}

/// A thread, after its rank.
type Thread<'a> = (&'a RankInputs<'a>, &'a ThreadTotals);

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    [held_up(inputs), for_working_children(inputs)]
        .into_iter()
        .flatten()
        .collect()
}

fn held_up<'a>(inputs: &'a FindingInputs) -> Option<Candidate<'a>> {
    let most_work_s = inputs.most(|it| it.work_s + it.files_s);
    let delay_s = inputs.most(Load::needed_s) - most_work_s;
    // Whether the busiest thread would gain from these is not known.
    let idle_s = mean(inputs.ranks.iter().map(|it| it.load.others_asleep_s));
    // The totals miss it if the ranks block in turn.
    let in_turn_s = (on_critical_path_s(inputs)
        - delay_s
        - total(inputs.ranks.iter().map(|it| it.load.named_file_waits_s)))
    .max(0.0);
    let by_delay = delay_s >= idle_s + in_turn_s;
    let affected = inputs.worst_ranks(|rank| match by_delay {
        true => rank.load.needed_s() - most_work_s,
        false => rank.load.blocked_s - rank.load.files_s + rank.load.others_asleep_s,
    })?;
    let cost = Cost::Straddling {
        least_s: 0.0,
        outside_s: delay_s + idle_s,
        inside_s: in_turn_s,
        limits_s: vec![(ContestedTime::Serialization, f64::INFINITY)],
    };
    let describe = move || describe(inputs, affected.numbers, blocking_threads);
    Some(Candidate::new(KIND, cost, NOTICEABLE, describe).bound_if(idle_s > delay_s / 5.0))
}

/// The thread that sets the rank's pace or, if they are more to blame, the others.
fn blocking_threads<'a>(rank: &'a RankInputs) -> Vec<&'a ThreadTotals> {
    let load = &rank.load;
    if 2.0 * load.for_sleeper_s + load.others_asleep_s <= load.blocked_s - load.files_s {
        return vec![load.thread];
    }
    let others = rank.totals.working_threads();
    others
        .filter(|it| !std::ptr::eq(*it, load.thread))
        .collect()
}

/// A child's work counts as its MPI rank's. If that makes an imbalance, the rank is not overloaded
/// with the job's work, but waits for something that only it does.
fn for_working_children<'a>(inputs: &'a FindingInputs) -> Option<Candidate<'a>> {
    let imbalance = Imbalance::new(inputs);
    let waiting_s =
        |rank: &RankInputs| match rank.row.mpi.is_some() && rank.totals.processes.len() > 1 {
            true => rank
                .totals
                .main_thread()
                .off_cpu
                .blocked_s(|it| it.cause != Cause::Mutex && is_own(it, inputs.catalog)),
            false => 0.0,
        };
    let waited_s = mean(imbalance.slow.iter().map(|it| waiting_s(it)))
        - mean(inputs.ranks.iter().map(waiting_s));
    let asleep_s = mean(imbalance.slow.iter().map(|it| it.load.blocked_s));
    if imbalance.cost_s <= 0.0 || waited_s - asleep_s < imbalance.cost_s / 2.0 {
        return None;
    }
    let ranks = Vec::from_iter(imbalance.slow.iter().map(|it| it.row.rank));
    let describe = move || {
        let waits = describe(inputs, ranks, |it| vec![it.totals.main_thread()]);
        Description {
            message: format!("{} Child processes work meanwhile.", waits.message),
            advice: Reason::Child.words().1.into(),
            ..waits
        }
    };
    let candidate = Candidate::new(KIND, Cost::measured(imbalance.cost_s), NOTICEABLE, describe);
    Some(candidate.replacing(&[load_imbalance::KIND, slow_host::KIND]))
}

fn on_critical_path_s(inputs: &FindingInputs) -> f64 {
    let path = inputs
        .report
        .waits
        .critical_path
        .iter()
        .filter(|_| inputs.mpi.is_exact);
    let parts = path.flat_map(|it| &it.parts);
    let blocked =
        parts.filter(|it| matches!(it.rank_activity.activity, Activity::Sleep | Activity::Io));
    total(blocked.map(|it| it.time_s))
}

/// `ranks` are in order.
fn describe<'a>(
    inputs: &'a FindingInputs,
    ranks: Vec<u32>,
    threads_of: fn(&'a RankInputs) -> Vec<&'a ThreadTotals>,
) -> Description {
    let (named, others): (Vec<_>, Vec<_>) = inputs
        .ranks
        .iter()
        .partition(|it| ranks.binary_search(&it.row.rank).is_ok());
    let threads = named
        .iter()
        .flat_map(|&rank| threads_of(rank).into_iter().map(move |it| (rank, it)));
    let places = places(inputs.catalog, &Vec::from_iter(threads));
    let each_s = |time_s: f64| time_s / named.len() as f64;
    let all_s = each_s(total(places.iter().map(|it| it.1)));
    // A function may block at several of its lines.
    let function = |(reason, site): &(Reason, Option<Site>)| {
        (*reason, site.as_ref().map(|it| it.function.clone()))
    };
    let functions = ranked(places.iter().map(|it| (function(&it.0), it.1)));
    let mut longest = functions.into_iter().filter_map(|(key, time_s)| {
        let (place, _) = places.iter().find(|it| function(&it.0) == key)?;
        Some((place.clone(), each_s(time_s)))
    });
    let unplaced = || {
        (
            (Reason::Other(Cause::Sleep), None),
            mean(named.iter().map(|it| it.load.blocked_s)),
        )
    };
    let ((reason, site), time_s) = longest.next().unwrap_or_else(unplaced);
    let rest_s = all_s - time_s;
    let second = longest.next().filter(|_| rest_s > time_s / 4.0);
    let elsewhere = second.map(
        |((reason, site), second_s)| match second_s >= 0.8 * rest_s {
            true => format!(
                ", and {} {}{}",
                about(second_s),
                reason.words().0,
                inside(site.as_ref())
            ),
            false => format!(", and {} in shorter waits", about(rest_s)),
        },
    );
    let (what, advice) = reason.words();
    let is_blocking = |it: &RankActivity| {
        matches!(it.activity, Activity::Io | Activity::Sleep | Activity::Lock)
            && ranks.binary_search(&it.rank).is_ok()
    };
    let explains = |site: &&WaitSite| {
        let causes = site
            .causes
            .iter()
            .filter(|it| is_blocking(&it.rank_activity));
        total(causes.map(|it| it.time_s)) >= time_s / 2.0
    };
    let waits = &inputs.report.waits;
    // The others may be in MPI for their own reasons.
    let least_s = inputs.mpi.least_mpi_s + time_s / 2.0;
    let mut waiting = others
        .into_iter()
        .filter(|it| it.load.times.mpi >= least_s)
        .peekable();
    let wait = match waits.longest_wait_for(is_blocking).filter(explains) {
        Some(site) if waiting.peek().is_some() => others_wait_at(site),
        _ => others_wait(
            waits.longest_wait_for(|it| ranks.contains(&it.rank)),
            waiting,
        ),
    };
    Description {
        message: format!(
            "{} {} {what}{}{}{wait}.",
            ranks_spend(&ranks),
            about(time_s),
            inside(site.as_ref()),
            elsewhere.unwrap_or_default()
        ),
        advice: advice.into(),
        ranks,
        site,
        ..Description::default()
    }
}

/// Why and where these threads did not work, the longest first.
fn places(catalog: &Catalog, threads: &[Thread]) -> Vec<((Reason, Option<Site>), f64)> {
    let threads = threads.iter();
    let waits = threads.clone().flat_map(|(rank, thread)| {
        let is_named = rank.load.named_file_waits_s
            > thread.off_cpu.blocked_s(|it| it.cause == Cause::File) / 2.0;
        (thread.off_cpu.waits.iter()).filter(move |it| it.0.cause != Cause::File || !is_named)
    });
    let waits = waits.filter(|(wait, _)| wait.cause != Cause::Mutex && is_own(wait, catalog));
    let waits =
        ranked(waits.map(|(wait, waited)| ((wait.cause, wait.frame, wait.team.0), waited.time_s)));
    let waits = waits.into_iter().map(|((cause, frame, region), time_s)| {
        let reason = match cause {
            Cause::Sleep if calls(catalog, frame, &CHILD_WAITS) => Reason::Child,
            Cause::Sleep if calls(catalog, frame, &TIMERS) => Reason::Timer,
            _ => Reason::Other(cause),
        };
        // A region's body leaves no frame if it ends in the call.
        let body = || catalog.sites(region).pop();
        (
            (reason, catalog.own_stack(frame).next().or_else(body)),
            time_s,
        )
    });
    // The kernel also works on files without blocking, and samples tell for whom.
    let threads = threads.filter(|(rank, it)| !std::ptr::eq(*it, rank.load.thread));
    let on_files_s =
        total(threads.clone().map(|(rank, it)| {
            times_with_files(rank.totals, it, catalog).io - it.times(catalog).io
        }));
    let on_files = (on_files_s > 0.0).then(|| {
        (
            (
                Reason::FileWork,
                file_work::site(catalog, threads.map(|it| it.1)),
            ),
            on_files_s,
        )
    });
    ranked(waits.chain(on_files))
}

impl Reason {
    /// What the thread was doing, and the cure.
    fn words(self) -> (&'static str, &'static str) {
        const OVERLAP: &str = "Speed up the other end, or work while it answers.";
        const TOGETHER: &str = "Speed up what it waits for, or let both work at the same time.";
        match self {
            Self::Timer => (
                "asleep",
                "Remove or shorten the sleep. If it polls, wait for the event itself.",
            ),
            Self::Child => (
                "waiting for a child process",
                "Let the child run while the rank goes on, or move its work out of the run.",
            ),
            Self::FileWork => (
                "waiting for a thread's file calls",
                "Read and write less and in larger pieces, or overlap it with computing.",
            ),
            Self::Other(Cause::Sleep) => (
                "asleep",
                "Find what it sleeps for: a timer, a child, a page from disk or a stop signal.",
            ),
            Self::Other(Cause::File) => (
                "in file calls",
                "Read, write and sync less often and in larger pieces, or overlap it with computing.",
            ),
            Self::Other(Cause::Socket) => ("blocked on a socket", OVERLAP),
            Self::Other(Cause::OtherIo) => ("blocked on a pipe, a device or a poll", OVERLAP),
            Self::Other(Cause::Condition) => ("waiting on a condition variable", TOGETHER),
            Self::Other(Cause::Barrier) => (
                "waiting at a barrier",
                "The threads take turns at being last. Balance each step, or meet less often.",
            ),
            Self::Other(Cause::Join) => ("waiting for a thread to end", TOGETHER),
            Self::Other(Cause::Mutex | Cause::Semaphore | Cause::Futex) => {
                ("waiting for another thread or process", TOGETHER)
            }
        }
    }
}
