//! What an ordinary user gets of their own jobs.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use kpx_tests::{Cluster, Job, Json, Mpi, Report, Stage, Tracer, assert_near, kpx_trace, source};

use crate::checks::{
    NOBODY, ROUNDS, assert_counted, assert_matches_ledger, assert_mentions, hand_to_nobody,
    kpx_trace_as_nobody, open_stage,
};

/// The hidden option stands in for `perf_event_paranoid`, which is the whole host's.
const NO_PERF_EVENTS: &str = "--without=perf-events";

/// `nobody` has no home, and may be unable to reach the build folder.
fn as_nobody(stage: &Stage, command: &mut Command) {
    hand_to_nobody(stage);
    command
        .uid(NOBODY)
        .gid(NOBODY)
        .env("HOME", stage.folder())
        .env_remove("XDG_CACHE_HOME");
}

fn mpirun(stage: &Stage, mpi: &Mpi, source: &str, arguments: &[&str]) -> Command {
    let mut command = mpi.mpirun(2, stage.copy_in(&mpi.build(source), "program"));
    as_nobody(stage, command.args(arguments));
    command
}

fn launch(stage: &Stage, job: &Command, options: &[&str]) -> Report {
    let mut tracer = kpx_trace_as_nobody(stage);
    tracer
        .args(["--format=json", "--force", "--report=report.json"])
        .args(options)
        .arg("--");
    tracer
        .arg(job.get_program())
        .args(job.get_args())
        .envs(job.get_envs().filter_map(|it| Some((it.0, it.1?))));
    as_nobody(stage, &mut tracer);
    stage.run(&mut tracer).success();
    Report::parse(&stage.read("report.json"))
}

fn attach(job: &mut Job, options: &[&str]) -> Report {
    let pid = job.launcher.pid().to_string();
    let mut tracer = job.stage.spawn(
        kpx_trace_as_nobody(&job.stage)
            .args(["--format=json", "-p", &pid])
            .args(options),
    );
    Tracer::await_probes(&mut tracer);
    job.finish();
    Report::parse(&tracer.wait().success().stdout)
}

/// The same command, after `eval "$(kpx-trace env)"`.
fn with_env(stage: &Stage, job: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#"eval "$("$0" env)" && exec "$@""#])
        .arg(kpx_trace_as_nobody(stage).get_program());
    shell
        .arg(job.get_program())
        .args(job.get_args())
        .envs(job.get_envs().filter_map(|it| Some((it.0, it.1?))));
    as_nobody(stage, &mut shell);
    shell
}

fn lack(report: &Report) -> &str {
    let mut lines = report["warnings"]
        .items()
        .iter()
        .map(|it| it.text())
        .filter(|it| it.contains("sudo"));
    let line = lines.next().expect("a line on what is missing");
    assert_eq!(lines.next(), None);
    line
}

#[test]
fn a_launch_counts_every_call_with_perf_events_and_without() {
    for (mpi, options, missing) in [
        (Mpi::open_mpi(), &[][..], "TCP"),
        (Mpi::mpich(), &[NO_PERF_EVENTS], "perf_event_paranoid"),
    ] {
        let stage = open_stage();
        let report = launch(
            &stage,
            &mpirun(&stage, &mpi, "torrent.c", &["20000"]),
            options,
        );
        assert_counted(&report, &stage);
        assert_eq!(report["whole_run"], true);
        assert_mentions(lack(&report), &[missing]);
        assert_eq!(report["basis"]["functions"].is_null(), !options.is_empty());
        assert!(report["basis"]["network"].is_null());
    }
}

#[test]
fn an_attach_is_exact_if_the_job_carries_the_recorder() {
    for options in [&["--exact"][..], &["--exact", NO_PERF_EVENTS]] {
        let stage = Stage::default();
        let mut command = with_env(
            &stage,
            &mpirun(&stage, &Mpi::open_mpi(), "rounds.c", &[&ROUNDS.to_string()]),
        );
        let mut job = Job::start_on(stage, &mut command, 2);
        assert_matches_ledger(&attach(&mut job, options), &job.stage, 2);
    }
}

/// Rank 1 computes for longer, and rank 0 times its wait.
#[test]
fn an_imbalance_is_found_by_the_recorder_and_by_samples_alone() {
    for (has_recorder, options) in [(true, &[][..]), (true, &[NO_PERF_EVENTS]), (false, &[])] {
        let stage = Stage::default();
        let plain = mpirun(&stage, &Mpi::open_mpi(), "imbalance.c", &["50", "10", "30"]);
        let mut command = if has_recorder {
            with_env(&stage, &plain)
        } else {
            plain
        };
        let mut job = Job::start_on(stage, &mut command, 2);
        let report = attach(&mut job, options);
        let waited_s = job.stage.notes(0)["mpi_s"];
        assert_near(
            "the time in MPI",
            report.part(0, "mpi"),
            waited_s,
            0.1 * report.elapsed(),
        );
        assert_near(
            "its call",
            report.call(0, "MPI_Barrier")["time_s"].number(),
            waited_s,
            0.1 * report.elapsed(),
        );
        report.assert_parts_add_up();
        let finding = report["findings"].item("kind", "load_imbalance");
        assert!(
            !options.is_empty() || finding["site"]["file"].text().ends_with("imbalance.c"),
            "{finding}"
        );
        if !has_recorder {
            assert_eq!(report["basis"]["calls"]["source"], "samples");
            assert_eq!(report.call(0, "MPI_Barrier")["count_exact"], false);
            assert!(report["traffic"].is_null());
            assert_mentions(lack(&report), &["kpx-trace env"]);
        }
    }
}

