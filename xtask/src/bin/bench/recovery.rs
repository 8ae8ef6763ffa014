//! How the governor follows a program that turns from quiet to polling, and back.

use std::time::Instant;

use kpx_tests::{Job, Json, Report};

use crate::job::{Metered, Workload};
use crate::pause;
use crate::table::{Target, Unit, row};

const QUIET: u64 = 100;
const POLLING: u64 = 1_000_000;
const SLICE_SECONDS: f64 = 0.02;
/// Probed, the polling program keeps under a third of its speed. A slice is too short to resolve
/// the budget itself, which the 2 s after it do.
const UNPROBED_SPEED: f64 = 0.9;
const PATIENCE_SECONDS: f64 = 3.0;
const CALM_SECONDS: f64 = 5.0;
/// Longer than any window in which the governor only looks.
const LASTING_SECONDS: f64 = 0.5;

struct Round {
    shed_after: f64,
    slowdown_then: f64,
    exact_after: f64,
}

pub fn quiet_polling_quiet(rounds: usize) {
    let job = Workload::Polls {
        per_second: POLLING,
    }
    .start(None);
    let rounds: Vec<_> = (0..rounds).map(|_| round(&job)).collect();
    let show = |label, unit, figure: fn(&Round) -> f64, target| {
        row(
            label,
            unit,
            &rounds.iter().map(figure).collect::<Vec<_>>(),
            target,
        );
    };
    show(
        "From 100 to 1,000,000 polls/s: until full speed",
        Unit::Seconds,
        |round| round.shed_after,
        Target::AtMost(0.3),
    );
    show(
        "Slowdown in the next 2 s",
        Unit::Percent,
        |round| round.slowdown_then,
        Target::AtMost(0.02),
    );
    show(
        "Back to 100 polls/s: until exact again",
        Unit::Seconds,
        |round| round.exact_after,
        Target::Finite,
    );
}

fn round(job: &Job) -> Round {
    job.set_rate(POLLING);
    let untraced = job.speed_over(1.0).by_wall_clock;
    job.set_rate(QUIET);
    let mut tracer = job.attach(&[]);
    pause(1.0);

    job.set_rate(POLLING);
    let shed_after = time_to_reach(job, UNPROBED_SPEED * untraced);
    let slowdown_then = untraced / job.speed_over(2.0).by_wall_clock - 1.0;

    job.set_rate(QUIET);
    pause(CALM_SECONDS);
    let probed = probed_at_the_end(&tracer.interrupt());
    let exact_after = if probed < LASTING_SECONDS {
        f64::INFINITY
    } else {
        (CALM_SECONDS - probed).max(0.0)
    };
    Round {
        shed_after,
        slowdown_then,
        exact_after,
    }
}

/// The time to the start of the first slice at this speed.
fn time_to_reach(job: &Job, speed: f64) -> f64 {
    let start = Instant::now();
    loop {
        let waited = start.elapsed().as_secs_f64();
        if waited > PATIENCE_SECONDS {
            return f64::INFINITY;
        }
        if job.speed_over(SLICE_SECONDS).by_wall_clock >= speed {
            return waited;
        }
    }
}

/// For how long the polling call had been probed without a break when tracing ended.
fn probed_at_the_end(report: &Report) -> f64 {
    let spans = report["shed"].item("call", "MPI_Iprobe")["probed"].items();
    let last = spans
        .last()
        .filter(|span| span["to_s"].number() > report.elapsed() - SLICE_SECONDS);
    last.map_or(0.0, |span| report.elapsed() - span["from_s"].number())
}
