//! How steadily a recording's processors ran.
//!
//! The bursts before one call site do much the same work each time. So a part of the run in which all sites' bursts are
//! longer than usual was a slow spell, and another run may be one long spell of either kind.

use crate::replay_trace::{ReplayTrace, ThreadTrace};
use crate::stats::{mean, ratio, total};

const PARTS: usize = 8;
/// More threads tell little more.
const MOST_THREADS: usize = 16;

/// The standard deviation of the parts' speeds, as a share.
pub fn variation(trace: &ReplayTrace) -> f64 {
    let leaders = trace
        .threads
        .iter()
        .filter(|it| it.leads && it.steps.len() >= PARTS);
    mean(
        leaders
            .step_by(trace.threads.len() / MOST_THREADS + 1)
            .map(of_thread),
    )
}

fn of_thread(thread: &ThreadTrace) -> f64 {
    // By site and part: the bursts, and their time.
    let mut sums = vec![[(0.0, 0.0); PARTS]; thread.sites.len()];
    for (part, steps) in thread
        .steps
        .chunks(thread.steps.len().div_ceil(PARTS))
        .enumerate()
    {
        for step in steps.iter().filter(|it| it.before.compute_s > 0.0) {
            if let Some(sum) = sums.get_mut(usize::from(step.site)).map(|it| &mut it[part]) {
                *sum = (sum.0 + 1.0, sum.1 + f64::from(step.before.compute_s));
            }
        }
    }
    let usual_s =
        |site: &[(f64, f64); PARTS]| ratio(total(site.map(|it| it.1)), total(site.map(|it| it.0)));
    let slowness = |part: usize| {
        ratio(
            total(sums.iter().map(|it| it[part].1)),
            total(sums.iter().map(|it| it[part].0 * usual_s(it))),
        )
    };
    let mut parts = Vec::from_iter((0..PARTS).map(slowness).filter(|&it| it > 0.0));
    // Start-up and the end do other work at the same sites, so the two extremes are left out.
    parts.sort_by(f64::total_cmp);
    let middle = parts
        .get(1..parts.len().saturating_sub(1))
        .unwrap_or_default();
    let usual = mean(middle.iter().copied());
    ratio(
        mean(middle.iter().map(|it| (it - usual).powi(2))).sqrt(),
        usual,
    ) * TRIMMED
}

/// What the spread of the middle six of eight normal values has to be multiplied by.
const TRIMMED: f64 = 1.6;
