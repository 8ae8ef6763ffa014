//! Keeps the probes in the kernel in line with the processes and with what the governor sheds.

use std::collections::BTreeSet;

use kpx_records::calls::{CALLS, ProbeId};
use kpx_records::{Coverage, KernelSource};

use super::priority::urgently;
use super::process_table::ProcessTable;
use super::writer::RecordWriter;
use crate::probes::costs::ProbeCosts;
use crate::probes::governor::Shedding;
use crate::probes::link_manager::{CallsInFlight, LinkManager};
use crate::probes::loader::Probes;
use crate::recorder::timing::TimingGovernor;

const SLOW_REMOVAL: &str = "this kernel removes probes slowly, so the job may have been over its budget while the hot ones went, and they stayed off; Linux 6.10 or later has neither limit";

pub struct ProbeControl {
    /// `None` without the rights for them.
    pub probes: Option<Probes>,
    pub links: LinkManager,
    /// As of the events that are being taken.
    pub shedding: Shedding,
    /// The links have to be brought in line with the processes again.
    pub probes_stale: bool,
    pub timing: TimingGovernor,
    /// The ids of the ranks that have neither probes nor a recorder.
    pub sampled_ranks: BTreeSet<u32>,
}

impl ProbeControl {
    pub fn new(
        probes: Option<Probes>,
        costs: ProbeCosts,
        budget: Option<f64>,
        source: KernelSource,
    ) -> Self {
        Self {
            links: LinkManager::new(costs, probes.as_ref().is_some_and(Probes::are_classic)),
            probes,
            shedding: Shedding {
                lacks_scheduler: source == KernelSource::Totals,
                ..Shedding::default()
            },
            probes_stale: false,
            timing: TimingGovernor::new(budget),
            sampled_ranks: BTreeSet::new(),
        }
    }

    pub fn are_classic(&self) -> bool {
        self.probes.as_ref().is_some_and(Probes::are_classic)
    }

    pub fn see_sockets(&self) -> bool {
        self.probes.as_ref().is_some_and(Probes::see_sockets)
    }

    /// Makes the links that are wanted. Returns those that had to be closed at once.
    pub fn open_links(&mut self, table: &mut ProcessTable) -> Vec<u16> {
        self.probes_stale = false;
        let Some(probes) = &mut self.probes else {
            return Vec::new();
        };
        let mut targets: Vec<_> = table.iter_mut().map(|it| &mut it.target).collect();
        // A held thread keeps locking its address space, as each change of a probe has to.
        let is_urgent = targets.iter().any(|it| it.may_be_held());
        let mut sync = || (self.links).sync_links(probes, &mut targets, &self.shedding);
        if is_urgent { urgently(sync) } else { sync() }
    }

    /// Closes the unwanted links that no open call needs, and returns them.
    pub fn retire_links(&mut self, table: &mut ProcessTable) -> Vec<u16> {
        let Some(probes) = self
            .probes
            .as_ref()
            .filter(|_| self.links.has_unwanted_links())
        else {
            return Vec::new();
        };
        let mut in_flight = CallsInFlight::default();
        for process in table.iter_mut().filter(|it| it.recorded.is_none()) {
            for open in (process.threads.values_mut()).filter_map(|it| it.open.as_mut()) {
                let (function, tag) = (ProbeId(open.enter.header.subject), &mut open.enter.link);
                let is_kept = !self.shedding.is_shed(function);
                if is_kept
                    && let Some(exits) =
                        (self.links).keep_exit(probes, &process.target, *tag, function)
                {
                    (*tag, self.probes_stale) = (exits, true);
                }
                *in_flight.entry(*tag).or_default() |= is_kept;
            }
        }
        self.links.retire(&self.shedding, &in_flight)
    }

    pub fn sync_tracepoints(&mut self, out: &mut RecordWriter) {
        if let Some(Err(error)) = self
            .probes
            .as_mut()
            .map(|it| it.place_tracepoints(&self.shedding))
        {
            out.warn(format!("the kernel refused a tracepoint ({error})"));
        }
        let is_uprobe = |it| ![ProbeId::SCHEDULER, ProbeId::NETWORK, ProbeId::FILES].contains(&it);
        if self.are_classic() && self.shedding.shed().any(is_uprobe) {
            out.warn(SLOW_REMOVAL.to_owned());
        }
    }

    /// The record of what is without probes from this time on.
    pub fn coverage(&self, time_ns: u64) -> Coverage {
        let shedding = &self.shedding;
        Coverage {
            time_ns,
            shed_calls: match self.sampled_ranks.is_empty() {
                true => shedding.shed_calls(),
                false => (1..=CALLS.len() as u32).collect(),
            },
            untimed_calls: self.timing.untimed_calls(shedding),
            shed_counters: shedding.shed().filter_map(ProbeId::counter).collect(),
            shed_scheduler: shedding.is_shed(ProbeId::SCHEDULER),
            shed_network: shedding.is_shed(ProbeId::NETWORK) || !self.see_sockets(),
            shed_forks: self.probes.is_none() || shedding.shed().any(ProbeId::is_fork),
            lacks_network: !self.see_sockets(),
            shed_allocations: shedding.is_shed(ProbeId::HEAP)
                || shedding.is_shed(ProbeId::MAPPINGS),
        }
    }
}
