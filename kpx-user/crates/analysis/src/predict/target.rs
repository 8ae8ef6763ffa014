//! A platform with a run's ranks placed on it, in the terms that the simulator needs.

use kpx_records::Host;

use super::network::ThreadLocation;
use crate::platform::quantity::{Bandwidth, Size};
use crate::platform::{Link, Placement, Platform, Processor};

/// The brief measures of one processor differ by up to this factor.
const SAME_PROCESSOR: f64 = 1.25;

/// What the command line changes in every platform.
#[derive(Clone, Default)]
pub struct PlatformOverrides {
    pub latency_s: Option<f64>,
    pub bandwidth: Option<f64>,
    pub cpu_speed: Option<f64>,
    pub ranks_per_host: Option<u32>,
    pub placement: Option<Placement>,
    /// Every rank has a core of its own.
    pub is_dedicated: bool,
}

/// What a target needs to know of the recorded run.
pub struct RecordedSystem {
    pub ranks: u32,
    /// By thread.
    pub thread_ranks: Vec<u32>,
    /// The share of the recorded computing that is not the cost of sampling.
    pub untraced: f64,
    pub copy_bandwidth: f64,
    /// Whether one-sided calls were seen to wait for their targets to call MPI.
    pub needs_targets: bool,
    /// The share of the run for which the mean rank did not wait for a CPU.
    pub on_cpu: f64,
}

#[derive(Clone)]
pub struct TargetSystem {
    /// By thread.
    pub places: Vec<ThreadLocation>,
    pub hosts: u32,
    /// Within a host, and between hosts.
    pub links: [Link; 2],
    /// What the recorded computing, preemption and time of calls that are not modelled are multiplied by.
    pub compute: f64,
    pub preemption: f64,
    pub kept: f64,
    pub memory_byte_s: f64,
    pub needs_targets: bool,
    /// What the recording took beyond its replay on its own platform, in the recording's seconds: in computing and
    /// waiting, and in calls.
    pub corrections_s: [f64; 2],
}

/// Against the recording's processor.
#[derive(Clone, Copy)]
pub struct RelativeSpeed {
    pub likely: f64,
    /// By arithmetic and by memory, the slower first.
    pub range: [f64; 2],
}

pub fn is_same_processor(processor: &Processor, recorded: &Host) -> bool {
    let arithmetic = processor
        .arithmetic
        .map(|it| it.0 / recorded.dependent_flops)
        .filter(|_| recorded.dependent_flops > 0.0);
    processor.model.as_ref() == Some(&recorded.cpu_model)
        && arithmetic.is_none_or(|it| it.max(1.0 / it) <= SAME_PROCESSOR)
}

impl RelativeSpeed {
    pub const SAME: Self = Self {
        likely: 1.0,
        range: [1.0; 2],
    };

    pub fn of(processor: &Processor, recorded: &Host, overrides: &PlatformOverrides) -> Self {
        let ratio = |own: Option<f64>, base: f64| {
            Some((own? / base).clamp(1e-6, 1e6)).filter(|_| base > 0.0)
        };
        let arithmetic = ratio(
            processor.arithmetic.map(|it| it.0),
            recorded.dependent_flops,
        );
        let memory = ratio(processor.memory.map(|it| it.0), recorded.copy_bandwidth);
        let is_same = is_same_processor(processor, recorded);
        let [a, b] = match (
            processor.speed,
            arithmetic.or(memory).zip(memory.or(arithmetic)),
        ) {
            (Some(speed), _) => [speed.0; 2],
            (_, Some((a, b))) if !is_same => [a, b],
            _ => [1.0; 2],
        }
        .map(|it| it * overrides.cpu_speed.unwrap_or(1.0));
        Self {
            likely: (a * b).sqrt(),
            range: [a.min(b), a.max(b)],
        }
    }
}

impl TargetSystem {
    pub fn new(
        recorded: &RecordedSystem,
        platform: &Platform,
        overrides: &PlatformOverrides,
        speed: RelativeSpeed,
    ) -> Self {
        let ranks = recorded.ranks.max(1);
        let each = overrides
            .ranks_per_host
            .unwrap_or(platform.ranks_per_host.0);
        let hosts = ranks.div_ceil(each);
        let host = |rank| match overrides.placement.unwrap_or(platform.placement) {
            Placement::Block => rank / each,
            Placement::Cyclic => rank % hosts,
        };

        let within = platform.within_host.clone().unwrap_or_else(Link::memory);
        let between = platform.between_hosts.as_ref().unwrap_or(&within).clone();
        let copying = (platform.processor.memory.map(|it| it.0)).unwrap_or(recorded.copy_bandwidth);
        let ranks = recorded
            .thread_ranks
            .iter()
            .map(|&rank| rank.min(ranks - 1));
        let mut target = Self {
            places: ranks
                .map(|rank| ThreadLocation {
                    rank,
                    host: host(rank),
                })
                .collect(),
            hosts,
            links: [within, between],
            compute: recorded.untraced / speed.likely,
            preemption: if overrides.is_dedicated { 0.0 } else { 1.0 },
            kept: if overrides.is_dedicated {
                recorded.on_cpu
            } else {
                1.0
            },
            corrections_s: [0.0; 2],
            needs_targets: recorded.needs_targets,
            memory_byte_s: if copying >= 1.0 { 1.0 / copying } else { 0.0 },
        };
        let link = target.network_mut();
        overrides.latency_s.inspect(|&it| link.set_latency(it));
        link.bandwidth = overrides.bandwidth.map_or(link.bandwidth, Bandwidth);
        target
    }

    /// The link that options and curves are about: the one between hosts, if there are several.
    pub fn network(&self) -> &Link {
        &self.links[usize::from(self.hosts > 1)]
    }

    fn network_mut(&mut self) -> &mut Link {
        &mut self.links[usize::from(self.hosts > 1)]
    }

    pub fn correction_s(&self) -> f64 {
        (self.corrections_s[0] + self.corrections_s[1]) * self.compute
    }

    pub fn eager_limit(&self) -> f64 {
        self.network().eager_limit.0
    }

    pub fn with_network(&self, change: impl FnOnce(&mut Link)) -> Self {
        let mut changed = self.clone();
        change(changed.network_mut());
        changed
    }

    pub fn with_links(&self, change: impl Fn(&Link) -> Link) -> Self {
        Self {
            links: self.links.each_ref().map(change),
            ..self.clone()
        }
    }

    /// Every message costs what an empty one does.
    pub fn without_sizes(&self) -> Self {
        let sizeless = |link: &Link| Link {
            bandwidth: Bandwidth(f64::INFINITY),
            costs: vec![link.cost(0.0)],
            ..*link
        };
        Self {
            memory_byte_s: 0.0,
            ..self.with_links(sizeless)
        }
    }

    /// Calls take no time but for waiting.
    pub fn ideal(&self) -> Self {
        let mut ideal = self.without_sizes().with_links(|_| Link {
            eager_limit: Size(f64::INFINITY),
            ..Link::plain(0.0, f64::INFINITY)
        });
        ideal.corrections_s[1] = 0.0;
        ideal
    }
}
