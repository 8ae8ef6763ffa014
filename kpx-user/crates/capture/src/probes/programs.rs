//! Loads and links the programs, against the maps that aya has made. aya 0.14 lacks `uprobe_multi`
//! and sessions, and for a typed tracepoint it would parse all the kernel's BTF.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow};
use aya::maps::{Map, MapData};
use aya_obj::generated::{
    BPF_F_SLEEPABLE, BPF_F_UPROBE_MULTI_RETURN, bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn,
    bpf_prog_type,
};
use aya_obj::{Function, Object};
use kpx_common::capture::{Cookie, stub};

use super::classic;
use crate::lease;

const VERIFIER_LOG_BYTES: usize = 16 << 20;
/// The first half of an instruction that loads a 64-bit constant.
pub const LOAD_WIDE: u8 = 0x18;
/// Since Linux 6.13.
const BPF_TRACE_UPROBE_SESSION: u32 = 57;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AttachType {
    Classic,
    Multi,
    /// For a program that may sleep.
    SleepableMulti,
    Session,
    /// With the tracepoint's id in the kernel's BTF.
    Tracepoint(u32),
}

impl AttachType {
    fn number(self) -> u32 {
        match self {
            Self::Classic => 0,
            Self::Multi | Self::SleepableMulti => bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32,
            Self::Session => BPF_TRACE_UPROBE_SESSION,
            Self::Tracepoint(_) => bpf_attach_type::BPF_TRACE_RAW_TP as u32,
        }
    }
}

/// The probes' object, relocated against maps that are already there.
pub struct Programs {
    object: Object,
    btf: OwnedFd,
    /// In the object without cookies: the map through which stubs reach their programs.
    jumps: Option<OwnedFd>,
    next_slot: AtomicU32,
}

impl Programs {
    pub fn new(elf: &[u8], ebpf: &aya::Ebpf) -> Result<Self> {
        let mut object = Object::parse(elf)?;
        let features = aya::features()
            .btf()
            .context("the kernel cannot load BTF")?;
        let types = object
            .fixup_and_sanitize_btf(features)?
            .context("the probes have no BTF")?
            .to_bytes();
        let mut attributes = zeroed();
        attributes.__bindgen_anon_7.btf = types.as_ptr() as u64;
        attributes.__bindgen_anon_7.btf_size = types.len() as u32;
        // SAFETY: `types` outlives the call.
        let btf = unsafe { bpf(bpf_cmd::BPF_BTF_LOAD, &mut attributes) }?;

        let definitions = std::mem::take(&mut object.maps);
        let maps = definitions.iter().filter_map(|(name, definition)| {
            Some((
                name.as_str(),
                data_of(ebpf.map(name)?)?.fd().as_fd().as_raw_fd(),
                definition,
            ))
        });
        let sections: HashSet<usize> = object
            .functions
            .keys()
            .map(|&(section, _)| section)
            .collect();
        object.relocate_maps(maps, &sections)?;
        object.relocate_calls(&sections)?;
        Ok(Self {
            object,
            btf,
            jumps: descriptor_of(ebpf, "PROGRAMS")?,
            next_slot: AtomicU32::new(0),
        })
    }

    pub fn load(&self, name: &str, attach_type: AttachType) -> Result<Program> {
        let (function, licence) = self.function(name)?;
        let attempt =
            |log: &mut [u8]| load(name, function, licence, attach_type, Some(&self.btf), log);
        let fd = attempt(&mut []).map_err(|error| {
            let mut log = vec![0; VERIFIER_LOG_BYTES];
            attempt(&mut log).ok();
            let log = CStr::from_bytes_until_nul(&log)
                .unwrap_or_default()
                .to_string_lossy();
            if std::env::var_os("KPX_VERIFIER_LOG").is_some() {
                eprintln!("{log}");
            }
            anyhow!(
                "{name}: {error}: {}",
                log.lines().rev().nth(1).unwrap_or_default()
            )
        })?;
        let stub = match (&self.jumps, attach_type) {
            (Some(jumps), AttachType::Classic) => Some(self.stub_for(&fd, jumps)?),
            _ => None,
        };
        Ok(Program {
            fd,
            attach_type,
            stub,
        })
    }

    fn function(&self, name: &str) -> Result<(&Function, &CStr)> {
        let program = self
            .object
            .programs
            .get(name)
            .with_context(|| format!("no program {name}"))?;
        Ok((
            &self.object.functions[&program.function_key()],
            &program.license,
        ))
    }

