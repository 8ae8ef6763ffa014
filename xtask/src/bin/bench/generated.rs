//! Writes the recording of a job that never ran: a halo exchange on a ring, attached mid-run.
//!
//! The messages are declared here from the published schema, as any other program would do.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use prost::Message;

const NAMES: [&str; 4] = ["MPI_Irecv", "MPI_Isend", "MPI_Waitall", "MPI_Allreduce"];
const SECOND_NS: u64 = 1_000_000_000;
const START_NS: u64 = 100 * SECOND_NS;
/// A step computes for this long, and up to a tenth longer.
const STEP_NS: u64 = 10_000_000;
const CALL_NS: u64 = 3_000;
const STEPS_PER_REDUCTION: u64 = 10;
const MESSAGE_BYTES: i64 = 8192;
const SAMPLE_PERIOD_NS: u64 = 5_025_125;
const POSTED: i32 = 0;
const COMPLETED: i32 = 3;

macro_rules! messages {
    ($($name:ident { $($tag:literal $field:ident: $type:ty = ($($kind:tt)*),)* })*) => {
        $(#[derive(Clone, Message)]
        pub struct $name {
            $(#[prost($($kind)*, tag = $tag)] pub $field: $type,)*
        })*
    };
}

pub(crate) use messages;

messages! {
    Header {
        "1" format: u32 = (uint32),
        "3" host: Option<Host> = (message, optional),
        "4" start_ns: u64 = (uint64),
        "6" call_names: Vec<String> = (string, repeated),
        "8" sample_period_ns: u64 = (uint64),
        "12" run: u64 = (uint64),
    }
    Host {
        "1" name: String = (string),
    }
    Clock {
        "1" asked_ns: u64 = (uint64),
        "2" answered_ns: u64 = (uint64),
        "3" reference_ns: u64 = (uint64),
    }
    Process {
        "1" id: u32 = (uint32),
        "2" pid: u32 = (uint32),
        "6" world_rank: Option<u32> = (uint32, optional),
        "8" mpi: String = (string),
    }
    Communicator {
        "1" process: u32 = (uint32),
        "2" id: u32 = (uint32),
        "4" rank: Option<u32> = (uint32, optional),
        "5" size: Option<u32> = (uint32, optional),
        "6" remote_size: Option<u32> = (uint32, optional),
        "7" world: bool = (bool),
    }
    Interval {
        "1" process: u32 = (uint32),
        "2" from_ns: u64 = (uint64),
        "3" to_ns: u64 = (uint64),
        "4" threads: Vec<ThreadInterval> = (message, repeated),
        "5" sites: Vec<SiteInterval> = (message, repeated),
    }
    ThreadInterval {
        "1" tid: u32 = (uint32),
        "2" running_outside_ns: u64 = (uint64),
        "7" running_inside_ns: u64 = (uint64),
    }
    SiteInterval {
        "1" call: u32 = (uint32),
        "3" count: u64 = (uint64),
        "4" time_ns: u64 = (uint64),
    }
    Calls {
        "1" process: u32 = (uint32),
        "2" tid: u32 = (uint32),
        "3" start_ns: u64 = (uint64),
        "4" call: Vec<u32> = (uint32, repeated),
        "5" location: Vec<u32> = (uint32, repeated),
        "6" gap_ns: Vec<u64> = (uint64, repeated),
        "7" duration_ns: Vec<u64> = (uint64, repeated),
        "8" outcome: Vec<i32> = (int32, repeated),
        "9" communicator: Vec<u32> = (uint32, repeated),
        "10" send_peer: Vec<i32> = (sint32, repeated),
        "11" send_tag: Vec<i32> = (sint32, repeated),
        "12" send_bytes: Vec<i64> = (sint64, repeated),
        "13" receive_peer: Vec<i32> = (sint32, repeated),
        "14" receive_tag: Vec<i32> = (sint32, repeated),
        "15" receive_bytes: Vec<i64> = (sint64, repeated),
        "16" new_communicator: Vec<u32> = (uint32, repeated),
        "17" requests: Vec<u32> = (uint32, repeated),
        "18" request_delta: Vec<i64> = (sint64, repeated),
        "19" request_change: Vec<i32> = (int32, repeated),
        "20" request_peer: Vec<i32> = (sint32, repeated),
        "21" request_tag: Vec<i32> = (sint32, repeated),
        "22" request_bytes: Vec<i64> = (sint64, repeated),
    }
    Timeline {
        "1" process: u32 = (uint32),
        "2" tid: u32 = (uint32),
        "3" sample_gap_ns: Vec<u64> = (uint64, repeated),
        "4" sample_frame: Vec<u32> = (uint32, repeated),
    }
    Progress {
        "1" time_ns: u64 = (uint64),
        "4" finished: bool = (bool),
    }
}

/// The fields of `Record`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Header = 1,
    Process = 2,
    Object = 4,
    Location = 5,
    Source = 6,
    Frame = 7,
    Interval = 8,
    Communicator = 12,
    Calls = 13,
    Progress = 15,
    Clock = 21,
    Timeline = 30,
}

