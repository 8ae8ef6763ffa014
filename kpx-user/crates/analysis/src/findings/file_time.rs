//! Sorts the time that a rank spends on files by what would cure it.
//!
//! That time is the kernel's, the waits, and what libraries do on the way, such as formatting. The part that becomes
//! a finding is taken off the rank's load, so that no other finding has it too.

use std::collections::BTreeMap;

use kpx_records::FileCall;
use kpx_records::purpose::Purpose;
use kpx_records::wording::{brief, innermost};

use super::load::Load;
use crate::catalog::Catalog;
use crate::file_totals::FileAccess;
use crate::files::uses::Uncounted;
use crate::ranks::RankTotals;
use crate::stats::{max, mean, total};

/// Of the window. Less is the normal price of having results.
const LEAST_SHARE: f64 = 0.08;
/// A transfer with no more significant bits is mostly the call's own cost, and one with up to the second
/// is mostly that of opening its file.
const SMALL_BITS: u8 = 11;
const BRIEF_FILE_BITS: u8 = 17;
/// A function with this share of its file time in opening and closing has too many files.
const MOSTLY_METADATA: f64 = 0.35;
/// Formatting gives at least this many bytes a second. If they are not written, it serves something else.
const SLOWEST_FORMATTING: f64 = 1e6;
/// Ranks with less of the worst one's time on files take no part in it.
const LEAST_PART: f64 = 1.0 / 3.0;

const OUTPUT_WORDS: [&str; 8] = [
    "writ",
    "dump",
    "output",
    "print",
    "save",
    "checkpoint",
    "restart",
    "snapshot",
];
/// Of the time of a function with such a name.
const LEAST_ON_FILES: f64 = 1.0 / 3.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Output,
    Sync,
    Metadata,
    SmallCalls,
    /// Plain reading and writing.
    Volume,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Library(Purpose),
    /// The program's own work in a function for output.
    Preparing,
    Running(FileAccess),
    Blocked(FileAccess),
}

#[derive(Clone, Copy)]
pub struct FileTime {
    pub cause: Cause,
    pub activity: Activity,
    pub leaf: u32,
    pub time_s: f64,
}

/// What is to become a finding.
pub struct FileLoss {
    /// `None` for all the file time of a few ranks, for which the others wait.
    pub cause: Option<Cause>,
    pub cost_s: f64,
    /// By the rank's place.
    pub times: Vec<Vec<FileTime>>,
}

pub fn is_small(access: FileAccess) -> bool {
    access.direction().is_some() && (1..=SMALL_BITS).contains(&access.size_bits)
}

impl Activity {
    pub fn access(self) -> Option<FileAccess> {
        match self {
            Self::Library(_) | Self::Preparing => None,
            Self::Running(access) | Self::Blocked(access) => Some(access),
        }
    }

    fn cause(self) -> Cause {
        match (self, self.access()) {
            (Self::Library(Purpose::Formatting), _) => Cause::Output,
            (Self::Library(Purpose::Opening), _) => Cause::Metadata,
            (_, Some(access)) => match access.call {
                FileCall::Sync | FileCall::SynchronousWrite => Cause::Sync,
                FileCall::Open | FileCall::Metadata => Cause::Metadata,
                _ if is_small(access) => Cause::SmallCalls,
                _ => Cause::Volume,
            },
            _ => Cause::Volume,
        }
    }
}

pub fn time_s<'a>(times: impl IntoIterator<Item = &'a FileTime>) -> f64 {
    total(times.into_iter().map(|it| it.time_s))
}

fn of_cause(times: &[FileTime], cause: Cause) -> f64 {
    time_s(times.iter().filter(|it| it.cause == cause))
}

