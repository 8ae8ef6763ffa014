//! The program's CPU time by function, loop and line, estimated from sampled stacks.
//!
//! A sample's time is `self_s` of the function, loop and line that hold its leaf most closely. It
//! is `total_s` of each one that any of its frames is in, once, however often that recurs. It is
//! `own_s` of the innermost ones that are the program's own, so a library's time is its caller's.

mod call_path;
mod call_tree;
mod index;
mod slow_ranks;
mod stack_times;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

pub use self::call_path::{Callee, CalleeKind};
pub use self::call_tree::CallNode;
pub(crate) use self::call_tree::call_tree;
pub(crate) use self::index::{GENERATED_CODE, state_name};
pub(crate) use self::slow_ranks::extra_time;
use kpx_records::Counter;
use kpx_records::site::Site;

use self::index::{ProfileIndex, RowId};
use crate::catalog::Catalog;
use crate::computation::Instructions;
use crate::ranks::RankSamples;
use crate::stats::total;

/// The most loops, and the most lines, that a profile lists for their self time, and again for their
/// own time.
const MAX_ROWS: usize = 200;

pub(crate) struct CounterTotal {
    pub counter: Counter,
    pub count: u64,
    pub exact: bool,
}

/// Where slow ranks spend more time than the others. The times are means a rank.
#[derive(Debug, PartialEq)]
pub(crate) struct ExtraTime {
    pub site: Site,
    pub slow_s: f64,
    pub others_s: f64,
}

/// Functions, loops and lines are in the order of their self time.
#[derive(Debug, Default, Serialize)]
pub struct Profile {
    pub functions: Vec<Function>,
    pub loops: Vec<Loop>,
    pub lines: Vec<Line>,
    pub counts: Vec<Count>,
}

impl Profile {
    /// The functions in the order of their own time.
    pub fn own_functions(&self) -> Vec<&Function> {
        let mut functions = Vec::from_iter(&self.functions);
        functions.sort_by(|a, b| b.time.own_s.total_cmp(&a.time.own_s));
        functions
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Function {
    pub name: String,
    pub object: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub near: Option<kpx_records::site::Neighbour>,
    #[serde(flatten)]
    pub time: ProfileTime,
    /// `None` for native code.
    pub language: Option<&'static str>,
    pub calls: Option<u64>,
    pub calls_exact: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Loop {
    pub function: String,
    pub file: Option<String>,
    pub from_line: Option<u32>,
    pub to_line: Option<u32>,
    /// Where a loop without lines starts in its object.
    pub offset: Option<u64>,
    #[serde(flatten)]
    pub time: ProfileTime,
    /// Of its self time.
    pub instructions: Option<Instructions>,
    /// Whether it computes in scalars, and nothing in its code stands in the way of vectors.
    pub vectorizable: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Line {
    pub function: String,
    pub file: String,
    pub line: u32,
    #[serde(flatten)]
    pub time: ProfileTime,
}

/// Sums over the ranks.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ProfileTime {
    pub self_s: f64,
    pub total_s: f64,
    /// Without what is inside a system library, but with what it spends in those that it calls.
    pub own_s: f64,
    pub spread: Spread,
    #[serde(skip)]
    pub own_spread: Spread,
}

/// The time of single ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Spread {
    pub min_s: f64,
    pub mean_s: f64,
    pub max_s: f64,
    /// `None` if no rank has any.
    pub max_rank: Option<u32>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Count {
    pub function: String,
    pub file: Option<String>,
    /// `None` for a function.
    pub line: Option<u32>,
    pub count: u64,
    pub exact: bool,
    pub time_per_call_s: Option<f64>,
}

pub(crate) fn profile(
    catalog: &Catalog,
    ranks: &[RankSamples],
    counted: &[CounterTotal],
) -> Profile {
    let mut index = timed_rows(catalog, ranks);
    let counts = counts(&mut index, counted);
    Profile {
        functions: costliest(index.functions.rows, |it| it.time, usize::MAX),
        loops: costliest(index.loops.rows, |it| it.time, MAX_ROWS),
        lines: costliest(index.lines.rows, |it| it.time, MAX_ROWS),
        counts,
    }
}

/// `computing` is the time by location.
pub(crate) fn add_instructions(
    loops: &mut [Loop],
    catalog: &Catalog,
    computing: &BTreeMap<u32, f64>,
) {
    let mut by_loop = FxHashMap::<_, Vec<(u32, f64)>>::default();
    for (&location, &time_s) in computing {
        if let Some(innermost) = catalog.loops(location).first() {
            let row = Loop::at(catalog, location, innermost);
            by_loop
                .entry(row.key())
                .or_default()
                .push((location, time_s));
        }
    }
    for row in loops {
        if let Some(samples) = by_loop.get(&row.key()) {
            // The compiler's copies of a loop may differ.
            let scalar = samples
                .iter()
                .filter(|it| catalog.loops(it.0)[0].vectorizable_bits > 0);
            let instructions = Instructions::of(catalog, samples.iter().copied());
            row.vectorizable = Some(total(scalar.map(|it| it.1)) > instructions.total_s() / 2.0);
            row.instructions = Some(instructions);
        }
    }
}

pub(crate) fn all_lines(catalog: &Catalog, ranks: &[RankSamples]) -> Vec<Line> {
    timed_rows(catalog, ranks).lines.rows
}

fn timed_rows<'a>(catalog: &'a Catalog, ranks: &[RankSamples]) -> ProfileIndex<'a> {
    // Sorted, so that the rows and their sums do not depend on the order of a hash map.
    let mut stacks = BTreeMap::<u32, Vec<(u32, f64)>>::new();
    for samples in ranks {
        for (&leaf, &seconds) in &samples.seconds_by_frame {
            stacks
                .entry(leaf)
                .or_default()
                .push((samples.rank, seconds));
        }
    }
    let mut index = ProfileIndex::new(catalog);
    let mut tallies = FxHashMap::<RowId, RowStacks>::default();
    for (&leaf, by_rank) in &stacks {
        let seconds: f64 = by_rank.iter().map(|(_, seconds)| seconds).sum();
        let rows = index.rows_of_stack(leaf);
        for row in rows.all {
            tallies.entry(row).or_default().total_s += seconds;
        }
        for row in rows.innermost {
            tallies.entry(row).or_default().innermost.push(by_rank);
        }
        for row in rows.own {
            tallies.entry(row).or_default().own.push(by_rank);
        }
    }
    for (row, tally) in tallies {
        *index.time_mut(row) = tally.time(ranks.len());
    }
    index
}

/// The stacks that count for a row, each as its ranks and their seconds.
#[derive(Default)]
struct RowStacks<'a> {
    total_s: f64,
    innermost: Vec<&'a [(u32, f64)]>,
    own: Vec<&'a [(u32, f64)]>,
}

