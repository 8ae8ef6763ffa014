//! Predicts a recorded run on other platforms. The JSON form is a public interface.
//!
//! ```text
//! matching -> trace -> simulator, once for each target -> time, interval, breakdown and curves
//! ```

pub mod algorithms;
pub mod caveats;
pub mod curves;
mod network;
pub mod ranks;
mod run;
mod simulator;
mod target;
#[cfg(test)]
mod tests;
mod unseen;
mod variation;

use kpx_records::parallel;
use serde::Serialize;

use self::caveats::{Caveat, CaveatKind};
use self::curves::Curves;
pub use self::run::RecordedRun;
use self::run::RunTiming;
pub use self::target::PlatformOverrides;
use self::target::{RelativeSpeed, TargetSystem};
use crate::platform::{Link, Platform};
use crate::report::SCHEMA;
use crate::stats::total;

/// Two runs on one machine differ by the first, however steady each is. What is beyond the second is the program's
/// own doing.
const VARIATIONS: [f64; 2] = [0.02, 0.12];
/// Standard deviations of the difference between two runs that hold nine in ten.
const DEVIATIONS: f64 = 1.645 * std::f64::consts::SQRT_2;
/// The recording's own network is this one, some times slower or faster.
const FITTED_LATENCY_S: f64 = 1e-6;
const FITTED_BANDWIDTH: f64 = 5e9;
const FITTED_SLOWNESS: [f64; 2] = [0.1, 1000.0];
const FITTING_TRIES: usize = 12;

#[derive(Serialize)]
pub struct Prediction {
    pub schema: u32,
    pub program: String,
    pub ranks: usize,
    /// The report's window, and the part of it that the tracing took.
    pub measured_s: f64,
    pub tracing_s: f64,
    pub calls: usize,
    pub coverage: f64,
    pub dedicated: bool,
    /// How much the speed of computing varies within the recording.
    pub variation: f64,
    /// False if any caveat, of the recording or of a platform, is `unsound`.
    pub sound: bool,
    pub caveats: Vec<Caveat>,
    /// The fastest first.
    pub platforms: Vec<Forecast>,
}

#[derive(Serialize)]
pub struct Forecast {
    pub name: String,
    pub predicted_s: f64,
    pub low_s: f64,
    pub high_s: f64,
    pub nominal: bool,
    pub hosts: u32,
    pub cpu_speed: f64,
    pub latency_s: f64,
    pub bandwidth: f64,
    pub time_s: Breakdown,
    /// The part of the time that comes from comparing the recording with its own replay.
    pub correction_s: f64,
    /// Of the run's heaviest phase, if the whole run slows down alike.
    pub time_per_iteration_s: Option<f64>,
    pub cost: Option<f64>,
    pub currency: Option<String>,
    pub caveats: Vec<Caveat>,
    #[serde(flatten)]
    pub curves: Option<Curves>,
}

/// The parts add up to the predicted time.
#[derive(Clone, Copy, Serialize)]
pub struct Breakdown {
    pub compute: f64,
    /// Asleep, in I/O or preempted.
    pub other: f64,
    /// What is left of MPI on an ideal network.
    pub waiting: f64,
    /// What the network adds if every message is empty, and what their sizes add to that.
    pub latency: f64,
    pub bandwidth: f64,
}

/// Without a platform, the changes apply to the recording's own.
pub fn predict(
    run: &RecordedRun,
    platforms: &[Platform],
    overrides: &PlatformOverrides,
    with_curves: bool,
) -> Prediction {
    let caveats = caveats::of_recording(run, overrides.is_dedicated);
    let forecast = |platform| forecast(run, platform, overrides, &caveats, with_curves);
    let mut forecasts: Vec<Forecast> = platforms.iter().map(forecast).collect();
    if platforms.is_empty() {
        let is_given = overrides.latency_s.and(overrides.bandwidth).is_some();
        let platform = plain_platform(if is_given { 1.0 } else { own_slowness(run) });
        let mut only = self::forecast(run, &platform, overrides, &caveats, with_curves);
        let message = "the network's figures that were not given are roughly fitted to the recording; `calibrate` measures them";
        only.caveats
            .extend((!is_given).then(|| Caveat::new(CaveatKind::Fitted, false, message)));
        forecasts.push(only);
    }
    forecasts.sort_by(|a, b| a.predicted_s.total_cmp(&b.predicted_s));
    let mut all = caveats
        .iter()
        .chain(forecasts.iter().flat_map(|it| &it.caveats));
    Prediction {
        schema: SCHEMA,
        program: run.report.program.clone(),
        ranks: run.report.ranks.len(),
        measured_s: run.report.elapsed_s,
        tracing_s: run.tracing_s(),
        calls: run.trace.calls(),
        coverage: run.coverage,
        dedicated: overrides.is_dedicated,
        variation: run.variation,
        sound: all.all(|it| !it.unsound),
        caveats,
        platforms: forecasts,
    }
}

fn plain_platform(slowness: f64) -> Platform {
    let link = Link::plain(FITTED_LATENCY_S, FITTED_BANDWIDTH).slowed(slowness);
    Platform {
        name: "custom".to_owned(),
        within_host: Some(Link::memory()),
        between_hosts: Some(link),
        ..Platform::default()
    }
}

/// That of the plain platform on which the run takes as long as it did.
fn own_slowness(run: &RecordedRun) -> f64 {
    let ([mut low, mut high], unchanged) = (FITTED_SLOWNESS, PlatformOverrides::default());
    for _ in 0..FITTING_TRIES {
        let middle = (low * high).sqrt();
        let platform = plain_platform(middle);
        let speed = RelativeSpeed::of(&platform.processor, &run.host, &unchanged);
        let time_s = run.time(&run.target(&platform, &unchanged, speed)).time_s;
        *(if time_s < run.report.elapsed_s - run.tracing_s() {
            &mut low
        } else {
            &mut high
        }) = middle;
    }
    (low * high).sqrt()
}

