//! A parsed 64-bit little-endian ELF file. Addresses are the file's own virtual addresses.
//!
//! Opening reads only the headers; each index is built when it is first needed.

mod file_map;
mod linkage;

use std::fs::File;
use std::hash::BuildHasher;
use std::ops::Range;

use std::sync::OnceLock;

use anyhow::{Context, Result};
use gimli::UnwindSection;
use iced_x86::{Decoder, DecoderOptions, Instruction};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym, SymbolTable};
use object::{LittleEndian as LE, SymbolIndex, elf};
use rustc_hash::FxBuildHasher;

pub use self::file_map::map;
pub(crate) use self::linkage::GotSlot;

/// A file's tables lie in what is stored of it, and holes cost its owner nothing. So kpx sees no more
/// of a large file than a compressing file system could make of its blocks.
const MOST_COMPRESSION: u64 = 64;
const SMALL_BYTES: u64 = 64 << 20;
const MOST_BYTES: u64 = 16 << 30;

type Header = elf::FileHeader64<LE>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub address: u64,
    pub size: u64,
}

/// Of several names for one address, the least is the one that a programmer would have written:
/// `read` rather than `__read`, `MPI_Send` rather than `PMPI_Send`.
pub(crate) fn alias_order(name: &str) -> (usize, usize, &str) {
    let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
    (underscores, name.len(), name)
}

/// A loadable segment; `size` is the part that the file holds.
struct Segment {
    address: u64,
    offset: u64,
    size: u64,
    loaded_size: u64,
}

/// A defined symbol's place, under the hash of its name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NameIndexEntry {
    hash: u32,
    table: u8,
    index: u32,
}

pub struct Image {
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    machine: u16,
    segments: Vec<Segment>,
    names: OnceLock<Vec<NameIndexEntry>>,
    functions: OnceLock<Vec<Range<u64>>>,
    relocations: OnceLock<Vec<elf::Rela64<LE>>>,
    /// Pairs of an address and an exported function that leads to it.
    ways: OnceLock<Vec<(u64, u64)>>,
}

impl Image {
    pub fn open(file: &File) -> Result<Self> {
        let status = nix::sys::stat::fstat(file)?;
        let believable = ((status.st_blocks as u64).saturating_mul(512 * MOST_COMPRESSION))
            .clamp(SMALL_BYTES, MOST_BYTES);
        Self::open_start(file, (status.st_size as u64).min(believable))
    }

    pub(crate) fn open_start(file: &File, bytes: u64) -> Result<Self> {
        Self::parse(Box::new(map(file, bytes).context("cannot map the file")?))
    }

