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
                        .iter()
                        .map(|(&route, it)| (route, it.messages, it.bytes)),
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
        rows.extend(pairs.into_iter().map(|(route, messages, bytes)| {
            let estimate = match counted.filter(|it| !it.has_lost_calls()) {
                Some(_) => Some(TrafficEstimate {
                    messages: Estimate::exactly(messages),
                    bytes: Estimate::exactly(bytes),
                }),
                None => whole.as_ref().map(|it| it(route, messages, bytes)),
            };
            let peer = route
                .world_rank
                .map(|it| inputs.waits.processes.directory.explain(process.job, it));
            let (own, peer) = (
                (from_world, from),
                peer.map(|(job, rank)| (worlds.get(&job).copied(), rank)),
            );
            let (from, to) = match peer {
                Some(peer) if route.is_fetched => (peer, Some(own)),
                _ => (own, peer),
            };
            Traffic {
                from: from.1,
                from_world: from.0,
                to: to.map(|it| it.1),
                to_world: to.and_then(|it| it.0),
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
    let key = |row: &Traffic| {
        (
            row.from_world,
            row.from,
            row.to.is_none(),
            row.to_world,
            row.to,
            row.messages.is_none(),
        )
    };
    rows.sort_by_key(key);
    // What one rank sends and what the other fetches are counted apart.
    rows.dedup_by(|more, row| {
        let is_same = key(more) == key(row);
        if is_same {
            let sum = |own: Option<u64>, more: Option<u64>| Some(own?.saturating_add(more?));
            (row.messages, row.bytes) =
                (sum(row.messages, more.messages), sum(row.bytes, more.bytes));
            row.estimate = (row.estimate.take().zip(more.estimate.take()))
                .map(|(own, more)| Box::new(*own + *more));
        }
        is_same
    });
    Some(rows).filter(|it| is_whole || inputs.messages_seen > 0.0 || !it.is_empty())
}
