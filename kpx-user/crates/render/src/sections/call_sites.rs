//! MPI calls by where they are made, and the histograms of their sizes.

use kpx_analysis::figure::ReportPart;
use kpx_analysis::figure::calls::size_histograms;
use kpx_analysis::report::CallSite;
use kpx_records::wording::{bytes, plain, ranks_text};
use maud::{Markup, html};

use super::calls::{is_telling, with_totals};
use crate::document::bar::Tint;
use crate::document::marks::marked;
use crate::document::rich_text::{Heading, RichText, rich};
use crate::document::table::{BRIEF_ROWS, TableBuilder};
use crate::document::{Block, Section};
use crate::html::widgets::{figure, gauge};
use crate::inputs::SectionInputs;

const MOST_HISTOGRAMS: usize = 12;

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let basis = ReportPart::CallSites.basis(report);
    // Without lines, only their addresses tell a function's calls apart.
    let address = |one: &CallSite| {
        let is_twin = |it: &CallSite| {
            it.call == one.call
                && it.site.function == one.site.function
                && it.site.offset != one.site.offset
        };
        let has_twin = report.call_sites.iter().take(2 * BRIEF_ROWS).any(is_twin);
        let offset = one
            .site
            .offset
            .filter(|_| one.site.line.is_none() && has_twin);
        offset.map(|it| format!(" at {it:#x}"))
    };
    let table = TableBuilder::new(&report.call_sites)
        .heading(Heading::new("Call sites").basis_as_detail(basis))
        .brief_if(|it| is_telling(report, &it.totals))
        .brief_top(BRIEF_ROWS, "dearest")
        .left("call", |it| &it.call)
        .left("from", |it| {
            rich![RichText::caller(&it.call, &it.site), address(it)]
        })
        .left("on", |it| ranks_text(&it.ranks))
        .detail();
    let mut blocks = vec![with_totals(table, report, true, |it| &it.totals).into()];
    blocks.extend(histograms(&report.call_sites).map(|it| {
        let heading = Heading::new("How many calls move how much data").basis(basis);
        Block::Detail(vec![heading.into(), Block::graphic(it)])
    }));
    Some(Section::new("calls", "Call sites", blocks))
}

/// One a call, all on the same axis, on which each step doubles the size.
fn histograms(sites: &[CallSite]) -> Option<Markup> {
    let mut calls = size_histograms(sites);
    calls.retain(|it| it.counts.keys().any(|&bits| bits > 0));
    calls.truncate(MOST_HISTOGRAMS);
    let widest = *calls.iter().flat_map(|it| it.counts.keys()).max()?;
    let from = |bits: u32| bytes(bits.checked_sub(1).map_or(0, |it| 1 << it.min(63)));
    let range = |bits: u32| match bits {
        0 => "no data".to_owned(),
        _ => format!("{} to {}", from(bits), from(bits + 1)),
    };
    Some(html! { div.histograms { @for it in &calls {
        @let (&usual, &most) = it.counts.iter().max_by(|a, b| a.1.value.total_cmp(&b.1.value))?;
        figure {
            figcaption { (plain(it.call)) small { "most often " (range(usual)) ": " (figure(most)) " calls" } }
            div.upright { @for bits in 0..=widest { @match it.counts.get(&bits) {
                Some(&calls) => div title={ (marked(calls)) " calls with " (range(bits)) } { (gauge(Tint::Mpi, calls.share_of(most.value))) },
                None => div title={ "none seen with " (range(bits)) } { span.bar {} },
            } } }
            p.axis { @for bits in [0, widest / 2, widest] { span { (from(bits)) } } }
        }
    } } })
}
