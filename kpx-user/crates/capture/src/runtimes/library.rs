//! Tells which of a process's objects are MPI, and in what role.

use std::sync::{Arc, OnceLock};

use kpx_binary::accessors;
use kpx_binary::image::Image;
use kpx_binary::objects::Object;
use kpx_common::handles::Layout;

use kpx_records::calls::ProbeId;

use super::abi::Abi;
use super::{mpich, open_mpi, standard_abi};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Implements the C functions.
    Core,
    /// A part of the implementation, which may call the C functions for its own ends.
    Component,
    /// Calls the C functions on the program's behalf: another language's binding, a PMPI tool, or the recorder.
    Binding,
    Program,
}

/// The entry point of mpi4py's module.
pub(crate) const PYTHON_BINDING: &str = "PyInit_MPI";
pub(crate) const RECORDER_PREFIX: &str = "libkpx-recorder";
const COMPONENT_PREFIXES: [&str; 7] = [
    "mca_",
    "libopen_mpi",
    "libmca_",
    "libopen-pal",
    "libopen-rte",
    "libompitrace",
    "libpmix",
];
const FORTRAN_PREFIXES: [&str; 4] = [
    "libmpi_mpifh",
    "libmpi_usempi",
    "libmpifort",
    "libmpichfort",
];
const CXX_PREFIXES: [&str; 3] = ["libmpi_cxx", "libmpicxx", "libmpichcxx"];

pub(crate) fn is_fortran_binding(object: &Object) -> bool {
    let name = object.image.soname().unwrap_or(object.name());
    FORTRAN_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

pub(crate) fn is_recorder(object: &Object) -> bool {
    object.name().starts_with(RECORDER_PREFIX)
}

pub fn role(object: &Object) -> Role {
    let image = &object.image;
    let symbols = image.symbols_starting(&["MPI_", "PMPI_", PYTHON_BINDING]);
    let defines = |name| symbols.iter().any(|it| it.0 == name && it.1.is_some());
    let name = image.soname().unwrap_or(object.name());
    let named = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let is_shared = image.soname().is_some() || name.contains(".so");
    if defines("PMPI_Init") || defines("PMPI_Session_init") {
        // Tools such as Darshan take some profiling names too, but none by which ranks communicate.
        let needed = [
            "PMPI_Comm_rank",
            "PMPI_Send",
            "PMPI_Barrier",
            "PMPI_Allreduce",
        ];
        match is_shared && !needed.into_iter().any(defines) {
            true => Role::Binding,
            false => Role::Core,
        }
    } else if named(&COMPONENT_PREFIXES) {
        Role::Component
    } else if is_recorder(object)
        || is_fortran_binding(object)
        || named(&CXX_PREFIXES)
        || defines(PYTHON_BINDING)
    {
        Role::Binding
    } else if !["MPI_Init", "MPI_Finalize", "mpi_init_"]
        .into_iter()
        .any(defines)
    {
        Role::Program
    } else if (symbols.iter())
        .any(|(name, defined)| defined.is_none() && name.to_ascii_uppercase().starts_with("PMPI_"))
    {
        Role::Binding
    } else if is_shared {
        // An MPI without the profiling interface.
        Role::Core
    } else {
        Role::Program
    }
}

/// An MPI library, as far as its file tells.
pub(crate) struct Library {
    pub object: Arc<Object>,
    pub name: String,
    pub abi: Option<&'static Abi>,
    layout: OnceLock<Layout>,
    /// The functions of the table that it has, with their addresses.
    pub functions: Vec<(ProbeId, u64)>,
    /// `MPI_Pcontrol` does nothing, and a linker has merged it with another such function.
    pub shares_pcontrol: bool,
}

impl Library {
    /// Of several, the one that does the work has the greatest: the others wrap it, or are stubs.
    pub fn standing(&self) -> impl Ord + use<> {
        let is_readable = self.layout().rank.bytes != 0;
        (is_readable, self.abi.is_some(), self.functions.len())
    }

    /// Finding it takes 10 ms, which a job that is only sampled need not pay.
    pub fn layout(&self) -> &Layout {
        self.layout.get_or_init(|| {
            let image = &self.object.image;
            let mut layout =
                (self.abi).map_or_else(Layout::default, |it| accessors::layout(image, it.handles));
            if standard_abi::is_offered_by(image) {
                layout.standard_sizes = standard_abi::datatype_sizes();
            }
            layout
        })
    }

    pub fn read(object: Arc<Object>) -> Self {
        let image = &object.image;
        let (abi, name) = identify(image).unzip();
        let name = name.flatten().unwrap_or_else(|| object.name().to_owned());
        let mut taken = rustc_hash::FxHashSet::default();
        let functions: Vec<_> = ProbeId::of_mpi()
            .filter_map(|function| {
                let name = function.symbol()?;
                let symbol = image
                    .symbol(&format!("P{name}"))
                    .or_else(|| image.symbol(&name))?;
                taken
                    .insert(symbol.address)
                    .then_some((function, symbol.address))
            })
            .collect();
        let pcontrol = functions.iter().find(|it| it.0.is_pcontrol());
        let shares_pcontrol = pcontrol.is_some_and(|&(_, address)| {
            (image.names_at(address)).any(|it| !it.to_ascii_lowercase().contains("pcontrol"))
        });
        Self {
            shares_pcontrol,
            object,
            name,
            abi,
            layout: OnceLock::new(),
            functions,
        }
    }
}

/// Its ABI, and its name if the implementation is known.
fn identify(image: &Image) -> Option<(&'static Abi, Option<String>)> {
    let is_open_mpi = open_mpi::is_implemented_by(image);
    // A stripped build of MPICH's standard ABI has none of its own names, but still its ways.
    let has_mpichs_objects = || {
        accessors::layout(image, standard_abi::OF_MPICH.handles)
            .rank
            .bytes
            != 0
    };
    Some(match standard_abi::is_offered_by(image) {
        true if is_open_mpi => (&standard_abi::OF_OPEN_MPI, Some(open_mpi::name(image))),
        true if has_mpichs_objects() => (&standard_abi::OF_MPICH, Some(mpich::name(image))),
        true => (&standard_abi::OF_ANOTHER, None),
        false if is_open_mpi => (&open_mpi::ABI, Some(open_mpi::name(image))),
        false if mpich::is_implemented_by(image) => (&mpich::ABI, Some(mpich::name(image))),
        false => return None,
    })
}
