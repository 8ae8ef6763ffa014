//! The ranks of an MPI job, each with its children.

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::mark::Kind;

use super::chains::chains;
use super::tree::{Members, Node, add_children};
use crate::fold::ProcessTotals;
use crate::window::Window;

/// Children that together work for less than this share of a rank's life are left out.
const LEAST_SHARE: f64 = 0.01;

fn has_called(process: &ProcessTotals) -> bool {
    !process.sites.is_empty() || process.marks.keys().any(|&kind| kind != Kind::MpiProbed)
}

/// A program can map MPI through some library, and never use it.
pub fn is_mpi_job(tree: &[Node]) -> bool {
    let mut with_mpi = tree.iter().filter(|it| it.process.record.mpi.is_some());
    with_mpi.any(|it| has_called(it.process) || it.process.record.world_rank.is_some())
}

pub fn ranks(tree: &[Node], is_watched: bool) -> Vec<Members> {
    let members = |place: usize| Members::of(place, tree[place].process.record.world_rank);
    let mut ranks = match is_watched {
        true => in_turn(tree),
        false => Vec::from_iter(leads(tree).into_iter().map(members)),
    };
    let leads = BTreeSet::from_iter(ranks.iter().flat_map(|it| it.all.iter().copied()));
    add_children(&mut ranks, tree, |place| {
        let child = &tree[place];
        let Some(parent) = child.parent.filter(|it| leads.contains(it)) else {
            return true;
        };
        let (rank, marks) = (&tree[parent], &tree[parent].process.marks);
        let init = marks
            .get(&Kind::InitEntry)
            .zip(marks.get(&Kind::InitReturn));
        let is_mpis_own = init.is_some_and(|(&from, &to)| (from..to).contains(&child.life.from_ns));
        !is_mpis_own
            && (child.is_like_summed || rank.work_below_s >= LEAST_SHARE * rank.life.seconds())
    });
    ranks
}

/// Launchers and helpers can map MPI, and inherit a rank's variables, without being ranks.
fn leads(tree: &[Node]) -> Vec<usize> {
    let mut places = Vec::from_iter(0..tree.len());
    places.retain(|&place| tree[place].process.record.mpi.is_some());
    places.sort_by_key(|&place| tree[place].process.record.id);
    let candidates = || places.iter().map(|&place| tree[place].process);
    let any_numbered = candidates().any(|it| it.record.world_rank.is_some());
    let key = |process: &ProcessTotals| (process.record.job, process.record.world_rank);
    let mut seen = BTreeSet::from_iter(candidates().filter(|it| has_called(it)).map(key));
    places.retain(|&place| {
        let process = tree[place].process;
        has_called(process)
            || match process.record.world_rank {
                Some(_) => seen.insert(key(process)),
                None => !any_numbered && (process.record.requested || seen.insert(key(process))),
            }
    });
    places
}

/// In a watched job, the processes that have a host and a number in turn are one rank. They are its
/// steps, or the same process before and after a restart of the service.
fn in_turn(tree: &[Node]) -> Vec<Members> {
    let record = |place: usize| &tree[place].process.record;
    let any_numbered =
        (0..tree.len()).any(|it| record(it).mpi.is_some() && record(it).world_rank.is_some());
    let is_rank = |&place: &usize| {
        record(place).mpi.is_some() && record(place).world_rank.is_some() == any_numbered
    };
    let mut by_number = BTreeMap::<_, Vec<usize>>::new();
    for place in (0..tree.len()).filter(is_rank) {
        if !std::iter::successors(tree[place].parent, |&it| tree[it].parent).any(|it| is_rank(&it))
        {
            by_number
                .entry((tree[place].process.host, record(place).world_rank))
                .or_default()
                .push(place);
        }
    }
    let mut ranks = Vec::new();
    for ((_, number), places) in by_number {
        let lives = Vec::from_iter(places.iter().map(|&it| tree[it].life));
        let whole = lives.iter().copied().fold(lives[0], Window::join);
        for chain in chains(&lives, whole, 0) {
            let all = Vec::from_iter(chain.into_iter().map(|it| places[it]));
            let busiest =
                (all.iter().copied()).max_by(|&a, &b| tree[a].work_s.total_cmp(&tree[b].work_s));
            // The latest of its program says how the rank has ended.
            let is_same =
                |&place: &usize| busiest.is_some_and(|it| record(it).name == record(place).name);
            let lead = all.iter().copied().rfind(is_same).unwrap_or(all[0]);
            ranks.push(Members {
                is_chain: all.len() > 1,
                all,
                ..Members::of(lead, number)
            });
        }
    }
    ranks
}
