//! Reports on simulated runs.

mod findings;
mod names;
mod phases;
mod ranks;
mod selection;
mod stages;
mod wait_report;

use kpx_records::absence::Reason;
use kpx_records::{Absence, Content, Outcome, RequestChange, Timeline, UNKNOWN_PEER};

use crate::AnalysisState;
use crate::events::{events, take_event_log};
use crate::fixture::{
    Envelope, MS, START_NS, SimulatedCall, damaged_recording, drop_calls, message, milliseconds,
    seeds, whole_run,
};
use crate::report::Report;
use crate::report_builder::build_report;
use crate::waits::results::{Activity, WaitKind};

fn analyse(records: Vec<Content>) -> AnalysisState {
    let mut analysis = AnalysisState::default();
    records.into_iter().for_each(|it| analysis.take(it));
    analysis
}

fn report_of(records: Vec<Content>) -> Report {
    build_report(&analyse(records))
}

fn report_on(calls: Vec<Vec<SimulatedCall>>, timelines: Vec<Timeline>) -> Report {
    let mut records = whole_run(calls);
    let first_calls = records
        .iter()
        .position(|it| matches!(it, Content::Calls(_)))
        .unwrap();
    records.splice(
        first_calls..first_calls,
        timelines.into_iter().map(Content::Timeline),
    );
    build_report(&analyse(records))
}

#[test]
fn damaged_records_give_a_report_all_the_same() {
    for seed in seeds().step_by(5) {
        let report = build_report(&analyse(damaged_recording(seed)));
        let waiting_s = report.waits.mpi_time.waiting_s;
        let in_calls_s: f64 = report.call_sites.iter().map(|it| it.totals.time_s).sum();
        assert!(waiting_s <= in_calls_s * 1.000_001, "seed {seed}");
    }
}

/// ```text
///         0     10          40          70    80
/// rank 0  |work |"rsync"    |work       |send
/// rank 1  |work |receive ···············|I/O  |send
/// rank 2  |work |receive ·····················|
/// ```
#[test]
fn a_wait_is_shared_out_along_the_chain() {
    let absent = |rank: u32, reason: Reason, by: &str, [from, to]: [u64; 2]| Timeline {
        process: rank + 1,
        tid: rank + 1,
        absences: vec![Absence {
            is_sum: false,
            from_ns: START_NS + from * MS,
            duration_ns: (to - from) * MS,
            reason: reason.into(),
            by: by.to_owned(),
            in_call: false,
        }],
        ..Timeline::default()
    };
    let calls = vec![
        vec![message("MPI_Send", 1, [70, 70])],
        vec![
            message("MPI_Recv", 0, [10, 70]),
            message("MPI_Send", 2, [80, 80]),
        ],
        vec![message("MPI_Recv", 1, [10, 81])],
    ];
    let timelines = vec![
        absent(0, Reason::Preempted, "rsync", [10, 40]),
        absent(1, Reason::Io, "", [70, 80]),
    ];
    let waits = report_on(calls, timelines).waits;

    let states = waits.wait_states.unwrap();
    assert!(states.iter().all(|it| it.kind == WaitKind::LateSender));
    let states = states
        .iter()
        .map(|it| (it.rank, it.caused_by, milliseconds(it.time_s)));
    let mut states: Vec<_> = states.collect();
    states.sort_unstable();
    assert_eq!(
        states,
        [(1, Some(0), 60), (2, Some(0), 60), (2, Some(1), 10)]
    );

    let mut causes: Vec<_> = (waits.root_causes.unwrap().into_iter())
        .map(|it| {
            (
                it.rank_activity.rank,
                it.rank_activity.activity,
                it.rank_activity.process,
                milliseconds(it.time_s),
            )
        })
        .collect();
    causes.sort_unstable();
    let expected = [
        (0, Activity::Compute, None, 60),
        (0, Activity::Preempted, Some("rsync".to_owned()), 60),
        (1, Activity::Io, None, 10),
    ];
    assert_eq!(causes, expected);

    let path = waits.critical_path.unwrap().ranks;
    let path: Vec<_> = path
        .iter()
        .map(|it| (it.rank, milliseconds(it.time_s)))
        .collect();
    assert_eq!(path, [(0, 70), (1, 10), (2, 1)]);
}

/// ```text
///         0        40    50       90    100
/// rank 0  |work    |send |receive ······|      ideal: 80
/// rank 1  |receive ······|work    |send
/// ```
#[test]
fn the_ideal_network_leaves_the_turns_and_removes_the_transfers() {
    let calls = vec![
        vec![
            message("MPI_Send", 1, [40, 50]),
            message("MPI_Recv", 1, [51, 100]),
        ],
        vec![
            message("MPI_Recv", 0, [1, 50]),
            message("MPI_Send", 0, [90, 100]),
        ],
    ];
    let efficiency = report_on(calls, Vec::new()).efficiency;
    let percent = |share: Option<f64>| (share.unwrap() * 100.0).round();
    let found = [efficiency.serialization, efficiency.transfer].map(percent);
    assert_eq!(found, [51.0, 80.0]);
}

