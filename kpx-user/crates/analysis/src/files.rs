//! The job's files: their time, calls, sizes and bytes, by rank and call site.

mod groups;
pub(crate) mod uses;

use std::collections::BTreeMap;

use kpx_records::FileCall;
use kpx_records::library::Library;
use kpx_records::site::Site;
use rustc_hash::FxHashMap;
use serde::Serialize;

pub(crate) use self::groups::FileGroups;
use self::uses::{Amounts, FileUse, Uncounted, UseTotals};
use crate::catalog::Catalog;
use crate::ranks::RankTotals;
use crate::stats::{Bucket, ranked, total};

const MOST_ROWS: usize = 200;
/// A file with this share of the time or the bytes is not lumped with the rest of its folder.
const LARGE: f64 = 0.05;
const MOST_SITES: usize = 10;

#[derive(Serialize)]
pub struct File {
    /// `None` with `--no-paths`, and for calls that concern no one file.
    pub path: Option<String>,
    /// How many like files it stands for.
    pub files: Option<u64>,
    pub ranks: Vec<u32>,
    #[serde(flatten)]
    pub totals: FileCalls,
    /// Whether no read or write is missing.
    pub exact: bool,
    /// Of the costliest of `sites`.
    pub site: Option<Site>,
    pub through: Option<&'static str>,
    pub read_sizes: Vec<Bucket<u64>>,
    pub write_sizes: Vec<Bucket<u64>>,
    pub sites: Vec<FileSite>,
    pub by_rank: Vec<FileRank>,
}

#[derive(Serialize)]
pub struct FileCalls {
    pub time_s: f64,
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub opens: u64,
    pub syncs: u64,
    pub other_calls: u64,
    pub bytes_mapped: u64,
    /// With the calls that were not counted, if samples tell of any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimate: Option<FileEstimate>,
}

#[derive(Serialize)]
pub struct FileEstimate {
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub opens: u64,
    pub syncs: u64,
}

#[derive(Serialize)]
pub struct FileSite {
    pub site: Site,
    pub through: &'static str,
    #[serde(flatten)]
    pub totals: FileCalls,
}

#[derive(Serialize)]
pub struct FileRank {
    pub rank: u32,
    #[serde(flatten)]
    pub totals: FileCalls,
}

impl From<&UseTotals> for FileCalls {
    fn from(it: &UseTotals) -> Self {
        let whole = |amounts: Amounts| [amounts.calls, amounts.bytes].map(|it| it.round() as u64);
        let calls = |call| whole(it.counted(call))[0];
        let ([reads, bytes_read], [writes, bytes_written]) = (
            whole(it.counted(FileCall::Read)),
            whole(it.counted(FileCall::Write)),
        );
        let estimate = || {
            let ([reads, bytes_read], [writes, bytes_written]) = (
                whole(it.whole(FileCall::Read)),
                whole(it.whole(FileCall::Write)),
            );
            FileEstimate {
                reads,
                writes,
                bytes_read,
                bytes_written,
                opens: whole(it.whole(FileCall::Open))[0],
                syncs: whole(it.whole(FileCall::Sync))[0],
            }
        };
        Self {
            time_s: it.time_s,
            reads,
            writes,
            bytes_read,
            bytes_written,
            opens: calls(FileCall::Open),
            syncs: calls(FileCall::Sync),
            other_calls: [FileCall::Metadata, FileCall::Map, FileCall::Other]
                .map(calls)
                .into_iter()
                .fold(0, u64::saturating_add),
            bytes_mapped: whole(it.counted(FileCall::Map))[1],
            estimate: it.uncounted.iter().any(|it| it.calls >= 1.0).then(estimate),
        }
    }
}

/// The uses of all a rank's threads, each with whether its process's reads and writes were all counted.
pub(crate) fn uses_of(rank: &RankTotals) -> Vec<(FileUse, bool)> {
    let (period_s, mut all) = (rank.host.sample_period_s(), Vec::new());
    let (processes, mut uncounted) = (rank.process_by_thread(), FxHashMap::default());
    for (thread, process) in
        (rank.threads.iter()).filter_map(|(tid, it)| Some((it, processes.get(tid)?)))
    {
        let uncounted = *uncounted
            .entry(process.record.id)
            .or_insert_with(|| Uncounted::of(process, period_s));
        all.extend(
            uncounted
                .uses(thread, period_s)
                .map(|it| (it, uncounted.is_nothing)),
        );
    }
    all
}

/// The program's line, and the interface through which it reaches a file.
fn caller(catalog: &Catalog, used: &FileUse) -> Option<(Site, &'static str)> {
    let below = catalog.library_stack(used.frame);
    let has = |parts: &[&str]| {
        let mut names = below.iter().filter_map(|it| it.function.as_deref());
        names.any(|name| parts.iter().any(|it| name.contains(it)))
    };
    let through = if matches!(used.access.call, FileCall::Map | FileCall::Fault) {
        "mapping"
    } else if catalog.call_site(used.frame).is_some() {
        "mpi_io"
    } else if below.iter().any(|it| it.library() == Some(Library::Files)) {
        "library"
    } else if has(&[
        "_IO_",
        "printf",
        "fopen",
        "fclose",
        "fflush",
        "fread",
        "fwrite",
        "filebuf",
        "stream",
        "_gfortran",
    ]) {
        "stdio"
    } else {
        "posix"
    };
    Some((catalog.own_stack(used.frame).next()?, through))
}

#[derive(Default)]
struct Row {
    totals: UseTotals,
    is_inexact: bool,
    /// By direction and bits.
    sizes: BTreeMap<(usize, u8), f64>,
    /// By their place among the callers.
    sites: BTreeMap<usize, UseTotals>,
    ranks: BTreeMap<u32, UseTotals>,
}

