//! Waiting in MPI: at which call sites, where it began, and the critical path.

use kpx_analysis::figure::ReportPart;
use kpx_analysis::figure::time::serialization_and_transfer;
use kpx_analysis::figure::waits::{MpiTimeFigures, time_on_path, waiting_caused};
use kpx_analysis::report::Report;
use kpx_analysis::waits::results::{Activity, MatchRate, MpiTime, RankActivity, RootCause};
use kpx_records::wording::{count, ranks_text};

use crate::document::bar::{BarPart, Tint};
use crate::document::rich_text::{Heading, RichText, rich};
use crate::document::table::{TableBuilder, id_cell};
use crate::document::{Block, Section, Tone};
use crate::html::widgets::legend;
use crate::inputs::SectionInputs;

/// These tables say most in their first rows.
const BRIEF_ROWS: usize = 5;
/// A row with less of its table's time is detail, or is left out.
const LEAST_BRIEF: f64 = 0.01;
const LEAST_SHOWN: f64 = 0.002;
/// So is one with less of the run, or less time at all.
const LEAST_OF_RUN: f64 = 0.001;
const SHORTEST_S: f64 = 0.001;
/// A share above this reads as all.
const NEARLY_ALL: f64 = 0.995;

fn shortest_shown_s(report: &Report, all_s: f64) -> f64 {
    (LEAST_SHOWN * all_s)
        .max(LEAST_OF_RUN * report.elapsed_s)
        .max(SHORTEST_S)
}

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let all_s = Some(report.waits.mpi_time.total_s())
        .filter(|&it| it >= SHORTEST_S && report.job.watched.is_none())?;
    let parts = split(report, report.waits.mpi_time, all_s);
    let used = parts.iter().filter(|it| it.share.value > 0.0);
    let mut blocks = vec![
        (Heading::new("Waiting in MPI").basis(ReportPart::WaitSites.basis(report))).into(),
        Block::paragraph(overview(report, &parts)),
    ];
    blocks.extend(matching(report).map(|it| Block::labelled(Tone::Hint, "", it)));
    blocks.extend([
        Block::graphic(legend(used.map(|it| (it.tint, it.name)))),
        sites(report, all_s),
        causes(report, all_s),
        critical_path(report),
    ]);
    Some(Section::new("waits", "Waits", blocks))
}

/// The calls do not show for how much of their transfer a rank had no CPU.
fn transfer_name(report: &Report) -> &'static str {
    match report.waits.without_cpu {
        Some(_) => "no CPU or transfer",
        None => "transfer",
    }
}

fn split(report: &Report, time: MpiTime, of_s: f64) -> [BarPart; 4] {
    let it = MpiTimeFigures::of(report, time);
    [
        (Tint::Wait, "waiting", it.waiting),
        (Tint::Mpi, transfer_name(report), it.transfer),
        (Tint::OpenMp, "empty polls", it.polling),
        (Tint::Sleep, "not explained", it.unexplained),
    ]
    .map(|(tint, name, time)| BarPart::new(tint, name, time.share_of(of_s)))
}

fn overview(report: &Report, parts: &[BarPart]) -> RichText {
    let parts = parts
        .iter()
        .filter(|it| it.share.value >= LEAST_BRIEF / 2.0);
    let shares = RichText::joined(parts.map(|it| rich![it.name, " ", it.share]), ", ");
    let factors = serialization_and_transfer(report).filter(|_| report.waits.without_cpu.is_none());
    let factors = factors.filter(|both| both.iter().any(|it| it.value < NEARLY_ALL));
    let factors = factors.map(|[serialization, transfer]| {
        let lead = " Communication efficiency is serialization ";
        rich![lead, serialization, " × transfer ", transfer, "."]
    });
    rich!["Of the time in calls: ", shares, ".", factors]
}

fn matching(report: &Report) -> Option<String> {
    let matching = &report.waits.matching;
    let parts = [
        matched(&matching.messages, "sends and receives"),
        matched(&matching.collectives, "collective calls"),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten());
    (!parts.is_empty()).then(|| format!("Matched {}.", parts.join(", and ")))
}

