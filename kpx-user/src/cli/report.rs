//! `kpx-trace report`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use kpx_analysis::annotations::annotations;
use kpx_analysis::build_report;
use kpx_analysis::events::events;
use kpx_analysis::flames::flames;
use kpx_analysis::platform;
use kpx_analysis::predict::{PlatformOverrides, predict};
use kpx_analysis::timeline::{MOST_EVENTS, Timeline};
use kpx_capture::job::caller::as_caller;
use kpx_capture::job::outputs::{Outputs, check_free};
use kpx_render::{MOST_SOURCE_FILES, PageInputs};

use super::debug_files::{DebugFiles, DebugOptions};
use super::output::{self, FormatOrPage};
use super::recordings::{Excerpt, Recordings};
use super::{require, sources};

const LEAST_SHARE: f64 = 0.01;

#[derive(clap::Args)]
pub struct Options {
    /// A recording, or several hosts' recordings of one run, or their folder
    #[arg(value_name = "REC", required = true)]
    recordings: Vec<PathBuf>,
    /// The report's format
    #[arg(long, value_enum, default_value = "text")]
    format: FormatOrPage,
    #[command(flatten)]
    text: output::TextOptions,
    /// Write the report here, and not to stdout
    #[arg(short, long, value_name = "FILE", required_if_eq("format", "html"))]
    output: Option<PathBuf>,
    /// Overwrite an existing file
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    excerpt: Excerpt,
    #[command(flatten)]
    debug: DebugOptions,
    #[command(flatten, next_help_heading = "Options for html")]
    page: PageOptions,
}

#[derive(clap::Args)]
struct PageOptions {
    /// Look for source files here first; repeatable
    #[arg(long, value_name = "FOLDER")]
    source_dir: Vec<PathBuf>,
    /// Put no source text into the page
    #[arg(long, conflicts_with = "source_dir")]
    no_source: bool,
    /// Add a prediction for this platform's file or name; repeatable
    #[arg(long, value_name = "FILE")]
    platform: Vec<PathBuf>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let page = &options.page;
    require(
        options.format == FormatOrPage::Html
            || page.source_dir.is_empty() && !page.no_source && page.platform.is_empty(),
        "--source-dir, --no-source and --platform go with --format html",
    );
    let (recordings, mut outputs) = (Recordings::find(&options.recordings)?, Outputs::default());
    let (mut debug_files, mut file) = (options.debug.open()?, None);
    if let Some(path) = &options.output {
        check_free(path, options.force)?;
        recordings.check_not_among(path)?;
        file = Some(outputs.create(path, options.force)?);
    }
    let format = options.format.printed();
    match file {
        Some(file) if options.format == FormatOrPage::Html => {
            output::write(
                &make_page(&recordings, &mut debug_files, &options.excerpt, page)?,
                file,
            )?;
        }
        file => {
            let analysis = debug_files.name(recordings.analyse_excerpt(&options.excerpt)?)?;
            let report = build_report(&analysis);
            output::print_report(&report, format, options.text, file)?;
            // The exit frees a large job's millions of allocations much sooner.
            std::mem::forget((analysis, report));
        }
    }
    outputs.keep();
    Ok(ExitCode::SUCCESS)
}

fn make_page(
    recordings: &Recordings,
    debug_files: &mut DebugFiles,
    excerpt: &Excerpt,
    options: &PageOptions,
) -> Result<String> {
    for folder in &options.source_dir {
        let shown = folder.display();
        anyhow::ensure!(
            folder.is_dir(),
            "{shown} is not a folder; check --source-dir"
        );
    }
    let platforms = platform::load_all(&options.platform)?;
    let (analysis, event_log) = recordings.analyse_events(excerpt, MOST_EVENTS)?;
    let analysis = debug_files.name(analysis)?;
    let (report, (event_index, events)) = (build_report(&analysis), events(&analysis, event_log));
    let mut timeline = Timeline::new(&event_index);
    recordings.read_events(&event_index, events, |event| timeline.take(event))?;

    let mut prediction = None;
    if !platforms.is_empty() {
        let run = super::predict::replayable(recordings)?;
        prediction = Some(predict(
            &run,
            &platforms,
            &PlatformOverrides::default(),
            true,
        ));
    }

    let traced = UNIX_EPOCH + Duration::from_nanos(event_index.start_unix_ns);
    let files = annotations(&analysis, &report).into_iter();
    let files = files.take(MOST_SOURCE_FILES).map(|file| {
        let text =
            (!options.no_source).then(|| sources::read(&file.path, &options.source_dir, traced));
        (file, text.flatten())
    });
    // Without its text, a file says no more than the table of functions, unless it matters much.
    let least_s = LEAST_SHARE * report.elapsed_s * report.ranks.len() as f64;
    let files = files.filter(|(file, text)| text.is_some() || file.weight_s() >= least_s);
    Ok(kpx_render::report::page(
        &report,
        &PageInputs {
            traced,
            event_index: &event_index,
            timeline: &timeline,
            flames: &flames(&analysis),
            prediction: prediction.as_ref(),
            sources: &as_caller(|| Vec::from_iter(files))?,
        },
    ))
}
