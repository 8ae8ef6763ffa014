//! Linear algebra runs in the plain loops of a reference BLAS. A tuned one has kernels for that, so its samples are never in
//! the routine that was called.

use kpx_records::site::Site;
use kpx_records::wording::{plain, short_object};

use crate::catalog::Catalog;
use crate::findings::candidate::{Candidate, Description};
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::findings::slow_code::{SlowCode, samples_where};
use crate::report::{FindingKind, Symptom};
use crate::stats::ranked;

pub const KIND: FindingKind = FindingKind {
    key: "slow_library",
    title: "A slow library",
    sections: &["profile", "flames"],
    symptom: Symptom::Code,
};
const LEAST_SHARE: f64 = 0.15;
/// Those that work on matrices, without the letter for their precision. The others are bound by memory.
const ROUTINES: [&str; 9] = [
    "gemm", "symm", "hemm", "syrk", "herk", "syr2k", "her2k", "trmm", "trsm",
];

/// The routine that a stack ends in, if that is in a loop of its own.
fn plain_routine(catalog: &Catalog, leaf: u32) -> Option<Site> {
    let location = catalog.frame(leaf)?.location;
    let site = (catalog.loops(location).len() > 1).then(|| catalog.sites(location).pop())??;
    let name = site
        .function
        .as_deref()?
        .trim_start_matches("cblas_")
        .trim_end_matches("_64_");
    let routine = name
        .trim_end_matches('_')
        .strip_prefix(['s', 'd', 'c', 'z'])?;
    ROUTINES.contains(&routine).then_some(site)
}

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let routine = |leaf| plain_routine(inputs.catalog, leaf);
    let samples = |rank: &RankInputs| samples_where(inputs, rank, |leaf| routine(leaf).is_some());
    let describe = move |found: &SlowCode| {
        let routines = (found.stacks.iter()).filter_map(|&(leaf, time_s)| {
            Some((routine(leaf).map(|it| (it.function, it.object))?, time_s))
        });
        let (function, object) = ranked(routines).into_iter().next().unwrap_or_default().0;
        let site = found.site(inputs);
        let caller = site
            .as_ref()
            .filter(|it| it.function != function)
            .map(kpx_records::wording::site);
        Description {
            message: format!(
                "{} in {} of {}{}. It works in plain loops, as the reference BLAS does.",
                found.ranks_spend(),
                plain(&function.unwrap_or_default()),
                short_object(object.as_deref().unwrap_or_default()),
                caller.map(|it| format!(", called from {it}")).unwrap_or_default()
            ),
            advice: "Use OpenBLAS, BLIS or MKL, which are often 5 to 20 times as fast. If the library is shared, that takes no rebuild.".into(),
            site,
            object,
            ..Description::default()
        }
    };
    let found = SlowCode::find(inputs, LEAST_SHARE, samples);
    Vec::from_iter(found.map(|it| it.candidate(KIND, 1.0, describe).bound_if(true)))
}
