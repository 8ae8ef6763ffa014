//! Over budget, hot probes are shed, and the report says what is estimated. The benchmark times the overhead.

use kpx_tests::{Figures, Job, Json, Mpi, Report, Stage, Tracer, assert_near};
use serde_json::Value;

use crate::checks::{EXACT, call_site, start, start_busy};

const RARE_CALLS: [&str; 3] = ["MPI_Allreduce", "MPI_Testall", "MPI_Sendrecv_replace"];

fn trace_polling(mpi: &Mpi, arguments: &[&str], options: &[&str]) -> (Report, [Figures; 2]) {
    let mut job = Job::start(mpi.mpirun(2, mpi.build("polling.c")).args(arguments), 2);
    (job.trace(options), [job.stage.notes(0), job.stage.notes(1)])
}

/// One rare call shares a group of probes with each hot one, and the others do not.
fn check_hot_call(mpi: &Mpi, argument: &str, name: &str) {
    let (report, truth) = trace_polling(mpi, &[argument, "3"], &[]);
    for (rank, truth) in truth.iter().enumerate() {
        let hot = report.call(rank, name);
        assert_eq!(hot["exact"], false);
        assert!(
            (1.0..truth["hot_calls"] / 2.0).contains(&hot["count"].number()),
            "{hot} of {truth:?}"
        );
        assert!(
            hot["time_s"].number() > 0.0 && hot["time_error_s"].number() > 0.0,
            "{hot}"
        );
        for rare in RARE_CALLS {
            report.assert_exact_count(rank, rare, truth["rounds"]);
        }
    }
    assert_eq!(report["shed"].items().len(), 1, "{}", report["shed"]);
    let shed = report["shed"].item("call", name);
    assert!(shed["share"].number() < 0.25, "{shed}");
    assert_ne!(report["basis"]["efficiency"]["method"], "exact");
    assert_eq!(report["overhead"]["budget"], 0.02);
    assert!(
        report["overhead"]["estimated"].number() <= 0.02,
        "{}",
        report["overhead"]
    );
    report.assert_parts_add_up();
}

#[test]
fn a_loop_on_test_is_shed_and_rare_calls_stay_exact() {
    for mpi in Mpi::debian() {
        check_hot_call(&mpi, "test", "MPI_Test");
    }
}

#[test]
fn a_loop_on_iprobe_is_shed_and_rare_calls_stay_exact() {
    check_hot_call(&Mpi::mpich(), "iprobe", "MPI_Iprobe");
}

#[test]
fn a_flood_of_messages_is_shed_and_rare_calls_stay_exact() {
    check_hot_call(&Mpi::open_mpi(), "sendrecv", "MPI_Sendrecv");
}

#[test]
fn a_call_is_probed_again_once_it_has_calmed_down() {
    let (report, _) = trace_polling(&Mpi::open_mpi(), &["test", "1", "5"], &[]);
    let shed = report["shed"].item("call", "MPI_Test");
    let last = shed["probed"].items().last().expect("a span with probes");
    assert_near(
        "the end of the last span",
        last["to_s"].number(),
        report.elapsed(),
        0.01,
    );
    let seconds = last["to_s"].number() - last["from_s"].number();
    assert!(seconds > 2.0, "{shed}");
    // The calm phase makes ten calls a second at most, and its last two seconds hold at least ten.
    for rank in report.ranks() {
        let calm = call_site(rank, "polling.c", "calm")["count"].number();
        assert!((10.0..=50.0).contains(&calm), "{calm} calm calls in {shed}");
    }
}

#[test]
fn exact_never_sheds() {
    let (report, truth) = trace_polling(&Mpi::open_mpi(), &["test", "1"], EXACT);
    assert_eq!(report["shed"].items().len(), 0, "{}", report["shed"]);
    assert!(report["overhead"]["budget"].is_null());
    assert!(
        report["overhead"]["estimated"].number() > 0.2,
        "{}",
        report["overhead"]
    );
    for (rank, truth) in truth.iter().enumerate() {
        // A machine too busy to run the collector loses events, but none goes uncounted.
        let missing = truth["hot_calls"] - report.call(rank, "MPI_Test")["count"].number();
        assert!(
            (0.0..=report["overhead"]["lost_events"].number()).contains(&missing),
            "{missing} calls are missing"
        );
        assert!(
            report.part(rank, "tracing") > 0.2 * report.elapsed(),
            "{}",
            report.rank(rank)["time_s"]
        );
    }
    report.assert_parts_add_up();
}

