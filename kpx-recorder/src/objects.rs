//! The objects that the process has loaded, as the dynamic loader keeps them.

use core::ffi::{CStr, c_char, c_void};
use core::ops::Range;

use crate::system::{self, PAGE_BYTES};

const LOAD: u32 = 1;
const DYNAMIC: u32 = 2;
const UNWIND_INDEX: u32 = 0x6474_e550;
const READ_ONLY_AFTER_RELOCATION: u32 = 0x6474_e552;

mod tag {
    pub const PLT_BYTES: u64 = 2;
    pub const HASH: u64 = 4;
    pub const STRINGS: u64 = 5;
    pub const SYMBOLS: u64 = 6;
    pub const RELOCATIONS: u64 = 7;
    pub const RELOCATION_BYTES: u64 = 8;
    pub const PLT: u64 = 23;
    pub const GNU_HASH: u64 = 0x6fff_fef5;
    pub const RELATIVE_COUNT: u64 = 0x6fff_fff9;
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    _offset: u64,
    address: u64,
    _physical_address: u64,
    _file_bytes: u64,
    bytes: u64,
    _alignment: u64,
}

#[repr(C)]
pub struct Symbol {
    name: u32,
    info: u8,
    _other: u8,
    section: u16,
    pub value: u64,
    _bytes: u64,
}

#[repr(C)]
pub struct Relocation {
    pub offset: u64,
    pub kind: u32,
    pub symbol: u32,
    pub addend: u64,
}

/// The start of `dl_phdr_info`. Its methods rely on the object's staying loaded, and on the tables on
/// which the loader relies too.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Object {
    pub bias: u64,
    name: *const c_char,
    segments: *const Segment,
    segment_count: u16,
    /// How many objects the process has ever loaded.
    pub loads: u64,
}

/// The first answer that `ask` gives, in the order of loading.
pub fn find_map<T>(mut ask: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(&Object) -> bool;
    unsafe extern "C" {
        fn dl_iterate_phdr(
            visit: extern "C" fn(&Object, usize, *mut c_void) -> i32,
            data: *mut c_void,
        ) -> i32;
    }
    extern "C" fn visit(object: &Object, _: usize, data: *mut c_void) -> i32 {
        // SAFETY: `data` is the one below.
        unsafe { (*data.cast::<Visit>())(object).into() }
    }
    let mut answer = None;
    let mut data: Visit = &mut |object| {
        answer = ask(object);
        answer.is_some()
    };
    // SAFETY: `visit` has the signature that is called, and `data` outlives the call.
    unsafe { dl_iterate_phdr(visit, (&raw mut data).cast()) };
    answer
}

impl Object {
    pub fn is_executable(&self) -> bool {
        // SAFETY: the loader gives every object a name.
        unsafe { *self.name == 0 }
    }

    fn spans(&self, kind: u32) -> impl Iterator<Item = (Range<u64>, u32)> {
        // SAFETY: the loader has given the pointer and the count.
        let segments =
            unsafe { core::slice::from_raw_parts(self.segments, self.segment_count.into()) };
        (segments.iter().filter(move |it| it.kind == kind)).map(|it| {
            let start = self.bias.wrapping_add(it.address);
            (start..start + it.bytes, it.flags)
        })
    }

    /// From its first segment to its last.
    pub fn extent(&self) -> Range<u64> {
        let whole = self
            .spans(LOAD)
            .map(|it| it.0)
            .reduce(|first, last| first.start..last.end);
        whole.unwrap_or_default()
    }

