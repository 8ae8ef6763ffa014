//! The busiest rank pays the latency of many small messages.

use kpx_records::site::Site;
use kpx_records::wording;

use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::{ContestedTime, Cost};
use crate::findings::inputs::{FindingInputs, RankInputs, distinct};
use crate::findings::phrases::about;
use crate::report::{FindingKind, Symptom};
use crate::waits::replay::SMALL_MESSAGE_BYTES;

const KIND: FindingKind = FindingKind {
    key: "small_messages",
    title: "Sending many small messages",
    sections: &["calls", "traffic"],
    symptom: Symptom::Call,
};

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let Some(loss) = inputs.loss_of_busiest(|site| site.small_messages_s) else {
        return Vec::new();
    };
    let cost = Cost::UpTo(loss.time_s, &[ContestedTime::Transfer]);
    let site = &loss.costliest.site;
    let pays_there = move |rank: &&RankInputs| {
        rank.call_sites()
            .any(|(call, losses)| call.site == *site && losses.small_messages_s > 0.0)
    };
    let describe = move || Description {
        ranks: distinct(inputs.ranks.iter().filter(pays_there).map(|it| it.row.rank)),
        message: format!(
            "Rank {}, the busiest, spends {} on messages of up to {}, most of it in {}.",
            loss.rank,
            about(loss.time_s),
            wording::bytes(SMALL_MESSAGE_BYTES),
            wording::call_at(&loss.costliest.call, site)
        ),
        advice: "Pack the data for one receiver into fewer, larger messages.".into(),
        site: Some(Site::clone(site)),
        ..Description::default()
    };
    vec![Candidate::new(KIND, cost, NOTICEABLE, describe)]
}
