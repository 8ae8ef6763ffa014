//! One call's arguments and results, by their meaning.

use kpx_common::calls::{Argument, Pattern};
use kpx_common::handles::WINDOW;
use kpx_common::recorder::Settings;
use kpx_common::recorder::table::{Signature, traits};
use kpx_common::status::Status;

use crate::stubs::{Frame, TABLE};

/// `MPI_STATUS_IGNORE` and its kin are small integers in every ABI.
const LOWEST_POINTER: u64 = 4096;

/// It follows only the pointers that MPI itself follows in the call.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub frame: &'a Frame,
    pub settings: &'a Settings,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn signature(self) -> &'static Signature {
        &TABLE.signatures[self.frame.function()]
    }

    #[inline(always)]
    pub fn is(self, one_of_traits: u8) -> bool {
        self.signature().traits & one_of_traits != 0
    }

    #[inline(always)]
    pub fn raw(self, argument: Argument) -> Option<u64> {
        self.frame
            .arguments
            .get(usize::from(self.signature().positions[argument as usize]))
            .copied()
    }

    #[inline(always)]
    pub fn has(self, argument: Argument) -> bool {
        self.raw(argument).is_some()
    }

    #[inline(always)]
    pub fn int(self, argument: Argument) -> Option<i32> {
        self.raw(argument).map(|it| it as i32)
    }

    /// `None` too if the ABI is not known.
    #[inline(always)]
    pub fn handle(self, argument: Argument) -> Option<u64> {
        Some(self.raw(argument)? & self.settings.handle_mask).filter(|&it| it != 0)
    }

    #[inline(always)]
    pub fn is_among_neighbours(self) -> bool {
        Pattern::is_among_neighbours(self.signature().pattern)
    }

    /// Or its window.
    #[inline(always)]
    pub fn communicator(self) -> Option<u64> {
        (self.handle(Argument::Comm)).or_else(|| Some(self.handle(Argument::Window)? | WINDOW))
    }

    #[inline(always)]
    pub fn names_nobody(self, peer: Argument) -> bool {
        self.int(peer) == Some(self.settings.proc_null)
    }

    /// The array that an argument points to, as 32-bit words.
    #[inline(always)]
    pub fn words(self, argument: Argument, first: usize, count: usize) -> Option<&'a [u32]> {
        let address = self.raw(argument).filter(|&it| it >= LOWEST_POINTER)?;
        // SAFETY: MPI reads or writes the same words during the call, and the program may not meanwhile.
        // MPI needs them aligned too.
        Some(unsafe { core::slice::from_raw_parts((address as *const u32).add(first), count) })
    }

    /// An element of an array of 32 or 64 bits each.
    #[inline(always)]
    fn element(self, argument: Argument, place: usize, is_wide: bool) -> Option<u64> {
        match *self.words(
            argument,
            place << u8::from(is_wide),
            1 + usize::from(is_wide),
        )? {
            [only] => Some(only.into()),
            [low, high] => Some(u64::from(high) << 32 | u64::from(low)),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn int_at(self, argument: Argument, place: usize) -> Option<i32> {
        self.element(argument, place, false).map(|it| it as i32)
    }

    #[inline(always)]
    pub fn count_at(self, argument: Argument, place: usize) -> Option<u64> {
        self.element(argument, place, self.is(traits::LARGE_COUNTS))
    }

    /// In 32-bit words; 0 if the ABI is not known.
    #[inline(always)]
    pub fn handle_width(self) -> usize {
        (self.settings.handle_mask & 1) as usize + (self.settings.handle_mask >> 63) as usize
    }

    #[inline(always)]
    pub fn handle_at(self, argument: Argument, place: usize) -> Option<u64> {
        (self.handle_width() != 0).then_some(())?;
        self.element(argument, place, self.handle_width() == 2)
    }

    /// How many requests it is given.
    #[inline(always)]
    pub fn length(self) -> usize {
        self.int(Argument::Length).unwrap_or(1).max(0) as usize
    }

    /// The argument with the handles that it may overwrite, and how many there are.
    #[inline(always)]
    pub fn kept_handles(self) -> Option<(Argument, usize)> {
        self.is(traits::USES_UP_HANDLES)
            .then(|| match self.has(Argument::HandleIn) {
                true => (Argument::HandleIn, 1),
                false => (Argument::Requests, self.length()),
            })
    }

    /// Whether it is a test or a probe that has found nothing.
    #[inline(always)]
    pub fn has_found_nothing(self) -> bool {
        self.int_at(Argument::Flag, 0) == Some(0)
    }

    /// The call's one status, or an element of its array of them.
    #[inline(always)]
    pub fn status(self, place: usize) -> Option<Status> {
        let width = self.settings.status_bytes as usize / 4;
        let words = (self.words(Argument::Status, 0, width))
            .or_else(|| self.words(Argument::Statuses, place * width, width));
        self.settings.status.read(words?)
    }
}
