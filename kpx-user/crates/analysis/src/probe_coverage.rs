//! What was probed when.

use std::collections::BTreeSet;

use kpx_records::Coverage;
use serde::Serialize;

use crate::time::seconds;
use crate::window::Window;

/// From the window's start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ProbedSpan {
    pub from_s: f64,
    pub to_s: f64,
}

/// Makes `change` shed also what `later` does.
pub fn absorb(change: &mut Coverage, later: Coverage) {
    let Coverage {
        time_ns: _,
        shed_calls,
        shed_counters,
        shed_scheduler,
        shed_network,
        shed_forks,
        lacks_network,
        shed_allocations,
        untimed_calls,
    } = later;
    for (ids, more) in [
        (&mut change.shed_calls, shed_calls),
        (&mut change.shed_counters, shed_counters),
        (&mut change.untimed_calls, untimed_calls),
    ] {
        ids.extend(more);
        ids.sort();
        ids.dedup();
    }
    change.shed_scheduler |= shed_scheduler;
    change.shed_network |= shed_network;
    change.shed_forks |= shed_forks;
    change.lacks_network |= lacks_network;
    change.shed_allocations |= shed_allocations;
}

/// The changes that are in force at some time in the window, each with the part that it covers.
fn periods(
    changes: &[Coverage],
    window: Window,
) -> impl Iterator<Item = (Option<&Coverage>, u64, u64)> {
    let starts = std::iter::once(None).chain(changes.iter().map(Some));
    let ends = changes
        .iter()
        .map(|change| change.time_ns)
        .chain([u64::MAX]);
    starts
        .zip(ends)
        .map(move |(change, end_ns)| {
            (
                change,
                change
                    .map_or(0, |change| change.time_ns)
                    .max(window.from_ns),
                end_ns.min(window.to_ns),
            )
        })
        .filter(|(_, from_ns, to_ns)| from_ns < to_ns)
}

/// Every id that `list` names at some time in the window.
pub fn ever_shed(
    changes: &[Coverage],
    window: Window,
    list: impl Fn(&Coverage) -> &[u32],
) -> BTreeSet<u32> {
    periods(changes, window)
        .filter_map(|(change, ..)| change)
        .flat_map(list)
        .copied()
        .collect()
}

/// The spans in which `is_shed` does not hold.
pub fn probed_spans(
    changes: &[Coverage],
    window: Window,
    is_shed: impl Fn(&Coverage) -> bool,
) -> Vec<ProbedSpan> {
    let mut spans: Vec<(u64, u64)> = Vec::new();
    for (_, from_ns, to_ns) in
        periods(changes, window).filter(|(change, ..)| !change.is_some_and(&is_shed))
    {
        match spans.last_mut() {
            Some(last) if last.1 == from_ns => last.1 = to_ns,
            _ => spans.push((from_ns, to_ns)),
        }
    }
    spans
        .into_iter()
        .map(|(from_ns, to_ns)| ProbedSpan {
            from_s: seconds(from_ns - window.from_ns),
            to_s: seconds(to_ns - window.from_ns),
        })
        .collect()
}

pub fn probed_share(
    changes: &[Coverage],
    window: Window,
    is_shed: impl Fn(&Coverage) -> bool,
) -> f64 {
    share(&probed_spans(changes, window, is_shed), window)
}

pub fn share(spans: &[ProbedSpan], window: Window) -> f64 {
    window.share(
        spans
            .iter()
            .map(|span| span.to_s - span.from_s)
            .fold(0.0, |total, length| total + length),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_clipped_to_the_window_and_joined() {
        let second = 1_000_000_000;
        let change = |time_s: u64, shed_calls: &[u32]| Coverage {
            time_ns: time_s * second,
            shed_calls: shed_calls.to_vec(),
            ..Coverage::default()
        };
        let changes = [
            change(3, &[1]),
            change(5, &[2]),
            change(6, &[]),
            change(20, &[3]),
        ];
        let window = Window {
            from_ns: 2 * second,
            to_ns: 10 * second,
        };
        let spans = probed_spans(&changes, window, |change| change.shed_calls.contains(&1));
        assert_eq!(
            spans,
            [
                ProbedSpan {
                    from_s: 0.0,
                    to_s: 1.0
                },
                ProbedSpan {
                    from_s: 3.0,
                    to_s: 8.0
                }
            ]
        );
        assert_eq!(share(&spans, window), 0.75);
        assert_eq!(
            ever_shed(&changes, window, |change| &change.shed_calls),
            BTreeSet::from([1, 2])
        );
    }
}
