//! Puts the analyses together into the report.

#[cfg(test)]
mod tests;

use kpx_records::parallel;

use crate::calls::{RankCalls, ShedCalls, call_sites};
use crate::efficiency::{self, split_hybrid};
use crate::files::{self, FileGroups};
use crate::findings::{self, FindingInputs, Findings};
use crate::fold::AnalysisState;
use crate::job::Job;
use crate::overhead::overhead;
use crate::profile::{CounterTotal, add_instructions, call_tree, profile};
use crate::rank_row::rank_row;
use crate::ranks::{RankSamples, RankTotals, left_out_warning, ranks};
use crate::report::{Finding, Rank, Report, SCHEMA, SampleCounts, ShedCall, Source, Times};
use crate::stages::Stages;
use crate::time::seconds;
use crate::unnamed_code;
use crate::verdict::verdict;
use crate::warnings;
use crate::window::Window;
use crate::{
    basis, computation, hosts, locks, memory, network, openmp, probe_coverage, wait_report,
};

/// Deeper than any stack that the collector records.
const DEEPEST_STACK: usize = 4096;
/// A gap leaves an instant in which no call was probed, which is no shedding.
const ALL_BUT_GAPS: f64 = 1.0 - 1e-6;

pub fn build_report(analysis: &AnalysisState) -> Report {
    let (totals, window) = ranks(analysis);
    let (catalog, coverage) = (&analysis.catalog, &analysis.coverage[..]);
    let shed_calls = ShedCalls::of(coverage, window);
    let calls: Vec<RankCalls> = totals
        .iter()
        .map(|rank| RankCalls::new(rank, &shed_calls, catalog))
        .collect();
    let names = totals
        .iter()
        .map(|it| it.process.record.name.as_str())
        .collect();
    let ranks: Vec<Rank> = parallel::map(totals.len(), |place| {
        rank_row((catalog, coverage), &totals[place], &calls[place], &names)
    });
    let counted = counted(analysis, &totals, window);

    let ((samples, profile), (call_sites, call_tree)) = parallel::join(
        || {
            let samples: Vec<RankSamples> = totals.iter().map(RankTotals::samples).collect();
            let profile = profile(catalog, &samples, &counted);
            (samples, profile)
        },
        || (call_sites(&calls, catalog), call_tree(catalog, &totals)),
    );

    let mut efficiency = efficiency::of_ranks(&totals, catalog, window.seconds());
    let openmp = openmp::openmp(analysis, &totals, window);
    if openmp.is_some() && !totals.iter().any(RankTotals::has_peer_waits) {
        let main_threads: Vec<Times> = ranks.iter().map(|rank| rank.time_s).collect();
        split_hybrid(&mut efficiency, &main_threads, window.seconds());
    }
    let (locks, network) = (
        locks::locks(&totals, catalog, window),
        network::network(&totals, &analysis.coverage),
    );

    let overhead = overhead(analysis, &totals, window);
    let mut report = Report {
        schema: SCHEMA,
        program: ranks
            .first()
            .map(|rank| rank.name.clone())
            .unwrap_or_default(),
        elapsed_s: window.seconds(),
        start_unix_s: start_unix_s(analysis, window),
        complete: analysis.is_complete(),
        whole_run: !totals.is_empty()
            && totals.iter().all(RankTotals::is_whole)
            && analysis.selection.keeps_all(),
        span: analysis.selection.span(),
        gaps: analysis.selection.gaps.summary(),
        pauses: analysis.selection.pauses(),
        warnings: warnings::of_recording(analysis, &overhead, &totals),
        hosts: hosts::host_rows(
            analysis,
            &totals,
            &Vec::from_iter(ranks.iter().map(|it| it.working_time_s)),
            window,
        ),
        clock_error_s: seconds(analysis.clock_error_ns()),
        basis: basis::basis(analysis, &totals, &ranks, &counted, window),
        overhead,
        job: Job::new(analysis, &totals),
        efficiency,
        verdict: None,
        stages: Stages::find(analysis, &totals, window, efficiency),
        findings: Vec::new(),
        openmp,
        locks,
        blocked: locks::blocked(&totals, catalog),
        files: None,
        computation: None,
        network,
        shed: shed(analysis, shed_calls.unprobed, &ranks, window),
        samples: sample_counts(analysis, &totals),
        unnamed_code: unnamed_code::objects(catalog, &samples),
        call_tree,
        profile,
        ranks,
        call_sites,
        characterization: None,
        waits: Default::default(),
        memory: None,
    };
    let mpi_losses = wait_report::add_to(&mut report, analysis, &totals, window);
    add_memory(&mut report, analysis, &totals, window);
    let file_groups = files::groups(catalog, &totals);
    add_files_and_computation(&mut report, analysis, &totals, &file_groups);
    let inputs = FindingInputs::new(
        &report,
        &totals,
        &samples,
        &mpi_losses,
        (catalog, &file_groups),
        window,
    );
    let findings = findings::find(&inputs);
    conclude(&mut report, findings, analysis, &totals);
    report
}

