//! The same question for a job without MPI: which threads wait only for others that wait too.

use std::collections::{BTreeMap, BTreeSet};

use kpx_records::observation::{Observation, ObstacleKind, ThreadObservation};

/// The threads of which one has to act for this one to go on. `None` if something else could release it.
fn releasers(
    thread: &ThreadObservation,
    own: &Observation,
    by_pid: &BTreeMap<i32, &Observation>,
) -> Option<Vec<i32>> {
    let obstacle = thread.blocked_on.as_ref().filter(|it| it.is_firm)?;
    if let Some(holder) = obstacle.holder {
        return Some(vec![holder]);
    }
    let mut tids = Vec::new();
    let peers = obstacle.peers.iter().map(|it| by_pid.get(it).copied());
    for process in peers.chain((obstacle.kind != ObstacleKind::Child).then_some(Some(own))) {
        let threads = &process.filter(|it| !it.threads.is_empty())?.threads;
        tids.extend(threads.iter().map(|it| it.tid));
    }
    Some(tids)
}

/// The verdict, and the pids of the processes with a thread that can never go on.
pub fn judge(processes: &[Observation]) -> (Option<bool>, BTreeSet<i32>) {
    let by_pid = BTreeMap::from_iter(processes.iter().map(|it| (it.pid, it)));
    let threads = || {
        processes
            .iter()
            .flat_map(|own| own.threads.iter().map(move |it| (it, own)))
    };
    let mut stuck = BTreeMap::from_iter(
        threads().filter_map(|(it, own)| Some((it.tid, (own.pid, releasers(it, own, &by_pid)?)))),
    );
    loop {
        let tids = BTreeSet::from_iter(stuck.keys().copied());
        stuck.retain(|_, it| it.1.iter().all(|it| tids.contains(it)));
        if stuck.len() == tids.len() {
            break;
        }
    }
    // A main thread that waits for anything else may hang, whatever its helpers do.
    let goes_on = |it: &Observation| {
        let obstacle = it.blocked_on.as_ref();
        !it.threads.is_empty()
            && obstacle
                .is_none_or(|it| matches!(it.kind, ObstacleKind::Timer | ObstacleKind::Child))
    };
    let verdict = match stuck.is_empty() {
        true => processes.iter().all(goes_on).then_some(false),
        false => Some(true),
    };
    (verdict, stuck.into_values().map(|it| it.0).collect())
}
