//! Adds records up as they stream past, in memory that does not grow with the run's length.
//!
//! The window is known only at the end, and its bounds are marks. So each process keeps one running
//! total for each span between its marks.

use std::collections::BTreeMap;

use super::calls::SiteTotals;
use super::catalog::Catalog;
use super::time::ThreadTotals;
use crate::recording::{self, Content, Counter, Coverage, Header, Interval, Progress, mark};

/// A real process makes five marks; a script may exec one program after another.
const MOST_SEGMENTS: usize = 64;

pub struct Segment {
    pub from_ns: u64,
    pub to_ns: u64,
    pub threads: BTreeMap<u32, ThreadTotals>,
}

#[derive(Default)]
pub struct ProcessTotals {
    pub record: recording::Process,
    pub thread_names: BTreeMap<u32, String>,
    pub segments: Vec<Segment>,
    segment_closed: bool,
    pub marks: BTreeMap<mark::Kind, u64>,
    /// By call and location.
    pub sites: BTreeMap<(u32, u32), SiteTotals>,
    pub hits: BTreeMap<u32, u64>,
    pub lost_events: u64,
}

impl ProcessTotals {
    fn add(&mut self, interval: Interval) {
        if self.segments.is_empty()
            || std::mem::take(&mut self.segment_closed) && self.segments.len() < MOST_SEGMENTS
        {
            self.segments.push(Segment {
                from_ns: interval.from_ns,
                to_ns: interval.from_ns,
                threads: BTreeMap::new(),
            });
        }
        let Some(segment) = self.segments.last_mut() else {
            return;
        };
        segment.to_ns = segment.to_ns.max(interval.to_ns);
        for thread in &interval.threads {
            segment
                .threads
                .entry(thread.tid)
                .or_default()
                .add_interval(thread);
        }
        for site in &interval.sites {
            self.sites
                .entry((site.call, site.location))
                .or_default()
                .add(&site.into());
        }
        for hits in interval.hits {
            let total = self.hits.entry(hits.counter).or_default();
            *total = total.saturating_add(hits.count);
        }
        self.lost_events = self.lost_events.saturating_add(interval.lost_events);
    }
}

#[derive(Default)]
pub struct Analysis {
    pub(super) header: Header,
    pub(super) catalog: Catalog,
    pub(super) processes: BTreeMap<u32, ProcessTotals>,
    pub(super) coverage: Vec<Coverage>,
    pub(super) counters: Vec<Counter>,
    pub(super) warnings: Vec<String>,
    pub(super) progress: Progress,
}

impl Analysis {
    pub fn take(&mut self, record: Content) {
        match record {
            Content::Header(header) => {
                self.catalog.call_names.clone_from(&header.call_names);
                self.header = header;
            }
            Content::Process(record) => {
                let process = self.process(record.id);
                process.record = record;
            }
            Content::Thread(thread) => drop(
                self.process(thread.process)
                    .thread_names
                    .insert(thread.tid, thread.name),
            ),
            Content::Object(object) => self.catalog.add_object(object),
            Content::Location(location) => self.catalog.add_location(location),
            Content::Source(source) => self.catalog.add_source(source),
            Content::Frame(frame) => self.catalog.add_frame(frame),
            Content::Interval(interval) => self.process(interval.process).add(interval),
            Content::Mark(mark) => {
                let process = self.process(mark.process);
                process.marks.entry(mark.kind()).or_insert(mark.time_ns);
                process.segment_closed = true;
            }
            Content::Coverage(coverage) => self.coverage.push(coverage),
            Content::Counter(counter) => self.counters.push(counter),
            Content::Warning(warning) => self.warnings.push(warning.text),
            Content::Progress(progress) => self.progress = progress,
            Content::Communicator(_) | Content::Calls(_) => {}
        }
    }

    fn process(&mut self, id: u32) -> &mut ProcessTotals {
        self.processes.entry(id).or_default()
    }
}
