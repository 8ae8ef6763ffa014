//! `kpx-trace predict`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use kpx_analysis::platform::quantity::{Bandwidth, Factor, Time};
use kpx_analysis::platform::{self, NOMINAL, Placement};
use kpx_analysis::predict::ranks::predict_ranks;
use kpx_analysis::predict::{PlatformOverrides, RecordedRun, predict};

use super::output::{self, Format};
use super::recordings::Recordings;

#[derive(clap::Args)]
pub struct Options {
    /// A recording, or several hosts' recordings of one run, or their folder
    #[arg(value_name = "REC", required = true)]
    recordings: Vec<PathBuf>,
    /// Platforms' files, or nominal platforms' names [default: all of those]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    platform: Vec<PathBuf>,
    /// The network's one-way latency, such as 2us
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    latency: Option<Time>,
    /// The network's bandwidth, such as 10GB/s or 100Gbit/s
    #[arg(long, value_name = "RATE", allow_hyphen_values = true)]
    bandwidth: Option<Bandwidth>,
    /// Compute so many times as fast
    #[arg(long, value_name = "FACTOR", allow_hyphen_values = true)]
    cpu_speed: Option<Factor>,
    /// Put so many ranks on a host
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_host: Option<u32>,
    /// Fill one host after another, or deal the ranks out in turn
    #[arg(long, value_enum)]
    placement: Option<Placement>,
    /// Predict these rank counts, from runs at three or more others; each REC is then one run
    #[arg(long, value_name = "N", num_args = 1.., value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    ranks: Vec<u32>,
    /// Give every rank a core of its own, whatever it had in the recording
    #[arg(long)]
    dedicated: bool,
    /// Leave out the curves and the tolerated latency, which take most of the time
    #[arg(long)]
    no_curves: bool,
    /// The result's format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let changes = PlatformOverrides {
        latency_s: options.latency.map(|it| it.0),
        bandwidth: options.bandwidth.map(|it| it.0),
        cpu_speed: options.cpu_speed.map(|it| it.0),
        ranks_per_host: options.ranks_per_host,
        placement: options.placement,
        is_dedicated: options.dedicated,
    };
    let mut names = options.platform.clone();
    if names.is_empty()
        && changes
            .latency_s
            .or(changes.bandwidth)
            .or(changes.cpu_speed)
            .is_none()
    {
        names.extend(NOMINAL.map(|it| it.0.into()));
    }
    let platforms = platform::load_all(&names)?;
    if !options.ranks.is_empty() {
        let run = |path: &PathBuf| {
            replayable(&Recordings::find(std::slice::from_ref(path))?)
                .with_context(|| path.display().to_string())
        };
        let runs = options.recordings.iter().map(run).collect::<Result<_>>()?;
        let prediction = predict_ranks(runs, &options.ranks, &platforms, &changes)?;
        output::print(
            &prediction,
            options.format,
            kpx_render::predict_ranks::document,
            std::io::stdout().lock(),
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    let run = replayable(&Recordings::find(&options.recordings)?)?;
    let prediction = predict(&run, &platforms, &changes, !options.no_curves);
    output::print(
        &prediction,
        options.format,
        kpx_render::predict::document,
        std::io::stdout().lock(),
    )?;
    Ok(ExitCode::SUCCESS)
}

pub fn replayable(recordings: &Recordings) -> Result<RecordedRun> {
    let run = RecordedRun::new(recordings.analyse_into(RecordedRun::empty_analysis())?);
    ensure!(
        run.trace.calls() > 0 && run.coverage > 0.0,
        "the recording holds no MPI calls to replay; trace a job that communicates, without --max-size 0"
    );
    Ok(run)
}
