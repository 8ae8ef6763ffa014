//! Tables and paragraphs.

use comfy_table::{CellAlignment, Table, presets};

use crate::analysis::report::{Method, Report};
use crate::wording::percent;
pub use crate::wording::{brief, count, place, seconds};

const WIDTH: usize = 100;

/// The first `left_columns` are aligned left, and the others right.
pub fn table(
    out: &mut String,
    headers: &[&str],
    left_columns: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(headers)
        .add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { 0 } else { 2 }, 0));
        if index >= left_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    line(out, table.trim_fmt());
}

pub fn line(out: &mut String, text: impl AsRef<str>) {
    out.push_str(text.as_ref());
    out.push('\n');
}

/// Wraps the text, with its later lines under the end of `lead`.
pub fn paragraph(out: &mut String, lead: &str, text: &str) {
    let indent = " ".repeat(lead.chars().count());
    line(
        out,
        textwrap::fill(
            text,
            textwrap::Options::new(WIDTH)
                .initial_indent(lead)
                .subsequent_indent(&indent)
                .word_splitter(textwrap::WordSplitter::NoHyphenation),
        ),
    );
}

/// For the heading of a table that shows only its first rows.
pub fn cut_note(rows: usize, top: usize) -> String {
    if rows > top {
        format!(" (the dearest {top} of {rows})")
    } else {
        String::new()
    }
}

/// For the heading of a section whose probes were shed.
pub fn basis_note(report: &Report, section: &str) -> String {
    let basis = report.basis.get(section).copied().flatten();
    let windows = basis.filter(|basis| basis.method == Method::Windows);
    windows
        .map(|it| format!(", estimated from {} of the time", percent(it.coverage)))
        .unwrap_or_default()
}
