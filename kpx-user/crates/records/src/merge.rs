//! Reads several hosts' recordings of one run as one stream of records, with one clock and one
//! range of ids. The recordings advance together, a `Progress` at a time.

mod clocks;
mod coverage;
mod gaps;
mod ids;
mod pipeline;
mod prescan;
mod times;
mod watched;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use self::clocks::{ClockMapping, WALL_CLOCK_ERROR_NS};
use self::pipeline::{Outlet, pipeline};
use self::prescan::Prescan;
pub use self::times::translate_times;
use crate::reader::Reader;
use crate::{Content, Gap, Header, Progress, Warning, parallel};

/// Hosts that write at other moments of a second are still kept within a `Progress` of each other.
const LEAST_ROUND_NS: u64 = 250_000_000;
/// With so many ranks and no calls to match, rounds are long, so that a host's totals stay in the cache.
const MANY_RANKS: usize = 10_000;
const LONG_ROUND_NS: u64 = 4_250_000_000;
const MOST_WALL_CLOCK_ERROR_NS: u64 = 5_000_000_000;
const PRESCANS_AT_ONCE: usize = 16;

/// How a host's clock relates to the first host's.
#[derive(Clone, Copy, Default)]
pub struct HostClock {
    pub error_ns: u64,
    pub drift_ppm: Option<f64>,
}

pub enum MergedItem {
    /// Comes for each host in turn, before anything else.
    Host(Header, HostClock),
    /// A host's record, translated.
    Of(usize, Content),
    /// A record that stands for all hosts.
    Common(Content),
    /// The host's file has ended, and whether it is whole.
    End(usize, bool),
}

impl MergedItem {
    /// Leaves an item that means nothing.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Common(Content::Warning(Warning::default())))
    }
}

/// Passes a record on as a merge would, for a run on one host.
pub fn as_only_host(record: Content, is_first: bool, mut take: impl FnMut(MergedItem)) {
    match &record {
        Content::Header(header) if is_first => {
            take(MergedItem::Host(header.clone(), HostClock::default()))
        }
        Content::Progress(progress) => take(MergedItem::Of(0, Content::Progress(*progress))),
        Content::Coverage(_) => {}
        _ => return take(MergedItem::Of(0, record)),
    }
    take(MergedItem::Common(record));
}

pub fn open(path: &Path) -> Result<BufReader<File>> {
    let file = File::open(path)
        .with_context(|| format!("cannot open {}; check its name and owner", path.display()))?;
    Ok(BufReader::new(file))
}

pub fn unreadable(path: &Path) -> impl Fn(anyhow::Error) -> anyhow::Error {
    move |error| anyhow!("cannot read {}: {error}", path.display())
}

/// What the hosts' records are joined in.
#[derive(Default)]
struct MergedState {
    ids: ids::MergedIds,
    coverage: coverage::MergedCoverage,
    gaps: gaps::MergedGaps,
}

struct HostStream<'a> {
    path: &'a Path,
    reader: Reader<BufReader<File>>,
    mapping: ClockMapping,
    ids: ids::HostIds,
    progress: Progress,
    /// The host's further files, and its last `Progress` in those before this one.
    later: std::vec::IntoIter<(&'a Path, ClockMapping)>,
    earlier: Progress,
}

/// Each item is only lent to `take`, which moves out of it what it wants to keep.
pub fn merge(paths: &[PathBuf], take: impl FnMut(&mut MergedItem)) -> Result<()> {
    pipeline(|outlet| decode(paths, outlet), take)
}

/// The same for the recording of a run on one host.
pub fn only_host(source: impl Read + Send, take: impl FnMut(&mut MergedItem)) -> Result<()> {
    let decode = |outlet: &mut Outlet| {
        let mut reader = Reader::open(source)?;
        as_only_host(Content::Header(reader.header.clone()), true, |it| {
            outlet.put(it)
        });
        while let Some(record) = reader.next_record_reusing(&mut outlet.spare_intervals)? {
            as_only_host(record, false, |it| outlet.put(it));
        }
        outlet.put(MergedItem::End(0, reader.whole == Some(true)));
        Ok(())
    };
    pipeline(decode, take)
}

