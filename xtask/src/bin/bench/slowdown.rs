//! How much slower a job runs under kpx and under its peers.
//!
//! Runs of one program differ by more than the budget. So kpx and bpftrace attach to a steady job
//! again and again, and each traced interval is compared with the untraced ones on either side.
//! A preloaded profiler needs a job of its own, and HPCC has phases, so those figures are noisier.

use std::time::Instant;

use kpx_tests::{Job, Json, Tracer};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use procfs::process::Process;

use crate::job::{Atoms, Metered, Workload};
use crate::peers::{self, Bpftrace, Preloaded};
use crate::table::{Target, Unit, attempt, median, row};

/// The span over which the budget holds.
const TRACED_SECONDS: f64 = 2.0;
const UNTRACED_SECONDS: f64 = 0.6;
const PEER_SECONDS: f64 = 0.3;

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

fn steady(name: &str, workload: Workload, rounds: usize) {
    let job = workload.start(None);
    let mut untraced = vec![job.speed_over(UNTRACED_SECONDS)];
    // Measures the interval after a traced one, and gives the mean speed on both its sides.
    let mut around = || {
        let (before, after) = (
            untraced[untraced.len() - 1],
            job.speed_over(UNTRACED_SECONDS),
        );
        untraced.push(after);
        before.midpoint(after)
    };
    for (budget, options) in BUDGETS {
        attempt(name, || {
            let round = |_| {
                let trial = Trial::begin(&job, options);
                let speed = job.speed_over(TRACED_SECONDS);
                let costs = trial.end(&job);
                (around() / speed - 1.0, costs)
            };
            kpx_rows(name, budget, &(0..rounds).map(round).collect::<Vec<_>>());
        });
    }
    attempt(&format!("{name}, bpftrace"), || {
        let bpftrace = Bpftrace::attach(&job, workload);
        let speeds = peer_speeds(&job, rounds);
        bpftrace.detach();
        peer_row(name, "bpftrace", around(), &speeds);
    });
    drop(job);
    noise_row(name, &untraced);
    for profiler in peers::preloaded() {
        attempt(&format!("{name}, {}", profiler.name), || {
            let speeds = peer_speeds(&workload.start(Some(&profiler)), rounds);
            peer_row(name, profiler.name, median(&untraced), &speeds);
        });
    }
}

fn peer_speeds(job: &Job, rounds: usize) -> Vec<f64> {
    (0..rounds).map(|_| job.speed_over(PEER_SECONDS)).collect()
}

pub fn hpcc(rounds: usize) {
    let name = "HPCC";
    let plain = |profiler: Option<&Preloaded>| speed_of_run(&mut Workload::Hpcc.hold(profiler));
    let mut untraced = vec![plain(None)];
    for (budget, options) in BUDGETS {
        attempt(name, || {
            let round = |_| {
                let mut job = Workload::Hpcc.hold(None);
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
    // One run each, as they take many times as long.
    attempt("HPCC, bpftrace", || {
        let mut job = Workload::Hpcc.hold(None);
        let bpftrace = Bpftrace::attach(&job, Workload::Hpcc);
        let speed = speed_of_run(&mut job);
        bpftrace.detach();
        peer_row(name, "bpftrace", median(&untraced), &[speed]);
    });
    noise_row(name, &untraced);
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
            collector: (cpu_seconds(self.tracer.process.pid()) - self.collector_s) / seconds,
            kernel: (mean_kernel_seconds(&job.pids) - self.kernel_s) / seconds,
            reported: self.tracer.interrupt()["overhead"]["estimated"].number(),
        }
    }
}

fn cpu_seconds(pid: i32) -> f64 {
    let time = clock_getcpuclockid(Pid::from_raw(pid)).and_then(|clock| clock.now());
    std::time::Duration::from(time.expect("read the tracer's CPU clock")).as_secs_f64()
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
    let show = |label: &str, unit, figure: fn(f64, &Costs) -> f64, target| {
        let values: Vec<_> = trials
            .iter()
            .map(|(slowdown, costs)| figure(*slowdown, costs))
            .collect();
        row(label, unit, &values, target);
    };
    let label = format!("**{name}, kpx at {}%**: slowdown", budget * 100.0);
    show(
        &label,
        Unit::Percent,
        |slowdown, _| slowdown,
        Target::AtMost(budget),
    );
    show(
        "↳ reported cost",
        Unit::Percent,
        |_, costs| costs.reported,
        Target::None,
    );
    show(
        "↳ reported less measured",
        Unit::Points,
        |slowdown, costs| costs.reported - slowdown,
        Target::Within(0.01),
    );
    show(
        "↳ collector's CPU time",
        Unit::Percent,
        |_, costs| costs.collector,
        Target::None,
    );
    show(
        "↳ a rank's kernel time, probes included",
        Unit::Percent,
        |_, costs| costs.kernel,
        Target::None,
    );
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
fn noise_row(name: &str, untraced: &[f64]) {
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
