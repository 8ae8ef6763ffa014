//! Reads how much memory a process has: at first often, and later seldom.

use kpx_records::Residency;

const MOST_INTERVALS_APART: u32 = 8;

#[derive(Default)]
pub struct ResidencyTracker {
    intervals: u32,
    pub unwritten: Vec<Residency>,
}

impl ResidencyTracker {
    pub fn read(&mut self, pid: i32) -> Option<()> {
        let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let bytes = |name| {
            let value = status.lines().find_map(|it| it.strip_prefix(name))?;
            Some(value.strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10)
        };
        self.unwritten.push(Residency {
            resident_bytes: bytes("VmRSS:")?,
            peak_bytes: bytes("VmHWM:")?,
            swapped_bytes: bytes("VmSwap:")?,
        });
        Some(())
    }

    pub fn read_if_due(&mut self, pid: i32) {
        self.intervals = self.intervals.wrapping_add(1);
        if self.intervals.is_power_of_two() || self.intervals.is_multiple_of(MOST_INTERVALS_APART) {
            self.read(pid);
        }
    }
}
