//! Planted delays are found, with their kind, their size and their cause.
//!
//! The programs log when they enter their calls, and that is the truth.

use std::process::Command;

use kpx_tests::{Job, Json, Mpi, Program, Report, Stage, Tracer, assert_near, source};
use nix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use crate::checks::{EXACT, is_at, start};

const KINDS: [&str; 5] = [
    "late_sender",
    "late_receiver",
    "wait_at_collective",
    "late_broadcast",
    "early_reduce",
];
const FOR_EVER: &str = "1000000";

/// How long rank 1 waited for rank 0 in each round; 0 for the rounds outside a span of the clock.
pub fn true_waits(stage: &Stage, (from_s, to_s): (f64, f64)) -> Vec<f64> {
    let rounds = |rank: usize| {
        let log = stage.read(&format!("rounds.{rank}"));
        let times = |line: &str| {
            let (entered, left) = line.split_once(' ')?;
            Some((entered.parse::<f64>().ok()?, left.parse::<f64>().ok()?))
        };
        log.lines().map_while(times).collect::<Vec<_>>()
    };
    let wait = |((late, _), (entered, left)): ((f64, f64), (f64, f64))| {
        let is_inside = from_s <= entered && left <= to_s;
        f64::from(u8::from(is_inside)) * (late.min(left) - entered).max(0.0)
    };
    rounds(0).into_iter().zip(rounds(1)).map(wait).collect()
}

fn launch(command: &Command) -> (Report, Vec<f64>) {
    let stage = Stage::default();
    stage.open("start");
    let report = Tracer::launch(&stage, command, &[]).report();
    (report, true_waits(&stage, (0.0, f64::MAX)))
}

/// Attaches to a job with calls in flight, and leaves it running.
fn attach_mid_run(command: &mut Command, duration: &str) -> (Report, Vec<f64>) {
    let mut job = Job::start(command, 2);
    job.stage.open("start");
    job.reach("running");
    let mut tracer = job.attach(&["-d", duration]);
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("read the clock");
    let from_s = std::time::Duration::from(now).as_secs_f64();
    let report = tracer.report();
    let waits = true_waits(&job.stage, (from_s, from_s + report.elapsed()));
    (report, waits)
}

fn sum_of(items: &Value, is_counted: impl Fn(&Value) -> bool) -> f64 {
    let counted = items.items().iter().filter(|item| is_counted(item));
    counted.map(|item| item["time_s"].number()).sum()
}

/// The function that caused the most waiting, and its rank.
#[track_caller]
fn culprit(report: &Report) -> (f64, &str) {
    let causes = &report["root_causes"];
    let cause = causes.items().iter().find(|it| it["activity"] == "compute");
    let cause = cause.unwrap_or_else(|| panic!("nobody computed in {causes}"));
    (cause["rank"].number(), cause["site"]["function"].text())
}

#[track_caller]
fn assert_finds(kind: &str, (report, waits): (Report, Vec<f64>)) {
    let (states, planted) = (&report["wait_states"], waits.iter().sum::<f64>());
    let found = sum_of(states, |it| {
        it["kind"] == kind && it["rank"] == 1 && it["caused_by"] == 0
    });
    let what = format!("{kind} in {states}");
    assert_near(&what, found, planted, 0.05 * planted);
    let of_rank_1 = sum_of(states, |it| it["rank"] == 1);
    assert_near(format!("all but {what}"), of_rank_1, found, 0.01 * planted);
    assert_eq!(culprit(&report), (0.0, "dawdle"), "{kind}");
    assert_eq!(report["basis"]["wait_states"]["method"], "exact");
    let sites = report["wait_sites"].items().iter();
    for site in sites.filter(|it| it["call"] != "MPI_Finalize") {
        let parts = ["waiting_s", "transfer_s", "polling_s", "unknown_s"];
        let is_same = |it: &Value| it["call"] == site["call"] && it["site"] == site["site"];
        let in_calls = sum_of(&report["call_sites"], is_same);
        let sum = parts.iter().map(|&part| site[part].number()).sum();
        assert_near(format!("the parts of {site}"), sum, in_calls, 1e-6);
    }
}

