//! The tables of functions, loops, lines and execution counts.

use std::collections::HashSet;

use kpx_analysis::figure::ReportPart;
use kpx_analysis::figure::profile::{CountFigures, CpuTimeFigures};
use kpx_analysis::profile::{CallNode, CalleeKind, Loop, ProfileTime};
use kpx_analysis::report::Report;
use kpx_records::site::split_address_name;
use kpx_records::wording::{self, neighbour, short_object};

use crate::document::bar::{BarPart, Tint};
use crate::document::names::DistinctNames;
use crate::document::rich_text::{Heading, LinkTarget, RichText, rich};
use crate::document::table::{BRIEF_ROWS, TableBuilder, figure_or_dash};
use crate::document::{Block, Section};
use crate::inputs::SectionInputs;

pub const ID: &str = "profile";
const MOST_ROWS: usize = 200;
/// A row with less of the CPU time, or with no more samples, is detail.
const LEAST_BRIEF: f64 = 0.005;
const FEWEST_SAMPLES: f64 = 2.5;

const NAME_LETTERS: usize = 36;
const PLACE_LETTERS: usize = 23;

/// A function, loop or line.
struct Row<'a> {
    function: &'a str,
    place: RichText,
    /// Of its name.
    link: Option<LinkTarget>,
    time: &'a ProfileTime,
    /// A loop that has only an address tells no more than its function's row.
    is_telling: bool,
}

pub fn functions(report: &Report) -> Block {
    let functions = report.profile.functions.iter().map(|it| Row {
        function: &it.name,
        link: Some(LinkTarget::Function {
            name: it.name.clone(),
            file: it.file.clone(),
        }),
        place: match (&it.file, &it.near) {
            // Its name leads to its hottest line, which is of more use than its first.
            (Some(file), _) => wording::place(Some(file), it.line).into(),
            (None, Some(near)) => neighbour(near, PLACE_LETTERS).into(),
            (None, None) if split_address_name(&it.name).is_some() => RichText::default(),
            (None, None) => it.object.as_deref().map(short_object).into(),
        },
        time: &it.time,
        is_telling: true,
    });
    times(report, ("Functions", ReportPart::Functions), functions)
}

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let profile = &report.profile;
    let loops = profile.loops.iter().map(|it| Row {
        function: &it.function,
        place: span(it),
        link: None,
        time: &it.time,
        is_telling: it.offset.is_none(),
    });
    let lines = profile.lines.iter().map(|it| Row {
        function: &it.function,
        place: RichText::place(Some(&it.file), Some(it.line)),
        link: None,
        time: &it.time,
        is_telling: true,
    });
    let is_own = |it: &Row| it.time.own_s > 0.0;
    let blocks = vec![
        functions(report),
        times(report, ("Loops", ReportPart::Loops), loops.filter(is_own)),
        times(report, ("Lines", ReportPart::Lines), lines.filter(is_own)),
        counts(report),
    ];
    Some(Section::new(ID, "Functions", blocks))
}

fn times<'a>(
    report: &Report,
    (title, topic): (&str, ReportPart),
    rows: impl Iterator<Item = Row<'a>>,
) -> Block {
    let functions = report.profile.functions.iter();
    let all_s: f64 = functions.map(|it| it.time.self_s).sum();
    let least_s = (LEAST_BRIEF * all_s).max(FEWEST_SAMPLES * report.samples.period_s);
    let mut rows = Vec::from_iter(rows);
    rows.sort_by(|a, b| {
        (b.time.own_s.total_cmp(&a.time.own_s)).then(b.time.total_s.total_cmp(&a.time.total_s))
    });
    // Where one helper does the work for several callers, they say what for.
    let callers = rows
        .first()
        .map(|it| callers_of(it.function, &report.call_tree));
    let callers = callers.filter(|it| it.len() > 1).unwrap_or_default();
    let is_one_of_the_callers =
        |it: &Row| it.time.total_s > least_s && callers.contains(it.function);
    let names = DistinctNames::of(
        rows.iter().take(MOST_ROWS).map(|it| it.function),
        NAME_LETTERS,
    );
    let title = rich![
        title,
        ", with the libraries that they call (CPU time of all ranks)"
    ];
    TableBuilder::new(rows)
        .heading(Heading::new(title).basis(topic.basis(report)))
        .most_rows(MOST_ROWS)
        .brief_if(|it| it.is_telling && (it.time.own_s > least_s || is_one_of_the_callers(it)))
        .brief_first(BRIEF_ROWS)
        .left("function", |it| {
            RichText::function_among(it.function, &names).linked(it.link.clone())
        })
        .most_letters(NAME_LETTERS)
        .left("where", |it| it.place.clone())
        .most_letters(PLACE_LETTERS)
        .bars("share of the CPU time", |it| {
            let share = CpuTimeFigures::of(it.time).own.share_of(all_s);
            [BarPart::new(Tint::Compute, "own", share)]
        })
        .right("own", |it| CpuTimeFigures::of(it.time).own)
        .right("self", |it| CpuTimeFigures::of(it.time).in_itself)
        .detail()
        .right("total", |it| CpuTimeFigures::of(it.time).total)
        .right("max (rank)", |it| {
            let rank = it.time.own_spread.max_rank.map(|rank| format!(" ({rank})"));
            rich![CpuTimeFigures::of(it.time).most_on_a_rank, rank]
        })
        .only_if(report.ranks.len() != 1)
        .into()
}

