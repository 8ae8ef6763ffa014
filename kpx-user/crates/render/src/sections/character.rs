//! What kind of program a run is: its bound, its phases, and the sizes of its bursts and messages.

use kpx_analysis::character::{Bottleneck, Characterization, HistogramBin, LoopPhase, Pattern};
use kpx_analysis::figure::character::{ClassFigures, PhaseFigures, bound_shares};
use kpx_analysis::figure::waits::share_without_cpu;
use kpx_analysis::figure::{Figure, ReportPart};
use kpx_analysis::report::{Method, Report};
use kpx_records::wording::{bytes, seconds};
use maud::{Markup, html};

use crate::document::bar::{BarPart, Tint};
use crate::document::marks::marked;
use crate::document::rich_text::{Heading, RichText, rich};
use crate::document::table::TableBuilder;
use crate::document::{Block, Section};
use crate::html::widgets::{bar, legend, length};
use crate::inputs::SectionInputs;

const BRIEF_PHASES: usize = 5;
const MOST_CLASSES: usize = 4;
const MOST_NAMED_CALLS: usize = 4;
/// A phase or a class with a smaller share gets no row, and a part of the run no mention.
const LEAST_ROW: f64 = 0.05;
const LEAST_PART: f64 = 0.01;
/// Windows close in bursts of calls, so the distributions are given only if so much was seen.
const LEAST_SEEN: f64 = 0.95;
/// The probes cannot tell shorter bursts apart.
const SHORTEST_BURST_S: f64 = 1e-6;

struct Distribution<'a> {
    title: &'static str,
    /// Of its histograms by count and by total.
    captions: [&'static str; 2],
    /// What its classes' totals are of.
    total: &'static str,
    tint: Tint,
    classes: &'a [HistogramBin],
    bound_text: fn(f64) -> String,
    /// Whether a class can earn a row by its count alone.
    counts_matter: bool,
}

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let character = report.characterization.as_ref()?;
    let basis = ReportPart::Characterization.basis(report);
    // Time in calls without a CPU would pass for latency or bandwidth.
    let shares = (character.shares).filter(|_| report.waits.without_cpu.is_none());
    let parts = shares.map(|shares| {
        let [compute, imbalance, latency, bandwidth] = bound_shares(shares);
        [
            BarPart::new(Tint::Compute, "compute", compute),
            BarPart::new(Tint::Wait, "imbalance", imbalance),
            BarPart::new(Tint::OpenMp, "latency", latency),
            BarPart::new(Tint::Mpi, "bandwidth", bandwidth),
        ]
    });
    let subheading = |title: &str| Block::from(Heading::new(title).basis(basis)).into_detail();
    // The bound is an estimate even where every call was seen.
    let windows = basis.filter(|it| it.method == Method::Windows);
    let is_seen = basis.is_some_and(|it| it.coverage >= LEAST_SEEN);
    let sentences = summary(report, character, parts, is_seen);
    let mut blocks = vec![Heading::new("Characterization").basis(windows).into()];
    let has_sentences = !sentences.is_empty();
    blocks.extend(has_sentences.then(|| Block::paragraph(RichText::joined(sentences, " "))));
    blocks.extend(parts.map(|it| {
        Block::graphic(html! { div.thick { (bar(&it)) } (legend(it.map(|it| (it.tint, it.name)))) })
    }));
    let heavy = &character.phases[..character
        .phases
        .partition_point(|it| it.weight >= LEAST_ROW)];
    if !heavy.is_empty() {
        blocks.extend([subheading("Phases"), phases(report, heavy)]);
    }
    blocks.extend([
        subheading("Distributions"),
        distributions(report, character, is_seen),
    ]);
    if !has_sentences && heavy.is_empty() && !is_seen {
        blocks = vec![Block::Detail(blocks)];
    }
    Some(Section::new("character", "Character", blocks))
}

