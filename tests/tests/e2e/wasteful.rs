//! Each kind of wasteful file use and code is found at its line, and its cured twin has no such finding.

use kpx_tests::{Json, Report, assert_near, wasteful};
use serde_json::Value;

use crate::checks::{assert_mentions, is_at, own_findings};

/// Gives the finding, the report and the steps taken.
#[track_caller]
fn find(kind: &str, least_share: f64) -> (Value, Report, f64) {
    let cured = wasteful::start(kind, false, 0.5).trace(&[]);
    assert!(
        !own_findings(&cured).contains(&kind),
        "{}",
        cured["findings"]
    );

    let mut job = wasteful::start(kind, true, 1.0);
    let (report, truth) = (job.trace(&[]), job.stage.notes(0));
    assert_eq!(
        own_findings(&report).first(),
        Some(&kind),
        "{}",
        report["findings"]
    );
    let finding = report["findings"].item("kind", kind).clone();
    assert!(
        finding["cost_s"].number() > least_share * truth["time_s"],
        "{finding}"
    );
    if let Some(&writing_s) = truth.get("writing_s") {
        assert_near(
            "the cost",
            finding["cost_s"].number(),
            writing_s,
            0.25 * writing_s,
        );
    }
    (finding, report, truth["steps"])
}

#[track_caller]
fn assert_at_its_line(finding: &Value) {
    let kind = finding["kind"].text();
    assert!(
        is_at(&finding["site"], wasteful::program_of(kind), kind),
        "{finding}"
    );
}

/// The file that a finding names, and what was counted there with the estimate for the rest.
fn whole(report: &Report, finding: &Value, figure: &str) -> f64 {
    let file = report["files"].item("path", finding["object"].text());
    file.get("estimate").unwrap_or(file)[figure].number()
}

#[test]
fn small_writes() {
    let (finding, report, steps) = find("small_io", 0.6);
    assert_at_its_line(&finding);
    assert_mentions(
        finding["message"].text(),
        &["writes of 8 bytes", "results.bin"],
    );
    let writes = 8192.0 * steps;
    assert_near(
        "the writes",
        whole(&report, &finding, "writes"),
        writes,
        0.02 * writes,
    );
}

#[test]
fn a_sync_at_every_step() {
    let (finding, ..) = find("sync_io", 0.1);
    assert_at_its_line(&finding);
    assert_mentions(finding["message"].text(), &["syncs", "results.bin"]);
}

#[test]
fn many_small_files() {
    let (finding, report, steps) = find("metadata_io", 0.6);
    assert_at_its_line(&finding);
    assert!(
        finding["object"].text().ends_with("/inputs/part*.txt"),
        "{finding}"
    );
    let opens = 3000.0 * steps;
    assert_near(
        "the opens",
        whole(&report, &finding, "opens"),
        opens,
        0.1 * opens,
    );
}

#[test]
fn one_rank_writes_while_the_other_waits() {
    let (finding, report, _) = find("serial_io", 0.3);
    assert_at_its_line(&finding);
    assert_mentions(
        finding["message"].text(),
        &["Rank 0", "MPI_Allreduce", "frames.txt"],
    );
    assert!(!own_findings(&report).contains(&"load_imbalance"));
}

#[test]
fn formatted_output() {
    let (finding, ..) = find("output", 0.5);
    assert_at_its_line(&finding);
    assert!(finding["object"].text().ends_with("/results.bin"));
}

#[test]
fn allocation_in_the_inner_loop() {
    let (finding, ..) = find("allocation", 0.6);
    assert_eq!(finding["site"]["function"], "make_nodes", "{finding}");
}

#[test]
fn fresh_pages_at_every_step() {
    let (finding, report, _) = find("page_faults", 0.5);
    assert_at_its_line(&finding);
    let peak_bytes = report.rank(0)["memory"]["peak_bytes"].number();
    assert_near(
        "the high-water mark in MiB",
        peak_bytes / f64::from(1 << 20),
        66.0,
        4.0,
    );
}

#[test]
fn a_scalar_loop() {
    let (finding, report, _) = find("scalar_loop", 0.6);
    assert!(
        finding["site"]["function"] == "smooth" && finding["cost_at_most"] == true,
        "{finding}"
    );
    let scalar = &report["loops"][0];
    assert!(
        scalar["vectorizable"] == true && scalar["instructions"]["vector_s"] == 0.0,
        "{scalar}"
    );

    let cured = wasteful::start("scalar_loop", false, 0.5).trace(&[]);
    let computation = &cured["computation"];
    assert_eq!(computation["vector_bits"], 128, "{computation}");
    assert!(
        computation["scalar_s"].number() < 0.05 * computation["vector_s"].number(),
        "{computation}"
    );
}

#[test]
fn numpy_on_the_reference_blas() {
    let (finding, ..) = find("slow_library", 0.7);
    assert_at_its_line(&finding);
    assert!(
        finding["object"].text().starts_with("libblas.so"),
        "{finding}"
    );
}

#[test]
fn two_threads_of_pure_python() {
    let (finding, ..) = find("gil_contention", 0.2);
    assert_eq!(finding["site"]["function"], "count_up", "{finding}");
}