    fn stub_for(&self, program: &OwnedFd, jumps: &OwnedFd) -> Result<Box<Stub>> {
        let slot = self.next_slot.fetch_add(1, Relaxed);
        set_descriptor(jumps.as_fd(), slot, program.as_fd())?;
        let (function, licence) = self.function("on_stub")?;
        let mut function = function.clone();
        replace_constant(&mut function.instructions, stub::SLOT_MARK, slot.into())?;
        Ok(Box::new(Stub {
            function,
            licence: licence.to_owned(),
        }))
    }
}

fn load(
    name: &str,
    function: &Function,
    licence: &CStr,
    attach_type: AttachType,
    btf: Option<&OwnedFd>,
    log: &mut [u8],
) -> io::Result<OwnedFd> {
    let function_info = function.func_info.func_info_bytes();
    let mut attributes = zeroed();
    // SAFETY: every bit pattern is valid in each of the union's members.
    let load = unsafe { &mut attributes.__bindgen_anon_3 };
    (load.prog_type, load.attach_btf_id) = match attach_type {
        AttachType::Tracepoint(id) => (bpf_prog_type::BPF_PROG_TYPE_TRACING as u32, id),
        _ => (bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32, 0),
    };
    load.expected_attach_type = attach_type.number();
    if attach_type == AttachType::SleepableMulti {
        load.prog_flags = BPF_F_SLEEPABLE;
    }
    load.insns = function.instructions.as_ptr() as u64;
    load.insn_cnt = function.instructions.len() as u32;
    load.license = licence.as_ptr() as u64;
    if let Some(btf) = btf {
        load.prog_btf_fd = btf.as_raw_fd() as u32;
        load.func_info = function_info.as_ptr() as u64;
        load.func_info_cnt = function.func_info.len() as u32;
        load.func_info_rec_size = function.func_info_rec_size as u32;
    }
    for (target, letter) in load
        .prog_name
        .iter_mut()
        .zip(format!("kpx_{name:.11}").bytes())
    {
        *target = letter as _;
    }
    if !log.is_empty() {
        (load.log_level, load.log_size, load.log_buf) =
            (1, log.len() as u32, log.as_mut_ptr() as u64);
    }
    // SAFETY: all the buffers named above outlive the call, and have the lengths given.
    unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
}

/// A small program that hands a cookie to another, where the kernel cannot.
struct Stub {
    function: Function,
    licence: CString,
}

impl Stub {
    fn load(&self, cookie: u64) -> io::Result<OwnedFd> {
        let mut function = self.function.clone();
        replace_constant(&mut function.instructions, stub::COOKIE_MARK, cookie)?;
        load(
            "on_stub",
            &function,
            &self.licence,
            AttachType::Classic,
            None,
            &mut [],
        )
    }
}

fn replace_constant(code: &mut [bpf_insn], mark: u64, value: u64) -> io::Result<()> {
    let halves = |number: u64| (number as i32, (number >> 32) as i32);
    let is_mark =
        |pair: &[bpf_insn]| pair[0].code == LOAD_WIDE && (pair[0].imm, pair[1].imm) == halves(mark);
    let at = code
        .windows(2)
        .position(is_mark)
        .ok_or_else(|| io::Error::other("the stub has no mark"))?;
    (code[at].imm, code[at + 1].imm) = halves(value);
    Ok(())
}

pub struct Program {
    fd: OwnedFd,
    attach_type: AttachType,
    stub: Option<Box<Stub>>,
}

/// An offset in a file, and the cookie that the program gets there.
pub type Probe = (u64, Cookie);

