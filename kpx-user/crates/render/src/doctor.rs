//! What a host can do.

use kpx_records::host_check::{HostCheck, Status};
use kpx_records::wording::{capitalised, count, seconds};

use crate::document::rich_text::rich;
use crate::document::{Block, Document, Tone};

pub fn document(host: &HostCheck) -> Document {
    let can = if host.can_trace { "can" } else { "cannot" };
    let verdict = format!("kpx {can} trace on this host, with Linux {}.", host.kernel);
    let mut blocks = vec![Block::line(rich![verdict].strong()), Block::Gap];
    for check in &host.checks {
        let status = match check.status {
            Status::Ok => "ok",
            Status::Limited => "limited",
            Status::Missing => "MISSING",
        };
        let mut said = check.detail.clone();
        said.extend((check.remedy.iter()).map(|it| format!(". {}.", capitalised(it))));
        let label = format!("{status:9}{:14}", check.name);
        blocks.push(Block::labelled(Tone::Normal, &label, said));
    }
    let summary = match &host.cost {
        Some(cost) => format!(
            "A probed call costs {} with warm caches, and a sample {}. So the default budget pays for at most {} calls a second in a thread.",
            seconds(cost.call_s),
            seconds(cost.sample_s),
            count((cost.calls_per_s_in_budget / 100.0).round() as u64 * 100)
        ),
        None if host.can_trace => "The checks of the probes need root.".to_owned(),
        None => "The remaining checks need what is missing.".to_owned(),
    };
    blocks.push(Block::Gap);
    for level in &host.levels {
        let label = format!(
            "{:9}{:14}",
            if level.in_use { "in use" } else { "" },
            level.name
        );
        blocks.push(Block::labelled(
            Tone::Normal,
            &label,
            format!("With {}: {}.", level.needs, level.gives),
        ));
    }
    blocks.extend([Block::Gap, Block::paragraph(summary)]);
    blocks.into()
}
