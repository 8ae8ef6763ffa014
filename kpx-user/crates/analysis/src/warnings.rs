//! What the reader of a report has to know about the trace, and about what counts as a rank.

use std::collections::BTreeSet;

use kpx_records::mark::Kind;
use kpx_records::{CallSource, KernelSource, Launcher, wording};

use crate::fold::AnalysisState;
use crate::hosts;
use crate::overhead::Overhead;
use crate::ranks::RankTotals;
use crate::report::{Report, Source};
use crate::time::seconds;

pub fn of_recording(
    analysis: &AnalysisState,
    overhead: &Overhead,
    ranks: &[RankTotals],
) -> Vec<String> {
    let mut warnings = hosts::host_warnings(analysis);
    warnings.extend(lack_of_rights(analysis, ranks).filter(|_| !analysis.is_watched()));
    warnings.extend(analysis.warnings.iter().cloned());
    if overhead.lost_events > 0 {
        let lost = wording::count(overhead.lost_events);
        let remedy = if overhead.budget.is_none() {
            "trace without --exact, or "
        } else {
            ""
        };
        let effect = match ranks.iter().all(|it| it.process.is_recorded()) {
            true => "waits are known only for a part of the run, though counts and bytes are whole",
            false => "the counts of the ranks that they belong to are lower bounds",
        };
        warnings.push(format!(
            "{lost} events were lost, so {effect}; {remedy}leave a core free"
        ));
    }
    if analysis.progress.call_gap.is_some() {
        let dropped = &analysis.waits.coverage.dropped;
        let share = 1.0 - dropped.share_seen(analysis.header.start_ns, analysis.progress.time_ns);
        warnings.push(format!("the recording lacks single calls for {} of the trace, for a slow disk or link, or --max-size; the totals cover the whole run", wording::percent(share)));
    } else if let Some(until_ns) = analysis.progress.calls_until_ns {
        let kept = wording::seconds(seconds(until_ns.saturating_sub(analysis.header.start_ns)));
        warnings.push(format!("the recording holds single calls for the first {kept} only, for --max-size, --summary, or a slow disk or link; the totals cover the whole run"));
    }
    if let Some(from_ns) = analysis.coverage_folded_ns {
        let kept = wording::seconds(seconds(from_ns.saturating_sub(analysis.header.start_ns)));
        warnings.push(format!("the probes changed too often to list; what was shed at any time after the first {kept} counts as shed from then on, so the probed shares are lower bounds"));
    }
    if analysis.processes.values().any(|it| it.dropped_connections) {
        warnings.push("a process made too many TCP connections to list, so only its busiest are counted, and its bytes of file I/O are unknown".to_owned());
    }
    warnings
}

/// What a tracer without root could not see, and how to get it.
fn lack_of_rights(analysis: &AnalysisState, ranks: &[RankTotals]) -> Option<String> {
    let kernel = analysis
        .hosts
        .iter()
        .map(|it| it.header.kernel_source())
        .max()?;
    let lacks_calls = ranks
        .iter()
        .any(|it| it.process.record.call_source() == CallSource::Samples);
    let recorder = "start the job under `eval \"$(kpx-trace env)\"`";
    Some(match (kernel, lacks_calls) {
  (KernelSource::Probes, _) => return None,
  (KernelSource::PerfEvents, false) => "without root, kpx did not see TCP, system calls, or who preempted or woke a thread; sudo adds those".to_owned(),
  (KernelSource::PerfEvents, true) => format!("without root or the recorder, MPI was only sampled: there are no counts, bytes or single calls; {recorder}, or use sudo"),
  (KernelSource::Totals, false) => "perf events are forbidden here, so there is no profile, and only MPI calls and time on a CPU are known; have kernel.perf_event_paranoid set to 2, or use sudo".to_owned(),
  (KernelSource::Totals, true) => format!("perf events are forbidden here and the job has no recorder, so only time on a CPU is known, and MPI counts as computing; {recorder}, or use sudo"),
 })
}

/// `totals` are in the order of the report's ranks.
pub fn of_ranks(report: &Report, totals: &[RankTotals]) -> impl Iterator<Item = String> + use<> {
    [
        numbers(totals),
        forked_workers(report, totals).filter(|_| report.job.watched.is_none()),
        steps(report, totals),
        no_calls(report, totals),
    ]
    .into_iter()
    .flatten()
}