fn forecast(
    run: &RecordedRun,
    platform: &Platform,
    overrides: &PlatformOverrides,
    caveats: &[Caveat],
    with_curves: bool,
) -> Forecast {
    let speed = RelativeSpeed::of(&platform.processor, &run.host, overrides);
    let target = run.target(platform, overrides, speed);
    let (timing, time_s) = replay(run, &target);
    let predicted_s = timing.time_s;
    // Once the recorded time is given back, the windows stand only for what the network changes.
    let is_of_network =
        |it: &&Caveat| it.kind == CaveatKind::Coverage && run.extrapolation.follows_counts;
    let [of_network, doubt] = [true, false].map(|wanted| {
        total(
            caveats
                .iter()
                .filter(|it| is_of_network(it) == wanted)
                .map(|it| it.doubt),
        )
    });
    let [below_s, above_s] = margins_s(run, &target, (speed, of_network), time_s);
    let own_s = run.report.elapsed_s - run.tracing_s();
    let phases = run.report.characterization.iter().flat_map(|it| &it.phases);
    Forecast {
        name: platform.name.clone(),
        predicted_s,
        low_s: (predicted_s - below_s) / (1.0 + doubt),
        high_s: (predicted_s + above_s) * (1.0 + doubt),
        nominal: platform.nominal,
        hosts: target.hosts,
        cpu_speed: speed.likely,
        latency_s: target.network().latency.0,
        bandwidth: target.network().bandwidth.0,
        time_s,
        correction_s: target.correction_s(),
        time_per_iteration_s: (phases.take(1).find(|it| it.weight >= 0.9 && own_s > 0.0))
            .map(|it| it.time_per_iteration_s * predicted_s / own_s),
        cost: (platform.price.as_ref())
            .map(|it| it.amount * f64::from(target.hosts) * predicted_s / 3600.0),
        currency: platform.price.as_ref().map(|it| it.currency.clone()),
        caveats: platform_caveats(platform, &target, run, speed, timing.deadlocks),
        curves: with_curves.then(|| curves::curves(run, &target, predicted_s)),
    }
}

fn replay(run: &RecordedRun, target: &TargetSystem) -> (RunTiming, Breakdown) {
    let simpler = || [target.without_sizes(), target.ideal()].map(|it| run.time(&it).time_s);
    let (timing, [sizeless_s, ideal_s]) = parallel::join(|| run.time(target), simpler);
    let sizeless_s = sizeless_s.min(timing.time_s);
    let ideal_s = ideal_s.min(sizeless_s);
    let [compute_s, idle_s, preempted_s] = run.outside_mpi_s(target);
    let compute = compute_s.min(ideal_s);
    let other = (idle_s + preempted_s).min(ideal_s - compute);
    let breakdown = Breakdown {
        compute,
        other,
        waiting: ideal_s - compute - other,
        latency: sizeless_s - ideal_s,
        bandwidth: timing.time_s - sizeless_s,
    };
    (timing, breakdown)
}

/// How much shorter and how much longer the run may be. The processor, the network and other processes vary apart
/// from each other.
fn margins_s(
    run: &RecordedRun,
    target: &TargetSystem,
    (speed, doubt): (RelativeSpeed, f64),
    parts: Breakdown,
) -> [f64; 2] {
    let unsteadiness = 1.0 + DEVIATIONS * run.variation.clamp(VARIATIONS[0], VARIATIONS[1]);
    let slowness = [
        speed.likely / speed.range[1] / unsteadiness,
        speed.likely / speed.range[0] * unsteadiness,
    ];
    let link = 1.0 + target.network().uncertainty.0.hypot(doubt);
    let [.., preempted_s] = run.outside_mpi_s(target);
    [(slowness[0], 1.0 / link), (slowness[1], link)].map(|(processor, link)| {
        let computing_s = (parts.compute + parts.waiting) * (processor - 1.0);
        computing_s
            .hypot((parts.latency + parts.bandwidth) * (link - 1.0))
            .hypot(preempted_s.min(parts.other))
    })
}

fn platform_caveats(
    platform: &Platform,
    target: &TargetSystem,
    run: &RecordedRun,
    speed: RelativeSpeed,
    deadlocks: u64,
) -> Vec<Caveat> {
    let shares_hosts = (target.hosts as usize) < run.report.ranks.len();
    [
        (platform.nominal, CaveatKind::Nominal, false, "typical figures, not measured ones; `calibrate` measures a real platform"),
        (
            target.hosts > 1 && platform.between_hosts.is_none(),
            CaveatKind::MissingLink,
            true,
            "the ranks need several hosts, but it has no [between_hosts], so [within_host] stands in; calibrate on two hosts, or raise ranks_per_host",
        ),
        (
            shares_hosts && platform.within_host.is_none(),
            CaveatKind::MissingLink,
            false,
            "it has no [within_host], so a nominal shared memory stands in",
        ),
        (
            speed.range[0] != speed.range[1],
            CaveatKind::Processor,
            false,
            "computing is scaled by two brief measures of another processor; give its `speed` if you know it for this program",
        ),
        (
            deadlocks > 0,
            CaveatKind::Deadlock,
            true,
            "the program relies on sends being buffered that exceed its eager limit, and may hang there",
        ),
    ]
    .into_iter()
    .filter(|it| it.0)
    .map(|(_, kind, unsound, message)| Caveat::new(kind, unsound, message))
    .collect()
}
