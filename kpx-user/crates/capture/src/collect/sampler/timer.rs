//! A timer that follows one thread, and takes its stack each time that it has run for a period.
//!
//! It is not inherited, so a fork costs nothing more, and it interrupts no other job.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use perf_event_open::config::{Cpu, Proc, WakeUpOn};
use perf_event_open::count::Counter;
use perf_event_open::event::sw::Software;
use perf_event_open::sample::Sampler;

use crate::unprivileged::{STACK_BYTES, TimerSample, sampling};

/// A ring has 2 to such a power of pages: room for 15 samples, or for one.
const RING_ORDER: u8 = 6;
const SINGLE_RING_ORDER: u8 = 3;
const SAMPLES_PER_WAKE: u32 = 12;
/// When a single sample comes. The thread has just been interrupted, and needs a while to forget that.
const SINGLE_SAMPLE_NS: std::ops::Range<u64> = 100_000..300_000;

pub struct Timer {
    counter: Counter,
    ring: Sampler,
    /// The periods that each sample stands for.
    pub weight: u32,
    pub is_single: bool,
    pub is_spent: bool,
}

impl Timer {
    pub fn repeating(tid: u32, period_ns: u64, weight: u32) -> io::Result<Self> {
        let mut options = sampling(period_ns * u64::from(weight), true);
        options.wake_up.on = WakeUpOn::Bytes(SAMPLES_PER_WAKE * STACK_BYTES);
        let counter = Counter::new(Software::CpuClock, (Proc(tid), Cpu::ALL), options)?;
        let ring = counter.sampler(RING_ORDER)?;
        Ok(Self {
            counter,
            ring,
            weight,
            is_single: false,
            is_spent: false,
        })
    }

    pub fn single(tid: u32, weight: u32) -> io::Result<Self> {
        let mut options = sampling(fastrand::u64(SINGLE_SAMPLE_NS), true);
        (options.enable, options.wake_up.on) = (false, WakeUpOn::Samples(1));
        let counter = Counter::new(Software::CpuClock, (Proc(tid), Cpu::ALL), options)?;
        let ring = counter.sampler(SINGLE_RING_ORDER)?;
        ring.enable_counter_with(1)?;
        Ok(Self {
            counter,
            ring,
            weight,
            is_single: true,
            is_spent: false,
        })
    }

    pub fn reweigh(&mut self, period_ns: u64, weight: u32) {
        if self.ring.sample_on(period_ns * u64::from(weight)).is_ok() {
            self.weight = weight;
        }
    }

    /// The thread's time on a CPU since the timer began. Unlike /proc, it knows that after the thread's end.
    pub fn running_ns(&self) -> Option<u64> {
        Some(self.counter.stat().ok()?.count)
    }

    pub fn drain(&self, mut take: impl FnMut(TimerSample)) {
        let Some(mut records) = self.ring.iter().map(|it| it.into_cow()) else {
            return;
        };
        while let Some(record) = records.lending_next() {
            if let Some(mut taken) = TimerSample::read(record.as_raw().as_bytes()) {
                taken.sample.weight = self.weight;
                take(taken);
            }
        }
    }
}

/// Readable when samples are waiting, and hung up when the thread has ended.
impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.counter.file().as_fd()
    }
}
