//! Gives objects, instructions and stacks their ids, and has them named.
//!
//! Names wait until after the detach, since even an idle thread takes 0.4% of a busy CPU. Only a
//! live view gets some sooner: the lines of call sites, and the functions of sampled instructions.

use std::sync::Arc;

use anyhow::Result;
use kpx_binary::function_starts::FunctionStarts;
use kpx_binary::objects::{Object, ObjectId, ObjectRegistry};
use kpx_binary::perf_map::PerfMap;
use kpx_binary::source::SourceFrame;
use kpx_binary::symbols::AddressDescription;
use kpx_records::{Content, Frame, Location, RecordSink, WATCHED_FRAMES};
use rustc_hash::FxHashMap;

pub use super::naming::SymbolDetail;
use super::naming::{NamingRequest, NamingThread, SymbolQuery, source_record};

/// Recursion can make new stacks for ever; past this many, old ones are written again when met.
const MOST_FRAMES: u32 = 400_000;

struct RecordedObject {
    path: String,
    /// Held for naming its code, unless that could harm a watched job.
    object: Option<Arc<Object>>,
    functions: FunctionStarts,
}

impl RecordedObject {
    fn write(object: &Arc<Object>, is_watching: bool, sink: &mut dyn RecordSink) -> Self {
        sink.put(Content::Object(kpx_records::Object {
            id: object.id.0,
            path: object.path.clone(),
            build_id: object.image.build_id().unwrap_or_default().to_vec(),
        }));
        Self {
            path: object.path.clone(),
            object: (!is_watching || !object.hinders_removal).then(|| object.clone()),
            functions: FunctionStarts::default(),
        }
    }
}

struct KnownLocation {
    id: u32,
    /// What a live view needs of it, and what the naming thread has been asked for.
    wanted: SymbolDetail,
    asked: Option<SymbolDetail>,
}

/// One process's code that is in no file.
struct GeneratedCode {
    map: Arc<PerfMap>,
    /// By address.
    locations: FxHashMap<u64, u32>,
    unnamed: Vec<(u64, u32)>,
}

#[derive(Clone, Copy)]
pub struct GeneratedCodeId(usize);

pub struct LocationTable {
    generated: Vec<GeneratedCode>,
    objects: FxHashMap<ObjectId, RecordedObject>,
    /// Code outside objects has the object 0.
    locations: FxHashMap<(ObjectId, u64), KnownLocation>,
    script_lines: FxHashMap<SourceFrame, u32>,
    /// By path.
    absent_objects: FxHashMap<String, ObjectId>,
    last_location: u32,
    /// Keyed by the frame with an id of 0.
    frames: FxHashMap<Frame, u32>,
    last_frame: u32,
    /// For a job that nobody asked to have traced, and that may run for days.
    pub is_watching: bool,
    naming: NamingThread,
}

impl LocationTable {
    pub fn new() -> Result<Self> {
        Ok(Self {
            generated: Vec::new(),
            objects: FxHashMap::default(),
            locations: FxHashMap::default(),
            script_lines: FxHashMap::default(),
            absent_objects: FxHashMap::default(),
            last_location: 0,
            frames: FxHashMap::default(),
            last_frame: 0,
            is_watching: false,
            naming: NamingThread::start()?,
        })
    }

    /// `address` is the object's own; all unknown code shares one location.
    pub fn location(
        &mut self,
        code: Option<(&Arc<Object>, u64)>,
        detail: SymbolDetail,
        sink: &mut dyn RecordSink,
    ) -> u32 {
        let key = code.map_or((ObjectId(0), 0), |(object, address)| (object.id, address));
        if let Some(known) = self.locations.get_mut(&key) {
            known.wanted = known.wanted.max(detail);
            return known.id;
        }
        let function_start = code.and_then(|(object, address)| {
            let recorded = self.objects.entry(object.id);
            let recorded =
                recorded.or_insert_with(|| RecordedObject::write(object, self.is_watching, sink));
            recorded.functions.get(&object.image, address)
        });
        self.add_code(key, function_start, detail, sink)
    }

    fn add_code(
        &mut self,
        (object, address): (ObjectId, u64),
        function_start: Option<u64>,
        wanted: SymbolDetail,
        sink: &mut dyn RecordSink,
    ) -> u32 {
        let location = Location {
            id: 0,
            object: object.0,
            address,
            function_start,
        };
        let (id, asked) = (self.new_location(location, sink), None);
        (self.locations).insert((object, address), KnownLocation { id, wanted, asked });
        id
    }

