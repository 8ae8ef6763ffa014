//! Finds the ranks' recorders, wakes them, and holds them to the budget.
//!
//! A launched rank gets its probes as any other does, and gives them up when its recorder greets the
//! tracer, which is before its first call. So whatever keeps the recorder from serving loses no call.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use kpx_records::calls::ProbeId;
use kpx_records::{CallSource, mark};
use log::info;
use nix::unistd::Uid;
use rustc_hash::FxHashMap;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Collector;
use crate::collect::bells::Bells;
use crate::collect::event::monotonic_ns;
use crate::collect::obstacles;
use crate::collect::process::INTERVAL_NS;
use crate::collect::settings::TraceSettings;
use crate::job::caller;
use crate::lease;
use crate::recorder::clock::TickClock;
use crate::recorder::greeting::{Greeting, Listener};
use crate::recorder::timing::RecorderCosts;

/// As the name of a bell; a recorder's is its pid.
const GREETINGS: u32 = u32::MAX;
/// Longer than the watchdog takes to act on the tracer's own lease, so that the recording has a gap there.
const LEASE_MARGIN_NS: u64 = 1_000_000_000;
const SHORTEST_REVIEW_GAP_NS: u64 = 1_000_000;
const LONGEST_FAREWELL: Duration = Duration::from_secs(5);
const LATE: &str =
    "a rank's recorder gave up waiting for the tracer, so its first calls may be missing";

pub struct Recorders {
    is_wanted: bool,
    pub costs: RecorderCosts,
    listener: Option<Listener>,
    /// Whether any of the user's processes may ask to be watched.
    admits_strangers: bool,
    /// Each is readable once its process has ended.
    ends: Vec<OwnedFd>,
    term_ns: u64,
    reviewed_ns: u64,
    judged_ranks: usize,
}

impl Recorders {
    pub fn new(request: &TraceSettings, clock: &TickClock) -> Self {
        Self {
            is_wanted: !request.never_recorder,
            costs: RecorderCosts::measure(clock),
            listener: None,
            admits_strangers: false,
            ends: Vec::new(),
            term_ns: lease::term(request.budget.is_some()).as_nanos() as u64 + LEASE_MARGIN_NS,
            reviewed_ns: 0,
            judged_ranks: 0,
        }
    }

    pub fn expects_greetings(&self) -> bool {
        self.listener.is_some() && self.is_wanted
    }

    /// Perf events tell of a process's end, but wake nobody for it.
    pub fn wake_at_end(&mut self, pid: u32, bells: &Bells) {
        let end = Pid::from_raw(pid as i32).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
        self.ends.extend(end.inspect(|it| bells.add(it.as_fd(), 0)));
    }
}

impl Collector {
    /// With `admits_strangers`, the launched command's fellow ranks join the trace there too.
    pub fn listen(&mut self, listener: Listener, admits_strangers: bool) {
        self.bells.add(listener.as_fd(), GREETINGS);
        (self.recorders.listener, self.recorders.admits_strangers) =
            (Some(listener), admits_strangers);
    }

    /// Whether the trace goes on though the launched rank has ended. If the others wait for that one in MPI, only
    /// the tracer's exit tells their launcher.
    pub(in crate::collect) fn awaits_fellow_ranks(&self, waited: Duration) -> bool {
        self.recorders.admits_strangers
            && self.has_work()
            && (waited < LONGEST_FAREWELL || self.table.ranks().all(|it| it.calls.is_finalizing))
    }

    pub(super) fn answer_bells(&mut self) {
        for name in self.bells.rung() {
            if let Some(recorded) = self.table.get_mut(name).and_then(|it| it.recorded.as_ref()) {
                nix::unistd::read(&recorded.memory.bell, &mut [0; 4096]).ok();
            } else if name == GREETINGS {
                while let Some(greeting) =
                    self.recorders.listener.as_ref().and_then(Listener::accept)
                {
                    self.answer(&greeting);
                }
            } else {
                self.pump
                    .kernel
                    .unprivileged()
                    .into_iter()
                    .for_each(|it| it.poll());
            }
        }
    }

