//! An object's pages lie on other NUMA nodes than the threads that use them.

use kpx_records::wording::{self, plain};

use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::{Cost, remote_accesses_s};
use crate::findings::inputs::FindingInputs;
use crate::findings::memory;
use crate::findings::phrases::about_share;
use crate::memory::results::{NumaCure, NumaPlacement};
use crate::report::{FindingKind, Symptom};

const KIND: FindingKind = FindingKind {
    key: "numa_imbalance",
    title: "Placement on NUMA nodes",
    sections: &["memory"],
    symptom: Symptom::Code,
};

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let rows = inputs
        .report
        .memory
        .iter()
        .flat_map(|it| it.numa.iter().flatten());
    rows.filter_map(|row| Some((row, row.cure?)))
        .map(|(row, cure)| {
            let copies = remote_accesses_s(&row.impact).map(|(pool, _)| pool);
            let cost = Cost::LargestRest(copies.collect());
            memory::candidate(KIND, &row.impact, cost, move || describe(row, cure))
        })
        .collect()
}

fn describe(it: &NumaPlacement, cure: NumaCure) -> Description {
    let advice = match cure {
        NumaCure::FirstTouch => {
            "Each part of it is used from one node. Let the thread that uses a part be the first to touch it: initialise it in a parallel loop with the same schedule, and pin the threads (OMP_PROC_BIND=true)."
        }
        NumaCure::Interleave => {
            "Several nodes use all of it. Interleave its pages, with numa_alloc_interleaved or `numactl --interleave=all`; if it is only read, keep a copy on each node."
        }
    };
    let served: u64 = it.nodes.iter().map(|it| it.served).sum();
    let busiest = it
        .nodes
        .iter()
        .max_by_key(|it| it.served)
        .filter(|_| it.imbalance.is_some());
    let busiest = busiest.map(|it| {
        format!(
            "; {} of all its accesses go to node {}",
            about_share(it.served as f64 / served as f64),
            it.node
        )
    });
    let message = format!(
        "{} of the accesses to {} cross between NUMA nodes, most of them in {}{}.",
        about_share(it.remote_share),
        plain(&it.object.name),
        wording::site(&it.site),
        busiest.unwrap_or_default()
    );
    Description {
        message,
        advice: advice.into(),
        site: Some(it.site.clone()),
        object: Some(it.object.name.clone()),
        ..Description::default()
    }
}
