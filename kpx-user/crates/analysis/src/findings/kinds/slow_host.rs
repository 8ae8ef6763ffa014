//! An imbalance whose slow ranks are just all those of a few hosts points at the hosts.

use std::collections::BTreeSet;

use super::load_imbalance::{self, Imbalance};
use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::Cost;
use crate::findings::inputs::FindingInputs;
use crate::findings::phrases::about_share;
use crate::hosts::{Host, names_text};
use crate::report::{FindingKind, Symptom};
use crate::stats::mean;

pub const KIND: FindingKind = FindingKind {
    key: "slow_host",
    title: "A slow host",
    sections: &["ranks", "waits", "timeline"],
    symptom: Symptom::Wait,
};
/// A host's own measure of its speed is too brief to tell less than this.
const SLOWER: f64 = 0.85;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let imbalance = Imbalance::new(inputs);
    let late = BTreeSet::from_iter(imbalance.slow.iter().map(|it| it.row.rank));
    let traced = inputs
        .report
        .hosts
        .iter()
        .filter(|host| !host.ranks.is_empty());
    let (slow, others): (Vec<&Host>, Vec<&Host>) =
        traced.partition(|host| host.ranks.iter().all(|it| late.contains(it)));
    let covered: usize = slow.iter().map(|host| host.ranks.len()).sum();
    if slow.is_empty()
        || slow.len() > others.len()
        || covered < late.len()
        || covered < 2 * slow.len()
    {
        return Vec::new();
    }
    let (cost, least_share) = (
        Cost::measured(imbalance.cost_s),
        imbalance.least_share(inputs),
    );
    let describe = move || describe(imbalance.describe(inputs), &slow, &others);
    vec![Candidate::new(KIND, cost, least_share, describe).replacing(&[load_imbalance::KIND])]
}

fn describe(imbalance: Description, slow: &[&Host], others: &[&Host]) -> Description {
    let speed = mean(slow.iter().map(|it| it.speed)) / mean(others.iter().map(|it| it.speed));
    let test = (speed < SLOWER).then(|| {
        format!(
            ", where a brief test ran at {} of the others' speed",
            about_share(speed)
        )
    });
    let names: Vec<&str> = slow.iter().map(|host| host.name.as_str()).collect();
    Description {
        message: format!(
            "{} They are all the ranks of {}{}.",
            imbalance.message,
            names_text(&names),
            test.unwrap_or_default()
        ),
        advice: "Check the clock speed, cooling and memory there, or run without it. If the same ranks are slow elsewhere, it is their work.".into(),
        ..imbalance
    }
}
