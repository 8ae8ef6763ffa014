//! Unwinds one stack at a time, into a buffer that all processes share.

use kpx_binary::address_space::AddressSpace;
use kpx_binary::callee::callee_name;
use kpx_binary::unwind::{StackSnapshot, Unwinder};
use kpx_common::events::Sample;

#[derive(Default)]
pub struct StackWalker {
    unwinder: Unwinder,
    /// Of the latest stack, the innermost first.
    pub frames: Vec<u64>,
    /// Whether they reach the thread's start.
    pub is_complete: bool,
}

impl StackWalker {
    pub fn unwind(&mut self, space: &AddressSpace, snapshot: &StackSnapshot) {
        self.is_complete = self.unwinder.unwind(space, snapshot, &mut self.frames);
    }

    pub fn unwind_sample(&mut self, space: &AddressSpace, sample: &Sample, stack: &[u8]) {
        let snapshot = StackSnapshot {
            ip: sample.instruction_pointer,
            sp: sample.stack_pointer,
            bp: sample.frame_pointer,
            stack,
            hijacked: (sample.return_slot != 0)
                .then_some((sample.return_slot, sample.return_address)),
        };
        self.unwind(space, &snapshot);
    }

    /// A function that ends by releasing a lock or closing a file jumps to the C library, and leaves no frame.
    /// The call in its caller still names it.
    pub fn restore_tail_caller(&mut self, space: &AddressSpace) -> Option<()> {
        let is_own = |&frame: &u64| space.locate(frame).is_some_and(|it| !it.object.is_system());
        let caller = self.frames.iter().position(is_own).filter(|&it| it > 0)?;
        let loaded = space.locate(self.frames[caller])?;
        let (image, return_address) = (
            &loaded.object.image,
            self.frames[caller].wrapping_sub(loaded.bias) + 1,
        );
        let callee = image.symbol(callee_name(image, return_address)?)?;
        self.frames
            .insert(caller, callee.address.wrapping_add(loaded.bias));
        Some(())
    }

    /// Reads the stack through /proc. Returns whether the thread stayed blocked meanwhile.
    pub fn unwind_sleeper(&mut self, space: &AddressSpace, pid: u32, tid: u32) -> bool {
        let outcome =
            (self.unwinder).unwind_sleeper(space, pid as i32, tid as i32, &mut self.frames);
        self.is_complete = outcome == Some(true);
        outcome.is_some()
    }
}