    /// For code in a file that cannot be read. Such files count down from the highest id.
    pub fn absent_location(&mut self, path: &str, offset: u64, sink: &mut dyn RecordSink) -> u32 {
        let object = self.absent_objects.get(path).copied().unwrap_or_else(|| {
            let id = u32::MAX - self.absent_objects.len() as u32;
            self.absent_objects.insert(path.to_owned(), ObjectId(id));
            sink.put(Content::Object(kpx_records::Object {
                id,
                path: path.to_owned(),
                build_id: Vec::new(),
            }));
            ObjectId(id)
        });
        let known = self.locations.get(&(object, offset)).map(|it| it.id);
        known.unwrap_or_else(|| self.add_code((object, offset), None, SymbolDetail::Function, sink))
    }

    pub fn add_generated(&mut self, map: PerfMap) -> GeneratedCodeId {
        self.generated.push(GeneratedCode {
            map: Arc::new(map),
            locations: FxHashMap::default(),
            unnamed: Vec::new(),
        });
        GeneratedCodeId(self.generated.len() - 1)
    }

    pub fn generated_location(
        &mut self,
        GeneratedCodeId(place): GeneratedCodeId,
        address: u64,
        sink: &mut dyn RecordSink,
    ) -> u32 {
        if let Some(&id) = self.generated[place].locations.get(&address) {
            return id;
        }
        let id = self.new_location(Location::default(), sink);
        self.generated[place].locations.insert(address, id);
        self.generated[place].unnamed.push((address, id));
        id
    }

    pub fn script_location(
        &mut self,
        frame: SourceFrame,
        declared_line: u32,
        sink: &mut dyn RecordSink,
    ) -> u32 {
        if let Some(&id) = self.script_lines.get(&frame) {
            return id;
        }
        let location = self.new_location(Location::default(), sink);
        self.script_lines.insert(frame.clone(), location);
        let description = AddressDescription {
            frames: vec![frame],
            declared_lines: vec![declared_line],
            ..AddressDescription::default()
        };
        sink.put(Content::Source(source_record(location, description)));
        location
    }

    fn new_location(&mut self, location: Location, sink: &mut dyn RecordSink) -> u32 {
        self.last_location += 1;
        sink.put(Content::Location(Location {
            id: self.last_location,
            ..location
        }));
        self.last_location
    }

    pub fn frame(&mut self, frame: Frame, sink: &mut dyn RecordSink) -> u32 {
        let most = match self.is_watching {
            true => WATCHED_FRAMES,
            false => MOST_FRAMES,
        };
        if self.frames.len() >= most as usize {
            self.frames.clear();
        }
        *self.frames.entry(frame).or_insert_with(|| {
            self.last_frame += 1;
            sink.put(Content::Frame(Frame {
                id: self.last_frame,
                ..frame
            }));
            self.last_frame
        })
    }

    /// For a live view: asks for the new locations' names, and records those that have come.
    pub fn exchange(&mut self, sink: &mut dyn RecordSink) {
        self.ask(SymbolDetail::Function);
        (self.naming.answers()).for_each(|source| sink.put(Content::Source(source)));
    }

    /// The CPU time that naming has taken.
    pub fn symbolizer_ns(&self) -> u64 {
        self.naming.cpu_time_ns()
    }

    /// Takes up the objects that were not held, as far as they are still there.
    pub fn reopen(&mut self, registry: &mut ObjectRegistry) {
        for (&id, recorded) in self.objects.iter_mut().filter(|it| it.1.object.is_none()) {
            recorded.object = registry.reopen(id, &recorded.path);
        }
    }

    /// Waits for the lines of every location.
    pub fn finish(mut self, sink: &mut dyn RecordSink) {
        self.ask(SymbolDetail::Lines);
        (self.naming.finish()).for_each(|source| sink.put(Content::Source(source)));
    }

    /// Asks for what has yet to be named, with at least this detail.
    fn ask(&mut self, least: SymbolDetail) {
        for code in self
            .generated
            .iter_mut()
            .filter(|it| !it.unnamed.is_empty())
        {
            let unnamed = std::mem::take(&mut code.unnamed);
            self.naming
                .ask(NamingRequest::Generated(code.map.clone(), unnamed));
        }
        let unasked = (self.locations.iter_mut()).filter_map(|(&(object, address), known)| {
            let detail = Some(known.wanted.max(least)).filter(|&it| Some(it) > known.asked)?;
            known.asked = Some(detail);
            Some(SymbolQuery {
                location: known.id,
                object: self.objects.get(&object)?.object.clone()?,
                address,
                detail,
            })
        });
        let mut queries = Vec::from_iter(unasked);
        queries.sort_unstable_by_key(|it| it.location);
        if !queries.is_empty() {
            self.naming.ask(NamingRequest::InFiles(queries));
        }
    }
}