/// Of the thread that sets the rank's pace, outside MPI.
fn file_times(catalog: &Catalog, rank: &RankTotals, load: &Load) -> Vec<FileTime> {
    let period_s = rank.host.sample_period_s();
    let mut in_user_code = BTreeMap::from_iter(
        (load.thread.samples.iter()).map(|(&leaf, it)| (leaf, it.outside * period_s)),
    );
    let mut all = Vec::new();
    for used in Uncounted::default().uses(load.thread, period_s) {
        in_user_code
            .entry(used.frame)
            .and_modify(|it| *it -= used.running_s);
        all.push((Activity::Running(used.access), used.frame, used.running_s));
        all.push((Activity::Blocked(used.access), used.frame, used.blocked_s));
    }
    in_user_code.retain(|&leaf, &mut time_s| {
        let purpose = catalog
            .purpose(leaf)
            .filter(|&it| it != Purpose::Allocating);
        all.extend(purpose.map(|it| (Activity::Library(it), leaf, time_s)));
        purpose.is_none()
            && catalog
                .frame(leaf)
                .is_some_and(|it| it.call == 0 && it.openmp == 0)
    });
    all.retain(|&(_, leaf, time_s)| time_s > 0.0 && catalog.call_site(leaf).is_none());
    let on_files = Vec::from_iter(all.iter().map(|&(_, leaf, time_s)| (leaf, time_s)));
    let preparing = in_output_routines(catalog, &on_files, &Vec::from_iter(in_user_code));
    all.extend(
        preparing
            .into_iter()
            .map(|(leaf, time_s)| (Activity::Preparing, leaf, time_s)),
    );
    let timed = |(activity, leaf, time_s): (Activity, u32, f64)| FileTime {
        cause: activity.cause(),
        activity,
        leaf,
        time_s,
    };
    all.into_iter().map(timed).collect()
}

/// The outermost of the program's functions whose name says that it is for output.
pub fn output_routine(catalog: &Catalog, leaf: u32) -> Option<String> {
    let is_for_output = |name: &String| {
        let own = innermost(&brief(name)).to_lowercase();
        OUTPUT_WORDS.iter().any(|it| own.contains(it))
    };
    let own = catalog
        .own_stack(leaf)
        .filter(|it| it.is_named() && !it.is_system());
    own.filter_map(|it| it.function)
        .filter(is_for_output)
        .last()
}

/// Of a thread's `others` stacks and times, those in a function for output that bears its name out. Packing
/// and compressing are the program's own code, and go when the output does.
fn in_output_routines(
    catalog: &Catalog,
    on_files: &[(u32, f64)],
    others: &[(u32, f64)],
) -> Vec<(u32, f64)> {
    let [on_files_s, others_s] = [on_files, others].map(|it| total(it.iter().map(|it| it.1)));
    if on_files_s < LEAST_SHARE * LEAST_ON_FILES * (on_files_s + others_s) {
        return Vec::new();
    }
    let mut routines = BTreeMap::<String, [Vec<(u32, f64)>; 2]>::new();
    for (side, stacks) in [on_files, others].into_iter().enumerate() {
        for &(leaf, time_s) in stacks.iter().filter(|it| it.1 > 0.0) {
            if let Some(name) = output_routine(catalog, leaf) {
                routines.entry(name).or_default()[side].push((leaf, time_s));
            }
        }
    }
    let is_borne_out = |sides: &[Vec<(u32, f64)>; 2]| {
        let [on_files_s, own_s] = sides.each_ref().map(|it| total(it.iter().map(|it| it.1)));
        // One that has most of the other work too is the program itself.
        on_files_s >= LEAST_ON_FILES * (on_files_s + own_s) && own_s < others_s / 2.0
    };
    routines
        .into_values()
        .filter(is_borne_out)
        .flat_map(|[_, own]| own)
        .collect()
}

