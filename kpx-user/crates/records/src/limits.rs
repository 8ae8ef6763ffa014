//! What one recording may hold. Each limit is far above real use, and together they bound the memory
//! that a small file can demand by compressing well.

use std::fmt;

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use rustc_hash::FxHashSet;

use crate::Content;
use crate::wording::count;

/// kpx ends a chunk at 1 MiB.
pub const MOST_CHUNK_BYTES: usize = 16 << 20;
/// Leaves room for the rest of its chunk.
const RECORD_BYTES: Limit = Limit::of(MOST_CHUNK_BYTES as u64 - (2 << 20), "bytes in one record");
/// Such as an interval's threads and call sites. A column of numbers is one.
const ENTRIES: Limit = Limit::of(250_000, "entries in one record");
const PROCESSES: Limit = Limit::of(1_000_000, "processes");
const THREADS: Limit = Limit::of(1_000_000, "threads");
const RANKS: Limit = Limit::of(1 << 24, "ranks");
const COMMUNICATORS: Limit = Limit::of(20_000_000, "communicators");
const NESTING: Limit = Limit::of(4096, "nested functions or loops");
/// Of the records that an analysis keeps whole.
const NAME_BYTES: Limit = Limit::of(1 << 30, "bytes of names and stacks");
const BYTES_TO_KEEP_ONE: u64 = 128;

/// A trace ends at this share of a total, so that its last records and names still fit.
const LAST_PERCENT: u64 = 90;

#[derive(Clone, Copy)]
pub struct Limit {
    most: u64,
    what: &'static str,
}

impl fmt::Display for Limit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "kpx's limit of {} {}",
            count(self.most),
            self.what
        )
    }
}

impl Limit {
    const fn of(most: u64, what: &'static str) -> Self {
        Self { most, what }
    }

    fn check(self, found: u64) -> Result<(), Self> {
        if found <= self.most {
            Ok(())
        } else {
            Err(self)
        }
    }

    fn is_near(self, found: u64) -> bool {
        found >= self.most * LAST_PERCENT / 100
    }
}

fn fields(mut message: &[u8]) -> impl Iterator<Item = (WireType, &[u8])> {
    std::iter::from_fn(move || {
        let (field, kind) = decode_key(&mut message).ok()?;
        let value = message;
        skip_field(kind, field, &mut message, DecodeContext::default()).ok()?;
        Some((kind, &value[..value.len() - message.len()]))
    })
}

/// Comes before decoding, which makes hundreds of bytes of an entry of two.
pub fn admit_encoded(record: &[u8]) -> Result<(), Limit> {
    if record.len() as u64 <= ENTRIES.most {
        return Ok(());
    }
    // A record is one message in a wrapper, but a decoder merges any number of those.
    let contents = fields(record).filter(|it| it.0 == WireType::LengthDelimited);
    let entries = contents.map(|(_, mut content)| {
        decode_varint(&mut content).map_or(0, |_length| fields(content).count() as u64)
    });
    ENTRIES.check(entries.sum())
}

/// What the records so far have used up.
#[derive(Default)]
pub struct LimitUsage {
    last_process: u32,
    threads: FxHashSet<(u32, u32)>,
    /// A writer only counts those that have ended, so that its memory does not grow with the run.
    ended_threads: u64,
    communicators: u64,
    name_bytes: u64,
}

impl LimitUsage {
    /// All that a reader will check of a record.
    pub fn admit_to_write(&mut self, record: &mut Content, encoded: &[u8]) -> Result<(), Limit> {
        RECORD_BYTES.check(encoded.len() as u64)?;
        admit_encoded(encoded)?;
        self.admit(record, encoded.len())?;
        if let Content::Interval(interval) = record {
            for ended in interval.threads.iter().filter(|it| it.ended_early_ns > 0) {
                self.ended_threads +=
                    u64::from(self.threads.remove(&(interval.process, ended.tid)));
            }
        }
        Ok(())
    }

    fn thread_count(&self) -> u64 {
        self.threads.len() as u64 + self.ended_threads
    }

    /// A record is held only to the limits that it adds to.
    pub fn admit(&mut self, record: &mut Content, encoded_bytes: usize) -> Result<(), Limit> {
        let process = record.process_mut().map_or(0, |it| *it);
        PROCESSES.check(process.into())?;
        self.last_process = self.last_process.max(process);
        let ranks = |rank: u32| RANKS.check(rank.into());
        let mut add_thread = |tid: u32| {
            self.threads.insert((process, tid));
            THREADS.check(self.thread_count())
        };
        match &*record {
            Content::Interval(it) => it.threads.iter().try_for_each(|it| add_thread(it.tid))?,
            Content::Calls(it) => add_thread(it.tid)?,
            Content::Timeline(it) => add_thread(it.tid)?,
            Content::Process(it) => ranks(it.world_rank())?,
            Content::Source(it) => NESTING.check(it.lines.len().max(it.loops.len()) as u64)?,
            Content::Communicator(it) => {
                ranks(it.size().max(it.remote_size()))?;
                self.communicators += 1;
                COMMUNICATORS.check(self.communicators)?;
            }
            Content::Membership(it) => it.world_rank.iter().copied().try_for_each(ranks)?,
            _ => {}
        }
        if is_kept(record) {
            self.name_bytes += BYTES_TO_KEEP_ONE + encoded_bytes as u64;
            NAME_BYTES.check(self.name_bytes)?;
        }
        Ok(())
    }

    /// A total that is nearly used up.
    pub fn near_limit(&self) -> Option<Limit> {
        let totals = [
            (PROCESSES, self.last_process.into()),
            (THREADS, self.thread_count()),
            (COMMUNICATORS, self.communicators),
            (NAME_BYTES, self.name_bytes),
        ];
        (totals.into_iter()).find_map(|(limit, found)| limit.is_near(found).then_some(limit))
    }
}

fn is_kept(record: &Content) -> bool {
    use Content as C;
    matches!(
        record,
        C::Header(_)
            | C::Process(_)
            | C::Thread(_)
            | C::Object(_)
            | C::File(_)
            | C::Location(_)
            | C::Source(_)
            | C::Frame(_)
            | C::Coverage(_)
            | C::Counter(_)
            | C::Warning(_)
            | C::Region(_)
            | C::Variable(_)
            | C::Clock(_)
    )
}
