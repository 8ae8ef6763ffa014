//! Puts what the replay has found into the report.

mod causes;
mod functions;
mod path;
mod sites;
mod split;
mod traffic;
mod unseen;

use std::collections::BTreeMap;

use kpx_records::wording::{count, percent};

use self::causes::NamedCauses;
use self::split::{SiteSplit, SplitInputs};
use crate::characterize;
use crate::fold::AnalysisState;
use crate::observers::ReplayObservers;
use crate::over_time::OverTime;
use crate::ranks::RankTotals;
use crate::report::{Basis, Method, Rank, Report};
use crate::stats::{max, mean, total};
use crate::time::seconds;
use crate::waits::WaitAnalyzer;
use crate::waits::matching::MatchCounts;
use crate::waits::processes::MpiProcess;
use crate::waits::replay::ReplayThread;
use crate::waits::results::{Activity, MatchRate, Matching, MpiTime, WaitReport};
use crate::window::Window;

/// The replay is not trusted if more of the window than this is in calls that it could not explain.
const MOST_UNKNOWN: f64 = 0.05;
/// The critical path is known only where the calls were seen, which has to be this share of the window.
const LEAST_SEEN: f64 = 0.95;
/// A smaller matched share gets a warning, if it leaves that much of the window unexplained, and
/// this much of the time in calls.
const LEAST_MATCHED: f64 = 0.9;
const MOST_UNKNOWN_IN_CALLS: f64 = 0.1;
/// Of the window.
const LEAST_WITHOUT_CPU: f64 = 0.2;

/// What findings need to know of the time in MPI, beyond the report.
pub struct MpiLosses {
    /// The window, less the time of tracing.
    pub run_s: f64,
    /// The busiest rank's time in MPI, and the part of it that an ideal network would leave.
    pub least_mpi_s: f64,
    pub busiest_rank: Option<u32>,
    pub serialization_s: Option<f64>,
    /// The part of the rest in which it waited for a rank that the tracer held up.
    pub for_tracer_s: f64,
    /// On the critical path.
    pub preempted_in_calls_s: f64,
    /// Whether every call was seen.
    pub is_exact: bool,
    /// In the order of the report's ranks, and of their call sites.
    pub sites: Vec<Vec<SiteLosses>>,
}

pub struct SiteLosses {
    /// In a call that polls, and found nothing.
    pub polling_s: f64,
    /// The part of the transfer that is the cost of small messages.
    pub small_messages_s: f64,
}

