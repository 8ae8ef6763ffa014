//! A process's code: what it has loaded, and the locations of its call sites and stacks.

use std::cell::OnceCell;

use kpx_binary::address_space::AddressSpace;
use kpx_binary::perf_map::PerfMap;
use kpx_binary::unwind::StackSnapshot;
use kpx_common::events::{Enter, Header};
use kpx_common::python::{Position, ScriptStack};
use kpx_common::recorder::{IN_SCRIPT, Site};
use kpx_records::Frame;
use rustc_hash::FxHashMap;

use super::locations::{GeneratedCodeId, SymbolDetail};
use super::scripts::ScriptLocations;
use super::stack_walker::StackWalker;
use super::writer::RecordWriter;
use crate::runtimes::Runtimes;
use crate::runtimes::library::Role;
use crate::runtimes::python::MixedFrame;
use crate::runtimes::runtime::StackClass;

#[derive(Default)]
pub struct ProcessCode {
    pub pid: u32,
    pub space: AddressSpace,
    pub runtimes: Runtimes,
    /// The places and frames of the latest recorded stack, the outermost first. The next one
    /// mostly begins alike.
    last_stack: Vec<(MixedFrame<u32>, u32)>,
    was_complete: bool,
    /// Of the program's own calls of MPI, so that each takes one look-up.
    call_sites: FxHashMap<u64, u32>,
    generated: OnceCell<Option<GeneratedCodeId>>,
    scripts: ScriptLocations,
}

impl ProcessCode {
    pub fn new(pid: u32) -> Self {
        Self {
            pid,
            ..Self::default()
        }
    }

    /// For when code has left the address space.
    pub fn forget_addresses(&mut self) {
        self.last_stack.clear();
        self.call_sites.clear();
    }

    /// Whether the program itself calls MPI or OpenMP.
    pub fn names_runtime(&self) -> bool {
        (self.space.executable()).is_some_and(|it| Runtimes::is_named_by(&it.object))
    }

    pub fn location(&self, address: u64, detail: SymbolDetail, out: &mut RecordWriter) -> u32 {
        let loaded = self.space.locate(address);
        let announce = || {
            Some(
                out.locations
                    .add_generated(PerfMap::of(self.space.thread())?),
            )
        };
        if loaded.is_none()
            && self.space.is_code(address)
            && let Some(code) = *self.generated.get_or_init(announce)
        {
            return (out.locations).generated_location(code, address, &mut out.sink);
        }
        let code = loaded.map(|it| (&it.object, address.wrapping_sub(it.bias)));
        out.location(code, detail)
    }

    /// For a call through a binding.
    fn script_location(&mut self, position: Position, out: &mut RecordWriter) -> Option<u32> {
        (position.code != 0 && self.runtimes.mpi.python_binding.is_some()).then_some(())?;
        let python = self.runtimes.python.found.as_ref()?;
        (self.scripts).location((python, self.pid as i32), position, None, out)
    }

    pub fn take_script_stack(&mut self, stack: &ScriptStack, out: &mut RecordWriter) {
        if let Some(python) = &self.runtimes.python.found {
            self.scripts
                .put_stack((python, self.pid as i32), stack, out);
        }
    }

    /// Returns what `record_stack` is to be given for that thread.
    pub fn read_sleepers_script(&mut self, tid: u32, out: &mut RecordWriter) -> Header {
        let python = self.runtimes.python.found.as_ref();
        let stack = python.and_then(|it| it.stack_of(tid as i32));
        let mut stack = stack.unwrap_or_else(bytemuck::Zeroable::zeroed);
        stack.header.tid = tid;
        self.take_script_stack(&stack, out);
        stack.header
    }

    /// The location in the program that made a call; `None` if MPI made it for its own ends.
    /// `stack` is there if the caller is a binding.
    pub fn call_site(
        &mut self,
        enter: &Enter,
        stack: &[u8],
        walker: &mut StackWalker,
        out: &mut RecordWriter,
    ) -> Option<u32> {
        let caller = enter.return_address.wrapping_sub(1);
        if let Some(&location) = self.call_sites.get(&caller) {
            return Some(location);
        }
        match self.runtimes.mpi.role_at(&self.space, caller) {
            Role::Core | Role::Component => None,
            Role::Program => Some(self.new_call_site(caller, out)),
            Role::Binding => self.script_location(enter.python, out).or_else(|| {
                let outside = self.caller_of_binding(enter, stack, walker);
                Some(self.location(outside.unwrap_or(caller), SymbolDetail::Lines, out))
            }),
        }
    }

