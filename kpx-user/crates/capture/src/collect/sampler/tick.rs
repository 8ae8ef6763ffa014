//! At a tick the sampler reads the kernel's totals, ends every process's interval, and settles the budget.

use std::collections::BTreeMap;

use kpx_records::{Content, Gap, Progress};

use super::process::is_task;
use super::thread::SampledThread;
use super::{JobSampler, LEAST_BUSY};
use crate::collect::budget_meter::tracer_cpu_ns;
use crate::collect::event::monotonic_ns;

/// A shorter span does not tell.
const SHORTEST_SPAN_NS: u64 = 100_000_000;
/// With less than this share, nothing in a job runs.
const LEAST_RUNNING: f64 = 0.01;
/// The share of the work from which the reader is told that it has no stacks.
const MUCH_UNSEEN: f64 = 0.1;
const UNSEEN: &str = "much of the work was in threads or processes too brief to sample; it counts as computing, and is missing from the profile";

impl JobSampler {
    pub(super) fn tick(&mut self) {
        let cpu_ns = tracer_cpu_ns();
        self.take_samples();
        let (sampled_ns, now_ns, uid) = (tracer_cpu_ns(), monotonic_ns(), self.uid);
        let (mut ends, mut ended_threads) = (BTreeMap::new(), Vec::new());
        self.each(|sampled, process, tools| {
            let end_ns = sampled.read(process, uid, now_ns, tools);
            ends.extend(end_ns.map(|it| (process.record.pid, it)));
        });
        let now_ns = self.steps_end_ns(&ends).unwrap_or(now_ns);
        let span_ns = now_ns - self.tick_ns;
        ends.values_mut().for_each(|it| *it = now_ns.min(*it));
        self.each(|sampled, process, _| {
            let pid = process.record.pid;
            let ended = sampled.read_threads(process, *ends.get(&pid).unwrap_or(&now_ns));
            ended_threads.extend(ended.into_iter().map(|it| (pid, it)));
        });
        for pid in ends.keys() {
            let child = &self.processes[pid];
            let (parent, explained_ns) = (child.parent(), child.explained_ns);
            self.processes
                .entry(parent)
                .and_modify(|it| it.explained_ns += explained_ns);
        }
        let busy = self
            .threads()
            .map(SampledThread::running_share)
            .sum::<f64>();
        self.note_progress(busy, now_ns);
        let timers_ns = self.record(busy, now_ns);
        for (pid, (tid, end_ns)) in ended_threads {
            self.processes
                .entry(pid)
                .and_modify(|it| drop(it.threads.remove(&tid)));
            (self.table.get_mut(pid).into_iter())
                .for_each(|it| it.end_thread(tid, end_ns, &mut self.tools.out));
        }
        for (&pid, &(mut end_ns)) in &ends {
            self.processes.remove(&pid);
            // No record may have a time within a gap that is not written yet.
            if let Some(process) = self
                .table
                .get_mut(pid)
                .filter(|_| self.recorded_ns < now_ns)
            {
                end_ns = self.recorded_ns;
                process.begin(end_ns);
            }
            self.table
                .end(pid, None, end_ns, &mut None, &mut self.tools.out);
        }
        if !ends.is_empty() {
            self.tools.scanner.release(&self.table);
        }
        if self.recorded_ns == now_ns {
            self.each(|_, process, tools| {
                process.samples.take_ticks();
                process.residency.read_if_due(process.record.pid);
                process.end_interval(now_ns, &mut tools.out);
            });
        }
        self.tick_ns = now_ns;
        self.flush(Progress::default());

        self.settle(span_ns, busy, timers_ns, [cpu_ns, sampled_ns]);
    }

    /// Charges a span to the budget, and does the one-off work that is then affordable. Takes the sampler's CPU time
    /// at the tick's start, and after its samples.
    fn settle(&mut self, span_ns: u64, busy: f64, timers_ns: u64, [cpu_ns, sampled_ns]: [u64; 2]) {
        let (pace, ticked_ns) = (&mut self.tools.pace, tracer_cpu_ns());
        pace.review_sampling(
            span_ns,
            busy,
            std::mem::take(&mut self.sampling_ns) + sampled_ns - cpu_ns,
        );
        pace.review_tick(ticked_ns - sampled_ns);
        pace.charge(
            span_ns,
            timers_ns + ticked_ns - std::mem::replace(&mut self.charged_ns, ticked_ns),
        );
        self.each(|sampled, process, tools| {
            sampled.fit_timers(process, &tools.pace);
            if process.needs_scan && tools.pace.allows_one_off_work() {
                tools.scanner.examine(process, &mut tools.out);
            }
        });
        if !self.waiting.is_empty() && self.allows_one_off_work() {
            self.adopt();
        }
        self.tools
            .scanner
            .conclude(&mut self.table, &mut self.tools.out);
    }

