//! Capabilities in place of root.

use std::os::unix::process::CommandExt;
use std::process::Command;

use kpx_tests::{Job, Mpi, Report, Stage, Tracer, kpx_trace};

use crate::checks::{
    NOBODY, ROUNDS, assert_matches_ledger, assert_mentions, hand_to_nobody, kpx_trace_as_nobody,
    rounds,
};

/// As `docs/install.md` lists them.
const LEAST: &str = "bpf,perfmon,checkpoint_restore,sys_ptrace,sys_nice";
const FOR_ANY_JOB: &str = "bpf,perfmon,checkpoint_restore,sys_ptrace,sys_nice,dac_read_search";

fn prefixed(prefix: &str, names: &str) -> String {
    format!("{prefix}{}", names.replace(',', &format!(",{prefix}")))
}

fn with_file_capabilities(stage: &Stage, names: &str) -> Command {
    let command = kpx_trace_as_nobody(stage);
    let grant = format!("{}=ep", prefixed("cap_", names));
    stage
        .run(Command::new("setcap").args([&grant, "kpx-trace"]))
        .success();
    command
}

/// As systemd gives them.
fn with_ambient_capabilities(stage: &Stage, names: &str) -> Command {
    let (mut command, names) = (Command::new("setpriv"), prefixed("+", names));
    command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
    command.args([
        "--clear-groups",
        "--inh-caps",
        &names,
        "--ambient-caps",
        &names,
    ]);
    command.arg(kpx_trace_as_nobody(stage).get_program());
    command
}

fn trace(mut job: Job, mut tracer: Command) {
    let pid = job.launcher.pid().to_string();
    let mut tracer = (job.stage).spawn(tracer.args(["--exact", "--format", "json", "-p", &pid]));
    Tracer::await_probes(&mut tracer);
    job.finish();
    let report = Report::parse(&tracer.wait().success().stdout);
    assert_matches_ledger(&report, &job.stage, report.ranks().len());
    report.assert_exact_count(0, "MPI_Allreduce", ROUNDS + 1.0);
}

#[test]
fn the_least_capabilities_trace_ones_own_job() {
    let stage = Stage::default();
    hand_to_nobody(&stage);
    let mut program = Command::new(stage.copy_in(&Mpi::mpich().build("rounds.c"), "rounds"));
    program.arg(ROUNDS.to_string()).uid(NOBODY).gid(NOBODY);
    let job = Job::start_on(stage, &mut program, 1);
    let tracer = with_file_capabilities(&job.stage, LEAST);
    trace(job, tracer);
}

#[test]
fn another_users_job_takes_one_more() {
    let job = Job::start(&mut rounds(&Mpi::mpich(), 2), 2);
    let pid = job.launcher.pid().to_string();
    let refused = (job.stage).run(with_file_capabilities(&job.stage, LEAST).args(["-p", &pid]));
    assert_mentions(
        refused.error_line(1),
        &["another user", "CAP_DAC_READ_SEARCH"],
    );
    let tracer = with_file_capabilities(&job.stage, FOR_ANY_JOB);
    trace(job, tracer);
}

#[test]
fn neither_a_launched_command_nor_a_reading_one_keeps_them() {
    let stage = Stage::default();
    let secret = Stage::default();
    secret.write("net.toml", "secret = 1");
    std::fs::set_permissions(
        secret.folder(),
        std::os::unix::fs::PermissionsExt::from_mode(0o700),
    )
    .unwrap();
    for grant in [with_ambient_capabilities, with_file_capabilities] {
        let mut launch = grant(&stage, FOR_ANY_JOB);
        launch.args([
            "--report",
            "/dev/null",
            "--",
            "grep",
            "-cE",
            "^Cap(Inh|Prm|Eff|Amb):.0*$",
        ]);
        assert_eq!(
            stage.run(launch.arg("/proc/self/status")).success().stdout,
            "4\n"
        );

        let mut predict = grant(&stage, FOR_ANY_JOB);
        predict
            .args(["predict", "run.kpx", "--platform"])
            .arg(secret.path("net.toml"));
        assert_mentions(
            stage.run(&mut predict).error_line(1),
            &["Permission denied"],
        );
    }
}

/// Root without these capabilities is refused as it is on NFS.
#[test]
fn a_folder_that_refuses_root_is_written_as_the_caller() {
    let stage = Stage::default();
    hand_to_nobody(&stage);
    stage.write("run.kpx", "old");
    let mut command = Command::new("setpriv");
    command
        .args(["--bounding-set", "-dac_override,-fowner"])
        .arg(kpx_trace().get_program());
    command
        .env("SUDO_UID", NOBODY.to_string())
        .env("SUDO_GID", NOBODY.to_string());
    stage
        .run(command.args(["--force", "-o", "run.kpx", "--", "true"]))
        .success();
    assert_eq!(
        Report::of_recording(&stage.path("run.kpx"))["complete"],
        true
    );
    assert_eq!(std::fs::read_dir(stage.folder()).unwrap().count(), 2);
}
