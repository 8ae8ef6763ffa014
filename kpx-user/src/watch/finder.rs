//! Finds the host's jobs in /proc, and looks into each process only while it is new.
//!
//! A job's id and owner decide where root writes and who may read it, so neither comes from anything that the job can
//! set. The id is that of a `slurmstepd` above the process, or of its control group.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;

use kpx_capture::job::identity::{RankIdentity, environment};
use kpx_capture::job::{cgroup, discovery};
use procfs::process::{Process, Stat, StatFlags};
use regex_lite::Regex;
use rustc_hash::FxHashMap;

use super::new_pids::{NewPids, PidChanges};
use crate::cluster::selection::is_named;

const STEP_DAEMON: &str = "slurmstepd";
/// The programs that start steps, up to any dot in their names. They only wait, and their code is dear to read.
const LAUNCHERS: [&str; 8] = [
    "srun",
    "mpirun",
    "mpiexec",
    "orterun",
    "prterun",
    "orted",
    "prted",
    "hydra_pmi_proxy",
];
/// A process is examined when it is first seen, and again once it has lived a second, by when it has its own program.
/// One that may yet exec a program with a wanted name is examined whenever its age has doubled, or after so many looks.
const MOST_LOOKS_APART: u64 = 256;

#[derive(Clone, PartialEq, Eq)]
enum Role {
    Outsider,
    /// The kernel's threads, and kpx's own processes.
    Ignored,
    /// With whether it is the step that only holds a place for ssh sessions.
    StepDaemon(String, bool),
    /// A daemon's child, which has yet to exec its task.
    StartingTask(String, bool),
    Member(String),
}

struct KnownProcess {
    /// It tells the process from an earlier one with its pid.
    start_ticks: u64,
    role: Role,
    /// The looks at which it was last examined, and is to be again.
    examined: u64,
    due: u64,
    is_offered: bool,
}

#[derive(Default)]
pub struct FoundJob {
    /// Of its first process.
    pub uid: Option<u32>,
    pub cpus: Option<u32>,
    pub has_opted_out: bool,
    pub has_steps: bool,
    /// The processes that have lived a second, and their siblings, until they are taken.
    pub new_pids: Vec<u32>,
    /// Within a look: the new ones, each with its parent and whether it has lived so long.
    unoffered: Vec<(u32, u32, bool)>,
    /// All of them, with Slurm's daemons.
    pids: Vec<u32>,
}

pub struct JobFinder {
    pattern: Option<Regex>,
    host: String,
    new_pids: NewPids,
    looks: u64,
    processes: FxHashMap<u32, KnownProcess>,
    /// By id.
    pub jobs: BTreeMap<String, FoundJob>,
}

impl JobFinder {
    pub fn new(pattern: Option<Regex>, host: String) -> std::io::Result<Self> {
        Ok(Self {
            pattern,
            host,
            new_pids: NewPids::new()?,
            looks: 0,
            processes: FxHashMap::default(),
            jobs: BTreeMap::new(),
        })
    }

    /// Brings `jobs` up to date.
    pub fn look(&mut self) -> std::io::Result<()> {
        self.looks += 1;
        let PidChanges {
            mut candidates,
            listed,
        } = self.new_pids.look()?;
        if let Some(listed) = listed {
            self.processes
                .retain(|pid, _| listed.binary_search(pid).is_ok());
            candidates.extend(
                listed
                    .into_iter()
                    .filter(|it| !self.processes.contains_key(it)),
            );
        }
        candidates.extend(
            self.processes
                .iter()
                .filter(|it| it.1.due <= self.looks)
                .map(|it| *it.0),
        );
        candidates.sort_unstable();
        candidates.dedup();
        candidates.into_iter().for_each(|pid| self.examine(pid));
        self.jobs.retain(|id, job| {
            // A step's ranks go in together, though some have started a little later.
            let parents =
                BTreeSet::from_iter(job.unoffered.iter().filter(|it| it.2).map(|it| it.1));
            for (pid, ..) in job.unoffered.drain(..).filter(|it| parents.contains(&it.1)) {
                self.processes
                    .entry(pid)
                    .and_modify(|it| it.is_offered = true);
                job.new_pids.push(pid);
            }
            let is_its = |pid: &u32| {
                self.processes
                    .get(pid)
                    .is_some_and(|it| it.role.job() == Some(id))
            };
            job.pids.retain(is_its);
            job.new_pids.retain(is_its);
            let first_alive = job.pids.iter().position(|&pid| discovery::is_alive(pid));
            job.pids.drain(..first_alive.unwrap_or(0));
            first_alive.is_some()
        });
        Ok(())
    }

