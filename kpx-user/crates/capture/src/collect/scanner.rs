//! Reads what processes have loaded, and works out what that means for their probes.
//!
//! A process is examined when one of its stacks or calls needs that, when it has loaded a library,
//! and otherwise once it has lived a while. Only its new objects are looked into.

use std::sync::Arc;

use kpx_binary::address_space::{AddressSpace, Change, LoadedObject};
use kpx_binary::objects::ObjectRegistry;
use kpx_common::events::{BRIEF_NS, Header, Sample, kind};
use kpx_common::settings::at_load;
use kpx_records::calls::ProbeId;
use kpx_records::{CallSource, GpuRuntime, ReturnProbes};
use log::info;

use super::counters::Counters;
use super::event::{decode, monotonic_ns};
use super::obstacles;
use super::process::WatchedProcess;
use super::process_table::ProcessTable;
use super::settings::TraceSettings;
use super::writer::RecordWriter;
use crate::job::identity::{self, RankIdentity, SpawnCounter};
use crate::job::launcher::launch_of;
use crate::probes::target::ProbeTarget;
use crate::probes::{CounterSite, allocators, governor};
use crate::runtimes::library::Role;
use crate::runtimes::object_cache::ObjectCache;
use crate::runtimes::runtime::{Runtime, RuntimeProbes, ScannedProcess};
use crate::runtimes::screening::{self, Hazard, HazardScope};
use crate::runtimes::{Runtimes, gpu, imports};

const SECCOMP_FILTER: u32 = 2;
/// The age at which any process gets a probe on its loader. Making or closing a link stalls every
/// fork on the host for a grace period.
const LASTING_NS: u64 = 1_000_000_000;

#[derive(Default)]
pub struct LibraryScanner {
    pub objects: ObjectRegistry,
    cache: ObjectCache,
    pub counters: Counters,
    never_return_probes: bool,
    classic_probes: bool,
    lacks_probes: bool,
    /// Any library may need probes, or their cost does not matter.
    is_eager: bool,
    /// The tracer's own, which a command inherits.
    identity: RankIdentity,
    spawns: SpawnCounter,
    has_met_gpu_runtime: bool,
    outcome: ScanOutcome,
}

#[derive(Default)]
pub struct ScanOutcome {
    /// Some process needs other probes or settings than before.
    pub probes_stale: bool,
    /// The pids, as below.
    pub scanned: Vec<u32>,
    /// With the time from which each can have had MPI.
    pub new_ranks: Vec<(u32, Option<u64>)>,
    /// Those that have a part of MPI and are no ranks.
    pub new_launchers: Vec<u32>,
}

impl LibraryScanner {
    pub fn new(request: &TraceSettings, classic_probes: bool, lacks_probes: bool) -> Self {
        Self {
            lacks_probes,
            counters: Counters::new(request.count.clone()),
            never_return_probes: request.never_return_probes,
            classic_probes,
            is_eager: request.budget.is_none() || request.memory || !request.count.is_empty(),
            identity: RankIdentity::of(std::process::id()),
            ..Self::default()
        }
    }

    /// Brings the code that an event's addresses lie in up to date.
    pub fn prepare_for(
        &mut self,
        (event, bytes): (&Header, &[u8]),
        table: &mut ProcessTable,
        out: &mut RecordWriter,
    ) {
        let pid = event.pid;
        if event.kind == kind::SAMPLE
            && let Some(process) = table.get_mut(pid)
        {
            let address = decode::<Sample>(bytes).instruction_pointer;
            process.needs_scan |= process.samples.asks_for_scan(address, &process.code.space);
        }
        if event.kind == kind::BRIEF_TASK {
            let read = || AddressSpace::read(pid as i32, &mut self.objects).ok();
            table.brief.expect(event, read);
        } else if (matches!(event.kind, kind::SAMPLE | kind::WAIT_STACK)
            || table.has_loads && kind::OF_UPROBES.contains(&event.kind))
            && let Some(process) = table.get_mut(pid).filter(|it| it.is_stale())
        {
            self.examine(process, out);
        }
    }

    /// Examines the processes that have loaded libraries.
    pub fn follow_loads(&mut self, table: &mut ProcessTable, out: &mut RecordWriter) {
        if std::mem::take(&mut table.has_loads) {
            let loaders = table.iter_mut().filter(|it| it.loads.grown_to.is_some());
            loaders.for_each(|process| self.examine(process, out));
        }
    }