fn numbers(ranks: &[RankTotals]) -> Option<String> {
    let spawned = ranks.iter().filter(|it| it.world > 0).count();
    if BTreeSet::from_iter(ranks.iter().map(|it| (it.world, it.number))).len() < ranks.len() {
        let cure = if ranks[0].host.header.job.is_some() {
            ""
        } else {
            "; trace one at a time"
        };
        Some(format!(
            "some ranks share a number, so the trace holds more than one MPI job{cure}"
        ))
    } else {
        (spawned > 0).then(|| format!("{spawned} of the ranks were spawned, and have numbers of their own; only the tables of ranks and messages tell them apart, as WORLD:RANK"))
    }
}

/// Of a watched job. A restart of the service gives a process another record, but not another pid.
fn steps(report: &Report, ranks: &[RankTotals]) -> Option<String> {
    report.job.watched.as_ref()?;
    if ranks.is_empty() || !report.is_long_enough() {
        return Some("the job, or each of its steps, was too short to sample; `kpx-trace -- COMMAND` traces a run from its start".to_owned());
    }
    let steps = |rank: &RankTotals| {
        let with_mpi = rank.processes.iter().filter(|it| it.record.mpi.is_some());
        BTreeSet::from_iter(with_mpi.map(|it| it.record.pid)).len()
    };
    let most = ranks
        .iter()
        .filter(|it| it.is_chain)
        .map(steps)
        .max()
        .filter(|&it| it > 1)?;
    Some(format!(
        "the job ran {} MPI programs in turn, and each rank here is the sum of those with its number; other work between them counts as lost",
        wording::count(most as u64)
    ))
}

/// The user named one process, and gets a report on others.
fn forked_workers(report: &Report, ranks: &[RankTotals]) -> Option<String> {
    let is_forked = |rank: &&RankTotals| {
        let (process, header) = (&rank.process, &rank.host.header);
        let is_late =
            |it: &crate::fold::Segment| it.from_ns > header.start_ns + header.sample_period_ns;
        !header.launched
            && process.record.launcher_rank.is_none()
            && process.record.mpi.is_none()
            && !process.record.requested
            && process.segments.first().is_some_and(is_late)
    };
    let forked = ranks.iter().filter(is_forked).count();
    (forked > 0 && forked == report.ranks.len())
        .then(|| "the ranks are children that were forked after the attach, as the process that was named hardly works".to_owned())
}

fn no_calls(report: &Report, ranks: &[RankTotals]) -> Option<String> {
    let is_seen = |rank: &crate::report::Rank| rank.calls.values().any(|it| it.count > 0);
    (!report.ranks.iter().any(is_seen) && report.call_source() != Some(Source::Samples))
        .then_some(())?;
    let Some(library) = report.ranks.iter().find_map(|it| it.mpi.as_deref()) else {
        let launch = ranks.iter().find_map(|it| it.process.record.launch)?;
        return matches!(launch.launcher(), Launcher::OpenMpi | Launcher::Hydra).then(|| {
            "mpirun started the job, but no rank has an MPI library; one that is linked statically is found only by its symbols, so do not strip it".to_owned()
        });
    };
    let has_mark = |kind| ranks.iter().any(|it| it.process.marks.contains_key(&kind));
    let in_mpi_s = report
        .ranks
        .iter()
        .map(|it| it.time_s.mpi)
        .fold(0.0, f64::max);
    let lacks_init = ranks.iter().all(RankTotals::is_whole) && !has_mark(Kind::InitEntry);
    let why = if lacks_init && in_mpi_s > 0.0 {
        "samples found it inside MPI, but no probe saw it get there"
    } else if in_mpi_s > report.elapsed_s / 2.0 {
        "some ranks were inside MPI for most of the trace; if the job hangs, `kpx-trace stuck` says where"
    } else if has_mark(Kind::InitReturn) && has_mark(Kind::FinalizeEntry) {
        "it made none between MPI_Init and MPI_Finalize, apart from queries such as MPI_Comm_rank"
    } else if lacks_init {
        "it never called MPI_Init"
    } else {
        "no probe saw one begin; trace it for longer, or launch it with kpx-trace"
    };
    Some(format!(
        "the job has loaded {}, but shows no call: {why}",
        wording::plain(library)
    ))
}
