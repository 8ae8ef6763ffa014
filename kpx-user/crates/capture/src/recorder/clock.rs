//! Turns the recorder's ticks into the kernel's monotonic time.

const CLOCK_SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
/// The kernel steers its clock, so a line through two readings holds only between them.
const LONGEST_LINE_NS: u64 = 250_000_000;
const FRACTION_BITS: u32 = 32;

#[derive(Clone, Copy)]
struct Reading {
    ticks: u64,
    time_ns: u64,
}

#[derive(Clone, Copy)]
pub struct TickClock {
    /// Only where the kernel itself trusts the cycle counter to agree among the CPUs.
    pub counts_cycles: bool,
    monotonic_ns: fn() -> u64,
    first: Reading,
    anchor: Reading,
    now: Reading,
    /// Nanoseconds a tick, as a fixed-point number: from the anchor to now, and from the first reading.
    slope: i64,
    mean_slope: i64,
}

fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

impl TickClock {
    pub fn new(monotonic_ns: fn() -> u64) -> Self {
        let (zero, one) = (
            Reading {
                ticks: 0,
                time_ns: 0,
            },
            1 << FRACTION_BITS,
        );
        let counts_cycles =
            std::fs::read_to_string(CLOCK_SOURCE).is_ok_and(|it| it.trim() == "tsc");
        let clock = Self {
            counts_cycles,
            monotonic_ns,
            first: zero,
            anchor: zero,
            now: zero,
            slope: one,
            mean_slope: one,
        };
        let first = clock.read();
        Self {
            first,
            anchor: first,
            now: first,
            ..clock
        }
    }

    /// The better of two tries, as an interrupt may fall into one.
    fn read(&self) -> Reading {
        let attempt = || {
            let (before, time_ns, after) = (self.ticks(), (self.monotonic_ns)(), self.ticks());
            (
                after.wrapping_sub(before),
                Reading {
                    ticks: before.midpoint(after),
                    time_ns,
                },
            )
        };
        std::cmp::min_by_key(attempt(), attempt(), |it| it.0).1
    }

    /// As the recorder reads them.
    pub fn ticks(&self) -> u64 {
        let own_ns = || {
            nix::time::ClockId::CLOCK_MONOTONIC
                .now()
                .map_or(0, |it| std::time::Duration::from(it).as_nanos() as u64)
        };
        if self.counts_cycles {
            cycles()
        } else {
            own_ns()
        }
    }

    /// Takes a new reading. The ticks that are converted next should lie after the last one.
    pub fn advance(&mut self) {
        if self.now.time_ns - self.anchor.time_ns > LONGEST_LINE_NS {
            self.anchor = self.now;
        }
        self.now = self.read();
        let slope = |from: Reading| {
            let span_ns = u128::from(self.now.time_ns - from.time_ns);
            ((span_ns << FRACTION_BITS)
                / u128::from(self.now.ticks.saturating_sub(from.ticks).max(1))) as i64
        };
        self.mean_slope = slope(self.first).max(1);
        let is_brief = self.now.time_ns - self.anchor.time_ns < LONGEST_LINE_NS / 100;
        self.slope = if is_brief {
            self.mean_slope
        } else {
            slope(self.anchor)
        };
    }

    pub fn now_ns(&self) -> u64 {
        self.now.time_ns
    }

    #[inline]
    pub fn time_ns(&self, ticks: u64) -> u64 {
        let since = i128::from(ticks.wrapping_sub(self.anchor.ticks) as i64);
        (self.anchor.time_ns)
            .saturating_add_signed(((since * i128::from(self.slope)) >> FRACTION_BITS) as i64)
    }

    pub fn duration_ns(&self, ticks: u64) -> u64 {
        ((u128::from(ticks) * self.mean_slope as u128) >> FRACTION_BITS) as u64
    }

    pub fn ticks_at(&self, time_ns: u64) -> u64 {
        let ahead_ns = i128::from(time_ns) - i128::from(self.now.time_ns);
        (self.now.ticks).saturating_add_signed(
            ((ahead_ns << FRACTION_BITS) / i128::from(self.mean_slope)) as i64,
        )
    }
}
