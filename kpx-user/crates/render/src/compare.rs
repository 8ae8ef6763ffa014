//! A comparison of runs.

mod graphics;

use kpx_analysis::compare::{ComparedRun, ComparedTime, Comparison, Growth, Scaling, WorkBasis};
use kpx_analysis::figure::compare::{actual_and_ideal_time, time_in_run};
use kpx_analysis::flames::FlameTree;
use kpx_analysis::report::Times;
use kpx_records::wording::{self, brief, count, percent, seconds};

use crate::document::bar::Tint;
use crate::document::marks::sign;
use crate::document::rich_text::{Heading, RichText, rich};
use crate::document::table::{BRIEF_ROWS, TableBuilder, TableCell};
use crate::document::{Block, Document, Layout, Section, Tone};
use crate::html::{self, anchors::Anchors};
use kpx_analysis::figure::Certainty;

/// A row that is never this share of the first run's time is left out.
const LEAST_SHOWN: f64 = 0.002;

pub fn document(comparison: &Comparison) -> Document {
    build(comparison, &[])
}

/// `on_cpu` has each run's stacks, in the comparison's order.
pub fn page(comparison: &Comparison, on_cpu: &[FlameTree]) -> String {
    let title = format!(
        "{} · kpx comparison",
        wording::plain(&comparison.runs[0].program)
    );
    html::draw(&build(comparison, on_cpu), &title, &Anchors::default())
}

fn build(comparison: &Comparison, on_cpu: &[FlameTree]) -> Document {
    let title = |(label, run): (&String, &ComparedRun)| Block::Title {
        name: rich![label, ": ", &run.recording],
        facts: vec![
            rich![&run.program],
            rich![ranks(run.ranks as u64)],
            rich![seconds(run.elapsed_s)],
        ],
    };
    let labels = labels(comparison);
    let mut summary = Vec::from_iter(labels.iter().zip(&comparison.runs).map(title));
    let figures = vec![
        graphics::times(comparison, &labels),
        efficiencies(comparison),
    ];
    summary.extend([
        Block::Gap,
        verdict(comparison),
        Block::Gap,
        Block::Group(Layout::Card("runs"), figures),
    ]);
    let scaling = scaling_notes(comparison)
        .into_iter()
        .flatten()
        .chain(graphics::scaling(comparison));
    let category = |row: &ComparedTime| {
        let part = Times::PARTS.iter().find(|it| it.key == row.name);
        rich![part.map(|it| it.name)]
    };
    let function = |row: &ComparedTime| RichText::function(&row.name);
    let call_site = |row: &ComparedTime| rich![&row.name, " in ", row.site.as_ref()];
    let warnings = comparison.warnings.iter();
    let changes = vec![
        changes(comparison, "category", &comparison.categories, category),
        changes(comparison, "function", &comparison.functions, function),
        changes(comparison, "call site", &comparison.call_sites, call_site),
    ];
    let notes = vec![
        Block::Gap,
        Block::line("Times are a rank's mean, and ~ marks an estimate."),
        Block::List(
            warnings
                .map(|it| rich!["Warning: ", RichText::prose(it), "."])
                .collect(),
        ),
    ];
    let flames = graphics::flames(comparison, &labels, on_cpu);
    Document {
        sections: vec![
            Section::new("summary", "Summary", summary),
            Section::new("scaling", "Scaling", scaling.collect()),
            Section::new("flames", "Flame graphs", Vec::from_iter(flames)),
            Section::new("changes", "Changes", changes),
            Section::new("about", "About", notes),
        ],
    }
}

fn mark(is_exact: bool) -> &'static str {
    if is_exact {
        ""
    } else {
        sign(Certainty::Estimated { error: None })
    }
}

fn ranks(number: u64) -> String {
    format!(
        "{} rank{}",
        count(number),
        if number == 1 { "" } else { "s" }
    )
}

fn labels(comparison: &Comparison) -> Vec<String> {
    match (&comparison.scaling, comparison.runs.len()) {
        (None, 2) => vec!["before".into(), "after".into()],
        (None, runs) => (1..=runs).map(|it| format!("run {it}")).collect(),
        (Some(_), _) => Vec::from_iter(comparison.runs.iter().map(|it| format!("p={}", it.ranks))),
    }
}

fn verdict(comparison: &Comparison) -> Block {
    let (first, last) = (
        &comparison.runs[0],
        &comparison.runs[comparison.runs.len() - 1],
    );
    let (Some(from_s), Some(to_s), Some(speedup)) = (first.time_s, last.time_s, last.speedup)
    else {
        return Block::line("The speed-up is unknown; see the warning at the end.");
    };
    let (from, to) = (seconds(from_s), seconds(to_s));
    let how = match speedup {
        ..0.995 => format!("{:.2}× slower", 1.0 / speedup),
        ..1.005 => "As fast".to_owned(),
        _ => format!("{speedup:.2}× faster"),
    };
    let basis = match comparison.work {
        WorkBasis::CallCounts => "for the same work, estimated from the counts of MPI calls",
        _ => "for the whole run",
    };
    let rest = format!(": from {from} to {to} {basis}.");
    let tint = match speedup {
        ..0.995 => Tint::Poor,
        ..1.005 => Tint::Fair,
        _ => Tint::Good,
    };
    Block::labelled(
        Tone::Verdict(Some(tint)),
        "",
        rich![rich![how].strong(), rest],
    )
}

