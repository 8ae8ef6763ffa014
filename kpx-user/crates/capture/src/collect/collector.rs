//! Runs a trace's parts in the right order: events are taken, new code is scanned, the budget is
//! reviewed, and the probes follow.

mod files;
mod gap;
mod new_code;
mod recorders;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, bail};
use kpx_records::calls::ProbeId;
use kpx_records::{Content, Header, KernelSource, Progress, RecordSink};
use nix::time::ClockId;

use super::bells::Bells;
use super::budget_meter::{BudgetMeter, tracer_cpu_ns};
use super::event::{clock_ns, monotonic_ns};
use super::event_pump::EventPump;
use super::kernel_events::KernelEvents;
use super::memory_sources::MemorySources;
use super::probe_control::ProbeControl;
use super::process_table::ProcessTable;
use super::scanner::LibraryScanner;
use super::settings::TraceSettings;
use super::sizing::Sizing;
use super::writer::{RecordWriter, header};
use super::{brief_tasks, host, usage};
use crate::job::discovery;
use crate::lease;
use crate::probes::governor::{PERIOD_NS, Shedding};
use crate::probes::loader::{Probes, online_cpus};
use crate::probes::paces::paces;
use crate::probes::timers;
use crate::recorder::clock::TickClock;

/// The turns of the event pump after which signals and ticks get theirs.
const MOST_TURNS: usize = 50;
const SLEEPERS_PER_INTERVAL: usize = 16;
/// Reading /proc/stat takes milliseconds on a large host.
const INTERVALS_PER_CPU_TIMES: u64 = 10;

pub struct Collector {
    pump: EventPump,
    table: ProcessTable,
    scanner: LibraryScanner,
    control: ProbeControl,
    meter: BudgetMeter,
    sizing: Sizing,
    /// With `--memory`.
    memory: Option<MemorySources>,
    out: RecordWriter,
    header: Header,
    gaps: gap::GapTracker,
    recorders: recorders::Recorders,
    bells: Bells,
    /// The time of the latest record of what is shed.
    coverage_ns: u64,
    intervals: u64,
    has_warned_of_late_load: bool,
}

/// A trace's start and end.
impl Collector {
    pub fn new(request: &TraceSettings) -> Result<Self> {
        let (budget, clock, bells) = (request.budget, TickClock::new(monotonic_ns), Bells::new()?);
        let (mut kernel, source, mut probes, costs) = KernelEvents::open(request)?;
        (kernel.unprivileged().iter().flat_map(|it| it.descriptors()))
            .for_each(|it| bells.add(it, 0));
        let (classic, host) = (
            probes.as_ref().is_some_and(Probes::are_classic),
            host::describe(&online_cpus()?),
        );
        let (recorders, mut table) = (
            recorders::Recorders::new(request, &clock),
            ProcessTable::new(costs, request.pcontrol),
        );
        let out = RecordWriter::new(!request.no_paths)?;
        let memory = (request.memory).then(|| MemorySources::new(budget, &host.cpus, classic));
        let (memory, memory_context) = memory.transpose()?.unzip();
        (table.memory, table.budget) = (memory_context, budget);
        Ok(Self {
            pump: EventPump::new(kernel, clock),
            table,
            scanner: LibraryScanner::new(request, classic, probes.is_none()),
            sizing: Sizing::new(budget, host.cpus.len(), &mut probes),
            control: ProbeControl::new(probes, costs, budget, source),
            meter: BudgetMeter::new(budget, host.cpus.len()),
            memory,
            out,
            header: Header {
                follows_pcontrol: request.pcontrol,
                call_cost_ns: if source == KernelSource::Probes {
                    costs.call.total_ns()
                } else {
                    recorders.costs.with_events as u64
                },
                kernel_source: source.into(),
                sees_files: source == KernelSource::Probes,
                ..header(host, budget)
            },
            gaps: Default::default(),
            recorders,
            bells,
            coverage_ns: 0,
            intervals: 0,
            has_warned_of_late_load: false,
        })
    }

