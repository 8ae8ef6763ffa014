//! An MPI library as one process has it: where its parts and its predefined objects lie.

use std::cell::OnceCell;
use std::sync::Arc;

use kpx_binary::accessors::RunningLibrary;
use kpx_binary::address_space::{AddressSpace, LoadedObject};
use kpx_common::handles::Layout;
use kpx_common::settings::AddressRange;

use super::abi::Predefined;
use super::library::Library;
use super::open_mpi;

/// The values that predefined handles have in the process.
#[derive(Clone, Copy, Default)]
pub struct PredefinedHandles {
    pub comm_world: Option<u64>,
    pub comm_self: Option<u64>,
    pub request_null: Option<u64>,
    pub no_op: Option<u64>,
}

impl PredefinedHandles {
    pub const UNKNOWN: Self = Self {
        comm_world: None,
        comm_self: None,
        request_null: None,
        no_op: None,
    };
}

pub struct LoadedLibrary {
    pub library: Arc<Library>,
    pub bias: u64,
    /// The object that has its insides, if that is another.
    internals: Option<LoadedObject>,
    standard_communicators: Option<[u64; 2]>,
    layout: OnceCell<Layout>,
    pub predefined: PredefinedHandles,
}

impl LoadedLibrary {
    /// `cores` are the process's objects that implement MPI's functions, each with its bias.
    pub fn choose(
        cores: impl Iterator<Item = (Arc<Library>, u64)>,
        space: &AddressSpace,
    ) -> Option<Self> {
        // An only one's standing, which takes its layout, is not asked for.
        let (library, bias) = cores.max_by(|a, b| a.0.standing().cmp(&b.0.standing()))?;
        let is_internals = |it: &&LoadedObject| it.object.name().starts_with("libopen_mpi");
        let internals = space.loaded().iter().find(is_internals).cloned();
        let internals = internals.filter(|_| open_mpi::is_implemented_by(&library.object.image));
        // A copy in the executable is the one in use. Searching the others reads all their symbols, so they come last.
        let own = (space.loaded().iter()).find(|it| it.object.id == library.object.id);
        let likeliest = [space.executable(), own, internals.as_ref()]
            .into_iter()
            .flatten();
        let holders = Vec::from_iter(likeliest.chain(space.loaded()));
        let standard_communicators = internals.is_some().then(|| {
            [open_mpi::ABI.comm_world, open_mpi::ABI.comm_self]
                .map(|it| value_of(it, &holders).unwrap_or(0))
        });
        let predefined = library.abi.map(|abi| PredefinedHandles {
            comm_world: value_of(abi.comm_world, &holders),
            comm_self: value_of(abi.comm_self, &holders),
            request_null: value_of(abi.request_null, &holders),
            no_op: value_of(abi.no_op, &holders),
        });
        Some(Self {
            library,
            bias,
            internals,
            standard_communicators,
            layout: OnceCell::new(),
            predefined: predefined.unwrap_or_default(),
        })
    }

    pub fn layout(&self) -> &Layout {
        self.layout.get_or_init(|| {
            let layout = self.library.layout().rebased(self.bias);
            Layout {
                standard_communicators: (self.standard_communicators)
                    .unwrap_or(layout.standard_communicators),
                ..layout
            }
        })
    }

    /// With its version.
    pub fn name(&self) -> String {
        match &self.internals {
            Some(internals) => open_mpi::name(&internals.object.image),
            None => self.library.name.clone(),
        }
    }

    /// `read` returns the 8 bytes at an address of the process.
    pub fn running<'a>(&'a self, read: &'a dyn Fn(u64) -> Option<u64>) -> RunningLibrary<'a> {
        let internals = self.internals.iter().map(|it| (&it.object.image, it.bias));
        let own = (&self.library.object.image, self.bias);
        RunningLibrary {
            parts: [own].into_iter().chain(internals).collect(),
            layout: self.layout(),
            read,
        }
    }

    /// Where its predefined objects lie: in itself, and those that were copied to the executable.
    pub fn predefined_objects(&self, space: &AddressSpace) -> [Option<AddressRange>; 2] {
        let own = (space.loaded().iter()).find(|it| it.object.id == self.library.object.id);
        [self.internals.as_ref().or(own), space.executable()]
            .map(|holder| variables_range(self.library.abi?.predefined_prefix?, holder?))
    }
}

fn value_of(handle: Predefined, holders: &[&LoadedObject]) -> Option<u64> {
    match handle {
        Predefined::Value(value) => Some(value),
        Predefined::AddressOf(name) => {
            let address_in = |loaded: &LoadedObject| {
                let symbols = loaded.object.image.symbols_starting(&[name]);
                let symbol = symbols
                    .iter()
                    .find_map(|it| it.1.filter(|_| it.0 == name))?;
                Some(symbol.address.wrapping_add(loaded.bias))
            };
            holders.iter().copied().find_map(address_in)
        }
    }
}

/// The span of an object's variables whose names start so.
fn variables_range(prefix: &str, loaded: &LoadedObject) -> Option<AddressRange> {
    let symbols = loaded.object.image.symbols_starting(&[prefix]);
    let addresses: Vec<u64> = (symbols.into_iter())
        .filter_map(|(_, symbol)| Some(symbol?.address))
        .collect();
    let (first, last) = (addresses.iter().min()?, addresses.iter().max()?);
    Some(AddressRange {
        start: first.wrapping_add(loaded.bias),
        length: (last - first).saturating_add(1),
    })
}