#[test]
fn a_quiet_program_is_exact_within_the_default_budget() {
    let mut job = start_busy(&Mpi::mpich(), 5000);
    let report = job.attach(&["-d", "2s"]).report();
    assert_eq!(report["shed"].items().len(), 0, "{}", report["shed"]);
    assert_eq!(report.call(0, "MPI_Allreduce")["exact"], true);
    assert!(
        (1e-5..=0.02).contains(&report["overhead"]["estimated"].number()),
        "{}",
        report["overhead"]
    );
    job.finish();
}

/// 5,000 calls a second at a few microseconds each lie between the two budgets.
#[test]
fn the_budget_decides_what_is_shed() {
    let mut job = start_busy(&Mpi::open_mpi(), 200);
    for (budget, is_exact) in [("30%", true), ("0.5%", false)] {
        let report = job.attach(&["--budget", budget, "-d", "2s"]).report();
        assert_eq!(
            report.call(0, "MPI_Allreduce")["exact"],
            is_exact,
            "at {budget}: {}",
            report["overhead"]
        );
    }
    job.finish();
}

#[test]
fn with_probes_shed_the_share_of_mpi_is_within_three_points() {
    for mpi in Mpi::debian() {
        let mut job = start(&mpi, "polled_wait.c", 2);
        let report = job.trace(&[]);
        assert_eq!(report.call(0, "MPI_Test")["exact"], false);
        let planted = job.stage.notes(0)["mpi_s"] + job.stage.notes(1)["mpi_s"];
        let reported = report.part(0, "mpi") + report.part(1, "mpi");
        let both_windows = 2.0 * report.elapsed();
        assert_near(
            "the share of MPI",
            reported / both_windows,
            planted / both_windows,
            0.03,
        );
        report.assert_parts_add_up();
    }
}

/// Two ranks have links of their own. Five share one, which has to go while the call is in progress.
#[test]
fn a_long_call_keeps_its_exit_when_a_neighbour_is_shed() {
    for ranks in [2, 5] {
        let mut job = start(&Mpi::mpich(), "flood_and_wait.c", ranks);
        let report = job.trace(&[]);
        assert_eq!(report.call(0, "MPI_Send")["exact"], false);
        report.assert_exact_count(1, "MPI_Recv", 1.0);
        assert_near(
            "the receive's time",
            report.call(1, "MPI_Recv")["time_s"].number(),
            job.stage.notes(1)["receive_s"],
            0.05,
        );
    }
}

#[test]
fn shed_calls_and_traffic_are_estimated_and_a_rare_call_outlasts_the_start_up() {
    let (mpi, stage) = (Mpi::open_mpi(), Stage::default());
    let command = mpi.mpirun(2, mpi.build("steady_exchange.c"));
    let report = Tracer::launch(&stage, &command, &["--recorder=never"]).report();
    let assert_estimated = |row: &Value, field: &str, truth: f64| {
        let (estimate, what) = (&row["estimate"], format!("{field} in {row}"));
        let error = estimate[format!("{field}_error")].number();
        assert!(row[field].number() < 0.7 * truth && error > 0.0, "{what}");
        // One interval in twenty may miss, but hardly by as much again.
        assert_near(
            &what,
            estimate[field].number(),
            truth,
            (2.0 * error).min(0.1 * truth),
        );
    };
    for rank in 0..2 {
        let (truth, call) = (stage.notes(rank), report.call(rank, "MPI_Sendrecv"));
        let site = report.rank(rank)["call_sites"].item("call", "MPI_Sendrecv");
        for field in ["count", "bytes_sent", "bytes_received"] {
            assert_estimated(call, field, truth[&format!("MPI_Sendrecv.{field}")]);
            assert_estimated(site, field, truth[&format!("MPI_Sendrecv.{field}")]);
        }
        let pair = &report["traffic"][rank];
        assert_estimated(pair, "messages", truth["MPI_Sendrecv.count"]);
        assert_estimated(pair, "bytes", truth["MPI_Sendrecv.bytes_sent"]);
        report.assert_exact_count(rank, "MPI_Allreduce", truth["MPI_Allreduce.count"]);
    }
}
