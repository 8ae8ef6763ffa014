//! Adds up each thread's time in each phase of the run.

use std::borrow::Cow;
use std::collections::BTreeSet;

use kpx_records::{Content, Interval, Mark, ThreadInterval, mark};

use crate::catalog::Catalog;
use crate::id_map::IdMap;
use crate::small_map::SmallMap;
use crate::thread_totals::ThreadTotals;
use crate::time::{Times, seconds};
use crate::window::Window;

/// When there are so many, neighbours are joined.
const MOST_PHASES: usize = 120;

/// The seconds of `Times` in little room. The first is the useful time, so that it is rounded only once.
pub type Parts = [f32; 9];

pub fn parts(it: &Times) -> Parts {
    [
        it.useful(),
        it.mpi,
        it.openmp,
        it.lock,
        it.io,
        it.preempted,
        it.sleep,
        it.tracing,
        it.idle,
    ]
    .map(|it| it as f32)
}

pub fn times(parts: &Parts) -> Times {
    let [
        useful,
        mpi,
        openmp,
        lock,
        io,
        preempted,
        sleep,
        tracing,
        idle,
    ] = parts.map(f64::from);
    let compute = (useful + idle - io - preempted - sleep).max(0.0);
    Times {
        compute,
        mpi,
        openmp,
        lock,
        io,
        preempted,
        sleep,
        tracing,
        idle,
    }
}

pub fn add(sums: &mut Parts, more: &Parts) {
    sums.iter_mut()
        .zip(more)
        .for_each(|(sum, more)| *sum += more);
}

/// One thread's times in the bins of its life.
#[derive(Default)]
pub struct ThreadPhases {
    first_bin: usize,
    spent: Vec<Parts>,
}

impl ThreadPhases {
    pub fn in_bin(&self, bin: usize) -> Option<&Parts> {
        self.spent.get(bin.checked_sub(self.first_bin)?)
    }

    /// For its latest bin, or a later one.
    fn add(&mut self, bin: usize, more: &Parts) {
        if self.spent.is_empty() {
            self.first_bin = bin;
        }
        let count = bin - self.first_bin + 1;
        if count > self.spent.capacity() {
            self.spent
                .reserve_exact(count + 3 + count / 8 - self.spent.len());
        }
        self.spent.resize(count, Parts::default());
        add(&mut self.spent[count - 1], more);
    }

    fn join_pairs(&mut self) {
        let single = std::mem::take(self);
        for (bin, parts) in (single.first_bin..).zip(&single.spent) {
            self.add(bin / 2, parts);
        }
    }
}

#[derive(Default)]
pub struct Phases {
    pub bins: Vec<Window>,
    /// By process id and tid.
    threads: IdMap<SmallMap<u32, ThreadPhases>>,
    /// How many more intervals the last bin takes, and how often bins have been joined.
    room: u64,
    joins: u32,
    finalized: BTreeSet<u32>,
    is_watched: bool,
    /// Kept for its room.
    one_interval: ThreadTotals,
}

impl Phases {
    /// `period_s` is the time that a sample of the record's process stands for.
    pub fn take(&mut self, record: &Content, period_s: f64, catalog: &Catalog) {
        match record {
            Content::Interval(it) => self.take_interval(it, period_s, catalog),
            Content::Header(header) => self.is_watched = header.job.is_some(),
            Content::Mark(mark) => self.take_mark(mark),
            Content::Progress(_) => self.room = self.room.saturating_sub(1),
            _ => {}
        }
    }

    fn take_interval(&mut self, interval: &Interval, period_s: f64, catalog: &Catalog) {
        if self.room == 0 {
            if self.bins.len() == MOST_PHASES {
                let join = |pair: &[Window]| Window {
                    from_ns: pair[0].from_ns,
                    to_ns: pair[0].to_ns.max(pair[1].to_ns),
                };
                self.bins = self.bins.chunks_exact(2).map(join).collect();
                let threads = self.threads.values_mut().flat_map(SmallMap::values_mut);
                threads.for_each(ThreadPhases::join_pairs);
                self.joins += 1;
            }
            let from_ns = (self.bins.last()).map_or(interval.from_ns, |bin| bin.to_ns);
            self.bins.push(Window {
                from_ns,
                to_ns: from_ns,
            });
            self.room = 1 << self.joins;
        }
        let last = self.bins.len() - 1;
        self.bins[last].to_ns = self.bins[last].to_ns.max(interval.to_ns);
        if !self.finalized.contains(&interval.process) {
            let threads = self.threads.entry(interval.process).or_default();
            for thread in &interval.threads {
                let parts = parts_of(thread, period_s, catalog, &mut self.one_interval);
                let phases = threads.or_default(thread.tid);
                // `watch` finds a process late, and then counts it from its start.
                let is_late = phases.spent.is_empty()
                    && interval.from_ns < self.bins[last].from_ns
                    && self.is_watched;
                if !is_late {
                    phases.add(last, &parts);
                    continue;
                }
                for (bin, span) in self
                    .bins
                    .iter()
                    .enumerate()
                    .filter(|it| it.1.to_ns > interval.from_ns)
                {
                    let share = span.overlap(interval.from_ns, interval.to_ns) as f32;
                    phases.add(bin, &parts.map(|it| share * it));
                }
            }
        }
    }

    /// By tid.
    pub fn of_process(&self, process: u32) -> impl Iterator<Item = (&u32, &ThreadPhases)> {
        self.threads.get(&process).into_iter().flatten()
    }

    fn take_mark(&mut self, mark: &Mark) {
        match mark.kind() {
            mark::Kind::MpiProbed | mark::Kind::InitEntry | mark::Kind::InitReturn => {
                self.threads.remove(&mark.process);
            }
            mark::Kind::FinalizeEntry => drop(self.finalized.insert(mark.process)),
            _ => {}
        }
    }
}

/// While the scheduler's probes are shed, samples tell the time on a CPU, and the rest counts as `sleep`.
/// Work on files counts as `io`.
fn parts_of(
    thread: &ThreadInterval,
    period_s: f64,
    catalog: &Catalog,
    totals: &mut ThreadTotals,
) -> Parts {
    let running_ns =
        ((f64::from(thread.blind_samples) * period_s * 1e9) as u64).min(thread.blind_ns);
    let mut seen = Cow::Borrowed(thread);
    if running_ns > 0 {
        seen.to_mut().running_outside_ns = thread.running_outside_ns.saturating_add(running_ns);
    }
    totals.clear();
    totals.add_interval(&seen);
    let mut times = totals.times(catalog);
    let on_files_s = (f64::from(thread.file_samples) * period_s).min(times.compute);
    (times.compute, times.io) = (times.compute - on_files_s, times.io + on_files_s);
    times.sleep += seconds(thread.blind_ns - running_ns);
    parts(&times)
}
