//! The messages by which MPI libraries carry a collective out, round by round.

use kpx_records::calls::Pattern;

use crate::replay_trace::{ReplayTrace, TraceCollective, TraceMember};

/// Where the libraries change from the algorithms with the fewest rounds to those that move least.
const LARGE_REDUCTION: f64 = 8192.0;
const LARGE_TREE: f64 = 65_536.0;
const LARGE_ALL_GATHER: f64 = 524_288.0;
const LARGE_ALL_TO_ALL_BLOCK: f64 = 256.0;
const FEWEST_FOR_BRUCK: usize = 8;

/// Members are numbered from the root.
#[derive(Clone, Copy, Debug)]
enum Edges {
    /// With the member whose number differs in this bit.
    Swap(usize),
    Shift(usize),
    /// A level of a binomial tree. With `true`, a message has a block for each member below it.
    Down(usize, bool),
    Up(usize, bool),
}

#[derive(Clone, Copy, Debug)]
pub struct Round {
    edges: Edges,
    /// Of the sender's block.
    share: f64,
    /// It stands for so many like it.
    pub repeats: f64,
    pub reduces: bool,
}

pub struct CollectivePlan {
    pub pattern: Pattern,
    size: usize,
    root: usize,
    /// The members' mean.
    pub block: f64,
}

impl CollectivePlan {
    pub fn of(collective: &TraceCollective, trace: &ReplayTrace) -> Self {
        let (size, members) = (
            collective.member_indices.len(),
            trace.members_of(collective),
        );
        let mean = |field: fn(&TraceMember) -> f32| {
            members.clone().map(|it| f64::from(field(it))).sum::<f64>() / size as f64
        };
        let block = match collective.pattern {
            Pattern::Broadcast => mean(|it| it.sent) * size as f64,
            Pattern::Scatter => mean(|it| it.received),
            Pattern::AllToAll => {
                members.clone().map(|it| it.block(size)).sum::<f64>() / size as f64
            }
            _ => mean(|it| it.sent),
        };
        Self {
            pattern: collective.pattern,
            size,
            root: collective.root as usize,
            block,
        }
    }

    /// What a member copies to itself.
    pub fn own_bytes(&self, member: &TraceMember) -> f64 {
        match self.pattern {
            Pattern::AllToAll | Pattern::AllGather => member.own.map_or(self.block, f64::from),
            _ => 0.0,
        }
    }

    /// Of a plain binomial tree: whether data flows from the root, and has a block for each member.
    pub fn tree(&self) -> Option<(bool, bool)> {
        let is_plain = self.block <= LARGE_TREE || self.size <= 2;
        match self.pattern {
            Pattern::Broadcast if is_plain => Some((true, false)),
            Pattern::Reduce if is_plain => Some((false, false)),
            Pattern::Scatter => Some((true, true)),
            Pattern::Gather => Some((false, true)),
            _ => None,
        }
    }

    /// A ring's, or a pairwise exchange's, rounds are merged into at most `most`.
    pub fn rounds(&self, most: usize) -> Vec<Round> {
        let (size, whole) = (self.size, self.size as f64);
        let round = |edges, share, reduces| Round {
            edges,
            share,
            repeats: 1.0,
            reduces,
        };
        let distances = (0..size.next_power_of_two().ilog2()).map(|bit| 1_usize << bit);
        let across = |distance| match size.is_power_of_two() {
            true => Edges::Swap(distance),
            false => Edges::Shift(distance),
        };
        let blocks = |distance: usize| distance.min(size - distance) as f64;
        let all = |share, reduces| {
            distances
                .clone()
                .map(move |it| round(across(it), share, reduces))
        };
        let doubling = |share: f64| {
            distances
                .clone()
                .map(move |it| round(across(it), share * blocks(it), false))
        };
        let halving = doubling(1.0 / whole).rev().map(|it| Round {
            reduces: true,
            ..it
        });
        let down = |share, splits| {
            distances
                .clone()
                .rev()
                .map(move |it| round(Edges::Down(it, splits), share, false))
        };
        let up = |share, joins: bool| {
            distances
                .clone()
                .map(move |it| round(Edges::Up(it, joins), share, !joins))
        };
        let count = (size - 1).min(most);
        let shifts = |is_ring: bool| {
            (0..count).map(move |it| Round {
                repeats: (whole - 1.0) / count as f64,
                ..round(
                    Edges::Shift(if is_ring {
                        1
                    } else {
                        1 + (2 * it + 1) * (size - 1) / (2 * count)
                    }),
                    1.0,
                    false,
                )
            })
        };
        match (self.tree(), self.pattern) {
            (Some((true, splits)), _) => down(1.0, splits).collect(),
            (Some((false, joins)), _) => up(1.0, joins).collect(),
            (_, Pattern::Broadcast) => down(1.0 / whole, true)
                .chain(doubling(1.0 / whole))
                .collect(),
            (_, Pattern::Reduce) => halving.chain(up(1.0 / whole, true)).collect(),
            (_, Pattern::AllReduce) if self.block > LARGE_REDUCTION => {
                halving.chain(doubling(1.0 / whole)).collect()
            }
            (_, Pattern::ReduceScatter) => halving.collect(),
            (_, Pattern::AllGather) if self.block * whole > LARGE_ALL_GATHER => {
                shifts(true).collect()
            }
            (_, Pattern::AllGather) => doubling(1.0).collect(),
            (_, Pattern::AllToAll)
                if self.block <= LARGE_ALL_TO_ALL_BLOCK && size >= FEWEST_FOR_BRUCK =>
            {
                all(whole / 2.0, false).collect()
            }
            (_, Pattern::AllToAll) => shifts(false).collect(),
            _ => all(1.0, true).collect(),
        }
    }

