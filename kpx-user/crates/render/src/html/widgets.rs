//! Figures, bars and legends as markup, for blocks and graphics alike.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use kpx_analysis::figure::{Certainty, Figure};
use kpx_analysis::report::{Basis, Method};
use kpx_records::wording::{brief, percent, plain};
use maud::{Markup, html};
use serde::Serialize;

use crate::document::bar::{BarPart, Tint};
use crate::document::marks::{margin, marked, sign};

/// A part with less of a bar is not drawn.
const LEAST_DRAWN: f64 = 0.0005;

fn set_apart(certainty: Certainty, text: &str) -> Markup {
    html! { @match certainty {
        Certainty::Exact => (text),
        Certainty::Estimated { .. } => span.estimate title="an estimate" { (text) },
        Certainty::AtLeast => span.estimate title="a lower bound" { (text) },
        Certainty::AtMost => span.estimate title="an upper bound" { (text) },
        Certainty::Unknown => span.none title="not measured" { (text) },
    } }
}

pub fn figure(figure: Figure) -> Markup {
    html! {
        @if figure.known() == Some(0.0) { span.none { (marked(figure)) } }
        @else { (set_apart(figure.certainty, &marked(figure))) }
        @if let Some(margin) = margin(figure) { small { (margin) } }
    }
}

pub fn key_to_marks() -> Markup {
    let example = |certainty, text| set_apart(certainty, &format!("{}{text}", sign(certainty)));
    html! { p.hint {
        "Figures like " (example(Certainty::Estimated { error: None }, "12%")) " and hatched bars are estimates. After one, ± gives the range that holds the true value in 95% of cases. "
        (example(Certainty::AtLeast, "40")) " is a lower bound, " (example(Certainty::AtMost, "40")) " an upper one, and ? is not known. The others were measured exactly."
    } }
}

/// Data for the script's `readPayload`.
pub fn payload(data: &impl Serialize) -> Markup {
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    let json = serde_json::to_vec(data).expect("the data has only strings as keys");
    let bytes = packed
        .write_all(&json)
        .and_then(|()| packed.finish())
        .expect("a vector takes all");
    html! { script type="text/plain" { (BASE64_STANDARD.encode(bytes)) } }
}

/// Says what some figures rest on.
pub fn badge(basis: Option<Basis>) -> Markup {
    html! { @if let Some(basis) = basis { @match basis.method {
        Method::Exact => span.basis { "exact" },
        Method::Sampled => span.basis.estimated { "estimated from samples" },
        Method::Windows => span.basis.estimated { "estimated: fully probed for " (percent(basis.coverage)) " of the run" },
    } } }
}

/// A function's name, with all of it on hovering.
pub fn function(name: &str) -> Markup {
    html! { code title=(plain(name)) { (brief(name)) } }
}

/// Names the colours that some classes stand for.
pub fn class_legend<'a>(keys: impl IntoIterator<Item = (&'a str, &'a str)>) -> Markup {
    html! { p.legend { @for (class, name) in keys { span { i class=(class) {} (name) } } } }
}

pub fn legend<'a>(keys: impl IntoIterator<Item = (Tint, &'a str)>) -> Markup {
    class_legend(keys.into_iter().map(|(tint, name)| (tint.name(), name)))
}

/// A share as a length in CSS.
pub fn length(share: f64) -> String {
    let share = if share.is_nan() { 0.0 } else { share };
    format!("{:.3}%", 100.0 * share.clamp(0.0, 1.0))
}

/// It is hatched if most of it is not exact.
pub fn bar(parts: &[BarPart]) -> Markup {
    let sum = |is_exact: bool| -> f64 {
        let shares = parts.iter().map(|it| it.share);
        (shares
            .filter(|it| it.is_exact() == is_exact)
            .map(|it| it.value))
        .sum()
    };
    html! { span.bar.hatched[sum(false) > sum(true)] {
        @for it in parts.iter().filter(|it| it.share.value > LEAST_DRAWN) {
            i class=(it.tint.name()) style={ "flex-basis:" (length(it.share.value)) } title={ (it.name) " " (marked(it.share)) } {}
        }
    } }
}

/// A bar of one part, which is drawn however short it is.
pub fn gauge(tint: Tint, share: Figure) -> Markup {
    html! { span.bar.hatched[!share.is_exact()] {
        @if share.known().is_some() { i class=(tint.name()) style={ "flex-basis:" (length(share.value)) } {} }
    } }
}
