//! Keeps the links in line with what each process needs and the budget allows.
//!
//! Links are immutable, so a change makes a new link, points the process's gates at it, and only
//! then closes the old one: no entry is missed or counted twice.
//!
//! One fact of the kernel shapes the rest. A link that is limited to a pid keeps its breakpoints out
//! of other processes, but if one of them traps at the same address through another link, it gets
//! the first link's return probe. So probes for unsafe processes sit on other instructions, and a
//! library never has shared and per-pid return probes at once.
//!
//! Classic uprobes are too slow to close for links to be replaced, so each function has its own.

mod making;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kpx_binary::objects::{Object, ObjectId};
use kpx_common::capture::MAX_FUNCTIONS;
use kpx_records::calls::ProbeId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::classic;
use super::costs::{CallCost, ProbeCosts};
use super::file_versions::FileVersions;
use super::governor::Shedding;
use super::link_plan::{self, LinkKey, LinkRules, ProbeKind, Sharing};
use super::links::close_in_background;
use super::loader::Probes;
use super::placement_log::{self, PlacementLog};

use super::sites::LibrarySites;
use super::target::ProbeTarget;
use crate::job::discovery::is_mapped_by_outsider;
use crate::lease;

/// Each per-pid link on a function slows every call of it, in all the processes, by about this.
const OTHER_LINK_NS: u32 = 100;
/// Up to here that is a small price for never touching a process outside the job.
const FEW_RANKS: usize = 4;
/// A breakpoint that stays for longer is another tracer's.
const LONGEST_REMOVAL: Duration = Duration::from_secs(2);

/// The links that calls have entered through and not yet left, and whether one of those calls keeps its probes.
pub type CallsInFlight = FxHashMap<u16, bool>;

struct Link {
    object: Arc<Object>,
    /// What the gates call it.
    tag: u16,
    /// Empty if the kernel refused it.
    handles: Vec<OwnedFd>,
    costs: Vec<CallCost>,
    wanted: bool,
    has_stray_hits: bool,
}

struct ProbedLibrary {
    sites: LibrarySites,
    sharing: Sharing,
}

pub struct LinkManager {
    costs: ProbeCosts,
    classic: bool,
    libraries: FxHashMap<ObjectId, ProbedLibrary>,
    links: FxHashMap<LinkKey, Link>,
    /// With the library, if the link has shared return probes.
    closing: Vec<(Option<ObjectId>, JoinHandle<()>)>,
    last_tag: u16,
    /// Plain probes stand in until a shared link has gone.
    is_unsharing: bool,
    log: PlacementLog,
    versions: FileVersions,
    pub warnings: BTreeSet<String>,
}

impl LinkManager {
    pub fn new(costs: ProbeCosts, classic: bool) -> Self {
        let (libraries, links) = (FxHashMap::default(), FxHashMap::default());
        Self {
            costs,
            classic,
            libraries,
            links,
            closing: Vec::new(),
            last_tag: 0,
            is_unsharing: false,
            log: PlacementLog::default(),
            versions: FileVersions::default(),
            warnings: BTreeSet::new(),
        }
    }

    /// For when a process outside the job has turned up. Returns whether that changes anything.
    pub fn stop_sharing(&mut self) -> bool {
        self.libraries
            .values_mut()
            .filter(|probed| probed.sharing == Sharing::Shared)
            .map(|probed| probed.sharing = Sharing::Outsider)
            .count()
            > 0
    }

    /// Whether another `sync_links` is due even if nothing else changes.
    pub fn is_in_transition(&self) -> bool {
        self.is_unsharing || self.has_unwanted_links()
    }

    pub fn has_unwanted_links(&self) -> bool {
        self.links.values().any(|link| !link.wanted)
    }

    /// For when a link has trapped behind a shut gate. Returns whether it has to go now.
    pub fn note_stray(&mut self, tag: u16) -> bool {
        let link = self
            .links
            .values_mut()
            .find(|link| link.tag == tag && !link.wanted);
        link.map(|link| link.has_stray_hits = true).is_some()
    }

    /// For a call in progress. If its link has to go, places probes on its function's exits, and returns
    /// their tag. A new return probe would not do: the kernel gives a call's return to the link of its entry.
    pub fn keep_exit(
        &mut self,
        probes: &Probes,
        target: &ProbeTarget,
        tag: u16,
        function: ProbeId,
    ) -> Option<u16> {
        let mut links = self.links.iter();
        let (own, _) = links.find(|(_, it)| it.tag == tag && it.has_stray_hits && !it.wanted)?;
        let key = LinkKey {
            kind: ProbeKind::Exits,
            functions: vec![function],
            ..*own
        };
        if !self.links.contains_key(&key) {
            let mut link = self.make_link(probes, target, target.object(key.object)?, &key);
            link.wanted = false;
            self.links.insert(key.clone(), link);
        }
        let link = &self.links[&key];
        (!link.handles.is_empty()).then_some(link.tag)
    }

