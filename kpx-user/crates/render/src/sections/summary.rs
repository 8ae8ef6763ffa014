//! The first screen: how efficient the run is, where the rest went, why, and what to try.

mod efficiency;

use std::collections::BTreeMap;

use kpx_analysis::figure::profile::CpuTimeFigures;
use kpx_analysis::figure::time::{TimeShares, finding_cost, queued_share_of_mpi};
use kpx_analysis::figure::{Figure, ReportPart};
use kpx_analysis::report::{Finding, JobState, Rank, RankEnd, Report};
use kpx_records::wording::{self, capitalised, count, percent, ranks_text, seconds};
use maud::html;

use super::{about, profile, ranks, stages};
use crate::document::bar::{BarPart, Tint};
use crate::document::rich_text::{Heading, LinkTarget, RichText, rich};
use crate::document::{Block, Clue, FindingItem, LabelledPart, Layout, Length, Section, Tone};
use crate::html::{flame, widgets};
use crate::inputs::SectionInputs;
use crate::text::Screen;

/// A part below this share in every rank is detail, and the short text needs twice as much.
const LEAST_BRIEF: f64 = 0.005;
/// From this share of MPI's time, its bar says how much is waiting for a CPU.
const LEAST_QUEUED: f64 = 0.25;
/// Below this share in every rank, the title's cost of tracing says enough.
const LARGE_TRACING: f64 = 0.05;
/// The short text's summary fits a screen of this size.
const MOST_LINES: usize = 24;
const COLUMNS: u16 = 100;
/// Of the findings that do not fit.
const MOST_NAMED: usize = 3;
/// Of the different ways in which ranks ended badly.
const MOST_ENDS: usize = 3;
/// As many as fit beside the efficiencies, if no finding needs the room.
const MOST_FUNCTIONS: usize = 8;

pub fn section(SectionInputs { report, page }: SectionInputs) -> Option<Section> {
    let traced = page.map(|it| humantime::format_rfc3339_seconds(it.traced).to_string());
    let traced = traced.map(|it| it.replace('T', " ").replace('Z', " UTC"));
    let mut blocks = vec![Block::Title {
        name: rich![&report.program],
        facts: Vec::from_iter(facts(report).into_iter().chain(traced).map(Into::into)),
    }];
    blocks.extend(stages::scope(report));
    blocks.extend(warnings(report));
    let verdict = efficiency::verdict(report);
    let has_time = verdict.is_some() || report.is_imported();
    let no_time = || {
        Block::Line(
            Tone::Verdict(None),
            "The trace holds no time of any rank.".into(),
        )
    };
    let verdict = verdict.or_else(|| (!has_time).then(no_time));
    blocks.extend(verdict.into_iter().flat_map(|it| [Block::Gap, it]));
    let mut columns = Vec::new();
    if !report.is_imported() {
        let mut first = vec![efficiency::card(report)];
        first.extend(stages::line(report).into_iter().chain([time_card(report)]));
        columns.push(first);
    }
    let above = blocks.iter().chain(columns.iter().flatten());
    let room = MOST_LINES.saturating_sub(lines(above));
    columns.push(vec![findings_card(report, room), functions_card(report)]);
    let columns = (columns.into_iter()).map(|it| Block::Group(Layout::Stacked, it));
    let columns = Block::Group(Layout::SideBySide, columns.collect());
    blocks.push(if has_time {
        columns
    } else {
        columns.into_detail()
    });
    Some(Section::new("summary", "Summary", blocks))
}

/// On a screen of the usual width.
fn lines<'a>(blocks: impl IntoIterator<Item = &'a Block>) -> usize {
    let screen = Screen {
        width: Some(COLUMNS),
        ..Screen::default()
    };
    screen.draw_blocks(blocks).lines().count()
}

fn facts(report: &Report) -> [String; 4] {
    if let Some(memory) = report.memory.as_ref().filter(|it| it.is_imported()) {
        let host = report.hosts.first().map_or("", |host| &host.name);
        return [
            host.to_owned(),
            seconds(report.elapsed_s),
            format!("{} samples", count(memory.counts.samples)),
            "imported from perf".to_owned(),
        ];
    }
    let hosts = Vec::from_iter(report.hosts.iter().filter(|it| !it.ranks.is_empty()));
    let place = match hosts[..] {
        [only] => only.name.clone(),
        _ => format!("{} hosts", count(hosts.len() as u64)),
    };
    let ranks = match (report.ranks.len(), report.untraced_ranks()) {
        (0, _) => "no ranks".to_owned(),
        (seen, unseen @ 1..) => {
            let [seen, all] = [seen, seen + unseen].map(|it| count(it as u64));
            format!("{seen} of {all} ranks on {place}")
        }
        (1, _) => format!("1 rank on {place}"),
        (many, _) => format!("{} ranks on {place}", count(many as u64)),
    };
    let mpi = report.ranks.iter().find_map(|rank| rank.mpi.as_deref());
    [
        ranks,
        seconds(report.elapsed_s),
        mpi.unwrap_or("no MPI").to_owned(),
        format!("tracing cost {}", percent(report.overhead.estimated)),
    ]
}

