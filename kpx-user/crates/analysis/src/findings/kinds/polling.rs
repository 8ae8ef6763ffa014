//! The busiest rank spends its time in tests and probes that find nothing.

use kpx_records::site::Site;
use kpx_records::wording;

use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::{ContestedTime, Cost};
use crate::findings::inputs::FindingInputs;
use crate::findings::phrases::about;
use crate::report::{FindingKind, Symptom};

pub const KIND: FindingKind = FindingKind {
    key: "polling",
    title: "Polling",
    sections: &["calls", "traffic"],
    symptom: Symptom::Call,
};

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let Some(loss) = inputs.loss_of_busiest(|site| site.polling_s) else {
        return Vec::new();
    };
    let cost = Cost::UpTo(loss.time_s, &[ContestedTime::Transfer]);
    let describe = move || {
        Description {
        ranks: vec![loss.rank],
        message: format!(
            "Rank {}, the busiest, spends {} in polls that find nothing, most of it in {}.",
            loss.rank,
            about(loss.time_s),
            wording::call_at(&loss.costliest.call, &loss.costliest.site)
        ),
        advice: "Poll less often. If the loop has nothing else to do, wait instead: kpx can then tell for whom.".into(),
        site: Some(Site::clone(&loss.costliest.site)),
        ..Description::default()
    }
    };
    vec![Candidate::new(KIND, cost, NOTICEABLE, describe)]
}