    /// Examines the processes that have changed and are not about to end, as far as their age tells.
    pub fn review(&mut self, table: &mut ProcessTable, out: &mut RecordWriter) {
        let now_ns = monotonic_ns();
        for process in table.iter_mut() {
            process.needs_scan |= !process.has_loader_probe() && is_lasting(process, now_ns);
            let may_be_brief = !process.is_rank() && now_ns < process.forked_ns + BRIEF_NS;
            if process.is_stale() && !may_be_brief {
                self.examine(process, out);
            }
        }
    }

    pub fn examine(&mut self, process: &mut WatchedProcess, out: &mut RecordWriter) {
        let (record, was_rank) = (process.record.clone(), process.is_rank());
        let since_ns = process.loads.since_ns.take();
        self.outcome.probes_stale |= self.scan(process);
        if process.record != record {
            process.write_record(out);
        }
        self.outcome.scanned.push(record.pid);
        if !was_rank && process.is_rank() {
            self.outcome.new_ranks.push((record.pid, since_ns));
        }
        for (path, error) in std::mem::take(&mut self.objects.unreadable) {
            out.warn(obstacles::unreadable(
                &path,
                &error,
                process.code.space.thread(),
            ));
        }
    }

    /// What has come of the examinations since the last call, if there were any.
    pub fn conclude(
        &mut self,
        table: &mut ProcessTable,
        out: &mut RecordWriter,
    ) -> Option<ScanOutcome> {
        let mut outcome =
            Some(std::mem::take(&mut self.outcome)).filter(|it| !it.scanned.is_empty())?;
        table.has_had_ranks |= !outcome.new_ranks.is_empty();
        let (has_had_ranks, memory) = (
            table.has_had_ranks,
            table.memory.as_ref().map(|it| it.source),
        );
        // Counters and allocators are for the ranks or, without MPI, for every process.
        for process in table.iter_mut() {
            if has_had_ranks && !process.is_rank() {
                outcome.probes_stale |= !std::mem::take(&mut process.target.allocators).is_empty();
            } else if outcome.scanned.contains(&process.record.pid) {
                outcome.probes_stale |= self.counters.assign(process, out);
                outcome.probes_stale |=
                    memory.is_some_and(|it| self.assign_allocators(process, it.without_heap));
            }
        }
        self.cache.trim_to(table.mapped_objects());
        Some(outcome)
    }

    /// Lets go of the files that no process has any more.
    pub fn release(&mut self, table: &ProcessTable) {
        self.cache.keep_only(table.mapped_objects());
    }

    /// For the launched command, which has yet to exec. Its loader is most likely the tracer's, and
    /// a link that is made now need not be waited for then.
    pub fn expect_loader(&mut self, process: &mut WatchedProcess) {
        let space = AddressSpace::read(process.record.pid as i32, &mut self.objects);
        process.target.loader = space.ok().and_then(|it| Some(it.loader()?.object.clone()));
        process.target.settings.at_load = at_load::NOTE;
        (process.needs_scan, process.is_scanned) = (false, true);
    }

    /// Returns whether the process needs other probes or settings than before.
    pub fn scan(&mut self, process: &mut WatchedProcess) -> bool {
        let (has_inherited, now_ns) = (!process.code.space.loaded().is_empty(), monotonic_ns());
        let Some(mut change) = self.read_change(process, now_ns) else {
            return false;
        };
        let needs = |target: &ProbeTarget| {
            (
                target.loader.as_ref().map(|it| it.id),
                target.library.as_ref().map(|it| it.object.id),
                target.hazards.len(),
                target.imports.len(),
                target.runtime_entries.len(),
                bytemuck::bytes_of(&*target.settings).to_vec(),
            )
        };
        process.target.settings.code_pages = process.code.space.code_pages() as u32;
        let before = needs(&process.target);
        let is_first = !std::mem::replace(&mut process.is_scanned, true);
        if is_first {
            change.added = process.code.space.loaded().to_vec();
        }
        if !has_inherited {
            self.identify(process);
        }
        let was_rank = process.is_rank();
        self.take_change(process, &change);
        let is_named = process.record.requested || process.record.launcher_rank.is_some();
        if !was_rank && process.is_rank() || is_first && is_named {
            process.record.launch = launch_of(process.record.pid);
        }
        if process.is_rank() && process.recorded.is_none() {
            if !was_rank {
                process.record.set_call_source(if self.lacks_probes {
                    CallSource::Samples
                } else {
                    CallSource::Probes
                });
                identify_rank(process, &mut self.spawns);
                change.added = process.code.space.loaded().to_vec();
            }
            let is_reread = !was_rank || process.loads.read_ns == now_ns;
            if !self.lacks_probes {
                self.screen(process, &change.added, is_reread);
            }
            if self.classic_probes {
                self.find_imports(process, &change.added);
            }
        } else if is_first && !process.is_rank() {
            let why = match process.forked_from_rank {
                true => "a rank forked it, and it has not run another program",
                false => "nothing that it has loaded so far implements MPI",
            };
            info!("{process} is no rank: {why}");
        }
        self.plan_loads(process, now_ns);
        needs(&process.target) != before
    }