/// `totals` are in the order of the report's ranks.
pub fn add_to(
    report: &mut Report,
    analysis: &AnalysisState,
    totals: &[RankTotals],
    window: Window,
) -> MpiLosses {
    let ended = (!analysis.waits.has_finished).then(|| {
        let (mut waits, mut observers) = (analysis.waits.clone(), analysis.observers.clone());
        waits.finish(&mut observers);
        (waits, observers)
    });
    let (waits, observers) = match &ended {
        Some((waits, observers)) => (waits, observers),
        None => (&analysis.waits, &analysis.observers),
    };
    let catalog = &analysis.catalog;
    let numbers: BTreeMap<u32, u32> = (totals.iter())
        .map(|rank| (rank.process.record.id, rank.number))
        .collect();
    let process_id = |thread: &ReplayThread| waits.processes.list[thread.process as usize].id;
    let coverage = &waits.coverage;
    let [messages, collectives, everything] = [
        &coverage.messages,
        &coverage.collectives,
        &coverage.everything,
    ]
    .map(|gaps| gaps.share_seen(window.from_ns, window.to_ns));
    let by_thread = waits.replay.threads.iter();
    let inputs = SplitInputs {
        waits,
        samples: &analysis.sampled_waits,
        samples_show_waits: samples_show_waits(analysis, waits),
        catalog,
        window,
        messages_seen: messages,
        collectives_seen: collectives,
        thread_ranks: (by_thread.map(|it| numbers.get(&process_id(it)).copied())).collect(),
        ranks: numbers,
    };
    let efficiency_over_time = OverTime::new(analysis, totals, window).efficiencies();
    let ranks = std::mem::take(&mut report.ranks);
    let splits = sites::splits(&inputs, &ranks, totals);
    let mut mpi_time = MpiTime::default();
    splits.iter().for_each(|split| mpi_time += split.time);
    let causes = NamedCauses::new(&inputs, &splits, totals);
    let in_mpi_s = mean(ranks.iter().map(mpi_s));
    let explained_s = mpi_time.total_s() - mpi_time.unknown_s;
    let is_known = explained_s > 0.0 || in_mpi_s == 0.0;
    let unknown = window.share(mpi_time.unknown_s / ranks.len().max(1) as f64);
    let is_replayed = is_known && unknown <= MOST_UNKNOWN;
    // Matching goes on without the probes of some polls, whose time then passes for computing.
    let shed_polls = || {
        let calls = ranks.iter().flat_map(|it| &it.call_sites).zip(&splits);
        calls.filter(|(call, split)| split.is_polling && !call.totals.exact)
    };
    let unseen_polls =
        window.share(total(shed_polls().map(|it| it.0.totals.time_s)) / ranks.len().max(1) as f64);
    let queued_s = mean((totals.iter()).map(|it| it.main_thread().off_cpu.runqueue_s()));
    report.waits = WaitReport {
        without_cpu: Some(window.share(queued_s).min(1.0)).filter(|&it| it >= LEAST_WITHOUT_CPU),
        traffic: traffic::rows(&inputs, analysis, totals),
        wait_states: is_known.then(|| causes::wait_states(&splits)),
        wait_sites: sites::merged(&splits, |splits| causes.of_site(splits)),
        root_causes: is_known.then(|| causes.into_root_causes()),
        critical_path: (is_replayed && everything - unseen_polls >= LEAST_SEEN)
            .then(|| path::critical_path(&inputs))
            .flatten(),
        mpi_time,
        matching: Matching {
            messages: matched(waits.matcher.queues.counts),
            collectives: matched(waits.matcher.collectives.counts),
        },
        efficiency_over_time,
    };
    let losses = losses(waits, &ranks, &splits, window, is_replayed);
    if !analysis.is_watched() {
        add_efficiencies(report, &ranks, &losses);
    }
    let traffic_seen = if traffic::is_counted(totals) {
        1.0
    } else {
        messages
    };
    add_basis(report, [traffic_seen, everything], unknown.min(1.0));
    if shed_polls().next().is_some() {
        let calls = report.basis.get("calls").copied().flatten();
        report
            .basis
            .extend([("mpi_time", calls), ("wait_sites", calls)]);
    }
    let small_s = splits.iter().map(|split| split.small_s).sum();
    drop(splits);
    report.ranks = ranks;
    add_warnings(waits, report, [messages, collectives], unknown);
    characterize(
        (waits, observers),
        report,
        small_s,
        (window, analysis),
        &inputs.thread_ranks,
    );
    losses
}

/// `ranks` are by thread.
fn characterize(
    (waits, observers): (&WaitAnalyzer, &ReplayObservers),
    report: &mut Report,
    small_s: f64,
    (window, analysis): (Window, &AnalysisState),
    ranks: &[Option<u32>],
) {
    let inputs = characterize::CharacterInputs {
        patterns: &observers.patterns,
        window,
        catalog: &analysis.catalog,
        small_s,
        rank: &|thread| ranks[thread as usize].unwrap_or(u32::MAX),
        site: &|thread, site| {
            let site = &waits.replay.threads[thread as usize].sites[site as usize];
            (site.call, site.location)
        },
        code: &|thread| {
            let process = waits.replay.threads[thread as usize].process;
            let id = waits.processes.list[process as usize].id;
            analysis.code.tree(id, window, &analysis.catalog)
        },
    };
    report.characterization = characterize::characterize(report, &inputs);
    let basis = report.basis["matching"].filter(|_| report.characterization.is_some());
    report.basis.insert("characterization", basis);
}

/// An idle library may wait for a network, or for a rank that is not traced. Samples cannot tell
/// those from a late rank.
fn samples_show_waits(analysis: &AnalysisState, waits: &WaitAnalyzer) -> bool {
    let (processes, samples) = (&waits.processes, &analysis.sampled_waits);
    let is_whole = |process: &MpiProcess| {
        (process.world_size).is_none_or(|size| processes.directory.traced(process.job) >= size)
    };
    let is_one_host = analysis.hosts.len() + analysis.lost_hosts.len() == 1;
    samples.shows_idleness && is_one_host && processes.list.iter().all(is_whole)
}

