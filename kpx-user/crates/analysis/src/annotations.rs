//! The time and the counts of each source line, by file.

use std::collections::BTreeMap;

use crate::fold::AnalysisState;
use crate::profile::all_lines;
use crate::ranks::{RankTotals, ranks};
use crate::report::Report;

/// Summed over the ranks.
#[derive(Clone, Default)]
pub struct Annotation {
    pub function: String,
    pub self_s: f64,
    pub total_s: f64,
    /// The MPI calls that the line makes.
    pub mpi_s: f64,
    /// Off the CPU, outside MPI and OpenMP.
    pub blocked_s: f64,
    /// Its executions or, without a counter, those calls.
    pub count: Option<u64>,
    pub is_exact: bool,
    pub is_in_finding: bool,
}

impl Annotation {
    pub fn weight_s(&self) -> f64 {
        self.self_s + self.mpi_s + self.blocked_s
    }
}

pub struct AnnotatedFile {
    pub path: String,
    pub lines: BTreeMap<u32, Annotation>,
}

impl AnnotatedFile {
    pub fn weight_s(&self) -> f64 {
        self.lines.values().map(Annotation::weight_s).sum()
    }
}

#[derive(Default)]
struct FileAnnotations(BTreeMap<String, BTreeMap<u32, Annotation>>);

impl FileAnnotations {
    fn at(
        &mut self,
        function: Option<&String>,
        file: Option<&String>,
        line: Option<u32>,
    ) -> Option<&mut Annotation> {
        let (line, lines) = (line?, self.0.entry(file?.clone()).or_default());
        Some(lines.entry(line).or_insert_with(|| Annotation {
            function: function.cloned().unwrap_or_default(),
            is_exact: true,
            ..Annotation::default()
        }))
    }
}

/// The files that findings name come first, and then the costliest.
pub fn annotations(analysis: &AnalysisState, report: &Report) -> Vec<AnnotatedFile> {
    let samples = Vec::from_iter(ranks(analysis).0.iter().map(RankTotals::samples));
    let mut files = FileAnnotations::default();
    for it in all_lines(&analysis.catalog, &samples) {
        if let Some(line) = files.at(Some(&it.function), Some(&it.file), Some(it.line)) {
            (line.self_s, line.total_s) = (it.time.self_s, it.time.total_s);
        }
    }
    for it in &report.call_sites {
        let site = &it.site;
        if let Some(line) = files.at(site.function.as_ref(), site.file.as_ref(), site.line) {
            line.mpi_s += it.totals.time_s;
            line.count = Some(line.count.unwrap_or(0).saturating_add(it.totals.count));
            line.is_exact &= it.totals.exact;
        }
    }
    for it in &report.profile.counts {
        let is_this = |function: &&crate::profile::Function| {
            function.name == it.function && function.file == it.file
        };
        let declared = || report.profile.functions.iter().find(is_this)?.line;
        let line = it.line.or_else(declared);
        if let Some(line) = files.at(Some(&it.function), it.file.as_ref(), line) {
            line.count = Some(it.count);
            line.is_exact &= it.exact;
        }
    }
    let waiters = report
        .locks
        .iter()
        .flat_map(|it| &it.waiters)
        .filter_map(|it| it.stack.first());
    let releasers = report
        .locks
        .iter()
        .flat_map(|it| &it.releasers)
        .filter_map(|it| it.site.as_ref());
    let blocked = report
        .blocked
        .iter()
        .filter_map(|it| Some((it.stack.first()?, it.time_s)));
    for (site, time_s) in blocked.chain(waiters.chain(releasers).map(|it| (it, 0.0))) {
        if let Some(line) = files.at(site.function.as_ref(), site.file.as_ref(), site.line) {
            line.blocked_s += time_s;
        }
    }
    for site in report
        .findings
        .iter()
        .flat_map(|it| it.site.iter().chain(&it.waiting_site))
    {
        if let Some(line) = files.at(site.function.as_ref(), site.file.as_ref(), site.line) {
            line.is_in_finding = true;
        }
    }
    let files = files.0.into_iter();
    let mut files = Vec::from_iter(files.map(|(path, lines)| AnnotatedFile { path, lines }));
    files.sort_by_cached_key(|file| {
        let is_named = file.lines.values().any(|it| it.is_in_finding);
        std::cmp::Reverse((is_named, (file.weight_s() * 1e9) as u64))
    });
    files
}
