//! Gives a process's threads their rows in the recording, of which there is a bounded number.
//!
//! A thread has a row of its own until `MOST_ENDED` have ended. From then on a new one takes the
//! first *shared* row that no other has, so that there are as many of those as threads run at once.
//! The threads and children that went unannounced are known only by their samples, which are dealt
//! among as few shared rows as have the time for them.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::atomic::{AtomicU32, Ordering};

use kpx_records::{Content, Samples, Thread, ThreadInterval};
use rustc_hash::FxHashSet;

use crate::collect::regions::Team;
use crate::collect::writer::RecordWriter;

const MOST_ENDED: u32 = 1000;
/// Above every tid.
const FIRST_MADE_UP: u32 = 1 << 22;
/// Samples of a shorter time do not tell how many threads ran at once.
const SHORTEST_SPAN_NS: u64 = 500_000_000;
/// Nor does so small an excess.
const SAMPLING_MARGIN: f64 = 1.15;

#[derive(Default)]
struct SharedRow {
    record: Thread,
    is_taken: bool,
    is_unwritten: bool,
    /// The lives of the threads that have left it in this interval.
    used_ns: u64,
}

/// What is known of the unannounced in one interval.
#[derive(Default)]
pub struct BriefTotals {
    pub ended: u64,
    /// By leaf frame and team.
    pub samples: BTreeMap<(u32, Team), u32>,
    /// The time that the samples stand for, and when the first and the last came.
    pub sampled_ns: u64,
    pub span_ns: Option<(u64, u64)>,
    /// No sample was taken, and that time is the kernel's own count.
    pub is_counted: bool,
    pub probes_ns: u64,
    pub sampling_ns: u64,
    pub scheduler_ns: u64,
}

impl BriefTotals {
    fn cost_ns(&self) -> u64 {
        self.probes_ns + self.sampling_ns + self.scheduler_ns
    }
}

#[derive(Default)]
pub struct ThreadRows {
    process: u32,
    /// The tids that name a row.
    own: FxHashSet<u32>,
    ended: u32,
    shared: Vec<SharedRow>,
    pub brief: BriefTotals,
    /// The most rows that the unannounced have needed.
    brief_rows: usize,
}

