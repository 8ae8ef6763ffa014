//! `kpx-trace cluster`, and the agent that it starts on each host.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use kpx_analysis::build_report;
use kpx_capture::collect::{TraceSettings, session};
use kpx_capture::job::caller::as_caller;
use kpx_capture::job::outputs::{Outputs, check_free};
use kpx_capture::job::privileges;

use super::output;
use super::recordings::Recordings;
use super::trace::{TraceOptions, new_name};
use super::{hosts, say};
use crate::cluster::agent;
use crate::cluster::front_end::{self, ClusterProgress};
use crate::cluster::hosts::file_stem;
use crate::cluster::protocol::AgentWork;
use crate::naming::name_torn;
use crate::run_folder::{FAILURE, RECORDING, files_in};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("job").required(true))]
pub struct Options {
    #[command(flatten)]
    hosts: hosts::Options,
    /// Write the recordings into this folder [default: a new name in the current folder]
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// Keep only totals by the second, and so no wait states; for very large jobs
    #[arg(long)]
    summary: bool,
    #[command(flatten)]
    tracing: TraceOptions,
}

#[derive(clap::Args)]
pub struct AgentOptions {
    /// Removes its own executable and that one's folder
    #[arg(long)]
    temporary: bool,
    /// Only says by its status whether it can trace without sudo
    #[arg(long)]
    is_capable: bool,
}

pub fn run_agent(options: &AgentOptions) -> Result<ExitCode> {
    if options.is_capable {
        return Ok(u8::from(!privileges::are_met(&privileges::TRACING)).into());
    }
    if options.temporary {
        // At once, since Slurm ends a step with SIGKILL.
        let executable = std::env::current_exe()?;
        std::fs::remove_file(&executable)?;
        executable.parent().map(std::fs::remove_dir);
    }
    agent::run().map(|()| ExitCode::SUCCESS)
}

fn create(path: &Path) -> Result<std::fs::File> {
    let mut outputs = Outputs::default();
    outputs.create(path, false).inspect(|_| outputs.keep())
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let tracing = &options.tracing;
    let request = TraceSettings {
        max_bytes: if options.summary {
            0
        } else {
            tracing.probes.request().max_bytes
        },
        ..tracing.probes.request()
    };
    let run = RandomState::new().hash_one(std::process::id()) | 1;
    let plan = options
        .hosts
        .plan(AgentWork::Trace { request, run }, tracing.duration)?;
    let folder = options
        .output
        .clone()
        .unwrap_or_else(|| new_name().with_extension(""));
    let shown = folder.display();
    let old = [RECORDING, FAILURE]
        .map(|kind| files_in(&folder, kind))
        .concat();
    ensure!(
        old.is_empty() || tracing.force,
        "{shown} holds recordings; pass --force to replace them, or name another folder"
    );
    tracing
        .report
        .iter()
        .try_for_each(|path| check_free(path, tracing.force))?;
    let mut outputs = Outputs::default();
    outputs.create_folder(&folder)?;
    old.iter().try_for_each(|path| outputs.set_aside(path))?;
    let report_file = tracing
        .report
        .as_ref()
        .map(|it| outputs.create(it, tracing.force))
        .transpose()?;

    let path_of = |host: &str, kind: &str| folder.join(format!("{}.{kind}", file_stem(host)));
    let recording = |host: &str| {
        let path = path_of(host, RECORDING);
        Box::new(move || create(&path)) as _
    };
    let tell = |step: ClusterProgress| match step {
        ClusterProgress::Started { ranks, hosts } => say(&format!(
            "Tracing {ranks} ranks on {hosts} of {} hosts {}; recording to {shown}",
            plan.hosts.len(),
            tracing.until(false)
        )),
        other => hosts::tell(&other),
    };
    session::allow_many_files()?;
    let outcome = session::runtime()?.block_on(front_end::gather(&plan, recording, &tell))?;
    if files_in(&folder, RECORDING).is_empty() {
        return Err(hosts::nothing_found(&outcome));
    }
    outputs.begin();
    for (host, reason) in &outcome.failures {
        let text = serde_json::json!({ "host": host, "reason": reason }).to_string();
        create(&path_of(host, FAILURE))?
            .write_all(text.as_bytes())
            .with_context(|| format!("cannot write to {shown}; free some space"))?;
    }
    let mut analysis = Recordings::find(std::slice::from_ref(&folder))?.analyse()?;
    as_caller(|| name_torn(&mut analysis))?;
    let report = build_report(&analysis);
    output::print_report(&report, tracing.format, tracing.text, report_file)?;
    outputs.keep();
    Ok(ExitCode::SUCCESS)
}