/// The share of the run on an ideal network for which the busiest thread computes. Both times
/// come from the replay, so that what tracing adds to them cancels.
fn busiest_share(waits: &WaitAnalyzer, window: Window) -> Option<f64> {
    let replay = &waits.replay;
    let ideal_s: f64 = (replay.spans.iter())
        .map(|span| seconds((span.ideal_to_ns).saturating_sub(span.from_ns.max(window.from_ns))))
        .sum();
    let leaders = replay.threads.iter().filter(|thread| thread.clock.leads);
    let busiest_s = max(leaders.map(|thread| seconds(thread.clock.useful_ns)));
    (busiest_s > 0.0 && ideal_s > 0.0).then(|| (busiest_s / ideal_s).min(1.0))
}

fn losses(
    waits: &WaitAnalyzer,
    ranks: &[Rank],
    splits: &[SiteSplit],
    window: Window,
    is_replayed: bool,
) -> MpiLosses {
    let least = ranks.iter().min_by(|a, b| mpi_s(a).total_cmp(&mpi_s(b)));
    let least_mpi_s = least.map_or(0.0, mpi_s);
    let run_s = window.seconds() - mean(ranks.iter().map(|rank| rank.time_s.tracing));
    let outside_s = (run_s - least_mpi_s).max(0.0);
    let busiest_rank = least.map(|rank| rank.rank);
    let is_exact = (waits.coverage.everything).share_seen(window.from_ns, window.to_ns) >= 1.0;
    // In windows the probes make the ranks jitter, which would pass for taking turns.
    let own = splits.iter().filter(|it| Some(it.rank) == busiest_rank);
    let sampled_s = total(own.clone().map(|split| split.sampled_s));
    let for_tracer_s = total(own.clone().map(|split| split.for_tracer_s));
    let most_s = match is_exact {
        true => least_mpi_s,
        false => total(own.map(|split| split.time.waiting_s)) - sampled_s - for_tracer_s,
    };
    // The replay's share stands only for the calls that the windows stand for.
    let serialized_s =
        |share: f64| ((outside_s / share - outside_s).min(most_s) + sampled_s).min(least_mpi_s);
    let absences = (waits.replay.threads.iter()).flat_map(|thread| &thread.path.absent_ns);
    let in_calls = absences.filter(|it| it.0.0.kind == Activity::Preempted && it.0.1);
    MpiLosses {
        run_s,
        least_mpi_s,
        busiest_rank,
        serialization_s: match least_mpi_s {
            0.0 => Some(0.0),
            _ => busiest_share(waits, window)
                .filter(|_| is_replayed)
                .map(serialized_s),
        },
        preempted_in_calls_s: in_calls.map(|(_, &time_ns)| seconds(time_ns)).sum(),
        for_tracer_s,
        is_exact,
        sites: site_losses(ranks, splits),
    }
}

/// The splits begin with one for each call site of each rank.
fn site_losses(ranks: &[Rank], splits: &[SiteSplit]) -> Vec<Vec<SiteLosses>> {
    let mut all = splits.iter().map(|split| SiteLosses {
        polling_s: if split.is_polling {
            split.time.polling_s
        } else {
            0.0
        },
        small_messages_s: split.small_s,
    });
    let of_rank = |rank: &Rank| all.by_ref().take(rank.call_sites.len()).collect();
    ranks.iter().map(of_rank).collect()
}

/// What would match more calls, if anything. `is_shed` is of the kind with the most unmatched.
fn matching_remedy(report: &Report, is_shed: bool) -> &'static str {
    if report.untraced_ranks() > 0 {
        "; trace all ranks"
    } else if is_shed && !report.shed.is_empty() {
        "; --exact keeps every call"
    } else if !report.whole_run && report.span.is_none() && report.pauses.is_none() {
        "; trace for longer, or from the job's start"
    } else {
        ""
    }
}

