//! Simulates a collective's algorithm: a tree of eager messages as its members come, and any other
//! once all are there.

use rustc_hash::FxHashMap;

use super::Simulator;
use crate::platform::Rendezvous;
use crate::predict::algorithms::CollectivePlan;
use crate::predict::network::ThreadLocation;
use crate::replay_trace::{ReplayTrace, TraceCollective};

/// More of them would cost time with the square of the ranks, and show little more.
const MOST_ROUNDS: usize = 16;

pub struct OpenCollectives {
    /// By collective: how many members have entered.
    entered: Vec<u32>,
    /// By member.
    entries_s: Vec<f64>,
    trees: FxHashMap<u32, Tree>,
}

/// By number from the root.
struct Tree {
    plan: CollectivePlan,
    /// How many things each member waits for: its own entry, and its messages.
    lacking: Vec<u32>,
    /// When its messages have arrived, and the CPU time that they take.
    arrivals: Vec<(f64, f64)>,
}

impl OpenCollectives {
    pub fn new(trace: &ReplayTrace) -> Self {
        Self {
            entered: vec![0; trace.collectives.len()],
            entries_s: vec![0.0; trace.members.len()],
            trees: FxHashMap::default(),
        }
    }
}

/// The farthest first.
fn children(number: usize, size: usize) -> impl Iterator<Item = usize> {
    let bits = (number | size.next_power_of_two()).trailing_zeros();
    (0..bits)
        .rev()
        .map(move |bit| number + (1 << bit))
        .filter(move |&child| child < size)
}

