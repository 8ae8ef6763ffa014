//! One process's recorder: wakes it, keeps it awake, and says what it is to do.

mod counters;
mod cpu_readings;
mod events;

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use kpx_common::recorder::table::FUNCTIONS;
use kpx_common::recorder::{Settings, level};
use kpx_records::calls::ProbeId;
use kpx_records::{CallGap, CallSource, Interval, ReturnProbes};
use rustc_hash::FxHashMap;

use self::counters::{SlotCounters, TrafficTotals};
use self::events::RingReader;
use super::WatchedProcess;
use crate::collect::writer::RecordWriter;
use crate::recorder::clock::TickClock;
use crate::recorder::memory::{Levels, RecorderMemory};
use crate::recorder::timing::RecorderCosts;

pub struct Recorded {
    pub memory: RecorderMemory,
    clock: TickClock,
    costs: RecorderCosts,
    levels: Levels,
    is_awake: bool,
    /// By slot.
    rings: Vec<RingReader>,
    counters: Vec<SlotCounters>,
    /// The tracer's tids by the process's own, if it has a pid namespace of its own.
    tids: Option<FxHashMap<u32, u32>>,
    /// Threads that no event of the kernel's has announced, and so may end without one.
    met: Vec<u32>,
    /// By function, until the governor takes them.
    pub event_counts: Box<[u32; FUNCTIONS]>,
    pub has_had_events: bool,
    /// The rest is of the current interval.
    traffic: TrafficTotals,
    dropped: Option<CallGap>,
    dropped_calls: u64,
    lost_counts: bool,
}

impl Recorded {
    /// Whether a call that has no events is measured all the same.
    pub fn times(&self, call: u32) -> bool {
        let function = ProbeId::of_mpi().nth(2 * (call as usize).wrapping_sub(1).min(FUNCTIONS));
        function.is_some_and(|it| match self.levels[it.index()] {
            level::EVENTS => self.rings.iter().any(RingReader::is_dropping),
            other => other == level::TIMED,
        })
    }

    /// Its last calls are still booked by the levels that they had.
    pub fn put_to_sleep(&mut self) {
        self.is_awake = false;
        self.memory.set_levels(&[level::ASLEEP; FUNCTIONS]);
    }

    pub fn set_levels(&mut self, levels: &Levels) {
        self.levels = *levels;
        if self.is_awake {
            self.memory.set_levels(levels);
        }
    }

    pub fn want_cpu_readings(&self) {
        let now_ns = self.clock.now_ns();
        let ticks = self.clock.ticks_at(now_ns + cpu_readings::SHORTEST_SPAN_NS)
            - self.clock.ticks_at(now_ns);
        self.memory
            .control()
            .cpu_reading_ticks
            .store(ticks, Relaxed);
    }

    /// Extends the lease, and takes the clock's new reading.
    pub fn renew(&mut self, clock: &TickClock, term_ns: u64) {
        self.clock = *clock;
        let until = self
            .memory
            .control()
            .lease_until
            .swap(clock.ticks_at(clock.now_ns() + term_ns), Relaxed);
        if until < clock.ticks() && self.is_awake {
            self.lost_counts = true;
            self.memory.set_levels(&self.levels);
        }
        let slots = self.memory.map_new_slots();
        self.rings.resize_with(slots, RingReader::default);
        self.counters.resize_with(slots, SlotCounters::default);
    }

    pub fn end_interval(&mut self, interval: &mut Interval, counts_drops_as_lost: bool) {
        self.traffic.move_into(interval);
        interval.dropped_calls = self.dropped.take();
        interval.lost_counts = std::mem::take(&mut self.lost_counts)
            || self.memory.control().lacks_slots.load(Relaxed) != 0;
        let dropped_calls = std::mem::take(&mut self.dropped_calls);
        interval.lost_events += dropped_calls * u64::from(counts_drops_as_lost);
    }

    fn tracers_tid(&mut self, pid: u32, tid: u32) -> Option<u32> {
        let Some(tids) = &mut self.tids else {
            return Some(tid);
        };
        if !tids.contains_key(&tid) {
            let tasks = procfs::process::Process::new(pid as i32)
                .ok()?
                .tasks()
                .ok()?;
            let own = |task: &procfs::process::Task| task.status().ok()?.nspid?.pop();
            *tids = tasks
                .flatten()
                .filter_map(|it| Some((own(&it)? as u32, it.tid as u32)))
                .collect();
            // One that has ended meanwhile counts for the main thread.
            tids.entry(tid).or_insert(pid);
        }
        tids.get(&tid).copied()
    }
}

