//! `kpx-trace top`.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kpx_analysis::live::Snapshot;
use kpx_capture::collect::session::{self, Signals};
use kpx_capture::collect::{Collector, monotonic_ns, suspension};
use kpx_capture::job::outputs::{Outputs, check_free};

use kpx_records::{FileSink, WriterThread};
use kpx_render::top::{self, SectionPager, TopState};
use nix::sys::signal::{Signal, kill};
use nix::unistd::getpid;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use tokio::sync::broadcast::error::TryRecvError;
use tokio::time::timeout;

use super::live::{LiveFeed, LiveSink};
use super::output::{Format, wants_colour};
use super::trace::ProbeOptions;
use super::values::parse_duration;
use super::{say, trace};

/// Each look at the keys and the records takes the job's CPU for a moment.
const LOOK_EVERY: Duration = Duration::from_millis(250);
const LAST_MOMENT: Duration = Duration::from_secs(1);
const PAGE_ROWS: isize = 10;

#[derive(clap::Args)]
pub struct Options {
    /// A launcher's pid, for every rank below it, or a rank's, for its job's ranks on this host
    #[arg(
        short,
        long = "pid",
        value_name = "PID",
        value_delimiter = ',',
        required = true
    )]
    #[arg(value_parser = super::values::pid_parser())]
    pids: Vec<u32>,
    /// Trace just the pids given
    #[arg(long)]
    only: bool,
    /// Stop after this long [default: at q, Ctrl-C, or the job's end]
    #[arg(short, long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// What each update covers, to the nearest second
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,
    /// Also keep a recording
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite an existing file
    #[arg(long)]
    force: bool,
    /// With json, or without a terminal, it prints a line an interval
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    probes: ProbeOptions,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let pids = trace::processes_of(&options.pids)?;
    (options.output.iter()).try_for_each(|it| check_free(it, options.force))?;
    let (runtime, _watchdog) = session::prepare()?;
    runtime.block_on(watch(options, &pids))?;
    Ok(ExitCode::SUCCESS)
}

async fn watch(options: &Options, pids: &[u32]) -> Result<()> {
    let (mut signals, request) = (Signals::catch()?, options.probes.request());
    let mut collector = Collector::new(&request)?;
    session::watch_job(&mut collector, pids, options.only)?;
    collector.scan()?;
    let mut outputs = Outputs::default();
    let recording = options.output.as_ref().map(|path| {
        let file = outputs.create(path, options.force)?;
        FileSink::start(file, request.max_bytes, monotonic_ns)
    });
    let (file, writer) = recording.transpose()?.unzip();
    let (sink, feed) = LiveSink::start(options.interval.max(Duration::from_secs(1)), file)?;
    collector.begin(Box::new(sink))?;
    outputs.begin();
    say(&format!("Tracing {}", collector.describe()));

    let format = options.format;
    let viewer = std::thread::Builder::new().spawn(move || {
        let _ends_trace = InterruptOnDrop;
        let is_screen = std::io::stdout().is_terminal() && std::io::stdin().is_terminal();
        match format {
            Format::Text if is_screen => on_screen(feed),
            _ => as_lines(feed, format),
        }
    })?;
    let traced = session::run(&mut collector, &mut signals, None, options.duration).await;
    let was_interrupted = signals.has_ended_trace();
    let finished = collector.finish();
    let written = move || writer.map_or(Ok(()), WriterThread::finish);
    let written = session::after_detach(written, &mut signals, None).await;
    let shown = await_view(viewer, was_interrupted, &mut signals).await;
    traced.and(shown).and(finished)?;
    (written.flatten())
        .context("tracing stopped because the recording could not be written; free some space")?;
    outputs.keep();
    Ok(())
}

/// The trace ends with its view, as it does on Ctrl-C.
struct InterruptOnDrop;

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        kill(getpid(), Signal::SIGINT).ok();
    }
}

/// A pager may keep the view from writing for ever, so after a signal it gets only a moment.
async fn await_view(
    viewer: JoinHandle<Result<()>>,
    was_interrupted: bool,
    signals: &mut Signals,
) -> Result<()> {
    let mut interrupted_at = was_interrupted.then(Instant::now);
    while !viewer.is_finished() {
        if interrupted_at.is_some_and(|at| at.elapsed() > LAST_MOMENT) {
            return Ok(());
        }
        if timeout(LAST_MOMENT / 50, signals.ending()).await.is_ok() {
            interrupted_at.get_or_insert_with(Instant::now);
        }
    }
    viewer.join().ok().context("the view failed")?
}

fn as_lines(mut feed: LiveFeed, format: Format) -> Result<()> {
    while let Some(snapshot) = feed.next() {
        let text = match format {
            Format::Text => kpx_render::live::line(&snapshot),
            Format::Json => serde_json::to_string(&*snapshot)? + "\n",
        };
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => break,
            written => written.context("cannot write to stdout")?,
        }
    }
    feed.finish()
}

