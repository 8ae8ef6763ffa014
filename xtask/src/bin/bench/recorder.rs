//! What the recorder costs, beside the other tools that run inside a job, and how it agrees with the probes.

use std::collections::{BTreeMap, BTreeSet};

use kpx_tests::corpus::RealProgram::{Cp2k, Gpaw, Gromacs, Hpcc, Lammps, Meep, OpenFoam};
use kpx_tests::corpus::{Case, Plant, Start};
use kpx_tests::{Job, Json, Mpi, Stage, Tracer, kpx_trace};
use serde_json::Value;

use crate::job::{Atoms, Workload, cpu_seconds, mpirun, preloading, program};
use crate::peers::{self, Preloaded};
use crate::slowdown;
use crate::table::{Target, Unit, attempt, row};

const PACED_CALLS: u32 = 2_000_000;
const FLOOD_CALLS: u32 = 150_000_000;
const PAUSE_MS: u32 = 3;

/// The CPU time of a call: in the rank, and in the tracer if there are options for one.
fn call_cost(
    tool: Option<&Preloaded>,
    (calls, pause_ms, kind): (u32, u32, &str),
    options: Option<&[&str]>,
) -> [f64; 2] {
    let stage = Stage::default();
    let mut command = mpirun(&stage, 1);
    command
        .args(tool.iter().flat_map(|it| it.variables))
        .args(tool.map(|it| preloading(&it.libraries)));
    command
        .arg(program("null_sends.c").build(&Mpi::open_mpi()))
        .args([calls, pause_ms].map(|it| it.to_string()))
        .arg(kind);
    let mut job = Job::start_on(stage, &mut command, 1);
    let mut tracer = options.map(|it| job.attach(it));
    let tracer_s = || {
        tracer
            .as_ref()
            .map_or(0.0, |it| cpu_seconds(it.process.pid()))
    };
    let before_s = tracer_s();
    job.stage.open("start");
    job.reach("stop");
    let collector_s = tracer_s() - before_s;
    job.finish();
    if let Some(report) = tracer.as_mut().map(|it| it.report()) {
        assert_eq!(
            report.call(
                0,
                if kind == "poll" {
                    "MPI_Test"
                } else {
                    "MPI_Send"
                }
            )["count"],
            calls
        );
        assert_eq!(report["overhead"]["lost_events"], 0);
    }
    [
        job.stage.notes(0)["call_ns"] * 1e-9,
        collector_s / f64::from(calls),
    ]
}

pub fn call(rounds: usize) {
    let (recorder, paced, flood) = (
        peers::recorder(),
        (PACED_CALLS, PAUSE_MS, "same"),
        (FLOOD_CALLS, 0, "same"),
    );
    let mut figures = BTreeMap::<&str, Vec<f64>>::new();
    for _ in 0..rounds {
        let [bare, _] = call_cost(None, flood, None);
        let [in_rank, collector] = call_cost(Some(&recorder), paced, Some(&["--exact"]));
        let mut add = |name, value| figures.entry(name).or_default().push(value);
        add("bare", bare);
        add("asleep", call_cost(Some(&recorder), flood, None)[0] - bare);
        add(
            "counted",
            call_cost(Some(&recorder), flood, Some(&[]))[0] - bare,
        );
        for kind in ["varied", "poll"] {
            let flood = (FLOOD_CALLS / 4, 0, kind);
            add(
                kind,
                call_cost(Some(&recorder), flood, Some(&[]))[0] - call_cost(None, flood, None)[0],
            );
        }
        add("rank", in_rank - bare);
        add("both", in_rank - bare + collector);
        for tool in peers::preloaded() {
            let added = call_cost(Some(&tool), (PACED_CALLS / 4, PAUSE_MS, "same"), None)[0] - bare;
            add(tool.name, added);
            if tool.name == "EZTrace" {
                add("ratio", (in_rank - bare + collector) / added);
            }
        }
    }
    for (name, label, unit, target) in [
        (
            "bare",
            "The call, untraced",
            Unit::Nanoseconds,
            Target::None,
        ),
        (
            "asleep",
            "Added while the recorder sleeps",
            Unit::Nanoseconds,
            Target::AtMost(2e-9),
        ),
        (
            "counted",
            "Added by counting",
            Unit::Nanoseconds,
            Target::AtMost(5e-9),
        ),
        (
            "varied",
            "The same, if its count keeps changing",
            Unit::Nanoseconds,
            Target::AtMost(5e-9),
        ),
        (
            "poll",
            "The same for an `MPI_Test` that finds nothing",
            Unit::Nanoseconds,
            Target::AtMost(5e-9),
        ),
        (
            "rank",
            "Added in the rank by `--exact`",
            Unit::Nanoseconds,
            Target::AtMost(40e-9),
        ),
        (
            "both",
            "The same, with the collector",
            Unit::Nanoseconds,
            Target::None,
        ),
        (
            "EZTrace",
            "Added by EZTrace",
            Unit::Nanoseconds,
            Target::None,
        ),
        ("mpiP", "Added by mpiP", Unit::Nanoseconds, Target::None),
        (
            "ratio",
            "`--exact` against EZTrace",
            Unit::Ratio,
            Target::AtMost(0.5),
        ),
    ] {
        figures.get(name).inspect(|it| row(label, unit, it, target));
    }
}

