//! The source, with the time and the counts of its lines.

use kpx_analysis::annotations::{AnnotatedFile, Annotation};
use kpx_analysis::figure::Figure;
use kpx_analysis::figure::profile::{SourceLineFigures, time_in_file};
use kpx_records::wording::plain;
use maud::{Markup, html};

use crate::document::bar::{BarPart, Tint};
use crate::document::{Block, Section};
use crate::html::anchors::{line_id, shown_lines};
use crate::html::widgets::{bar, figure, function};
use crate::inputs::{SectionInputs, SourceText};

/// The lines around each annotated one.
const CONTEXT: u32 = 3;
const LONGEST_LINE: usize = 200;
const OPEN_FILES: usize = 2;

pub fn section(inputs: SectionInputs) -> Option<Section> {
    let sources = inputs.page?.sources;
    let lines = sources.iter().flat_map(|it| it.0.lines.values());
    let most_s = lines.map(Annotation::weight_s).reduce(f64::max)?;
    let body = html! {
        p.hint {
            "Times are summed over the ranks. Self is the line's own CPU time, and total includes what it calls. "
            "The count is of its MPI calls, or from " code { "--count" } "."
        }
        @for (index, (file, source)) in sources.iter().enumerate() {
            details.source open[index < OPEN_FILES] {
                summary { code { (plain(&file.path)) } " " small { (figure(time_in_file(file))) } }
                @match source {
                    None => p.hint { "The page lacks this file's text. " code { "--source-dir" } " says where to find it." },
                    Some(it) if it.is_newer => p.warning { "This file was changed after the trace, so its lines may have moved." },
                    Some(_) => {},
                }
                (listing(index, file, source.as_ref(), most_s))
            }
        }
    };
    Some(Section::new("source", "Source", vec![Block::graphic(body)]))
}

fn listing(index: usize, file: &AnnotatedFile, source: Option<&SourceText>, most_s: f64) -> Markup {
    let text = source.map_or("", |it| it.text.trim_start_matches('\u{feff}'));
    let text: Vec<&str> = text.lines().collect();
    let text_of = |number: u32| text.get((number as usize).checked_sub(1)?);
    let mut numbers = shown_lines(file);
    let around = |&line: &u32| line.saturating_sub(CONTEXT)..=line.saturating_add(CONTEXT);
    let context = Vec::from_iter(numbers.iter().flat_map(around));
    numbers.extend(context.into_iter().filter(|&it| text_of(it).is_some()));
    let time = |time: Figure| html! { @if time.value > 0.0 { (figure(time)) } };
    html! { div.scroll tabindex="0" { table {
        thead { tr { @for name in ["", "self", "total", "MPI", "blocked", "count", "line"] { th.number { (name) } } th {} } }
        tbody { @for &number in &numbers {
            @let note = file.lines.get(&number);
            @let follows_gap = source.is_some() && !numbers.contains(&number.wrapping_sub(1));
            tr id=(line_id(index, number)) .gap[follows_gap] .named[note.is_some_and(|it| it.is_in_finding)] {
                @if let Some(it) = note.map(SourceLineFigures::of) {
                    td { (bar(&[BarPart::new(Tint::Compute, "self", it.own.share_of(most_s)), BarPart::new(Tint::Mpi, "MPI", it.mpi.share_of(most_s)), BarPart::new(Tint::Sleep, "blocked", it.blocked.share_of(most_s))])) }
                    td { (time(it.own)) }
                    td { (time(it.total)) }
                    td { (time(it.mpi)) }
                    td { (time(it.blocked)) }
                    td { @if it.count.known().is_some() { (figure(it.count)) } }
                } @else { td colspan="6" {} }
                td.none { (number) }
                td.text { @match text_of(number) {
                    Some(line) => (plain(&String::from_iter(line.replace('\t', "    ").chars().take(LONGEST_LINE)))),
                    None => @if let Some(it) = note { span.none { "in " (function(&it.function)) } },
                } }
            }
        } }
    } } }
}
