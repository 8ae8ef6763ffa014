//! Draws a document as one page that needs no network. This is a roomy view: it shows the detail.
//!
//! Only the timeline, the flame graphs and sorting need its script.

pub mod anchors;
mod blocks;
pub mod flame;
pub mod plot;
mod script;
pub mod widgets;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, PreEscaped, html};
use sha2::{Digest, Sha256};

use self::anchors::Anchors;
use self::blocks::HtmlDrawer;
use crate::document::{Document, Section};

const STYLE: &str = concat!(
    include_str!("html/style/theme.css"),
    include_str!("html/style/layout.css"),
    include_str!("html/style/charts.css"),
    include_str!("html/style/views.css")
);

/// The first section is the page's head.
pub fn draw(document: &Document, title: &str, anchors: &Anchors) -> String {
    let is_shown = |it: &&Section| it.blocks.iter().any(blocks::is_shown);
    let sections = Vec::from_iter(document.sections.iter().filter(is_shown));
    let drawer = HtmlDrawer {
        sections: &sections,
        anchors,
    };
    let script = script::joined();
    let hash = BASE64_STANDARD.encode(Sha256::digest(&script));
    let policy = format!(
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{hash}'"
    );
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(policy);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body { @if let Some((first, rest)) = sections.split_first() {
                nav {
                    a.brand href={ "#" (first.id) } { "kpx" }
                    div.links { @for it in rest { a href={ "#" (it.id) } { (it.label) } } }
                    select #menu aria-label="Section" { @for it in &sections { option value=(it.id) { (it.label) } } }
                    button #theme.scripted type="button" aria-label="Switch between light and dark" { "◐" }
                    p #selection hidden { "Selected: " output {} " " button type="button" { "Clear" } }
                }
                main {
                    header id=(first.id) { (drawer.blocks(&first.blocks)) (widgets::key_to_marks()) }
                    @for it in rest {
                        section id=(it.id) { h2 { (it.label) } (drawer.blocks(&it.blocks)) }
                    }
                }
                div #tip role="status" hidden {}
                script type="module" { (PreEscaped(&script)) }
            } }
        }
    };
    page.into_string()
}
