//! Follows execs and library loads, through which a process becomes a rank, and launch mode's stops at them.

use kpx_records::mark;
use log::info;

use super::Collector;
use crate::collect::event::monotonic_ns;
use crate::collect::process::WatchedProcess;
use crate::job::discovery;
use crate::job::launch::{self, Stop};

impl Collector {
    /// Also examines the processes that no event has pointed to.
    pub(super) fn review_code(&mut self) {
        self.scanner.review(&mut self.table, &mut self.out);
        self.follow_code();
    }

    /// Gives the processes that have loaded libraries, or were examined meanwhile, their probes.
    pub(super) fn follow_code(&mut self) {
        self.scanner.follow_loads(&mut self.table, &mut self.out);
        while let Some(outcome) = self.scanner.conclude(&mut self.table, &mut self.out) {
            self.control.probes_stale |= outcome.probes_stale;
            let pids = outcome.new_ranks.iter().map(|it| it.0);
            pids.for_each(|pid| self.choose_call_source(pid));
            if !self.has_begun() {
                return;
            }
            let follows_pcontrol = self.table.follows_pcontrol();
            for &pid in &outcome.scanned {
                self.table
                    .get_mut(pid)
                    .inspect(|it| it.reconfigure_recorder(follows_pcontrol));
            }
            if self.control.probes_stale {
                self.sync_links();
            }
            for (pid, since_ns) in outcome.new_ranks {
                self.announce_rank(pid, since_ns);
            }
            for pid in outcome
                .new_launchers
                .into_iter()
                .filter(|_| self.header.launched)
            {
                if let Some(process) = self.table.get_mut(pid)
                    && !process.hold.is_followed
                    && !process.hold.is_released
                {
                    process.hold.is_followed = launch::follow(process.threads.keys().copied());
                }
            }
            // They may have loaded more while their loaders' probes were being placed.
            for pid in outcome.scanned {
                if let Some(process) = self.table.get_mut(pid).filter(|it| it.needs_scan) {
                    self.scanner.examine(process, &mut self.out);
                }
            }
        }
    }

    /// Notes that a process has become a rank, and has its probes.
    fn announce_rank(&mut self, pid: u32, since_ns: Option<u64>) {
        let Some(process) = self.table.get_mut(pid) else {
            return;
        };
        let now_ns = monotonic_ns();
        process.mark(mark::Kind::MpiProbed, now_ns, &mut self.out);
        // A script's serial tools can map MPI too, and lose at most an `MPI_Init` of their own.
        let is_tool = process.hold.is_followed && process.record.world_rank.is_none();
        let is_held = process.hold.at_loads
            || process.carries_recorder() && self.recorders.expects_greetings();
        if !is_held && !is_tool && !std::mem::replace(&mut self.has_warned_of_late_load, true) {
            let blind_ms = (now_ns - since_ns.unwrap_or(now_ns).min(now_ns)) as f64 / 1e6;
            self.out.warn(format!("MPI was loaded after the attach, which leaves a blind interval until its calls are seen: {blind_ms:.0} ms in process {pid}"));
        }
    }

    /// For a thread that launch mode holds: places its process's probes. Returns whether to hold it again.
    pub(in crate::collect) fn prepare(&mut self, tid: u32, stop: Stop) -> bool {
        let noticed_ns = monotonic_ns();
        self.drain();
        let pid = (self.table.process_of(tid)).or_else(|| discovery::process_of(tid).ok());
        let Some(process) = pid.and_then(|pid| self.table.get_mut(pid)) else {
            return false;
        };
        let (pid, is_beginning) = (process.record.pid, process.hold.is_at_exec);
        process.hold.is_followed = !process.hold.is_released;
        if stop == Stop::Exec && process.hold.is_followed && process.is_stale() {
            self.scanner.examine(process, &mut self.out);
        }
        self.follow_code();
        let Some(process) = self.table.get_mut(pid) else {
            return false;
        };
        let (hold, now_ns) = (&mut process.hold, monotonic_ns());
        match stop {
            Stop::Exec => hold.begin(now_ns - noticed_ns),
            Stop::Load if is_beginning => hold.begin(now_ns - noticed_ns),
            Stop::Load | Stop::Signal => hold.waste(now_ns - noticed_ns),
            Stop::Start => {}
        }
        hold.is_at_exec = stop == Stop::Exec;
        if let Some(thread) = process.threads.get_mut(&tid) {
            thread.account.end_hold(noticed_ns, now_ns);
        }
        let why_not = match stop {
            _ if process.is_rank() && !may_be_launcher(process) => Some("it is a rank"),
            // Holding it could block the tracer in a read of the job's code, and so hold it for good.
            Stop::Exec if serves_files(process) => Some("it serves a file system"),
            _ => (process.hold.is_spent(self.header.budget))
                .then_some("its stops cost too much, and have led to no rank"),
        };
        if let Some(why) = why_not.filter(|_| process.hold.is_followed) {
            info!("{process} is no longer held: {why}");

            if process.hold.release() {
                self.scanner.plan_loads(process, now_ns);
                (self.control.probes.iter_mut())
                    .for_each(|it| it.configure(pid, &process.target.settings));
            }
        }
        process.hold.is_followed
    }
}

fn serves_files(process: &WatchedProcess) -> bool {
    let program = process.code.space.executable();
    program.is_some_and(|it| {
        !(it.object.image)
            .symbols_starting(&["fuse_session_", "fuse_main_real"])
            .is_empty()
    })
}

/// A tool that is preloaded for the whole job brings MPI into its launcher too.
fn may_be_launcher(process: &WatchedProcess) -> bool {
    process.record.launcher_rank.is_none() && !process.code.names_runtime()
}
