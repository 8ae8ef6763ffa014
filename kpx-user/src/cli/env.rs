//! `kpx-trace env`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use kpx_capture::recorder::library::{self, PRELOAD};

#[derive(clap::Args)]
pub struct Options {
    /// Keep the recorder in this folder, which all of a job's hosts have to see [default: the user's cache]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let file = options
        .dir
        .as_deref()
        .map_or_else(library::for_own_jobs, library::unpack_into)?;
    let file = file.to_string_lossy();
    let quoted = shlex::try_quote(&file)?;
    let line = format!(r#"export {PRELOAD}="${{{PRELOAD}:+${PRELOAD}:}}"{quoted}"#);
    writeln!(std::io::stdout(), "{line}")?;
    Ok(ExitCode::SUCCESS)
}
