//! The report's lists as CSV tables. Their columns are a public interface.

use std::io::Write;

use anyhow::Result;
use kpx_analysis::figure::ReportPart;
use kpx_analysis::job_list::JobList;
use kpx_analysis::report::{Method, Report};
use kpx_records::wording::plain;
use serde::Serialize;
use serde_json::{Value, json};

const TIMES: &str = "time_s/compute time_s/mpi time_s/openmp time_s/lock time_s/io time_s/preempted time_s/sleep time_s/tracing";
const TOTALS: &str = "count time_s time_error_s bytes_sent bytes_received received_at_most exact";
const ESTIMATE: &str = "count_exact estimate/count estimate/count_error estimate/bytes_sent estimate/bytes_sent_error estimate/bytes_received estimate/bytes_received_error";
const SITE: &str = "site/function site/file site/line";
const PROFILE: &str = "self_s total_s spread/min_s spread/max_s spread/max_rank";

pub struct CsvTable<'a> {
    pub name: &'static str,
    /// Whose basis holds for it.
    part: ReportPart,
    /// Paths into a row's JSON.
    columns: String,
    rows: Box<dyn Iterator<Item = Value> + 'a>,
}

fn table<'a>(
    (name, part): (&'static str, ReportPart),
    columns: &[&str],
    rows: impl IntoIterator<Item: Serialize, IntoIter: 'a>,
) -> CsvTable<'a> {
    CsvTable {
        name,
        part,
        columns: columns.join(" "),
        rows: Box::new(rows.into_iter().map(|row| json!(row))),
    }
}

#[derive(Serialize)]
struct OfRank<'a, T> {
    rank: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<&'a str>,
    #[serde(flatten)]
    row: T,
}

fn of_rank<T>(rank: u32, call: Option<&str>, row: T) -> OfRank<'_, T> {
    OfRank { rank, call, row }
}

#[rustfmt::skip]
pub fn tables(report: &Report) -> Vec<CsvTable<'_>> {
    let (ranks, waits, profile) = (&report.ranks, &report.waits, &report.profile);
    let threads = ranks.iter().flat_map(|it| it.threads.iter().map(|row| of_rank(it.rank, None, row)));
    let calls = ranks.iter().flat_map(|it| it.calls.iter().map(|(call, row)| of_rank(it.rank, Some(call), row)));
    let sites = ranks.iter().flat_map(|it| it.call_sites.iter().map(|row| of_rank(it.rank, None, row)));
    let regions = report.openmp.iter().flat_map(|it| &it.regions);
    vec![
        table(("findings", ReportPart::Findings), &["kind cost_s ranks", SITE, "object message advice cost_at_most"], &report.findings),
        table(("efficiency", ReportPart::Efficiency), &["overall on_cpu parallel load_balance communication serialization transfer"], [&report.efficiency]),
        table(("ranks", ReportPart::Ranks), &["rank host pid name", TIMES], ranks),
        table(("threads", ReportPart::Ranks), &["rank tid name working", TIMES], threads),
        table(("calls", ReportPart::Calls), &["rank call", TOTALS, ESTIMATE], calls),
        table(("call_sites", ReportPart::CallSites), &["rank call", SITE, TOTALS, ESTIMATE], sites),
        table(("functions", ReportPart::Functions), &["name object file line", PROFILE, "calls calls_exact"], &profile.functions),
        table(("loops", ReportPart::Loops), &["function file from_line to_line offset", PROFILE], &profile.loops),
        table(("lines", ReportPart::Lines), &["function file line", PROFILE], &profile.lines),
        table(("counts", ReportPart::Counts), &["function file line count exact time_per_call_s"], &profile.counts),
        table(("traffic", ReportPart::Traffic), &["from to messages bytes estimate/messages estimate/messages_error estimate/bytes estimate/bytes_error"], waits.traffic.iter().flatten()),
        table(("wait_states", ReportPart::WaitStates), &["kind rank caused_by time_s"], waits.wait_states.iter().flatten()),
        table(("efficiency_over_time", ReportPart::Efficiency), &["from_s to_s parallel load_balance communication"], &waits.efficiency_over_time),
        table(("regions", ReportPart::OpenMp), &[SITE, "executions executions_exact time_s work_s imbalance_s barrier_s critical_s fork_join_s"], regions),
        table(("files", ReportPart::Files), &["path files ranks", SITE, "through time_s reads writes bytes_read bytes_written opens syncs exact estimate/reads estimate/writes estimate/bytes_read estimate/bytes_written"], report.files.iter().flatten()),
        table(("locks", ReportPart::Locks), &["kind name address ranks waits wait_s threads"], &report.locks),
        table(("connections", ReportPart::Network), &["rank peer local remote bytes_sent bytes_received retransmissions rtt_s blocked_s"], report.network.connections.as_deref().unwrap_or_default()),
    ]
}

impl CsvTable<'_> {
    pub fn write(self, report: &Report, target: impl Write) -> Result<()> {
        let basis = json!(self.part.basis(report).map(|it| it.method));
        write_rows(&self.columns, self.rows, &basis, target)
    }
}

/// The groups, if it has any.
pub fn write_jobs(list: &JobList, target: impl Write) -> Result<()> {
    const FINDING: &str = "finding/kind finding/cost_s finding/site/function finding/site/file finding/site/line finding/message";
    let (columns, rows) = match &list.groups {
        Some(groups) => (
            "name jobs core_hours wasted_core_hours job",
            Vec::from_iter(groups.iter().map(|it| json!(it))),
        ),
        None => (
            "job user program state hosts cores elapsed_s efficiency core_hours wasted_core_hours",
            Vec::from_iter(list.jobs.iter().map(|it| json!(it))),
        ),
    };
    write_rows(
        &format!("{columns} {FINDING}"),
        rows.into_iter(),
        &json!(Method::Sampled),
        target,
    )
}

fn write_rows(
    columns: &str,
    rows: impl Iterator<Item = Value>,
    basis: &Value,
    target: impl Write,
) -> Result<()> {
    let mut writer = csv::Writer::from_writer(target);
    let names = columns.split(' ').map(|it| it.replace('/', "_"));
    writer.write_record(names.chain(["basis".to_owned()]))?;
    let paths: Vec<_> = columns.split(' ').map(|it| format!("/{it}")).collect();
    for row in rows {
        let cells = paths.iter().map(|it| row.pointer(it).map(cell));
        writer.write_record(cells.map(Option::unwrap_or_default).chain([cell(basis)]))?;
    }
    Ok(writer.flush()?)
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would run these as formulas.
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", plain(text))
        }
        Value::String(text) => plain(text),
        Value::Array(items) => Vec::from_iter(items.iter().map(cell)).join(" "),
        other => other.to_string(),
    }
}