fn warnings(report: &Report) -> Vec<Block> {
    let warning = |before: &str, link: &str| {
        let link = rich![link].linked(LinkTarget::Section(about::ID));
        Block::Line(Tone::Warning, rich![before, link, "."])
    };
    let mut blocks = Vec::new();
    let is_running = (report.job.watched.as_ref()).is_some_and(|it| it.state != JobState::Ended);
    if !report.complete && !is_running {
        blocks.push(warning(
            "This report is partial; see ",
            "the warnings at its end",
        ));
    }
    let ends = bad_ends(&report.ranks).into_iter().enumerate();
    blocks.extend(
        ends.map(|(place, it)| match Block::Line(Tone::Warning, it.into()) {
            line if place < MOST_ENDS => line,
            line => line.only_in(Length::Full),
        }),
    );
    if report.complete && !report.warnings.is_empty() {
        blocks.push(warning("There are ", "warnings about this trace").into_detail());
    }
    blocks
}

/// The ranks that ended otherwise than well.
fn bad_ends(ranks: &[Rank]) -> Vec<String> {
    let mut groups = BTreeMap::<&RankEnd, Vec<u32>>::new();
    for rank in ranks.iter().filter(|rank| {
        rank.end.signal.is_some()
            || rank.end.status.is_some_and(|status| status != 0)
            || rank.end.in_call.is_some()
    }) {
        groups.entry(&rank.end).or_default().push(rank.rank);
    }
    let sentence = |(end, numbers): (&RankEnd, Vec<u32>)| {
        let how = match (end.signal, end.status) {
            (Some(signal), _) => format!(
                "died of {}",
                nix::sys::signal::Signal::try_from(signal)
                    .map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
            ),
            (None, Some(status)) => format!("exited with status {status}"),
            (None, None) => "exited".to_owned(),
        };
        let inside = end.in_call.as_ref().map(|call| format!(" in {call}"));
        let who = capitalised(&ranks_text(&numbers));
        format!("{who} {how}{}.", inside.unwrap_or_default())
    };
    groups.into_iter().map(sentence).collect()
}

fn card(id: &'static str, heading: Heading, content: Block) -> Block {
    let heading = Block::from(heading).into_detail();
    Block::Group(Layout::Card(id), vec![Block::Gap, heading, content])
}

/// The mean of the ranks' working threads, and the extremes where they differ.
fn time_card(report: &Report) -> Block {
    let shares = TimeShares::of(report);
    let labelled = |place: usize, part: BarPart, length: Length| {
        let by_rank = report.ranks.iter();
        let by_rank = by_rank.map(|it| (shares.part(&it.working_time_s, place), it.rank));
        let order = |a: &(Figure, u32), b: &(Figure, u32)| a.0.value.total_cmp(&b.0.value);
        let (least, most) = (by_rank.clone().min_by(order)?, by_rank.max_by(order)?);
        let at = |(share, rank): (Figure, u32)| rich![share, format!(" (rank {rank})")];
        let differ = most.0.value - least.0.value >= 4.0 * LEAST_BRIEF;
        let range = differ.then(|| rich!["from ", at(least), " to ", at(most)]);
        let queued = (part.tint == Tint::Mpi).then(|| queued_share_of_mpi(report));
        let queued = queued.filter(|it| it.known().is_some_and(|share| share >= LEAST_QUEUED));
        let queued = queued.map(|it| rich![it, " of it is waiting for a CPU"]);
        Some(LabelledPart {
            part,
            remark: rich![queued.or(range)],
            is_detail: match length {
                Length::Short if part.tint == Tint::Tracing => most.0.value < LARGE_TRACING,
                Length::Short => most.0.value < 2.0 * LEAST_BRIEF,
                Length::Full => most.0.value < LEAST_BRIEF,
            },
        })
    };
    let parts = ranks::time_bar(shares, &Rank::mean_times(&report.ranks));
    let bars = [Length::Short, Length::Full].map(|length| {
        let parts = parts.iter().enumerate();
        Block::Bars(
            parts
                .filter_map(|(place, &it)| labelled(place, it, length))
                .collect(),
        )
        .only_in(length)
    });
    let bars = Block::Group(Layout::Stacked, bars.into());
    card("time", Heading::new("Where the time went"), bars)
}

fn cost(report: &Report, finding: &Finding) -> RichText {
    let cost = finding_cost(finding);
    rich![cost, " (", cost.share_of(report.elapsed_s), ")"]
}

