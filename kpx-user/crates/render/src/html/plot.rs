//! Lines over the number of ranks.

use kpx_records::wording::count;
use maud::{Markup, html};

use super::widgets::legend;
use crate::document::bar::Tint;

const WIDTH: f64 = 440.0;
const HEIGHT: f64 = 230.0;
/// Left, right, top and bottom.
const MARGINS: [f64; 4] = [52.0, 20.0, 10.0, 38.0];
const GRID_STEPS: u32 = 4;
const LEAST_LABEL_DISTANCE: f64 = 34.0;

pub struct Series {
    pub tint: Tint,
    pub name: &'static str,
    /// Ranks and a value.
    pub points: Vec<(f64, f64)>,
    /// Other lines are dashed, and have no dots.
    pub is_measured: bool,
}

/// Each doubling of the ranks has the same width, and the values start from zero.
pub fn over_ranks(
    title: &str,
    ranks: &[usize],
    series: &[Series],
    spell: fn(f64) -> String,
) -> Markup {
    let [left, right, top, bottom] = MARGINS;
    let [first, last] =
        [ranks.first(), ranks.last()].map(|it| it.map_or(0.0, |&it| (it as f64).log2()));
    let x = |ranks: f64| left + (WIDTH - left - right) * (ranks.log2() - first) / (last - first);
    let most = series
        .iter()
        .flat_map(|it| &it.points)
        .map(|it| it.1)
        .fold(1e-9, f64::max);
    let step = round_step(most / f64::from(GRID_STEPS));
    let steps = (most / step - 0.02).ceil().max(1.0);
    let y = |value: f64| HEIGHT - bottom - (HEIGHT - top - bottom) * value / (steps * step);
    let at = |it: f64| format!("{it:.1}");
    let mut labelled = Vec::from(ranks);
    labelled.dedup_by(|next, kept| x(*next as f64) - x(*kept as f64) < LEAST_LABEL_DISTANCE);
    html! { figure.lines {
        figcaption { b { (title) } }
        svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
            @for value in (0..=steps as u32).map(|it| f64::from(it) * step) {
                line.grid x1=(left) x2=(WIDTH - right) y1=(at(y(value))) y2=(at(y(value))) {}
                text x=(left - 8.0) y=(at(y(value) + 4.0)) text-anchor="end" { (spell(value)) }
            }
            @for number in labelled {
                text x=(at(x(number as f64))) y=(HEIGHT - bottom + 16.0) text-anchor="middle" { (count(number as u64)) }
            }
            text x=((WIDTH + left - right) / 2.0) y=(HEIGHT - 4.0) text-anchor="middle" { "ranks" }
            @for it in series { g class=(it.tint.name()) {
                polyline.dashed[!it.is_measured] points={ @for point in &it.points { (at(x(point.0))) "," (at(y(point.1))) " " } } {}
                @for &(ranks, value) in it.points.iter().filter(|_| it.is_measured) {
                    circle cx=(at(x(ranks))) cy=(at(y(value))) r="3.5" { title { (it.name) " " (spell(value)) " on " (ranks) } }
                }
            } }
        }
        (legend(series.iter().filter(|it| !it.points.is_empty()).map(|it| (it.tint, it.name))))
    } }
}

/// The least of 1, 2, 2.5 and 5 times a power of ten that is nearly as large.
fn round_step(least: f64) -> f64 {
    let decade = 10f64.powf(least.log10().floor());
    let steps = [1.0, 2.0, 2.5, 5.0].map(|it| it * decade);
    steps
        .into_iter()
        .find(|&it| it >= 0.99 * least)
        .unwrap_or(10.0 * decade)
}
