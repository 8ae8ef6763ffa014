//! Every family of MPI calls has its planted counts and bytes, on every MPI, by the probes and by the recorder.

use kpx_tests::{Family, Job, Json, Mpi, Report, assert_near};
use serde_json::Value;

use crate::checks::{EXACT, assert_matches_ledger, call_site, start};

/// What the two have to agree on, beyond the ledger. A program that polls makes as many calls as it takes.
fn sites_and_traffic(report: &Report) -> (Vec<Value>, &Value) {
    let keys = [
        "call",
        "site",
        "bytes_sent",
        "bytes_received",
        "received_at_most",
        "sizes",
    ];
    let sites = report
        .ranks()
        .iter()
        .flat_map(|it| it["call_sites"].items());
    let mut sites =
        Vec::from_iter(sites.map(|site| Value::from_iter(keys.map(|key| site[key].clone()))));
    sites.sort_by_key(Value::to_string);
    (sites, &report["traffic"])
}

fn check_ledger_of(
    mpis: impl Iterator<Item = Mpi>,
    source: &str,
    arguments: &[&str],
    ranks: usize,
) {
    for mpi in mpis {
        let [probed, recorded] = mpi.both_ways().map(|mpi| {
            let mut job = Job::start(mpi.mpirun(ranks, mpi.build(source)).args(arguments), ranks);
            let report = job.trace(EXACT);
            assert_matches_ledger(&report, &job.stage, ranks);
            report
        });
        assert_eq!(sites_and_traffic(&probed), sites_and_traffic(&recorded));
    }
}

fn check_ledger(mpis: impl Iterator<Item = Mpi>, source: &str) {
    check_ledger_of(mpis, source, &[], 2);
}

fn check_collectives(group: &str) {
    check_ledger_of(Mpi::every_abi(), "collectives.c", &[group], 3);
}

#[test]
fn point_to_point_in_every_mode() {
    check_ledger(Mpi::every_abi(), "point_to_point.c");
}

#[test]
fn persistent_requests_move_their_bytes_at_each_start() {
    check_ledger(Mpi::every_abi(), "persistent.c");
}

#[test]
fn the_wait_test_and_probe_families_complete_receives() {
    check_ledger(Mpi::every_abi(), "completions.c");
}

#[test]
fn regular_collectives() {
    check_collectives("regular");
}

#[test]
fn collectives_with_a_count_or_type_for_each_rank() {
    check_collectives("varying");
}

#[test]
fn collectives_in_place_take_their_bytes_from_the_other_arguments() {
    check_collectives("in-place");
}

#[test]
fn neighbourhood_collectives() {
    check_collectives("neighbours");
}

#[test]
fn communicator_creation() {
    check_ledger(Mpi::every_abi(), "communicators.c");
}

#[test]
fn one_sided() {
    check_ledger(Mpi::every_abi(), "one_sided.c");
}

#[test]
fn file_io_shows_none_of_the_collectives_that_implement_it() {
    check_ledger(Mpi::every_abi(), "file_io.c");
}

#[test]
fn large_count_forms_count_under_the_plain_names() {
    check_ledger(
        Mpi::every_abi().filter(|mpi| mpi.family != Family::OpenMpi),
        "large_count.c",
    );
}

#[test]
fn datatypes_and_communicators_made_before_attach_have_their_true_sizes() {
    check_ledger(Mpi::every_abi(), "datatypes.c");
}

#[test]
fn a_request_made_before_attach_has_its_true_size_or_none() {
    for mpi in Mpi::every_abi().flat_map(Mpi::both_ways) {
        let report = start(&mpi, "early_request.c", 2).trace(EXACT);
        for (rank, figure) in [(0, "bytes_sent"), (1, "bytes_received")] {
            let starts = report.call(rank, "MPI_Start");
            assert_eq!(starts["count"], 100);
            assert!(
                starts[figure].is_null() || starts[figure] == 102_400,
                "{starts}"
            );
        }
    }
}

#[test]
fn an_ignored_status_gives_the_posted_size_as_a_bound() {
    for mpi in Mpi::every_abi().flat_map(Mpi::both_ways) {
        let report = start(&mpi, "ignored_status.c", 2).trace(EXACT);
        for name in ["MPI_Recv", "MPI_Irecv"] {
            assert_eq!(report.call(1, name)["bytes_received"], 400, "{name}");
            assert_eq!(report.call(1, name)["received_at_most"], true, "{name}");
        }
        assert_ne!(report.call(0, "MPI_Send")["received_at_most"], true);
    }
}

#[test]
fn the_calls_of_two_threads_add_up_and_neither_exceeds_the_window() {
    for mpi in Mpi::every_abi().flat_map(Mpi::both_ways) {
        let report = start(&mpi, "threads.c", 2).trace(EXACT);
        report.assert_exact_count(0, "MPI_Send", 2000.0);
        report.assert_exact_count(1, "MPI_Recv", 2000.0);
        assert_eq!(report.call(0, "MPI_Send")["bytes_sent"], 16_000);
        report.assert_parts_add_up();
        for name in ["left", "right"] {
            let thread = report.rank(1)["threads"].item("name", name);
            assert!(thread["time_s"]["mpi"].number() > 0.0, "{thread}");
        }
        assert_eq!(report.part(1, "mpi"), 0.0, "the main thread makes no call");
    }
}

/// The count in the buckets of a histogram that overlap `from..=to`.
fn count_within(histogram: &Value, from: f64, to: f64) -> f64 {
    let overlaps = |bucket: &&Value| bucket["from"].number() <= to && from <= bucket["to"].number();
    histogram
        .items()
        .iter()
        .filter(overlaps)
        .map(|bucket| bucket["count"].number())
        .sum()
}

#[test]
fn each_call_site_has_its_own_figures_and_histograms() {
    for mpi in Mpi::debian().flat_map(Mpi::both_ways) {
        let mut job = start(&mpi, "call_sites.c", 2);
        let report = job.trace(EXACT);

        let sized = call_site(report.rank(0), "call_sites.c", "sized");
        assert_eq!(sized["call"], "MPI_Ssend");
        assert_eq!(sized["site"]["function"], "send_sized");
        assert_eq!(sized["count"], 60);
        assert_eq!(sized["bytes_sent"], 1_020_300);
        for (size, count) in [(10.0, 30.0), (1000.0, 20.0), (100_000.0, 10.0)] {
            assert_eq!(count_within(&sized["sizes"], size, size), count, "{sized}");
        }
        assert_eq!(count_within(&sized["sizes"], 0.0, f64::MAX), 60.0);
        assert_eq!(count_within(&sized["durations"], 0.0, f64::MAX), 60.0);

        let slow = call_site(&report, "call_sites.c", "slow");
        let waited = job.stage.notes(0)["waited_s"];
        assert_near(
            "the time at the slow site",
            slow["time_s"].number(),
            waited,
            0.05 * waited,
        );
        assert_eq!(
            count_within(&slow["durations"], 0.05, waited - 0.15),
            4.0,
            "{slow}"
        );
    }
}
