//! What a timeline shows of a run of any size: the share of MPI in each slice of the whole window,
//! and the single events of as long a span as there is room for.

use std::ops::Range;

use kpx_records::{Absence, Outcome};

use crate::events::{Event, EventIndex};
use crate::waits::event_log::{Wait, keep};

/// Of each kind, the events that are kept at least. Up to twice as many are.
pub const MOST_EVENTS: usize = 120_000;
pub(crate) const SLICES: usize = 1024;
const MOST_THINNED: usize = 100_000;
const MOST_ROWS: usize = 1024;

pub struct TimelineCall {
    pub track: u32,
    pub times_ns: [u64; 2],
    pub call: u32,
    pub location: u32,
    /// To whom it sends, and from whom it receives, as ranks in the report.
    pub peers: [Option<u32>; 2],
    /// Sent and received; negative if unknown.
    pub bytes: [i64; 2],
    /// Without one, what it receives is as posted.
    pub has_status: bool,
}

#[derive(Clone, Copy)]
pub struct TimelineSample {
    pub track: u32,
    pub time_ns: u64,
    pub frame: u32,
    /// Among its track's.
    number: u32,
}

pub struct Timeline {
    window_ns: Range<u64>,
    /// The events are complete in this span.
    pub span_ns: Range<u64>,
    /// By track: the time in calls in each slice; empty for a track that gets no row.
    pub busy_ns: Vec<Vec<f32>>,
    pub calls: Vec<TimelineCall>,
    pub waits: Vec<Wait>,
    pub absences: Vec<(u32, Absence)>,
    /// All samples of a span.
    samples: (Vec<TimelineSample>, Range<u64>),
    /// Every `stride`th of each track, over the whole window.
    thinned: Vec<TimelineSample>,
    stride: u32,
    /// By track.
    samples_seen: Vec<u32>,
    /// By their places in the report.
    ranks: Vec<u32>,
}

impl Timeline {
    pub fn new(event_index: &EventIndex) -> Self {
        let (window, span) = (&event_index.window_ns, &event_index.span_ns);
        let is_crowded = event_index.tracks.len() > MOST_ROWS;
        let ranks = event_index.tracks.iter().filter(|it| it.is_main).count();
        let stride = ranks.div_ceil(MOST_ROWS).max(1);
        let busy_ns = event_index.tracks.iter().map(|it| {
            let has_row = !is_crowded || it.is_main && it.place % stride == 0;
            vec![0.0; if has_row { SLICES } else { 0 }]
        });
        let span_ns = span.start.max(window.start)..span.end.min(window.end);
        let mut ranks = Vec::from_iter(event_index.tracks.iter().map(|it| (it.place, it.rank)));
        ranks.dedup();
        Self {
            window_ns: window.clone(),
            span_ns: span_ns.clone(),
            busy_ns: busy_ns.collect(),
            calls: Vec::new(),
            waits: Vec::new(),
            absences: Vec::new(),
            samples: (Vec::new(), span_ns),
            thinned: Vec::new(),
            stride: 1,
            samples_seen: vec![0; event_index.tracks.len()],
            ranks: ranks.into_iter().map(|it| it.1).collect(),
        }
    }

    pub fn slice_ns(&self) -> f64 {
        (self.window_ns.end - self.window_ns.start).max(1) as f64 / SLICES as f64
    }

    /// Each with the number of samples that it stands for.
    pub fn samples(&self) -> impl Iterator<Item = (&TimelineSample, u32)> {
        let (all, span) = &self.samples;
        let inside = all.iter().filter(|it| span.contains(&it.time_ns));
        let outside = self.thinned.iter().filter(|it| !span.contains(&it.time_ns));
        (inside.map(|it| (it, 1))).chain(outside.map(|it| (it, self.stride)))
    }

    pub(crate) fn has_row(&self, track: u32) -> bool {
        !self.busy_ns[track as usize].is_empty()
    }

    pub fn take(&mut self, event: Event) {
        let (times_ns, is_wanted) = (event.times_ns(), event.overlaps(&self.span_ns));
        match event {
            Event::Call(call) if self.has_row(call.track) => {
                self.add_busy(call.track, times_ns);
                let sides = [call.row.send, call.row.receive];
                let rank = |peer: i32| {
                    let place = call.group?.places.get(usize::try_from(peer).ok()?)?;
                    self.ranks.get(*place as usize).copied()
                };
                let kept = TimelineCall {
                    track: call.track,
                    times_ns,
                    call: call.row.call,
                    location: call.row.location,
                    peers: sides.map(|it| rank(it.peer)),
                    bytes: sides.map(|it| it.bytes),
                    has_status: call.row.outcome == Outcome::DoneWithStatus,
                };
                let span = &mut self.span_ns;
                keep(&mut self.calls, kept, |it| it.times_ns, span, MOST_EVENTS);
                for &wait in call.waits {
                    let times = |it: &Wait| [it.from_ns, it.to_ns];
                    keep(&mut self.waits, wait, times, span, MOST_EVENTS);
                }
            }
            Event::Absence(track, absence) if is_wanted && self.has_row(track) => {
                let times = |it: &(u32, Absence)| Event::Absence(it.0, &it.1).times_ns();
                let (kept, span) = ((track, absence.clone()), &mut self.span_ns);
                keep(&mut self.absences, kept, times, span, MOST_EVENTS);
            }
            Event::Sample {
                track,
                time_ns,
                frame,
                ..
            } if self.has_row(track) && self.window_ns.contains(&time_ns) => {
                self.add_sample(track, time_ns, frame)
            }
            _ => {}
        }
    }

    fn add_sample(&mut self, track: u32, time_ns: u64, frame: u32) {
        let number = self.samples_seen[track as usize];
        self.samples_seen[track as usize] = number.wrapping_add(1);
        let sample = TimelineSample {
            track,
            time_ns,
            frame,
            number,
        };
        let (all, span) = &mut self.samples;
        keep(all, sample, |it| [it.time_ns; 2], span, MOST_EVENTS);
        self.thinned
            .extend(number.is_multiple_of(self.stride).then_some(sample));
        if self.thinned.len() > MOST_THINNED {
            self.stride = self.stride.saturating_mul(2);
            self.thinned
                .retain(|it| it.number.is_multiple_of(self.stride));
        }
    }

    fn add_busy(&mut self, track: u32, times_ns: [u64; 2]) {
        let (window, slice_ns) = (&self.window_ns, self.slice_ns());
        let [from, to] =
            times_ns.map(|it| (it.clamp(window.start, window.end) - window.start) as f64);
        let slices = self.busy_ns[track as usize].iter_mut().enumerate();
        for (slice, busy_ns) in slices.skip((from / slice_ns) as usize) {
            let start = slice as f64 * slice_ns;
            if start >= to {
                break;
            }
            *busy_ns += (to.min(start + slice_ns) - from.max(start)) as f32;
        }
    }
}
