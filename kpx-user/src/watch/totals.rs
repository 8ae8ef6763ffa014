//! Passes a job's summaries on to its file, and adds up what the metrics need. Those go on if the file fails.

use std::cell::RefCell;
use std::rc::Rc;

use kpx_analysis::report::Times;
use kpx_analysis::running_times::{IntervalTimes, RunningTimes};
use kpx_records::{Content, FileSink, Progress, RecordSink};

use super::protocol::Status;

pub struct TotalsSink {
    file: Option<FileSink>,
    times: RunningTimes,
    status: Rc<RefCell<Status>>,
}

impl TotalsSink {
    pub fn new(file: Option<FileSink>, status: Rc<RefCell<Status>>) -> Self {
        Self {
            file,
            times: RunningTimes::default(),
            status,
        }
    }

    fn fold(&mut self, record: Content) {
        if let Some(times) = self.times.take(record) {
            add(&mut self.status.borrow_mut(), &times);
        }
    }
}

/// The sums start again when another program takes over, as its series are new.
fn add(status: &mut Status, times: &IntervalTimes) {
    let Some(first) = times.programs.first() else {
        return;
    };
    let more_s = Times::PARTS.map(|part| (part.of)(&times.time_s));
    let is_busy = times.time_s.compute + times.time_s.mpi > times.elapsed_s / 2.0;
    if status.program.is_empty() || is_busy && !times.programs.contains(&status.program) {
        (status.program, status.times_s) = (first.clone(), Default::default());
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
