//! Keeps the times of one thread's samples and absences, which tell why it came late to a call.

use kpx_common::events::{Header, Named, holder, kind};
use kpx_records::absence::Reason;
use kpx_records::{Absence, CallSample, Timeline, Underway};

use super::event::{self, decode};
use super::time_account::{CpuState, ThreadTimeAccount, WaitKind};

/// Shorter absences explain no wait that matters, and can be very many.
const SHORTEST_ABSENCE_NS: u64 = 20_000;
/// A woken thread that waits no longer for its CPU was waiting for the CPU to wake.
const LONGEST_ROUSING_NS: u64 = 500_000;
const MOST_ABSENCES_PER_RECORD: usize = 4096;

#[derive(Default)]
pub struct TimelineBuilder {
    timeline: Timeline,
    last_sample_ns: u64,
    was_underway: bool,
    has_had_events: bool,
    /// Since when the thread is off its CPU, how, and whether inside a call.
    absent: Option<(u64, CpuState, bool)>,
    /// The process that has the CPU which it wants.
    preemptor: Option<[u8; 16]>,
}

impl TimelineBuilder {
    pub fn sample(&mut self, time_ns: u64, frame: u32, weight: u32) {
        self.lose_track();
        let gap_ns = time_ns.saturating_sub(self.last_sample_ns);
        self.last_sample_ns += gap_ns;
        for repeat in 0..weight {
            let gap_ns = if repeat == 0 { gap_ns } else { 0 };
            self.timeline.sample_gap_ns.push(gap_ns);
            self.timeline.sample_frame.push(frame);
        }
    }

    pub fn call_sample(&mut self, sample: CallSample, weight: u32) {
        let repeats = std::iter::repeat_n(sample, weight as usize);
        self.timeline.call_samples.extend(repeats);
    }

    /// An absence whose end was missed has no known length.
    pub fn lose_track(&mut self) {
        (self.absent, self.preemptor, self.has_had_events) = (None, None, true);
    }

    /// Takes a scheduler event, of which the time account has been told.
    pub fn schedule(&mut self, header: &Header, bytes: &[u8], account: &ThreadTimeAccount) {
        let cpu = account.cpu();
        // It has been blocked since before the attach.
        if let (false, CpuState::Woken(wait)) =
            (std::mem::replace(&mut self.has_had_events, true), cpu)
        {
            self.absent = Some((0, CpuState::Blocked(wait), false));
        }
        if self.absent.is_some_and(|(_, before, _)| before == cpu) {
            return;
        }
        // Both events name the other process of the switch.
        let other = ([kind::PREEMPTED, kind::SWITCH_IN].contains(&header.kind)
            && [holder::OUTSIDER, holder::WATCHED].contains(&header.subject))
        .then(|| decode::<Named>(bytes).name);
        self.preemptor = self.preemptor.or(other);
        // An event can tell of a time before the last one's.
        let time_ns = header.time_ns.max(account.since_ns());
        self.note_absence(time_ns);
        self.preemptor = other.filter(|_| cpu == CpuState::Runnable);
        self.absent = (cpu != CpuState::Running).then_some((time_ns, cpu, account.is_in_call()));
    }

    fn note_absence(&mut self, to_ns: u64) {
        let Some((since_ns, cpu, in_call)) = &mut self.absent else {
            return;
        };
        let from_ns = std::mem::replace(since_ns, to_ns.max(*since_ns));
        let duration_ns = *since_ns - from_ns;
        if duration_ns < SHORTEST_ABSENCE_NS {
            return;
        }
        let reason = match *cpu {
            CpuState::Runnable => Reason::Preempted,
            CpuState::Woken(_) if self.preemptor.is_some() || duration_ns > LONGEST_ROUSING_NS => {
                Reason::Preempted
            }
            CpuState::Displaced => Reason::Tracer,
            CpuState::Blocked(wait) | CpuState::Woken(wait) if !*in_call => match wait {
                WaitKind::Lock => Reason::Lock,
                WaitKind::Io => Reason::Io,
                WaitKind::Sleep => Reason::Sleep,
                WaitKind::Runtime(_) => return,
            },
            _ => return,
        };
        let by = self.preemptor.filter(|_| reason == Reason::Preempted);
        let absence = Absence {
            from_ns,
            duration_ns,
            reason: reason.into(),
            by: by.as_ref().map(event::text).unwrap_or_default(),
            in_call: *in_call,
            is_sum: false,
        };
        self.add_absence(absence);
    }

    /// For one that stands for all since its start.
    pub fn replace_absences(&mut self, absence: Absence) {
        while self
            .timeline
            .absences
            .pop_if(|it| it.from_ns >= absence.from_ns)
            .is_some()
        {}
        self.add_absence(absence);
    }

    fn add_absence(&mut self, absence: Absence) {
        if absence.duration_ns >= SHORTEST_ABSENCE_NS
            && self.timeline.absences.len() < MOST_ABSENCES_PER_RECORD
        {
            self.timeline.absences.push(absence);
        }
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
