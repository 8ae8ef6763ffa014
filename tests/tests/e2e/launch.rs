//! `kpx-trace -- COMMAND`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use kpx_tests::{Mpi, Report, Signal, Stage, Tracer, kpx_trace, signal, wait_until};

use crate::checks::{
    EXACT, NOBODY, assert_matches_ledger, assert_mentions, assert_no_probe_left, hand_to_nobody,
    rounds,
};

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

fn open_stage() -> Stage {
    let stage = Stage::default();
    stage.open("start");
    stage.open("stop");
    stage
}

#[test]
fn no_call_after_init_is_missed() {
    for mpi in Mpi::all() {
        for ranks in [2, 5] {
            let stage = Stage::default();
            let report =
                Tracer::launch(&stage, &mpi.mpirun(ranks, mpi.build("eager.c")), EXACT).report();
            assert_matches_ledger(&report, &stage, ranks);
            assert!(!report.warns_of("blind"), "{}", report["warnings"]);
        }
    }
}

#[test]
fn a_program_without_a_launcher_is_one_rank() {
    let stage = Stage::default();
    let report =
        Tracer::launch(&stage, &Command::new(Mpi::mpich().build("eager.c")), EXACT).report();
    assert_matches_ledger(&report, &stage, 1);
}

#[test]
fn the_exit_status_is_the_commands() {
    let stage = open_stage();
    Tracer::launch(&stage, &shell("exit 42"), &[]).report_with_status(42);
    Tracer::launch(&stage, &shell("kill -TERM $$"), &[]).report_with_status(128 + 15);
    let report =
        Tracer::launch(&stage, rounds(&Mpi::mpich(), 2).arg("3"), EXACT).report_with_status(3);
    assert_matches_ledger(&report, &stage, 2);
}

#[test]
fn the_command_runs_as_the_user_who_called_sudo_and_the_files_are_theirs() {
    let stage = Stage::default();
    hand_to_nobody(&stage);
    let mut command = kpx_trace();
    command
        .env("SUDO_UID", NOBODY.to_string())
        .env("SUDO_GID", NOBODY.to_string());
    command.args(["-o", "run.kpx", "--report", "report.txt", "--", "sh", "-c"]);
    let outcome = stage
        .run(command.arg("id -u; id -ru; id -G; grep CapEff /proc/self/status"))
        .success();
    assert_eq!(
        outcome.stdout,
        format!("{NOBODY}\n{NOBODY}\n{NOBODY}\nCapEff:\t0000000000000000\n")
    );
    for name in ["run.kpx", "report.txt"] {
        let file = fs::metadata(stage.path(name)).expect("the file exists");
        assert_eq!((file.uid(), file.gid()), (NOBODY, NOBODY), "{name}");
    }
}

#[test]
fn the_command_inherits_no_descriptor_or_signal_state_of_the_tracers() {
    let stage = Stage::default();
    let mut listing = Command::new("ls");
    let mut signals = Command::new("grep");
    listing.arg("/proc/self/fd");
    signals.args(["-E", "^Sig(Blk|Ign)", "/proc/self/status"]);
    for mut command in [listing, signals] {
        let mut tracer = Tracer::launch(&stage, &command, &[]);
        tracer.report();
        // posix_spawn ignores the two signals that glibc keeps for itself, and fork does not.
        let public = |text: String| {
            text.replace("\t0000000180", "\t0000000000")
                .replace("\t0000000080", "\t0000000000")
        };
        assert_eq!(
            public(tracer.process.stdout()),
            public(stage.run(&mut command).success().stdout)
        );
    }
}

#[test]
fn the_report_follows_the_jobs_output_unless_it_has_a_file() {
    let stage = Stage::default();
    let job = ["--", "echo", "hello"];
    let together = stage
        .run(kpx_trace().args(["--format", "json"]).args(job))
        .success();
    Report::parse(
        together
            .stdout
            .strip_prefix("hello\n")
            .expect("the job's output comes first"),
    );

    let apart = stage
        .run(
            kpx_trace()
                .args(["--format", "json", "--report", "report.json"])
                .args(job),
        )
        .success();
    assert_eq!(apart.stdout, "hello\n");
    Report::parse(&stage.read("report.json"));
}

#[test]
fn a_command_that_does_not_exist_is_named() {
    let stage = Stage::default();
    let outcome = stage.run(kpx_trace().args(["-o", "run.kpx", "--", "./no-such-program"]));
    assert_mentions(outcome.error_line(1), &["no-such-program"]);
    assert!(
        !stage.path("run.kpx").exists(),
        "an empty recording would block the next try"
    );
}

#[test]
fn the_job_outlives_a_killed_tracer() {
    let stage = Stage::default();
    let mut tracer = Tracer::launch(&stage, &rounds(&Mpi::mpich(), 2), EXACT);
    let pids = stage.await_ranks("start", 2);
    signal(tracer.process.pid(), Signal::SIGKILL);
    tracer.process.wait();
    assert_no_probe_left(&pids);
    stage.open("start");
    stage.open("stop");
    wait_until("both ranks to finish", || {
        tracer.process.stdout().matches("is done").count() == 2
    });
}

#[test]
fn a_command_that_outlives_its_trace_still_gets_signals() {
    let stage = Stage::default();
    let mut tracer = stage.spawn(kpx_trace().args(["-d", "100ms", "--", "sleep", "1000"]));
    tracer.wait_until("the report", |it| it.stdout().contains("About this trace"));
    signal(tracer.pid(), Signal::SIGTERM);
    assert_eq!(
        tracer.wait().status.code(),
        Some(128 + Signal::SIGTERM as i32)
    );
}
