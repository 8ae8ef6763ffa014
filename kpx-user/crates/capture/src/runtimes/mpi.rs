//! MPI in one process: which of its objects are MPI's, and which call a stack is in.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use kpx_binary::address_space::{AddressSpace, LoadedObject};
use kpx_binary::callee::callee_name;
use kpx_binary::objects::{Object, ObjectId};
use kpx_binary::placement;
use kpx_common::settings::AddressRange;
use kpx_records::Frame;
use kpx_records::calls::{self, CALLS, CallId, Operation, ProbeId};
use rustc_hash::FxHashMap;

use super::library::{self, Library, Role};
use super::loaded_library::LoadedLibrary;
use super::object_cache::ObjectCache;
use super::runtime::{
    Runtime, RuntimeLeaf, RuntimeProbes, RuntimeWait, ScannedProcess, StackClass,
};

/// Follows the table's calls in a recording's list of names.
pub const UNNAMED_CALL: &str = "MPI (unnamed call)";

/// The functions in which MPI libraries, and the transports beneath them, look for work.
const IDLE_FUNCTIONS: [&str; 13] = [
    "opal_progress",
    "ompi_request_default_wait",
    "ompi_request_default_wait_all",
    "ompi_request_default_wait_any",
    "ompi_request_default_wait_some",
    "ompi_sync_wait_mt",
    "ucp_worker_progress",
    "MPIDI_CH3I_Progress",
    "MPID_Progress_wait",
    "sched_yield",
    "poll",
    "epoll_wait",
    "clock_gettime",
];

#[derive(Clone, Copy)]
struct AddressFacts {
    /// The probed function that it is in.
    function: Option<ProbeId>,
    /// What the call that ends here calls.
    callee: Option<Callee>,
    /// Whether it is in a function with one of MPI's names.
    is_in_interface: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Callee {
    Call(CallId),
    /// Code whose time is the program's, such as `MPI_Wtime`, which is too trivial to probe.
    Trivial,
    Unknown,
}

#[derive(Default)]
pub struct Mpi {
    /// `None` unless the process is a rank.
    pub loaded: Option<LoadedLibrary>,
    /// The code of mpi4py, through which a call is a script's.
    pub python_binding: Option<Range<u64>>,
    roles: FxHashMap<ObjectId, Role>,
    addresses: FxHashMap<u64, AddressFacts>,
    /// Whether the library is a part of the executable.
    is_linked_in: bool,
    /// Those of `IDLE_FUNCTIONS` that each object has, by its own addresses.
    idle_code: FxHashMap<ObjectId, Vec<Range<u64>>>,
    /// The last address in each function that an entry probe may have.
    prologue_ends: FxHashMap<ProbeId, u64>,
}

impl Runtime for Mpi {
    fn is_concerned_by(object: &Arc<Object>, cache: &mut ObjectCache) -> bool {
        *cache.get(object, || library::role(object)) != Role::Program
    }

    fn detect(&mut self, process: &mut ScannedProcess) -> bool {
        self.addresses.clear();
        self.idle_code.clear();
        let objects = process.space.loaded().iter().map(|loaded| &loaded.object);
        self.roles = objects
            .map(|it| (it.id, *process.cache.get(it, || library::role(it))))
            .collect();
        let before = self.library().map(|it| it.object.id);
        if !process.forked_from_rank {
            self.find_library(process);
        }
        if self.loaded.is_some() {
            self.find_bindings(process);
        }
        self.library().map(|it| it.object.id) != before
    }

    fn probes(&self) -> Vec<RuntimeProbes> {
        Vec::from_iter(self.library().cloned().map(RuntimeProbes::Calls))
    }

    /// Goes by the outermost frame of MPI, since the library calls libc, itself and the program.
    fn classify(&mut self, space: &AddressSpace, frames: &[u64]) -> StackClass {
        let Some(outermost) = self.outermost_frame(space, frames) else {
            return StackClass::default();
        };
        let call = match self.call_of(space, frames, outermost) {
            Callee::Call(call) if call.call().operation == Operation::Pcontrol => {
                return StackClass::default();
            }
            Callee::Call(call) => Some(call),
            Callee::Trivial => return StackClass::default(),
            Callee::Unknown => None,
        };
        let bindings = frames[outermost + 1..]
            .iter()
            .take_while(|&&frame| self.role_at(space, frame) == Role::Binding)
            .count();
        StackClass {
            leaf: Some(RuntimeLeaf {
                frame: Frame {
                    call: call.map_or(CALLS.len() as u32 + 1, CallId::number),
                    ..Frame::default()
                },
                folded: outermost + 1 + bindings,
            }),
            wait: call.map(|_| RuntimeWait::UnprobedCall),
            region: None,
        }
    }
}

impl Mpi {
    pub fn library(&self) -> Option<&Arc<Library>> {
        self.loaded.as_ref().map(|it| &it.library)
    }

