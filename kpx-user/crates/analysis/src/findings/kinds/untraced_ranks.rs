//! The traced ranks spend time in MPI, and the ranks that they may be waiting for are not traced.

use kpx_records::site::Site;
use kpx_records::wording::{self, count};

use super::communication;
use crate::findings::candidate::{Candidate, Description, NOTICEABLE};
use crate::findings::claims::{Cost, MPI};
use crate::findings::inputs::FindingInputs;
use crate::hosts::names_text;
use crate::report::{FindingKind, Report, Symptom};

const KIND: FindingKind = FindingKind {
    key: "untraced_ranks",
    title: "Waiting for untraced ranks",
    sections: &["ranks", "calls"],
    symptom: Symptom::Call,
};

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let report = inputs.report;
    if report.untraced_ranks() == 0 && lost_hosts(report).is_empty() {
        return Vec::new();
    }
    let cost = Cost::UpTo(f64::INFINITY, MPI);
    let candidate = Candidate::new(KIND, cost, NOTICEABLE, move || describe(report));
    // Some of the time may be transfer.
    vec![candidate.bound_if(true).replacing(&[communication::KIND])]
}

/// Those whose ranks are missing.
fn lost_hosts(report: &Report) -> Vec<&str> {
    let lost = report
        .hosts
        .iter()
        .filter(|it| !it.complete && it.ranks.is_empty());
    lost.map(|it| it.name.as_str()).collect()
}

fn describe(report: &Report) -> Description {
    let (seen, lost) = (count(report.ranks.len() as u64), lost_hosts(report));
    let which = match report.job.ranks {
        Some(all) => format!("{seen} of the job's {} ranks", count(all.into())),
        None => format!("{seen} of the job's ranks"),
    };
    let why = (!lost.is_empty()).then(|| format!(", as {} failed", names_text(&lost)));
    let costliest = report.call_sites.first();
    let call = costliest.map(|it| format!(", mostly in {}", wording::call_at(&it.call, &it.site)));
    let command = match report.job.slurm_id {
        Some(id) => format!("--slurm-job {id}"),
        None => format!("--hosts HOSTS --name {}", pattern(&report.program)),
    };
    Description {
        ranks: report.ranks.iter().map(|it| it.rank).collect(),
        message: format!(
            "The trace has only {which}{}. It cannot tell what they wait for{}.",
            why.unwrap_or_default(),
            call.unwrap_or_default()
        ),
        advice: match report.job.watched {
            Some(_) => {
                "Report on all the hosts' files together; each host has to run `kpx-trace watch`."
                    .to_owned()
            }
            None => format!("Trace all the ranks: kpx-trace cluster {command}"),
        },
        site: costliest.map(|it| Site::clone(&it.site)),
        ..Description::default()
    }
}

/// A regular expression for a name, which a shell leaves alone.
fn pattern(name: &str) -> String {
    name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '_', ".")
}
