//! One watched process: its threads, and the trackers that fold its events into records.

mod calls;
mod file_events;
mod files;
mod gap;
mod interval;
mod loads;
mod memory;
mod parts;
mod pcontrol;
mod recorded;
mod sampling;
mod scheduling;
mod thread_rows;
mod threads;

use std::fmt;

use kpx_common::capture::role;
use kpx_common::events::{Allocator, Enter, Exit, Header, slot};
use kpx_common::handles::Shape;
use kpx_common::network::Connection;
use kpx_common::settings::at_load;
use kpx_records::calls::ProbeId;
use kpx_records::{Content, Mark, mark};

use self::calls::ProcessCalls;
use self::interval::OpenInterval;
use self::loads::PendingLoads;
use self::memory::MemoryTracker;
use self::parts::IntervalParts;
pub use self::pcontrol::{FEWEST_INTERVALS, INTERVAL_NS, PcontrolUse};
use self::recorded::Recorded;
use self::sampling::SampleTracker;
use self::scheduling::SchedulingTracker;
use self::thread_rows::ThreadRows;
use super::code::ProcessCode;
use super::event::decode;
use super::hold::Hold;
use super::network::Connections;
use super::regions::RegionTracker;
use super::residency::ResidencyTracker;
use super::stack_walker::StackWalker;
use super::thread::Threads;
use super::time_account::{CostSource, CpuState, ThreadTimeAccount};
use super::usage::UsageTracker;
use super::writer::RecordWriter;
use crate::job::cgroup;
use crate::probes::costs::{CallCost, ProbeCosts};
use crate::probes::governor::Shedding;
use crate::probes::target::ProbeTarget;
use crate::runtimes::library;

pub struct WatchedProcess {
    pub record: kpx_records::Process,
    pub target: ProbeTarget,
    pub code: ProcessCode,
    /// 0 if it was there before it was watched.
    pub forked_ns: u64,
    /// Its ring was full until then, and the events before that are still being taken.
    pub overflowed_until_ns: Option<u64>,
    /// All its mappings have to be read again.
    pub needs_scan: bool,
    pub loads: PendingLoads,
    pub hold: Hold,
    /// A rank's child has the rank's mappings and variables, but is no rank.
    pub forked_from_rank: bool,
    /// A rank is among its ancestors.
    pub is_below_rank: bool,
    /// Its code has been examined since its fork or exec.
    pub is_scanned: bool,
    /// It has been seen to return from `MPI_Init` or, with sessions, from any call.
    pub is_initialised: bool,
    pub threads: Threads,
    rows: ThreadRows,
    interval: OpenInterval,
    pub parts: IntervalParts,
    pub calls: ProcessCalls,
    /// Its recorder, if that serves.
    pub recorded: Option<Box<Recorded>>,
    /// Without a budget, the user wants every call.
    pub wants_every_call: bool,
    pub samples: SampleTracker,
    pub scheduling: SchedulingTracker,
    pub regions: RegionTracker,
    pub memory: MemoryTracker,
    connections: Connections,
    usage: UsageTracker,
    pub residency: ResidencyTracker,
}

impl fmt::Display for WatchedProcess {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "process {} ({})",
            self.record.pid, self.record.name
        )
    }
}

/// Its life and its intervals.
impl WatchedProcess {
    pub fn new(record: kpx_records::Process, from_ns: u64) -> Self {
        let (id, pid) = (record.id, record.pid);
        Self {
            record,
            target: ProbeTarget::new(pid),
            code: ProcessCode::new(pid),
            forked_ns: 0,
            overflowed_until_ns: None,
            needs_scan: true,
            loads: PendingLoads::default(),
            hold: Hold::default(),
            forked_from_rank: false,
            is_below_rank: false,
            is_scanned: false,
            is_initialised: false,
            threads: Threads::default(),
            rows: ThreadRows::new(id),
            interval: OpenInterval::new(from_ns),
            parts: IntervalParts::default(),
            calls: ProcessCalls::new(id),
            recorded: None,
            wants_every_call: false,
            samples: SampleTracker::default(),
            scheduling: SchedulingTracker::new(id),
            regions: RegionTracker::default(),
            memory: MemoryTracker::new(id),
            connections: Connections::default(),
            usage: UsageTracker::default(),
            residency: ResidencyTracker::default(),
        }
    }

