//! Predictions from shared memory, against runs over TCP between the test hosts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::thread::sleep;

use kpx_tests::corpus::RealProgram::{Cp2k, Gpaw, Gromacs, Lammps, Meep, OpenFoam};
use kpx_tests::corpus::{Case, LATE, Plant, RealProgram, Start};
use kpx_tests::{Cluster, Json, Mpi, Report, Stage, Tracer, calibrate, kpx_trace, predict};

use crate::table::{Target, Unit, attempt, median, row};

const TARGETS: [(&str, Option<&str>); 3] = [
    ("unshaped", None),
    ("1 Gbit/s", Some("1gbit")),
    ("200 Mbit/s", Some("200mbit")),
];

#[derive(Clone, Copy)]
pub enum Subject {
    /// A program of the tests, and its arguments.
    Planted(&'static str, &'static str),
    Real(RealProgram),
}

pub const PLANTED: [Subject; 3] = [
    Subject::Planted("shapes.c", "halo_1 300 2000000 48000"),
    Subject::Planted("shapes.c", "all_to_all 100 6000000 262144"),
    Subject::Planted("shapes.c", "pipeline 300 2000000 131072"),
];
/// HPCC is left out, as it fits its work to the network's speed.
pub const CORPUS: [Subject; 4] = [
    Subject::Real(Lammps),
    Subject::Real(Gromacs),
    Subject::Real(OpenFoam),
    Subject::Real(Gpaw),
];
/// These have no part in shaping the model.
pub const SET_ASIDE: [Subject; 2] = [Subject::Real(Cp2k), Subject::Real(Meep)];

impl Subject {
    pub fn name(self) -> String {
        match self {
            Self::Planted(_, words) => words.split(' ').next().unwrap_or(words).into(),
            Self::Real(program) => Case::new(program, Plant::Nothing).to_string(),
        }
    }

    /// Puts its input on the stage, and gives the words that follow `env`.
    pub fn prepare(self, stage: &Stage) -> Vec<OsString> {
        match self {
            Self::Planted(source, arguments) => {
                let program = Mpi::open_mpi().build(source).into();
                [program]
                    .into_iter()
                    .chain(arguments.split(' ').map(OsString::from))
                    .collect()
            }
            Self::Real(program) => Case::new(program, Plant::Nothing).words(stage),
        }
    }
}

/// A run's times without tracing, for its mean rank.
#[derive(Clone, Copy)]
struct Times {
    elapsed_s: f64,
    compute_s: f64,
    /// The rest outside MPI.
    other_s: f64,
}

impl Times {
    fn of(report: &Report) -> Self {
        let part_s = |part| (report.part(0, part) + report.part(1, part)) / 2.0;
        Self {
            elapsed_s: report.elapsed() - part_s("tracing"),
            compute_s: part_s("compute"),
            other_s: ["preempted", "io", "sleep", "lock"]
                .map(part_s)
                .iter()
                .sum(),
        }
    }
}

struct Recording {
    path: PathBuf,
    times: Times,
    /// The whole run's length over the window's. An attach takes that from a launched run, as it slows its own.
    scale: f64,
    _stage: Stage,
}

fn record(subject: Subject, start: Start) -> Recording {
    let (stage, mpi) = (Stage::default(), Mpi::open_mpi());
    let (words, mut command) = (subject.prepare(&stage), mpi.mpirun(2, "env"));
    let (report, tracer);
    if start == Start::Launched {
        let mut launcher = Tracer::launch(&stage, command.args(words), &[]);
        (report, tracer) = (launcher.report(), launcher);
    } else {
        let mut job = stage.spawn(command.args(words));
        sleep(LATE);
        let mut attached = Tracer::attach(&stage, &[job.pid()], &["-d", "5s"]);
        job.wait().success();
        (report, tracer) = (attached.report(), attached);
    }
    Recording {
        path: tracer.recording,
        times: Times::of(&report),
        scale: 1.0,
        _stage: stage,
    }
}

fn run_on(cluster: &Cluster, subject: Subject) -> Times {
    let stage = Stage::default();
    let mut command = cluster.mpirun(kpx_trace().get_program());
    stage
        .run(
            command
                .args(["-o", "run/", "--", "env"])
                .args(subject.prepare(&stage)),
        )
        .success();
    Times::of(&Report::of_recording(&stage.path("run")))
}

/// One prediction against one run.
struct Trial {
    error: f64,
    /// With that run's computing put in.
    own_error: f64,
    holds: bool,
    /// Half the interval, as a share.
    width: f64,
}

impl Recording {
    /// The whole run's time, and its interval.
    fn predict(&self, platform: &str, cpu_speed: f64) -> [f64; 3] {
        let prediction = predict(
            &self.path,
            &[
                "--no-curves",
                "--platform",
                platform,
                "--cpu-speed",
                &cpu_speed.to_string(),
            ],
        );
        ["predicted_s", "low_s", "high_s"]
            .map(|it| self.scale * prediction["platforms"][0][it].number())
    }