    /// Starts watching a process that exists already. Returns whether it is new and alive.
    pub(super) fn watch(&mut self, pid: u32, parent: Option<u32>, requested: bool) -> Result<bool> {
        if self.table.contains(pid) {
            return Ok(false);
        }
        (self.control.probes.iter_mut()).try_for_each(|it| it.watch(pid))?;
        if !discovery::is_alive(pid) {
            self.control.probes.iter_mut().for_each(|it| it.forget(pid));
            return Ok(false);
        }
        if let Some(events) = self.pump.kernel.unprivileged() {
            events.watch(pid)?;
            if requested {
                self.recorders.wake_at_end(pid, &self.bells);
            }
        }
        let process = self.table.add(pid, parent, 0, &self.control.shedding);
        process.record.requested = requested;
        Ok(true)
    }

    /// Watches a child that has yet to exec, and so has only the tracer's own code.
    pub fn await_launch(&mut self, pid: u32) -> Result<()> {
        self.watch(pid, None, true)?;
        for process in self.table.iter_mut() {
            process.hold.is_followed = self.control.probes.is_some();
            self.scanner.expect_loader(process);
        }
        self.header.launched = true;
        Ok(())
    }

    /// Reads the watched processes' threads and what they have loaded, and chooses the sampling rate.
    pub fn scan(&mut self) -> Result<()> {
        let is_attach = !self.header.launched;
        let busy = (self.table.iter_mut()).map(|it| it.adopt_threads(0, &mut self.out));
        let busy_threads = is_attach.then_some(busy.collect());
        let (probes, rings) = (&mut self.control.probes, self.pump.kernel.rings());
        let period_ns = (self.sizing).plan(busy_threads, &mut self.table, probes, rings)?;
        self.header.sample_period_ns = period_ns;
        self.table.sample_period_ns = period_ns;
        if let Some(probes) = probes {
            self.header.longest_sample_gap_ns = timers::longest_gap_ns(period_ns);
            // Only now, or a thread that /proc has listed could end without an event.
            probes.set_paces(&paces(self.header.budget, cpu_ids(&self.header).count()))?;
        }
        self.review_code();
        match self.scanner.counters.complaints().into_iter().next() {
            Some(complaint) if is_attach => bail!(complaint),
            _ => Ok(()),
        }
    }

    /// Places the probes, and starts the clock.
    pub fn begin(&mut self, sink: Box<dyn RecordSink>) -> Result<()> {
        let (has_budget, period_ns) = (self.header.budget.is_some(), self.header.sample_period_ns);
        match &mut self.control.probes {
            Some(probes) => {
                probes.begin_lease(has_budget)?;
                probes.start_sampling(period_ns)?;
            }
            None => lease::begin(None, std::iter::empty(), false, has_budget),
        }
        (self.pump.kernel.unprivileged().into_iter())
            .try_for_each(|it| it.start_sampling(period_ns))?;
        if let Some(memory) = &mut self.memory {
            let cpus: Vec<u32> = cpu_ids(&self.header).collect();
            memory.begin(&cpus, &mut self.table, &mut self.out);
        }
        self.sync_links();
        self.review_code();
        self.table.examine_sleepers(usize::MAX, &mut self.out);
        self.header.startup_ns = tracer_cpu_ns();
        let start_ns = monotonic_ns();
        self.header.start_unix_ns = clock_ns(ClockId::CLOCK_REALTIME);
        (self.header.start_ns, self.table.start_ns) = (start_ns, start_ns);
        self.out.sink.open(sink, self.header.clone());
        if !self.control.see_sockets() {
            self.put_coverage(start_ns);
        }
        // The first write is start-up work too, so the window opens after it.
        self.read_cpu_times(start_ns);
        (self.out.sink).flush(self.meter.progress(&self.header, start_ns));
        self.out.sink.await_first_batch();
        if !self.header.launched {
            self.table.iter_mut().for_each(|it| it.restart_counters());
        }
        self.table.file_demand.note_use(monotonic_ns());
        self.review_file_calls();
        let now_ns = monotonic_ns();
        self.table.iter_mut().for_each(|it| it.begin(now_ns));
        self.wake_recorders();
        self.read_kernel_totals();
        let reopens = !self.control.are_classic();
        (self.meter).begin(
            &self.header,
            self.table.costs.sample_ns,
            reopens,
            &self.control.shedding,
        );
        self.catch_up();
        Ok(())
    }

