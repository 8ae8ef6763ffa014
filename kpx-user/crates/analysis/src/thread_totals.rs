//! Turns a thread's recorded times and samples into the parts of `time_s`.
//!
//! Time inside probed calls is measured. The time outside them can still hold MPI: a shed call, or
//! one that began before the attach. It also holds the OpenMP runtime's spinning. The samples taken
//! outside probed calls say which shares those have. Without OpenMP, and with every probe in place,
//! nothing is estimated.

mod blind;

use std::collections::BTreeMap;

use kpx_records::{Cause, Frame, Interval, ThreadInterval};

pub use self::blind::own_queueing;
use crate::catalog::Catalog;
use crate::file_totals::FileTotals;
use crate::off_cpu::{OffCpu, RegionRole};
use crate::small_map::SmallMap;
use crate::stats::{ratio, total};
use crate::time::{Times, seconds};
use crate::window::Window;

/// Standard deviations in half a 95% interval.
const Z_95: f64 = 1.96;

#[derive(Clone, Copy)]
pub enum TimeCategory {
    RunningOutside,
    PreemptedOutside,
    Lock,
    Io,
    Sleep,
    RunningInside,
    WaitingInside,
    BlockedUnprobed,
    BlockedOpenMp,
    Unattributed,
    /// In the run queue within unprobed calls, beyond their samples' share of `PreemptedOutside`.
    QueuedUnprobed,
    Probes,
    Sampling,
    Scheduler,
    /// Stopped while kpx examines a launched process.
    Held,
    Collector,
}

const CATEGORIES: usize = TimeCategory::Collector as usize + 1;
const BLOCKED_OUTSIDE: [TimeCategory; 5] = [
    TimeCategory::Lock,
    TimeCategory::Io,
    TimeCategory::Sleep,
    TimeCategory::BlockedUnprobed,
    TimeCategory::BlockedOpenMp,
];

#[derive(Clone, Copy)]
pub enum ThreadCounter {
    UnattributedSamples,
    /// Those that `QueuedUnprobed` goes with.
    UnprobedSamples,
    BlindInsideNs,
    /// The kernel's totals of the blind time.
    KernelTimeNs,
    KernelRunningNs,
    KernelQueuedNs,
    /// Counted, but not taken.
    SkippedSamples,
    FileSamples,
    SocketSamples,
    Switches,
    Migrations,
    ForcedMigrations,
    MigratingNs,
}

const COUNTERS: usize = ThreadCounter::MigratingNs as usize + 1;

#[derive(Clone, Copy, Default)]
pub struct SampleCount {
    pub outside: f64,
    pub inside: f64,
}

/// Which of a thread's waits, besides those on futexes, are for the job's other processes.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerWaits {
    #[default]
    None,
    /// On pipes and sockets.
    Channels,
    /// Asleep too, as a parent is until its children end.
    ChannelsAndSleep,
}

fn is_channel(cause: Cause) -> bool {
    matches!(cause, Cause::Socket | Cause::OtherIo)
}

#[derive(Clone, Default)]
pub struct ThreadTotals {
    categories_s: [f64; CATEGORIES],
    counters: [f64; COUNTERS],
    /// By leaf frame.
    pub samples: SmallMap<u32, SampleCount>,
    /// The same samples, of those that were in a parallel region.
    pub team_samples: BTreeMap<(u32, RegionRole), SampleCount>,
    /// And of those that were in the kernel for the sake of memory.
    pub paging: SmallMap<u32, f64>,
    pub files: FileTotals,
    pub off_cpu: OffCpu,
    /// From its start to its end.
    pub life: Option<Window>,
    pub peer_waits: PeerWaits,
    /// The intervals in which the scheduler was seen through a window only.
    windows: Option<Box<Self>>,
}

impl SampleCount {
    fn add(&mut self, other: Self, weight: f64) {
        self.outside += weight * other.outside;
        self.inside += weight * other.inside;
    }
}

/// Time in an unprobed call, as samples give it.
#[derive(Clone, Copy, Default)]
pub struct SampledCallTime {
    pub time_s: f64,
    /// The square of half its 95% interval, which is what adds up.
    pub error_squared: f64,
}

impl ThreadTotals {
    /// Keeps the room of the samples.
    pub fn clear(&mut self) {
        let samples = std::mem::take(self).samples;
        self.samples = samples;
        self.samples.clear();
    }

