//! What the scheduler's probes cost others, and what many threads cost the tracer.

use std::process::Command;

use kpx_tests::{Job, Json, Tracer};

use crate::footprint::Ending;
use crate::job::{Metered, Workload};
use crate::pause;
use crate::table::{MIB, Target, Unit, median, row};

const READINGS: usize = 25;

pub fn outsider(rounds: usize) {
    let job = Workload::Threads("rally").start(None);
    let traced = job.stage.spawn(Command::new("sleep").arg("1000"));
    let round = |_| {
        let before = switch_seconds(&job);
        let mut tracer = Tracer::attach(&job.stage, &[traced.pid()], &[]);
        let during = switch_seconds(&job);
        tracer.interrupt();
        (before, during - before.midpoint(switch_seconds(&job)))
    };
    let (untraced, added): (Vec<_>, Vec<_>) = (0..3 * rounds).map(round).unzip();
    row(
        "A wake-up and a switch",
        Unit::Nanoseconds,
        &untraced,
        Target::None,
    );
    row(
        "Added while kpx traces another process",
        Unit::Nanoseconds,
        &added,
        Target::AtMost(100e-9),
    );
}

fn switch_seconds(job: &Job) -> f64 {
    let read = |_| 0.5 / job.speed_over(0.01).by_wall_clock;
    median(&(0..READINGS).map(read).collect::<Vec<_>>())
}

pub fn crowd() {
    let job = Workload::Threads("crowd").start(None);
    let mut tracer = job.attach(&[]);
    pause(20.0);
    let Ending {
        report, peak_bytes, ..
    } = Ending::of(&mut tracer);
    let threads = report.rank(0)["threads"].items().len() as f64;
    row(
        "Threads, each waking 10 times a second",
        Unit::Count,
        &[threads],
        Target::AtLeast(1000.0),
    );
    row(
        "Peak memory in 20 s",
        Unit::Mebibytes,
        &[peak_bytes],
        Target::AtMost(200.0 * MIB),
    );
    row(
        "Reported cost",
        Unit::Percent,
        &[report["overhead"]["estimated"].number()],
        Target::AtMost(0.02),
    );
}
