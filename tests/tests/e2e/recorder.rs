//! The recorder counts at any rate, sleeps without a tracer, and harms nothing. `calls.rs`, `traffic.rs` and
//! `languages.rs` hold it to the probes' figures.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

use kpx_tests::{
    Job, Json, Mpi, Program, Signal, Stage, Tracer, kpx_trace, patched_bytes, recorder, signal,
    wait_until,
};

use crate::checks::{
    EXACT, ROUNDS, assert_counted, assert_matches_ledger, assert_mentions, await_spinning,
    call_site, open_stage, rounds, torrent,
};

/// Its memory starts with a byte for each function, which is 0 while it sleeps.
fn is_awake(pid: i32) -> bool {
    let mut links = fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .map(|it| it.unwrap().path());
    let memory = links.find(|it| {
        it.read_link()
            .is_ok_and(|it| it.to_string_lossy().contains("kpx-recorder"))
    });
    let mut levels = [0; 64];
    fs::File::open(memory.expect("a recorder"))
        .unwrap()
        .read_exact_at(&mut levels, 0)
        .unwrap();
    levels != [0; 64]
}

#[test]
fn counts_bytes_and_traffic_are_exact_at_millions_of_calls_a_second() {
    for mpi in Mpi::debian() {
        let stage = open_stage();
        let report = Tracer::launch(&stage, &torrent(&mpi, 2_000_000), &[]).report();
        assert_counted(&report, &stage);
        assert_eq!(report["overhead"]["lost_events"], 0);
        assert_eq!(report["basis"]["matching"]["method"], "windows");
        assert_eq!(
            report.call(0, "MPI_Test")["exact"],
            false,
            "polls lose their timing"
        );
        assert_eq!(
            call_site(&report, "torrent.c", "receive")["bytes_received"],
            2 * 49_000_000
        );
        assert_eq!(
            call_site(&report, "torrent.c", "send")["sizes"][1]["count"],
            2 * 40_000
        );
        report.assert_parts_add_up();
    }
}

#[test]
fn an_attach_wakes_it_and_places_no_probe_on_a_call() {
    let mut job = Job::start(&mut rounds(&Mpi::open_mpi().with_recorder(), 2), 2);
    assert!(!is_awake(job.pids[0]));
    let mut first = job.attach(EXACT);
    assert!(is_awake(job.pids[0]));
    assert_eq!(patched_bytes(job.pids[0], "libmpi"), 0);
    // A recorder has one tracer at a time.
    let mut second = job.attach(EXACT);
    second.call_source = Some("probes");
    job.stage.open("start");
    job.reach("stop");
    for tracer in [&mut second, &mut first] {
        let report = tracer.interrupt();
        report.assert_exact_count(1, "MPI_Allreduce", ROUNDS);
        assert!(
            report["call_sites"][0]["site"]["file"]
                .text()
                .ends_with("rounds.c")
        );
    }
    assert!(!is_awake(job.pids[0]));
    job.trace(EXACT).assert_exact_count(1, "MPI_Allreduce", 1.0);
}

#[test]
fn it_falls_asleep_when_its_tracer_is_stopped_or_killed() {
    let mut job = Job::start(&mut torrent(&Mpi::open_mpi().with_recorder(), 0), 2);
    job.stage.open("start");
    let mut stopped = job.attach(&[]);
    signal(stopped.process.pid(), Signal::SIGSTOP);
    wait_until("the lease to run out", || {
        !job.pids.iter().any(|&it| is_awake(it))
    });
    signal(stopped.process.pid(), Signal::SIGCONT);
    wait_until("the tracer to wake it", || is_awake(job.pids[0]));
    let report = stopped.interrupt();
    assert!(report.warns_of("gap"));
    assert_eq!(report.call(0, "MPI_Send")["count_exact"], false);

    let mut killed = job.attach(&[]);
    signal(killed.process.pid(), Signal::SIGKILL);
    killed.process.wait();
    wait_until("the lease to run out", || {
        !job.pids.iter().any(|&it| is_awake(it))
    });
    job.finish();
}

#[test]
fn a_full_ring_loses_single_calls_and_no_count() {
    let mut job = Job::start(&mut torrent(&Mpi::open_mpi().with_recorder(), 100_000), 2);
    let mut tracer = job.attach(EXACT);
    signal(tracer.process.pid(), Signal::SIGSTOP);
    job.finish();
    signal(tracer.process.pid(), Signal::SIGCONT);
    let report = tracer.report();
    assert_counted(&report, &job.stage);
    assert!(
        report.warns_of("counts and bytes are whole"),
        "{}",
        report["warnings"]
    );
}

#[test]
fn a_program_without_mpi_notices_nothing() {
    let stage = Stage::default();
    for flag in ["-O2", "-pg", "-fsanitize=address"] {
        let mut program = Command::new(
            Program::new("no_mpi.c")
                .flag("-fno-omit-frame-pointer")
                .flag(flag)
                .build_without_mpi(),
        );
        let alone = stage.run(&mut program).success();
        let preloaded = stage.run(program.env("LD_PRELOAD", recorder())).success();
        assert_eq!(
            (preloaded.stdout, preloaded.stderr),
            (alone.stdout, alone.stderr)
        );
    }
}

