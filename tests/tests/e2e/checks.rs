//! Jobs and comparisons that several topics share.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use kpx_tests::{
    Figures, Job, Json, Mpi, Report, Stage, Tracer, kpx_trace, marked_line, patched_bytes,
    wait_until,
};
use serde_json::Value;

/// For tests that count calls which come faster than the default budget allows.
pub const EXACT: &[&str] = &["--exact"];
/// The user and group id of `nobody`.
pub const NOBODY: u32 = 65534;
/// The reductions that `rounds` makes between the gates `start` and `stop`. One more follows.
pub const ROUNDS: f64 = 20.0;

/// Starts a program that takes no arguments.
pub fn start(mpi: &Mpi, source: &str, ranks: usize) -> Job {
    Job::start(&mut mpi.mpirun(ranks, mpi.build(source)), ranks)
}

pub fn rounds(mpi: &Mpi, ranks: usize) -> Command {
    let mut command = mpi.mpirun(ranks, mpi.build("rounds.c"));
    command.arg(ROUNDS.to_string());
    command
}

/// A stage with `run.kpx`: 40 messages from rank 0, which is late with each, to rank 1.
/// The tests only read it, so it is recorded once.
pub fn late_sender() -> (Stage, Report) {
    static RECORDED: OnceLock<(Vec<u8>, Report)> = OnceLock::new();
    // The machine is taken first, or the test that holds it could wait for one that needs it.
    let stage = Stage::default();
    let (recording, report) = RECORDED.get_or_init(|| {
        let mpi = Mpi::open_mpi();
        let mut command = mpi.mpirun(2, mpi.build("late.c"));
        let mut job = Job::start(command.args(["late_sender", "40"]), 2);
        let mut tracer = job.attach(EXACT);
        job.finish();
        let report = tracer.report();
        (
            fs::read(&tracer.recording).expect("read the recording"),
            report,
        )
    });
    stage.write("run.kpx", recording);
    (stage, report.clone())
}

/// Has a command make a file or folder of the stage's `run.kpx`.
#[track_caller]
pub fn make(stage: &Stage, words: &[&str], output: &str) -> PathBuf {
    stage
        .run(kpx_trace().args(words).args(["run.kpx", "-o", output]))
        .success();
    stage.path(output)
}

/// Two ranks that reduce all the time, with so much work between the calls, until `stop` opens.
pub fn start_busy(mpi: &Mpi, work_us: u32) -> Job {
    Job::start(
        mpi.mpirun(2, mpi.build("busy.c")).arg(work_us.to_string()),
        2,
    )
}

/// Checks that each rank's `calls` are exactly those in its ledger (see `job.h`): no more, no fewer.
#[track_caller]
pub fn assert_matches_ledger(report: &Report, stage: &Stage, ranks: usize) {
    assert_eq!(report.ranks().len(), ranks);
    assert_eq!(report["overhead"]["lost_events"], 0);
    let differences: Vec<_> = (0..ranks)
        .flat_map(|rank| ledger_differences(report, stage, rank))
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

pub fn ledger_differences(report: &Report, stage: &Stage, rank: usize) -> Vec<String> {
    let (ledger, calls) = (stage.notes(rank), &report.rank(rank)["calls"]);
    assert!(!ledger.is_empty());
    let mut differences = Vec::new();
    for (key, &planted) in &ledger {
        let (call, figure) = key.split_once('.').expect("a call and a figure");
        let reported = &calls[call][figure];
        if reported.as_f64() != Some(planted) {
            differences.push(format!("rank {rank}: {key} is {reported}, not {planted}"));
        }
    }
    for (call, figures) in calls.as_object().expect("calls by name") {
        if !ledger.contains_key(&format!("{call}.count")) {
            differences.push(format!("rank {rank} never called {call}: {figures}"));
        } else if figures["exact"] != true {
            differences.push(format!("rank {rank}: {call} is not exact: {figures}"));
        }
    }
    differences
}

/// The first of a kind in a list of the report. Noise can add lesser ones.
#[track_caller]
pub fn costliest<'a>(list: &'a Value, kind: &str) -> &'a Value {
    let first = list.items().iter().find(|it| it["kind"] == kind);
    first.unwrap_or_else(|| panic!("no {kind} in {list}"))
}

pub fn is_at(place: &Value, source: &str, marker: &str) -> bool {
    place["line"] == marked_line(source, marker)
        && place["file"]
            .as_str()
            .is_some_and(|file| file.ends_with(source))
}

/// The one call site, among those of a report or a rank, on a marked line.
#[track_caller]
pub fn call_site<'a>(owner: &'a Value, source: &str, marker: &str) -> &'a Value {
    let sites = &owner["call_sites"];
    let found: Vec<_> = sites
        .items()
        .iter()
        .filter(|it| is_at(&it["site"], source, marker))
        .collect();
    assert_eq!(found.len(), 1, "sites at @{marker} of {source} in {sites}");
    found[0]
}

