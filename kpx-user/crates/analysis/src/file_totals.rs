//! Adds up one thread's use of files.

use std::collections::BTreeMap;

use kpx_records::{FileCall, FileUse};

/// Past this many rows, further files go unnamed.
const MOST_ROWS: usize = 1 << 16;

/// As the record, but with an order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileAccess {
    pub file: u32,
    pub call: FileCall,
    pub size_bits: u8,
    pub not_stored: bool,
    pub unprobed: bool,
}

impl From<kpx_records::FileAccess> for FileAccess {
    fn from(it: kpx_records::FileAccess) -> Self {
        Self {
            file: it.file,
            call: it.call(),
            size_bits: it.size_bits.min(u64::BITS - 1) as u8,
            not_stored: it.not_stored,
            unprobed: it.unprobed,
        }
    }
}

impl FileAccess {
    /// 0 for a read, and 1 for a write.
    pub fn direction(self) -> Option<usize> {
        match self.call {
            FileCall::Read => Some(0),
            FileCall::Write | FileCall::SynchronousWrite => Some(1),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct FileAmounts {
    pub calls: f64,
    pub bytes: f64,
    pub samples: f64,
}

/// By access and stack.
#[derive(Clone, Default)]
pub struct FileTotals(pub BTreeMap<(FileAccess, u32), FileAmounts>);

impl FileTotals {
    pub fn add_record(&mut self, used: &FileUse) {
        let amounts = FileAmounts {
            calls: used.calls as f64,
            bytes: used.bytes as f64,
            samples: used.samples.into(),
        };
        self.add_row(
            (used.access.unwrap_or_default().into(), used.frame),
            amounts,
            1.0,
        );
    }

    pub fn add(&mut self, other: &Self, weight: f64) {
        (other.0.iter()).for_each(|(&key, &amounts)| self.add_row(key, amounts, weight));
    }

    fn add_row(&mut self, mut key: (FileAccess, u32), more: FileAmounts, weight: f64) {
        if self.0.len() >= MOST_ROWS && !self.0.contains_key(&key) {
            key.0.file = 0;
        }
        let total = self.0.entry(key).or_default();
        total.calls += weight * more.calls;
        total.bytes += weight * more.bytes;
        total.samples += weight * more.samples;
    }
}
