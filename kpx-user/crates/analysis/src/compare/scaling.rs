//! Strong scaling: POP's table, and a model of the time on p ranks.
//!
//! ```text
//! T(p) = serial + parallel / p + overhead × growth(p)
//!        `-- the busiest rank --'  `-- what even it loses --'
//! ```
//! Each run measures those two parts apart, so two runs already fix the three terms.

use kpx_records::site::Site;
use serde::Serialize;

use super::{ComparedTime, RunSummary};

const HALF: f64 = 0.5;
const MOST_RANKS: u32 = 1 << 20;
/// A smaller share of the largest run's time is no reason that it scales badly.
const LEAST_EXCESS: f64 = 0.02;

#[derive(Serialize)]
pub struct Scaling {
    /// In the order of the runs; empty, like all below, if their work is unknown.
    pub computation_scalability: Vec<f64>,
    pub global_efficiency: Vec<f64>,
    pub fit: Option<ScalingFit>,
    pub half_efficiency: Option<RankLimit>,
    pub worst_function: Option<WorstScaling>,
    pub worst_call: Option<WorstScaling>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Growth {
    /// log2 p
    Log,
    /// √p - 1
    SquareRoot,
    /// p - 1
    Linear,
}

impl Growth {
    fn at(self, ranks: f64) -> f64 {
        match self {
            Self::Log => ranks.log2(),
            Self::SquareRoot => ranks.sqrt() - 1.0,
            Self::Linear => ranks - 1.0,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct ScalingFit {
    pub serial_s: f64,
    pub parallel_s: f64,
    pub overhead_s: f64,
    pub overhead_growth: Growth,
    /// The most by which it misses a run's time, as a share of that time.
    pub worst_error: f64,
}

/// The most ranks with a global efficiency of one half; 0 if not even one has it, and `None` past a million.
#[derive(Debug, PartialEq, Serialize)]
pub struct RankLimit {
    pub ranks: Option<u32>,
    /// If the overhead grows linearly, and if logarithmically.
    pub low: Option<u32>,
    pub high: Option<u32>,
    /// It lies outside the rank counts that were run.
    pub extrapolated: bool,
}

/// What exceeds its ideal time by most, in the largest run.
#[derive(Debug, Serialize)]
pub struct WorstScaling {
    pub name: String,
    pub site: Option<Site>,
    pub time_s: f64,
    pub ideal_s: f64,
}

struct ScalingPoint {
    ranks: f64,
    time_s: f64,
    busiest_s: f64,
}

impl Scaling {
    /// The runs are in the order of their rank counts.
    pub(super) fn new(
        runs: &[RunSummary],
        scales: Option<&Vec<f64>>,
        call_sites: &[ComparedTime],
    ) -> Self {
        let scaled = || runs.iter().zip(scales.into_iter().flatten());
        let useful_s = |(run, scale): (&RunSummary, &f64)| {
            run.efficiency.parallel.unwrap_or(0.0) * run.untraced_s() * scale * run.ranks as f64
        };
        let work_s = scaled().next().map_or(0.0, useful_s);
        let points = Vec::from_iter(scaled().map(|(run, scale)| ScalingPoint {
            ranks: run.ranks as f64,
            time_s: run.untraced_s() * scale,
            busiest_s: run.untraced_s() * scale * run.efficiency.communication.unwrap_or(0.0),
        }));
        // On a tie the first wins, which is the middle course.
        let fits = [Growth::SquareRoot, Growth::Linear, Growth::Log]
            .map(|it| ScalingFit::new(&points, it));
        let best = (fits.into_iter().filter(|_| !points.is_empty()))
            .min_by_key(|it| (it.worst_error * 1e6).round() as u64);
        let least_s = LEAST_EXCESS * points.last().map_or(f64::INFINITY, |it| it.time_s);
        let worst = |all: Vec<WorstScaling>| {
            let excess_s = |it: &WorstScaling| it.time_s - it.ideal_s;
            (all.into_iter().filter(|it| excess_s(it) >= least_s))
                .max_by(|a, b| excess_s(a).total_cmp(&excess_s(b)))
        };
        let (first, last) = (&runs[0], &runs[runs.len() - 1]);
        let shrinks = first.ranks as f64 / last.ranks as f64;
        let scale = scales.and_then(|it| it.last()).unwrap_or(&0.0);
        let functions = last
            .functions
            .iter()
            .map(|(name, [_, most_s])| WorstScaling {
                name: name.clone(),
                site: None,
                time_s: most_s * scale,
                ideal_s: first.functions.get(name).map_or(0.0, |it| it[0] * shrinks),
            });
        let calls = call_sites.iter().map(|row| WorstScaling {
            name: row.name.clone(),
            site: row.site.clone(),
            time_s: row.time_s[runs.len() - 1],
            ideal_s: row.time_s[0] * shrinks,
        });
        Self {
            computation_scalability: scaled().map(|it| work_s / useful_s(it)).collect(),
            global_efficiency: (points.iter().map(|it| work_s / (it.ranks * it.time_s))).collect(),
            fit: best,
            half_efficiency: best.map(|fit| {
                let ranks = fit.limit(work_s);
                RankLimit {
                    ranks,
                    low: fits[1].limit(work_s),
                    high: fits[2].limit(work_s),
                    extrapolated: ranks
                        .is_none_or(|it| !(first.ranks..last.ranks).contains(&(it as usize))),
                }
            }),
            worst_function: worst(functions.collect()),
            worst_call: worst(calls.collect()),
        }
    }
}

impl ScalingFit {
    /// Least squares of the errors relative to each run's time, with no term below zero.
    fn new(points: &[ScalingPoint], overhead_growth: Growth) -> Self {
        let dot = |a: &dyn Fn(&ScalingPoint) -> f64, b: &dyn Fn(&ScalingPoint) -> f64| -> f64 {
            (points.iter().map(|it| a(it) * b(it) / it.time_s.powi(2))).sum()
        };
        let (one, share, busiest) = (
            |_: &ScalingPoint| 1.0,
            |it: &ScalingPoint| 1.0 / it.ranks,
            |it: &ScalingPoint| it.busiest_s,
        );
        let (ones, mixed, shares) = (dot(&one, &one), dot(&one, &share), dot(&share, &share));
        let (by_one, by_share) = (dot(&one, &busiest), dot(&share, &busiest));
        let determinant = ones * shares - mixed * mixed;
        let serial_s = (by_one * shares - by_share * mixed) / determinant;
        let parallel_s = (by_share * ones - by_one * mixed) / determinant;
        let (serial_s, parallel_s) = match (serial_s < 0.0, parallel_s < 0.0) {
            (true, _) => (0.0, by_share / shares),
            (_, true) => (by_one / ones, 0.0),
            _ => (serial_s, parallel_s),
        };
        let growth = |it: &ScalingPoint| overhead_growth.at(it.ranks);
        let mut fit = Self {
            serial_s,
            parallel_s,
            overhead_s: dot(&growth, &|it| it.time_s - it.busiest_s) / dot(&growth, &growth),
            overhead_growth,
            worst_error: 0.0,
        };
        let errors = points
            .iter()
            .map(|it| fit.time_s(it.ranks) / it.time_s - 1.0);
        fit.worst_error = errors.map(f64::abs).fold(0.0, f64::max);
        fit
    }

    pub fn time_s(&self, ranks: f64) -> f64 {
        self.serial_s + self.parallel_s / ranks + self.overhead_s * self.overhead_growth.at(ranks)
    }

    fn limit(&self, work_s: f64) -> Option<u32> {
        let is_poor = |&ranks: &u32| work_s < HALF * f64::from(ranks) * self.time_s(ranks.into());
        Some((1..=MOST_RANKS).find(is_poor)? - 1)
    }
}
