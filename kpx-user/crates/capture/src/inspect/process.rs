//! One rank's process: which MPI call a stack is in, and which of its frames are the program's.

use std::sync::Arc;

use anyhow::Result;

use kpx_binary::address_space::{AddressSpace, LoadedObject, read_memory};
use kpx_binary::callee::{callee_name, in_plt};
use kpx_binary::objects::{Object, ObjectId, ObjectRegistry};
use kpx_binary::source::SourceFrame;
use kpx_binary::symbols::Symbolizer;
use kpx_records::calls::{Call, CallId, stem};
use kpx_records::site::{Neighbour, Relation, Site, address_name};
use rustc_hash::{FxHashMap, FxHashSet};

use super::stacks::ThreadStack;
use crate::job::identity::RankIdentity;
use crate::runtimes::library::{Library, Role, role};
use crate::runtimes::loaded_library::LoadedLibrary;
use crate::runtimes::python::{self, MixedFrame, Python, ScriptFrames};

const MOST_FRAMES: usize = 128;

/// What is learnt of each file once, however many ranks map it.
#[derive(Default)]
pub struct ObjectRoles {
    objects: ObjectRegistry,
    by_object: FxHashMap<ObjectId, MpiRole>,
}

#[derive(Clone)]
enum MpiRole {
    Mpi(Arc<Library>),
    CallsMpi,
    Other,
}

impl MpiRole {
    fn of(object: &Arc<Object>) -> Self {
        let imports_mpi = || {
            object
                .image
                .symbols()
                .any(|(name, defined)| defined.is_none() && stem(name).is_some())
        };
        match role(object) {
            Role::Core => Self::Mpi(Arc::new(Library::read(object.clone()))),
            Role::Program if imports_mpi() || object.image.symbol("Py_Initialize").is_some() => {
                Self::CallsMpi
            }
            _ => Self::Other,
        }
    }
}

pub struct RankProcess {
    pub pid: i32,
    pub space: AddressSpace,
    pub mpi: Option<LoadedLibrary>,
    pub python: Option<Python>,
    /// The executable, and the libraries from which it calls MPI.
    program: FxHashSet<ObjectId>,
}

/// The outermost MPI call on a stack.
#[derive(Clone, Copy)]
pub struct MpiFrame {
    pub call: &'static Call,
    /// Its C function's address in the process.
    pub function: u64,
    /// The outermost frame that belongs to it.
    pub index: usize,
}

impl RankProcess {
    pub fn read(pid: i32, roles: &mut ObjectRoles) -> Result<Self> {
        let space = AddressSpace::read(pid, &mut roles.objects)?;
        let mut program: FxHashSet<_> = space
            .executable()
            .map(|it| it.object.id)
            .into_iter()
            .collect();
        let mut cores = Vec::new();
        for LoadedObject { object, bias, .. } in space.loaded() {
            match roles
                .by_object
                .entry(object.id)
                .or_insert_with(|| MpiRole::of(object))
            {
                MpiRole::Mpi(library) => cores.push((library.clone(), *bias)),
                MpiRole::CallsMpi => program.extend([object.id]),
                MpiRole::Other => {}
            }
        }
        Ok(Self {
            pid,
            mpi: LoadedLibrary::choose(cores.into_iter(), &space),
            python: python::find(pid, &space),
            space,
            program,
        })
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let mut word = [0; 8];
        (read_memory(self.pid, address, &mut word) == word.len()).then(|| u64::from_le_bytes(word))
    }

    /// What MPI itself says or, before `MPI_Init` and in an unknown library, what the launcher said.
    pub fn world_rank(&self) -> u32 {
        let ask = |mpi: &LoadedLibrary| {
            let shape = mpi
                .layout()
                .shape(mpi.predefined.comm_world?, &|address| self.word(address));
            u32::try_from(shape.rank).ok()
        };
        let told = || RankIdentity::of(self.pid as u32).world_rank;
        self.mpi.as_ref().and_then(ask).or_else(told).unwrap_or(0)
    }

    /// Whether MPI may be called from more than one thread.
    pub fn allows_threads(&self) -> bool {
        let ask = |mpi: &LoadedLibrary| mpi.running(&|address| self.word(address)).allows_threads();
        self.mpi.as_ref().and_then(ask).unwrap_or(true)
    }

    pub fn is_program(&self, address: u64) -> bool {
        self.space
            .locate(address)
            .is_some_and(|LoadedObject { object, bias, .. }| {
                self.program.contains(&object.id)
                    && !in_plt(&object.image, address.wrapping_sub(*bias))
            })
    }

