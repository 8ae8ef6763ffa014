//! `kpx-trace stuck`: says where every rank is now, and whom it waits for.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kpx_analysis::deadlock::{self, DeadlockReport};
use kpx_capture::collect::session;
use kpx_capture::inspect::{self, RankInspector};
use kpx_capture::job::discovery::ProcessTree;
use kpx_capture::job::privileges;

use super::hosts;
use super::output::{self, Format};
use crate::cluster::front_end;
use crate::cluster::protocol::AgentWork;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("job").required(true))]
pub struct Options {
    /// A launcher's pid, for every rank below it, or a rank's, for its job's ranks on this host
    #[arg(
        short,
        long = "pid",
        value_name = "PID[,PID…]",
        value_delimiter = ',', group = "job", conflicts_with_all = ["name", "ssh"]
    )]
    pids: Vec<u32>,
    /// Look at just the pids given
    #[arg(long)]
    only: bool,
    #[command(flatten)]
    hosts: hosts::Options,
    /// How long a call must stay pending to count as blocked
    #[arg(short, long, default_value = "1s", value_parser = super::values::parse_duration)]
    duration: Duration,
    /// How to print the result
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let verdict = if options.pids.is_empty() {
        on_hosts(options)?
    } else {
        on_this_host(options)?
    };
    output::print(
        &verdict,
        options.format,
        kpx_render::stuck::document,
        std::io::stdout(),
    )?;
    Ok(ExitCode::SUCCESS)
}

fn on_this_host(options: &Options) -> Result<DeadlockReport> {
    let mut pids = super::trace::processes_of(&options.pids)?;
    let tree = ProcessTree::read()?;
    if !options.only {
        pids = tree.with_descendants(&tree.with_fellow_ranks(&pids));
    }
    let observations = inspect::observe(&RankInspector::among(&pids, &tree)?, options.duration)?;
    Ok(deadlock::judge(&observations))
}

fn on_hosts(options: &Options) -> Result<DeadlockReport> {
    privileges::give_up()?;
    let plan = options
        .hosts
        .plan(AgentWork::Stuck(options.duration), None)?;
    let no_recording = |_: &str| Box::new(|| bail!("it sent a recording")) as _;
    session::allow_many_files()?;
    let outcome =
        session::runtime()?.block_on(front_end::gather(&plan, no_recording, &|step| {
            hosts::tell(&step)
        }))?;
    let ranks = BTreeSet::from_iter(outcome.observations.iter().map(|it| it.rank));
    if ranks.is_empty() {
        return Err(hosts::nothing_found(&outcome));
    }
    ensure!(
        ranks.len() == outcome.observations.len(),
        "the ranks of several jobs match; narrow --name or --hosts"
    );
    let warnings = outcome
        .failures
        .iter()
        .map(|(host, reason)| format!("{host} failed: {reason}"));
    Ok(DeadlockReport {
        warnings: warnings.collect(),
        ..deadlock::judge(&outcome.observations)
    })
}
