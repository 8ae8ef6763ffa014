//! The source lines that the page shows, and so can link to.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use kpx_analysis::annotations::{AnnotatedFile, Annotation};

/// The annotated lines of one file.
const MOST_LINES: usize = 150;

/// Each file with its lines.
#[derive(Default)]
pub struct Anchors<'a>(Vec<(&'a AnnotatedFile, BTreeSet<u32>)>);

impl<'a> Anchors<'a> {
    pub fn new(files: impl IntoIterator<Item = &'a AnnotatedFile>) -> Self {
        Self(files.into_iter().map(|it| (it, shown_lines(it))).collect())
    }

    /// The id of the hottest among some lines.
    pub fn of_lines(&self, path: &str, lines: &RangeInclusive<u32>) -> Option<String> {
        self.hottest(|file, line, _| lines.contains(&line) && file.path == path)
    }

    /// Its file, if that is known, tells it from its namesakes.
    pub fn of_function(&self, name: &str, path: Option<&str>) -> Option<String> {
        self.hottest(|file, _, it| it.function == name && path.is_none_or(|it| it == file.path))
    }

    fn hottest(
        &self,
        is_meant: impl Fn(&AnnotatedFile, u32, &Annotation) -> bool,
    ) -> Option<String> {
        let lines = self
            .0
            .iter()
            .enumerate()
            .flat_map(|(place, (file, shown))| {
                shown
                    .iter()
                    .map(move |line| (place, *line, &file.lines[line]))
            });
        let meant = lines.filter(|&(place, line, it)| is_meant(self.0[place].0, line, it));
        let (place, line, _) = meant.max_by_key(|(.., it)| heat_ns(it))?;
        Some(line_id(place, line))
    }
}

/// With what it calls.
fn heat_ns(line: &Annotation) -> u64 {
    ((line.total_s.max(line.mpi_s) + line.blocked_s) * 1e9) as u64
}

/// `file` is a place among the page's files.
pub fn line_id(file: usize, line: u32) -> String {
    format!("source-{file}-{line}")
}

pub fn shown_lines(file: &AnnotatedFile) -> BTreeSet<u32> {
    let mut lines: Vec<_> = file.lines.iter().collect();
    if lines.len() > MOST_LINES {
        lines.select_nth_unstable_by_key(MOST_LINES, |(_, it)| {
            std::cmp::Reverse((it.is_in_finding, heat_ns(it)))
        });
    }
    lines.iter().take(MOST_LINES).map(|it| *it.0).collect()
}
