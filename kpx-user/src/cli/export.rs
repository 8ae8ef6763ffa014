//! `kpx-trace export`.

use std::io::{BufWriter, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::recordings::{Excerpt, Recordings};
use super::say;
use crate::analysis::events::{Events, Outline};
use crate::collect::session::allow_many_files;
use crate::job::caller::{self, Outputs};
use crate::render::export::{EventWriter, csv, folded, otf2, perfetto};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// A timeline for ui.perfetto.dev
    Perfetto,
    /// A folder with a trace for Vampir and its like
    Otf2,
    /// Stacks for flame graph tools
    Folded,
    /// A folder of tables
    Csv,
}

#[derive(clap::Args)]
pub struct Options {
    /// A recording, or several hosts' recordings of one run, or their folder
    #[arg(value_name = "REC", required = true)]
    recordings: Vec<PathBuf>,
    #[arg(long, value_enum)]
    format: Format,
    /// The file or folder to make
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// Overwrite existing files
    #[arg(long)]
    force: bool,
    /// With `folded`: the time off a CPU, and not on it
    #[arg(long)]
    off_cpu: bool,
    #[command(flatten)]
    excerpt: Excerpt,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let Options { format, force, .. } = *options;
    super::require(
        format == Format::Folded || !options.off_cpu,
        "--off-cpu goes with --format folded",
    );
    super::require(
        matches!(format, Format::Perfetto | Format::Otf2) || options.excerpt.is_whole(),
        "--from and --to go with --format perfetto or otf2",
    );
    let (path, mut outputs) = (&options.output, Outputs::default());
    let is_empty_folder = path.read_dir().is_ok_and(|mut it| it.next().is_none());
    caller::check_free(path, force || is_empty_folder)?;
    let recordings = Recordings::find(&options.recordings)?;
    recordings.check_not_among(path)?;
    let written = match format {
        Format::Folded => {
            let flames = recordings.analyse()?.flames();
            let tree = [flames.on_cpu, flames.off_cpu];
            let file = BufWriter::new(outputs.create(path, force)?);
            folded::write(&tree[usize::from(options.off_cpu)], file).map_err(Into::into)
        }
        Format::Csv => {
            let report = recordings.analyse()?.report();
            outputs.create_folder(path)?;
            csv::tables(&report).into_iter().try_for_each(|table| {
                let file = outputs.create(&path.join(format!("{}.csv", table.name)), force)?;
                table.write(&report, file)
            })
        }
        Format::Perfetto => with_events(&recordings, options, |outline, events| {
            let file = BufWriter::new(outputs.create(path, force)?);
            let writer = perfetto::Writer::new(outline, file)?;
            Ok(copy(&recordings, outline, events, writer))
        })?,
        Format::Otf2 => {
            let library = otf2::Library::load()?;
            allow_many_files()?;
            with_events(&recordings, options, |outline, events| {
                outputs.create_folder(path)?;
                // The library opens its files by name, which root must not do in a user's folder.
                caller::as_caller(|| {
                    remove_archive(path);
                    let writer = otf2::Writer::new(&library, outline, path)?;
                    copy(&recordings, outline, events, writer)
                })
            })?
        }
    };
    let is_closed_pipe = |error: &anyhow::Error| {
        (error.downcast_ref::<std::io::Error>())
            .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe)
    };
    if !written.as_ref().is_err_and(is_closed_pipe) {
        let shown = path.display();
        written
            .with_context(|| format!("cannot write {shown}; free some space, or name another"))?;
    }
    outputs.keep();
    Ok(ExitCode::SUCCESS)
}

fn with_events<T>(
    recordings: &Recordings,
    options: &Options,
    write: impl FnOnce(&Outline, Events) -> Result<T>,
) -> Result<T> {
    let (analysis, journal) = recordings.analyse_events(&options.excerpt, usize::MAX)?;
    ensure!(
        !journal.threads.is_empty(),
        "the recording holds no single MPI calls; export folded or csv, or trace an MPI job without --summary or --max-size 0"
    );
    let (outline, events) = analysis.events(journal);
    if !outline.unseen_ns.is_empty() {
        say(
            "warning: some calls were not probed or kept, and are missing; trace with --exact for all",
        );
    }
    write(&outline, events)
}

fn copy(
    recordings: &Recordings,
    outline: &Outline,
    events: Events,
    mut writer: impl EventWriter,
) -> Result<()> {
    let mut written = Ok(());
    recordings.read_events(outline, events, |event| {
        if written.is_ok() && event.overlaps(&outline.span_ns) {
            written = writer.write(event);
        }
    })?;
    written.and_then(|()| writer.finish())
}

/// What is left in the way makes the library refuse.
fn remove_archive(folder: &Path) {
    let events = folder.join(otf2::NAME);
    let own = ["evt", "def"].map(|it| super::recordings::files_in(&events, it));
    let anchors = ["otf2", "def"].map(|it| events.with_extension(it));
    for file in own.into_iter().flatten().chain(anchors) {
        std::fs::remove_file(file).ok();
    }
    std::fs::remove_dir(events).ok();
}
