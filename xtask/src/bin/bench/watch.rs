//! What the service costs, idle and with a stream of jobs, and what it makes of real programs.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use kpx_tests::corpus::{Case, Plant, RealProgram};
use kpx_tests::{Cluster, Json, Mpi, Report, Stage, Watcher, kpx_trace, run, wait_for};
use procfs::process::Process;

use crate::table::{MIB, Target, Unit, attempt, row};
use crate::{corpus, job, pause};

const BUDGET: f64 = 0.002;
const IDLE_S: f64 = 70.0;
/// Of the jobs of the stream, in turn. With Slurm's own time, 200 of them and the unwatched ones take half an hour.
const LENGTHS_S: [f64; 10] = [0.3, 1.0, 2.0, 3.0, 4.0, 5.0, 7.0, 9.0, 12.0, 20.0];
const JOBS: usize = 200;
/// After so many rounds of those lengths comes one of jobs that opt out.
const ROUNDS_PER_UNWATCHED: usize = 5;

/// Of the service, with its workers, whether they have ended or not.
fn cpu_s(watcher: &Watcher) -> f64 {
    let pids = watcher.workers().into_iter().chain([watcher.pid]);
    let tasks = pids
        .filter_map(|it| Process::new(it).ok()?.tasks().ok())
        .flatten()
        .flatten();
    let live_ns: u64 = tasks
        .filter_map(|it| Some(it.schedstat().ok()?.sum_exec_runtime))
        .sum();
    let stat = Process::new(watcher.pid)
        .and_then(|it| it.stat())
        .expect("read the service's stat");
    live_ns as f64 / 1e9 + (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64
}

/// All of it, and the part that is no file's.
fn memory_bytes(pid: i32) -> [f64; 2] {
    let status = Process::new(pid)
        .and_then(|it| it.status())
        .expect("read a process's status");
    [status.vmrss, status.rssanon].map(|it| it.unwrap_or(0) as f64 * 1024.0)
}

fn reported_cost(folder: &Path) -> f64 {
    Report::of_recording(folder)["overhead"]["estimated"].number()
}

pub fn idle() {
    let cluster = Cluster::with_slurm();
    let watcher = Watcher::start(&cluster, "n01", &["--name=^absent$"]);
    pause(2.0);
    let before_s = cpu_s(&watcher);
    pause(IDLE_S);
    row(
        "CPU time with no job",
        Unit::Percent,
        &[(cpu_s(&watcher) - before_s) / IDLE_S],
        Target::AtMost(0.0005),
    );
    row(
        "Memory",
        Unit::Mebibytes,
        &memory_bytes(watcher.pid)[..1],
        Target::AtMost(30.0 * MIB),
    );
}

/// An alarm gets thirty times less patience than by default, as the runs are short.
pub fn real_programs() {
    let cluster = Cluster::bare();
    let watcher = Watcher::start(&cluster, "n01", &["--name=^mpirun", "--stuck-after=1s"]);
    let mut seen = Vec::new();
    for case in corpus::cases() {
        let length = match (case.program, case.plant) {
            (RealProgram::Meep, _) => 60,
            (RealProgram::OpenFoam, _) => 24,
            (_, Plant::Output | Plant::Pme | Plant::Uneven) => 4,
            _ => 8,
        };
        let case = Case { length, ..case };
        attempt(&case.to_string(), || {
            let stage = Stage::default();
            stage
                .run(&mut cluster.on_host("n01", &case.prepare(&stage)))
                .success();
            let job = wait_for("the job's end", || {
                let jobs = Watcher::jobs(kpx_trace(), &cluster.stage.path("jobs"));
                jobs.into_iter()
                    .find(|it| it["state"] == "ended" && !seen.contains(&it["job"]))
            });
            let (label, folder) = (
                format!(
                    "{case}: cost over {:.1} s, with {}",
                    job["elapsed_s"].number(),
                    job["finding"]["kind"].as_str().unwrap_or("no finding")
                ),
                cluster.stage.path("jobs").join(job["job"].text()),
            );
            row(
                &label,
                Unit::Percent,
                &[reported_cost(&folder)],
                Target::AtMost(BUDGET),
            );
            seen.push(job["job"].clone());
        });
    }
    let alarms = watcher.stop().matches("is stuck").count();
    row("Alarms", Unit::Count, &[alarms as f64], Target::AtMost(0.0));
}

/// Each host has one core, which its service shares with its jobs: short ones on n01, and LAMMPS throughout on n02.
pub fn stream() {
    let (cluster, stage) = (Cluster::with_slurm(), Stage::default());
    let watchers = [("n01", 0), ("n02", 1)].map(|(host, cpu)| {
        let watcher = Watcher::start(&cluster, host, &[]);
        run(Command::new("taskset").args(["-acp", &cpu.to_string(), &watcher.pid.to_string()]));
        watcher
    });
    let srun = |host: &str, cpu: &str| {
        let mut command = cluster.login("srun");
        command.args(["--mpi=pmi2", "--nodelist", host, "taskset", "-c", cpu]);
        command
    };
    let lammps = Case {
        ranks: 1,
        steps: 100_000_000,
        ..Case::new(RealProgram::Lammps, Plant::Nothing)
    };
    let mut long = srun("n02", "1");
    long.args([
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--bind-to",
        "none",
        "-np",
        "1",
        "env",
    ])
    .args(lammps.words(&stage));
    let _long = stage.spawn(&mut long);
    let program = job::program("undisturbed.c").build(&Mpi::mpich());
    let (start, before_s) = (Instant::now(), watchers.each_ref().map(cpu_s));
    let (mut rounds, mut early, mut watched_s) = ([Vec::new(), Vec::new()], None, 0.0);
    for round in 0..JOBS / LENGTHS_S.len() * (ROUNDS_PER_UNWATCHED + 1) / ROUNDS_PER_UNWATCHED {
        let is_unwatched = round % (ROUNDS_PER_UNWATCHED + 1) == ROUNDS_PER_UNWATCHED / 2;
        let (round_start, mut lost_s) = (Instant::now(), 0.0);
        for (place, length_s) in LENGTHS_S.into_iter().enumerate() {
            let (mut command, number) = (srun("n01", "0"), round * LENGTHS_S.len() + place);
            command.env("KPX_WATCH", if is_unwatched { "0" } else { "1" });
            stage
                .run(
                    command
                        .arg(&program)
                        .args([length_s.to_string(), number.to_string()]),
                )
                .success();
            lost_s += stage.notes(number)["lost_s"];
        }
        rounds[usize::from(is_unwatched)].push(lost_s / LENGTHS_S.iter().sum::<f64>());
        watched_s += if is_unwatched {
            0.0
        } else {
            round_start.elapsed().as_secs_f64()
        };
        if round == 2 {
            early = Some(memories(&watchers));
        }
    }
    let elapsed_s = start.elapsed().as_secs_f64();
    row("Length", Unit::Seconds, &[elapsed_s], Target::None);
    row(
        "Time that a round of watched jobs loses",
        Unit::Percent,
        &rounds[0],
        Target::None,
    );
    row(
        "The same for jobs that opt out",
        Unit::Percent,
        &rounds[1],
        Target::None,
    );
    row(
        "CPU time for the stream, of the watched jobs' time",
        Unit::Percent,
        &[(cpu_s(&watchers[0]) - before_s[0]) / watched_s],
        Target::AtMost(BUDGET),
    );
    row(
        "CPU time for the long job",
        Unit::Percent,
        &[(cpu_s(&watchers[1]) - before_s[1]) / elapsed_s],
        Target::AtMost(BUDGET),
    );
    describe_growth(early.expect("three rounds"), memories(&watchers));
    describe_recordings(&cluster);
}

fn memories([stream, long]: &[Watcher; 2]) -> [[f64; 2]; 3] {
    [stream.pid, long.pid, long.workers()[0]].map(memory_bytes)
}

fn describe_growth(early: [[f64; 2]; 3], late: [[f64; 2]; 3]) {
    let names = [
        "The stream's service",
        "The long job's service",
        "Its worker",
    ];
    for ((name, late), early) in names.into_iter().zip(late).zip(early) {
        row(
            &format!("{name}: memory"),
            Unit::Mebibytes,
            &late[..1],
            Target::None,
        );
        row(
            &format!("{name}: heap, against that after three rounds"),
            Unit::Ratio,
            &[late[1] / early[1]],
            Target::AtMost(1.05),
        );
    }
}

fn describe_recordings(cluster: &Cluster) {
    let (folder, start) = (cluster.stage.path("jobs"), Instant::now());
    let jobs = Watcher::jobs(kpx_trace(), &folder);
    row(
        "The time that `jobs` takes",
        Unit::Seconds,
        &[start.elapsed().as_secs_f64()],
        Target::None,
    );
    let (long, short): (Vec<_>, Vec<_>) = jobs.iter().partition(|it| it["program"] == "lmp");
    let reported = short
        .iter()
        .filter(|it| it["efficiency"].is_number())
        .count();
    row(
        "Jobs of the stream with an efficiency",
        Unit::Count,
        &[reported as f64],
        Target::None,
    );
    let long = folder.join(long[0]["job"].text());

    row(
        "The long job's reported cost",
        Unit::Percent,
        &[reported_cost(&long)],
        Target::AtMost(BUDGET),
    );
    let bytes = long
        .join("n02.kpx")
        .metadata()
        .expect("measure a recording")
        .len();
    row(
        "Its recording",
        Unit::Mebibytes,
        &[bytes as f64],
        Target::None,
    );
}
