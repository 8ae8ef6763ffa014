//! A Perfetto trace: calls as slices with their waits inside, and messages as flows between them.

use std::io::Write;

use anyhow::Result;
use kpx_analysis::events::{CallEvent, Event, EventIndex};
use kpx_records::wording::{self, plain};
use prost::Message;
use rustc_hash::FxHashMap;

use self::schema::event::Kind;
use super::EventWriter;

mod schema {
    include!(concat!(env!("OUT_DIR"), "/perfetto.rs"));
}

const STARTS_SEQUENCE: u32 = 1;
const USES_INTERNED: u32 = 2;
const PATH_TRACK: u64 = 1;
const UNSEEN_TRACK: u64 = 2;

/// The tracks that each thread has.
#[derive(Clone, Copy)]
enum TrackKind {
    Process,
    Calls,
    OffCpu,
    Samples,
}

fn uuid(track: u32, layer: TrackKind) -> u64 {
    (u64::from(track) + 1) << 2 | layer as u64
}

pub struct PerfettoWriter<'a, W> {
    event_index: &'a EventIndex<'a>,
    target: W,
    buffer: Vec<u8>,
    /// What the next packet defines.
    interned: Option<schema::Interned>,
    names: FxHashMap<String, u64>,
    /// By location, and by frame.
    sources: FxHashMap<u32, u64>,
    sampled: FxHashMap<u32, u64>,
}

impl<'a, W: Write> PerfettoWriter<'a, W> {
    pub fn new(event_index: &'a EventIndex<'a>, target: W) -> Result<Self> {
        let mut writer = Self {
            event_index,
            target,
            buffer: Vec::new(),
            interned: None,
            names: FxHashMap::default(),
            sources: FxHashMap::default(),
            sampled: FxHashMap::default(),
        };
        writer.put(schema::Packet {
            sequence_flags: Some(STARTS_SEQUENCE),
            ..Default::default()
        })?;
        for track in describe_tracks(event_index) {
            writer.put(schema::Packet {
                track: Some(track),
                ..Default::default()
            })?;
        }
        for piece in &event_index.path {
            let rank = event_index.tracks[piece.thread as usize].rank;
            let event = writer.named(PATH_TRACK, &format!("rank {rank}"));
            writer.slice(event, [piece.from_ns, piece.to_ns])?;
        }
        for span in &event_index.unseen_ns {
            let event = writer.named(UNSEEN_TRACK, "some calls are missing");
            writer.slice(event, [span.start, span.end])?;
        }
        Ok(writer)
    }

    fn put(&mut self, packet: schema::Packet) -> Result<()> {
        let packet = vec![schema::Packet {
            sequence: Some(1),
            ..packet
        }];
        self.buffer.clear();
        schema::Trace { packet }.encode(&mut self.buffer)?;
        Ok(self.target.write_all(&self.buffer)?)
    }

    fn put_event(&mut self, kind: Kind, time_ns: u64, mut event: schema::Event) -> Result<()> {
        event.set_kind(kind);
        let interned = self.interned.take();
        self.put(schema::Packet {
            timestamp: Some(time_ns.saturating_sub(self.event_index.start_ns)),
            event: Some(event),
            interned,
            sequence_flags: Some(USES_INTERNED),
            ..Default::default()
        })
    }

    fn slice(&mut self, event: schema::Event, [from_ns, to_ns]: [u64; 2]) -> Result<()> {
        let end = on(event.track());
        self.put_event(Kind::Begin, from_ns, event)?;
        self.put_event(Kind::End, to_ns, end)
    }

    fn name(&mut self, text: &str) -> u64 {
        if let Some(&id) = self.names.get(text) {
            return id;
        }
        let id = self.names.len() as u64 + 1;
        self.names.insert(text.to_owned(), id);
        (self.interned.get_or_insert_default().names).push(schema::Name {
            id: Some(id),
            text: Some(plain(text)),
        });
        id
    }

    fn named(&mut self, track: u64, text: &str) -> schema::Event {
        schema::Event {
            name: Some(self.name(text)),
            ..on(track)
        }
    }

    fn source(&mut self, location: u32) -> u64 {
        let id = self.sources.len() as u64 + 1;
        *self.sources.entry(location).or_insert_with(|| {
            let site = self.event_index.catalog.site(location);
            (self.interned.get_or_insert_default().sources).push(schema::Source {
                id: Some(id),
                file: site.file.or(site.object).as_deref().map(plain),
                function: site.function.as_deref().map(plain),
                line: site.line,
            });
            id
        })
    }

