//! One thread's counters: a row for each call site and size class, and one for each peer.

use core::cell::Cell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, Release};

use kpx_common::recorder::{IN_SCRIPT, ROWS, Row, Site, Slot, row};

use crate::memory;

const PLACES: usize = 2 * ROWS;
/// From here on new rows have no site or peer, so that the totals stay exact.
const MOST_DETAILED: usize = ROWS - ROWS / 8;

#[inline(always)]
pub fn hash(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44) as usize
}

/// Only the thread itself writes to its counters, so this takes no lock on the bus.
#[inline(always)]
pub fn add(counter: &AtomicU64, more: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(more), Relaxed);
}

/// The bits of a row's kind for a size; an unknown one has no class.
#[inline(always)]
pub fn size_class(bytes: Option<u64>) -> u64 {
    u64::from(u64::BITS - bytes.unwrap_or(0).leading_zeros()) << row::SIZE_SHIFT
}

pub struct Rows {
    pub slot: &'static Slot,
    /// `row::PAUSED`, or 0.
    pub pause: Cell<u64>,
    /// Each has a row's number plus 1, or 0.
    places: [Cell<u16>; PLACES],
}

#[inline(always)]
fn has_key(row: &Row, site: Site, kind: u64) -> bool {
    row.site[0].load(Relaxed) == site[0]
        && row.kind.load(Relaxed) == kind
        && row.site[1].load(Relaxed) == site[1]
}

#[inline(always)]
fn first_place(site: Site, kind: u64) -> usize {
    hash(site[0] ^ site[1] << 7 ^ kind << 13) % PLACES
}

impl Rows {
    #[inline(always)]
    pub fn row(&self, site: Site, kind: u64) -> &'static Row {
        self.usual_row(site, kind)
            .unwrap_or_else(|| self.search(site[0], site[1], kind | self.pause.get()))
    }

    /// The same, if it exists and has the first place that it could.
    #[inline(always)]
    fn usual_row(&self, site: Site, kind: u64) -> Option<&'static Row> {
        let kind = kind | self.pause.get();
        let row = self
            .slot
            .rows
            .get(usize::from(self.places[first_place(site, kind)].get()).wrapping_sub(1));
        row.filter(|it| has_key(it, site, kind))
    }

    #[cold]
    fn search(&self, address: u64, instruction: u64, kind: u64) -> &'static Row {
        let (rows, site) = (&self.slot.rows, [address, instruction]);
        let mut place = first_place(site, kind);
        while let Some(row) = rows.get(usize::from(self.places[place].get()).wrapping_sub(1)) {
            if has_key(row, site, kind) {
                return row;
            }
            place = (place + 1) % PLACES;
        }
        let used = self.slot.rows_used.load(Relaxed) as usize;
        let nowhere = if kind & row::TRAFFIC == 0 {
            0
        } else {
            u64::MAX
        };
        if used >= MOST_DETAILED && site != [nowhere, 0] {
            return self.search(nowhere, 0, kind);
        }
        // The tracer never reads the last one.
        let Some(row) = rows[..ROWS - 1].get(used) else {
            return &rows[ROWS - 1];
        };
        row.site[0].store(address, Relaxed);
        row.site[1].store(instruction, Relaxed);
        row.kind.store(kind, Relaxed);
        self.places[place].set(used as u16 + 1);
        self.slot.rows_used.store(used as u32 + 1, Release);
        if address & IN_SCRIPT != 0 && kind & row::TRAFFIC == 0 {
            // The tracer has to read the code object before it is freed.
            memory::ring_bell();
        }
        row
    }
}