fn efficiencies(comparison: &Comparison) -> Block {
    let runs = &comparison.runs;
    let of = |figure: fn(&ComparedRun) -> Option<f64>| Vec::from_iter(runs.iter().map(figure));
    let scaled = |figures: fn(&Scaling) -> &Vec<f64>| {
        let figures = comparison.scaling.iter().flat_map(figures);
        Vec::from_iter(figures.copied().map(Some))
    };
    let rows = [
        ("overall efficiency", of(|it| it.efficiency.overall)),
        ("global efficiency", scaled(|it| &it.global_efficiency)),
        ("parallel efficiency", of(|it| it.efficiency.parallel)),
        ("  load balance", of(|it| it.efficiency.load_balance)),
        ("  communication", of(|it| it.efficiency.communication)),
        ("    serialization", of(|it| it.efficiency.serialization)),
        ("    transfer", of(|it| it.efficiency.transfer)),
        ("on a CPU", of(|it| it.efficiency.on_cpu)),
        (
            "computation scalability",
            scaled(|it| &it.computation_scalability),
        ),
    ];
    let row = |name: &'static str, values: &[Option<f64>], show: fn(f64) -> String| {
        let cells = values.iter().map(|it| it.map_or("?".to_owned(), show));
        (values.iter().any(Option::is_some)).then(|| (name, Vec::from_iter(cells)))
    };
    let timed = [
        row("time", &of(|it| it.time_s), seconds),
        row("speed-up", &of(|it| it.speedup), |it| format!("{it:.2}×")),
    ];
    let is_exact = comparison.categories.iter().all(|it| it.exact);
    let share: fn(f64) -> String = match is_exact {
        true => percent,
        false => |it| format!("{}{}", mark(false), percent(it)),
    };
    let shares = rows.iter().map(|(name, values)| row(name, values, share));
    let mut table = TableBuilder::new(timed.into_iter().chain(shares).flatten())
        .in_fixed_order()
        .left("", |it| it.0);
    for (run, label) in labels(comparison).iter().enumerate() {
        table = table.right(label, move |it| it.1.get(run).cloned());
    }
    table.into()
}

fn scaling_notes(comparison: &Comparison) -> Option<[Block; 2]> {
    let scaling = comparison.scaling.as_ref()?;
    let (fit, limit) = (scaling.fit?, scaling.half_efficiency.as_ref()?);
    let growth = match fit.overhead_growth {
        Growth::Log => "log2 p",
        Growth::SquareRoot => "(√p - 1)",
        Growth::Linear => "(p - 1)",
    };
    let [serial, parallel, overhead] = [fit.serial_s, fit.parallel_s, fit.overhead_s].map(seconds);
    let (runs, error) = (comparison.runs.len(), percent(fit.worst_error));
    let mut notes = vec![format!(
        "On p ranks the time is {serial} serial + {parallel} / p + {overhead} × {growth} overhead. This fits the {runs} runs within {error}."
    )];
    let shown = |it: Option<u32>| it.map_or("over a million".to_owned(), |it| count(it.into()));
    let falls = match limit.ranks {
        Some(0) => "Efficiency is under 50% on any number of ranks".to_owned(),
        Some(number) => format!("Efficiency falls under 50% beyond {}", ranks(number.into())),
        None => "Efficiency stays over 50% up to a million ranks".to_owned(),
    };
    let range = if limit.low == limit.high {
        String::new()
    } else {
        let (low, high) = (shown(limit.low), shown(limit.high));
        format!(" ({low} to {high}, by how the overhead grows)")
    };
    let kind = ["an interpolation", "an extrapolation"][usize::from(limit.extrapolated)];
    notes.push(format!(
        "{falls}{range}. This is {kind}, not a measurement."
    ));
    let largest = ranks(comparison.runs[runs - 1].ranks as u64);
    let mut notes = Vec::from_iter(notes.into_iter().map(RichText::from));
    notes.extend(scaling.worst_function.iter().map(|it| {
        let [time, ideal] = actual_and_ideal_time(it);
        let lead = format!(
            "{} stops scaling: on {largest} it takes up to ",
            brief(&it.name)
        );
        rich![lead, time, ", where ", ideal, " would be ideal."]
    }));
    notes.extend(scaling.worst_call.iter().map(|it| {
        let call = wording::call_at(&it.name, &it.site.clone().unwrap_or_default());
        let time = seconds(it.time_s);
        rich![format!(
            "The call that grows most is {call}: {time} a rank on {largest}."
        )]
    }));
    let heading = Heading::new("Scaling, if all runs solve the same problem");
    Some([heading.into(), Block::List(notes)])
}

fn changes(
    comparison: &Comparison,
    kind: &str,
    rows: &[ComparedTime],
    name: fn(&ComparedTime) -> RichText,
) -> Block {
    let window_s = comparison.runs[0].elapsed_s;
    let only_shares_compare = matches!(comparison.work, WorkBasis::Unknown);
    let is_shown = |row: &&ComparedTime| row.time_s.iter().any(|&it| it >= LEAST_SHOWN * window_s);
    let mut table = TableBuilder::new(rows.iter().filter(is_shown))
        .heading(Heading::new(rich!["By ", kind]))
        .brief_top(BRIEF_ROWS, "most changed")
        .left(kind, |it| name(it));
    for (run, label) in labels(comparison).iter().enumerate() {
        table = table.right(label, move |it| match only_shares_compare {
            true => time_in_run(it, run).share_of(window_s),
            false => time_in_run(it, run),
        });
    }
    let change = |row: &&ComparedTime| {
        let sign = if row.change_s < 0.0 { "-" } else { "+" };
        let text = match only_shares_compare {
            true => percent(row.change_s.abs() / window_s),
            false => seconds(row.change_s.abs()),
        };
        TableCell::from(rich![mark(row.exact), sign, text]).sorted_by(row.change_s)
    };
    table.right("change", change).into()
}
