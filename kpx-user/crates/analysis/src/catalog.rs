//! What the ids in one host's recording stand for. An id that was never defined means "unknown".

mod neighbours;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use kpx_records::file_names::in_common;
use kpx_records::library::stand_in;
use kpx_records::purpose::{Purpose, purpose};
use kpx_records::site::{Neighbour, Site, address_name};
use kpx_records::{
    File, Frame, InstructionKind, Location, Loop, Object, Source, SourceLine, ThreadInterval,
};
use rustc_hash::FxHashMap;

use self::neighbours::{FrameCode, FunctionStart, WeightedFrame};

/// Deeper than any stack that the tracer records.
const MAX_DEPTH: usize = 2048;

pub struct RecordedObject<'a> {
    pub object: &'a Object,
    /// Its locations, and what is known of each.
    pub places: Vec<(&'a Location, Option<&'a Source>)>,
}

#[derive(Default)]
pub struct Catalog {
    /// MPI call number n is at n - 1.
    pub call_names: Vec<String>,
    objects: FxHashMap<u32, Object>,
    locations: FxHashMap<u32, Location>,
    sources: FxHashMap<u32, Source>,
    frames: FxHashMap<u32, Frame>,
    pub(crate) files: FxHashMap<u32, File>,
    /// For each named function, a location that has its name.
    named: FxHashMap<FunctionStart, u32>,
    /// By leaf.
    samples: FxHashMap<u32, u64>,
    /// Made from all the above when it is first needed, so a fold should not ask for sites.
    neighbours: OnceLock<FxHashMap<FunctionStart, Neighbour>>,
    /// Likewise, by location.
    shared_sites: OnceLock<FxHashMap<u32, OnceLock<Arc<Site>>>>,
    /// Likewise, by leaf.
    purposes: OnceLock<FxHashMap<u32, Option<Purpose>>>,
}

impl Catalog {
    pub(crate) fn add_object(&mut self, object: Object) {
        self.objects.insert(object.id, object);
        self.forget_sites();
    }

    pub(crate) fn add_file(&mut self, file: File) {
        match self.files.get_mut(&file.id) {
            Some(known) => {
                known.path = in_common(&known.path, &file.path);
                known.more = known.more.saturating_add(file.more);
            }
            None if file.id != 0 => drop(self.files.insert(file.id, file)),
            None => {}
        }
    }

    pub(crate) fn add_location(&mut self, location: Location) {
        if location.id != 0 {
            self.locations.insert(location.id, location);
            self.forget_sites();
        }
    }

    pub(crate) fn add_source(&mut self, source: Source) {
        let location = source.location;
        let is_named = source.lines.last().is_some_and(|it| it.function.is_some());
        self.sources.insert(location, source);
        if let Some(start) = self.function_start(location).filter(|_| is_named) {
            self.named.insert(start, location);
        }
        self.forget_sites();
    }

    pub(crate) fn add_samples(&mut self, thread: &ThreadInterval) {
        for samples in &thread.samples {
            let count = u64::from(samples.outside) + u64::from(samples.inside);
            if let Some(sum) = self.samples.get_mut(&samples.frame) {
                *sum = sum.saturating_add(count);
            } else if self.frames.contains_key(&samples.frame) {
                self.samples.insert(samples.frame, count);
            }
        }
        self.forget_sites();
    }

    /// Takes a frame only once, and only after its caller, so that no chain of callers is a cycle.
    pub(crate) fn add_frame(&mut self, frame: Frame) {
        if frame.id != 0 && (frame.caller == 0 || self.frames.contains_key(&frame.caller)) {
            self.frames.entry(frame.id).or_insert(frame);
            self.forget_sites();
        }
    }

    pub(crate) fn retain_frames(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.frames.retain(|&id, _| is_kept(id));
        self.samples.clear();
        self.forget_sites();
    }

    fn forget_sites(&mut self) {
        self.neighbours.take();
        self.shared_sites.take();
        self.purposes.take();
    }

    pub fn call_name(&self, call: u32) -> &str {
        let index = (call as usize).wrapping_sub(1);
        self.call_names.get(index).map_or("unknown", String::as_str)
    }

    pub fn frame(&self, id: u32) -> Option<&Frame> {
        self.frames.get(&id)
    }

