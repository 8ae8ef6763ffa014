//! The report on a very large job, from generated summaries in which one host is slow.

use std::path::Path;
use std::time::Instant;

use kpx_tests::{Stage, kpx_trace};
use procfs::process::Process;
use prost::Message;

use crate::generated::{Clock, Header, Host, Kind, Recording, messages};
use crate::table::{MIB, Target, Unit, row};

const HOSTS: u32 = 1000;
const RANKS_PER_HOST: u32 = 128;
const SECONDS: u64 = 60;
const SLOW_HOST: u32 = 617;
const SECOND_NS: u64 = 1_000_000_000;
/// What the default budget allows on a host of that size.
const SAMPLES_PER_SECOND: u64 = 7;
const FUNCTIONS: u32 = 20;
const CALLS: [&str; 4] = ["MPI_Irecv", "MPI_Isend", "MPI_Waitall", "MPI_Allreduce"];

messages! {
    Rank {
        "1" id: u32 = (uint32),
        "2" pid: u32 = (uint32),
        "4" name: String = (string),
        "6" world_rank: Option<u32> = (uint32, optional),
        "8" mpi: String = (string),
    }
    Object {
        "1" id: u32 = (uint32),
        "2" path: String = (string),
    }
    Location {
        "1" id: u32 = (uint32),
        "2" object: u32 = (uint32),
        "3" address: u64 = (uint64),
    }
    Source {
        "1" location: u32 = (uint32),
        "3" lines: Vec<Line> = (message, repeated),
    }
    Line {
        "1" function: String = (string),
        "2" file: String = (string),
        "3" line: u32 = (uint32),
    }
    Frame {
        "1" id: u32 = (uint32),
        "3" location: u32 = (uint32),
    }
    Interval {
        "1" process: u32 = (uint32),
        "2" from_ns: u64 = (uint64),
        "3" to_ns: u64 = (uint64),
        "4" threads: Vec<Times> = (message, repeated),
        "5" sites: Vec<Site> = (message, repeated),
    }
    Times {
        "1" tid: u32 = (uint32),
        "2" running_outside_ns: u64 = (uint64),
        "7" running_inside_ns: u64 = (uint64),
        "14" samples: Vec<Tally> = (message, repeated),
    }
    Site {
        "1" call: u32 = (uint32),
        "2" location: u32 = (uint32),
        "3" count: u64 = (uint64),
        "4" time_ns: u64 = (uint64),
        "11" sizes: Vec<Tally> = (message, repeated),
        "12" durations: Vec<Tally> = (message, repeated),
    }
    Tally {
        "1" of: u32 = (uint32),
        "2" count: u32 = (uint32),
    }
    Progress {
        "1" time_ns: u64 = (uint64),
        "4" finished: bool = (bool),
    }
}

fn write_host(folder: &Path, host: u32) {
    let name = format!("n{host:04}");
    let mut file =
        Recording::create(&folder.join(format!("{name}.kpx"))).expect("create a recording");
    let start_ns = (1000 + u64::from(host)) * SECOND_NS;
    let header = Header {
        format: 1,
        host: Some(Host { name }),
        start_ns,
        call_names: CALLS.map(str::to_owned).into(),
        sample_period_ns: SECOND_NS / SAMPLES_PER_SECOND,
        run: 1,
    };
    file.put(Kind::Header, &header);
    file.put(
        Kind::Object,
        &Object {
            id: 1,
            path: "/opt/solver".into(),
        },
    );
    for id in 1..=FUNCTIONS {
        let line = Line {
            function: format!("step_{id}"),
            file: "solver.c".into(),
            line: 10 * id,
        };
        file.put(
            Kind::Location,
            &Location {
                id,
                object: 1,
                address: u64::from(id) << 8,
            },
        );
        file.put(
            Kind::Source,
            &Source {
                location: id,
                lines: vec![line],
            },
        );
        file.put(Kind::Frame, &Frame { id, location: id });
    }
    for id in 1..=RANKS_PER_HOST {
        let world_rank = Some(host * RANKS_PER_HOST + id - 1);
        file.put(
            Kind::Process,
            &Rank {
                id,
                pid: id,
                name: "solver".into(),
                world_rank,
                mpi: "Open MPI".into(),
            },
        );
    }
    for second in 0..SECONDS {
        let from_ns = start_ns + second * SECOND_NS;
        file.put(
            Kind::Clock,
            &Clock {
                asked_ns: from_ns,
                answered_ns: from_ns + 200_000,
                reference_ns: (5000 + second) * SECOND_NS + 100_000,
            },
        );
        for process in 1..=RANKS_PER_HOST {
            file.put(
                Kind::Interval,
                &interval(process, from_ns, host == SLOW_HOST),
            );
        }
        file.put(
            Kind::Progress,
            &Progress {
                time_ns: from_ns + SECOND_NS,
                finished: second + 1 == SECONDS,
            },
        );
        file.0.flush().expect("end a chunk");
    }
    file.0.finish().expect("finish a recording");
}

fn interval(process: u32, from_ns: u64, is_slow: bool) -> Interval {
    let noise = (from_ns + u64::from(process)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    let working_ns = if is_slow { 950_000_000 } else { 700_000_000 } + noise;
    let sample = |number: u64| Tally {
        of: 1 + ((noise + 3 * number) % u64::from(FUNCTIONS)) as u32,
        count: 1,
    };
    let tally = |of, count| Tally { of, count };
    let site = |call| Site {
        call,
        location: call,
        count: 100,
        time_ns: (SECOND_NS - working_ns) / CALLS.len() as u64,
        sizes: vec![tally(14, 100)],
        durations: vec![tally(12, 70), tally(13 + noise as u32 % 3, 30)],
    };
    let times = Times {
        tid: process,
        running_outside_ns: working_ns,
        running_inside_ns: SECOND_NS - working_ns,
        samples: (0..working_ns * SAMPLES_PER_SECOND / SECOND_NS)
            .map(sample)
            .collect(),
    };
    Interval {
        process,
        from_ns,
        to_ns: from_ns + SECOND_NS,
        threads: vec![times],
        sites: (1..=CALLS.len() as u32).map(site).collect(),
    }
}

pub fn large_report() {
    let stage = Stage::default();
    let folder = stage.folder();
    std::thread::scope(|scope| {
        for half in 0..2 {
            scope.spawn(move || {
                (half..HOSTS)
                    .step_by(2)
                    .for_each(|host| write_host(folder, host))
            });
        }
    });
    let start = Instant::now();
    let mut reporter = stage.spawn(kpx_trace().arg("report").arg(folder));
    let (process, mut peak_kib) = (Process::new(reporter.pid()).expect("find the reporter"), 0);
    while reporter.is_running() {
        peak_kib = process
            .status()
            .ok()
            .and_then(|it| it.vmhwm)
            .unwrap_or(peak_kib);
        crate::pause(0.02);
    }
    let seconds = start.elapsed().as_secs_f64();
    let text = reporter.wait().success().stdout;
    assert!(
        text.contains(&format!("all the ranks of n{SLOW_HOST:04}")),
        "{text}"
    );
    row(
        "1,000 hosts × 128 ranks × 60 s: time to the report",
        Unit::Seconds,
        &[seconds],
        Target::AtMost(15.0),
    );
    row(
        "Peak memory",
        Unit::Mebibytes,
        &[peak_kib as f64 * 1024.0],
        Target::AtMost(1024.0 * MIB),
    );
    row(
        "Lines of text",
        Unit::Count,
        &[text.lines().count() as f64],
        Target::AtMost(50.0),
    );
}