    /// `None` for a process that is exiting, whose last events still need the old mappings.
    fn read_change(&mut self, process: &mut WatchedProcess, now_ns: u64) -> Option<Change> {
        let (pid, space) = (process.record.pid as i32, &mut process.code.space);
        let grown = match (
            std::mem::take(&mut process.needs_scan),
            process.loads.grown_to.take(),
        ) {
            (true, _) => None,
            (false, None) => Some(Change::default()),
            (false, Some(_)) if process.loads.has_unloaded => None,
            (false, Some(pages)) => space.grow_to(pid, pages, &mut self.objects),
        };
        grown.or_else(|| {
            (process.loads.read_ns, process.loads.has_unloaded) = (now_ns, false);
            space.reread(pid, &mut self.objects).ok()
        })
    }

    /// For a new program.
    fn identify(&self, process: &mut WatchedProcess) {
        let (pid, hold) = (process.record.pid, &mut process.hold);
        let identity = RankIdentity::of(pid);
        process.record.launcher_rank = identity.world_rank;
        process.record.command = identity::command(pid);
        let is_numbered = identity.world_rank.is_some() && identity != self.identity;
        hold.expects_mpi = hold.is_followed && is_numbered && identity.mpi_rank().is_some();

        hold.at_loads = hold.is_followed
            && (self.is_eager
                || is_numbered
                || process.target.loader.is_some()
                || process.code.names_runtime());
    }

    fn take_change(&mut self, process: &mut WatchedProcess, change: &Change) {
        let (space, record) = (&process.code.space, &mut process.record);
        record.maps_shared_memory |= space.maps_shared_memory;
        record.maps_rdma |= space.maps_rdma;
        let mut added = change.added.iter().map(|it| &it.object);
        self.has_met_gpu_runtime |= added.clone().any(|it| gpu::is_runtime(it));
        if self.has_met_gpu_runtime && record.gpu() == GpuRuntime::None {
            record.set_gpu(gpu::runtime_in(space));
        }
        if change.has_removed {
            process.code.forget_addresses();
        }
        if change.has_removed || added.any(|it| Runtimes::is_concerned_by(it, &mut self.cache)) {
            self.detect_runtimes(process);
            let is_part = |it| process.code.runtimes.mpi.role_of(it) == Role::Component;
            if !process.is_in_rank() && change.added.iter().any(is_part) {
                process.hold.is_launcher = true;
                self.outcome.new_launchers.push(process.record.pid);
            }
        }
    }

    /// Decides what its next load does. With return probes, screening cannot wait.
    pub fn plan_loads(&self, process: &mut WatchedProcess, now_ns: u64) {
        let had_probe = process.has_loader_probe();
        let at_load = if process.hold.at_loads {
            at_load::HOLD
        } else if self.is_eager || process.is_rank() && !process.target.bars_return_probes() {
            at_load::WAKE
        } else if had_probe || process.is_rank() || is_lasting(process, now_ns) {
            at_load::NOTE
        } else {
            return;
        };
        let (space, target) = (&process.code.space, &mut process.target);
        target.settings.at_load = at_load;
        target.settings.loader_state = space.loader_state().unwrap_or(0);
        if !had_probe {
            target.loader = space.loader().map(|it| it.object.clone());
            // Until the probe is in place, libraries come unannounced.
            process.needs_scan = at_load != at_load::HOLD;
        }
    }

    fn detect_runtimes(&mut self, process: &mut WatchedProcess) {
        let (code, target) = (&mut process.code, &mut process.target);
        let mut scanned = ScannedProcess {
            space: &code.space,
            cache: &mut self.cache,
            forked_from_rank: process.forked_from_rank,
            record: &mut process.record,
            settings: &mut target.settings,
        };
        if !code.runtimes.detect(&mut scanned) {
            return;
        }
        if let Some(mpi) = (code.runtimes.mpi.loaded.as_ref()).filter(|_| !self.lacks_probes) {
            target.settings.layout = *mpi.layout();
        }
        target.runtime_entries.clear();
        for probes in code.runtimes.probes() {
            match probes {
                RuntimeProbes::Calls(library) => {
                    let mut loaded = code.space.loaded().iter();
                    let loaded = loaded.find(|it| it.object.id == library.object.id);
                    target.library_bias = loaded.map_or(0, |it| it.bias);
                    target.library = Some(library);
                }
                RuntimeProbes::Entries {
                    object,
                    function,
                    role,
                    starts,
                } => {
                    let site = CounterSite::of_entries(object, function, role, &starts);
                    target.runtime_entries.push(Arc::new(site));
                }
            }
        }
    }