#[test]
fn each_kind_of_wait_in_a_launched_job() {
    for (mpi, kind) in Mpi::in_turn(KINDS) {
        let traced = launch(mpi.mpirun(2, mpi.build("late.c")).args([kind, "20"]));
        for section in ["messages", "collectives"] {
            let matching = &traced.0["matching"][section];
            assert_eq!(matching["matched"], matching["seen"], "{kind}");
            assert_eq!(matching["inferred"], 0, "{kind}");
        }
        assert_finds(kind, traced);
    }
}

#[test]
fn each_kind_of_wait_after_an_attach_mid_run() {
    // In this order, most kinds have the MPI that they lack in a launched job.
    for (mpi, kind) in Mpi::in_turn(KINDS.into_iter().cycle().skip(1).take(KINDS.len())) {
        let mut command = mpi.mpirun(2, mpi.build("late.c"));
        assert_finds(
            kind,
            attach_mid_run(command.args([kind, FOR_EVER]), "1500ms"),
        );
    }
}

/// `slack` is in rounds.
#[track_caller]
fn assert_finds_each_style((report, waits): (Report, Vec<f64>), slack: f64) {
    let styles = [
        ("wildcard", "late_sender"),
        ("blind", "late_sender"),
        ("persistent", "late_sender"),
        ("probe", "late_sender"),
        ("cancel", "late_sender"),
        ("reversed", "late_sender"),
        ("synchronous", "late_receiver"),
        ("barrier", "wait_at_collective"),
    ];
    let sites = &report["wait_sites"];
    // The log cannot tell this time from waiting.
    let away = report.part(1, "tracing") + report.part(1, "preempted");
    for (index, (marker, kind)) in styles.into_iter().enumerate() {
        let rounds = || waits.iter().copied().skip(index).step_by(styles.len());
        let (planted, longest) = (rounds().sum::<f64>(), rounds().fold(0.0, f64::max));
        let mut found = sites.items().iter();
        let site = found.find(|it| is_at(&it["site"], "late_styles.c", marker));
        let site = site.unwrap_or_else(|| panic!("no @{marker} in {sites}"));
        let (waited, tolerance) = (
            site["waiting_s"].number(),
            0.05 * planted + slack * longest + away,
        );
        assert_near(format!("@{marker}: {site}"), waited, planted, tolerance);
        assert_eq!(site["kind"], kind, "@{marker}");
    }
}

#[test]
fn wildcards_requests_probes_and_cancellations_are_followed() {
    for mpi in Mpi::all() {
        // An optimiser would merge the calls of several lines.
        let program = Program::new("late_styles.c").flag("-O0").build(&mpi);
        let traced = launch(mpi.mpirun(2, &program).arg("8"));
        assert_eq!(traced.0["matching"]["messages"]["share"], 1.0);
        assert_finds_each_style(traced, 0.0);
        let traced = attach_mid_run(mpi.mpirun(2, &program).arg(FOR_EVER), "1500ms");
        assert_finds_each_style(traced, 2.0);
    }
}

#[test]
fn messages_that_were_in_flight_at_the_attach_leave_their_successors_unmatched() {
    let job = start(&Mpi::open_mpi(), "backlog.c", 2);
    job.stage.open("start");
    let report = job.attach(&["-d", "1s"]).report();
    let matching = &report["matching"];
    assert!(matching["messages"]["seen"].number() > 10.0, "{matching}");
    assert_eq!(matching["messages"]["matched"], 0);
    assert!(
        matching["collectives"]["share"].number() > 0.8,
        "{matching}"
    );
    let late_sender = sum_of(&report["wait_states"], |it| it["kind"] == "late_sender");
    assert_eq!(late_sender, 0.0);
}

