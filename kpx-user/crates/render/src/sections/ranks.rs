//! The breakdown of the time by host, rank and thread.

use std::collections::BTreeMap;

use kpx_analysis::figure::ReportPart;
use kpx_analysis::figure::time::{TimeShares, tracing_cost};
use kpx_analysis::report::{Rank, Report, Times};
use kpx_records::wording::ranks_text;
use maud::{Markup, html};

use crate::document::bar::{BarPart, Tint};
use crate::document::marks::marked;
use crate::document::rich_text::Heading;
use crate::document::table::{CellContent, TableBuilder, TableCell, id_cell, rank_cell};
use crate::document::{Block, Section};
use crate::html::widgets::{bar, figure, legend};
use crate::inputs::SectionInputs;

/// In the order of `Times::PARTS`.
pub const TINTS: [Tint; Times::PARTS.len()] = [
    Tint::Compute,
    Tint::Mpi,
    Tint::OpenMp,
    Tint::Lock,
    Tint::Io,
    Tint::Preempted,
    Tint::Sleep,
    Tint::Tracing,
];
const RANKS_AT_EACH_END: usize = 4;
const HOSTS_AT_EACH_END: usize = 3;
/// More ranks than the first get a chart, which has at most the second's columns.
const FEW_RANKS: usize = 12;
const MOST_COLUMNS: usize = 256;
/// Up to the first, each column has its rank under it and its useful time above. More have about the second's labels.
const MOST_LABELLED: usize = 32;
const LABELS: usize = 16;
const LEAST_SHOWN: f64 = 0.001;

pub fn time_bar(shares: TimeShares, times: &Times) -> [BarPart; Times::PARTS.len()] {
    std::array::from_fn(|at| BarPart::new(TINTS[at], Times::PARTS[at].name, shares.part(times, at)))
}

/// The places among `Times::PARTS` of the parts that some of these have.
pub fn used_parts<'a>(
    shares: TimeShares,
    all: impl Iterator<Item = &'a Times> + Clone,
) -> Vec<usize> {
    let is_used = |&part: &usize| (all.clone()).any(|it| shares.part(it, part).value > LEAST_SHOWN);
    (0..Times::PARTS.len()).filter(is_used).collect()
}

/// Adds a bar, and a column for each of `parts`.
pub fn with_times<'a, T: 'a>(
    table: TableBuilder<'a, T>,
    shares: TimeShares,
    parts: &[usize],
    times: fn(&T) -> &Times,
) -> TableBuilder<'a, T> {
    let bar = move |it: &T| {
        let bar = TableCell::from(CellContent::Bar(time_bar(shares, times(it)).into()));
        bar.sorted_by(times(it).useful())
    };
    let table = table
        .left("time", bar)
        .detail()
        .right("useful", move |it| shares.useful(times(it)))
        .detail();
    (parts.iter()).fold(table, |table, &at| {
        (table.right(Times::PARTS[at].name, move |it| shares.part(times(it), at)))
            .tinted(TINTS[at])
            .detail_if(TINTS[at] == Tint::Tracing)
    })
}

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    report.ranks.first()?;
    let shares = TimeShares::of(report);
    let parts = used_parts(shares, report.ranks.iter().map(|it| &it.working_time_s));
    let keys = parts.iter().map(|&at| (TINTS[at], Times::PARTS[at].name));
    let extremes = extremes(&report.ranks);
    let by_rank = TableBuilder::new(&report.ranks)
        .heading(Heading::new("By rank").basis(ReportPart::Ranks.basis(report)))
        .brief_if(|it| report.ranks.len() > 1 && extremes.iter().any(|one| std::ptr::eq(*one, *it)))
        .left("rank", |it| rank_cell(Some(it.world), it.rank))
        .left("host", |it| it.host.clone())
        .detail_if(report.hosts.len() < 2);
    let by_rank = with_times(by_rank, shares, &parts, |it| &it.working_time_s);
    let mut blocks = vec![Block::graphic(legend(keys))];
    blocks.extend((report.ranks.len() > FEW_RANKS).then(|| Block::graphic(chart(report))));
    blocks.extend(by_host(report));
    let mut by_rank = by_rank.build();
    by_rank.selection = (extremes.len() < report.ranks.len())
        .then(|| format!("the {RANKS_AT_EACH_END} that compute most and least"));
    blocks.push(Block::Table(by_rank));
    blocks.extend(by_thread(report).map(Block::into_detail));
    Some(Section::new("ranks", "Ranks", blocks))
}

