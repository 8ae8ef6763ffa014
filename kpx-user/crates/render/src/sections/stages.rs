//! For the first screen: which part of the run a report is about, and how much of it is steady.

use kpx_analysis::figure::stages::StageFigures;
use kpx_analysis::report::{JobState, Report};
use kpx_records::wording::{capitalised, count, seconds};

use crate::document::Block;
use crate::document::rich_text::{RichText, rich};

/// Nothing, if the report is about all that was traced.
pub fn scope(report: &Report) -> impl Iterator<Item = Block> {
    let pauses = report.pauses.filter(|it| it.count > 0).map(|it| {
        let which = match it.count {
            1 => "one pause".to_owned(),
            many => format!("{} pauses", count(many)),
        };
        format!(
            "Only what MPI_Pcontrol asked for is reported: {} are left out, in {which}.",
            seconds(it.time_s)
        )
    });
    let gaps = report.gaps.filter(|it| it.count > 0).map(|it| {
        let time = seconds(it.time_s);
        match report.job.watched {
            Some(_) => format!("{time} are left out: between steps, in steps too short to sample, or while the service was down."),
            None => format!("This report has a gap: {time} are left out, in which the tracer was not awake."),
        }
    });
    let span = report.span.map(|it| {
        let [from, to, whole] = [it.from_s, it.to_s, it.whole_s].map(seconds);
        format!("This report is about {from} to {to} of {whole}: the whole intervals nearest to --from and --to.")
    });
    let watched = report.job.watched.as_ref().map(|it| {
        let state = match it.state {
            JobState::Running => "is still running",
            JobState::Stuck => "is stuck",
            JobState::Ended => "has ended",
        };
        format!("Job {} of {} {state}.", it.id, it.user)
    });
    [watched, gaps, pauses, span]
        .into_iter()
        .flatten()
        .map(Block::paragraph)
}

/// `None` unless start-up or shut-down matters.
pub fn line(report: &Report) -> Option<Block> {
    let named = [("start-up", "first"), ("shut-down", "last")].into_iter();
    let notable = named
        .zip(report.stages.notable())
        .filter_map(|(names, it)| Some((names, it?)));
    let ends = notable.enumerate().map(|(place, ((name, which), stage))| {
        let length = StageFigures::of(stage).length;
        match place {
            0 => rich![format!("{} takes the {which} ", capitalised(name)), length],
            _ => rich![format!("{name} the {which} "), length],
        }
    });
    let ends = Vec::from_iter(ends);
    let overall = StageFigures::of(&report.stages.steady).overall;
    let steady = overall
        .known()
        .map(|_| rich!["; the steady part's efficiency is ", overall]);
    (!ends.is_empty())
        .then(|| Block::paragraph(rich![RichText::joined(ends, " and "), steady, "."]))
}
