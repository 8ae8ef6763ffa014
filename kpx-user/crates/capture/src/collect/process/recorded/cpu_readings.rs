//! Tells from a recorder's readings of its thread's CPU time how long that was off its CPU between two calls.
//!
//! Ranks that share CPUs switch too often for the scheduler's probes. A reading ends every span of some length, so
//! what the thread has lost since the last one, it has lost in that span.

use kpx_common::recorder::ring::CpuReading;
use kpx_records::Absence;
use kpx_records::absence::Reason;

/// A shorter span holds no switch to another thread and back.
pub const SHORTEST_SPAN_NS: u64 = 3_000;
/// What a reading costs, in the collector's work on a call.
pub const COST_IN_CALLS: u32 = 3;

#[derive(Default)]
pub struct CpuReadings {
    last: Option<(u64, CpuReading)>,
    pub last_exit_ns: u64,
}

impl CpuReadings {
    pub fn take(&mut self, time_ns: u64, reading: CpuReading) -> Option<Absence> {
        let (last_ns, last) = self.last.replace((time_ns, reading))?;
        let lost_ns = time_ns
            .checked_sub(last_ns)?
            .checked_sub(reading.cpu_ns.checked_sub(last.cpu_ns)?)?;
        let reason = if reading.sleeps == last.sleeps {
            Reason::Preempted
        } else {
            Reason::Sleep
        };
        (reading.header.subject == 0).then(|| Absence {
            from_ns: self.last_exit_ns,
            duration_ns: lost_ns.min(time_ns.saturating_sub(self.last_exit_ns)),
            reason: reason.into(),
            is_sum: true,
            ..Absence::default()
        })
    }
}
