//! Chooses how to see the job's threads, by the tracer's rights.

use anyhow::{Result, ensure};
use kpx_records::KernelSource;

use super::event::monotonic_ns;
use super::settings::TraceSettings;
use crate::host_check::kernel_source;
use crate::job::privileges;
use crate::probes::costs::ProbeCosts;
use crate::probes::loader::Probes;
use crate::probes::rings::Rings;
use crate::probes::{calibration, usercopy_bug};
use crate::unprivileged::{UnprivilegedEvents, sample_own_thread};

pub enum KernelEvents {
    Probes(Rings),
    Unprivileged(Box<UnprivilegedEvents>),
}

impl KernelEvents {
    pub fn open(
        request: &TraceSettings,
    ) -> Result<(Self, KernelSource, Option<Probes>, ProbeCosts)> {
        let source = kernel_source(&request.without);
        if source != KernelSource::Probes {
            ensure!(
                request.count.is_empty() && !request.memory,
                "--count and --memory need root, or else {}; run kpx-trace with sudo, or see `kpx-trace doctor`",
                privileges::unmet_names(&privileges::TRACING)
            );
            let costs = calibration::measure_without_probes(
                (source == KernelSource::PerfEvents).then_some(sample_own_thread),
            )?;
            return Ok((
                Self::Unprivileged(Box::new(UnprivilegedEvents::new(source, monotonic_ns)?)),
                source,
                None,
                costs,
            ));
        }
        if !request.allow_unsafe_kernel {
            usercopy_bug::refuse(&request.without)?;
        }
        let (mut probes, mut rings) =
            Probes::load(request.budget, !request.no_paths, &request.without)?;
        let costs = calibration::measure(&mut probes, &mut rings)?;
        Ok((Self::Probes(rings), source, Some(probes), costs))
    }

    pub fn rings(&mut self) -> Option<&mut Rings> {
        match self {
            Self::Probes(rings) => Some(rings),
            Self::Unprivileged(_) => None,
        }
    }

    pub fn unprivileged(&mut self) -> Option<&mut UnprivilegedEvents> {
        match self {
            Self::Probes(_) => None,
            Self::Unprivileged(events) => Some(events),
        }
    }

    /// Takes up to `most` events from each ring. Returns whether more may be waiting.
    pub fn take(&mut self, most: usize, take: impl FnMut(&[u8])) -> bool {
        match self {
            Self::Probes(rings) => rings.take(most, take),
            Self::Unprivileged(events) => events.take(most, take),
        }
    }

    /// Gives the rings' memory back.
    pub fn close(&mut self) {
        match self {
            Self::Probes(rings) => rings.close(),
            Self::Unprivileged(events) => events.close(),
        }
    }
}
