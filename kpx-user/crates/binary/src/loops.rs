//! Finds a function's loops in its machine code. Addresses are the ELF file's own.
//!
//! A loop is the natural loop of a back edge: a branch to a block that every path to the branch
//! has passed. Not every backward jump is one, as optimisers move rare blocks to a function's end.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic};
use petgraph::Direction::Incoming;
use petgraph::algo::dominators::{self, Dominators};
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

use crate::callee::{callee, instructions};
use crate::image::{GotSlot, Image};

/// Larger functions are taken to have no loops, which bounds the work that a file can cause.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_BLOCKS: usize = 10_000;
const MAX_LOOPS: usize = 1000;

const NEVER_RETURN: [&str; 13] = [
    "abort",
    "exit",
    "_exit",
    "__assert_fail",
    "__stack_chk_fail",
    "__cxa_throw",
    "__cxa_rethrow",
    "_Unwind_Resume",
    "_ZSt9terminatev",
    "_gfortran_runtime_error",
    "_gfortran_runtime_error_at",
    "_gfortran_os_error_at",
    "_gfortran_stop_string",
];

struct BasicBlock {
    code: Range<u64>,
    last: Instruction,
}

pub struct MachineLoop {
    /// Where each turn begins.
    pub start: u64,
    /// Its basic blocks, in the order of their addresses.
    pub code: Vec<Range<u64>>,
    /// The branches that can leave it or, if there are none, those that repeat it.
    pub branches: Vec<u64>,
}

impl MachineLoop {
    /// From its start.
    pub fn body(&self, image: &Image) -> Vec<Instruction> {
        let (before, after) = self
            .code
            .split_at(self.code.partition_point(|it| it.start < self.start));
        let of_block = |block: &Range<u64>| {
            let end = block.end;
            instructions(image, block.start).take_while(move |it| it.ip() < end)
        };
        after.iter().chain(before).flat_map(of_block).collect()
    }

    pub fn contains(&self, address: u64) -> bool {
        let next = self.code.partition_point(|block| block.end <= address);
        self.code.get(next).is_some_and(|it| it.start <= address)
    }
}

/// One function's basic blocks, in the order of their addresses, and the branches between them.
pub struct ControlFlow {
    graph: DiGraph<BasicBlock, ()>,
    dominators: Dominators<NodeIndex>,
    /// Smaller loops first, so an inner one comes before those around it.
    loops: Vec<MachineLoop>,
}

impl ControlFlow {
    pub fn of(image: &Image, function: Range<u64>) -> Option<Self> {
        if function.end.checked_sub(function.start)? > MAX_FUNCTION_BYTES {
            return None;
        }
        let graph = graph(image, &function)?;
        let mut flow = Self {
            dominators: dominators::simple_fast(&graph, NodeIndex::new(0)),
            graph,
            loops: Vec::new(),
        };
        let headers = flow.graph.node_indices();
        flow.loops = headers
            .filter_map(|it| flow.loop_from(it))
            .take(MAX_LOOPS)
            .collect();
        flow.loops.sort_by_key(|found| found.code.len());
        Some(flow)
    }

    /// Innermost first.
    pub fn loops_around(&self, address: u64) -> impl Iterator<Item = &MachineLoop> {
        self.loops.iter().filter(move |it| it.contains(address))
    }

    /// The instructions that lead to an address, the latest first. Where paths join, a loop's is the likeliest.
    pub fn instructions_before<'a>(
        &'a self,
        image: &'a Image,
        address: u64,
    ) -> impl Iterator<Item = Instruction> + 'a {
        let earlier = |&(block, _): &(NodeIndex, u64)| {
            let ways = self.graph.neighbors_directed(block, Incoming);
            let block = ways.max_by_key(|&it| {
                (
                    self.dominates(block, it),
                    self.graph[it].code.end == self.graph[block].code.start,
                )
            })?;
            Some((block, self.graph[block].code.end))
        };
        let first = block_at(&self.graph, address).map(|it| (it, address));
        std::iter::successors(first, earlier).flat_map(|(block, end)| {
            let code = instructions(image, self.graph[block].code.start)
                .take_while(|it| it.next_ip() <= end);
            Vec::from_iter(code).into_iter().rev()
        })
    }

    /// Whether every path from the function's entry to `later` passes `earlier` first.
    pub fn always_precedes(&self, earlier: u64, later: u64) -> bool {
        match (block_at(&self.graph, earlier), block_at(&self.graph, later)) {
            (Some(first), Some(second)) if first == second => earlier < later,
            (Some(first), Some(second)) => self.dominates(first, second),
            _ => false,
        }
    }

    fn dominates(&self, first: NodeIndex, second: NodeIndex) -> bool {
        (self.dominators.dominators(second)).is_some_and(|mut all| all.any(|it| it == first))
    }

    fn loop_from(&self, header: NodeIndex) -> Option<MachineLoop> {
        let before = |block| self.graph.neighbors_directed(block, Incoming);
        let latches: Vec<_> = before(header)
            .filter(|&it| self.dominates(header, it))
            .collect();
        latches.first()?;
        let mut body = BTreeSet::from([header]);
        let mut pending = latches.clone();
        while let Some(block) = pending.pop() {
            if self.dominators.dominators(block).is_some() && body.insert(block) {
                pending.extend(before(block));
            }
        }
        let leaves = |block| {
            self.graph
                .neighbors(block)
                .any(|next| !body.contains(&next))
        };
        let exits: Vec<_> = body.iter().copied().filter(|&it| leaves(it)).collect();
        let deciding = if exits.is_empty() { latches } else { exits };
        Some(MachineLoop {
            start: self.graph[header].code.start,
            code: body.iter().map(|&it| self.graph[it].code.clone()).collect(),
            branches: deciding
                .iter()
                .map(|&it| self.graph[it].last.ip())
                .collect(),
        })
    }
}

