//! Names a recording's code afterwards, from the files that have its objects' build ids.

mod debuginfod;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use kpx_analysis::AnalysisState;
use kpx_analysis::unnamed_code::{self, RecordedObject};
use kpx_binary::debug_folders::DebugFolders;
use kpx_binary::objects::{Object, ObjectRegistry};
use kpx_binary::symbols::debug_info::{DebugInfo, has_dwarf};
use kpx_binary::symbols::{ObjectSymbolizer, SourceMap, Symbolizer};
use kpx_capture::collect::source_record;
use kpx_records::Source;
use kpx_records::wording::hex;

use self::debuginfod::Debuginfod;

/// A tracer names its locations after the detach, so a torn recording lacks their names. They are
/// taken from the files at the recorded paths, where those are still of the traced builds.
pub fn name_torn(analysis: &mut AnalysisState) {
    if !unnamed_code::awaits_names(analysis) {
        return;
    }
    let (mut files, mut symbolizer) = (ObjectRegistry::default(), Symbolizer::default());
    let mut sources = Vec::new();
    let mut objects = unnamed_code::recorded_objects(analysis);
    objects.retain(|it| it.places.iter().any(|it| it.1.is_none()));
    for RecordedObject { object, places } in objects {
        let file = files.at_path(&object.path);
        let Some(file) = file.filter(|it| it.image.build_id() == Some(&object.build_id)) else {
            continue;
        };
        for (location, _) in places.into_iter().filter(|it| it.1.is_none()) {
            let description = symbolizer.describe(&file, location.address);
            sources.push(source_record(location.id, description));
        }
    }
    unnamed_code::add_names(analysis, sources);
}

pub struct Namer {
    folders: DebugFolders,
    /// The first folder, until one of them has had a file for any object.
    unused_folder: Option<PathBuf>,
    server: Debuginfod,
    files: ObjectRegistry,
    first_problem: Option<String>,
}

impl Namer {
    /// `None` if there is nowhere to look.
    pub fn new(folders: &[PathBuf], may_fetch: bool) -> Option<Self> {
        let server = Debuginfod::new(may_fetch);
        (server.is_on() || !folders.is_empty()).then(|| Self {
            folders: DebugFolders::scan(folders),
            unused_folder: folders.first().cloned(),
            server,
            files: ObjectRegistry::default(),
            first_problem: None,
        })
    }

    /// Returns the first thing that went wrong; `-v` logs them all.
    pub fn name(&mut self, analysis: &mut AnalysisState) -> Option<String> {
        let objects = unnamed_code::recorded_objects(analysis);
        let sources = objects.iter().filter_map(|it| self.name_object(it));
        let sources = Vec::from_iter(sources.flatten());
        unnamed_code::add_names(analysis, sources);
        self.first_problem.take().or_else(|| {
            let shown = self.unused_folder.as_ref()?.display();
            Some(format!(
                "no file in {shown} has the build id of a recorded object; check --debug-dir"
            ))
        })
    }

    /// The records that say no less than the recording's own.
    fn name_object(&mut self, recorded: &RecordedObject) -> Option<Vec<Source>> {
        let (name, id) = (recorded.object.name(), &recorded.object.build_id);
        let details = || recorded.places.iter().map(|it| Detail::of(it.1));
        let lacks_names = details().any(|it| !it.is_named) || details().all(|it| !it.has_line);
        let copies = self.find(id, name, lacks_names);
        let has_symbols = |it: &&Arc<Object>| it.image.section(".symtab").is_some();
        let file = (copies.iter().find(|it| has_dwarf(&it.image)))
            .or_else(|| copies.iter().find(has_symbols))?;
        log::info!("naming {name} from {}", file.path);
        let mut symbolizer = self.symbolizer(file, name);

        // Loops are found in the machine code, which a debug file lacks.
        let installed = self.open(Path::new(&recorded.object.path), id);
        let has_code =
            |it: &&Arc<Object>| it.image.section(".text").is_some_and(|it| !it.1.is_empty());
        let code = copies.iter().chain(&installed).find(has_code);
        let code = code.map(|it| &it.image);
        let sources = recorded.places.iter().filter_map(|&(location, known)| {
            let mut source =
                source_record(location.id, symbolizer.describe(code, location.address));
            if let Some(known) = known {
                source.function_start = source.function_start.or(known.function_start);
                (source.instruction, source.vector_bits) = (known.instruction, known.vector_bits);
                if source.loops.is_empty() {
                    source.loops.clone_from(&known.loops);
                }
            }
            (Detail::of(Some(&source)) >= Detail::of(known)).then_some(source)
        });
        Some(sources.collect())
    }

    fn symbolizer(&mut self, file: &Object, name: &str) -> ObjectSymbolizer {
        let mut info = DebugInfo::load(file);
        info.split_files = self.folders.split_files.clone();
        if let Some(id) = info.shared_build_id().map(<[u8]>::to_vec) {
            info.shared_file = self.find(&id, &format!("{name}.dwz"), true).pop();
        }
        let source = SourceMap::new(file, info);
        if source.is_damaged() {
            self.complain(format!("{} is damaged; replace it", file.path));
        }
        ObjectSymbolizer::new(source)
    }

    /// The whole files that have a build id: the folders', and the server's if those have no DWARF.
    fn find(&mut self, id: &[u8], name: &str, is_needed: bool) -> Vec<Arc<Object>> {
        let mut paths = self.folders.with_build_id(id).to_vec();
        let mut found = Vec::from_iter(paths.iter().filter_map(|it| self.open(it, id)));
        if !found.is_empty() {
            self.unused_folder = None;
        }
        let suffices = |found: &[Arc<Object>]| found.iter().any(|it| has_dwarf(&it.image));
        if !is_needed || suffices(&found) {
            return found;
        }
        paths.extend(self.folders.named_after(name, &hex(id)).map(PathBuf::from));
        match self.server.fetch(id, name) {
            Ok(Some(path)) => {
                found.extend(self.open(&path, id));
                paths.push(path);
            }
            Ok(None) => log::info!("no debug file for {name}, build id {}", hex(id)),
            Err(error) => self.complain(error.to_string()),
        }
        if !suffices(&found)
            && let Some(path) = paths.iter().find(|it| self.open(it, id).is_none())
        {
            self.complain(format!(
                "{} is damaged, or not of the traced build of {name}; replace it with build id {}",
                path.display(),
                hex(id)
            ));
        }
        found
    }

    /// A file that was cut short has its build id, but not its table of sections.
    fn open(&mut self, path: &Path, id: &[u8]) -> Option<Arc<Object>> {
        let file = self.files.at_path(path.to_str()?)?;
        let is_whole = file.image.section(".shstrtab").is_some() || has_dwarf(&file.image);
        (file.image.build_id() == Some(id) && is_whole).then_some(file)
    }

    fn complain(&mut self, problem: String) {
        log::info!("{problem}");
        self.first_problem.get_or_insert(problem);
    }
}

/// How much a record says of a place, the weightiest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Detail {
    is_named: bool,
    has_line: bool,
    frames: usize,
}

impl Detail {
    fn of(source: Option<&Source>) -> Self {
        let lines = source.map_or(&[][..], |it| &it.lines);
        Self {
            is_named: lines.last().is_some_and(|it| it.function.is_some()),
            has_line: lines.iter().any(|it| it.line.is_some()),
            frames: lines.len(),
        }
    }
}
