//! Time outside MPI is split by why the thread was off its CPU.

use std::process::Command;

use kpx_tests::{Json, Mpi, Program, Stage, Tracer, assert_near};

use crate::checks::{assert_mentions, start};

fn check_way(way: &str, part: &str) {
    let stage = Stage::default();
    stage.open("start");
    let program = Program::new("off_cpu.c").build_without_mpi();
    let report = Tracer::launch(&stage, Command::new(program).arg(way), &[]).report();
    let (truth, parts) = (stage.notes(0), &report.rank(0)["time_s"]);
    // The wait lasts 0.5 s. What the program measures beyond that, it may have spent waiting for a CPU.
    let blocked = report.part(0, part);
    assert!(
        (0.45..truth["away_s"] + 0.05).contains(&blocked),
        "{parts} against {truth:?}"
    );
    assert_near(
        format!("compute in {parts}"),
        report.part(0, "compute"),
        truth["cpu_s"],
        0.05,
    );
    for other in ["sleep", "io", "lock"]
        .into_iter()
        .filter(|&other| other != part)
    {
        assert_near(
            format!("{other} in {parts}"),
            report.part(0, other),
            0.0,
            0.05,
        );
    }
    report.assert_parts_add_up();
}

#[test]
fn a_timer_is_sleep() {
    check_way("sleep", "sleep");
}

#[test]
fn a_pipe_is_io() {
    check_way("pipe", "io");
}

#[test]
fn a_socket_is_io() {
    check_way("socket", "io");
}

#[test]
fn a_held_mutex_is_lock() {
    check_way("lock", "lock");
}

#[test]
fn a_thread_that_sleeps_through_the_whole_window_is_asleep() {
    let stage = Stage::default();
    let sleeper = stage.spawn(Command::new("sleep").arg("60"));
    let report = Tracer::attach(&stage, &[sleeper.pid()], &["-d", "500ms"]).report();
    assert_near(
        "the share of sleep",
        report.part(0, "sleep") / report.elapsed(),
        1.0,
        0.05,
    );
}

#[test]
fn a_rank_that_loses_its_cpu_is_preempted_and_the_intruder_named() {
    let mut job = start(&Mpi::open_mpi(), "crowded.c", 2);
    let mut tracer = job.attach(&[]);
    let cpu = job.stage.notes(1)["cpu"].to_string();
    let intruder = Program::new("intruder.c").build_without_mpi();
    let _intruder = job.stage.spawn(
        Command::new("taskset")
            .args(["--cpu-list", &cpu])
            .arg(intruder),
    );
    job.stage.open("start");
    job.launcher.wait().success();
    let report = tracer.report();

    let lost = job.stage.notes(1)["preempted_s"];
    assert!(lost > 0.2, "the intruder took only {lost} s");
    assert_near(
        "rank 1's preempted time",
        report.part(1, "preempted"),
        lost,
        0.1 * report.elapsed(),
    );
    report.assert_parts_add_up();
    let blames_rank_1 = |finding: &&serde_json::Value| {
        finding["kind"] == "cpu_contention" && finding["ranks"].items().contains(&1.into())
    };
    let finding = report["findings"].items().iter().find(blames_rank_1);
    let finding =
        finding.unwrap_or_else(|| panic!("no contention on rank 1 in {}", report["findings"]));
    assert_mentions(finding["message"].text(), &["intruder"]);
}
