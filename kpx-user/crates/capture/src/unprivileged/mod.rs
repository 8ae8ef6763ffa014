//! Stands in for the probes on the kernel where the tracer may load none. It gives the same events, from
//! perf events on the user's own threads or, where even those are forbidden, from /proc.

mod perf_events;
mod polling;
mod tasks;
mod waits;

use std::os::fd::BorrowedFd;

use anyhow::Result;
use kpx_records::KernelSource;

use self::perf_events::PerfEvents;
pub use self::perf_events::{
    STACK_BYTES, TimerSample, check_perf_events, sample_own_thread, sampling,
};
use self::tasks::TaskEvents;
use self::waits::WaitSampler;

/// A thread can start another between the look at /proc and being followed.
const MOST_LOOKS: usize = 4;

pub struct UnprivilegedEvents {
    tasks: TaskEvents,
    perf: Option<PerfEvents>,
    waits: WaitSampler,
}

impl UnprivilegedEvents {
    pub fn new(source: KernelSource, monotonic_ns: fn() -> u64) -> Result<Self> {
        Ok(Self {
            tasks: TaskEvents::new(monotonic_ns),
            perf: (source == KernelSource::PerfEvents)
                .then(PerfEvents::new)
                .transpose()?,
            waits: WaitSampler::default(),
        })
    }

    /// They are readable when events are waiting.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.perf.iter().flat_map(PerfEvents::descriptors)
    }

    /// Starts watching a process, and through it the children that it has from now on.
    pub fn watch(&mut self, pid: u32) -> Result<()> {
        polling::adopt(pid, &mut self.tasks);
        self.follow_new_threads()
    }

    pub fn start_sampling(&mut self, period_ns: u64) -> Result<()> {
        self.perf
            .iter_mut()
            .for_each(|it| it.period_ns = Some(period_ns));
        self.follow_new_threads()
    }

    fn follow_new_threads(&mut self) -> Result<()> {
        let Some(perf) = self.perf.as_mut().filter(|it| it.period_ns.is_some()) else {
            return Ok(());
        };
        for _ in 0..MOST_LOOKS {
            let unfollowed = self.tasks.take_unfollowed();
            if unfollowed.is_empty() {
                break;
            }
            perf.follow(&unfollowed)?;
            // Those that have inherited the events are announced first, and so do not get them twice.
            perf.drain(&mut self.tasks);
            polling::poll(&mut self.tasks);
        }
        Ok(())
    }

    pub fn show_switches(&mut self, are_wanted: bool) {
        self.perf
            .iter_mut()
            .for_each(|it| it.show_switches(are_wanted));
    }

    /// Looks for what has changed, if no perf event would tell.
    pub fn poll(&mut self) {
        if self.perf.is_none() {
            polling::poll(&mut self.tasks);
        }
    }

    /// The events that full rings have lost since the last call. Nothing tells whose they were.
    pub fn take_losses(&mut self) -> u64 {
        self.perf
            .as_mut()
            .map_or(0, |it| std::mem::take(&mut it.lost))
    }

    /// Takes up to `most` events, in the order of their times. Returns whether more are waiting.
    pub fn take(&mut self, most: usize, mut take: impl FnMut(&[u8])) -> bool {
        if let Some(perf) = self.perf.as_mut().filter(|_| !self.tasks.has_due()) {
            perf.drain(&mut self.tasks);
            self.waits.look_at_blocked(&mut self.tasks);
        }
        self.tasks.take(most, |event| {
            self.waits.complete(event);
            take(event);
        })
    }

    pub fn close(&mut self) {
        self.perf = None;
    }
}