fn block_at(graph: &DiGraph<BasicBlock, ()>, address: u64) -> Option<NodeIndex> {
    let blocks = graph.raw_nodes();
    let index = blocks.partition_point(|block| block.weight.code.end <= address);
    (blocks.get(index)?.weight.code.start <= address).then(|| NodeIndex::new(index))
}

fn graph(image: &Image, function: &Range<u64>) -> Option<DiGraph<BasicBlock, ()>> {
    let code = || instructions(image, function.start).take_while(|it| function.contains(&it.ip()));
    let targets: BTreeSet<_> = code().filter_map(|it| jump_target(&it)).collect();
    let mut returns = FxHashMap::default();
    let mut graph = DiGraph::new();
    // Each block's start, and whether control goes on from its end into the next.
    let mut goes_on = BTreeMap::new();
    let mut start = function.start;
    let mut reachable = true;
    for last in code() {
        let end = last.next_ip();
        if !reachable && last.mnemonic() == Mnemonic::Nop && !targets.contains(&last.ip()) {
            start = end;
            continue;
        }
        let flow = last.flow_control();
        reachable = match flow {
            FlowControl::Call if last.is_call_near() => *returns
                .entry(last.near_branch_target())
                .or_insert_with(|| may_return(image, &last)),
            FlowControl::UnconditionalBranch
            | FlowControl::IndirectBranch
            | FlowControl::Return
            | FlowControl::Exception => false,
            _ => true,
        };
        let branches = flow == FlowControl::ConditionalBranch;
        if !reachable || branches || targets.contains(&end) || end >= function.end {
            let code = start..end;
            goes_on.insert(graph.add_node(BasicBlock { code, last }), reachable);
            start = end;
        }
    }
    if !(1..=MAX_BLOCKS).contains(&graph.node_count()) {
        return None;
    }
    for (block, goes_on) in goes_on {
        let last = graph[block].last;
        for next in jump_target(&last)
            .into_iter()
            .chain(goes_on.then(|| last.next_ip()))
        {
            if let Some(next) = block_at(&graph, next) {
                graph.add_edge(block, next, ());
            }
        }
    }
    connect_switch_cases(&mut graph);
    Some(graph)
}

/// A block that nothing leads to is taken for a case of the jump table before it.
fn connect_switch_cases(graph: &mut DiGraph<BasicBlock, ()>) {
    let mut switch = None;
    for block in graph.node_indices() {
        let is_orphan = graph.neighbors_directed(block, Incoming).next().is_none();
        if let Some(switch) = switch.filter(|_| is_orphan) {
            graph.add_edge(switch, block, ());
        }
        let last = &graph[block].last;
        if last.is_jmp_near_indirect() && !last.is_ip_rel_memory_operand() {
            switch = Some(block);
        }
    }
}

fn jump_target(instruction: &Instruction) -> Option<u64> {
    use FlowControl::{ConditionalBranch, UnconditionalBranch};
    matches!(
        instruction.flow_control(),
        ConditionalBranch | UnconditionalBranch
    )
    .then(|| instruction.near_branch_target())
}

/// What follows a call that never returns is unrelated code, and an edge to it would fake a loop.
fn may_return(image: &Image, call: &Instruction) -> bool {
    const MAX_SEARCHED_BYTES: u64 = 4096;
    match callee(image, call) {
        None => true,
        Some(GotSlot::Import(name)) => !NEVER_RETURN.contains(&name) && !name.contains("__throw_"),
        Some(GotSlot::Local(start)) => image.function_at(start).is_none_or(|function| {
            let leaves = |it: Instruction| {
                matches!(
                    it.flow_control(),
                    FlowControl::Return | FlowControl::IndirectBranch
                ) || jump_target(&it).is_some_and(|target| !function.contains(&target))
            };
            function.end.saturating_sub(start) > MAX_SEARCHED_BYTES
                || instructions(image, start)
                    .take_while(|it| it.ip() < function.end)
                    .any(leaves)
        }),
    }
}
