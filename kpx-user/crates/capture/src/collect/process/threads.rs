//! The starts and ends of a process's threads, and the sums of those that went unannounced.

use kpx_binary::source::SourceFrame;
use kpx_common::events::{BRIEF_NS, BriefSums, Ended, Header, Sample, decode, start};
use kpx_records::Frame;

use procfs::process::Stat;

use super::WatchedProcess;
use crate::collect::regions::Team;
use crate::collect::schedstat::SchedstatTracker;
use crate::collect::thread::WatchedThread;
use crate::collect::time_account::{CostSource, CpuState, ThreadTimeAccount};
use crate::collect::writer::RecordWriter;
use crate::job::{discovery, system_call};

/// Whether a thread is so young that it can end without an event.
fn is_brief(stat: &Stat) -> bool {
    discovery::age_ns(stat) < discovery::nanoseconds(1) + BRIEF_NS
}

impl WatchedProcess {
    /// Takes in the threads that /proc lists and no event has announced. Returns how many of them are
    /// busy: a runtime's helpers sleep from their start, whereas its workers have run.
    pub fn adopt_threads(&mut self, time_ns: u64, out: &mut RecordWriter) -> usize {
        let mut busy = 0;
        let tasks = procfs::process::Process::new(self.record.pid as i32).and_then(|it| it.tasks());
        for task in tasks.into_iter().flatten().flatten() {
            let tid = task.tid as u32;
            // A main thread that has ended still gives the process its name.
            if tid == self.record.pid
                && self.record.name.is_empty()
                && let Ok(stat) = task.stat()
            {
                self.name_thread(tid, stat.comm, out);
            }
            if let (false, Ok(stat)) = (self.threads.contains_key(&tid), task.stat())
                && !matches!(stat.state, 'Z' | 'X')
                && !(self.rows.has_summed_brief() && is_brief(&stat))
            {
                busy += usize::from(stat.state == 'R' || stat.utime + stat.stime > 0);
                self.usage.adopt(&task, &stat);
                let account = ThreadTimeAccount::new(time_ns, CpuState::Running);
                self.add_thread(tid, stat.comm, account, out);
                if let Some((call, thread)) =
                    system_call::current(&task).zip(self.threads.get_mut(&tid))
                {
                    let (code, regions) = (&mut self.code, &mut self.regions);
                    (self.scheduling).adopt_wait(thread, time_ns, call, code, regions, out);
                }
            }
        }
        busy
    }

    pub fn start_thread(&mut self, header: &Header, name: String, out: &mut RecordWriter) {
        if header.subject & start::LATE != 0 {
            self.meet_thread(header, out);
            return self.name_thread(header.tid, name, out);
        }
        let since_ns = header.time_ns.max(self.interval.from_ns);
        let account = ThreadTimeAccount::new(since_ns, CpuState::Runnable);
        self.add_thread(header.tid, name, account, out);
        if let Some(thread) = self.threads.get_mut(&header.tid) {
            thread.schedstat = SchedstatTracker::of_new_thread();
        }
    }

    /// Takes in the thread of an event, if it went unannounced. The probes will tell of its end.
    pub fn meet_thread(&mut self, header: &Header, out: &mut RecordWriter) {
        if !self.threads.contains_key(&header.tid) {
            self.add_running_thread(header.tid, self.record.name.clone(), header.time_ns, out);
        }
    }

    pub fn add_running_thread(
        &mut self,
        tid: u32,
        name: String,
        since_ns: u64,
        out: &mut RecordWriter,
    ) {
        let account =
            ThreadTimeAccount::new(since_ns.max(self.interval.from_ns), CpuState::Running);
        self.add_thread(tid, name, account, out);
    }

    pub(super) fn add_thread(
        &mut self,
        tid: u32,
        name: String,
        mut account: ThreadTimeAccount,
        out: &mut RecordWriter,
    ) {
        if self.scheduling.are_probes_shed {
            account.set_blind(0, true);
        }
        let new = || WatchedThread::new(self.rows.start(tid, tid == self.record.pid), account);
        self.threads.entry(tid).or_insert_with(new);
        self.name_thread(tid, name, out);
    }

    pub fn name_thread(&mut self, tid: u32, name: String, out: &mut RecordWriter) {
        if tid == self.record.pid && name != self.record.name {
            self.record.name.clone_from(&name);
            self.write_record(out);
        }
        if let Some(thread) = self.threads.get(&tid) {
            self.rows.name(thread.row, tid, name, out);
        }
    }

