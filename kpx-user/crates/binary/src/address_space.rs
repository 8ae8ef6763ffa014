//! Which object's code lies where in a process, as of the moment it was read.

mod link_map;
pub(crate) mod mappings;
mod moved_text;

use std::io::IoSliceMut;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::{Pid, SysconfVar, sysconf};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, elf};

use self::mappings::Mapping;
use crate::image::Image;
use crate::objects::{Object, ObjectId, ObjectRegistry};
use crate::process::live_thread;

/// The function that the dynamic loader calls for debuggers, around each load.
pub const LOADER_HOOK: &str = "_dl_debug_state";
const LOADER_LIST: &str = "_r_debug";
const MAX_VDSO_BYTES: u64 = 1 << 20;
const SHARED_MEMORY: [&str; 4] = ["/dev/shm/", "/SYSV", "/memfd:", "/dev/xpmem"];

const RDMA_DEVICES: [&str; 4] = ["/dev/infiniband/", "/dev/cxi", "/dev/hfi1", "/dev/kgni"];

#[derive(Clone)]
pub struct LoadedObject {
    pub object: Arc<Object>,
    /// An address in the process, less the same address in the ELF file.
    pub bias: u64,
    /// From its first executable mapping to its last, as addresses in the process.
    pub code: Range<u64>,
}

impl LoadedObject {
    /// From an executable mapping, and its offset in the file.
    pub fn new(object: Arc<Object>, range: Range<u64>, offset: u64) -> Option<Self> {
        let (_, bias) = placements(&object.image, &range, offset).find(|it| it.0)?;
        Some(Self {
            bias,
            object,
            code: range,
        })
    }
}

/// How an address space differs from what it was.
#[derive(Default)]
pub struct Change {
    pub added: Vec<LoadedObject>,
    pub has_removed: bool,
}

#[derive(Clone, Default)]
pub struct AddressSpace {
    /// The thread through which it was read. A forked child starts with a copy of its parent's.
    pid: i32,
    /// In the order of their addresses.
    loaded: Vec<LoadedObject>,
    executable: Option<ObjectId>,
    probe_pages: Vec<Range<u64>>,
    /// The other code that is mapped from no ELF file. Some may be a copy of a loaded object's.
    anonymous: Vec<Range<u64>>,
    /// As the kernel counts them: executable, and not writable.
    code_pages: u64,
    /// The address of the loader's list of objects, and of the latest entry that is known.
    loader_list: Option<u64>,
    last_entry: Option<u64>,
    pub maps_shared_memory: bool,
    pub maps_rdma: bool,
}

impl AddressSpace {
    pub fn read(pid: i32, objects: &mut ObjectRegistry) -> Result<Self> {
        let mut space = Self::default();
        space.reread(pid, objects)?;
        Ok(space)
    }

    /// Passes over all the mappings, but opens only the new ones. A process that is exiting has none,
    /// and keeps what it had.
    pub fn reread(&mut self, pid: i32, objects: &mut ObjectRegistry) -> Result<Change> {
        let pid = live_thread(pid);
        let maps = mappings::of(pid)
            .with_context(|| format!("cannot read the memory map of process {pid}"))?;
        let mut space = Self {
            pid,
            ..Self::default()
        };
        for mapping in maps {
            if mapping.is_executable() {
                space.add_code(mapping, self, objects);
            } else {
                let is_among = |paths: &[&str]| paths.iter().any(|it| mapping.path.starts_with(it));
                space.maps_shared_memory |=
                    is_among(&SHARED_MEMORY) && mapping.path != kpx_common::recorder::MEMORY_LINK;
                space.maps_rdma |= is_among(&RDMA_DEVICES);
            }
        }
        ensure!(!space.loaded.is_empty(), "process {pid} is exiting");
        space.add_moved_text(self, objects);
        space.executable = objects.executable(pid);
        let list = |it: &LoadedObject| Some((it.object.image.symbol(LOADER_LIST)?, it.bias));
        let list = space.loader().and_then(list);
        space.loader_list = list.map(|(symbol, bias)| symbol.address.wrapping_add(bias));
        let change = Change {
            added: space.not_in(self).cloned().collect(),
            has_removed: self.not_in(&space).next().is_some(),
        };
        space.last_entry = self.last_entry.filter(|_| !change.has_removed);
        *self = space;
        Ok(change)
    }

