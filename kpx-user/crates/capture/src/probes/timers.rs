//! Spaces a CPU's samples unevenly, so that they cannot all lock onto a program's own period.
//!
//! A kernel timer keeps its period unless the tracer wakes to change it, and then loses the part
//! that has run. So a CPU gets three slower timers, whose periods are drawn at random and whose rates
//! add up to the wanted one. The gaps between their ticks vary, and every tick weighs the same.

/// The two shorter periods, in mean periods. They keep clear of whole and half multiples, as
/// programs' periods are often such multiples of each other.
const DRAWN_FROM: [(f64, f64); 2] = [(2.27, 2.46), (3.27, 3.46)];

pub fn draw_periods_ns(mean_period_ns: u64, random: &mut fastrand::Rng) -> [u64; 3] {
    let [first, second] = DRAWN_FROM.map(|(least, most)| least + (most - least) * random.f64());
    let third = 1.0 / (1.0 - 1.0 / first - 1.0 / second);
    [first, second, third].map(|periods| (periods * mean_period_ns as f64) as u64)
}

/// Between two ticks on a CPU.
pub fn longest_gap_ns(mean_period_ns: u64) -> u64 {
    (DRAWN_FROM[0].1 * mean_period_ns as f64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEAN_NS: u64 = 6_622_516;
    const TICKS: u64 = 3000;

    fn ticks_ns(seed: u64) -> Vec<u64> {
        let periods = draw_periods_ns(MEAN_NS, &mut fastrand::Rng::with_seed(seed));
        let of_timer = |period_ns| (period_ns..TICKS * MEAN_NS).step_by(period_ns as usize);
        let mut ticks = Vec::from_iter(periods.into_iter().flat_map(of_timer));
        ticks.sort_unstable();
        ticks
    }

    #[test]
    fn ticks_come_at_the_mean_rate_and_within_the_longest_gap() {
        for ticks in (0..50).map(ticks_ns) {
            assert!((TICKS - 3..=TICKS).contains(&(ticks.len() as u64)));
            assert!((ticks.windows(2)).all(|it| it[1] - it[0] <= longest_gap_ns(MEAN_NS)));
        }
    }

    #[test]
    fn a_part_of_a_periodic_loop_gets_its_share_of_the_ticks() {
        for ticks in (0..50).map(ticks_ns) {
            for loop_ns in [MEAN_NS / 2, MEAN_NS, 2 * MEAN_NS, 10_000_000] {
                let inside = ticks.iter().filter(|&it| it % loop_ns < loop_ns * 3 / 10);
                let share = inside.count() as f64 / ticks.len() as f64;
                assert!((share - 0.3).abs() < 0.05, "{share} of {loop_ns} ns");
            }
        }
    }
}