    pub fn is_rank(&self) -> bool {
        self.target.library.is_some()
    }

    /// Whether it is a rank or counts under one, as a launcher does not.
    pub fn is_in_rank(&self) -> bool {
        self.is_rank() || self.is_below_rank
    }

    /// Whether its code has changed since it was examined.
    pub fn is_stale(&self) -> bool {
        self.needs_scan || !self.is_scanned || self.loads.grown_to.is_some()
    }

    pub fn carries_recorder(&self) -> bool {
        (self.code.space.loaded().iter()).any(|it| library::is_recorder(&it.object))
    }

    pub fn has_loader_probe(&self) -> bool {
        self.target.settings.at_load != at_load::UNPROBED
    }

    /// A child has its parent's code, so its own mappings need not be read.
    pub fn inherit(&mut self, parent: &Self) {
        self.forked_from_rank = parent.forked_from_rank || parent.is_rank();
        self.code.space = parent.code.space.clone();
        self.needs_scan = parent.is_stale() || !parent.has_loader_probe();
        self.loads.has_unloaded = parent.loads.has_unloaded;
        self.record.launcher_rank = parent.record.launcher_rank;
        self.record.command = parent.record.command;
    }

    pub fn write_record(&self, out: &mut RecordWriter) {
        out.put(Content::Process(self.record.clone()));
    }

    /// Says which probes are gone as of the events that come next.
    pub fn expect_shedding(&mut self, shedding: &Shedding) {
        self.scheduling.are_probes_shed = shedding.is_shed(ProbeId::SCHEDULER);
        self.regions.are_forks_shed = shedding.shed().any(ProbeId::is_fork);
    }

    pub fn interval_from_ns(&self) -> u64 {
        self.interval.from_ns
    }

    /// Discards the time before the trace's start.
    pub fn begin(&mut self, start_ns: u64) {
        self.interval.from_ns = start_ns;
        self.scheduling.files.forget_misses();
        for thread in self.threads.values_mut() {
            thread.off_cpu.close(&mut thread.account, start_ns);
            thread.off_cpu.restart_wait();
        }
    }

    /// For a process that was there before the trace, just before that begins.
    pub fn restart_counters(&mut self) {
        self.usage.restart(self.record.pid);
        self.residency.read(self.record.pid);
    }

    /// An exec leaves one thread, with the process's id, and nothing of any runtime.
    pub fn exec(&mut self, time_ns: u64, out: &mut RecordWriter) {
        let pid = self.record.pid;
        self.end_all_threads(time_ns, out);
        let account = ThreadTimeAccount::new(self.interval.from_ns, CpuState::Running);
        self.add_thread(pid, self.record.name.clone(), account, out);
        // The link on the loader outlasts an exec, and a new one would take long.
        let loader = self.target.loader.take();
        (self.target, self.code) = (ProbeTarget::new(pid), ProcessCode::new(pid));
        (self.target.loader, self.loads) = (loader, PendingLoads::default());
        self.loads.since_ns = Some(time_ns);
        (self.calls, self.recorded) = (ProcessCalls::new(self.record.id), None);
        self.memory.data_objects.clear();
        self.residency.unwritten.clear();
        self.regions.clear();
        self.scheduling.clear();
        (self.needs_scan, self.forked_from_rank) = (true, false);
        self.is_scanned = false;
    }

    /// `wait_status` is `None` if the end was not seen.
    pub fn end(mut self, wait_status: Option<i32>, time_ns: u64, out: &mut RecordWriter) {
        self.end_all_threads(time_ns, out);
        if wait_status.is_some() {
            out.put(Content::Usage(self.usage.record(self.record.id)));
        }
        self.record.end = Some(kpx_records::End {
            status: wait_status
                .filter(|&status| libc::WIFEXITED(status))
                .map(|status| libc::WEXITSTATUS(status)),
            signal: wait_status
                .filter(|&status| libc::WIFSIGNALED(status))
                .map(|status| libc::WTERMSIG(status)),
            in_call: self.calls.last_call,
        });
        self.write_record(out);
    }

    /// Ends the last interval of a process that goes on running.
    pub fn detach(&mut self, time_ns: u64, out: &mut RecordWriter) {
        self.residency.read(self.record.pid);
        self.end_interval_now(time_ns, out);
        (self.usage).end_live_threads(self.record.pid, |tid| self.threads.contains_key(&tid));
        if self.usage.is_whole() {
            out.put(Content::Usage(self.usage.record(self.record.id)));
        }
    }

