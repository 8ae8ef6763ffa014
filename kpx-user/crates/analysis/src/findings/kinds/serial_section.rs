//! One thread of an OpenMP team works alone, or threads and processes run one after another.

use kpx_records::wording;

use crate::findings::candidate::{Candidate, Description, WHEN_NEEDED};
use crate::findings::claims::Cost;
use crate::findings::inputs::FindingInputs;
use crate::findings::load::has_team;
use crate::findings::phrases::about_share;
use crate::openmp::OpenMp;
use crate::report::{FindingKind, Symptom};
use crate::stats::mean;

pub const KIND: FindingKind = FindingKind {
    key: "serial_section",
    title: "Serial code",
    sections: &["regions", "ranks", "flames"],
    symptom: Symptom::Code,
};
/// Less is the normal price of threads.
const LEAST_SHARE: f64 = 0.06;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let teams = inputs.report.openmp.iter().map(|openmp| {
        // The leader's I/O is serial too, but a finding of its own.
        let leaders = inputs.ranks.iter().filter(|it| has_team(it.totals));
        let io_s = mean(leaders.map(|it| it.load.times.io))
            * (1.0 - 1.0 / f64::from(openmp.threads.max(1)));
        let cost = Cost::measured(openmp.serial_cost_s - io_s);
        Candidate::new(KIND, cost, LEAST_SHARE, || describe(openmp))
    });
    teams.chain([one_after_another(inputs)]).collect()
}

fn one_after_another<'a>(inputs: &'a FindingInputs) -> Candidate<'a> {
    let life_s = inputs.most(|it| it.thread.life_s());
    let describe = move || Description {
        ranks: inputs.ranks.iter().map(|it| it.row.rank).collect(),
        message: format!(
            "The working threads run one after another: the busiest of each rank exists for at most {} of the run.",
            about_share(life_s / inputs.window_s)
        ),
        advice: "Start them together, where they do not depend on each other.".into(),
        ..Description::default()
    };
    Candidate::new(
        KIND,
        Cost::measured(inputs.mpi.run_s - life_s),
        WHEN_NEEDED,
        describe,
    )
    .bound_if(true)
}

fn describe(openmp: &OpenMp) -> Description {
    let site = openmp.serial_site.as_ref();
    let mostly = site.map(|site| format!(", most of all in {}", wording::site(site)));
    let message = format!(
        "One thread of {} works alone for {} of the run{}.",
        openmp.threads,
        about_share(openmp.serial_fraction),
        mostly.unwrap_or_default()
    );
    Description {
        ranks: openmp.ranks.clone(),
        message,
        advice: "Make that code parallel, or run fewer threads a rank.".into(),
        advice_for_more_ranks: Some(
            "Make that code parallel, or run more ranks with fewer threads each.".into(),
        ),
        site: site.cloned(),
        ..Description::default()
    }
}
