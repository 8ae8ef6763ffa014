//! The traffic between world ranks, against the programs' own accounts and Open MPI's monitoring.

use std::collections::BTreeMap;
use std::process::Command;

use kpx_tests::{Job, Json, Mpi, Report, Stage, Tracer, source};

use crate::checks::{EXACT, start};

/// Messages and bytes, by sender and receiver.
type Matrix = BTreeMap<(u64, Option<u64>), [f64; 2]>;

fn reported(report: &Report) -> Matrix {
    let row = |it: &serde_json::Value| {
        let pair = (it["from"].number() as u64, it["to"].as_u64());
        (pair, ["messages", "bytes"].map(|key| it[key].number()))
    };
    report["traffic"].items().iter().map(row).collect()
}

/// Traces `groups.c`, and returns what it says that it sent.
fn trace_groups(mpi: &Mpi, arguments: &[&str]) -> (Report, Matrix) {
    let mut job = Job::start(mpi.mpirun(4, mpi.build("groups.c")).args(arguments), 4);
    let mut tracer = job.attach(EXACT);
    job.stage.open("start");
    job.reach("stop");
    let report = tracer.interrupt();
    job.finish();
    let mut sent = Matrix::new();
    for from in 0..4 {
        let notes = job.stage.notes(from as usize);
        for to in 0..4 {
            let amounts = ["messages", "bytes"].map(|key| notes[&format!("{to}.{key}")]);
            sent.extend((amounts[0] > 0.0).then_some(((from, Some(to)), amounts)));
        }
    }
    (report, sent)
}

#[test]
fn peers_are_world_ranks_on_communicators_made_before_and_after_the_attach() {
    for mpi in Mpi::every_abi().flat_map(Mpi::both_ways) {
        let (report, sent) = trace_groups(&mpi, &[]);
        assert_eq!(reported(&report), sent);
        assert_eq!(report["basis"]["traffic"]["method"], "exact");
        let matching = &report["matching"]["messages"];
        assert_eq!(matching["share"], 1.0, "{matching}");
        assert_eq!(matching["inferred"], 0, "{matching}");
        assert!(!report.warns_of("contradicted"));
    }
}

#[test]
fn a_communicator_that_is_gone_never_gives_a_wrong_peer() {
    for mpi in Mpi::debian().flat_map(Mpi::both_ways) {
        let (report, sent) = trace_groups(&mpi, &["fleeting"]);
        let found = reported(&report);
        for (pair, [_, bytes]) in found.iter().filter(|(pair, _)| pair.1.is_some()) {
            assert!(*bytes <= sent[pair][1], "{found:?} against {sent:?}");
        }
        let total = |matrix: &Matrix| matrix.values().map(|[_, bytes]| bytes).sum::<f64>();
        assert_eq!(total(&found), total(&sent));
    }
}

#[test]
fn persistent_sends_count_at_each_start_or_are_unknown() {
    for mpi in Mpi::debian().flat_map(Mpi::both_ways) {
        let report = start(&mpi, "persistent.c", 2).trace(EXACT);
        let sent = [
            ((0, Some(1)), [130.0, 103_000.0]),
            ((1, Some(0)), [30.0, 600.0]),
        ];
        assert_eq!(reported(&report), Matrix::from(sent));
        assert_eq!(report["matching"]["messages"]["share"], 1.0);
    }
    let report = start(&Mpi::open_mpi(), "early_request.c", 2).trace(EXACT);
    assert!(report.warns_of("persistent requests"));
    let rows = report["traffic"].items();
    assert!(!rows.is_empty() && rows.iter().all(|row| row["bytes"].is_null()));
}

