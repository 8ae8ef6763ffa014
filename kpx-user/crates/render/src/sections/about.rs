//! What the reader needs in order to trust the figures.

use std::collections::HashSet;

use kpx_analysis::figure::ReportPart;
use kpx_analysis::report::{Method, Overhead, Report, Source};
use kpx_records::wording::{count, percent, plain, seconds};

use crate::document::rich_text::{Heading, RichText};
use crate::document::{Block, Section, Tone};
use crate::inputs::SectionInputs;

pub const ID: &str = "about";
const TITLE: &str = "About this trace";
const WATCHED: &str =
    "The job was only sampled; `kpx-trace -p PID` adds counts, bytes and who waits for whom.";
/// A smaller part of the cost would show as 0.00%.
const LEAST_COST: f64 = 0.00005;
/// A cost of this many times the budget is worth a word.
const OVER_BUDGET: f64 = 1.1;
/// With fewer, a share of a half is uncertain by more than ten points.
const FEW_SAMPLES: u64 = 100;
/// Three lines of the short text.
const LONGEST_WARNING: usize = 270;

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let made_by = concat!("Made by kpx ", env!("CARGO_PKG_VERSION"), ".");
    let blocks = vec![
        Heading::new(TITLE).into(),
        Block::List(notes(report).iter().map(|it| RichText::prose(it)).collect()),
        Block::Line(Tone::Hint, made_by.into()).into_detail(),
    ];
    Some(Section::new(ID, "About", blocks))
}

/// For the short text: what weakens the figures, with so many of the warnings, and then `hint`.
pub fn caveats(report: &Report, most_warnings: usize, hint: &str) -> Vec<Block> {
    let mut warnings = warnings(report);
    let more = warnings.len().saturating_sub(most_warnings);
    warnings.truncate(most_warnings);
    let cut = |text: String| match text.char_indices().nth(LONGEST_WARNING) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    };
    let hint = match more {
        0 => hint.to_owned(),
        1 => "--details adds 1 more warning, and every section.".to_owned(),
        _ => format!(
            "--details adds {} more warnings, and every section.",
            count(more as u64)
        ),
    };
    let notes = weaknesses(report).into_iter();
    let notes = notes.chain(warnings.into_iter().map(cut)).chain([hint]);
    vec![
        Heading::new(TITLE).into(),
        Block::List(notes.map(Into::into).collect()),
    ]
}

/// What the marks in a table of calls mean.
pub fn key_to_calls(report: &Report) -> String {
    if matches!(
        report.call_source(),
        Some(Source::Recorder | Source::Samples)
    ) && report.gaps.is_none()
    {
        return "~ is an estimate from samples, with its 95% interval.".to_owned();
    }
    let least = report.shed.iter().map(|it| it.share).reduce(f64::min);
    let least = least.map(|it| format!(", as little as {} of the run", percent(it)));
    format!(
        "~ is an estimate, with its 95% interval. Counts and bytes with ≥ cover only the time in which the call was probed{}; the totals may be far higher.",
        least.unwrap_or_default()
    )
}

fn warnings(report: &Report) -> Vec<String> {
    let mut seen = HashSet::new();
    let texts = report.warnings.iter().map(|it| it.trim_end_matches('.'));
    let texts = texts.filter(|it| seen.insert(*it));
    texts.map(|it| format!("Warning: {}.", plain(it))).collect()
}

/// Shed probes, a cost over the budget, and too few samples.
fn weaknesses(report: &Report) -> Option<String> {
    if report.is_imported() {
        return None;
    }
    let shed = |part: ReportPart| part.basis(report).filter(|it| it.method == Method::Windows);
    let is_recorded = report.call_source() == Some(Source::Recorder);
    let calls = match &report.shed[..] {
        [] => None,
        [only] => Some((only.call.clone(), only.share)),
        all => Some((
            format!("{} MPI functions", all.len()),
            all.iter().map(|it| it.share).fold(1.0, f64::min),
        )),
    };
    let kept = calls.as_ref().filter(|_| is_recorded).map(|(name, share)| format!("Counts and bytes are exact. To limit its cost, kpx kept single calls of {name} for {}{} of the time, so waits are estimates (~).", if report.shed.len() > 1 { "as little as " } else { "" }, percent(*share)));
    let calls = calls.filter(|_| !is_recorded);
    let switches = shed(ReportPart::Scheduler).map(|it| ("the scheduler".to_owned(), it.coverage));
    let (names, shares): (Vec<_>, Vec<_>) = calls.into_iter().chain(switches).unzip();
    let probed = shares.into_iter().reduce(f64::min).map(|least| {
        let as_little = if names.len() > 1 || !is_recorded && report.shed.len() > 1 { "as little as " } else { "" };
        format!(
            "To limit its cost, kpx probed {} for {as_little}{} of the time (~ is an estimate, ≥ a lower bound).",
            names.join(" and "),
            percent(least)
        )
    });
    let Overhead {
        estimated, budget, ..
    } = report.overhead;
    let cost = budget
        .filter(|it| estimated > OVER_BUDGET * it)
        .map(|budget| {
            let [cost, budget] = [estimated, budget].map(percent);
            format!("Tracing cost {cost}, over its budget of {budget}.")
        });
    let cure = match cost {
        None if kept.is_some() => Some("--exact keeps all.".to_owned()),
        None => probed.as_ref().map(|_| "--exact probes all.".to_owned()),
        Some(_) => (is_recorded && report.overhead.probes > estimated / 2.0).then(|| {
            "Counting the calls takes most of that; --recorder never samples them instead."
                .to_owned()
        }),
    };
    let samples = report.samples.count;
    let is_rough = (1..FEW_SAMPLES).contains(&samples);
    let rough = is_rough.then(|| format!("Estimates (~) are rough, from a sample of {samples}."));
    let watched = (report.job.watched.as_ref()).map(|_| WATCHED.to_owned());
    let sentences = Vec::from_iter(
        [watched, kept, probed, cost, cure, rough]
            .into_iter()
            .flatten(),
    );
    (!sentences.is_empty()).then(|| sentences.join(" "))
}