fn callers_of<'a>(function: &str, tree: &'a [CallNode]) -> HashSet<&'a str> {
    let (mut path, mut callers) = (Vec::new(), HashSet::new());
    for node in tree {
        path.truncate(node.depth);
        if node.callee.kind == CalleeKind::Function && node.callee.name == function {
            callers.extend(path.last().copied());
        }
        path.push(node.callee.name.as_str());
    }
    callers
}

pub fn span(found: &Loop) -> RichText {
    let start = wording::place(found.file.as_deref(), found.from_line);
    let lines = found
        .from_line
        .map(|first| first..=found.to_line.unwrap_or(first).max(first));
    let text = match (found.offset, &lines) {
        (Some(offset), _) => rich![format!("at {offset:#x}")],
        (None, Some(lines)) if lines.start() != lines.end() => {
            rich![start, format!("-{}", lines.end())]
        }
        _ => rich![start],
    };
    text.linked(
        found
            .file
            .clone()
            .zip(lines)
            .map(|(file, lines)| LinkTarget::SourceLines { file, lines }),
    )
}

pub fn counts(report: &Report) -> Block {
    let heading = Heading::new("Counts (all ranks; the time is estimated from samples)");
    TableBuilder::new(&report.profile.counts)
        .heading(heading.basis_as_detail(ReportPart::Counts.basis(report)))
        .left("function", |it| RichText::function(&it.function))
        .most_letters(NAME_LETTERS)
        .left("where", |it| RichText::place(it.file.as_deref(), it.line))
        .most_letters(PLACE_LETTERS)
        .right("count", |it| CountFigures::of(it).count)
        .right("time each", |it| {
            figure_or_dash(CountFigures::of(it).time_each, it.time_per_call_s.is_none())
        })
        .into()
}

#[cfg(test)]
mod tests {
    use kpx_analysis::AnalysisState;
    use kpx_analysis::profile::{Count, Profile, Spread};
    use kpx_records::{Content, Header};

    use super::*;
    use crate::text::Screen;

    #[test]
    fn shows_only_sections_with_rows_and_fits_the_screen() {
        let spread = Spread {
            max_s: 12_345.0,
            max_rank: Some(9999),
            ..Spread::default()
        };
        let profile = Profile {
            loops: vec![Loop {
                instructions: None,
                vectorizable: None,
                function: "very_long_".repeat(20) + "relax",
                file: Some(format!("/src/{}.cpp", "long".repeat(20))),
                from_line: Some(1200),
                to_line: Some(1250),
                offset: None,
                time: ProfileTime {
                    self_s: 123_456.0,
                    total_s: 123_456.0,
                    own_s: 123_456.0,
                    spread,
                    own_spread: spread,
                },
            }],
            counts: vec![Count {
                function: "step".to_owned(),
                file: None,
                line: None,
                count: 12,
                exact: false,
                time_per_call_s: None,
            }],
            ..Profile::default()
        };
        let mut analysis = AnalysisState::default();
        analysis.take(Content::Header(Header::default()));
        let report = &Report {
            profile,
            ..kpx_analysis::build_report(&analysis)
        };
        let section = section(SectionInputs { report, page: None }).unwrap();
        let out = Screen::default().draw_blocks(&section.blocks);
        for expected in ["Loops", ".cpp:1200-1250", "(9999)", "Counts", "≥12"] {
            assert!(out.contains(expected), "{expected} in {out}");
        }
        assert!(
            !out.contains("Functions") && !out.contains("Lines"),
            "{out}"
        );
        assert!(out.lines().all(|line| line.chars().count() <= 100), "{out}");
    }
}
