//! What speaks against a prediction, and by how much it widens the interval.

use kpx_records::wording::{count, percent, ranks_text};
use serde::Serialize;

use super::run::{NOTABLE, RecordedRun};
use crate::replay_trace::{OwnTime, TraceStep};
use crate::report::Rank;
use crate::stats::{max, total};

/// Of the run or of its calls.
const UNSOUND: f64 = 0.05;
const LEAST_COVERAGE: f64 = 0.02;
const FEWEST_CALLS_A_RANK: usize = 100;
/// Of the unseen time, at least this is in doubt.
const WINDOW_ERROR: f64 = 0.1;
const MOST_DISAGREEMENT: f64 = 1.5;
/// How far off the CPU times of ranks that mostly had no CPU may be.
const CROWDING_ERROR: f64 = 0.1;
const MOST_PROBING: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CaveatKind {
    Coverage,
    Unmatched,
    Unmodelled,
    Files,
    Wildcards,
    Polling,
    Preemption,
    Dedicated,
    Partial,
    Scaling,
    Threads,
    Incomplete,
    Nominal,
    Fitted,
    MissingLink,
    Processor,
    Deadlock,
}

#[derive(Clone, Serialize)]
pub struct Caveat {
    pub kind: CaveatKind,
    /// Whether the prediction may lie far outside its interval.
    pub unsound: bool,
    pub message: String,
    /// What it adds to the interval's either side, as a share.
    #[serde(skip)]
    pub doubt: f64,
}

impl Caveat {
    pub fn new(kind: CaveatKind, unsound: bool, message: impl Into<String>) -> Self {
        Self {
            kind,
            unsound,
            message: message.into(),
            doubt: 0.0,
        }
    }

    /// For something that affects a share of the run.
    fn of_share(kind: CaveatKind, share: f64, message: impl Fn(String) -> String) -> Option<Self> {
        (share >= NOTABLE).then(|| Self {
            doubt: share.min(1.0),
            ..Self::new(kind, share >= UNSOUND, message(percent(share.min(1.0))))
        })
    }
}