    /// For a process that has only loaded libraries, and then had so many pages of code. It takes no
    /// longer for the many that it had. `None` if that does not add up, and it has to be reread.
    pub fn grow_to(
        &mut self,
        pid: i32,
        code_pages: u64,
        objects: &mut ObjectRegistry,
    ) -> Option<Change> {
        let (mut added, mut pages, mut last_entry) = (Vec::new(), self.code_pages, self.last_entry);
        let mut entries = link_map::entries(pid, self.loader_list?, self.last_entry);
        while pages < code_pages {
            let entry = entries.next()?;
            last_entry = Some(entry.address);
            let next = self.loaded.partition_point(|it| it.code.end <= entry.bias);
            if self.loaded.get(next).map(|it| it.bias) == Some(entry.bias) {
                continue;
            }
            for (range, offset) in entry.code(pid)? {
                pages += (range.end - range.start) / page_bytes();
                let object = objects.mapped(pid, &range, None)?;
                self.locate(range.start).is_none().then_some(())?;
                added.push(LoadedObject::new(object, range, offset)?);
            }
        }
        (pages == code_pages).then_some(())?;
        (self.code_pages, self.last_entry) = (pages, last_entry);
        added.iter().for_each(|it| self.add(it.clone()));
        Some(Change {
            added,
            has_removed: false,
        })
    }

    pub fn code_pages(&self) -> u64 {
        self.code_pages
    }

    /// The dynamic loader, if it has a hook for debuggers.
    pub fn loader(&self) -> Option<&LoadedObject> {
        let has_hook = |it: &Object| it.image.symbol(LOADER_HOOK).is_some();
        (self.loaded.iter().rev())
            .find(|it| it.object.name().starts_with("ld") && has_hook(&it.object))
    }

    /// The address of the word in which the loader says what it is doing.
    pub fn loader_state(&self) -> Option<u64> {
        Some(self.loader_list?.wrapping_add(link_map::STATE))
    }

    pub fn loaded(&self) -> &[LoadedObject] {
        &self.loaded
    }

    pub fn executable(&self) -> Option<&LoadedObject> {
        let id = self.executable?;
        self.loaded.iter().find(|loaded| loaded.object.id == id)
    }

    pub fn locate(&self, address: u64) -> Option<&LoadedObject> {
        let next = self.loaded.partition_point(|it| it.code.end <= address);
        self.loaded.get(next).filter(|it| it.code.start <= address)
    }

    /// Whether `address` is in the kernel's pages for return trampolines and displaced
    /// instructions. A process gets them at its first probe hit.
    pub fn in_probe_page(&self, address: u64) -> bool {
        self.probe_pages.iter().any(|page| page.contains(&address))
    }

    /// Whether the address was code when the mappings were read.
    pub fn is_code(&self, address: u64) -> bool {
        let mut others = self.anonymous.iter().chain(&self.probe_pages);
        self.locate(address).is_some() || others.any(|it| it.contains(&address))
    }

    /// Whether the code at the address is a copy of a file's, which probes on that file do not reach.
    pub fn is_moved(&self, address: u64) -> bool {
        self.locate(address).is_some() && self.anonymous.iter().any(|it| it.contains(&address))
    }

    /// A thread of the process, as of then.
    pub fn thread(&self) -> i32 {
        self.pid
    }

    fn add_moved_text(&mut self, before: &Self, objects: &mut ObjectRegistry) {
        let files = std::cell::LazyCell::new({
            let pid = self.pid;
            move || mappings::of_files(pid).unwrap_or_default()
        });
        for code in self.anonymous.clone() {
            // Between two parts of one object's code, it is found already.
            let found = if self.locate(code.start).is_some() {
                None
            } else if before.anonymous.iter().any(|it| it.start == code.start) {
                let known = before.locate(code.start).cloned();
                known.map(|it| LoadedObject { code, ..it })
            } else {
                moved_text::find(self.pid, &code, &files, objects)
            };
            found.into_iter().for_each(|it| self.add(it));
        }
    }

    fn not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a LoadedObject> {
        self.loaded.iter().filter(|it| {
            let there = other.locate(it.code.start);
            there.is_none_or(|there| (there.object.id, &there.code) != (it.object.id, &it.code))
        })
    }

