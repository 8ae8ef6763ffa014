//! The single events of a run, each call with its messages and waits.
//!
//! It takes two passes over the records. The first is the analysis, whose event log has the matches,
//! and which ends with all the names. The second hands out the events.

use std::ops::Range;
use std::sync::Arc;

use kpx_records::{Absence, Calls, Content, Timeline};
use rustc_hash::FxHashMap;

use crate::catalog::Catalog;
use crate::fold::AnalysisState;
use crate::probe_coverage;
use crate::ranks::{RankTotals, ranks};
use crate::waits::call_cursor::{self, CallCursor, CallRow, LATEST_NS, RequestRow};
use crate::waits::communicator::ResolvedCommunicator;
use crate::waits::event_log::{EventLog, Message, PathPiece, Wait};
use crate::window::Window;

/// A thread of a rank that calls MPI.
pub struct Track {
    pub rank: u32,
    /// The rank's place in the report.
    pub place: usize,
    pub host: String,
    pub program: String,
    pub tid: u32,
    pub name: String,
    pub is_main: bool,
    pub sample_period_s: f64,
}

/// Threads are places among the tracks, here and in the event log's items.
pub enum Event<'a> {
    Call(CallEvent<'a>),
    Absence(u32, &'a Absence),
    Sample {
        track: u32,
        time_ns: u64,
        frame: u32,
        is_in_call: bool,
    },
}

pub struct Group {
    /// As a message's `communicator`.
    pub number: u32,
    /// Of its ranks, in the report.
    pub places: Vec<u32>,
}

pub struct CallEvent<'a> {
    pub track: u32,
    pub row: CallRow,
    /// Its communicator, window or file, if all the members are known.
    pub group: Option<&'a Group>,
    /// Places among the messages.
    pub sent: &'a [u32],
    pub received: &'a [u32],
    /// Those whose receives it posts, for it or a later call to complete.
    pub posted: &'a [u32],
    pub requests: &'a [RequestRow],
    /// A wait that spans several polls is cut to each.
    pub waits: &'a [Wait],
}

/// A track's part of the event log that no call has claimed yet, the latest first.
#[derive(Default)]
struct UnclaimedEvents {
    cursor: CallCursor,
    sent: Vec<u32>,
    received: Vec<u32>,
    posted: Vec<u32>,
    waits: Vec<Wait>,
}

/// What the first pass found.
pub struct EventIndex<'a> {
    pub catalog: &'a Catalog,
    pub window_ns: Range<u64>,
    /// The recording's start: on its own clock, and since the Unix epoch.
    pub start_ns: u64,
    pub start_unix_ns: u64,
    /// Messages, waits and the path are known for this span.
    pub span_ns: Range<u64>,
    pub tracks: Vec<Track>,
    pub messages: Vec<Message>,
    pub path: Vec<PathPiece>,
    /// When some calls were not probed or not kept.
    pub unseen_ns: Vec<Range<u64>>,
}

pub struct EventReader {
    /// By process id and tid.
    tracks: FxHashMap<(u32, u32), u32>,
    unclaimed: Vec<UnclaimedEvents>,
    /// By process id and its id for the communicator.
    groups: FxHashMap<(u32, u32), Arc<Group>>,
}

/// Has the messages and waits of a span kept, and of no more than its first `most` or so.
pub fn keep_events(analysis: &mut AnalysisState, span_ns: Range<u64>, most: usize) {
    analysis.waits.open_event_log(EventLog::new(span_ns, most));
}

pub fn window_ns(analysis: &AnalysisState) -> Range<u64> {
    let window = ranks(analysis).1;
    window.from_ns..window.to_ns
}

pub fn take_event_log(analysis: &mut AnalysisState) -> EventLog {
    (analysis.waits.close_event_log(&mut analysis.observers))
        .unwrap_or_else(|| EventLog::new(0..0, 0))
}

pub fn events(analysis: &AnalysisState, mut event_log: EventLog) -> (EventIndex<'_>, EventReader) {
    let (totals, window) = ranks(analysis);
    let mut threads = FxHashMap::<u32, Vec<u32>>::default();
    for &(process, tid) in &event_log.threads {
        threads.entry(process).or_default().push(tid);
    }
    let (mut tracks, mut numbers) = (Vec::new(), FxHashMap::default());
    for (place, rank) in totals.iter().enumerate() {
        let process = &rank.process.record;
        let mut tids = vec![(process.id, process.pid)];
        for id in rank.processes.iter().map(|it| it.record.id) {
            tids.extend(
                threads
                    .remove(&id)
                    .into_iter()
                    .flatten()
                    .map(|tid| (id, tid)),
            );
        }
        tids.sort_by_key(|&(id, tid)| ((id, tid) != (process.id, process.pid), tid, id));
        tids.dedup();
        for (id, tid) in tids {
            numbers.insert((id, tid), tracks.len() as u32);
            tracks.push(Track {
                rank: rank.number,
                place,
                host: rank.host.name().to_owned(),
                program: process.name.clone(),
                tid: rank.kernel_tid(tid),
                name: rank.thread_name(tid),
                is_main: tid == process.pid,
                sample_period_s: rank.host.sample_period_s(),
            });
        }
    }
    let unclaimed = share_out(&mut event_log, &numbers);
    let event_index = EventIndex {
        catalog: &analysis.catalog,
        window_ns: window.from_ns..window.to_ns,
        start_ns: analysis.header.start_ns,
        start_unix_ns: analysis.header.start_unix_ns,
        span_ns: event_log.span,
        tracks,
        messages: event_log.messages,
        path: event_log.path,
        unseen_ns: unseen_ns(analysis, window),
    };
    let events = EventReader {
        tracks: numbers,
        unclaimed,
        groups: groups(analysis, &totals),
    };
    (event_index, events)
}