pub struct Recording(pub mcap::Writer<BufWriter<File>>);

impl Recording {
    pub fn create(path: &Path) -> mcap::McapResult<Self> {
        let mut mcap = mcap::WriteOptions::new()
            .profile("kpx")
            .compression(Some(mcap::Compression::Zstd))
            .compression_level(1)
            .emit_summary_records(false)
            .emit_summary_offsets(false)
            .emit_message_indexes(false)
            .create(BufWriter::new(File::create(path)?))?;
        for (id, topic) in [(1, "summary"), (2, "events")] {
            mcap.add_channel_with_id(id, 0, topic, "protobuf", &BTreeMap::new())?;
        }
        Ok(Self(mcap))
    }

    pub fn put(&mut self, kind: Kind, content: &impl Message) {
        let mut record = Vec::new();
        prost::encoding::message::encode(kind as u32, content, &mut record);
        let header = mcap::records::MessageHeader {
            channel_id: 1 + u16::from([Kind::Calls, Kind::Timeline].contains(&kind)),
            sequence: 0,
            log_time: 0,
            publish_time: 0,
        };
        (self.0.write_to_known_channel(&header, &record)).expect("write a record");
    }
}

#[derive(Clone, Default)]
struct Rank {
    clock_ns: u64,
    calls: Calls,
    last_request: i64,
    /// The latest request in `calls`.
    last_listed: i64,
}

impl Rank {
    /// A call is its place in `NAMES`, from 1. `peer` and `tag` are its message's.
    fn call(&mut self, call: u32, [start_ns, end_ns]: [u64; 2], (peer, tag): (i32, i32)) {
        let calls = &mut self.calls;
        if calls.call.is_empty() {
            (calls.start_ns, self.last_listed) = (self.clock_ns, 0);
        }
        calls.call.push(call);
        calls.location.push(0);
        calls.gap_ns.push(start_ns - self.clock_ns);
        calls.duration_ns.push(end_ns - start_ns);
        calls.outcome.push(0);
        calls.communicator.push((call != 3).into());
        calls.new_communicator.push(0);
        let side = |is_used| match (is_used, call) {
            (true, _) => (peer, tag, MESSAGE_BYTES),
            (false, 4) => (-2, -1, 8),
            (false, _) => (-2, -1, 0),
        };
        let (receive, send) = (side(call == 1), side(call == 2));
        calls.send_peer.push(send.0);
        calls.send_tag.push(send.1);
        calls.send_bytes.push(send.2);
        calls.receive_peer.push(receive.0);
        calls.receive_tag.push(receive.1);
        calls.receive_bytes.push(receive.2);
        self.last_request += i64::from(call <= 2);
        let count = [1, 1, 4, 0][call as usize - 1];
        calls.requests.push(count as u32);
        for request in self.last_request + 1 - count..=self.last_request {
            calls.request_delta.push(request - self.last_listed);
            calls
                .request_change
                .push(if call == 3 { COMPLETED } else { POSTED });
            calls.request_peer.push(-3);
            calls.request_tag.push(-1);
            calls.request_bytes.push(-1);
            self.last_listed = request;
        }
        self.clock_ns = end_ns;
    }

    fn cut(&mut self, process: u32, [from_ns, to_ns]: [u64; 2], recording: &mut Recording) {
        let (tid, calls) = (process, std::mem::take(&mut self.calls));
        let mut sites: Vec<SiteInterval> = vec![SiteInterval::default(); NAMES.len()];
        for (&call, duration_ns) in calls.call.iter().zip(&calls.duration_ns) {
            let site = &mut sites[call as usize - 1];
            (site.call, site.count, site.time_ns) =
                (call, site.count + 1, site.time_ns + duration_ns);
        }
        sites.retain(|site| site.count > 0);
        let running_inside_ns = calls.duration_ns.iter().sum();
        let samples = ((to_ns - from_ns) / SAMPLE_PERIOD_NS) as usize;
        let timeline = Timeline {
            process,
            tid,
            sample_gap_ns: [vec![from_ns], vec![SAMPLE_PERIOD_NS; samples]].concat(),
            sample_frame: (0..=samples as u32).map(|sample| 1 + sample % 7).collect(),
        };
        let interval = Interval {
            process,
            from_ns,
            to_ns,
            threads: vec![ThreadInterval {
                tid,
                running_outside_ns: (to_ns - from_ns).saturating_sub(running_inside_ns),
                running_inside_ns,
            }],
            sites,
        };
        let calls = Calls {
            process,
            tid,
            ..calls
        };
        recording.put(Kind::Calls, &calls);
        recording.put(Kind::Timeline, &timeline);
        recording.put(Kind::Interval, &interval);
    }
}

