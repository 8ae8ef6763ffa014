//! What detectors read: the whole report but for its findings, and the totals behind it.

use std::collections::{BTreeMap, BTreeSet};

use super::file_time::{FileLoss, file_losses};
use super::load::Load;
use crate::catalog::Catalog;
use crate::files::FileGroups;
use crate::openmp::{OpenMp, Region};
use crate::ranks::{RankSamples, RankTotals};
use crate::report::{CallSite, Rank, Report};
use crate::stats::{max, total};
use crate::thread_totals::ThreadTotals;
use crate::wait_report::{MpiLosses, SiteLosses};
use crate::window::Window;

pub struct FindingInputs<'a> {
    pub report: &'a Report,
    /// In the order of the report's.
    pub ranks: Vec<RankInputs<'a>>,
    pub mpi: &'a MpiLosses,
    pub catalog: &'a Catalog,
    pub file_groups: &'a FileGroups,
    pub file_losses: Vec<FileLoss>,
    pub window_s: f64,
}

pub struct RankInputs<'a> {
    pub row: &'a Rank,
    pub totals: &'a RankTotals<'a>,
    pub samples: &'a RankSamples,
    pub load: Load<'a>,
    site_losses: &'a [SiteLosses],
}

impl<'a> FindingInputs<'a> {
    /// `totals` and `samples` are in the order of the report's ranks.
    pub fn new(
        report: &'a Report,
        totals: &'a [RankTotals],
        samples: &'a [RankSamples],
        mpi: &'a MpiLosses,
        (catalog, file_groups): (&'a Catalog, &'a FileGroups),
        window: Window,
    ) -> Self {
        let mut loads = Vec::from_iter(totals.iter().map(|it| Load::new(it, catalog)));
        Load::discount_peer_waits(&mut loads);
        let file_losses = file_losses(catalog, totals, &mut loads, window.seconds());
        let rank = |(place, (row, load)): (usize, (&'a Rank, Load<'a>))| RankInputs {
            row,
            totals: &totals[place],
            samples: &samples[place],
            load,
            site_losses: &mpi.sites[place],
        };
        Self {
            report,
            ranks: report
                .ranks
                .iter()
                .zip(loads)
                .enumerate()
                .map(rank)
                .collect(),
            mpi,
            catalog,
            file_groups,
            file_losses,
            window_s: window.seconds(),
        }
    }

    /// The ranks in which a figure reaches `least`; `None` if it does in none.
    pub fn ranks_reaching(
        &self,
        least: f64,
        figure: impl Fn(&RankInputs) -> f64,
    ) -> Option<AffectedRanks<'_>> {
        let all = self.ranks.iter().map(|rank| (rank, figure(rank)));
        let affected: Vec<_> = all.filter(|it| it.1 >= least).collect();
        let &(worst, most) = affected.iter().min_by(|a, b| b.1.total_cmp(&a.1))?;
        let mut numbers: Vec<u32> = affected.iter().map(|it| it.0.row.rank).collect();
        numbers.sort_unstable();
        Some(AffectedRanks {
            numbers,
            worst,
            most,
        })
    }

    /// The ranks in which a figure is at least half the largest; `None` if it is 0 in all.
    pub fn worst_ranks(&self, figure: impl Fn(&RankInputs) -> f64) -> Option<AffectedRanks<'_>> {
        let most = max(self.ranks.iter().map(&figure));
        self.ranks_reaching(most / 2.0, figure)
            .filter(|_| most > 0.0)
    }

    /// The most of any rank.
    pub fn most(&self, figure: impl Fn(&Load<'a>) -> f64) -> f64 {
        max(self.ranks.iter().map(|it| figure(&it.load)))
    }

    pub fn has_cpus_for_more_ranks(&self) -> bool {
        let mut by_host = BTreeMap::<usize, usize>::new();
        self.ranks.iter().all(|rank| {
            let ranks = by_host.entry(rank.totals.process.host).or_default();
            *ranks += 1;
            *ranks < rank.totals.host.cpus()
        })
    }

    pub fn regions(&self) -> impl Iterator<Item = (&OpenMp, &Region)> {
        let openmp = self.report.openmp.iter();
        openmp.flat_map(|openmp| openmp.regions.iter().map(move |it| (openmp, it)))
    }

    /// One kind of loss in the rank that spends the least time in MPI; `None` if it makes no call.
    pub fn loss_of_busiest(&self, part_s: fn(&SiteLosses) -> f64) -> Option<BusiestRankLoss<'_>> {
        let rank = self.mpi.busiest_rank?;
        let sites = || {
            let busiest = self.ranks.iter().filter(|it| it.row.rank == rank);
            busiest
                .flat_map(RankInputs::call_sites)
                .map(|(site, losses)| (site, part_s(losses)))
        };
        Some(BusiestRankLoss {
            rank,
            time_s: total(sites().map(|it| it.1)),
            costliest: sites().max_by(|a, b| a.1.total_cmp(&b.1))?.0,
        })
    }
}

pub struct BusiestRankLoss<'a> {
    pub rank: u32,
    pub time_s: f64,
    pub costliest: &'a CallSite,
}

pub struct AffectedRanks<'a> {
    pub numbers: Vec<u32>,
    pub worst: &'a RankInputs<'a>,
    /// The worst one's figure.
    pub most: f64,
}

impl RankInputs<'_> {
    /// The figure of its worst-hit working thread.
    pub fn worst_thread(&self, figure: impl Fn(&ThreadTotals) -> f64) -> f64 {
        max(self.totals.working_threads().map(figure))
    }

    pub fn call_sites(&self) -> impl Iterator<Item = (&CallSite, &SiteLosses)> {
        self.row.call_sites.iter().zip(self.site_losses)
    }
}

pub fn distinct(ranks: impl Iterator<Item = u32>) -> Vec<u32> {
    Vec::from_iter(BTreeSet::from_iter(ranks))
}