    pub fn add_interval(&mut self, interval: &ThreadInterval) {
        let categories_ns: [u64; CATEGORIES] = [
            interval.running_outside_ns,
            interval.preempted_outside_ns,
            interval.lock_ns,
            interval.io_ns,
            interval.sleep_ns,
            interval.running_inside_ns,
            interval.waiting_inside_ns,
            interval.blocked_unprobed_ns,
            interval.blocked_openmp_ns,
            interval.blind_ns,
            0,
            interval.probes_ns,
            interval.sampling_ns,
            interval.scheduler_ns,
            interval.held_ns,
            interval.collector_ns,
        ];
        let kernel = interval.blind_totals.unwrap_or_default();
        let counters: [u64; COUNTERS] = [
            interval.blind_samples.into(),
            0,
            interval.blind_inside_ns,
            kernel.time_ns,
            kernel.running_ns,
            kernel.queued_ns,
            interval.skipped_samples.into(),
            interval.file_samples.into(),
            interval.socket_samples.into(),
            interval.switches,
            interval.migrations,
            interval.forced_migrations,
            interval.migrating_ns,
        ];
        let (categories_s, counters) = (categories_ns.map(seconds), counters.map(|it| it as f64));
        let add_to = |totals: &mut Self| {
            let add = |(total, more): (&mut f64, &f64)| *total += more;
            totals
                .categories_s
                .iter_mut()
                .zip(&categories_s)
                .for_each(add);
            totals.counters.iter_mut().zip(&counters).for_each(add);
            totals.off_cpu.add_interval(interval);
        };
        add_to(self);
        if interval.is_window {
            add_to(self.windows.get_or_insert_default());
        }
        interval
            .files
            .iter()
            .for_each(|it| self.files.add_record(it));
        for samples in &interval.paging {
            *self.paging.or_default(samples.frame) += f64::from(samples.outside);
        }
        for samples in &interval.samples {
            let count = SampleCount {
                outside: samples.outside.into(),
                inside: samples.inside.into(),
            };
            self.samples.or_default(samples.frame).add(count, 1.0);
            if samples.region != 0 || samples.leads {
                let key = (samples.frame, (samples.region, samples.leads));
                self.team_samples.entry(key).or_default().add(count, 1.0);
            }
        }
    }

    pub fn add(&mut self, other: &Self, weight: f64) {
        let mine = self.categories_s.iter_mut().chain(&mut self.counters);
        for (total, more) in mine.zip(other.categories_s.iter().chain(&other.counters)) {
            *total += weight * more;
        }
        for (&frame, &count) in &other.samples {
            self.samples.or_default(frame).add(count, weight);
        }
        for (&key, &count) in &other.team_samples {
            self.team_samples.entry(key).or_default().add(count, weight);
        }
        for (&frame, count) in &other.paging {
            *self.paging.or_default(frame) += weight * count;
        }
        self.files.add(&other.files, weight);
        self.off_cpu.add(&other.off_cpu, weight);
        other.life.into_iter().for_each(|it| self.extend_life(it));
        self.peer_waits = self.peer_waits.max(other.peer_waits);
        if let Some(windows) = &other.windows {
            self.windows.get_or_insert_default().add(windows, weight);
        }
    }

    /// Notes when it lived in one of its process's intervals.
    pub fn add_life(&mut self, interval: &Interval, own: &ThreadInterval) {
        let from_ns = interval.from_ns.saturating_add(own.started_late_ns);
        let to_ns = interval.to_ns.saturating_sub(own.ended_early_ns);
        self.extend_life(Window {
            from_ns,
            to_ns: to_ns.max(from_ns),
        });
    }

    fn extend_life(&mut self, life: Window) {
        self.life = Some(self.life.map_or(life, |it| it.join(life)));
    }

    /// Takes up to so much off the waits that may be for another thread or process, the likeliest first.
    pub fn shorten_waits(&mut self, mut by_s: f64) {
        let files_s = self.blocked_on_files_s();
        let mut shorten = |category, kept_s: f64, counts: fn(Cause) -> bool| {
            let all_s = (self.category(category) - kept_s).max(0.0);
            let cut_s = by_s.min(all_s).max(0.0);
            *self.category_mut(category) -= cut_s;
            self.off_cpu.scale_waits(counts, 1.0 - ratio(cut_s, all_s));
            by_s -= cut_s;
        };
        shorten(TimeCategory::Lock, 0.0, |cause| cause >= Cause::Mutex);
        shorten(TimeCategory::Io, files_s, is_channel);
        shorten(TimeCategory::Sleep, 0.0, |cause| cause == Cause::Sleep);
    }