fn add_files_and_computation(
    report: &mut Report,
    analysis: &AnalysisState,
    ranks: &[RankTotals],
    groups: &FileGroups,
) {
    let (catalog, sees_files) = (
        &analysis.catalog,
        analysis.hosts.iter().any(|it| it.header.sees_files),
    );
    report.files = sees_files.then(|| files::files(catalog, groups, ranks));
    let computing = computation::computing(catalog, ranks);
    report.computation = computation::computation(catalog, ranks, &computing);
    if report.computation.is_some() {
        add_instructions(&mut report.profile.loops, catalog, &computing);
    }
    report.basis.extend(basis::of_files_and_computation(report));
}

fn conclude(
    report: &mut Report,
    findings: Findings,
    analysis: &AnalysisState,
    ranks: &[RankTotals],
) {
    if findings.is_sampled {
        report.basis.insert("findings", Some(basis::SAMPLED));
    }
    basis::add_sources(report, analysis);
    report.warnings.extend(warnings::of_ranks(report, ranks));
    report.warnings.extend(left_out_warning(analysis, ranks));
    report.warnings.extend(findings.warnings);
    (report.warnings).extend(unnamed_code::advice(&report.unnamed_code));
    report.findings = findings.list;
    report.verdict = verdict(report);
    (report.findings.iter_mut()).for_each(|it| place_in_stage(it, &report.stages));
}

/// By the first host's clock. Gaps and pauses stop the report's clock, so that it tells no time of day.
fn start_unix_s(analysis: &AnalysisState, window: Window) -> Option<f64> {
    let header = &analysis.hosts.first()?.header;
    let is_known = header.start_unix_ns != 0 && analysis.selection.is_unbroken();
    is_known.then(|| {
        seconds(header.start_unix_ns) + (seconds(window.from_ns) - seconds(header.start_ns))
    })
}

fn place_in_stage(finding: &mut Finding, stages: &Stages) {
    let (stage, sentence) = stages.place(finding.kind.key, &finding.ranks, finding.cost_s);
    finding.stage = stage;
    finding.message.extend(sentence.map(|it| format!(" {it}")));
}

fn add_memory(report: &mut Report, analysis: &AnalysisState, ranks: &[RankTotals], window: Window) {
    let section = memory::section(analysis, ranks, window);
    // An import has memory samples and nothing else.
    if let Some(import) = section.as_ref().filter(|it| it.report.is_imported()) {
        report.basis.values_mut().for_each(|basis| *basis = None);
        report.elapsed_s = seconds(
            analysis
                .progress
                .time_ns
                .saturating_sub(analysis.header.start_ns),
        );
        if let Some(process) = import
            .busiest_process
            .and_then(|id| analysis.processes.get(&id))
        {
            report.program.clone_from(&process.record.name);
        }
    }
    report.basis.extend(basis::of_memory(section.as_ref()));
    report.memory = section.map(|it| it.report);
}

fn sample_counts(analysis: &AnalysisState, ranks: &[RankTotals]) -> SampleCounts {
    let (mut all, mut cut_short) = (0.0, 0.0);
    for (&leaf, count) in ranks
        .iter()
        .flat_map(|rank| rank.threads.values())
        .flat_map(|thread| &thread.samples)
    {
        let stack = std::iter::successors(analysis.catalog.frame(leaf), |frame| {
            analysis.catalog.frame(frame.caller)
        });
        all += count.outside + count.inside;
        if stack
            .take(DEEPEST_STACK)
            .last()
            .is_none_or(|root| root.cut_short)
        {
            cut_short += count.outside + count.inside;
        }
    }
    SampleCounts {
        count: all.round() as u64,
        cut_short: cut_short.round() as u64,
        period_s: seconds(analysis.header.sample_period_ns),
    }
}

fn counted(analysis: &AnalysisState, ranks: &[RankTotals], window: Window) -> Vec<CounterTotal> {
    let whole_run = Window {
        from_ns: 0,
        to_ns: u64::MAX,
    };
    let shed = probe_coverage::ever_shed(
        &analysis.coverage,
        if analysis.header.launched {
            whole_run
        } else {
            window
        },
        |change| &change.shed_counters,
    );
    let lossless = ranks.iter().all(|rank| rank.process.lost_events == 0);
    let count = |id| {
        ranks
            .iter()
            .filter_map(|rank| rank.process.hits.get(id))
            .fold(0, |total: u64, &hits| total.saturating_add(hits))
    };
    analysis
        .counters
        .iter()
        .map(|counter| CounterTotal {
            counter: counter.clone(),
            count: count(&counter.id),
            exact: lossless && !shed.contains(&counter.id),
        })
        .collect()
}

/// A call that no rank made can have been shed with its group.
fn shed(
    analysis: &AnalysisState,
    calls: impl IntoIterator<Item = u32>,
    ranks: &[Rank],
    window: Window,
) -> Vec<ShedCall> {
    let calls = calls
        .into_iter()
        .map(|call| shed_call(analysis, call, window));
    calls
        .filter(|it| {
            ranks.iter().any(|rank| {
                rank.call_source != Some(Source::Samples) && rank.calls.get(&it.call).is_some()
            })
        })
        .filter(|it| analysis.selection.gaps.summary().is_none() || it.share < ALL_BUT_GAPS)
        .collect()
}

fn shed_call(analysis: &AnalysisState, call: u32, window: Window) -> ShedCall {
    let probed = probe_coverage::probed_spans(&analysis.coverage, window, |change| {
        change.shed_calls.contains(&call)
    });
    ShedCall {
        call: analysis.catalog.call_name(call).to_owned(),
        share: probe_coverage::share(&probed, window),
        probed,
    }
}