fn decode(paths: &[PathBuf], outlet: &mut Outlet) -> Result<()> {
    let ClockAlignment {
        hosts,
        were_compared,
        round_ns,
    } = watched::align(paths)?.map_or_else(|| align(paths), Ok)?;
    let mut streams = Vec::new();
    let mut common_header: Option<Header> = None;
    for files in hosts {
        let mut later = files.into_iter();
        let (path, mapping) = later.next().context("no recordings")?;
        let reader = Reader::open(open(path)?).map_err(unreadable(path))?;
        let header = Header {
            start_ns: mapping.map(reader.header.start_ns),
            ..reader.header.clone()
        };
        let common = common_header.get_or_insert_with(|| header.clone());
        common.start_ns = common.start_ns.max(header.start_ns);
        outlet.put(MergedItem::Host(
            header,
            HostClock {
                error_ns: mapping.error_ns(),
                drift_ppm: mapping.drift_ppm(),
            },
        ));
        streams.push((
            streams.len(),
            HostStream {
                path,
                reader,
                mapping,
                ids: ids::HostIds::default(),
                progress: Progress::default(),
                later,
                earlier: Progress::default(),
            },
        ));
    }
    outlet.put(MergedItem::Common(Content::Header(
        common_header.context("no recordings")?,
    )));
    if !were_compared {
        let text = format!(
            "the hosts' clocks were not compared, so they are taken to agree within {} ms; trace with `kpx-trace cluster`",
            WALL_CLOCK_ERROR_NS / 1_000_000
        );
        outlet.put(MergedItem::Common(Content::Warning(Warning { text })));
    }

    let mut merged = MergedState::default();
    let (mut latest_ns, mut calls_until_ns) = (0_u64, None);
    while !streams.is_empty() {
        let target_ns = if latest_ns == 0 {
            0
        } else {
            latest_ns.saturating_add(round_ns)
        };
        for (host, stream) in &mut streams {
            stream.advance(*host, target_ns, &mut merged, outlet)?;
            latest_ns = latest_ns.max(stream.progress.time_ns);
            calls_until_ns = calls_until_ns
                .into_iter()
                .chain(stream.progress.calls_until_ns)
                .min();
            if let Some(whole) = stream.reader.whole {
                outlet.put(MergedItem::End(*host, whole));
            }
        }
        streams.retain(|(_, stream)| stream.reader.whole.is_none());
        let earliest_ns = streams
            .iter()
            .map(|(_, stream)| stream.progress.time_ns)
            .min();
        for change in merged
            .coverage
            .changes_until(earliest_ns.unwrap_or(u64::MAX))
        {
            outlet.put(MergedItem::Common(Content::Coverage(change)));
        }
        let time_ns = earliest_ns.unwrap_or(latest_ns);
        let progress = Progress {
            time_ns,
            call_gap: merged.gaps.end_round(time_ns),
            calls_until_ns,
            finished: streams.is_empty(),
            ..Progress::default()
        };
        outlet.put(MergedItem::Common(Content::Progress(progress)));
    }
    Ok(())
}

impl HostStream<'_> {
    /// On the common clock. The time between two of the host's files is a gap.
    fn next_record(&mut self, host: usize, outlet: &mut Outlet) -> Result<Option<Content>> {
        loop {
            let record = self.reader.next_record_reusing(&mut outlet.spare_intervals);
            if let Some(mut record) = record.map_err(unreadable(self.path))? {
                translate_times(&mut record, &|it| self.mapping.map(it));
                return Ok(Some(record));
            }
            let Some((path, mapping)) = self.later.next() else {
                return Ok(None);
            };
            let reader = Reader::open(open(path)?).map_err(unreadable(path))?;
            let (from_ns, start_ns) = (self.progress.time_ns, mapping.map(reader.header.start_ns));
            let (own, theirs) = (&self.reader.header, &reader.header);
            if start_ns < from_ns
                || theirs.sample_period_ns != own.sample_period_ns
                || theirs.call_names != own.call_names
            {
                let text = format!(
                    "{} is left out, as it overlaps its host's file before, or another version of kpx made it; report on it alone",
                    path.display()
                );
                outlet.put(MergedItem::Common(Content::Warning(Warning { text })));
                continue;
            }
            for to_ns in [None, Some(start_ns)] {
                outlet.put(MergedItem::Of(host, Content::Gap(Gap { from_ns, to_ns })));
            }
            (self.path, self.reader, self.mapping) = (path, reader, mapping);
            (self.ids, self.earlier) = (ids::HostIds::default(), self.progress);
        }
    }
    /// Reads up to the first `Progress` from a time on.
    fn advance(
        &mut self,
        host: usize,
        target_ns: u64,
        merged: &mut MergedState,
        outlet: &mut Outlet,
    ) -> Result<()> {
        while let Some(mut record) = self.next_record(host, outlet)? {
            let mut is_there = false;
            match &mut record {
                Content::Progress(progress) => {
                    progress.collector_cpu_ns = progress
                        .collector_cpu_ns
                        .saturating_add(self.earlier.collector_cpu_ns);
                    progress.blind_collector_ns = progress
                        .blind_collector_ns
                        .saturating_add(self.earlier.blind_collector_ns);
                    self.progress = *progress;
                    merged.gaps.add(host, progress);
                    is_there = progress.time_ns >= target_ns && !progress.finished;
                }
                // A launcher's variables can differ between its own host and the others.
                Content::Process(process) => process.job = None,
                _ => {}
            }
            if self.ids.translate(host, &mut record, &mut merged.ids) {
                match record {
                    Content::Coverage(change) => merged.coverage.add(host, change),
                    record => outlet.put(MergedItem::Of(host, record)),
                }
            }
            if is_there {
                break;
            }
        }
        Ok(())
    }
}

