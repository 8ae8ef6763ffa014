//! Says how each section's figures were come by.

use std::collections::BTreeMap;

use kpx_records::{CallSource, Coverage, KernelSource};

use crate::files::File;
use crate::fold::AnalysisState;
use crate::memory::MemorySection;
use crate::probe_coverage;
use crate::profile::CounterTotal;
use crate::ranks::RankTotals;
use crate::report::{Basis, Method, Rank, Report, Source};
use crate::stats::mean;
use crate::window::Window;

pub const SAMPLED: Basis = Basis::new(Method::Sampled, 1.0);

/// The sections that rest on samples, on MPI's calls, and on the scheduler's events.
const PROFILE: [&str; 6] = [
    "call_tree",
    "functions",
    "loops",
    "lines",
    "openmp",
    "file_io",
];
const OF_CALLS: [&str; 9] = [
    "calls",
    "call_sites",
    "traffic",
    "matching",
    "mpi_time",
    "wait_sites",
    "wait_states",
    "replay",
    "characterization",
];
const OF_SCHEDULER: [&str; 3] = ["locks", "blocked", "scheduler"];

pub fn add_sources(report: &mut Report, analysis: &AnalysisState) {
    let kernel = analysis
        .hosts
        .iter()
        .map(|it| it.header.kernel_source())
        .max()
        .unwrap_or_default();
    let (of_threads, of_samples) = match kernel {
        KernelSource::Probes => (Source::Probes, Source::Samples),
        KernelSource::PerfEvents => (Source::PerfEvents, Source::Samples),
        KernelSource::Totals => (Source::KernelTotals, Source::KernelTotals),
    };
    if kernel == KernelSource::Totals {
        report.call_tree.clear();
    }
    let of_calls = report.call_source().unwrap_or(of_threads);
    for (name, entry) in &mut report.basis {
        let Some(basis) = entry else { continue };
        basis.source = match basis.method {
            _ if OF_CALLS.contains(name) => of_calls,
            _ if OF_SCHEDULER.contains(name) => of_threads,
            Method::Sampled => of_samples,
            _ if ["network", "counts", "allocations", "files"].contains(name) => Source::Probes,
            _ => of_calls,
        };
        // Without probes, the causes of waits are only looked at now and then.
        if basis.source == Source::Samples
            || kernel != KernelSource::Probes && ["locks", "blocked"].contains(name)
            || basis.source == Source::KernelTotals
            || analysis.is_watched()
        {
            *basis = Basis {
                source: basis.source,
                ..if basis.method == Method::Sampled {
                    *basis
                } else {
                    SAMPLED
                }
            };
        }
        let needs_samples = PROFILE.contains(name) || ["locks", "blocked"].contains(name);
        if kernel == KernelSource::Totals && needs_samples
            || kernel != KernelSource::Probes && *name == "network"
        {
            *entry = None;
        }
    }
}

pub fn basis(
    analysis: &AnalysisState,
    totals: &[RankTotals],
    ranks: &[Rank],
    counted: &[CounterTotal],
    window: Window,
) -> BTreeMap<&'static str, Option<Basis>> {
    let probed_share = |is_shed: fn(&Coverage) -> bool| {
        probe_coverage::probed_share(&analysis.coverage, window, is_shed)
    };
    let estimated = window.share(mean(
        totals
            .iter()
            .flat_map(|rank| rank.working_threads())
            .map(|thread| thread.estimated_mpi_s(&analysis.catalog)),
    ));
    let all_exact = ranks
        .iter()
        .flat_map(|rank| rank.calls.values())
        .all(|call| call.exact)
        && totals.iter().all(|rank| !rank.process.has_lost_calls());
    let exact = Basis::new(Method::Exact, 1.0);
    // Only a call that was under way at the attach is estimated while all the calls are exact.
    let has_teams = totals
        .iter()
        .any(|rank| !rank.team.is_empty() || !rank.process.forks.is_empty());
    let scheduler_was_shed = analysis.coverage.iter().any(|change| change.shed_scheduler);
    let time = if all_exact && estimated < 0.5 && !has_teams && !scheduler_was_shed {
        Basis {
            coverage: 1.0 - estimated,
            ..exact
        }
    } else {
        SAMPLED
    };
    let windows = |coverage| Basis::new(Method::Windows, coverage);
    let is_counted =
        |rank: &RankTotals| rank.process.is_recorded() && !rank.process.has_lost_calls();
    let calls = if all_exact
        && !totals
            .iter()
            .any(|it| it.process.record.call_source() == CallSource::Samples)
    {
        exact
    } else if totals.iter().all(is_counted) {
        SAMPLED
    } else {
        windows(probed_share(|change| !change.shed_calls.is_empty()))
    };
    let counts = if counted.iter().all(|counter| counter.exact) {
        exact
    } else {
        windows(probed_share(|change| !change.shed_counters.is_empty()))
    };
    let unless_shed = |is_shed: fn(&Coverage) -> bool| {
        if analysis.coverage.iter().any(is_shed) {
            windows(probed_share(is_shed))
        } else {
            exact
        }
    };
    let switches = unless_shed(|change| change.shed_scheduler);
    let sections = [
        ("locks", switches),
        ("blocked", switches),
        ("scheduler", switches),
        ("network", unless_shed(|change| change.shed_network)),
        ("efficiency", time),
        ("ranks", time),
        ("findings", time),
        ("calls", calls),
        ("call_sites", calls),
        ("counts", counts),
    ];
    let profile = PROFILE.map(|name| (name, SAMPLED));
    sections
        .into_iter()
        .chain(profile)
        .map(|(name, basis)| (name, Some(basis)))
        .collect()
}

pub fn of_files_and_computation(report: &Report) -> [(&'static str, Option<Basis>); 2] {
    let of_files = |files: &Vec<File>| match files.iter().all(|it| it.exact) {
        true => Basis::new(Method::Exact, 1.0),
        false => SAMPLED,
    };
    [
        ("files", report.files.as_ref().map(of_files)),
        ("computation", report.computation.as_ref().map(|_| SAMPLED)),
    ]
}

pub fn of_memory(section: Option<&MemorySection>) -> [(&'static str, Option<Basis>); 2] {
    let allocations = section.filter(|it| !it.report.is_imported()).map(|it| {
        Basis::new(
            if it.missed_allocations {
                Method::Windows
            } else {
                Method::Exact
            },
            it.allocations_probed,
        )
    });
    [
        ("memory", section.map(|_| SAMPLED)),
        ("allocations", allocations),
    ]
}
