//! Puts the probes into the kernel, and gives access to their maps. Nothing is pinned, so the
//! kernel removes it all when the tracer ends, however that happens.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, HashMap, Map, MapData, MapError};
use aya::programs::PerfEvent;
use aya::programs::perf_event::{
    PerfEventConfig, PerfEventLinkId, PerfEventScope, SamplePolicy, SoftwareEvent,
};
use aya::{Ebpf, EbpfLoader};
use kpx_common::capture::Capture;
use kpx_common::events::BriefSums;
use kpx_common::network::Connection;
use kpx_common::pace::Pace;
use kpx_common::settings::{HINTS, ProcessSettings, Rates, Settings};
use kpx_records::calls::ProbeId;
use kpx_records::parallel;
use log::info;
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};

use super::governor::{self, Shedding};
use super::kernel::{self, Feature};
use super::map_trial::check_on_demand_maps;
use super::programs::{AttachType, Program, Programs, descriptor_of};
use super::rings::Rings;
use super::timers;
use crate::job::file_calls;
use crate::lease;

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/aarch64.o");
/// The same probes for the oldest kernels, of which there are none on aarch64.
static BASIC_OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/x86_64-basic.o");

/// Programs and their tracepoints, with the family under which they can be shed.
const TRACEPOINTS: [(&str, &str, Option<ProbeId>); 11] = [
    ("on_fork", "sched_process_fork", None),
    ("on_exec", "sched_process_exec", None),
    ("on_exit", "sched_process_exit", None),
    ("on_rename", "task_rename", None),
    ("on_socket_state", "inet_sock_set_state", None),
    ("on_switch", "sched_switch", Some(ProbeId::SCHEDULER)),
    ("on_waking", "sched_waking", Some(ProbeId::SCHEDULER)),
    ("on_system_call", "sys_exit", Some(ProbeId::FILES)),
    ("on_send", "sock_send_length", Some(ProbeId::NETWORK)),
    ("on_receive", "sock_recv_length", Some(ProbeId::NETWORK)),
    (
        "on_retransmit",
        "tcp_retransmit_skb",
        Some(ProbeId::NETWORK),
    ),
];
pub const TOO_OLD: &str =
    "the kernel refused the probes; `kpx-trace doctor` says what this host lacks";

/// Lets a shared structure through aya's own marker trait.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct AyaPod<T>(T);

// SAFETY: `bytemuck::Pod` promises what `aya::Pod` asks: no padding, and no invalid bit pattern.
unsafe impl<T: bytemuck::Pod> aya::Pod for AyaPod<T> {}

pub struct Probes {
    ebpf: Ebpf,
    /// `None` where the kernel has no session links.
    pub(crate) session: Option<Program>,
    pub(super) single: Program,
    pub(super) library_load: Program,
    /// `None` with classic uprobes, which come without return probes.
    pub(super) error_handler: Option<Program>,
    processes: HashMap<MapData, u32, AyaPod<ProcessSettings>>,
    unannounced: HashMap<MapData, u32, u64>,
    brief_sums: HashMap<MapData, [u32; 2], AyaPod<BriefSums>>,
    lost: HashMap<MapData, u32, u64>,
    connections: HashMap<MapData, u64, AyaPod<Connection>>,
    timers: Vec<PerfEventLinkId>,
    /// With their families and links.
    tracepoints: Vec<(Option<ProbeId>, Program, Option<OwnedFd>)>,
    /// Their tracepoint slows every process on the host.
    pub wants_file_calls: bool,
    /// Why the basic object stands in, if it does.
    pub(crate) refusal: Option<anyhow::Error>,
    hints: Array<MapData, u8>,
    /// Counts the changes to `processes`, of which the threads keep a part for themselves.
    version: (Array<MapData, u64>, u64),
}

