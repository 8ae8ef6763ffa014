//! Slurm has given a watched job more cores than it has threads that work.

use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::Cost;
use crate::findings::inputs::FindingInputs;
use crate::report::{FindingKind, Symptom};

const KIND: FindingKind = FindingKind {
    key: "unused_cores",
    title: "Leaving cores idle",
    sections: &["ranks"],
    symptom: Symptom::Code,
};
/// A few cores are often left to the system on purpose.
const LEAST_SHARE: f64 = 0.2;
const ADVICE: &str = "Start as many tasks and threads as it has cores, or ask for fewer, unless it needs their memory.";

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let report = inputs.report;
    let workers = report
        .ranks
        .iter()
        .map(|it| it.workers.len())
        .sum::<usize>();
    let cores = report
        .job
        .watched
        .as_ref()
        .map_or(0, |it| it.cores as usize);
    if workers == 0 || cores <= workers || report.job.gpu.is_some() {
        return Vec::new();
    }
    let cost = Cost::measured(inputs.window_s * (cores - workers) as f64 / cores as f64);
    let describe = move || Description {
        ranks: report.ranks.iter().map(|it| it.rank).collect(),
        message: format!("The job has {cores} cores, and works on {workers}."),
        advice: ADVICE.to_owned(),
        ..Description::default()
    };
    // The work may not scale, and the threads that there are lose no time.
    vec![Candidate {
        is_work: true,
        ..Candidate::new(KIND, cost, LEAST_SHARE, describe).bound_if(true)
    }]
}
