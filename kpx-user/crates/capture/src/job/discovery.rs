//! Turns the pids that the user gave into the processes to watch.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use kpx_binary::objects::Object;
use kpx_binary::process::live_thread;
use nix::time::ClockId;
use procfs::process::{Process, Stat, StatFlags, all_processes};
use rustc_hash::FxHashMap;

use super::identity::RankIdentity;

/// The process that a pid or thread id names.
pub fn process_of(pid: u32) -> Result<u32> {
    let missing =
        |_| anyhow!("no process has pid {pid}; find the launcher's or a rank's with `pgrep`");
    let process = Process::new(pid as i32).map_err(missing)?;
    let stat = process.stat().map_err(missing)?;
    let is_kernel_thread = stat.flags & StatFlags::PF_KTHREAD.bits() != 0;
    ensure!(
        !is_kernel_thread,
        "pid {pid} is a kernel thread; name a program's pid"
    );
    ensure!(
        is_alive(pid),
        "process {pid} has already exited; name a running one"
    );
    let pid = process.status().map_err(missing)?.tgid as u32;
    ensure!(
        pid != std::process::id(),
        "pid {pid} is kpx-trace itself; name the job's pid"
    );
    Ok(pid)
}

pub fn is_alive(pid: u32) -> bool {
    let stat = Process::new(pid as i32).and_then(|process| process.stat());
    stat.is_ok_and(|stat| is_running(&stat))
}

/// A zombie's other threads may still run.
pub fn is_running(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1
}

/// Of the clock in which /proc counts.
pub(crate) fn nanoseconds(ticks: u64) -> u64 {
    ticks * (1_000_000_000 / procfs::ticks_per_second())
}

pub fn age_ns(stat: &Stat) -> u64 {
    let since_boot = ClockId::CLOCK_BOOTTIME
        .now()
        .map_or(Duration::ZERO, Duration::from);
    (since_boot.as_nanos() as u64).saturating_sub(nanoseconds(stat.starttime))
}

/// The user who may look into a process. That is root if it has changed its rights, as a setuid program has.
pub fn owner(pid: u32) -> Option<u32> {
    let environment = format!("/proc/{}/environ", live_thread(pid as i32));
    Some(std::fs::metadata(environment).ok()?.uid())
}

/// The host's processes at one moment, without the tracer.
pub struct ProcessTree {
    parents: FxHashMap<u32, u32>,
    children: FxHashMap<u32, Vec<u32>>,
}

impl ProcessTree {
    pub fn read() -> Result<Self> {
        let mut tree = Self {
            parents: FxHashMap::default(),
            children: FxHashMap::default(),
        };
        for stat in all_processes()?.filter_map(|process| process.ok()?.stat().ok()) {
            let (pid, parent) = (stat.pid as u32, stat.ppid as u32);
            if pid != std::process::id() && stat.flags & StatFlags::PF_KTHREAD.bits() == 0 {
                tree.parents.insert(pid, parent);
                tree.children.entry(parent).or_default().push(pid);
            }
        }
        Ok(tree)
    }

    pub fn parent(&self, pid: u32) -> Option<u32> {
        self.parents.get(&pid).copied()
    }

    /// The processes and all below them, each after its parent.
    pub fn with_descendants(&self, roots: &[u32]) -> Vec<u32> {
        let mut seen: BTreeSet<u32> = roots.iter().copied().collect();
        let mut found: Vec<u32> = seen.iter().copied().collect();
        let mut next = 0;
        while let Some(&pid) = found.get(next) {
            found.extend(
                self.children
                    .get(&pid)
                    .into_iter()
                    .flatten()
                    .filter(|&&child| seen.insert(child)),
            );
            next += 1;
        }
        found
    }

    /// The processes given, and for each that is a rank, the topmost process of every rank of its
    /// job on this host.
    pub fn with_fellow_ranks(&self, pids: &[u32]) -> Vec<u32> {
        let mut roots: BTreeSet<u32> = pids.iter().copied().collect();
        let mut launchers = BTreeSet::new();
        for &pid in pids {
            let identity = RankIdentity::of(pid);
            let Some(launcher) = self
                .launcher_of(pid, &identity)
                .filter(|&launcher| launchers.insert(launcher))
            else {
                continue;
            };
            let is_fellow = |other: &u32| {
                let other = RankIdentity::of(*other);
                (other.rank_variable, other.job) == (identity.rank_variable, identity.job)
            };
            roots.extend(
                self.children
                    .get(&launcher)
                    .into_iter()
                    .flatten()
                    .copied()
                    .filter(is_fellow),
            );
        }
        roots.into_iter().collect()
    }

    /// The nearest ancestor that is not a wrapper of the same rank.
    fn launcher_of(&self, pid: u32, identity: &RankIdentity) -> Option<u32> {
        identity.world_rank?;
        std::iter::successors(self.parent(pid), |&ancestor| self.parent(ancestor))
            .take(self.parents.len())
            .find(|&ancestor| RankIdentity::of(ancestor) != *identity)
            // Orphans of different jobs all belong to init.
            .filter(|&launcher| launcher > 1 || identity.job.is_some())
    }
}

/// Whether a process for which `is_ours` does not hold has this object's code mapped.
pub(crate) fn is_mapped_by_outsider(object: &Object, is_ours: impl Fn(u32) -> bool) -> bool {
    let (Some(Ok(file)), Ok(processes)) = (
        object.file.as_ref().map(std::fs::File::metadata),
        all_processes(),
    ) else {
        return true;
    };
    // The device that `maps` shows differs from `stat`'s on overlays, and a false match is harmless.
    let maps_it = |process: &Process| {
        let is_code = |map: &procfs::process::MemoryMap| {
            map.perms.contains(procfs::process::MMPermissions::EXECUTE)
        };
        process.maps().is_ok_and(|maps| {
            maps.iter()
                .any(|map| map.inode == file.ino() && is_code(map))
        })
    };
    processes
        .flatten()
        .any(|process| !is_ours(process.pid as u32) && maps_it(&process))
}
