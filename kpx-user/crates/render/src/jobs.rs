//! Shows the jobs that `watch` has recorded.

use kpx_analysis::figure::jobs::efficiency;
use kpx_analysis::job_list::{JobGroup, JobList, JobRow};
use kpx_analysis::report::{Finding, JobState};
use kpx_records::wording::{self, count, seconds};

use crate::document::table::TableBuilder;
use crate::document::{Block, Document, Tone};

const MOST_LETTERS: usize = 20;

pub fn document(list: &JobList) -> Document {
    if list.jobs.is_empty() {
        return vec![Block::line(
            "No job has a recording here that you can read.",
        )]
        .into();
    }
    let table = match &list.groups {
        Some(groups) => of_groups(groups),
        None => of_jobs(&list.jobs),
    };
    let hint = "Core-hours are estimates. `kpx-trace report DIR/JOB` says more, and what to try.";
    vec![table, Block::Gap, Block::Line(Tone::Hint, hint.into())].into()
}

fn of_jobs(jobs: &[JobRow]) -> Block {
    let table = TableBuilder::new(jobs)
        .most_rows(usize::MAX)
        .left("job", |it| it.job.clone())
        .left("user", |it| it.user.clone())
        .most_letters(MOST_LETTERS)
        .left("program", |it| or_unknown(it.program.clone()))
        .left("state", |it| match it.state {
            JobState::Running => "running",
            JobState::Stuck => "stuck",
            JobState::Ended => "ended",
        })
        .right("cores", |it| {
            or_unknown(it.cores.map(|it| count(it.into())))
        })
        .right("watched", |it| {
            or_unknown(it.efficiency.map(|_| seconds(it.elapsed_s)))
        })
        .right("efficiency", |it| efficiency(it.efficiency))
        .right("wasted core-h", |it| {
            or_unknown(it.wasted_core_hours.map(hours))
        })
        .left("top finding", |it| match it.efficiency {
            Some(_) => finding(it.finding.as_ref()),
            None => "too short to sample".to_owned(),
        });
    table.into()
}

fn of_groups(groups: &[JobGroup]) -> Block {
    let table = TableBuilder::new(groups)
        .most_rows(usize::MAX)
        .left("name", |it| or_unknown(it.name.clone()))
        .right("jobs", |it| count(it.jobs as u64))
        .right("core-h", |it| hours(it.core_hours))
        .right("wasted core-h", |it| hours(it.wasted_core_hours))
        .left("worst job", |it| it.job.clone())
        .left("its top finding", |it| finding(it.finding.as_ref()));
    table.into()
}

fn or_unknown(text: Option<String>) -> String {
    text.unwrap_or_else(|| "?".to_owned())
}

/// Two digits of a small job's are enough to rank it by.
fn hours(hours: f64) -> String {
    match hours {
        10.0.. => format!("~{}", count(hours.round() as u64)),
        _ => format!(
            "~{hours:.0$}",
            (1.0 - hours.log10().floor()).min(5.0) as usize
        ),
    }
}

fn finding(finding: Option<&Finding>) -> String {
    let Some(Finding { kind, site, .. }) = finding else {
        return "-".to_owned();
    };
    let function = site.as_ref().and_then(|it| it.function.as_deref());
    let inside = function.map(|it| format!(" in {}", wording::brief(it)));
    kind.title().to_owned() + &inside.unwrap_or_default()
}
