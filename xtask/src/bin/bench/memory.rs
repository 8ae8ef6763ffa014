//! What `--memory` costs a job, and how fast its samples are analysed.

use std::time::Instant;

use kpx_tests::perf_data::source::{DRAM, L1, MODIFIED, REMOTE_DRAM, STORE};
use kpx_tests::perf_data::{Access, DATA_BYTES, PerfData};
use kpx_tests::{Json, Report, Stage, kpx_trace};

use crate::job::{Atoms, Workload};
use crate::slowdown;
use crate::table::{Target, Unit, row};

const SAMPLES: u64 = 1_000_000;
const BUDGET: [(f64, &[&str]); 1] = [(0.02, &["--memory"])];

pub fn cost(rounds: usize) {
    for (name, workload) in [
        ("A million allocations a second", Workload::Memory("heap")),
        ("False sharing", Workload::Memory("sharing")),
        (Atoms::Many.label(), Workload::Lammps(Atoms::Many)),
    ] {
        let untraced = slowdown::under_kpx(name, &workload.start(None), workload, &BUDGET, rounds);
        slowdown::noise_row(
            name,
            &Vec::from_iter(untraced.iter().map(|it| it.by_wall_clock)),
        );
    }
}

/// A fifth of the samples are on 16 falsely shared lines, and the rest spread over 2 GiB and 1,000 instructions.
fn access(index: u64) -> Access {
    let random = index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
    let cpu = (random >> 40) as u32 % 4;
    let (instruction, offset, (source, cycles)) = match index % 5 {
        0 => (
            0,
            random % 16 * 64 + 8 * u64::from(cpu),
            [(STORE, 0), (MODIFIED, 150)][index as usize % 2],
        ),
        1 => (4, random % (2 * DATA_BYTES), (DRAM, 600)),
        2 => (8, random % (2 * DATA_BYTES), (REMOTE_DRAM, 700)),
        _ => (12 + random % 1000 * 4, random % (2 * DATA_BYTES), (L1, 5)),
    };
    Access {
        cpu,
        instruction,
        offset,
        source,
        cycles,
    }
}

pub fn analysis(rounds: usize) {
    let (stage, mut file) = (Stage::default(), PerfData::default());
    file.step_ns = 10_000;
    (0..SAMPLES).for_each(|index| file.sample(access(index)));
    stage.write("perf.data", file.bytes);
    let timed = |arguments: &str| {
        let start = Instant::now();
        let outcome = stage.run(kpx_trace().args(arguments.split(' '))).success();
        (start.elapsed().as_secs_f64(), outcome.stdout)
    };
    let round = |_| {
        let (import_s, _) = timed("import perf.data --force --dram-latency 200,300 -o run.kpx");
        let (report_s, json) = timed("report --format json run.kpx");
        let report = Report::parse(&json);
        assert_eq!(report["memory"]["samples"], SAMPLES);
        report["findings"].item("kind", "false_sharing");
        (import_s, report_s)
    };
    let (imports, reports): (Vec<_>, Vec<_>) = (0..rounds).map(round).unzip();
    row(
        "`import` of a million samples",
        Unit::Seconds,
        &imports,
        Target::None,
    );
    row(
        "`report` on them",
        Unit::Seconds,
        &reports,
        Target::AtMost(2.0),
    );
}
