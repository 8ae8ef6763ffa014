//! Takes one process across a gap, of which nothing is known.

use super::WatchedProcess;
use crate::collect::schedstat::SchedstatTracker;
use crate::collect::writer::RecordWriter;
use crate::job::system_call;

impl WatchedProcess {
    /// Keeps a preemption from lasting through the events that a full ring lost.
    pub fn pass_overflow(&mut self, time_ns: u64) {
        if let Some(until_ns) = self.overflowed_until_ns.take_if(|it| *it <= time_ns) {
            (self.threads.values_mut()).for_each(|it| it.account.run_through_loss(until_ns));
        }
    }

    /// Ends its open calls and its interval.
    pub fn begin_gap(&mut self, time_ns: u64, out: &mut RecordWriter) {
        for thread in self.threads.values_mut() {
            thread.account.advance(time_ns);
            self.calls.finish_call(thread, None, &self.code, out);
        }
        self.end_interval(time_ns, out);
    }

    /// Learns from /proc what the threads do now, as an attach does.
    pub fn end_gap(&mut self, time_ns: u64, out: &mut RecordWriter) {
        let process = procfs::process::Process::new(self.record.pid as i32).ok();
        for (&tid, thread) in &mut self.threads {
            thread.account.skip_to(time_ns);
            thread.off_cpu.lose_track();
            thread.timeline.lose_track();
            thread.schedstat = SchedstatTracker::default();
            let task = (process.as_ref()).and_then(|it| it.task_from_tid(tid as i32).ok());
            if let Some(call) = task.and_then(|it| system_call::current(&it)) {
                let (code, regions) = (&mut self.code, &mut self.regions);
                (self.scheduling).adopt_wait(thread, time_ns, call, code, regions, out);
            }
        }
        self.begin(time_ns);
        self.regions.lose_track();
        self.note_loss(0, time_ns, out);
        // The call that would end a pause may have gone unseen.
        self.set_paused(false, time_ns, out);
    }
}
