//! Python's functions and lines stand wherever native ones do.

use std::process::Command;

use kpx_tests::wasteful::PYTHON;
use kpx_tests::{Json, Mpi, Tracer, assert_near, kpx_trace, marked_line, run, source};

use crate::checks::{assert_mentions, is_at, open_stage};

const SCRIPT: &str = "boundary.py";

#[test]
fn a_slow_function_is_named_in_the_profile_the_finding_and_the_root_cause() {
    let (stage, mut job) = (open_stage(), Mpi::open_mpi().mpirun(2, PYTHON));
    let mut tracer = Tracer::launch(&stage, job.arg(source(SCRIPT)), &[]);
    let report = tracer.report();
    for name in ["apply_boundary", "weigh"] {
        let (function, timed_s) = (
            report.function(name),
            stage.notes(0)[name] + stage.notes(1)[name],
        );
        assert_eq!(function["language"], "python");
        assert_near(
            name,
            function["self_s"].number(),
            timed_s,
            0.1 + 0.2 * timed_s,
        );
    }
    assert_eq!(
        report.function("apply_boundary")["line"],
        marked_line(SCRIPT, "loop") - 2
    );
    assert!(report.function("MPI_Barrier")["language"].is_null());
    let finding = report["findings"].item("kind", "load_imbalance");
    assert!(is_at(&finding["site"], SCRIPT, "body"), "{finding}");
    assert_eq!(
        report["root_causes"][0]["site"]["function"],
        "apply_boundary"
    );
    assert!(is_at(&report["call_sites"][0]["site"], SCRIPT, "barrier"));
    let mut waits = report["blocked"].items().iter();
    assert!(
        waits.any(|it| is_at(&it["stack"][0], SCRIPT, "rest")),
        "{}",
        report["blocked"]
    );

    let folded = stage.path("folded");
    run(kpx_trace()
        .args(["export", "--format", "folded", "-o"])
        .arg(&folded)
        .arg(&tracer.recording));
    assert_mentions(
        &stage.read("folded"),
        &["<module>;step;weigh ", "<module>;step;MPI_Barrier "],
    );
}

/// `KPX_TEST_PYTHONS` may list further interpreters, separated by spaces.
#[test]
fn frames_mix_with_the_native_ones_between_them() {
    const CALLBACK: &str = "import ctypes, time
def compare(a, b):
    return sum(range(2000)) and 0
def outer(end):
    while time.monotonic() < end:
        ctypes.CDLL(None).qsort(numbers, 100, 4, callback)
numbers, callback = (ctypes.c_int * 100)(), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare)
outer(time.monotonic() + 0.5)";
    let further = std::env::var("KPX_TEST_PYTHONS").unwrap_or_default();
    for python in further.split_whitespace().chain([PYTHON]) {
        let stage = open_stage();
        let mut tracer = Tracer::launch(&stage, Command::new(python).args(["-c", CALLBACK]), &[]);
        tracer.report();
        run(kpx_trace()
            .args(["export", "--format", "folded", "-o"])
            .arg(stage.path("folded"))
            .arg(&tracer.recording));
        let folded = stage.read("folded");
        let stacks = Vec::from_iter(folded.lines().filter(|it| it.contains(";compare")));
        let is_in_order = |stack: &&str| {
            let places = ["<module>;outer;", "qsort", ";compare"].map(|it| stack.find(it));
            places[0].is_some() && places.is_sorted() && !stack.contains("_PyEval")
        };
        assert!(
            !stacks.is_empty() && stacks.iter().all(is_in_order),
            "{python}: {folded}"
        );
    }
}