    /// The same for a call whose site the recorder has found.
    #[inline]
    pub fn recorded_site(
        &mut self,
        [address, instruction]: Site,
        out: &mut RecordWriter,
    ) -> Option<u32> {
        if address & IN_SCRIPT != 0 {
            let position = Position {
                code: address & !IN_SCRIPT,
                instruction,
            };
            return Some(
                self.script_location(position, out)
                    .unwrap_or_else(|| out.location(None, SymbolDetail::Lines)),
            );
        }
        let caller = address.wrapping_sub(1);
        self.call_sites.get(&caller).copied().or_else(|| {
            let is_programs = !matches!(
                self.runtimes.mpi.role_at(&self.space, caller),
                Role::Core | Role::Component
            );
            is_programs.then(|| self.new_call_site(caller, out))
        })
    }

    fn new_call_site(&mut self, caller: u64, out: &mut RecordWriter) -> u32 {
        let location = self.location(caller, SymbolDetail::Lines, out);
        // Code that is not known yet may be later.
        if self.space.is_code(caller) {
            self.call_sites.insert(caller, location);
        }
        location
    }

    fn caller_of_binding(
        &mut self,
        enter: &Enter,
        stack: &[u8],
        walker: &mut StackWalker,
    ) -> Option<u64> {
        let snapshot = StackSnapshot {
            ip: enter.return_address,
            sp: enter.stack_pointer + if cfg!(target_arch = "x86_64") { 8 } else { 0 },
            bp: enter.frame_pointer,
            stack,
            hijacked: None,
        };
        walker.unwind(&self.space, &snapshot);
        let mut frames = walker.frames.iter().copied();
        frames.find(|&frame| self.runtimes.mpi.role_at(&self.space, frame) != Role::Binding)
    }

    /// Records a stack, with a runtime's insides folded into one leaf, and returns its leaf. `taken` has its
    /// thread and its time.
    pub fn record_stack(
        &mut self,
        stack: &StackWalker,
        class: &StackClass,
        taken: &Header,
        out: &mut RecordWriter,
    ) -> u32 {
        let (inside, outside) = stack
            .frames
            .split_at(class.leaf.map_or(0, |leaf| leaf.folded));
        let script = self.scripts.take_stack(taken);
        let is_complete = stack.is_complete && script.as_ref().is_none_or(|it| it.is_complete);
        let is_through_binding = class.is_in_call()
            && (self.runtimes.mpi.python_binding.as_ref())
                .is_some_and(|code| inside.iter().any(|it| code.contains(it)));
        let script_site =
            (script.as_ref().filter(|_| is_through_binding)).and_then(|it| it.innermost().copied());
        let mut places = match self.runtimes.python.found.as_ref().zip(script) {
            Some((python, script)) => python.mix(outside, stack.is_complete, script),
            None => outside.iter().copied().map(MixedFrame::Native).collect(),
        };
        // That is the site which `call_site` gives, and one call must not have two.
        if let Some(site) = script_site
            .map(MixedFrame::Script)
            .filter(|it| places.first() != Some(it))
        {
            places.insert(0, site);
        }
        if std::mem::replace(&mut self.was_complete, is_complete) != is_complete {
            self.last_stack.clear();
        }
        let alike = places.iter().rev().zip(&self.last_stack);
        let shared = alike.take_while(|(now, last)| **now == last.0).count();
        self.last_stack.truncate(shared);

        let mut caller = self.last_stack.last().map_or(0, |it| it.1);
        let mut push = |frame: Frame, out: &mut RecordWriter| {
            caller = out.frame(Frame {
                caller,
                cut_short: caller == 0 && !is_complete,
                ..frame
            });
            caller
        };
        let at = |location| Frame {
            location,
            ..Frame::default()
        };
        for &place in places.iter().rev().skip(shared) {
            let location = match place {
                MixedFrame::Native(address) => self.location(address, SymbolDetail::Function, out),
                MixedFrame::Script(location) => location,
            };
            self.last_stack.push((place, push(at(location), out)));
        }
        if let Some(leaf) = class.leaf {
            push(leaf.frame, out);
        }
        caller
    }
}
