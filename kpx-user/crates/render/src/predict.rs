//! A prediction on its own.

use kpx_analysis::predict::Prediction;
use kpx_records::wording::{count, seconds};

use crate::document::rich_text::rich;
use crate::document::{Block, Document};
use crate::sections;

pub fn document(prediction: &Prediction) -> Document {
    let plural = if prediction.ranks == 1 { "" } else { "s" };
    let title = Block::Title {
        name: rich![&prediction.program],
        facts: vec![
            rich![count(prediction.ranks as u64), " rank", plural],
            rich![seconds(prediction.measured_s), " as recorded"],
            rich![
                count(prediction.calls as u64),
                " calls replayed",
                prediction.dedicated.then_some(" with a core a rank")
            ],
        ],
    };
    let mut blocks = vec![title, Block::Gap];
    blocks.extend(sections::prediction::blocks(prediction));
    blocks.into()
}
