//! Where records go: into the file and the analysis, on a thread of their own, so that a slow disk
//! never delays the governor.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::analysis::Analysis;
use crate::recording::{Calls, Clock, Content, Header, Progress, Target, Timeline, Writer};

/// About 30 MiB of single calls may wait for the disk.
const MOST_QUEUED_CALLS: u64 = 400_000;
/// What a call typically takes in the file.
const CALL_BYTES: u64 = 4;
const LONGEST_WAIT: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Shared {
    written_bytes: AtomicU64,
    queued_calls: AtomicU64,
    failed: AtomicBool,
    has_flushed: AtomicBool,
}

struct CountedFile(Target, Arc<Shared>);

impl Write for CountedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.written_bytes.fetch_add(written as u64, Relaxed);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// What the agent of a cluster trace adds to a recording.
pub struct Uplink {
    pub run: u64,
    pub clocks: mpsc::Receiver<Clock>,
}

pub struct Sink {
    /// With one, the front end does the analysis.
    uplink: Option<Uplink>,
    /// With one, a live view gets the records in place of the analysis.
    pub viewer: Option<mpsc::Sender<Content>>,
    batch: Vec<Content>,
    sender: mpsc::Sender<Vec<Content>>,
    /// Until there is a file.
    batches: Option<mpsc::Receiver<Vec<Content>>>,
    thread: Option<JoinHandle<(Analysis, Result<()>)>>,
    shared: Arc<Shared>,
    max_bytes: u64,
    unflushed_calls: u64,
    calls_until_ns: Option<u64>,
}

impl Sink {
    pub fn new(max_bytes: u64, uplink: Option<Uplink>) -> Self {
        let (sender, batches) = mpsc::channel();
        Self {
            uplink,
            viewer: None,
            batch: Vec::new(),
            sender,
            batches: Some(batches),
            thread: None,
            shared: Arc::default(),
            max_bytes,
            unflushed_calls: 0,
            calls_until_ns: None,
        }
    }

    /// Starts the file with `header`, ahead of the records that were put while the probes were placed.
    pub fn open(&mut self, file: Target, header: Header) -> Result<()> {
        let (run, analyses) = (
            self.uplink.as_ref().map_or(0, |it| it.run),
            self.uplink.is_none() && self.viewer.is_none(),
        );
        self.batch
            .insert(0, Content::Header(Header { run, ..header }));
        let (batches, target) = (
            self.batches
                .take()
                .context("the recording is open already")?,
            CountedFile(file, self.shared.clone()),
        );
        self.thread = Some(
            std::thread::Builder::new()
                .name("kpx-writer".into())
                .spawn(move || write_all(&batches, target, analyses))?,
        );
        Ok(())
    }

    pub fn put(&mut self, record: Content) {
        self.batch.push(record);
    }

    pub fn put_calls(&mut self, calls: Calls) {
        let is_full = self.shared.written_bytes.load(Relaxed) + self.unflushed_calls * CALL_BYTES
            >= self.max_bytes
            || self.shared.queued_calls.load(Relaxed) > MOST_QUEUED_CALLS;
        if is_full || self.calls_until_ns.is_some() {
            self.calls_until_ns = Some(self.calls_until_ns.unwrap_or(u64::MAX).min(calls.start_ns));
            return;
        }
        let queued = self
            .shared
            .queued_calls
            .fetch_add(calls.call.len() as u64, Relaxed);
        self.unflushed_calls += calls.call.len() as u64;
        self.batch.push(Content::Calls(calls));
        if queued > MOST_QUEUED_CALLS / 32 {
            self.send();
        }
    }

    pub fn put_timeline(&mut self, timeline: Timeline) {
        if self.calls_until_ns.is_none() {
            self.put(Content::Timeline(timeline));
        }
    }

    /// Has everything so far written out.
    pub fn flush(&mut self, progress: Progress) {
        self.unflushed_calls = 0;
        let clocks = self.uplink.iter().flat_map(|it| it.clocks.try_iter());
        self.batch.extend(clocks.map(Content::Clock));
        self.put(Content::Progress(Progress {
            calls_until_ns: self.calls_until_ns,
            ..progress
        }));
        self.send();
    }

    /// The same, and waits a little for it.
    pub fn flush_and_wait(&mut self, progress: Progress) {
        self.flush(progress);
        let deadline = Instant::now() + LONGEST_WAIT;
        while !self.shared.has_flushed.load(Relaxed) && Instant::now() < deadline {
            std::thread::sleep(LONGEST_WAIT / 100);
        }
    }

    fn send(&mut self) {
        if let Some(viewer) = &self.viewer {
            let is_single = |it: &&Content| matches!(it, Content::Calls(_) | Content::Timeline(_));
            let totals = self.batch.iter().filter(|it| !is_single(it));
            totals.for_each(|it| drop(viewer.send(it.clone())));
        }
        // If the thread has died, `finish` says so.
        self.sender.send(std::mem::take(&mut self.batch)).ok();
    }

    pub fn has_failed(&self) -> bool {
        self.shared.failed.load(Relaxed)
    }

    /// The analysis has had every record, even if writing failed.
    pub fn finish(self) -> Result<(Analysis, Result<()>)> {
        drop(self.sender);
        self.thread
            .and_then(|thread| thread.join().ok())
            .context("the writing thread failed")
    }
}

fn write_all(
    batches: &mpsc::Receiver<Vec<Content>>,
    target: CountedFile,
    analyses: bool,
) -> (Analysis, Result<()>) {
    let shared = target.1.clone();
    let mut analysis = Analysis::default();
    let mut writer = Writer::new(Box::new(target));
    for record in batches.iter().flatten() {
        if let Content::Calls(calls) = &record {
            let count = calls.call.len() as u64;
            shared.queued_calls.fetch_sub(count, Relaxed);
        }
        if analyses {
            analysis.take(record.clone());
        }
        if let Ok(open) = &mut writer {
            let ends_chunk = matches!(record, Content::Progress(_));
            let written = open
                .write(record, super::event::monotonic_ns())
                .and_then(|()| if ends_chunk { open.flush() } else { Ok(()) });
            shared.has_flushed.fetch_or(ends_chunk, Relaxed);
            if let Err(error) = written {
                // Dropping it would try to append a footer to the torn chunk.
                std::mem::forget(std::mem::replace(&mut writer, Err(error)));
            }
        }
        shared.failed.store(writer.is_err(), Relaxed);
    }
    (analysis, writer.and_then(Writer::finish))
}
