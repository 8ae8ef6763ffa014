//! Reads symbols and DWARF on a thread of its own, which is idle until the detach where that can be undone.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::Result;
use kpx_binary::computation::Work;
use kpx_binary::objects::Object;
use kpx_binary::perf_map::PerfMap;
use kpx_binary::source::SourceFrame;
use kpx_binary::symbols::{AddressDescription, Symbolizer};
use kpx_records::{InstructionKind, Source, SourceLine};

use super::priority;

/// The cheaper first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SymbolDetail {
    Function,
    Lines,
}

pub struct SymbolQuery {
    pub location: u32,
    pub object: Arc<Object>,
    pub address: u64,
    pub detail: SymbolDetail,
}

pub enum NamingRequest {
    InFiles(Vec<SymbolQuery>),
    /// With each address and its location.
    Generated(Arc<PerfMap>, Vec<(u64, u32)>),
}

impl NamingRequest {
    fn answer(self, symbolizer: &mut Symbolizer, put: impl FnMut(Source)) {
        match self {
            Self::InFiles(queries) => {
                let answer = |query: SymbolQuery| {
                    let description = match query.detail {
                        SymbolDetail::Function => symbolizer.name(&query.object, query.address),
                        SymbolDetail::Lines => symbolizer.describe(&query.object, query.address),
                    };
                    source_record(query.location, description)
                };
                queries.into_iter().map(answer).for_each(put);
            }
            Self::Generated(map, mut locations) => {
                locations.sort_unstable();
                let (addresses, locations): (Vec<_>, Vec<_>) = locations.into_iter().unzip();
                let described = locations.into_iter().zip(map.describe(&addresses));
                (described.filter_map(|(id, it)| Some(source_record(id, it?)))).for_each(put);
            }
        }
    }
}

pub struct NamingThread {
    queries: mpsc::Sender<NamingRequest>,
    answers: mpsc::Receiver<Source>,
    thread: JoinHandle<()>,
    has_been_asked: bool,
}

impl NamingThread {
    pub fn start() -> Result<Self> {
        let (queries, inbox) = mpsc::channel::<NamingRequest>();
        let (outbox, answers) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("kpx-symbols".into())
            .spawn(move || {
                let mut symbolizer = Symbolizer::default();
                for request in inbox {
                    request.answer(&mut symbolizer, |source| drop(outbox.send(source)));
                }
            })?;
        // Left idle beside a busy job, it would keep the report waiting for minutes.
        priority::set_idle(&thread, priority::may_end_idling());
        Ok(Self {
            queries,
            answers,
            thread,
            has_been_asked: false,
        })
    }

    pub fn ask(&mut self, request: NamingRequest) {
        self.has_been_asked = true;
        self.queries.send(request).ok();
    }

    /// Those that have come.
    pub fn answers(&self) -> impl Iterator<Item = Source> {
        self.answers.try_iter()
    }

    /// Waits for the remaining answers.
    pub fn finish(self) -> impl Iterator<Item = Source> {
        priority::set_idle(&self.thread, false);
        self.answers.into_iter()
    }

    pub fn cpu_time_ns(&self) -> u64 {
        match self.has_been_asked {
            true => priority::cpu_time_ns(&self.thread),
            false => 0,
        }
    }
}

fn source_line(frame: SourceFrame) -> SourceLine {
    SourceLine {
        function: frame.function,
        file: frame.file,
        line: frame.line,
    }
}

pub fn source_record(location: u32, description: AddressDescription) -> Source {
    let loops = description
        .loops
        .into_iter()
        .map(|found| kpx_records::Loop {
            start: found.start,
            function: found.function,
            file: found.file,
            from_line: found.from_line,
            to_line: found.to_line,
            vectorizable_bits: found.vectorizable_bits.unwrap_or(0),
        });
    let (instruction, vector_bits) = match description.work {
        None => (InstructionKind::Unknown, 0),
        Some(Work::Vector(bits)) => (InstructionKind::Vector, bits),
        Some(Work::ScalarFloat) => (InstructionKind::ScalarFloat, 0),
        Some(Work::Memory) => (InstructionKind::Memory, 0),
        Some(Work::Other) => (InstructionKind::Other, 0),
    };
    Source {
        location,
        instruction: instruction.into(),
        vector_bits,
        function_start: description.function_start,
        lines: description.frames.into_iter().map(source_line).collect(),
        loops: loops.collect(),
        declared_lines: description.declared_lines,
    }
}