impl WatchedProcess {
    /// From here on its calls get no probes. The recorder sleeps until `wake_recorder`.
    pub fn connect_recorder(
        &mut self,
        clock: &TickClock,
        costs: RecorderCosts,
        out: &mut RecordWriter,
    ) -> Result<&Recorded> {
        let mpi = self
            .code
            .runtimes
            .mpi
            .loaded
            .as_ref()
            .context("it has no MPI")?;
        let memory = RecorderMemory::open(self.code.space.thread(), mpi.bias)?;
        self.target.is_recorded = true;
        self.target.costs.clear();
        self.record.set_call_source(CallSource::Recorder);
        self.record.set_return_probes(ReturnProbes::Unspecified);
        self.record.hazard.clear();
        self.write_record(out);
        self.calls.tracker.is_counted_elsewhere = true;
        Ok(self.recorded.insert(Box::new(Recorded {
            tids: (memory.control().pid.load(Relaxed) != self.record.pid).then(FxHashMap::default),
            memory,
            clock: *clock,
            costs,
            levels: [level::ASLEEP; FUNCTIONS],
            is_awake: false,
            rings: Vec::new(),
            counters: Vec::new(),
            met: Vec::new(),
            event_counts: Box::new([0; FUNCTIONS]),
            has_had_events: false,
            traffic: TrafficTotals::default(),
            dropped: None,
            dropped_calls: 0,
            lost_counts: false,
        })))
    }

    /// Leaves out all that it has recorded so far, unless it is awake.
    pub fn wake_recorder(
        &mut self,
        clock: &TickClock,
        term_ns: u64,
        levels: &Levels,
        follows_pcontrol: bool,
    ) {
        let settings = self.recorder_settings(clock, follows_pcontrol);
        let Some(recorded) = self.recorded.as_mut().filter(|it| !it.is_awake) else {
            return;
        };
        recorded.renew(clock, term_ns);
        for (place, (ring, counters)) in recorded
            .rings
            .iter_mut()
            .zip(&mut recorded.counters)
            .enumerate()
        {
            ring.skip_all(recorded.memory.slot(place));
            counters.skip_all(recorded.memory.slot(place), clock.ticks());
        }
        recorded.memory.configure(&settings, true);
        recorded.is_awake = true;
        recorded.set_levels(levels);
    }

    /// For a gap, of which it has counted at most the start.
    pub fn interrupt_recorder(&mut self, out: &mut RecordWriter) {
        self.read_counters(out);
        self.recorded
            .iter_mut()
            .for_each(|it| it.lost_counts = true);
    }

    /// For when its libraries, or the use of `MPI_Pcontrol`, have changed.
    pub fn reconfigure_recorder(&self, follows_pcontrol: bool) {
        if let Some(recorded) = &self.recorded {
            (recorded.memory).configure(
                &self.recorder_settings(&recorded.clock, follows_pcontrol),
                false,
            );
        }
    }

    fn recorder_settings(&self, clock: &TickClock, follows_pcontrol: bool) -> Settings {
        let known = &self.target.settings;
        let any_mpi = Settings {
            follows_pcontrol: follows_pcontrol.into(),
            counts_cycles: clock.counts_cycles.into(),
            // No rank.
            proc_null: i32::MIN,
            predefined: known.predefined,
            bindings: known.bindings,
            all_bindings: known.all_bindings,
            python: Some(known.python)
                .filter(|it| it.makes_calls != 0)
                .unwrap_or_default(),
            ..Settings::zeroed()
        };
        let mpi = self.code.runtimes.mpi.loaded.as_ref();
        let Some((abi, handles, &layout)) = mpi
            .and_then(|it| Some((it.library.abi?, it.predefined, it.layout())))
            .filter(|it| it.1.comm_world.is_some())
        else {
            return any_mpi;
        };
        Settings {
            handle_mask: kpx_binary::accessors::value::mask(abi.handle_bytes.into()),
            comm_world: handles.comm_world.unwrap_or(0),
            layout,
            no_op: handles.no_op.unwrap_or(0),
            in_place: abi.in_place,
            proc_null: abi.proc_null,
            root: abi.root,
            topologies: abi.topologies,
            status: abi.status,
            status_bytes: abi.status_bytes.into(),
            describes_exchanges: abi.describes_exchanges.into(),
            ..any_mpi
        }
    }

    /// Ends those of the threads that it has met which are gone.
    pub fn end_met_threads(&mut self, out: &mut RecordWriter) {
        let pid = self.record.pid;
        let is_gone =
            |tid: &mut u32| !std::path::Path::new(&format!("/proc/{pid}/task/{tid}")).exists();
        let gone = Vec::from_iter(
            self.recorded
                .iter_mut()
                .flat_map(|it| it.met.extract_if(.., is_gone)),
        );
        for tid in gone {
            if let Some(last_ns) = self.threads.get(&tid).map(|it| it.account.since_ns()) {
                self.end_thread(tid, last_ns, out);
            }
        }
    }
}