    /// From the address to the end of its segment.
    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        let (span, _) = self.spans(LOAD).find(|it| it.0.contains(&address))?;
        // SAFETY: a loaded segment is mapped.
        Some(unsafe {
            core::slice::from_raw_parts(address as *const u8, (span.end - address) as usize)
        })
    }

    pub fn unwind_index(&self) -> Option<u64> {
        Some(self.spans(UNWIND_INDEX).next()?.0.start)
    }

    /// What the loader has left the address's page with.
    pub fn protection(&self, address: u64) -> Option<usize> {
        let page = |address: u64| address / PAGE_BYTES as u64;
        let mut sealed = self.spans(READ_ONLY_AFTER_RELOCATION);
        if sealed.any(|(it, _)| (page(it.start)..page(it.end)).contains(&page(address))) {
            return Some(system::READ);
        }
        let (_, flags) = self.spans(LOAD).find(|it| it.0.contains(&address))?;
        let rights = [(4, system::READ), (2, system::WRITE), (1, system::EXECUTE)];
        Some(
            rights
                .iter()
                .filter(|it| flags & it.0 != 0)
                .map(|it| it.1)
                .sum(),
        )
    }

    fn entry(&self, tag: u64) -> Option<u64> {
        let first = self.spans(DYNAMIC).next()?.0.start as *const [u64; 2];
        // SAFETY: the entries end with a tag of 0.
        let entries = (0..).map(|place| unsafe { *first.add(place) });
        Some(
            entries
                .take_while(|it| it[0] != 0)
                .find(|it| it[0] == tag)?[1],
        )
    }

    /// glibc relocates most objects' entries, and musl none.
    fn table<T>(&self, tag: u64) -> Option<*mut T> {
        let address = self.entry(tag)?;
        Some(if self.extent().contains(&address) {
            address
        } else {
            address.wrapping_add(self.bias)
        } as *mut T)
    }

    pub fn symbols(&self) -> Option<Symbols> {
        Some(Symbols {
            first: self.table(tag::SYMBOLS)?,
            strings: self.table(tag::STRINGS)?,
            gnu_hash: self.table(tag::GNU_HASH),
            hash: self.table(tag::HASH),
        })
    }

    /// The address of a function that it defines.
    pub fn function(&self, name: &[u8]) -> Option<u64> {
        let symbol = self.symbols()?.function(name)?;
        // SAFETY: it lies in the table.
        Some(self.bias.wrapping_add(unsafe { (*symbol).value }))
    }

    /// Those that can name a symbol.
    pub fn relocations(&self) -> impl Iterator<Item = &Relocation> {
        let list = |table, bytes| {
            let count = self.entry(bytes)? as usize / size_of::<Relocation>();
            // SAFETY: the loader has worked through the same list.
            Some(unsafe { core::slice::from_raw_parts(self.table::<Relocation>(table)?, count) })
        };
        let relative = self.entry(tag::RELATIVE_COUNT).unwrap_or(0) as usize;
        let of_data =
            list(tag::RELOCATIONS, tag::RELOCATION_BYTES).and_then(|it| it.get(relative..));
        of_data
            .into_iter()
            .chain(list(tag::PLT, tag::PLT_BYTES))
            .flatten()
    }
}

pub struct Symbols {
    first: *mut Symbol,
    strings: *mut c_char,
    gnu_hash: Option<*mut u32>,
    hash: Option<*mut u32>,
}

impl Symbols {
    /// The index has to come from the object's own tables.
    pub fn name(&self, index: u32) -> &[u8] {
        // SAFETY: the symbol exists, and its name ends in the string table.
        unsafe {
            CStr::from_ptr(
                self.strings
                    .add((*self.first.add(index as usize)).name as usize),
            )
            .to_bytes()
        }
    }

    pub fn function(&self, name: &[u8]) -> Option<*mut Symbol> {
        const FUNCTION: u8 = 2;
        let index = match self.gnu_hash {
            Some(table) => self.by_gnu_hash(table, name),
            None => self.by_hash(self.hash?, name),
        };
        let symbol = self.first.wrapping_add(index? as usize);
        // SAFETY: the hash table has named it.
        unsafe { (*symbol).section != 0 && (*symbol).info & 0xf == FUNCTION }.then_some(symbol)
    }

    fn by_gnu_hash(&self, table: *const u32, name: &[u8]) -> Option<u32> {
        // SAFETY: the places follow from the table's own counts and chains.
        let word = |place: u32| unsafe { *table.add(place as usize) };
        let hash = name.iter().fold(5381_u32, |hash, &it| {
            hash.wrapping_mul(33).wrapping_add(it.into())
        });
        let (bucket_count, first_hashed, buckets) = (word(0), word(1), 4 + 2 * word(2));
        let mut index = word(buckets + hash.checked_rem(bucket_count)?);
        while index != 0 {
            let link = word(buckets + bucket_count + index.checked_sub(first_hashed)?);
            if link | 1 == hash | 1 && self.name(index) == name {
                return Some(index);
            }
            index = if link & 1 == 0 { index + 1 } else { 0 };
        }
        None
    }

    fn by_hash(&self, table: *const u32, name: &[u8]) -> Option<u32> {
        // SAFETY: as above.
        let word = |place: u32| unsafe { *table.add(place as usize) };
        let hash = name.iter().fold(0_u32, |hash, &it| {
            let hash = (hash << 4).wrapping_add(it.into());
            (hash ^ hash >> 24 & 0xf0) & 0x0fff_ffff
        });
        let first = word(2 + hash.checked_rem(word(0))?);
        let chain = core::iter::successors(Some(first), |&index| Some(word(2 + word(0) + index)));
        chain
            .take_while(|&it| it != 0)
            .find(|&it| self.name(it) == name)
    }
}