    /// When the last task ended, if all have. The span ends there, as the rest lies between two steps.
    fn steps_end_ns(&self, ends: &BTreeMap<u32, u64>) -> Option<u64> {
        let tasks = self.table.iter().filter(|it| is_task(it));
        let ends: Option<Vec<_>> = tasks.map(|it| ends.get(&it.record.pid)).collect();
        let threads = self.table.iter().flat_map(|it| it.threads.values());
        let recorded_ns = threads.map(|it| it.account.since_ns());
        Some(recorded_ns.fold(self.tick_ns.max(*ends?.into_iter().max()?), u64::max))
    }

    /// Puts the spans that were read into the accounts, or leaves them out. Returns the most that its timer cost a thread.
    fn record(&mut self, busy: f64, now_ns: u64) -> u64 {
        let has_task = self.table.iter().any(is_task);
        self.has_steps |= has_task;
        let span_ns = now_ns - self.tick_ns;
        let is_idle = busy < LEAST_BUSY || span_ns < SHORTEST_SPAN_NS;
        if self.processes.is_empty()
            || !has_task
                && is_idle
                && (self.has_steps || !self.waiting.is_empty() && !self.allows_one_off_work())
        {
            self.leave_out(now_ns);
            return 0;
        }
        // Only now is it known to lie between two parts of the job.
        if self.has_recorded && self.recorded_ns < self.tick_ns {
            for to_ns in [None, Some(self.tick_ns)] {
                self.tools.out.put(Content::Gap(Gap {
                    from_ns: self.recorded_ns,
                    to_ns,
                }));
            }
        }
        (self.recorded_ns, self.has_recorded) = (now_ns, true);
        let cpus = self
            .header
            .host
            .as_ref()
            .map_or(1, |it| it.cpus.len() as u64);
        let (most_ns, has_steps) = (cpus * span_ns, self.has_steps);
        let (mut timers_ns, [mut work_ns, mut unseen_ns]) = (0, self.work_ns);
        self.each(|sampled, process, tools| {
            sampled.look(process, |it| !it.wants_frequent_looks(), tools);
            for (tid, thread) in &mut sampled.threads {
                let cost_ns = process
                    .threads
                    .get_mut(tid)
                    .map(|it| thread.record(it, &tools.pace));
                timers_ns = timers_ns.max(cost_ns.unwrap_or(0));
                work_ns += thread.running_ns();
            }
            let own_ns = sampled.take_unseen_ns(most_ns);
            // A launcher's is that of ranks, which may have been waiting in MPI.
            if own_ns > 0 && (!has_steps || is_task(process)) {
                process.add_unsampled_work(own_ns, tools.pace.period_ns, &mut tools.out);
                (work_ns, unseen_ns) = (work_ns + own_ns, unseen_ns + own_ns);
            }
        });
        self.work_ns = [work_ns, unseen_ns];
        if unseen_ns as f64 > (MUCH_UNSEEN * work_ns as f64).max(1e9) {
            self.tools.out.warn(UNSEEN.to_owned());
        }
        timers_ns
    }

    /// Leaves out the time since the last tick.
    pub(super) fn leave_out(&mut self, now_ns: u64) {
        self.each(|sampled, process, _| {
            sampled.take_unseen_ns(u64::MAX);
            (process.threads.values_mut()).for_each(|it| it.account.skip_to(now_ns));
            process.begin(now_ns);
        });
    }

    /// A rank spins while it waits, so only its stacks tell.
    fn note_progress(&mut self, busy: f64, now_ns: u64) {
        let runs_brief_steps = self.has_steps
            && !self.table.iter().any(is_task)
            && (self.processes.is_empty() || self.processes.values().any(|it| it.has_reaped));
        let mut has_moved =
            runs_brief_steps || self.table.ranks().next().is_none() && busy >= LEAST_RUNNING;
        self.each(|sampled, process, _| {
            has_moved |= std::mem::take(&mut sampled.has_moved) && process.is_rank()
        });
        if has_moved || !self.waiting.is_empty() {
            self.quiet_since_ns = now_ns;
        }
    }
}
