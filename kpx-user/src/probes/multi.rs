//! `uprobe_multi` and session links, which aya 0.14 lacks, and typed tracepoints, for which it would
//! parse all the kernel's BTF. aya makes the maps; this file loads those programs against them.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use aya::maps::{Map, MapData};
use aya_obj::Object;
use aya_obj::generated::{
    BPF_F_UPROBE_MULTI_RETURN, bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type,
};
use kpx_common::capture::Cookie;

const VERIFIER_LOG_BYTES: usize = 1 << 20;
/// Since Linux 6.13.
const BPF_TRACE_UPROBE_SESSION: u32 = 57;

#[derive(Clone, Copy)]
pub enum AttachType {
    Multi,
    Session,
    /// With the tracepoint's id in the kernel's BTF.
    Tracepoint(u32),
}

impl AttachType {
    fn number(self) -> u32 {
        match self {
            Self::Multi => bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32,
            Self::Session => BPF_TRACE_UPROBE_SESSION,
            Self::Tracepoint(_) => bpf_attach_type::BPF_TRACE_RAW_TP as u32,
        }
    }
}

/// The probes' object, relocated against maps that are already there.
pub struct Programs {
    object: Object,
    btf: OwnedFd,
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
        Ok(Self { object, btf })
    }

    pub fn load(&self, name: &str, attach_type: AttachType) -> Result<Program> {
        let program = self
            .object
            .programs
            .get(name)
            .with_context(|| format!("no program {name}"))?;
        let function = &self.object.functions[&program.function_key()];
        let function_info = function.func_info.func_info_bytes();
        let attempt = |log: &mut [u8]| {
            let mut attributes = zeroed();
            // SAFETY: every bit pattern is valid in each of the union's members.
            let load = unsafe { &mut attributes.__bindgen_anon_3 };
            (load.prog_type, load.attach_btf_id) = match attach_type {
                AttachType::Tracepoint(id) => (bpf_prog_type::BPF_PROG_TYPE_TRACING as u32, id),
                _ => (bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32, 0),
            };
            load.expected_attach_type = attach_type.number();
            load.insns = function.instructions.as_ptr() as u64;
            load.insn_cnt = function.instructions.len() as u32;
            load.license = program.license.as_ptr() as u64;
            load.prog_btf_fd = self.btf.as_raw_fd() as u32;
            load.func_info = function_info.as_ptr() as u64;
            load.func_info_cnt = function.func_info.len() as u32;
            load.func_info_rec_size = function.func_info_rec_size as u32;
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
        };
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
        Ok(Program { fd, attach_type })
    }
}

pub struct Program {
    fd: OwnedFd,
    attach_type: AttachType,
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

    /// Probes `file` in one process, or in all. Closing the result removes the probes.
    pub fn link(
        &self,
        file: &File,
        probes: &[Probe],
        pid: Option<u32>,
        on_return: bool,
    ) -> io::Result<OwnedFd> {
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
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

fn data_of(map: &Map) -> Option<&MapData> {
    match map {
        Map::Array(data) | Map::ArrayOfMaps(data) | Map::HashMap(data) | Map::PerCpuArray(data) => {
            Some(data)
        }
        _ => None,
    }
}

fn zeroed() -> bpf_attr {
    // SAFETY: the union holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// The command must return a file descriptor, and the addresses in `attributes` must be valid.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            &raw mut *attributes,
            size_of::<bpf_attr>(),
        )
    };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
