//! Where each version of CPython keeps what leads to a source line, in its 64-bit builds.
//!
//! Up to 3.12 the offsets are those of its headers. Later versions publish theirs at the start of
//! `_PyRuntime`, in a table whose own layout is fixed for a minor version.

use kpx_common::python::Interpreter;

#[derive(Clone, Copy)]
pub struct Layout {
    pub interpreter: Interpreter,
    pub code: CodeLayout,
    /// Where the characters start in a compact string that is ASCII, and in one that is not.
    pub characters: (u32, u32),
    pub entries: Entries,
}

/// How a stack shows which of its frames each call of the interpreter's C function runs.
#[derive(Clone, Copy)]
pub enum Entries {
    /// It runs one.
    Each,
    /// Its first has a kind other than 0.
    Flagged,
    /// They follow a frame without code, of this kind or a higher one.
    AfterShim(u32),
}

/// Offsets in a code object.
#[derive(Clone, Copy)]
pub struct CodeLayout {
    pub name: u32,
    pub line_table: u32,
    /// `None` where a frame holds an index, not an address.
    pub bytecode: Option<u32>,
}

impl Layout {
    /// `runtime` is the address of `_PyRuntime`.
    pub fn of(minor_version: u8, runtime: u64, read: impl Fn(u64) -> Option<u64>) -> Option<Self> {
        let mut layout = match minor_version {
            9 => PYTHON_3_9,
            10 => PYTHON_3_10,
            11 => PYTHON_3_11,
            12 => PYTHON_3_12,
            _ => published(minor_version, |offset| read(runtime.checked_add(offset)?))?,
        };
        layout.interpreter.state = runtime.checked_add(layout.interpreter.state)?;
        Some(layout)
    }
}

const PYTHON_3_9: Layout = Layout {
    interpreter: Interpreter {
        state: 40,
        instruction_mask: u32::MAX as u64,
        first_thread: 8,
        thread_next: 8,
        thread_id: 176,
        thread_frame: 24,
        record_frame: Interpreter::DIRECT,
        frame_code: 32,
        frame_instruction: 104,
        frame_previous: 24,
        frame_kind: 0,
        code_file: 104,
        code_first_line: 40,
        makes_calls: 0,
    },
    code: CodeLayout {
        name: 112,
        line_table: 120,
        bytecode: None,
    },
    characters: (48, 72),
    entries: Entries::Each,
};

const PYTHON_3_10: Layout = Layout {
    interpreter: Interpreter {
        frame_instruction: 96,
        ..PYTHON_3_9.interpreter
    },
    ..PYTHON_3_9
};

const PYTHON_3_11: Layout = Layout {
    interpreter: Interpreter {
        state: 48,
        instruction_mask: u64::MAX,
        first_thread: 16,
        thread_id: 152,
        thread_frame: 56,
        record_frame: 8,
        frame_instruction: 56,
        frame_previous: 48,
        frame_kind: 68,
        code_file: 112,
        code_first_line: 72,
        ..PYTHON_3_9.interpreter
    },
    code: CodeLayout {
        name: 128,
        line_table: 136,
        bytecode: Some(184),
    },
    entries: Entries::Flagged,
    ..PYTHON_3_9
};

const PYTHON_3_12: Layout = Layout {
    interpreter: Interpreter {
        first_thread: 72,
        thread_id: 136,
        record_frame: 0,
        frame_code: 0,
        frame_previous: 8,
        frame_kind: 70,
        code_first_line: 68,
        ..PYTHON_3_11.interpreter
    },
    code: CodeLayout {
        bytecode: Some(192),
        ..PYTHON_3_11.code
    },
    characters: (40, 56),
    entries: Entries::AfterShim(3),
};

fn published(minor_version: u8, read: impl Fn(u64) -> Option<u64>) -> Option<Layout> {
    // Where the table's parts for threads, frames and code objects have their first useful entry.
    let (thread, frame, code) = match minor_version {
        13 => (168, 240, 280),
        14 => (192, 264, 320),
        _ => return None,
    };
    let is_free_threaded = read(16)? != 0;
    if read(0)?.to_le_bytes() != *b"xdebugpy" || is_free_threaded {
        return None;
    }
    let entry = |offset| u32::try_from(read(offset)?).ok();
    Some(Layout {
        interpreter: Interpreter {
            // The list of interpreters is followed by the main one.
            state: u64::from(entry(40)?) + 8,
            first_thread: entry(72)?,
            thread_next: entry(thread)?,
            thread_frame: entry(thread + 16)?,
            thread_id: entry(thread + 24)?,
            record_frame: Interpreter::DIRECT,
            frame_code: entry(frame)?,
            frame_instruction: entry(frame + 8)?,
            frame_previous: entry(frame - 8)?,
            frame_kind: entry(frame + 24)?,
            code_file: entry(code)?,
            code_first_line: entry(code + 32)?,
            ..PYTHON_3_12.interpreter
        },
        code: CodeLayout {
            name: entry(code + 16)?,
            line_table: entry(code + 24)?,
            bytecode: Some(entry(code + 64)?),
        },
        ..PYTHON_3_12
    })
}
