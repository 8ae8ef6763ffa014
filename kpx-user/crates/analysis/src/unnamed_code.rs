//! The stripped objects in which the time goes, and how to get their names.

use std::collections::BTreeMap;

use kpx_records::Source;
use kpx_records::site::Site;
use kpx_records::wording::{hex, percent, short_object};
use serde::Serialize;

use crate::catalog::Catalog;
pub use crate::catalog::RecordedObject;
use crate::fold::AnalysisState;
use crate::ranks::RankSamples;

/// Of the CPU time: in all such objects together, and in one that is worth naming.
const LEAST_SHARE: f64 = 0.1;
const LEAST_OBJECTS_SHARE: f64 = 0.05;
const MOST_NAMED: usize = 3;
const BUILD_ID_BYTES: std::ops::RangeInclusive<usize> = 2..=64;

#[derive(Debug, Serialize)]
pub struct UnnamedCode {
    pub object: String,
    pub build_id: Option<String>,
    /// Of all ranks' CPU time.
    pub share: f64,
}

/// Those that a build id can find, with the most places first.
pub fn recorded_objects(analysis: &AnalysisState) -> Vec<RecordedObject<'_>> {
    let mut objects = analysis.catalog.recorded_objects();
    objects.retain(|it| BUILD_ID_BYTES.contains(&it.object.build_id.len()));
    objects.sort_by_key(|it| std::cmp::Reverse(it.places.len()));
    objects
}

/// Whether some host's recording may end before its tracer had named the code. `watch` names only a long job's.
pub fn awaits_names(analysis: &AnalysisState) -> bool {
    analysis.is_watched() || !analysis.hosts.iter().all(|host| host.is_complete())
}

/// No total depends on a name, so names may come after the last record.
pub fn add_names(analysis: &mut AnalysisState, sources: Vec<Source>) {
    (sources.into_iter()).for_each(|it| analysis.catalog.add_source(it));
}

/// The costliest first. A sample counts if the program's innermost function has no name, or its leaf.
pub(crate) fn objects(catalog: &Catalog, ranks: &[RankSamples]) -> Vec<UnnamedCode> {
    let mut by_leaf = BTreeMap::<u32, f64>::new();
    for (&leaf, seconds) in ranks.iter().flat_map(|it| &it.seconds_by_frame) {
        *by_leaf.entry(leaf).or_default() += seconds;
    }
    let all_s: f64 = by_leaf.values().sum();
    let mut by_object = BTreeMap::<String, f64>::new();
    for (leaf, seconds) in by_leaf.into_iter().filter(|it| it.1 > 0.0) {
        let innermost = catalog.site(catalog.frame(leaf).map_or(0, |it| it.location));
        let mut sites = [catalog.own_site(leaf), innermost].into_iter();
        if let Some(object) = sites.find(Site::is_stripped).and_then(|it| it.object) {
            *by_object.entry(object).or_default() += seconds;
        }
    }
    let mut objects = Vec::from_iter(by_object.into_iter().map(|(object, seconds)| UnnamedCode {
        build_id: catalog.build_id(&object).map(hex),
        object,
        share: seconds / all_s,
    }));
    objects.sort_by(|a, b| b.share.total_cmp(&a.share));
    objects
}

/// A library's time counts for its callers, so its own names would add little.
pub(crate) fn advice(objects: &[UnnamedCode]) -> Option<String> {
    let is_own = |it: &&UnnamedCode| {
        let site = Site {
            object: Some(it.object.clone()),
            ..Site::default()
        };
        site.library().is_none()
    };
    let costly = objects.iter().filter(is_own).take(MOST_NAMED);
    let costly = Vec::from_iter(costly.filter(|it| it.share >= LEAST_OBJECTS_SHARE));
    let share: f64 = costly.iter().map(|it| it.share).sum();
    let remedy = match costly.first().filter(|_| share >= LEAST_SHARE)?.build_id {
        Some(_) => "try report --debug-dir or DEBUGINFOD_URLS",
        None => "trace a build that is not stripped",
    };
    let names = Vec::from_iter(costly.iter().map(|it| short_object(&it.object))).join(", ");
    let share = percent(share);
    Some(format!(
        "some functions, with {share} of the CPU time, have no names in {names}; {remedy}"
    ))
}
