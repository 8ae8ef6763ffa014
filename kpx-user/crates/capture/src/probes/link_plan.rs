//! Which links a process should have. It does no I/O.

use std::collections::BTreeMap;

use kpx_binary::objects::ObjectId;
use kpx_records::calls::{LinkGroup, Operation, ProbeId};
use rustc_hash::FxHashSet;

use super::governor::Shedding;
use super::target::ProbeTarget;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ProbeKind {
    /// An entry probe and a return probe.
    Returning,
    /// Entries and `ret` instructions.
    Plain,
    /// `ret` instructions alone, for calls in progress whose own link has to go.
    Exits,
    /// Entries that keep a thread from its return probes until they are gone.
    ErrorHandler,
    Counting,
    LibraryLoad,
}

/// All that a link is made from: equal keys can use the same link.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LinkKey {
    pub object: ObjectId,
    /// `None` for a link that all processes share.
    pub pid: Option<u32>,
    pub kind: ProbeKind,
    pub functions: Vec<ProbeId>,
}

/// Whether all processes share the links on an MPI library and, if not, why.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Shared,
    FewRanks,
    NoSessions,
    /// A process outside the job has the library mapped.
    Outsider,
}

#[derive(Clone, Copy)]
pub struct LinkRules {
    /// Each function has a link of its own.
    pub is_classic: bool,
    /// For the target's MPI library.
    pub sharing: Sharing,
    /// Plain probes stand in until a shared link has gone.
    pub is_unsharing: bool,
}

/// Which functions have a link in common. To take one out, the link has to be made again for the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Company {
    Group(LinkGroup),
    Hot,
    /// They may turn hot again, which then leaves their large groups alone.
    Cooled,
    Alone(ProbeId),
}

pub fn wanted_links(target: &ProbeTarget, shedding: &Shedding, rules: LinkRules) -> Vec<LinkKey> {
    let mut groups = BTreeMap::<_, Vec<ProbeId>>::new();
    let mut want = |object, pid, kind, function: ProbeId| {
        if !shedding.is_shed(function) {
            let group = match () {
                () if rules.is_classic => Company::Alone(function),
                () if shedding.hot.contains(&function) => Company::Hot,
                () if shedding.cooled.contains(&function) => Company::Cooled,
                () => Company::Group(function.group()),
            };
            groups
                .entry((object, pid, kind, group))
                .or_default()
                .push(function);
        }
    };
    let own = Some(target.pid);
    if let Some(library) = target.probed_library() {
        let pid = own.filter(|_| rules.sharing != Sharing::Shared);
        for &(function, _) in &library.functions {
            if let Ok(kind) = kind_for(target, function, rules) {
                want(library.object.id, pid, kind, function);
            }
        }
    }
    for counter in target.counted() {
        want(
            counter.object.id,
            own,
            ProbeKind::Counting,
            counter.function,
        );
    }
    if let Some(loader) = &target.loader {
        groups.insert(
            (
                loader.id,
                own,
                ProbeKind::LibraryLoad,
                Company::Group(LinkGroup::Rest),
            ),
            Vec::new(),
        );
    }
    let key = |((object, pid, kind, _), functions)| LinkKey {
        object,
        pid,
        kind,
        functions,
    };
    groups.into_iter().map(key).collect()
}

/// How an MPI function is probed in this process, or why it is not.
pub fn kind_for(
    target: &ProbeTarget,
    function: ProbeId,
    rules: LinkRules,
) -> Result<ProbeKind, &'static str> {
    if !target.imports.is_empty() && !target.imports.contains(&function) {
        Err("the program does not import it, and classic uprobes are slow to remove")
    } else if (function.call()).is_some_and(|call| call.operation == Operation::MakeErrorHandler) {
        match target.is_unsafe(function) {
            true => Err("it is probed only to rule out return probes, and there are none"),
            false => Ok(ProbeKind::ErrorHandler),
        }
    } else if rules.is_unsharing || target.is_unsafe(function) {
        Ok(ProbeKind::Plain)
    } else {
        Ok(ProbeKind::Returning)
    }
}

/// The functions that have a per-pid return probe in some process.
pub fn returning_functions(wanted: &[Vec<LinkKey>]) -> FxHashSet<(ObjectId, ProbeId)> {
    let keys = wanted
        .iter()
        .flatten()
        .filter(|key| key.kind == ProbeKind::Returning && key.pid.is_some());
    keys.flat_map(|key| key.functions.iter().map(|&function| (key.object, function)))
        .collect()
}
