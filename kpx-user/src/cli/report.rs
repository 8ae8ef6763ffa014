//! `kpx-trace report`.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};

use super::output::{self, Format};
use crate::analysis::Analysis;
use crate::{recording, render};

#[derive(clap::Args)]
pub struct Options {
    /// A recording, or the folder that holds it
    #[arg(value_name = "REC")]
    recording: PathBuf,
    /// The report's format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let path = recording_at(&options.recording)?;
    let shown = path.display();
    let file = File::open(&path)
        .with_context(|| format!("cannot open {shown}; check its name and owner"))?;
    let mut analysis = Analysis::default();
    let whole = recording::read(BufReader::new(file), |record| analysis.take(record))
        .map_err(|error| anyhow!("cannot read {shown}: {error}"))?;
    output::print(
        &analysis.report(whole),
        options.format,
        render::text,
        std::io::stdout().lock(),
    )?;
    Ok(ExitCode::SUCCESS)
}

fn recording_at(path: &Path) -> Result<PathBuf> {
    let Ok(entries) = path.read_dir() else {
        return Ok(path.to_owned());
    };
    let recordings: Vec<PathBuf> = entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "kpx"))
        .collect();
    match <[PathBuf; 1]>::try_from(recordings) {
        Ok([only]) => Ok(only),
        Err(found) => bail!(
            "{} holds {} recordings; name one .kpx file",
            path.display(),
            found.len()
        ),
    }
}
