//! A loop that takes much of the run computes one number at a time, though its code shows no need to.

use kpx_records::wording::{self, place};

use crate::catalog::Catalog;
use crate::computation::Instructions;
use crate::findings::candidate::{Candidate, Description};
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::findings::slow_code::{SlowCode, samples_where};
use crate::report::{FindingKind, Symptom};
use crate::stats::ranked;

pub const KIND: FindingKind = FindingKind {
    key: "scalar_loop",
    title: "A scalar loop",
    sections: &["computation", "profile"],
    symptom: Symptom::Code,
};
/// The code does not show whether memory would keep up, so only a loop that dominates is worth the try.
const LEAST_SHARE: f64 = 0.4;

/// The program's own loop that a stack ends in, if it could use vectors.
fn scalar_loop(catalog: &Catalog, leaf: u32) -> Option<(u32, &kpx_records::Loop)> {
    let location = catalog.frame(leaf)?.location;
    let innermost = catalog
        .loops(location)
        .first()
        .filter(|it| it.vectorizable_bits > 0)?;
    (!catalog.site(location).is_system())
        .then_some((catalog.function_start(location)?.0, innermost))
}

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    Vec::from_iter(candidate(inputs))
}

fn candidate<'a>(inputs: &'a FindingInputs) -> Option<Candidate<'a>> {
    let catalog = inputs.catalog;
    let key = |leaf| scalar_loop(catalog, leaf).map(|(object, it)| (object, it.start));
    let all = inputs
        .ranks
        .iter()
        .flat_map(|it| it.load.thread.samples.iter());
    let hottest = ranked(all.filter_map(|(&leaf, it)| Some((key(leaf)?, it.outside))))
        .first()?
        .0;
    let samples =
        |rank: &RankInputs| samples_where(inputs, rank, |leaf| key(leaf) == Some(hottest));
    let found = SlowCode::find(inputs, LEAST_SHARE, samples)?;
    let (_, the_loop) = scalar_loop(catalog, found.stacks.first()?.0)?;
    let vector_bits = found.worst.totals.vector_bits();
    let lanes = Some(vector_bits / the_loop.vectorizable_bits).filter(|&it| it > 1)?;
    let describe = move |found: &SlowCode| {
        let site = found.site(inputs);
        let function = site.as_ref().map(|it| match the_loop.from_line {
            Some(line) => format!(
                "{} ({})",
                wording::brief(it.function.as_deref().unwrap_or_default()),
                place(the_loop.file.as_deref(), Some(line))
            ),
            None => wording::site(it),
        });
        let locations = (found.stacks.iter())
            .filter_map(|&(leaf, time_s)| Some((catalog.frame(leaf)?.location, time_s)));
        let mix = Instructions::of(catalog, locations);
        Description {
            message: format!(
                "{} in a loop of {} that computes one {}-bit number at a time, where this CPU's {vector_bits}-bit vectors take {lanes}. ~{} of it is arithmetic, and ~{} loads and stores.",
                found.ranks_spend(),
                function.unwrap_or_default(),
                the_loop.vectorizable_bits,
                wording::percent(mix.scalar_s / mix.total_s()),
                wording::percent(mix.memory_s / mix.total_s()),
            ),
            advice: "Build with -O3 -march=native, and mark arrays that do not overlap with restrict or `omp simd`. Data that does not fit in the cache gains less.".into(),
            site,
            ..Description::default()
        }
    };
    Some((found.candidate(KIND, 1.0 - 1.0 / f64::from(lanes), describe)).bound_if(true))
}
