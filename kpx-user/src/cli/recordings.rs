//! The recordings that a command names, and the passes over them.

use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use kpx_analysis::AnalysisState;
use kpx_analysis::events::{self, Event, EventIndex, EventReader};
use kpx_analysis::selection::Selection;
use kpx_analysis::stall;
use kpx_analysis::waits::event_log::EventLog;
use kpx_capture::collect::session::allow_many_files;
use kpx_records::merge::{self, MergedItem};
use kpx_records::observation::StallNote;
use kpx_records::wording::seconds;

use super::progress::ProgressSpinner;
use crate::run_folder::{FAILURE, RECORDING, files_in};
use crate::watch::folder;

const ANALYSING: &str = "Analysing";

/// The part of the report's window that is wanted.
#[derive(clap::Args)]
pub struct Excerpt {
    /// Leave out what comes before this time, such as 10s; in a page, only from the timeline
    #[arg(long, value_name = "TIME", value_parser = super::values::parse_time)]
    from: Option<Duration>,
    /// Leave out what comes after this time
    #[arg(long, value_name = "TIME", value_parser = super::values::parse_time)]
    to: Option<Duration>,
}

impl Excerpt {
    pub fn is_whole(&self) -> bool {
        self.from.is_none() && self.to.is_none()
    }

    /// On the recording's clock.
    fn within(&self, window_ns: &Range<u64>) -> Result<Range<u64>> {
        let at_ns = |time: Duration| {
            (window_ns.start).saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX))
        };
        let span_ns = self.from.map_or(0, at_ns)..self.to.map_or(u64::MAX, at_ns);
        ensure!(
            span_ns.start < span_ns.end.min(window_ns.end),
            "--from has to come before --to, and before the run's end at {}",
            seconds((window_ns.end - window_ns.start) as f64 / 1e9)
        );
        Ok(span_ns)
    }
}

/// The files of one run.
pub struct Recordings {
    paths: Vec<PathBuf>,
    /// Hosts that failed, and why.
    lost_hosts: Vec<(String, String)>,
    /// What a watched job's hosts have noted beside their recordings.
    stall_notes: Vec<StallNote>,
}

impl Recordings {
    pub fn find(arguments: &[PathBuf]) -> Result<Self> {
        let (mut paths, mut lost_hosts, mut stall_notes) = (Vec::new(), Vec::new(), Vec::new());
        for argument in arguments {
            ensure!(
                !folder::is_missing_job(argument),
                "{} is not there; `watch` has no folder for a job that has only just begun, was too short, had KPX_WATCH=0, or has been pruned",
                argument.display()
            );
            if !argument.is_dir() {
                paths.push(argument.clone());
                continue;
            }
            let mut recordings = files_in(argument, RECORDING);
            if argument
                .metadata()
                .is_ok_and(|it| folder::is_job_folder(&it))
            {
                // A host may be just about to write its first record.
                recordings.retain(|it| it.metadata().is_ok_and(|it| it.len() > 0));
            }
            stall_notes.extend(folder::stall_notes(argument));
            for path in files_in(argument, FAILURE) {
                let note: serde_json::Value =
                    serde_json::from_reader(merge::open(&path)?).unwrap_or_default();
                let text = |key| note[key].as_str().unwrap_or("unknown").to_owned();
                lost_hosts.push((text("host"), text("reason")));
                // A host can fail within its first record.
                let stub = path.with_extension(RECORDING);
                if merge::open(&stub)
                    .and_then(kpx_records::Reader::open)
                    .is_err()
                {
                    recordings.retain(|it| *it != stub);
                }
            }
            ensure!(
                !recordings.is_empty(),
                "{} holds no recording; name a .kpx file",
                argument.display()
            );
            paths.extend(recordings);
        }
        paths
            .iter()
            .for_each(|it| log::info!("reading {}", it.display()));
        Ok(Self {
            paths,
            lost_hosts,
            stall_notes,
        })
    }

    /// Not even `--force` replaces a recording with what was made of it.
    pub fn check_not_among(&self, output: &Path) -> Result<()> {
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let is_input = identity(output)
            .is_some_and(|own| self.paths.iter().any(|it| identity(it) == Some(own)));
        let shown = output.display();
        ensure!(!is_input, "{shown} is the recording; name another output");
        Ok(())
    }