    /// Detaches, and ends the recording.
    pub fn finish(mut self) -> Result<()> {
        self.put_recorders_to_sleep();
        self.pump
            .kernel
            .unprivileged()
            .into_iter()
            .for_each(|it| it.poll());
        let end_ns = monotonic_ns();
        self.note_lapse();
        self.pump.end_ns = end_ns;
        let last = Progress {
            finished: true,
            ..self.meter.progress(&self.header, end_ns)
        };
        self.control.links.close_all();
        lease::renew_for_change();
        lease::await_removal();
        if let Some(probes) = &mut self.control.probes {
            probes.stop_sampling()?;
            self.table
                .iter()
                .for_each(|it| probes.forget(it.record.pid));
        }
        while self.drain() {}
        let (probes, out) = (&mut self.control.probes, &mut self.out);
        self.table.note_losses(end_ns, probes, out);
        self.table.read_brief_sums(probes, out);
        self.table.iter_mut().for_each(|it| it.detach(end_ns, out));
        self.table.read_connections(probes, out);
        self.end_gap(end_ns);
        self.read_cpu_times(end_ns);
        if self.table.brief.has_summed && !self.table.has_had_ranks {
            self.out.warn(brief_tasks::SUMMED.to_owned());
        }
        for complaint in self.scanner.counters.complaints() {
            self.out.warn(complaint);
        }
        // Reading DWARF takes memory, which the rings no longer need.
        self.pump.kernel.close();
        // Unloading the probes sleeps for grace periods, which the names and the report need not await.
        let control = self.control;
        std::thread::Builder::new()
            .spawn(move || drop(control))
            .ok();
        self.out.finish(last);
        Ok(())
    }

    pub fn describe(&self) -> String {
        self.table.describe()
    }

    pub fn ranks(&self) -> usize {
        self.table.ranks().count()
    }

    fn has_begun(&self) -> bool {
        self.header.start_ns != 0
    }
}

/// What the session's loop asks.
impl Collector {
    /// They are readable when `catch_up` has work.
    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        match &self.pump.kernel {
            KernelEvents::Probes(rings) => [rings.as_fd(), self.bells.as_fd()],
            KernelEvents::Unprivileged(_) => [self.bells.as_fd(); 2],
        }
    }

    /// Now, since the Unix epoch, on a clock that cannot be set.
    pub(super) fn unix_ns(&self) -> u64 {
        monotonic_ns() - self.header.start_ns + self.header.start_unix_ns
    }

    pub(super) fn has_work(&self) -> bool {
        (self.table.iter()).any(|process| process.record.requested || process.is_rank())
    }

    pub(super) fn cannot_write(&self) -> bool {
        self.out.sink.has_failed()
    }

    /// How soon `catch_up` has work to do that no event will announce.
    pub(super) fn next_due(&self) -> Option<Duration> {
        let to_window = (self.meter.due_ns())
            .map(|due_ns| Duration::from_nanos(due_ns.saturating_sub(self.unix_ns())));
        let memory = self.memory.as_ref();
        let to_watch = memory.and_then(|it| it.next_due(&self.table, self.intervals == 0));
        to_window.into_iter().chain(to_watch).min()
    }

    /// Takes in the waiting events, and acts on them. Returns whether more are waiting.
    pub(super) fn catch_up(&mut self) -> bool {
        self.answer_bells();
        (0..MOST_TURNS).all(|_| {
            let more = self.take_turn();
            self.act();
            more
        })
    }

    /// The work that no event asks for, once a period.
    pub(super) fn tick(&mut self) {
        if let Some(events) = self.pump.kernel.unprivileged() {
            events.poll();
            let mut lost = events.take_losses();
            if lost > 0 {
                // It is booked once, but any of them may have lost some.
                let now_ns = monotonic_ns();
                let has_had_ranks = self.table.has_had_ranks;
                let workers = self
                    .table
                    .iter_mut()
                    .filter(|it| it.is_rank() || !has_had_ranks);
                workers
                    .for_each(|it| it.note_loss(std::mem::take(&mut lost), now_ns, &mut self.out));
            }
        }
        self.control.probes_stale |= self.control.links.is_in_transition();
        (self.table).note_losses(monotonic_ns(), &mut self.control.probes, &mut self.out);
        self.review_code();
        self.connect_late_recorders();
        self.end_interval();
    }

    /// Ends every process's interval, and has the records written out.
    fn end_interval(&mut self) {
        // The probes forget a process as it ends, so this finds the ends that were lost.
        let pids = self.table.iter().map(|process| process.record.pid);
        let probes = self.control.probes.as_ref();
        let gone = Vec::from_iter(pids.filter(|&pid| {
            !probes.map_or_else(|| discovery::is_alive(pid), |it| it.is_watching(pid))
        }));
        let now_ns = monotonic_ns();
        while self.catch_up() && monotonic_ns() < now_ns + PERIOD_NS {}
        let (probes, out) = (&mut self.control.probes, &mut self.out);
        for pid in gone {
            self.control.probes_stale |= self.table.end(pid, None, now_ns, probes, out);
        }
        self.table.read_brief_sums(probes, out);
        self.table.examine_sleepers(SLEEPERS_PER_INTERVAL, out);
        (self.table.iter_mut()).for_each(|process| process.end_interval_now(now_ns, out));
        self.table.read_connections(probes, out);
        let (is_blind, rings) = (
            self.control.shedding.is_shed(ProbeId::SCHEDULER),
            self.pump.kernel.rings(),
        );
        (self.sizing).review(now_ns, is_blind, &mut self.table, probes, rings, out);
        self.intervals += 1;
        if self.intervals.is_multiple_of(INTERVALS_PER_CPU_TIMES) {
            self.read_cpu_times(now_ns);
        }
        if self.out.sink.is_live() {
            self.out.exchange_names();
        }
        (self.out.sink).flush(self.meter.progress(&self.header, now_ns));
    }
}

