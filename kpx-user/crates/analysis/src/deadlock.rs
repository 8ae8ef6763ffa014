//! Decides from where each rank stands whether some of them can never go on.
//!
//! A blocked rank needs all, or any one, of some other ranks to act. Starting from the ranks that
//! can act, everyone whom they could release is released; whoever remains is deadlocked. This is done
//! twice: giving every doubt the benefit, which proves a deadlock, and giving none, which rules it out.

mod threads;

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::observation::{Message, Observation, State, Wait};
use serde::Serialize;

/// `MPI_ANY_TAG` in every known ABI.
const ANY_TAG: i32 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PeersNeeded {
    All,
    Any,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankWaitState {
    #[serde(flatten)]
    pub seen: Observation,
    /// `None` where it could not be recovered.
    pub waits_for: Option<Vec<u32>>,
    pub needs: PeersNeeded,
    pub deadlocked: bool,
    /// Whether its peers are in the matching calls, so that data may be moving.
    #[serde(skip)]
    pub(crate) matched: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct DeadlockReport {
    /// `None` where it can be neither shown nor ruled out.
    pub deadlock: Option<bool>,
    /// In each, a rank waits for the next, and the last for the first.
    pub cycles: Vec<Vec<u32>>,
    pub ranks: Vec<RankWaitState>,
    pub warnings: Vec<String>,
}

pub fn judge(observations: &[Observation]) -> DeadlockReport {
    let seen: BTreeMap<_, _> = observations.iter().map(|seen| (seen.rank, seen)).collect();
    let mut ranks: BTreeMap<_, _> = seen
        .iter()
        .map(|(&rank, it)| (rank, wait_state(it, &seen)))
        .collect();
    if observations.iter().any(|it| !it.threads.is_empty()) {
        let (deadlock, pids) = threads::judge(observations);
        let mut ranks = Vec::from_iter(ranks.into_values());
        ranks
            .iter_mut()
            .for_each(|it| it.deadlocked = pids.contains(&it.seen.pid));
        return DeadlockReport {
            deadlock,
            cycles: Vec::new(),
            ranks,
            warnings: Vec::new(),
        };
    }
    let is_unseen = |rank: &u32| seen.get(rank).is_none_or(|it| it.state == State::Unknown);

    let is_certain = |it: &RankWaitState| {
        it.seen.state == State::Blocked && !it.seen.other_threads && !it.matched
    };
    let proven = unreleased(&ranks, |it, held| {
        is_certain(it) && is_held_up(it, |rank| held.contains(rank)) == Some(true)
    });
    let possible = unreleased(&ranks, |it, held| {
        let by_peers = is_held_up(it, |rank| held.contains(rank) || is_unseen(rank));
        by_peers.unwrap_or(held.len() > 1 || ranks.len() == 1)
    });
    for (rank, wait_state) in &mut ranks {
        wait_state.deadlocked = proven.contains(rank);
    }
    let is_doubtful = !possible.is_empty() || seen.keys().all(is_unseen);
    DeadlockReport {
        deadlock: if proven.is_empty() {
            (!is_doubtful).then_some(false)
        } else {
            Some(true)
        },
        cycles: cycles(&ranks, &proven),
        ranks: ranks.into_values().collect(),
        warnings: Vec::new(),
    }
}

fn wait_state(seen: &Observation, all: &BTreeMap<u32, &Observation>) -> RankWaitState {
    let (waits_for, needs, matched) = match &seen.wait {
        _ if !seen.is_held() => (
            Some(Vec::new()).filter(|_| seen.state != State::Unknown),
            PeersNeeded::All,
            false,
        ),
        None => (None, PeersNeeded::All, false),
        Some(Wait::Messages(messages)) => {
            let peers: BTreeSet<_> = messages
                .iter()
                .flat_map(|message| peers(seen.rank, message))
                .collect();
            let matched = messages.iter().any(|message| {
                let mut peers = peers_seen(message, all);
                peers.any(|peer| {
                    peer.messages()
                        .iter()
                        .any(|other| could_match((seen.rank, message), (peer.rank, other)))
                })
            });
            let needs = if peers.len() > 1 {
                PeersNeeded::Any
            } else {
                PeersNeeded::All
            };
            (Some(peers.into_iter().collect()), needs, matched)
        }
        Some(Wait::Collective {
            communicator,
            synchronizes,
        }) => {
            // A member whose communicator is unknown, or that was not seen, may be in this very call.
            let is_absent = |rank: &u32| {
                all.get(rank)
                    .filter(|other| other.state != State::Unknown)
                    .and_then(|other| {
                        let same_call = other.is_held() && other.call == seen.call;
                        if same_call {
                            other
                                .wait
                                .as_ref()
                                .map(|wait| Some(wait) != seen.wait.as_ref())
                        } else {
                            Some(true)
                        }
                    })
            };
            let absent: Vec<_> = communicator
                .members()
                .filter(|rank| is_absent(rank) == Some(true))
                .collect();
            let all_known = communicator
                .members()
                .all(|rank| is_absent(&rank).is_some());
            let is_known = all_known || (*synchronizes && !absent.is_empty());
            let needs = if *synchronizes || absent.len() <= 1 {
                PeersNeeded::All
            } else {
                PeersNeeded::Any
            };
            let matched = absent.is_empty();
            (is_known.then_some(absent), needs, matched)
        }
    };
    RankWaitState {
        seen: seen.clone(),
        waits_for,
        needs,
        deadlocked: false,
        matched,
    }
}

fn peers(rank: u32, message: &Message) -> Vec<u32> {
    match message.peer {
        Some(peer) => vec![peer],
        None => message
            .communicator
            .members()
            .filter(|&member| member != rank)
            .collect(),
    }
}

fn peers_seen<'a>(
    message: &Message,
    all: &BTreeMap<u32, &'a Observation>,
) -> impl Iterator<Item = &'a Observation> {
    all.range(message.peer.map_or(0..=u32::MAX, |peer| peer..=peer))
        .map(|(_, seen)| *seen)
}

