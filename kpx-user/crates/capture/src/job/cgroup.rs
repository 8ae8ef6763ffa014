//! What a process's control group says about its CPU quota, its memory limit and its Slurm job.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use kpx_records::wording::bytes;
use procfs::ProcessCGroup;
use procfs::process::Process;

/// What a tracer takes with its probes and rings, and more for each rank.
const TRACER_BYTES: u64 = 128 << 20;
const BYTES_PER_RANK: u64 = 1 << 20;
/// The files with a group's limit and its use, and the counter of the cache that it can give up.
const MEMORY_FILES: [[&str; 3]; 2] = [
    ["memory.max", "memory.current", "inactive_file "],
    [
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file ",
    ],
];

/// A tracer that runs within a job's allocation shares its memory limit, and could get a rank killed.
pub fn check_headroom(pids: &[u32]) -> Result<()> {
    let needed = TRACER_BYTES + BYTES_PER_RANK * pids.len() as u64;
    let jobs = pids.first().and_then(|&it| group(it, "memory"));
    let Some(((mount, own), (_, jobs))) = group(std::process::id(), "memory").zip(jobs) else {
        return Ok(());
    };
    let shared = (own.ancestors()).filter(|it| it.starts_with(&mount) && jobs.starts_with(it));
    match shared.filter_map(headroom).min() {
        Some(left) if left < needed => bail!(
            "kpx would share the job's memory limit, which leaves {} of the {} that it needs; start it outside the job, on a cluster with --ssh ssh",
            bytes(left),
            bytes(needed)
        ),
        _ => Ok(()),
    }
}

fn headroom(folder: &Path) -> Option<u64> {
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).ok();
    let number = |text: &str| text.trim().parse::<u64>().ok();
    MEMORY_FILES.into_iter().find_map(|[limit, used, cache]| {
        let counters = read("memory.stat")?;
        let cached = counters
            .lines()
            .find_map(|it| number(it.strip_prefix(cache)?));
        let kept = number(&read(used)?)?.saturating_sub(cached?);
        Some(number(&read(limit)?)?.saturating_sub(kept))
    })
}

/// Whether the process's group, or one above it, has ever run out of its quota.
pub fn has_been_throttled(pid: u32) -> bool {
    let is_throttled = |folder: &Path| {
        let counters = std::fs::read_to_string(folder.join("cpu.stat")).unwrap_or_default();
        let mut periods = counters
            .lines()
            .filter_map(|it| it.strip_prefix("nr_throttled "));
        periods.any(|periods| periods != "0")
    };
    group(pid, "cpu").is_some_and(|(mount, folder)| {
        let mut groups = folder.ancestors().take_while(|it| it.starts_with(&mount));
        groups.any(is_throttled)
    })
}

/// The job in whose group Slurm has put a process. Only root can make such a group.
pub fn slurm_job(process: &Process) -> Option<u64> {
    process.cgroups().ok()?.0.into_iter().find_map(|group| {
        let (id, pathname) = slurm_group(&group.pathname)?;
        let (_, folder) = locate(&ProcessCGroup { pathname, ..group })?;
        (folder.metadata().ok()?.uid() == 0).then_some(id)
    })
}

/// The job's id and its group. Version 1 has `/slurm/uid_U/job_J/…`, and version 2 `…/slurmstepd.scope/job_J/…`.
fn slurm_group(path: &str) -> Option<(u64, String)> {
    let (above, below) = path
        .split_once("/job_")
        .filter(|it| it.0.contains("slurm"))?;
    let id = below.split('/').next()?;
    Some((id.parse().ok()?, format!("{above}/job_{id}")))
}

/// Where the hierarchy with a controller is mounted, and the process's folder in it.
fn group(pid: u32, controller: &str) -> Option<(PathBuf, PathBuf)> {
    let groups = Process::new(pid as i32).ok()?.cgroups().ok()?.0;
    let version_1 = groups
        .iter()
        .find(|it| it.controllers.iter().any(|it| it == controller));
    locate(version_1.or_else(|| groups.iter().find(|it| it.hierarchy == 0))?)
}

fn locate(group: &ProcessCGroup) -> Option<(PathBuf, PathBuf)> {
    let mounts = Process::myself().ok()?.mountinfo().ok()?;
    mounts.into_iter().find_map(|mount| {
        let fits = match group.controllers.first() {
            Some(it) => mount.fs_type == "cgroup" && mount.super_options.contains_key(it),
            None => mount.fs_type == "cgroup2",
        };
        let below = group.pathname.strip_prefix(&mount.root).filter(|_| fits)?;
        let folder = mount.mount_point.join(below.trim_start_matches('/'));
        Some((mount.mount_point, folder))
    })
}