impl Simulator<'_> {
    pub(super) fn enter(&mut self, index: usize) {
        let (trace, member) = (self.trace, &self.trace.members[index]);
        let collective = &trace.collectives[member.collective as usize];
        let (open_collectives, size) =
            (&mut self.open_collectives, collective.member_indices.len());
        open_collectives.entries_s[index] = self.threads[member.thread as usize].clock_s;
        let entered = &mut open_collectives.entered[member.collective as usize];
        *entered += 1;
        let (is_first, is_last) = (*entered == 1, *entered as usize == size);
        let tree = match is_first {
            true => self.eager_tree(collective),
            false => open_collectives.trees.remove(&member.collective),
        };
        if let Some(mut tree) = tree {
            self.advance_tree(&mut tree, collective, member.place as usize);
            self.open_collectives
                .trees
                .extend((!is_last).then_some((member.collective, tree)));
        } else if is_last {
            self.simulate_rounds(collective);
        }
    }

    fn eager_tree(&self, collective: &TraceCollective) -> Option<Tree> {
        let (plan, size) = (
            CollectivePlan::of(collective, self.trace),
            collective.member_indices.len(),
        );
        let (is_down, _) = plan
            .tree()
            .filter(|_| plan.block <= self.target.eager_limit())?;
        let lacking = |number| {
            1 + if is_down {
                usize::from(number > 0)
            } else {
                children(number, size).count()
            }
        };
        Some(Tree {
            plan,
            lacking: (0..size).map(|number| lacking(number) as u32).collect(),
            arrivals: vec![(0.0, 0.0); size],
        })
    }

    /// The member's index, and where it is.
    fn member_at(&self, collective: &TraceCollective, place: usize) -> (usize, ThreadLocation) {
        let index = self.trace.member_indices[collective.member_indices.start + place] as usize;
        (
            index,
            self.target.places[self.trace.members[index].thread as usize],
        )
    }

    fn advance_tree(&mut self, tree: &mut Tree, collective: &TraceCollective, place: usize) {
        let (size, (is_down, has_blocks)) =
            (tree.lacking.len(), tree.plan.tree().unwrap_or_default());
        let mut reached = vec![tree.plan.number(place)];
        while let Some(number) = reached.pop() {
            tree.lacking[number] -= 1;
            if tree.lacking[number] > 0 {
                continue;
            }
            let (index, from) = self.member_at(collective, tree.plan.place(number));
            let (arrived_s, cost_s) = tree.arrivals[number];
            let mut clock_s = arrived_s.max(self.open_collectives.entries_s[index] + cost_s);
            let parent = (!is_down && number > 0).then(|| number & (number - 1));
            for next in children(number, size).filter(|_| is_down).chain(parent) {
                let lower = number.max(next);
                let blocks = if has_blocks {
                    (1 << lower.trailing_zeros()).min(size - lower)
                } else {
                    1
                };
                let (bytes, to) = (
                    tree.plan.block * blocks as f64,
                    self.member_at(collective, tree.plan.place(next)).1,
                );
                let transfer = self.network.transfer([from, to], bytes, 1.0, clock_s);
                let arrival = &mut tree.arrivals[next];
                arrival.0 = arrival.0.max(transfer.arrived_s);
                arrival.1 += self.network.level(from, to).cost(bytes).receive.0;
                clock_s = transfer.sent_s;
                reached.push(next);
            }
            self.settle(self.member_slot(index), clock_s);
        }
    }

    fn simulate_rounds(&mut self, collective: &TraceCollective) {
        let (plan, byte_s) = (
            CollectivePlan::of(collective, self.trace),
            self.target.memory_byte_s,
        );
        let members: Vec<_> = (0..collective.member_indices.len())
            .map(|it| self.member_at(collective, it))
            .collect();
        let entry_s = |member: &(usize, ThreadLocation)| {
            self.open_collectives.entries_s[member.0]
                + plan.own_bytes(&self.trace.members[member.0]) * byte_s
        };
        let mut clocks_s: Vec<f64> = members.iter().map(entry_s).collect();
        let (mut arrivals, mut sent) = (Vec::new(), Vec::new());
        for round in plan.rounds(MOST_ROUNDS) {
            // When each member's send has ended, and when its CPU is free again.
            sent.clear();
            sent.extend(clocks_s.iter().map(|&clock_s| (clock_s, clock_s)));
            for (place, &(index, from)) in members.iter().enumerate() {
                let Some((peer, bytes)) = plan.message(&round, place, &self.trace.members[index])
                else {
                    continue;
                };
                let level = self.network.level(from, members[peer].1);
                let (link, cost) = (level.link, level.cost(bytes));
                let (latency_s, is_eager) = (link.latency.0, bytes <= link.eager_limit.0);
                let start_s = match is_eager {
                    true => clocks_s[place],
                    false => (clocks_s[place] + latency_s).max(clocks_s[peer]) + latency_s,
                };
                let transfer =
                    self.network
                        .transfer([from, members[peer].1], bytes, round.repeats, start_s);
                let fixed_s = if is_eager { latency_s } else { 3.0 * latency_s } + cost.delay.0;
                let arrived_s = transfer.arrived_s + (round.repeats - 1.0) * fixed_s;
                let is_pulled = !is_eager && link.rendezvous == Rendezvous::Pull;
                let ended_s = if is_pulled {
                    arrived_s
                } else {
                    transfer.sent_s
                };
                sent[place] = (ended_s, start_s + round.repeats * cost.send.0);
                // A reduction reads two operands where a copy reads one.
                let reduced_s = if round.reduces {
                    1.5 * bytes * byte_s
                } else {
                    0.0
                };
                arrivals.push((peer, arrived_s, round.repeats * cost.receive.0, reduced_s));
            }
            (clocks_s.iter_mut().zip(&sent)).for_each(|(clock_s, sent)| *clock_s = sent.0);
            for (peer, arrived_s, cost_s, reduced_s) in arrivals.drain(..) {
                clocks_s[peer] =
                    clocks_s[peer].max(arrived_s).max(sent[peer].1 + cost_s) + reduced_s;
            }
        }
        for (member, clock_s) in members.iter().zip(clocks_s) {
            self.settle(self.member_slot(member.0), clock_s);
        }
    }
}