fn groups(analysis: &AnalysisState, ranks: &[RankTotals]) -> FxHashMap<(u32, u32), Arc<Group>> {
    let (processes, mut by_identity) = (&analysis.waits.processes, FxHashMap::default());
    let places = FxHashMap::from_iter(ranks.iter().map(|it| it.process.record.id).zip(0..));
    let kept = analysis.waits.matcher.communicators.kept.iter().flatten();
    let group = |(&(index, id), resolved): (&(u32, u32), &ResolvedCommunicator)| {
        let (process, identity) = (&processes.list[index as usize], resolved.identity?);
        let place = |rank| {
            let member = processes
                .directory
                .find(process.job, resolved.world_rank(rank)?)?;
            places.get(&processes.list[member as usize].id).copied()
        };
        let group = by_identity.entry(identity).or_insert_with(|| {
            let places: Vec<u32> = (0..resolved.size as i32)
                .map(place)
                .collect::<Option<_>>()?;
            let number = if resolved.is_world && places.len() == ranks.len() {
                0
            } else {
                identity.number()
            };
            (resolved.remote_size == 0).then(|| Arc::new(Group { number, places }))
        });
        Some(((process.id, id), group.clone()?))
    };
    kept.filter_map(group).collect()
}

fn unseen_ns(analysis: &AnalysisState, window: Window) -> Vec<Range<u64>> {
    let kpx_records::Progress {
        calls_until_ns,
        call_gap,
        ..
    } = analysis.progress;
    let kept_ns = calls_until_ns
        .filter(|_| call_gap.is_none())
        .unwrap_or(u64::MAX);
    let kept = Window {
        to_ns: kept_ns.clamp(window.from_ns, window.to_ns),
        ..window
    };
    let seen =
        probe_coverage::probed_spans(&analysis.coverage, kept, |it| !it.shed_calls.is_empty());
    let at_ns = |time_s: f64| window.from_ns.saturating_add((time_s * 1e9).round() as u64);
    let dropped = &analysis.waits.coverage.dropped;
    let seen: Vec<(u64, u64)> = (seen.iter())
        .flat_map(|it| dropped.seen(at_ns(it.from_s), at_ns(it.to_s)))
        .collect();
    let (starts, ends) = (seen.iter().map(|it| it.1), seen.iter().map(|it| it.0));
    let gaps = (std::iter::once(window.from_ns).chain(starts)).zip(ends.chain([window.to_ns]));
    (gaps.map(|(from, to)| from..to))
        .filter(|gap| !gap.is_empty())
        .collect()
}

/// Numbers the event log's threads as tracks, and drops what has an end outside them or the span.
fn share_out(
    event_log: &mut EventLog,
    numbers: &FxHashMap<(u32, u32), u32>,
) -> Vec<UnclaimedEvents> {
    let (threads, span) = (&event_log.threads, &event_log.span);
    let renumber = |thread: &mut u32| {
        let track = numbers.get(&threads[*thread as usize]);
        track.inspect(|&&track| *thread = track).is_some()
    };
    event_log.messages.retain_mut(|it| {
        span.contains(&it.sent_ns)
            && span.contains(&it.received_ns)
            && renumber(&mut it.sender)
            && renumber(&mut it.receiver)
    });
    (event_log.waits).retain_mut(|it| renumber(&mut it.thread) && renumber(&mut it.peer));
    event_log.path.retain_mut(|it| renumber(&mut it.thread));
    event_log.path.sort_unstable_by_key(|it| it.from_ns);
    event_log.messages.sort_unstable_by_key(|it| it.sent_ns);
    event_log.waits.sort_unstable_by_key(|it| it.from_ns);

    let mut unclaimed: Vec<UnclaimedEvents> =
        numbers.iter().map(|_| UnclaimedEvents::default()).collect();
    for (id, message) in event_log.messages.iter().enumerate().rev() {
        unclaimed[message.sender as usize].sent.push(id as u32);
        unclaimed[message.receiver as usize]
            .received
            .push(id as u32);
    }
    for track in &mut unclaimed {
        let received_ns =
            |&id: &u32| std::cmp::Reverse(event_log.messages[id as usize].received_ns);
        track.received.sort_by_key(received_ns);
        let posted_ns = |&id: &u32| event_log.messages[id as usize].posted_ns;
        track.posted = Vec::from_iter(
            track
                .received
                .iter()
                .copied()
                .filter(|it| posted_ns(it).is_some()),
        );
        track
            .posted
            .sort_by_key(|it| std::cmp::Reverse(posted_ns(it)));
    }
    for wait in std::mem::take(&mut event_log.waits).into_iter().rev() {
        unclaimed[wait.thread as usize].waits.push(wait);
    }
    unclaimed
}

