//! The jobs that `watch` has recorded, ranked by what they waste. Their JSON form is a public interface.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::job::JobState;
use crate::report::{Finding, Report, SCHEMA};
use crate::stats::total;

const HOUR_S: f64 = 3600.0;

/// The figures are `None` for a job of which too little was sampled.
#[derive(Serialize)]
pub struct JobRow {
    pub job: String,
    pub user: String,
    pub program: Option<String>,
    pub state: JobState,
    pub hosts: usize,
    pub cores: Option<u32>,
    /// Of its report's window.
    pub elapsed_s: f64,
    pub efficiency: Option<f64>,
    pub core_hours: Option<f64>,
    /// Those in which its cores did not run its own work.
    pub wasted_core_hours: Option<f64>,
    pub finding: Option<Finding>,
}

impl JobRow {
    /// `None` for a report that is not from `watch`.
    pub fn of(report: Report) -> Option<Self> {
        let watched = report.job.watched.as_ref()?;
        let efficiency = report
            .efficiency
            .overall
            .filter(|_| report.is_long_enough());
        let hours = |cores: f64| cores * report.elapsed_s / HOUR_S;
        let workers = report
            .ranks
            .iter()
            .map(|it| it.workers.len())
            .sum::<usize>();
        let core_hours = efficiency.map(|_| hours(watched.cores.into()));
        Some(Self {
            job: watched.id.clone(),
            user: watched.user.clone(),
            state: watched.state,
            hosts: report.hosts.len(),
            cores: efficiency.map(|_| watched.cores),
            elapsed_s: report.elapsed_s,
            efficiency,
            core_hours,
            wasted_core_hours: core_hours
                .zip(efficiency)
                .map(|(all, it)| (all - it * hours(workers as f64)).max(0.0)),
            program: efficiency.map(|_| report.program),
            finding: report.findings.into_iter().next(),
        })
    }
}

/// The jobs of one user, or of one program.
#[derive(Serialize)]
pub struct JobGroup {
    pub name: Option<String>,
    pub jobs: usize,
    pub core_hours: f64,
    pub wasted_core_hours: f64,
    /// Its most wasteful job, and that one's finding.
    pub job: String,
    pub finding: Option<Finding>,
}

#[derive(Clone, Copy)]
pub enum Grouping {
    User,
    Program,
}

#[derive(Serialize)]
pub struct JobList {
    pub schema: u32,
    pub jobs: Vec<JobRow>,
    /// Only if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub groups: Option<Vec<JobGroup>>,
}

impl JobList {
    pub fn new(mut jobs: Vec<JobRow>, grouping: Option<Grouping>) -> Self {
        let waste = |it: &JobRow| it.wasted_core_hours.unwrap_or(-1.0);
        jobs.sort_by(|a, b| waste(b).total_cmp(&waste(a)));
        Self {
            schema: SCHEMA,
            groups: grouping.map(|it| groups(&jobs, it)),
            jobs,
        }
    }
}

/// `jobs` are ranked.
fn groups(jobs: &[JobRow], grouping: Grouping) -> Vec<JobGroup> {
    let mut by_name = BTreeMap::<Option<&String>, Vec<&JobRow>>::new();
    for job in jobs {
        let name = match grouping {
            Grouping::User => Some(&job.user),
            Grouping::Program => job.program.as_ref(),
        };
        by_name.entry(name).or_default().push(job);
    }
    let mut groups = Vec::from_iter(by_name.into_iter().map(|(name, jobs)| JobGroup {
        name: name.cloned(),
        jobs: jobs.len(),
        core_hours: total(jobs.iter().filter_map(|it| it.core_hours)),
        wasted_core_hours: total(jobs.iter().filter_map(|it| it.wasted_core_hours)),
        job: jobs[0].job.clone(),
        finding: jobs[0].finding.clone(),
    }));
    groups.sort_by(|a, b| b.wasted_core_hours.total_cmp(&a.wasted_core_hours));
    groups
}
