//! Reads how much memory a process has: at first often, and later seldom.

use kpx_records::Residency;

const MOST_INTERVALS_APART: u32 = 8;

#[derive(Default)]
pub struct ResidencyTracker {
    intervals: u32,
    pub parent_pid: Option<u32>,
    pub unwritten: Vec<Residency>,
}

/// With the parent's pid.
fn residency(pid: u32) -> Option<(Residency, u32)> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let number = |name| {
        let value = status.lines().find_map(|it| it.strip_prefix(name))?;
        value.trim_end_matches("kB").trim().parse::<u64>().ok()
    };
    let residency = Residency {
        resident_bytes: number("VmRSS:")? << 10,
        peak_bytes: number("VmHWM:")? << 10,
        swapped_bytes: number("VmSwap:")? << 10,
    };
    Some((residency, number("PPid:")? as u32))
}

impl ResidencyTracker {
    pub fn read(&mut self, pid: u32) {
        if let Some((reading, parent_pid)) = residency(pid) {
            self.unwritten.push(reading);
            self.parent_pid.get_or_insert(parent_pid);
        }
    }

    /// The peak with which a process ends may be from before its exec, when it was a copy of its parent.
    pub fn is_own_peak(&self, bytes: u64) -> bool {
        bytes > 0
            && self
                .parent_pid
                .and_then(residency)
                .is_some_and(|it| it.0.peak_bytes < bytes)
    }

    pub fn read_if_due(&mut self, pid: u32) {
        self.intervals = self.intervals.wrapping_add(1);
        if self.intervals.is_power_of_two() || self.intervals.is_multiple_of(MOST_INTERVALS_APART) {
            self.read(pid);
        }
    }
}
