//! Splits each rank's time at each call site into waiting, transfer, polling and the unknown.
//!
//! The time itself is the report's, which is measured or sampled over the whole window. The calls
//! that the replay followed count as they were, and `unseen` divides the rest.

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::calls::Mode;
use kpx_records::site::Site;
use rustc_hash::FxHashMap;

use super::split::{SiteSplit, SiteWait, SplitInputs};
use super::unseen::UnseenCalls;
use crate::ranks::RankTotals;
use crate::report::{CallSite, Rank};
use crate::site_key::SiteKey;
use crate::time::seconds;
use crate::waits::kinds::CallKind;
use crate::waits::replay::{ReplayThread, SiteTimes};
use crate::waits::results::{MpiTime, SiteCause, WaitKind, WaitSite};

/// One for each call site of each rank, in their order, and then the waits in `MPI_Finalize`.
pub fn splits<'a>(
    inputs: &SplitInputs<'a>,
    ranks: &'a [Rank],
    totals: &[RankTotals],
) -> Vec<SiteSplit<'a>> {
    let mut threads = BTreeMap::<u32, Vec<&ReplayThread>>::new();
    for thread in &inputs.waits.replay.threads {
        let process = &inputs.waits.processes.list[thread.process as usize];
        threads.entry(process.id).or_default().push(thread);
    }
    let own = |rank: &RankTotals| {
        threads
            .get(&rank.process.record.id)
            .map_or(&[][..], Vec::as_slice)
    };
    let final_waits = (totals.iter()).filter_map(|it| final_wait(inputs, it.number, own(it)));
    let mut kinds = FxHashMap::default();
    for site in ranks.iter().flat_map(|it| &it.call_sites) {
        (kinds.entry(site.call.as_str())).or_insert_with(|| CallKind::named(&site.call));
    }
    let of_rank = |rank: (&'a Rank, &RankTotals)| split(inputs, &kinds, rank, own(rank.1));
    (ranks.iter().zip(totals))
        .flat_map(of_rank)
        .chain(final_waits)
        .collect()
}

fn split<'a>(
    inputs: &SplitInputs,
    kinds: &FxHashMap<&str, CallKind>,
    (rank, totals): (&'a Rank, &RankTotals),
    threads: &[&ReplayThread],
) -> Vec<SiteSplit<'a>> {
    let catalog = inputs.catalog;
    let key = |(call, location)| {
        (
            catalog.call_name(call),
            SiteKey(catalog.shared_site(location)),
        )
    };
    let mut seen = BTreeMap::<_, Vec<&SiteTimes>>::new();
    for times in threads.iter().flat_map(|thread| &thread.sites) {
        let site = key((times.call, times.location));
        seen.entry(site).or_default().push(times);
    }
    let mut sampled = BTreeMap::<_, Vec<_>>::new();
    let process = totals.process.record.id;
    let own = (process, (0, 0))..=(process, (u32::MAX, u32::MAX));
    let own = inputs.samples.sites.range(own);
    for (&(_, site), samples) in own.filter(|_| inputs.samples_show_waits) {
        sampled.entry(key(site)).or_default().push((site, samples));
    }
    let calls = threads.iter().map(|it| it.calls).max().unwrap_or(0);
    let probes_s = calls as f64 * seconds(inputs.waits.replay.call_cost_ns);
    let split = |call: &'a CallSite| {
        let (kind, key) = (
            kinds[call.call.as_str()],
            (call.call.as_str(), SiteKey(call.site.clone())),
        );
        let seen_share = if kind.is_collective() {
            inputs.collectives_seen
        } else {
            inputs.messages_seen
        };
        let unseen = UnseenCalls {
            inputs,
            kind,
            seen: seen.get(&key).map_or(&[], Vec::as_slice),
            samples: sampled.get(&key).map_or(&[], Vec::as_slice),
            seen_share,
            probes_s,
        };
        let in_windows = seen_share < 1.0 || kind.mode == Mode::Polling && !call.totals.exact;
        split_site(rank.rank, call, &unseen, in_windows)
    };
    rank.call_sites.iter().map(split).collect()
}