#[test]
fn forks_threads_signal_handlers_and_closed_descriptors_do_no_harm() {
    for mpi in Mpi::debian() {
        let stage = open_stage();
        let report = Tracer::launch(&stage, &mpi.mpirun(1, mpi.build("unruly.c")), &[]).report();
        assert_eq!(report["basis"]["calls"]["source"], "recorder");
        assert_eq!(
            report.call(0, "MPI_Send")["count"],
            600_000,
            "the child's are not the rank's"
        );
        assert_eq!(report.call(0, "MPI_Iprobe")["count"], 1200);
    }
}

#[test]
fn a_library_that_is_opened_locally_and_called_by_its_handle_is_recorded() {
    let (stage, mut program) = (
        Stage::default(),
        Command::new(Program::new("by_handle.c").build_without_mpi()),
    );
    let report = Tracer::launch(&stage, program.arg("libmpich.so.12"), &[]).report();
    assert_eq!(report["basis"]["calls"]["source"], "recorder");
    assert_eq!(call_site(&report, "by_handle.c", "barrier")["count"], 12);
}

#[test]
fn a_pmpi_tool_before_or_after_it_sees_the_same_calls() {
    let mpi = Mpi::open_mpi();
    let tool = Program::new("pmpi_counter.c").shared().build(&mpi);
    let tool = tool.to_str().unwrap();
    for preloads in [[tool, recorder()], [recorder(), tool]] {
        let mut job = Job::start(rounds(&mpi, 2).env("LD_PRELOAD", preloads.join(":")), 2);
        let report = job.trace(EXACT);
        assert_matches_ledger(&report, &job.stage, 2);
        assert!(
            report["call_sites"][0]["site"]["file"]
                .text()
                .ends_with("rounds.c")
        );
        assert_eq!(
            job.stage.figures("counter.1")["MPI_Allreduce.count"],
            ROUNDS + 1.0
        );
    }
}

#[test]
fn the_probes_serve_where_the_user_or_the_job_keeps_it_out() {
    let (mpi, stage) = (Mpi::mpich(), open_stage());
    let mut cleansed = mpi.mpirun(2, "env");
    cleansed
        .args(["-u", "LD_PRELOAD"])
        .arg(mpi.build("rounds.c"))
        .arg(ROUNDS.to_string());
    for (job, option) in [
        (cleansed, "--recorder=auto"),
        (rounds(&mpi.with_recorder(), 2), "--recorder=never"),
    ] {
        let report = Tracer::launch(&stage, &job, &["--exact", option]).report();
        assert_eq!(report["basis"]["calls"]["source"], "probes");
        report.assert_exact_count(1, "MPI_Allreduce", ROUNDS + 1.0);
    }
}

#[test]
fn a_job_that_scribbles_over_the_shared_memory_cannot_bring_the_tracer_down() {
    let mpi = Mpi::mpich().with_recorder();
    let mut job = Job::start(
        Command::new(mpi.build("scribbler.c")).env("LD_PRELOAD", recorder()),
        1,
    );
    let mut tracer = job.attach(&["-d", "1.5s"]);
    job.stage.open("start");
    job.reach("scribbled");
    tracer.process.wait().success();
    job.finish();
}

#[test]
fn root_preloads_no_file_that_a_user_could_replace() {
    let stage = Stage::default();
    fs::create_dir(stage.path("open")).unwrap();
    fs::set_permissions(stage.path("open"), fs::Permissions::from_mode(0o777)).unwrap();
    let refused = stage.run(kpx_trace().args(["env", "--dir", "open/lib"]));
    assert_mentions(refused.error_line(1), &["another user can write"]);
    let line = stage
        .run(kpx_trace().args(["env", "--dir", "it's"]))
        .success()
        .stdout;
    let script = format!("LD_PRELOAD=libm.so.6; {line} cat /proc/self/maps");
    assert_mentions(
        &stage
            .run(Command::new("sh").args(["-c", &script]))
            .success()
            .stdout,
        &["it's/libkpx-recorder-", "libm.so"],
    );
}

#[test]
fn stuck_sees_through_its_frames() {
    let mpi = Mpi::open_mpi().with_recorder();
    let mut job = Job::start(&mut rounds(&mpi, 2), 2);
    let _tracer = job.attach(EXACT);
    signal(job.pids[1], Signal::SIGSTOP);
    job.stage.open("start");
    await_spinning(job.pids[0]);
    let pid = job.launcher.pid().to_string();
    let text = job
        .stage
        .run(kpx_trace().args(["stuck", "-d", "0.3", "-p", &pid]))
        .success()
        .stdout;
    assert_mentions(&text, &["MPI_Allreduce", "rounds.c"]);
    signal(job.pids[1], Signal::SIGCONT);
    job.finish();
}
