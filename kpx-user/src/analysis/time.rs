//! Turns a thread's booked times and samples into the parts of `time_s`.
//!
//! Time inside probed calls is measured. The time outside them can still hold MPI: a shed call, or
//! one that began before the attach. The samples taken outside probed calls say which share of it
//! does. With every probe in place that share is 0, and nothing is estimated.

use std::collections::BTreeMap;

use super::catalog::Catalog;
use super::report::Times;
use crate::recording::ThreadInterval;

/// Standard deviations in half a 95% interval.
const Z_95: f64 = 1.96;

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

#[derive(Clone, Copy)]
pub enum Part {
    RunningOutside,
    PreemptedOutside,
    Lock,
    Io,
    Sleep,
    RunningInside,
    WaitingInside,
    BlockedUnprobed,
    Probes,
    Sampling,
    Scheduler,
    Collector,
}

const PARTS: usize = Part::Collector as usize + 1;

#[derive(Clone, Copy, Default)]
pub struct SampleCount {
    pub outside: f64,
    pub inside: f64,
}

#[derive(Clone, Default)]
pub struct ThreadTotals {
    parts_s: [f64; PARTS],
    /// By leaf frame.
    pub samples: BTreeMap<u32, SampleCount>,
    pub preemptors_s: BTreeMap<String, f64>,
}

/// Time in an unprobed call, as samples give it.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub time_s: f64,
    /// The square of half its 95% interval, which is what adds up.
    pub error_squared: f64,
}

impl ThreadTotals {
    pub fn add_interval(&mut self, interval: &ThreadInterval) {
        let parts_ns: [u64; PARTS] = [
            interval.running_outside_ns,
            interval.preempted_outside_ns,
            interval.lock_ns,
            interval.io_ns,
            interval.sleep_ns,
            interval.running_inside_ns,
            interval.waiting_inside_ns,
            interval.blocked_unprobed_ns,
            interval.probes_ns,
            interval.sampling_ns,
            interval.scheduler_ns,
            interval.collector_ns,
        ];
        let counted = |samples: &crate::recording::Samples| {
            (
                samples.frame,
                SampleCount {
                    outside: samples.outside.into(),
                    inside: samples.inside.into(),
                },
            )
        };
        let preemptors_s = interval
            .preemptions
            .iter()
            .map(|preemption| (preemption.by.clone(), seconds(preemption.time_ns)))
            .collect();
        self.add(
            &Self {
                parts_s: parts_ns.map(seconds),
                samples: interval.samples.iter().map(counted).collect(),
                preemptors_s,
            },
            1.0,
        );
    }

    pub fn add(&mut self, other: &Self, weight: f64) {
        for (total, part) in self.parts_s.iter_mut().zip(other.parts_s) {
            *total += weight * part;
        }
        for (&frame, count) in &other.samples {
            let total = self.samples.entry(frame).or_default();
            total.outside += weight * count.outside;
            total.inside += weight * count.inside;
        }
        for (name, time_s) in &other.preemptors_s {
            *self.preemptors_s.entry(name.clone()).or_default() += weight * time_s;
        }
    }

    pub fn part(&self, part: Part) -> f64 {
        self.parts_s[part as usize]
    }

    pub fn on_cpu_s(&self) -> f64 {
        self.part(Part::RunningOutside) + self.part(Part::RunningInside)
    }

    pub fn tracing_s(&self) -> f64 {
        [
            Part::Probes,
            Part::Sampling,
            Part::Scheduler,
            Part::Collector,
        ]
        .map(|part| self.part(part))
        .iter()
        .sum()
    }

    fn active_outside_s(&self) -> f64 {
        self.part(Part::RunningOutside) + self.part(Part::PreemptedOutside)
    }

    fn samples_outside(&self) -> f64 {
        self.samples.values().map(|count| count.outside).sum()
    }

    /// The samples in unprobed MPI, by call and the caller's location.
    pub fn unprobed_samples(&self, catalog: &Catalog) -> BTreeMap<(u32, u32), f64> {
        let mut by_site = BTreeMap::new();
        for (&frame, count) in self.samples.iter().filter(|(_, count)| count.outside > 0.0) {
            if let Some(leaf) = catalog.frame(frame).filter(|leaf| leaf.call != 0) {
                let location = catalog
                    .frame(leaf.caller)
                    .map_or(0, |caller| caller.location);
                *by_site.entry((leaf.call, location)).or_default() += count.outside;
            }
        }
        by_site
    }

    /// The time that `samples` of the samples outside probed calls stand for.
    pub fn estimate(&self, samples: f64) -> Estimate {
        let (all, time_s) = (self.samples_outside(), self.active_outside_s());
        // Agresti and Coull's interval, which is not empty when no sample, or every one, hit.
        let adjusted = (samples + 2.0) / (all + 4.0);
        let error_squared = (Z_95 * time_s).powi(2) * adjusted * (1.0 - adjusted) / (all + 4.0);
        Estimate {
            time_s: if all > 0.0 {
                time_s * samples / all
            } else {
                0.0
            },
            error_squared,
        }
    }

    /// The share of the time outside probed calls that is MPI all the same.
    fn unprobed_share(&self, catalog: &Catalog) -> f64 {
        let all = self.samples_outside();
        if all > 0.0 {
            self.unprobed_samples(catalog).values().sum::<f64>() / all
        } else {
            0.0
        }
    }

    pub fn estimated_mpi_s(&self, catalog: &Catalog) -> f64 {
        self.unprobed_share(catalog) * self.active_outside_s()
    }

    pub fn times(&self, catalog: &Catalog) -> Times {
        let own = 1.0 - self.unprobed_share(catalog);
        let measured_mpi = self.part(Part::RunningInside)
            + self.part(Part::WaitingInside)
            + self.part(Part::BlockedUnprobed);
        Times {
            compute: own * self.part(Part::RunningOutside),
            mpi: measured_mpi + self.estimated_mpi_s(catalog),
            openmp: 0.0,
            lock: self.part(Part::Lock),
            io: self.part(Part::Io),
            preempted: own * self.part(Part::PreemptedOutside),
            sleep: self.part(Part::Sleep),
            tracing: self.tracing_s(),
        }
    }
}