    /// For a worker that takes the place of another.
    pub fn offer_again(&mut self, id: &str) {
        for known in self
            .processes
            .values_mut()
            .filter(|it| it.role.job().is_some_and(|it| it == id))
        {
            (known.due, known.is_offered) = (0, false);
        }
    }

    fn examine(&mut self, pid: u32) {
        let found = Process::new(pid as i32)
            .and_then(|it| Ok((it.stat()?, it)))
            .ok();
        // Only a thread signals nobody at its end.
        let Some((stat, process)) =
            found.filter(|it| it.0.exit_signal != Some(-1) && discovery::is_running(&it.0))
        else {
            self.processes.remove(&pid);
            return;
        };
        let new = || KnownProcess {
            start_ticks: stat.starttime,
            role: Role::Outsider,
            examined: 0,
            due: 0,
            is_offered: false,
        };
        let known = self
            .processes
            .remove(&pid)
            .filter(|it| it.start_ticks == stat.starttime);
        let known = self
            .processes
            .entry(pid)
            .insert_entry(known.unwrap_or_else(new))
            .into_mut();
        if known.due > self.looks
            || std::mem::replace(&mut known.examined, self.looks) == self.looks
        {
            return;
        }
        let parent = stat.ppid as u32;
        if parent != 0
            && self
                .processes
                .get(&parent)
                .is_none_or(|it| it.due <= self.looks && it.examined < self.looks)
        {
            self.examine(parent);
        }
        let (role, age_s) = (
            self.role_of(&process, &stat),
            discovery::age_ns(&stat) / 1_000_000_000,
        );
        // These are root's, in any user's job.
        let is_slurms = matches!(self.role(parent), Role::StepDaemon(_, true))
            && stat.comm == "sleep"
            || stat.comm.starts_with("sshd");
        let Some(known) = self.processes.get_mut(&pid) else {
            return;
        };
        known.due = match role {
            Role::Ignored => u64::MAX,
            _ if age_s == 0 || matches!(role, Role::StartingTask(..)) => self.looks + 1,
            Role::Outsider if self.pattern.is_some() => self.looks + age_s.min(MOST_LOOKS_APART),
            _ => u64::MAX,
        };
        if let Some(id) = role.job() {
            let job = self.jobs.entry(id.clone()).or_default();
            if let Err(place) = job.pids.binary_search(&pid) {
                job.pids.insert(place, pid);
            }
            if matches!(role, Role::Member(_)) && !is_slurms {
                let is_launcher =
                    LAUNCHERS.contains(&stat.comm.split('.').next().unwrap_or_default());
                job.read_variables(pid);
                job.has_steps |= is_launcher;
                if !is_launcher && !known.is_offered {
                    job.uid = job
                        .uid
                        .or_else(|| Some(process.status().ok()?.ruid).filter(|_| age_s > 0));
                    job.unoffered.push((pid, parent, age_s > 0));
                }
            }
        }
        known.role = role;
    }

    fn role(&self, pid: u32) -> Role {
        self.processes
            .get(&pid)
            .map_or(Role::Outsider, |it| it.role.clone())
    }