fn summary(
    report: &Report,
    character: &Characterization,
    parts: Option<[BarPart; 4]>,
    is_seen: bool,
) -> Vec<RichText> {
    let bound = character.bound.zip(parts).map(|(bound, parts)| {
        let lead = match bound {
            // A loss can be worth a finding, and yet too small to be the bound.
            Bottleneck::Compute if !report.findings.is_empty() => "Parts of the run: ",
            Bottleneck::Compute => "Bound by compute: ",
            Bottleneck::Imbalance => "Bound by imbalance: ",
            Bottleneck::Latency => "Bound by latency: ",
            Bottleneck::Bandwidth => "Bound by bandwidth: ",
        };
        let parts = parts.into_iter().filter(|it| it.share.value >= LEAST_PART);
        let shares = RichText::joined(parts.map(|it| rich![it.name, " ", it.share]), ", ");
        rich![lead, shares, "."]
    });
    let without_cpu = share_without_cpu(report).map(|share| {
        rich![
            "The ranks wait for a CPU for ",
            share,
            " of the run, so their calls do not tell what bounds it."
        ]
    });
    let sides = character.grid.iter().flatten().map(u32::to_string);
    let grid = Vec::from_iter(sides).join(" × ");
    // Two ranks have no shape to speak of.
    let pattern =
        character
            .pattern
            .filter(|_| report.ranks.len() > 2)
            .map(|pattern| match pattern {
                Pattern::Ring => rich!["The ranks form a ring."],
                Pattern::Pair | Pattern::Chain => rich!["The ranks form a chain."],
                Pattern::Stencil2d => rich![format!("The ranks form a 2D stencil of {grid}.")],
                Pattern::Stencil3d => rich![format!("The ranks form a 3D stencil of {grid}.")],
                Pattern::AllToAll => rich!["The ranks communicate all-to-all."],
                Pattern::MasterWorkers => rich!["The ranks are a master and its workers."],
                Pattern::Collective => rich!["The ranks communicate mostly in collectives."],
                Pattern::Irregular => rich!["The ranks communicate irregularly."],
            });
    let phases = (is_seen && character.phases.is_empty()).then(|| rich!["No phase repeats."]);
    [bound.or(without_cpu), pattern, phases]
        .into_iter()
        .flatten()
        .collect()
}

fn phases(report: &Report, phases: &[LoopPhase]) -> Block {
    TableBuilder::new(phases)
        .brief_first(BRIEF_PHASES)
        .left("phase", |it| call_names(it))
        .left("from", |it| it.calls.first().map(|it| &it.site))
        .right("weight", |it| PhaseFigures::of(report, it).weight)
        .right("iterations", |it| PhaseFigures::of(report, it).iterations)
        .right("each", |it| PhaseFigures::of(report, it).time_each)
        .into()
}

/// `Irecv, Send, Wait`.
fn call_names(phase: &LoopPhase) -> String {
    let mut names = Vec::new();
    for name in (phase.calls.iter()).map(|it| it.call.trim_start_matches("MPI_")) {
        names.extend((!names.contains(&name)).then_some(name));
    }
    if names.len() > MOST_NAMED_CALLS {
        names.splice(MOST_NAMED_CALLS.., ["…"]);
    }
    names.join(", ")
}

fn distributions(report: &Report, character: &Characterization, is_seen: bool) -> Block {
    let bursts = &character.compute_bursts;
    let resolved = &bursts[bursts.partition_point(|it| it.from < SHORTEST_BURST_S)..];
    let both = [
        Distribution {
            title: "compute bursts",
            captions: [
                "How long the work between two MPI calls lasts",
                "Which of those lengths have most of the time",
            ],
            total: "time",
            tint: Tint::Compute,
            classes: if is_seen { resolved } else { &[] },
            bound_text: seconds,
            counts_matter: false,
        },
        Distribution {
            title: "message sizes",
            captions: [
                "How large the messages are",
                "Which of those sizes have most of the bytes",
            ],
            total: "bytes",
            tint: Tint::Mpi,
            classes: &character.message_sizes,
            bound_text: |it| bytes(it as u64),
            counts_matter: true,
        },
    ];
    Block::Graphic {
        html: html! { div.histograms { @for it in &both { (it.histograms(report)) } } },
        alternative: (both.iter().filter(|_| is_seen))
            .map(|it| it.largest_classes(report))
            .collect(),
    }
}

