//! What the sampler does between two ticks: it takes the timers' samples, and looks at blocked threads.

use std::os::fd::{AsFd, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustc_hash::FxHashSet;

use super::thread::SampledThread;
use super::{JobSampler, LEAST_BUSY};
use crate::collect::budget_meter::tracer_cpu_ns;
use crate::collect::event::monotonic_ns;

/// The timers' periods from one look to the next, on average.
const PERIODS_PER_LOOK: u64 = 4;

impl JobSampler {
    /// Samples until the next tick has been made, or `other` is readable. Returns whether it is.
    pub fn run(&mut self, other: BorrowedFd) -> bool {
        // Hosts tick together, so that a report on a running job has as much of each.
        let length_ns = self.tools.pace.tick_ns(self.tick_ns - self.header.start_ns);
        let offset_ns = self.header.start_unix_ns - self.header.start_ns;
        let due_ns =
            (self.tick_ns + offset_ns + length_ns / 2).next_multiple_of(length_ns) - offset_ns;
        let cpu_ns = tracer_cpu_ns();
        let is_readable = loop {
            let look_ns = self.next_look_ns();
            let (is_readable, needs_tick) = self.wait(other, look_ns.min(due_ns));
            let now_ns = monotonic_ns();
            if is_readable || needs_tick || now_ns >= due_ns {
                break is_readable;
            }
            self.take_samples();
            if now_ns >= look_ns {
                self.look(now_ns);
            }
        };
        self.sampling_ns += tracer_cpu_ns() - cpu_ns;
        if !is_readable {
            self.tick();
        }
        is_readable
    }

    fn next_look_ns(&self) -> u64 {
        let mean_ns = PERIODS_PER_LOOK * self.tools.pace.timer_ns();
        match self.threads().any(SampledThread::wants_frequent_looks) {
            true => self.look_ns + fastrand::u64(mean_ns / 2..mean_ns * 3 / 2),
            false => u64::MAX,
        }
    }

    /// Returns whether `other` is readable, and whether the end of a process calls for a tick: the last of the busy
    /// ones has ended, or the last that had a file which the job may now want to remove.
    fn wait(&mut self, other: BorrowedFd, until_ns: u64) -> (bool, bool) {
        let mut polled = vec![PollFd::new(other, PollFlags::POLLIN)];
        // Each one's process and, for a timer, its thread.
        let mut owners = Vec::new();
        for (&pid, sampled) in self.processes.iter().filter(|it| it.1.ended_ns.is_none()) {
            let threads = sampled.threads.iter().filter(|it| it.1.ended_ns.is_none());
            let timers =
                threads.filter_map(|(&tid, it)| Some((Some(tid), it.timer.as_ref()?.as_fd())));
            for (tid, descriptor) in timers.chain(sampled.end.iter().map(|it| (None, it.as_fd()))) {
                polled.push(PollFd::new(descriptor, PollFlags::POLLIN));
                owners.push((pid, tid));
            }
        }
        let timeout_ms = until_ns.saturating_sub(monotonic_ns()).div_ceil(1_000_000);
        poll(
            &mut polled,
            PollTimeout::try_from(timeout_ms).unwrap_or(PollTimeout::MAX),
        )
        .ok();
        let events = Vec::from_iter(
            polled
                .iter()
                .map(|it| it.revents().unwrap_or(PollFlags::empty())),
        );
        let is_any_busy = |it: &Self| it.processes.values().any(|it| it.is_busy(LEAST_BUSY));
        let (was_busy, now_ns) = (is_any_busy(self), monotonic_ns());
        for ((pid, tid), events) in owners
            .into_iter()
            .zip(&events[1..])
            .filter(|it| !it.1.is_empty())
        {
            self.processes.entry(pid).and_modify(|sampled| {
                match tid.and_then(|it| sampled.threads.get_mut(&it)) {
                    Some(thread) if events.contains(PollFlags::POLLHUP) => {
                        thread.note_hang_up(now_ns)
                    }
                    Some(_) => {}
                    None => sampled.ended_ns = Some(now_ns),
                }
            });
        }
        let has_work_ended = was_busy && !is_any_busy(self) && self.allows_one_off_work();
        let has_any_ended = (self.processes.values()).any(|it| it.ended_ns == Some(now_ns));
        (
            !events[0].is_empty(),
            has_work_ended || has_any_ended && self.hinders_a_removal(),
        )
    }

    fn hinders_a_removal(&self) -> bool {
        let files_of = |has_ended: bool| {
            let is_such = |pid| {
                self.processes
                    .get(&pid)
                    .is_some_and(|it| it.ended_ns.is_some() == has_ended)
            };
            let processes = self.table.iter().filter(|it| is_such(it.record.pid));
            let objects = processes
                .flat_map(|it| it.code.space.loaded())
                .map(|it| &it.object);
            FxHashSet::from_iter(objects.filter(|it| it.hinders_removal).map(|it| it.id))
        };
        !files_of(true).is_subset(&files_of(false))
    }

    pub(super) fn take_samples(&mut self) {
        self.each(|sampled, process, tools| sampled.take_samples(process, tools));
    }

    fn look(&mut self, now_ns: u64) {
        let span_ns = now_ns - std::mem::replace(&mut self.look_ns, now_ns);
        let span_ns = span_ns.min(2 * PERIODS_PER_LOOK * self.tools.pace.timer_ns());
        self.each(|sampled, process, tools| {
            sampled.look(process, SampledThread::wants_frequent_looks, tools);
            (sampled.threads.values_mut())
                .for_each(|it| it.ask_for_single_sample(span_ns, &tools.pace));
        });
    }
}
