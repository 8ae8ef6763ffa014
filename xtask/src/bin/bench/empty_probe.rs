//! The floor under any tracer: a program that only returns, at a function's entry and return.
//!
//! It shares no code with kpx, so that a slow choice there cannot hide in the comparison.

use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use nix::libc;
use object::{Object, ObjectSection, ObjectSymbol};

// From linux/bpf.h.
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const RAW_TRACEPOINT_OPEN: u32 = 17;
const PROG_TYPE_KPROBE: u32 = 2;
const PROG_TYPE_RAW_TRACEPOINT: u32 = 17;
const TRACE_UPROBE_MULTI: u32 = 48;
const TRACE_UPROBE_SESSION: u32 = 57;
const F_UPROBE_MULTI_RETURN: u32 = 1;

/// `r0 = 0; exit`. In a session, 0 asks for the return probe.
const RETURN_ZERO: [u64; 2] = [0xb7, 0x95];

#[derive(Clone, Copy)]
pub enum Links {
    EntryAndReturn,
    Session,
}

#[derive(Default)]
#[repr(C)]
struct ProgramLoad {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    unused: [u32; 11],
    expected_attach_type: u32,
}

#[derive(Default)]
#[repr(C)]
struct LinkCreate {
    program: i32,
    target: u32,
    attach_type: u32,
    link_flags: u32,
    path: u64,
    offsets: u64,
    reference_counters: u64,
    cookies: u64,
    count: u32,
    probe_flags: u32,
    pid: i32,
    padding: u32,
}

/// Probes a function's first instruction in these processes, until the result is dropped.
pub fn attach(library: &Path, function: &str, pids: &[i32], links: Links) -> Vec<OwnedFd> {
    let (attach_type, flags_of_links): (_, &[u32]) = match links {
        Links::EntryAndReturn => (TRACE_UPROBE_MULTI, &[0, F_UPROBE_MULTI_RETURN]),
        Links::Session => (TRACE_UPROBE_SESSION, &[0]),
    };
    let program = empty_program(PROG_TYPE_KPROBE, attach_type);
    let offset = file_offset(library, function);
    let path = CString::new(library.as_os_str().as_bytes()).expect("a path has no NUL");
    let link = |pid, probe_flags| {
        let create = LinkCreate {
            program: program.as_raw_fd(),
            attach_type,
            path: path.as_ptr() as u64,
            offsets: &raw const offset as u64,
            count: 1,
            probe_flags,
            pid,
            ..LinkCreate::default()
        };
        bpf(LINK_CREATE, &create).expect("link the empty program; sessions need Linux 6.13")
    };
    let links_of = |&pid| flags_of_links.iter().map(move |&flags| link(pid, flags));
    pids.iter().flat_map(links_of).collect()
}

pub fn attach_to_tracepoint(name: &str) -> OwnedFd {
    let program = empty_program(PROG_TYPE_RAW_TRACEPOINT, 0);
    let name = CString::new(name).expect("a name has no NUL");
    let open = [name.as_ptr() as u64, program.as_raw_fd() as u64];
    bpf(RAW_TRACEPOINT_OPEN, &open).expect("attach the empty program")
}

fn empty_program(program_type: u32, expected_attach_type: u32) -> OwnedFd {
    let instructions = RETURN_ZERO;
    let load = ProgramLoad {
        program_type,
        instruction_count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: c"Dual MIT/GPL".as_ptr() as u64,
        expected_attach_type,
        ..ProgramLoad::default()
    };
    bpf(PROG_LOAD, &load).expect("load the empty program")
}

fn bpf<T>(command: u32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: these commands only read the attributes and what they point to, and check the addresses.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: these commands return a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}

fn file_offset(library: &Path, function: &str) -> u64 {
    let bytes = fs::read(library).expect("read the library");
    let elf = object::File::parse(&*bytes).expect("parse the library");
    let symbol = elf
        .dynamic_symbols()
        .find(|symbol| symbol.name() == Ok(function));
    let text = elf.section_by_name(".text").expect("the library has code");
    let (text_offset, _) = text.file_range().expect("the code is in the file");
    let offset =
        symbol.expect("the library has the function").address() - text.address() + text_offset;
    // Otherwise kpx would move its probe to an instruction that is cheaper than this one.
    let is_push = matches!(
        bytes[offset as usize..],
        [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..]
    );
    assert!(
        is_push || !cfg!(target_arch = "x86_64"),
        "{function} does not start with a push"
    );
    offset
}
