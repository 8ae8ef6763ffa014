//! A parallel region is so small that the runtime's own work counts.

use crate::findings::candidate::{Candidate, of_places};
use crate::findings::inputs::FindingInputs;
use crate::findings::phrases::{about, about_region};
use crate::report::{FindingKind, Symptom};

pub const KIND: FindingKind = FindingKind {
    key: "openmp_overhead",
    title: "OpenMP's overhead",
    sections: &["regions", "ranks", "flames"],
    symptom: Symptom::Code,
};
/// Less is the normal price of threads.
const LEAST_SHARE: f64 = 0.06;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let regions = inputs.regions().map(|(openmp, region)| {
        let runtime_s = region.fork_join_s.unwrap_or(0.0) + region.scheduling_s;
        let message = move |name: &str| {
            let time = about(runtime_s);
            format!("The runtime takes {time} to start, end and hand out the work of {name}.")
        };
        let advice =
            "Make the region, its chunks or its tasks larger, or move it to an outer loop.";
        (runtime_s, move || {
            about_region(openmp, region, message, advice)
        })
    });
    of_places(KIND, regions, LEAST_SHARE, inputs.window_s)
}
