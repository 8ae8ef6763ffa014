//! Divides a rank's interval where its probes change, so that each window's calls can be told apart.

use kpx_records::{Interval, IntervalPart, ShedSamples, SiteInterval};

use super::WatchedProcess;
use crate::lease::observed;
use crate::probes::governor::Shedding;

#[derive(Default)]
pub struct IntervalParts {
    /// Its sites and its length are filled in at its end. Until then its samples have the clock's times.
    open: IntervalPart,
    ended: Vec<IntervalPart>,
    sites: Vec<SiteInterval>,
    /// No call is missed in the time after `MPI_Finalize`.
    pub has_finalized: bool,
}

impl IntervalParts {
    pub fn follow(&mut self, shedding: &Shedding) {
        self.open.shed_calls = shedding.shed_calls();
    }

    pub fn add_delay(&mut self, delay_ns: u64) {
        self.open.delay_ns += delay_ns;
    }

    pub fn add_sample(&mut self, call: u32, time_ns: u64) {
        let samples = &mut self.open.samples;
        match samples.iter_mut().find(|it| it.call == call) {
            Some(it) => (it.count, it.last_ns) = (it.count + 1, time_ns),
            None if self.open.shed_calls.contains(&call) => samples.push(ShedSamples {
                call,
                count: 1,
                last_ns: time_ns,
            }),
            None => {}
        }
    }

    fn end_part(&mut self, interval_from_ns: u64, time_ns: u64, sites: Vec<SiteInterval>) {
        let from_ns = interval_from_ns + self.ended.iter().map(|it| it.length_ns).sum::<u64>();
        let mut samples = std::mem::take(&mut self.open.samples);
        (samples.iter_mut()).for_each(|it| it.last_ns = it.last_ns.saturating_sub(from_ns));
        self.ended.push(IntervalPart {
            length_ns: time_ns.saturating_sub(from_ns),
            delay_ns: std::mem::take(&mut self.open.delay_ns),
            shed_calls: self.open.shed_calls.clone(),
            sites: sites.len() as u32,
            samples,
        });
        self.sites.extend(sites);
    }
}

impl WatchedProcess {
    /// For when the gates have changed, and the calls from before have been taken.
    pub fn begin_part(&mut self, time_ns: u64, shedding: &Shedding) {
        if self.is_rank() && self.recorded.is_none() {
            let sites = self.calls.tracker.take_sites();
            (self.parts).end_part(self.interval.from_ns, observed(time_ns), sites);
        }
        self.parts.follow(shedding);
    }

    pub(super) fn put_sites(&mut self, interval: &mut Interval) {
        let sites = self.calls.tracker.take_sites();
        self.parts.end_part(interval.from_ns, interval.to_ns, sites);
        interval.sites = std::mem::take(&mut self.parts.sites);
        let parts = std::mem::take(&mut self.parts.ended);
        // Nothing of a recorder's has to be estimated from windows.
        if self.is_rank() && !self.parts.has_finalized && self.recorded.is_none() {
            interval.parts = parts;
        }
    }
}
