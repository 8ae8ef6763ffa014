//! The ways in which a program uses files slowly.

use kpx_records::FileCall;
use kpx_records::purpose::Purpose;
use kpx_records::wording::{self, seconds};

use crate::file_totals::FileAccess;
use crate::files::uses::{Amounts, FileUse, UseTotals};
use crate::files::uses_of;
use crate::findings::candidate::{Candidate, Description};
use crate::findings::claims::Cost;
use crate::findings::file_time::{
    Activity, Cause, FileLoss, FileTime, is_small, output_routine, time_s,
};
use crate::findings::inputs::{FindingInputs, RankInputs};
use crate::findings::phrases::{inside, others_wait, ranks_spend};
use crate::openmp::hottest_site;
use crate::report::{FindingKind, Symptom};
use crate::stats::{max, ranked};

const fn kind(key: &'static str, title: &'static str, symptom: Symptom) -> FindingKind {
    FindingKind {
        key,
        title,
        sections: &["files", "flames"],
        symptom,
    }
}

const SERIAL: FindingKind = kind("serial_io", "Serial I/O", Symptom::Wait);
const OUTPUT: FindingKind = kind("output", "Output", Symptom::Code);
const SYNC: FindingKind = kind("sync_io", "Syncing files", Symptom::Blocking);
const METADATA: FindingKind = kind("metadata_io", "Opening files", Symptom::Code);
const SMALL: FindingKind = kind("small_io", "Small I/O", Symptom::Code);
const LONGEST_PATH: usize = 60;

pub fn detect<'a>(inputs: &'a FindingInputs) -> Vec<Candidate<'a>> {
    let candidate = |loss: &'a FileLoss| {
        let kind = match loss.cause {
            Some(Cause::Output) => OUTPUT,
            Some(Cause::Sync) => SYNC,
            Some(Cause::Metadata) => METADATA,
            Some(Cause::SmallCalls) => SMALL,
            Some(Cause::Volume) | None => SERIAL,
        };
        Candidate {
            is_sampled: true,
            // Sharing it out would save less than doing without it.
            is_bound: loss.cause.is_none(),
            ..Candidate::new(kind, Cost::measured(loss.cost_s), 0.0, move || {
                describe(inputs, loss)
            })
        }
    };
    inputs.file_losses.iter().map(candidate).collect()
}

fn describe(inputs: &FindingInputs, loss: &FileLoss) -> Description {
    let most_s = max(loss.times.iter().map(time_s));
    let (mut named, others): (Vec<_>, Vec<_>) =
        (inputs.ranks.iter().zip(&loss.times)).partition(|it| time_s(it.1) >= most_s / 2.0);
    let ranks = Vec::from_iter(named.iter().map(|it| it.0.row.rank));
    named.sort_by(|a, b| time_s(b.1).total_cmp(&time_s(a.1)));
    let all = || named.iter().flat_map(|it| it.1);
    let cause = ranked(all().map(|it| (it.cause, it.time_s)))
        .first()
        .map_or(Cause::Volume, |it| it.0);
    let times = Vec::from_iter(all().filter(|it| it.cause == cause).copied());
    let calls = || times.iter().filter(|it| it.activity != Activity::Preparing);
    let site = hottest_site(inputs.catalog, calls().map(|it| (it.leaf, it.time_s)));
    let routine = ranked(calls().map(|it| (output_routine(inputs.catalog, it.leaf), it.time_s)))
        .into_iter()
        .next();
    let place = match (routine.and_then(|it| it.0), &site) {
        (Some(routine), Some(site)) if site.is_stripped() => {
            format!(" under {}", wording::brief(&routine))
        }
        (Some(routine), Some(site)) if site.function.as_ref() != Some(&routine) => {
            format!("{}, under {}", inside(Some(site)), wording::brief(&routine))
        }
        _ => inside(site.as_ref()),
    };
    let evidence = Evidence::new(
        inputs,
        &Vec::from_iter(named.iter().map(|it| it.0)),
        cause,
        &times,
    );
    let (doing, advice) = evidence.words(cause, &times);
    let waiting = others
        .iter()
        .map(|it| it.0)
        .filter(|_| loss.cause.is_none());
    Description {
        message: format!(
            "{} {}{} {doing}{}{}.{}",
            ranks_spend(&ranks),
            if ranks.len() > 1 { "up to ~" } else { "~" },
            seconds(most_s),
            place,
            others_wait(None, waiting),
            evidence.sentence(cause).unwrap_or_default()
        ),
        advice: match loss.cause {
            None => format!(
                "{advice} Or let each rank handle its own part, or one of its threads do it meanwhile."
            ),
            Some(_) => advice.to_owned(),
        },
        ranks,
        site,
        object: evidence.file.map(|it| it.0),
        ..Description::default()
    }
}

/// The calls behind a cause, on the file that has the most of them.
struct Evidence {
    /// Its path, and for how many it stands.
    file: Option<(String, u64)>,
    uses: Vec<FileUse>,
    is_exact: bool,
    is_reading: bool,
}

