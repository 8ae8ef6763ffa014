//! A stack as the program's author would tell it: their own functions, and then what those called.

use kpx_records::library::{Library, stand_in};
use kpx_records::site::Site;
use kpx_records::{Cause, Frame, OpenMpState};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::index::state_name;
use crate::catalog::Catalog;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CalleeKind {
    Function,
    Library,
    Mpi,
    #[serde(rename = "openmp")]
    OpenMp,
    Blocked,
    /// It stands for the callers that a stack lacks.
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct Callee {
    pub name: String,
    pub kind: CalleeKind,
    pub object: Option<String>,
    pub file: Option<String>,
    /// Where a function is declared.
    pub line: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ThreadState {
    Runnable,
    Blocked(Cause),
    BlockedInMpi,
}

/// Where a stack begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    ThreadStart,
    /// An OpenMP worker's stack starts at a region's body.
    Team,
    CutShort,
}

#[derive(Clone, Copy)]
pub struct Step {
    /// A place in `CallPaths::callees`.
    pub callee: usize,
    /// The OpenMP runtime made the call.
    pub is_forked: bool,
}

/// A site, with what is worked out once for it.
struct Place {
    site: Site,
    library: Option<Library>,
    /// `None` unless it is the program's own.
    callee: Option<usize>,
}

#[derive(Default)]
pub struct Callees {
    pub all: Vec<Callee>,
    numbers: FxHashMap<(String, CalleeKind, Option<String>), usize>,
}

impl Callees {
    fn number(&mut self, callee: Callee) -> usize {
        // Each of a script's files has its own `<module>`.
        let home = callee.object.as_ref().or(callee.file.as_ref());
        let key = (callee.name.clone(), callee.kind, home.cloned());
        *self.numbers.entry(key).or_insert_with(|| {
            self.all.push(callee);
            self.all.len() - 1
        })
    }

    pub fn named(&mut self, kind: CalleeKind, name: &str, object: Option<String>) -> usize {
        self.number(Callee {
            name: name.to_owned(),
            kind,
            object,
            file: None,
            line: None,
        })
    }

    /// Its unnamed functions are all one.
    fn library(&mut self, entry: &Site) -> Option<usize> {
        let name = match entry.function.as_deref().filter(|_| entry.is_named()) {
            Some(name) => public_name(name),
            None => entry.object.as_deref()?,
        };
        Some(self.named(CalleeKind::Library, name, entry.object.clone()))
    }
}

pub struct CallPaths<'a> {
    catalog: &'a Catalog,
    pub callees: Callees,
    /// By location, the physical function first.
    places: FxHashMap<u32, Vec<Place>>,
}

