//! What can be asked of a record of any kind, and of a gap between records.

use crate::{CallGap, Content, ThreadInterval};

/// What a record takes with its names, and what a row of its columns takes.
const RECORD_BYTES: usize = 1024;
const CALL_BYTES: usize = 80;
const MEMORY_SAMPLE_BYTES: usize = 84;
/// Of a call site, or of the samples or waits with one stack.
const ENTRY_BYTES: usize = 64;

impl Content {
    /// Whether it holds single events, which a recording may leave out, rather than totals or names.
    pub fn is_single_events(&self) -> bool {
        matches!(self, Self::Calls(_) | Self::Timeline(_))
    }

    /// Roughly, so that queues can be bounded.
    pub(crate) fn memory_bytes(&self) -> usize {
        let of_thread = |it: &ThreadInterval| {
            size_of::<ThreadInterval>()
                + ENTRY_BYTES * (it.samples.len() + it.blocks.len() + it.files.len())
        };
        RECORD_BYTES
            + match self {
                Self::Calls(it) => CALL_BYTES * it.call.len(),
                Self::MemorySamples(it) => MEMORY_SAMPLE_BYTES * it.gap_ns.len(),
                Self::Interval(it) => {
                    ENTRY_BYTES * (it.sites.len() + it.traffic.len())
                        + it.threads.iter().map(of_thread).sum::<usize>()
                }
                _ => 0,
            }
    }

    /// The process that it is about. This lists every record, so that a new one cannot be forgotten here.
    pub(crate) fn process_mut(&mut self) -> Option<&mut u32> {
        Some(match self {
            Self::Process(it) => &mut it.id,
            Self::Thread(it) => &mut it.process,
            Self::Interval(it) => &mut it.process,
            Self::Mark(it) => &mut it.process,
            Self::Communicator(it) => &mut it.process,
            Self::Calls(it) => &mut it.process,
            Self::Variable(it) => &mut it.process,
            Self::Connection(it) => &mut it.process,
            Self::Usage(it) => &mut it.process,
            Self::Timeline(it) => &mut it.process,
            Self::Membership(it) => &mut it.process,
            Self::Birth(it) => &mut it.process,
            Self::DataObject(it) => &mut it.process,
            Self::MemorySamples(it) => &mut it.process,
            Self::Header(_)
            | Self::MemorySource(_)
            | Self::Object(_)
            | Self::File(_)
            | Self::Location(_)
            | Self::Source(_)
            | Self::Frame(_)
            | Self::Coverage(_)
            | Self::Counter(_)
            | Self::Warning(_)
            | Self::Gap(_)
            | Self::Progress(_)
            | Self::Region(_)
            | Self::CpuTimes(_)
            | Self::Clock(_) => return None,
        })
    }
}

impl CallGap {
    /// The least span that holds both.
    pub fn hull(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| Self {
            from_ns: self.from_ns.min(other.from_ns),
            to_ns: self.to_ns.max(other.to_ns),
        })
    }

    pub(crate) fn endless(from_ns: u64) -> Self {
        Self {
            from_ns,
            to_ns: u64::MAX,
        }
    }
}
