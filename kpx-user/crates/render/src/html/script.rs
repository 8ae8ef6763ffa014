//! The page's script. A file that loads nothing can have only one module, so its modules are joined.

/// Each comes after those that it imports, and no two have a name in common.
const MODULES: [&str; 21] = [
    include_str!("script/dom.js"),
    include_str!("script/wording.js"),
    include_str!("script/address.js"),
    include_str!("script/tip.js"),
    include_str!("script/navigation.js"),
    include_str!("script/sorting.js"),
    include_str!("script/stacks.js"),
    include_str!("script/flame.js"),
    include_str!("script/timeline/events.js"),
    include_str!("script/timeline/selection.js"),
    include_str!("script/timeline/view.js"),
    include_str!("script/timeline/pen.js"),
    include_str!("script/timeline/rows.js"),
    include_str!("script/timeline/drawing.js"),
    include_str!("script/timeline/describing.js"),
    include_str!("script/timeline/pointer.js"),
    include_str!("script/timeline/controls.js"),
    include_str!("script/timeline/examples.js"),
    include_str!("script/timeline/sums.js"),
    include_str!("script/timeline/filtering.js"),
    include_str!("script/main.js"),
];

pub fn joined() -> String {
    let lines = MODULES.iter().flat_map(|it| it.split_inclusive('\n'));
    let lines = lines.filter(|it| !it.starts_with("import "));
    lines
        .map(|it| it.strip_prefix("export ").unwrap_or(it))
        .collect()
}