impl RowStacks<'_> {
    fn time(&self, ranks: usize) -> ProfileTime {
        let [self_s, own_s] = [&self.innermost, &self.own].map(|it| SecondsByRank::of(it));
        ProfileTime {
            self_s: self_s.sum(),
            total_s: self.total_s,
            own_s: own_s.sum(),
            spread: self_s.spread(ranks),
            own_spread: own_s.spread(ranks),
        }
    }
}

/// In the order of the ranks.
struct SecondsByRank(Vec<(u32, f64)>);

impl SecondsByRank {
    fn of(stacks: &[&[(u32, f64)]]) -> Self {
        let mut all = stacks.concat();
        all.sort_by_key(|it| it.0);
        let ranks = all.chunk_by(|a, b| a.0 == b.0);
        let sum = |own: &[(u32, f64)]| (own[0].0, total(own.iter().map(|it| it.1)));
        Self(ranks.map(sum).collect())
    }

    fn sum(&self) -> f64 {
        total(self.0.iter().map(|it| it.1))
    }

    fn spread(&self, ranks: usize) -> Spread {
        let least = self.0.iter().map(|it| it.1).reduce(f64::min);
        let most = self.0.iter().min_by(|a, b| b.1.total_cmp(&a.1));
        Spread {
            min_s: least.filter(|_| self.0.len() == ranks).unwrap_or(0.0),
            mean_s: self.sum() / ranks as f64,
            max_s: most.map_or(0.0, |it| it.1),
            max_rank: most.map(|it| it.0),
        }
    }
}

fn costliest<T>(mut rows: Vec<T>, time: impl Fn(&T) -> ProfileTime, most: usize) -> Vec<T> {
    rows.sort_by(|a, b| {
        let (a, b) = (time(a), time(b));
        b.self_s
            .total_cmp(&a.self_s)
            .then(b.total_s.total_cmp(&a.total_s))
    });
    // A line that calls a library may have little self time.
    let mut by_own = Vec::from_iter(rows.iter().map(|it| time(it).own_s).enumerate());
    by_own.sort_by(|a, b| b.1.total_cmp(&a.1));
    let by_own = by_own.into_iter().take(most).filter(|it| it.1 > 0.0);
    let also = FxHashSet::from_iter(by_own.map(|it| it.0));
    let kept = (rows.into_iter().enumerate()).filter(|(at, _)| *at < most || also.contains(at));
    kept.map(|it| it.1).collect()
}

/// Sums the counters of each function or line, and gives the functions their calls.
fn counts(index: &mut ProfileIndex, counted: &[CounterTotal]) -> Vec<Count> {
    let mut counted: Vec<_> = counted.iter().collect();
    counted.sort_by_key(|it| it.counter.id);
    let mut counts = BTreeMap::new();
    for CounterTotal {
        counter,
        count,
        exact,
    } in counted
    {
        let line = counter.file.as_deref().zip(counter.line);
        let function = line.is_none().then(|| index.counted_function(counter));
        let sum = counts.entry((function, line)).or_insert_with(|| Count {
            function: counter.function.clone(),
            file: counter.file.clone(),
            line: counter.line,
            count: 0,
            exact: true,
            time_per_call_s: None,
        });
        sum.count = sum.count.saturating_add(*count);
        sum.exact &= exact;
    }
    for (&(function, line), count) in &mut counts {
        let mut total_s = line.and_then(|(file, line)| Some(index.line(file, line)?.time.total_s));
        if let Some(row) = function {
            // Calls that were inlined pass no probe.
            count.exact &= !index.inlined.contains(&row);
            let function = &mut index.functions.rows[row];
            (function.calls, function.calls_exact) = (Some(count.count), Some(count.exact));
            count.file.clone_from(&function.file);
            total_s = Some(function.time.total_s);
        }
        let total_s = total_s.filter(|&total_s| total_s > 0.0 && count.exact && count.count > 0);
        count.time_per_call_s = total_s.map(|total_s| total_s / count.count as f64);
    }
    let mut counts: Vec<_> = counts.into_values().collect();
    counts.sort_by_key(|it| std::cmp::Reverse(it.count));
    counts
}