/// The kernel may finish removing a dead tracer's probes after the tracer has been reaped.
#[track_caller]
pub fn assert_no_probe_left(pids: &[i32]) {
    wait_until("the job's code to be as it is on disk", || {
        pids.iter().all(|&pid| patched_bytes(pid, "") == 0)
    });
}

/// Gives the stage to `nobody`, who may be unable to reach the build folder.
pub fn hand_to_nobody(stage: &Stage) {
    chown(stage.folder(), Some(NOBODY), Some(NOBODY)).expect("give the stage away");
    fs::set_permissions(stage.folder(), Permissions::from_mode(0o755)).expect("open the stage");
}

/// A command line for `kpx-trace` without root.
pub fn kpx_trace_as_nobody(stage: &Stage) -> Command {
    hand_to_nobody(stage);
    let mut command =
        Command::new(stage.copy_in(Path::new(kpx_trace().get_program()), "kpx-trace"));
    command.uid(NOBODY).gid(NOBODY);
    command
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}

/// Waits until a tracer has found ranks that came after it, which it announces nowhere.
///
/// It places its probes a group at a time, so the first to show do not mean that all are there.
/// They are once the same code has stayed patched for many times as long as placing a group takes.
#[track_caller]
pub fn await_mpi_probes(pids: &[i32]) {
    const SETTLED: Duration = Duration::from_millis(500);
    let mut seen = (Vec::new(), Instant::now());
    wait_until("probes in the ranks' MPI library", || {
        let patches: Vec<_> = pids
            .iter()
            .map(|&pid| patched_bytes(pid, "libmpi"))
            .collect();
        if patches != seen.0 {
            seen = (patches, Instant::now());
        }
        !seen.0.contains(&0) && seen.1.elapsed() > SETTLED
    });
}

/// Waits until a rank has used 50 ms more of CPU time, which `rounds` only does inside an MPI call that blocks.
#[track_caller]
pub fn await_spinning(pid: i32) {
    let ticks = || {
        let stat = procfs::process::Process::new(pid)
            .and_then(|it| it.stat())
            .expect("the rank lives");
        stat.utime + stat.stime
    };
    let enough = ticks() + procfs::ticks_per_second() / 20;
    wait_until("the rank to spin in MPI", || ticks() > enough);
}

/// Has `kpx-trace` run a program whose gates are open. Returns the report and the program's notes.
#[track_caller]
pub fn trace_whole(command: &Command) -> (Report, Figures) {
    let stage = open_stage();
    stage.write("notes.0", "");
    (
        Tracer::launch(&stage, command, &[]).report(),
        stage.notes(0),
    )
}

/// The kinds of the findings, but for what else runs on the machine, which is a true finding too.
pub fn own_findings(report: &Report) -> Vec<&str> {
    let kinds = report["findings"]
        .items()
        .iter()
        .map(|it| it["kind"].text());
    kinds.filter(|&kind| kind != "cpu_contention").collect()
}

/// A stage on which a program runs through its gates.
pub fn open_stage() -> Stage {
    let stage = Stage::default();
    stage.open("start");
    stage.open("stop");
    stage
}

/// So many messages each way, as fast as MPI takes them; 0 for until `stop` opens.
pub fn torrent(mpi: &Mpi, messages: u32) -> Command {
    let mut command = mpi.mpirun(2, mpi.build("torrent.c"));
    command.arg(messages.to_string());
    command
}

/// Checks the counts, the bytes and the traffic of `torrent` against its ledger, whatever was shed.
#[track_caller]
pub fn assert_counted(report: &Report, stage: &Stage) {
    for part in ["calls", "traffic"] {
        assert_eq!(report["basis"][part]["source"], "recorder");
    }
    assert_eq!(report["basis"]["traffic"]["method"], "exact");
    for rank in 0..2 {
        let (ledger, sent) = (stage.notes(rank), &report["traffic"][rank]);
        for (key, &planted) in &ledger {
            let (call, figure) = key.split_once('.').expect("a call and a figure");
            assert_eq!(
                report.call(rank, call)[figure].number(),
                planted,
                "{key} of rank {rank}"
            );
            assert_eq!(report.call(rank, call)["count_exact"], true, "{call}");
        }
        assert_eq!([&sent["from"], &sent["to"]], [rank, 1 - rank]);
        assert_eq!(sent["messages"].number(), ledger["MPI_Send.count"]);
        assert_eq!(sent["bytes"].number(), ledger["MPI_Send.bytes_sent"]);
    }
}