/// A rank has the threads of all its processes in one table, so no two of them get the same.
fn make_up_row() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(FIRST_MADE_UP);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl ThreadRows {
    pub fn new(process: u32) -> Self {
        Self {
            process,
            ..Self::default()
        }
    }

    /// Returns the row of a thread that starts. The main thread keeps its own through an exec.
    pub fn start(&mut self, tid: u32, is_main: bool) -> u32 {
        if is_main || self.ended < MOST_ENDED && self.own.insert(tid) {
            return tid;
        }
        if self.ended < MOST_ENDED {
            return make_up_row();
        }
        let place = self.free_rows(1)[0];
        let row = &mut self.shared[place];
        row.is_taken = true;
        row.record.summed += 1;
        row.record.tid
    }

    pub fn name(&mut self, row: u32, tid: u32, name: String, out: &mut RecordWriter) {
        let kernel_tid = (row != tid).then_some(tid);
        if let Some(shared) = self.shared_row(row) {
            (shared.record.name, shared.record.kernel_tid) = (name, kernel_tid);
            shared.is_unwritten = true;
        } else {
            out.put(Content::Thread(Thread {
                process: self.process,
                tid: row,
                name,
                kernel_tid,
                summed: 0,
            }));
        }
    }

    pub fn has_summed_brief(&self) -> bool {
        self.brief_rows > 0
    }

    /// `lived_ns` is its life within the interval.
    pub fn end(&mut self, row: u32, lived_ns: u64) {
        self.ended = self.ended.saturating_add(1);
        if let Some(shared) = self.shared_row(row) {
            shared.is_taken = false;
            shared.used_ns += lived_ns;
        }
    }

    /// The interval's costs, if they are only those of announced threads that were past their ends.
    pub fn take_stray_cost_ns(&mut self) -> u64 {
        match (self.brief.ended, self.brief.sampled_ns) {
            (0, 0) => take(&mut self.brief).cost_ns(),
            _ => 0,
        }
    }

    /// Ends the interval, and returns the time of the unannounced. A row that only they have had
    /// goes by the process's `pid` and `name`.
    pub fn close(
        &mut self,
        (from_ns, to_ns): (u64, u64),
        (pid, name): (u32, &str),
        out: &mut RecordWriter,
    ) -> Vec<ThreadInterval> {
        let intervals = self.deal(from_ns, to_ns);
        for row in &mut self.shared {
            row.used_ns = 0;
            if row.record.kernel_tid.is_none() {
                (row.record.kernel_tid, row.record.name) = (Some(pid), name.to_owned());
                row.is_unwritten = true;
            }
            if take(&mut row.is_unwritten) {
                out.put(Content::Thread(row.record.clone()));
            }
        }
        intervals
    }

    fn deal(&mut self, from_ns: u64, to_ns: u64) -> Vec<ThreadInterval> {
        let brief = take(&mut self.brief);
        let cost_ns = brief.cost_ns();
        if brief.ended == 0 && brief.sampled_ns == 0 {
            return Vec::new();
        }
        let (first_ns, last_ns) = brief.span_ns.unwrap_or((from_ns, to_ns));
        let span_ns = last_ns.saturating_sub(first_ns).max(SHORTEST_SPAN_NS);
        let at_once = brief.sampled_ns as f64 / span_ns as f64 / SAMPLING_MARGIN;
        self.brief_rows = self.brief_rows.max(at_once as usize + 1);
        let places = self.free_rows(self.brief_rows);
        let count = places.len() as u64;
        let mut intervals = Vec::from_iter(places.iter().zip(0..).map(|(&place, index)| {
            let row = &mut self.shared[place];
            row.record.summed += (brief.ended + count - 1 - index) / count;
            row.is_unwritten |= brief.ended > 0;
            let room_ns = (to_ns - from_ns).saturating_sub(row.used_ns);
            let time_ns = (brief.sampled_ns / count)
                .min(room_ns)
                .saturating_sub(cost_ns / count);
            ThreadInterval {
                tid: row.record.tid,
                blind_ns: if brief.is_counted { 0 } else { time_ns },
                running_outside_ns: if brief.is_counted { time_ns } else { 0 },
                probes_ns: brief.probes_ns / count,
                sampling_ns: brief.sampling_ns / count,
                scheduler_ns: brief.scheduler_ns / count,
                started_late_ns: first_ns.saturating_sub(from_ns),
                ended_early_ns: to_ns.saturating_sub(last_ns),
                ..ThreadInterval::default()
            }
        }));
        let mut next = 0;
        for ((frame, team), weight) in brief.samples {
            let (weight, count) = (weight as usize, intervals.len());
            for turn in 0..weight.min(count) {
                let interval = &mut intervals[(next + turn) % count];
                let outside = (weight - turn).div_ceil(count) as u32;
                *if brief.is_counted {
                    &mut interval.skipped_samples
                } else {
                    &mut interval.blind_samples
                } += outside;
                interval.samples.push(Samples {
                    frame,
                    outside,
                    inside: 0,
                    region: team.region,
                    leads: team.leads,
                });
            }
            next += weight;
        }
        intervals
    }

    /// The places of the first shared rows that no thread has, made if need be.
    fn free_rows(&mut self, count: usize) -> Vec<usize> {
        let free = (0..self.shared.len()).filter(|&place| !self.shared[place].is_taken);
        let mut places = Vec::from_iter(free.take(count));
        while places.len() < count {
            places.push(self.shared.len());
            let mut row = SharedRow::default();
            (row.record.process, row.record.tid) = (self.process, make_up_row());
            self.shared.push(row);
        }
        places
    }

    fn shared_row(&mut self, row: u32) -> Option<&mut SharedRow> {
        let place = self.shared.binary_search_by_key(&row, |it| it.record.tid);
        self.shared.get_mut(place.ok()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_tid_gets_another_row() {
        let mut rows = ThreadRows::default();
        assert_eq!(rows.start(7, false), 7);
        rows.end(7, 1);
        assert!(rows.start(7, false) >= FIRST_MADE_UP);
    }

    #[test]
    fn past_the_limit_there_are_as_many_more_rows_as_threads_at_once() {
        let (mut rows, mut seen) = (ThreadRows::default(), FxHashSet::default());
        for pair in 0..5 * MOST_ENDED {
            let both = [0, 1].map(|it| rows.start((2 * pair + it) % 700, false));
            assert_ne!(both[0], both[1]);
            both.iter().for_each(|&row| rows.end(row, 1));
            seen.extend(both);
        }
        assert_eq!(seen.len() as u32, MOST_ENDED + 2);
        let summed = rows.shared.iter().map(|it| it.record.summed);
        assert_eq!(summed.sum::<u64>(), 9 * u64::from(MOST_ENDED));
    }

    #[test]
    fn samples_of_the_unannounced_are_dealt_evenly_among_the_rows_that_they_fill() {
        const SECOND_NS: u64 = 1_000_000_000;
        let mut rows = ThreadRows::default();
        let samples = [(1, 200), (2, 1), (3, 39)].map(|(frame, it)| ((frame, Team::default()), it));
        rows.brief = BriefTotals {
            ended: 5000,
            samples: samples.into(),
            sampled_ns: 240 * SECOND_NS / 100,
            ..BriefTotals::default()
        };
        let dealt = rows.deal(0, SECOND_NS);
        let shares = Vec::from_iter(dealt.iter().map(|it| (it.blind_samples, it.blind_ns)));
        assert_eq!(shares, [(80, 8 * SECOND_NS / 10); 3]);
        let summed = rows.shared.iter().map(|it| it.record.summed);
        assert_eq!(summed.sum::<u64>(), 5000);
    }
}
