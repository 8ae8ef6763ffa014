//! What tracing cost the job.

use serde::Serialize;

use crate::fold::{AnalysisState, HostTotals};
use crate::ranks::{RankTotals, by_host};
use crate::thread_totals::{ThreadTotals, TimeCategory};
use crate::time::seconds;
use crate::window::Window;

/// Shares of the run time, except where named otherwise.
#[derive(Serialize)]
pub struct Overhead {
    pub estimated: f64,
    pub budget: Option<f64>,
    pub lost_events: u64,
    pub probes: f64,
    pub sampling: f64,
    pub scheduler: f64,
    pub collector: f64,
    pub collector_cpu_s: f64,
    pub startup_s: f64,
    pub call_cost_s: f64,
}

/// That of the host that pays most, for the hosts pay at the same time.
pub(crate) fn overhead(analysis: &AnalysisState, ranks: &[RankTotals], window: Window) -> Overhead {
    let of_host = |(host, places): (usize, Vec<usize>)| {
        host_overhead(
            &analysis.hosts[host],
            places.iter().map(|&it| &ranks[it]),
            window,
        )
    };
    let worst = by_host(ranks)
        .into_iter()
        .map(of_host)
        .max_by(|a, b| a.estimated.total_cmp(&b.estimated));
    Overhead {
        lost_events: ranks.iter().fold(0, |total, rank| {
            total.saturating_add(rank.process.lost_events)
        }),
        ..worst.unwrap_or_else(|| host_overhead(&analysis.hosts[0], [].iter(), window))
    }
}

/// The delay to the job: what the worst-hit thread paid itself, and the CPU time that the
/// collector took from any or held it for, since a rank that is held up holds up the others.
pub fn host_overhead<'a>(
    host: &HostTotals,
    ranks: impl Iterator<Item = &'a RankTotals<'a>> + Clone,
    window: Window,
) -> Overhead {
    let threads = || {
        ranks
            .clone()
            .flat_map(|rank| rank.threads.values().map(Box::as_ref))
    };
    let own_s = |thread: &ThreadTotals| {
        thread.tracing_s()
            - thread.category(TimeCategory::Collector)
            - thread.category(TimeCategory::Held)
    };
    // Threads that replace each other pay in turn.
    let workers = ranks.clone().flat_map(RankTotals::working_threads);
    let worst = threads()
        .chain(workers)
        .max_by(|a, b| own_s(a).total_cmp(&own_s(b)));
    // Threads that share a CPU also pay for each other.
    let cpus = host.cpus().max(1) as f64;
    let paid = |category| {
        window.share(
            worst.map_or(0.0, |thread| thread.category(category)).max(
                threads()
                    .map(|thread| thread.category(category))
                    .sum::<f64>()
                    / cpus,
            ),
        )
    };
    let (probes, sampling, scheduler) = (
        paid(TimeCategory::Probes),
        paid(TimeCategory::Sampling),
        paid(TimeCategory::Scheduler),
    );
    let collector = window.share(threads().fold(
        seconds(
            (host.progress.blind_collector_ns).saturating_sub(host.forgotten.blind_collector_ns),
        ),
        |total, thread| {
            total + thread.category(TimeCategory::Collector) + thread.category(TimeCategory::Held)
        },
    ));
    Overhead {
        estimated: probes + sampling + scheduler + collector,
        budget: host.header.budget,
        lost_events: 0,
        probes,
        sampling,
        scheduler,
        collector,
        collector_cpu_s: seconds(host.progress.collector_cpu_ns),
        startup_s: seconds(host.header.startup_ns),
        call_cost_s: seconds(host.header.call_cost_ns),
    }
}