/// Only the peers that a rank names are read from a communicator of this size, and an old kernel's
/// probes leave its vectors to the tracer.
#[test]
fn a_large_communicator_gives_world_ranks_too() {
    const RANKS: usize = 66;
    let mut job = start(&Mpi::open_mpi(), "wide_ring.c", RANKS);
    let mut tracer = job.attach(&["--exact", "--without", "cookies"]);
    job.stage.open("start");
    job.reach("stop");
    let report = tracer.interrupt();
    let gather = report.call(0, "MPI_Allgatherv");
    assert_eq!(gather["bytes_sent"], RANKS);
    assert_eq!(gather["bytes_received"], RANKS * (RANKS + 1) / 2);
    let ring = (0..RANKS as u64).map(|to| (((to + 1) % RANKS as u64, Some(to)), [1.0, 4.0]));
    assert_eq!(reported(&report), ring.collect());
    let matching = &report["matching"];
    assert_eq!(matching["messages"]["share"], 1.0, "{matching}");
    assert_eq!(matching["collectives"]["share"], 1.0, "{matching}");
}

fn lammps(steps: &str) -> Command {
    let mut command = Mpi::open_mpi().mpirun(2, "lmp");
    command.arg("-in").arg(source("lennard_jones.lmp"));
    command.args([
        "-log", "none", "-var", "cells", "12", "-var", "steps", steps,
    ]);
    command
}

/// NetPIPE, with so many round trips of each size from 1 KiB to 1 MiB.
fn netpipe(repeats: &str) -> Command {
    let mut command = Mpi::open_mpi().mpirun(2, "NPopenmpi");
    command.args(["-l", "1024", "-u", "1048576", "-n", repeats]);
    command
}

#[test]
fn the_traffic_equals_open_mpis_own_count() {
    for mut command in [lammps("200"), netpipe("20")] {
        command.envs([
            ("OMPI_MCA_pml", "ob1,monitoring"),
            ("OMPI_MCA_pml_monitoring_enable", "2"),
            ("OMPI_MCA_pml_monitoring_enable_output", "3"),
            ("OMPI_MCA_pml_monitoring_filename", "monitored"),
        ]);
        let stage = Stage::default();
        let report = Tracer::launch(&stage, &command, EXACT).report();
        let logs = [0, 1].map(|rank| stage.read(&format!("monitored.{rank}.prof")));
        let row = |line: &str| {
            let mut numbers = line.split_whitespace().flat_map(str::parse::<u64>);
            let [from, to, bytes, messages] = [(); 4].map(|()| numbers.next().expect("a number"));
            ((from, Some(to)), [messages as f64, bytes as f64])
        };
        let lines = logs.iter().flat_map(|log| log.lines());
        let monitored: Matrix = lines
            .filter(|line| line.starts_with("E\t"))
            .map(row)
            .collect();
        assert_eq!(monitored.len(), 2);
        assert_eq!(reported(&report), monitored);
        assert_eq!(report["matching"]["messages"]["share"], 1.0);
    }
}

#[test]
fn real_programs_match_after_an_attach_mid_run() {
    let mut slow_netpipe = Mpi::open_mpi().mpirun(2, "NPopenmpi");
    slow_netpipe.args(["-l", "131072", "-u", "1048576", "-n", "20000"]);
    for (mut command, sign) in [(lammps("1000000"), "running"), (slow_netpipe, "np.out")] {
        let stage = Stage::default();
        let mut launcher = stage.spawn(&mut command);
        launcher.wait_until("the run to begin", |_| stage.path(sign).exists());
        let report = Tracer::attach(&stage, &[launcher.pid()], &["--exact", "-d", "2s"]).report();
        assert!(launcher.is_running());
        let matching = &report["matching"];
        assert!(matching["messages"]["share"].number() >= 0.99, "{matching}");
        assert!(!report.warns_of("contradicted"));
    }
}

/// Probes see a brief communicator too late to read it. The recorder lists its members itself.
#[test]
fn brief_communicators_leave_the_messages_of_others_matched() {
    for (mpi, has_recorder) in [
        (Mpi::open_mpi(), false),
        (Mpi::open_mpi().with_recorder(), true),
    ] {
        let report = start(&mpi, "subgrids.c", 2).trace(&["--exact"]);
        let matching = &report["matching"];
        assert_eq!(
            [
                &matching["messages"]["matched"],
                &matching["messages"]["inferred"]
            ],
            [1200, 0],
            "{matching}"
        );
        assert!(
            !has_recorder || matching["collectives"]["share"].number() > 0.99,
            "{matching}"
        );
    }
}