/// The steps that involve several parts.
impl Collector {
    /// Returns whether a ring has more.
    fn take_turn(&mut self) -> bool {
        self.renew_recorders();
        let (table, out) = (&mut self.table, &mut self.out);
        if let Some(memory) = &mut self.memory {
            memory.drain_hardware(self.header.start_ns..=self.pump.end_ns, table, out);
        }
        let started_ns = monotonic_ns();
        let more = (self.pump).take_turn(
            (table, &mut self.scanner),
            &mut self.control,
            &mut self.meter,
            out,
        );
        if more {
            table.note_overflows(started_ns, &self.control.probes);
        } else {
            table.take_hardware_samples(out);
        }
        more
    }

    /// Takes in the waiting events without acting on them. Returns whether more are waiting.
    fn drain(&mut self) -> bool {
        (0..MOST_TURNS).all(|_| self.take_turn())
    }

    fn act(&mut self) {
        (self.meter).track_unattributed_cpu(&self.control.shedding, &self.table);
        self.follow_code();
        self.review_recorders();
        self.review_cpu_readings();
        self.read_kernel_totals();
        if let Some(memory) = &mut self.memory {
            memory.watch_lines(&mut self.table, &mut self.out);
        }
        let unix_ns = self.unix_ns();
        let was_overspending = self.meter.is_overspending();
        let wanted = self.meter.review(unix_ns, &mut self.table, &self.out);
        if let Some(shedding) = wanted.filter(|&it| *it != self.control.shedding).cloned() {
            self.change_coverage(shedding);
        } else if self.meter.is_overspending() && !was_overspending {
            // If this ends in shedding, the rate that led to it must not be mixed with the calm before.
            self.begin_parts(monotonic_ns());
        }
        if self.control.probes_stale {
            self.sync_links();
        }
        self.review_file_calls();
    }

    fn sync_links(&mut self) {
        let closed = self.control.open_links(&mut self.table);
        self.retire_links(closed);
    }

