//! Some ranks have more work than the others, which wait for them.

use std::collections::BTreeMap;

use kpx_records::Cause;
use kpx_records::site::Site;
use kpx_records::wording;

use crate::catalog::Catalog;
use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::Cost;
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::findings::load::{FILE_CALLS, Load, calls};
use crate::findings::phrases::{about, others_wait, ranks_spend};
use crate::off_cpu::WaitKey;
use crate::profile::{ExtraTime, extra_time};
use crate::report::{FindingKind, Symptom};
use crate::stats::{mean, ranked, ratio, total};
use crate::waits::results::{Activity, RankActivity};

pub const KIND: FindingKind = FindingKind {
    key: "load_imbalance",
    title: "Load imbalance",
    sections: &["ranks", "waits", "timeline"],
    symptom: Symptom::Wait,
};
/// The threshold if the slow ranks spend so many times as long in one function, which cores of
/// unequal speed would not explain.
const LEAST_SHARE_IF_PLAIN: f64 = 0.04;
const PLAIN_RATIO: f64 = 1.5;
/// Formatting takes far longer than the calls themselves.
const LEAST_ON_FILES: f64 = 0.1;
/// Ranks with less of their computing in the same functions have different roles.
const LEAST_IN_COMMON: f64 = 0.15;
/// Ranks with a smaller share of the slow ones' work have no role, but are idle.
const LEAST_ROLE: f64 = 0.05;
/// A larger ratio rests on too few of the other ranks' samples for a decimal.
const ROUGH_RATIO: f64 = 3.0;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let imbalance = Imbalance::new(inputs);
    let (cost, least_share) = (
        Cost::measured(imbalance.cost_s),
        imbalance.least_share(inputs),
    );
    vec![Candidate::new(KIND, cost, least_share, move || {
        imbalance.describe(inputs)
    })]
}

pub struct Imbalance<'a> {
    /// The most work of any rank, less the mean.
    pub cost_s: f64,
    /// The ranks whose work is nearer to the most than to the mean.
    pub slow: Vec<&'a RankInputs<'a>>,
    others: Vec<&'a RankInputs<'a>>,
}

impl<'a> Imbalance<'a> {
    pub fn new(inputs: &'a FindingInputs) -> Self {
        let loads = || inputs.ranks.iter().map(|rank| &rank.load);
        let (mean_s, max_s) = (
            mean(loads().map(|it| it.work_s)),
            inputs.most(|it| it.work_s),
        );
        let (slow, others) =
            (inputs.ranks.iter()).partition(|rank| rank.load.work_s > (mean_s + max_s) / 2.0);
        // While the busiest rank itself waits for one that is blocked, its work holds nobody up.
        let busiest = loads().max_by(|a, b| a.work_s.total_cmp(&b.work_s));
        let slack_s = busiest.map_or(0.0, |it| {
            (inputs.most(Load::needed_s) - it.needed_s()).min(it.times.mpi)
        });
        Self {
            cost_s: (max_s - mean_s - slack_s).max(0.0),
            slow,
            others,
        }
    }

    pub fn least_share(&self, inputs: &FindingInputs) -> f64 {
        let matters = (LEAST_SHARE_IF_PLAIN..NOTICEABLE).contains(&(self.cost_s / inputs.window_s));
        let is_plain = |it: ExtraTime| it.slow_s >= PLAIN_RATIO * it.others_s;
        match matters && self.extra_time(inputs).is_some_and(is_plain) {
            true => LEAST_SHARE_IF_PLAIN,
            false => NOTICEABLE,
        }
    }

    fn extra_time(&self, inputs: &FindingInputs) -> Option<ExtraTime> {
        let [slow, others] = [&self.slow, &self.others]
            .map(|ranks| Vec::from_iter(ranks.iter().map(|it| it.samples)));
        extra_time(inputs.catalog, &slow, &others)
    }

