//! The watched processes, and what they share to take their events.

use kpx_binary::objects::ObjectId;
use kpx_common::events::{Header, Named, kind, load, start};
use kpx_records::calls::{LinkGroup, Mode, Operation, ProbeId};
use kpx_records::wording;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use super::brief_tasks::{self, BriefTasks};
use super::event::{self, decode, monotonic_ns};
use super::file_demand::FileDemand;
use super::memory::MemoryContext;
use super::process::{FEWEST_INTERVALS, PcontrolUse, WatchedProcess};
use super::stack_walker::StackWalker;
use super::thread::WatchedThread;
use super::time_account::CostSource;
use super::writer::RecordWriter;
use crate::lease;
use crate::probes::costs::ProbeCosts;
use crate::probes::governor::{COPY_NS, Shedding, UNWIND_NS};
use crate::probes::loader::Probes;
use crate::probes::watchpoint::WatchpointHit;

pub struct ProcessTable {
    /// By pid.
    processes: FxHashMap<u32, WatchedProcess>,
    last_id: u32,
    pub file_demand: FileDemand,
    /// Whether their tracepoint is in place.
    pub counts_file_calls: bool,
    /// No process's time counts before this; 0 until the trace begins.
    pub start_ns: u64,
    /// Whether any process has loaded MPI, so that the others are mere launchers.
    pub has_had_ranks: bool,
    /// Some process may have code that has not been looked into.
    pub has_loads: bool,
    pub brief: BriefTasks,
    pub sample_period_ns: u64,
    pub budget: Option<f64>,
    pub costs: ProbeCosts,
    walker: StackWalker,
    /// With `--memory`.
    pub memory: Option<MemoryContext>,
    pcontrol: PcontrolUse,

    /// Whether any process has had a recorder that serves.
    pub has_recorders: bool,
}

