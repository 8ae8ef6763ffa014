//! Predicts other rank counts from recordings at three or more. The JSON form is a public interface.
//!
//! Each recording is replayed with a core for every rank, and its time is split into functions, waiting, and what the
//! network adds to each call. Every part gets a law of its own.

mod law;
mod parts;

use std::rc::Rc;

use anyhow::{Result, ensure};
use kpx_records::site::Site;
use kpx_records::wording::{brief, count, percent};
use serde::Serialize;

pub use self::parts::PartKind;
use self::parts::{DRIFT, Model, PartKey};
use super::caveats::{self, Caveat, CaveatKind};
use super::target::{RelativeSpeed, TargetSystem};
use super::{PlatformOverrides, RecordedRun, plain_platform, platform_caveats};
use crate::character::Pattern;
use crate::platform::Platform;
use crate::report::SCHEMA;
use crate::stats::{max, mean, ranked, ratio, total};

const FEWEST_COUNTS: usize = 3;
/// What no law foresees, for each doubling beyond the recordings.
const DOUBT_A_DOUBLING: f64 = 0.04;
/// Further than so many times the largest recording, a program often works in another way.
const FARTHEST: u32 = 16;
/// A part that loses less of the time limits nothing.
const LEAST_LIMIT: f64 = 0.02;

#[derive(Serialize)]
pub struct RankPrediction {
    pub schema: u32,
    pub program: String,
    /// The recordings' rank counts.
    pub recorded: Vec<u32>,
    pub sound: bool,
    pub caveats: Vec<Caveat>,
    /// The fastest at the largest count first.
    pub platforms: Vec<PlatformScaling>,
}

#[derive(Serialize)]
pub struct PlatformScaling {
    pub name: String,
    pub nominal: bool,
    pub currency: Option<String>,
    pub caveats: Vec<Caveat>,
    /// Those that were recorded, and those that were asked for.
    pub counts: Vec<AtRanks>,
    /// This and `parts` are at the largest of them.
    pub limit: Option<Limit>,
    pub parts: Vec<Part>,
}

#[derive(Serialize)]
pub struct AtRanks {
    pub ranks: u32,
    pub hosts: u32,
    /// Whether the time is that of a recording's replay.
    pub recorded: bool,
    pub predicted_s: f64,
    pub low_s: f64,
    pub high_s: f64,
    /// The smallest recording's computing over all ranks' time.
    pub efficiency: f64,
    pub parallel_efficiency: f64,
    pub core_hours: f64,
    pub cost: Option<f64>,
}

#[derive(Serialize)]
pub struct Part {
    pub kind: PartKind,
    pub name: Option<String>,
    pub law: String,
    pub time_s: f64,
    /// What it would take if it scaled perfectly from the smallest recording.
    pub ideal_s: f64,
}

/// What stops the scaling.
#[derive(Serialize)]
pub struct Limit {
    pub kind: PartKind,
    pub name: Option<String>,
    pub site: Option<Site>,
    pub lost_s: f64,
    pub message: String,
}

fn ranks_of(run: &RecordedRun) -> u32 {
    run.report.ranks.len() as u32
}

