//! Debian's unmodified LAMMPS, against a counter that shares nothing with kpx.

use std::process::Command;

use kpx_tests::{Json, Mpi, Program, Stage, Tracer, source};

/// Makes `command`, which ends where a program goes, simulate 32,000 atoms.
fn simulate(command: &mut Command, steps: u32) -> &mut Command {
    command
        .arg("lmp")
        .arg("-in")
        .arg(source("lennard_jones.lmp"));
    command.args([
        "-log",
        "none",
        "-var",
        "cells",
        "20",
        "-var",
        "steps",
        &steps.to_string(),
    ])
}

#[test]
fn counts_and_mpi_time_agree_with_a_preloaded_counter() {
    let mpi = Mpi::open_mpi();
    let counter = Program::new("pmpi_counter.c").shared().build(&mpi);
    let stage = Stage::default();
    let mut command = mpi.mpirun(2, "env");
    command.arg(format!("LD_PRELOAD={}", counter.display()));
    let report = Tracer::launch(&stage, simulate(&mut command, 300), &["--exact"]).report();

    let (mut counted_s, mut reported_s) = (0.0, 0.0);
    for rank in 0..2 {
        let figures = stage.figures(&format!("counter.{rank}"));
        let names: Vec<_> = figures
            .keys()
            .filter_map(|key| key.strip_suffix(".count"))
            .collect();
        let calls = report.rank(rank)["calls"]
            .as_object()
            .expect("calls by name");
        assert_eq!(
            calls.len(),
            names.len(),
            "{:?} against {names:?}",
            calls.keys().collect::<Vec<_>>()
        );
        for name in names {
            report.assert_exact_count(rank, name, figures[&format!("{name}.count")]);
            counted_s += figures[&format!("{name}.time_s")];
        }
        reported_s += report.part(rank, "mpi");
    }
    // The counter's clock also runs for whatever part of the tracing falls inside the calls.
    let tracing_s = report.part(0, "tracing") + report.part(1, "tracing");
    let expected = 0.95 * reported_s..1.05 * (reported_s + tracing_s);
    assert!(
        expected.contains(&counted_s),
        "the counter has {counted_s} s, not {expected:?}"
    );
    report.assert_parts_add_up();
}

#[test]
fn attaching_to_its_launcher_gives_a_breakdown_and_a_profile() {
    let stage = Stage::default();
    let mut launcher = stage.spawn(simulate(&mut Mpi::open_mpi().mpirun(2, "env"), 1_000_000));
    launcher.wait_until("the simulation to begin", |_| {
        stage.path("running").exists()
    });
    let report = Tracer::attach(&stage, &[launcher.pid()], &["-d", "3s"]).report();
    assert!(launcher.is_running());

    report.assert_parts_add_up();
    assert_eq!(report.ranks().len(), 2);
    for rank in 0..2 {
        assert_eq!(report.rank(rank)["name"], "lmp");
        assert_ne!(report.rank(rank)["return_probes"], "none");
        assert!(report.call(rank, "MPI_Send")["bytes_sent"].number() > 0.0);
    }
    let hottest = report["functions"]
        .items()
        .iter()
        .filter(|function| !function["name"].text().starts_with("MPI_"))
        .max_by(|a, b| a["self_s"].number().total_cmp(&b["self_s"].number()));
    assert_eq!(
        hottest.expect("a profile")["name"],
        "LAMMPS_NS::PairLJCut::compute"
    );
    let samples = &report["samples"];
    assert!(
        samples["cut_short"].number() <= 0.01 * samples["count"].number(),
        "{samples}"
    );
}