impl Evidence {
    fn new(
        inputs: &FindingInputs,
        ranks: &[&RankInputs],
        cause: Cause,
        times: &[FileTime],
    ) -> Self {
        let accesses = || {
            times
                .iter()
                .filter_map(|it| Some((it.activity.access()?, it.time_s)))
        };
        let directions =
            ranked(accesses().filter_map(|(it, time_s)| Some((it.direction()?, time_s))));
        let is_reading = cause != Cause::Output && directions.first().is_some_and(|it| it.0 == 0);
        let group = |access: FileAccess| inputs.file_groups.place(access.file);
        let all = Vec::from_iter(ranks.iter().flat_map(|it| uses_of(it.totals)));
        // Buffered output can take too few calls for a sample.
        let written = all
            .iter()
            .filter(|it| it.0.access.direction() == Some(1) && cause == Cause::Output);
        let written = written
            .filter_map(|(it, _)| Some((group(it.access)?, it.counted.bytes + it.uncounted.bytes)));
        let costly = ranked(accesses().filter_map(|(it, time_s)| Some((group(it)?, time_s))));
        let place = ranked(written)
            .into_iter()
            .chain(costly)
            .next()
            .map(|it| it.0);
        let own = Vec::from_iter(all.into_iter().filter(|it| group(it.0.access) == place));
        Self {
            file: place
                .map(|it| inputs.file_groups.at(it))
                .map(|it| (it.path.clone(), it.files)),
            is_exact: own.iter().all(|it| it.1),
            uses: own.into_iter().map(|it| it.0).collect(),
            is_reading,
        }
    }

    /// The amounts, and the mark of their certainty.
    fn amounts(&self, counts: impl Fn(FileAccess) -> bool) -> Option<(Amounts, &'static str)> {
        let (mut all, mut is_estimated) = (Amounts::default(), false);
        for used in self.uses.iter().filter(|it| counts(it.access)) {
            all.add(used.counted);
            all.add(used.uncounted);
            is_estimated |= used.uncounted.calls > 0.0;
        }
        let mark = match () {
            () if is_estimated => "~",
            () if self.is_exact => "",
            () => "at least ",
        };
        (all.calls >= 1.0).then_some((all, mark))
    }

    fn words(&self, cause: Cause, times: &[FileTime]) -> (&'static str, &'static str) {
        let is_formatting = |it: &FileTime| it.activity == Activity::Library(Purpose::Formatting);
        match cause {
            Cause::Output if times.iter().any(is_formatting) => (
                "formatting and writing text",
                "Write less often, or in a binary format.",
            ),
            Cause::Sync => (
                "waiting for storage to confirm its writes",
                "Sync only at checkpoints, and open no file with O_SYNC.",
            ),
            Cause::Metadata => (
                "opening, closing and looking up files",
                "Keep the files open or their contents in memory, or pack them into one.",
            ),
            Cause::SmallCalls if self.is_reading => (
                "on small reads",
                "Read 64 KiB or more at a time, as through a buffered stream.",
            ),
            Cause::SmallCalls => (
                "on small writes",
                "Collect them in a buffer of 64 KiB or more, and do not flush it after each.",
            ),
            Cause::Volume if self.is_reading => ("reading", "Read less, or only once."),
            Cause::Volume | Cause::Output => ("writing", "Write less, or less often."),
        }
    }

    fn sentence(&self, cause: Cause) -> Option<String> {
        let direction = Some(usize::from(!self.is_reading));
        let count = |(it, mark): (Amounts, &str), noun: &str| {
            format!("{mark}{} {noun}", wording::count(rounded(it.calls, mark)))
        };
        let transfers = |small_only: bool| {
            let (it, mark) =
                self.amounts(|it| it.direction() == direction && (!small_only || is_small(it)))?;
            let noun = if self.is_reading { "reads" } else { "writes" };
            Some(match small_only {
                true => format!(
                    "{} of {}",
                    count((it, mark), noun),
                    size(it.bytes / it.calls)
                ),
                false => format!(
                    "{mark}{} in {}",
                    wording::bytes(it.bytes as u64),
                    count((it, mark.trim_start_matches("at least ")), noun)
                ),
            })
        };
        let mut totals = UseTotals::default();
        self.uses.iter().for_each(|it| totals.add(it));
        let calls = |call, noun| {
            let (counted, mark) = self.amounts(|it| it.call == call)?;
            let whole = totals.whole(call);
            Some(count(
                if whole.calls > counted.calls {
                    (whole, "~")
                } else {
                    (counted, mark)
                },
                noun,
            ))
        };
        let what = match cause {
            Cause::Sync => calls(FileCall::Sync, "syncs")
                .or_else(|| calls(FileCall::SynchronousWrite, "synchronous writes")),
            Cause::Metadata => {
                calls(FileCall::Open, "opens").or_else(|| calls(FileCall::Metadata, "look-ups"))
            }
            _ => transfers(cause == Cause::SmallCalls),
        };
        let file = self.file.as_ref().map(|(path, files)| {
            let path = wording::short_path(path, LONGEST_PATH);
            match files {
                1 => path,
                _ => format!("{} files, {path}", wording::count(*files)),
            }
        });
        Some(match (what, file) {
            (Some(what), Some(file)) => format!(" That is {what}, on {file}."),
            (Some(what), None) => format!(" That is {what}."),
            (None, file) => format!(" Most of it is on {}.", file?),
        })
    }
}

/// An estimate keeps three digits.
fn rounded(number: f64, mark: &str) -> u64 {
    let unit = match mark {
        "~" => 10_f64.powf((number.log10().floor() - 2.0).max(0.0)),
        _ => 1.0,
    };
    ((number / unit).round() * unit) as u64
}

fn size(bytes: f64) -> String {
    match bytes.round() as u64 {
        1 => "1 byte".to_owned(),
        bytes => format!("{} bytes", wording::count(bytes)),
    }
}