    fn trial(&self, platform: &str, real: Times) -> Trial {
        let [predicted_s, low_s, high_s] = self.predict(platform, 1.0);
        let computing_s = (real.compute_s + real.other_s) / self.scale - self.times.other_s;
        Trial {
            error: predicted_s / real.elapsed_s - 1.0,
            own_error: self.predict(platform, self.times.compute_s / computing_s)[0]
                / real.elapsed_s
                - 1.0,
            holds: (low_s..=high_s).contains(&real.elapsed_s),
            width: (high_s - low_s) / 2.0 / predicted_s,
        }
    }
}

pub fn accuracy(subjects: &[Subject], rounds: usize) {
    let cluster = Cluster::with_sshd();
    let file = |name: &str| cluster.stage.path(name).display().to_string();
    let (own, platforms) = (file("own.toml"), ["0.toml", "1.toml", "2.toml"].map(file));
    calibrate(
        &Mpi::open_mpi().mpirun(2, "env"),
        "mpicc.openmpi",
        own.as_ref(),
    );
    for ((_, rate), file) in TARGETS.iter().zip(&platforms) {
        cluster.shape(*rate);
        calibrate(&cluster.mpirun("env"), "mpicc.openmpi", file.as_ref());
    }
    let mut by_start = BTreeMap::<Start, Vec<Vec<Trial>>>::new();
    for &subject in subjects {
        attempt(&subject.name(), || {
            let trials = measure(&cluster, subject, (&own, &platforms), rounds);
            (trials.into_iter())
                .for_each(|((start, _), it)| by_start.entry(start).or_default().push(it));
        });
    }
    by_start
        .iter()
        .for_each(|(start, cases)| summarise(*start, cases));
}

/// Returns the trials by how the recording began, and by target.
fn measure(
    cluster: &Cluster,
    subject: Subject,
    (own, platforms): (&str, &[String; 3]),
    rounds: usize,
) -> BTreeMap<(Start, usize), Vec<Trial>> {
    let (name, mut trials) = (subject.name(), BTreeMap::<_, Vec<Trial>>::new());
    let (mut own_errors, mut real_s) = ([vec![], vec![]], TARGETS.map(|_| Vec::new()));
    // A planted program is over before a late attach.
    let starts = &[Start::Launched, Start::AttachedLate]
        [..1 + usize::from(matches!(subject, Subject::Real(_)))];
    for _ in 0..rounds {
        let mut recordings = Vec::from_iter(starts.iter().map(|&it| record(subject, it)));
        let whole_s = recordings[0].times.elapsed_s;
        recordings
            .iter_mut()
            .for_each(|it| it.scale = whole_s / it.times.elapsed_s);
        let replayed =
            &predict(&recordings[0].path, &["--no-curves", "--platform", own])["platforms"][0];
        let [predicted_s, correction_s] =
            ["predicted_s", "correction_s"].map(|it| replayed[it].number());
        own_errors[0].push(predicted_s / whole_s - 1.0);
        own_errors[1].push((predicted_s - correction_s) / whole_s - 1.0);
        for (target, (_, rate)) in TARGETS.into_iter().enumerate() {
            cluster.shape(rate);
            let real = run_on(cluster, subject);
            real_s[target].push(real.elapsed_s);
            for (&start, recording) in starts.iter().zip(&recordings) {
                trials
                    .entry((start, target))
                    .or_default()
                    .push(recording.trial(&platforms[target], real));
            }
        }
    }
    row(
        &format!("{name}, its own platform: error"),
        Unit::Percent,
        &own_errors[0],
        Target::Within(0.01),
    );
    row(
        "↳ without the correction",
        Unit::Percent,
        &own_errors[1],
        Target::None,
    );
    for (target, (label, _)) in TARGETS.into_iter().enumerate() {
        row(
            &format!("{name}, {label}: real time"),
            Unit::Seconds,
            &real_s[target],
            Target::None,
        );
        for &start in starts {
            let of =
                |part: fn(&Trial) -> f64| Vec::from_iter(trials[&(start, target)].iter().map(part));
            row(
                &format!("↳ {start:?}: whole error"),
                Unit::Percent,
                &of(|it| it.error),
                Target::None,
            );
            row(
                &format!("↳ {start:?}: the model's own"),
                Unit::Percent,
                &of(|it| it.own_error),
                Target::Within(0.06),
            );
        }
    }
    trials
}

/// A case is a program on a target, and counts with the median of its trials.
fn summarise(start: Start, cases: &[Vec<Trial>]) {
    let sizes = |part: fn(&Trial) -> f64| {
        Vec::from_iter(
            cases
                .iter()
                .map(|it| median(&Vec::from_iter(it.iter().map(part))).abs()),
        )
    };
    let all = || cases.iter().flatten();
    let held = all().filter(|it| it.holds).count() as f64 / all().count() as f64;
    row(
        &format!("{start:?}: whole error"),
        Unit::Percent,
        &sizes(|it| it.error),
        Target::None,
    );
    row(
        &format!("{start:?}: the model's own error"),
        Unit::Percent,
        &sizes(|it| it.own_error),
        Target::AtMost(0.02),
    );
    row(
        &format!("{start:?}: intervals that hold"),
        Unit::Percent,
        &[held],
        Target::AtLeast(0.85),
    );
    row(
        &format!("{start:?}: half an interval"),
        Unit::Percent,
        &sizes(|it| it.width),
        Target::None,
    );
}