    pub fn mpi_frame(&self, stack: &ThreadStack) -> Option<MpiFrame> {
        let LoadedLibrary { library, bias, .. } = self.mpi.as_ref()?;
        let image = &library.object.image;
        let mpi_frame_at = |frame: usize| {
            let address = stack.frames[frame];
            self.space
                .locate(address)
                .filter(|loaded| loaded.object.id == library.object.id)?;
            let start = image.function_at(address.wrapping_sub(*bias))?.start;
            let jumps_to_start = |address| {
                let first = image
                    .instructions(address..u64::MAX)
                    .next()
                    .filter(|_| image.is_x86_64());
                first.is_some_and(|first| {
                    first.is_jmp_short_or_near() && first.near_branch_target() == start
                })
            };
            let functions = || library.functions.iter();
            // After a tail jump the frame is an inner function's.
            let (function, address) = functions()
                .find(|(_, address)| *address == start)
                .or_else(|| {
                    let (call, is_large) = self.called_from(*stack.frames.get(frame + 1)?)?;
                    functions()
                        .find(|(it, _)| it.call_id() == Some(call) && it.is_large() == is_large)
                })
                .or_else(|| functions().find(|(_, address)| jumps_to_start(*address)))?;
            Some(MpiFrame {
                call: function.call()?,
                function: address.wrapping_add(*bias),
                index: frame,
            })
        };
        (0..stack.frames.len()).rev().find_map(mpi_frame_at)
    }

    /// The MPI call that a frame's code names, and whether in its large-count form.
    fn called_from(&self, frame: u64) -> Option<(CallId, bool)> {
        let LoadedObject { object, bias, .. } = self.space.locate(frame)?;
        let name = callee_name(&object.image, frame.wrapping_sub(*bias).wrapping_add(1))?;
        Some((CallId::of_symbol(name)?, name.ends_with("_c")))
    }

    /// The innermost of a thread's `frames` that is in the program.
    pub fn site(&self, tid: i32, frames: &[u64], symbolizer: &mut Symbolizer) -> Option<Site> {
        let address = *frames
            .iter()
            .find(|&&address| self.is_program(address))
            .or(frames.first())?;
        let LoadedObject { object, bias, .. } = self.space.locate(address)?;
        let is_interpreter = object.image.symbol("Py_Initialize").is_some();
        if let Some(SourceFrame {
            function,
            file,
            line,
        }) = is_interpreter.then(|| self.python_line(tid)).flatten()
        {
            return Some(Site {
                function,
                file,
                line,
                ..Site::default()
            });
        }
        let offset = address.wrapping_sub(*bias);
        let description = symbolizer.describe(object, offset);
        let start = description.function_start.unwrap_or(offset);
        let SourceFrame {
            function,
            file,
            line,
        } = description.frames.into_iter().next()?;
        let callers = frames.iter().copied().skip_while(|&it| it != address);
        let near = function
            .is_none()
            .then(|| self.named_caller(callers, symbolizer));
        Some(Site {
            function: function.or_else(|| Some(address_name(object.name(), start))),
            file,
            line,
            object: Some(object.name().to_owned()),
            offset: Some(offset),
            near: near.flatten(),
        })
    }

    fn named_caller(
        &self,
        callers: impl Iterator<Item = u64>,
        symbolizer: &mut Symbolizer,
    ) -> Option<Neighbour> {
        callers
            .filter(|&it| self.is_program(it))
            .find_map(|address| {
                let LoadedObject { object, bias, .. } = self.space.locate(address)?;
                let mut found = symbolizer.name(object, address.wrapping_sub(*bias));
                Some(Neighbour {
                    relation: Relation::Caller,
                    function: found.frames.pop()?.function?,
                })
            })
    }

    fn script(&self, tid: i32) -> Option<ScriptFrames<SourceFrame>> {
        let python = self.python.as_ref()?;
        python.frames(&python.stack_of(tid)?, |it| {
            python.source(self.pid, it.position)
        })
    }

    fn python_line(&self, tid: i32) -> Option<SourceFrame> {
        self.script(tid)?.innermost().cloned()
    }

    /// All of a thread's places, the innermost first.
    pub fn sites(&self, tid: i32, stack: &ThreadStack, symbolizer: &mut Symbolizer) -> Vec<Site> {
        let mixed = match self.python.as_ref().zip(self.script(tid)) {
            Some((python, script)) => python.mix(&stack.frames, stack.complete, script),
            None => stack
                .frames
                .iter()
                .copied()
                .map(MixedFrame::Native)
                .collect(),
        };
        let site = |SourceFrame {
                        function,
                        file,
                        line,
                    }| Site {
            function,
            file,
            line,
            ..Site::default()
        };
        let mut sites = Vec::new();
        for frame in mixed.into_iter().take(MOST_FRAMES) {
            match frame {
                MixedFrame::Script(frame) => sites.push(site(frame)),
                MixedFrame::Native(address) => {
                    let Some(LoadedObject { object, bias, .. }) = self.space.locate(address) else {
                        continue;
                    };
                    let offset = address.wrapping_sub(*bias);
                    let found = match object.is_system() {
                        true => symbolizer.name(object, offset),
                        false => symbolizer.describe(object, offset),
                    };
                    let unnamed =
                        address_name(object.name(), found.function_start.unwrap_or(offset));
                    sites.extend(found.frames.into_iter().map(|it| Site {
                        function: it.function.clone().or_else(|| Some(unnamed.clone())),
                        object: Some(object.name().to_owned()),
                        offset: Some(offset),
                        ..site(it)
                    }));
                }
            }
        }
        sites
    }
}