    /// Makes the links that are wanted and points the gates at them. Of the others, the unsafe ones
    /// are closed at once, and returned; `retire` sees to the rest.
    pub fn sync_links(
        &mut self,
        probes: &mut Probes,
        targets: &mut [&mut ProbeTarget],
        shedding: &Shedding,
    ) -> Vec<u16> {
        self.closing.retain(|(_, closer)| !closer.is_finished());
        let mut closed = self.close_overwritten(targets);
        self.admit_libraries(probes, targets);
        self.links.values_mut().for_each(|link| link.wanted = false);
        let wanted: Vec<Vec<LinkKey>> = targets
            .iter()
            .map(|target| link_plan::wanted_links(target, shedding, self.rules_for(target)))
            .collect();
        let returning = link_plan::returning_functions(&wanted);
        let ranks = targets
            .iter()
            .filter(|target| target.probed_library().is_some())
            .count() as u32;
        for (target, keys) in targets.iter_mut().zip(wanted) {
            target.settings.gates.fill(0);
            self.log.unplanned(target, self.rules_for(target));
            for mut key in keys {
                self.avoid_return_probes(target, &mut key, &returning);
                self.open(probes, target, key, ranks);
            }
        }
        self.add_exit_costs(targets);
        for target in targets.iter() {
            probes.configure(target.pid, &target.settings);
        }
        closed.extend(self.remove_unsafe(targets));
        for target in targets.iter_mut().filter(|it| it.bars_return_probes()) {
            if std::mem::replace(&mut target.settings.may_make_error_handlers, 1) == 0 {
                probes.configure(target.pid, &target.settings);
            }
        }
        closed
    }

