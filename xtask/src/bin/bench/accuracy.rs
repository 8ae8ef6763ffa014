//! kpx's figures beside those of an independent witness in the same run.

use std::process::Command;

use kpx_tests::{Figures, Json, Mpi, Program, Report, Stage, Tracer};

use crate::job::{Atoms, Workload, mpirun, preloading};
use crate::pause;
use crate::table::{Target, Unit, row};

const SAMPLED_SECONDS: f64 = 10.0;
const FUNCTIONS_COMPARED: usize = 4;

pub fn against_counter(rounds: usize) {
    let counter = [Program::new("pmpi_counter.c")
        .shared()
        .build(&Mpi::open_mpi())];
    let (mut time_errors, mut with_tracing, mut wrong_counts) =
        (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        let stage = Stage::default();
        let mut job = mpirun(&stage, 2);
        job.arg(preloading(&counter))
            .args(Atoms::Many.command_line(400));
        let report = Tracer::launch(&stage, &job, &["--exact"]).report();
        for rank in 0..2 {
            let figures = stage.figures(&format!("counter.{rank}"));
            let time: f64 = by_call(&figures, ".time_s").map(|(_, time)| time).sum();
            let (mpi, tracing) = (report.part(rank, "mpi"), report.part(rank, "tracing"));
            time_errors.push(mpi / time - 1.0);
            // The counter's clock runs around the probes, whose cost kpx keeps apart.
            with_tracing.push((mpi + tracing) / time - 1.0);
            let calls = &report.rank(rank)["calls"];
            let wrong = by_call(&figures, ".count")
                .filter(|&(call, count)| calls[call]["count"].as_f64() != Some(count));
            wrong_counts.push(wrong.count() as f64);
        }
    }
    let label = format!(
        "{}: a rank's MPI time against the counter's",
        Atoms::Many.label()
    );
    row(&label, Unit::Percent, &time_errors, Target::Within(0.05));
    row(
        "The same with its `tracing` part added",
        Unit::Percent,
        &with_tracing,
        Target::None,
    );
    row(
        "Functions whose counts differ",
        Unit::Count,
        &[wrong_counts.iter().sum()],
        Target::AtMost(0.0),
    );
}

fn by_call<'a>(figures: &'a Figures, suffix: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
    figures
        .iter()
        .filter_map(move |(name, &value)| Some((name.strip_suffix(suffix)?, value)))
}

pub fn shed_share() {
    const PLANTED: f64 = 0.3;
    let job = Workload::PollingShare(PLANTED).start(None);
    let mut tracer = job.attach(&[]);
    pause(SAMPLED_SECONDS);
    let report = tracer.interrupt();
    let shares = [0, 1].map(|rank| {
        assert_eq!(
            report.call(rank, "MPI_Iprobe")["exact"],
            false,
            "nothing was shed"
        );
        report.part(rank, "mpi") / (report.elapsed() - report.part(rank, "tracing"))
    });
    row(
        "A rank's MPI share, with 30% planted",
        Unit::Percent,
        &shares,
        Target::None,
    );
    row(
        "Its error",
        Unit::Points,
        &shares.map(|share| share - PLANTED),
        Target::Within(0.03),
    );
}

pub fn against_perf() {
    let job = Workload::Lammps(Atoms::Many).start(None);
    let mut tracer = job.attach(&[]);
    let pids = format!("{},{}", job.pids[0], job.pids[1]);
    let perf = |words: &str| {
        job.stage
            .run(Command::new("perf").args(words.split(' ')))
            .success()
    };
    perf(&format!(
        "record --no-buildid-cache -e cpu-clock -F 1009 -p {pids} -- sleep {SAMPLED_SECONDS}"
    ));
    let report = tracer.interrupt();
    let listing = perf("report --stdio --quiet --sort symbol").stdout;

    // perf spreads MPI's time over the library's insides, so only LAMMPS's own functions compare.
    let functions = listing.lines().filter_map(share_and_name);
    let mut own = functions.filter(|(_, name)| name.starts_with("LAMMPS_NS::"));
    for _ in 0..FUNCTIONS_COMPARED {
        let (share, name) = own.next().expect("perf names LAMMPS's functions");
        let label = format!("`{name}`: kpx's share less perf's {:.1}%", share * 100.0);
        row(
            &label,
            Unit::Points,
            &[self_share(&report, name) - share],
            Target::Within(0.03),
        );
    }
    let samples = &report["samples"];
    let complete = 1.0 - samples["cut_short"].number() / samples["count"].number();
    row(
        "Stacks that reach their thread's start",
        Unit::Percent,
        &[complete],
        Target::AtLeast(0.99),
    );
}

/// Reads a line such as `  78.21%  [.] name`.
fn share_and_name(line: &str) -> Option<(f64, &str)> {
    let mut words = line.split_whitespace();
    let percent: f64 = words.next()?.strip_suffix('%')?.parse().ok()?;
    Some((percent / 100.0, words.nth(1)?))
}

fn self_share(report: &Report, name: &str) -> f64 {
    let (mut own, mut all) = (0.0, 0.0);
    for function in report["functions"].items() {
        all += function["self_s"].number();
        if function["name"].text().split('(').next() == Some(name) {
            own += function["self_s"].number();
        }
    }
    own / all
}
