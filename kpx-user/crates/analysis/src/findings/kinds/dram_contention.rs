//! A function's loads from DRAM take far longer than when DRAM is idle.

use kpx_records::wording::{self, count, plain};

use crate::findings::candidate::{Candidate, Description};
use crate::findings::inputs::FindingInputs;
use crate::findings::memory;
use crate::memory::results::DramContention;
use crate::report::{FindingKind, Symptom};

const KIND: FindingKind = FindingKind {
    key: "dram_contention",
    title: "Contention for DRAM",
    sections: &["memory"],
    symptom: Symptom::Code,
};
/// A load in a real program takes somewhat longer than one in a bare chase.
const CONTENDED_RATIO: f64 = 1.5;
const FEW_SAMPLES: u64 = 10;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let rows = inputs
        .report
        .memory
        .iter()
        .flat_map(|it| it.contention.iter().flatten());
    rows.filter(|row| row.ratio.is_some_and(|ratio| ratio >= CONTENDED_RATIO))
        .map(|row| {
            memory::candidate(KIND, &row.impact, memory::whole_cost(&row.impact), || {
                describe(row)
            })
        })
        .collect()
}

fn describe(it: &DramContention) -> Description {
    let memory = if it.remote { "remote DRAM" } else { "DRAM" };
    let (site, samples) = (wording::site(&it.site), it.samples);
    let is_doubtful = samples <= FEW_SAMPLES;
    Description {
        message: format!(
            "In {site}, loads from {memory} take {:.0} cycles, {:.1}× as long as when it is idle, by {}{} samples. Most of that is for {}.",
            it.mean_latency_cycles,
            it.ratio.unwrap_or_default(),
            if is_doubtful { "only " } else { "" },
            count(samples),
            plain(&it.object.name)
        ),
        advice: "Move less data: block the loop for the cache, fuse passes over the array, or use smaller types. Or spread the threads, and their pages, over more sockets.".into(),
        site: Some(it.site.clone()),
        object: Some(it.object.name.clone()),
        warning: is_doubtful.then(|| {
            format!(
                "the DRAM latency of {site} rests on few samples ({samples}); record for longer"
            )
        }),
        ..Description::default()
    }
}
