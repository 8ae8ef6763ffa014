//! The locks that threads waited for.

use kpx_analysis::figure::ReportPart;
use kpx_analysis::figure::threads::BlockedFigures;

use super::blocked::{is_long, site_or_unknown};
use crate::document::Section;
use crate::document::rich_text::{Heading, RichText, rich};
use crate::document::table::{BRIEF_ROWS, TableBuilder};
use crate::inputs::SectionInputs;

/// Any thread may wait this long once, for the C library to finish making it.
const SHORTEST_S: f64 = 0.001;

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let table = TableBuilder::new(
        report
            .locks
            .iter()
            .filter(|it| it.wait_s >= SHORTEST_S || is_long(report, it.wait_s)),
    )
    .heading(Heading::new("Locks, summed over the threads").basis(ReportPart::Locks.basis(report)))
    .brief_if(|it| is_long(report, it.wait_s))
    .brief_top(BRIEF_ROWS, "dearest")
    .left("lock", |it| {
        rich![
            it.kind,
            " ",
            RichText::function(it.name.as_ref().unwrap_or(&it.address))
        ]
    })
    .left("waited for in", |it| {
        site_or_unknown(it.waiters.first().and_then(|it| it.stack.first()))
    })
    .left("released in", |it| {
        site_or_unknown(it.releasers.first().and_then(|it| it.site.as_ref()))
    })
    .right("waits", |it| BlockedFigures::of_lock(report, it).waits)
    .right("time", |it| BlockedFigures::of_lock(report, it).time);
    Some(Section::new("locks", "Locks", vec![table.into()]))
}