    pub fn take_thread_end(&mut self, bytes: &[u8], out: &mut RecordWriter) {
        let Ended {
            header,
            usage,
            peak_pages,
        } = decode(bytes);
        self.usage.peak_bytes =
            Some(peak_pages * procfs::page_size()).filter(|&it| self.residency.is_own_peak(it));
        self.usage.end_thread(
            header.tid,
            (bytes.len() > size_of::<Header>()).then_some(usage),
        );
        self.end_thread(header.tid, header.time_ns, out);
    }

    pub fn end_thread(&mut self, tid: u32, time_ns: u64, out: &mut RecordWriter) {
        if tid == self.record.pid || self.threads.get(&tid).is_some_and(|it| it.has_entered_mpi) {
            self.read_counters(out);
        }
        let Some(mut thread) = self.threads.remove(&tid) else {
            return;
        };
        let last = thread.close(self.interval.from_ns, time_ns);
        let lived_ns = time_ns.saturating_sub(self.interval.from_ns + last.started_late_ns);
        self.rows.end(thread.row, lived_ns);
        self.interval.ended_threads.push((last, time_ns));
        (self.calls).end_thread(&mut thread, tid, time_ns, &self.code, out);
        self.inherit_spending(thread.account.spent_ns, thread.account.displaced_ns);
    }

    pub(super) fn end_all_threads(&mut self, time_ns: u64, out: &mut RecordWriter) {
        for tid in self.threads.keys().copied().collect::<Vec<_>>() {
            self.end_thread(tid, time_ns, out);
        }
        self.end_interval(time_ns, out);
    }

    /// The governor asks the living threads, so the main one answers for those that it has started.
    fn inherit_spending(&mut self, spent_ns: u64, displaced_ns: u64) {
        if let Some(main) = self.threads.get_mut(&self.record.pid) {
            main.account.spent_ns += spent_ns;
            main.account.displaced_ns += displaced_ns;
        }
    }

    /// For a thread or child that went unannounced.
    pub(super) fn owe_for_brief(&mut self, source: CostSource, cost_ns: u64) {
        let brief = &mut self.rows.brief;
        *match source {
            CostSource::Probe => &mut brief.probes_ns,
            CostSource::Sample => &mut brief.sampling_ns,
            CostSource::Switch => &mut brief.scheduler_ns,
        } += cost_ns;
        // The governor knows of sampling without being told, and many of these can run at once.
        if !matches!(source, CostSource::Sample) {
            self.inherit_spending(cost_ns, 0);
        }
    }

    /// Counts the time that a sample of one of those stands for.
    pub fn time_brief_sample(&mut self, sample: &Sample, period_ns: u64, tick_ns: u64) {
        let (weight, time_ns) = (u64::from(sample.weight), sample.header.time_ns);
        self.samples.count(sample);
        self.owe_for_brief(CostSource::Sample, weight * tick_ns);
        let brief = &mut self.rows.brief;
        brief.sampled_ns += weight * period_ns;
        let (first_ns, last_ns) = brief.span_ns.unwrap_or((time_ns, time_ns));
        brief.span_ns = Some((first_ns.min(time_ns), last_ns.max(time_ns)));
    }

    /// For the time on a CPU of those that were not even sampled. A frame that says so stands for their stacks.
    pub fn add_unsampled_work(&mut self, time_ns: u64, period_ns: u64, out: &mut RecordWriter) {
        let name = SourceFrame {
            function: Some("[too brief to sample]".to_owned()),
            ..SourceFrame::default()
        };
        let location = out.locations.script_location(name, 0, &mut out.sink);
        let frame = out.frame(Frame {
            location,
            ..Frame::default()
        });
        self.add_brief_samples(
            frame,
            Team::default(),
            ((time_ns + period_ns / 2) / period_ns) as u32,
        );
        self.rows.brief.sampled_ns += time_ns;
        self.rows.brief.is_counted = true;
    }

    pub fn add_brief_samples(&mut self, frame: u32, team: Team, weight: u32) {
        *self.rows.brief.samples.entry((frame, team)).or_default() += weight;
    }

    /// Takes those that have ended since the last call, and what their probes cost.
    pub fn add_brief_sums(&mut self, sums: &BriefSums, cost_ns: u64, out: &mut RecordWriter) {
        self.rows.brief.ended += sums.tasks;
        self.usage.add(sums.usage);
        // About half is paid in starting them.
        let main = self.threads.get_mut(&self.record.pid);
        let paid_ns = main.map_or(0, |it| it.account.pay_for_past(cost_ns / 2));
        self.owe_for_brief(CostSource::Probe, cost_ns - paid_ns);
        if sums.processes > 0 && !std::mem::replace(&mut self.record.sums_children, true) {
            self.write_record(out);
        }
    }
}
