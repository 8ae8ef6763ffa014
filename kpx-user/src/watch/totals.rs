//! Passes a job's summaries on to its file, and adds up what the metrics need. Those go on if the file fails.

use std::cell::RefCell;
use std::rc::Rc;

use kpx_analysis::live::{LiveAnalysis, Snapshot};
use kpx_analysis::report::Times;
use kpx_records::{Content, FileSink, Progress, RecordSink};

use super::protocol::Status;

/// A thread without a sample in a span would seem to have computed all of it.
const SAMPLES_PER_SPAN: u64 = 16;

pub struct TotalsSink {
    file: Option<FileSink>,
    /// From the header on.
    live: Option<LiveAnalysis>,
    status: Rc<RefCell<Status>>,
}

impl TotalsSink {
    pub fn new(file: Option<FileSink>, status: Rc<RefCell<Status>>) -> Self {
        Self {
            file,
            live: None,
            status,
        }
    }

    fn fold(&mut self, record: Content) {
        if let Content::Header(header) = &record {
            self.live = Some(LiveAnalysis::new(
                SAMPLES_PER_SPAN * header.sample_period_ns,
            ));
        }
        if let Some(snapshot) = self.live.as_mut().and_then(|it| it.take(record)) {
            add(&mut self.status.borrow_mut(), &snapshot);
        }
    }
}

/// The sums start again when another program takes over, as its series are new.
fn add(status: &mut Status, snapshot: &Snapshot) {
    let Some(first) = snapshot.ranks.first() else {
        return;
    };
    let more_s = Times::PARTS.map(|part| (part.of)(&snapshot.working_time_s));
    let is_busy =
        snapshot.working_time_s.compute + snapshot.working_time_s.mpi > snapshot.elapsed_s / 2.0;
    if status.program.is_empty()
        || is_busy && snapshot.ranks.iter().all(|it| it.name != status.program)
    {
        (status.program, status.times_s) = (first.name.clone(), Default::default());
    }
    (status.times_s.iter_mut().zip(more_s)).for_each(|(total_s, more_s)| *total_s += more_s);
}

impl RecordSink for TotalsSink {
    fn put(&mut self, record: Content) {
        if record.is_single_events() {
            return;
        }
        if let Some(file) = &mut self.file {
            file.put(record.clone());
        }
        self.fold(record);
    }

    fn flush(&mut self, progress: Progress) {
        self.file.iter_mut().for_each(|it| it.flush(progress));
        self.file.take_if(|it| it.has_failed());
        self.status.borrow_mut().is_recorded = self.file.is_some();
        if !progress.job_has_ended {
            self.fold(Content::Progress(progress));
        }
    }

    fn has_failed(&self) -> bool {
        false
    }
}
