//! The run on other platforms, and against their latency and bandwidth.

use kpx_analysis::figure::Figure;
use kpx_analysis::figure::prediction::{
    ForecastFigures, time_at_bandwidth, time_at_latency, tolerated_latency,
};
use kpx_analysis::platform::quantity::Bandwidth;
use kpx_analysis::predict::caveats::Caveat;
use kpx_analysis::predict::curves::Curves;
use kpx_analysis::predict::{Forecast, Prediction};
use kpx_records::wording::{capitalised, count, seconds};

use crate::document::bar::{BarPart, Tint};
use crate::document::rich_text::{Heading, HeadingLevel, RichText, rich};
use crate::document::table::{TableBuilder, TableCell};
use crate::document::{Block, Section, Tone};
use crate::html::widgets::legend;
use crate::inputs::SectionInputs;

/// In the order of `ForecastFigures::parts`.
const PARTS: [(Tint, &str); 5] = [
    (Tint::Compute, "compute"),
    (Tint::Sleep, "off CPU"),
    (Tint::Wait, "waiting"),
    (Tint::OpenMp, "latency"),
    (Tint::Mpi, "bandwidth"),
];

pub fn section(inputs: SectionInputs) -> Option<Section> {
    let blocks = blocks(inputs.page?.prediction?);
    Some(Section::new("prediction", "Prediction", blocks))
}

pub fn blocks(prediction: &Prediction) -> Vec<Block> {
    let platforms = &prediction.platforms;
    let curved = platforms.iter();
    let curved = Vec::from_iter(curved.filter_map(|it| Some((it, it.curves.as_ref()?))));
    let mut blocks = vec![Block::graphic(legend(PARTS)), ranking(platforms)];
    blocks.extend(caveats(
        &prediction.caveats,
        platforms.iter().map(|it| (&*it.name, &*it.caveats)),
    ));
    blocks.extend([breakdown(platforms), tolerances(&curved)]);
    blocks.extend(curved.iter().map(|it| other_networks(it.0, it.1)));
    blocks
}

fn heading(title: impl Into<RichText>) -> Heading {
    Heading::new(title).level(HeadingLevel::Major)
}

fn ranking(platforms: &[Forecast]) -> Block {
    let slowest_s = platforms.last().map_or(0.0, |it| it.predicted_s);
    let bar = |forecast: &Forecast| {
        let parts = PARTS.iter().zip(ForecastFigures::of(forecast).parts);
        Vec::from_iter(parts.map(|(it, time)| BarPart::new(it.0, it.1, time.share_of(slowest_s))))
    };
    let iteration =
        |it: &Forecast| (it.time_per_iteration_s).map(|_| ForecastFigures::of(it).iteration);
    let cpu_speed = |it: &Forecast| (it.cpu_speed != 1.0).then(|| format!("{:.2}×", it.cpu_speed));
    let cost = |it: &Forecast| {
        let currency = it.cost.and(it.currency.as_ref())?;
        Some(rich![ForecastFigures::of(it).cost, " ", currency])
    };
    TableBuilder::new(platforms)
        .left("platform", |it| {
            rich![&it.name, it.nominal.then_some(" (nominal)")]
        })
        .bars("time", |it| bar(it))
        .right("predicted", |it| ForecastFigures::of(it).predicted)
        .right("between", |it| ForecastFigures::of(it).low)
        .right("and", |it| ForecastFigures::of(it).high)
        .right("an iteration", |it| iteration(it))
        .only_if(platforms.iter().any(|it| iteration(it).is_some()))
        .right("hosts", |it| {
            TableCell::from(count(it.hosts.into())).sorted_by(it.hosts.into())
        })
        .right("CPU speed", |it| {
            TableCell::from(cpu_speed(it)).sorted_by(it.cpu_speed)
        })
        .only_if(platforms.iter().any(|it| cpu_speed(it).is_some()))
        .right("cost", |it| cost(it))
        .only_if(platforms.iter().any(|it| cost(it).is_some()))
        .into()
}

/// Each once, with the platforms that it is about. The unsound come first.
pub fn caveats<'a>(
    general: &'a [Caveat],
    platforms: impl Iterator<Item = (&'a str, &'a [Caveat])>,
) -> Vec<Block> {
    let general = general.iter().map(|it| (it, Vec::new()));
    let mut notes: Vec<(&Caveat, Vec<&str>)> = general.collect();
    for (name, caveats) in platforms {
        for caveat in caveats {
            match notes.iter_mut().find(|it| it.0.message == caveat.message) {
                Some(note) => note.1.push(name),
                None => notes.push((caveat, vec![name])),
            }
        }
    }
    notes.sort_by_key(|it| !it.0.unsound);
    let paragraph = |(caveat, names): (&Caveat, Vec<&str>)| {
        let text = match names.is_empty() {
            true => capitalised(&caveat.message) + ".",
            false => format!("{}: {}.", names.join(", "), caveat.message),
        };
        match caveat.unsound {
            true => Block::labelled(Tone::Warning, "Unsound: ", text),
            false => Block::labelled(Tone::Hint, "Note: ", text),
        }
    };
    let gap = (!notes.is_empty()).then_some(Block::Gap);
    (gap.into_iter().chain(notes.into_iter().map(paragraph))).collect()
}

fn breakdown(platforms: &[Forecast]) -> Block {
    let mut table = TableBuilder::new(platforms)
        .heading(heading("Where the time would go"))
        .left("platform", |it| &it.name);
    for (place, (_, name)) in PARTS.into_iter().enumerate() {
        table = table.right(name, move |it| {
            ForecastFigures::of(it).parts[place].share_of(it.predicted_s)
        });
    }
    table.into()
}

fn latency_cell(latency_s: f64) -> TableCell {
    TableCell::from(seconds(latency_s)).sorted_by(latency_s)
}

fn tolerances(curved: &[(&Forecast, &Curves)]) -> Block {
    let tolerated = |curves: &Curves, place: usize| match curves
        .latency_tolerance
        .get(place)
        .and_then(tolerated_latency)
    {
        Some(latency) => latency.into(),
        None => TableCell::from("any").sorted_by(f32::MAX.into()),
    };
    TableBuilder::new(curved)
        .heading(heading("Tolerated latency"))
        .left("platform", |it| &it.0.name)
        .right("latency", |it| latency_cell(it.0.latency_s))
        .right("1% slower at", |it| tolerated(it.1, 0))
        .right("5% slower at", |it| tolerated(it.1, 1))
        .into()
}

fn other_networks(forecast: &Forecast, curves: &Curves) -> Block {
    let points = (curves.latency_curve.iter()).zip(curves.bandwidth_curve.iter().rev());
    let longest_s = points.clone().fold([0.0; 2], |[late, slow], it| {
        [it.0.predicted_s.max(late), it.1.predicted_s.max(slow)]
    });
    let bar = |time: Figure, of_s: f64| {
        [BarPart::new(
            Tint::Mpi,
            "of the longest:",
            time.share_of(of_s),
        )]
    };
    TableBuilder::new(points)
        .heading(heading(rich![&forecast.name, " with another network"]))
        .right("latency", |it| latency_cell(it.0.latency_s))
        .bars("time", |it| bar(time_at_latency(it.0), longest_s[0]))
        .right("predicted", |it| time_at_latency(it.0))
        .right("bandwidth", |it| {
            TableCell::from(Bandwidth(it.1.bandwidth).to_string()).sorted_by(it.1.bandwidth)
        })
        .bars("time", |it| bar(time_at_bandwidth(it.1), longest_s[1]))
        .right("predicted", |it| time_at_bandwidth(it.1))
        .into()
}
