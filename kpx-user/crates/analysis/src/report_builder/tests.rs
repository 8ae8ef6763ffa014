use kpx_records::absence::Reason;
use kpx_records::memory::{HIT_MODIFIED, Level, MemorySample, Operation, Origin, SNOOPED};
use kpx_records::memory_source::Kind;
use kpx_records::merge::{HostClock, MergedItem};
use kpx_records::preemption::Holder;
use kpx_records::{
    Absence, Connection, Content, Coverage, Header, Host, Interval, MemorySamples, MemorySource,
    Preemption, Process, Progress, ThreadInterval, Timeline, Usage,
};

use super::build_report;
use crate::fixture::{MS, START_NS, message, whole_run};
use crate::fold::AnalysisState;
use crate::report::Report;

const SECOND: u64 = 1_000_000_000;
const PID: u32 = 7;

fn process() -> Process {
    Process {
        id: 1,
        pid: PID,
        requested: true,
        ..Process::default()
    }
}

fn busy_thread() -> ThreadInterval {
    ThreadInterval {
        tid: PID,
        running_outside_ns: SECOND,
        ..ThreadInterval::default()
    }
}

/// A second of one process, with these records besides.
fn analysis(thread: ThreadInterval, records: impl IntoIterator<Item = Content>) -> AnalysisState {
    let start = [
        Content::Header(Header::default()),
        Content::Process(process()),
    ];
    let end = [
        Content::Interval(Interval {
            process: 1,
            to_ns: SECOND,
            threads: vec![thread],
            ..Interval::default()
        }),
        Content::Progress(Progress {
            time_ns: SECOND,
            finished: true,
            ..Progress::default()
        }),
    ];
    let mut analysis = AnalysisState::default();
    (start.into_iter().chain(records).chain(end)).for_each(|it| analysis.take(it));
    analysis
}

fn costs_s(report: &Report) -> Vec<(&str, f64)> {
    let rounded = |time_s: f64| (time_s * 1e6).round() / 1e6;
    Vec::from_iter(
        report
            .findings
            .iter()
            .map(|it| (it.kind.key, rounded(it.cost_s))),
    )
}

#[test]
fn waiting_for_a_cpu_gives_one_finding() {
    let report = |queued_ns, throttled| {
        let thread = ThreadInterval {
            preempted_outside_ns: queued_ns,
            preemptions: vec![Preemption {
                holder: Holder::Nobody.into(),
                time_ns: queued_ns,
                ..Preemption::default()
            }],
            forced_migrations: 100,
            migrating_ns: SECOND / 100,
            ..busy_thread()
        };
        let process = Content::Process(Process {
            throttled,
            ..process()
        });
        build_report(&analysis(thread, [process]))
    };
    assert_eq!(
        costs_s(&report(SECOND / 4, true)),
        [("cpu_throttling", 0.25)]
    );
    assert_eq!(
        costs_s(&report(SECOND / 4, false)),
        [("cpu_contention", 0.25)]
    );
    assert_eq!(costs_s(&report(SECOND / 50, true)), [("migration", 0.01)]);
}

/// ```text
///         0   10      35   40    50       90    100
/// rank 0  |work|"rsync"|work|send |receive ······|
/// rank 1  |receive ···············|work    |send
/// ```
#[test]
fn preemption_on_the_critical_path_is_taken_out_of_serialization() {
    let mut records = whole_run(vec![
        vec![
            message("MPI_Send", 1, [40, 50]),
            message("MPI_Recv", 1, [51, 100]),
        ],
        vec![
            message("MPI_Recv", 0, [1, 50]),
            message("MPI_Send", 0, [90, 100]),
        ],
    ]);
    let preempted = Timeline {
        process: 1,
        tid: 1,
        absences: vec![Absence {
            is_sum: false,
            from_ns: START_NS + 10 * MS,
            duration_ns: 25 * MS,
            reason: Reason::Preempted.into(),
            by: "rsync".to_owned(),
            in_call: false,
        }],
        ..Timeline::default()
    };
    let first_calls = records
        .iter()
        .position(|it| matches!(it, Content::Calls(_)));
    records.insert(first_calls.unwrap(), Content::Timeline(preempted));
    let mut analysis = AnalysisState::default();
    records.into_iter().for_each(|it| analysis.take(it));
    let report = build_report(&analysis);
    assert_eq!(
        costs_s(&report),
        [
            ("cpu_contention", 0.025),
            ("communication", 0.02),
            ("serialization", 0.014)
        ]
    );
    assert!(
        report.findings[0]
            .message
            .starts_with("Rank 0 was preempted by \"rsync\"")
    );
}

/// Two hosts of two ranks each, which work for so many tenths of a second.
fn two_hosts(work: [u64; 4]) -> Report {
    let mut analysis = AnalysisState::default();
    let progress = Content::Progress(Progress {
        time_ns: SECOND,
        finished: true,
        ..Progress::default()
    });
    for name in ["n01", "n02"] {
        let header = Header {
            host: Some(Host {
                name: name.to_owned(),
                ..Host::default()
            }),
            ..Header::default()
        };
        analysis.take_merged(&mut MergedItem::Host(header, HostClock::default()));
    }
    for (rank, tenths) in (0..).zip(work) {
        let id = rank + 1;
        let process = Process {
            id,
            world_rank: Some(rank),
            ..process()
        };
        let interval = Interval {
            process: id,
            to_ns: SECOND,
            threads: vec![ThreadInterval {
                running_outside_ns: tenths * SECOND / 10,
                ..busy_thread()
            }],
            ..Interval::default()
        };
        for record in [
            Content::Process(process),
            Content::Interval(interval),
            progress.clone(),
        ] {
            analysis.take_merged(&mut MergedItem::Of(rank as usize / 2, record));
        }
    }
    build_report(&analysis)
}