pub fn predict_ranks(
    mut runs: Vec<RecordedRun>,
    asked: &[u32],
    platforms: &[Platform],
    overrides: &PlatformOverrides,
) -> Result<RankPrediction> {
    runs.sort_by_key(ranks_of);
    let mut recorded = Vec::from_iter(runs.iter().map(ranks_of));
    recorded.dedup();
    ensure!(
        recorded.len() >= FEWEST_COUNTS,
        "--ranks needs recordings at {FEWEST_COUNTS} or more different rank counts, and these have {}; name one recording or folder for each run",
        Vec::from_iter(recorded.iter().map(u32::to_string)).join(" and ")
    );
    let program = &runs[0].report.program;
    let other = runs
        .iter()
        .map(|it| &it.report.program)
        .find(|it| *it != program);
    ensure!(
        other.is_none(),
        "the recordings are of different programs, {program} and {}",
        other.unwrap_or(program)
    );
    let mut counts = [asked, &recorded].concat();
    counts.sort_unstable();
    counts.dedup();
    let overrides = PlatformOverrides {
        is_dedicated: true,
        ..overrides.clone()
    };
    let caveats = caveats_of(&runs, &counts);
    let plain = [plain_platform(1.0)];
    let scaling = |platform| {
        Scaling {
            runs: &runs,
            platform,
            overrides: &overrides,
            doubt: total(caveats.iter().map(|it| it.doubt)),
        }
        .predict(&counts)
    };
    let mut platforms = Vec::from_iter(
        if platforms.is_empty() {
            &plain
        } else {
            platforms
        }
        .iter()
        .map(scaling),
    );
    let last_s = |it: &PlatformScaling| it.counts.last().map_or(0.0, |it| it.predicted_s);
    platforms.sort_by(|a, b| last_s(a).total_cmp(&last_s(b)));
    Ok(RankPrediction {
        schema: SCHEMA,
        program: program.clone(),
        recorded,
        sound: caveats
            .iter()
            .chain(platforms.iter().flat_map(|it| &it.caveats))
            .all(|it| !it.unsound),
        caveats,
        platforms,
    })
}

/// The worst of each kind among the recordings', and those of the fit.
fn caveats_of(runs: &[RecordedRun], counts: &[u32]) -> Vec<Caveat> {
    let of_run = |run: &RecordedRun| {
        let mut all = caveats::of_recording(run, true);
        let message = "it is no whole run, so it may hold other work than the rest; trace each from its start to its end";
        all.extend(
            (!run.report.whole_run).then(|| Caveat::new(CaveatKind::Partial, true, message)),
        );
        let own = all.iter_mut().filter(|it| it.kind != CaveatKind::Dedicated);
        own.for_each(|it| {
            it.message = format!("on {} ranks, {}", count(ranks_of(run).into()), it.message)
        });
        all
    };
    let mut all = Vec::from_iter(runs.iter().flat_map(of_run));
    all.sort_by(|a, b| {
        (a.kind as u8, b.unsound)
            .cmp(&(b.kind as u8, a.unsound))
            .then(b.doubt.total_cmp(&a.doubt))
    });
    all.dedup_by_key(|it| it.kind);
    let largest = runs.last().map_or(0, ranks_of);
    all.extend((counts.last() > Some(&largest.saturating_mul(FARTHEST))).then(|| {
        let message = format!("past {} ranks the fit goes more than {FARTHEST} times beyond the recordings; record a larger run", count(u64::from(largest) * u64::from(FARTHEST)));
        Caveat::new(CaveatKind::Scaling, true, message)
    }));
    all
}

struct Scaling<'a> {
    runs: &'a [RecordedRun],
    platform: &'a Platform,
    overrides: &'a PlatformOverrides,
    doubt: f64,
}

