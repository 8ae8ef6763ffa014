//! How much slower a job runs under kpx and under its peers.
//!
//! Runs of one program differ by more than the budget. So kpx and bpftrace attach to a steady job
//! again and again, and each traced interval is compared with the untraced ones on either side.
//! A preloaded profiler needs a job of its own, and HPCC has phases, so those figures are noisier.

use std::time::Instant;

use kpx_tests::{Job, Json, Tracer};
use procfs::process::Process;

use crate::job::{Atoms, Metered, Speed, Workload, cpu_seconds};
use crate::peers::{self, Bpftrace, Preloaded};
use crate::table::{Target, Unit, attempt, is_collecting, median, row};

/// The span over which the budget holds.
const TRACED_SECONDS: f64 = 2.0;
const UNTRACED_SECONDS: f64 = 0.6;
const PEER_SECONDS: f64 = 0.5;

/// Each budget, and the options that ask for it.
const BUDGETS: [(f64, &[&str]); 2] = [(0.02, &[]), (0.005, &["--budget", "0.5%"])];

pub fn sweep(rounds: usize) {
    for per_second in [100, 1_000, 10_000, 100_000, 1_000_000] {
        steady(
            &format!("{per_second} calls/s"),
            Workload::Sends { per_second },
            rounds,
        );
    }
}

pub fn lammps(rounds: usize) {
    for atoms in [Atoms::Many, Atoms::Few] {
        steady(atoms.label(), Workload::Lammps(atoms), rounds);
    }
}

pub fn ping_pong(rounds: usize) {
    steady("Ping-pong", Workload::PingPong, rounds);
}

pub fn threads(rounds: usize) {
    steady("Parallel regions", Workload::Threads("regions"), rounds);
    steady("Context switches", Workload::Threads("switches"), rounds);
}

/// Measures the interval after a traced one, and gives the mean speed on both its sides.
fn around(job: &Job, untraced: &mut Vec<Speed>) -> Speed {
    let (before, after) = (
        untraced[untraced.len() - 1],
        job.speed_over(UNTRACED_SECONDS),
    );
    untraced.push(after);
    Speed {
        by_wall_clock: before.by_wall_clock.midpoint(after.by_wall_clock),
        by_cpu_time: before.by_cpu_time.midpoint(after.by_cpu_time),
    }
}

/// Prints the rows for each budget, and returns the untraced speeds.
pub fn under_kpx(
    name: &str,
    job: &Job,
    workload: Workload,
    budgets: &[(f64, &[&str])],
    rounds: usize,
) -> Vec<Speed> {
    let mut untraced = vec![job.speed_over(UNTRACED_SECONDS)];
    for &(budget, options) in budgets {
        attempt(name, || {
            let round = |_| {
                let trial = Trial::begin(job, options);
                let traced = job.speed_over(TRACED_SECONDS);
                let mut costs = trial.end(job);
                let untraced = around(job, &mut untraced);

                // Other jobs' ranks spin while they wait for a preempted one, which counts as CPU time.
                if let Workload::Sends { .. } = workload {
                    costs.in_rank = Some(untraced.by_cpu_time / traced.by_cpu_time - 1.0);
                }
                (untraced.by_wall_clock / traced.by_wall_clock - 1.0, costs)
            };
            kpx_rows(name, budget, &(0..rounds).map(round).collect::<Vec<_>>());
        });
    }
    untraced
}

fn steady(name: &str, workload: Workload, rounds: usize) {
    steady_with(name, workload, None, &BUDGETS, rounds);
}

/// With the `recorder`, bpftrace is left out.
pub fn steady_with(
    name: &str,
    workload: Workload,
    recorder: Option<&Preloaded>,
    budgets: &[(f64, &[&str])],
    rounds: usize,
) {
    let job = workload.start(recorder);
    let mut untraced = under_kpx(name, &job, workload, budgets, rounds);
    if let Workload::Threads(mode) = workload {
        let per_round = if mode == "switches" { 2.0 } else { 1.0 };
        let untraced: Vec<_> = untraced
            .iter()
            .map(|it| it.by_wall_clock * per_round)
            .collect();
        row(
            &format!("{name} a second on a CPU, untraced"),
            Unit::Count,
            &untraced,
            Target::None,
        );
        return noise_row(name, &untraced);
    }
    if is_collecting() {
        return noise_row(
            name,
            &Vec::from_iter(untraced.iter().map(|it| it.by_wall_clock)),
        );
    }
    if recorder.is_none() {
        attempt(&format!("{name}, bpftrace"), || {
            let bpftrace = Bpftrace::attach(&job, workload);
            let speeds = peer_speeds(&job, rounds);
            bpftrace.detach();
            peer_row(
                name,
                "bpftrace",
                around(&job, &mut untraced).by_wall_clock,
                &speeds,
            );
        });
    }
    drop(job);
    let untraced: Vec<_> = untraced.iter().map(|speed| speed.by_wall_clock).collect();
    for profiler in peers::preloaded() {
        attempt(&format!("{name}, {}", profiler.name), || {
            let speeds = peer_speeds(&workload.start(Some(&profiler)), rounds);
            peer_row(name, profiler.name, median(&untraced), &speeds);
        });
    }
    noise_row(name, &untraced);
}

fn peer_speeds(job: &Job, rounds: usize) -> Vec<f64> {
    (0..rounds)
        .map(|_| job.speed_over(PEER_SECONDS).by_wall_clock)
        .collect()
}

pub fn hpcc(rounds: usize) {
    hpcc_with(None, &BUDGETS, rounds);
}