fn could_match(first: (u32, &Message), second: (u32, &Message)) -> bool {
    let ((sender, send), (receiver, receive)) = if first.1.is_send {
        (first, second)
    } else {
        (second, first)
    };
    let tags = send.tag.zip(receive.tag);
    send.is_send
        && !receive.is_send
        && send.communicator == receive.communicator
        && send.peer == Some(receiver)
        && receive.peer.is_none_or(|source| source == sender)
        && tags.is_none_or(|(sent, wanted)| sent == wanted || wanted == ANY_TAG)
}

/// Whether a rank stays blocked if the ranks for which `is_held` holds never act.
fn is_held_up(wait_state: &RankWaitState, is_held: impl Fn(&u32) -> bool) -> Option<bool> {
    let peers = wait_state.waits_for.as_ref()?;
    Some(match wait_state.needs {
        PeersNeeded::All => peers.is_empty() || peers.iter().any(is_held),
        PeersNeeded::Any => peers.iter().all(is_held),
    })
}

/// The largest set of blocked ranks in which each `stays`, given the set.
fn unreleased(
    ranks: &BTreeMap<u32, RankWaitState>,
    stays: impl Fn(&RankWaitState, &BTreeSet<u32>) -> bool,
) -> BTreeSet<u32> {
    let mut held: BTreeSet<_> = ranks
        .values()
        .filter(|it| it.seen.is_held())
        .map(|it| it.seen.rank)
        .collect();
    loop {
        let remaining: BTreeSet<_> = held
            .iter()
            .copied()
            .filter(|rank| stays(&ranks[rank], &held))
            .collect();
        if remaining.len() == held.len() {
            return held;
        }
        held = remaining;
    }
}

/// Cycles with no rank in common, such that every deadlocked rank leads into one.
fn cycles(ranks: &BTreeMap<u32, RankWaitState>, deadlocked: &BTreeSet<u32>) -> Vec<Vec<u32>> {
    let mut visited = BTreeSet::new();
    let mut cycles = Vec::new();
    for &start in deadlocked {
        let mut trail = Vec::new();
        let mut rank = start;
        while visited.insert(rank) {
            trail.push(rank);
            let mut peers = ranks[&rank].waits_for.iter().flatten();
            // Only a wildcard receive on a communicator of one has no peer: it waits for itself.
            rank = *peers
                .find(|peer| deadlocked.contains(peer))
                .unwrap_or(&rank);
        }
        if let Some(closed) = trail.iter().position(|&earlier| earlier == rank) {
            cycles.push(trail.split_off(closed));
        }
    }
    cycles
}

#[cfg(test)]
mod tests;