impl<'a> CallPaths<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self {
            catalog,
            callees: Callees::default(),
            places: FxHashMap::default(),
        }
    }

    /// The outermost step first.
    pub fn path(&mut self, leaf: u32, state: ThreadState) -> (Origin, Vec<Step>) {
        self.path_of_frames(&Vec::from_iter(self.catalog.stack(leaf)), state)
    }

    /// For an MPI call of which only the caller is known.
    pub fn path_of_site(&mut self, call: u32, location: u32) -> (Origin, Vec<Step>) {
        let leaf = Frame {
            call,
            ..Frame::default()
        };
        let caller = Frame {
            location,
            cut_short: true,
            ..Frame::default()
        };
        self.path_of_frames(&[&leaf, &caller], ThreadState::Runnable)
    }

    fn path_of_frames(&mut self, frames: &[&Frame], state: ThreadState) -> (Origin, Vec<Step>) {
        frames.iter().for_each(|it| self.learn(it.location));
        let places = frames
            .iter()
            .rev()
            .flat_map(|it| &self.places[&it.location]);
        let mut places = Vec::from_iter(places);
        let is_own = |it: &&Place| it.callee.is_some();
        // A script's line comes last, even if native code of the program's lies between it and MPI.
        if let [outer @ .., last] = &places[..]
            && last.site.is_python()
            && frames.first().is_some_and(|it| it.call != 0)
            && outer
                .iter()
                .rfind(|it| is_own(it))
                .is_some_and(|it| !it.site.is_python())
        {
            places.pop();
        }
        // Without its symbol, `_start` looks like the program's own.
        let is_libc_start = |it: &&Place| it.site.function.as_deref() == Some("__libc_start_main");
        let start = places.iter().take(2).position(is_libc_start).unwrap_or(0);
        let places = &places[start..];
        let (own, below) = places.split_at(places.iter().rposition(is_own).map_or(0, |at| at + 1));

        let mut before_own = own.iter().take_while(|it| !is_own(it));
        let origin = match frames.last() {
            _ if before_own.any(|it| it.library == Some(Library::OpenMp)) => Origin::Team,
            Some(root) if root.cut_short => Origin::CutShort,
            _ => Origin::ThreadStart,
        };
        let callees = &mut self.callees;
        let innermost = frames.first().map(|it| (it.call, it.openmp()));
        let end = match (innermost.unwrap_or((0, OpenMpState::Outside)), state) {
            ((0, OpenMpState::Outside), ThreadState::Runnable) => {
                library_entry(own.last().copied(), below).and_then(|it| callees.library(it))
            }
            ((0, OpenMpState::Outside), ThreadState::BlockedInMpi) => {
                Some(callees.named(CalleeKind::Mpi, "MPI (unnamed call)", None))
            }
            ((0, OpenMpState::Outside), ThreadState::Blocked(cause)) => {
                Some(callees.named(CalleeKind::Blocked, blocked_name(cause), None))
            }
            ((0, state), _) => Some(callees.named(CalleeKind::OpenMp, state_name(state), None)),
            ((call, _), _) => {
                Some(callees.named(CalleeKind::Mpi, self.catalog.call_name(call), None))
            }
        };
        let mut steps = own_steps(own);
        steps.extend(end.map(|callee| Step {
            callee,
            is_forked: false,
        }));
        (origin, steps)
    }

    fn learn(&mut self, location: u32) {
        self.places.entry(location).or_insert_with(|| {
            let sites = self.catalog.sites(location).into_iter().rev().enumerate();
            let place = |(depth, site): (usize, Site)| Place {
                library: site.library(),
                callee: (!site.is_system()).then(|| {
                    self.callees.number(Callee {
                        name: site.function.clone().unwrap_or_default(),
                        kind: CalleeKind::Function,
                        object: site.object.clone(),
                        file: site.file.clone(),
                        line: self.catalog.declared_line(location, depth),
                    })
                }),
                site,
            };
            sites.map(place).collect()
        });
    }
}

/// A function that recurs has only its outermost call. One without a name says nothing as a
/// caller, so it is kept only where it does the work.
fn own_steps(places: &[&Place]) -> Vec<Step> {
    let (mut steps, mut seen, mut is_forked) = (Vec::new(), FxHashSet::default(), false);
    for (at, place) in places.iter().enumerate() {
        is_forked |= place.library == Some(Library::OpenMp);
        if let Some(callee) = place.callee
            && (place.site.is_named() || at + 1 == places.len())
            && seen.insert(callee)
        {
            let is_forked = std::mem::take(&mut is_forked);
            steps.push(Step { callee, is_forked });
        }
    }
    steps
}

/// `None` if what lies below the caller was compiled into it, as templates are.
fn library_entry<'a>(caller: Option<&Place>, below: &[&'a Place]) -> Option<&'a Site> {
    let mut sites = below.iter().map(|it| &it.site);
    stand_in(sites.clone().rev()).or_else(|| match caller {
        Some(caller) => sites.find(|it| it.object != caller.site.object),
        None => sites.next_back(),
    })
}

/// What the program called, for glibc's `__GI___libc_write`, `__sprintf_chk` or `__memcpy_avx2`.
fn public_name(name: &str) -> &str {
    const VARIANTS: [&str; 6] = ["_chk", "_avx", "_evex", "_sse", "_erms", "_fma"];
    let name = name.strip_prefix("__GI_").unwrap_or(name);
    let variant = name.strip_prefix("__").and_then(|rest| {
        let end = VARIANTS.iter().filter_map(|it| rest.find(it)).min()?;
        Some(rest[..end].trim_start_matches('_'))
    });
    variant.or(name.strip_prefix("__libc_")).unwrap_or(name)
}

fn blocked_name(cause: Cause) -> &'static str {
    match cause {
        Cause::Sleep => "asleep",
        Cause::File | Cause::Socket | Cause::OtherIo => "blocked on I/O",
        Cause::Mutex => "blocked on a lock",
        Cause::Condition | Cause::Barrier | Cause::Join | Cause::Semaphore | Cause::Futex => {
            "waiting for another thread"
        }
    }
}
