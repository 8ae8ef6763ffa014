//! `kpx-trace jobs`: ranks the jobs that `watch` has recorded.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use kpx_analysis::build_report;
use kpx_analysis::job_list::{Grouping, JobList, JobRow};
use kpx_capture::job::caller::as_caller;

use super::output::{self, Format};
use super::recordings::Recordings;
use super::say;
use crate::naming::name_torn;
use crate::run_folder::{RECORDING, files_in};
use crate::watch::folder::age;

#[derive(Clone, Copy, clap::ValueEnum)]
enum ListFormat {
    Text,
    Json,
    Csv,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    User,
    Program,
}

#[derive(clap::Args)]
pub struct Options {
    /// The folder into which `watch` records
    #[arg(value_name = "DIR")]
    dir: PathBuf,
    /// Sum the jobs of each user, or of each program
    #[arg(long, value_enum, value_name = "WHAT")]
    by: Option<By>,
    /// Only the jobs that ran within this time, such as 24h
    #[arg(long, value_name = "TIME", value_parser = super::values::parse_duration)]
    since: Option<Duration>,
    /// How to print the list
    #[arg(long, value_enum, default_value = "text")]
    format: ListFormat,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let entries = options.dir.read_dir();
    let entries = entries.with_context(|| {
        format!(
            "cannot read {}; name the folder of `kpx-trace watch --dir`",
            options.dir.display()
        )
    })?;
    let folders = entries
        .flatten()
        .filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
    let mut folders = Vec::from_iter(
        folders
            .map(|it| it.path())
            .filter(|it| is_wanted(it, options.since)),
    );
    folders.sort();
    let warn = |error: &anyhow::Error| say(&format!("warning: a job is left out: {error:#}"));
    let jobs = folders
        .into_iter()
        .filter_map(|it| row(it).inspect_err(warn).ok()?);
    let list = JobList::new(
        jobs.collect(),
        options.by.map(|it| match it {
            By::User => Grouping::User,
            By::Program => Grouping::Program,
        }),
    );
    let print =
        |format| output::print(&list, format, kpx_render::jobs::document, std::io::stdout());
    match options.format {
        ListFormat::Text => print(Format::Text)?,
        ListFormat::Json => print(Format::Json)?,
        ListFormat::Csv => {
            let mut text = Vec::new();
            kpx_render::export::csv::write_jobs(&list, &mut text)?;
            output::write(str::from_utf8(&text)?, std::io::stdout())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Other users' jobs are passed over without a word.
fn is_wanted(folder: &Path, since: Option<Duration>) -> bool {
    files_in(folder, RECORDING).iter().any(|path| {
        let is_recent = path.metadata().is_ok_and(|it| {
            it.is_file() && it.len() > 0 && since.is_none_or(|most| age(&it) <= most)
        });
        is_recent && !File::open(path).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied)
    })
}

fn row(folder: PathBuf) -> Result<Option<JobRow>> {
    let mut analysis = Recordings::find(std::slice::from_ref(&folder))?.analyse()?;
    as_caller(|| name_torn(&mut analysis))?;
    // The folder's name is root's word, and leads to the report. What the files say is their user's.
    let job = folder
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    Ok(JobRow::of(build_report(&analysis)).map(|it| JobRow { job, ..it }))
}