impl Probes {
    pub fn load(
        budget: Option<f64>,
        names_files: bool,
        without: &[Feature],
    ) -> Result<(Self, Rings)> {
        let (kernel, mut ids) = kernel::read_btf(&TRACEPOINTS.map(|it| it.1), without)?;
        let settings = Settings {
            kernel,
            pid_namespace: kernel::pid_namespace()?,
            tracer_pid: std::process::id(),
            wake_every: governor::wake_every(budget),
            names_files: names_files.into(),
            file_calls: file_calls::subjects(),
        };
        let is_socket = |index: usize| TRACEPOINTS[index].2 == Some(ProbeId::NETWORK);
        let sockets = || (0..TRACEPOINTS.len()).filter(|&index| is_socket(index));
        if without.contains(&Feature::SocketTracepoints) || sockets().any(|it| ids[it].is_none()) {
            sockets().for_each(|index| ids[index] = None);
        }
        // Before Linux 5.11 maps count as locked memory. A refusal here shows when they are made.
        setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY).ok();
        // Vendors backport features one by one, so only the verifier knows whether all are there.
        let usual = if without.contains(&Feature::Cookies) {
            Err(anyhow!("turned off"))
        } else {
            check_on_demand_maps().and_then(|()| Self::load_with(OBJECT, settings, &ids, without))
        };
        let loaded = usual.or_else(|refusal| {
            if !cfg!(target_arch = "x86_64") {
                return Err(refusal);
            }
            let (mut probes, rings) =
                Self::load_with(BASIC_OBJECT, settings, &ids, &[Feature::Multi])?;
            probes.refusal = Some(refusal);
            Ok((probes, rings))
        });
        let loaded = loaded.context(TOO_OLD)?;
        loaded.0.log_missing_features();
        Ok(loaded)
    }

    fn log_missing_features(&self) {
        if let Some(refusal) = &self.refusal {
            let why = refusal.root_cause();
            info!("kernel lacks BPF cookies ({why}): each probe has a program of its own");
        }
        if self.are_classic() {
            info!("kernel lacks uprobe_multi: classic uprobes stand in, with no return probes");
        }
        if self.session.is_none() {
            info!("kernel lacks uprobe sessions: entries and returns take a link each");
        }
        if !self.see_sockets() {
            info!("kernel lacks the socket tracepoints: TCP connections are not seen");
        }
    }

    fn load_with(
        object: &[u8],
        settings: Settings,
        tracepoint_ids: &[Option<u32>],
        without: &[Feature],
    ) -> Result<(Self, Rings)> {
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("SETTINGS", &AyaPod(settings), true)
            .load(object)?;
        let programs = Programs::new(object, &ebpf)?;
        let has_multi = !without.contains(&Feature::Multi)
            && (programs.load("on_library_load", AttachType::Multi))
                .is_ok_and(|program| program.links_whole_processes());
        let uprobe = if has_multi {
            AttachType::Multi
        } else {
            AttachType::Classic
        };
        let of_calls = || {
            let single = programs.load("on_call", uprobe)?;
            let library_load = programs.load("on_library_load", uprobe)?;
            let error_handler =
                has_multi.then(|| programs.load("on_error_handler", AttachType::SleepableMulti));
            let session = (has_multi && !without.contains(&Feature::Sessions))
                .then(|| programs.load("on_session", AttachType::Session).ok());
            anyhow::Ok((
                single,
                library_load,
                error_handler.transpose()?,
                session.flatten(),
            ))
        };
        let of_tracepoints = || {
            let mut tracepoints = Vec::new();
            for (&(name, tracepoint, family), id) in TRACEPOINTS.iter().zip(tracepoint_ids) {
                if id.is_some() || ![Some(ProbeId::NETWORK), Some(ProbeId::FILES)].contains(&family)
                {
                    let id = id.with_context(|| format!("it has no tracepoint {tracepoint}"))?;
                    tracepoints.push((
                        family,
                        programs.load(name, AttachType::Tracepoint(id))?,
                        None,
                    ));
                }
            }
            timer_program(&mut ebpf)?.load()?;
            anyhow::Ok(tracepoints)
        };
        // The verifier takes most of the time to attach.
        let (calls, tracepoints) = parallel::join(of_calls, of_tracepoints);
        let ((single, library_load, error_handler, session), tracepoints) = (calls?, tracepoints?);

        let rings = Rings::new(descriptor_of(&ebpf, "RINGS")?.context("no RINGS")?)?;
        let mut captures: Array<_, AyaPod<Capture>> = ebpf
            .map_mut("CAPTURES")
            .context("no CAPTURES")?
            .try_into()?;
        for function in ProbeId::of_mpi() {
            captures.set(function.0.into(), AyaPod(function.capture()), 0)?;
        }
        let hints = take_map(&mut ebpf, "WATCH_HINTS")?;
        let processes = take_map(&mut ebpf, "PROCESSES")?;
        let unannounced = take_map(&mut ebpf, "UNANNOUNCED_PROCESSES")?;
        let brief_sums = take_map(&mut ebpf, "BRIEF_SUMS")?;
        let lost = take_map(&mut ebpf, "LOST")?;
        let connections = take_map(&mut ebpf, "CONNECTIONS")?;
        let version = (take_map(&mut ebpf, "SETTINGS_VERSION")?, 0);
        let mut probes = Self {
            ebpf,
            session,
            single,
            library_load,
            error_handler,
            processes,
            unannounced,
            brief_sums,
            lost,
            connections,
            timers: Vec::new(),
            tracepoints,
            wants_file_calls: false,
            refusal: None,
            hints,
            version,
        };
        probes.place_tracepoints(&Shedding::default())?;
        Ok((probes, rings))
    }

    /// Whether the uprobes are of the kind that is slow to remove.
    pub fn are_classic(&self) -> bool {
        self.single.is_classic()
    }

    pub fn see_sockets(&self) -> bool {
        self.tracepoints
            .iter()
            .any(|(family, ..)| *family == Some(ProbeId::NETWORK))
    }

    pub fn count_file_calls(&self) -> bool {
        (self.tracepoints.iter()).any(|it| it.0 == Some(ProbeId::FILES) && it.2.is_some())
    }

    /// Attaches the tracepoints that are not shed, and detaches the others.
    pub fn place_tracepoints(&mut self, shedding: &Shedding) -> Result<()> {
        for (family, program, link) in &mut self.tracepoints {
            let is_unwanted =
                |it| shedding.is_shed(it) || it == ProbeId::FILES && !self.wants_file_calls;
            if family.is_some_and(is_unwanted) {
                link.take().into_iter().for_each(lease::close);
            } else if link.is_none() && lease::renew_for_change() {
                *link = Some(program.link_tracepoint()?);
            }
        }
        Ok(())
    }

    /// Detaches those that can be shed.
    pub fn remove_tracepoints(&mut self) {
        let links = self.tracepoints.iter_mut().filter(|it| it.0.is_some());
        links.filter_map(|it| it.2.take()).for_each(lease::close);
    }

    /// Puts all links in the watchdog's care, but those that keep track of the job's processes.
    pub fn begin_lease(&mut self, has_budget: bool) -> Result<()> {
        let wakes = self.ebpf.take_map("WAKES").context("no WAKES")?;
        let lasting = self.tracepoints.iter().filter(|it| it.0.is_none());
        let lasting = lasting.filter_map(|it| Some(it.2.as_ref()?.as_raw_fd()));
        lease::begin(
            Some(wakes.try_into()?),
            lasting,
            self.are_classic(),
            has_budget,
        );
        Ok(())
    }

    /// The open TCP connections of the watched processes.
    pub fn connections(&self) -> impl Iterator<Item = Connection> {
        self.connections
            .iter()
            .flatten()
            .map(|(_, connection)| connection.0)
    }

    /// Starts watching a process, and through it the children that it has from now on.
    pub fn watch(&mut self, pid: u32) -> Result<()> {
        self.hints.set(pid % HINTS, 1, 0)?;
        let settings = AyaPod(bytemuck::Zeroable::zeroed());
        self.processes
            .insert(pid, settings, 0)
            .context("too many processes to watch; name fewer, with --only")
    }

    /// Does nothing if the process has ended, as its pid may by now be another's.
    pub fn configure(&mut self, pid: u32, settings: &ProcessSettings) {
        self.processes
            .insert(pid, AyaPod(*settings), aya_obj::generated::BPF_EXIST.into())
            .ok();
        self.note_change();
    }

    pub fn forget(&mut self, pid: u32) {
        self.processes.remove(&pid).ok();
        self.note_change();
    }

    fn note_change(&mut self) {
        let (map, changes) = &mut self.version;
        *changes += 1;
        map.set(0, *changes, 0).ok();
    }

    pub fn is_watching(&self, pid: u32) -> bool {
        self.processes.get(&pid, 0).is_ok() || self.unannounced.get(&pid, 0).is_ok()
    }

    /// Until this is called, every new thread and process is announced.
    pub fn set_paces(&mut self, paces: &[Pace]) -> Result<()> {
        let mut map = Array::try_from(self.ebpf.map_mut("PACES").context("no PACES")?)?;
        Ok((0..)
            .zip(paces)
            .try_for_each(|(kind, &pace)| map.set(kind, AyaPod(pace), 0))?)
    }

    /// By owner and CPU, since the start. Those of owners that are gone are dropped.
    pub fn brief_sums(&mut self, is_gone: impl Fn(u32) -> bool) -> Vec<([u32; 2], BriefSums)> {
        let mut sums = Vec::from_iter(
            self.brief_sums
                .iter()
                .flatten()
                .map(|(key, it)| (key, it.0)),
        );
        for (key, _) in sums.extract_if(.., |([owner, _], _)| is_gone(*owner)) {
            self.brief_sums.remove(&key).ok();
        }
        sums
    }

    /// The events lost since the last call, by process.
    pub fn take_losses(&mut self) -> Vec<(u32, u64)> {
        let losses: Vec<_> = self.lost.iter().flatten().collect();
        for (pid, _) in &losses {
            self.lost.remove(pid).ok();
        }
        losses
    }

    pub fn pids_with_losses(&self) -> impl Iterator<Item = u32> {
        self.lost.keys().flatten()
    }

    pub fn set_rates(&mut self, rates: Rates) -> Result<()> {
        let map = self.ebpf.map_mut("RATES").context("no RATES")?;
        Ok(Array::try_from(map)?.set(0, AyaPod(rates), 0)?)
    }

    /// Samples on every CPU. A timer for each thread would be reprogrammed at every switch.
    pub fn start_sampling(&mut self, mean_period_ns: u64) -> Result<()> {
        let mut random = fastrand::Rng::new();
        for cpu in online_cpus()? {
            for period_ns in timers::draw_periods_ns(mean_period_ns, &mut random) {
                self.start_timer(cpu, period_ns)?;
            }
        }
        Ok(())
    }

    pub(super) fn start_timer(&mut self, cpu: u32, period_ns: u64) -> Result<()> {
        let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
        let scope = PerfEventScope::AllProcessesOneCpu { cpu };
        let timer = timer_program(&mut self.ebpf)?
            .attach(clock, scope, SamplePolicy::Period(period_ns), false)
            .context("cannot start the sampling timer; allow perf_event_open")?;
        self.timers.push(timer);
        Ok(())
    }

    pub fn stop_sampling(&mut self) -> Result<()> {
        let program = timer_program(&mut self.ebpf)?;
        self.timers
            .drain(..)
            .try_for_each(|timer| Ok(program.detach(timer)?))
    }
}

pub fn online_cpus() -> Result<Vec<u32>> {
    aya::util::online_cpus().map_err(|(path, error)| {
        anyhow::Error::new(error).context(format!("cannot read {path}; mount /sys"))
    })
}

fn take_map<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T> {
    let map = ebpf.take_map(name).with_context(|| format!("no {name}"))?;
    Ok(map.try_into()?)
}

fn timer_program(ebpf: &mut Ebpf) -> Result<&mut PerfEvent> {
    Ok(ebpf
        .program_mut("on_timer")
        .context("no on_timer")?
        .try_into()?)
}
