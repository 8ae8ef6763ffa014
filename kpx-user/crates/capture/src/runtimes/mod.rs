//! What is known of the runtimes that a job is built on, and of the languages that call MPI.

pub(crate) mod abi;
pub(crate) mod gpu;
pub(crate) mod imports;
pub mod library;
pub(crate) mod loaded_library;
pub(crate) mod mpi;
mod mpich;
pub(crate) mod object_cache;
mod open_mpi;
pub(crate) mod openmp;
pub(crate) mod python;
pub(crate) mod runtime;
pub mod screening;
mod standard_abi;

use std::sync::Arc;

use kpx_binary::address_space::AddressSpace;
use kpx_binary::objects::Object;

use self::object_cache::ObjectCache;
use self::runtime::{Runtime, RuntimeProbes, ScannedProcess, StackClass};

/// Gives each runtime a field, so that no sample pays for dynamic dispatch.
macro_rules! runtimes {
    ($($field:ident: $runtime:ty,)*) => {
        /// All the runtimes, as one process has them.
        #[derive(Default)]
        pub(crate) struct Runtimes {
            $(pub $field: $runtime,)*
        }

        impl Runtime for Runtimes {
            fn is_concerned_by(object: &Arc<Object>, cache: &mut ObjectCache) -> bool {
                false $(|| <$runtime>::is_concerned_by(object, cache))*
            }

            fn detect(&mut self, process: &mut ScannedProcess) -> bool {
                false $(| self.$field.detect(process))*
            }

            fn probes(&self) -> Vec<RuntimeProbes> {
                [$(self.$field.probes()),*].into_iter().flatten().collect()
            }

            fn classify(&mut self, space: &AddressSpace, frames: &[u64]) -> StackClass {
                StackClass::default()$(.or(self.$field.classify(space, frames)))*
            }
        }
    };
}

impl Runtimes {
    /// Whether a program itself calls MPI or OpenMP, which it then does from its first moments.
    pub fn is_named_by(program: &Object) -> bool {
        let prefixes = ["MPI_", "PMPI_", "GOMP_", "__kmpc_"];
        !program.image.symbols_starting(&prefixes).is_empty()
    }
}

// A stack that is inside several runtimes belongs to the first of them.
runtimes! {
    python: python::PythonRuntime,
    mpi: mpi::Mpi,
    openmp: openmp::OpenMp,
}
