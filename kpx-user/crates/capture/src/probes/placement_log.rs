//! Says how each function is probed, or why it is not. Links are made again for every window, so
//! each outcome is logged only the first time.

use std::fmt::Display;

use kpx_binary::address_space::LOADER_HOOK;
use kpx_binary::objects::{Object, ObjectId};
use kpx_common::capture::role;
use kpx_records::calls::ProbeId;
use log::{Level, info, log_enabled};
use rustc_hash::FxHashSet;

use super::link_plan::{self, LinkKey, LinkRules, ProbeKind, Sharing};
use super::sites::FunctionProbes;
use super::target::ProbeTarget;

const MOST_OFFSETS: usize = 4;

#[derive(PartialEq, Eq, Hash)]
enum Outcome {
    Placed { kind: ProbeKind, is_shared: bool },
    Refused(String),
}

#[derive(Default)]
pub struct PlacementLog {
    /// With no function for the dynamic loader's hook.
    logged: FxHashSet<(ObjectId, Option<ProbeId>, Outcome)>,
}

impl PlacementLog {
    pub fn placed(
        &mut self,
        target: &ProbeTarget,
        key: &LinkKey,
        rules: LinkRules,
        function: Option<ProbeId>,
        placed: &FunctionProbes,
    ) {
        let outcome = Outcome::Placed {
            kind: key.kind,
            is_shared: key.pid.is_none(),
        };
        if log_enabled!(Level::Info)
            && let Some(object) = target.object(key.object)
            && self.logged.insert((object.id, function, outcome))
        {
            info!(
                "placed {} in {} at {} ({}): {}; {}",
                name(target, object, function),
                object.name(),
                offsets(placed),
                if placed.is_emulated {
                    "emulated"
                } else {
                    "single-stepped"
                },
                method(target, key.kind, function, placed),
                scope(key.kind, rules),
            );
        }
    }

    pub fn refused(
        &mut self,
        target: &ProbeTarget,
        object: ObjectId,
        function: Option<ProbeId>,
        why: impl Display,
    ) {
        if log_enabled!(Level::Info)
            && let Some(object) = target.object(object)
            && (self.logged).insert((object.id, function, Outcome::Refused(why.to_string())))
        {
            info!(
                "refused {} in {}: {why}",
                name(target, object, function),
                object.name()
            );
        }
    }

    /// The MPI functions for which no link is even planned.
    pub fn unplanned(&mut self, target: &ProbeTarget, rules: LinkRules) {
        let Some(library) = target
            .probed_library()
            .filter(|_| log_enabled!(Level::Info))
        else {
            return;
        };
        for &(function, _) in &library.functions {
            if let Err(why) = link_plan::kind_for(target, function, rules) {
                self.refused(target, library.object.id, Some(function), why);
            }
        }
    }
}

/// `event` is what happened to the link.
pub fn link(event: &str, tag: u16, object: &Object, key: &LinkKey) {
    info!(
        "{event} link {tag} on {} for {}: {}",
        object.name(),
        (key.pid).map_or("all processes".to_owned(), |pid| format!("pid {pid}")),
        match key.functions[..] {
            [] => "library loads".to_owned(),
            [only] => only.symbol().unwrap_or("1 function".to_owned()),
            _ => format!("{} functions", key.functions.len()),
        },
    );
}

fn name(target: &ProbeTarget, object: &Object, function: Option<ProbeId>) -> String {
    let counted_symbol = |function| {
        let address = *target.counter(object.id, function)?.addresses.first()?;
        object.image.symbol_around(address)
    };
    match function {
        None => LOADER_HOOK.to_owned(),
        Some(ProbeId::GOMP_FORK) => "GOMP_parallel*".to_owned(),
        Some(ProbeId::KMP_FORK) => "__kmpc_fork_call".to_owned(),
        Some(ProbeId::HEAP) => "malloc and its kin".to_owned(),
        Some(ProbeId::MAPPINGS) => "mmap and mremap".to_owned(),
        Some(function) => function.symbol().unwrap_or_else(|| {
            let (symbol, counter) = (counted_symbol(function), function.counter());
            format!(
                "{} (counter {})",
                symbol.unwrap_or("unnamed code"),
                counter.unwrap_or(0)
            )
        }),
    }
}

fn offsets(placed: &FunctionProbes) -> String {
    let entries = placed
        .probes
        .iter()
        .filter(|(_, it)| it.role != role::RET_INSTRUCTION);
    let offsets: Vec<_> = entries.map(|(offset, _)| format!("{offset:#x}")).collect();
    match offsets.split_at(offsets.len().min(MOST_OFFSETS)) {
        (shown, []) => format!("file offset {}", shown.join(", ")),
        (shown, rest) => format!("file offset {} and {} more", shown.join(", "), rest.len()),
    }
}

fn method(
    target: &ProbeTarget,
    kind: ProbeKind,
    function: Option<ProbeId>,
    placed: &FunctionProbes,
) -> String {
    let has = |role| placed.probes.iter().filter(|it| it.1.role == role).count();
    match kind {
        ProbeKind::Returning => "return probe, as nothing rules one out".to_owned(),
        ProbeKind::Plain => {
            let hazard = function.and_then(|function| target.hazard_in(function));
            let why = hazard.map_or("a shared link is still closing", |it| &it.reason);
            match has(role::LONE_ENTRY) {
                0 => format!(
                    "entry and exits ({}), with no return probe ({why})",
                    has(role::RET_INSTRUCTION)
                ),
                _ => {
                    format!("entry only, as not all exits were found, with no return probe ({why})")
                }
            }
        }
        ProbeKind::Exits => "exits only, for a call in progress".to_owned(),
        ProbeKind::ErrorHandler => "entry only, to remove return probes in time".to_owned(),
        ProbeKind::Counting => match has(role::ALLOCATED) {
            0 => "entry only, which is all that it needs".to_owned(),
            exits => format!("entries and exits ({exits}), as allocators get no return probe"),
        },
        ProbeKind::LibraryLoad => "entry only, to see libraries as they load".to_owned(),
    }
}

fn scope(kind: ProbeKind, rules: LinkRules) -> String {
    let link = if rules.is_classic {
        "classic uprobe"
    } else {
        "link"
    };
    let (scope, why) = match (kind, rules.sharing) {
        (ProbeKind::Counting | ProbeKind::LibraryLoad, _) => {
            ("per-pid", "only MPI's probes are shared")
        }
        (_, Sharing::Shared) => ("shared", "one for each rank would cost more"),
        (_, Sharing::FewRanks) => ("per-pid", "the ranks are few"),
        (_, Sharing::NoSessions) => ("per-pid", "the kernel has no session links"),
        (_, Sharing::Outsider) => ("per-pid", "a process outside the job uses the library"),
    };
    format!("{scope} {link}, as {why}")
}