    /// With MPI linked into the program nothing is imported, and all that it has is in use.
    fn find_imports(&mut self, process: &mut WatchedProcess, added: &[LoadedObject]) {
        let (space, mpi) = (&process.code.space, &process.code.runtimes.mpi);
        if (space.executable()).is_some_and(|it| mpi.role_of(it) == Role::Core) {
            return;
        }
        for loaded in added {
            let read = || imports::imported_by(&loaded.object, mpi.role_of(loaded));
            (process.target.imports).extend(self.cache.get(&loaded.object, read));
        }
    }

    /// Unless `is_reread`, the probes have looked for a seccomp filter.
    fn screen(&mut self, process: &mut WatchedProcess, added: &[LoadedObject], is_reread: bool) {
        let mut found = Vec::new();
        if self.never_return_probes {
            found.push(Hazard::everywhere("--return-probes never"));
        }
        if self.classic_probes {
            found.push(Hazard::everywhere(
                "this kernel could not remove them in time",
            ));
        }
        let status = || procfs::process::Process::new(process.record.pid as i32)?.status();
        if process.loads.is_filtered
            || is_reread && status().is_ok_and(|status| status.seccomp == Some(SECCOMP_FILTER))
        {
            found.push(Hazard::everywhere("it has a seccomp filter"));
        }
        let mpi = &process.code.runtimes.mpi;
        for loaded in added {
            let read = || screening::screen(&loaded.object, mpi.role_of(loaded));
            found.extend(self.cache.get(&loaded.object, read).iter().cloned());
        }
        note_hazards(process, found);
    }

    /// Returns whether the process has gained any.
    fn assign_allocators(&mut self, process: &mut WatchedProcess, without_heap: bool) -> bool {
        let (pid, had) = (process.record.pid, &mut process.target.allocators);
        let before = had.len();
        for loaded in process.code.space.loaded() {
            for site in self
                .cache
                .get(&loaded.object, || allocators::sites(&loaded.object))
            {
                let is_wanted = !without_heap || site.function != ProbeId::HEAP;
                if !is_wanted || had.iter().any(|it| Arc::ptr_eq(it, site)) {
                    continue;
                }
                if allocators::is_unpatched(site, pid, loaded.bias) {
                    had.push(site.clone());
                } else {
                    info!(
                        "process {pid} gets no probes on {} in {}: their code in memory is not the file's",
                        governor::name(site.function),
                        loaded.object.name()
                    );
                }
            }
        }
        had.len() != before
    }
}

fn is_lasting(process: &WatchedProcess, now_ns: u64) -> bool {
    process.forked_ns == 0 || now_ns >= process.forked_ns + LASTING_NS
}

fn identify_rank(process: &mut WatchedProcess, spawns: &mut SpawnCounter) {
    let identity = RankIdentity::of(process.record.pid);
    (process.record.world_rank, process.record.job) =
        (identity.mpi_rank(), spawns.job_of(&identity));
    process.record.spawned = identity.is_spawned;
    process.target.local_ranks = identity.local_ranks.unwrap_or(0) as usize;
    if let Some(library) = &process.target.library {
        let number = match identity.mpi_rank().zip(identity.rank_variable) {
            Some((rank, variable)) => format!("{variable} makes it rank {rank}"),
            None => "no launcher's variable gives its number".to_owned(),
        };
        info!(
            "{process} is a rank: it has loaded {} from {}, and {number}",
            library.name, library.object.path
        );
    }
}

/// A hazard is never withdrawn: a callback can outlive the library that made it.
pub fn note_hazards(process: &mut WatchedProcess, found: Vec<Hazard>) {
    for hazard in found {
        if (process.target.hazards.iter()).all(|known| known.scope != hazard.scope) {
            info!(
                "{process} gets no return probes on {}: {}",
                hazard.scope, hazard.reason
            );
            process.target.hazards.push(hazard);
        }
    }
    let widest = process
        .target
        .hazards
        .iter()
        .min_by_key(|hazard| hazard.scope);
    process.record.hazard = widest
        .map(|hazard| hazard.reason.clone())
        .unwrap_or_default();
    process
        .record
        .set_return_probes(match widest.map(|hazard| hazard.scope) {
            None => ReturnProbes::All,
            Some(HazardScope::Everything) => ReturnProbes::None,
            Some(_) => ReturnProbes::Some,
        });
}
