//! Keeps the times of one thread's samples and absences, which tell why it came late to a call.

use super::event;
use super::ledger::{Cpu, Wait};
use crate::recording::absence::Reason;
use crate::recording::{Absence, Timeline, Underway};

/// Shorter absences explain no wait that matters, and can be very many.
const SHORTEST_ABSENCE_NS: u64 = 20_000;
const MOST_ABSENCES_PER_RECORD: usize = 4096;

#[derive(Default)]
pub struct Activity {
    timeline: Timeline,
    last_sample_ns: u64,
    was_underway: bool,
    /// Since when the thread is off its CPU, how, and whether inside a call.
    absent: Option<(u64, Cpu, bool)>,
}

impl Activity {
    pub fn sample(&mut self, time_ns: u64, frame: u32) {
        self.runs();
        let gap_ns = time_ns.saturating_sub(self.last_sample_ns);
        self.last_sample_ns += gap_ns;
        self.timeline.sample_gap_ns.push(gap_ns);
        self.timeline.sample_frame.push(frame);
    }

    /// The thread is seen to run. An absence whose end was missed has no known length.
    pub fn runs(&mut self) {
        self.absent = None;
    }

    /// Takes the thread's state after a scheduler event.
    pub fn change(&mut self, time_ns: u64, cpu: Cpu, in_call: bool) {
        if self.absent.is_some_and(|(_, before, _)| before == cpu) {
            return;
        }
        self.note_absence(time_ns);
        self.absent = (cpu != Cpu::Running).then_some((time_ns, cpu, in_call));
    }

    fn note_absence(&mut self, to_ns: u64) {
        let Some((since_ns, cpu, in_call)) = &mut self.absent else {
            return;
        };
        let from_ns = std::mem::replace(since_ns, to_ns.max(*since_ns));
        let duration_ns = *since_ns - from_ns;
        let absences = &mut self.timeline.absences;
        if duration_ns < SHORTEST_ABSENCE_NS || absences.len() >= MOST_ABSENCES_PER_RECORD {
            return;
        }
        let (reason, by) = match *cpu {
            Cpu::Runnable(by) => (Reason::Preempted, by),
            Cpu::Displaced => (Reason::Tracer, None),
            _ if *in_call => return,
            Cpu::Blocked(Wait::Lock) => (Reason::Lock, None),
            Cpu::Blocked(Wait::Io) => (Reason::Io, None),
            Cpu::Blocked(Wait::Sleep) => (Reason::Sleep, None),
            _ => return,
        };
        absences.push(Absence {
            from_ns,
            duration_ns,
            reason: reason.into(),
            by: by.as_ref().map(event::text).unwrap_or_default(),
            in_call: *in_call,
        });
    }

    /// Hands over what there is up to this time.
    pub fn take(
        &mut self,
        process: u32,
        tid: u32,
        time_ns: u64,
        underway: Option<Underway>,
    ) -> Option<Timeline> {
        self.note_absence(time_ns);
        self.last_sample_ns = 0;
        let timeline = Timeline {
            underway,
            ..std::mem::take(&mut self.timeline)
        };
        let was_underway = std::mem::replace(&mut self.was_underway, underway.is_some());
        (was_underway || timeline != Timeline::default()).then_some(Timeline {
            process,
            tid,
            ..timeline
        })
    }
}
