//! Records the time in which the watchdog had taken the probes out, and puts them back.

use kpx_common::capture::MAX_FUNCTIONS;
use kpx_records::calls::ProbeId;
use kpx_records::{Content, Coverage, Gap, RecordSink};
use log::info;

use super::Collector;
use crate::collect::event::monotonic_ns;
use crate::lease;

const WARNING: &str = "the tracer was suspended, stopped, starved or blocked, and its probes were out meanwhile; that gap is left out of the report, so counts are lower bounds";
/// A tracer that stalls again within this time waits before it puts the probes back, twice as long
/// each time. Otherwise the job would pay for a stall after each.
const RELAPSE_NS: u64 = 5_000_000_000;
const SHORTEST_PAUSE_NS: u64 = 1_000_000_000;
const LONGEST_PAUSE_NS: u64 = 64_000_000_000;

#[derive(Default)]
pub struct GapTracker {
    /// The start of the gap that is under way, and the earliest time for its end.
    open: Option<(u64, u64)>,
    last_end_ns: u64,
    pause_ns: u64,
}

impl Collector {
    /// Whether the trace has to end, as nothing would hold the budget if the tracer were stopped.
    pub(in crate::collect) fn has_lost_watchdog(&mut self) -> bool {
        let is_lost = lease::has_lost_watchdog();
        if is_lost {
            (self.out).warn("the trace ended early, because kpx-watchdog was killed".to_owned());
        }
        is_lost
    }

    /// Begins a gap if the probes are out, and ends it if it can. Returns whether they are out.
    pub(in crate::collect) fn follow_lease(&mut self) -> bool {
        self.note_lapse();
        let Some((_, due_ns)) = self.gaps.open else {
            return false;
        };
        lease::await_removal();
        while self.drain() {}
        if monotonic_ns() < due_ns || !lease::restore(|| self.place_anew()) {
            return true;
        }
        let to_ns = monotonic_ns();
        info!("the probes are back");
        for process in self.table.iter_mut() {
            process.end_gap(to_ns, &mut self.out);
        }
        self.end_gap(to_ns);
        self.wake_recorders();
        self.put_coverage(to_ns);
        (self.out.sink).flush(self.meter.progress(&self.header, to_ns));
        false
    }

    pub(super) fn note_lapse(&mut self) {
        let Some(lapsed_ns) = lease::lapsed_at_ns().filter(|_| self.gaps.open.is_none()) else {
            return;
        };
        info!("the watchdog has taken the probes out");
        let gaps = &mut self.gaps;
        let from_ns = lapsed_ns.max(gaps.last_end_ns).max(self.header.start_ns);
        gaps.pause_ns = match lease::was_stalled() && from_ns < gaps.last_end_ns + RELAPSE_NS {
            true => (2 * gaps.pause_ns).clamp(SHORTEST_PAUSE_NS, LONGEST_PAUSE_NS),
            false => 0,
        };
        gaps.open = Some((from_ns, from_ns + gaps.pause_ns));
        let to_ns = None;
        self.out.put(Content::Gap(Gap { from_ns, to_ns }));
        self.out.warn(WARNING.to_owned());
        self.note_file_counting(false);
        self.put_recorders_to_sleep();
        while self.drain() {}
        (self.table).note_losses(from_ns, &mut self.control.probes, &mut self.out);

        self.table
            .iter_mut()
            .for_each(|it| it.interrupt_recorder(&mut self.out));
        self.end_intervals_in_gap(from_ns);
        // Just before, so that it shows in a window that ends at the gap.
        let nothing = self.nothing_probed(from_ns - 1);
        self.out.put(Content::Coverage(nothing));
        (self.out.sink).flush(self.meter.progress(&self.header, from_ns));
    }

    pub(super) fn end_gap(&mut self, time_ns: u64) {
        if let Some((from_ns, _)) = self.gaps.open.take() {
            let to_ns = Some(time_ns);
            self.out.put(Content::Gap(Gap { from_ns, to_ns }));
            self.gaps.last_end_ns = time_ns;
        }
    }

    fn end_intervals_in_gap(&mut self, time_ns: u64) {
        for process in self.table.iter_mut() {
            process.begin_gap(time_ns, &mut self.out);
        }
    }

    /// Libraries were loaded unannounced, so every process is screened again first.
    fn place_anew(&mut self) {
        self.control.links.close_all();
        if let Some(probes) = &mut self.control.probes {
            probes.remove_tracepoints();
            probes.stop_sampling().ok();
        }
        self.end_intervals_in_gap(monotonic_ns());
        for process in self.table.iter_mut() {
            self.scanner.examine(process, &mut self.out);
        }
        self.follow_code();
        self.sync_links();
        self.sync_tracepoints();
        if let Some(Err(error)) =
            (self.control.probes.as_mut()).map(|it| it.start_sampling(self.header.sample_period_ns))
        {
            self.out.warn(format!("{error:#}"));
        }
        self.drain();
    }

    fn nothing_probed(&self, time_ns: u64) -> Coverage {
        let probes = (0..MAX_FUNCTIONS as u16).map(ProbeId);
        Coverage {
            shed_calls: (1..self.header.call_names.len() as u32).collect(),
            shed_counters: probes.filter_map(ProbeId::counter).collect(),
            untimed_calls: Vec::new(),
            shed_network: true,
            shed_forks: true,
            shed_allocations: true,
            ..self.control.coverage(time_ns)
        }
    }
}
