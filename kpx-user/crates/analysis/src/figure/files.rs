//! The figures of files, of instructions and of the ranks' memory.

use super::Certainty::{AtLeast, Exact};
use super::{ESTIMATED, Figure};
use crate::computation::Instructions;
use crate::files::FileCalls;
use crate::footprint::Footprint;

pub struct FileFigures {
    pub time: Figure,
    pub reads: Figure,
    pub read: Figure,
    pub writes: Figure,
    pub written: Figure,
    pub opens: Figure,
    pub syncs: Figure,
    pub mapped: Figure,
}

impl FileFigures {
    pub fn of(it: &FileCalls, is_exact: bool) -> Self {
        let counted = if is_exact { Exact } else { AtLeast };
        let (transfers, [reads, read, writes, written]) = match &it.estimate {
            Some(it) => (
                ESTIMATED,
                [it.reads, it.bytes_read, it.writes, it.bytes_written],
            ),
            None => (
                counted,
                [it.reads, it.bytes_read, it.writes, it.bytes_written],
            ),
        };
        let other = |seen: u64, whole: Option<u64>| match whole.filter(|&it| it > seen) {
            Some(whole) => ESTIMATED.count(whole),
            None => counted.count(seen),
        };
        Self {
            time: ESTIMATED.seconds(it.time_s),
            reads: transfers.count(reads),
            read: transfers.bytes(read),
            writes: transfers.count(writes),
            written: transfers.bytes(written),
            opens: other(it.opens, it.estimate.as_ref().map(|it| it.opens)),
            syncs: other(it.syncs, it.estimate.as_ref().map(|it| it.syncs)),
            mapped: counted.bytes(it.bytes_mapped),
        }
    }
}

pub struct InstructionFigures {
    pub time: Figure,
    pub vector: Figure,
    pub scalar: Figure,
    pub memory: Figure,
    pub other: Figure,
    pub unknown: Figure,
}

impl InstructionFigures {
    pub fn of(it: &Instructions) -> Self {
        let share = |time_s: f64| ESTIMATED.seconds(time_s).share_of(it.total_s());
        Self {
            time: ESTIMATED.seconds(it.total_s()),
            vector: share(it.vector_s),
            scalar: share(it.scalar_s),
            memory: share(it.memory_s),
            other: share(it.other_s),
            unknown: share(it.unknown_s),
        }
    }
}

pub struct FootprintFigures {
    pub peak: Figure,
    /// 0 if it has shrunk.
    pub growth: Figure,
    pub swapped: Figure,
    pub swapping: Figure,
}

impl FootprintFigures {
    pub fn of(it: &Footprint) -> Self {
        Self {
            peak: Exact.bytes(it.peak_bytes),
            growth: Exact.bytes(it.growth_bytes.map(|it| it.max(0) as u64)),
            swapped: Exact.bytes(it.swapped_bytes),
            swapping: ESTIMATED.seconds(it.swap_s),
        }
    }
}