    pub fn analyse(&self) -> Result<AnalysisState> {
        self.analyse_into(AnalysisState::default())
    }

    pub fn analyse_into(&self, mut analysis: AnalysisState) -> Result<AnalysisState> {
        for (host, reason) in &self.lost_hosts {
            analysis.lose_host(host.clone(), reason.clone());
        }
        analysis.stall = stall::find(&self.stall_notes);
        let fresh_s = folder::unix_s(SystemTime::now() - folder::FRESH);
        analysis.is_stall_fresh =
            (analysis.stall.iter()).any(|it| it.since_unix_s + it.duration_s > fresh_s);
        analysis.is_fresh =
            (self.paths.iter()).any(|it| it.metadata().is_ok_and(|it| folder::is_fresh(&it)));
        self.read(ANALYSING, |item| analysis.take_merged(item))?;
        Ok(analysis)
    }

    /// Of the whole intervals that come nearest to the excerpt.
    pub fn analyse_excerpt(&self, excerpt: &Excerpt) -> Result<AnalysisState> {
        if excerpt.is_whole() {
            return self.analyse();
        }
        let totals = self.totals()?;
        let window_ns = events::window_ns(&totals);
        let wanted_ns = excerpt.within(&window_ns)?;
        self.analyse_into(AnalysisState::of_span(
            totals.nearest_span(window_ns, wanted_ns),
        ))
    }

    /// A pass of its own, since the window that an excerpt counts from is known only at the end.
    fn totals(&self) -> Result<AnalysisState> {
        self.check_rereadable()?;
        let mut analysis = AnalysisState::for_choosing_a_span();
        self.read("Finding the span", |item| match item {
            MergedItem::Of(_, record) if record.is_single_events() => {}
            item => analysis.take_merged(item),
        })?;
        Ok(analysis)
    }

    fn check_rereadable(&self) -> Result<()> {
        for path in &self.paths {
            ensure!(
                path.metadata().ok().is_none_or(|it| it.is_file()),
                "{} cannot be read twice; save it to a file first",
                path.display()
            );
        }
        Ok(())
    }

    /// The first of the two passes that single events take.
    pub fn analyse_events(
        &self,
        excerpt: &Excerpt,
        most: usize,
    ) -> Result<(AnalysisState, EventLog)> {
        self.check_rereadable()?;
        let span_ns = match excerpt.is_whole() {
            true => 0..u64::MAX,
            false => excerpt.within(&events::window_ns(&self.totals()?))?,
        };
        let mut analysis = AnalysisState::default();
        events::keep_events(&mut analysis, span_ns, most);
        let mut analysis = self.analyse_into(analysis)?;
        let event_log = events::take_event_log(&mut analysis);
        Ok((analysis, event_log))
    }

    /// The second pass.
    pub fn read_events(
        &self,
        event_index: &EventIndex,
        mut events: EventReader,
        mut put: impl FnMut(Event),
    ) -> Result<()> {
        let mut selection = Selection::default();
        self.read("Reading the calls", |item| {
            selection.take(item.take(), &mut |item| {
                if let MergedItem::Of(_, record) = item {
                    events.take(record, event_index, &mut put);
                }
            });
        })
    }

    fn read(&self, doing: &'static str, take: impl FnMut(&mut MergedItem)) -> Result<()> {
        let take = with_progress(doing, take);
        let [only] = self.paths.as_slice() else {
            allow_many_files()?;
            return merge::merge(&self.paths, take);
        };
        merge::only_host(merge::open(only)?, take).map_err(merge::unreadable(only))
    }
}

/// Analyses the recording of a run on one host.
pub fn analyse_one(source: impl Read + Send, analysis: &mut AnalysisState) -> Result<()> {
    let take = with_progress(ANALYSING, |item| analysis.take_merged(item));
    merge::only_host(source, take)
}

fn with_progress(
    doing: &'static str,
    mut take: impl FnMut(&mut MergedItem),
) -> impl FnMut(&mut MergedItem) {
    let mut progress = ProgressSpinner::new(doing);
    move |item| {
        if let MergedItem::Of(_, record) | MergedItem::Common(record) = item {
            progress.note(record);
        }
        take(item);
    }
}