pub fn of_recording(run: &RecordedRun, is_dedicated: bool) -> Vec<Caveat> {
    let (report, gaps) = (&run.report, run.trace.gaps);
    let of_run = |time_s: f64| time_s / report.elapsed_s;
    let of_operations = |some: u64| some as f64 / gaps.operations.max(1) as f64;
    let matching = [
        &report.waits.matching.messages,
        &report.waits.matching.collectives,
    ];
    let [seen, matched] =
        [matching.map(|it| it.seen), matching.map(|it| it.matched)].map(|it| it[0] + it[1]);
    // The trace does not even count calls whose communicator or peer is unknown.
    let unmatched =
        of_operations(gaps.unmatched).max(seen.saturating_sub(matched) as f64 / seen.max(1) as f64);
    let kept = |of_files: bool| {
        let kept_s = |steps: &[TraceStep]| {
            total(
                steps
                    .iter()
                    .filter(|it| (it.own_time == OwnTime::Files) == of_files)
                    .map(|it| it.kept_s.into()),
            )
        };
        of_run(max(run.trace.threads.iter().map(|it| kept_s(&it.steps)))) / run.coverage
    };
    let threaded: Vec<u32> = (run.trace.threaded_ranks().iter())
        .filter_map(|&place| Some(report.ranks.get(place as usize)?.rank))
        .collect();
    let working = |rank: &Rank| rank.workers.len() as f64;
    let preempted_s = max(report
        .ranks
        .iter()
        .map(|it| it.scheduler.runqueue_s / working(it)));
    [
        coverage(run),
        Caveat::of_share(CaveatKind::Unmatched, unmatched, |share| {
            format!("{share} of the messages and collective calls found no partner, and keep their recorded time; trace all ranks, from their start")
        }),
        Caveat::of_share(CaveatKind::Unmodelled, kept(false), |share| {
            format!("{share} of a rank's time is in calls that keep their recorded time on every platform, as they make communicators or their partners are not known")
        }),
        Caveat::of_share(CaveatKind::Files, kept(true), |share| {
            format!("{share} of a rank's time is in MPI's work on files, which is taken to last as long on every platform")
        })
        .map(|it| Caveat { unsound: false, doubt: it.doubt * WINDOW_ERROR, ..it }),
        Caveat::of_share(CaveatKind::Wildcards, of_operations(gaps.racing), |share| {
            format!("{share} of the calls take whichever message comes first; they are replayed in the recorded order, which another platform may change")
        })
        .map(|it| Caveat { doubt: it.doubt.min(WINDOW_ERROR), ..it }),
        polling(run),
        Caveat::of_share(CaveatKind::Preemption, of_run(preempted_s), |share| {
            format!("a rank was preempted for {share} of the recording, and is taken to be on every platform; --dedicated leaves that out")
        })
        .filter(|_| !is_dedicated)
        .map(|it| Caveat { doubt: 0.0, ..it }),
        dedicated(run).filter(|_| is_dedicated),
        (!threaded.is_empty()).then(|| {
            let message = format!("several threads of {} call MPI, and are replayed as if they never waited for each other", ranks_text(&threaded));
            Caveat::new(CaveatKind::Threads, true, message)
        }),
        (!report.complete).then(|| Caveat::new(CaveatKind::Incomplete, false, "the recording is incomplete, and only the part that it holds is predicted")),
        (of_operations(gaps.without_exit) >= NOTABLE).then(|| {
            Caveat::new(CaveatKind::Unmodelled, true, "the ends of some calls were not seen, so their time passes for computing")
        }),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn dedicated(run: &RecordedRun) -> Option<Caveat> {
    let crowding = 1.0 - run.on_cpu();
    (crowding >= UNSOUND).then(|| match run.hides_preemption() {
        true => {
            let message = "the ranks shared CPUs, and their waits for one were not seen, so those pass for computing; record from the start, with --exact";
            Caveat { doubt: crowding, ..Caveat::new(CaveatKind::Preemption, true, message) }
        }
        false => {
            let message = "the ranks shared CPUs; with one each, they would keep their own caches warm, but compete for the shared ones and for memory bandwidth, and neither is modelled";
            Caveat { doubt: CROWDING_ERROR * crowding, ..Caveat::new(CaveatKind::Dedicated, false, message) }
        }
    })
}

fn coverage(run: &RecordedRun) -> Option<Caveat> {
    let (calls, ranks) = (run.trace.calls(), run.report.ranks.len().max(1));
    let (unseen, seen_s) = (1.0 - run.coverage, run.coverage * run.report.elapsed_s);
    if unseen < NOTABLE {
        return None;
    }
    let probing = (calls / ranks) as f64 * run.report.overhead.call_cost_s / seen_s;
    let fault = match () {
        () if run.coverage < LEAST_COVERAGE || calls < FEWEST_CALLS_A_RANK * ranks => {
            ", which is too little"
        }
        () if unseen < 0.5 => "",
        () if probing > MOST_PROBING => ", and mostly the probes' own time",
        () if run.extrapolation.in_loops < 0.5 => ", in which no phase repeats",
        () if run.extrapolation.disagreement > MOST_DISAGREEMENT => {
            ", and unlike the samples of the rest"
        }
        () => "",
    };
    let remedy = match run.trace.gaps.is_cut {
        true => "no more fit in memory",
        false => "a longer trace, a larger --budget or --exact gives more",
    };
    let message = format!(
        "the {} calls that were kept are {} of the run{fault}; the rest is extrapolated from their phases; {remedy}",
        count(calls as u64),
        percent(run.coverage)
    );
    Some(Caveat {
        doubt: (unseen
            * (WINDOW_ERROR
                + (run.extrapolation.disagreement - 1.0).max(0.0)
                + probing.min(1.0) / 4.0))
            .hypot(run.extrapolation.bytes_error),
        ..Caveat::new(CaveatKind::Coverage, !fault.is_empty(), message)
    })
}

fn polling(run: &RecordedRun) -> Option<Caveat> {
    let calls = run.report.ranks.iter().flat_map(|rank| &rank.calls);
    let polls = calls.filter(|(name, _)| name.starts_with("MPI_Test") || name.ends_with("probe"));
    let share = polls.map(|it| it.1.time_s).sum::<f64>()
        / (run.report.elapsed_s * run.report.ranks.len() as f64);
    let empty_polls = run.trace.gaps.empty_polls;
    let is_frequent = empty_polls as f64 >= UNSOUND * run.trace.calls().max(1) as f64;
    (is_frequent || share >= NOTABLE).then(|| {
        let message = format!(
            "{} of the run is in tests and probes; the one that succeeded is replayed as a wait, though the program might do other work until then",
            percent(share)
        );
        Caveat {
            doubt: share.min(1.0),
            ..Caveat::new(CaveatKind::Polling, is_frequent || share >= UNSOUND, message)
        }
    })
}