pub fn hpcc_with(recorder: Option<&Preloaded>, budgets: &[(f64, &[&str])], rounds: usize) {
    let name = "HPCC";
    let plain = |profiler: Option<&Preloaded>| speed_of_run(&mut Workload::Hpcc.hold(profiler));
    let mut untraced = vec![plain(None)];
    for &(budget, options) in budgets {
        attempt(name, || {
            let round = |_| {
                let mut job = Workload::Hpcc.hold(recorder);
                let trial = Trial::begin(&job, options);
                let speed = speed_of_run(&mut job);
                let costs = trial.end(&job);
                drop(job);
                let (before, after) = (untraced[untraced.len() - 1], plain(None));
                untraced.push(after);
                (before.midpoint(after) / speed - 1.0, costs)
            };
            kpx_rows(name, budget, &(0..rounds).map(round).collect::<Vec<_>>());
        });
    }
    if is_collecting() {
        return noise_row(name, &untraced);
    }
    // One run each, as they take many times as long.
    if recorder.is_none() {
        attempt("HPCC, bpftrace", || {
            let mut job = Workload::Hpcc.hold(None);
            let bpftrace = Bpftrace::attach(&job, Workload::Hpcc);
            let speed = speed_of_run(&mut job);
            bpftrace.detach();
            peer_row(name, "bpftrace", median(&untraced), &[speed]);
        });
    }
    for profiler in peers::preloaded() {
        attempt(&format!("HPCC, {}", profiler.name), || {
            peer_row(
                name,
                profiler.name,
                median(&untraced),
                &[plain(Some(&profiler))],
            );
        });
    }
    noise_row(name, &untraced);
}

/// Lets a held job run up to `MPI_Finalize`, and gives runs a second.
fn speed_of_run(job: &mut Job) -> f64 {
    job.stage.open("start");
    job.reach("end");
    1.0 / job.stage.notes(0)["elapsed_s"]
}

/// One attachment of kpx, from its `Tracing` line to Ctrl-C.
struct Trial {
    tracer: Tracer,
    start: Instant,
    collector_s: f64,
    kernel_s: f64,
}

/// Shares of the traced interval.
struct Costs {
    reported: f64,
    /// The tracer's CPU time.
    collector: f64,
    /// A rank's CPU time in the kernel, where the probes run.
    kernel: f64,
    /// What probes and samples add to a rank's CPU time, where that can be told finely.
    in_rank: Option<f64>,
}

impl Trial {
    fn begin(job: &Job, options: &[&str]) -> Self {
        let tracer = job.attach(options);
        Self {
            start: Instant::now(),
            collector_s: cpu_seconds(tracer.process.pid()),
            kernel_s: mean_kernel_seconds(&job.pids),
            tracer,
        }
    }

    fn end(mut self, job: &Job) -> Costs {
        let seconds = self.start.elapsed().as_secs_f64();
        Costs {
            in_rank: None,
            collector: (cpu_seconds(self.tracer.process.pid()) - self.collector_s) / seconds,
            kernel: (mean_kernel_seconds(&job.pids) - self.kernel_s) / seconds,
            reported: self.tracer.interrupt()["overhead"]["estimated"].number(),
        }
    }
}

fn mean_kernel_seconds(pids: &[i32]) -> f64 {
    let ticks = |&pid| {
        Process::new(pid)
            .and_then(|rank| rank.stat())
            .expect("read a rank's times")
            .stime
    };
    pids.iter().map(ticks).sum::<u64>() as f64
        / procfs::ticks_per_second() as f64
        / pids.len() as f64
}

fn kpx_rows(name: &str, budget: f64, trials: &[(f64, Costs)]) {
    let show = |label: &str, unit, target, figure: fn(f64, &Costs) -> f64| {
        let values = trials
            .iter()
            .map(|(slowdown, costs)| figure(*slowdown, costs));
        row(label, unit, &values.collect::<Vec<_>>(), target);
    };
    let share = |label, figure| show(label, Unit::Percent, Target::None, figure);
    let (inside, near) = (Target::AtMost(budget), Target::Within(0.01));

    let label = format!("**{name}, kpx at {}%**: slowdown", budget * 100.0);
    show(&label, Unit::Percent, inside, |slowdown, _| slowdown);
    share("↳ reported cost", |_, costs| costs.reported);
    show(
        "↳ reported less slowdown",
        Unit::Points,
        near,
        |slowdown, costs| costs.reported - slowdown,
    );
    share("↳ CPU time of the collector", |_, costs| costs.collector);

    let with_collector = |(_, costs): &(f64, Costs)| Some(costs.in_rank? + costs.collector);
    match trials
        .iter()
        .map(with_collector)
        .collect::<Option<Vec<_>>>()
    {
        Some(totals) => row(
            "↳ CPU time of the collector and a rank's probes",
            Unit::Percent,
            &totals,
            inside,
        ),
        None => share("↳ a rank's kernel time, probes included", |_, costs| {
            costs.kernel
        }),
    }
}

fn peer_row(name: &str, peer: &str, untraced: f64, speeds: &[f64]) {
    let slowdowns: Vec<_> = speeds.iter().map(|speed| untraced / speed - 1.0).collect();
    row(
        &format!("{name}, {peer}: slowdown"),
        Unit::Percent,
        &slowdowns,
        Target::None,
    );
}

/// What the method makes of no tracer at all: each untraced interval against the one before.
pub fn noise_row(name: &str, untraced: &[f64]) {
    let changes: Vec<_> = untraced
        .windows(2)
        .map(|pair| pair[0] / pair[1] - 1.0)
        .collect();
    row(
        &format!("{name}, untraced: noise"),
        Unit::Percent,
        &changes,
        Target::None,
    );
}