    /// For threads that count as one, and yet overlap a little.
    pub fn fit_into(&mut self, window_s: f64) {
        self.shorten_waits(self.lived_s() - window_s);
        if self.lived_s() > window_s {
            let all = std::mem::take(self);
            self.add(&all, window_s / all.lived_s());
        }
    }

    /// The time on a CPU or blocked on files, also before the blind time is shared out.
    pub fn sampled_work_s(&self, sample_period_s: f64) -> f64 {
        let sampled_s = self.counter(ThreadCounter::UnattributedSamples) * sample_period_s;
        // Twice the time on a CPU is no helper's chance wait for one.
        let queued_s = self.off_cpu.runqueue_s().min(2.0 * self.on_cpu_s());
        self.on_cpu_s() + sampled_s + queued_s + self.blocked_on_files_s()
    }

    /// The share of the time in which it wanted a CPU that it had one.
    pub fn cpu_share(&self) -> f64 {
        ratio(self.on_cpu_s(), self.on_cpu_s() + self.off_cpu.runqueue_s())
    }

    /// The time on a CPU or blocked on files, with the waits for a CPU that go with getting `cpu_share` of one.
    pub fn work_s(&self, cpu_share: f64) -> f64 {
        let wanted_s = self.on_cpu_s() + self.off_cpu.runqueue_s();
        wanted_s.min(ratio(self.on_cpu_s(), cpu_share)) + self.blocked_on_files_s()
    }

    fn blocked_on_files_s(&self) -> f64 {
        (self.off_cpu).blocked_s(|wait| wait.cause == Cause::File && !wait.inside)
    }

    pub fn blocked_in_mpi_s(&self) -> f64 {
        self.category(TimeCategory::BlockedUnprobed) + self.off_cpu.blocked_s(|wait| wait.inside)
    }

    fn blocked_outside_s(&self) -> f64 {
        total(BLOCKED_OUTSIDE.map(|category| self.category(category)))
    }

    fn category_mut(&mut self, category: TimeCategory) -> &mut f64 {
        &mut self.categories_s[category as usize]
    }

    pub fn counter(&self, counter: ThreadCounter) -> f64 {
        self.counters[counter as usize]
    }

    /// The time that the thread existed.
    pub fn lived_s(&self) -> f64 {
        total(self.categories_s)
    }

    /// The same without tracing.
    pub fn life_s(&self) -> f64 {
        self.lived_s() - self.tracing_s()
    }

    /// Gives the time that samples stand for, with the waits for a CPU among them.
    pub fn sample_clock(&self) -> impl Fn(SampleCount) -> f64 + use<> {
        let each = |time_s: f64, samples: f64| if samples > 0.0 { time_s / samples } else { 0.0 };
        let outside_s = each(self.active_outside_s(), self.samples_outside());
        let inside_s = each(
            self.category(TimeCategory::RunningInside),
            total(self.samples.values().map(|it| it.inside)),
        );
        move |count| count.outside * outside_s + count.inside * inside_s
    }

    pub fn category(&self, category: TimeCategory) -> f64 {
        self.categories_s[category as usize]
    }

    pub fn on_cpu_s(&self) -> f64 {
        self.category(TimeCategory::RunningOutside) + self.category(TimeCategory::RunningInside)
    }

    pub fn tracing_s(&self) -> f64 {
        [
            TimeCategory::Probes,
            TimeCategory::Sampling,
            TimeCategory::Scheduler,
            TimeCategory::Held,
            TimeCategory::Collector,
        ]
        .map(|category| self.category(category))
        .iter()
        .sum()
    }

    fn active_outside_s(&self) -> f64 {
        self.category(TimeCategory::RunningOutside) + self.category(TimeCategory::PreemptedOutside)
    }

    fn samples_outside(&self) -> f64 {
        self.samples.values().map(|count| count.outside).sum()
    }

    /// The samples in unprobed MPI, by call and the caller's location.
    pub fn unprobed_samples(&self, catalog: &Catalog) -> BTreeMap<(u32, u32), f64> {
        let mut by_site = BTreeMap::new();
        for (&frame, count) in self.samples.iter().filter(|(_, count)| count.outside > 0.0) {
            if let Some(site) = catalog.call_site(frame) {
                *by_site.entry(site).or_default() += count.outside;
            }
        }
        by_site
    }

