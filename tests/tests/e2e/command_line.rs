//! Help, wrong usage, and the text report.

use kpx_tests::{Job, Json, Mpi, Report, Stage, Tracer, kpx_trace, run};

use crate::checks::assert_mentions;

#[test]
fn help() {
    let help = |words: &[&str]| run(kpx_trace().env("COLUMNS", "100").args(words).arg("--help"));
    insta::assert_snapshot!("help", help(&[]));
    insta::assert_snapshot!("cluster_help", help(&["cluster"]));
    insta::assert_snapshot!("report_help", help(&["report"]));
    insta::assert_snapshot!("watch_help", help(&["watch"]));
}

#[test]
fn wrong_usage_exits_with_2() {
    let stage = Stage::default();
    let own_pid = std::process::id().to_string();
    for words in [
        &[][..],
        &["--no-such-option"],
        &["-p", "seven"],
        &["-p", &own_pid, "--", "true"],
        &["-d", "soon", "--", "true"],
        &["--format", "yaml", "--", "true"],
        &["--budget", "plenty", "--", "true"],
        &["--budget", "1%", "--exact", "--", "true"],
        &["--return-probes", "sometimes", "--", "true"],
        &["report"],
        &["cluster"],
        &["cluster", "--hosts", "n01"],
        &["cluster", "--hosts", "n01", "--name", "("],
        &["cluster", "--slurm-job", "1; x"],
        &["stuck"],
        &["top"],
        &["watch"],
        &["watch", "--dir", "jobs", "--listen", "everywhere"],
        &["watch", "--dir", "jobs", "--name", "("],
        &["jobs"],
        &["jobs", ".", "--by", "colour"],
        &["compare", "one.kpx"],
        &["export", "run.kpx", "-o", "run.csv"],
        &["report", "run.kpx", "--format", "html"],
    ] {
        let outcome = stage.run(kpx_trace().args(words));
        assert_eq!(outcome.status.code(), Some(2), "{words:?}: {outcome:#?}");
        assert!(
            outcome.stdout.is_empty() && !outcome.stderr.is_empty(),
            "{words:?}: {outcome:#?}"
        );
    }
}

#[test]
fn the_first_screen_says_how_efficient_where_the_rest_went_and_why() {
    let mpi = Mpi::open_mpi();
    let mut job = Job::start(
        mpi.mpirun(2, mpi.build("imbalance.c"))
            .args(["10", "30", "100"]),
        2,
    );
    let pid = job.launcher.pid().to_string();
    let mut tracer = job
        .stage
        .spawn(kpx_trace().args(["-o", "run.kpx", "-p", &pid]));
    Tracer::await_probes(&mut tracer);
    job.finish();
    let outcome = tracer.wait().success();
    assert_eq!(
        outcome
            .stderr
            .lines()
            .filter(|line| line.starts_with("Tracing "))
            .count(),
        1
    );

    let lines: Vec<_> = outcome.stdout.lines().take(24).collect();
    assert_mentions(
        lines[0],
        &["imbalance", "2 ranks", "Open MPI", "tracing cost"],
    );
    let report = Report::of_recording(&job.stage.path("run.kpx"));
    let is_exact = report["basis"]["efficiency"]["method"] == "exact";
    let balance = format!(
        "load balance {}{:.0}%",
        if is_exact { "" } else { "~" },
        100.0 * report["efficiency"]["load_balance"].number()
    );
    let screen = lines.join("\n");
    let mut rest = screen.as_str();
    for phrase in [
        "Overall efficiency",
        "Parallel efficiency",
        &balance,
        "compute",
        "MPI",
        "Load imbalance",
        "refine",
        "imbalance.c:",
    ] {
        rest = rest
            .split_once(phrase)
            .unwrap_or_else(|| panic!("{phrase:?} is missing or out of order:\n{screen}"))
            .1;
    }
    assert!(!outcome.stdout.contains('\x1b'), "a file gets no colours");
    assert_eq!(
        job.stage
            .run(kpx_trace().args(["report", "run.kpx"]))
            .success()
            .stdout,
        outcome.stdout
    );
}
