//! Decides from its hosts' notes whether a watched job has stopped making progress.
//!
//! A host can prove a deadlock among its own ranks. If they wait for others, it cannot tell those from ranks that
//! work. So a job is stuck only if the notes show a deadlock, or all of its ranks waiting, at the same time.
//!
//! ```text
//! n01  work | quiet | no call returns ..............
//! n02  work ....... | quiet | no call returns ......
//!                           |<------ held ------->|
//! ```

use std::collections::BTreeSet;

use kpx_records::observation::{Observation, ObstacleKind, StallNote, State};
use serde::Serialize;

use crate::deadlock::{DeadlockReport, judge};

/// The part of the patience that passes, without a sign of progress, before a host looks at its ranks.
pub const QUIET_SHARE: f64 = 1.0 / 3.0;
/// How many times the patience all ranks must wait if no cycle can be shown, and if their calls match, so
/// that data may be moving.
const UNPROVEN: f64 = 3.0;
const MATCHED: f64 = 10.0;
/// These wait for a disk, or for another job.
const OUTWARD_CALLS: [&str; 5] = [
    "MPI_File_",
    "MPI_Comm_accept",
    "MPI_Comm_connect",
    "MPI_Comm_join",
    "MPI_Comm_spawn",
];

/// Its JSON form is a public interface.
#[derive(Clone, Serialize)]
pub struct Stall {
    /// When the last sign of progress came, since the Unix epoch, and for how long there was none.
    pub since_unix_s: f64,
    pub duration_s: f64,
    #[serde(flatten)]
    pub answer: DeadlockReport,
}

fn only_waits(seen: &Observation) -> bool {
    let is_outward = seen
        .call
        .as_ref()
        .is_some_and(|call| OUTWARD_CALLS.iter().any(|it| call.starts_with(it)));
    let is_locked_out = seen
        .blocked_on
        .as_ref()
        .is_some_and(|it| it.is_firm && it.kind == ObstacleKind::Lock);
    seen.threads.is_empty()
        && (seen.state == State::Blocked && !seen.other_threads && !is_outward || is_locked_out)
}

/// Whether what a host has seen could be a part of a stall.
pub fn is_noteworthy(observations: &[Observation]) -> bool {
    observations.iter().all(only_waits) || judge(observations).deadlock == Some(true)
}

/// A host's ranks, if all have only waited for so long that the job is stuck if all the others have too.
pub fn waiting_ranks(note: &StallNote) -> usize {
    let is_long = note.to_s - note.from_s >= (UNPROVEN - QUIET_SHARE) * note.patience_s;
    note.ranks.len() * usize::from(is_long && note.ranks.iter().all(|it| only_waits(&it.0)))
}

/// A step may run on only some of the hosts, so each is also judged by itself.
pub fn find(notes: &[StallNote]) -> Option<Stall> {
    let alone = || {
        notes
            .chunks(1)
            .filter(|_| notes.len() > 1)
            .find_map(together)
    };
    together(notes).or_else(alone)
}

fn together(notes: &[StallNote]) -> Option<Stall> {
    let latest = |time: fn(&StallNote) -> f64| notes.iter().map(time).reduce(f64::max);
    let (quiet_s, from_s, to_s) = (
        latest(|it| it.quiet_s)?,
        latest(|it| it.from_s)?,
        -latest(|it| -it.to_s)?,
    );
    let patience_s = latest(|it| it.patience_s)?;
    let has_lasted = |times: f64| to_s - from_s >= (times - QUIET_SHARE) * patience_s;
    let ranks = notes.iter().flat_map(|it| &it.ranks);
    let seen = Vec::from_iter(ranks.map(|(seen, wait)| Observation {
        wait: wait.clone(),
        ..seen.clone()
    }));
    let is_one_world = BTreeSet::from_iter(seen.iter().map(|it| it.rank)).len() == seen.len();
    let answer = (is_one_world && has_lasted(1.0)).then(|| judge(&seen))?;
    let is_whole = notes
        .iter()
        .all(|it| it.world_ranks.is_some_and(|all| all as usize == seen.len()));
    let may_transfer = answer.ranks.iter().any(|it| it.matched);
    let all_wait = is_whole
        && seen.iter().all(only_waits)
        && has_lasted(if may_transfer { MATCHED } else { UNPROVEN });
    (answer.deadlock == Some(true) || all_wait).then_some(Stall {
        since_unix_s: quiet_s,
        duration_s: to_s - quiet_s,
        answer,
    })
}

#[cfg(test)]
mod tests {
    use kpx_records::observation::{Communicator, Message, Wait};

    use super::*;

    const WORLD: Communicator = Communicator::World { size: 2 };

    fn blocked(rank: u32, call: &str, wait: Option<Wait>) -> (Observation, Option<Wait>) {
        let seen = Observation {
            rank,
            state: State::Blocked,
            call: Some(call.to_owned()),
            ..Observation::default()
        };
        (seen, wait)
    }

    fn receiving(rank: u32) -> (Observation, Option<Wait>) {
        let message = Message {
            is_send: false,
            peer: Some(1 - rank),
            tag: None,
            communicator: WORLD,
        };
        blocked(rank, "MPI_Recv", Some(Wait::Messages(vec![message])))
    }

    fn note([from_s, to_s]: [f64; 2], ranks: &[(Observation, Option<Wait>)]) -> StallNote {
        StallNote {
            quiet_s: from_s - 10.0,
            from_s,
            to_s,
            patience_s: 30.0,
            world_ranks: Some(2),
            ranks: ranks.to_vec(),
        }
    }

    #[test]
    fn a_cycle_across_hosts_needs_both_notes_at_the_same_time() {
        let first = note([10.0, 1000.0], &[receiving(0)]);
        assert!(find(std::slice::from_ref(&first)).is_none());
        assert_eq!(waiting_ranks(&first), 1);
        let with = |span| find(&[first.clone(), note(span, &[receiving(1)])]);
        assert!(with([990.0, 2000.0]).is_none());
        let stall = with([900.0, 2000.0]).unwrap();
        assert_eq!(
            (stall.answer.cycles, stall.duration_s),
            (vec![vec![0, 1]], 110.0)
        );
    }

    #[test]
    fn the_less_is_proven_the_longer_the_ranks_must_wait() {
        let reducing = |rank| {
            blocked(
                rank,
                "MPI_Allreduce",
                Some(Wait::Collective {
                    communicator: WORLD,
                    synchronizes: true,
                }),
            )
        };
        let unknown = |rank| blocked(rank, "MPI_Waitall", None);
        for (ranks, least_s) in [
            ([0, 1].map(receiving), 30.0),
            ([0, 1].map(unknown), 90.0),
            ([0, 1].map(reducing), 300.0),
        ] {
            let is_stuck = [least_s - 1.0, least_s + 1.0]
                .map(|to_s| find(&[note([10.0, to_s], &ranks)]).is_some());
            assert_eq!(is_stuck, [false, true], "{least_s}");
        }
    }

    #[test]
    fn a_long_write_and_a_rank_that_works_are_never_a_stall() {
        let working = Observation {
            rank: 1,
            state: State::Running,
            ..Observation::default()
        };
        for other in [blocked(1, "MPI_File_write_all", None), (working, None)] {
            assert!(!is_noteworthy(&[receiving(0).0, other.0.clone()]));
            assert!(find(&[note([10.0, 1e6], &[receiving(0), other])]).is_none());
        }
    }
}