    pub fn role_of(&self, loaded: &LoadedObject) -> Role {
        let role = self.roles.get(&loaded.object.id);
        role.copied().unwrap_or(Role::Program)
    }

    pub fn role_at(&mut self, space: &AddressSpace, address: u64) -> Role {
        match space.locate(address).map(|it| self.role_of(it)) {
            // Where MPI is linked into the program, only its entry points are known to be MPI.
            Some(Role::Core)
                if self.is_linked_in && self.facts(space, address).function.is_none() =>
            {
                Role::Program
            }
            role => role.unwrap_or(Role::Program),
        }
    }

    /// Whether a call that came to `MPI_Pcontrol`'s address is the program's, and meant that function.
    pub fn calls_pcontrol(&mut self, space: &AddressSpace, caller: u64) -> bool {
        if self.library().is_some_and(|it| it.shares_pcontrol) {
            let callee = self.callee(space, caller);
            return matches!(callee, Callee::Call(it) if it.call().operation == Operation::Pcontrol);
        }
        !matches!(self.role_at(space, caller), Role::Core | Role::Component)
    }

    /// The position of the outermost frame that is the implementation's.
    pub fn outermost_frame(&mut self, space: &AddressSpace, frames: &[u64]) -> Option<usize> {
        let is_own = |role| matches!(role, Role::Core | Role::Component);
        // Frames come in runs that lie in one object.
        let mut foreign = 0..0;
        frames.iter().rposition(|&frame| {
            if !foreign.contains(&frame)
                && let Some(loaded) = space.locate(frame).filter(|it| !is_own(self.role_of(it)))
            {
                foreign = loaded.code.clone();
            }
            !foreign.contains(&frame) && is_own(self.role_at(space, frame))
        })
    }

    /// Whether a stack inside MPI shows it looking for work. The work that it finds is copying,
    /// which the C library does for it.
    pub fn is_idle(&mut self, space: &AddressSpace, frames: &[u64]) -> bool {
        let inside = self.outermost_frame(space, frames).map_or(0, |it| it + 1);
        // `None` where it depends on the callers.
        let idleness = |&address: &u64| {
            let loaded = space.locate(address)?;
            let (object, own) = (&loaded.object, address.wrapping_sub(loaded.bias));
            let idle = self.idle_code.entry(object.id).or_insert_with(|| {
                let symbols = IDLE_FUNCTIONS
                    .iter()
                    .filter_map(|it| object.image.symbol(it));
                Vec::from_iter(symbols.map(|it| it.address..it.address.saturating_add(it.size)))
            });
            let is_idle = idle.iter().any(|it| it.contains(&own));
            (is_idle || object.is_system()).then(|| is_idle || object.name() == "[vdso]")
        };
        frames[..inside].iter().find_map(idleness) == Some(true)
    }

    /// The function in which an address lies no later than the entry probe.
    pub fn prologue_at(&mut self, space: &AddressSpace, address: u64) -> Option<ProbeId> {
        let function = self.facts(space, address).function?;
        let loaded = space.locate(address)?;
        let (image, own) = (&loaded.object.image, address.wrapping_sub(loaded.bias));
        let code = image.function_at(own)?;
        let end = self.prologue_ends.entry(function).or_insert_with(|| {
            let entry = placement::entry(image, code.start);
            let plain = entry.plain.filter(|it| code.contains(&it.address));
            (entry.returning.address).max(plain.map_or(0, |it| it.address))
        });
        (own <= *end).then_some(function)
    }

    /// A wrapper may load the real library later, which then takes its place.
    fn find_library(&mut self, process: &mut ScannedProcess) {
        let (space, settings) = (process.space, &mut *process.settings);
        let cores = (space.loaded().iter()).filter(|it| self.role_of(it) == Role::Core);
        let mut cores = Vec::from_iter(cores.map(|it| {
            let read = || Arc::new(Library::read(it.object.clone()));
            (process.cache.get(&it.object, read).clone(), it.bias)
        }));
        cores.retain(|it| {
            self.library().is_none_or(|own| {
                it.0.object.id != own.object.id && it.0.standing() > own.standing()
            })
        });
        let Some(loaded) = LoadedLibrary::choose(cores.into_iter(), space) else {
            return;
        };
        if let Some(abi) = loaded.library.abi {
            (settings.handle_bytes, settings.status_bytes) = (abi.handle_bytes, abi.status_bytes);
        }
        settings.predefined =
            (loaded.predefined_objects(space)).map(|it| it.unwrap_or(Zeroable::zeroed()));
        let id = loaded.library.object.id;
        self.is_linked_in = space.executable().is_some_and(|it| it.object.id == id);
        process.record.mpi = Some(loaded.name());
        self.loaded = Some(loaded);
    }