/// A cure also saves what goes with its cause.
fn join_causes(catalog: &Catalog, mut times: Vec<FileTime>) -> Vec<FileTime> {
    let is_read = |it: &FileTime| {
        (it.activity.access()).is_some_and(|it| matches!(it.call, FileCall::Read | FileCall::Fault))
    };
    if of_cause(&times, Cause::Output) >= time_s(times.iter().filter(|it| !is_read(it))) / 4.0 {
        let is_output = |it: &&mut FileTime| !is_read(it) && it.cause != Cause::Sync;
        times
            .iter_mut()
            .filter(is_output)
            .for_each(|it| it.cause = Cause::Output);
    }
    let mut by_function = BTreeMap::<_, Vec<FileTime>>::new();
    for time in times {
        (by_function
            .entry(catalog.own_site(time.leaf).function)
            .or_default())
        .push(time);
    }
    for times in by_function.values_mut() {
        let [metadata_s, small_s, volume_s] =
            [Cause::Metadata, Cause::SmallCalls, Cause::Volume].map(|it| of_cause(times, it));
        let (cause, most_bits) = match () {
            () if metadata_s >= MOSTLY_METADATA * (metadata_s + small_s + volume_s) => {
                (Cause::Metadata, BRIEF_FILE_BITS)
            }
            () if small_s >= volume_s => (Cause::SmallCalls, SMALL_BITS),
            () => continue,
        };
        for time in times
            .iter_mut()
            .filter(|it| it.cause > cause && it.activity != Activity::Preparing)
        {
            if time
                .activity
                .access()
                .is_none_or(|it| it.size_bits <= most_bits)
            {
                time.cause = cause;
            }
        }
    }
    by_function.into_values().flatten().collect()
}

/// Takes the losses off the loads.
pub fn file_losses(
    catalog: &Catalog,
    ranks: &[RankTotals],
    loads: &mut [Load],
    window_s: f64,
) -> Vec<FileLoss> {
    let mut times = Vec::from_iter(
        (ranks.iter().zip(&*loads)).map(|(rank, load)| file_times(catalog, rank, load)),
    );
    let written: Option<f64> = (ranks
        .iter()
        .map(|it| Some(it.process.usage.bytes_written? as f64)))
    .sum();
    if written.is_some_and(|it| {
        it < SLOWEST_FORMATTING * total(times.iter().map(|it| of_cause(it, Cause::Output)))
    }) {
        (times.iter_mut()).for_each(|it| it.retain(|it| it.cause != Cause::Output));
    }
    let mut times = Vec::from_iter(times.into_iter().map(|it| join_causes(catalog, it)));
    let worst_s = max(times.iter().map(time_s));
    let takes_part = Vec::from_iter(times.iter().map(|it| time_s(it) > LEAST_PART * worst_s));
    let are_few = 2 * takes_part.iter().filter(|it| **it).count() <= ranks.len();
    let causes = [
        Cause::Output,
        Cause::Sync,
        Cause::Metadata,
        Cause::SmallCalls,
    ];
    let mut losses = Vec::new();
    for cause in are_few.then_some(None).into_iter().chain(causes.map(Some)) {
        let is_its =
            |place: usize, time: &FileTime| cause.map_or(takes_part[place], |it| it == time.cause);
        let parts_s = (times.iter().enumerate())
            .map(|(place, it)| time_s(it.iter().filter(|it| is_its(place, it))));
        let parts_s = Vec::from_iter(parts_s);
        // Ranks that use their files in turn each make the others wait.
        let in_turn_s = cause
            .filter(|_| !are_few)
            .map_or(0.0, |_| mean(parts_s.iter().copied()));
        let cost_s = Load::saving_s(loads.iter().zip(parts_s)).max(in_turn_s);
        if cost_s >= LEAST_SHARE * window_s && cost_s > 0.0 {
            let own = (times.iter_mut().enumerate())
                .map(|(place, all)| Vec::from_iter(all.extract_if(.., |it| is_its(place, it))));
            let times = Vec::from_iter(own);
            loads
                .iter_mut()
                .zip(&times)
                .for_each(|(load, times)| take_off(load, times));
            losses.push(FileLoss {
                cause,
                cost_s,
                times,
            });
        }
    }
    losses
}

fn take_off(load: &mut Load, times: &[FileTime]) {
    for time in times {
        let part_s = match time.activity {
            Activity::Library(_) | Activity::Preparing => &mut load.work_s,
            Activity::Running(_) => {
                load.files_s = (load.files_s - time.time_s).max(0.0);
                &mut load.blocked_s
            }
            Activity::Blocked(_) => {
                load.named_file_waits_s += time.time_s;
                &mut load.blocked_s
            }
        };
        *part_s = (*part_s - time.time_s).max(0.0);
    }
}