struct ClockAlignment<'a> {
    /// Each host's files in their order, with the mapping from each one's clock to the first one's.
    hosts: Vec<Vec<(&'a Path, ClockMapping)>>,
    were_compared: bool,
    round_ns: u64,
}

/// Also checks that the recordings belong together.
fn align(paths: &[PathBuf]) -> Result<ClockAlignment<'_>> {
    let prescan = |path: &PathBuf| Prescan::of(open(path)?).map_err(unreadable(path));
    // A few at a time, since one may hold many spans.
    let mut prescans = (paths.chunks(PRESCANS_AT_ONCE))
        .flat_map(|it| parallel::map(it.len(), |place| prescan(&it[place])));
    let first = prescans.next().context("no recordings")??;
    let mut owners: BTreeMap<u32, &PathBuf> =
        first.ranks.iter().map(|&it| (it, &paths[0])).collect();
    let (mut mappings, mut were_compared) = (vec![ClockMapping::identity()], true);
    let mut has_calls = first.has_calls;
    let first_to_front_end = ClockMapping::to_front_end(&first.clocks);
    for (path, own) in paths[1..].iter().zip(prescans) {
        let own = own?;
        let apart = |other: &Path, why: &str| {
            format!(
                "{} and {} are not of one run: {why}; report on each run by itself",
                other.display(),
                path.display()
            )
        };
        ensure!(
            own.header.run == first.header.run,
            apart(&paths[0], "different traces made them")
        );
        ensure!(
            own.header.call_names == first.header.call_names,
            apart(&paths[0], "different versions of kpx made them")
        );
        for &rank in &own.ranks {
            if let Some(other) = owners.insert(rank, path) {
                bail!(apart(other, &format!("both have rank {rank}")));
            }
        }
        let compared = ClockMapping::to_front_end(&own.clocks).zip(first_to_front_end.clone());
        let by_front_end = compared.map(|(theirs, firsts)| theirs.relative_to(&firsts));
        let by_wall_clock = ClockMapping::to_wall_clock(&own.header)
            .relative_to(&ClockMapping::to_wall_clock(&first.header));
        // Another run of the same program has the same calls, so the wall clocks have to agree roughly.
        let is_near = |it: &ClockMapping| {
            it.map(own.header.start_ns)
                .abs_diff(by_wall_clock.map(own.header.start_ns))
                < MOST_WALL_CLOCK_ERROR_NS
        };
        let compared = by_front_end.or_else(|| {
            ClockMapping::between(own.first_sync_spans(), first.first_sync_spans()).filter(is_near)
        });
        were_compared &= compared.is_some();
        has_calls |= own.has_calls;
        let mapping = compared.unwrap_or(by_wall_clock);
        let overlaps = mapping.map(own.header.start_ns) <= first.end_ns
            && first.header.start_ns <= mapping.map(own.end_ns);
        ensure!(
            overlaps || own.header.run != 0,
            apart(&paths[0], "they were made at different times")
        );
        mappings.push(mapping.tightened(&own.sync_spans, &first.sync_spans));
    }
    let round_ns = if has_calls || owners.len() <= MANY_RANKS {
        LEAST_ROUND_NS
    } else {
        LONG_ROUND_NS
    };
    let files = paths.iter().map(PathBuf::as_path).zip(mappings);
    Ok(ClockAlignment {
        hosts: files.map(|it| vec![it]).collect(),
        were_compared,
        round_ns,
    })
}
