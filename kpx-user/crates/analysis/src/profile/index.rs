//! Decides which row of the profile a location belongs to. Rows go by the source: the copies that
//! a compiler makes of a function, loop or line share one.

use std::hash::Hash;
use std::path::PathBuf;

use kpx_records::site::Site;
use kpx_records::{Counter, OpenMpState};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Function, Line, Loop, ProfileTime};
use crate::catalog::Catalog;

/// Stands for code outside any ELF file, such as a JIT compiler's.
pub const GENERATED_CODE: &str = "[generated code]";

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum RowId {
    Function(usize),
    Loop(usize),
    Line(usize),
}

pub struct RowTable<Key, T> {
    pub rows: Vec<T>,
    numbers: FxHashMap<Key, usize>,
}

impl<Key: Hash + Eq, T> RowTable<Key, T> {
    fn new() -> Self {
        Self {
            rows: Vec::new(),
            numbers: FxHashMap::default(),
        }
    }

    fn number(&mut self, key: Key, row: impl FnOnce() -> T) -> usize {
        *self.numbers.entry(key).or_insert_with(|| {
            self.rows.push(row());
            self.rows.len() - 1
        })
    }
}

/// Name, object and file.
type FunctionKey = (String, Option<String>, Option<String>);
/// Function, file, and either the lines or the offset.
pub type LoopKey = (String, Option<String>, Option<(u32, u32)>, Option<u64>);

#[derive(Clone, Default)]
pub struct StackRows {
    /// The innermost function, loop and line.
    pub innermost: Vec<RowId>,
    /// The same of the program's own code, or an MPI call or a state of OpenMP.
    pub own: Vec<RowId>,
    pub all: Vec<RowId>,
}

pub struct ProfileIndex<'a> {
    catalog: &'a Catalog,
    pub functions: RowTable<FunctionKey, Function>,
    pub loops: RowTable<LoopKey, Loop>,
    pub lines: RowTable<(PathBuf, u32), Line>,
    /// The functions of which an inlined copy was seen.
    pub inlined: FxHashSet<usize>,
    /// A physical function stays one row even if its lines are in several files.
    by_start: FxHashMap<(u32, u64), usize>,
    /// By location, MPI call and state of OpenMP.
    by_frame: FxHashMap<(u32, u32, i32), StackRows>,
}

