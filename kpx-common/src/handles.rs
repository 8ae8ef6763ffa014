//! Reads what lies behind an MPI handle, given where the library keeps it.
//!
//! This runs inside the probes as well as in the tracer. `read` returns the 8 bytes at an address
//! of the target, and may fail.

use bytemuck::{Pod, Zeroable};

/// The lower half of a context id is enough: no library has 65,536 communicators at a time.
pub const CONTEXT_FIELDS: usize = 6;

/// Set in a window's or a file's handle, which then serves as a communicator's does.
pub const WINDOW: u64 = 1 << 63;
pub const FILE: u64 = 1 << 62;

/// How MPICH and its descendants divide a 32-bit handle.
pub mod integer {
    pub const STORAGE: u32 = 3 << 30;
    pub const BUILTIN: u32 = 1 << 30;
    pub const DIRECT: u32 = 2 << 30;
    pub const INDIRECT: u32 = 3 << 30;

    pub const KIND: u32 = 0xf << 26;
    pub const COMMUNICATOR: u32 = 1 << 26;
    pub const DATATYPE: u32 = 3 << 26;

    pub const INDEX: u32 = (1 << 26) - 1;
    /// An indirect handle's index is a block number above this many bits of index in the block.
    pub const BLOCK_SHIFT: u32 = 12;
}

/// The standard ABI's predefined handles, which are numbers below any address.
pub mod standard {
    pub const LIMIT: u64 = 4096;
    pub const COMM_WORLD: u64 = 0x101;
    pub const COMM_SELF: u64 = 0x102;
    pub const FIRST_DATATYPE: u64 = 0x200;
    pub const DATATYPES: usize = 256;
}

/// Where one MPI library keeps its objects and their fields. All zeroes means nothing is known.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Layout {
    pub datatypes: Pool,
    pub communicators: Pool,
    pub datatype_size: Field,
    pub rank: Field,
    pub size: Field,
    pub remote_size: Field,
    /// In an intercommunicator, this field's `inter_mask` bits equal `inter_value`.
    pub inter: Field,
    pub inter_mask: u32,
    pub inter_value: u32,
    pub handle_bytes: u32,
    /// For the standard ABI: the objects of `MPI_COMM_WORLD` and `MPI_COMM_SELF`, and the sizes of
    /// the predefined datatypes, or 0.
    pub standard_communicators: [u64; 2],
    pub standard_sizes: [u8; standard::DATATYPES],
}

impl Default for Layout {
    fn default() -> Self {
        Self::zeroed()
    }
}

/// The arrays that integer handles of one kind index. An address of 0 is unknown.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Pool {
    pub builtin: u64,
    pub direct: u64,
    /// The address of the pointer to the array of pointers to blocks.
    pub blocks: u64,
    pub stride: u64,
}

/// An integer in an object, or in a second object to which the first one points.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Field {
    /// The offset of the pointer to the second object, or [`Self::INLINE`].
    pub pointer: u32,
    pub offset: u32,
    /// 0 for an unknown field.
    pub bytes: u32,
}

/// A communicator as one member sees it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Shape {
    pub rank: i32,
    pub size: i32,
    /// 0 for an intracommunicator.
    pub remote_size: i32,
}

impl Shape {
    pub const UNKNOWN: Self = Self {
        rank: -1,
        size: -1,
        remote_size: -1,
    };
}

impl Layout {
    /// The layout in a process that loaded the library `bias` above its ELF addresses.
    #[inline(always)]
    pub fn rebased(self, bias: u64) -> Self {
        Self {
            datatypes: self.datatypes.rebased(bias),
            communicators: self.communicators.rebased(bias),
            standard_communicators: self.standard_communicators.map(|it| moved(it, bias)),
            ..self
        }
    }

    /// 4, 8, or 0 where unknown.
    #[inline(always)]
    pub fn handle_bytes(&self) -> u32 {
        self.handle_bytes
    }