    fn write_call(&mut self, call: &CallEvent) -> Result<()> {
        let (event_index, row, track) = (
            self.event_index,
            call.row,
            uuid(call.track, TrackKind::Calls),
        );
        let flows = |ids: &[u32]| ids.iter().map(|&id| u64::from(id) + 1).collect();
        let begin = schema::Event {
            source: Some(self.source(row.location)),
            flows: flows(call.sent),

            annotations: Vec::from_iter(
                (row.send.bytes > 0).then(|| annotation("bytes sent", row.send.bytes)),
            ),
            ..self.named(track, event_index.catalog.call_name(row.call))
        };
        self.put_event(Kind::Begin, row.start_ns, begin)?;
        for wait in call.waits {
            let peer = event_index.tracks[wait.peer as usize].rank;
            let event = schema::Event {
                annotations: vec![annotation("waited for rank", peer.into())],
                ..self.named(track, wait.kind.name())
            };
            self.slice(event, [wait.from_ns, wait.to_ns])?;
        }
        // Perfetto drops the end of a flow that has yet to start, as a late sender's has at the call's begin.
        if !call.received.is_empty() {
            let arrival = schema::Event {
                ending_flows: flows(call.received),
                ..self.named(track, "received")
            };
            self.put_event(Kind::Instant, row.end_ns, arrival)?;
        }
        self.put_event(Kind::End, row.end_ns, on(track))
    }
}

impl<W: Write> EventWriter for PerfettoWriter<'_, W> {
    fn write(&mut self, event: Event) -> Result<()> {
        let times_ns = event.times_ns();
        match event {
            Event::Call(call) => self.write_call(&call),
            Event::Absence(track, absence) => {
                let event = self.named(uuid(track, TrackKind::OffCpu), &wording::absence(absence));
                self.slice(event, times_ns)
            }
            // The call says more.
            Event::Sample {
                is_in_call: true, ..
            } => Ok(()),
            Event::Sample { track, frame, .. } => {
                let name = self.sampled.get(&frame).copied().unwrap_or_else(|| {
                    let site = self.event_index.catalog.own_site(frame);
                    self.name(site.function.as_deref().unwrap_or("unknown"))
                });
                self.sampled.insert(frame, name);
                let event = schema::Event {
                    name: Some(name),
                    ..on(uuid(track, TrackKind::Samples))
                };
                self.put_event(Kind::Instant, times_ns[0], event)
            }
        }
    }

    fn finish(mut self) -> Result<()> {
        Ok(self.target.flush()?)
    }
}

fn on(track: u64) -> schema::Event {
    schema::Event {
        track: Some(track),
        ..Default::default()
    }
}

fn annotation(name: &str, value: i64) -> schema::Annotation {
    schema::Annotation {
        name: Some(name.to_owned()),
        value: Some(value),
    }
}

/// Hosts repeat each other's pids, so processes and threads get numbers of their own.
fn describe_tracks(event_index: &EventIndex) -> Vec<schema::Track> {
    let bare = |uuid, name: Option<&str>, parent| schema::Track {
        uuid: Some(uuid),
        name: name.map(str::to_owned),
        parent,
        ..Default::default()
    };
    let mut described = vec![
        bare(PATH_TRACK, Some("critical path"), None),
        bare(UNSEEN_TRACK, Some("coverage"), None),
    ];
    let mut pid = 0;
    for (index, track) in (0..).zip(&event_index.tracks) {
        if track.is_main {
            pid = index as i32 + 1;
            let name = format!("rank {}: {} on {}", track.rank, track.program, track.host);
            described.push(schema::Track {
                process: Some(schema::Process {
                    pid: Some(pid),
                    name: Some(plain(&name)),
                }),
                ..bare(uuid(index, TrackKind::Process), None, None)
            });
        }
        let calls = uuid(index, TrackKind::Calls);
        described.push(schema::Track {
            thread: Some(schema::Thread {
                pid: Some(pid),
                tid: Some(i64::from(index) + 1),
                name: Some(format!("{} (tid {})", plain(&track.name), track.tid)),
            }),
            ..bare(calls, None, None)
        });
        for (layer, name) in [
            (TrackKind::OffCpu, "off the CPU"),
            (TrackKind::Samples, "samples"),
        ] {
            described.push(bare(uuid(index, layer), Some(name), Some(calls)));
        }
    }
    described
}
