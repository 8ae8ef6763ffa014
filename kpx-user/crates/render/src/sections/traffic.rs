//! The messages between ranks, as a table and as a matrix.

use std::collections::BTreeMap;

use kpx_analysis::figure::waits::TrafficFigures;
use kpx_analysis::figure::{Figure, ReportPart};
use kpx_analysis::report::Report;
use kpx_analysis::waits::results::Traffic;
use kpx_records::wording::ranks_text;
use maud::{Markup, html};

use crate::document::Section;
use crate::document::marks::marked;
use crate::document::rich_text::Heading;
use crate::document::table::{TableBuilder, rank_cell};
use crate::html::widgets::{figure, length};
use crate::inputs::SectionInputs;

const BRIEF_PAIRS: usize = 5;
/// A pair with this many times fewer bytes than the largest is detail.
const BRIEF_RANGE: u64 = 100;
const MOST_PAIRS: usize = 200;
/// More ranks share cells.
const MOST_SIDE: u32 = 128;
/// From this ratio of the largest cell to the smallest, each step of the colours multiplies.
const WIDE_RANGE: f64 = 20.0;
/// The sides of the matrix and of the margin for its labels, as drawn.
const SIDE: f64 = 400.0;
const MARGIN: f64 = 36.0;
const MOST_LABELS: u32 = 20;

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let mut pairs = Vec::from_iter(report.waits.traffic.iter().flatten());
    let matrix = matrix(report, &pairs)?;
    let size = |it: &Traffic| {
        TrafficFigures::of(report, it)
            .bytes
            .known()
            .map(|it| it as u64)
    };
    pairs.sort_by_cached_key(|it| std::cmp::Reverse((size(it), it.messages)));
    let least_bytes = size(pairs.first()?).map(|it| it / BRIEF_RANGE);
    let heading = Heading::new("Messages between ranks");
    let table = TableBuilder::new(pairs)
        .heading(heading.basis_as_detail(ReportPart::Traffic.basis(report)))
        .beside(matrix)
        .most_rows(MOST_PAIRS)
        .brief_if(|it| size(it) >= least_bytes)
        .brief_top(BRIEF_PAIRS, "largest")
        .left("from", |it| rank_cell(it.from_world, it.from))
        .left("to", |it| rank_cell(it.to_world, it.to))
        .right("messages", |it| TrafficFigures::of(report, it).messages)
        .right("size", |it| TrafficFigures::of(report, it).bytes);
    Some(Section::new("traffic", "Traffic", vec![table.into()]))
}

/// By the groups of `step` ranks that send and receive.
fn cells(report: &Report, pairs: &[&Traffic], step: u32) -> Vec<([u32; 2], TrafficFigures)> {
    let mut sums = BTreeMap::<[u32; 2], Traffic>::new();
    for (pair, to) in pairs.iter().filter_map(|it| Some((it, it.to?))) {
        let sum = sums.entry([pair.from / step, to / step]).or_default();
        let add = |a: Option<u64>, b: Option<u64>| a.unwrap_or(0).saturating_add(b.unwrap_or(0));
        sum.bytes = Some(add(sum.bytes, pair.bytes));
        sum.messages = Some(add(sum.messages, pair.messages));
        let estimates = sum.estimate.iter().chain(&pair.estimate).map(|it| **it);
        sum.estimate = estimates.reduce(|a, b| a + b).map(Box::new);
    }
    let cell = |(place, sum)| (place, TrafficFigures::of(report, &sum));
    sums.into_iter().map(cell).collect()
}

fn matrix(report: &Report, pairs: &[&Traffic]) -> Option<Markup> {
    let last = (pairs.iter().map(|it| it.from.max(it.to.unwrap_or(0)))).max()?;
    let step = last / MOST_SIDE + 1;
    let (cells, side) = (cells(report, pairs, step), last / step + 1);
    let sizes = || {
        cells
            .iter()
            .map(|it| it.1.bytes)
            .filter(|it| it.value > 0.0)
    };
    let order = |a: &Figure, b: &Figure| a.value.total_cmp(&b.value);
    let ends = sizes().min_by(order).zip(sizes().max_by(order));
    let (least, most) = ends.map_or((1.0, 1.0), |it| (it.0.value, it.1.value));
    let is_wide = most / least >= WIDE_RANGE;
    let level = |amount: f64| match (is_wide, most > least) {
        (true, _) => (amount / least).log(most / least),
        (false, true) => (amount - least) / (most - least),
        (false, false) => 0.5,
    };
    let stride = side
        .div_ceil(if last < 100 {
            MOST_LABELS
        } else {
            MOST_LABELS / 2
        })
        .next_power_of_two();
    let cell = (SIDE / f64::from(side)).min(SIDE / 6.0);
    let (whole, middle) = (MARGIN + cell * f64::from(side), |place: u32| {
        format!("{:.1}", MARGIN + cell * (f64::from(place) + 0.5))
    });
    let group = |cell: u32| {
        let first = cell * step;
        match first.saturating_add(step - 1).min(last) {
            end if end > first => format!("ranks {first}-{end}"),
            _ => ranks_text(&[first]),
        }
    };
    Some(html! {
        figure.pairs style={ "max-width:" (whole.max(260.0).round()) "px" } {
            figcaption.hint { "Bytes from the rank at the left to the rank on top" }
            svg viewBox={ "0 0 " (whole + 8.0) " " (whole) } width=(whole.round()) role="img" aria-label="Bytes from rank to rank" {
                @for place in (0..side).step_by(stride as usize) {
                    text x=(middle(place)) y=(MARGIN - 8.0) text-anchor="middle" { (place * step) }
                    text x=(MARGIN - 6.0) y=(middle(place)) dy="4" text-anchor="end" { (place * step) }
                }
                g transform={ "translate(" (MARGIN) " " (MARGIN) ") scale(" (format!("{cell:.3}")) ")" } {
                    rect.ground width=(side) height=(side) {}
                    @for ([from, to], it) in &cells {
                        rect x=(to) y=(from) width="1" height="1" style={ "--level:" (length(level(it.bytes.value))) } { title {
                            (group(*from)) " to " (group(*to)) ": " (marked(it.bytes)) " in " (marked(it.messages)) " messages"
                        } }
                    }
                }
            }
            @match ends {
                Some((least, most)) if most.value > least.value => p.ramp { (figure(least)) i {} (figure(most)) @if is_wide { small { "logarithmic" } } },
                Some((each, _)) => p.ramp { "Each is " (figure(each)) },
                None => {},
            }
        }
    })
}
