//! The figures of functions, loops and lines. Their times come from samples.

use super::{Certainty, ESTIMATED, Figure};
use crate::annotations::{AnnotatedFile, Annotation};
use crate::flames::FlameTree;
use crate::profile::{CallNode, Count, ProfileTime};

pub struct CpuTimeFigures {
    /// With the libraries that it calls.
    pub own: Figure,
    pub in_itself: Figure,
    pub total: Figure,
    pub most_on_a_rank: Figure,
}

impl CpuTimeFigures {
    pub fn of(time: &ProfileTime) -> Self {
        Self {
            own: ESTIMATED.seconds(time.own_s),
            in_itself: ESTIMATED.seconds(time.self_s),
            total: ESTIMATED.seconds(time.total_s),
            most_on_a_rank: ESTIMATED.seconds(time.own_spread.max_s),
        }
    }
}

pub struct CountFigures {
    pub count: Figure,
    pub time_each: Figure,
}

impl CountFigures {
    pub fn of(counted: &Count) -> Self {
        Self {
            count: (Certainty::AtLeast.unless(counted.exact)).count(counted.count),
            time_each: ESTIMATED.seconds(counted.time_per_call_s),
        }
    }
}

pub struct SourceLineFigures {
    pub own: Figure,
    pub total: Figure,
    pub mpi: Figure,
    pub blocked: Figure,
    pub count: Figure,
}

impl SourceLineFigures {
    pub fn of(line: &Annotation) -> Self {
        let probed = ESTIMATED.unless(line.is_exact);
        Self {
            own: ESTIMATED.seconds(line.self_s),
            total: ESTIMATED.seconds(line.total_s),
            mpi: probed.seconds(line.mpi_s),
            // Waits are timed, but their stacks are sampled.
            blocked: ESTIMATED.seconds(line.blocked_s),
            count: probed.counted().count(line.count),
        }
    }
}

pub fn share_in_tree(node: &CallNode) -> Figure {
    ESTIMATED.share(node.share)
}

pub fn time_in_file(file: &AnnotatedFile) -> Figure {
    ESTIMATED.seconds(file.weight_s())
}

pub fn time_in_stacks(tree: &FlameTree, scale: f64) -> Figure {
    ESTIMATED.seconds(tree.0[0].total_s * scale)
}
