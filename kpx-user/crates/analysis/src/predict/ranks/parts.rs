//! Splits the replays of recordings at several rank counts into parts that each follow a law.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::law::{Laws, Nature, Point};
use crate::predict::target::TargetSystem;
use crate::predict::{RecordedRun, replay};
use crate::profile::Function;
use crate::stats::{ranked, ratio, total};

const MOST_FUNCTIONS: usize = 10;
/// By how much any part differs between two runs alike; and waiting, which is a difference of large times, with
/// a share of the whole run.
pub const DRIFT: f64 = 0.05;
const WAITING_DRIFT: f64 = 0.2;
const WAITING_NOISE: f64 = 0.01;
const NEGLIGIBLE: f64 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PartKind {
    Function,
    /// Asleep or in I/O.
    OffCpu,
    /// For other ranks, on an ideal network too.
    Waiting,
    /// What the network adds to a call.
    Call,
}

/// A function without a name stands for all the small ones.
pub type PartKey = (PartKind, Option<String>);

/// Those outside the runtimes.
pub fn functions(run: &RecordedRun) -> impl Iterator<Item = &Function> {
    run.report
        .profile
        .functions
        .iter()
        .filter(|it| !it.name.starts_with("MPI") && !it.name.starts_with("OpenMP"))
}

fn main_functions(runs: &[RecordedRun]) -> BTreeSet<&String> {
    let shares = runs.iter().flat_map(|run| {
        let whole_s = total(functions(run).map(|it| it.time.own_s));
        functions(run).map(move |it| (&it.name, ratio(it.time.own_s, whole_s)))
    });
    ranked(shares)
        .into_iter()
        .take(MOST_FUNCTIONS)
        .map(|it| it.0)
        .collect()
}

/// Each part's time and error, and the whole time.
fn split(
    run: &RecordedRun,
    target: &TargetSystem,
    named: &BTreeSet<&String>,
) -> (BTreeMap<PartKey, [f64; 2]>, f64) {
    let (timing, time_s) = replay(run, target);
    let (whole_s, period_s) = (
        total(functions(run).map(|it| it.time.own_s)),
        run.report.samples.period_s,
    );
    let own = functions(run).map(|it| {
        (
            named.contains(&it.name).then(|| it.name.clone()),
            it.time.own_s,
        )
    });
    let mut shares = BTreeMap::from_iter(named.iter().map(|&it| (Some(it.clone()), 0.0)));
    shares.extend(
        ranked(own)
            .into_iter()
            .map(|(name, own_s)| (name, ratio(own_s, whole_s))),
    );
    *shares.entry(None).or_default() += (1.0 - total(shares.values().copied())).max(0.0);
    let samples = ratio(whole_s, period_s).max(1.0);
    let mut parts = BTreeMap::from_iter(shares.into_iter().map(|(name, share)| {
        let sampling = ((share * (1.0 - share)).max(1.0 / samples) / samples).sqrt();
        (
            (PartKind::Function, name),
            [share, sampling.hypot(DRIFT * share)].map(|it| it * time_s.compute),
        )
    }));
    let noisy = |part_s: f64| {
        [
            part_s,
            (WAITING_DRIFT * part_s).hypot(WAITING_NOISE * timing.time_s),
        ]
    };
    parts.insert((PartKind::OffCpu, None), noisy(time_s.other));
    parts.insert((PartKind::Waiting, None), noisy(time_s.waiting));
    let (real_s, ideal_s) = (run.calls_s(target), run.calls_s(&target.ideal()));
    let added = real_s
        .iter()
        .map(|(&call, time_s)| (call, (time_s - ideal_s.get(&call).unwrap_or(&0.0)).max(0.0)));
    let scale = ratio(
        time_s.latency + time_s.bandwidth,
        total(added.clone().map(|it| it.1)),
    );
    for (call, added_s) in added {
        parts.insert(
            (PartKind::Call, run.call_name(call)),
            [1.0, DRIFT].map(|it| it * scale * added_s),
        );
    }
    (parts, timing.time_s)
}

pub struct Model {
    pub laws: BTreeMap<PartKey, Laws>,
    /// Of the smallest run.
    pub first_s: BTreeMap<PartKey, f64>,
}

impl Model {
    /// The runs are in the order of their rank counts.
    pub fn fit(runs: &[RecordedRun], target: impl Fn(&RecordedRun) -> TargetSystem) -> Self {
        let named = main_functions(runs);
        let splits = Vec::from_iter(runs.iter().map(|run| split(run, &target(run), &named)));
        let keys = BTreeSet::from_iter(splits.iter().flat_map(|it| it.0.keys()));
        let laws = keys.into_iter().map(|key| {
            // A run in which a call costs nothing says less than one in which it costs a little.
            let usual_s =
                total(splits.iter().filter_map(|it| Some(it.0.get(key)?[1]))) / splits.len() as f64;
            let points = runs.iter().zip(&splits).map(|(run, (parts, whole_s))| {
                let [time_s, error_s] = parts.get(key).copied().unwrap_or_default();
                let error_s = error_s
                    .max(usual_s / 4.0)
                    .max(NEGLIGIBLE * whole_s)
                    .max(f64::EPSILON);
                Point {
                    ranks: run.report.ranks.len() as f64,
                    time_s,
                    error_s,
                }
            });
            let nature = match key.0 {
                PartKind::Function | PartKind::OffCpu => Nature::Work,
                PartKind::Waiting => Nature::Waiting,
                PartKind::Call => Nature::Network,
            };
            (key.clone(), Laws::fit(&Vec::from_iter(points), nature))
        });
        Self {
            laws: laws.collect(),
            first_s: splits[0]
                .0
                .iter()
                .map(|(key, it)| (key.clone(), it[0]))
                .collect(),
        }
    }
}
