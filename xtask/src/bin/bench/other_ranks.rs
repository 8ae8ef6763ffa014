//! Predictions from ranks that shared CPUs: for a core each, and for more ranks.

use std::path::{Path, PathBuf};
use std::process::Command;

use kpx_tests::corpus::RealProgram::Lammps;
use kpx_tests::{Json, Mpi, Report, Stage, Tracer, predict};

use crate::other_networks::{PLANTED, Subject};
use crate::table::{Target, Unit, attempt, row};

const SCALED: [Subject; 4] = [
    Subject::Planted("scaling.c", "serial 50 40000000"),
    Subject::Planted("scaling.c", "replicated 50 20000000"),
    Subject::Planted("scaling.c", "gathering 50 40000000"),
    Subject::Real(Lammps),
];
const PLATFORMS: [&str; 2] = ["one-host", "ethernet-1g"];

fn record(stage: &Stage, job: &Command, options: &[&str]) -> (PathBuf, Report) {
    let mut tracer = Tracer::launch(stage, job, options);
    let report = tracer.report();
    (tracer.recording, report)
}

fn dedicated_s(recording: &Path, platform: &str) -> f64 {
    predict(
        recording,
        &["--dedicated", "--no-curves", "--platform", platform],
    )["platforms"][0]["predicted_s"]
        .number()
}

pub fn dedicated(rounds: usize) {
    for subject in PLANTED.into_iter().chain([Subject::Real(Lammps)]) {
        attempt(&subject.name(), || {
            let error = |_| {
                let (stage, mut job) = (Stage::default(), Mpi::open_mpi().mpirun(2, "env"));
                let words = subject.prepare(&stage);
                let mut crowded = Mpi::open_mpi().mpirun(2, "taskset");
                crowded
                    .env("OMPI_MCA_mpi_yield_when_idle", "1")
                    .args(["-c", "0", "env"])
                    .args(&words);
                let predicted_s = dedicated_s(&record(&stage, &crowded, &[]).0, PLATFORMS[0]);
                let (_, real) = record(&stage, job.args(&words), &[]);
                predicted_s / (real.elapsed() - real.part(0, "tracing")) - 1.0
            };
            let label = format!("{}: from one core, against two", subject.name());
            row(
                &label,
                Unit::Percent,
                &Vec::from_iter((0..rounds).map(error)),
                Target::Within(0.1),
            );
        });
    }
}

pub fn more_ranks(rounds: usize) {
    for subject in SCALED {
        attempt(&subject.name(), || {
            let (mut errors, mut held) = (PLATFORMS.map(|_| Vec::new()), Vec::new());
            for _ in 0..rounds {
                let stage = Stage::default();
                let on = |ranks| {
                    record(
                        &stage,
                        Mpi::open_mpi()
                            .mpirun(ranks, "env")
                            .args(subject.prepare(&stage)),
                        &["--exact"],
                    )
                    .0
                };
                let [first, others @ .., largest] = [2, 4, 8, 32].map(on);
                let others = others.map(|it| it.display().to_string());
                for (platform, errors) in PLATFORMS.into_iter().zip(&mut errors) {
                    let fit = predict(
                        &first,
                        &[
                            &others[0],
                            &others[1],
                            "--ranks",
                            "32",
                            "--platform",
                            platform,
                        ],
                    );
                    let (fitted, replayed_s) = (
                        fit["platforms"][0]["counts"].item("ranks", 32),
                        dedicated_s(&largest, platform),
                    );
                    errors.push(fitted["predicted_s"].number() / replayed_s - 1.0);
                    held.push(f64::from(
                        (fitted["low_s"].number()..=fitted["high_s"].number())
                            .contains(&replayed_s),
                    ));
                }
            }
            for (platform, errors) in PLATFORMS.into_iter().zip(errors) {
                row(
                    &format!("{}, {platform}: 2 to 8 ranks against 32", subject.name()),
                    Unit::Percent,
                    &errors,
                    Target::Within(0.15),
                );
            }
            row(
                "↳ intervals that hold",
                Unit::Percent,
                &[held.iter().sum::<f64>() / held.len() as f64],
                Target::AtLeast(0.85),
            );
        });
    }
}
