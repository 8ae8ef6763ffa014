//! A traced job behaves as it does untraced, whatever it or the tracer does.

use std::path::Path;

use kpx_tests::{Job, Json, Mpi, Program, Report, Signal, Stage, Tracer, patched_bytes, signal};

use crate::checks::{
    EXACT, ROUNDS, assert_matches_ledger, assert_no_probe_left, await_spinning, rounds, start,
    start_busy,
};

/// Runs one rank untraced, attached to and launched with the recorder, compares its output, and gives both reports.
fn trace_unchanged(mpi: &Mpi, program: &Path) -> [Report; 2] {
    let untraced = Job::start(&mut mpi.mpirun(1, program), 1).finish().stdout;
    assert!(!untraced.is_empty());

    let mut job = Job::start(&mut mpi.mpirun(1, program), 1);
    let attached = job.trace(EXACT);
    assert_eq!(job.launcher.stdout(), untraced);

    let mut tracer = Tracer::launch(&job.stage, &mpi.mpirun(1, program), EXACT);
    tracer.call_source = Some("recorder");
    let launched = tracer.report();
    assert_eq!(tracer.process.stdout(), untraced);
    [attached, launched]
}

#[track_caller]
fn assert_no_return_probes(report: &Report) {
    let rank = report.rank(0);
    assert!(
        rank["return_probes"] == "none" || rank["call_source"] == "recorder",
        "{}",
        rank["return_probes"]
    );
}

/// The programs make ten sends that MPI leaves in an odd way, and ten ordinary barriers.
fn check_odd_exits(source: &str) {
    for mpi in Mpi::debian() {
        for report in trace_unchanged(&mpi, &mpi.build(source)) {
            assert_no_return_probes(&report);
            assert_eq!(report.call(0, "MPI_Send")["count"], 10);
            assert_eq!(report.call(0, "MPI_Send")["exact"], false);
            assert_eq!(report.call(0, "MPI_Barrier")["count"], 10);
            report.assert_parts_add_up();
        }
    }
}

#[test]
fn an_error_handler_throws_through_mpi() {
    check_odd_exits("throws.cpp");
}

#[test]
fn an_error_handler_leaves_by_longjmp() {
    check_odd_exits("long_jumps.c");
}

#[test]
fn user_level_threads_are_suspended_inside_mpi() {
    for mpi in Mpi::debian() {
        for report in trace_unchanged(&mpi, &mpi.build("coroutines.c")) {
            assert_no_return_probes(&report);
            assert_eq!(report.call(0, "MPI_Barrier")["count"], 10);
            let sends = report.call(0, "MPI_Send");
            assert!(sends["count"] == 10 || sends["exact"] == false, "{sends}");
            report.assert_parts_add_up();
        }
    }
}

#[test]
fn a_seccomp_filter_forbids_the_trampolines_system_calls() {
    for mpi in Mpi::debian() {
        for report in trace_unchanged(
            &mpi,
            &Program::new("sandboxed.c").flag("-lseccomp").build(&mpi),
        ) {
            report.assert_exact_count(0, "MPI_Barrier", 10.0);
        }
    }
}

#[test]
fn a_plugin_loaded_while_we_trace_throws_at_once() {
    for mpi in Mpi::debian() {
        let plugin = Program::new("late_thrower.cpp").shared().build(&mpi);
        // Two ranks arm each other's return probes, and leave the tracer no free core. Many share a link.
        for ranks in [2, MANY_RANKS] {
            let mut command = mpi.mpirun(ranks, mpi.build("plugin_host.c"));
            let report = Job::start(command.arg(&plugin), ranks).trace(EXACT);
            for rank in report.ranks() {
                assert_eq!(rank["return_probes"], "none");
            }
        }
    }
}

/// With this many ranks, one link on the library would trap every process that maps it.
const MANY_RANKS: usize = 6;

#[test]
fn an_outsider_that_was_there_first_throws_through_the_same_library() {
    for mpi in Mpi::debian() {
        let mut outsider = start(&mpi, "throws.cpp", 1);
        let mut job = Job::start(&mut rounds(&mpi, MANY_RANKS), MANY_RANKS);
        let mut tracer = job.attach(EXACT);
        assert_eq!(
            patched_bytes(outsider.pids[0], ""),
            0,
            "the outsider pays for no trap"
        );
        assert_eq!(outsider.finish().stdout, "caught 10\n");
        job.finish();
        assert_matches_ledger(&tracer.report(), &job.stage, MANY_RANKS);
    }
}