    /// For a stack that ends in MPI: the call, and its caller's location.
    pub fn call_site(&self, leaf: u32) -> Option<(u32, u32)> {
        let leaf = self.frame(leaf).filter(|leaf| leaf.call != 0)?;
        Some((
            leaf.call,
            self.frame(leaf.caller).map_or(0, |it| it.location),
        ))
    }

    /// The places of a stack, innermost first, from the first that is the program's own. A stack
    /// without one gives its [`stand_in`], if it has that.
    pub(crate) fn own_stack(&self, leaf: u32) -> impl Iterator<Item = Site> {
        let mut sites = self
            .stack(leaf)
            .flat_map(|frame| self.sites(frame.location))
            .peekable();
        let system = Vec::from_iter(std::iter::from_fn(|| sites.next_if(Site::is_system)));
        let first = sites.next().or_else(|| stand_in(&system).cloned());
        first.into_iter().chain(sites)
    }

    /// The places of a stack beneath the program's own, innermost first.
    pub(crate) fn library_stack(&self, leaf: u32) -> Vec<Site> {
        let sites = self
            .stack(leaf)
            .flat_map(|frame| self.sites(frame.location));
        sites.take_while(Site::is_system).collect()
    }

    /// What the libraries beneath the program's own code do in a sampled stack.
    pub(crate) fn purpose(&self, leaf: u32) -> Option<Purpose> {
        let all = || {
            self.samples
                .keys()
                .map(|&it| (it, purpose(&self.library_stack(it))))
                .collect()
        };
        *self.purposes.get_or_init(all).get(&leaf)?
    }

    /// The first of `own_stack`, or else the stack's leaf.
    pub fn own_site(&self, leaf: u32) -> Site {
        let location = self.frame(leaf).map_or(0, |it| it.location);
        (self.own_stack(leaf).next()).unwrap_or_else(|| self.site(location))
    }

    /// The innermost place that the program's author wrote, and not a header's that was inlined there.
    pub fn site(&self, location: u32) -> Site {
        let mut sites = self.sites(location);
        let own = sites.iter().position(|it| !it.is_system()).unwrap_or(0);
        sites.drain(own..).next().unwrap_or_default()
    }

    /// The same, made only once for all the ranks.
    pub(crate) fn shared_site(&self, location: u32) -> Arc<Site> {
        let unmade = || {
            self.locations
                .keys()
                .map(|&it| (it, OnceLock::new()))
                .collect()
        };
        let site = self.shared_sites.get_or_init(unmade).get(&location);
        site.map_or_else(Arc::default, |it| {
            Arc::clone(it.get_or_init(|| self.site(location).into()))
        })
    }

    /// The innermost inlined function first, the physical one last; none for an unknown location.
    pub fn sites(&self, location: u32) -> Vec<Site> {
        let mut sites = self.bare_sites(location);
        for site in sites.iter_mut().filter(|it| it.is_stripped()) {
            let neighbours = self.neighbours.get_or_init(|| self.find_neighbours());
            let start = self.start_or_address(location);
            site.near = start.and_then(|it| neighbours.get(&it)).cloned();
        }
        sites
    }

    /// Without their neighbours.
    fn bare_sites(&self, location: u32) -> Vec<Site> {
        let Some(found) = self.locations.get(&location) else {
            return Vec::new();
        };
        let source = self.sources.get(&location);
        let object = self.objects.get(&found.object).map(Object::name);
        let physical_name = || {
            let (object, start) = object.zip(self.start_or_address(location))?;
            let named = self.named.get(&start).and_then(|it| self.sources.get(it));
            let name = named.and_then(|it| it.lines.last()?.function.clone());
            Some(name.unwrap_or_else(|| address_name(object, start.1)))
        };
        let site = |line: &SourceLine| Site {
            function: line.function.clone().or_else(physical_name),
            file: line.file.clone(),
            line: line.line,
            object: object.map(str::to_owned),
            offset: object.map(|_| found.address),
            near: None,
        };
        let Some((physical, inlined)) = source.and_then(|source| source.lines.split_last()) else {
            return vec![site(&SourceLine::default())];
        };
        let written = inlined
            .iter()
            .skip_while(|line| line.function().starts_with("MPI::"));
        written.chain([physical]).map(site).collect()
    }

