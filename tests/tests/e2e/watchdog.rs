//! The job does not depend on the tracer being awake.

use std::process::Command;

use kpx_tests::{
    Cluster, Job, Json, Mpi, Process, Program, Report, Signal, Stage, Terminal, Tracer,
    descendants, kpx_trace, patched_bytes, signal, wait_until,
};

use crate::checks::{EXACT, ROUNDS, assert_no_probe_left, rounds, start_busy};
use crate::cluster::{self, BOTH};
use crate::stalls::full_pipe;

fn state(pid: i32) -> Option<char> {
    let process = procfs::process::Process::new(pid);
    Some(process.and_then(|it| it.stat()).ok()?.state)
}

fn stop(pid: i32, how: Signal) {
    signal(pid, how);
    wait_until("the stop", || state(pid) == Some('T'));
}

fn has_probes(pids: &[i32]) -> bool {
    pids.iter().all(|&pid| patched_bytes(pid, "libmpi") > 0)
}

/// For a tracer with `-v`.
fn await_restorations(tracer: &mut Process, count: usize) {
    tracer.wait_until("the probes to be back", |it| {
        it.stderr().matches("the probes are back").count() == count
    });
}

#[track_caller]
fn assert_gaps(report: &Report, count: usize) {
    assert_eq!(report["gaps"]["count"], count);
    assert!(report["gaps"]["time_s"].number() > 0.0);
    assert!(report.warns_of("that gap is left out"));
    assert!(report["complete"] == true && report["whole_run"] == false);
    if report["hosts"].items().len() == 1 {
        report.assert_parts_add_up();
    }
}

#[test]
fn a_suspended_tracer_takes_its_probes_out_first_and_reports_the_gaps() {
    let mut job = Job::start(&mut rounds(&Mpi::mpich(), 2), 2);
    let mut tracer = job.attach(&["-v", "--exact"]);
    let pid = tracer.process.pid();
    for (count, how) in (1..).zip([Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU]) {
        assert!(has_probes(&job.pids));
        stop(pid, how);
        assert!(job.pids.iter().all(|&it| patched_bytes(it, "") == 0));
        job.stage.open("start");
        job.reach("stop");
        signal(pid, Signal::SIGCONT);
        await_restorations(&mut tracer.process, count);
    }
    job.finish();
    let report = tracer.report();
    assert_gaps(&report, 3);
    let reductions = report.call(1, "MPI_Allreduce");
    assert!(
        reductions["count"] == 1 && reductions["exact"] == false,
        "{reductions}"
    );
    assert!(report["shed"].items().is_empty());
}

#[test]
fn a_stopped_tracer_loses_its_probes_until_it_goes_on() {
    let mut job = start_busy(&Mpi::mpich(), 0);
    let mut tracer = job.attach(&["-v"]);
    stop(tracer.process.pid(), Signal::SIGSTOP);
    assert_no_probe_left(&job.pids);
    signal(tracer.process.pid(), Signal::SIGCONT);
    await_restorations(&mut tracer.process, 1);
    assert!(has_probes(&job.pids));

    stop(tracer.process.pid(), Signal::SIGSTOP);
    assert_no_probe_left(&job.pids);
    job.finish();
    signal(tracer.process.pid(), Signal::SIGCONT);
    let report = tracer.report();
    assert_gaps(&report, 2);
    assert_eq!(report.rank(0)["end"]["how"], "exited");
}

#[test]
fn a_tracer_that_is_blocked_on_its_stderr_loses_its_probes() {
    let mut job = Job::start(&mut rounds(&Mpi::mpich(), 2), 2);
    let _pipe = full_pipe(&job.stage);
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$0" -v -p "$1" 2>pipe"#]);
    command.arg(kpx_trace().get_program());
    let mut tracer = job.stage.spawn(command.arg(job.launcher.pid().to_string()));
    tracer.wait_until("the probes", |_| has_probes(&job.pids));
    assert_no_probe_left(&job.pids);
    assert!(tracer.is_running());
    job.finish();
}

#[test]
fn a_late_error_handler_throws_while_the_tracer_is_stopped() {
    let mpi = Mpi::mpich();
    let plugin = Program::new("late_thrower.cpp").shared().build(&mpi);
    let mut job = Job::start(mpi.mpirun(2, mpi.build("plugin_host.c")).arg(plugin), 2);
    let mut tracer = job.attach(EXACT);
    stop(tracer.process.pid(), Signal::SIGSTOP);
    job.finish();
    signal(tracer.process.pid(), Signal::SIGCONT);
    assert_gaps(&tracer.report(), 1);
}

