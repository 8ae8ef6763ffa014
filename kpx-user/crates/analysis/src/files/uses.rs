//! One thread's file calls, each kind with its time, and with an estimate of those that were not counted.
//!
//! The kernel knows how many reads and writes a process has made, and their bytes. What the probes lack of those is
//! shared out among the samples and waits from that time, by how many calls of their size would fit in each.

use kpx_records::FileCall;

use crate::file_totals::FileAccess;
use crate::fold::ProcessTotals;
use crate::stats::{ratio, total};
use crate::thread_totals::ThreadTotals;

/// A call takes about as long as the copying of this many bytes.
const CALL_BYTES: f64 = 2048.0;
const TYPICAL_BYTES: f64 = 4096.0;
const MANY_CALLS: f64 = 100.0;

#[derive(Clone, Copy, Default)]
pub struct Amounts {
    pub calls: f64,
    pub bytes: f64,
}

#[derive(Clone, Copy)]
pub struct FileUse {
    pub access: FileAccess,
    pub frame: u32,
    pub running_s: f64,
    pub blocked_s: f64,
    pub counted: Amounts,
    pub uncounted: Amounts,
}

impl FileUse {
    pub fn time_s(&self) -> f64 {
        self.running_s + self.blocked_s
    }

    /// With no estimates, and with pipes and sockets.
    fn all_of(thread: &ThreadTotals, period_s: f64) -> impl Iterator<Item = Self> {
        let of = |access, frame, [running_s, blocked_s, calls, bytes]: [f64; 4]| Self {
            access,
            frame,
            running_s,
            blocked_s,
            counted: Amounts { calls, bytes },
            uncounted: Amounts::default(),
        };
        let running = (thread.files.0.iter()).map(move |(key, it)| {
            of(
                key.0,
                key.1,
                [it.samples * period_s, 0.0, it.calls, it.bytes],
            )
        });
        let waits = thread.off_cpu.waits.iter();
        running.chain(waits.filter_map(move |(wait, it)| {
            Some(of(wait.access?, wait.frame, [0.0, it.time_s, 0.0, 0.0]))
        }))
    }

    /// In proportion to its uncounted calls and their bytes.
    fn weight(&self) -> Amounts {
        let size = match self.access.size_bits {
            0 => TYPICAL_BYTES,
            bits => f64::from(bits - 1).exp2(),
        };
        // A wait on a pipe or a socket is for its other end, however little comes.
        let time_s = if self.access.not_stored {
            self.running_s
        } else {
            self.time_s()
        };
        let calls = f64::from(self.access.unprobed) * time_s / (CALL_BYTES + size);
        Amounts {
            calls,
            bytes: calls * size,
        }
    }
}

/// What a unit of weight stands for, in reads and in writes.
#[derive(Clone, Copy, Default)]
pub struct Uncounted {
    scales: [Amounts; 2],
    /// No read or write is missing.
    pub is_nothing: bool,
}

impl Uncounted {
    pub fn of(process: &ProcessTotals, period_s: f64) -> Self {
        if !process.missed_file_calls && process.lost_events == 0 {
            return Self {
                is_nothing: true,
                ..Self::default()
            };
        }
        let (mut counted, mut weights) = ([Amounts::default(); 2], [Amounts::default(); 2]);
        let threads = process.segments.iter().flat_map(|it| it.threads.values());
        for used in threads.flat_map(|it| FileUse::all_of(it, period_s)) {
            if let Some(direction) = used.access.direction() {
                counted[direction].add(used.counted);
                weights[direction].add(used.weight());
            }
        }
        let usage = &process.usage;
        let kernel = [
            [usage.reads, usage.bytes_read],
            [usage.writes, usage.bytes_written],
        ];
        let missing =
            |total: Option<u64>, counted: f64| total.map(|it| (it as f64 - counted).max(0.0));
        let scale = |direction: usize| Amounts {
            calls: ratio(
                missing(kernel[direction][0], counted[direction].calls).unwrap_or(0.0),
                weights[direction].calls,
            ),
            bytes: ratio(
                missing(kernel[direction][1], counted[direction].bytes).unwrap_or(0.0),
                weights[direction].bytes,
            ),
        };
        Self {
            scales: [0, 1].map(scale),
            is_nothing: (0..2).all(|it| missing(kernel[it][0], counted[it].calls) == Some(0.0)),
        }
    }

    /// Of stored files only.
    pub fn uses(self, thread: &ThreadTotals, period_s: f64) -> impl Iterator<Item = FileUse> {
        let stored = FileUse::all_of(thread, period_s).filter(|it| !it.access.not_stored);
        stored.map(move |used| {
            let scale = used
                .access
                .direction()
                .map(|it| self.scales[it])
                .unwrap_or_default();
            let uncounted = Amounts {
                calls: scale.calls * used.weight().calls,
                bytes: scale.bytes * used.weight().bytes,
            };
            FileUse { uncounted, ..used }
        })
    }
}

impl Amounts {
    pub fn add(&mut self, more: Self) {
        self.calls += more.calls;
        self.bytes += more.bytes;
    }
}

/// Sums of uses.
#[derive(Clone, Copy, Default)]
pub struct UseTotals {
    pub time_s: f64,
    /// By `FileCall`, with all writes as plain ones.
    counted: [Amounts; FileCall::Other as usize + 1],
    pub uncounted: [Amounts; 2],
}

impl UseTotals {
    pub fn add(&mut self, used: &FileUse) {
        self.time_s += used.time_s();
        let direction = used.access.direction();
        self.counted[direction.unwrap_or(used.access.call as usize)].add(used.counted);
        direction.inspect(|&it| self.uncounted[it].add(used.uncounted));
    }

    pub fn counted(&self, call: FileCall) -> Amounts {
        self.counted[call as usize]
    }

    /// With the estimate. Other calls that were many are taken to keep step with the reads and writes.
    pub fn whole(&self, call: FileCall) -> Amounts {
        let mut all = self.counted(call);
        let [counted, uncounted] =
            [&self.counted[..2], &self.uncounted].map(|it| total(it.iter().map(|it| it.calls)));
        match self.uncounted.get(call as usize) {
            Some(&more) => all.add(more),
            None if all.calls >= MANY_CALLS => all.calls *= 1.0 + ratio(uncounted, counted),
            None => {}
        }
        all
    }
}
