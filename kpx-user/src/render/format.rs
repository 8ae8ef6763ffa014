//! Tables and paragraphs.

use comfy_table::{CellAlignment, Table, presets};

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
