//! Adds up why a thread was off its CPU.

use std::collections::BTreeMap;

use kpx_records::preemption::Holder;
use kpx_records::{Cause, ThreadInterval};

use crate::file_totals::FileAccess;
use crate::stats::total;
use crate::time::seconds;

/// A program can make new futexes for ever; past this many rows, they go unnamed.
const MOST_ROWS: usize = 4096;

/// The parallel region that a thread was in, or 0, and whether it started it.
pub type RegionRole = (u32, bool);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitKey {
    pub cause: Cause,
    pub frame: u32,
    pub object: u64,
    /// In a probed call.
    pub inside: bool,
    pub team: RegionRole,
    pub access: Option<FileAccess>,
}

#[derive(Clone, Copy, Default)]
pub struct WaitTotals {
    pub time_s: f64,
    pub count: f64,
}

impl WaitTotals {
    pub fn add(&mut self, other: Self, weight: f64) {
        self.time_s += weight * other.time_s;
        self.count += weight * other.count;
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FutexRelease {
    pub futex: u64,
    pub by_tid: u32,
    pub frame: u32,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuHolder {
    pub kind: Holder,
    pub name: String,
    pub inside: bool,
}

#[derive(Clone, Default)]
pub struct OffCpu {
    pub waits: BTreeMap<WaitKey, WaitTotals>,
    pub releases_s: BTreeMap<FutexRelease, f64>,
    pub queued_s: BTreeMap<CpuHolder, f64>,
}

impl From<&ThreadInterval> for OffCpu {
    fn from(interval: &ThreadInterval) -> Self {
        let mut all = Self::default();
        for block in &interval.blocks {
            let wait = WaitKey {
                cause: block.cause(),
                frame: block.frame,
                object: block.object,
                inside: block.inside,
                team: (block.region, block.leads),
                access: block.access.map(Into::into),
            };
            let waited = WaitTotals {
                time_s: seconds(block.time_ns),
                count: block.count as f64,
            };
            all.waits.entry(wait).or_default().add(waited, 1.0);
        }
        for it in &interval.releases {
            let release = FutexRelease {
                futex: it.futex,
                by_tid: it.by_tid,
                frame: it.frame,
            };
            *all.releases_s.entry(release).or_default() += seconds(it.time_ns);
        }
        for it in &interval.preemptions {
            let holder = CpuHolder {
                kind: it.holder(),
                name: it.by.clone(),
                inside: it.inside,
            };
            *all.queued_s.entry(holder).or_default() += seconds(it.time_ns);
        }
        all
    }
}

impl OffCpu {
    #[inline]
    pub fn add_interval(&mut self, it: &ThreadInterval) {
        if it.blocks.len() + it.releases.len() + it.preemptions.len() > 0 {
            self.add(&it.into(), 1.0);
        }
    }

    pub fn add(&mut self, other: &Self, weight: f64) {
        for (&(mut wait), &waited) in &other.waits {
            if self.waits.len() >= MOST_ROWS && !self.waits.contains_key(&wait) {
                wait.object = 0;
                wait.access.iter_mut().for_each(|it| it.file = 0);
            }
            self.waits.entry(wait).or_default().add(waited, weight);
        }
        for (release, time_s) in &other.releases_s {
            if self.releases_s.len() < MOST_ROWS || self.releases_s.contains_key(release) {
                *self.releases_s.entry(*release).or_default() += weight * time_s;
            }
        }
        for (holder, time_s) in &other.queued_s {
            *self.queued_s.entry(holder.clone()).or_default() += weight * time_s;
        }
    }

    /// Without the time in the run queue.
    pub fn waits_outside_calls(&self) -> Self {
        let mut waits = self.waits.clone();
        waits.retain(|wait, _| !wait.inside);
        Self {
            waits,
            releases_s: self.releases_s.clone(),
            ..Self::default()
        }
    }

    /// The time by cause, without stacks, locks or counts.
    pub fn causes_only(&self) -> Self {
        let mut all = Self::default();
        for (&wait, waited) in &self.waits {
            let key = WaitKey {
                frame: 0,
                object: 0,
                team: (0, false),
                ..wait
            };
            all.waits.entry(key).or_default().time_s += waited.time_s;
        }
        all
    }

    /// Multiplies the time of some waits outside calls.
    pub fn scale_waits(&mut self, counts: impl Fn(Cause) -> bool, factor: f64) {
        let waits = self.waits.iter_mut();
        for (_, waited) in waits.filter(|(wait, _)| !wait.inside && counts(wait.cause)) {
            waited.time_s *= factor;
        }
    }

    pub fn blocked_s(&self, counts: impl Fn(&WaitKey) -> bool) -> f64 {
        let waits = self.waits.iter().filter(|(wait, _)| counts(wait));
        total(waits.map(|(_, waited)| waited.time_s))
    }

    pub fn runqueue_s(&self) -> f64 {
        total(self.queued_s.values().copied())
    }
}
