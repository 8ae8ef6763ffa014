//! One rank's row in a report.

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::{CallSource, Coverage, ReturnProbes};

use crate::calls::{RankCalls, call_sites};
use crate::catalog::Catalog;
use crate::footprint::footprint;
use crate::ranks::RankTotals;
use crate::report::{Rank, RankEnd, RankThread, Source};
use crate::scheduler;
use crate::stats::mean;
use crate::time::Times;

/// `names` are those of all the ranks.
pub fn rank_row(
    (catalog, coverage): (&Catalog, &[Coverage]),
    rank: &RankTotals,
    calls: &RankCalls,
    names: &BTreeSet<&str>,
) -> Rank {
    let record = &rank.process.record;
    let workers = (0..).zip(&rank.workers);
    let workers = workers.flat_map(|(place, it)| it.tids.iter().map(move |&tid| (tid, place)));
    let workers = BTreeMap::<u32, u32>::from_iter(workers);
    let processes = rank.process_by_thread();
    let thread = |&tid: &u32| RankThread {
        tid: rank.kernel_tid(tid),
        summed: (rank.process.threads.get(&tid).map(|it| it.summed)).filter(|&it| it > 0),
        pid: processes.get(&tid).map_or(record.pid, |it| it.record.pid),
        name: rank.thread_name(tid),
        working: workers.contains_key(&tid),
        worker: workers.get(&tid).copied(),
        cpus: rank.process.allowed_cpus.get(&tid).cloned(),
        time_s: rank.threads[&tid].times(catalog),
    };
    let mut tids = Vec::from_iter(rank.threads.keys());
    tids.sort_by_key(|&&tid| tid != record.pid);
    let threads = tids.into_iter().map(thread).collect();
    let working = Vec::from_iter(rank.working_threads().map(|it| it.times(catalog)));
    let working_time_s = Times::mean(&working);
    let end = record.end.unwrap_or_default();
    Rank {
        rank: rank.number,
        world: rank.world,
        host: rank.host.name().to_owned(),
        pid: record.pid,
        name: record.name.clone(),
        mpi: record.mpi.clone(),
        call_source: record.mpi.as_ref().map(|_| match record.call_source() {
            CallSource::Probes => Source::Probes,
            CallSource::Recorder => Source::Recorder,
            CallSource::Samples => Source::Samples,
        }),
        return_probes: match record.return_probes() {
            ReturnProbes::Unspecified => None,
            ReturnProbes::All => Some("all"),
            ReturnProbes::Some => Some("some"),
            ReturnProbes::None => Some("none"),
        },
        return_probes_withheld: Some(record.hazard.clone()).filter(|reason| !reason.is_empty()),
        end: RankEnd {
            how: record.end.map_or("running", |end| {
                if end.signal.is_some() {
                    "killed"
                } else {
                    "exited"
                }
            }),
            status: end.status,
            signal: end.signal,
            in_call: (end.in_call != 0).then(|| catalog.call_name(end.in_call).to_owned()),
        },
        time_s: rank.main_thread().times(catalog),
        working_time_s,
        idle_s: working_time_s.idle,
        queued_in_mpi_s: mean(rank.working_threads().map(|it| it.queued_in_mpi_s(catalog))),
        workers: working,
        scheduler: scheduler::scheduler(rank, |name| names.contains(name)),
        memory: footprint(rank),
        file_io: scheduler::file_io(coverage, rank),
        threads,
        calls: calls.by_name(catalog),
        call_sites: call_sites([calls], catalog),
    }
}
