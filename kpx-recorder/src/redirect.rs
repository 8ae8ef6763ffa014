//! Leads the calls of an MPI library through the stubs.
//!
//! The library's own symbol table gets the stubs' addresses, so the loader binds all later references
//! to them, by its usual rules and for `dlsym` too. The references that it has bound already are rewritten.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kpx_common::recorder::table::FUNCTIONS;

use crate::objects::{self, Object};
use crate::system::{self, PAGE_BYTES, number};
use crate::{mpi, stubs};

/// A pointer in data, an entry of the global offset table, and one of the procedure linkage table.
const ADDRESS_RELOCATIONS: [u32; 3] = [1, 6, 7];

/// Tools define some profiling names too, but none by which ranks communicate.
pub fn find_library() -> Option<Object> {
    static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
    let loads = objects::find_map(|it| Some(it.loads))?;
    (LOADS_SEEN.swap(loads, Relaxed) != loads).then_some(())?;
    let needed: [&[u8]; 3] = [b"PMPI_Init", b"PMPI_Comm_rank", b"PMPI_Send"];
    let is_mpi = |object: &Object| needed.iter().all(|name| object.function(name).is_some());
    // Calls within a program need no symbols. And another recorder may have come first.
    objects::find_map(|it| is_mpi(it).then_some(*it)).filter(|it| {
        !it.is_executable()
            && it
                .function(b"PMPI_Send")
                .is_some_and(|send| it.extent().contains(&send))
    })
}

/// Fails if some calls would pass the stubs by. Asleep, those do no harm.
pub fn take_over(library: &Object) -> Option<()> {
    mpi::bind(library);
    let (symbols, mut writer) = (library.symbols()?, PageWriter::default());
    for function in (0..FUNCTIONS).filter(|&it| !stubs::name(it).is_empty()) {
        let mut name = [0; 40];
        let name = name.get_mut(..5 + stubs::name(function).len())?;
        (name
            .iter_mut()
            .zip(b"PMPI_".iter().chain(stubs::name(function))))
        .for_each(|(to, from)| *to = *from);
        let Some(real) = library.function(name) else {
            continue;
        };
        stubs::REAL[function].store(real, Relaxed);
        for symbol in [name, name.get(1..)?]
            .into_iter()
            .filter_map(|it| symbols.function(it))
        {
            // SAFETY: it lies in the table.
            let value = unsafe { &raw mut (*symbol).value };
            writer.write(
                library,
                value,
                stubs::address(function).wrapping_sub(library.bias),
            )?;
        }
    }
    let is_other = |it: &Object| it.bias != library.bias;
    let failure = objects::find_map(|it| {
        (is_other(it) && rebind(it, library, &mut writer).is_none()).then_some(())
    });
    failure.is_none().then_some(())
}

fn rebind(object: &Object, library: &Object, writer: &mut PageWriter) -> Option<()> {
    let (Some(symbols), extent) = (object.symbols(), library.extent()) else {
        return Some(());
    };
    for relocation in object.relocations() {
        let place = object.bias.wrapping_add(relocation.offset) as *mut u64;
        if ADDRESS_RELOCATIONS.contains(&relocation.kind)
            && relocation.addend == 0
            // SAFETY: the loader has written a word there.
            && extent.contains(&unsafe { place.read_unaligned() })
            && let name = symbols.name(relocation.symbol)
            && (name.starts_with(b"MPI_") || name.starts_with(b"PMPI_"))
            && let Some(stub) = library.function(name).filter(|it| !extent.contains(it))
        {
            writer.write(object, place, stub)?;
        }
    }
    Some(())
}

/// Keeps the last page that it had to unprotect, and what that is to have again.
#[derive(Default)]
struct PageWriter(Option<(usize, usize)>);

impl PageWriter {
    fn write(&mut self, object: &Object, place: *mut u64, value: u64) -> Option<()> {
        let (page, protection) = (
            place as usize / PAGE_BYTES * PAGE_BYTES,
            object.protection(place as u64)?,
        );
        if protection & system::WRITE == 0 && self.0.is_none_or(|it| it.0 != page) {
            protect(page, protection | system::WRITE)?;
            *self = Self(Some((page, protection)));
        }
        // SAFETY: the word is writable now. Another thread that reads it gets either address, and both work.
        unsafe { place.write_unaligned(value) };
        Some(())
    }
}

impl Drop for PageWriter {
    fn drop(&mut self) {
        self.0
            .and_then(|(page, protection)| protect(page, protection));
    }
}

fn protect(page: usize, protection: usize) -> Option<usize> {
    // SAFETY: the page keeps at least the rights that the loader gave it.
    unsafe { system::call(number::MPROTECT, [page, PAGE_BYTES, protection]) }.ok()
}
