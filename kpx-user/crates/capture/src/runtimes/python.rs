//! Reads a CPython process from outside, so that stacks and calls have their lines in the script.

mod layout;
mod lines;
mod runtime;
mod stacks;

use std::ops::Range;

use kpx_binary::address_space::{AddressSpace, LoadedObject, read_memory};
use kpx_binary::source::SourceFrame;
use kpx_common::python::{Interpreter, Position, ScriptStack};

use self::layout::Layout;
pub use self::runtime::PythonRuntime;
pub use self::stacks::{MixedFrame, ScriptFrames};

const RUNTIME: &str = "_PyRuntime";
const FIRST_BYTES: usize = 512;
const MAX_STRING_LENGTH: u64 = 4096;
const MAX_TABLE_BYTES: u64 = 4 << 20;

// Offsets that all supported versions share.
const OBJECT_TYPE: u32 = 8;
const OBJECT_LENGTH: u32 = 16;
const STRING_STATE: u32 = 32;
const BYTES_CONTENTS: u32 = 32;

#[derive(Clone)]
pub struct Python {
    minor_version: u8,
    layout: Layout,
    /// Of `_PyRuntime`, which holds the GIL and no other lock that a thread waits for.
    runtime: Range<u64>,
    code_type: u64,
    /// The function that runs bytecode.
    evaluator: Range<u64>,
    /// The interpreter's code, unless that shares its file with the program's.
    own_code: Range<u64>,
}

/// A copy of what names the places in a function.
pub struct CodeObject {
    pub identity: u32,
    function: String,
    file: String,
    /// Its first line, and its table of the others.
    lines: Option<(u32, Vec<u8>)>,
}

/// The interpreter in a process, if it is CPython 3.9 to 3.14 with a GIL.
pub fn find(pid: i32, space: &AddressSpace) -> Option<Python> {
    // An executable's copy of a library's variable is the one in use.
    let libraries = space
        .loaded()
        .iter()
        .filter(|it| it.object.name().starts_with("libpython"));
    let candidates = || space.executable().into_iter().chain(libraries.clone());
    let symbol = |name| candidates().find_map(|it| Some((it, range_of(it, name)?)));
    let (memory, (_, runtime)) = (ProcessMemory(pid), symbol(RUNTIME)?);
    let (loaded, evaluator) = symbol("_PyEval_EvalFrameDefault")?;
    let minor_version = minor_version(memory, loaded)?;
    Some(Python {
        minor_version,
        layout: Layout::of(minor_version, runtime.start, |address| {
            memory.word(address, 0)
        })?,
        runtime,
        code_type: symbol("PyCode_Type")?.1.start,
        own_code: match loaded.object.name().contains("python") {
            true => loaded.code.clone(),
            false => evaluator.clone(),
        },
        evaluator,
    })
}

fn range_of(loaded: &LoadedObject, symbol: &str) -> Option<Range<u64>> {
    let symbol = loaded.object.image.symbol(symbol)?;
    let start = symbol.address.wrapping_add(loaded.bias);
    Some(start..start.saturating_add(symbol.size))
}

fn minor_version(memory: ProcessMemory, loaded: &LoadedObject) -> Option<u8> {
    if let Some(version) = range_of(loaded, "Py_Version") {
        let [_, _, minor, major, ..] = memory.word(version.start, 0)?.to_le_bytes();
        return (major == 3).then_some(minor);
    }
    // Before 3.11 only the file's name tells.
    let (_, version) = loaded.object.name().split_once("python3.")?;
    version.split('.').next()?.parse().ok()
}

impl Python {
    pub fn interpreter(&self) -> Interpreter {
        self.layout.interpreter
    }

    /// One address for all the futexes of the GIL, if this is one of them.
    pub fn gil_at(&self, futex: u64) -> Option<u64> {
        self.runtime.contains(&futex).then_some(self.runtime.start)
    }

    pub fn source(&self, pid: i32, position: Position) -> Option<SourceFrame> {
        Some(self.source_in(&self.code(pid, position.code)?, position))
    }

    /// Reads the frames of a thread that stays in one call meanwhile.
    pub fn stack_of(&self, tid: i32) -> Option<ScriptStack> {
        const LARGEST_PTHREAD: u64 = 2048;
        // A thread's `pthread_t` cannot be asked for, but glibc keeps its robust list inside it.
        let (mut list, mut length) = (0u64, 0usize);
        // SAFETY: the kernel writes one word through each of the two pointers.
        unsafe {
            libc::syscall(
                libc::SYS_get_robust_list,
                tid,
                &raw mut list,
                &raw mut length,
            )
        };
        let pthreads = list.checked_sub(LARGEST_PTHREAD)?..=list;
        let (interpreter, read) = (self.interpreter(), |address| {
            ProcessMemory(tid).word(address, 0)
        });
        let mut stack: ScriptStack = bytemuck::Zeroable::zeroed();
        interpreter.walk(
            interpreter.innermost_frame(|it| pthreads.contains(&it), &read)?,
            &mut stack,
            &read,
        );
        Some(stack)
    }

    /// Reads the process's memory, so ask soon: `None` once the code object or the process is gone.
    pub fn code(&self, pid: i32, code: u64) -> Option<CodeObject> {
        let memory = ProcessMemory(pid);
        let code = memory
            .object(code)
            .filter(|it| it.word(OBJECT_TYPE) == Some(self.code_type))?;
        let part = |offset| memory.object(code.word(offset)?);
        let lines = |table: PythonObject| {
            let length = table
                .word(OBJECT_LENGTH)
                .filter(|&it| it <= MAX_TABLE_BYTES)?;
            Some((
                code.word(self.interpreter().code_first_line)? as u32,
                table.bytes(BYTES_CONTENTS, length)?,
            ))
        };
        Some(CodeObject {
            identity: self
                .interpreter()
                .identity(0, &|offset| code.word(offset as u32)),
            function: self.string(&part(self.layout.code.name)?)?,
            file: self.string(&part(self.interpreter().code_file)?)?,
            lines: part(self.layout.code.line_table).and_then(lines),
        })
    }

