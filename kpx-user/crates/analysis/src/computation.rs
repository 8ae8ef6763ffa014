//! Splits the time of computing by the kinds of instruction that samples fell on.

use std::collections::BTreeMap;

use kpx_records::InstructionKind;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::catalog::Catalog;
use crate::ranks::RankTotals;
use crate::stats::{ranked, total};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Instructions {
    pub vector_s: f64,
    pub scalar_s: f64,
    pub memory_s: f64,
    pub other_s: f64,
    /// In code that could not be decoded.
    pub unknown_s: f64,
    /// The width in which most of `vector_s` is.
    pub vector_bits: Option<u32>,
}

#[derive(Serialize)]
pub struct Computation {
    #[serde(flatten)]
    pub instructions: Instructions,
    /// The narrowest of the hosts'.
    pub cpu_vector_bits: u32,
}

impl Instructions {
    /// Takes sampled locations, and their times.
    pub(crate) fn of(catalog: &Catalog, samples: impl Iterator<Item = (u32, f64)>) -> Self {
        let (mut all, mut widths) = (Self::default(), BTreeMap::<u32, f64>::new());
        for (location, time_s) in samples {
            *match catalog.instruction(location) {
                (InstructionKind::Vector, bits) => {
                    *widths.entry(bits).or_default() += time_s;
                    &mut all.vector_s
                }
                (InstructionKind::ScalarFloat, _) => &mut all.scalar_s,
                (InstructionKind::Memory, _) => &mut all.memory_s,
                (InstructionKind::Other, _) => &mut all.other_s,
                (InstructionKind::Unknown, _) if catalog.site(location).is_python() => {
                    &mut all.other_s
                }
                (InstructionKind::Unknown, _) => &mut all.unknown_s,
            } += time_s;
        }
        all.vector_bits = ranked(widths).first().map(|it| it.0);
        all
    }

    pub fn total_s(&self) -> f64 {
        total([
            self.vector_s,
            self.scalar_s,
            self.memory_s,
            self.other_s,
            self.unknown_s,
        ])
    }
}

/// By location: the time that these ranks ran there, outside the kernel, MPI and the OpenMP runtime.
pub(crate) fn computing(catalog: &Catalog, ranks: &[RankTotals]) -> BTreeMap<u32, f64> {
    let mut by_leaf = FxHashMap::<u32, f64>::default();
    for rank in ranks {
        for thread in rank.threads.values() {
            let all = thread.samples.iter().map(|(&leaf, it)| (leaf, it.outside));
            let in_kernel = (thread.files.0.iter().map(|(key, it)| (key.1, -it.samples)))
                .chain(thread.paging.iter().map(|(&leaf, count)| (leaf, -count)));
            all.chain(in_kernel).for_each(|(leaf, count)| {
                *by_leaf.entry(leaf).or_default() += count * rank.host.sample_period_s()
            });
        }
    }
    let mut by_location = BTreeMap::new();
    for (leaf, time_s) in BTreeMap::from_iter(by_leaf) {
        if let Some(frame) = catalog
            .frame(leaf)
            .filter(|it| it.call == 0 && it.openmp == 0 && time_s > 0.0)
        {
            *by_location.entry(frame.location).or_default() += time_s;
        }
    }
    by_location
}

/// `None` for a recording that does not say what instructions are.
pub(crate) fn computation(
    catalog: &Catalog,
    ranks: &[RankTotals],
    computing: &BTreeMap<u32, f64>,
) -> Option<Computation> {
    let widths = ranks.iter().map(RankTotals::vector_bits);
    Some(Computation {
        cpu_vector_bits: widths.min().filter(|&it| it > 0)?,
        instructions: Instructions::of(
            catalog,
            computing
                .iter()
                .map(|(&location, &time_s)| (location, time_s)),
        ),
    })
    .filter(|it| it.instructions.total_s() > it.instructions.unknown_s)
}
