//! The folder of a run on several hosts, which has a file for each.

use std::path::{Path, PathBuf};

/// The extensions of a host's recording, and of the note on why it failed.
pub const RECORDING: &str = "kpx";
pub const FAILURE: &str = "failed";

pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .map(|it| it.path())
        .filter(|it| it.extension().is_some_and(|it| it == extension))
        .collect();
    paths.sort();
    paths
}
