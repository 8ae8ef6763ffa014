//! `kpx-trace export`.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use kpx_analysis::build_report;
use kpx_analysis::events::{EventIndex, EventReader, events};
use kpx_analysis::flames::flames;
use kpx_analysis::predict::caveats;
use kpx_capture::collect::session::allow_many_files;
use kpx_capture::job::caller::as_caller;
use kpx_capture::job::outputs::{Outputs, check_free};
use kpx_records::wording::percent;
use kpx_render::export::{EventWriter, csv, folded, otf2, perfetto, simgrid};

use super::debug_files::DebugOptions;
use super::recordings::{Excerpt, Recordings};
use super::say;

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
    /// A folder with a trace for SimGrid's replay
    Simgrid,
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
    #[command(flatten)]
    debug: DebugOptions,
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
    check_free(path, force || is_empty_folder)?;
    let recordings = Recordings::find(&options.recordings)?;
    recordings.check_not_among(path)?;
    let analyse = || options.debug.open()?.name(recordings.analyse()?);
    let written = match format {
        Format::Folded => {
            let flames = flames(&analyse()?);
            let tree = [flames.on_cpu, flames.off_cpu];
            let file = BufWriter::new(outputs.create(path, force)?);
            folded::write(&tree[usize::from(options.off_cpu)], file).map_err(Into::into)
        }
        Format::Csv => {
            let report = build_report(&analyse()?);
            outputs.create_folder(path)?;
            csv::tables(&report).into_iter().try_for_each(|table| {
                let file = outputs.create(&path.join(format!("{}.csv", table.name)), force)?;
                table.write(&report, file)
            })
        }
        Format::Simgrid => write_simgrid(&recordings, options, &mut outputs)?,
        Format::Perfetto => with_events(&recordings, options, |event_index, events| {
            let file = BufWriter::new(outputs.create(path, force)?);
            let writer = perfetto::PerfettoWriter::new(event_index, file)?;
            Ok(copy(&recordings, event_index, events, writer))
        })?,
        Format::Otf2 => {
            let library = otf2::Otf2Library::load()?;
            allow_many_files()?;
            with_events(&recordings, options, |event_index, events| {
                outputs.create_folder(path)?;
                // The library opens its files by name, which root must not do in a user's folder.
                as_caller(|| {
                    let draft = tempfile::tempdir_in(path)?;
                    let writer = otf2::Otf2Writer::new(&library, event_index, draft.path())?;
                    copy(&recordings, event_index, events, writer)?;
                    remove_archive(path);
                    draft.path().read_dir()?.try_for_each(|entry| {
                        let entry = entry?;
                        Ok(std::fs::rename(entry.path(), path.join(entry.file_name()))?)
                    })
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

/// The inner error is one of writing.
fn write_simgrid(
    recordings: &Recordings,
    options: &Options,
    outputs: &mut Outputs,
) -> Result<Result<()>> {
    let run = super::predict::replayable(recordings)?;
    ensure!(
        run.trace.threaded_ranks().is_empty(),
        "several threads of a rank call MPI, which SimGrid's traces cannot express; export perfetto or otf2"
    );
    for caveat in caveats::of_recording(&run, false) {
        say(&match caveat.kind {
            caveats::CaveatKind::Coverage => format!(
                "warning: the trace holds {} of the run; trace with --exact for all",
                percent(run.coverage)
            ),
            _ => format!("warning: {}", caveat.message),
        });
    }
    outputs.create_folder(&options.output)?;
    let mut create = |name: &str| outputs.create(&options.output.join(name), options.force);
    let ranks = run.report.ranks.len();
    let lines = |line: fn(usize) -> String| (0..ranks).map(|rank| line(rank) + "\n").collect();
    let file_name = |rank| format!("rank-{rank}.txt");
    let texts = [
        ("traces.txt", lines(file_name)),
        ("hosts.txt", lines(|rank| format!("host{rank}"))),
        ("platform.xml", simgrid::platform(ranks)),
    ];
    let mut write = || {
        for (name, text) in &texts {
            create(name)?.write_all(text.as_bytes())?;
        }
        let export = simgrid::Export::new(&run);
        for rank in 0..ranks {
            export.write_rank(rank as u32, BufWriter::new(create(&file_name(rank))?))?;
        }
        Ok(())
    };
    Ok(write())
}

fn with_events<T>(
    recordings: &Recordings,
    options: &Options,
    write: impl FnOnce(&EventIndex, EventReader) -> Result<T>,
) -> Result<T> {
    let (analysis, event_log) = recordings.analyse_events(&options.excerpt, usize::MAX)?;
    ensure!(
        !event_log.threads.is_empty(),
        "the recording holds no single MPI calls; export folded or csv, or trace an MPI job without --summary or --max-size 0"
    );
    let analysis = options.debug.open()?.name(analysis)?;
    let (event_index, events) = events(&analysis, event_log);
    if !event_index.unseen_ns.is_empty() {
        say(
            "warning: some calls were not probed or kept, and are missing; trace with --exact for all",
        );
    }
    write(&event_index, events)
}

fn copy(
    recordings: &Recordings,
    event_index: &EventIndex,
    events: EventReader,
    mut writer: impl EventWriter,
) -> Result<()> {
    let mut written = Ok(());
    recordings.read_events(event_index, events, |event| {
        if written.is_ok() && event.overlaps(&event_index.span_ns) {
            written = writer.write(event);
        }
    })?;
    written.and_then(|()| writer.finish())
}

fn remove_archive(folder: &Path) {
    let events = folder.join(otf2::NAME);
    let own = ["evt", "def"].map(|it| crate::run_folder::files_in(&events, it));
    let anchors = ["otf2", "def"].map(|it| events.with_extension(it));
    for file in own.into_iter().flatten().chain(anchors) {
        std::fs::remove_file(file).ok();
    }
    std::fs::remove_dir(events).ok();
}
