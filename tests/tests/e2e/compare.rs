//! Before and after, and scaling.

use std::path::PathBuf;

use kpx_tests::{Figures, Job, Json, Mpi, Stage, Tracer, assert_near, kpx_trace, run};
use serde_json::Value;

use crate::checks::assert_mentions;

fn compare(recordings: &[&PathBuf]) -> (Value, String) {
    let json = run(kpx_trace()
        .args(["compare", "--format", "json"])
        .args(recordings));
    let text = run(kpx_trace().arg("compare").args(recordings));
    (
        serde_json::from_str(&json).unwrap(),
        text.replace("\n  ", " "),
    )
}

fn whole_run(ranks: usize, work_ms: [&str; 2]) -> (Stage, PathBuf, Figures) {
    let (mpi, stage) = (Mpi::open_mpi(), Stage::default());
    let mut command = mpi.mpirun(ranks, mpi.build("amdahl.c"));
    let mut tracer = Tracer::launch(&stage, command.args(work_ms), &[]);
    tracer.report();
    let truth = stage.notes(0);
    (stage, tracer.recording, truth)
}

#[test]
fn a_cure_and_the_limit_of_scaling_are_found() {
    let (_one, alone, _) = whole_run(1, ["40", "120"]);
    let (_two, before, slow) = whole_run(2, ["40", "120"]);
    let (_cured, after, fast) = whole_run(2, ["8", "120"]);

    let (json, text) = compare(&[&before, &after]);
    assert!(json["work"] == "whole_runs" && json["scaling"].is_null());
    let speedup = slow["elapsed_s"] / fast["elapsed_s"];
    assert_near(
        "the speed-up",
        json["runs"][1]["speedup"].number(),
        speedup,
        0.06,
    );
    let saved_s = (slow["serial_s"] - fast["serial_s"]) / 2.0;
    for (list, name) in [
        ("functions", "prepare"),
        ("call_sites", "MPI_Bcast"),
        ("categories", "mpi"),
    ] {
        assert_near(
            name,
            json[list].item("name", name)["change_s"].number(),
            -saved_s,
            0.08,
        );
    }
    assert_mentions(
        &text,
        &[
            "faster",
            "before",
            "prepare",
            "MPI_Bcast in main (amdahl.c:",
        ],
    );

    let (json, text) = compare(&[&before, &alone]);
    let scaling = &json["scaling"];
    assert_eq!(json["runs"][0]["ranks"], 1);
    assert_near(
        "serial",
        scaling["fit"]["serial_s"].number(),
        slow["serial_s"],
        0.15,
    );
    assert_near("parallel", scaling["fit"]["parallel_s"].number(), 1.2, 0.2);
    assert_near(
        "efficiency",
        scaling["global_efficiency"][1].number(),
        0.8,
        0.08,
    );
    assert_eq!(scaling["worst_function"]["name"], "prepare");
    // By Amdahl's law a serial quarter halves the efficiency at five ranks.
    let limit = &scaling["half_efficiency"];
    assert!((3.0..=6.0).contains(&limit["ranks"].number()) && limit["extrapolated"] == true);
    assert_mentions(
        &text,
        &[
            "computation scalability",
            "an extrapolation",
            "prepare stops scaling",
        ],
    );
}

#[test]
fn attaches_of_one_length_show_the_speed_up_by_their_progress() {
    let mpi = Mpi::open_mpi();
    let attach = |serial_ms| {
        let mut command = mpi.mpirun(2, mpi.build("amdahl.c"));
        let job = Job::start(command.args([serial_ms, "20", "endless"]), 2);
        let mut tracer = job.attach(&["-d", "1.2s"]);
        tracer.report();
        (job.stage, tracer.recording)
    };
    let (before, after) = (attach("20"), attach("5"));
    let (json, text) = compare(&[&before.1, &after.1]);
    assert_eq!(json["work"], "call_counts");
    assert_near(
        "the speed-up",
        json["runs"][1]["speedup"].number(),
        2.0,
        0.3,
    );
    assert_mentions(&text, &["estimated from the counts"]);
}