    pub fn source_in(&self, code: &CodeObject, position: Position) -> SourceFrame {
        SourceFrame {
            function: Some(code.function.clone()),
            file: Some(code.file.clone()),
            line: self.line(code, position),
        }
    }

    fn line(&self, object: &CodeObject, Position { code, instruction }: Position) -> Option<u32> {
        let index = match self.layout.code.bytecode {
            Some(offset) => instruction.checked_sub(code)?.checked_sub(offset.into())? / 2,
            None if self.minor_version == 9 => instruction / 2,
            None => instruction,
        };
        let (first_line, table) = object.lines.as_ref()?;
        let offset = lines::line_offset(self.minor_version, table, index)?;
        (i64::from(*first_line) + offset).try_into().ok()
    }

    fn string(&self, string: &PythonObject) -> Option<String> {
        let length = string
            .word(OBJECT_LENGTH)
            .filter(|&it| it <= MAX_STRING_LENGTH)?;
        let state = string.word(STRING_STATE)?;
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        if !is_compact || !matches!(width, 1 | 2 | 4) {
            return None;
        }
        let (ascii, other) = self.layout.characters;
        let bytes = string.bytes(if is_ascii { ascii } else { other }, length * width)?;
        let characters = bytes.chunks(width as usize).map(|unit| {
            let point = unit
                .iter()
                .rev()
                .fold(0, |high, &low| high << 8 | u32::from(low));
            char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
        });
        Some(characters.collect())
    }
}

impl CodeObject {
    pub fn first_line(&self) -> u32 {
        self.lines.as_ref().map_or(0, |it| it.0)
    }
}

#[derive(Clone, Copy)]
struct ProcessMemory(i32);

/// A copy of an object's start, which is all of most. Each read of another process takes microseconds.
struct PythonObject {
    memory: ProcessMemory,
    address: u64,
    start: Vec<u8>,
}

impl PythonObject {
    fn word(&self, offset: u32) -> Option<u64> {
        Some(u64::from_le_bytes(
            *self.start.get(offset as usize..)?.first_chunk()?,
        ))
    }

    fn bytes(&self, offset: u32, length: u64) -> Option<Vec<u8>> {
        let copied = self
            .start
            .get(offset as usize..)
            .and_then(|it| it.get(..length as usize));
        copied
            .map(<[u8]>::to_vec)
            .or_else(|| self.memory.bytes(self.address, offset, length))
    }
}

impl ProcessMemory {
    fn object(self, address: u64) -> Option<PythonObject> {
        let mut start = vec![0; FIRST_BYTES];
        let length = read_memory(self.0, address, &mut start);
        start.truncate(length);
        (length > 0).then_some(PythonObject {
            memory: self,
            address,
            start,
        })
    }

    fn bytes(self, object: u64, offset: u32, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        let read = read_memory(self.0, object.checked_add(offset.into())?, &mut bytes);
        (read == bytes.len()).then_some(bytes)
    }

    fn word(self, object: u64, offset: u32) -> Option<u64> {
        Some(u64::from_le_bytes(
            self.bytes(object, offset, 8)?.try_into().ok()?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use kpx_binary::fixture::RunningProgram;

    use super::*;

    /// Each thread greets and blocks on one line, so the line is right whenever the test looks.
    fn script() -> String {
        let gap = "\n".repeat(300);
        format!(
            "import os, threading\n\
             \n\
             def wärter():\n  \
               for _ in range(2):\n    \
                 pass{gap}  \
               held = threading.Lock(); held.acquire(); early.release(); held.acquire()\n\
             early = threading.Lock(); early.acquire()\n\
             other = threading.Thread(target=wärter); other.start(); early.acquire()\n\
             os.write(1, b'%d %d\\n' % (threading.get_ident(), other.ident)); os.read(0, 1)\n"
        )
    }

    /// `KPX_TEST_PYTHONS` may list further interpreters, separated by spaces.
    #[test]
    fn finds_the_line_of_each_thread() {
        let further = std::env::var("KPX_TEST_PYTHONS").unwrap_or_default();
        for program in further.split_whitespace().chain(["/usr/bin/python3"]) {
            let running =
                RunningProgram::start(Command::new(program).args(["-Xutf8", "-c", &script()]));
            let python = find(running.pid, &running.space()).expect(program);
            let read = |address| ProcessMemory(running.pid).word(address, 0);
            let places: Vec<_> = (running.greeting.split_whitespace())
                .map(|thread| {
                    let position = python
                        .interpreter()
                        .position(thread.parse().unwrap(), &read);
                    let frame = python.source(running.pid, position.unwrap()).unwrap();
                    assert_eq!(frame.file.unwrap(), "<string>");
                    format!("{}:{}", frame.function.unwrap(), frame.line.unwrap())
                })
                .collect();
            assert_eq!(places, ["<module>:308", "wärter:305"], "{program}");

            assert_eq!(python.interpreter().position(1, &read), None);
            let not_code = Position {
                code: python.interpreter().state,
                instruction: 0,
            };
            assert_eq!(python.source(running.pid, not_code), None);
        }
    }

    #[test]
    fn other_programs_have_no_interpreter() {
        let running = RunningProgram::start(Command::new("sh").args(["-c", "echo; read line"]));
        assert!(find(running.pid, &running.space()).is_none());
    }
}
