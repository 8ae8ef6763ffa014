//! What `-p` takes a pid to mean, and each way of placing the probes.

use std::process::Command;

use kpx_tests::{Family, Job, Json, Mpi, Program, Report, Stage, Tracer, assert_near};

use crate::checks::{
    EXACT, ROUNDS, assert_matches_ledger, await_mpi_probes, rounds, start, start_busy,
};

fn trace_pids(job: &mut Job, pids: &[i32], options: &[&str]) -> Report {
    let mut tracer = Tracer::attach(&job.stage, pids, options);
    job.finish();
    tracer.report()
}

#[track_caller]
fn assert_whole_job(report: &Report, job: &Job) {
    assert_matches_ledger(report, &job.stage, job.pids.len());
    for (rank, &pid) in job.pids.iter().enumerate() {
        assert_eq!(report.rank(rank)["pid"], pid);
    }
}

#[test]
fn a_launcher_means_every_rank_below_it() {
    let host = nix::unistd::gethostname().expect("the host has a name");
    for mpi in Mpi::all() {
        let mut job = Job::start(&mut rounds(&mpi, 2), 2);
        let report = job.trace(EXACT);
        assert_whole_job(&report, &job);
        assert_eq!(report["complete"], true);
        let rank = report.rank(1);
        assert_eq!(rank["name"], "rounds");
        assert_eq!(rank["host"].as_str(), host.to_str());
        assert_eq!(rank["return_probes"], "all");
        assert_eq!(
            rank["threads"].item("tid", job.pids[1])["time_s"],
            rank["time_s"]
        );
        let family = match mpi.family {
            Family::OpenMpi => "Open MPI ",
            Family::Mpich => "MPICH ",
            Family::Intel => "Intel",
        };
        assert!(rank["mpi"].text().starts_with(family), "{}", rank["mpi"]);
    }
}

#[test]
fn a_rank_means_its_job_and_no_other() {
    for mpi in Mpi::all() {
        let mut job = Job::start(&mut rounds(&mpi, 2), 2);
        let mut other = Job::start(&mut rounds(&mpi, 2), 2);
        let mut tracer = Tracer::attach(&job.stage, &job.pids[1..], EXACT);
        other.finish();
        job.finish();
        assert_whole_job(&tracer.report(), &job);
    }
}

#[test]
fn only_means_just_the_pids_given() {
    let mut job = Job::start(&mut rounds(&Mpi::open_mpi(), 3), 3);
    let chosen = [job.pids[2], job.pids[0]];
    let report = trace_pids(&mut job, &chosen, &["--exact", "--only"]);
    assert_eq!(report.ranks().len(), 2);
    for rank in [0, 2] {
        assert_eq!(report.rank(rank)["pid"], job.pids[rank]);
        report.assert_exact_count(rank, "MPI_Allreduce", ROUNDS + 1.0);
    }
}

/// The shell has more to do after the program, so it stays its parent.
fn wrapped(mpi: &Mpi) -> Command {
    let mut command = mpi.mpirun(2, "sh");
    command
        .args(["-c", "\"$0\" 20; exit $?"])
        .arg(mpi.build("rounds.c"));
    command
}

#[test]
fn wrapper_shells_are_not_ranks() {
    for mpi in Mpi::debian() {
        let mut job = Job::start(&mut wrapped(&mpi), 2);
        assert_whole_job(&job.trace(EXACT), &job);
    }
}

#[test]
fn a_rank_finds_its_job_past_wrapper_shells() {
    for mpi in Mpi::debian() {
        let mut job = Job::start(&mut wrapped(&mpi), 2);
        let rank = job.pids[0];
        assert_whole_job(&trace_pids(&mut job, &[rank], EXACT), &job);
    }
}

#[test]
fn any_other_process_is_one_rank() {
    let mut job = Job::start(
        Command::new(Program::new("off_cpu.c").build_without_mpi()).arg("sleep"),
        1,
    );
    let report = job.trace(&[]);
    assert_eq!(report.ranks().len(), 1);
    assert_eq!(report.rank(0)["pid"], job.pids[0]);
    assert!(report.rank(0)["mpi"].is_null());
    assert_eq!(report.rank(0)["calls"], serde_json::json!({}));
    assert_eq!(report.part(0, "mpi"), 0.0);
    assert_eq!(report.part(0, "openmp"), 0.0);
}

#[test]
fn ranks_that_start_after_attach_are_found() {
    for mpi in Mpi::debian() {
        let mpirun = rounds(&mpi, 2);
        let mut script = Command::new("sh");
        script.args([
            "-c",
            "until [ -e launch ]; do sleep 0.01; done; \"$@\"; exit $?",
            "batch",
        ]);
        script.arg(mpirun.get_program()).args(mpirun.get_args());
        let stage = Stage::default();
        let launcher = stage.spawn(&mut script);
        let mut tracer = Tracer::attach(&stage, &[launcher.pid()], EXACT);
        stage.open("launch");
        let pids = stage.await_ranks("start", 2);
        await_mpi_probes(&pids);
        let mut job = Job {
            launcher,
            pids,
            stage,
            carries_recorder: false,
        };
        job.finish();
        assert_whole_job(&tracer.report(), &job);
    }
}

#[test]
fn many_ranks_share_a_link() {
    for mpi in Mpi::debian() {
        let mut job = Job::start(&mut rounds(&mpi, 6), 6);
        assert_whole_job(&job.trace(EXACT), &job);
    }
}

#[test]
fn a_kernel_without_sessions_gives_the_same_figures() {
    let options = ["--exact", "--without", "sessions"];
    for mpi in Mpi::debian() {
        let mut job = start(&mpi, "point_to_point.c", 2);
        assert_whole_job(&job.trace(&options), &job);
    }
    let mut job = Job::start(&mut rounds(&Mpi::open_mpi(), 6), 6);
    assert_whole_job(&job.trace(&options), &job);
}

#[test]
fn without_return_probes_the_figures_are_the_same() {
    for mpi in Mpi::all() {
        for source in ["point_to_point.c", "completions.c", "file_io.c"] {
            let mut job = start(&mpi, source, 2);
            let report = job.trace(&["--exact", "--return-probes", "never"]);
            assert_whole_job(&report, &job);
            assert_eq!(report.rank(0)["return_probes"], "none");
        }
    }
}

#[test]
fn a_duration_ends_the_window_and_leaves_the_job_running() {
    let mut job = start_busy(&Mpi::open_mpi(), 5000);
    let report = job.attach(&["-d", "1s"]).report();
    assert_near("the window", report.elapsed(), 1.2, 0.25);
    report.assert_parts_add_up();
    for rank in 0..2 {
        assert_eq!(report.rank(rank)["end"]["how"], "running");
        assert!(report.call(rank, "MPI_Allreduce")["count"].number() > 0.0);
    }
    job.finish();
}

#[test]
fn a_call_that_began_before_attach_is_time_in_mpi() {
    for mpi in Mpi::debian() {
        let mut job = Job::start(rounds(&mpi, 1).arg("hang"), 1);
        job.stage.open("start");
        job.stage.open("stop");
        job.reach("hang");
        let report = job.attach(&["-d", "1s"]).report();
        let in_mpi = report.part(0, "mpi") + report.part(0, "tracing");
        assert_near("the share of MPI", in_mpi / report.elapsed(), 1.0, 0.1);
        let finding = report["findings"].item("kind", "communication");
        assert!(finding["advice"].text().contains("stuck"), "{finding}");
    }
}