    /// Whom the member at a place sends to in a round, and how many bytes.
    #[inline]
    pub fn message(
        &self,
        round: &Round,
        place: usize,
        member: &TraceMember,
    ) -> Option<(usize, f64)> {
        let (size, own) = (self.size, self.number(place));
        let below = |top: usize, distance: usize, counts: bool| match counts {
            true => distance.min(size - top),
            false => 1,
        };
        let (peer, blocks) = match round.edges {
            Edges::Swap(bit) => (own ^ bit, 1),
            Edges::Shift(distance) => (own + distance, 1),
            Edges::Down(distance, splits) if own % (2 * distance) == 0 && own + distance < size => {
                (own + distance, below(own + distance, distance, splits))
            }
            Edges::Up(distance, joins) if own % (2 * distance) == distance => {
                (own - distance, below(own, distance, joins))
            }
            _ => return None,
        };
        let block = match self.pattern {
            Pattern::AllToAll => member.block(size),
            _ => self.block,
        };
        Some((
            self.place(peer),
            (block * round.share * blocks as f64).round(),
        ))
    }

    /// The inverse of `message`: who would send to the member at a place, if anyone does.
    pub fn source(&self, round: &Round, place: usize) -> Option<usize> {
        let own = self.number(place);
        let source = match round.edges {
            Edges::Swap(bit) => own ^ bit,
            Edges::Shift(distance) => own + self.size - distance,
            Edges::Down(distance, _) if own % (2 * distance) == distance => own - distance,
            Edges::Up(distance, _)
                if own.is_multiple_of(2 * distance) && own + distance < self.size =>
            {
                own + distance
            }
            _ => return None,
        };
        Some(self.place(source))
    }

    #[inline]
    pub fn number(&self, place: usize) -> usize {
        if place >= self.root {
            place - self.root
        } else {
            place + self.size - self.root
        }
    }

    #[inline]
    pub fn place(&self, number: usize) -> usize {
        (number + self.root) % self.size
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_algorithm_brings_everyone_what_it_needs() {
        use Pattern::*;
        let patterns = [
            Barrier,
            Broadcast,
            Reduce,
            AllReduce,
            ReduceScatter,
            Gather,
            Scatter,
            AllGather,
            AllToAll,
        ];
        for (pattern, block) in patterns.into_iter().flat_map(|it| [(it, 8.0), (it, 1e6)]) {
            for size in 1..=20 {
                let plan = CollectivePlan {
                    pattern,
                    size,
                    root: size / 3,
                    block,
                };
                let mut heard: Vec<BTreeSet<usize>> = (0..size).map(|it| [it].into()).collect();
                for round in plan.rounds(usize::MAX) {
                    let before = heard.clone();
                    for (place, known) in before.iter().enumerate() {
                        if let Some((peer, _)) =
                            plan.message(&round, place, &TraceMember::default())
                        {
                            assert_eq!(plan.source(&round, peer), Some(place));
                            heard[peer].extend(known);
                        }
                    }
                }
                let is_served = match pattern {
                    Broadcast | Scatter => heard.iter().all(|it| it.contains(&plan.root)),
                    Reduce | Gather => heard[plan.root].len() == size,
                    _ => heard.iter().all(|it| it.len() == size),
                };
                assert!(is_served, "{pattern:?} of {block} B on {size}");
            }
        }
    }
}
