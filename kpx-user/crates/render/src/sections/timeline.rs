//! The timeline's frame: its key, its controls and its notes.

mod packing;

use kpx_records::wording::seconds;
use maud::{Markup, html};

use crate::document::{Block, Section};
use crate::html::widgets::{class_legend, payload};
use crate::inputs::SectionInputs;

const HELP: [(&str, &str); 9] = [
    (
        "Drag",
        "selects a span and zooms to it. The flame graph and the tables follow.",
    ),
    ("Click or drag the labels", "to select ranks."),
    ("Shift and drag, or ← →", "pans."),
    ("Ctrl and the wheel, or + −", "zooms."),
    (
        "↑ ↓",
        "go from row to row, and Space selects the row's rank.",
    ),
    (
        "N, P",
        "go to the row's next and previous call, and Enter zooms to it.",
    ),
    ("S", "selects the span in view."),
    ("Escape, or a double click", "shows all again."),
    (
        "A tall row",
        "has its calls on top, then the sampled function, then the time off the CPU. Calls include the cost of tracing them.",
    ),
];

pub fn section(SectionInputs { report, page }: SectionInputs) -> Option<Section> {
    let page = page?;
    let (timeline, index) = (page.timeline, page.event_index);
    let has_calls = timeline.busy_ns.iter().flatten().any(|&it| it > 0.0);
    if !has_calls && timeline.samples().next().is_none() {
        return None;
    }
    let has_path =
        report.waits.critical_path.is_some() && !index.path.is_empty() && report.ranks.len() > 1;
    let run = packing::pack(page, has_path);
    let [from, to] = run.detail.map(|it| seconds(it as f64 / 1e9));
    let keys = [
        (has_calls, "mpi", "in MPI"),
        (!timeline.waits.is_empty(), "wait", "waiting in MPI"),
        (has_calls, "compute", "outside MPI"),
        (true, "sampled", "sampled function"),
        (true, "preempted", "preempted"),
        (true, "sleep", "blocked"),
        (!index.unseen_ns.is_empty(), "unseen", "some calls unseen"),
    ];
    let has_workers = report.ranks.iter().any(|it| it.workers.len() > 1);
    let body = html! {
        noscript { p.hint { "The timeline needs JavaScript." } }
        div.scripted {
            div.toolbar {
                (class_legend(keys.into_iter().filter(|it| it.0).map(|it| (it.1, it.2))))
                label hidden[index.messages.is_empty()] { input #show-messages type="checkbox" checked; i.message-key { "→" } "message" }
                label hidden[!has_path] { input #show-path type="checkbox" checked; i.path-key {} "critical path, the work on which the run's length depends" }
            }
            (controls())
            p #example role="status" hidden {}
            div #lanes { canvas tabindex="0" role="application" aria-label="Timeline" {} div {} }
            p.hint { output #range {} }
            @if timeline.span_ns != index.window_ns { p.hint {
                "Single calls, waits and messages are shown from " (from) " to " (to) ", and elsewhere the share of MPI. "
                code { "--from" } " picks another part."
            } }
            @if run.rows.len() < index.tracks.len() { p.hint {
                (run.rows.len()) " of " (index.tracks.len()) " threads are shown, evenly spaced."
            } }
            @if has_workers { p.hint { "Only main threads and those that call MPI have rows, and count in a selection." } }
            details.hint {
                summary { "Drag to select a span. More about the mouse and the keys" }
                ul.notes { @for (how, what) in HELP { li { b { (how) } " " (what) } } }
            }
        }
        (payload(&run))
    };
    Some(Section::new(
        "timeline",
        "Timeline",
        vec![Block::graphic(body)],
    ))
}

fn controls() -> Markup {
    html! { div.toolbar {
        button #zoom-in type="button" aria-label="Zoom in" { "+" }
        button #zoom-out type="button" aria-label="Zoom out" { "−" }
        button #zoom-all type="button" { "Show all" }
        button #taller type="button" hidden { "Taller rows" }
        button #select-view type="button" { "Select the span in view" }
        label { "Select ranks " input #select-ranks type="text" size="12" placeholder="0-3, 8"; }
    } }
}