    fn role_of(&self, process: &Process, stat: &Stat) -> Role {
        let (pid, own) = (stat.pid as u32, std::process::id());
        if stat.flags & StatFlags::PF_KTHREAD.bits() != 0 || [pid, stat.ppid as u32].contains(&own)
        {
            return Role::Ignored;
        }
        let daemon = (stat.comm == STEP_DAEMON)
            .then(|| step_of(process))
            .flatten();
        match (daemon, self.role(stat.ppid as u32), self.role(pid)) {
            (Some((id, is_extern)), Role::StepDaemon(..), _) => Role::StartingTask(id, is_extern),
            (Some((id, is_extern)), ..) => Role::StepDaemon(id, is_extern),
            (None, Role::StepDaemon(id, _) | Role::StartingTask(id, _) | Role::Member(id), _)
            | (None, _, Role::Member(id)) => Role::Member(id),
            _ => {
                let named = || {
                    self.pattern
                        .as_ref()
                        .filter(|it| is_named(process, it))
                        .and_then(|_| self.name_for(stat))
                };
                let id = cgroup::slurm_job(process)
                    .map(|it| it.to_string())
                    .or_else(named);
                id.map_or(Role::Outsider, Role::Member)
            }
        }
    }

    /// The same for all the ranks of a launch, and again after a restart of the service.
    fn name_for(&self, stat: &Stat) -> Option<String> {
        let (identity, uid) = (
            RankIdentity::of(stat.pid as u32),
            discovery::owner(stat.pid as u32)?,
        );
        if let Some(key) = identity.launch_key() {
            return Some(format!("mpi-{uid}-{key:016x}"));
        }
        let parent = |it: &Stat| Process::new(it.ppid).and_then(|it| it.stat()).ok();
        let is_launcher = |it: &Stat| RankIdentity::of(it.pid as u32) != identity;
        let ancestors = std::iter::successors(parent(stat), parent).take(self.processes.len());
        let launcher = identity
            .world_rank
            .and_then(|_| ancestors.into_iter().find(is_launcher));
        let first = launcher
            .as_ref()
            .filter(|it| discovery::owner(it.pid as u32) == Some(uid))
            .unwrap_or(stat);
        Some(format!("{}-{}-{}", self.host, first.pid, first.starttime))
    }
}

impl Role {
    fn job(&self) -> Option<&String> {
        match self {
            Self::StepDaemon(id, _) | Self::StartingTask(id, _) | Self::Member(id) => Some(id),
            Self::Outsider | Self::Ignored => None,
        }
    }
}

/// The job of a real `slurmstepd`, and whether its step is the external one. Anyone can give a process that name and title.
fn step_of(process: &Process) -> Option<(String, bool)> {
    let program = process.exe().ok()?;
    let is_real =
        program.file_name()?.to_str()?.starts_with(STEP_DAEMON) && process.status().ok()?.ruid == 0;
    parse_title(&process.cmdline().ok().filter(|_| is_real)?.join(" "))
}

fn parse_title(title: &str) -> Option<(String, bool)> {
    let (id, step) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    Some((
        id.parse::<u64>().ok()?.to_string(),
        step.starts_with("extern"),
    ))
}

impl FoundJob {
    fn read_variables(&mut self, pid: u32) {
        let variables = environment(pid).unwrap_or_default();
        let variable = |name| variables.get(OsStr::new(name))?.to_str();

        self.cpus = self
            .cpus
            .max(variable("SLURM_CPUS_ON_NODE").and_then(|it| it.parse().ok()));
        self.has_opted_out |= variable("KPX_WATCH") == Some("0");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemons_title_gives_only_a_number() {
        let id = |title| parse_title(title).map(|it| it.0);
        for title in [
            "slurmstepd: [71.batch]",
            "slurmstepd: [71.0+1]",
            "slurmstepd: [71.extern stepmgr]",
        ] {
            assert_eq!(id(title).as_deref(), Some("71"));
        }
        for title in [
            "slurmstepd: [../etc.0]",
            "slurmstepd infinity",
            "slurmstepd: [.0]",
        ] {
            assert_eq!(id(title), None);
        }
    }
}
