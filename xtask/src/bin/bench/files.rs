//! The findings on files and slow code against their cures, and what counting file calls costs.

use std::process::Command;

use kpx_tests::{Job, Json, Stage, Tracer, wasteful};

use crate::job::program;
use crate::table::{Target, Unit, attempt, row};

const SECONDS: f64 = 1.5;

fn steps_per_second(job: &Job) -> f64 {
    let notes = job.stage.notes(0);
    notes["steps"] / notes["time_s"]
}

fn untraced_speed(kind: &str, is_ill: bool) -> f64 {
    let mut job = wasteful::start(kind, is_ill, SECONDS);
    job.finish();
    steps_per_second(&job)
}

pub fn cures(rounds: usize) {
    for (kind, _) in wasteful::KINDS {
        attempt(kind, || {
            let round = |_| {
                let mut job = wasteful::start(kind, true, SECONDS);
                let report = job.trace(&[]);
                let saved = 1.0 - untraced_speed(kind, true) / untraced_speed(kind, false);
                let found = report["findings"].item("kind", kind)["cost_s"].number()
                    / job.stage.notes(0)["time_s"];
                (
                    saved,
                    (
                        found / saved - 1.0,
                        report["overhead"]["estimated"].number(),
                    ),
                )
            };
            let (saved, (errors, costs)): (Vec<_>, (Vec<_>, Vec<_>)) =
                (0..rounds).map(round).unzip();
            row(
                &format!("`{kind}`: saved by the cure"),
                Unit::Percent,
                &saved,
                Target::None,
            );
            row(
                "↳ the finding's cost against that",
                Unit::Percent,
                &errors,
                Target::Within(0.25),
            );
            row(
                "↳ reported cost of tracing",
                Unit::Percent,
                &costs,
                Target::AtMost(0.02),
            );
        });
    }
}

fn start_caller(seconds: f64) -> Job {
    Job::start(
        Command::new(program("system_calls.c").build_without_mpi()).arg(seconds.to_string()),
        1,
    )
}

fn call_s(mut job: Job) -> f64 {
    job.finish();
    job.stage.notes(0)["call_ns"] * 1e-9
}

pub fn system_calls(rounds: usize) {
    let stage = Stage::default();
    let other = stage.spawn(Command::new("sleep").arg("1000"));
    let mut figures: [Vec<f64>; 6] = Default::default();
    for _ in 0..5 * rounds {
        let bare = call_s(start_caller(0.3));
        let mut tracer = Tracer::attach(&stage, &[other.pid()], &["--exact"]);
        let beside = call_s(start_caller(0.3));
        tracer.interrupt();
        let mut job = start_caller(SECONDS);
        let reported = job.trace(&[])["overhead"]["estimated"].number();
        let within = job.stage.notes(0)["call_ns"] * 1e-9;
        let mut writer = wasteful::start("small_io", true, 0.5);
        writer.trace(&["--exact"]);
        let write_s = |speed: f64| 1.0 / (8192.0 * speed);
        let counting =
            write_s(steps_per_second(&writer)) - write_s(untraced_speed("small_io", true));
        for (all, value) in figures.iter_mut().zip([
            bare,
            beside - bare,
            1.0 / bare,
            within / bare - 1.0,
            reported,
            counting,
        ]) {
            all.push(value);
        }
    }
    let rows = [
        ("A system call, untraced", Unit::Nanoseconds, Target::None),
        (
            "Added for an outsider while file calls are counted",
            Unit::Nanoseconds,
            Target::None,
        ),
        (
            "Calls a second of a traced job",
            Unit::Count,
            Target::AtLeast(1e6),
        ),
        (
            "↳ slowdown of its median call",
            Unit::Percent,
            Target::AtMost(0.02),
        ),
        ("↳ reported cost", Unit::Percent, Target::AtMost(0.02)),
        (
            "Added to a write that is counted",
            Unit::Nanoseconds,
            Target::None,
        ),
    ];
    for ((label, unit, target), values) in rows.into_iter().zip(figures) {
        row(label, unit, &values, target);
    }
}
