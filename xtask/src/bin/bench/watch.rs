//! What the service costs, idle and with a stream of jobs, and what it makes of real programs.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use kpx_tests::corpus::{Case, Plant, RealProgram};
use kpx_tests::{Cluster, Json, Mpi, Report, Stage, Watcher, descendants, kpx_trace, wait_for};
use procfs::process::Process;
use serde_json::Value;

use crate::table::{MIB, Target, Unit, attempt, row};
use crate::{corpus, job, pause};

const BUDGET: f64 = 0.002;
const IDLE_S: f64 = 70.0;
/// Of the jobs of the stream, in turn. With Slurm's own time, 200 of them and the unwatched ones take half an hour.
const LENGTHS_S: [f64; 10] = [0.3, 1.0, 2.0, 3.0, 4.0, 5.0, 7.0, 9.0, 12.0, 20.0];
/// The jobs of one round in so many opt out, which leaves 20 rounds that are watched.
const ROUNDS: usize = 27;
const UNWATCHED_ONE_IN: usize = 4;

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

/// The large budget gives the fastest sampling, and lets the worker take up every child.
pub fn memory() {
    let cluster = Cluster::bare();
    let watcher = Watcher::start(&cluster, "n01", &["--name=^ever_new$", "--budget=20%"]);
    let mpi = Mpi::mpich();
    let command = mpi.mpirun(1, job::program("ever_new.c").build(&mpi));
    let _job = cluster.stage.spawn(&mut cluster.on_host("n01", &command));
    let worker = wait_for("the worker", || watcher.workers().pop());
    let most_in_a_minute = || {
        let heaps = (0..60).map(|_| {
            pause(1.0);
            memory_bytes(worker)[1]
        });
        heaps.fold(0.0, f64::max)
    };
    let heaps = [(); 6].map(|()| most_in_a_minute());
    row(
        "The worker's heap",
        Unit::Mebibytes,
        &heaps[5..],
        Target::None,
    );
    row(
        "In the sixth minute, against the second",
        Unit::Ratio,
        &[heaps[5] / heaps[1]],
        Target::AtMost(1.05),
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
    let watchers = ["n01", "n02"].map(|host| Watcher::start(&cluster, host, &[]));
    // Slurm and this program keep off the short jobs' core.
    let own = std::process::id() as i32;
    for pid in descendants(own).into_iter().chain([own]) {
        let cpu = if pid == watchers[0].pid { "0" } else { "1" };
        stage.run(Command::new("taskset").args(["-acp", cpu, &pid.to_string()]));
    }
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
    let (start, before_s) = (Instant::now(), cpu_s(&watchers[1]));
    let (mut rounds, mut memory, mut watched_s, mut spent_s) =
        ([Vec::new(), Vec::new()], Vec::new(), 0.0, 0.0);
    for round in 0..ROUNDS {
        let is_unwatched = round % UNWATCHED_ONE_IN == 1;
        let (round_start, earlier_s, mut shares) = (Instant::now(), cpu_s(&watchers[0]), [0.0; 2]);
        for (place, length_s) in LENGTHS_S.into_iter().enumerate() {
            let (mut command, number) = (srun("n01", "0"), round * LENGTHS_S.len() + place);
            command.env("KPX_WATCH", if is_unwatched { "0" } else { "1" });
            command
                .arg(&program)
                .args([length_s.to_string(), number.to_string()]);
            stage.run(&mut command).success();
            for (share, key) in shares.iter_mut().zip(["queued_s", "lost_s"]) {
                *share += stage.notes(number)[key] / LENGTHS_S.iter().sum::<f64>();
            }
        }
        rounds[usize::from(is_unwatched)].push(shares);
        if !is_unwatched {
            watched_s += round_start.elapsed().as_secs_f64();
            spent_s += cpu_s(&watchers[0]) - earlier_s;
        }
        memory.push(memories(&watchers));
    }
    let elapsed_s = start.elapsed().as_secs_f64();
    row("Length", Unit::Seconds, &[elapsed_s], Target::None);
    for (place, what) in ["waits for its core", "loses in all"]
        .into_iter()
        .enumerate()
    {
        for (kind, rounds) in ["watched", "opted-out"].into_iter().zip(&rounds) {
            let shares = Vec::from_iter(rounds.iter().map(|it| it[place]));
            row(
                &format!("Time that a round of {kind} jobs {what}"),
                Unit::Percent,
                &shares,
                Target::None,
            );
        }
    }
    row(
        "CPU time for the stream, of the watched jobs' time",
        Unit::Percent,
        &[spent_s / watched_s],
        Target::AtMost(BUDGET),
    );
    row(
        "CPU time for the long job",
        Unit::Percent,
        &[(cpu_s(&watchers[1]) - before_s) / elapsed_s],
        Target::AtMost(BUDGET),
    );
    describe_growth(&memory);
    describe_recordings(&cluster);
}

fn memories([stream, long]: &[Watcher; 2]) -> [[f64; 2]; 3] {
    [stream.pid, long.pid, long.workers()[0]].map(memory_bytes)
}

/// Takes the memories after each round.
fn describe_growth(memory: &[[[f64; 2]; 3]]) {
    let names = [
        "The stream's service",
        "The long job's service",
        "Its worker",
    ];
    for (place, name) in names.into_iter().enumerate() {
        let [all, heap] = memory[ROUNDS - 1][place];
        row(
            &format!("{name}: memory"),
            Unit::Mebibytes,
            &[all],
            Target::None,
        );
        row(
            &format!("{name}: heap"),
            Unit::Mebibytes,
            &[heap],
            Target::None,
        );
        for rounds in [3, ROUNDS / 2] {
            row(
                &format!("{name}: heap, against that after {rounds} rounds"),
                Unit::Ratio,
                &[heap / memory[rounds - 1][place][1]],
                Target::AtMost(1.05),
            );
        }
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
    let reported = short.iter().filter(|it| it["efficiency"].is_number());
    // The long job is Slurm's first.
    let length_s = |job: &&&Value| {
        LENGTHS_S[(job["job"].text().parse::<usize>().expect("an id") - 2) % LENGTHS_S.len()]
    };
    for wanted_s in LENGTHS_S {
        let count = reported
            .clone()
            .filter(|it| length_s(it) == wanted_s)
            .count();
        row(
            &format!("Of 20 jobs of {wanted_s} s, those with an efficiency"),
            Unit::Count,
            &[count as f64],
            Target::None,
        );
    }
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
