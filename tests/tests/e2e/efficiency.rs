//! Planted imbalances give the right efficiencies and findings.
//!
//! A busy machine changes what was planted, so the program times itself, and that is the truth.

use kpx_tests::{Job, Json, Mpi, Report, Stage, Tracer, assert_near};

use crate::checks::own_findings;

/// Each rank's seconds outside MPI, and the run's length.
struct Truth {
    useful: [f64; 2],
    elapsed: f64,
}

impl Truth {
    fn read(stage: &Stage) -> Self {
        let notes = [stage.notes(0), stage.notes(1)];
        let elapsed = notes[0]["elapsed_s"].max(notes[1]["elapsed_s"]);
        Self {
            useful: notes.map(|it| elapsed - it["mpi_s"]),
            elapsed,
        }
    }

    fn mean(&self) -> f64 {
        self.useful[0].midpoint(self.useful[1])
    }

    fn max(&self) -> f64 {
        self.useful[0].max(self.useful[1])
    }

    #[track_caller]
    fn assert_efficiency(&self, report: &Report) {
        let metric = |name| report["efficiency"][name].number();
        assert_near(
            "load balance",
            metric("load_balance"),
            self.mean() / self.max(),
            0.02,
        );
        assert_near(
            "communication",
            metric("communication"),
            self.max() / self.elapsed,
            0.02,
        );
        assert_near(
            "parallel efficiency",
            metric("parallel"),
            metric("load_balance") * metric("communication"),
            1e-3,
        );
        assert_eq!(report["basis"]["efficiency"]["method"], "exact");
        report.assert_parts_add_up();
    }
}

fn launch(mpi: &Mpi, rounds_and_work_ms: [&str; 3]) -> (Report, Truth) {
    let stage = Stage::default();
    stage.open("start");
    let report = Tracer::launch(
        &stage,
        mpi.mpirun(2, mpi.build("imbalance.c"))
            .args(rounds_and_work_ms),
        &[],
    )
    .report();
    (report, Truth::read(&stage))
}

#[test]
fn imbalances_of_several_sizes() {
    for (mpi, other_ms) in Mpi::in_turn(["10", "50", "80", "100"]) {
        let (report, truth) = launch(&mpi, ["10", "100", other_ms]);
        truth.assert_efficiency(&report);
        assert_near("the window", report.elapsed(), truth.elapsed, 0.05);
    }
}

#[test]
fn an_imbalance_after_attach() {
    for mpi in Mpi::all() {
        let mut job = Job::start(
            mpi.mpirun(2, mpi.build("imbalance.c"))
                .args(["15", "50", "100"]),
            2,
        );
        let report = job.trace(&[]);
        let mut truth = Truth::read(&job.stage);
        // The window opens while the ranks sleep at the gate, which is time outside MPI too.
        let at_gate = report.part(1, "sleep");
        truth.useful = truth.useful.map(|useful| useful + at_gate);
        truth.elapsed += at_gate;
        truth.assert_efficiency(&report);
        let waited = job.stage.notes(0)["mpi_s"];
        assert_near(
            "rank 0's time in MPI",
            report.part(0, "mpi"),
            waited,
            0.05 * waited,
        );
        assert_near(
            "its barriers' time",
            report.call(0, "MPI_Barrier")["time_s"].number(),
            waited,
            0.05 * waited,
        );
    }
}

#[test]
fn the_finding_names_the_slow_rank_the_cost_and_the_function() {
    // Even the slow rank spends most of its time in `assemble`.
    let (report, truth) = launch(&Mpi::mpich(), ["10", "100", "170"]);
    let finding = report["findings"].item("kind", "load_imbalance");
    assert_eq!(finding["ranks"], serde_json::json!([1]));
    assert_near(
        "the cost",
        finding["cost_s"].number(),
        truth.max() - truth.mean(),
        0.03 * truth.elapsed,
    );
    assert!(!finding["advice"].text().is_empty());
    assert_eq!(finding["site"]["function"], "refine", "{finding}");
    assert!(
        finding["site"]["file"].text().ends_with("imbalance.c"),
        "{finding}"
    );
    let costs = report["findings"]
        .items()
        .iter()
        .map(|it| it["cost_s"].number());
    assert!(costs.rev().is_sorted(), "{}", report["findings"]);
}

#[test]
fn a_balanced_run_has_no_finding_of_its_own() {
    let (report, _) = launch(&Mpi::open_mpi(), ["3", "400", "400"]);
    assert_eq!(own_findings(&report), [""; 0], "{}", report["findings"]);
}