impl<'a> ProfileIndex<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self {
            catalog,
            functions: RowTable::new(),
            loops: RowTable::new(),
            lines: RowTable::new(),
            inlined: FxHashSet::default(),
            by_start: FxHashMap::default(),
            by_frame: FxHashMap::default(),
        }
    }

    pub fn rows_of_stack(&mut self, leaf: u32) -> StackRows {
        let (mut innermost, mut own, mut all) = (None, Vec::new(), Vec::new());
        for frame in self.catalog.stack(leaf) {
            let key = (frame.location, frame.call, frame.openmp);
            if !self.by_frame.contains_key(&key) {
                let rows = match (frame.call, frame.openmp()) {
                    (0, OpenMpState::Outside) => self.rows_of_location(frame.location),
                    (0, state) => self.rows_of_runtime(state_name(state)),
                    (call, _) => self.rows_of_runtime(self.catalog.call_name(call)),
                };
                self.by_frame.insert(key, rows);
            }
            let rows = &self.by_frame[&key];
            innermost.get_or_insert_with(|| rows.innermost.clone());
            if own.is_empty() {
                own.clone_from(&rows.own);
            }
            all.extend(&rows.all);
        }
        let innermost: Vec<RowId> = innermost.unwrap_or_default();
        if own.is_empty() {
            let leaf_function = innermost.first().copied();
            own.extend(self.stand_in(leaf).or(leaf_function));
            all.extend(&own);
        }
        all.sort_unstable();
        all.dedup();
        StackRows {
            innermost,
            own,
            all,
        }
    }

    /// The function that stands for a stack without code of the program's own.
    fn stand_in(&mut self, leaf: u32) -> Option<RowId> {
        let site = self.catalog.own_stack(leaf).next()?;
        let catalog = self.catalog;
        let mut frames = catalog.stack(leaf).take_while(|_| site.object.is_some());
        let place = frames.find_map(|frame| {
            let sites = catalog.sites(frame.location);
            Some((
                frame.location,
                sites.iter().rev().position(|it| *it == site)?,
            ))
        });
        let (location, depth) = place.unwrap_or_default();
        Some(RowId::Function(self.function(location, &site, depth)))
    }

    pub fn time_mut(&mut self, row: RowId) -> &mut ProfileTime {
        match row {
            RowId::Function(number) => &mut self.functions.rows[number].time,
            RowId::Loop(number) => &mut self.loops.rows[number].time,
            RowId::Line(number) => &mut self.lines.rows[number].time,
        }
    }

    pub fn line(&self, file: &str, line: u32) -> Option<&Line> {
        Some(&self.lines.rows[*self.lines.numbers.get(&(file.into(), line))?])
    }

    pub fn counted_function(&mut self, counter: &Counter) -> usize {
        let mut site = self
            .catalog
            .sites(counter.location)
            .pop()
            .unwrap_or_default();
        if site.function.is_none() || site.is_stripped() {
            site.function = Some(counter.function.clone());
        }
        self.function(counter.location, &site, 0)
    }

    fn rows_of_runtime(&mut self, name: &str) -> StackRows {
        let function = Some(name.to_owned());
        let site = Site {
            function,
            ..Site::default()
        };
        let own = vec![RowId::Function(self.function(0, &site, 0))];
        StackRows {
            innermost: own.clone(),
            all: own.clone(),
            own,
        }
    }

    fn rows_of_location(&mut self, location: u32) -> StackRows {
        let sites = self.catalog.sites(location);
        let Some(physical) = sites.last() else {
            return StackRows::default();
        };
        let mut rows = StackRows::default();
        for (depth, site) in sites.iter().rev().enumerate() {
            rows.innermost = vec![RowId::Function(self.function(location, site, depth))];
            if let Some((file, line)) = site.file.as_ref().zip(site.line) {
                let row = || Line {
                    function: name(site),
                    file: file.clone(),
                    line,
                    ..Line::default()
                };
                rows.innermost
                    .push(RowId::Line(self.lines.number((file.into(), line), row)));
            }
            if !site.is_system() {
                rows.own.clone_from(&rows.innermost);
            }
            rows.all.extend(&rows.innermost);
        }
        let mut lacks_own_loop = !rows.own.is_empty();
        for (nesting, found) in self.catalog.loops(location).iter().enumerate() {
            let new = Loop::at(self.catalog, location, found);
            let written_in = Site {
                function: Some(new.function.clone()),
                file: found.file.clone(),
                object: physical.object.clone().filter(|_| found.file.is_some()),
                ..Site::default()
            };
            let row = RowId::Loop(self.loops.number(new.key(), || new));
            rows.innermost.extend((nesting == 0).then_some(row));
            if lacks_own_loop && !written_in.is_system() {
                rows.own.push(row);
                lacks_own_loop = false;
            }
            rows.all.push(row);
        }
        rows
    }

    /// `depth` counts the inlining between the location's physical function and `site`.
    fn function(&mut self, location: u32, site: &Site, depth: usize) -> usize {
        let start = self.catalog.function_start(location).filter(|_| depth == 0);
        let known = start.and_then(|start| self.by_start.get(&start).copied());
        let number = known.unwrap_or_else(|| {
            let key = (name(site), site.object.clone(), site.file.clone());
            self.functions.number(key, || Function {
                name: name(site),
                object: site.object.clone(),
                file: site.file.clone(),
                line: self.catalog.declared_line(location, depth),
                near: site.near.clone(),
                language: site.is_python().then_some("python"),
                ..Function::default()
            })
        });
        self.by_start.extend(start.map(|start| (start, number)));
        self.inlined.extend((depth > 0).then_some(number));
        number
    }
}

impl Loop {
    /// For one of the loops around a location.
    pub(crate) fn at(catalog: &Catalog, location: u32, found: &kpx_records::Loop) -> Self {
        let physical = || name(&catalog.sites(location).pop().unwrap_or_default());
        Self {
            function: found.function.clone().unwrap_or_else(physical),
            file: found.file.clone(),
            from_line: found.from_line,
            to_line: found.to_line,
            offset: found
                .from_line
                .zip(found.to_line)
                .is_none()
                .then_some(found.start),
            ..Self::default()
        }
    }

    pub(crate) fn key(&self) -> LoopKey {
        (
            self.function.clone(),
            self.file.clone(),
            self.from_line.zip(self.to_line),
            self.offset,
        )
    }
}

fn name(site: &Site) -> String {
    site.function
        .as_deref()
        .unwrap_or(GENERATED_CODE)
        .to_owned()
}

pub fn state_name(state: OpenMpState) -> &'static str {
    match state {
        OpenMpState::Outside | OpenMpState::Idle => "OpenMP (idle)",
        OpenMpState::ForkJoin => "OpenMP (fork and join)",
        OpenMpState::Barrier => "OpenMP (barrier)",
        OpenMpState::Critical => "OpenMP (critical)",
        OpenMpState::Scheduling => "OpenMP (scheduling)",
    }
}
