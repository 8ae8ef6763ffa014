//! What one process needs probed.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::Zeroable;
use kpx_binary::objects::{Object, ObjectId};
use kpx_common::settings::ProcessSettings;
use kpx_records::calls::ProbeId;

use super::costs::CallCost;
use super::sites::CounterSite;
use crate::runtimes::library::Library;
use crate::runtimes::screening::{Hazard, HazardScope};

/// A process, as far as placing its probes goes.
pub struct ProbeTarget {
    pub pid: u32,
    pub library: Option<Arc<Library>>,
    /// What the library's addresses are shifted by in this process.
    pub library_bias: u64,
    /// The recorder sees its calls, so the library needs no probes.
    pub is_recorded: bool,
    pub loader: Option<Arc<Object>>,
    pub counters: Vec<Arc<CounterSite>>,
    pub runtime_entries: Vec<Arc<CounterSite>>,
    pub allocators: Vec<Arc<CounterSite>>,
    pub hazards: Vec<Hazard>,
    /// The only MPI functions to probe; none means all.
    pub imports: BTreeSet<ProbeId>,
    /// How many ranks its launcher says that this host will have.
    pub local_ranks: usize,
    pub settings: Box<ProcessSettings>,
    /// By function.
    pub costs: Vec<CallCost>,
}

impl ProbeTarget {
    pub fn new(pid: u32) -> Self {
        let settings = Box::new(ProcessSettings::zeroed());
        Self {
            pid,
            library: None,
            library_bias: 0,
            is_recorded: false,
            loader: None,
            counters: Vec::new(),
            runtime_entries: Vec::new(),
            allocators: Vec::new(),
            hazards: Vec::new(),
            imports: BTreeSet::new(),
            local_ranks: 0,
            settings,
            costs: Vec::new(),
        }
    }

    pub fn probed_library(&self) -> Option<&Arc<Library>> {
        self.library.as_ref().filter(|_| !self.is_recorded)
    }

    pub fn has_probes(&self) -> bool {
        self.objects().next().is_some()
    }

    pub fn counted(&self) -> impl Iterator<Item = &Arc<CounterSite>> {
        (self.counters.iter().chain(&self.runtime_entries)).chain(&self.allocators)
    }

    pub(super) fn counter(&self, object: ObjectId, function: ProbeId) -> Option<&Arc<CounterSite>> {
        self.counted()
            .find(|it| (it.object.id, it.function) == (object, function))
    }

    /// The objects that it has probes in, some of them many times.
    pub(super) fn objects(&self) -> impl Iterator<Item = &Arc<Object>> {
        let library = self.library.iter().map(|library| &library.object);
        (library.chain(&self.loader)).chain(self.counted().map(|counter| &counter.object))
    }

    pub(super) fn object(&self, id: ObjectId) -> Option<&Arc<Object>> {
        self.objects().find(|object| object.id == id)
    }

    pub fn is_unsafe(&self, function: ProbeId) -> bool {
        self.hazard_in(function).is_some()
    }

    pub fn bars_return_probes(&self) -> bool {
        (self.hazards.iter()).any(|hazard| hazard.scope == HazardScope::Everything)
    }

    /// Whether one of its threads may be waiting for its return probes to go.
    pub fn may_be_held(&self) -> bool {
        let settings = &self.settings;
        self.bars_return_probes()
            && settings.may_make_error_handlers == 0
            && settings.gates.iter().any(|&link| link != 0)
    }

    /// What rules out a return probe on the function.
    pub(super) fn hazard_in(&self, function: ProbeId) -> Option<&Hazard> {
        let call = function.call()?;
        self.hazards.iter().find(|hazard| hazard.reaches(call))
    }
}
