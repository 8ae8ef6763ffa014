//! One thread's recent past, from which waits are explained.

use super::blame::{Blame, ThreadActivity};
use super::time_series::{TimeSeries, Timed};
use crate::waits::results::Activity;

#[derive(Clone, Copy)]
pub struct PastWait {
    pub from_ns: u64,
    pub to_ns: u64,
    pub peer: u32,
    /// `ReplayClock::inside_ns` at its end, of this thread and of the peer.
    pub inside_ns: u64,
    pub peer_inside_ns: Option<u64>,
    pub blame: Blame,
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub time_ns: u64,
    pub frame: u32,
}

#[derive(Clone, Copy)]
pub struct Absence {
    pub from_ns: u64,
    pub to_ns: u64,
    pub activity: ThreadActivity,
    pub in_call: bool,
}

impl Absence {
    pub fn overlap_ns(&self, from_ns: u64, to_ns: u64) -> u64 {
        (self.to_ns.min(to_ns)).saturating_sub(self.from_ns.max(from_ns))
    }
}

impl Timed for PastWait {
    #[inline]
    fn end_ns(&self) -> u64 {
        self.to_ns
    }
}

impl Timed for Sample {
    #[inline]
    fn end_ns(&self) -> u64 {
        self.time_ns
    }
}

impl Timed for Absence {
    #[inline]
    fn end_ns(&self) -> u64 {
        self.to_ns
    }
}

pub type Absences = TimeSeries<Absence>;

impl Absences {
    pub fn within(&self, from_ns: u64, to_ns: u64) -> impl Iterator<Item = &Absence> {
        (self.after(from_ns)).take_while(move |it| it.from_ns < to_ns)
    }
}

#[derive(Clone, Default)]
pub struct ThreadHistory {
    pub samples: TimeSeries<Sample>,
    pub absences: Absences,
    pub waits: TimeSeries<PastWait>,
}

impl ThreadHistory {
    pub fn samples_within(&self, from_ns: u64, to_ns: u64) -> impl Iterator<Item = &Sample> {
        (self.samples.after(from_ns)).take_while(move |it| it.time_ns <= to_ns)
    }

    /// Returns the last of the waits that it drops.
    pub fn forget_until(&mut self, time_ns: u64) -> Option<PastWait> {
        self.samples.forget_until(time_ns);
        self.absences.forget_until(time_ns);
        self.waits.forget_until(time_ns)
    }
}

impl Absences {
    /// The time for which a thread was idle, preempted, and displaced by the tracer.
    #[inline]
    pub fn times_ns(&self, from_ns: u64, to_ns: u64) -> [u64; 3] {
        let mut times_ns = [0_u64; 3];
        for absence in self.within(from_ns, to_ns) {
            let kind = match absence.activity.kind {
                Activity::Io | Activity::Sleep => 0,
                Activity::Preempted => 1,
                Activity::Tracing => 2,
                // Waiting for the rank's other threads goes with their speed.
                _ => continue,
            };
            let sum_ns = times_ns[kind].saturating_add(absence.overlap_ns(from_ns, to_ns));
            times_ns[kind] = sum_ns.min(to_ns.saturating_sub(from_ns));
        }
        times_ns
    }
}
