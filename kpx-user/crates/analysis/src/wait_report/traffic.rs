//! The messages from rank to rank.

use super::split::SplitInputs;
use crate::estimate::{Estimate, TrafficEstimate};
use crate::fold::AnalysisState;
use crate::ranks::RankTotals;
use crate::waits::results::Traffic;

/// Whether recorders have counted every message.
pub fn is_counted(ranks: &[RankTotals]) -> bool {
    !ranks.is_empty()
        && ranks
            .iter()
            .all(|it| it.process.is_recorded() && !it.process.has_lost_calls())
}

/// `None` if no message could have been seen.
pub fn rows(
    inputs: &SplitInputs,
    analysis: &AnalysisState,
    ranks: &[RankTotals],
) -> Option<Vec<Traffic>> {
    let is_whole = inputs.messages_seen >= 1.0 || is_counted(ranks);
    let keeps_all_calls =
        analysis.progress.calls_until_ns.is_none() && !inputs.waits.coverage.has_overflowed;
    let (mut rows, worlds) = (Vec::new(), inputs.waits.processes.worlds());
    for process in &inputs.waits.processes.list {
        let Some(&from) = inputs.ranks.get(&process.id) else {
            continue;
        };
        let from_world = worlds.get(&process.job).copied();
        let has_losses = (analysis.processes.get(&process.id)).is_none_or(|it| it.lost_events > 0);
        let sends = process.unseen_sends.as_ref();
        let sends = sends.filter(|_| !is_whole && keeps_all_calls && !has_losses);
        let whole = sends.map(|it| it.finish(&inputs.waits.matcher.kinds));
        // Single calls can name the ranks of another world too, so they come first if all are there.
        let counted = (analysis.processes.get(&process.id))
            .filter(|it| it.is_recorded() && inputs.messages_seen < 1.0);
        let (pairs, unknown_starts) = match counted {
            Some(it) => (
                Vec::from_iter(
                    it.traffic
                        .values()
                        .map(|it| (it.world_rank, it.messages, it.bytes)),
                ),
                it.unknown_starts > 0,
            ),
            None => (
                Vec::from_iter(process.traffic.iter().map(|(&to, it)| {
                    (to, it.messages, (!it.has_unknown_size).then_some(it.bytes))
                })),
                process.unknown_starts > 0,
            ),
        };
        rows.extend(pairs.into_iter().map(|(to, messages, bytes)| {
            let estimate = match counted.filter(|it| !it.has_lost_calls()) {
                Some(_) => Some(TrafficEstimate {
                    messages: Estimate::exactly(messages),
                    bytes: Estimate::exactly(bytes),
                }),
                None => whole.as_ref().map(|it| it(to, messages, bytes)),
            };
            let to = to.map(|it| inputs.waits.processes.directory.explain(process.job, it));
            Traffic {
                from,
                from_world,
                to: to.map(|it| it.1),
                to_world: to.and_then(|it| worlds.get(&it.0).copied()),
                messages: Some(messages),
                bytes,
                estimate: (!is_whole).then(|| Box::new(estimate.unwrap_or_default())),
            }
        }));
        rows.extend(unknown_starts.then(|| Traffic {
            from,
            from_world,
            to: None,
            to_world: None,
            messages: None,
            bytes: None,
            estimate: (!is_whole).then(Box::default),
        }));
    }
    rows.sort_by_key(|row| {
        (
            row.from_world,
            row.from,
            row.to.is_none(),
            row.to_world,
            row.to,
            row.messages.is_none(),
        )
    });
    Some(rows).filter(|it| is_whole || inputs.messages_seen > 0.0 || !it.is_empty())
}