#[test]
fn a_rank_a_tracer_makes_one_recording_for_the_host() {
    for mpi in Mpi::debian() {
        let stage = open_stage();
        let program = stage.copy_in(&mpi.build("torrent.c"), "program");
        let mut command = mpi.mpirun(2, kpx_trace_as_nobody(&stage).get_program());
        as_nobody(
            &stage,
            command.args(["-o", "run/", "--"]).arg(program).arg("1000"),
        );
        assert_eq!(stage.run(&mut command).success().stdout, "");
        assert_eq!(stage.path("run").read_dir().unwrap().count(), 1);
        assert_counted(&Report::of_recording(&stage.path("run")), &stage);
    }
}

#[test]
fn top_and_stuck_work_on_ones_own_job() {
    let stage = Stage::default();
    let mut command = with_env(&stage, &mpirun(&stage, &Mpi::open_mpi(), "torrent.c", &[]));
    let mut job = Job::start_on(stage, &mut command, 2);
    job.stage.open("start");
    let pid = job.launcher.pid().to_string();
    let run = |words: &[&str]| {
        job.stage
            .run(
                kpx_trace_as_nobody(&job.stage)
                    .args(words)
                    .args(["-p", &pid]),
            )
            .success()
            .stdout
    };
    assert_mentions(&run(&["stuck", "-d", "0.2"]), &["torrent.c"]);
    assert_mentions(&run(&["top", "-d", "1.6s", "--format=json"]), &["MPI_Send"]);
    job.finish();
}

#[test]
fn what_needs_probes_or_is_another_users_is_refused() {
    let stage = Stage::default();
    let job = stage.spawn(Command::new("sleep").arg("60"));
    let refusal = |words: &[&str]| {
        stage
            .run(kpx_trace_as_nobody(&stage).args(words))
            .error_line(1)
            .to_owned()
    };
    assert_mentions(&refusal(&["--memory", "--", "true"]), &["--memory", "sudo"]);
    assert_mentions(
        &refusal(&["-p", &job.pid().to_string()]),
        &["another user", "sudo"],
    );
}

/// On the login node, and so in a folder that the hosts share.
fn on_login_node(cluster: &Cluster, stage: &Stage, program: impl AsRef<OsStr>) -> Command {
    hand_to_nobody(stage);
    let mut command = cluster.login("setpriv");
    command
        .args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")])
        .arg("--clear-groups")
        .arg(program);
    command
        .env("HOME", stage.folder())
        .env("TMPDIR", stage.folder());
    command
}

#[test]
fn an_ordinary_user_traces_lammps_on_two_hosts_under_slurm() {
    let (cluster, stage) = (Cluster::with_slurm(), Stage::default());
    let kpx = stage.copy_in(Path::new(kpx_trace().get_program()), "kpx-trace");
    stage.copy_in(&source("lennard_jones.lmp"), "in.lmp");
    let lammps = |steps| {
        [
            "lmp", "-in", "in.lmp", "-log", "none", "-screen", "none", "-var", "cells", "8",
            "-var", "steps", steps,
        ]
    };
    let srun = ["--nodes=2", "--mpi=pmix", "--job-name=lammps"];
    let over_tcp = [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,tcp")];

    let mut each_rank = on_login_node(&cluster, &stage, "srun");
    each_rank
        .args(srun)
        .arg(&kpx)
        .args(["-o", "run/", "--"])
        .args(lammps("100"))
        .envs(over_tcp);
    stage.run(&mut each_rank).success();
    let report = Report::of_recording(&stage.path("run"));
    assert_eq!(
        Vec::from_iter(report.ranks().iter().map(|it| it["host"].text())),
        ["n01", "n02"]
    );
    assert_eq!(report["basis"]["calls"]["source"], "recorder");
    let sent = ["MPI_Send", "MPI_Sendrecv"].map(|it| report.call(0, it)["count"].number());
    assert_eq!(report["traffic"][0]["messages"].number(), sent[0] + sent[1]);
    assert!(
        !report.warns_of("not compared") && report["clock_error_s"].number() < 0.005,
        "{}",
        report["clock_error_s"]
    );

    std::fs::remove_file(stage.path("running")).unwrap();
    let mut carrying = on_login_node(&cluster, &stage, "sh");
    carrying
        .args(["-c", r#"eval "$("$0" env)" && exec srun "$@""#])
        .arg(&kpx)
        .args(srun)
        .args(lammps("100000000"))
        .envs(over_tcp);
    let mut job = stage.spawn(&mut carrying);
    job.wait_until("the run to begin", |_| stage.path("running").exists());
    let id = kpx_tests::run(cluster.login("squeue").args([
        "--noheader",
        "--format=%A",
        "--states=running",
    ]));
    let mut tracer = on_login_node(&cluster, &stage, &kpx);
    let outcome = stage.run(tracer.args([
        "cluster",
        "--format=json",
        "-o",
        "attached",
        "-d",
        "0.5",
        "--slurm-job",
        id.trim(),
    ]));
    let report = Report::parse(&outcome.success().stdout);
    assert_eq!(report["basis"]["traffic"]["source"], "recorder");
    assert_eq!(report["traffic"].items().len(), 2);
}
