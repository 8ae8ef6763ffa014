//! A prediction of other rank counts.

use kpx_analysis::figure::prediction::{CountFigures, part_time};
use kpx_analysis::predict::ranks::{PartKind, PlatformScaling, RankPrediction};
use kpx_records::wording::{self, brief, count};

use crate::document::rich_text::{Heading, HeadingLevel, rich};
use crate::document::table::TableBuilder;
use crate::document::{Block, Document, Tone};
use crate::sections::prediction::caveats;

/// Of the time at the largest count.
const LEAST_PART: f64 = 0.03;

pub fn document(prediction: &RankPrediction) -> Document {
    let recorded = Vec::from_iter(prediction.recorded.iter().map(|&it| count(it.into())));
    let mut blocks = vec![Block::Title {
        name: rich![&prediction.program],
        facts: vec![
            rich!["recorded on ", recorded.join(", "), " ranks"],
            rich!["replayed with a core a rank"],
        ],
    }];
    let has_room = prediction.platforms.len() == 1;
    for platform in &prediction.platforms {
        blocks.push(counts(platform));
        blocks.push(match &platform.limit {
            Some(limit) => {
                let place = limit
                    .site
                    .as_ref()
                    .filter(|it| it.line.is_some())
                    .map(|it| format!(" See {}.", wording::site(it)));
                Block::labelled(
                    Tone::Hint,
                    "Limit: ",
                    format!("{}{}", limit.message, place.unwrap_or_default()),
                )
            }
            None => Block::labelled(Tone::Hint, "Limit: ", "none in sight."),
        });
        blocks.extend(has_room.then(|| parts(platform)));
    }
    blocks.extend(caveats(
        &prediction.caveats,
        prediction
            .platforms
            .iter()
            .map(|it| (&*it.name, &*it.caveats)),
    ));
    blocks.into()
}

fn counts(platform: &PlatformScaling) -> Block {
    let title = rich![&platform.name, platform.nominal.then_some(" (nominal)")];
    let time = |place: usize| move |it: &&_| CountFigures::of(it).times[place];
    TableBuilder::new(&platform.counts)
        .heading(Heading::new(title).level(HeadingLevel::Major))
        .right("ranks", |it| count(it.ranks.into()))
        .right("hosts", |it| count(it.hosts.into()))
        .right("predicted", time(0))
        .right("between", time(1))
        .right("and", time(2))
        .right("efficiency", |it| CountFigures::of(it).efficiency)
        .right("core time", |it| CountFigures::of(it).core_time)
        .right("cost", |it| {
            rich![CountFigures::of(it).cost, " ", platform.currency.as_ref()]
        })
        .only_if(platform.currency.is_some())
        .left(
            "from",
            |it| if it.recorded { "a replay" } else { "the fit" },
        )
        .into()
}

fn parts(platform: &PlatformScaling) -> Block {
    let (ranks, whole_s) = platform
        .counts
        .last()
        .map_or((0, 0.0), |it| (it.ranks, it.predicted_s));
    TableBuilder::new(
        platform
            .parts
            .iter()
            .filter(|it| it.time_s >= LEAST_PART * whole_s),
    )
    .heading(
        Heading::new(rich!["A rank's time on ", count(ranks.into()), " ranks"])
            .level(HeadingLevel::Major),
    )
    .left("part", |it| match (it.kind, it.name.as_deref()) {
        (PartKind::Call, Some(name)) => format!("the network, in {name}"),
        (_, Some(name)) => brief(name),
        (PartKind::Waiting, _) => "waiting for other ranks".to_owned(),
        (PartKind::OffCpu, _) => "sleeping and I/O".to_owned(),
        _ => "other functions".to_owned(),
    })
    .right("time", |it| part_time(it))
    .left("goes as", |it| &it.law)
    .into()
}