/// ```text
/// rank 0  |work                     |send
/// rank 1  |receive |test|test| … |test|test
/// ```
#[test]
fn a_tight_loop_of_tests_is_a_wait() {
    let request = |change| {
        vec![(
            1,
            change,
            Envelope {
                peer: UNKNOWN_PEER,
                tag: 0,
                bytes: 0,
            },
        )]
    };
    let mut receive = message("MPI_Recv", 0, [1, 1]);
    (receive.name, receive.requests) = ("MPI_Irecv", request(RequestChange::Posted));
    let test = |time: u64| {
        let mut test = SimulatedCall::new(
            "MPI_Test",
            START_NS + time * MS,
            START_NS + time * MS + MS / 2,
        );
        match time {
            ..42 => test.outcome = Outcome::NothingYet,
            _ => test.requests = request(RequestChange::Completed),
        }
        test
    };
    let calls = [
        vec![message("MPI_Send", 1, [42, 42])],
        [receive].into_iter().chain((2..=42).map(test)).collect(),
    ];
    let mut records = whole_run(calls.to_vec());
    for record in &mut records {
        match record {
            Content::Calls(calls) => calls.location.fill(1),
            Content::Interval(interval) => interval.sites.iter_mut().for_each(|it| it.location = 1),
            _ => {}
        }
    }
    let time = build_report(&analyse(records)).waits.mpi_time;
    assert_eq!([time.waiting_s, time.polling_s].map(milliseconds), [20, 0]);
}

/// ```text
///         1     5          45   46
/// rank 0        |send ··········|
/// rank 1  |Irecv|work      |wait|
/// ```
#[test]
fn a_send_waits_for_its_receivers_next_call_unless_it_may_be_copying() {
    let states = |bytes: i64, wait_from: u64| {
        let mut send = message("MPI_Send", 1, [5, 46]);
        let mut receive = message("MPI_Irecv", 0, [1, 1]);
        (send.send.bytes, receive.receive.bytes) = (bytes, bytes);
        let envelope = receive.receive;
        receive.requests = vec![(1, RequestChange::Posted, envelope)];
        let mut wait = SimulatedCall::new("MPI_Wait", START_NS + wait_from * MS, send.end_ns);
        wait.requests = vec![(1, RequestChange::Completed, envelope)];
        let report = report_on(vec![vec![send], vec![receive, wait]], Vec::new());
        let states = report.waits.wait_states.unwrap().into_iter();
        Vec::from_iter(states.map(|it| (it.kind, it.rank, it.caused_by, milliseconds(it.time_s))))
    };
    assert_eq!(states(8192, 45), [(WaitKind::LateReceiver, 0, Some(1), 40)]);
    assert_eq!(states(100 << 20, 45), []);
    assert_eq!(states(8192, 10), []);
}

/// Two threads of rank 0 are in a send with the same tag at once, and later one after the other.
#[test]
fn sends_of_two_threads_match_only_if_their_order_is_known() {
    let sends = [[[1, 5], [10, 11]], [[2, 4], [13, 14]]];
    let receives = [[0, 6], [7, 8], [9, 12], [13, 15]];
    let of_thread = |times: [[u64; 2]; 2]| {
        let receives = receives.map(|it| message("MPI_Recv", 0, it)).to_vec();
        whole_run(vec![
            times.map(|it| message("MPI_Send", 1, it)).to_vec(),
            receives,
        ])
    };
    let [mut records, others] = sends.map(of_thread);
    let mut second = others
        .into_iter()
        .find(|it| matches!(it, Content::Calls(_)))
        .unwrap();
    if let Content::Calls(calls) = &mut second {
        calls.tid += 100;
    }
    records.insert(records.len() - 1, second);
    let matching = build_report(&analyse(records)).waits.matching.messages;
    assert_eq!((matching.seen, matching.matched), (8, 4));
}

#[test]
fn dropped_calls_are_shown_as_unseen_and_leave_the_totals_exact() {
    let calls = [("MPI_Send", 1), ("MPI_Recv", 0)].map(|(name, peer)| {
        Vec::from_iter((0..100).map(|it| message(name, peer, [2 * it + 1, 2 * it + 1])))
    });
    let mut records = whole_run(calls.to_vec());
    drop_calls(&mut records, |_, interval| interval == 3);
    let mut analysis = analyse(records);
    let report = build_report(&analysis);
    assert!(report.call_sites.iter().all(|it| it.totals.exact));
    assert_eq!(report.waits.matching.messages.seen, 180);
    let is_told = |text: &String| text.contains("lacks single calls for 10");
    assert!(report.warnings.iter().any(is_told), "{:?}", report.warnings);
    let event_log = take_event_log(&mut analysis);
    let unseen_ns = events(&analysis, event_log).0.unseen_ns;
    let unseen = unseen_ns
        .iter()
        .map(|it| [it.start, it.end].map(|it| (it + 1 - START_NS) / MS));
    assert_eq!(Vec::from_iter(unseen), [[60, 80]]);
}
