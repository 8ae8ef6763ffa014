//! The collector's only output: records, and the ids of the locations and stacks that they refer to.

use std::sync::Arc;

use anyhow::Result;
use kpx_binary::objects::Object;
use kpx_records::calls::CALLS;
use kpx_records::{Content, Frame, Header, Host, Progress, RecordSink, Warning};
use rustc_hash::FxHashSet;

use super::file_table::FileTable;
use super::locations::{LocationTable, SymbolDetail};
use super::sink::DeferredSink;
use crate::runtimes::mpi::UNNAMED_CALL;

/// What every trace's header has.
pub fn header(host: Host, budget: Option<f64>) -> Header {
    let call_names = CALLS.iter().map(|call| call.name.clone());
    Header {
        format: kpx_records::FORMAT,
        tracer_version: env!("CARGO_PKG_VERSION").to_owned(),
        host: Some(host),
        call_names: call_names.chain([UNNAMED_CALL.to_owned()]).collect(),
        budget,
        ..Header::default()
    }
}

pub struct RecordWriter {
    pub sink: DeferredSink,
    pub locations: LocationTable,
    pub files: FileTable,
    warned: FxHashSet<String>,
}

impl RecordWriter {
    pub fn new(records_paths: bool) -> Result<Self> {
        Ok(Self {
            sink: DeferredSink::Waiting(Vec::new()),
            locations: LocationTable::new()?,
            files: FileTable::new(records_paths),
            warned: FxHashSet::default(),
        })
    }

    pub fn put(&mut self, record: Content) {
        self.sink.put(record);
    }

    /// Records each text once.
    pub fn warn(&mut self, text: String) {
        if self.warned.insert(text.clone()) {
            self.put(Content::Warning(Warning { text }));
        }
    }

    pub fn location(&mut self, code: Option<(&Arc<Object>, u64)>, detail: SymbolDetail) -> u32 {
        self.locations.location(code, detail, &mut self.sink)
    }

    pub fn frame(&mut self, frame: Frame) -> u32 {
        self.locations.frame(frame, &mut self.sink)
    }

    /// Asks for the new locations' names, and records those that have come.
    pub fn exchange_names(&mut self) {
        self.locations.exchange(&mut self.sink);
    }

    /// The CPU time that naming has taken.
    pub fn symbolizer_ns(&self) -> u64 {
        self.locations.symbolizer_ns()
    }

    /// Waits for the remaining names, and ends the recording.
    pub fn finish(mut self, last: Progress) {
        self.locations.finish(&mut self.sink);
        self.sink.flush(last);
    }
}