/// The short text has as many findings in full as fit `room` lines, and names the others.
fn findings_card(report: &Report, room: usize) -> Block {
    let item = |finding: &Finding| {
        let site = finding.waiting_site.as_ref().or(finding.site.as_ref());
        let line = site.and_then(|it| LinkTarget::source_line(it.file.as_deref(), it.line));
        let sections = finding.kind.sections().iter().copied();
        FindingItem {
            title: finding.kind.title(),
            cost: cost(report, finding),
            message: rich![&finding.message],
            advice: RichText::prose(&finding.advice),
            clue: Clue {
                symptom: finding.kind.symptom(),
                ranks: finding.ranks.clone(),
                function: site
                    .and_then(|it| it.function.as_deref())
                    .map(flame::whole_name),
                caller: site.map(wording::site),
            },
            evidence: (line.into_iter().chain(sections.map(LinkTarget::Section))).collect(),
        }
    };
    let first = |shown: usize| {
        let (shown, rest) = report.findings.split_at(shown);
        let named = |it: &Finding| {
            rich![
                it.kind.title(),
                " ",
                finding_cost(it).share_of(report.elapsed_s)
            ]
        };
        let also = RichText::joined(rest.iter().take(MOST_NAMED).map(named), ", ");
        let more =
            (rest.len() > MOST_NAMED).then(|| format!(" and {} more", rest.len() - MOST_NAMED));
        let also = (!rest.is_empty())
            .then(|| Block::labelled(Tone::Normal, "Also: ", rich![also, more, "."]));
        let shown = Block::Findings(shown.iter().map(item).collect());
        Block::Group(Layout::Stacked, [shown].into_iter().chain(also).collect())
    };
    let all = report.findings.len();
    // A gap comes before them.
    let fitting = (1..=all.min(room))
        .rev()
        .find(|&it| lines([&first(it)]) < room);
    let content = match fitting.unwrap_or(1) {
        _ if all == 0 => Block::line(format!("No finding: {}.", report.why_no_finding())),
        shown if shown == all => first(all),
        shown => {
            let both = [
                first(shown).only_in(Length::Short),
                first(all).only_in(Length::Full),
            ];
            Block::Group(Layout::Stacked, both.into())
        }
    };
    let heading = Heading::new("Findings, the costliest first");
    card("findings", heading, content)
}

fn functions_card(report: &Report) -> Block {
    let functions = report.profile.own_functions();
    let all_s: f64 = functions.iter().map(|it| it.time.self_s).sum();
    let rows = (MOST_FUNCTIONS.saturating_sub(2 * report.findings.len())).max(3);
    let shown = functions.iter().take(rows);
    let chart = html! { @for it in shown.filter(|it| it.time.own_s > 0.0) {
        @let tint = if it.name.starts_with("MPI_") { Tint::Mpi } else { Tint::Compute };
        @let share = CpuTimeFigures::of(&it.time).own.share_of(all_s);
        div.factor {
            (widgets::function(&it.name))
            (widgets::bar(&[BarPart::new(tint, "own time", share)]))
            b { (widgets::figure(share)) }
        }
    } };
    let link = rich!["Functions"].linked(LinkTarget::Section(profile::ID));
    let heading = Heading::new(rich![link, " with the most CPU time"]);
    let heading = heading.basis(ReportPart::Functions.basis(report));
    let card = (all_s > 0.0).then(|| card("hottest", heading, Block::graphic(chart)));
    Block::Detail(Vec::from_iter(card))
}

#[cfg(test)]
mod tests {
    use kpx_analysis::fixture::{message, whole_run};
    use kpx_analysis::{AnalysisState, build_report};

    use super::*;

    #[test]
    fn the_bar_of_mpi_says_if_much_of_it_is_waiting_for_a_cpu() {
        let mut analysis = AnalysisState::default();
        let calls = vec![vec![message("MPI_Recv", 0, [1, 100])]];
        (whole_run(calls).into_iter()).for_each(|it| analysis.take(it));
        let mut report = build_report(&analysis);
        for (share, is_said) in [(0.1, false), (0.8, true)] {
            report.ranks[0].queued_in_mpi_s = share * report.ranks[0].working_time_s.mpi;
            let text = Screen::default().draw_blocks([&time_card(&report)]);
            assert_eq!(
                text.contains("0% of it is waiting for a CPU"),
                is_said,
                "{text}"
            );
        }
    }

    #[test]
    fn findings_that_do_not_fit_the_screen_are_only_named() {
        let calls = vec![
            vec![message("MPI_Send", 1, [99, 100])],
            vec![message("MPI_Recv", 0, [1, 100])],
        ];
        let mut analysis = AnalysisState::default();
        whole_run(calls)
            .into_iter()
            .for_each(|it| analysis.take(it));
        let mut report = build_report(&analysis);
        for _ in 0..9 {
            report
                .findings
                .push(build_report(&analysis).findings.remove(0));
        }
        let blocks = || {
            section(SectionInputs {
                report: &report,
                page: None,
            })
            .unwrap()
            .blocks
        };
        let draw = |blocks: Vec<Block>| Screen::default().draw(&blocks.into());
        let short = draw(blocks().into_iter().map(Block::shortened).collect());
        assert!(
            (18..=MOST_LINES).contains(&short.lines().count()),
            "{short}"
        );
        assert!(
            short.lines().all(|it| it.chars().count() <= COLUMNS.into()),
            "{short}"
        );
        assert!(short.contains("Also: Load imbalance"), "{short}");
        assert!(draw(blocks()).contains("10. Load imbalance costs"));
    }
}