#[test]
fn an_imbalance_that_follows_the_hosts_is_a_slow_host() {
    assert_eq!(
        costs_s(&two_hosts([4, 10, 4, 10])),
        [("load_imbalance", 0.3)]
    );
    let report = two_hosts([4, 4, 10, 10]);
    assert_eq!(costs_s(&report), [("slow_host", 0.3)]);
    assert_eq!(
        report.findings[0].message,
        "Ranks 2-3 spend ~600 ms more computing. They are all the ranks of n02."
    );
}

/// 400 loads of a millisecond each, all from another node's DRAM, whose idle latency is 100 cycles.
fn remote_loads(change: impl Fn(u64, &mut MemorySample)) -> Report {
    let load = |index: u64| {
        let mut row = MemorySample {
            time_ns: index * SECOND / 400,
            tid: PID,
            cpu: 1,
            cpu_node: 2,
            page_node: 1,
            origin: Origin::Hardware,
            operation: Operation::Load,
            address: index * 4096,
            width: 8,
            weight_ns: SECOND / 1000,
            latency_cycles: 100,
            level: Level::RemoteDram,
            ..MemorySample::default()
        };
        change(index, &mut row);
        row
    };
    let source = MemorySource {
        kind: Kind::Pebs.into(),
        nodes: 2,
        remote_dram_cycles: Some(100.0),
        ..MemorySource::default()
    };
    let samples = MemorySamples::of(1, Vec::from_iter((0..400).map(load)));
    let records = [
        Content::MemorySource(source),
        Content::MemorySamples(samples),
    ];
    build_report(&analysis(busy_thread(), records))
}

#[test]
fn contention_for_remote_dram_is_not_charged_to_the_placement_too() {
    assert_eq!(costs_s(&remote_loads(|_, _| {})), [("numa_imbalance", 0.4)]);
    assert_eq!(
        costs_s(&remote_loads(|_, row| row.latency_cycles = 400)),
        [("dram_contention", 0.3), ("numa_imbalance", 0.1)]
    );
}

#[test]
fn a_shared_remote_line_is_not_charged_to_the_placement_too() {
    let report = remote_loads(|index, row| {
        let turn = index as u32 % 2;
        (row.tid, row.cpu) = (PID + turn, 1 + turn);
        if index < 100 {
            (row.address, row.operation) = (8 * u64::from(turn), Operation::Update);
            row.flags = SNOOPED | HIT_MODIFIED;
        }
    });
    assert_eq!(
        costs_s(&report),
        [("numa_imbalance", 0.15), ("false_sharing", 0.05)]
    );
}

#[test]
fn endless_changes_of_the_probes_are_folded() {
    let changes = 200_000;
    let change = |index: u64| {
        Content::Coverage(Coverage {
            time_ns: index * SECOND / changes,
            shed_calls: match index % 2 {
                0 => Vec::new(),
                _ if index == changes - 1 => vec![1, 2],
                _ => vec![1],
            },
            ..Coverage::default()
        })
    };
    let site = |call| kpx_records::SiteInterval {
        call,
        count: 1,
        ..Default::default()
    };
    let calls = Content::Interval(Interval {
        process: 1,
        to_ns: SECOND,
        sites: vec![site(1), site(2)],
        ..Interval::default()
    });
    let analysis = analysis(busy_thread(), (0..changes).map(change).chain([calls]));
    let kept = analysis.coverage.len();
    assert!(kept < 150_000, "{kept} changes are kept");
    let report = build_report(&analysis);
    assert_eq!(report.shed.len(), 2);
    assert!((0.3..=0.5).contains(&report.shed[0].share));
    assert!(
        report
            .warnings
            .iter()
            .any(|it| it.contains("counts as shed"))
    );
}

#[test]
fn of_endless_connections_the_busiest_are_kept() {
    let connection = |inode: u64| {
        Content::Connection(Connection {
            process: 1,
            inode,
            bytes_sent: if inode == 5 { 1000 } else { 1 },
            sends_as_file: true,
            ..Connection::default()
        })
    };
    let usage = Content::Usage(Usage {
        process: 1,
        bytes_written: Some(1 << 20),
        ..Usage::default()
    });
    let report = build_report(&analysis(
        busy_thread(),
        (0..50_000).map(connection).chain([usage]),
    ));
    let kept = Vec::from_iter(report.network.known_connections());
    assert!(kept.len() < 40_000, "{} connections are kept", kept.len());
    assert_eq!(kept[0].bytes_sent, 1000);
    assert_eq!(report.ranks[0].file_io.bytes_written, None);
    assert!(
        report
            .warnings
            .iter()
            .any(|it| it.contains("TCP connections"))
    );
}