    pub(crate) fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::parse(Box::new(bytes))
    }

    fn parse(bytes: Box<dyn AsRef<[u8]> + Send + Sync>) -> Result<Self> {
        let data = (*bytes).as_ref();
        let header = Header::parse(data).context("not a 64-bit ELF file")?;
        header.endian().context("not a little-endian ELF file")?;
        let segments = header
            .program_headers(LE, data)
            .context("damaged ELF program headers")?
            .iter()
            .filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
            .map(|segment| Segment {
                address: segment.p_vaddr(LE),
                offset: segment.p_offset(LE),
                size: segment.p_filesz(LE),
                loaded_size: segment.p_memsz(LE),
            })
            .collect();
        Ok(Self {
            machine: header.e_machine(LE),
            segments,
            bytes,
            names: OnceLock::new(),
            functions: OnceLock::new(),
            relocations: OnceLock::new(),
            ways: OnceLock::new(),
        })
    }

    pub fn data(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    pub fn is_x86_64(&self) -> bool {
        self.machine == elf::EM_X86_64
    }

    pub fn soname(&self) -> Option<&str> {
        let table = self.sections().dynamic_table(LE, self.data()).ok()?;
        let entry = table.iter().find(|entry| entry.tag == elf::DT_SONAME)?;
        str::from_utf8(table.string(entry).ok()?).ok()
    }

    /// The libraries that it is linked to.
    pub fn needed(&self) -> Vec<&str> {
        let Ok(table) = self.sections().dynamic_table(LE, self.data()) else {
            return Vec::new();
        };
        let entries = table.iter().filter(|entry| entry.tag == elf::DT_NEEDED);
        Vec::from_iter(entries.filter_map(|it| str::from_utf8(table.string(it).ok()?).ok()))
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        let data = self.data();
        let segments = Header::parse(data).ok()?.program_headers(LE, data).ok()?;
        // The file that `dwz` makes has no segments.
        let sections = segments.is_empty().then(|| self.sections());
        let sections = sections.into_iter().flat_map(|it| it.iter());
        segments
            .iter()
            .filter_map(|segment| segment.notes(LE, data).ok()?)
            .chain(sections.filter_map(|section| section.notes(LE, data).ok()?))
            .flat_map(|notes| notes.map_while(Result::ok))
            .find(|note| {
                note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
            })
            .map(|note| note.desc())
    }

    /// The definition of `name`; an exported one wins over a local one.
    pub fn symbol(&self, name: &str) -> Option<Symbol> {
        let tables = self.symbol_tables();
        let names = self.names.get_or_init(|| index_names(&tables));
        let hash = hash_name(name);
        names[names.partition_point(|entry| entry.hash < hash)..]
            .iter()
            .take_while(|entry| entry.hash == hash)
            .find_map(|entry| {
                let table = &tables[usize::from(entry.table)];
                let symbol = table.symbol(SymbolIndex(entry.index as usize)).ok()?;
                definition(symbol).filter(|_| name_of(table, symbol) == Some(name))
            })
    }

    /// Every named symbol, with `None` for an import. One that is in both tables comes twice.
    pub fn symbols(&self) -> impl Iterator<Item = (&str, Option<Symbol>)> {
        self.symbol_tables().into_iter().flat_map(|table| {
            table
                .iter()
                .filter(|symbol| symbol.is_undefined(LE) || definition(symbol).is_some())
                .filter_map(move |symbol| Some((name_of(&table, symbol)?, definition(symbol))))
        })
    }

    /// Those of `symbols` whose names start with one of these, in either case. It builds no index and
    /// reads little of the other names. A prefix has four bytes or more.
    pub fn symbols_starting(&self, prefixes: &[&str]) -> Vec<(&str, Option<Symbol>)> {
        let head = |name: &[u8]| Some(u32::from_ne_bytes(*name.first_chunk()?) | 0x2020_2020);
        let heads = Vec::from_iter(prefixes.iter().filter_map(|it| head(it.as_bytes())));
        let is_wanted = |name: &[u8]| {
            let starts = |prefix: &&str| {
                (name.get(..prefix.len()))
                    .is_some_and(|it| it.eq_ignore_ascii_case(prefix.as_bytes()))
            };
            head(name).is_some_and(|it| heads.contains(&it)) && prefixes.iter().any(starts)
        };
        let mut found = Vec::new();
        for table in self.symbol_tables() {
            let names = self.sections().section(table.string_section());
            let names = (names.and_then(|it| it.data(LE, self.data()))).unwrap_or_default();
            let wanted = table.iter().filter(|symbol| {
                names
                    .get(symbol.st_name(LE) as usize..)
                    .is_some_and(is_wanted)
                    && (symbol.is_undefined(LE) || definition(symbol).is_some())
            });
            found.extend(wanted.filter_map(|it| Some((name_of(&table, it)?, definition(it)))));
        }
        found
    }

    /// The variables that are not thread-local. One that is in both tables comes twice.
    pub fn variables(&self) -> impl Iterator<Item = Symbol> {
        let symbols = self
            .symbol_tables()
            .into_iter()
            .flat_map(|table| table.iter());
        (symbols.filter(|it| it.st_type() == elf::STT_OBJECT))
            .filter_map(definition)
            .filter(|it| it.size > 0)
    }

    /// The plainest name of what starts at `address`.
    pub fn name_at(&self, address: u64) -> Option<&str> {
        self.names_at(address).min_by_key(|name| alias_order(name))
    }

    /// All of them. This passes every symbol.
    pub fn names_at(&self, address: u64) -> impl Iterator<Item = &str> {
        self.symbol_tables().into_iter().flat_map(move |table| {
            let starts = move |symbol: &&elf::Sym64<LE>| {
                definition(symbol).is_some_and(|it| it.address == address && it.size > 0)
            };
            table
                .iter()
                .filter(starts)
                .filter_map(move |symbol| name_of(&table, symbol))
        })
    }

    /// The function or variable that holds `address`. This passes every symbol too.
    pub fn symbol_around(&self, address: u64) -> Option<&str> {
        let holds = |symbol: &&elf::Sym64<LE>| {
            symbol.st_type() != elf::STT_TLS
                && definition(symbol).is_some_and(|it| address.wrapping_sub(it.address) < it.size)
        };

        self.symbol_tables()
            .iter()
            .find_map(|table| name_of(table, table.iter().find(holds)?))
    }

    /// Whether `address` lies in the image once it is loaded, with its zeroed data.
    pub fn spans(&self, address: u64) -> bool {
        let holds = |it: &Segment| address.wrapping_sub(it.address) < it.loaded_size;
        self.segments.iter().any(holds)
    }

    /// A section's address and contents.
    pub fn section(&self, name: &str) -> Option<(u64, &[u8])> {
        let (_, section) = self.sections().section_by_name(LE, name.as_bytes())?;
        Some((section.sh_addr(LE), section.data(LE, self.data()).ok()?))
    }

    /// The file's bytes from `address` to the end of its segment.
    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        let segment = self.segment_at(address)?;
        let contents = self.data().get(usize::try_from(segment.offset).ok()?..)?;
        let contents = contents.get(..usize::try_from(segment.size).ok()?)?;
        contents.get((address - segment.address) as usize..)
    }

    pub fn file_offset(&self, address: u64) -> Option<u64> {
        let segment = self.segment_at(address)?;
        segment.offset.checked_add(address - segment.address)
    }

    /// The function that holds `address`, by the symbols, or else by the unwind tables.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let functions = self.functions.get_or_init(|| self.index_functions());
        functions[..functions.partition_point(|function| function.start <= address)]
            .last()
            .filter(|function| function.contains(&address))
            .cloned()
            .or_else(|| self.unwind_entry_at(address))
    }

    /// Decodes x86-64 code from `range.start`, up to the end of the range or of its segment.
    pub fn instructions(&self, range: Range<u64>) -> impl Iterator<Item = Instruction> + use<'_> {
        let bytes = self.bytes_at(range.start).unwrap_or_default();
        let length = range
            .end
            .saturating_sub(range.start)
            .min(bytes.len() as u64);
        Decoder::with_ip(
            64,
            &bytes[..length as usize],
            range.start,
            DecoderOptions::NONE,
        )
        .into_iter()
    }

    fn segment_at(&self, address: u64) -> Option<&Segment> {
        self.segments.iter().find(|segment| {
            address
                .checked_sub(segment.address)
                .is_some_and(|inside| inside < segment.size)
        })
    }

    fn sections(&self) -> SectionTable<'_, Header> {
        Header::parse(self.data())
            .and_then(|header| header.sections(LE, self.data()))
            .unwrap_or_default()
    }

    fn symbol_tables(&self) -> [SymbolTable<'_, Header>; 2] {
        let sections = self.sections();
        [elf::SHT_DYNSYM, elf::SHT_SYMTAB]
            .map(|kind| sections.symbols(LE, self.data(), kind).unwrap_or_default())
    }

    fn index_functions(&self) -> Vec<Range<u64>> {
        let mut functions: Vec<_> = self.symbol_tables().iter().flat_map(functions_in).collect();
        functions.sort_unstable_by_key(|function| (function.start, function.end));
        functions.dedup();
        functions
    }

    pub fn unwind_entry_at(&self, address: u64) -> Option<Range<u64>> {
        let (frames_address, frames) = self.section(".eh_frame")?;
        let frames = gimli::EhFrame::new(frames, gimli::LittleEndian);
        let bases = gimli::BaseAddresses::default().set_eh_frame(frames_address);
        let cie = gimli::EhFrame::cie_from_offset;
        let entry = match self.section(".eh_frame_hdr") {
            Some((index_address, index)) => {
                let bases = bases.set_eh_frame_hdr(index_address);
                let index = gimli::EhFrameHdr::new(index, gimli::LittleEndian)
                    .parse(&bases, 8)
                    .ok()?;
                index
                    .table()?
                    .fde_for_address(&frames, &bases, address, cie)
                    .ok()?
            }
            None => frames.fde_for_address(&bases, address, cie).ok()?,
        };
        Some(entry.initial_address()..entry.end_address())
    }
}