    /// Whether the slow ranks' function makes file calls, for a part of what it costs.
    fn uses_files(&self, inputs: &FindingInputs, site: &Site) -> bool {
        let is_its_call = |leaf| {
            calls(inputs.catalog, leaf, &FILE_CALLS)
                && inputs.catalog.own_site(leaf).function == site.function
        };
        let in_calls_s = |rank: &&RankInputs| {
            let running = rank
                .samples
                .seconds_by_frame
                .iter()
                .filter(|it| is_its_call(*it.0));
            let blocked = |it: &WaitKey| it.cause == Cause::File && is_its_call(it.frame);
            total(running.map(|it| *it.1)) + rank.load.thread.off_cpu.blocked_s(blocked)
        };
        // A stand-in, such as an interpreter, does all kinds of things.
        site.object.is_some()
            && mean(self.slow.iter().map(in_calls_s)) >= LEAST_ON_FILES * self.cost_s
    }

    /// Whether the slow ranks and the others compute in different functions altogether.
    fn has_roles(&self, catalog: &Catalog) -> bool {
        let [slow, others] = [&self.slow, &self.others].map(|ranks| {
            let samples = ranks.iter().flat_map(|it| &it.samples.seconds_by_frame);
            let leaves = ranked(samples.map(|(&leaf, &time_s)| (leaf, time_s)));
            let mut functions = BTreeMap::<_, f64>::new();
            for (leaf, time_s) in leaves {
                if catalog
                    .frame(leaf)
                    .is_some_and(|it| it.call == 0 && it.openmp == 0)
                {
                    *functions
                        .entry(catalog.own_site(leaf).function)
                        .or_default() += time_s;
                }
            }
            functions
        });
        let [slow_s, others_s] = [&slow, &others].map(|it| total(it.values().copied()));
        let in_common = slow.iter().filter_map(|(function, &time_s)| {
            Some(ratio(time_s, slow_s).min(ratio(*others.get(function)?, others_s)))
        });
        slow_s.min(others_s) > 0.0 && total(in_common) < LEAST_IN_COMMON
    }

    pub fn describe(&self, inputs: &FindingInputs) -> Description {
        let ranks: Vec<u32> = self.slow.iter().map(|it| it.row.rank).collect();
        let is_their_work =
            |it: &RankActivity| it.activity == Activity::Compute && ranks.contains(&it.rank);
        let waited_at = inputs.report.waits.longest_wait_for(is_their_work);
        let causes = waited_at.into_iter().flat_map(|it| &it.causes);
        let causes = causes
            .map(|it| &it.rank_activity)
            .filter(|it| is_their_work(it));
        let functions = Vec::from_iter(causes.filter_map(|it| it.site.as_ref()));
        let work_s = |ranks: &[&RankInputs]| mean(ranks.iter().map(|it| it.load.work_s));
        let more_s = work_s(&self.slow) - work_s(&self.others);
        // What differs most over the whole run may have run at another time than that wait.
        let extra = self.extra_time(inputs).filter(|extra| match functions[..] {
            [] => waited_at.is_none() || 2.0 * (extra.slow_s - extra.others_s) >= more_s,
            _ => functions
                .iter()
                .any(|it| it.function == extra.site.function),
        });
        let what = match &extra {
            Some(it) if it.others_s * 20.0 > it.slow_s => {
                let ratio = it.slow_s / it.others_s;
                let decimals = usize::from(ratio < ROUGH_RATIO);
                format!(
                    "~{ratio:.decimals$}× as long in {}",
                    wording::site(&it.site)
                )
            }
            Some(it) => format!(
                "{} more in {}",
                about(it.slow_s - it.others_s),
                wording::site(&it.site)
            ),
            None => {
                let most = functions
                    .first()
                    .map(|it| format!(", most of all in {}", wording::site(it)));
                format!(
                    "{} more computing{}",
                    about(more_s),
                    most.unwrap_or_default()
                )
            }
        };
        Description {
            message: format!(
                "{} {what}{}.",
                ranks_spend(&ranks),
                others_wait(waited_at, self.others.iter().copied())
            ),
            advice: match extra.as_ref().is_some_and(|it| self.uses_files(inputs, &it.site)) {
                true => "That function makes file calls. Read or write less often, or let all ranks share that.",
                false if work_s(&self.others) >= LEAST_ROLE * work_s(&self.slow) && self.has_roles(inputs.catalog) => {
                    "The ranks run different code. Give the slow role more of the ranks, or the other role fewer."
                }
                false => "Spread the work more evenly over the ranks.",
            }
            .into(),
            site: extra
                .map(|it| it.site)
                .or(functions.first().copied().cloned()),
            ranks,
            ..Description::default()
        }
    }
}