impl Scaling<'_> {
    fn ranks_per_host(&self) -> u32 {
        self.overrides
            .ranks_per_host
            .unwrap_or(self.platform.ranks_per_host.0)
    }

    fn largest(&self) -> &RecordedRun {
        &self.runs[self.runs.len() - 1]
    }

    fn speed(&self, run: &RecordedRun) -> RelativeSpeed {
        RelativeSpeed::of(&self.platform.processor, &run.host, self.overrides)
    }

    fn target(&self, run: &RecordedRun, ranks_per_host: u32) -> TargetSystem {
        let overrides = PlatformOverrides {
            ranks_per_host: Some(ranks_per_host),
            ..self.overrides.clone()
        };
        run.uncorrected_target(self.platform, &overrides, self.speed(run))
    }

    /// If a recording fits on one host, each of its ranks gets one, with its share of a full host's link.
    fn on_many_hosts(&self, run: &RecordedRun) -> TargetSystem {
        let each = self.ranks_per_host();
        if each < ranks_of(&self.runs[0]) {
            return self.target(run, each);
        }
        // Of a block of a stencil, only the surface sends to other hosts.
        let surface = match self
            .largest()
            .report
            .characterization
            .as_ref()
            .and_then(|it| it.pattern)
        {
            Some(Pattern::Ring | Pattern::Chain) => 0.0,
            Some(Pattern::Stencil2d) => 0.5,
            Some(Pattern::Stencil3d) => 2.0 / 3.0,
            _ => 1.0,
        };
        self.target(run, 1)
            .with_network(|it| it.bandwidth.0 /= f64::from(each).powf(surface))
    }

    fn predict(&self, counts: &[u32]) -> PlatformScaling {
        let (each, last) = (self.ranks_per_host(), counts[counts.len() - 1]);
        let mut models = [None, None];
        let mut model_for = |ranks: u32| -> Rc<Model> {
            let target = |run: &RecordedRun| {
                if ranks > each {
                    self.on_many_hosts(run)
                } else {
                    self.target(run, u32::MAX)
                }
            };
            Rc::clone(
                models[usize::from(ranks > each)]
                    .get_or_insert_with(|| Rc::new(Model::fit(self.runs, target))),
            )
        };
        let counts = Vec::from_iter(
            counts
                .iter()
                .map(|&ranks| self.at(ranks, &model_for(ranks))),
        );
        let model = model_for(last);
        let shrinks = f64::from(ranks_of(&self.runs[0])) / f64::from(last);
        let mut parts = Vec::from_iter(model.laws.iter().map(|(key, laws)| Part {
            kind: key.0,
            name: key.1.clone(),
            law: laws.likeliest(),
            time_s: laws.at(last.into())[1],
            ideal_s: model.first_s.get(key).unwrap_or(&0.0) * shrinks,
        }));
        parts.retain(|it| it.time_s > 0.0);
        parts.sort_by(|a, b| b.time_s.total_cmp(&a.time_s));
        let target = self.target(
            self.largest(),
            if last > each {
                each.min(ranks_of(self.largest()) - 1)
            } else {
                each
            },
        );
        PlatformScaling {
            name: self.platform.name.clone(),
            nominal: self.platform.nominal,
            currency: self.platform.price.as_ref().map(|it| it.currency.clone()),
            caveats: platform_caveats(
                self.platform,
                &target,
                self.largest(),
                self.speed(self.largest()),
                0,
            ),
            limit: self.limit(&parts, last),
            counts,
            parts,
        }
    }

    fn at(&self, ranks: u32, model: &Model) -> AtRanks {
        let each = self.ranks_per_host();
        let answers = Vec::from_iter(
            model
                .laws
                .iter()
                .map(|(key, laws)| (key.0, laws.at(ranks.into()))),
        );
        let of_kind = |kind| total(answers.iter().filter(|it| it.0 == kind).map(|it| it.1[1]));
        let replays = Vec::from_iter(self.runs.iter().filter(|it| ranks_of(it) == ranks).map(
            |it| {
                let target = self.target(it, each);
                [it.time(&target).time_s, it.outside_mpi_s(&target)[0]]
            },
        ));
        let [predicted_s, compute_s] = match replays.is_empty() {
            true => [
                total(answers.iter().map(|it| it.1[1])),
                of_kind(PartKind::Function),
            ],
            false => [0, 1].map(|part| mean(replays.iter().map(|it| it[part]))),
        };
        let range = [ranks_of(&self.runs[0]), ranks_of(self.largest())].map(f64::from);
        let doublings =
            max([range[0] / f64::from(ranks), f64::from(ranks) / range[1]].map(f64::log2));
        let link = self
            .target(self.largest(), if ranks > each { 1 } else { u32::MAX })
            .network()
            .uncertainty
            .0;
        let speed = self.speed(self.largest());
        let [below_s, above_s] = [
            (0, 1.0 / (1.0 + link), speed.range[1]),
            (2, 1.0 + link, speed.range[0]),
        ]
        .map(|(end, link, other_speed)| {
            let of_laws = answers
                .iter()
                .filter(|_| replays.is_empty())
                .map(|it| (it.1[end] - it.1[1]).powi(2));
            (total(of_laws).sqrt())
                .hypot(of_kind(PartKind::Call) * (link - 1.0))
                .hypot(compute_s * (speed.likely / other_speed - 1.0))
        });
        let doubt = 1.0 + self.doubt.hypot(DRIFT) + DOUBT_A_DOUBLING * doublings;
        let functions = model
            .first_s
            .iter()
            .filter(|it| it.0.0 == PartKind::Function);
        let (work_s, hosts) = (
            range[0] * total(functions.map(|it| *it.1)),
            ranks.div_ceil(each),
        );
        AtRanks {
            ranks,
            hosts,
            recorded: !replays.is_empty(),
            predicted_s,
            low_s: (predicted_s - below_s).max(0.0) / doubt,
            high_s: (predicted_s + above_s) * doubt,
            efficiency: ratio(work_s, f64::from(ranks) * predicted_s),
            parallel_efficiency: ratio(compute_s, predicted_s).min(1.0),
            core_hours: f64::from(ranks) * predicted_s / 3600.0,
            cost: (self.platform.price.as_ref())
                .map(|it| it.amount * f64::from(hosts) * predicted_s / 3600.0),
        }
    }

    fn limit(&self, parts: &[Part], ranks: u32) -> Option<Limit> {
        let (whole_s, lost_s) = (total(parts.iter().map(|it| it.time_s)), |it: &Part| {
            it.time_s - it.ideal_s
        });
        let part = parts
            .iter()
            .max_by(|a, b| lost_s(a).total_cmp(&lost_s(b)))?;
        (lost_s(part) >= LEAST_LIMIT * whole_s).then_some(())?;
        let (kind, name) = self.culprit(part);
        let shown = name.as_deref().map(brief);
        let what = match (part.kind, kind, shown) {
            (PartKind::Waiting, PartKind::Function, Some(name)) => {
                format!("waiting for the ranks that spend longest in {name}")
            }
            (PartKind::Waiting, _, Some(name)) => {
                format!("waiting for other ranks, mostly in {name},")
            }
            (PartKind::Waiting, ..) => "waiting for other ranks".to_owned(),
            (PartKind::Call, _, name) => {
                format!("the network's time in {}", name.unwrap_or_default())
            }
            (PartKind::OffCpu, ..) => "sleeping and I/O".to_owned(),
            (PartKind::Function, _, name) => format!(
                "computing in {}",
                name.unwrap_or_else(|| "many small functions".to_owned())
            ),
        };
        let report = &self.largest().report;
        let site = match kind {
            PartKind::Call => (report.call_sites.iter())
                .find(|it| Some(&it.call) == name.as_ref())
                .map(|it| Site::clone(&it.site)),
            _ => (report.profile.functions.iter())
                .find(|it| Some(&it.name) == name.as_ref())
                .map(|it| Site {
                    function: name.clone(),
                    file: it.file.clone(),
                    line: it.line,
                    ..Site::default()
                }),
        };
        Some(Limit {
            message: format!(
                "On {} ranks, {what} would take ~{} of the time.",
                count(ranks.into()),
                percent(part.time_s / whole_s)
            ),
            kind,
            name,
            site,
            lost_s: lost_s(part),
        })
    }

    /// Waiting goes back to a function of which one rank has clearly more, or else to the call that waits.
    fn culprit(&self, part: &Part) -> PartKey {
        if part.kind != PartKind::Waiting {
            return (part.kind, part.name.clone());
        }
        let (run, period_s) = (self.largest(), self.largest().report.samples.period_s);
        let waits = ranked(run.calls_s(&self.target(run, u32::MAX).ideal()));
        let waited_s = total(waits.iter().map(|it| it.1));
        let uneven = parts::functions(run).filter_map(|function| {
            let spread = function.time.own_spread;
            let extra_s = spread.max_s - spread.mean_s;
            (extra_s > (waited_s / 3.0).max(3.0 * (spread.mean_s.max(period_s) * period_s).sqrt()))
                .then_some((&function.name, extra_s))
        });
        match (ranked(uneven).first(), waits.first()) {
            (Some(&(name, _)), _) => (PartKind::Function, Some(name.clone())),
            (None, Some(&(call, _))) => (PartKind::Call, run.call_name(call)),
            _ => (part.kind, None),
        }
    }
}