    pub fn mark(&mut self, kind: mark::Kind, time_ns: u64, out: &mut RecordWriter) {
        if kind == mark::Kind::FinalizeEntry {
            self.read_counters(out);
        }
        if matches!(kind, mark::Kind::InitReturn | mark::Kind::FinalizeEntry) {
            self.residency.read(self.record.pid);
        }
        self.end_interval(time_ns, out);
        (self.threads.values_mut()).for_each(|thread| thread.off_cpu.restart_wait());
        self.parts.has_finalized |= kind == mark::Kind::FinalizeEntry;

        out.put(Content::Mark(Mark {
            process: self.record.id,
            time_ns: self.interval.from_ns,
            kind: kind.into(),
        }));
    }

    pub fn end_interval_now(&mut self, now_ns: u64, out: &mut RecordWriter) {
        self.read_counters(out);
        self.end_met_threads(out);
        self.residency.read_if_due(self.record.pid);
        for (&tid, thread) in &mut self.threads {
            thread.read_schedstat(self.record.pid, tid, now_ns);
        }
        self.end_interval(now_ns, out);
    }

    pub fn end_interval(&mut self, time_ns: u64, out: &mut RecordWriter) {
        let (pid, mut interval) = (
            self.record.pid,
            self.interval.close(self.record.id, time_ns),
        );
        let stray_ns = self.rows.take_stray_cost_ns();
        if let Some(main) = self.threads.get_mut(&pid) {
            main.account.owe(CostSource::Switch, stray_ns);
        }
        for (&tid, thread) in &mut self.threads {
            (interval.threads).push(thread.close(interval.from_ns, interval.to_ns));
            (self.calls).end_interval(thread, tid, interval.to_ns, &self.code, out);
        }
        let span_ns = (interval.from_ns, interval.to_ns);
        (interval.threads).extend(self.rows.close(span_ns, (pid, &self.record.name), out));
        self.put_sites(&mut interval);
        (self.recorded.iter_mut())
            .for_each(|it| it.end_interval(&mut interval, self.wants_every_call));
        interval.forks = self.regions.take_forks();
        interval.residency = std::mem::take(&mut self.residency.unwritten);
        self.scheduling.files.end_interval(&mut interval);
        out.files.write_groups(&mut out.sink);
        interval.cpus = self.samples.take_cpus();
        // A hypervisor can delay an idle CPU too, so the control group has to confirm it.
        if !self.record.throttled
            && interval::looks_throttled(&interval)
            && cgroup::has_been_throttled(pid)
        {
            self.record.throttled = true;
            self.write_record(out);
        }
        (self.memory).end_interval(pid, |tid| self.threads.contains_key(&tid), out);
        out.put(Content::Interval(interval));
    }

    pub fn note_loss(&mut self, events: u64, time_ns: u64, out: &mut RecordWriter) {
        self.pass_overflow(time_ns);
        self.interval.lost_events += events;
        self.memory.lose_track(time_ns);
        self.calls.tracker.lose_track(true);
        self.calls.tracker.communicators.lose_track();
        self.adopt_threads(time_ns, out);
        self.needs_scan = true;
    }

    /// Gives up on the open calls that came in through these links, whose exit will not come.
    pub fn abandon_calls(&mut self, links: &[u16], time_ns: u64, out: &mut RecordWriter) {
        for thread in self.threads.values_mut() {
            if (thread.open.as_ref()).is_some_and(|open| links.contains(&open.enter.link)) {
                thread.account.change(time_ns, thread.account.cpu());
                self.calls.finish_call(thread, None, &self.code, out);
            }
        }
    }
}

/// Its probes' events. A result is the probe's cost, for the governor; `None` for an unknown thread.
impl WatchedProcess {
    pub fn take_enter(
        &mut self,
        enter: &Enter,
        costs: &ProbeCosts,
        walker: &mut StackWalker,
        out: &mut RecordWriter,
    ) -> Option<u64> {
        let cost = costs.adjusted(self.warm_cost(&enter.header), enter.warm_up_ns);
        if let Some(rank) = self.calls.first_world_rank(enter, &self.code) {
            self.learn_world_rank(rank, enter.shape, out);
        }
        let thread = self.threads.get_mut(&enter.header.tid)?;
        let stack = thread.arrays.get(slot::CALLER_STACK, enter.header.detail);
        let location = self.code.call_site(enter, stack, walker, out);
        if let Some(mark) = self
            .calls
            .enter(enter, location, cost, thread, &self.code, out)
        {
            self.mark(mark, enter.header.time_ns, out);
        }
        Some(cost.total_ns())
    }

