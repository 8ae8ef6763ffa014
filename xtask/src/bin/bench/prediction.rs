//! Predictions against SimGrid's, and their speed.

use std::time::Instant;

use kpx_tests::{Json, Mpi, Stage, Tracer, predict, predicted_and_simgrid_s};

use crate::generated;
use crate::other_networks::{CORPUS, PLANTED};
use crate::table::{Target, Unit, median, row};

/// Those of a prediction without curves.
const REPLAYS_A_PLATFORM: usize = 3;

pub fn against_simgrid() {
    for subject in PLANTED.iter().chain(&CORPUS[..2]) {
        let stage = Stage::default();
        let mut tracer = Tracer::launch(
            &stage,
            Mpi::open_mpi()
                .mpirun(2, "env")
                .args(subject.prepare(&stage)),
            &["--exact"],
        );
        tracer.report();
        let [predicted_s, replayed_s] = predicted_and_simgrid_s(&tracer.recording, 100, 400);
        let difference = replayed_s / predicted_s - 1.0;
        row(
            &format!("{}: difference", subject.name()),
            Unit::Percent,
            &[difference],
            Target::Within(0.1),
        );
    }
}

/// Gives the time a call of one replay.
fn speed_of(ranks: u32, millions: usize, rounds: usize) -> f64 {
    let stage = Stage::default();
    let path = stage.path("generated.kpx");
    let calls = generated::write(&[&path], ranks, millions * 1_000_000) as f64;
    let time_s = |platforms: usize| {
        let mut options = vec!["--no-curves", "--ranks-per-host", "10", "--platform"];
        options.extend(vec!["infiniband-200g"; platforms]);
        let start = Instant::now();
        let replayed = predict(&path, &options)["calls"].number();
        assert!(
            replayed >= 0.99 * calls,
            "{replayed} of {calls} calls were replayed"
        );
        start.elapsed().as_secs_f64()
    };
    let more = 1 + 8 / millions;
    let times_s: Vec<[f64; 2]> = (0..rounds).map(|_| [1, 1 + more].map(time_s)).collect();
    let rate =
        |times_s: &[f64; 2]| (more * REPLAYS_A_PLATFORM) as f64 * calls / (times_s[1] - times_s[0]);
    let (rates, label) = (
        Vec::from_iter(times_s.iter().map(rate)),
        format!("{ranks} ranks, {millions} million calls"),
    );
    row(
        &format!("{label}: calls replayed/s"),
        Unit::Count,
        &rates,
        Target::AtLeast(5e6),
    );
    let whole_s: Vec<f64> = times_s.iter().map(|it| it[0]).collect();
    row(
        &format!("{label}: the whole command"),
        Unit::Seconds,
        &whole_s,
        Target::AtMost(8.0),
    );
    1.0 / median(&rates)
}

pub fn speed(rounds: usize) {
    let [short, long, wide] =
        [(100, 1), (100, 10), (1000, 10)].map(|it| speed_of(it.0, it.1, rounds));
    let ratio = |label, value| row(label, Unit::Ratio, &[value], Target::AtMost(1.2));
    ratio("Time a call, 10 against 1 million calls", long / short);
    ratio("Time a call, 1,000 against 100 ranks", wide / long);
}
