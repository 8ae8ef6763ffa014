//! MPI calls by name and by call site, with estimates where probes were missing.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::Catalog;
use crate::estimate::{CallEstimate, Estimate};
use crate::extrapolation::Extrapolated;
use crate::probe_coverage::ever_shed;
use crate::ranks::RankTotals;
use crate::report::{Bucket, CallSite, CallTotals, Rank};
use crate::site_key::SiteKey;
use crate::site_totals::{Histogram, SiteTotals};
use crate::small_map::SmallMap;
use crate::stats::ratio;
use crate::thread_totals::SampledCallTime;
use crate::time::seconds;
use crate::window::Window;

/// If the samples find this many times more time in a call than its estimated count would take, the
/// windows have missed what it mostly does.
const MOST_UNEXPLAINED: f64 = 4.0;
/// A probe cannot tell a call's time more finely.
const FINEST_TIME_S: f64 = 1e-6;

/// The calls that, for part of the window, had no probes, and that the recorder only counted.
#[derive(Default)]
pub(crate) struct ShedCalls {
    pub unprobed: BTreeSet<u32>,
    pub untimed: BTreeSet<u32>,
}

impl ShedCalls {
    pub fn of(coverage: &[kpx_records::Coverage], window: Window) -> Self {
        Self {
            unprobed: ever_shed(coverage, window, |it| &it.shed_calls),
            untimed: ever_shed(coverage, window, |it| &it.untimed_calls),
        }
    }
}

/// One rank's calls, by call and location.
pub(crate) struct RankCalls<'a> {
    rank: u32,
    sites: Cow<'a, SmallMap<(u32, u32), SiteTotals>>,
    /// Those that are not exact, by call. A call's errors are not the sums of its sites', which
    /// compete for the same samples and the same windows.
    estimated: BTreeMap<u32, SiteTotals>,
}

impl<'a> RankCalls<'a> {
    pub(crate) fn new(rank: &'a RankTotals, shed: &ShedCalls, catalog: &Catalog) -> Self {
        let (is_recorded, shed) = match rank.process.is_recorded() {
            true => (true, &shed.untimed),
            false => (false, &shed.unprobed),
        };
        let unfinished: BTreeSet<u32> = rank
            .process
            .sites
            .iter()
            .filter(|(_, site)| site.unfinished > 0)
            .map(|(&(call, _), _)| call)
            .collect();
        let has_losses = rank.process.has_lost_calls();
        if shed.is_empty() && unfinished.is_empty() && !has_losses {
            return Self {
                rank: rank.number,
                sites: Cow::Borrowed(&rank.process.sites),
                estimated: BTreeMap::new(),
            };
        }
        let mut sites = rank.process.sites.clone();
        let unnamed = catalog.call_names.len() as u32;
        let is_uncounted = |call: u32| {
            has_losses
                || shed.contains(&call) && !is_recorded
                || call == unnamed && !shed.is_empty()
        };
        let is_estimated =
            |call: u32| is_uncounted(call) || shed.contains(&call) || unfinished.contains(&call);
        let samples: Vec<_> = rank
            .threads
            .values()
            .map(|thread| (thread, thread.unprobed_samples(catalog)))
            .collect();
        for &key in samples
            .iter()
            .flat_map(|(_, samples)| samples.keys())
            .filter(|(call, _)| is_estimated(*call))
        {
            sites.or_default(key);
        }
        let waits = rank
            .threads
            .values()
            .flat_map(|it| it.unprobed_waits_s(catalog));
        for (key, time_s) in waits.filter(|((call, _), _)| is_estimated(*call)) {
            sites.or_default(key).time_s += time_s;
        }
        let extrapolation = rank.process.extrapolation.as_ref().filter(|_| !has_losses);
        let extrapolated = extrapolation.map(|it| it.finish());
        let estimate = |totals: &mut SiteTotals, call: u32, location: Option<u32>| {
            let keys = (call, location.unwrap_or(0))..=(call, location.unwrap_or(u32::MAX));
            let mut sampled = SampledCallTime::default();
            for (thread, samples) in &samples {
                let own = thread.estimate(samples.range(keys.clone()).map(|it| it.1).sum());
                sampled.time_s += own.time_s;
                sampled.error_squared += own.error_squared;
            }
            if is_uncounted(call) {
                let of = |it| unseen(it, call, location, totals, sampled);
                totals.unseen = Some(Box::new(extrapolated.as_ref().map(of).unwrap_or_default()));
            }
            totals.add_estimate(sampled);
        };
        let mut estimated = BTreeMap::<u32, SiteTotals>::new();
        for (&(call, location), site) in sites.iter_mut().filter(|it| is_estimated(it.0.0)) {
            estimated.entry(call).or_default().add(site);
            estimate(site, call, Some(location));
        }
        (estimated.iter_mut()).for_each(|(&call, totals)| estimate(totals, call, None));
        Self {
            rank: rank.number,
            sites: Cow::Owned(sites),
            estimated,
        }
    }