/// `seen` has the shares of the window in which messages, and collective calls, were seen.
fn add_warnings(waits: &WaitAnalyzer, report: &mut Report, seen: [f64; 2], unknown: f64) {
    let counts = [
        waits.matcher.queues.counts,
        waits.matcher.collectives.counts,
    ];
    let total = |part: fn(&MatchCounts) -> u64| counts.iter().map(part).sum::<u64>();
    if total(|it| it.contradictions) > 0 {
        report.warnings.push(format!(
                "in {} places the calls contradicted the order in which they were being matched; it was found anew, but matches just before may be wrong",
                count(total(|it| it.contradictions))
            ));
    }
    let share = total(|it| it.matched) as f64 / total(|it| it.seen).max(1) as f64;
    let time = report.waits.mpi_time;
    let matters = unknown > MOST_UNKNOWN && time.unknown_s > MOST_UNKNOWN_IN_CALLS * time.total_s();
    if total(|it| it.seen) > 0 && share < LEAST_MATCHED && matters {
        let [messages, collectives] = counts.map(|it| it.seen.saturating_sub(it.matched));
        let remedy = matching_remedy(report, seen[usize::from(collectives > messages)] < 1.0);
        report.warnings.push(format!(
                "only {} of the messages and collective calls found their partners, so waits are lower bounds{remedy}",
                percent(share)
            ));
    }
    if waits.coverage.has_overflowed {
        let text = "the single calls have too many gaps to follow them to the end, so the waits are those of the earlier part; trace for less long";
        report.warnings.push(text.to_owned());
    }
    if waits.processes.list.iter().any(|it| it.unknown_starts > 0) {
        let text = "some persistent requests were made before they could be seen, so their messages are missing from the traffic and the waits; start the job with `kpx-trace -- COMMAND`";
        report.warnings.push(text.to_owned());
    }
}

/// That of the rank's thread with the most.
fn mpi_s(rank: &Rank) -> f64 {
    max(rank.threads.iter().map(|thread| thread.time_s.mpi))
}

fn matched(counts: MatchCounts) -> MatchRate {
    MatchRate {
        seen: counts.seen,
        matched: counts.matched,
        inferred: counts.inferred,
        share: (counts.seen > 0).then(|| (counts.matched as f64 / counts.seen as f64).min(1.0)),
    }
}

fn add_efficiencies(report: &mut Report, ranks: &[Rank], losses: &MpiLosses) {
    let efficiency = &mut report.efficiency;
    if let (Some(communication), Some(serialization_s)) =
        (efficiency.communication, losses.serialization_s)
        && !ranks.is_empty()
    {
        let transfer_s = losses.least_mpi_s - serialization_s;
        let transfer = (1.0 - transfer_s / losses.run_s)
            .max(communication)
            .min(1.0);
        efficiency.transfer = Some(transfer);
        efficiency.serialization = (transfer > 0.0).then(|| communication / transfer);
    }
}

/// Takes the shares of the window in which messages, and everything, were seen.
fn add_basis(report: &mut Report, [messages, everything]: [f64; 2], unknown: f64) {
    let basis = |seen: f64, otherwise: Method| {
        Basis::new(
            if seen < 1.0 {
                Method::Windows
            } else {
                otherwise
            },
            seen,
        )
    };
    let explained = |otherwise| Basis {
        coverage: everything * (1.0 - unknown),
        ..basis(everything, otherwise)
    };
    let (waits, efficiency) = (&report.waits, report.basis.get("efficiency").copied());
    let when = |is_there: bool, method| is_there.then(|| explained(method));
    report.basis.extend([
        (
            "traffic",
            (waits.traffic.as_ref()).map(|_| basis(messages, Method::Exact)),
        ),
        ("matching", Some(basis(everything, Method::Exact))),
        ("mpi_time", Some(explained(Method::Exact))),
        ("wait_sites", Some(explained(Method::Exact))),
        (
            "wait_states",
            when(waits.wait_states.is_some(), Method::Exact),
        ),
        (
            "root_causes",
            when(waits.root_causes.is_some(), Method::Sampled),
        ),
        (
            "critical_path",
            when(waits.critical_path.is_some(), Method::Sampled),
        ),
        (
            "replay",
            when(report.efficiency.transfer.is_some(), Method::Exact),
        ),
        ("efficiency_over_time", efficiency.flatten()),
    ]);
}
