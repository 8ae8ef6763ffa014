//! Puts a thread's Python frames in the place of the interpreter's own.
//!
//! ```text
//! native   _start  Py_Main  eval        call  minimize  call  eval   call  dgemm
//! Python                    main solve                        cost
//! mixed    _start           main solve        minimize        cost         dgemm
//! ```

use kpx_common::python::{ScriptFrame, ScriptStack};

use super::Python;
use super::layout::Entries;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MixedFrame<T> {
    Native(u64),
    Script(T),
}

/// Innermost first, in runs of those that one call of the interpreter's C function executes.
pub struct ScriptFrames<T> {
    runs: Vec<Vec<T>>,
    pub is_complete: bool,
}

impl<T> ScriptFrames<T> {
    pub fn innermost(&self) -> Option<&T> {
        self.runs.iter().flatten().next()
    }
}

impl Python {
    /// Leaves out the frames that `name` cannot read. `None` if that is all.
    pub fn frames<T>(
        &self,
        stack: &ScriptStack,
        mut name: impl FnMut(&ScriptFrame) -> Option<T>,
    ) -> Option<ScriptFrames<T>> {
        let (mut runs, mut run) = (Vec::new(), Vec::new());
        for frame in stack.frames.iter().take(stack.header.detail as usize) {
            let (has_code, ends_run) = match self.layout.entries {
                Entries::Each => (true, true),
                Entries::Flagged => (true, frame.kind != 0),
                Entries::AfterShim(kind) => (frame.kind < kind, frame.kind >= kind),
            };
            run.extend(has_code.then(|| name(frame)).flatten());
            runs.extend(ends_run.then(|| std::mem::take(&mut run)));
        }
        runs.extend(Some(run).filter(|it| !it.is_empty()));
        let is_complete = stack.header.subject != 0;
        Some(ScriptFrames { runs, is_complete }).filter(|it| it.innermost().is_some())
    }

    /// Both stacks, and the result, have the innermost frame first. `is_complete` is about the native one.
    pub fn mix<T>(
        &self,
        native: &[u64],
        is_complete: bool,
        script: ScriptFrames<T>,
    ) -> Vec<MixedFrame<T>> {
        // A compiler moves the function's rare parts out of its symbol, and so may hide the innermost call.
        let calls = native
            .iter()
            .filter(|it| self.evaluator.contains(it))
            .count();
        let mut hidden = match is_complete && script.is_complete {
            true => script.runs.len().saturating_sub(calls),
            false => 0,
        };
        let (mut runs, mut mixed) = (script.runs.into_iter(), Vec::new());
        for &address in native {
            if !self.own_code.contains(&address) {
                mixed.push(MixedFrame::Native(address));
                continue;
            }
            let here = std::mem::take(&mut hidden) + usize::from(self.evaluator.contains(&address));
            mixed.extend(runs.by_ref().take(here).flatten().map(MixedFrame::Script));
        }
        mixed.extend(runs.flatten().map(MixedFrame::Script));
        mixed
    }
}
