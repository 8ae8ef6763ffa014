//! `kpx-trace stuck`: says where every rank is now, and whom it waits for.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::output::{self, Format};
use crate::analysis::deadlock;
use crate::collect::inspect::{self, Ranks};
use crate::job::discovery::{Tree, process_of};
use crate::render;

#[derive(clap::Args)]
pub struct Options {
    /// A launcher's pid, for every rank below it, or a rank's, for its job's ranks on this host
    #[arg(
        short,
        long = "pid",
        value_name = "PID[,PID…]",
        value_delimiter = ',',
        required = true
    )]
    pids: Vec<u32>,
    /// Look at just the pids given
    #[arg(long)]
    only: bool,
    /// How long a call must stay pending to count as blocked
    #[arg(short, long, default_value = "1s", value_parser = super::trace::parse_duration)]
    duration: Duration,
    /// How to print the result
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

pub fn run(options: Options) -> Result<ExitCode> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "reading a job's stacks needs root; run this with sudo"
    );
    let mut pids: Vec<_> = options
        .pids
        .into_iter()
        .map(process_of)
        .collect::<Result<_>>()?;
    let tree = Tree::read()?;
    if !options.only {
        pids = tree.with_descendants(&tree.with_fellow_ranks(&pids));
    }
    let observations = inspect::observe(&Ranks::among(&pids, &tree)?, options.duration)?;
    let verdict = deadlock::judge(&observations);
    output::print(
        &verdict,
        options.format,
        render::stuck::text,
        std::io::stdout(),
    )?;
    Ok(ExitCode::SUCCESS)
}