    fn find_neighbours(&self) -> FxHashMap<FunctionStart, Neighbour> {
        let mut codes = FxHashMap::default();
        for frame in self.frames.values() {
            let code = codes.entry((frame.location, frame.call));
            code.or_insert_with(|| self.frame_code(frame));
        }
        // A stack without samples, such as an allocation's, counts as if it had one.
        let weighted = |frame: &Frame| WeightedFrame {
            code: &codes[&(frame.location, frame.call)],
            caller: frame.caller,
            weight: 1,
        };
        let mut frames = FxHashMap::from_iter(self.frames.values().map(|it| (it.id, weighted(it))));
        for (&leaf, &count) in &self.samples {
            for frame in self.stack(leaf) {
                let frame = frames.entry(frame.id);
                frame.and_modify(|it| it.weight = it.weight.saturating_add(count));
            }
        }
        neighbours::neighbours(&frames, MAX_DEPTH)
    }

    fn frame_code(&self, frame: &Frame) -> FrameCode {
        if frame.call != 0 {
            let call = Site {
                function: Some(self.call_name(frame.call).to_owned()),
                ..Site::default()
            };
            return FrameCode::Named(0, vec![call]);
        }
        let sites = self.bare_sites(frame.location);
        match self.start_or_address(frame.location) {
            None | Some((0, _)) => FrameCode::Other,
            Some(start) if sites.iter().any(Site::is_stripped) => FrameCode::Unnamed(start),
            Some((object, _)) => FrameCode::Named(object, sites),
        }
    }

    pub(crate) fn recorded_objects(&self) -> Vec<RecordedObject<'_>> {
        let mut places = BTreeMap::<u32, Vec<_>>::new();
        for location in self.locations.values() {
            let place = (location, self.sources.get(&location.id));
            places.entry(location.object).or_default().push(place);
        }
        let objects = places.into_iter().filter_map(|(id, places)| {
            let object = self.objects.get(&id)?;
            Some(RecordedObject { object, places })
        });
        objects.collect()
    }

    /// Of the object with this base name, if only one build has it.
    pub(crate) fn build_id(&self, name: &str) -> Option<&[u8]> {
        let mut objects = self.objects.values().filter(|it| it.name() == name);
        let id = &objects.next()?.build_id;
        (!id.is_empty() && objects.all(|it| it.build_id == *id)).then_some(id)
    }

    /// Where the function is declared that is inlined `depth` deep at a location; 0 deep is the
    /// physical one.
    pub(crate) fn declared_line(&self, location: u32, depth: usize) -> Option<u32> {
        let source = self.sources.get(&location)?;
        let index = source.lines.len().checked_sub(depth + 1)?;
        source
            .declared_lines
            .get(index)
            .copied()
            .filter(|&line| line > 0)
    }

    /// The object and address at which the physical function around a location starts.
    pub(crate) fn function_start(&self, location: u32) -> Option<FunctionStart> {
        let found = self.locations.get(&location)?;
        let start = self.sources.get(&location).and_then(|it| it.function_start);
        Some((found.object, start.or(found.function_start)?))
    }

    /// Code with neither a symbol nor an unwind entry has no known start.
    fn start_or_address(&self, location: u32) -> Option<FunctionStart> {
        let address = (self.locations.get(&location)).map(|it| (it.object, it.address));
        self.function_start(location).or(address)
    }

    /// The frames from `leaf` to its thread's start.
    pub fn stack(&self, leaf: u32) -> impl Iterator<Item = &Frame> {
        std::iter::successors(self.frame(leaf), |frame| self.frame(frame.caller)).take(MAX_DEPTH)
    }

    /// What a thread that is sampled at a location has been doing, and the width of its vectors.
    pub(crate) fn instruction(&self, location: u32) -> (InstructionKind, u32) {
        let source = self.sources.get(&location);
        source.map_or((InstructionKind::Unknown, 0), |it| {
            (it.instruction(), it.vector_bits)
        })
    }

    /// The loops around a location, innermost first.
    pub fn loops(&self, location: u32) -> &[Loop] {
        self.sources
            .get(&location)
            .map_or(&[], |source| &source.loops)
    }
}
