//! However a job ends, the report has all that came before, and says how each rank ended.

use kpx_tests::{Job, Json, Mpi, Report, Signal, Tracer, signal};

use crate::checks::{EXACT, ROUNDS, await_spinning, rounds};

/// Traces `rounds` through all its reductions, up to the point named after its ending.
fn trace_up_to(mpi: &Mpi, ending: &str) -> (Tracer, Job) {
    let mut job = Job::start(rounds(mpi, 2).arg(ending), 2);
    let tracer = job.attach(EXACT);
    job.stage.open("start");
    job.stage.open("stop");
    job.reach(ending);
    (tracer, job)
}

#[track_caller]
fn assert_nothing_is_missing(report: &Report) {
    assert_eq!(report["complete"], true);
    for rank in 0..2 {
        report.assert_exact_count(rank, "MPI_Allreduce", ROUNDS + 1.0);
        assert_ne!(report.rank(rank)["end"]["how"], "running");
    }
}

#[test]
fn ranks_that_exit_have_their_status() {
    let mut job = Job::start(rounds(&Mpi::mpich(), 2).arg("3"), 2);
    let mut tracer = job.attach(EXACT);
    job.stage.open("start");
    job.stage.open("stop");
    assert_eq!(job.launcher.wait().status.code(), Some(3));
    let report = tracer.report();
    assert_nothing_is_missing(&report);
    let end = &report.rank(1)["end"];
    assert!(
        end["how"] == "exited" && end["status"] == 3 && end["in_call"].is_null(),
        "{end}"
    );
}

#[test]
fn an_abort_is_named() {
    for mpi in Mpi::debian() {
        let (mut tracer, job) = trace_up_to(&mpi, "abort");
        job.stage.open("abort");
        let report = tracer.report();
        assert_nothing_is_missing(&report);
        assert_eq!(report.rank(1)["end"]["in_call"], "MPI_Abort");
    }
}

#[test]
fn a_killed_rank_has_its_signal_and_its_call() {
    for mpi in Mpi::debian() {
        let (mut tracer, job) = trace_up_to(&mpi, "hang");
        await_spinning(job.pids[1]);
        signal(job.pids[1], Signal::SIGKILL);
        let report = tracer.report();
        assert_nothing_is_missing(&report);
        let end = &report.rank(1)["end"];
        assert!(
            end["how"] == "killed" && end["signal"] == 9 && end["in_call"] == "MPI_Recv",
            "{end}"
        );
        assert!(
            report.call(1, "MPI_Recv")["time_s"].number() > 0.02,
            "the unfinished call's time counts"
        );
    }
}

/// A batch system ends a job at its time limit with SIGTERM, which the launcher passes on.
#[test]
fn a_time_limit_shows_as_killed_ranks() {
    for mpi in Mpi::debian() {
        let (mut tracer, job) = trace_up_to(&mpi, "hang");
        job.pids.iter().for_each(|&pid| await_spinning(pid));
        signal(job.launcher.pid(), Signal::SIGTERM);
        let report = tracer.report();
        assert_nothing_is_missing(&report);
        for rank in report.ranks() {
            assert!(
                rank["end"]["how"] == "killed" && rank["end"]["in_call"] == "MPI_Recv",
                "{}",
                rank["end"]
            );
        }
    }
}
