//! How much memory each rank has, and what swapping costs it.

use kpx_records::FileCall;
use serde::Serialize;

use crate::fold::ProcessTotals;
use crate::off_cpu::WaitKey;
use crate::ranks::RankTotals;
use crate::stats::total;

/// Summed over a rank's processes, which counts the pages that they share for each.
#[derive(Default, Serialize)]
pub struct Footprint {
    pub peak_bytes: Option<u64>,
    /// From the first reading to the last.
    pub growth_bytes: Option<i64>,
    pub swapped_bytes: Option<u64>,
    pub swap_s: Option<f64>,
}

pub(crate) fn footprint(rank: &RankTotals) -> Footprint {
    let mut all = Footprint::default();
    let add =
        |total: &mut Option<u64>, more| *total = Some(total.unwrap_or(0).saturating_add(more));
    // Those that replace each other are never there together.
    let last_ns = |process: &ProcessTotals| process.segments.last().map_or(0, |it| it.to_ns);
    let latest_start_ns = rank
        .processes
        .iter()
        .filter_map(|it| it.segments.first())
        .map(|it| it.from_ns)
        .max();
    for process in rank
        .processes
        .iter()
        .filter(|it| Some(last_ns(it)) >= latest_start_ns)
    {
        let peaks = [
            process.usage.peak_bytes,
            process.residency.map(|it| it[1].peak_bytes),
        ];
        peaks
            .into_iter()
            .flatten()
            .max()
            .inspect(|&it| add(&mut all.peak_bytes, it));
        if let Some([first, last]) = process.residency {
            let growth = last
                .resident_bytes
                .wrapping_sub(first.resident_bytes)
                .cast_signed();
            all.growth_bytes = Some(all.growth_bytes.unwrap_or(0).saturating_add(growth));
            add(&mut all.swapped_bytes, last.swapped_bytes);
        }
    }
    let is_page_in = |wait: &WaitKey| {
        wait.access
            .is_some_and(|it| it.call == FileCall::Fault && it.not_stored)
    };
    let waited_s = total(
        rank.threads
            .values()
            .map(|it| it.off_cpu.blocked_s(is_page_in)),
    );
    let swapped = all.swapped_bytes.filter(|_| rank.host.header.sees_files);
    all.swap_s = swapped.map(|bytes| if bytes > 0 { waited_s } else { 0.0 });
    all
}