#[test]
fn windows_alone_find_a_late_sender() {
    let mut job = start(&Mpi::open_mpi(), "frequent.c", 2);
    let mut tracer = job.attach(&[]);
    job.stage.open("start");
    std::thread::sleep(std::time::Duration::from_secs(8));
    job.finish();
    let (report, truth) = (tracer.report(), job.stage.notes(1));
    assert_eq!(report["basis"]["wait_states"]["method"], "windows");
    assert_eq!(report["basis"]["traffic"]["method"], "windows");
    let found = sum_of(&report["wait_states"], |it| {
        it["kind"] == "late_sender" && it["rank"] == 1 && it["caused_by"] == 0
    });
    let shares = [found, truth["waited_s"]].map(|time_s| time_s / truth["elapsed_s"]);
    assert_near("the share of the wait", shares[0], shares[1], 0.05);
    assert_eq!(report["root_causes"][0]["rank"], 0);
}

#[test]
fn the_first_of_a_chain_is_blamed() {
    for mpi in Mpi::debian() {
        let report = start(&mpi, "chain.c", 4).trace(EXACT);
        let states = &report["wait_states"];
        for rank in 1..4 {
            let first = states.items().iter().find(|it| it["rank"] == rank);
            let first = first.unwrap_or_else(|| panic!("rank {rank} never waits in {states}"));
            assert_eq!(first["caused_by"], 0, "{states}");
            assert_eq!(first["waited_for"], json!([rank - 1]));
            let all = sum_of(states, |it| it["rank"] == rank);
            assert!(first["time_s"].number() > 0.8 * all, "{states}");
        }
        assert_eq!(culprit(&report), (0.0, "invent"));
        let path = &report["critical_path"];
        assert_eq!(path["ranks"][0]["rank"], 0, "{path}");
        let length = sum_of(&path["ranks"], |_| true);
        assert_near(
            "the path",
            length,
            report.elapsed(),
            0.02 * report.elapsed(),
        );
        let mut parts = path["parts"].items().iter();
        let computing = parts.find(|it| it["activity"] == "compute");
        assert_eq!(computing.expect("computing")["site"]["function"], "invent");
        let finding = report["findings"].item("kind", "load_imbalance");
        assert_eq!(finding["ranks"], json!([0]));
        assert_eq!(finding["site"]["function"], "invent");
        // The other three queue for one CPU, but only to spin.
        let spare_s = report.elapsed() - report.part(0, "compute");
        for finding in report["findings"].items() {
            let is_contention = finding["kind"] == "cpu_contention";
            assert!(
                !is_contention || finding["cost_s"].number() <= spare_s + 0.01,
                "{finding}"
            );
        }
    }
}

#[test]
fn waits_are_traced_to_a_process_on_another_ranks_core() {
    let mut job = start(&Mpi::open_mpi(), "crowded.c", 2);
    let mut tracer = job.attach(&[]);
    let cpu = job.stage.notes(1)["cpu"].to_string();
    let intruder = Program::new("intruder.c").build_without_mpi();
    let mut pinned = Command::new("taskset");
    let _intruder = (job.stage).spawn(pinned.args(["--cpu-list", &cpu]).arg(intruder));
    job.stage.open("start");
    job.launcher.wait().success();
    let report = tracer.report();

    let cause = &report["root_causes"][0];
    let expected = json!([1, "preempted", "intruder", [0]]);
    let found = ["rank", "activity", "process", "waiting_ranks"].map(|key| &cause[key]);
    assert_eq!(json!(found), expected, "{}", report["root_causes"]);
    let waited = sum_of(&report["wait_states"], |it| it["rank"] == 0);
    assert!(
        cause["time_s"].number() > 0.6 * waited,
        "{cause} of {waited} s"
    );
    assert_eq!(report["findings"][0]["kind"], "cpu_contention");
}

fn ailment(name: &str, state: &str) -> Command {
    let mpi = Mpi::open_mpi();
    let mut command = mpi.mpirun(2, mpi.build("ailments.c"));
    command.args([name, state]);
    command
}

fn trace_ailment(name: &str, state: &str) -> Report {
    Tracer::launch(&Stage::default(), &ailment(name, state), &[]).report()
}