    fn answer(&mut self, greeting: &Greeting) -> Option<()> {
        let pid = greeting.pid;
        self.pump
            .kernel
            .unprivileged()
            .into_iter()
            .for_each(|it| it.poll());
        self.drain();
        if !self.table.contains(pid) {
            (self.recorders.admits_strangers
                && greeting.uid == caller::uid().unwrap_or(Uid::effective().as_raw()))
            .then_some(())?;
            if let Err(error) = self.watch(pid, None, true) {
                self.out.warn(format!("a rank is not traced: {error:#}"));
            }
            let (process, now_ns) = (self.table.get_mut(pid)?, monotonic_ns());
            process.forked_ns = now_ns;
            process.begin(now_ns);
            process.adopt_threads(now_ns, &mut self.out);
            self.scanner.expect_loader(process);
            return None;
        }
        let process = self.table.get_mut(pid)?;
        // Calls that came in through probes meanwhile would be counted twice or never.
        let is_in_time = greeting.is_waiting();
        (is_in_time || self.control.probes.is_none()).then_some(())?;
        process.needs_scan = true;
        self.scanner.examine(process, &mut self.out);
        process.hold.expects_mpi |= process.record.world_rank.is_some();
        self.connect_recorder(pid);
        self.follow_code();
        if self.control.probes_stale {
            self.sync_links();
        }
        self.wake_recorders();
        if !greeting.is_waiting() {
            self.out.warn(LATE.to_owned());
        }
        Some(())
    }

    /// For a process that has become a rank.
    pub(super) fn choose_call_source(&mut self, pid: u32) {
        if !self.recorders.expects_greetings() {
            self.connect_recorder(pid);
        }
        if self.has_begun() {
            self.wake_recorders();
        }
        let Some(process) = self.table.get_mut(pid) else {
            return;
        };
        match process.record.call_source() {
            CallSource::Probes => obstacles::in_rank(process)
                .into_iter()
                .for_each(|it| self.out.warn(it)),
            CallSource::Samples => {
                let since_ns = process.forked_ns;
                if self.control.sampled_ranks.insert(process.record.id) && self.has_begun() {
                    self.put_coverage(since_ns);
                }
            }
            CallSource::Recorder => {}
        }
    }

    /// A rank that was found between its loading MPI and the recorder's start has no probes to fall back on.
    pub(super) fn connect_late_recorders(&mut self) {
        let is_young =
            |forked_ns: u64| forked_ns != 0 && monotonic_ns() < forked_ns + self.recorders.term_ns;
        let waiting = self
            .table
            .ranks()
            .filter(|it| it.record.call_source() == CallSource::Samples && is_young(it.forked_ns));
        for pid in Vec::from_iter(waiting.map(|it| it.record.pid)) {
            if !self.recorders.expects_greetings() {
                self.connect_recorder(pid);
                self.wake_recorders();
            }
        }
    }

    fn connect_recorder(&mut self, pid: u32) -> Option<()> {
        let process = self
            .table
            .get_mut(pid)
            .filter(|it| it.is_rank() && it.recorded.is_none())?;
        (self.recorders.is_wanted && process.carries_recorder()).then_some(())?;
        match process.connect_recorder(&self.pump.clock, self.recorders.costs, &mut self.out) {
            Ok(recorded) => self.bells.add(recorded.memory.bell.as_fd(), pid),
            Err(error) => {
                info!("{process} carries a recorder that cannot serve: {error:#}");
                return None;
            }
        }
        info!("{process} carries the recorder, so its calls get no probes");
        let (id, has_begun) = (process.record.id, self.header.start_ns != 0);
        if has_begun {
            process.mark(mark::Kind::MpiProbed, monotonic_ns(), &mut self.out);
        }
        (self.table.has_recorders, self.control.probes_stale) = (true, true);
        if self.control.sampled_ranks.remove(&id) && has_begun {
            self.put_coverage(monotonic_ns());
        }
        Some(())
    }

