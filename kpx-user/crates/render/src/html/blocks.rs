//! Each kind of block as markup.

use kpx_records::wording::count;
use maud::{Markup, html};

use super::anchors::Anchors;
use super::widgets::{badge, bar, figure};
use crate::document::rich_text::{Heading, Inline, LinkTarget, RichText};
use crate::document::table::{CellContent, FigureTable};
use crate::document::{Block, FindingItem, LabelledPart, Layout, Length, Section, Tone};

/// A part with a smaller share is not named below its bar.
const LEAST_NAMED: f64 = 0.001;

/// With more rows, a table is laid out only when it comes into view.
const LONG_TABLE: usize = 100;

pub fn is_shown(block: &Block) -> bool {
    match block {
        Block::Gap | Block::Only(Length::Short, _) => false,
        Block::Table(table) => !table.rows.is_empty(),
        Block::Graphic { html, .. } => !html.0.is_empty(),
        Block::Group(_, blocks) | Block::Detail(blocks) | Block::Only(Length::Full, blocks) => {
            blocks.iter().any(is_shown)
        }
        _ => true,
    }
}

/// It holds what links can lead to.
pub struct HtmlDrawer<'a> {
    pub sections: &'a [&'a Section],
    pub anchors: &'a Anchors<'a>,
}

impl HtmlDrawer<'_> {
    pub fn blocks(&self, blocks: &[Block]) -> Markup {
        html! { @for it in blocks.iter().filter(|it| is_shown(it)) { (self.block(it)) } }
    }

    fn block(&self, block: &Block) -> Markup {
        html! { @match block {
            Block::Title { name, facts } => {
                h1 { (self.text(name)) }
                p.facts { @for it in facts { span { (self.text(it)) } } }
            },
            Block::Heading(heading) => (self.heading(heading)),
            Block::Line(tone, text) => p class=[class(*tone)] { (self.text(text)) },
            Block::Paragraph { tone, label, text } => p class=[class(*tone)] { (label) (self.text(text)) },
            Block::List(items) => ul.notes { @for it in items { li { (self.text(it)) } } },
            Block::Table(table) => (self.table(table)),
            Block::Bars(parts) => (labelled_bar(parts)),
            Block::Findings(findings) => ol { @for it in findings { (self.finding(it)) } },
            Block::Graphic { html, .. } => (html),
            Block::Group(Layout::SideBySide, blocks) => div.columns { (self.blocks(blocks)) },
            Block::Group(Layout::Stacked, blocks) => div { (self.blocks(blocks)) },
            Block::Group(Layout::Card(id), blocks) => div.card id=(id) { (self.blocks(blocks)) },
            Block::Detail(blocks) | Block::Only(Length::Full, blocks) => (self.blocks(blocks)),
            Block::Gap | Block::Only(Length::Short, _) => {},
        } }
    }

    /// A link's anchor, and the name of what is there.
    fn resolve(&self, target: &LinkTarget) -> Option<(String, &'static str)> {
        match target {
            LinkTarget::Section(id) => {
                let section = self.sections.iter().find(|it| it.id == *id)?;
                Some((section.id.to_owned(), section.label))
            }
            LinkTarget::SourceLines { file, lines } => {
                Some((self.anchors.of_lines(file, lines)?, "Source line"))
            }
            LinkTarget::Function { name, file } => Some((
                self.anchors.of_function(name, file.as_deref())?,
                "Source line",
            )),
        }
    }

    fn text(&self, text: &RichText) -> Markup {
        html! { @for inline in text.inlines() { @match inline {
            Inline::Words(words) => (words),
            Inline::Command(words) => code { (words) },
            Inline::Figure(it) => (figure(*it)),
            Inline::Strong(text) => strong { (self.text(text)) },
            Inline::Code { shown, whole } => code title=[whole] { (shown) },
            Inline::Link(target, text) => @match self.resolve(target) {
                Some((anchor, _)) => a href={ "#" (anchor) } { (self.text(text)) },
                None => (self.text(text)),
            },
        } } }
    }

    fn heading(&self, heading: &Heading) -> Markup {
        html! { h3 { (self.text(&heading.title)) @if heading.basis.is_some() { " " (badge(heading.basis)) } } }
    }

    fn table(&self, table: &FigureTable) -> Markup {
        let is_number = |at: usize| table.rows.iter().any(|it| it.cells[at].sort_key.is_some());
        let rows = html! {
            div.scroll.long[table.rows.len() > LONG_TABLE] tabindex="0" { table.sortable[table.is_sortable] {
                thead { tr { @for (at, column) in table.columns.iter().enumerate() {
                    th.number[is_number(at)].right[column.is_right_aligned].detail[column.is_detail] { @if table.is_sortable { button type="button" { (column.header) } } @else { (column.header) } }
                } } }
                tbody { @for row in &table.rows { tr { @for (cell, column) in row.cells.iter().zip(&table.columns) {
                    td.right[column.is_right_aligned].detail[column.is_detail] data-value=[cell.sort_key.map(|it| it as f32)] { @match &cell.content {
                        CellContent::Text(text) => (self.text(text)),
                        CellContent::Bar(parts) => (bar(parts)),
                        CellContent::Graphic(html) => (html),
                    } }
                } } } }
            } }
            @if table.rows_left_out > 0 {
                p.hint { (count(table.rows_left_out as u64)) " more rows are in the JSON report and the CSV export." }
            }
        };
        html! {
            @if let Some(heading) = &table.heading { (self.heading(heading)) }
            @if let Some(graphic) = &table.graphic { div.matrix { (graphic) div { (rows) } } } @else { (rows) }
        }
    }

    fn finding(&self, finding: &FindingItem) -> Markup {
        html! { li.finding {
            h4 { (finding.title) span { (self.text(&finding.cost)) } }
            p { (self.text(&finding.message)) }
            p.advice { (self.text(&finding.advice)) }
            p.evidence {
                a.show-me href="#findings" data-clue=[serde_json::to_string(&finding.clue).ok()] hidden { "Show me" }
                "Evidence: "
                @for (anchor, name) in finding.evidence.iter().filter_map(|it| self.resolve(it)) {
                    a href={ "#" (anchor) } { (name) }
                }
            }
        } }
    }
}

fn class(tone: Tone) -> Option<String> {
    match tone {
        Tone::Normal => None,
        Tone::Hint => Some("hint".to_owned()),
        Tone::Warning => Some("warning".to_owned()),
        Tone::Verdict(None) => Some("verdict".to_owned()),
        Tone::Verdict(Some(tint)) => Some(format!("verdict {}", tint.name())),
    }
}

fn labelled_bar(parts: &[LabelledPart]) -> Markup {
    html! {
        div.thick { (bar(&Vec::from_iter(parts.iter().map(|it| it.part)))) }
        p.legend { @for LabelledPart { part, remark, .. } in parts.iter().filter(|it| it.part.share.value >= LEAST_NAMED) {
            span title=[Some(remark.unstyled()).filter(|it| !it.is_empty())] {
                i class=(part.tint.name()) {} (part.name) " " b { (figure(part.share)) }
            }
        } }
    }
}
