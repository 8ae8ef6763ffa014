//! Threads of C++ and Rust that wait on futexes.

use std::process::Command;

use kpx_tests::{Job, Json, Program, Report, Stage, assert_near, run, source};

use crate::checks::{is_at, own_findings, trace_whole};

fn locks(mode: &str) -> Command {
    let mut command = Command::new(Program::new("locks.cpp").build_without_mpi());
    command.arg(mode);
    command
}

fn pool(stage: &Stage, mode: &str) -> Command {
    let rustc = std::path::Path::new(env!("CARGO")).with_file_name("rustc");
    let flags = ["--edition=2024", "-O", "-g", "-Dwarnings", "-o"];
    run(Command::new(rustc)
        .args(flags)
        .arg(stage.path("pool"))
        .arg(source("pool.rs")));
    let mut command = Command::new(stage.path("pool"));
    command.arg(mode);
    command
}

/// The program's own clock also runs while a woken thread waits for a CPU.
#[track_caller]
fn assert_wait(report: &Report, name: &str, waited_s: f64) {
    let wait_s = report["locks"].item("name", name)["wait_s"].number();
    let queued_s = report.rank(0)["scheduler"]["runqueue_s"].number();
    let expected = 0.95 * (waited_s - queued_s)..1.05 * waited_s;
    assert!(
        expected.contains(&wait_s),
        "{wait_s} s against {waited_s} s"
    );
}

#[test]
fn a_contended_mutex_has_its_name_its_waiter_and_its_holder() {
    let (report, truth) = trace_whole(&locks("contend"));
    assert_wait(&report, "table_lock", truth["waited_s"]);
    let lock = report["locks"].item("name", "table_lock");
    assert_eq!(lock["kind"], "mutex");
    assert!(
        is_at(&lock["waiters"][0]["stack"][0], "locks.cpp", "waiter"),
        "{lock}"
    );
    assert_eq!(lock["releasers"][0]["thread"], "holder");
    assert_eq!(
        lock["releasers"][0]["site"]["function"], "rebuild_table",
        "{lock}"
    );
    assert_eq!(
        own_findings(&report),
        ["lock_contention"],
        "{}",
        report["findings"]
    );
    let finding = report["findings"].item("kind", "lock_contention");
    assert_eq!(finding["object"], "table_lock");
    assert_eq!(finding["site"]["function"], "rebuild_table");
}

#[test]
fn so_has_a_mutex_of_rusts() {
    let stage = Stage::default();
    let (report, truth) = trace_whole(&pool(&stage, "contend"));
    assert_wait(&report, "pool::LEDGER", truth["waited_s"]);
    let finding = report["findings"].item("kind", "lock_contention");
    assert_eq!(finding["site"]["function"], "pool::post_entry", "{finding}");
}

#[test]
fn each_way_of_waiting_is_told_apart_and_none_is_contention() {
    let (report, _) = trace_whole(&locks("idle"));
    for (name, kind) in [
        ("work_ready", "condition"),
        ("meeting", "barrier"),
        ("tickets", "semaphore"),
    ] {
        let lock = report["locks"].item("name", name);
        assert_eq!(lock["kind"], kind);
        assert_near(name, lock["wait_s"].number(), 1.0, 0.1);
    }
    let joins = report["blocked"]
        .items()
        .iter()
        .filter(|it| it["cause"] == "join");
    assert_near(
        "joining",
        joins.map(|it| it["time_s"].number()).sum(),
        1.0,
        0.1,
    );
    assert_eq!(own_findings(&report), [""; 0], "{}", report["findings"]);
}

#[test]
fn an_idle_pool_that_queues_on_a_mutex_is_not_contention() {
    let stage = Stage::default();
    let (report, _) = trace_whole(&pool(&stage, "idle"));
    assert!(crate::checks::costliest(&report["locks"], "mutex")["wait_s"].number() > 2.0);
    assert_eq!(own_findings(&report), [""; 0], "{}", report["findings"]);
}

#[test]
fn threads_at_a_barrier_are_a_finding_only_if_their_work_differs() {
    let (equal, _) = trace_whole(&locks("equal"));
    assert_eq!(own_findings(&equal), [""; 0], "{}", equal["findings"]);
    let (report, _) = trace_whole(&locks("unequal"));
    assert_near(
        "load balance",
        report["efficiency"]["load_balance"].number(),
        0.75,
        0.03,
    );
    assert_eq!(
        own_findings(&report),
        ["thread_imbalance"],
        "{}",
        report["findings"]
    );
}

#[test]
fn a_thousand_threads_and_those_that_come_and_go_are_covered() {
    let mut job = Job::start(&mut locks("crowd"), 1);
    job.stage.open("start");
    job.reach("full");
    let mut tracer = job.attach(&["--exact"]);
    job.stage.open("full");
    job.finish();
    let report = tracer.report();
    let threads = report.rank(0)["threads"].items();
    assert_eq!(threads.len(), 1201);
    let brief = threads.iter().filter(|it| it["name"] == "brief");
    assert_eq!(
        brief
            .filter(|it| it["time_s"]["sleep"].number() > 0.004)
            .count(),
        200
    );
    assert_eq!(report["locks"].item("name", "work_ready")["threads"], 1000);
    report.assert_parts_add_up();
}

#[test]
fn the_schedulers_probes_are_shed_when_threads_switch_too_often() {
    let (report, truth) = trace_whole(&locks("rally"));
    assert_eq!(
        report["basis"]["scheduler"]["method"], "windows",
        "{truth:?}"
    );
    assert_eq!(report["basis"]["efficiency"]["method"], "sampled");
    let away_s = report.part(0, "lock") + report.part(0, "preempted");
    assert_near(
        "the time off a CPU",
        away_s,
        report.elapsed() - truth["cpu_s"],
        0.12 * report.elapsed(),
    );
    assert_eq!(report["locks"].item("name", "tickets")["kind"], "semaphore");
    report.assert_parts_add_up();
}