impl ProcessTable {
    pub fn new(costs: ProbeCosts, follows_pcontrol: bool) -> Self {
        Self {
            processes: FxHashMap::default(),
            last_id: 0,
            file_demand: FileDemand::default(),
            counts_file_calls: false,
            start_ns: 0,
            has_had_ranks: false,
            has_loads: false,
            brief: BriefTasks::default(),
            sample_period_ns: 0,
            budget: None,
            costs,
            walker: StackWalker::default(),
            has_recorders: false,
            memory: None,

            pcontrol: match follows_pcontrol {
                true => PcontrolUse::Follow,
                false => PcontrolUse::Mention,
            },
        }
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    pub fn get_mut(&mut self, pid: u32) -> Option<&mut WatchedProcess> {
        self.processes.get_mut(&pid)
    }

    pub fn iter(&self) -> impl Iterator<Item = &WatchedProcess> {
        self.processes.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut WatchedProcess> {
        self.processes.values_mut()
    }

    pub fn ranks(&self) -> impl Iterator<Item = &WatchedProcess> {
        self.iter().filter(|process| process.is_rank())
    }

    pub fn mapped_objects(&self) -> impl Iterator<Item = ObjectId> {
        let loaded = self.iter().flat_map(|process| process.code.space.loaded());
        loaded.map(|it| it.object.id)
    }

    pub fn recorded_pids(&self) -> Vec<u32> {
        let recorded = self
            .has_recorders
            .then(|| self.iter().filter(|it| it.recorded.is_some()));
        recorded
            .into_iter()
            .flatten()
            .map(|it| it.record.pid)
            .collect()
    }

    /// Takes up to `most` of a recorder's records from up to a time. Returns whether there are more.
    #[inline]
    pub fn take_recorded(
        &mut self,
        pid: u32,
        until_ns: u64,
        most: usize,
        out: &mut RecordWriter,
    ) -> bool {
        self.has_recorders
            && (self.processes.get_mut(&pid))
                .is_some_and(|it| it.take_recorded(until_ns, most, &mut self.pcontrol, out))
    }

    /// Whether the ranks outnumber the CPUs that they may use.
    pub fn is_crowded(&self) -> bool {
        let allowed = Vec::from_iter(
            self.ranks()
                .filter_map(|it| sched_getaffinity(Pid::from_raw(it.record.pid as i32)).ok()),
        );
        let is_used = |&cpu: &usize| allowed.iter().any(|it| it.is_set(cpu) == Ok(true));
        (0..CpuSet::count())
            .filter(is_used)
            .take(allowed.len())
            .count()
            < allowed.len()
    }

    pub fn follows_pcontrol(&self) -> bool {
        self.pcontrol == PcontrolUse::Follow
    }

    pub fn threads(&self) -> impl Iterator<Item = &WatchedThread> {
        self.iter().flat_map(|process| process.threads.values())
    }

    pub fn threads_mut(&mut self) -> impl Iterator<Item = &mut WatchedThread> {
        self.iter_mut().flat_map(|it| it.threads.values_mut())
    }

    /// Whether launched ranks have yet to return from `MPI_Init`, where the report's window begins.
    pub fn is_starting_up(&self) -> bool {
        let is_starting = |it: &WatchedProcess| it.hold.expects_mpi && !it.is_initialised;
        self.ranks().next().is_some() && self.ranks().all(is_starting)
    }

    pub fn process_of(&self, tid: u32) -> Option<u32> {
        let mut likeliest_first = self.processes.get(&tid).into_iter().chain(self.iter());
        Some(
            likeliest_first
                .find(|it| it.threads.contains_key(&tid))?
                .record
                .pid,
        )
    }

    /// Adds the process whose first thread an event announces.
    pub fn add_child(&mut self, event: &Header, shedding: &Shedding, out: &mut RecordWriter) {
        let process = self.add(event.pid, Some(event.detail), event.time_ns, shedding);
        if event.subject & start::EXECED != 0 {
            (process.code.space, process.forked_from_rank) = Default::default();
        }
        if event.subject & start::LATE != 0 {
            process.needs_scan = true;
            process.meet_thread(event, out);
            process.adopt_threads(event.time_ns, out);
        }
    }

    /// `forked_ns` is 0 for a process that was there before it was watched.
    pub fn add(
        &mut self,
        pid: u32,
        parent: Option<u32>,
        forked_ns: u64,
        shedding: &Shedding,
    ) -> &mut WatchedProcess {
        self.last_id += 1;
        let parent = parent.and_then(|parent| self.processes.get(&parent));
        let record = kpx_records::Process {
            id: self.last_id,
            pid,
            parent: parent.map_or(0, |parent| parent.record.id),
            ..Default::default()
        };
        let mut process = WatchedProcess::new(record, forked_ns.max(self.start_ns));
        process.forked_ns = forked_ns;
        process.residency.parent_pid = parent.map(|it| it.record.pid);
        process.wants_every_call = self.budget.is_none();
        if let Some(parent) = parent.filter(|_| forked_ns != 0) {
            process.inherit(parent);
            process.is_below_rank = parent.is_in_rank();
        }
        process.scheduling.files.set_probed(self.counts_file_calls);
        process.expect_shedding(shedding);
        process.parts.follow(shedding);
        process.memory.data_objects.blocks.follow(shedding, 0);
        self.processes.entry(pid).or_insert(process)
    }

    /// Returns whether it leaves probes behind.
    pub fn end(
        &mut self,
        pid: u32,
        wait_status: Option<i32>,
        time_ns: u64,
        probes: &mut Option<Probes>,
        out: &mut RecordWriter,
    ) -> bool {
        self.take_recorded(pid, lease::observed(time_ns), usize::MAX, out);
        self.note_losses(time_ns, probes, out);
        if (self.processes.get(&pid)).is_some_and(|it| it.is_rank() || !self.has_had_ranks) {
            self.read_connections(probes, out);
        }
        self.read_brief_sums(probes, out);
        self.brief.forget(pid);
        let Some(process) = self.processes.remove(&pid) else {
            return false;
        };
        let is_parent = |it: &&mut WatchedProcess| it.record.id == process.record.parent;
        if process.hold.is_followed
            && !process.is_rank()
            && let Some(parent) = self.processes.values_mut().find(is_parent)
        {
            let lived_ns = time_ns.saturating_sub(process.forked_ns);
            (parent.hold).end_child(process.hold, lived_ns, self.budget);
        }
        let had_probes = process.target.has_probes();
        process.end(wait_status, time_ns, out);
        had_probes
    }

    pub fn read_brief_sums(&mut self, probes: &mut Option<Probes>, out: &mut RecordWriter) {
        let Some(probes) = probes else { return };
        let sums = probes.brief_sums(|owner| !self.contains(owner));
        for (owner, sums) in self.brief.growth(sums) {
            if let Some(owner) = self.processes.get_mut(&owner) {
                owner.add_brief_sums(&sums, self.costs.brief_ns(&sums), out);
                self.brief.has_summed = true;
                if owner.is_in_rank() {
                    out.warn(brief_tasks::SUMMED.to_owned());
                }
            }
        }
    }

    /// For a rank whose `MPI_Init` has mapped what its transports need. A few ranks tell for the host.
    fn look_for_transports(&mut self, pid: u32) {
        const TELLING_RANKS: usize = 4;
        let is_early = self.ranks().filter(|it| it.is_initialised).count() <= TELLING_RANKS;
        if let Some(process) = self.get_mut(pid) {
            process.needs_scan |= is_early;
        }
    }

    /// Takes a sample of a thread that went unannounced.
    fn take_brief_sample(&mut self, header: &Header, bytes: &[u8], out: &mut RecordWriter) {
        if let Some((owner, code)) = self.brief.owner_of(header)
            && let Some(owner) = self.processes.get_mut(&owner)
        {
            owner.time_brief_sample(&decode(bytes), self.sample_period_ns, self.costs.sample_ns);
            (self.brief).record_sample(bytes, (owner, code), &mut self.walker, out);
        }
    }

    /// For a backlog, the taking of which began at `time_ns`.
    pub fn note_overflows(&mut self, time_ns: u64, probes: &Option<Probes>) {
        for pid in probes.iter().flat_map(Probes::pids_with_losses) {
            if let Some(process) = self.get_mut(pid) {
                process.overflowed_until_ns.get_or_insert(time_ns);
            }
        }
    }

    pub fn note_losses(
        &mut self,
        time_ns: u64,
        probes: &mut Option<Probes>,
        out: &mut RecordWriter,
    ) {
        for (pid, events) in probes.iter_mut().flat_map(Probes::take_losses) {
            if let Some(process) = self.get_mut(pid) {
                process.note_loss(events, time_ns, out);
            }
        }
    }

    pub fn read_connections(&mut self, probes: &Option<Probes>, out: &mut RecordWriter) {
        for connection in probes.iter().flat_map(Probes::connections) {
            if let Some(process) = self.get_mut(connection.header.pid) {
                process.update_connection(&connection, out);
            }
        }
    }

    /// Returns the probe that fired and its cost, for the governor.
    pub fn take_event(
        &mut self,
        header: &Header,
        bytes: &[u8],
        out: &mut RecordWriter,
    ) -> Option<(ProbeId, u64)> {
        let process = self.processes.get_mut(&header.pid);
        let is_known = |it: &&mut WatchedProcess| it.threads.contains_key(&header.tid);
        if header.kind == kind::SAMPLE && !process.as_ref().is_some_and(is_known) {
            self.take_brief_sample(header, bytes, out);
            return None;
        }
        let process = process?;
        process.pass_overflow(header.time_ns);
        if kind::OF_UPROBES.contains(&header.kind) {
            process.meet_thread(header, out);
        }
        let (costs, walker) = (&self.costs, &mut self.walker);
        if let Some(context) = &mut self.memory {
            process.take_hardware_samples(header.time_ns, costs.sample_ns, context, out);
        }
        self.file_demand.note_event(header, bytes);

        let function = ProbeId(header.subject);
        match header.kind {
            kind::ENTER if function.is_pcontrol() => {
                let cost_ns =
                    process.take_pcontrol(&decode(bytes), &mut self.pcontrol, costs, out)?;
                return Some((function, cost_ns));
            }
            kind::ENTER => {
                return Some((
                    function,
                    process.take_enter(&decode(bytes), costs, walker, out)?,
                ));
            }
            kind::EXIT => {
                let was_initialised = process.is_initialised;
                process.take_exit(&decode(bytes), costs, out);
                if process.is_initialised && !was_initialised {
                    self.look_for_transports(header.pid);
                }
            }
            kind::ARRAY => {
                let arrays = &mut process.threads.get_mut(&header.tid)?.arrays;
                arrays.store(header.subject, header.detail, event::array_payload(bytes));
            }
            kind::HIT | kind::FORK => {
                return Some((function, process.take_hit(header, bytes, costs, out)?));
            }
            kind::ALLOCATOR => {
                return Some((
                    function,
                    process.take_allocation(&decode(bytes), costs, walker)?,
                ));
            }
            kind::SOCKET_CALLS => {
                let cost_ns = u64::from(header.detail) * costs.tracepoint_ns;
                return Some((ProbeId::NETWORK, process.owe_probe(header, cost_ns)?));
            }
            kind::FILE_CALL | kind::FILE_NAME | kind::OTHER_CALLS => {
                let cost_ns =
                    process.take_file_event(header, bytes, costs, &mut self.file_demand, out);
                return process.charge_for_files(cost_ns);
            }
            kind::SCRIPT_STACK => process.code.take_script_stack(&decode(bytes), out),
            kind::STRAY => {
                process.owe_probe(header, u64::from(header.detail) * u64::from(costs.entry_ns));
            }
            kind::CONNECTION => process.update_connection(&decode(bytes), out),
            kind::SAMPLE => {
                process.take_sample(bytes, costs.sample_ns, walker, self.memory.as_mut(), out);
            }
            kind::WAIT_STACK => {
                process.owe(header.tid, CostSource::Switch, COPY_NS);
                if process.is_in_rank() || !self.has_had_ranks {
                    let (stack, code) = (event::sampled_stack(bytes), &mut process.code);
                    (process.scheduling).take_wait_stack(&decode(bytes), stack, code, walker, out);
                }
                return match header.subject {
                    0 => Some((ProbeId::SCHEDULER, COPY_NS)),
                    _ => process.charge_for_files(COPY_NS + UNWIND_NS),
                };
            }
            kind::SWITCH_IN | kind::WAKEUP | kind::PREEMPTED | kind::DISPLACED | kind::BLOCKED => {
                let cost_ns = process.take_switch(header, bytes, costs.tracepoint_ns, out)?;
                return Some((ProbeId::SCHEDULER, cost_ns));
            }
            kind::BEHIND_TRACER => drop(process.take_switch(header, bytes, 0, out)),
            _ => self.take_life_event(header, bytes, out),
        }
        None
    }

    /// For what begins, ends or changes a thread or its code.
    fn take_life_event(&mut self, header: &Header, bytes: &[u8], out: &mut RecordWriter) {
        let (costs, Some(process)) = (&self.costs, self.processes.get_mut(&header.pid)) else {
            return;
        };
        let name = || event::text(&decode::<Named>(bytes).name);
        match header.kind {
            kind::THREAD_START => {
                process.start_thread(header, name(), out);
                let cost_ns = costs.life_ns(header.tid == header.pid);
                process.owe(header.tid, CostSource::Probe, cost_ns);
            }
            kind::RENAMED => process.name_thread(header.tid, name(), out),
            kind::THREAD_END | kind::PROCESS_END => {
                process.hold.end_thread();
                process.take_thread_end(bytes, out);
            }
            kind::EXEC => {
                process.exec(header.time_ns, out);
                process.owe(header.tid, CostSource::Probe, costs.exec_ns());
            }
            kind::LIBRARY_LOAD => {
                if header.subject != load::SAMPLED {
                    process.owe_probe(header, costs.load_ns());
                }
                process.loads.take(header, process.has_loader_probe());
                self.has_loads = true;
            }
            _ => {}
        }
    }

    /// Shares out the intervals that `MPI_Pcontrol` may end, unless a process has used up its last share.
    /// For when the rings are empty, so that every rank's earlier pauses have been followed.
    pub fn limit_pcontrol(&mut self, intervals: u64, out: &mut RecordWriter) {
        if self.iter().any(|it| it.calls.intervals_left == Some(0)) {
            return self.give_up_pcontrol(super::event::monotonic_ns(), out);
        }
        let each = (intervals / self.recorded_pids().len().max(1) as u64).max(FEWEST_INTERVALS);
        self.iter_mut()
            .for_each(|it| it.calls.intervals_left = Some(each));
    }

    /// For when `MPI_Pcontrol` has lost its probe for good.
    pub fn give_up_pcontrol(&mut self, time_ns: u64, out: &mut RecordWriter) {
        if std::mem::replace(&mut self.pcontrol, PcontrolUse::Ignore) == PcontrolUse::Follow {
            for process in self.iter_mut() {
                process.set_paused(false, time_ns, out);
                process.reconfigure_recorder(false);
            }
            let after = wording::seconds(time_ns.saturating_sub(self.start_ns) as f64 / 1e9);
            out.warn(format!("MPI_Pcontrol is called too often to follow within the budget, so all from {after} into the trace is recorded; raise --budget, or use --exact"));
        }
    }

    /// For when the rings are empty, so that no allocation can come before the hardware's samples.
    pub fn take_hardware_samples(&mut self, out: &mut RecordWriter) {
        if let Some(context) = &mut self.memory {
            for process in self.processes.values_mut() {
                process.take_hardware_samples(u64::MAX, self.costs.sample_ns, context, out);
            }
        }
    }

    /// Returns what the hits have cost the job.
    pub fn take_watch_hits(
        &mut self,
        pid: u32,
        hits: &[WatchpointHit],
        out: &mut RecordWriter,
    ) -> u64 {
        // A debug trap is what single-stepping takes too.
        let hit_ns = u64::from(self.costs.entry_ns + self.costs.step_ns);
        if let Some((process, context)) = self.processes.get_mut(&pid).zip(self.memory.as_mut()) {
            for hit in hits {
                process.owe(hit.sample.tid, CostSource::Sample, hit_ns);
                (process.memory).take_hit(hit, &mut process.code, context, out);
            }
        }
        hits.len() as u64 * hit_ns
    }

    /// Reads the stacks of up to `most` of each process's sleeping threads, launchers aside.
    pub fn examine_sleepers(&mut self, most: usize, out: &mut RecordWriter) {
        let processes = self.processes.values_mut();
        for process in processes.filter(|it| it.is_in_rank() || !self.has_had_ranks) {
            let (threads, code) = (&mut process.threads, &mut process.code);
            let (regions, walker) = (&mut process.regions, &mut self.walker);
            (process.scheduling).examine_sleepers(most, threads, code, regions, walker, out);
        }
    }

    /// For when the scheduler's probes are shed, and when they are back.
    pub fn set_blind(&mut self, time_ns: u64, blind: bool) {
        for thread in self.threads_mut() {
            thread.account.set_blind(time_ns, blind);
            thread.off_cpu.lose_track();
            thread.timeline.lose_track();
        }
    }

    /// Forgets what the calls that went unseen, or will, may have changed.
    pub fn follow_shedding(&mut self, before: &Shedding, after: &Shedding) {
        let unseen = || (before.shed().chain(after.shed())).filter_map(ProbeId::call);
        let misses_frees = unseen().any(|call| call.frees_communicator());
        let misses_requests = unseen().any(|call| {
            call.mode != Mode::Blocking && call.operation != Operation::Probe
                || call.group() == LinkGroup::PointToPoint
        });
        let misses_persistent = unseen().any(|call| call.mode == Mode::Persistent);
        let now_ns = monotonic_ns();
        for process in self.iter_mut() {
            process.memory.data_objects.blocks.follow(after, now_ns);
            if process.regions.are_forks_shed {
                process.regions.lose_track();
            }
            let calls = &mut process.calls.tracker;
            calls.communicators.is_paused = after.hot_probes_off;
            if misses_frees {
                calls.communicators.lose_track();
            }
            if misses_requests {
                calls.lose_track(misses_persistent);
            }
        }
    }

    pub fn describe(&self) -> String {
        let requested = || self.iter().find(|process| process.record.requested);
        let first = self.ranks().next().or_else(requested).map(|it| &it.record);
        let name = first.map_or("nothing", |record| &record.name);
        match (self.ranks().count(), first.and_then(|it| it.mpi.as_ref())) {
            (1, Some(mpi)) => format!("1 rank of {name} ({mpi})"),
            (count, Some(mpi)) => format!("{count} ranks of {name} ({mpi})"),
            _ => match first.and_then(|it| it.openmp.as_ref()) {
                Some(openmp) => format!("{name} ({openmp})"),
                None => format!("{name} (no MPI or OpenMP so far)"),
            },
        }
    }
}