impl Program {
    /// Attaches to its tracepoint, until the result is closed.
    pub fn link_tracepoint(&self) -> io::Result<OwnedFd> {
        let mut attributes = zeroed();
        attributes.raw_tracepoint.prog_fd = self.fd.as_raw_fd() as u32;
        // SAFETY: the attributes hold no address.
        unsafe { bpf(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }
    }

    pub fn is_classic(&self) -> bool {
        self.attach_type == AttachType::Classic
    }

    /// Probes `file` in one process, or in all. Closing the results removes the probes.
    pub fn link(
        &self,
        file: &File,
        probes: &[Probe],
        pid: Option<u32>,
        on_return: bool,
    ) -> io::Result<Vec<OwnedFd>> {
        const LONGEST_INSTRUCTION: usize = 16;
        self.try_link(file, probes, pid, on_return)
            .or_else(|error| {
                // A rootless container's image lets root read its code, but not page it in.
                if !matches!(
                    error.raw_os_error(),
                    Some(libc::EOVERFLOW | libc::EACCES | libc::EIO)
                ) {
                    return Err(error);
                }
                for &(offset, _) in probes {
                    file.read_at(&mut [0; LONGEST_INSTRUCTION], offset)?;
                }
                self.try_link(file, probes, pid, on_return)
            })
    }

    fn try_link(
        &self,
        file: &File,
        probes: &[Probe],
        pid: Option<u32>,
        on_return: bool,
    ) -> io::Result<Vec<OwnedFd>> {
        if !lease::renew_for_change() {
            return Ok(Vec::new());
        }
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        if !self.is_classic() {
            return Ok(vec![self.link_multi(&path, probes, pid, on_return)?]);
        }
        // A function's entry comes first, and must not fire before its exits can.
        let link = |&(offset, cookie): &Probe| {
            lease::renew_for_change();
            let event = classic::open_event(&path, offset, pid, on_return)?;
            self.link_event(event, bytemuck::cast(cookie))
        };
        probes.iter().rev().map(link).collect()
    }

    /// Whether the kernel has `uprobe_multi` links whose pid means a process, and not just its first
    /// thread. The fix for that also made it refuse a negative pid before it looks at the path.
    pub fn links_whole_processes(&self) -> bool {
        let refusal = |pid| {
            let link = self.link_multi(c"/", &[(0, bytemuck::Zeroable::zeroed())], pid, false);
            link.err()?.raw_os_error()
        };
        refusal(None) == Some(libc::EBADF) && refusal(Some(u32::MAX)) == Some(libc::EINVAL)
    }

    fn link_event(&self, event: OwnedFd, cookie: u64) -> io::Result<OwnedFd> {
        if let Some(stub) = &self.stub {
            classic::attach(&event, stub.load(cookie)?.as_fd())?;
            return Ok(event);
        }
        let mut attributes = zeroed();
        attributes.link_create.__bindgen_anon_1.prog_fd = self.fd.as_raw_fd() as u32;
        attributes.link_create.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
        attributes.link_create.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
        attributes
            .link_create
            .__bindgen_anon_3
            .perf_event
            .bpf_cookie = cookie;
        // SAFETY: the attributes hold no address. The link keeps the event open.
        unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
    }

    fn link_multi(
        &self,
        path: &CStr,
        probes: &[Probe],
        pid: Option<u32>,
        on_return: bool,
    ) -> io::Result<OwnedFd> {
        let (offsets, cookies): (Vec<u64>, Vec<u64>) = probes
            .iter()
            .map(|&(offset, cookie)| (offset, bytemuck::cast::<_, u64>(cookie)))
            .unzip();
        let mut attributes = zeroed();
        attributes.link_create.__bindgen_anon_1.prog_fd = self.fd.as_raw_fd() as u32;
        attributes.link_create.attach_type = self.attach_type.number();
        // SAFETY: every bit pattern is valid in each of the union's members.
        let link = unsafe { &mut attributes.link_create.__bindgen_anon_3.uprobe_multi };
        link.path = path.as_ptr() as u64;
        link.offsets = offsets.as_ptr() as u64;
        link.cookies = cookies.as_ptr() as u64;
        link.cnt = probes.len() as u32;
        link.flags = if on_return {
            BPF_F_UPROBE_MULTI_RETURN
        } else {
            0
        };
        link.pid = pid.unwrap_or(0);
        // SAFETY: the path and both arrays outlive the call, and the arrays have `cnt` elements.
        unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
    }
}

/// Puts a program or a map into a slot of a map of such.
pub fn set_descriptor(map: BorrowedFd, slot: u32, value: BorrowedFd) -> io::Result<()> {
    let (mut attributes, value) = (zeroed(), value.as_raw_fd());
    attributes.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32;
    attributes.__bindgen_anon_2.key = &raw const slot as u64;
    attributes.__bindgen_anon_2.__bindgen_anon_1.value = &raw const value as u64;
    // SAFETY: the key and the value have such a map's sizes, and outlive the call.
    unsafe { call(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut attributes) }.map(drop)
}

pub fn descriptor_of(ebpf: &aya::Ebpf, map: &str) -> io::Result<Option<OwnedFd>> {
    let data = ebpf.map(map).and_then(data_of);
    data.map(|it| it.fd().as_fd().try_clone_to_owned())
        .transpose()
}

fn data_of(map: &Map) -> Option<&MapData> {
    match map {
        Map::Array(data)
        | Map::ArrayOfMaps(data)
        | Map::HashMap(data)
        | Map::PerCpuArray(data)
        | Map::ProgramArray(data)
        | Map::RingBuf(data) => Some(data),
        _ => None,
    }
}

pub fn zeroed() -> bpf_attr {
    // SAFETY: the union holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// The command must return a file descriptor, and the addresses in `attributes` must be valid.
pub unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes.
    let fd = unsafe { call(command, attributes) }?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// # Safety
/// The addresses in `attributes` must be valid.
unsafe fn call(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<libc::c_long> {
    let size = size_of::<bpf_attr>();
    // SAFETY: the caller vouches for the attributes.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attributes, size) };
    Ok(nix::Error::result(result)?)
}
