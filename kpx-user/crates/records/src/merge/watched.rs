//! Orders the files of a job that `watch` recorded. A host has one more each time that it took the job up again.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::clocks::ClockMapping;
use super::{ClockAlignment, LEAST_ROUND_NS, open, unreadable};
use crate::Header;
use crate::reader::Reader;

/// The hosts begin and end by themselves, and nothing but their wall clocks relates them. `None` for other recordings.
pub fn align(paths: &[PathBuf]) -> Result<Option<ClockAlignment<'_>>> {
    let header =
        |path: &PathBuf| anyhow::Ok(Reader::open(open(path)?).map_err(unreadable(path))?.header);
    let first = paths.first().map(header).transpose()?.unwrap_or_default();
    let Some(job) = &first.job else {
        return Ok(None);
    };
    let mut headers = Vec::new();
    for path in paths {
        let own = header(path)?;
        ensure!(
            own.job.as_ref().is_some_and(|it| it.id == job.id),
            "{} and {} are not of one job; report on each by itself",
            paths[0].display(),
            path.display()
        );
        headers.push((
            Header {
                call_names: Vec::new(),
                ..own
            },
            path,
        ));
    }
    headers.sort_by_key(|it| it.0.start_unix_ns);
    // No time may come before a clock's zero.
    let reference = ClockMapping::to_wall_clock(&headers[0].0);
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for (header, path) in headers {
        let mapping = ClockMapping::to_wall_clock(&header).relative_to(&reference);
        let name = header.host.map(|it| it.name);
        hosts
            .entry(name)
            .or_default()
            .push((path.as_path(), mapping));
    }
    Ok(Some(ClockAlignment {
        hosts: hosts.into_values().collect(),
        were_compared: true,
        round_ns: LEAST_ROUND_NS,
    }))
}
