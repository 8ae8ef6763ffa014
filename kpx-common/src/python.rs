//! Finds where a thread is in its Python program. This runs inside the probes, because by the time
//! the collector hears of a call the interpreter has moved on.

use bytemuck::{Pod, Zeroable};

/// The most threads that are searched. CPython lists the newest first.
const MAX_THREADS: u32 = 64;

/// The path through one CPython process's memory, from its runtime to a thread's innermost frame.
/// All zeroes means that the process runs no known interpreter.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Interpreter {
    /// The address of the runtime's pointer to its interpreter.
    pub state: u64,
    /// The bits of the word at `frame_instruction` that belong to that field.
    pub instruction_mask: u64,
    /// In the interpreter: the first of its threads.
    pub first_thread: u32,
    /// In a thread: the next thread.
    pub thread_next: u32,
    /// In a thread: its `pthread_t`.
    pub thread_id: u32,
    /// In a thread: its innermost frame, or the record that points to it.
    pub thread_frame: u32,
    /// In that record: the frame. [`Self::DIRECT`] where there is no such record.
    pub record_frame: u32,
    /// In a frame: its code object.
    pub frame_code: u32,
    /// In a frame: the instruction that it executes.
    pub frame_instruction: u32,
    pub padding: u32,
}

/// A place in a Python program, valid in one process while the code object lives.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Position {
    pub code: u64,
    /// An index up to Python 3.10, an address since.
    pub instruction: u64,
}

impl Interpreter {
    pub const DIRECT: u32 = u32::MAX;

    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.state != 0
    }

    /// The innermost Python frame of the thread whose `pthread_t` is `thread_pointer`.
    #[inline(always)]
    pub fn position(
        &self,
        thread_pointer: u64,
        read: &impl Fn(u64) -> Option<u64>,
    ) -> Option<Position> {
        self.position_in(self.thread(thread_pointer, read)?, read)
    }

    /// The same, given the address of the interpreter's state of the thread.
    #[inline(always)]
    pub fn position_in(&self, thread: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<Position> {
        let mut frame = field(thread, self.thread_frame, read)?;
        if self.record_frame != Self::DIRECT {
            frame = field(frame, self.record_frame, read)?;
        }
        Some(Position {
            // From Python 3.14 on, the low bits of this pointer are tags.
            code: field(frame, self.frame_code, read)? & !7,
            instruction: field(frame, self.frame_instruction, read)? & self.instruction_mask,
        })
    }

    /// A thread releases the GIL before it calls MPI, so the runtime's "current" thread is not it.
    #[inline(always)]
    fn thread(&self, thread_pointer: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let mut thread = field(field(self.state, 0, read)?, self.first_thread, read)?;
        for _ in 0..MAX_THREADS {
            if field(thread, self.thread_id, read)? == thread_pointer {
                return Some(thread);
            }
            thread = field(thread, self.thread_next, read)?;
        }
        None
    }
}

#[inline(always)]
fn field(object: u64, offset: u32, read: &impl Fn(u64) -> Option<u64>) -> Option<u64> {
    if object == 0 {
        return None;
    }
    read(object.wrapping_add(u64::from(offset)))
}
