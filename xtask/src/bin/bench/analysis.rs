//! The speed and memory of the analysis of waits, and what its findings are worth.

use std::time::Instant;

use kpx_tests::{Json, Mpi, Report, Stage, Tracer, kpx_trace, wait_until};
use procfs::process::Process;

use crate::generated;
use crate::table::{Target, Unit, median, row};

const MILLION: usize = 1_000_000;

/// What `kpx-trace report` takes for one recording, from its start to its exit.
struct Cost {
    seconds_per_call: f64,
    peak_bytes: f64,
}

fn measure(ranks: u32, calls: usize, rounds: usize) -> Cost {
    let stage = Stage::default();
    let path = stage.path("generated.kpx");
    let label = format!("{ranks} ranks, {} million calls", calls / MILLION);
    let calls = generated::write(&[&path], ranks, calls) as f64;
    let (mut rates, mut peaks, mut shares) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        let start = Instant::now();
        let mut reporter = stage.spawn(kpx_trace().args(["report", "--format", "json"]).arg(&path));
        let process = Process::new(reporter.pid()).expect("find the reporter");
        let mut peak_kib = 0;
        wait_until("the report", || {
            peak_kib = (process.status().ok().and_then(|it| it.vmhwm)).unwrap_or(peak_kib);
            !reporter.is_running()
        });
        rates.push(calls / start.elapsed().as_secs_f64());
        peaks.push(peak_kib as f64 * 1024.0);
        let report = Report::parse(&reporter.wait().success().stdout);
        shares.push(report["matching"]["messages"]["share"].number());
    }
    let show =
        |what, unit, values: &[f64], target| row(&format!("{label}: {what}"), unit, values, target);
    show("calls/s", Unit::Count, &rates, Target::AtLeast(8e6));
    show("peak memory", Unit::Mebibytes, &peaks, Target::None);
    show(
        "matched",
        Unit::Percent,
        &shares[..1],
        Target::AtLeast(0.99),
    );
    Cost {
        seconds_per_call: 1.0 / median(&rates),
        peak_bytes: median(&peaks),
    }
}

pub fn speed(rounds: usize) {
    let [short, long, wide] = [(100, MILLION), (100, 10 * MILLION), (1000, 10 * MILLION)]
        .map(|(ranks, calls)| measure(ranks, calls, rounds));
    let ratio = |label, value, most| row(label, Unit::Ratio, &[value], Target::AtMost(most));
    let time = |a: &Cost, b: &Cost| a.seconds_per_call / b.seconds_per_call;
    ratio(
        "Time a call, 10 against 1 million calls",
        time(&long, &short),
        1.2,
    );
    ratio(
        "Time a call, 1,000 against 100 ranks",
        time(&wide, &long),
        1.2,
    );
    ratio(
        "Memory, 10 against 1 million calls",
        long.peak_bytes / short.peak_bytes,
        1.2,
    );
}

/// The top finding's cost, against the time that untraced runs save by the cure.
pub fn cures(rounds: usize) {
    let mpi = Mpi::open_mpi();
    let command = |name: &str, state: &str| {
        let mut command = mpi.mpirun(2, mpi.build("ailments.c"));
        command.args([name, state]);
        command
    };
    let untraced_s = |name, state| {
        let stage = Stage::default();
        stage.run(&mut command(name, state)).success();
        stage.notes(0)["elapsed_s"].max(stage.notes(1)["elapsed_s"])
    };
    for name in ["imbalance", "alternation", "late_send", "crumbs", "nagging"] {
        let mut kinds = Vec::new();
        let error = |_| {
            let report = Tracer::launch(&Stage::default(), &command(name, "ill"), &[]).report();
            let top = &report["findings"][0];
            kinds.push(top["kind"].text().to_owned());
            top["cost_s"].number() / (untraced_s(name, "ill") - untraced_s(name, "cured")) - 1.0
        };
        let errors: Vec<f64> = (0..rounds).map(error).collect();
        kinds.dedup();
        let label = format!("`{name}`: error of the cost of `{}`", kinds.join("`, `"));
        row(&label, Unit::Percent, &errors, Target::Within(0.15));
    }
}