    pub(super) fn wake_recorders(&mut self) {
        if self.table.has_recorders && lease::lapsed_at_ns().is_none() {
            self.pump.clock.advance();
            let (levels, follows_pcontrol) = (
                self.control.timing.levels(&self.control.shedding),
                self.table.follows_pcontrol(),
            );
            (self.table.iter_mut()).for_each(|it| {
                it.wake_recorder(
                    &self.pump.clock,
                    self.recorders.term_ns,
                    &levels,
                    follows_pcontrol,
                )
            });
        }
    }

    pub(super) fn put_recorders_to_sleep(&mut self) {
        (self.table.iter_mut().flat_map(|it| &mut it.recorded)).for_each(|it| it.put_to_sleep());
    }

    /// Comes before any of their calls are taken.
    pub(super) fn renew_recorders(&mut self) {
        if self.table.has_recorders {
            self.pump.clock.advance();
            (self.table.iter_mut().flat_map(|it| &mut it.recorded))
                .for_each(|it| it.renew(&self.pump.clock, self.recorders.term_ns));
        }
    }

    /// Whether ranks share CPUs is judged anew when their number has changed.
    pub(super) fn review_cpu_readings(&mut self) {
        let ranks = self.table.recorded_pids().len();
        let is_settled = ranks > self.meter.online_cpus || !self.table.is_starting_up();
        if is_settled
            && std::mem::replace(&mut self.recorders.judged_ranks, ranks) != ranks
            && self.table.is_crowded()
        {
            (self.table.iter_mut().flat_map(|it| &mut it.recorded))
                .for_each(|it| it.want_cpu_readings());
        }
    }

    /// Returns whether there are any.
    pub(super) fn set_recorder_levels(&mut self) -> bool {
        if self.table.has_recorders {
            let levels = self.control.timing.levels(&self.control.shedding);
            self.charge_eventless_calls();
            (self.table.iter_mut().flat_map(|it| &mut it.recorded))
                .for_each(|it| it.set_levels(&levels));
        }
        self.table.has_recorders
    }

    /// Tells both governors what the recorders have cost, and has them give up timing that is too dear.
    pub(super) fn review_recorders(&mut self) {
        let Some(budget) = self.header.budget.filter(|_| self.table.has_recorders) else {
            return;
        };
        if self.table.follows_pcontrol() {
            self.table
                .limit_pcontrol((budget * 1e9) as u64 / INTERVAL_NS, &mut self.out);
        }
        // The governor takes a function's cost to be spread over the ranks' CPUs, but one collector works for all.
        let (costs, follows_pcontrol) = (self.recorders.costs, self.table.follows_pcontrol());
        let each_ns = (costs.with_events
            + costs.collector * self.table.recorded_pids().len().min(self.meter.online_cpus) as f64)
            as u64;
        for recorded in self.table.iter_mut().flat_map(|it| &mut it.recorded) {
            if std::mem::take(&mut recorded.has_had_events) {
                for (function, count) in ProbeId::of_mpi()
                    .zip(recorded.event_counts.iter_mut())
                    .filter(|it| *it.1 != 0)
                {
                    let more_ns =
                        INTERVAL_NS * u64::from(follows_pcontrol && function.is_pcontrol());
                    self.meter.charge(
                        function,
                        u64::from(std::mem::take(count)) * (each_ns + more_ns),
                    );
                }
            }
        }
        let now_ns = monotonic_ns();
        if now_ns >= self.recorders.reviewed_ns + SHORTEST_REVIEW_GAP_NS {
            self.recorders.reviewed_ns = now_ns;
            self.charge_eventless_calls();
            if self.control.timing.review(now_ns, &self.control.shedding) {
                self.set_recorder_levels();
                self.put_coverage(now_ns);
            }
        }
    }

    fn charge_eventless_calls(&mut self) {
        let mut most_calls = FxHashMap::<ProbeId, u64>::default();
        for process in self.table.iter_mut() {
            process.read_eventless_calls(|function, calls| {
                let most = most_calls.entry(function).or_default();
                *most = calls.max(*most);
            });
        }
        let each_ns = self.recorders.costs.timed - self.recorders.costs.counted;
        (most_calls.into_iter()).for_each(|(function, calls)| {
            self.control.timing.charge(function, calls as f64 * each_ns)
        });
    }
}