pub fn jobs(rounds: usize) {
    let recorder = peers::recorder();
    let (lammps, exact) = (Workload::Lammps(Atoms::Few), &["--exact"][..]);
    slowdown::steady_with(
        "LAMMPS, 500 atoms, `--exact`",
        lammps,
        Some(&recorder),
        &[(0.02, exact)],
        rounds,
    );
    slowdown::steady_with(
        "LAMMPS, 500 atoms",
        lammps,
        Some(&recorder),
        &[(0.02, &[])],
        rounds,
    );
    slowdown::steady_with(
        "Ping-pong",
        Workload::PingPong,
        Some(&recorder),
        &[(0.02, &[])],
        rounds,
    );
    slowdown::hpcc_with(Some(&recorder), &[(0.02, &[])], rounds);
}

/// By rank and call, and then the traffic.
fn amounts(report: &Value) -> BTreeMap<String, String> {
    let mut amounts = BTreeMap::new();
    for rank in report["ranks"].items() {
        let calls = rank["calls"].as_object().into_iter().flatten();
        for (name, call) in calls {
            let figures = ["count", "bytes_sent", "bytes_received"].map(|it| call[it].to_string());
            amounts.insert(
                format!("{name} of rank {}", rank["rank"]),
                figures.join(" "),
            );
        }
    }
    amounts.insert("traffic".to_owned(), report["traffic"].to_string());
    amounts
}

/// Programs that balance their load or poll differ from run to run, so one tracer launches the other.
fn differences(case: Case) -> usize {
    let stage = Stage::default();
    let (job, mut inner) = (case.prepare(&stage), kpx_trace());
    inner.args([
        "--without=bpf",
        "--format=json",
        "--report=recorded.json",
        "--",
    ]);
    inner.arg(job.get_program()).args(job.get_args());
    inner.envs(
        job.get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    let probed =
        amounts(&Tracer::launch(&stage, &inner, &["--exact", "--recorder=never"]).report());
    let recorded = amounts(&serde_json::from_str(&stage.read("recorded.json")).unwrap());
    let names = BTreeSet::from_iter(probed.keys().chain(recorded.keys()));
    let both = names
        .into_iter()
        .map(|it| (it, probed.get(it), recorded.get(it)));
    let differing = both.filter(|it| it.1 != it.2);
    differing
        .inspect(|it| eprintln!("probed and recorded: {it:?}"))
        .count()
}

pub fn corpus() {
    for program in [Lammps, OpenFoam, Gromacs, Cp2k, Gpaw, Meep, Hpcc] {
        let (case, name) = (Case::new(program, Plant::Nothing), format!("{program:?}"));
        attempt(&name, || {
            let report = case.trace(Start::Launched, &[]).report;
            let basis = |part: &str| &report["basis"][part];
            let exact = ["calls", "traffic", "wait_sites"]
                .iter()
                .filter(|it| basis(it)["method"] == "exact")
                .count();
            let wanted = if program == Hpcc {
                Target::None
            } else {
                Target::AtLeast(3.0)
            };
            row(
                &format!("{name}: exact, of calls, traffic and waits"),
                Unit::Count,
                &[exact as f64],
                wanted,
            );
            row(
                "↳ reported cost",
                Unit::Percent,
                &[report["overhead"]["estimated"].number()],
                Target::AtMost(0.02),
            );
            // The probes would lose some of its calls.
            if program != Hpcc {
                row(
                    "↳ figures that differ from the probes'",
                    Unit::Count,
                    &[differences(case) as f64],
                    Target::AtMost(0.0),
                );
            }
        });
    }
}