    /// The same for the time blocked.
    pub fn unprobed_waits_s(&self, catalog: &Catalog) -> impl Iterator<Item = ((u32, u32), f64)> {
        let waits = self.off_cpu.waits.iter().filter(|(wait, _)| !wait.inside);
        waits.filter_map(|(wait, waited)| Some((catalog.call_site(wait.frame)?, waited.time_s)))
    }

    /// The time that `samples` of the samples in unprobed calls stand for.
    pub fn estimate(&self, samples: f64) -> SampledCallTime {
        let (all, time_s) = (self.samples_outside(), self.active_outside_s());
        let counted = total(self.samples.values().map(|it| it.outside + it.inside));
        let taken = (1.0 - ratio(self.counter(ThreadCounter::SkippedSamples), counted)).max(0.0);
        // Agresti and Coull's interval, which is not empty when no sample, or every one, hit.
        let error_squared = |time_s: f64, among: f64| {
            let adjusted = ((samples * taken + 2.0) / (among * taken + 4.0)).min(1.0);
            (Z_95 * time_s).powi(2) * adjusted * (1.0 - adjusted) / (among * taken + 4.0)
        };
        let queued_error = error_squared(
            self.category(TimeCategory::QueuedUnprobed),
            self.counter(ThreadCounter::UnprobedSamples),
        );
        SampledCallTime {
            time_s: time_s * ratio(samples, all) + self.queued_unprobed_s(samples),
            error_squared: error_squared(time_s, all) + queued_error,
        }
    }

    /// The part of `QueuedUnprobed` that goes with so many samples in unprobed calls.
    pub fn queued_unprobed_s(&self, samples: f64) -> f64 {
        self.category(TimeCategory::QueuedUnprobed)
            * ratio(samples, self.counter(ThreadCounter::UnprobedSamples))
    }

    pub fn queued_in_probed_calls_s(&self) -> f64 {
        let blocked_s = self.off_cpu.blocked_s(|wait| wait.inside);
        (self.category(TimeCategory::WaitingInside) - blocked_s).max(0.0)
    }

    /// The part of its time in MPI that it waited for a CPU.
    pub fn queued_in_mpi_s(&self, catalog: &Catalog) -> f64 {
        self.share(catalog, |leaf| leaf.call != 0) * self.category(TimeCategory::PreemptedOutside)
            + self.category(TimeCategory::QueuedUnprobed)
            + self.queued_in_probed_calls_s()
    }

    /// The share of the samples outside probed calls that have such a leaf.
    fn share(&self, catalog: &Catalog, counts: impl Fn(&Frame) -> bool) -> f64 {
        let such = self
            .samples
            .iter()
            .filter(|(leaf, _)| catalog.frame(**leaf).is_some_and(&counts));
        total(such.map(|(_, count)| count.outside)) / self.samples_outside().max(f64::MIN_POSITIVE)
    }

    pub fn estimated_mpi_s(&self, catalog: &Catalog) -> f64 {
        self.share(catalog, |leaf| leaf.call != 0) * self.active_outside_s()
            + self.category(TimeCategory::QueuedUnprobed)
    }

    /// The part of its I/O and sleep that is waiting for the job's other processes.
    fn idle_s(&self) -> f64 {
        let channels_s = || (self.category(TimeCategory::Io) - self.blocked_on_files_s()).max(0.0);
        match self.peer_waits {
            PeerWaits::None => 0.0,
            PeerWaits::Channels => channels_s(),
            PeerWaits::ChannelsAndSleep => channels_s() + self.category(TimeCategory::Sleep),
        }
    }

    pub fn times(&self, catalog: &Catalog) -> Times {
        let mpi = self.share(catalog, |leaf| leaf.call != 0);
        let openmp = self.share(catalog, |leaf| leaf.call == 0 && leaf.openmp != 0);
        let own = (1.0 - mpi - openmp).max(0.0);
        let measured_mpi = self.category(TimeCategory::RunningInside)
            + self.category(TimeCategory::WaitingInside)
            + self.category(TimeCategory::BlockedUnprobed);
        Times {
            compute: own * self.category(TimeCategory::RunningOutside),
            mpi: measured_mpi
                + mpi * self.active_outside_s()
                + self.category(TimeCategory::QueuedUnprobed),
            openmp: self.category(TimeCategory::BlockedOpenMp) + openmp * self.active_outside_s(),
            lock: self.category(TimeCategory::Lock),
            io: self.category(TimeCategory::Io),
            preempted: own * self.category(TimeCategory::PreemptedOutside),
            sleep: self.category(TimeCategory::Sleep),
            tracing: self.tracing_s(),
            idle: self.idle_s(),
        }
    }
}
