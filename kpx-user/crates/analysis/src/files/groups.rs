//! Makes one row of many like files.

use std::collections::BTreeMap;

use kpx_records::File;
use kpx_records::file_names::{all_in_folder, in_common, pattern};
use rustc_hash::{FxHashMap, FxHashSet};

const FEWEST_ALIKE: u64 = 4;
const FEWEST_IN_FOLDER: u64 = 16;

pub struct FileGroup {
    pub path: String,
    pub files: u64,
}

#[derive(Default)]
pub struct FileGroups {
    groups: Vec<FileGroup>,
    /// By a file's id.
    places: FxHashMap<u32, usize>,
}

impl FileGroups {
    /// Each file comes with whether it is too large to be lumped with its folder.
    pub fn of<'a>(files: impl Iterator<Item = (&'a File, bool)>) -> Self {
        let (mut all, files) = (Self::default(), Vec::from_iter(files));
        let large = FxHashSet::from_iter(files.iter().filter(|it| it.1).map(|it| it.0.id));
        let folder = |it: &File| all_in_folder(&it.path);
        // A record for the rest of a folder is among that folder's files.
        let (of_folders, others): (Vec<_>, Vec<_>) = files
            .iter()
            .map(|it| it.0)
            .partition(|it| it.more > 0 && it.path == folder(it));
        let unlike = all.gather(others, |it| it.path.clone(), FEWEST_ALIKE);
        let (mut left, small): (Vec<_>, Vec<_>) =
            unlike.into_iter().partition(|it| large.contains(&it.id));
        left.extend(all.gather([small, of_folders].concat(), folder, FEWEST_IN_FOLDER));
        left.into_iter()
            .for_each(|it| all.add(it.path.clone(), &[it]));
        all
    }

    /// Groups those whose names are alike, if they are so many. Returns the others.
    fn gather<'a>(
        &mut self,
        files: Vec<&'a File>,
        name: impl Fn(&File) -> String,
        fewest: u64,
    ) -> Vec<&'a File> {
        let mut alike = BTreeMap::<String, Vec<&File>>::new();
        for file in files {
            alike.entry(pattern(&name(file))).or_default().push(file);
        }
        let (many, few): (Vec<_>, Vec<_>) = alike.into_values().partition(|it| count(it) >= fewest);
        for members in many {
            let common = members
                .iter()
                .map(|it| name(it))
                .reduce(|a, b| in_common(&a, &b));
            self.add(common.unwrap_or_default(), &members);
        }
        few.concat()
    }

    fn add(&mut self, path: String, members: &[&File]) {
        (self.places).extend(members.iter().map(|it| (it.id, self.groups.len())));
        let files = count(members);
        self.groups.push(FileGroup { path, files });
    }

    pub fn place(&self, file: u32) -> Option<usize> {
        self.places.get(&file).copied()
    }

    pub fn at(&self, place: usize) -> &FileGroup {
        &self.groups[place]
    }
}

fn count(files: &[&File]) -> u64 {
    (files.iter()).fold(0, |total, it| total.saturating_add(it.more.max(1)))
}
