//! What `stuck` said of a watched job that stopped making progress.

use kpx_records::wording::seconds;

use crate::document::rich_text::Heading;
use crate::document::{Block, Section};
use crate::inputs::SectionInputs;
use crate::stuck;

pub fn section(SectionInputs { report, .. }: SectionInputs) -> Option<Section> {
    let stall = report.job.watched.as_ref()?.stall.as_ref()?;
    let heading = Heading::new(format!("No progress for {}", seconds(stall.duration_s)));
    let lines = stuck::lines(&stall.answer)
        .into_iter()
        .filter(|it| !it.is_empty());
    let blocks = [heading.into()].into_iter().chain(lines.map(Block::line));
    Some(Section::new("stall", "Stall", blocks.collect()))
}