    fn find_bindings(&mut self, process: &mut ScannedProcess) {
        let (space, settings) = (process.space, &mut *process.settings);
        let core = self.library().map(|library| library.object.id);
        let executable = space.executable().map(|loaded| loaded.object.id);
        for (id, role) in &mut self.roles {
            if *role == Role::Core && Some(*id) != core {
                *role = Role::Binding;
            }
            // A program that wraps an MPI function itself is still the program.
            if *role == Role::Binding && Some(*id) == executable {
                *role = Role::Program;
            }
        }
        let mut bindings = (space.loaded().iter()).filter(|it| self.role_of(it) == Role::Binding);
        for (range, loaded) in settings.bindings.iter_mut().zip(bindings.clone()) {
            *range = AddressRange {
                start: loaded.code.start,
                length: loaded.code.end - loaded.code.start,
            };
        }
        let starts = bindings.clone().map(|it| it.code.start);
        let (start, end) = (starts.min(), bindings.clone().map(|it| it.code.end).max());
        settings.all_bindings = AddressRange {
            start: start.unwrap_or(0),
            length: end.unwrap_or(0) - start.unwrap_or(0),
        };
        let python = bindings.find(|it| it.object.image.symbol(library::PYTHON_BINDING).is_some());
        self.python_binding = python.map(|it| it.code.clone());
        settings.python.makes_calls = python.is_some().into();
    }

    fn facts(&mut self, space: &AddressSpace, address: u64) -> &mut AddressFacts {
        self.addresses.entry(address).or_insert_with(|| {
            let loaded = space.locate(address);
            let mut facts = AddressFacts {
                function: None,
                callee: None,
                is_in_interface: None,
            };
            if let Some((loaded, library)) = loaded.zip(self.loaded.as_ref().map(|it| &it.library))
                && loaded.object.id == library.object.id
            {
                let own = address.wrapping_sub(loaded.bias);
                let start = loaded.object.image.function_at(own).map(|it| it.start);
                let function = library.functions.iter().find(|it| Some(it.1) == start);
                facts.function = function.map(|it| it.0);
            }
            facts
        })
    }

    fn call_of(&mut self, space: &AddressSpace, frames: &[u64], outermost: usize) -> Callee {
        let call_at = |mpi: &mut Self, frame| mpi.facts(space, frame).function?.call_id();
        if let Some(call) = call_at(self, frames[outermost]) {
            return Callee::Call(call);
        }
        // An entry point that left by a tail jump has no frame, but its caller's code names it.
        let is_recorders = |&it: &u64| {
            space
                .locate(it)
                .is_some_and(|it| library::is_recorder(&it.object))
        };
        let caller = frames[outermost + 1..]
            .iter()
            .copied()
            .find(|it| !is_recorders(it));
        let named = caller.map_or(Callee::Unknown, |caller| self.callee(space, caller));
        if named != Callee::Unknown {
            return named;
        }
        // And one that its caller reached by a tail jump has only its own name.
        if self.is_in_interface(space, frames[outermost]) {
            return Callee::Trivial;
        }
        let mut inner = frames[..outermost].iter().rev();
        match inner.find_map(|&frame| call_at(self, frame)) {
            Some(call) => Callee::Call(call),
            // libc and the loader run MPI's code for its own threads, constructors and memory hooks.
            None if (caller.and_then(|it| space.locate(it)))
                .is_some_and(|it| it.object.is_system()) =>
            {
                Callee::Trivial
            }
            None => Callee::Unknown,
        }
    }

    fn is_in_interface(&mut self, space: &AddressSpace, address: u64) -> bool {
        let known = &mut self.facts(space, address).is_in_interface;
        *known.get_or_insert_with(|| {
            let name = space.locate(address).and_then(|loaded| {
                (loaded.object.image).symbol_around(address.wrapping_sub(loaded.bias))
            });
            name.is_some_and(|it| calls::stem(it).is_some() && CallId::of_symbol(it).is_none())
        })
    }

    fn callee(&mut self, space: &AddressSpace, caller: u64) -> Callee {
        *self.facts(space, caller).callee.get_or_insert_with(|| {
            let name = space.locate(caller).and_then(|loaded| {
                callee_name(&loaded.object.image, caller.wrapping_sub(loaded.bias) + 1)
            });
            match name.map(|name| (CallId::of_symbol(name), calls::stem(name))) {
                Some((Some(call), _)) => Callee::Call(call),
                Some((None, Some(_))) => Callee::Trivial,
                _ => Callee::Unknown,
            }
        })
    }
}