    fn add_code(&mut self, mapping: Mapping, before: &Self, objects: &mut ObjectRegistry) {
        let Range { start, end } = mapping.range;
        if !mapping.is_writable() {
            self.code_pages += (end - start) / page_bytes();
        }
        if mapping.path.starts_with("[uprobes") {
            return self.probe_pages.push(mapping.range);
        }
        let known = (before.locate(start).map(|it| &it.object))
            .filter(|it| before.pid == self.pid && it.is_named(&mapping.path, mapping.inode));
        let object = known.cloned().or_else(|| open(&mapping, self.pid, objects));
        match object.and_then(|it| LoadedObject::new(it, start..end, mapping.offset)) {
            Some(loaded) => self.add(loaded),
            None => self.anonymous.push(mapping.range),
        }
    }

    fn add(&mut self, loaded: LoadedObject) {
        let place = (self.loaded).partition_point(|it| it.code.start < loaded.code.start);
        match self.loaded[..place].last_mut() {
            Some(last) if last.object.id == loaded.object.id && last.bias == loaded.bias => {
                last.code.end = loaded.code.end;
            }
            _ => self.loaded.insert(place, loaded),
        }
    }
}

fn page_bytes() -> u64 {
    static BYTES: LazyLock<Option<i64>> = LazyLock::new(|| sysconf(SysconfVar::PAGE_SIZE).ok()?);
    BYTES.map_or(4096, i64::cast_unsigned)
}

fn open(mapping: &Mapping, pid: i32, objects: &mut ObjectRegistry) -> Option<Arc<Object>> {
    let Range { start, end } = mapping.range;
    match &*mapping.path {
        "" => None,
        "[vdso]" => {
            let mut bytes = vec![0; (end - start).min(MAX_VDSO_BYTES) as usize];
            let length = read_memory(pid, start, &mut bytes);
            bytes.truncate(length);
            objects.vdso(bytes)
        }
        path => objects.mapped(pid, &mapping.range, Some(path)),
    }
}

/// The segments that a mapping may be of, each with whether it is code, and the bias that would follow.
/// A mapping's first page may also hold the end of another segment.
fn placements(image: &Image, range: &Range<u64>, offset: u64) -> impl Iterator<Item = (bool, u64)> {
    let header = elf::FileHeader64::<LE>::parse(image.data());
    let segments = header.and_then(|it| it.program_headers(LE, image.data()));
    let end = offset.saturating_add(range.end - range.start);
    let file_start = range.start.wrapping_sub(offset);
    segments.into_iter().flatten().filter_map(move |segment| {
        let (start, size) = segment.file_range(LE);
        let is_in_it = start < end && offset < start.saturating_add(size);
        let bias = (file_start.wrapping_add(start)).wrapping_sub(segment.p_vaddr(LE));
        (segment.p_type(LE) == elf::PT_LOAD && is_in_it)
            .then(|| (segment.p_flags(LE) & elf::PF_X != 0, bias))
    })
}

/// Copies from a process without stopping it, and returns how many bytes could be read.
pub fn read_memory(pid: i32, address: u64, buffer: &mut [u8]) -> usize {
    let remote = RemoteIoVec {
        base: address as usize,
        len: buffer.len(),
    };
    let mut read = |tid| {
        process_vm_readv(
            Pid::from_raw(tid),
            &mut [IoSliceMut::new(buffer)],
            &[remote],
        )
    };
    match read(pid) {
        Err(Errno::ESRCH) => read(live_thread(pid)),
        outcome => outcome,
    }
    .unwrap_or(0)
}

/// The NUMA node of each address's page, if it has one. No page is moved or touched.
pub fn page_nodes(pid: u32, addresses: &[u64]) -> impl Iterator<Item = Option<u32>> + use<> {
    let mut nodes = vec![-1_i32; addresses.len()];
    let (count, stay) = (addresses.len(), std::ptr::null::<i32>());
    if count > 0 {
        // SAFETY: both arrays have `count` elements, and without target nodes the call only reports.
        unsafe {
            libc::syscall(
                libc::SYS_move_pages,
                pid,
                count,
                addresses.as_ptr(),
                stay,
                nodes.as_mut_ptr(),
                0,
            )
        };
    }
    nodes.into_iter().map(|node| node.try_into().ok())
}
