//! `kpx-trace report`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::output::{self, Format};
use super::recordings::Recordings;
use crate::render;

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
    let report = Recordings::find(&options.recordings)?.analyse()?.report();
    output::print(
        &report,
        options.format,
        render::text,
        std::io::stdout().lock(),
    )?;
    Ok(ExitCode::SUCCESS)
}
