//! Grades a run by its overall efficiency and its findings.

use crate::report::{Grade, Report};
use crate::stats::{max, total};

/// No run is good whose findings cost this share of it.
const COSTLY: f64 = 0.1;

pub fn verdict(report: &Report) -> Option<Grade> {
    if report.job.gpu.is_some() || !report.is_long_enough() {
        return None;
    }
    // A stall on a cache line passes for work, and a thread that waits all the time does not count.
    let worst = max(report.findings.iter().map(|it| it.cost_s)) / report.elapsed_s;
    let grade = Grade::of(report.efficiency.overall?.min(1.0 - worst));
    let is_costly = total(report.findings.iter().map(|it| it.cost_s)) >= COSTLY * report.elapsed_s;
    Some(if is_costly {
        grade.min(Grade::Fair)
    } else {
        grade
    })
}