fn index_names(tables: &[SymbolTable<'_, Header>; 2]) -> Vec<NameIndexEntry> {
    let mut names = Vec::new();
    for (table, symbols) in (0..).zip(tables) {
        for (index, symbol) in (0..u32::MAX).zip(symbols.iter()) {
            if let Some(name) = definition(symbol).and_then(|_| name_of(symbols, symbol)) {
                names.push(NameIndexEntry {
                    hash: hash_name(name),
                    table,
                    index,
                });
            }
        }
    }
    names.sort_unstable();
    names
}

fn functions_in(table: &SymbolTable<'_, Header>) -> impl Iterator<Item = Range<u64>> {
    table
        .iter()
        .filter(|symbol| matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC))
        .filter_map(definition)
        .filter(|symbol| symbol.size > 0)
        .map(|symbol| symbol.address..symbol.address.saturating_add(symbol.size))
}

fn hash_name(name: &str) -> u32 {
    FxBuildHasher.hash_one(name) as u32
}

/// A symbol's name without its `@VERSION`.
fn name_of<'a>(table: &SymbolTable<'a, Header>, symbol: &elf::Sym64<LE>) -> Option<&'a str> {
    let name = str::from_utf8(table.symbol_name(LE, symbol).ok()?).ok()?;
    let name = name.split_once('@').map_or(name, |(name, _)| name);
    (!name.is_empty()).then_some(name)
}

fn definition(symbol: &elf::Sym64<LE>) -> Option<Symbol> {
    let placed = !matches!(symbol.st_shndx(LE), elf::SHN_UNDEF | elf::SHN_ABS);
    let named = !matches!(symbol.st_type(), elf::STT_SECTION | elf::STT_FILE);
    (placed && named).then(|| Symbol {
        address: symbol.st_value(LE),
        size: symbol.st_size(LE),
    })
}

#[cfg(test)]
mod tests;
