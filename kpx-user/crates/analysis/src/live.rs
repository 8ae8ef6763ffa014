//! The figures of the last interval alone, for a live view. Their JSON form is a public interface.

use kpx_records::Content;
use serde::Serialize;

use crate::basis::basis;
use crate::calls::{RankCalls, ShedCalls, by_name};
use crate::efficiency;
use crate::fold::AnalysisState;
use crate::overhead::overhead;

use crate::profile::{Function, profile};
use crate::rank_row::rank_row;
use crate::ranks::{RankSamples, RankTotals, ranks};
use crate::report::{Basis, CallTotals, Efficiency, Overhead, Rank, Report, SCHEMA, Times};
use crate::report_builder::build_report;
use crate::time::seconds;

/// Records come each second, but the first ones sooner.
const SLACK_NS: u64 = 500_000_000;

#[derive(Serialize)]
pub struct Snapshot {
    pub schema: u32,
    /// The interval's end, since the attach; and its length.
    pub at_s: f64,
    pub elapsed_s: f64,
    pub efficiency: Efficiency,
    pub basis: Option<Basis>,
    pub overhead: Overhead,
    /// The mean of the ranks' working threads.
    pub time_s: Times,
    /// Summed over the ranks, the costliest first.
    pub calls: Vec<NamedCall>,
    pub ranks: Vec<Rank>,
    pub warnings: Vec<String>,
    /// Only while `LiveAnalysis::wants_reports` is set.
    #[serde(skip)]
    pub report: Option<Report>,
    /// In the order of the ranks.
    #[serde(skip)]
    samples: Vec<RankSamples>,
}

#[derive(Serialize)]
pub struct NamedCall {
    pub call: String,
    #[serde(flatten)]
    pub totals: CallTotals,
}

pub struct LiveAnalysis {
    analysis: AnalysisState,
    interval_ns: u64,
    /// A report costs more than a snapshot, so it is made only while someone looks at it.
    pub wants_reports: bool,
}

impl LiveAnalysis {
    pub fn new(interval_ns: u64) -> Self {
        Self {
            analysis: AnalysisState::default(),
            interval_ns,
            wants_reports: false,
        }
    }

    /// Gives a snapshot when a record ends an interval.
    pub fn take(&mut self, record: Content) -> Option<Snapshot> {
        let is_progress = match &record {
            Content::Progress(_) => true,
            Content::Communicator(_) | Content::Membership(_) | Content::Birth(_) => return None,
            _ => false,
        };
        self.analysis.take(record);
        let is_due = is_progress && is_interval_over(&self.analysis, self.interval_ns);
        let snapshot = is_due.then(|| self.snapshot())?;
        self.analysis.forget_totals();
        Some(snapshot)
    }

    fn snapshot(&self) -> Snapshot {
        let analysis = &self.analysis;
        let (totals, window) = ranks(analysis);
        let shed = ShedCalls::of(&analysis.coverage, window);
        let names = totals.iter().map(|it| &*it.process.record.name).collect();
        let rank = |it| {
            let mut rank = rank_row(
                (&analysis.catalog, &analysis.coverage),
                it,
                &RankCalls::new(it, &shed, &analysis.catalog),
                &names,
            );
            drop_unused_calls(&mut rank);
            rank
        };
        let ranks: Vec<Rank> = totals.iter().map(rank).collect();
        let named = |(call, totals): (&str, _)| NamedCall {
            call: call.to_owned(),
            totals,
        };
        Snapshot {
            schema: SCHEMA,
            at_s: seconds(window.to_ns.saturating_sub(analysis.header.start_ns)),
            elapsed_s: window.seconds(),
            efficiency: efficiency::of_ranks(&totals, &analysis.catalog, window.seconds()),
            basis: basis(analysis, &totals, &ranks, &[], window)["efficiency"],
            overhead: overhead(analysis, &totals, window),
            time_s: Rank::mean_times(&ranks),
            calls: by_name(&ranks).into_iter().map(named).collect(),
            warnings: analysis.warnings.iter().cloned().collect(),
            report: self.wants_reports.then(|| self.report()),
            samples: totals.iter().map(RankTotals::samples).collect(),
            ranks,
        }
    }

    /// The interval's report, without what the interval's totals cannot tell.
    fn report(&self) -> Report {
        let mut report = build_report(&self.analysis);
        // The trace goes on, so it is not torn.
        report.complete = true;
        report.warnings = self.analysis.warnings.iter().cloned().collect();
        // These need single calls.
        (report.waits, report.characterization) = Default::default();
        (report.efficiency.serialization, report.efficiency.transfer) = (None, None);
        // These count from the attach.
        report.network.connections = None;
        for rank in &mut report.ranks {
            (rank.scheduler.minor_faults, rank.scheduler.major_faults) = (None, None);
            let files = &mut rank.file_io;
            (files.bytes_read, files.storage_bytes_read) = (None, None);
            (files.bytes_written, files.storage_bytes_written) = (None, None);
            drop_unused_calls(rank);
        }
        report.call_sites.retain(|it| is_used(&it.totals));
        report
    }

    /// One rank's, which is too costly to work out for all of them each second.
    pub fn functions(&self, snapshot: &Snapshot, place: usize) -> Vec<Function> {
        let samples = snapshot.samples.get(place..=place).unwrap_or_default();
        profile(&self.analysis.catalog, samples, &[]).functions
    }
}

pub(crate) fn is_interval_over(analysis: &AnalysisState, interval_ns: u64) -> bool {
    let (start_ns, progress) = (analysis.header.start_ns, analysis.progress);
    let since_ns = analysis.forgotten_ns.max(start_ns);
    progress.time_ns + SLACK_NS >= since_ns.saturating_add(interval_ns)
        || progress.finished && since_ns == start_ns
}

fn is_used(totals: &CallTotals) -> bool {
    totals.count > 0 || totals.time_s > 0.0
}

fn drop_unused_calls(rank: &mut Rank) {
    rank.calls.retain(|_, it| is_used(it));
    rank.call_sites.retain(|it| is_used(&it.totals));
}

#[cfg(test)]
mod tests {
    use kpx_records::{Header, Progress};

    use super::*;

    #[test]
    fn makes_a_report_only_while_one_is_wanted() {
        let mut live = LiveAnalysis::new(1_000_000_000);
        live.take(Content::Header(Header::default()));
        for (second, is_wanted) in (1..).zip([false, true, false]) {
            live.wants_reports = is_wanted;
            let snapshot = live.take(Content::Progress(Progress {
                time_ns: second * 1_000_000_000,
                ..Progress::default()
            }));
            let report = snapshot.unwrap().report;
            assert_eq!(report.map(|it| it.complete), is_wanted.then_some(true));
        }
    }
}
