//! The program gives memory back to the kernel, and then touches fresh pages again.

use kpx_records::wording;

use crate::findings::candidate::{Candidate, Description};
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::findings::phrases::inside;
use crate::findings::slow_code::SlowCode;
use crate::report::{FindingKind, Symptom};
use crate::stats::{ratio, total};

pub const KIND: FindingKind = FindingKind {
    key: "page_faults",
    title: "Page faults",
    sections: &["system", "flames"],
    symptom: Symptom::Code,
};
const LEAST_SHARE: f64 = 0.15;
const PAGE_BYTES: f64 = 4096.0;
/// Bytes a second. Huge pages take few faults, so only their time tells how much was touched.
const SLOWEST_TOUCHING: f64 = 1.5e8;
/// Memory has to be touched once. Only so many times its size shows that some is touched again.
const LEAST_REPEATS: f64 = 3.0;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let samples = |rank: &RankInputs| {
        Vec::from_iter(
            rank.load
                .thread
                .paging
                .iter()
                .map(|(&leaf, &count)| (leaf, count)),
        )
    };
    let found = SlowCode::find(inputs, LEAST_SHARE, samples);
    Vec::from_iter(found.and_then(|it| candidate(inputs, it)))
}

fn candidate<'a>(inputs: &'a FindingInputs, found: SlowCode<'a>) -> Option<Candidate<'a>> {
    let (row, totals) = (found.worst.row, found.worst.totals);
    let had_bytes = (totals
        .process
        .residency
        .filter(|_| !totals.host.header.launched))
    .map_or(0, |it| it[0].resident_bytes);
    let peak_bytes = row.memory.peak_bytes?;
    let gained = peak_bytes.saturating_sub(had_bytes) as f64;
    let faults = row.scheduler.minor_faults;
    let by_count = faults.unwrap_or(0) as f64 * PAGE_BYTES;
    let by_time = total(found.stacks.iter().map(|it| it.1)) * SLOWEST_TOUCHING;
    (by_count.max(by_time) >= LEAST_REPEATS * gained).then_some(())?;
    let repeated = 1.0 - ratio(gained, by_count).min(1.0) * f64::from(by_count >= by_time);
    Some(found.candidate(KIND, repeated, move |found| {
        let site = found.site(inputs);
        let count = faults.map(|it| format!("Rank {} takes {} page faults", found.worst.row.rank, wording::count(it)));
        let count = count.map(|it| format!(" {it}, and never has more than {}.", wording::bytes(peak_bytes)));
        Description {
            message: format!(
                "{} in the kernel, getting fresh pages and giving them back{}.{}",
                found.ranks_spend(),
                inside(site.as_ref()),
                count.unwrap_or_default()
            ),
            advice: "Reuse the memory. If it comes from malloc, MALLOC_MMAP_MAX_=0 and MALLOC_TRIM_THRESHOLD_=-1 keep it without a rebuild.".into(),
            site,
            ..Description::default()
        }
    }))
}
