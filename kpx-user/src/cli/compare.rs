//! `kpx-trace compare`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use kpx_analysis::build_report;
use kpx_analysis::compare::{RunSummary, compare};
use kpx_analysis::flames::flames;
use kpx_capture::job::outputs::{Outputs, check_free};
use kpx_render::compare::{document, page};

use super::debug_files::DebugOptions;
use super::output::{self, FormatOrPage};
use super::recordings::Recordings;

#[derive(clap::Args)]
pub struct Options {
    /// One recording, or one cluster trace's folder, for each run
    #[arg(value_name = "REC", num_args = 2.., required = true)]
    recordings: Vec<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value = "text")]
    format: FormatOrPage,
    /// Write the result here, and not to stdout
    #[arg(short, long, value_name = "FILE", required_if_eq("format", "html"))]
    output: Option<PathBuf>,
    /// Overwrite an existing file
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    debug: DebugOptions,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let find = |path| Recordings::find(std::slice::from_ref(path));
    let recordings: Vec<_> = options.recordings.iter().map(find).collect::<Result<_>>()?;
    let (mut debug_files, mut outputs, mut file) =
        (options.debug.open()?, Outputs::default(), None);
    if let Some(path) = &options.output {
        check_free(path, options.force)?;
        recordings
            .iter()
            .try_for_each(|it| it.check_not_among(path))?;
        file = Some(outputs.create(path, options.force)?);
    }
    let mut runs = Vec::new();
    for (path, recordings) in options.recordings.iter().zip(&recordings) {
        let analysis = debug_files.name(recordings.analyse()?)?;
        let (report, name) = (build_report(&analysis), path.display().to_string());
        ensure!(
            report.efficiency.parallel.is_some(),
            "{name} holds no time of any rank; trace for longer"
        );
        let on_cpu = (options.format == FormatOrPage::Html).then(|| flames(&analysis).on_cpu);
        runs.push((
            report.ranks.len(),
            RunSummary::new(name, &report),
            on_cpu.unwrap_or_default(),
        ));
    }
    // As the comparison orders them.
    runs.sort_by_key(|it| it.0);
    let (runs, on_cpu): (Vec<_>, Vec<_>) = runs.into_iter().map(|it| (it.1, it.2)).unzip();
    let comparison = compare(runs);
    let format = options.format.printed();
    match file {
        Some(file) if options.format == FormatOrPage::Html => {
            output::write(&page(&comparison, &on_cpu), file)?
        }
        Some(file) => output::print(&comparison, format, document, file)?,
        None => output::print(&comparison, format, document, std::io::stdout().lock())?,
    }
    outputs.keep();
    Ok(ExitCode::SUCCESS)
}