impl EventReader {
    /// Hands out the events of a record, whether or not they lie in the index's span.
    pub fn take(&mut self, record: Content, event_index: &EventIndex, put: &mut impl FnMut(Event)) {
        match record {
            Content::Calls(calls) => self.take_calls(calls, &event_index.messages, put),
            Content::Timeline(timeline) => self.take_timeline(&timeline, put),
            _ => {}
        }
    }

    fn take_calls(&mut self, calls: Calls, messages: &[Message], put: &mut impl FnMut(Event)) {
        let track = self.tracks.get(&(calls.process, calls.tid));
        let Some(&track) = track.filter(|_| call_cursor::is_well_formed(&calls)) else {
            return;
        };
        let unclaimed = &mut self.unclaimed[track as usize];
        let process = calls.process;
        unclaimed.cursor.push(calls);
        let (mut changes, mut waits) = (Vec::new(), Vec::new());
        let (mut sent, mut received, mut posted) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(row) = unclaimed.cursor.next_before(u64::MAX, &mut changes) {
            let claim = |from: &mut Vec<u32>, to: &mut Vec<u32>, due: &dyn Fn(&Message) -> bool| {
                to.clear();
                to.extend(std::iter::from_fn(|| {
                    from.pop_if(|id| due(&messages[*id as usize]))
                }));
            };
            claim(&mut unclaimed.sent, &mut sent, &|it| {
                it.sent_ns <= row.start_ns
            });
            claim(&mut unclaimed.posted, &mut posted, &|it| {
                it.posted_ns <= Some(row.start_ns)
            });
            claim(&mut unclaimed.received, &mut received, &|it| {
                it.received_ns <= row.end_ns
            });
            while unclaimed
                .waits
                .pop_if(|it| it.to_ns <= row.start_ns)
                .is_some()
            {}
            let overlapping = unclaimed.waits.iter().rev();
            waits.clear();
            waits.extend(
                (overlapping.take_while(|it| it.from_ns < row.end_ns)).map(|it| Wait {
                    from_ns: it.from_ns.max(row.start_ns),
                    to_ns: it.to_ns.min(row.end_ns),
                    ..*it
                }),
            );
            put(Event::Call(CallEvent {
                track,
                row,
                group: self
                    .groups
                    .get(&(process, row.communicator))
                    .map(|it| &**it),
                sent: &sent,
                received: &received,
                posted: &posted,
                requests: &changes,
                waits: &waits,
            }));
        }
    }

    fn take_timeline(&self, timeline: &Timeline, put: &mut impl FnMut(Event)) {
        let Some(&track) = self.tracks.get(&(timeline.process, timeline.tid)) else {
            return;
        };
        let mut time_ns: u64 = 0;
        for (&gap_ns, &frame) in timeline.sample_gap_ns.iter().zip(&timeline.sample_frame) {
            time_ns = time_ns.saturating_add(gap_ns).min(LATEST_NS);
            put(Event::Sample {
                track,
                time_ns,
                frame,
                is_in_call: false,
            });
        }
        for it in &timeline.call_samples {
            put(Event::Sample {
                track,
                time_ns: it.time_ns.min(LATEST_NS),
                frame: it.frame,
                is_in_call: true,
            });
        }
        for absence in &timeline.absences {
            put(Event::Absence(track, absence));
        }
    }
}

impl Event<'_> {
    pub fn times_ns(&self) -> [u64; 2] {
        match self {
            Self::Call(call) => [call.row.start_ns, call.row.end_ns],
            Self::Absence(_, it) => {
                [it.from_ns, it.from_ns.saturating_add(it.duration_ns)].map(|it| it.min(LATEST_NS))
            }
            Self::Sample { time_ns, .. } => [*time_ns; 2],
        }
    }

    pub fn overlaps(&self, span_ns: &Range<u64>) -> bool {
        let [from_ns, to_ns] = self.times_ns();
        from_ns < span_ns.end && to_ns >= span_ns.start
    }
}
