//! `kpx-trace report`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::output::{self, Format};
use crate::analysis::Analysis;
use crate::collect::session::allow_many_files;
use crate::recording::merge::{self, Merged};
use crate::{recording, render};

/// The extensions of a host's recording, and of the note on why it failed.
pub const RECORDING: &str = "kpx";
pub const FAILURE: &str = "failed";

#[derive(clap::Args)]
pub struct Options {
    /// A recording, or several hosts' recordings of one run, or their folder
    #[arg(value_name = "REC", required = true)]
    recordings: Vec<PathBuf>,
    /// The report's format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let report = analyse(&options.recordings)?.report();
    output::print(
        &report,
        options.format,
        render::text,
        std::io::stdout().lock(),
    )?;
    Ok(ExitCode::SUCCESS)
}

pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .map(|it| it.path())
        .filter(|it| it.extension().is_some_and(|it| it == extension))
        .collect();
    paths.sort();
    paths
}

pub fn analyse(arguments: &[PathBuf]) -> Result<Analysis> {
    let (mut analysis, mut paths) = (Analysis::default(), Vec::new());
    for argument in arguments {
        if !argument.is_dir() {
            paths.push(argument.clone());
            continue;
        }
        let mut recordings = files_in(argument, RECORDING);
        for path in files_in(argument, FAILURE) {
            let note: serde_json::Value =
                serde_json::from_reader(merge::open(&path)?).unwrap_or_default();
            let text = |key| note[key].as_str().unwrap_or("unknown").to_owned();
            analysis.lose_host(text("host"), text("reason"));
            // A host can fail within its first record.
            let stub = path.with_extension(RECORDING);
            if merge::open(&stub)
                .and_then(recording::Reader::open)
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
    if let [only] = paths.as_slice() {
        let whole = recording::read(merge::open(only)?, |it| analysis.take(it))
            .map_err(merge::unreadable(only))?;
        analysis.take_merged(Merged::End(0, whole));
    } else {
        allow_many_files()?;
        merge::merge(&paths, |item| analysis.take_merged(item))?;
    }
    Ok(analysis)
}