fn notes(report: &Report) -> Vec<String> {
    let warnings = warnings(report).into_iter();
    if report.is_imported() {
        let origin = "perf took the samples, so there are no ranks, calls or times of threads.";
        return warnings.chain([origin.to_owned()]).collect();
    }
    let mut notes = vec![cost_note(&report.overhead)];
    notes.extend(
        (report.job.watched.as_ref())
            .map(|_| WATCHED.to_owned())
            .or_else(|| source_note(report)),
    );
    if !report.shed.is_empty() {
        let calls = report.shed.iter();
        let calls = calls.map(|shed| format!("{} {}", shed.call, percent(shed.share)));
        let (what, cure) = match report.call_source() {
            Some(Source::Recorder) => ("were all counted, but kept as single calls", "keeps"),
            _ => ("were probed", "probes"),
        };
        notes.push(format!("To limit the cost, these {what} for only a part of the time: {}. --exact {cure} every call.",
            Vec::from_iter(calls).join(", ")
        ));
    }
    if report.hosts.len() > 1 && report.clock_error_s > 0.0 {
        let error = seconds(report.clock_error_s);
        notes.push(format!(
            "The hosts' clocks agree within {error}, so no shorter wait is blamed on any rank."
        ));
    }
    let samples = &report.samples;
    let cut_short = match samples.cut_short {
        0 => String::new(),
        some => format!("; {} had their stacks cut short", count(some)),
    };
    notes.extend(ReportPart::Functions.basis(report).map(|_| {
        format!(
            "{} samples, one for each {} on a CPU{cut_short}.",
            count(samples.count),
            seconds(samples.period_s)
        )
    }));
    // Where only some calls lack them, the cost hardly changes.
    let mut without = (report.ranks.iter()).filter(|it| it.return_probes == Some("none"));
    notes.extend(without.find_map(|rank| {
        let reason = rank.return_probes_withheld.as_ref()?;
        Some(format!(
            "All calls were timed without return probes, which is safer but dearer: {reason}."
        ))
    }));
    notes.extend(warnings);
    notes
}

fn source_note(report: &Report) -> Option<String> {
    let ranks = |source| {
        report
            .ranks
            .iter()
            .filter(|it| it.call_source == Some(source))
            .count()
    };
    let sources = [
        (Source::Recorder, "the recorder"),
        (Source::Probes, "probes"),
        (Source::Samples, "samples alone"),
    ];
    let used = Vec::from_iter(
        sources
            .map(|(source, name)| (name, ranks(source)))
            .into_iter()
            .filter(|it| it.1 > 0),
    );
    let how = match used[..] {
        [] => return None,
        [(only, _)] => only.to_owned(),
        _ => Vec::from_iter(
            used.iter()
                .map(|(name, ranks)| format!("{name} in {} of the ranks", count(*ranks as u64))),
        )
        .join(", and by "),
    };
    Some(format!("MPI calls were seen by {how}."))
}

fn cost_note(overhead: &Overhead) -> String {
    let budget = overhead.budget.map_or_else(
        || "no budget (--exact)".to_owned(),
        |budget| format!("a budget of {}", percent(budget)),
    );
    let parts = [
        ("probes", overhead.probes),
        ("sampling", overhead.sampling),
        ("scheduler", overhead.scheduler),
        ("collector", overhead.collector),
    ];
    let parts = parts.into_iter().filter(|it| it.1 >= LEAST_COST);
    let parts = Vec::from_iter(parts.map(|(name, share)| format!("{name} {:.2}%", 100.0 * share)));
    let colon = if parts.is_empty() { "" } else { ": " };
    let parts = parts.join(", ");
    let (cost, startup) = (percent(overhead.estimated), seconds(overhead.startup_s));
    format!(
        "Tracing cost an estimated {cost} with {budget}{colon}{parts}. Start-up took {startup} of CPU time."
    )
}