/// `None` if nothing about it weakens the figures.
fn matched(matched: &MatchRate, what: &str) -> Option<String> {
    let share = (matched.share).filter(|&it| it < NEARLY_ALL || matched.inferred > 0)?;
    // Rounded down, so that 100% means all.
    let share = (share * 1000.0).floor() / 10.0;
    let inferred = match matched.inferred {
        0 => String::new(),
        inferred => format!(" ({} by inferred order)", count(inferred)),
    };
    let seen = count(matched.seen);
    Some(format!("{share}% of {seen} {what}{inferred}"))
}

fn sites(report: &Report, all_s: f64) -> Block {
    let sites = report.waits.wait_sites.iter();
    let longest_s = (sites.clone().map(|it| it.time.total_s())).fold(0.0, f64::max);
    let shortest_s = shortest_shown_s(report, all_s);
    TableBuilder::new(sites.filter(|it| it.time.total_s() >= shortest_s))
        .brief_if(|it| it.time.waiting_s >= shortest_s.max(LEAST_BRIEF * all_s))
        .brief_first(BRIEF_ROWS)
        .left("call", |it| &it.call)
        .left("from", |it| RichText::caller(&it.call, &it.site))
        .left("mostly", |it| it.kind.map(|kind| kind.name()))
        .bars("time in the call", |it| split(report, it.time, longest_s))
        .right("waiting", |it| MpiTimeFigures::of(report, it.time).waiting)
        .right(transfer_name(report), |it| {
            MpiTimeFigures::of(report, it.time).transfer
        })
        .into()
}

fn activity(report: &Report, it: &RankActivity) -> RichText {
    match &it.site {
        Some(site) => rich!["in ", site],
        None if it.activity == Activity::Mpi && report.waits.without_cpu.is_some() => {
            "in MPI, with or without a CPU".into()
        }
        None => it.text().into(),
    }
}

fn cause_text(report: &Report, cause: &RootCause) -> RichText {
    let more = match (&cause.rank_activity.site, &cause.mostly_in, &cause.late_at) {
        (None, Some(site), _) => rich![", mostly in ", site],
        (None, None, Some(late)) => rich![", most of all before ", &late.call],
        (None, None, None) if cause.rank_activity.activity == Activity::Compute => {
            ", in no one function".into()
        }
        _ => RichText::default(),
    };
    rich![activity(report, &cause.rank_activity), more]
}

fn causes(report: &Report, all_s: f64) -> Block {
    let causes = report.waits.root_causes.iter().flatten();
    let heading = Heading::new("Where the waits began");
    TableBuilder::new(causes.filter(|it| it.time_s >= shortest_shown_s(report, all_s)))
        .heading(heading.basis_as_detail(ReportPart::RootCauses.basis(report)))
        .brief_if(|it| it.time_s >= LEAST_BRIEF * all_s)
        .brief_first(BRIEF_ROWS)
        .left("rank", |it| id_cell(it.rank_activity.rank))
        .left("was", |it| cause_text(report, it))
        .left("late at", |it| {
            (it.late_at.as_ref()).map(|it| rich![&it.call, " in ", &it.site])
        })
        .detail()
        .left("holding up", |it| ranks_text(&it.waiting_ranks))
        .right("waiting", |it| waiting_caused(it))
        .into()
}

fn critical_path(report: &Report) -> Block {
    let parts = report.waits.critical_path.iter().flat_map(|it| &it.parts);
    let shortest_s = shortest_shown_s(report, report.elapsed_s);
    TableBuilder::new(parts.filter(|it| it.time_s >= shortest_s))
        .heading(Heading::new("Critical path").basis(ReportPart::CriticalPath.basis(report)))
        .brief_if(|it| report.ranks.len() > 1 && it.time_s >= LEAST_BRIEF * report.elapsed_s)
        .brief_first(BRIEF_ROWS)
        .left("rank", |it| id_cell(it.rank_activity.rank))
        .left("was", |it| activity(report, &it.rank_activity))
        .right("time", |it| time_on_path(it))
        .right("of run", |it| time_on_path(it).share_of(report.elapsed_s))
        .into()
}