#[derive(Default)]
struct Callers {
    all: Vec<(Site, &'static str)>,
    places: BTreeMap<(Site, &'static str), usize>,
    by_stack: FxHashMap<(u32, FileCall), Option<usize>>,
}

impl Callers {
    fn place(&mut self, catalog: &Catalog, used: &FileUse) -> Option<usize> {
        *self
            .by_stack
            .entry((used.frame, used.access.call))
            .or_insert_with(|| {
                let (site, through) = caller(catalog, used)?;
                // The compiler's copies of a line are one site, and so is a function without lines.

                let key = (
                    Site {
                        offset: None,
                        ..site.clone()
                    },
                    through,
                );
                Some(*self.places.entry(key).or_insert_with(|| {
                    self.all.push((site, through));
                    self.all.len() - 1
                }))
            })
    }
}

/// Those that the ranks have used within the window.
pub(crate) fn groups(catalog: &Catalog, ranks: &[RankTotals]) -> FileGroups {
    let mut totals = BTreeMap::<u32, UseTotals>::new();
    for (used, _) in ranks
        .iter()
        .filter(|_| !catalog.files.is_empty())
        .flat_map(uses_of)
    {
        totals.entry(used.access.file).or_default().add(&used);
    }
    let [all_s, all_bytes] =
        [|it: &UseTotals| it.time_s, moved].map(|of| total(totals.values().map(of)));
    let is_large = |it: &UseTotals| it.time_s > LARGE * all_s || moved(it) > LARGE * all_bytes;
    FileGroups::of(
        totals
            .iter()
            .filter_map(|(id, it)| Some((catalog.files.get(id)?, is_large(it)))),
    )
}

fn moved(totals: &UseTotals) -> f64 {
    total([FileCall::Read, FileCall::Write].map(|call| totals.whole(call).bytes))
}

/// The costliest first.
pub(crate) fn files(catalog: &Catalog, groups: &FileGroups, ranks: &[RankTotals]) -> Vec<File> {
    let mut callers = Callers::default();
    // By the group of files or, where there is no name, by the function.
    let mut rows = BTreeMap::<Result<usize, Option<String>>, Row>::new();
    for rank in ranks {
        let uses = uses_of(rank);
        let places = Vec::from_iter(uses.iter().map(|it| callers.place(catalog, &it.0)));
        let function = |place: Option<usize>| callers.all[place?].0.function.as_ref();
        // A `close` has no file any more, and is most likely on one that its function uses.
        let named = (uses.iter().zip(&places)).filter_map(|((used, _), &place)| {
            Some((
                (function(place)?, groups.place(used.access.file)?),
                used.counted.calls,
            ))
        });
        let usual = BTreeMap::from_iter(ranked(named).into_iter().rev().map(|it| it.0));
        for ((used, is_exact), &place) in uses.iter().zip(&places) {
            let is_closing = used.access.call == FileCall::Metadata;
            let usual = || usual.get(function(place).filter(|_| is_closing)?).copied();
            let group = groups.place(used.access.file).or_else(usual);
            let row = rows
                .entry(group.ok_or_else(|| function(place).cloned()))
                .or_default();
            row.totals.add(used);
            row.is_inexact |= !is_exact;
            row.ranks.entry(rank.number).or_default().add(used);
            place.inspect(|&it| row.sites.entry(it).or_default().add(used));
            if let Some(direction) = used.access.direction() {
                *row.sizes
                    .entry((direction, used.access.size_bits))
                    .or_default() += used.counted.calls;
            }
        }
    }
    let mut rows = Vec::from_iter(rows);
    rows.sort_by(|a, b| by_cost(&a.1.totals, &b.1.totals));
    let file = |(key, row): (Result<usize, _>, Row)| {
        row.finish(key.ok().map(|it| groups.at(it)), &callers)
    };
    rows.into_iter().take(MOST_ROWS).map(file).collect()
}

/// Among those that no sample has met, the one with more bytes comes first.
fn by_cost(a: &UseTotals, b: &UseTotals) -> std::cmp::Ordering {
    (b.time_s.total_cmp(&a.time_s)).then(moved(b).total_cmp(&moved(a)))
}

impl Row {
    fn finish(self, group: Option<&groups::FileGroup>, callers: &Callers) -> File {
        let mut sites = Vec::from_iter(&self.sites);
        sites.sort_by(|a, b| by_cost(a.1, b.1));
        let site = |(&place, totals): (&usize, &UseTotals)| FileSite {
            site: callers.all[place].0.clone(),
            through: callers.all[place].1,
            totals: totals.into(),
        };
        let sites = Vec::from_iter(sites.into_iter().take(MOST_SITES).map(site));
        let sizes = |direction| {
            let own = self
                .sizes
                .iter()
                .filter(|(key, calls)| key.0 == direction && **calls >= 0.5);
            Vec::from_iter(own.map(|(&(_, bits), calls)| Bucket {
                from: (1 << bits) / 2,
                to: 1 << bits,
                count: calls.round() as u64,
            }))
        };
        let rank = |(&rank, totals): (&u32, &UseTotals)| FileRank {
            rank,
            totals: totals.into(),
        };
        File {
            path: group.map(|it| it.path.clone()),
            files: group.map(|it| it.files),
            ranks: self.ranks.keys().copied().collect(),
            totals: (&self.totals).into(),
            exact: !self.is_inexact,
            site: sites.first().map(|it| it.site.clone()),
            through: sites.first().map(|it| it.through),
            read_sizes: sizes(0),
            write_sizes: sizes(1),
            sites,
            by_rank: self.ranks.iter().map(rank).collect(),
        }
    }
}