/// Returns the number of calls.
fn step(ranks: &mut [Rank], reduces: bool, random: &mut impl FnMut() -> u64) -> usize {
    let size = ranks.len();
    let neighbours = |rank: usize| [(rank + size - 1) % size, (rank + 1) % size];
    let mut sent_ns = Vec::new();
    for (index, rank) in ranks.iter_mut().enumerate() {
        let [left, right] = neighbours(index).map(|rank| rank as i32);
        let mut start_ns = rank.clock_ns + STEP_NS + random() % (STEP_NS / 10);
        for (call, message) in [
            (1, (left, 0)),
            (1, (right, 1)),
            (2, (right, 0)),
            (2, (left, 1)),
        ] {
            rank.call(call, [start_ns, start_ns + CALL_NS], message);
            start_ns += 2 * CALL_NS;
        }
        sent_ns.push(rank.clock_ns);
    }
    for (index, rank) in ranks.iter_mut().enumerate() {
        let start_ns = rank.clock_ns + CALL_NS;
        let ready_ns = neighbours(index)
            .iter()
            .fold(start_ns, |it, &peer| it.max(sent_ns[peer]));
        rank.call(3, [start_ns, ready_ns + CALL_NS], (0, 0));
    }
    let last_ns = ranks.iter().map(|rank| rank.clock_ns).max().unwrap_or(0);
    for rank in ranks.iter_mut().filter(|_| reduces) {
        rank.call(4, [rank.clock_ns + CALL_NS, last_ns + 5 * CALL_NS], (0, 0));
    }
    size * (5 + usize::from(reduces))
}

/// Writes about so many calls, to a file a host, and returns how many.
pub fn write(paths: &[impl AsRef<Path>], size: u32, calls: usize) -> usize {
    let create = |(host, path)| {
        let mut recording = Recording::create(AsRef::as_ref(path)).expect("create the recording");
        let header = Header {
            format: 1,
            host: Some(Host {
                name: format!("n{host:02}"),
            }),
            start_ns: START_NS,
            call_names: NAMES.map(str::to_owned).to_vec(),
            sample_period_ns: SAMPLE_PERIOD_NS,
            run: 1,
        };
        recording.put(Kind::Header, &header);
        recording.put(
            Kind::Clock,
            &Clock {
                asked_ns: START_NS,
                answered_ns: START_NS,
                reference_ns: START_NS,
            },
        );
        recording
    };
    let mut recordings = Vec::from_iter(paths.iter().enumerate().map(create));
    let host_of = |process: u32| (process - 1) as usize * paths.len() / size as usize;
    for id in 1..=size {
        let process = Process {
            id,
            pid: id,
            world_rank: Some(id - 1),
            mpi: "generated".to_owned(),
        };
        let world = Communicator {
            process: id,
            id: 1,
            rank: Some(id - 1),
            size: Some(size),
            remote_size: Some(0),
            world: true,
        };
        recordings[host_of(id)].put(Kind::Process, &process);
        recordings[host_of(id)].put(Kind::Communicator, &world);
    }
    let rank = Rank {
        clock_ns: START_NS,
        ..Rank::default()
    };
    let mut ranks = vec![rank; size as usize];
    let mut state = 1_u64;
    let mut random = || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        state >> 33
    };
    let (mut written, mut from_ns) = (0, START_NS);
    while written < calls {
        for number in 1..=STEPS_PER_REDUCTION {
            written += step(&mut ranks, number == STEPS_PER_REDUCTION, &mut random);
        }
        // After a reduction no call is under way.
        let (time_ns, finished) = (ranks[0].clock_ns + 1, written >= calls);
        if finished || time_ns - from_ns >= SECOND_NS - STEP_NS * STEPS_PER_REDUCTION / 2 {
            for (process, rank) in (1..).zip(&mut ranks) {
                rank.cut(
                    process,
                    [from_ns, time_ns],
                    &mut recordings[host_of(process)],
                );
            }
            recordings
                .iter_mut()
                .for_each(|it| it.put(Kind::Progress, &Progress { time_ns, finished }));
            from_ns = time_ns;
        }
    }
    for mut recording in recordings {
        recording.0.finish().expect("finish the recording");
    }
    written
}