    pub fn by_name(&self, catalog: &Catalog) -> SmallMap<String, CallTotals> {
        let mut exact = BTreeMap::<u32, SiteTotals>::new();
        for (&(call, _), site) in self.sites.iter() {
            if !self.estimated.contains_key(&call) {
                exact.entry(call).or_default().add(site);
            }
        }
        let named = |(&call, it): (_, &SiteTotals)| (catalog.call_name(call).into(), it.summary());
        exact.iter().chain(&self.estimated).map(named).collect()
    }
}

/// What the windows say is missing from `seen`, as far as the samples between them agree.
fn unseen(
    extrapolated: &Extrapolated<u32>,
    call: u32,
    location: Option<u32>,
    seen: &SiteTotals,
    sampled: SampledCallTime,
) -> CallEstimate {
    let amounts @ [count, ..] = seen.amounts();
    if count == 0 {
        return CallEstimate::default();
    }
    let mut unseen = extrapolated.of(call, location, amounts);
    let most_calls = (unseen[0].value.zip(unseen[0].error)).map(|it| it.0 as f64 + it.1 as f64);
    let each_s = ratio(seen.time_s, count as f64) + FINEST_TIME_S;
    let least_s = sampled.time_s - sampled.error_squared.sqrt();
    if most_calls.is_some_and(|it| least_s > MOST_UNEXPLAINED * it * each_s) {
        unseen = unseen.map(|it| Estimate { error: None, ..it });
    }
    unseen.into()
}

/// The ranks' call sites, the costliest first. Copies of one source line, which the compiler made by
/// inlining or unrolling, are one site.
pub(crate) fn call_sites<'a>(
    ranks: impl IntoIterator<Item = &'a RankCalls<'a>>,
    catalog: &Catalog,
) -> Vec<CallSite> {
    let mut merged = BTreeMap::<(u32, SiteKey), (Vec<u32>, SiteTotals)>::new();
    for rank in ranks {
        for (&(call, location), totals) in rank.sites.iter() {
            let key = (call, SiteKey(catalog.shared_site(location)));
            let (ranks, sum) = merged.entry(key).or_default();
            ranks.push(rank.rank);
            sum.add(totals);
        }
    }
    let mut sites: Vec<CallSite> = merged
        .into_iter()
        .map(|((call, SiteKey(site)), (ranks, totals))| CallSite {
            call: catalog.call_name(call).to_owned(),
            site,
            ranks: BTreeSet::from_iter(ranks).into_iter().collect(),
            totals: totals.summary(),
            sizes: buckets(&totals.sizes, |bytes| bytes),
            durations: buckets(&totals.durations, seconds),
        })
        .collect();
    sites.sort_by(|a, b| b.totals.time_s.total_cmp(&a.totals.time_s));
    sites
}

/// The calls summed over ranks, the costliest first.
pub fn by_name(ranks: &[Rank]) -> Vec<(&str, CallTotals)> {
    let mut sums = BTreeMap::<&str, CallTotals>::new();
    for (name, totals) in ranks.iter().flat_map(|rank| &rank.calls) {
        (sums.entry(name).and_modify(|sum| *sum = add(sum, totals)))
            .or_insert_with(|| totals.clone());
    }
    let mut calls = Vec::from_iter(sums);
    calls.sort_by(|a, b| b.1.time_s.total_cmp(&a.1.time_s));
    calls
}

fn add(a: &CallTotals, b: &CallTotals) -> CallTotals {
    let both = |a: Option<u64>, b: Option<u64>| Some(a?.saturating_add(b?));
    CallTotals {
        count: a.count.saturating_add(b.count),
        time_s: a.time_s + b.time_s,
        bytes_sent: both(a.bytes_sent, b.bytes_sent),
        bytes_received: both(a.bytes_received, b.bytes_received),
        exact: a.exact && b.exact,
        count_exact: a.count_exact && b.count_exact,
        estimate: (!a.exact || !b.exact).then(|| Box::new(a.whole() + b.whole())),
        time_error_s: a
            .time_error_s
            .into_iter()
            .chain(b.time_error_s)
            .reduce(f64::hypot),
        received_at_most: a.received_at_most || b.received_at_most,
    }
}

fn buckets<T>(histogram: &Histogram, unit: impl Fn(u64) -> T) -> Vec<Bucket<T>> {
    let bound = |bits: u32| 1u64.checked_shl(bits).unwrap_or(u64::MAX);
    let bucket = |&(bits, count): &(u32, u64)| Bucket {
        from: unit(bits.checked_sub(1).map_or(0, bound)),
        to: unit(bound(bits)),
        count,
    };
    histogram.0.iter().map(bucket).collect()
}