/// The programs work by the wall clock, so their lengths do not depend on the machine's speed.
#[test]
fn curing_the_top_finding_saves_its_cost() {
    let ailments = [
        ("imbalance", "load_imbalance", "solve"),
        ("alternation", "serialization", "solve"),
        ("late_send", "serialization", "tidy"),
    ];
    for (name, kind, function) in ailments {
        let [ill, cured] = ["ill", "cured"].map(|state| trace_ailment(name, state));
        let (findings, saved) = (&ill["findings"], ill.elapsed() - cured.elapsed());
        let mut own = findings.items().iter();
        let top = own
            .find(|it| it["kind"] != "cpu_contention")
            .expect("a finding");
        assert_eq!(top["kind"], kind, "{findings}");
        assert_eq!(top["site"]["function"], function, "{findings}");
        let is_noise = |it: &&Value| it["kind"] == "cpu_contention";
        let noise = findings.items().iter().filter(is_noise);
        let noise: f64 = noise.map(|it| it["cost_s"].number()).sum();
        assert_near(name, top["cost_s"].number(), saved, 0.15 * saved + noise);
    }
}

#[test]
fn taking_turns_is_serialization_and_not_transfer() {
    let report = trace_ailment("alternation", "ill");
    let metric = |name| report["efficiency"][name].number();
    assert_near("serialization", metric("serialization"), 0.6, 0.05);
    assert_near("transfer", metric("transfer"), 1.0, 0.05);
    let product = metric("serialization") * metric("transfer");
    assert_near("their product", product, metric("communication"), 1e-9);
}

#[test]
fn tiny_messages_and_polling_are_findings() {
    for (name, kind, call) in [
        ("crumbs", "small_messages", "MPI_Sendrecv"),
        ("nagging", "polling", "MPI_Iprobe"),
    ] {
        let report = trace_ailment(name, "ill");
        let finding = report["findings"].item("kind", kind);
        assert!(finding["message"].text().contains(call), "{finding}");
        let costs = report["findings"].items().iter();
        let costs: f64 = costs.map(|it| it["cost_s"].number()).sum();
        assert!(costs < report.elapsed(), "{}", report["findings"]);
    }
}

#[test]
fn the_others_wait_in_finalize_for_a_rank_that_ends_alone() {
    let report = trace_ailment("lone_end", "ill");
    let site = &report["wait_sites"][0];
    assert_eq!(
        json!([site["call"], site["ranks"]]),
        json!(["MPI_Finalize", [1]])
    );
    assert_near("the wait", site["waiting_s"].number(), 0.6, 0.15);
    assert_eq!(culprit(&report), (0.0, "tidy"));
}

#[test]
fn a_native_call_under_python_has_one_site_and_its_waits_are_explained() {
    let mut command = Mpi::open_mpi().mpirun(2, "/usr/bin/python3");
    command.arg(source("native_call.py"));
    let report = Tracer::launch(&Stage::default(), &command, &[]).report();
    let sites = report["wait_sites"].items().iter();
    let is_placed = |it: &&Value| it["call"] == "MPI_Barrier" && !it["site"]["function"].is_null();
    let sites = Vec::from_iter(sites.filter(is_placed));
    assert_eq!(sites.len(), 1, "{sites:?}");
    assert!(
        sites[0]["site"]["object"].text().contains("ffi"),
        "{sites:?}"
    );
    assert_eq!(report.call(1, "MPI_Barrier")["exact"], false);
    // Most likely these come between two windows.
    let mut sites = report["wait_sites"].items().iter();
    let late = sites
        .find(|it| it["call"] == "MPI_Bcast")
        .expect("a broadcast");
    assert_near(format!("{late}"), late["waiting_s"].number(), 0.2, 0.1);
}

#[test]
fn a_slow_phase_is_not_averaged_away() {
    let report = trace_ailment("slow_phase", "ill");
    let phases = report["efficiency_over_time"].items();
    let balance_at = |time_s: f64| {
        let phase = phases.iter().find(|it| it["to_s"].number() > time_s);
        phase.expect("the phases cover the run")["load_balance"].number()
    };
    assert_near("at first", balance_at(0.1), 1.0, 0.05);
    assert_near("in the slow phase", balance_at(3.1), 0.5, 0.05);
    let end_s = phases.last().expect("phases")["to_s"].number();
    assert_near("their end", end_s, report.elapsed(), 1e-6);
}
