//! Gives the job's data files their ids. Of many like files only the first few have one each.

use std::hash::BuildHasher;

use kpx_common::files::FileName;
use kpx_records::file_names::{all_in_folder, in_common, pattern};
use kpx_records::{Content, File, RecordSink};
use rustc_hash::{FxBuildHasher, FxHashMap};

const MOST_ALIKE: u32 = 8;
const MOST_IN_FOLDER: u32 = 512;
/// Past this many ids, further files are all one.
const MOST_IDS: u32 = 20_000;
/// And past this many paths they are no longer counted.
const MOST_PATHS: usize = 200_000;

/// The files of one pattern, or of one folder.
#[derive(Default)]
struct Group {
    singles: u32,
    /// For the others. `more` has those that are yet to be written.
    rest: Option<File>,
}

pub struct FileTable {
    pub records_paths: bool,
    /// By a hash of the path.
    ids: FxHashMap<u64, u32>,
    groups: FxHashMap<String, Group>,
    /// The keys of the groups with more to write.
    grown: Vec<String>,
    last_id: u32,
}

impl FileTable {
    pub fn new(records_paths: bool) -> Self {
        Self {
            records_paths,
            ids: FxHashMap::default(),
            groups: FxHashMap::default(),
            grown: Vec::new(),
            last_id: 0,
        }
    }

    pub fn id(&mut self, path: &str, sink: &mut dyn RecordSink) -> u32 {
        let hash = FxBuildHasher.hash_one(path);
        match self.ids.get(&hash) {
            _ if !self.records_paths => 0,
            Some(&id) => id,
            None => {
                let is_counted = self.ids.len() < MOST_PATHS;
                let id = self.new_id(path, is_counted, sink);
                self.ids.extend(is_counted.then_some((hash, id)));
                id
            }
        }
    }

    fn new_id(&mut self, path: &str, is_counted: bool, sink: &mut dyn RecordSink) -> u32 {
        let folder = all_in_folder(path);
        let groups = [(path, MOST_ALIKE), (&folder, MOST_IN_FOLDER)]
            .map(|(name, most)| (pattern(name), name, most));
        let is_full = |it: &&(String, &str, u32)| {
            self.groups
                .get(&it.0)
                .is_some_and(|group| group.singles >= it.2)
        };
        let (key, name) = match groups.iter().find(is_full) {
            Some((key, name, _)) => (key.clone(), *name),
            None if self.last_id >= MOST_IDS => ("*".to_owned(), "*"),
            None => {
                (groups.into_iter())
                    .for_each(|it| self.groups.entry(it.0).or_default().singles += 1);
                self.last_id += 1;
                sink.put(Content::File(File {
                    id: self.last_id,
                    path: path.to_owned(),
                    more: 0,
                }));
                return self.last_id;
            }
        };
        let rest = self
            .groups
            .entry(key.clone())
            .or_default()
            .rest
            .get_or_insert_with(|| {
                self.last_id += 1;
                File {
                    id: self.last_id,
                    path: name.to_owned(),
                    more: 0,
                }
            });
        self.grown
            .extend((rest.more == 0 && is_counted).then_some(key));
        rest.path = in_common(&rest.path, name);
        rest.more += u64::from(is_counted);
        rest.id
    }

    /// Comes before any record that has their ids.
    pub fn write_groups(&mut self, sink: &mut dyn RecordSink) {
        for key in self.grown.drain(..) {
            if let Some(rest) = self.groups.get_mut(&key).and_then(|it| it.rest.as_mut()) {
                sink.put(Content::File(rest.clone()));
                rest.more = 0;
            }
        }
    }
}

/// From the root of the process's mounts, or from `…` if it is too deep.
pub fn path_of(name: &FileName) -> String {
    let given = name.given.split(|&it| it == 0).next().unwrap_or_default();
    let parts = name.parts.as_flattened();
    let parts = parts[..parts.len().min(name.header.detail as usize)].rsplit(|&it| it == 0);
    let is_absolute = given.starts_with(b"/");
    let mut path = Vec::new();
    if !is_absolute && name.header.subject == 0 {
        path.extend("…".bytes());
    }
    for part in parts
        .filter(|_| !is_absolute)
        .chain(given.split(|&it| it == b'/'))
    {
        match part {
            b"" | b"." | b"/" => {}
            b".." => path.truncate(
                path.iter()
                    .rposition(|&it| it == b'/')
                    .unwrap_or(path.len()),
            ),
            part => path.extend(b"/".iter().chain(part)),
        }
    }
    path.extend(path.is_empty().then_some(b'/'));
    String::from_utf8_lossy(&path).into_owned()
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn a_given_path_goes_on_from_its_folder() {
        let path = |given: &str, reaches_root: bool| {
            let (mut name, parts) = (FileName::zeroed(), b"run\0home\0");
            name.given[..given.len()].copy_from_slice(given.as_bytes());
            name.parts[0][..parts.len()].copy_from_slice(parts);
            (name.header.detail, name.header.subject) = (parts.len() as u32, reaches_root.into());
            path_of(&name)
        };
        assert_eq!(path("", true), "/home/run");
        assert_eq!(path("./a//b", false), "…/home/run/a/b");
        assert_eq!(path("../a", true), "/home/a");
        assert_eq!(path("/etc/a", false), "/etc/a");
    }
}
