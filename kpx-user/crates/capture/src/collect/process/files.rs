//! Says which file a process's system call or page fault is on, and how it uses that.

use std::ops::Range;

use kpx_binary::address_space::AddressSpace;
use kpx_binary::instruction::addresses_used;
use kpx_common::events::{Sample, SystemCall};
use kpx_common::files::{self, FileName, NAME_SLOTS, SYNCHRONOUS, subject};
use kpx_records::{FileAccess, FileCall, Interval};
use rustc_hash::FxHashMap;

use crate::collect::event::{monotonic_ns, sampled_registers};
use crate::collect::file_table::path_of;
use crate::collect::writer::RecordWriter;
use crate::job::file_calls;

/// The mappings are read again after this long, and twice as long each time that they had no file for a fault.
const SHORTEST_READING_GAP_NS: u64 = 500_000_000;
const LONGEST_READING_GAP_NS: u64 = 64_000_000_000;
/// Their pages are memory, and not a file's.
const IN_MEMORY: [&str; 4] = ["/dev/", "/memfd:", "/SYSV", "/anon_hugepage"];

#[derive(Default)]
pub struct FileTracker {
    /// Whether its calls are counted now, and whether they were not at some time in this interval.
    is_probed: bool,
    has_missed_calls: bool,
    /// Keys and their files' ids, in the slots in which the probes have them.
    named: FxHashMap<u64, (u64, u32)>,
    mapped: Vec<(Range<u64>, String)>,
    read_ns: u64,
    reading_gap_ns: u64,
}

fn size_bits(bytes: u64) -> u32 {
    u64::BITS - bytes.leading_zeros()
}

impl FileTracker {
    pub fn set_probed(&mut self, is_probed: bool) {
        self.is_probed = is_probed;
        self.has_missed_calls |= !is_probed;
    }

    /// For the trace's start.
    pub fn forget_misses(&mut self) {
        self.has_missed_calls = !self.is_probed;
    }

    pub fn end_interval(&mut self, interval: &mut Interval) {
        interval.missed_file_calls = std::mem::replace(&mut self.has_missed_calls, !self.is_probed);
    }

    pub fn take_name(&mut self, name: &FileName, out: &mut RecordWriter) {
        let id = out.files.id(&path_of(name), &mut out.sink);
        self.named.insert(name.file % NAME_SLOTS, (name.file, id));
    }

    fn access(&self, number: i32, key: u64, mode: u32) -> Option<FileAccess> {
        let (call, place) = file_calls::of(number)?;
        let not_stored = (subject::DESCRIPTOR..=subject::MAPPING).contains(&place)
            && !file_calls::is_stored(mode);
        let named = self.named.get(&(key % NAME_SLOTS)).filter(|it| it.0 == key);
        (!not_stored || place == subject::TRANSFER).then(|| FileAccess {
            file: named.map_or(0, |it| it.1),
            call: match call {
                FileCall::Write if mode & SYNCHRONOUS != 0 => FileCall::SynchronousWrite,
                other => other,
            }
            .into(),
            not_stored,
            ..FileAccess::default()
        })
    }

    /// For a call that has returned, with the bytes that it has moved or mapped.
    pub fn counted(&self, event: &files::FileCall) -> Option<(FileAccess, u64)> {
        let access = self.access(event.header.subject.into(), event.file, event.mode as u32)?;
        let bytes = match access.call() {
            FileCall::Read | FileCall::Write | FileCall::SynchronousWrite | FileCall::Map => {
                event.amount.max(0) as u64
            }
            _ => 0,
        };
        let size_bits = size_bits(bytes);
        Some((
            FileAccess {
                size_bits,
                ..access
            },
            bytes,
        ))
    }

    /// For the call in which a thread was sampled, or waits.
    pub fn under_way(&self, call: &SystemCall) -> Option<FileAccess> {
        Some(FileAccess {
            size_bits: size_bits(call.arguments[2]) * u32::from(file_calls::has_size(call.number)),
            unprobed: !self.is_probed,
            ..self.access(call.number, call.file, call.mode)?
        })
    }

    /// For a thread that is in the kernel without a system call.
    pub fn fault(
        &mut self,
        sample: &Sample,
        space: &AddressSpace,
        out: &mut RecordWriter,
    ) -> FileAccess {
        let now_ns = monotonic_ns();
        let is_due = now_ns >= self.read_ns + self.reading_gap_ns;
        if is_due && let Some(mapped) = mapped_files(space) {
            self.mapped = mapped;
        }
        let code = space
            .locate(sample.instruction_pointer)
            .filter(|_| !self.mapped.is_empty());
        let addresses = code.map(|it| {
            let own = sample.instruction_pointer.wrapping_sub(it.bias);
            addresses_used(&it.object.image, own, &sampled_registers(sample))
        });
        let mut addresses = addresses.into_iter().flatten();
        let mapping =
            addresses.find_map(|address| self.mapped.iter().find(|it| it.0.contains(&address)));
        if mapping.is_some() {
            self.reading_gap_ns = SHORTEST_READING_GAP_NS;
        } else if is_due {
            self.reading_gap_ns =
                (2 * self.reading_gap_ns).clamp(SHORTEST_READING_GAP_NS, LONGEST_READING_GAP_NS);
        }
        if is_due {
            self.read_ns = now_ns;
        }
        FileAccess {
            file: mapping.map_or(0, |it| out.files.id(&it.1, &mut out.sink)),
            call: FileCall::Fault.into(),
            not_stored: mapping.is_none(),
            ..FileAccess::default()
        }
    }
}

/// Without the program's own code and its variables. `None` once the process has ended.
fn mapped_files(space: &AddressSpace) -> Option<Vec<(Range<u64>, String)>> {
    let text = std::fs::read(format!("/proc/{}/maps", space.thread()))
        .ok()
        .filter(|it| !it.is_empty())?;
    let is_code = |start: u64| {
        (space.loaded().iter()).any(|it| it.object.image.spans(start.wrapping_sub(it.bias)))
    };
    let mapping = |line: &str| {
        let path = &line[line.find('/')?..];
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        let is_data = !IN_MEMORY.iter().any(|it| path.starts_with(it)) && !is_code(range.start);
        is_data.then(|| (range, path.trim_end_matches(" (deleted)").to_owned()))
    };
    Some(
        String::from_utf8_lossy(&text)
            .lines()
            .filter_map(mapping)
            .collect(),
    )
}