    /// Whether the handle itself tells the size.
    #[inline(always)]
    pub fn is_builtin_datatype(&self, handle: u64) -> bool {
        let class = handle as u32 & (integer::STORAGE | integer::KIND);
        match self.handle_bytes {
            4 => class == integer::BUILTIN | integer::DATATYPE,
            _ => handle.wrapping_sub(standard::FIRST_DATATYPE) < standard::DATATYPES as u64,
        }
    }

    #[inline(always)]
    pub fn datatype_size(&self, handle: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<u64> {
        if self.is_builtin_datatype(handle) {
            return match self.handle_bytes {
                4 => Some((handle >> 8) & 0xff),
                _ => known(self.standard_sizes[usize::from(handle as u8)].into()),
            };
        }
        let datatype = self.object(&self.datatypes, integer::DATATYPE, handle, read)?;
        self.datatype_size.read(datatype, read)
    }

    /// All of a communicator's shape, or [`Shape::UNKNOWN`].
    #[inline(always)]
    pub fn shape(&self, comm: u64, read: &impl Fn(u64) -> Option<u64>) -> Shape {
        self.known_shape(comm, read).unwrap_or(Shape::UNKNOWN)
    }

    /// The address of a communicator's object.
    /// The 16-bit fields just ahead of a communicator's rank, the nearest first. Its context id is among them.
    #[inline(always)]
    pub fn fields_ahead_of_rank(
        &self,
        handle: u64,
        read: &impl Fn(u64) -> Option<u64>,
    ) -> Option<[u16; CONTEXT_FIELDS]> {
        (self.rank.pointer == Field::INLINE).then_some(())?;
        let (object, mut fields) = (self.communicator(handle, read)?, [0; CONTEXT_FIELDS]);
        for (distance, field) in (1..).zip(&mut fields) {
            let offset = self.rank.offset.checked_sub(2 * distance);
            *field = offset
                .and_then(|it| read(object.wrapping_add(it.into())))
                .map_or(u16::MAX, |it| it as u16);
        }
        Some(fields)
    }

    #[inline(always)]
    pub fn communicator(&self, comm: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<u64> {
        match comm {
            standard::COMM_WORLD => known(self.standard_communicators[0]),
            standard::COMM_SELF => known(self.standard_communicators[1]),
            _ => self.object(&self.communicators, integer::COMMUNICATOR, comm, read),
        }
    }

    #[inline(always)]
    fn known_shape(&self, comm: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<Shape> {
        let comm = self.communicator(comm, read)?;
        let rank = self.rank.read(comm, read)? as i32;
        let size = self.size.read(comm, read)? as i32;
        let remote_size =
            if self.inter.read(comm, read)? as u32 & self.inter_mask == self.inter_value {
                self.remote_size.read(comm, read)? as i32
            } else {
                0
            };
        (0 <= rank && rank < size && remote_size >= 0).then_some(Shape {
            rank,
            size,
            remote_size,
        })
    }

    #[inline(always)]
    fn object(
        &self,
        pool: &Pool,
        kind: u32,
        handle: u64,
        read: &impl Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        match self.handle_bytes {
            8 => (handle >= standard::LIMIT).then_some(handle),
            4 if handle as u32 & integer::KIND == kind => pool.object(handle as u32, read),
            _ => None,
        }
    }
}

impl Pool {
    #[inline(always)]
    fn rebased(self, bias: u64) -> Self {
        Self {
            builtin: moved(self.builtin, bias),
            direct: moved(self.direct, bias),
            blocks: moved(self.blocks, bias),
            stride: self.stride,
        }
    }

    #[inline(always)]
    fn object(&self, handle: u32, read: &impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let mut index = u64::from(handle & integer::INDEX);
        let array = match handle & integer::STORAGE {
            integer::BUILTIN => self.builtin,
            integer::DIRECT => self.direct,
            integer::INDIRECT => {
                let block = index >> integer::BLOCK_SHIFT;
                index &= (1 << integer::BLOCK_SHIFT) - 1;
                read(read(known(self.blocks)?)?.wrapping_add(block << 3))?
            }
            _ => 0,
        };
        Some(known(array)?.wrapping_add(index.wrapping_mul(self.stride)))
    }
}

impl Field {
    pub const INLINE: u32 = u32::MAX;

    #[inline(always)]
    fn read(&self, mut object: u64, read: &impl Fn(u64) -> Option<u64>) -> Option<u64> {
        if self.bytes == 0 {
            return None;
        }
        if self.pointer != Self::INLINE {
            object = read(object.wrapping_add(u64::from(self.pointer)))?;
        }
        let word = read(object.wrapping_add(u64::from(self.offset)))?;
        Some(word & u64::MAX.wrapping_shr(64u32.wrapping_sub(self.bytes << 3)))
    }
}

#[inline(always)]
fn moved(address: u64, bias: u64) -> u64 {
    known(address).map_or(0, |address| address.wrapping_add(bias))
}

#[inline(always)]
fn known(address: u64) -> Option<u64> {
    (address != 0).then_some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(words: &[(u64, u64)]) -> impl Fn(u64) -> Option<u64> {
        |address| {
            words
                .iter()
                .find(|word| word.0 == address)
                .map(|word| word.1)
        }
    }

    fn inline(offset: u32, bytes: u32) -> Field {
        Field {
            pointer: Field::INLINE,
            offset,
            bytes,
        }
    }

    #[test]
    fn an_empty_layout_knows_nothing() {
        let layout = Layout::zeroed().rebased(0x1000);
        assert_eq!(layout.datatype_size(0x4c00_080b, &|_| Some(1)), None);
        assert_eq!(layout.shape(0x4400_0000, &|_| Some(1)), Shape::UNKNOWN);
    }

    #[test]
    fn integer_handles_index_their_pool_whatever_the_top_half_holds() {
        let layout = Layout {
            datatypes: Pool {
                builtin: 0,
                direct: 0x100,
                blocks: 0x800,
                stride: 0x40,
            },
            datatype_size: inline(8, 8),
            handle_bytes: 4,
            ..Layout::default()
        }
        .rebased(0x1000);
        let read = memory(&[
            (0x1188, 24),
            (0x1800, 0x5000),
            (0x5008, 0x6000),
            (0x60c8, 1 << 33),
        ]);
        let size = |handle: u64| layout.datatype_size(0xdead_beef << 32 | handle, &read);
        assert_eq!(size(0x4c00_080b), Some(8));
        assert_eq!(size(0x8c00_0002), Some(24));
        assert_eq!(size(0xcc00_1003), Some(1 << 33));
        assert_eq!(size(0x0c00_0000), None, "the null datatype");
        assert_eq!(size(0x8400_0002), None, "a communicator");
    }

    #[test]
    fn only_an_intercommunicator_has_a_remote_size() {
        let layout = Layout {
            rank: inline(0, 4),
            inter: inline(4, 4),
            size: Field {
                pointer: 8,
                ..inline(16, 4)
            },
            remote_size: Field {
                pointer: 16,
                ..inline(16, 4)
            },
            inter_mask: 1,
            inter_value: 1,
            handle_bytes: 8,
            ..Layout::default()
        };
        for (flags, remote_size) in [(6, 0), (7, 5)] {
            let words = [
                (5000, flags << 32 | 2),
                (5004, flags),
                (5008, 200),
                (5016, 300),
                (216, 3),
                (316, 5),
            ];
            assert_eq!(
                layout.shape(5000, &memory(&words)),
                Shape {
                    rank: 2,
                    size: 3,
                    remote_size
                }
            );
            assert_eq!(layout.shape(5000, &memory(&words[1..])), Shape::UNKNOWN);
        }
    }
}
