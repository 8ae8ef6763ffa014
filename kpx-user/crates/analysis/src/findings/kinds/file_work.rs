//! The kernel works on a rank's files without blocking it, as in copying to the page cache.

use kpx_records::site::Site;
use kpx_records::wording::seconds;

use crate::catalog::Catalog;
use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::Cost;
use crate::findings::inputs::FindingInputs;
use crate::findings::load::{FILE_CALLS, calls};
use crate::findings::phrases::{inside, ranks_spend};
use crate::openmp::hottest_site;
use crate::report::{FindingKind, Symptom};
use crate::stats::ranked;
use crate::thread_totals::ThreadTotals;

pub const KIND: FindingKind = FindingKind {
    key: "file_work",
    title: "The kernel's work on files",
    sections: &["system", "flames"],
    symptom: Symptom::Code,
};

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let most_work_s = inputs.most(|it| it.work_s);
    let affected = inputs.worst_ranks(|it| it.load.work_s + it.load.files_s - most_work_s);
    Vec::from_iter(affected.map(|affected| {
        Candidate::new(KIND, Cost::measured(affected.most), NOTICEABLE, move || {
            let load = &affected.worst.load;
            let site = site(inputs.catalog, [load.thread].into_iter());
            Description {
                message: format!(
                    "{} {}{} on a CPU in file calls{}. The bars count that as compute.",
                    ranks_spend(&affected.numbers),
                    if affected.numbers.len() > 1 {
                        "up to ~"
                    } else {
                        "~"
                    },
                    seconds(load.files_s),
                    inside(site.as_ref())
                ),
                advice: "Read and write less, and in larger pieces.".into(),
                ranks: affected.numbers,
                site,
                ..Description::default()
            }
        })
    }))
}

/// The program's function whose file calls have most of these threads' samples.
pub fn site<'a>(
    catalog: &Catalog,
    threads: impl Iterator<Item = &'a ThreadTotals>,
) -> Option<Site> {
    let samples = threads.flat_map(|it| &it.samples);
    let samples = ranked(samples.map(|(&leaf, it)| (leaf, it.outside))).into_iter();
    hottest_site(
        catalog,
        samples.filter(|it| calls(catalog, it.0, &FILE_CALLS)),
    )
}
