//! What goes to stderr: messages, and the log of `-v`. A thread of its own writes the log, since a stalled
//! stderr or link must not hold up the governor.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use kpx_records::wording::plain;

/// The target of an agent's lines, which have their time already.
pub const FORWARDED: &str = "kpx_agent";
const MOST_QUEUED_LINES: usize = 10_000;
const LONGEST_FLUSH: Duration = Duration::from_secs(2);

/// One line on stderr. A closed stderr must not end a trace, so this does not use `eprintln`.
pub fn say(text: &str) {
    std::io::stderr()
        .write_all(format!("{}\n", plain(text)).as_bytes())
        .ok();
}

/// Empty once the log has ended.
type LineQueue = Arc<Mutex<Option<SyncSender<String>>>>;

struct Logger {
    queue: LineQueue,
    dropped_lines: Arc<AtomicU64>,
    began: Instant,
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("kpx")
    }

    fn log(&self, record: &log::Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = match record.target() {
            FORWARDED => record.args().to_string(),
            _ => format!(
                "[{:7.3}] {}",
                self.began.elapsed().as_secs_f64(),
                record.args()
            ),
        };
        let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        if queue.as_ref().is_some_and(|it| it.try_send(line).is_err()) {
            self.dropped_lines.fetch_add(1, Relaxed);
        }
    }

    fn flush(&self) {}
}

/// Dropping it ends the log, and waits a little for the last lines.
pub struct LogGuard {
    queue: LineQueue,
    thread_end: Receiver<()>,
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        *self.queue.lock().unwrap_or_else(PoisonError::into_inner) = None;
        self.thread_end.recv_timeout(LONGEST_FLUSH).ok();
    }
}

pub fn start(write_line: fn(&str)) -> Result<LogGuard> {
    let ((sender, lines), (ended, thread_end)) =
        (mpsc::sync_channel(MOST_QUEUED_LINES), mpsc::channel());
    let (queue, dropped_lines) = (
        Arc::new(Mutex::new(Some(sender))),
        Arc::<AtomicU64>::default(),
    );
    let logger = Logger {
        queue: queue.clone(),
        dropped_lines: dropped_lines.clone(),
        began: Instant::now(),
    };
    log::set_logger(Box::leak(Box::new(logger))).map_err(|error| anyhow!("{error}"))?;
    log::set_max_level(log::LevelFilter::Info);
    std::thread::Builder::new()
        .name("kpx-log".into())
        .spawn(move || {
            for line in lines {
                write_line(&line);
                match dropped_lines.swap(0, Relaxed) {
                    0 => {}
                    count => write_line(&format!(
                        "{count} lines of this log were dropped, as it was not read"
                    )),
                }
            }
            ended.send(()).ok();
        })?;
    Ok(LogGuard { queue, thread_end })
}
