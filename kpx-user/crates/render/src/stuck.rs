//! Shows where a job's ranks stand, with like ranks on one line.

mod processes;

use std::collections::BTreeMap;

use kpx_analysis::deadlock::{DeadlockReport, PeersNeeded, RankWaitState};
use kpx_records::observation::{ObstacleKind, State};
use kpx_records::wording;

use crate::document::{Block, Document};

/// The most cycles, steps in a cycle, or peers of a group that are spelled out.
const MOST_SHOWN: usize = 8;

pub fn document(verdict: &DeadlockReport) -> Document {
    Vec::from_iter(lines(verdict).into_iter().map(Block::line)).into()
}

pub fn lines(verdict: &DeadlockReport) -> Vec<String> {
    let mut lines = vec![headline(verdict)];
    if lacks_mpi(verdict) {
        lines.extend([String::new()].into_iter().chain(processes::lines(verdict)));
        return lines;
    }
    for cycle in verdict.cycles.iter().take(MOST_SHOWN) {
        lines.push(format!("Cycle: {}", steps(cycle)));
    }
    if let Some(more @ 1..) = verdict.cycles.len().checked_sub(MOST_SHOWN) {
        lines.push(format!("and {more} more cycles"));
    }
    let mut groups: BTreeMap<_, Vec<&RankWaitState>> = BTreeMap::new();
    for rank in &verdict.ranks {
        groups
            .entry((doing(rank), rank.waits_for.is_some()))
            .or_default()
            .push(rank);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, group)| group[0].seen.rank);
    lines.push(String::new());
    for ((doing, _), group) in groups {
        lines.push(format!(
            "{}: {doing}",
            named(group.iter().map(|it| it.seen.rank))
        ));
        for wait in waits(&group) {
            lines.push(format!("    {wait}"));
        }
    }
    for warning in &verdict.warnings {
        lines.push(format!("Warning: {warning}."));
    }
    lines
}

fn lacks_mpi(verdict: &DeadlockReport) -> bool {
    verdict.ranks.iter().any(|it| !it.seen.threads.is_empty())
}

fn headline(verdict: &DeadlockReport) -> String {
    let deadlocked = verdict.ranks.iter().filter(|rank| rank.deadlocked);
    match verdict.deadlock {
        Some(true) if lacks_mpi(verdict) => format!(
            "Deadlock: threads of {} cannot go on.",
            processes::named(deadlocked.map(|it| it.seen.pid))
        ),
        Some(true) => format!(
            "Deadlock: {} cannot go on.",
            named(deadlocked.map(|it| it.seen.rank))
        ),
        Some(false) => "No deadlock.".to_owned(),
        None => "A deadlock can be neither shown nor ruled out.".to_owned(),
    }
}

fn steps(cycle: &[u32]) -> String {
    let mut steps: Vec<_> = cycle
        .iter()
        .chain(cycle.first())
        .map(u32::to_string)
        .collect();
    if steps.len() > MOST_SHOWN {
        steps.splice(MOST_SHOWN - 3..steps.len() - 2, ["…".to_owned()]);
    }
    steps.join(" → ")
}

fn doing(rank: &RankWaitState) -> String {
    let state = match rank.seen.state {
        State::Blocked => "blocked",
        State::Waiting => "perhaps blocked",
        State::Progressing => "making progress",
        State::Running => "running",
        State::Asleep => "asleep",
        State::Stopped => "stopped",
        State::Unknown => return "not seen: it has ended, or its stack cannot be read".to_owned(),
    };
    let call = rank
        .seen
        .call
        .as_deref()
        .map_or_else(|| "outside MPI".to_owned(), |call| format!("in {call}"));
    let site = rank
        .seen
        .site
        .as_ref()
        .map(|site| format!(" at {}", wording::site(site)))
        .unwrap_or_default();
    let threads = if rank.seen.other_threads {
        ", while another thread may call MPI"
    } else {
        ""
    };
    format!("{state} {call}{site}{threads}")
}

fn waits(group: &[&RankWaitState]) -> Vec<String> {
    let mut by_peers: BTreeMap<_, Vec<u32>> = BTreeMap::new();
    for rank in group
        .iter()
        .filter(|rank| matches!(rank.seen.state, State::Blocked | State::Waiting))
    {
        by_peers
            .entry((&rank.waits_for, rank.needs))
            .or_default()
            .push(rank.seen.rank);
    }
    let mut by_peers: Vec<_> = by_peers.into_iter().collect();
    by_peers.sort_by_key(|(_, ranks)| ranks[0]);
    let sentence = |((peers, needs), ranks): &((&Option<Vec<u32>>, PeersNeeded), Vec<u32>)| {
        let whom = match (peers.as_deref(), needs) {
            (None, _) => "an unknown rank".to_owned(),
            (Some([]), _) => "no other rank".to_owned(),
            (Some(peers), PeersNeeded::All) => named(peers.iter().copied()),
            (Some(peers), PeersNeeded::Any) => format!("one of {}", named(peers.iter().copied())),
        };
        let verb = if ranks.len() == 1 { "waits" } else { "wait" };
        format!("{} {verb} for {whom}", named(ranks.iter().copied()))
    };
    let mut lines: Vec<_> = by_peers.iter().take(MOST_SHOWN).map(sentence).collect();
    let outside = group
        .iter()
        .filter_map(|it| Some((it.seen.rank, it.seen.blocked_on.as_ref()?)));
    let outside = outside
        .filter(|it| it.1.kind != ObstacleKind::Timer)
        .take(MOST_SHOWN);
    lines.extend(outside.map(|(rank, it)| format!("rank {rank} {}", processes::waits(it))));
    if by_peers.len() > MOST_SHOWN {
        lines.push("and so on; --format json lists every rank".to_owned());
    }
    lines
}

fn named(ranks: impl Iterator<Item = u32>) -> String {
    wording::ranks_text(&ranks.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use kpx_analysis::deadlock::judge;
    use kpx_records::observation::{Communicator, Message, Observation, Wait};
    use kpx_records::site::Site;

    use super::*;
    use crate::text::Screen;

    #[test]
    fn a_ring_of_a_thousand_ranks_fits_one_screen() {
        let receiving = |rank: u32| Observation {
            rank,
            pid: 1,
            state: State::Blocked,
            call: Some("MPI_Recv".to_owned()),
            site: Some(Site {
                function: Some("shift".to_owned()),
                file: Some("/src/ring.c".to_owned()),
                line: Some(9),
                ..Site::default()
            }),
            wait: Some(Wait::Messages(vec![Message {
                is_send: false,
                peer: Some((rank + 1) % 1000),
                tag: None,
                communicator: Communicator::World { size: 1000 },
            }])),
            ..Observation::default()
        };
        let verdict = judge(&Vec::from_iter((0..1000).map(receiving)));
        let text = Screen::default().draw(&document(&verdict));
        let lines: Vec<_> = text.lines().collect();
        let expected = [
            "Deadlock: ranks 0-999 cannot go on.",
            "Cycle: 0 → 1 → 2 → 3 → 4 → … → 999 → 0",
            "",
            "ranks 0-999: blocked in MPI_Recv at shift (ring.c:9)",
            "    rank 0 waits for rank 1",
        ];
        assert_eq!(lines[..5], expected);
        assert_eq!(lines.len(), 13);
    }
}
