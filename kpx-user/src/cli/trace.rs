//! `kpx-trace -p PID` and `kpx-trace -- COMMAND`.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use super::{per_rank, require};
use anyhow::{Context, Result};
use kpx_analysis::{AnalysisState, build_report};
use kpx_capture::collect::session::{self, Signals};
use kpx_capture::collect::{Collector, TraceSettings, monotonic_ns};
use kpx_capture::host_check::kernel_source;
use kpx_capture::job::launch::{HolderGuard, LaunchedCommand, PendingLaunch};
use kpx_capture::job::outputs::{Outputs, check_free};
use kpx_capture::job::{cgroup, discovery, privileges};
use kpx_capture::probes::Feature;
use kpx_capture::recorder::greeting::{Listener, SocketName};
use kpx_capture::recorder::library;
use kpx_records::FileSink;
use kpx_records::KernelSource;

use super::output::{self, Format, TextOptions};
use super::recordings::analyse_one;
use super::spool::spool;
use super::values::{parse_budget, parse_duration, pid_parser};
use super::{complain, say};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum When {
    Auto,
    Never,
}

#[derive(clap::Args)]
pub struct Options {
    /// Attach to these: a launcher means every rank below it, a rank its job's ranks on this host
    #[arg(
        short,
        long = "pid",
        value_name = "PID",
        value_delimiter = ',',
        required_unless_present = "words",
        conflicts_with = "words"
    )]
    #[arg(value_parser = pid_parser())]
    pids: Vec<u32>,
    /// Trace just the pids given
    #[arg(long, conflicts_with = "words")]
    only: bool,
    /// Write the recording here [default: a new name in the current folder]; a folder, for a command that a launcher starts once for each rank, gets one a host
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    tracing: TraceOptions,
    /// Start this command as the user who called sudo, trace it, and exit with its status
    #[arg(last = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

/// The options that `cluster` shares.
#[derive(clap::Args)]
pub struct TraceOptions {
    /// Stop after this long, such as 30s or 5m [default: at Ctrl-C, or the job's end]
    #[arg(short, long, value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// Write the report here, and not to stdout
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Overwrite existing files
    #[arg(long)]
    pub force: bool,
    /// The report's format
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    #[command(flatten)]
    pub text: TextOptions,
    #[command(flatten)]
    pub probes: ProbeOptions,
}

/// What is probed, and at what cost.
#[derive(clap::Args)]
pub struct ProbeOptions {
    /// The most that tracing may slow the job, over any two seconds
    #[arg(long, value_name = "PERCENT", default_value = "2%", value_parser = parse_budget)]
    budget: f64,
    /// Never shed a probe, whatever it costs
    #[arg(long, conflicts_with = "budget")]
    exact: bool,
    /// Count the executions of functions or of a source line; repeatable
    #[arg(long, value_name = "GLOB|FILE:LINE")]
    count: Vec<String>,
    /// Look for false sharing, DRAM contention and misplaced NUMA pages
    #[arg(long)]
    memory: bool,
    /// Stop recording at MPI_Pcontrol(0), and resume at MPI_Pcontrol(1)
    #[arg(long)]
    pcontrol: bool,
    /// Record no names of the job's data files
    #[arg(long)]
    no_paths: bool,
    /// Use return probes where screening finds them safe, or never
    #[arg(long, value_enum, value_name = "WHEN", default_value = "auto")]
    return_probes: When,
    /// Record MPI calls inside the job wherever it carries the recorder or can be given it, or never
    #[arg(long, value_enum, value_name = "WHEN", default_value = "auto")]
    recorder: When,
    /// Past this size, the recording keeps totals but no single calls
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = |text: &str| parse_size::parse_size(text))]
    max_size: u64,
    /// Sample even on a kernel whose version says that this may freeze the host
    #[arg(long)]
    allow_unsafe_kernel: bool,
    #[arg(long, value_enum, value_delimiter = ',', hide = true)]
    without: Vec<Feature>,
}

impl ProbeOptions {
    pub fn request(&self) -> TraceSettings {
        TraceSettings {
            budget: (!self.exact).then_some(self.budget),
            count: self.count.clone(),
            memory: self.memory,
            pcontrol: self.pcontrol,
            never_return_probes: self.return_probes == When::Never,
            no_paths: self.no_paths,
            never_recorder: self.recorder == When::Never,
            max_bytes: self.max_size,
            allow_unsafe_kernel: self.allow_unsafe_kernel,
            without: self.without.clone(),
        }
    }
}

impl TraceOptions {
    pub fn until(&self, is_launched: bool) -> String {
        match self.duration {
            Some(duration) => format!("for {}", humantime::format_duration(duration)),
            None if is_launched => "until it ends".to_owned(),
            None => "until Ctrl-C or its end".to_owned(),
        }
    }
}

/// The processes that `-p` names, if kpx has the rights to work on them.
pub(super) fn processes_of(pids: &[u32]) -> Result<Vec<u32>> {
    let processes = pids.iter().map(|&pid| discovery::process_of(pid));
    let processes: Vec<u32> = processes.collect::<Result<_>>()?;

    (processes.iter().copied()).try_for_each(privileges::check_reach)?;
    cgroup::check_headroom(&processes)?;
    Ok(processes)
}

/// Where a launched command's processes find the tracer.
struct Meeting {
    listener: Listener,
    variables: Vec<(String, OsString)>,
    /// The launcher has started a `kpx-trace` for each rank, and this one traces for the host.
    is_per_rank: bool,
}