fn split_site<'a>(
    rank: u32,
    call: &'a CallSite,
    calls: &UnseenCalls,
    in_windows: bool,
) -> SiteSplit<'a> {
    let (all_s, own_s) = (call.totals.time_s, calls.seen_s(|it| it.own_ns));
    let scale = if own_s > all_s { all_s / own_s } else { 1.0 };
    let causes = calls.seen.iter().flat_map(|it| &it.causes);
    let mut split = SiteSplit {
        rank,
        call: &call.call,
        site: call.site.clone(),
        time: MpiTime {
            polling_s: scale * calls.seen_s(|it| it.polling_ns),
            unknown_s: scale * calls.seen_s(|it| it.unknown_ns),
            ..MpiTime::default()
        },
        is_polling: calls.kind.mode == Mode::Polling,
        ..SiteSplit::default()
    };
    split.add_waits(causes.map(|it| calls.inputs.wait(it, scale)));
    let mut seen_transfer_s = own_s - split.time.total_s() / scale;
    let small_s = calls.seen_s(|it| it.small_ns);
    if in_windows {
        calls.divide((all_s - own_s).max(0.0), &mut split);
        // In a window, one call that is held up would outweigh thousands that are not.
        seen_transfer_s = small_s + calls.seen_s(|it| it.large_ns);
    } else {
        split.time.unknown_s += (all_s - calls.seen_s(|it| it.measured_ns)).max(0.0);
    }
    split.time.transfer_s = (all_s - split.time.total_s()).max(0.0);
    split.small_s = split.time.transfer_s * (small_s / seen_transfer_s.max(small_s)).max(0.0);
    split
}

/// The rank's wait in `MPI_Finalize`, which bounds the window and so is none of its call sites.
fn final_wait<'a>(
    inputs: &SplitInputs<'a>,
    rank: u32,
    threads: &[&ReplayThread],
) -> Option<SiteSplit<'a>> {
    let process = &inputs.waits.processes.list[threads.first()?.process as usize];
    let (thread, call) = process.finalize?;
    let mut sites = inputs.waits.replay.threads[thread as usize].sites.iter();
    let times = sites.rfind(|it| it.call == call.call && !it.causes.is_empty())?;
    let mut split = SiteSplit {
        rank,
        call: inputs.catalog.call_name(call.call),
        site: inputs.catalog.shared_site(call.location),
        ..SiteSplit::default()
    };
    // The window may end sooner, with another host's trace.
    let scale = (inputs.window).overlap(call.start_ns, call.start_ns + times.own_ns);
    split.add_waits(times.causes.iter().map(|it| inputs.wait(it, scale)));
    (scale > 0.0).then_some(split)
}

/// The sites of all ranks together, the one with the most waiting first. `causes` names what some
/// ranks' waits came from.
pub fn merged(
    splits: &[SiteSplit],
    causes: impl Fn(&[&SiteSplit]) -> Vec<SiteCause>,
) -> Vec<WaitSite> {
    let mut by_site = BTreeMap::<(&str, SiteKey), Vec<&SiteSplit>>::new();
    for split in splits {
        let key = (split.call, SiteKey(split.site.clone()));
        by_site.entry(key).or_default().push(split);
    }
    let site = |splits: Vec<&SiteSplit>| {
        let (mut time, mut kinds) = (MpiTime::default(), BTreeMap::<WaitKind, f64>::new());
        for split in &splits {
            time += split.time;
            for SiteWait { kind, time_s, .. } in &split.waits {
                *kinds.entry(*kind).or_default() += time_s;
            }
        }
        WaitSite {
            call: splits[0].call.to_owned(),
            site: Site::clone(&splits[0].site),
            ranks: Vec::from_iter(BTreeSet::from_iter(splits.iter().map(|it| it.rank))),
            time,
            kind: (kinds.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))).map(|(kind, _)| kind),
            causes: causes(&splits),
        }
    };
    let mut sites: Vec<WaitSite> = by_site.into_values().map(site).collect();
    sites.sort_by(|a, b| b.time.waiting_s.total_cmp(&a.time.waiting_s));
    sites
}
