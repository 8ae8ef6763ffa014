//! What the running kernel allows, and where it keeps the fields that the probes read.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use kpx_common::settings::{KernelOffsets, PathOffsets, TcpOffsets};

use super::btf::Btf;

const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

const THREAD_POINTER: &str = if cfg!(target_arch = "aarch64") {
    "thread.uw.tp_value"
} else {
    "thread.fsbase"
};

const USAGE_FIELDS: [&str; 8] = [
    "min_flt",
    "maj_flt",
    "ioac.rchar",
    "ioac.wchar",
    "ioac.read_bytes",
    "ioac.write_bytes",
    "ioac.syscr",
    "ioac.syscw",
];

/// What `--without` can take away, to try the paths for kernels that lack it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize,
)]
pub enum Feature {
    Btf,
    Sessions,
    /// `uprobe_multi` links, and so sessions too.
    Multi,
    /// And with them all else that RHEL 8 lacks in its probes.
    Cookies,
    SocketTracepoints,
    /// Without it, sampling can freeze the host.
    UsercopyFix,
    /// The right to load probes, and that to open perf events.
    Bpf,
    PerfEvents,
}

/// The inode of the tracer's pid namespace; 0 for the initial one.
pub fn pid_namespace() -> Result<u32> {
    let inode = std::fs::metadata("/proc/self/ns/pid")
        .context("cannot read /proc; mount it")?
        .ino();
    Ok(if inode == INITIAL_PID_NAMESPACE {
        0
    } else {
        inode as u32
    })
}

/// The offsets, and the ids of those of these tracepoints that the kernel has.
pub fn read_btf(
    tracepoints: &[&str],
    without: &[Feature],
) -> Result<(KernelOffsets, Vec<Option<u32>>)> {
    let missing = || {
        format!(
            "the kernel has no usable BTF in {BTF_PATH}; boot one built with CONFIG_DEBUG_INFO_BTF"
        )
    };
    ensure!(!without.contains(&Feature::Btf), missing());
    let bytes = std::fs::read(BTF_PATH).with_context(missing)?;
    let types = Btf::parse(&bytes).with_context(missing)?;
    let ids = tracepoints.iter().map(|name| types.tracepoint(name));
    Ok((offsets(&types)?, ids.collect()))
}

fn offsets(types: &Btf) -> Result<KernelOffsets> {
    let field = |structure: &str, path: &str| {
        types.offset_of(structure, path).with_context(|| {
            format!("this kernel's {structure} has no field {path}; please report its version")
        })
    };
    let task = |path| field("task_struct", path);
    let tcp = |path| field("tcp_sock", path);
    // A `sock_common` starts a `sock`, which starts a `tcp_sock`.
    let common = |path| field("sock_common", path);
    Ok(KernelOffsets {
        task_pid: task("pid")?,
        task_tgid: task("tgid")?,
        task_state: task("__state").or_else(|_| task("state"))?,
        task_comm: task("comm")?,
        task_exit_code: task("exit_code")?,
        task_group_leader: task("group_leader")?,
        task_thread_pid: task("thread_pid")?,
        task_thread_pointer: task(THREAD_POINTER)?,
        task_stack: task("stack")?,
        task_start_time: task("start_time")?,
        task_ptrace: task("ptrace")?,
        task_seccomp_mode: task("seccomp.mode").unwrap_or(0),
        task_signal: task("signal")?,
        signal_live: field("signal_struct", "live")?,
        signal_peak_pages: field("signal_struct", "maxrss")?,
        task_mm: task("mm")?,
        mm_start_stack: field("mm_struct", "start_stack")?,
        mm_exec_vm: field("mm_struct", "exec_vm")?,
        pid_level: field("pid", "level")?,
        pid_numbers: field("pid", "numbers")?,
        upid_size: types.size_of("upid").context("this kernel has no upid")?,
        upid_namespace: field("upid", "ns")?,
        namespace_inode: field("pid_namespace", "ns.inum")?,
        task_usage: USAGE_FIELDS.map(|path| task(path).unwrap_or(0)),
        task_files: task("files")?,
        files_table: field("files_struct", "fdt")?,
        table_length: field("fdtable", "max_fds")?,
        table_files: field("fdtable", "fd")?,
        file_inode: field("file", "f_inode")?,
        inode_mode: field("inode", "i_mode")?,
        inode_number: field("inode", "i_ino")?,
        file_flags: field("file", "f_flags")?,
        paths: PathOffsets {
            file_path: field("file", "f_path")?,
            task_fs: task("fs")?,
            fs_working_folder: field("fs_struct", "pwd")?,
            path_mount: field("path", "mnt")?,
            path_entry: field("path", "dentry")?,
            entry_parent: field("dentry", "d_parent")?,
            entry_name: field("dentry", "d_name")? + field("qstr", "name")?,
            entry_hash: field("dentry", "d_name")? + field("qstr", "hash_len")?,
            mount_inner: field("mount", "mnt")?,
            mount_root: field("mount", "mnt.mnt_root")?,
            mount_parent: field("mount", "mnt_parent")?,
            mount_point: field("mount", "mnt_mountpoint")?,
        },
        tcp: TcpOffsets {
            family: common("skc_family")?,
            kind: field("sock", "sk_type")?,
            protocol: field("sock", "sk_protocol")?,
            socket: field("sock", "sk_socket")?,
            socket_file: field("socket", "file")?,
            ports: [common("skc_num")?, common("skc_dport")?],
            addresses: [common("skc_rcv_saddr")?, common("skc_daddr")?],
            addresses_v6: ["skc_v6_rcv_saddr", "skc_v6_daddr"].map(|it| common(it).unwrap_or(0)),
            delivered: [tcp("bytes_acked")?, tcp("bytes_received")?],
            sequences: [tcp("write_seq")?, tcp("copied_seq")?],
            arrived: tcp("rcv_nxt")?,
            flags: common("skc_flags")?,
            retransmissions: tcp("total_retrans")?,
            smoothed_rtt: tcp("srtt_us")?,
        },
    })
}
