//! The command line: one file a command, which parses and wires.

mod calibrate;
mod cluster;
mod compare;
mod debug_files;
mod doctor;
mod env;
mod export;
mod hosts;
mod import;
mod jobs;
mod live;
mod manual;
mod output;
mod per_rank;
mod predict;
mod progress;
mod recordings;
mod report;
mod sources;
mod spool;
mod stuck;
mod top;
mod trace;
mod values;
mod watch;

use std::ffi::OsString;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use kpx_capture::job::privileges;

use crate::logging::{self, say};

/// Attach to a running MPI, OpenMP or threaded job, or start one, and say where its time goes
#[derive(Parser)]
#[command(
    name = "kpx-trace",
    version,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    arg_required_else_help = true,
    disable_help_subcommand = true,
    max_term_width = 100,
    override_usage = "kpx-trace [OPTIONS] -p <PID>\n       kpx-trace [OPTIONS] -- <COMMAND>...\n       kpx-trace <SUBCOMMAND>"
)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    trace: trace::Options,
    /// Log to stderr why each probe was placed, refused or shed
    #[arg(short, long, global = true, display_order = 900)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Report on a recording; needs neither root nor the traced program
    Report(report::Options),
    /// Watch a running job live
    Top(top::Options),
    /// Compare runs: before and after or, where the rank counts differ, their scaling
    Compare(compare::Options),
    /// Write a recording in the format of another tool
    Export(export::Options),
    /// Make a recording of the memory samples in a perf.data file
    Import(import::Options),
    /// Say where every rank of a job is now, and whom it waits for
    Stuck(stuck::Options),
    /// Attach on every host of a job, through Slurm or ssh
    Cluster(cluster::Options),
    /// Record every job of this host, and serve its metrics, until stopped
    Watch(watch::Options),
    /// Rank the jobs that `watch` has recorded by the core-hours that they waste
    Jobs(jobs::Options),
    /// Measure a platform into a file, for `predict`
    Calibrate(calibrate::Options),
    /// Predict how long a recorded run would take on other platforms
    Predict(predict::Options),
    /// Print shell lines for `eval`; jobs that start under them carry the recorder, asleep
    Env(env::Options),
    /// Say what this host can do, what it lacks, and the remedy
    Doctor(doctor::Options),
    /// Write the man pages and the shells' completions
    Manual(manual::Options),
    #[command(hide = true)]
    Agent(cluster::AgentOptions),
    #[command(hide = true)]
    WatchJob,
}

pub fn run(words: impl IntoIterator<Item: Into<OsString>>) -> Result<ExitCode> {
    let mut words: Vec<OsString> = words.into_iter().map(Into::into).collect();
    // No option may precede a subcommand, but people put this one there.
    if let [_, flag, next, ..] = &mut words[..]
        && (flag == "-v" || flag == "--verbose")
        && next.to_str().is_some_and(Command::has_subcommand)
    {
        std::mem::swap(flag, next);
    }
    let arguments = Arguments::parse_from(words);
    let works_on_jobs = matches!(
        arguments.command,
        None | Some(Command::Top(_) | Command::Stuck(_) | Command::Doctor(_) | Command::Agent(_))
    );
    if !works_on_jobs {
        privileges::give_up()?;
    }
    // Its thread starts after that, as capabilities belong to a thread.
    let _log = (arguments.verbose)
        .then(|| logging::start(say))
        .transpose()?;
    match arguments.command {
        None => trace::run(arguments.trace),
        Some(Command::Report(options)) => report::run(&options),
        Some(Command::Top(options)) => top::run(&options),
        Some(Command::Compare(options)) => compare::run(&options),
        Some(Command::Export(options)) => export::run(&options),
        Some(Command::Import(options)) => import::run(&options),
        Some(Command::Stuck(options)) => stuck::run(&options),
        Some(Command::Cluster(options)) => cluster::run(&options),
        Some(Command::Watch(options)) => watch::run(options),
        Some(Command::WatchJob) => crate::watch::worker::run().map(|()| ExitCode::SUCCESS),
        Some(Command::Jobs(options)) => jobs::run(&options),
        Some(Command::Calibrate(options)) => calibrate::run(&options),
        Some(Command::Predict(options)) => predict::run(&options),
        Some(Command::Env(options)) => env::run(&options),
        Some(Command::Doctor(options)) => doctor::run(&options),
        Some(Command::Manual(options)) => manual::run(&options),
        Some(Command::Agent(options)) => cluster::run_agent(&options),
    }
}

/// Exits as for any wrong usage, unless a rule holds that clap cannot express.
fn require(holds: bool, rule: &str) {
    if !holds {
        clap::Error::raw(
            clap::error::ErrorKind::ArgumentConflict,
            format!("{rule}\n"),
        )
        .exit();
    }
}

pub fn complain(error: &anyhow::Error) {
    let causes: Vec<String> = error.chain().skip(1).map(ToString::to_string).collect();
    say(&if causes.is_empty() {
        format!("error: {error}")
    } else {
        format!("error: {error} ({})", causes.join(": "))
    });
}
