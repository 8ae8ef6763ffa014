//! Looks into the communicators of a running rank.

use crate::collect::stacks::Code;
use crate::job::address_space::read_memory;
use crate::runtimes::abi::Predefined;
use crate::runtimes::accessors::{self, Group, Handles, Neighbours};
use crate::runtimes::library::{self, Library};

pub struct Live<'a> {
    code: &'a Code,
    library: &'a Library,
    bias: u64,
}

impl<'a> Live<'a> {
    pub fn of(code: &'a Code) -> Option<Self> {
        let library = code.library.as_deref()?;
        let mut loaded = code.space.loaded().iter();
        let bias = loaded.find(|it| it.object.id == library.object.id)?.bias;
        Some(Self {
            code,
            library,
            bias,
        })
    }

    fn word(&self, address: u64) -> Option<u64> {
        let mut word = [0; 8];
        (read_memory(self.code.pid as i32, address, &mut word) > 0)
            .then_some(u64::from_ne_bytes(word))
    }

    pub fn neighbours(&self, comm: u64) -> Option<Neighbours> {
        let image = &self.library.object.image;
        accessors::neighbours(image, self.bias, comm, &|address| self.word(address))
    }

    pub fn world_ranks(&self, handles: [u64; 2], group: Group, ranks: &[u32]) -> Option<Vec<u32>> {
        let (image, read) = (&self.library.object.image, |address| self.word(address));
        accessors::world_ranks(image, self.bias, handles, group, ranks, &read)
    }

    pub fn context(&self, [comm, world]: [u64; 2]) -> Option<u32> {
        let comm_self = match self.library.abi?.handles {
            Handles::Pointers => Predefined::AddressOf("ompi_mpi_comm_self"),
            Handles::Integers => Predefined::Value(world + 1),
        };
        let own = library::predefined(comm_self, &self.code.space)?;
        let layout = self.library.layout.rebased(self.bias);
        accessors::context(&layout, [comm, world, own], &|address| self.word(address))
    }
}
