//! What tracing cost the job.

use super::fold::Analysis;
use super::ranks::{RankTotals, Window};
use super::report::Overhead;
use super::time::{Part, ThreadTotals, seconds};

impl Analysis {
    /// The delay to the job: what the worst-hit thread paid itself, and the CPU time that the
    /// collector took from any, since a rank that is held up holds up the others.
    pub(super) fn overhead(&self, ranks: &[RankTotals], window: Window) -> Overhead {
        let threads = || ranks.iter().flat_map(|rank| rank.threads.values());
        let own_s = |thread: &ThreadTotals| thread.tracing_s() - thread.part(Part::Collector);
        let worst = threads().max_by(|a, b| own_s(a).total_cmp(&own_s(b)));
        // Threads that share a CPU also pay for each other.
        let cpus = self
            .header
            .host
            .as_ref()
            .map_or(1, |host| host.cpus.len().max(1)) as f64;
        let paid = |part| {
            window.share(
                worst
                    .map_or(0.0, |thread| thread.part(part))
                    .max(threads().map(|thread| thread.part(part)).sum::<f64>() / cpus),
            )
        };
        let (probes, sampling, scheduler) = (
            paid(Part::Probes),
            paid(Part::Sampling),
            paid(Part::Scheduler),
        );
        let collector = window.share(threads().fold(
            seconds(self.progress.blind_collector_ns),
            |total, thread| total + thread.part(Part::Collector),
        ));
        Overhead {
            estimated: probes + sampling + scheduler + collector,
            budget: self.header.budget,
            lost_events: ranks.iter().fold(0, |total, rank| {
                total.saturating_add(rank.process.lost_events)
            }),
            probes,
            sampling,
            scheduler,
            collector,
            collector_cpu_s: seconds(self.progress.collector_cpu_ns),
            startup_s: seconds(self.header.startup_ns),
            call_cost_s: seconds(self.header.call_cost_ns),
        }
    }
}
