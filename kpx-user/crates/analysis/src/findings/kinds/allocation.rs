//! The program spends its time in `malloc` and `free`.

use kpx_records::purpose::Purpose;

use crate::findings::candidate::{Candidate, Description};
use crate::findings::inputs::FindingInputs;
use crate::findings::phrases::inside;
use crate::findings::slow_code::{SlowCode, samples_where};
use crate::report::{FindingKind, Symptom};

pub const KIND: FindingKind = FindingKind {
    key: "allocation",
    title: "Allocation",
    sections: &["profile", "flames"],
    symptom: Symptom::Code,
};
/// Less is the normal price of containers.
const LEAST_SHARE: f64 = 0.2;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let allocates = |leaf| inputs.catalog.purpose(leaf) == Some(Purpose::Allocating);
    let found = SlowCode::find(inputs, LEAST_SHARE, |rank| {
        samples_where(inputs, rank, allocates)
    });
    let describe = |found: &SlowCode| {
        let site = found.site(inputs);
        Description {
            message: format!("{} allocating and freeing memory{}.", found.ranks_spend(), inside(site.as_ref())),
            advice: "Allocate once, outside the loop, and reuse the memory; or keep small objects on the stack.".into(),
            site,
            ..Description::default()
        }
    };
    Vec::from_iter(found.map(|it| it.candidate(KIND, 1.0, describe)))
}
