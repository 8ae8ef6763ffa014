//! The stacks as two trees of function names: time on a CPU, and time off it.

use std::collections::BTreeMap;

use kpx_records::{Frame, OpenMpState};

use crate::catalog::Catalog;
use crate::fold::AnalysisState;
use crate::locks::cause_name;
use crate::profile::{GENERATED_CODE, state_name};
use crate::ranks::ranks;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrameKind {
    Program,
    System,
    Mpi,
    OpenMp,
    /// Not a function: why a thread waited, or that a stack is cut short.
    Remark,
}

#[derive(Default)]
pub struct FlameNode {
    pub self_s: f64,
    pub total_s: f64,
    /// Places in the tree. A child comes after its parent.
    pub children: BTreeMap<(String, FrameKind), usize>,
}

/// Summed over all threads and ranks. The first node is the root.
pub struct FlameTree(pub Vec<FlameNode>);

#[derive(Default)]
pub struct Flames {
    pub on_cpu: FlameTree,
    pub off_cpu: FlameTree,
    /// The node of `on_cpu` in which each sampled stack ends.
    pub node_of_frame: BTreeMap<u32, usize>,
}

impl Default for FlameTree {
    fn default() -> Self {
        Self(vec![FlameNode::default()])
    }
}

impl FlameTree {
    /// Returns the stack's last node.
    fn add(&mut self, stack: Vec<(String, FrameKind)>, time_s: f64) -> usize {
        let (nodes, mut at) = (&mut self.0, 0);
        for name in stack.into_iter().filter(|_| time_s > 0.0) {
            let new = nodes.len();
            nodes[at].total_s += time_s;
            at = *nodes[at].children.entry(name).or_insert(new);
            nodes.extend((at == new).then(FlameNode::default));
        }
        nodes[at].total_s += time_s;
        nodes[at].self_s += time_s;
        at
    }
}

pub fn flames(analysis: &AnalysisState) -> Flames {
    let mut on_cpu = BTreeMap::<u32, f64>::new();
    let mut off_cpu = BTreeMap::<(Option<u32>, String), f64>::new();
    for rank in ranks(analysis).0 {
        for (frame, time_s) in rank.samples().seconds_by_frame {
            *on_cpu.entry(frame).or_default() += time_s;
        }
        // The idle helpers of MPI would dwarf the waits that matter.
        for thread in rank.working_threads() {
            for (wait, waited) in &thread.off_cpu.waits {
                let why = format!("[{}]", cause_name(wait.cause));
                *off_cpu.entry((Some(wait.frame), why)).or_default() += waited.time_s;
            }
            for (holder, time_s) in &thread.off_cpu.queued_s {
                let why = match holder.name.as_str() {
                    "" => "[waiting for a CPU]".to_owned(),
                    name => format!("[preempted by {name}]"),
                };
                *off_cpu.entry((None, why)).or_default() += time_s;
            }
        }
    }
    let names = |leaf| names(&analysis.catalog, leaf);
    let mut flames = Flames::default();
    for (leaf, time_s) in on_cpu {
        flames
            .node_of_frame
            .insert(leaf, flames.on_cpu.add(names(leaf), time_s));
    }
    for ((leaf, why), time_s) in off_cpu {
        let mut stack = leaf.map(names).unwrap_or_default();
        stack.push((why, FrameKind::Remark));
        flames.off_cpu.add(stack, time_s);
    }
    flames
}

/// The outermost first.
fn names(catalog: &Catalog, leaf: u32) -> Vec<(String, FrameKind)> {
    let frames: Vec<&Frame> = catalog.stack(leaf).collect();
    let mut names = match frames.last() {
        None => vec![("[no stack]".to_owned(), FrameKind::Remark)],
        Some(root) if root.cut_short => vec![("[cut short]".to_owned(), FrameKind::Remark)],
        Some(_) => Vec::new(),
    };
    for frame in frames.into_iter().rev() {
        match (frame.call, frame.openmp()) {
            (0, OpenMpState::Outside) => {
                names.extend(catalog.sites(frame.location).into_iter().rev().map(|it| {
                    let kind = if it.is_system() {
                        FrameKind::System
                    } else {
                        FrameKind::Program
                    };
                    (it.function.unwrap_or_else(|| GENERATED_CODE.into()), kind)
                }));
            }
            (0, state) => names.push((state_name(state).to_owned(), FrameKind::OpenMp)),
            (call, _) => names.push((catalog.call_name(call).to_owned(), FrameKind::Mpi)),
        }
    }
    names
}