#[test]
fn a_launched_command_starts_its_ranks_while_the_tracer_is_stopped() {
    let (stage, job) = (Stage::default(), rounds(&Mpi::mpich(), 2));
    nix::unistd::mkfifo(&stage.path("go"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#": >waiting; read word <go; exec "$@""#, "sh"]);
    command.arg(job.get_program()).args(job.get_args());
    command.envs(
        job.get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    let mut tracer = Tracer::launch(&stage, &command, &["-v", "--exact"]);
    wait_until("the shell", || stage.path("waiting").exists());
    stop(tracer.process.pid(), Signal::SIGSTOP);
    stage.write("go", "\n");
    stage.await_ranks("start", 2);
    signal(tracer.process.pid(), Signal::SIGCONT);
    await_restorations(&mut tracer.process, 1);
    stage.open("start");
    stage.open("stop");
    let report = tracer.report();
    assert_eq!(report["gaps"]["count"], 1);
    assert_eq!(
        report.call(1, "MPI_Allreduce")["count"].number(),
        ROUNDS + 1.0
    );
}

#[test]
fn neither_tracer_nor_watchdog_outlives_the_other() {
    let mut job = Job::start(&mut rounds(&Mpi::mpich(), 2), 2);
    let attach = || {
        let tracer = job.attach(&[]);
        let [watchdog] = descendants(tracer.process.pid())[..] else {
            panic!("the tracer has one child");
        };
        (tracer, watchdog)
    };
    let (mut tracer, watchdog) = attach();
    tracer.interrupt();
    assert_eq!(state(watchdog), None);

    let (tracer, watchdog) = attach();
    signal(tracer.process.pid(), Signal::SIGKILL);
    wait_until("the watchdog's end", || {
        state(watchdog).is_none_or(|it| it == 'Z')
    });
    assert!(job.pids.iter().all(|&it| patched_bytes(it, "") == 0));

    let (mut tracer, watchdog) = attach();
    signal(watchdog, Signal::SIGKILL);
    assert!(tracer.report().warns_of("kpx-watchdog was killed"));
    assert_no_probe_left(&job.pids);
    job.finish();
}

#[test]
fn ctrl_z_in_top_gives_the_shell_its_terminal_and_the_job_its_code() {
    let job = Job::start(&mut rounds(&Mpi::mpich(), 2), 2);
    let terminal = Terminal::open(&job.stage, [110, 30]);
    terminal.press(&[&format!("$KPX top -p {}", job.launcher.pid()), "Enter"]);
    terminal.shows("q quit");
    terminal.press(&["C-z"]);
    assert!(!terminal.shows("Stopped").contains("q quit"));
    assert!(job.pids.iter().all(|&it| patched_bytes(it, "") == 0));
    terminal.press(&["fg; echo status $?", "Enter"]);
    terminal.shows("q quit");
    wait_until("the probes", || has_probes(&job.pids));
    terminal.press(&["q"]);
    terminal.shows("status 0");
}

#[test]
fn a_suspended_front_end_has_its_agents_take_their_probes_out() {
    let cluster = Cluster::with_sshd();
    let job = cluster.start_job(
        &Mpi::open_mpi().build("imbalance.c"),
        &["100000", "10", "5"],
    );
    let options = [&BOTH[..], &["--name", "imbalance", "-v"]].concat();
    let mut tracer = cluster::attach(&cluster, &job, &options);
    job.stage.open("start");
    let ranks = cluster.pids_of("imbalance");
    stop(tracer.pid(), Signal::SIGTSTP);
    assert_no_probe_left(&ranks);
    signal(tracer.pid(), Signal::SIGCONT);
    await_restorations(&mut tracer, 2);
    // The hosts' edges differ by a tenth of a second, which must not be most of the window.
    std::thread::sleep(std::time::Duration::from_secs(1));
    signal(tracer.pid(), Signal::SIGINT);
    let report = cluster::report_of(tracer);
    assert_eq!(report.ranks().len(), 2);
    assert_gaps(&report, 1);
}