impl Distribution<'_> {
    fn range(&self, class: &HistogramBin) -> String {
        match class.from > 0.0 {
            true => [class.from, class.to].map(self.bound_text).join(" to "),
            false => "empty".to_owned(),
        }
    }

    fn largest_classes(&self, report: &Report) -> Block {
        let figures = |class: &HistogramBin| ClassFigures::of(report, class, self.classes);
        let weight = |class: &HistogramBin| {
            let it = figures(class);
            let by_count = if self.counts_matter {
                it.share_of_count.value
            } else {
                0.0
            };
            by_count.max(it.share_of_total.value)
        };
        let mut shown = Vec::from_iter(self.classes.iter().filter(|it| weight(it) >= LEAST_ROW));
        shown.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
        shown.truncate(MOST_CLASSES);
        shown.sort_by(|a, b| a.from.total_cmp(&b.from));
        TableBuilder::new(shown)
            .left(self.title, |it| self.range(it))
            .right("count", |it| figures(it).count)
            .right(&format!("of {}", self.total), |it| {
                figures(it).share_of_total
            })
            .into()
    }

    /// One by count and one by total, on an axis on which each step doubles.
    fn histograms(&self, report: &Report) -> Markup {
        let Some((first, last)) = self.classes.first().zip(self.classes.last()) else {
            return Markup::default();
        };
        let step = |class: &HistogramBin| (class.to / first.to).log2().round() as usize;
        let figures = |class: &HistogramBin| ClassFigures::of(report, class, self.classes);
        type Weight = fn(ClassFigures) -> Figure;
        let weights: [(&str, Weight); 2] = [
            ("count", |it| it.share_of_count),
            (self.total, |it| it.share_of_total),
        ];
        html! { @for ((name, weight), caption) in weights.into_iter().zip(self.captions) {
            @let most = self.classes.iter().map(|it| weight(figures(it)).value).fold(0.0, f64::max);
            figure {
                figcaption { (caption) }
                div.upright { @for place in 0..=step(last) {
                    @if let Some(it) = self.classes.iter().find(|it| step(it) == place) {
                        @let share = weight(figures(it));
                        div title={ (self.range(it)) ": " (marked(figures(it).count)) ", " (marked(share)) " of the " (name) } {
                            span.bar.hatched[!share.is_exact()] {
                                i class=(self.tint.name()) style={ "flex-basis:" (length(share.value / most)) } {}
                            }
                        }
                    } @else { div { span.bar {} } }
                } }
                p.axis { @for bound in [first.from, last.to] { span { ((self.bound_text)(bound)) } } }
            }
        } }
    }
}

#[cfg(test)]
mod tests {
    use kpx_analysis::AnalysisState;
    use kpx_analysis::character::BottleneckShares;
    use kpx_records::{Content, Header};

    use super::*;
    use crate::text::Screen;

    #[test]
    fn ranks_that_lack_cpus_are_not_bound_by_bandwidth() {
        let mut analysis = AnalysisState::default();
        analysis.take(Content::Header(Header::default()));
        let mut report = kpx_analysis::build_report(&analysis);
        report.characterization = Some(Characterization {
            bound: Some(Bottleneck::Bandwidth),
            shares: Some(BottleneckShares {
                compute: 0.1,
                imbalance: 0.3,
                latency: 0.0,
                bandwidth: 0.6,
            }),
            pattern: None,
            grid: None,
            phases: Vec::new(),
            compute_bursts: Vec::new(),
            message_sizes: Vec::new(),
        });
        let text = |report: &Report| {
            Screen::default().draw_blocks(
                &section(SectionInputs { report, page: None })
                    .unwrap()
                    .blocks,
            )
        };
        assert!(text(&report).contains("Bound by bandwidth"));
        report.waits.without_cpu = Some(0.88);
        let text = text(&report);
        assert!(text.contains("for a CPU for ~88%"), "{text}");
        assert!(!text.contains("bandwidth"), "{text}");
    }
}
