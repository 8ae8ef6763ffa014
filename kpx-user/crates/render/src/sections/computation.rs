//! The kinds of instruction that the run, and its hot loops, spend their time in.

use kpx_analysis::computation::Instructions;
use kpx_analysis::figure::files::InstructionFigures;
use kpx_analysis::figure::{Figure, ReportPart};
use kpx_analysis::profile::Loop;

use super::profile::span;
use crate::document::Section;
use crate::document::rich_text::{Heading, RichText};
use crate::document::table::{TableBuilder, figure_or_dash};
use crate::inputs::SectionInputs;

/// Shares of fewer samples say nothing.
const FEWEST_SAMPLES: f64 = 10.0;
const BRIEF_LOOPS: usize = 6;
const NAME_LETTERS: usize = 24;
/// With less of the time in vectors, their width does not matter.
const LEAST_VECTOR: f64 = 0.05;

fn width(it: &Instructions) -> Option<String> {
    let bits = it
        .vector_bits
        .filter(|_| it.vector_s >= LEAST_VECTOR * it.total_s());
    bits.map(|it| it.to_string())
}

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let all = report.computation.as_ref()?;
    let loops =
        (report.profile.loops.iter()).filter_map(|it| Some((Some(it), it.instructions.as_ref()?)));
    let mut rows: Vec<(Option<&Loop>, &Instructions)> = [(None, &all.instructions)]
        .into_iter()
        .chain(loops)
        .collect();
    rows.retain(|it| it.1.total_s() >= FEWEST_SAMPLES * report.samples.period_s);
    rows.first()?;
    let figures = InstructionFigures::of;
    let share = |it: Figure| figure_or_dash(it, it.value == 0.0);
    let title = format!(
        "Computing by kind of instruction; the CPU has vectors of {} bits",
        all.cpu_vector_bits
    );
    let table = TableBuilder::new(rows)
        .heading(Heading::new(title).basis(ReportPart::Computation.basis(report)))
        .in_fixed_order()
        .brief_first(1 + BRIEF_LOOPS)
        .left("in", |it| {
            it.0.map_or_else(
                || "all code".into(),
                |it| RichText::short_function(&it.function),
            )
        })
        .most_letters(NAME_LETTERS)
        .left("loop", |it| it.0.map(span).unwrap_or_default())
        .right("time", |it| figures(it.1).time)
        .right("vector", |it| share(figures(it.1).vector))
        .right("bits", |it| width(it.1))
        .right("scalar", |it| share(figures(it.1).scalar))
        .right("memory", |it| share(figures(it.1).memory))
        .right("other", |it| share(figures(it.1).other))
        .right("unknown", |it| share(figures(it.1).unknown))
        .left("hint", |it| {
            it.0.filter(|it| it.vectorizable == Some(true))
                .map(|_| "vectorize".to_owned())
        });
    Some(Section::new(
        "computation",
        "Computation",
        vec![table.into()],
    ))
}