    /// `closed` are those that have gone already.
    fn retire_links(&mut self, mut closed: Vec<u16>) {
        // Making links takes milliseconds, and calls came in through the old ones meanwhile.
        if self.has_begun() && self.control.links.has_unwanted_links() {
            self.drain();
        }
        closed.extend(self.control.retire_links(&mut self.table));
        if self.has_begun() && !closed.is_empty() {
            self.drain();
            let now_ns = monotonic_ns();
            for process in self.table.iter_mut() {
                process.abandon_calls(&closed, now_ns, &mut self.out);
            }
        }
        for warning in std::mem::take(&mut self.control.links.warnings) {
            self.out.warn(warning);
        }
    }

    /// Records the change so that the span said to be probed was so in every process.
    fn change_coverage(&mut self, after: Shedding) {
        let closing_ns = monotonic_ns();
        (self.table.iter_mut()).for_each(|process| process.expect_shedding(&after));
        let before = std::mem::replace(&mut self.control.shedding, after);
        let is_blind = self.control.shedding.is_shed(ProbeId::SCHEDULER);
        if self.control.shedding.hot_probes_off && self.set_recorder_levels() {
            self.drain();
        }
        // Removing probes takes long, and meanwhile the events that still come tell half the story.
        if is_blind && !before.is_shed(ProbeId::SCHEDULER) {
            (self.table.threads_mut()).for_each(|it| it.account.expect_blind(closing_ns));
        }
        let (opens, started_ns) = (!self.control.shedding.hot_probes_off, tracer_cpu_ns());
        let closed = self.control.open_links(&mut self.table);
        let gates_ns = monotonic_ns();
        if opens {
            self.meter
                .note_opening(tracer_cpu_ns() - started_ns, gates_ns - closing_ns);
            self.begin_parts(gates_ns);
        }
        self.retire_links(closed);
        self.sync_tracepoints();
        (self.pump.kernel.unprivileged().into_iter()).for_each(|it| it.show_switches(!is_blind));
        if is_blind != before.is_shed(ProbeId::SCHEDULER) {
            (self.meter).track_unattributed_cpu(&self.control.shedding, &self.table);
            let now_ns = monotonic_ns();
            if is_blind {
                self.drain();
            }
            self.table.set_blind(now_ns, is_blind);
        }
        if opens {
            self.set_recorder_levels();
        }
        let time_ns = match self.control.shedding.hot_probes_off {
            true => closing_ns,
            false => monotonic_ns(),
        };
        if self.control.shedding.pcontrol_off && !before.pcontrol_off {
            self.drain();
            self.table.give_up_pcontrol(monotonic_ns(), &mut self.out);
        }
        self.table.follow_shedding(&before, &self.control.shedding);
        if !opens {
            self.begin_parts(gates_ns);
        }
        self.put_coverage(time_ns);
    }

    fn put_coverage(&mut self, time_ns: u64) {
        self.coverage_ns = self.coverage_ns.max(time_ns);
        self.out
            .put(Content::Coverage(self.control.coverage(self.coverage_ns)));
    }

    /// Where nothing can be sampled, the kernel's totals of each thread start here.
    fn read_kernel_totals(&mut self) {
        if self.header.kernel_source() == KernelSource::Totals {
            let (period_ns, now_ns) = (self.header.sample_period_ns, monotonic_ns());
            for process in self.table.iter_mut() {
                for (&tid, thread) in process
                    .threads
                    .iter_mut()
                    .filter(|it| it.1.unsampled.is_none())
                {
                    thread.unsampled =
                        Some((period_ns, if tid == process.record.pid { 1.0 } else { 0.0 }));
                    thread.read_schedstat(process.record.pid, tid, now_ns);
                }
            }
        }
    }

    /// Comes before a window's first calls are taken, and after its last.
    fn begin_parts(&mut self, time_ns: u64) {
        self.meter.measure(&mut self.table);
        (self.table.iter_mut()).for_each(|it| it.begin_part(time_ns, &self.control.shedding));
    }

    fn read_cpu_times(&mut self, time_ns: u64) {
        if let Some(times) = usage::cpu_times(time_ns, cpu_ids(&self.header)) {
            self.out.put(Content::CpuTimes(times));
        }
    }
}

fn cpu_ids(header: &Header) -> impl Iterator<Item = u32> {
    let cpus = header.host.iter().flat_map(|host| &host.cpus);
    cpus.map(|cpu| cpu.id)
}
