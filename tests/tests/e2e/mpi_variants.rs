//! MPI as sites have it: beneath a tool, linked statically, with sessions, and with spawned jobs.

use std::process::Command;

use kpx_tests::{Family, Job, Json, Mpi, Program, Report, Stage, Tracer, run};
use serde_json::json;

use crate::checks::{EXACT, ROUNDS, assert_matches_ledger, rounds, start};

/// From the gate `start` to the gate `stop`.
fn trace_between_gates(job: &mut Job) -> Report {
    let mut tracer = job.attach(EXACT);
    job.stage.open("start");
    job.reach("stop");
    let report = tracer.interrupt();
    job.finish();
    report
}

fn launch(command: &Command) -> Report {
    let stage = Stage::default();
    stage.open("start");
    stage.open("stop");
    Tracer::launch(&stage, command, EXACT).report()
}

#[track_caller]
fn assert_all_matched(report: &Report) {
    for kind in ["messages", "collectives"] {
        assert_eq!(
            report["matching"][kind]["share"], 1.0,
            "{}",
            report["matching"]
        );
    }
}

#[test]
fn a_preloaded_tool_with_profiling_names_is_not_taken_for_mpi() {
    for mpi in Mpi::debian() {
        let tool = Program::new("io_tool.c").shared().build(&mpi);
        let mut command = mpi.mpirun(2, "env");
        command.arg(format!("LD_PRELOAD={}", tool.display()));
        let report = launch(command.arg(mpi.build("rounds.c")).arg(ROUNDS.to_string()));
        report.assert_exact_count(0, "MPI_Allreduce", ROUNDS + 1.0);
        assert!(report.call(0, "MPI_Allreduce")["bytes_sent"].number() > 0.0);
        assert_eq!(report["whole_run"], true);
    }
}

#[test]
fn a_tool_that_brings_mpi_into_the_launcher_leaves_no_call_unseen() {
    let mpi = Mpi::mpich();
    let tool = Program::new("io_tool.c").flag("-Wl,--no-as-needed");
    let mut command = Command::new("env");
    command.arg(format!(
        "LD_PRELOAD={}",
        tool.shared().build(&mpi).display()
    ));
    command.args(["mpirun.mpich", "-np", "2"]);
    let report = launch(command.arg(mpi.build("rounds.c")).arg(ROUNDS.to_string()));
    assert_eq!(report.ranks().len(), 2);
    report.assert_exact_count(0, "MPI_Allreduce", ROUNDS + 1.0);
    assert!(!report.warns_of("blind interval"), "{}", report["warnings"]);
}

#[test]
fn a_static_mpich_gives_bytes_and_peers() {
    let library = |name| run(Command::new("gcc").arg(format!("-print-file-name={name}")));
    let mut program = Program::new("overlapped.c").flag(library("libmpich.a").trim());
    let needed = run(Command::new("ldd").arg(library("libmpich.so").trim()));
    for path in needed
        .split_whitespace()
        .filter(|it| it.starts_with("/lib/"))
    {
        program = program.flag(path);
    }
    let headers = format!("-I/usr/include/{}-linux-gnu/mpich", std::env::consts::ARCH);
    let program = program.flag(headers).build_without_mpi();
    let report = trace_between_gates(&mut Job::start(&mut Mpi::mpich().mpirun(2, program), 2));
    assert_eq!(
        report["traffic"],
        json!([{"from": 0, "to": 1, "messages": 3, "bytes": 1030}])
    );
    assert_eq!(report["matching"]["collectives"]["share"], 1.0);
}

#[test]
fn nothing_moves_across_an_open_edge() {
    for mpi in Mpi::every_abi() {
        let mut job = start(&mpi, "edges.c", 2);
        let report = trace_between_gates(&mut job);
        assert_matches_ledger(&report, &job.stage, 2);
        // Two neighbourhood calls may be too few to prove their order after an attach.
        let messages = &report["matching"]["messages"];
        assert!(
            messages["seen"] == 88 && messages["matched"].number() >= 80.0,
            "{messages}"
        );
        let receives = report.call(0, "MPI_Irecv");
        assert!(receives["received_at_most"] != true, "{receives}");
    }
}

#[test]
fn calls_in_a_session_find_their_partners() {
    let mpi = Mpi::mpich();
    assert_all_matched(&trace_between_gates(&mut start(&mpi, "sessions.c", 2)));
}

/// Debian's MPICH cannot spawn.
#[test]
fn spawned_jobs_are_worlds_of_their_own_whose_messages_are_matched() {
    for mpi in Mpi::all().filter(|it| it.name != "mpich" && it.family != Family::Intel) {
        let mut command = mpi.mpirun(1, mpi.build("spawn.c"));
        let report = launch(
            command
                .env("OMPI_MCA_btl", "self,tcp")
                .env("OMPI_MCA_btl_tcp_if_include", "lo"),
        );
        let ranks = report
            .ranks()
            .iter()
            .map(|it| json!([it["world"], it["rank"]]));
        assert_eq!(
            json!(Vec::from_iter(ranks)),
            json!([[0, 0], [1, 0], [1, 1], [2, 0]])
        );
        let rows = report["traffic"].items().iter();
        let rows =
            rows.map(|it| ["from_world", "from", "to_world", "to", "bytes"].map(|key| &it[key]));
        let expected = json!([
            [null, 0, 1, 0, 1000],
            [null, 0, 1, 1, 1000],
            [null, 0, 2, 0, 1000],
            [1, 0, null, 0, 8],
            [1, 1, null, 0, 8],
            [2, 0, null, 0, 8],
        ]);
        assert_eq!(json!(Vec::from_iter(rows)), expected);
        assert_all_matched(&report);
    }
}

#[test]
fn ranks_do_not_take_the_number_that_their_launcher_has() {
    let report = launch(
        rounds(&Mpi::mpich(), 2)
            .env("PMIX_RANK", "1")
            .env("MV2_COMM_WORLD_RANK", "1"),
    );
    assert_eq!(
        Vec::from_iter(report.ranks().iter().map(|it| &it["rank"])),
        [0, 1]
    );
    assert_eq!(report["matching"]["collectives"]["share"], 1.0);
}

#[test]
fn a_job_without_calls_says_why() {
    let job = start(&Mpi::open_mpi(), "edges.c", 2);
    let idle = job.attach(&["-d", "00:00:01"]).report();
    assert!(
        idle.warns_of("shows no call: no probe saw one begin"),
        "{}",
        idle["warnings"]
    );
    assert!(launch(&Mpi::open_mpi().mpirun(2, "true")).warns_of("no rank has an MPI library"));
}
