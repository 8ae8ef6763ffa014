//! `kpx-trace doctor`.

use std::process::ExitCode;

use anyhow::Result;
use kpx_capture::host_check;
use kpx_capture::probes::Feature;

use super::output::{self, Format};

#[derive(clap::Args)]
pub struct Options {
    /// The result's format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Sample even on a kernel whose version says that this may freeze the host
    #[arg(long)]
    allow_unsafe_kernel: bool,
    #[arg(long, value_enum, value_delimiter = ',', hide = true)]
    without: Vec<Feature>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let found = host_check::examine(&options.without, options.allow_unsafe_kernel)?;
    output::print(
        &found,
        options.format,
        kpx_render::doctor::document,
        std::io::stdout(),
    )?;
    Ok(u8::from(!found.can_trace).into())
}
