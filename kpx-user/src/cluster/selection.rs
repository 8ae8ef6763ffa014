//! Finds a cluster job's processes on this host.

use std::collections::BTreeSet;
use std::ffi::OsStr;

use anyhow::{Result, ensure};
use kpx_capture::job::caller;
use kpx_capture::job::discovery::ProcessTree;
use kpx_capture::job::identity::{RankIdentity, environment};
use procfs::process::{MMapPath, Process, StatFlags, all_processes};
use regex_lite::Regex;

use super::protocol::RankSelector;

fn maps_mpi(process: &Process) -> bool {
    let is_mpi = |path: &MMapPath| matches!(path, MMapPath::Path(path) if path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"libmpi")));
    process
        .maps()
        .is_ok_and(|maps| maps.iter().any(|it| is_mpi(&it.pathname)))
}

/// The kernel cuts a process's name at 15 bytes, so the executable's counts too.
pub fn is_named(process: &Process, pattern: &Regex) -> bool {
    let is_program = |flags: u32| flags & StatFlags::PF_KTHREAD.bits() == 0;
    let Ok(stat) = process.stat() else {
        return false;
    };
    let executable = process.exe().unwrap_or_default();
    let full = executable.file_name().unwrap_or_default().to_string_lossy();
    is_program(stat.flags)
        && stat.state != 'Z'
        && (pattern.is_match(&stat.comm) || full.starts_with(&stat.comm) && pattern.is_match(&full))
}

/// A batch script, `srun` and `sleep` take less.
const LEAST_WORKED_TICKS: u64 = 10;

fn variable(process: &Process, name: &str) -> Option<String> {
    environment(process.pid as u32)?
        .remove(OsStr::new(name))?
        .into_string()
        .ok()
}

/// Keeps those that pass a test, if any does.
fn prefer(processes: &mut Vec<Process>, test: impl Fn(&Process) -> bool) {
    let (passed, rest): (Vec<_>, Vec<_>) = processes.drain(..).partition(test);
    *processes = if passed.is_empty() { rest } else { passed };
}

pub fn find(selector: &RankSelector, tree: &ProcessTree) -> Result<Vec<u32>> {
    // Under Slurm, the agent's own shell belongs to the job.
    let parent = std::os::unix::process::parent_id();
    let own: BTreeSet<u32> = std::iter::successors(Some(parent), |&it| tree.parent(it))
        .take(1000)
        .chain([std::process::id()])
        .collect();
    let all = all_processes()?
        .flatten()
        .filter(|it| !own.contains(&(it.pid as u32)));
    let mut found: Vec<Process> = match selector {
        RankSelector::Name(pattern) => {
            let pattern = Regex::new(pattern)?;
            all.filter(|it| is_named(it, &pattern)).collect()
        }
        RankSelector::SlurmJob { ids, step } => {
            let is_in_job = |it: &Process| {
                variable(it, "SLURM_JOB_ID").is_some_and(|id| ids.contains(&id))
                    && (step.is_none() || variable(it, "SLURM_STEP_ID") == *step)
            };
            // A batch script may run a program without srun.
            let is_program = |it: &Process| {
                RankIdentity::of(it.pid as u32).world_rank.is_some()
                    || it.stat().is_ok_and(|it| it.utime >= LEAST_WORKED_TICKS)
            };
            all.filter(|it| is_in_job(it) && is_program(it)).collect()
        }
    };
    if let Some(own) = caller::uid() {
        prefer(&mut found, |it| it.uid().is_ok_and(|uid| uid == own));
    }
    let identity = |it: &Process| RankIdentity::of(it.pid as u32);
    prefer(&mut found, |it| identity(it).world_rank.is_some());
    prefer(&mut found, maps_mpi);
    let pids: BTreeSet<u32> = found.iter().map(|it| it.pid as u32).collect();
    // A rank's own children have its number too.
    found.retain(|it| {
        tree.parent(it.pid as u32)
            .is_none_or(|parent| !pids.contains(&parent))
    });
    let ranks: Vec<_> = found
        .iter()
        .map(identity)
        .filter_map(|it| Some((it.job, it.world_rank?)))
        .collect();
    let is_one_job = BTreeSet::from_iter(&ranks).len() == ranks.len()
        && ranks.windows(2).all(|it| it[0].0 == it[1].0);
    ensure!(
        is_one_job,
        "the ranks of several jobs or job steps match; narrow --name, name one with --slurm-job JOB.STEP, or attach to one with -p"
    );
    Ok(found.iter().map(|it| it.pid as u32).collect())
}
