//! The capabilities that stand in for root. Neither a command that can do without them, nor one that
//! kpx launches, keeps them.

use anyhow::{Context, Result, ensure};
use caps::Capability::{
    CAP_BPF, CAP_CHECKPOINT_RESTORE, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_PERFMON,
    CAP_SYS_ADMIN, CAP_SYS_NICE, CAP_SYS_PTRACE,
};
use caps::{CapSet, Capability};
use nix::unistd::Uid;

#[derive(Clone, Copy)]
pub struct NeededCapability {
    pub capability: Capability,
    /// An older capability that includes it.
    broader: Option<Capability>,
    pub purpose: &'static str,
}

const fn need(
    capability: Capability,
    broader: Option<Capability>,
    purpose: &'static str,
) -> NeededCapability {
    NeededCapability {
        capability,
        broader,
        purpose,
    }
}

const MEMORY: NeededCapability = need(CAP_SYS_PTRACE, None, "to read a job's memory");
const FILES: NeededCapability = need(
    CAP_CHECKPOINT_RESTORE,
    Some(CAP_SYS_ADMIN),
    "to open the files that a job maps",
);

pub const TRACING: [NeededCapability; 5] = [
    need(CAP_BPF, Some(CAP_SYS_ADMIN), "to load the probes"),
    need(
        CAP_PERFMON,
        Some(CAP_SYS_ADMIN),
        "to attach the probes and the timer",
    ),
    MEMORY,
    FILES,
    need(CAP_SYS_NICE, None, "to shed probes in time on a full host"),
];
pub(crate) const OTHER_USERS: NeededCapability = need(
    CAP_DAC_READ_SEARCH,
    Some(CAP_DAC_OVERRIDE),
    "to trace other users' jobs",
);

impl NeededCapability {
    pub(crate) fn is_met(&self) -> bool {
        let mut either = self.broader.into_iter().chain([self.capability]);
        either.any(|it| caps::has_cap(None, CapSet::Effective, it).unwrap_or(false))
    }
}

pub fn are_met(needs: &[NeededCapability]) -> bool {
    needs.iter().all(NeededCapability::is_met)
}

pub(crate) fn unmet_names(needs: &[NeededCapability]) -> String {
    let missing = needs.iter().filter(|it| !it.is_met());
    Vec::from_iter(missing.map(|it| it.capability.to_string())).join(", ")
}

/// Otherwise a job whose files cannot be opened would look like one that never calls MPI.
pub fn check_reach(pid: u32) -> Result<()> {
    let listing = std::fs::read_dir(format!("/proc/{pid}/map_files"));
    ensure!(
        !listing.is_err_and(|it| it.kind() == std::io::ErrorKind::PermissionDenied),
        "process {pid} is another user's; run kpx-trace with sudo, or give it {}",
        OTHER_USERS.capability
    );
    Ok(())
}

/// Capabilities belong to a thread, so this comes before any other starts. Root stays root.
pub fn give_up() -> Result<()> {
    if !Uid::effective().is_root() {
        caps::clear(None, CapSet::Permitted).context("cannot give up the capabilities")?;
    }
    Ok(())
}

/// Of a user's capabilities, these are the ones that could outlast an exec.
pub(crate) fn pass_none_on() -> std::io::Result<()> {
    caps::clear(None, CapSet::Inheritable).map_err(|_| std::io::ErrorKind::PermissionDenied.into())
}