    /// MPI knows better than variables, which a rank may have inherited.
    fn learn_world_rank(&mut self, rank: u32, world: Shape, out: &mut RecordWriter) {
        if self.record.world_rank != Some(rank)
            && (self.record.world_rank.is_some() || world.size > 1)
        {
            self.record.world_rank = Some(rank);
            self.write_record(out);
        }
    }

    pub fn take_exit(&mut self, exit: &Exit, costs: &ProbeCosts, out: &mut RecordWriter) {
        self.is_initialised = true;
        let warm = self.warm_cost(&exit.header);
        let cost = |warm_up_ns| costs.adjusted(warm, warm_up_ns);
        if let Some(thread) = self.threads.get_mut(&exit.header.tid)
            && let Some(mark) = self.calls.exit(exit, cost, thread, &self.code, out)
        {
            self.mark(mark, exit.header.time_ns, out);
        }
    }

    /// For a counter or a fork.
    pub fn take_hit(
        &mut self,
        header: &Header,
        bytes: &[u8],
        costs: &ProbeCosts,
        out: &mut RecordWriter,
    ) -> Option<u64> {
        match ProbeId(header.subject).counter() {
            Some(counter) => self.interval.count_hit(counter),
            None => self.regions.fork(&decode(bytes), &mut self.code, out),
        }
        let cost = costs.adjusted(self.warm_cost(header), header.detail.into());
        self.owe_probe(header, cost.total_ns())
    }

    pub fn take_allocation(
        &mut self,
        event: &Allocator,
        costs: &ProbeCosts,
        walker: &mut StackWalker,
    ) -> Option<u64> {
        let (header, role) = (&event.header, event.role as u16);
        let stack = match role {
            role::FREE | role::ALLOCATED => &[],
            _ => (self.threads.get(&header.tid)?.arrays).get(slot::CALLER_STACK, header.detail),
        };
        (self.memory).take_allocation(event, stack, &self.code.space, walker);
        let stepping_ns = if role == role::ALLOCATED {
            costs.step_ns
        } else {
            0
        };
        let cost = costs.adjusted(self.warm_cost(header), header.detail.into());
        self.owe_probe(header, cost.total_ns() + u64::from(stepping_ns))
    }

    pub fn take_switch(
        &mut self,
        header: &Header,
        bytes: &[u8],
        cost_ns: u64,
        out: &mut RecordWriter,
    ) -> Option<u64> {
        self.owe(header.tid, CostSource::Switch, cost_ns);
        let Some(thread) = self.threads.get_mut(&header.tid) else {
            return Some(cost_ns);
        };
        let (code, regions) = (&mut self.code, &mut self.regions);
        (self.scheduling).take_event(header, bytes, thread, code, regions, out);
        Some(cost_ns)
    }

    pub fn update_connection(&mut self, connection: &Connection, out: &mut RecordWriter) {
        if let Some(record) = self.connections.update(self.record.id, connection) {
            out.put(Content::Connection(record));
        }
    }

    pub fn owe_probe(&mut self, header: &Header, cost_ns: u64) -> Option<u64> {
        match self.threads.get_mut(&header.tid) {
            Some(thread) => {
                (thread.account).owe_running(header.time_ns, CostSource::Probe, cost_ns)
            }
            None => self.owe_for_brief(CostSource::Probe, cost_ns),
        }
        Some(cost_ns)
    }

    pub fn owe(&mut self, tid: u32, source: CostSource, cost_ns: u64) {
        match self.threads.get_mut(&tid) {
            Some(thread) => thread.account.owe(source, cost_ns),
            None => self.owe_for_brief(source, cost_ns),
        }
    }

    fn warm_cost(&self, header: &Header) -> CallCost {
        let cost = self.target.costs.get(ProbeId(header.subject).index());
        cost.copied().unwrap_or_default()
    }
}