#[test]
fn an_outsider_that_comes_later_throws_through_the_same_library() {
    for mpi in Mpi::debian() {
        let mut job = Job::start(&mut rounds(&mpi, MANY_RANKS), MANY_RANKS);
        let mut tracer = job.attach(EXACT);
        let elsewhere = Stage::default();
        elsewhere.open("start");
        assert_eq!(
            elsewhere
                .run(&mut mpi.mpirun(1, mpi.build("throws.cpp")))
                .success()
                .stdout,
            "caught 10\n"
        );
        job.finish();
        assert_matches_ledger(&tracer.report(), &job.stage, MANY_RANKS);
    }
}

#[test]
fn calls_that_begin_while_an_outsider_has_the_links_replaced_stay_exact() {
    for mpi in Mpi::debian() {
        let mut outsider = mpi.mpirun(1, mpi.build("throws.cpp"));
        let mut job = start(&mpi, "on_and_off.c", MANY_RANKS);
        let mut tracer = job.attach(EXACT);
        job.stage.open("start");
        let elsewhere = Stage::default();
        elsewhere.open("start");
        elsewhere.run(&mut outsider).success();
        job.finish();
        for rank in tracer.report().ranks() {
            let broadcasts = &rank["calls"]["MPI_Bcast"];
            assert_eq!(broadcasts["exact"], true, "{broadcasts}");
        }
    }
}

#[test]
fn ctrl_c_reports_leaves_no_probe_and_allows_another_attach() {
    for mpi in Mpi::debian() {
        let mut job = Job::start(&mut rounds(&mpi, 2), 2);
        let mut first = job.attach(EXACT);
        assert!(
            patched_bytes(job.pids[0], "libmpi") > 0,
            "probes show in the code"
        );
        job.stage.open("start");
        job.reach("stop");
        let report = first.interrupt();
        report.assert_exact_count(1, "MPI_Allreduce", ROUNDS);
        assert_eq!(report.rank(1)["end"]["how"], "running");
        assert_no_probe_left(&job.pids);
        job.trace(EXACT).assert_exact_count(1, "MPI_Allreduce", 1.0);
    }
}

#[test]
fn a_busy_job_survives_tracers_that_are_interrupted_or_killed() {
    for mpi in Mpi::debian() {
        let mut job = start_busy(&mpi, 0);
        for ending in [
            Signal::SIGKILL,
            Signal::SIGINT,
            Signal::SIGKILL,
            Signal::SIGTERM,
        ] {
            let mut tracer = job.attach(EXACT);
            signal(tracer.process.pid(), ending);
            if ending == Signal::SIGKILL {
                tracer.process.wait();
            } else {
                assert_eq!(tracer.report().ranks().len(), 2);
            }
            assert_no_probe_left(&job.pids);
        }
        job.finish();
    }
}

#[test]
fn a_rank_returns_from_a_probed_call_after_the_tracer_is_killed() {
    let mpi = Mpi::open_mpi();
    let mut job = Job::start(&mut rounds(&mpi, 2), 2);
    let mut tracer = job.attach(EXACT);
    signal(job.pids[1], Signal::SIGSTOP);
    job.stage.open("start");
    await_spinning(job.pids[0]);
    signal(tracer.process.pid(), Signal::SIGKILL);
    tracer.process.wait();
    assert_no_probe_left(&job.pids);
    signal(job.pids[1], Signal::SIGCONT);
    job.finish();
}

#[test]
fn two_tracers_at_once_both_see_everything() {
    for ranks in [2, MANY_RANKS] {
        let mut job = Job::start(&mut rounds(&Mpi::open_mpi(), ranks), ranks);
        let (mut first, mut second) = (job.attach(EXACT), job.attach(EXACT));
        job.stage.open("start");
        job.reach("stop");
        for tracer in [&mut first, &mut second] {
            let report = tracer.interrupt();
            report.assert_exact_count(1, "MPI_Allreduce", ROUNDS);
            assert_eq!(
                report.call(1, "MPI_Allreduce")["bytes_sent"].number(),
                4.0 * ROUNDS
            );
        }
        assert_no_probe_left(&job.pids);
        job.finish();
    }
}