pub fn run(options: Options) -> Result<ExitCode> {
    let (pids, request) = (
        processes_of(&options.pids)?,
        options.tracing.probes.request(),
    );
    let mut path = options.output.clone().unwrap_or_else(new_name);
    let is_per_rank = !options.words.is_empty() && per_rank::is_folder(&path);
    require(
        !is_per_rank || options.tracing.report.is_none(),
        "with a folder after -o there is no report; run `kpx-trace report` on the folder afterwards",
    );
    let mut meeting = None;
    if !options.words.is_empty() {
        let name = if is_per_rank {
            per_rank::socket_name(&path)?
        } else {
            SocketName::random()
        };
        let complain =
            |error: &anyhow::Error| say(&format!("warning: the job gets no recorder: {error:#}"));
        let recorder =
            (!request.never_recorder).then(|| library::for_launch().inspect_err(complain).ok());
        let variables = recorder
            .flatten()
            .map(|it| name.variables(&it))
            .unwrap_or_default();
        let listener = match is_per_rank {
            true => per_rank::listen_or_run(&name, &options.words, &variables)?,
            false => name.listen().context("cannot open a socket")?,
        };
        meeting = Some(Meeting {
            listener,
            variables,
            is_per_rank,
        });
    }
    if is_per_rank {
        path = per_rank::hosts_file(&path)?;
    }
    for path in options.tracing.report.iter().chain([&path]) {
        check_free(path, options.tracing.force)?;
    }
    let pending = meeting
        .map(|it| {
            anyhow::Ok((
                PendingLaunch::fork(&options.words, it.variables.clone())?,
                it,
            ))
        })
        .transpose()?;
    let ((runtime, _watchdog), mut launched) = (session::prepare()?, None);
    let is_held = pending.is_some() && kernel_source(&request.without) == KernelSource::Probes;
    let _holder = is_held.then(HolderGuard::start).transpose()?;
    let mut signals = runtime.block_on(async { Signals::catch() })?;
    let traced = runtime.block_on(trace(
        &options,
        &pids,
        path,
        pending,
        &mut launched,
        &mut signals,
    ));
    let Some(mut launched) = launched else {
        return traced.map(|()| ExitCode::SUCCESS);
    };
    let failed = traced.inspect_err(complain).is_err();
    let status = runtime.block_on(session::await_end(&mut launched, &mut signals));
    Ok(if failed && status == 0 {
        ExitCode::FAILURE
    } else {
        status.into()
    })
}

async fn trace(
    options: &Options,
    pids: &[u32],
    path: PathBuf,
    pending: Option<(PendingLaunch, Meeting)>,
    launched: &mut Option<LaunchedCommand>,
    signals: &mut Signals,
) -> Result<()> {
    let request = options.tracing.probes.request();
    let mut collector = Collector::new(&request)?;
    let is_per_rank = pending.as_ref().is_some_and(|it| it.1.is_per_rank);
    let pending = match pending {
        Some((pending, meeting)) => {
            collector.await_launch(pending.pid())?;
            collector.listen(meeting.listener, is_per_rank);
            Some(pending)
        }
        None => session::watch_job(&mut collector, pids, options.only).map(|()| None)?,
    };
    collector.scan()?;
    let mut outputs = Outputs::default();
    let report_file = options
        .tracing
        .report
        .as_ref()
        .map(|path| outputs.create(path, options.tracing.force))
        .transpose()?;
    let (file, stored) = spool(outputs.create(&path, options.tracing.force)?)?;
    let (sink, writer) = FileSink::start(file, request.max_bytes, monotonic_ns)?;
    collector.begin(Box::new(sink))?;
    *launched = pending.map(PendingLaunch::exec).transpose()?;
    outputs.begin();

    let subject = options.words.first().map_or_else(
        || collector.describe(),
        |program| program.to_string_lossy().into_owned(),
    );
    let until = options.tracing.until(launched.is_some());
    say(&format!(
        "Tracing {subject} {until}; recording to {}",
        path.display()
    ));
    session::run(
        &mut collector,
        signals,
        launched.as_mut(),
        options.tracing.duration,
    )
    .await?;

    collector.finish()?;

    let (format, text) = (options.tracing.format, options.tracing.text);
    let left = outputs.after_failure(&path);
    let shown = left.display();
    let reporting = move || {
        stored.read_back(writer, |it| {
            if is_per_rank {
                Ok(())
            } else {
                report(it, format, text, report_file)
            }
        })
    };
    let finished = session::after_detach(reporting, signals, launched.as_mut()).await;
    let (written, printed) = finished.flatten().with_context(|| {
        format!("the report was not made; `kpx-trace report {shown}` reads what was recorded")
    })?;
    written.with_context(|| format!("tracing stopped because {shown} could not be written; `kpx-trace report` reads any of it that was; free some space, or use -o on another disk"))?;
    printed.map(|()| outputs.keep())
}

/// Runs the code of `kpx-trace report`.
fn report(
    recording: impl Read + Send,
    format: Format,
    text: TextOptions,
    file: Option<File>,
) -> Result<()> {
    let mut analysis = AnalysisState::default();
    analyse_one(recording, &mut analysis)?;
    output::print_report(&build_report(&analysis), format, text, file)
}

pub fn new_name() -> PathBuf {
    let stamp = humantime::format_rfc3339_seconds(SystemTime::now())
        .to_string()
        .replace(['-', ':', 'Z'], "")
        .replace('T', "-");
    format!("kpx-{stamp}-{}.kpx", std::process::id()).into()
}
