//! Counters that the kernel keeps anyway: page faults, I/O and each CPU's interrupt time.

use kpx_common::events::USAGE_COUNTERS;
use kpx_records::CpuTimes;
use procfs::process::{Process, Stat, Task};
use procfs::{CurrentSI, KernelStats};
use rustc_hash::FxHashMap;

type UsageCounts = [u64; USAGE_COUNTERS];

/// Goes by threads, since a process's own counters are gone when it ends and take in its children's.
#[derive(Default)]
pub struct UsageTracker {
    /// Of the threads that were there before they were watched.
    at_first: FxHashMap<u32, UsageCounts>,
    total: UsageCounts,
    has_missed_thread: bool,
    pub peak_bytes: Option<u64>,
}

fn counters(task: &Task, stat: &Stat) -> UsageCounts {
    let io = task.io().map_or([0; 6], |io| {
        [
            io.rchar,
            io.wchar,
            io.read_bytes,
            io.write_bytes,
            io.syscr,
            io.syscw,
        ]
    });
    [
        stat.minflt,
        stat.majflt,
        io[0],
        io[1],
        io[2],
        io[3],
        io[4],
        io[5],
    ]
}

fn tasks(pid: u32) -> impl Iterator<Item = (Task, Stat)> {
    let tasks = Process::new(pid as i32).and_then(|process| process.tasks());
    let tasks = tasks.into_iter().flatten().flatten();
    tasks.filter_map(|task| task.stat().ok().map(|stat| (task, stat)))
}

impl UsageTracker {
    pub fn adopt(&mut self, task: &Task, stat: &Stat) {
        self.at_first
            .entry(task.tid as u32)
            .or_insert_with(|| counters(task, stat));
    }

    /// Leaves out what the threads have done while the probes were being placed.
    pub fn restart(&mut self, pid: u32) {
        for (task, stat) in tasks(pid) {
            self.at_first
                .entry(task.tid as u32)
                .and_modify(|it| *it = counters(&task, &stat));
        }
    }

    pub fn is_whole(&self) -> bool {
        !self.has_missed_thread
    }

    /// Only the probes can read a thread's counters as it ends.
    pub fn end_thread(&mut self, tid: u32, at_last: Option<UsageCounts>) {
        self.has_missed_thread |= at_last.is_none();
        let at_first = self.at_first.remove(&tid).unwrap_or_default();
        for ((total, last), first) in self
            .total
            .iter_mut()
            .zip(at_last.into_iter().flatten())
            .zip(at_first)
        {
            *total += last.saturating_sub(first);
        }
    }

    pub fn add(&mut self, more: UsageCounts) {
        (self.total.iter_mut().zip(more)).for_each(|(total, more)| *total += more);
    }

    /// For the detach.
    pub fn end_live_threads(&mut self, pid: u32, is_live: impl Fn(u32) -> bool) {
        for (task, stat) in tasks(pid).filter(|it| is_live(it.0.tid as u32)) {
            self.end_thread(task.tid as u32, Some(counters(&task, &stat)));
        }
    }

    pub fn record(&self, process: u32) -> kpx_records::Usage {
        let counts_io = std::path::Path::new("/proc/self/io").exists();
        let [minor, major, io @ ..] = self.total;
        let io = io.map(|bytes| counts_io.then_some(bytes));
        kpx_records::Usage {
            process,
            minor_faults: Some(minor),
            major_faults: Some(major),
            bytes_read: io[0],
            bytes_written: io[1],
            storage_bytes_read: io[2],
            storage_bytes_written: io[3],
            reads: io[4],
            writes: io[5],
            peak_bytes: self.peak_bytes,
        }
    }
}

/// Since the host started.
pub fn cpu_times(time_ns: u64, cpus: impl Iterator<Item = u32>) -> Option<CpuTimes> {
    let all = KernelStats::current().ok()?.cpu_time;
    let to_ns = |milliseconds: Option<u64>| milliseconds.unwrap_or(0) * 1_000_000;
    Some(CpuTimes {
        time_ns,
        cpu: cpus.collect(),
        interrupt_ns: all
            .iter()
            .map(|cpu| to_ns(cpu.irq_ms()) + to_ns(cpu.softirq_ms()))
            .collect(),
        stolen_ns: all.iter().map(|cpu| to_ns(cpu.steal_ms())).collect(),
    })
}
