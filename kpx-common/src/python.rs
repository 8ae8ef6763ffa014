//! Finds where a thread is in its Python program. This runs inside the probes, because by the time
//! the collector hears of a call the interpreter has moved on.

use bytemuck::{Pod, Zeroable};

use crate::events::Header;

/// The most threads that are searched. CPython lists the newest first.
const MAX_THREADS: u32 = 64;
pub const MOST_FRAMES: usize = 64;
/// From Python 3.14 on, these bits of a frame's pointer to its code are no part of the address.
const TAGS: u64 = 7;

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
    /// In a frame: its caller's, and the byte that says how it relates to C's stack.
    pub frame_previous: u32,
    pub frame_kind: u32,
    /// In a code object: its file's name and its first line.
    pub code_file: u32,
    pub code_first_line: u32,
    /// Non-zero if calls through a binding are a script's.
    pub makes_calls: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct ScriptFrame {
    pub position: Position,
    /// Tells its code object from a later one at the same address.
    pub identity: u32,
    pub kind: u32,
}

/// `detail` is the number of frames, of which the innermost is first. `subject` is 1 if there are no more.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScriptStack {
    pub header: Header,
    pub frames: [ScriptFrame; MOST_FRAMES],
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
        self.position_in(self.thread(|it| it == thread_pointer, read)?, read)
    }

    /// The same, given the address of the interpreter's state of the thread.
    #[inline(always)]
    pub fn position_in(&self, thread: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<Position> {
        self.position_of(self.innermost_frame_in(thread, read)?, read)
    }

    /// Of the first thread whose `pthread_t` passes the test.
    #[inline(always)]
    pub fn innermost_frame(
        &self,
        is_it: impl Fn(u64) -> bool,
        read: &impl Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        self.innermost_frame_in(self.thread(is_it, read)?, read)
    }

    #[inline(always)]
    fn innermost_frame_in(&self, thread: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let frame = field(thread, self.thread_frame, read)?;
        match self.record_frame {
            Self::DIRECT => Some(frame),
            offset => field(frame, offset, read),
        }
    }

    /// Fills in a stack's frames, their number and whether they are all.
    #[inline(always)]
    pub fn walk(
        &self,
        mut frame: u64,
        stack: &mut ScriptStack,
        read: &impl Fn(u64) -> Option<u64>,
    ) {
        let word = |frame: u64, offset: u32| read(frame.wrapping_add(offset.into())).unwrap_or(0);
        stack.header.detail = 0;
        for taken in &mut stack.frames {
            if frame == 0 {
                break;
            }
            taken.position.code = word(frame, self.frame_code) & !TAGS;
            taken.position.instruction =
                word(frame, self.frame_instruction) & self.instruction_mask;
            taken.identity = self.identity(taken.position.code, read);
            taken.kind = word(frame, self.frame_kind) as u32 & 0xff;
            frame = word(frame, self.frame_previous);
            stack.header.detail += 1;
        }
        stack.header.subject = (frame == 0).into();
    }

    #[inline(always)]
    pub fn identity(&self, code: u64, read: &impl Fn(u64) -> Option<u64>) -> u32 {
        let word = |offset| read(code.wrapping_add(u64::from(offset))).unwrap_or(0) as u32;
        word(self.code_file) ^ word(self.code_first_line).rotate_left(20)
    }

    #[inline(always)]
    pub fn position_of(&self, frame: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<Position> {
        Some(Position {
            code: field(frame, self.frame_code, read)? & !TAGS,
            instruction: field(frame, self.frame_instruction, read)? & self.instruction_mask,
        })
    }

    /// A thread releases the GIL before it calls MPI, so the runtime's "current" thread is not it.
    #[inline(always)]
    fn thread(
        &self,
        is_it: impl Fn(u64) -> bool,
        read: &impl Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        let mut thread = field(field(self.state, 0, read)?, self.first_thread, read)?;
        for _ in 0..MAX_THREADS {
            if is_it(field(thread, self.thread_id, read)?) {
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
