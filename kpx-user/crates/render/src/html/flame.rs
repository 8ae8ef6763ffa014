//! A flame graph's frame, and the tree from which `flame.js` draws it.

use kpx_analysis::figure::profile::time_in_stacks;
use kpx_analysis::flames::{FlameTree, FrameKind};
use kpx_analysis::report::Basis;
use kpx_records::wording::{brief, innermost, plain};
use maud::{Markup, html};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::widgets::{badge, figure, payload};
use crate::document::bar::Tint;

/// The others count for their callers.
const MOST_NODES: usize = 20_000;
const DEEPEST: usize = 80;
const LONGEST_NAME: usize = 200;

pub const HELP: &str = "Click a frame or press Enter to zoom in, and Escape to go back. The arrow keys move among the frames.";

/// A tree, and what its times are multiplied by.
pub type ScaledTree<'a> = (&'a FlameTree, f64);

/// `stacks.js` has the same type, as `PackedStacks`.
#[derive(Default, Serialize)]
pub struct PackedStacks {
    parent: Vec<usize>,
    name: Vec<usize>,
    kind: Vec<&'static str>,
    total: Vec<i64>,
    change: Vec<i64>,
    names: Vec<[String; 2]>,
    /// By the tree's nodes: that which stands for it here.
    #[serde(skip)]
    pub places: Vec<usize>,
}

pub fn tint(kind: FrameKind) -> Tint {
    match kind {
        FrameKind::Program => Tint::Compute,
        FrameKind::System => Tint::Sleep,
        FrameKind::Mpi => Tint::Mpi,
        FrameKind::OpenMp => Tint::OpenMp,
        FrameKind::Remark => Tint::Preempted,
    }
}

pub fn whole_name(name: &str) -> String {
    plain(name).chars().take(LONGEST_NAME).collect()
}

impl PackedStacks {
    /// With two more trees, each node has the change from the first to the second.
    pub fn new((tree, scale): ScaledTree, compared: Option<[ScaledTree; 2]>) -> Self {
        let mut totals_s = Vec::from_iter(tree.0.iter().map(|it| it.total_s));
        let least_s = match totals_s.len() > MOST_NODES {
            true => {
                *totals_s
                    .select_nth_unstable_by(MOST_NODES, |a, b| b.total_cmp(a))
                    .1
            }
            false => 0.0,
        };
        let mut packed = Self {
            places: vec![0; tree.0.len()],
            ..Self::default()
        };
        let mut numbers = FxHashMap::default();
        let microseconds = |(tree, scale): ScaledTree, node: Option<usize>| {
            node.map_or(0, |it| (tree.0[it].total_s * scale * 1e6) as i64)
        };
        // A node, its name and kind, its parent's place, its depth, and its like in the compared trees.
        let mut pending = vec![(0, "all", FrameKind::System, 0, 0, [Some(0); 2])];
        while let Some((node, name, kind, parent, depth, likes)) = pending.pop() {
            let is_kept = node == 0 || depth <= DEEPEST && tree.0[node].total_s > least_s;
            let place = if is_kept { packed.parent.len() } else { parent };
            packed.places[node] = place;
            if is_kept {
                let number = *numbers.entry(name).or_insert_with(|| {
                    packed
                        .names
                        .push([innermost(&brief(name)).to_owned(), whole_name(name)]);
                    packed.names.len() - 1
                });
                packed.parent.push(parent);
                packed.name.push(number);
                packed.kind.push(tint(kind).name());
                packed.total.push(microseconds((tree, scale), Some(node)));
                packed.change.extend(compared.map(|[first, last]| {
                    microseconds(last, likes[1]).saturating_sub(microseconds(first, likes[0]))
                }));
            }
            for (key, &child) in tree.0[node].children.iter().rev() {
                let like = |at: usize| compared?[at].0.0[likes[at]?].children.get(key).copied();
                pending.push((child, &key.0, key.1, place, depth + 1, [0, 1].map(like)));
            }
        }
        packed
    }
}

/// `id` also names its zoom in the page's address.
pub fn graph(
    id: &str,
    title: &str,
    tree: ScaledTree,
    compared: Option<[ScaledTree; 2]>,
    basis: Option<Basis>,
) -> Markup {
    html! { div.flame-graph id=(id) {
        h3 { (title) " " small.total { (figure(time_in_stacks(tree.0, tree.1))) } " " (badge(basis)) }
        noscript { p.hint { "The flame graph needs JavaScript." } }
        div.toolbar.scripted {
            input type="search" placeholder="Search for a function" aria-label={ "Search: " (title) };
            output.matches {}
            span.zoomed hidden { output {} " " button.back type="button" { "Back (Esc)" } }
        }
        div.flame role="group" aria-label=(title) {}
        (payload(&PackedStacks::new(tree, compared)))
    } }
}
