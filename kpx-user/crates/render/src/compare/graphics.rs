//! What only the page of a comparison has.

use kpx_analysis::compare::{ComparedRun, Comparison};
use kpx_analysis::figure::compare::time_in_run;
use kpx_analysis::flames::FlameTree;
use kpx_analysis::report::Times;
use kpx_records::wording::{percent, plain, seconds};
use maud::html;

use crate::document::Block;
use crate::document::bar::{BarPart, Tint};
use crate::html::flame::{HELP, graph};
use crate::html::plot::{Series, over_ranks};
use crate::html::widgets::{bar, legend};
use crate::sections::ranks::TINTS;

const FITTED_POINTS: u32 = 24;

/// A bar a run, on one scale.
pub fn times(comparison: &Comparison, labels: &[String]) -> Block {
    let parts = Times::PARTS.iter().zip(TINTS);
    let parts = Vec::from_iter(parts.filter_map(|(part, tint)| {
        Some((
            comparison
                .categories
                .iter()
                .find(|it| it.name == part.key)?,
            part.name,
            tint,
        ))
    }));
    let sum_s = |run: usize| parts.iter().map(|it| it.0.time_s[run]).sum::<f64>();
    let longest_s = (0..labels.len()).map(sum_s).fold(0.0, f64::max);
    Block::graphic(html! {
        @for (run, label) in labels.iter().enumerate() { div.run.thick {
            (label)
            (bar(&Vec::from_iter(parts.iter().map(|&(row, name, tint)| BarPart::new(tint, name, time_in_run(row, run).share_of(longest_s))))))
            b { (comparison.runs[run].time_s.map(seconds).unwrap_or_default()) }
        } }
        (legend(parts.iter().map(|it| (it.2, it.1))))
    })
}

pub fn scaling(comparison: &Comparison) -> Option<Block> {
    let (scaling, runs) = (comparison.scaling.as_ref()?, &comparison.runs);
    let ranks = Vec::from_iter(runs.iter().map(|it| it.ranks));
    let series =
        |tint, name, is_measured, value: &dyn Fn(usize, &ComparedRun) -> Option<f64>| Series {
            tint,
            name,
            is_measured,
            points: runs
                .iter()
                .enumerate()
                .filter_map(|(at, it)| Some((it.ranks as f64, value(at, it)?)))
                .collect(),
        };
    let efficiencies = [
        series(Tint::Compute, "global", true, &|at, _| {
            scaling.global_efficiency.get(at).copied()
        }),
        series(Tint::Io, "load balance", true, &|_, it| {
            it.efficiency.load_balance
        }),
        series(Tint::Mpi, "communication", true, &|_, it| {
            it.efficiency.communication
        }),
        series(Tint::OpenMp, "computation scalability", true, &|at, _| {
            scaling.computation_scalability.get(at).copied()
        }),
    ];
    let (first, last) = (ranks[0] as f64, ranks[ranks.len() - 1] as f64);
    let curve = |tint, name, value: &dyn Fn(f64) -> f64| {
        let ranks = (0..=FITTED_POINTS)
            .map(|it| first * (last / first).powf(f64::from(it) / f64::from(FITTED_POINTS)));
        Series {
            tint,
            name,
            is_measured: false,
            points: ranks.map(|it| (it, value(it))).collect(),
        }
    };
    let speedups = scaling.fit.zip(runs[0].time_s).map(|(fit, first_s)| {
        [
            curve(Tint::Sleep, "ideal", &|it| it / first),
            curve(Tint::Mpi, "fitted", &|it| first_s / fit.time_s(it)),
            series(Tint::Compute, "measured", true, &|_, it| it.speedup),
        ]
    });
    Some(Block::graphic(html! { div.plots {
        @if let Some(speedups) = speedups { (over_ranks("Speed-up", &ranks, &speedups, |it| format!("{}×", (it * 100.0).round() / 100.0))) }
        (over_ranks("Efficiency", &ranks, &efficiencies, percent))
    } }))
}

/// The first run and the last, each coloured by the change between them. A frame that one lacks shows in the other.
pub fn flames(comparison: &Comparison, labels: &[String], trees: &[FlameTree]) -> Option<Block> {
    let ends = [0, trees.len().checked_sub(1)?];
    let compared = ends.map(|it| (&trees[it], comparison.runs[it].scale));
    compared.iter().any(|it| it.0.0[0].total_s > 0.0).then(|| Block::graphic(html! {
        (legend([(Tint::Poor, "takes more time in the last run"), (Tint::Compute, "takes less")]))
        p.hint { "Widths are CPU time, summed over the ranks and estimated from samples. A stronger colour is a larger change." }
        @for (id, run, tree) in [("first-run", ends[0], compared[0]), ("last-run", ends[1], compared[1])] {
            (graph(id, &format!("{}: {}", labels[run], plain(&comparison.runs[run].recording)), tree, Some(compared), None))
        }
        p.hint.scripted { (HELP) }
    }))
}
