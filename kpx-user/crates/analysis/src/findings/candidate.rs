//! What a detector returns.

use kpx_records::site::Site;

use super::claims::Cost;
use crate::report::FindingKind;
use crate::stats::total;

/// The threshold of a cause that is a finding only if a large loss needs it for its account.
pub const WHEN_NEEDED: f64 = f64::INFINITY;
/// Of the window. Less is noise, or the normal price of running in parallel.
pub const NOTICEABLE: f64 = 0.08;
const LEAST_LOWERED: f64 = 0.01;

/// A cause that becomes a finding if the time that it can claim reaches its threshold.
pub struct Candidate<'a> {
    pub kind: FindingKind,
    pub cost: Cost,
    /// Of the window.
    pub least_share: f64,
    /// The kinds that have the same time behind them, and explain it less well.
    pub replaces: Vec<FindingKind>,
    /// Its cost is a sum of samples that are not the ranks' times, so it needs no long window.
    pub has_own_samples: bool,
    /// Its cost rests on samples, however exact the ranks' times are.
    pub is_sampled: bool,
    /// Its time passes for work, and so is no part of the efficiency's loss.
    pub is_work: bool,
    /// The cure may save less than the cost.
    pub is_bound: bool,
    /// It distorts all else, so it is listed first whatever it costs.
    pub leads: bool,
    /// Called only for a candidate that becomes a finding.
    pub describe: Box<dyn FnOnce() -> Description + 'a>,
}

impl<'a> Candidate<'a> {
    pub fn new(
        kind: FindingKind,
        cost: Cost,
        least_share: f64,
        describe: impl FnOnce() -> Description + 'a,
    ) -> Self {
        Self {
            kind,
            cost,
            least_share,
            replaces: Vec::new(),
            has_own_samples: false,
            is_sampled: false,
            is_work: false,
            is_bound: false,
            leads: false,
            describe: Box::new(describe),
        }
    }

    pub fn replacing(self, kinds: &[FindingKind]) -> Self {
        Self {
            replaces: kinds.to_vec(),
            ..self
        }
    }

    pub fn lowered_share(&self, factor: f64) -> f64 {
        let usual = if self.least_share == WHEN_NEEDED {
            NOTICEABLE
        } else {
            self.least_share
        };
        (usual * factor).max(usual.min(LEAST_LOWERED))
    }

    pub fn bound_if(self, is_bound: bool) -> Self {
        Self { is_bound, ..self }
    }
}

/// Makes a candidate of each place that costs enough, and one more of all the others, which may
/// add up. `places` have a cost, and a way to describe it.
pub fn of_places<'a, Describe: FnOnce() -> Description + 'a>(
    kind: FindingKind,
    places: impl Iterator<Item = (f64, Describe)>,
    least_share: f64,
    window_s: f64,
) -> Vec<Candidate<'a>> {
    let (large, small): (Vec<_>, Vec<_>) = places
        .filter(|it| it.0 > 0.0)
        .partition(|it| it.0 >= least_share * window_s);
    let (others, sum_s) = (
        small.len().saturating_sub(1),
        total(small.iter().map(|it| it.0)),
    );
    let together = small
        .into_iter()
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, largest)| {
            Candidate::new(kind, Cost::measured(sum_s), WHEN_NEEDED, move || {
                let mut description = largest();
                if others > 0 {
                    description.message += &format!(" The cost includes {others} more like it.");
                }
                description
            })
        });
    let alone =
        |(cost_s, describe)| Candidate::new(kind, Cost::measured(cost_s), least_share, describe);
    large.into_iter().map(alone).chain(together).collect()
}

#[derive(Default)]
pub struct Description {
    pub ranks: Vec<u32>,
    pub message: String,
    pub advice: String,
    /// In its place, if the hosts have CPUs for more ranks.
    pub advice_for_more_ranks: Option<String>,
    pub site: Option<Site>,
    pub waiting_site: Option<Site>,
    pub object: Option<String>,
    /// For the report's warnings.
    pub warning: Option<String>,
}
