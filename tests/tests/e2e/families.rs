//! One-sided, file, neighbourhood, persistent and partitioned calls, each with a late rank.

use std::process::Command;

use kpx_tests::{Job, Json, Mpi, Report, Stage, Tracer, assert_near, kpx_trace, predict, run};
use serde_json::{Value, json};

use crate::checks::EXACT;
use crate::waits::true_waits;

const ROUNDS: usize = 10;
const BYTES: usize = 1000;
/// In the program's order, with the kind of its wait and whether its bytes are traffic. The last three need MPI 4.
const STYLES: [(&str, &str, bool); 11] = [
    ("by_fence", "wait_at_collective", true),
    ("by_post", "late_post", true),
    ("by_complete", "late_complete", true),
    ("by_unlock", "late_unlock", true),
    ("by_target", "late_target", true),
    ("on_file", "wait_at_collective", false),
    ("on_grid", "wait_at_collective", true),
    ("on_graph", "wait_at_collective", true),
    ("persistent", "wait_at_collective", false),
    ("persistent_on_graph", "wait_at_collective", true),
    ("partitioned", "late_sender", true),
];

fn job(mpi: &Mpi) -> Command {
    let mut command = mpi.mpirun(2, mpi.build("families.c"));
    command.arg(ROUNDS.to_string());
    command
}

fn launch(mpi: &Mpi, options: &[&str]) -> (Stage, Tracer, Report) {
    let stage = Stage::default();
    ["start", "end"].into_iter().for_each(|it| stage.open(it));
    let mut tracer = Tracer::launch(&stage, &job(mpi), options);
    let report = tracer.report();
    (stage, tracer, report)
}

fn styles(stage: &Stage) -> &'static [(&'static str, &'static str, bool)] {
    &STYLES[..stage.read("rounds.0").lines().count() / ROUNDS]
}

fn messages(stage: &Stage) -> usize {
    ROUNDS * styles(stage).iter().filter(|it| it.2).count()
}

#[track_caller]
fn assert_traffic(stage: &Stage, report: &Report) {
    let rows = report["traffic"].items().iter();
    let rows =
        Vec::from_iter(rows.map(|it| json!([it["from"], it["to"], it["messages"], it["bytes"]])));
    assert_eq!(
        rows,
        [json!([0, 1, messages(stage), BYTES * messages(stage)])]
    );
}

#[track_caller]
fn assert_finds_each(stage: &Stage, report: &Report) {
    let (waits, styles) = (true_waits(stage, (0.0, f64::MAX)), styles(stage));
    let planted_s = |place: usize| waits.iter().skip(place).step_by(styles.len()).sum::<f64>();
    let slack_s = 0.2 * planted_s(0);
    for (place, (style, kind, _)) in styles.iter().enumerate() {
        let is_its = |it: &&Value| {
            it["site"]["function"] == *style
                && it["kind"] == *kind
                && it["ranks"].items().contains(&json!(1))
        };
        let sites = report["wait_sites"].items().iter().filter(is_its);
        let found_s: f64 = sites
            .filter(|it| it["call"] != "MPI_Barrier")
            .map(|it| it["waiting_s"].number())
            .sum();
        assert_near(
            format!("{style} in {}", report["wait_sites"]),
            found_s,
            planted_s(place),
            slack_s,
        );
    }
    assert!(
        report["mpi_time"]["unknown_s"].number() < slack_s,
        "{}",
        report["wait_sites"]
    );
    let mut causes = report["root_causes"].items().iter();
    let cause = causes.find(|it| it["activity"] == "compute").unwrap();
    let names_it = |field: &str| cause[field]["function"] == "dawdle";
    assert!(
        cause["rank"] == 0 && (names_it("site") || names_it("mostly_in")),
        "{cause}"
    );
    assert_traffic(stage, report);
}

#[test]
fn each_has_its_waits_and_its_traffic_and_is_replayed() {
    for mpi in Mpi::debian() {
        let (stage, tracer, report) = launch(&mpi, EXACT);
        assert_finds_each(&stage, &report);
        assert_eq!(report["matching"]["messages"]["share"], 1.0);

        // Each message takes a second, as does each persistent reduction.
        let prediction = predict(
            &tracer.recording,
            &[
                "--no-curves",
                "--latency",
                "0s",
                "--bandwidth",
                &format!("{BYTES}B/s"),
            ],
        );
        let reductions = ROUNDS * usize::from(styles(&stage).len() == STYLES.len());
        let time_s = &prediction["platforms"][0]["time_s"];
        let planted_s = (messages(&stage) + reductions) as f64;
        assert_near(
            time_s,
            time_s["bandwidth"].number(),
            planted_s,
            report.elapsed(),
        );
    }
}

#[test]
fn probes_learn_the_windows_and_topologies_from_before_the_attach() {
    for mpi in Mpi::debian() {
        let mut job = Job::start(&mut job(&mpi), 2);
        let mut tracer = job.attach(EXACT);
        job.stage.open("start");
        job.reach("end");
        let report = tracer.interrupt();
        assert_finds_each(&job.stage, &report);
    }
}

#[test]
fn the_recorder_counts_their_traffic_without_single_calls() {
    for mpi in Mpi::debian() {
        let (stage, _, report) = launch(&mpi, &["--max-size", "0"]);
        assert_traffic(&stage, &report);
    }
}

#[test]
fn otf2_has_their_collectives_and_accesses() {
    let (stage, tracer, report) = launch(&Mpi::mpich(), EXACT);
    stage
        .run(
            kpx_trace()
                .args(["export", "--format", "otf2", "-o", "trace"])
                .arg(&tracer.recording),
        )
        .success();
    let printed = run(Command::new("otf2-print")
        .args(["--warnings-as-errors", "--show-all"])
        .arg(stage.path("trace/traces.otf2")));
    let barriers = report.call(1, "MPI_Barrier")["count"].number() as usize;
    for (event, rank, phrase, count) in [
        ("MPI_COLLECTIVE_END", "1", "Operation: BARRIER", barriers),
        (
            "NON_BLOCKING_COLLECTIVE_COMPLETE",
            "0",
            "Sent: 1000, Received: 1000",
            ROUNDS,
        ),
        ("RMA_COLLECTIVE_END", "0", "Operation: BARRIER", 2 * ROUNDS),
        ("RMA_PUT", "0", "Remote: 1 ", 3 * ROUNDS),
        ("RMA_GET", "1", "Bytes: 1000", 2 * ROUNDS),
        ("RMA_OP_COMPLETE_BLOCKING", "0", "", 3 * ROUNDS),
        ("RMA_GROUP_SYNC", "1", "", 4 * ROUNDS),
        ("RMA_REQUEST_LOCK", "1", "EXCLUSIVE", ROUNDS),
        ("RMA_RELEASE_LOCK", "1", "", 2 * ROUNDS),
    ] {
        let is_such = |line: &&str| {
            line.split_whitespace().take(2).eq([event, rank]) && line.contains(phrase)
        };
        assert_eq!(printed.lines().filter(is_such).count(), count, "{event}");
    }
}
