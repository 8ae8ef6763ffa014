//! The requests whose calls count later: receives, whose size is known when they complete, and persistent ones.
//!
//! Any thread may complete a request, so the table is the process's. A handle keeps its entry for good,
//! as libraries reuse handles, and MPI's own rules let one thread at a time work on it.

use core::cell::Cell;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use kpx_common::calls::Volume;
use kpx_common::capture::MAX_NEIGHBOURS;
use kpx_common::recorder::Site;

use crate::rows::hash;

const ENTRIES: usize = 1 << 17;
const MOST_LISTS: usize = 1024;
const LONGEST_SEARCH: usize = 32;

/// A receive whose size is known only when it completes.
#[derive(Clone, Copy)]
pub struct Receive {
    pub site: Site,
    pub function: u16,
    pub buffer_bytes: Option<u64>,
    /// Its call sends too, and the site's histogram of sizes has that message.
    pub is_exchange: bool,
}

/// What each start of a request does.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub volume: Volume,
    pub sends: bool,
    pub receives: bool,
}

/// Its contents hold only for the waking that they name, of which the first is 1.
pub struct Entry {
    handle: AtomicU64,
    pending: Cell<(u32, Receive)>,
    persistent: Cell<(u32, Transfer, Destination)>,
    /// From 1, the place of the list that is its own for good.
    list: Cell<usize>,
}

/// Where a persistent request sends to.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Destination {
    Nobody,
    WorldRank(i32),
    /// So many of its list.
    Neighbours(usize),
}

/// World ranks, and the bytes for each.
struct Neighbours([Cell<(i32, u64)>; MAX_NEIGHBOURS]);

// SAFETY: it belongs to one entry.
unsafe impl Sync for Neighbours {}

// SAFETY: zeroes are valid in integers.
static LISTS: [Neighbours; MOST_LISTS] = unsafe { core::mem::zeroed() };
static LISTS_USED: AtomicUsize = AtomicUsize::new(0);

// SAFETY: the handle is atomic, and the cells belong to the one thread that has the request.
unsafe impl Sync for Entry {}

// SAFETY: zeroes are valid in integers, booleans, the options of integers, and as `Nobody`.
static TABLE: [Entry; ENTRIES] = unsafe { core::mem::zeroed() };

#[inline(always)]
fn search(handle: u64, may_add: bool) -> Option<&'static Entry> {
    // No handle is 0, which stands for one that is not known.
    (handle != 0).then_some(())?;
    for step in 0..LONGEST_SEARCH {
        let entry = &TABLE[(hash(handle) + step) % ENTRIES];
        match entry.handle.load(Relaxed) {
            known if known == handle => return Some(entry),
            0 if !may_add => return None,
            0 if entry
                .handle
                .compare_exchange(0, handle, Relaxed, Relaxed)
                .is_ok() =>
            {
                return Some(entry);
            }
            _ => {}
        }
    }
    None
}

#[inline(always)]
pub fn find(handle: u64) -> Option<&'static Entry> {
    search(handle, false)
}

/// `None` if the table is full.
#[inline(always)]
pub fn add(handle: u64) -> Option<&'static Entry> {
    search(handle, true)
}

impl Entry {
    #[inline(always)]
    pub fn post(&self, waking: u32, receive: Receive) {
        self.pending.set((waking, receive));
    }

    #[inline(always)]
    pub fn take_pending(&self, waking: u32) -> Option<Receive> {
        let (since, receive) = self.pending.get();
        (since == waking).then(|| {
            self.pending.set((0, receive));
            receive
        })
    }

    pub fn prepare(&self, waking: u32, transfer: Transfer, destination: Destination) {
        self.persistent.set((waking, transfer, destination));
    }

    /// Empty if there is none left.
    pub fn neighbours(&self) -> &'static [Cell<(i32, u64)>] {
        if self.list.get() == 0 {
            self.list.set(LISTS_USED.fetch_add(1, Relaxed) + 1);
        }
        LISTS.get(self.list.get() - 1).map_or(&[], |it| &it.0)
    }

    pub fn persistent(&self, waking: u32) -> Option<(Transfer, Destination)> {
        let (since, transfer, destination) = self.persistent.get();
        (since == waking).then_some((transfer, destination))
    }

    pub fn forget_persistent(&self) {
        let (_, transfer, destination) = self.persistent.get();
        self.prepare(0, transfer, destination);
    }
}
