//! Makes a candidate of a kind of sample, for the time that passes for work and need not be.

use kpx_records::site::Site;
use kpx_records::wording::seconds;

use super::candidate::{Candidate, Description};
use super::claims::Cost;
use super::inputs::{FindingInputs, RankInputs};
use super::load::Load;
use super::phrases::ranks_spend;
use crate::openmp::hottest_site;
use crate::report::FindingKind;
use crate::stats::total;

/// Fewer could be chance.
const FEWEST_SAMPLES: f64 = 20.0;

pub struct SlowCode<'a> {
    pub ranks: Vec<u32>,
    pub worst: &'a RankInputs<'a>,
    /// The worst one's seconds, by leaf.
    pub stacks: Vec<(u32, f64)>,
    /// What the run would save without them.
    pub cost_s: f64,
}

impl<'a> SlowCode<'a> {
    /// `samples` gives a rank's counts by leaf. `None` if they cost less than a share of the window.
    pub fn find(
        inputs: &'a FindingInputs,
        least_share: f64,
        samples: impl Fn(&RankInputs) -> Vec<(u32, f64)>,
    ) -> Option<Self> {
        let time_s = |rank: &RankInputs| {
            total(samples(rank).iter().map(|it| it.1)) * rank.totals.host.sample_period_s()
        };
        let cost_s = Load::saving_s(inputs.ranks.iter().map(|it| (&it.load, time_s(it))));
        (cost_s >= least_share * inputs.window_s).then_some(())?;
        let affected = inputs.worst_ranks(time_s)?;
        let (counts, period_s) = (
            samples(affected.worst),
            affected.worst.totals.host.sample_period_s(),
        );
        (total(counts.iter().map(|it| it.1)) >= FEWEST_SAMPLES).then(|| Self {
            ranks: affected.numbers,
            worst: affected.worst,
            stacks: counts
                .into_iter()
                .map(|(leaf, count)| (leaf, count * period_s))
                .collect(),
            cost_s,
        })
    }

    pub fn site(&self, inputs: &FindingInputs) -> Option<Site> {
        hottest_site(inputs.catalog, self.stacks.iter().copied())
    }

    /// `Rank 0 spends ~1.2 s`.
    pub fn ranks_spend(&self) -> String {
        let most = if self.ranks.len() > 1 { "up to " } else { "" };
        let time = seconds(total(self.stacks.iter().map(|it| it.1)));
        format!("{} {most}~{time}", ranks_spend(&self.ranks))
    }

    /// The cure saves `share` of the time.
    pub fn candidate(
        self,
        kind: FindingKind,
        share: f64,
        describe: impl FnOnce(&Self) -> Description + 'a,
    ) -> Candidate<'a> {
        let cost = Cost::measured(share * self.cost_s);
        let describe = move || Description {
            ranks: self.ranks.clone(),
            ..describe(&self)
        };
        Candidate {
            is_sampled: true,
            is_work: true,
            ..Candidate::new(kind, cost, 0.0, describe)
        }
    }
}

/// Those of the thread that sets its pace, outside the runtimes and the kernel's work on memory.
pub fn samples_where(
    inputs: &FindingInputs,
    rank: &RankInputs,
    counts: impl Fn(u32) -> bool,
) -> Vec<(u32, f64)> {
    let thread = rank.load.thread;
    let is_own =
        |leaf| (inputs.catalog.frame(leaf)).is_some_and(|it| it.call == 0 && it.openmp == 0);
    let samples = thread
        .samples
        .iter()
        .filter(|it| is_own(*it.0) && counts(*it.0));
    let own =
        samples.map(|(&leaf, it)| (leaf, it.outside - thread.paging.get(&leaf).unwrap_or(&0.0)));
    own.filter(|it| it.1 > 0.0).collect()
}