fn on_screen(mut feed: LiveFeed) -> Result<()> {
    let shown = ratatui::try_init().and_then(|mut terminal| {
        let shown = interact(&mut terminal, &mut feed);
        // Dropping it would print, and so panic, if the terminal has hung up.
        terminal.show_cursor().ok();
        std::mem::forget(terminal);
        shown
    });
    ratatui::try_restore().ok();
    shown.context("cannot use the terminal; pipe the output to get lines")?;
    feed.finish()
}

fn interact(terminal: &mut DefaultTerminal, feed: &mut LiveFeed) -> std::io::Result<()> {
    let mut state = TopState {
        has_colour: wants_colour(),
        ..TopState::default()
    };
    let (mut latest, mut is_stale) = (None::<Arc<Snapshot>>, true);
    loop {
        match feed.try_next() {
            Ok(snapshot) => {
                state.selected = state.selected.min(snapshot.ranks.len().saturating_sub(1));
                (latest, is_stale) = (Some(snapshot), true);
                continue;
            }
            Err(TryRecvError::Lagged(_)) => continue,
            Err(TryRecvError::Closed) => return Ok(()),
            Err(TryRecvError::Empty) => {}
        }
        if std::mem::take(&mut is_stale) {
            if let (Some(functions), Some(snapshot)) = (&mut state.functions, &latest) {
                *functions = feed.functions(snapshot, state.selected);
            }
            terminal.draw(|frame| top::draw(frame, latest.as_deref(), &mut state))?;
        }
        if event::poll(LOOK_EVERY)? {
            is_stale = true;
            match (event::read()?, &latest) {
                (Event::Key(key), _) if quits(key) => return Ok(()),
                (Event::Key(key), _) if is_control(key, 'z') => suspend(terminal)?,
                (Event::Key(key), Some(snapshot)) => press(key.code, &mut state, snapshot),
                _ => {}
            }
            feed.want_reports(state.pager.is_some());
        }
    }
}

fn quits(key: KeyEvent) -> bool {
    key.code == KeyCode::Char('q') || is_control(key, 'c')
}

fn is_control(key: KeyEvent, letter: char) -> bool {
    key.code == KeyCode::Char(letter) && key.modifiers.contains(KeyModifiers::CONTROL)
}

/// The shell has the terminal meanwhile.
fn suspend(terminal: &mut DefaultTerminal) -> std::io::Result<()> {
    ratatui::try_restore()?;
    terminal.show_cursor()?;
    suspension::stop_as_by_key();
    *terminal = ratatui::try_init()?;
    Ok(())
}

/// The rows by which a key moves.
fn movement(key: KeyCode) -> Option<isize> {
    match key {
        KeyCode::Up | KeyCode::Char('k') => Some(-1),
        KeyCode::Down | KeyCode::Char('j') => Some(1),
        KeyCode::PageUp => Some(-PAGE_ROWS),
        KeyCode::PageDown => Some(PAGE_ROWS),
        KeyCode::Home => Some(isize::MIN),
        KeyCode::End => Some(isize::MAX),
        _ => None,
    }
}

fn press(key: KeyCode, state: &mut TopState, snapshot: &Snapshot) {
    match (key, &mut state.pager) {
        (KeyCode::Tab, None) => state.pager = Some(SectionPager::default()),
        (_, None) => press_on_ranks(key, state, snapshot),
        (KeyCode::Esc | KeyCode::Backspace, Some(_)) => state.pager = None,
        (KeyCode::Tab | KeyCode::Right, Some(pager)) => pager.turn(1),
        (KeyCode::BackTab | KeyCode::Left, Some(pager)) => pager.turn(-1),
        (_, Some(pager)) => pager.scroll(movement(key).unwrap_or(0)),
    }
}

fn press_on_ranks(key: KeyCode, state: &mut TopState, snapshot: &Snapshot) {
    if let Some(rows) = movement(key) {
        let order = state.order(snapshot);
        let row = order.iter().position(|&it| it == state.selected);
        let row = row.unwrap_or(0).saturating_add_signed(rows);
        state.selected = order.get(row).or(order.last()).copied().unwrap_or(0);
    }
    let columns = state.columns(snapshot).into_iter().map(Some);
    let sorts = Vec::from_iter([None].into_iter().chain(columns));
    let sort = sorts
        .iter()
        .position(|&it| it == state.sorted_by)
        .unwrap_or(0);
    match key {
        KeyCode::Right | KeyCode::Char('s') => state.sorted_by = sorts[(sort + 1) % sorts.len()],
        KeyCode::Left => state.sorted_by = sorts[(sort + sorts.len() - 1) % sorts.len()],
        KeyCode::Char('r') => state.is_reversed ^= true,
        KeyCode::Enter => state.functions = Some(Vec::new()),
        KeyCode::Esc | KeyCode::Backspace => state.functions = None,
        _ => {}
    }
}
