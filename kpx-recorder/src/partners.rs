//! The ranks that a call names through a topology or a group.

use core::cell::Cell;

use kpx_common::calls::Partner;
use kpx_common::capture::MAX_NEIGHBOURS;

/// Those of the call that is returning. It is empty if they are not known.
#[repr(C)]
pub struct Partners {
    count: Cell<usize>,
    list: [Cell<Partner>; 2 * MAX_NEIGHBOURS + 1],
}

impl Partners {
    pub fn set(&self, partners: impl Iterator<Item = Partner>) {
        let places = self.list.iter().zip(partners.chain([Partner::END]));
        self.count
            .set(places.map(|(place, it)| place.set(it)).count());
    }

    pub fn clear(&self) {
        self.count.set(0);
    }

    pub fn are_known(&self) -> bool {
        self.count.get() != 0
    }

    pub fn destinations(&self) -> impl Iterator<Item = Partner> {
        let all = self.list.iter().take(self.count.get()).map(Cell::get);
        all.filter(|it| it.is_source == 0 && it.rank >= 0)
    }

    pub fn words(&self) -> &[u32] {
        // SAFETY: a `Partner` is four words without padding, `count` is within the list, and the thread changes
        // none until its next call.
        unsafe { core::slice::from_raw_parts(self.list.as_ptr().cast(), 4 * self.count.get()) }
    }
}
