//! The locations of one process's Python frames.

use kpx_common::events::Header;
use kpx_common::python::{Position, ScriptStack};
use rustc_hash::FxHashMap;

use super::writer::RecordWriter;
use crate::runtimes::python::{CodeObject, Python, ScriptFrames};

/// A program can compile code for ever.
const MOST_POSITIONS: usize = 200_000;

#[derive(Default)]
pub struct ScriptLocations {
    /// By position and, unless it is a call site's, its code's identity. `None` for what could not be read.
    locations: FxHashMap<(Position, Option<u32>), Option<u32>>,
    /// By address. A script may have ended by the time that its last calls are taken.
    code: FxHashMap<u64, CodeObject>,
    /// By thread: the latest stack and its time, until its sample comes.
    stacks: FxHashMap<u32, (u64, ScriptFrames<u32>)>,
}

impl ScriptLocations {
    pub fn location(
        &mut self,
        (python, pid): (&Python, i32),
        position: Position,
        identity: Option<u32>,
        out: &mut RecordWriter,
    ) -> Option<u32> {
        if let Some(&location) = self.locations.get(&(position, identity)) {
            return location;
        }
        if self.locations.len() >= MOST_POSITIONS {
            (self.locations, self.code) = Default::default();
        }
        // The address may have passed to another function, so without an identity the copy is only the fallback.
        if self
            .code
            .get(&position.code)
            .is_none_or(|it| Some(it.identity) != identity)
        {
            self.code.extend(
                python
                    .code(pid, position.code)
                    .map(|it| (position.code, it)),
            );
        }
        let code = (self.code.get(&position.code))
            .filter(|code| identity.is_none_or(|it| it == code.identity));
        let location = code.map(|it| {
            (out.locations).script_location(
                python.source_in(it, position),
                it.first_line(),
                &mut out.sink,
            )
        });
        self.locations.insert((position, identity), location);
        location
    }

    pub fn put_stack(
        &mut self,
        process: (&Python, i32),
        stack: &ScriptStack,
        out: &mut RecordWriter,
    ) {
        let frames = (process.0).frames(stack, |it| {
            self.location(process, it.position, Some(it.identity), out)
        });
        (self.stacks).extend(frames.map(|it| (stack.header.tid, (stack.header.time_ns, it))));
    }

    pub fn take_stack(&mut self, sample: &Header) -> Option<ScriptFrames<u32>> {
        let (time_ns, frames) = self.stacks.remove(&sample.tid)?;
        (time_ns == sample.time_ns).then_some(frames)
    }
}