    /// Closes the links whose return probes a process may no longer have, and waits until those are
    /// out of its code. Their closers cannot tell, as they in turn wait for a thread that is held.
    fn remove_unsafe(&mut self, targets: &[&mut ProbeTarget]) -> Vec<u16> {
        let endangered = |key: &LinkKey| {
            let mut owners = targets.iter().filter(|target| key.pid == Some(target.pid));
            owners.find(|target| {
                key.kind == ProbeKind::Returning
                    && (key.functions.iter()).any(|&function| target.is_unsafe(function))
            })
        };
        let unwanted = self.links.iter().filter(|(_, link)| !link.wanted);
        let leaving =
            Vec::from_iter(unwanted.filter_map(|(key, _)| Some((key.clone(), endangered(key)?))));
        let closed = self.close(|key, _| leaving.iter().any(|it| it.0 == *key));
        let deadline = Instant::now() + LONGEST_REMOVAL;
        for (key, target) in leaving {
            let sites = &self.libraries[&key.object].sites;
            for &function in key.functions.iter().filter(|&&it| target.is_unsafe(it)) {
                while sites.shows_return_probe(function, target.pid, target.library_bias)
                    && Instant::now() < deadline
                {
                    lease::renew_for_change();
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
        }
        closed
    }

    /// A link stays open for the exits of its calls in flight, unless it costs the budget.
    /// Returns the links that were closed.
    pub fn retire(&mut self, shedding: &Shedding, in_flight: &CallsInFlight) -> Vec<u16> {
        let must_go = |key: &LinkKey, link: &Link| {
            let is_shed = key
                .functions
                .iter()
                .any(|function| shedding.is_shed(*function));
            in_flight
                .get(&link.tag)
                .is_none_or(|&is_kept| is_shed && !is_kept)
                || link.has_stray_hits
        };
        self.close(|key, link| !link.wanted && must_go(key, link))
    }

    /// Takes every probe out, without waiting for the kernel to free them.
    pub fn close_all(&mut self) {
        self.close(|_, _| true);
    }

    /// Before a file's new contents get a probe, all those on its old ones have to be gone.
    fn close_overwritten(&mut self, targets: &[&mut ProbeTarget]) -> Vec<u16> {
        let objects = targets.iter().flat_map(|target| target.objects());
        if objects.filter(|it| self.versions.note(it)).count() == 0 {
            return Vec::new();
        }
        let objects = self.links.values().map(|link| &link.object);
        let outdated = Vec::from_iter(
            objects
                .filter(|it| self.versions.is_outdated(it))
                .map(|it| it.id),
        );
        let closed = self.close(|key, _| outdated.contains(&key.object));
        lease::renew_for_change();
        for (_, closer) in self.closing.drain(..) {
            closer.join().ok();
        }
        if self.classic {
            classic::await_closes();
        }
        closed
    }

    fn admit_libraries(&mut self, probes: &Probes, targets: &[&mut ProbeTarget]) {
        for target in targets {
            let Some(library) = target
                .probed_library()
                .filter(|library| !self.libraries.contains_key(&library.object.id))
            else {
                continue;
            };
            let present = targets
                .iter()
                .filter(|other| other.library.is_some())
                .count();
            let ranks = present.max(target.local_ranks);
            // Classic probes on the library have no return probe, and the fewer, the sooner they go.
            let few_ranks = if self.classic { 1 } else { FEW_RANKS };
            let sharing = if ranks <= few_ranks {
                Sharing::FewRanks
            } else if !self.classic && probes.session.is_none() {
                Sharing::NoSessions
            } else if is_mapped_by_outsider(&library.object, |pid| probes.is_watching(pid)) {
                Sharing::Outsider
            } else {
                Sharing::Shared
            };
            self.libraries.insert(
                library.object.id,
                ProbedLibrary {
                    sites: LibrarySites::new(library),
                    sharing,
                },
            );
        }
        let unshared = |object: &ObjectId| {
            self.libraries
                .get(object)
                .is_some_and(|probed| probed.sharing != Sharing::Shared)
        };
        self.is_unsharing = self
            .links
            .keys()
            .any(|key| key.pid.is_none() && unshared(&key.object))
            || self
                .closing
                .iter()
                .any(|(shared, _)| shared.as_ref().is_some_and(unshared));
    }

    fn rules_for(&self, target: &ProbeTarget) -> LinkRules {
        let library = (target.library.as_ref()).and_then(|it| self.libraries.get(&it.object.id));
        LinkRules {
            is_classic: self.classic,
            sharing: library.map_or(Sharing::FewRanks, |it| it.sharing),
            is_unsharing: self.is_unsharing,
        }
    }

    /// Drops a function whose only probe point is one on which another process has its return probe.
    fn avoid_return_probes(
        &mut self,
        target: &ProbeTarget,
        key: &mut LinkKey,
        returning: &FxHashSet<(ObjectId, ProbeId)>,
    ) {
        if key.kind != ProbeKind::Plain {
            return;
        }
        let sites = &self.libraries[&key.object].sites;
        key.functions.retain(|&function| {
            let safe = sites.has_plain_point(function) || !returning.contains(&(key.object, function));
            if let (false, Some(name)) = (safe, function.symbol()) {
                let why = "its only probe point has another rank's return probe";
                self.log.refused(target, key.object, Some(function), why);
                self.warnings.insert(format!("{name} is not counted in ranks without return probes; trace with --return-probes never to count it"));
            }
            safe
        });
    }

    /// Makes the link unless it exists, and points the target's gates at it.
    fn open(&mut self, probes: &Probes, target: &mut ProbeTarget, key: LinkKey, ranks: u32) {
        if !self.links.contains_key(&key)
            && let Some(object) = target.object(key.object)
        {
            let link = self.make_link(probes, target, object, &key);
            self.links.insert(key.clone(), link);
        }
        let Some(link) = self.links.get_mut(&key) else {
            return;
        };
        link.wanted = true;
        let others_ns = if key.pid.is_some() {
            ranks.saturating_sub(1) * OTHER_LINK_NS
        } else {
            0
        };
        for (function, cost) in key.functions.iter().zip(&link.costs) {
            target.settings.gates[function.index()] = link.tag;
            target.costs.resize(MAX_FUNCTIONS, CallCost::default());
            target.costs[function.index()] = CallCost {
                inside_ns: cost.inside_ns + others_ns / 2,
                outside_ns: cost.outside_ns + others_ns / 2,
            };
        }
    }

    /// Later calls pass those exits too.
    fn add_exit_costs(&self, targets: &mut [&mut ProbeTarget]) {
        for (key, link) in self.links.iter().filter(|it| it.0.kind == ProbeKind::Exits) {
            let owners = targets.iter_mut();
            let owners = owners.filter(|it| key.pid.is_none_or(|pid| pid == it.pid));
            for cost in owners.filter_map(|it| it.costs.get_mut(key.functions[0].index())) {
                cost.outside_ns += link.costs[0].outside_ns;
            }
        }
    }

    fn close(&mut self, is_due: impl Fn(&LinkKey, &Link) -> bool) -> Vec<u16> {
        let mut tags = Vec::new();
        for (key, link) in self.links.extract_if(|key, link| is_due(key, link)) {
            if !link.handles.is_empty() {
                placement_log::link("closed", link.tag, &link.object, &key);
            }
            let shared = key.pid.is_none().then_some(key.object);
            self.closing.extend(
                link.handles
                    .into_iter()
                    .filter_map(|handle| close_in_background(handle, self.classic))
                    .map(|closer| (shared, closer)),
            );
            tags.push(link.tag);
        }
        tags
    }
}