fn extremes(ranks: &[Rank]) -> Vec<&Rank> {
    let mut ranks = Vec::from_iter(ranks);
    ranks.sort_by(|a, b| (a.working_time_s.compute).total_cmp(&b.working_time_s.compute));
    if ranks.len() > 2 * RANKS_AT_EACH_END {
        ranks.drain(RANKS_AT_EACH_END..ranks.len() - RANKS_AT_EACH_END);
    }
    ranks
}

fn by_host(report: &Report) -> Option<Block> {
    let mut hosts = Vec::from_iter(report.hosts.iter().filter_map(|it| Some((it, it.time_s?))));
    hosts.get(1)?;
    hosts.sort_by(|a, b| b.1.useful().total_cmp(&a.1.useful()));
    let shares = TimeShares::of(report);
    let parts = used_parts(shares, hosts.iter().map(|it| &it.1));
    let heading = Heading::new("Hosts, the busiest first");
    let table = TableBuilder::new(hosts)
        .heading(heading.basis_as_detail(ReportPart::Ranks.basis(report)))
        .brief_ends(HOSTS_AT_EACH_END)
        .left("host", |it| it.0.name.clone())
        .left("has", |it| ranks_text(&it.0.ranks));
    let table = with_times(table, shares, &parts, |it| &it.1);
    Some(table.right("tracing cost", |it| tracing_cost(it.0)).into())
}

fn by_thread(report: &Report) -> Option<Block> {
    let threads = Vec::from_iter(report.ranks.iter().flat_map(|rank| {
        // Threads that replace each other go by the first one.
        let firsts = rank
            .threads
            .iter()
            .rev()
            .filter_map(|it| Some((it.worker?, it)));
        let firsts = BTreeMap::from_iter(firsts).into_values();
        (firsts.zip(&rank.workers)).map(|(thread, times)| (rank.rank, thread, times))
    }));
    if threads.len() == report.ranks.len() {
        return None;
    }
    let shares = TimeShares::of(report);
    let parts = used_parts(shares, threads.iter().map(|it| it.2));
    let table = TableBuilder::new(threads)
        .heading(Heading::new("By working thread").basis(ReportPart::Ranks.basis(report)))
        .left("rank", |it| id_cell(it.0))
        .left("tid", |it| id_cell(it.1.tid))
        .left("name", |it| it.1.name.clone());
    Some(with_times(table, shares, &parts, |it| it.2).into())
}

fn chart(report: &Report) -> Markup {
    let (ranks, shares) = (&report.ranks, TimeShares::of(report));
    let groups = ranks.chunks(ranks.len().div_ceil(MOST_COLUMNS));
    let is_few = groups.len() <= MOST_LABELLED;
    let stride = if is_few {
        1
    } else {
        groups.len().div_ceil(LABELS).next_power_of_two()
    };
    html! {
        p.hint { "Each rank's time" @if is_few { ", with the useful share above it and its number below" } "." }
        div.upright.labelled { @for (place, group) in groups.enumerate() {
            @let mean = Rank::mean_times(group);
            @let numbers = Vec::from_iter(group.iter().map(|it| it.rank));
            div title={ (ranks_text(&numbers)) ": " (marked(shares.useful(&mean))) " useful" } {
                @if is_few { small.over { (figure(shares.useful(&mean))) } }
                (bar(&time_bar(shares, &mean)))
                @if place % stride == 0 { small.under { (numbers[0]) } }
            }
        } }
    }
}
