use kpx_records::observation::Communicator;

use super::*;

const WORLD: Communicator = Communicator::World { size: 3 };

fn blocked(call: &'static str, wait: Option<Wait>) -> Observation {
    Observation {
        pid: 1,
        state: State::Blocked,
        call: Some(call.to_owned()),
        wait,
        ..Observation::default()
    }
}

fn running() -> Observation {
    Observation {
        state: State::Running,
        call: None,
        ..blocked("", None)
    }
}

fn message(is_send: bool, peer: Option<u32>, tag: Option<i32>) -> Observation {
    let message = Message {
        is_send,
        peer,
        tag,
        communicator: WORLD,
    };
    blocked(
        if is_send { "MPI_Ssend" } else { "MPI_Recv" },
        Some(Wait::Messages(vec![message])),
    )
}

fn receive(from: u32) -> Observation {
    message(false, Some(from), Some(0))
}

fn collective(call: &'static str) -> Observation {
    blocked(
        call,
        Some(Wait::Collective {
            communicator: WORLD,
            synchronizes: call == "MPI_Barrier",
        }),
    )
}

fn verdict<const N: usize>(ranks: [Observation; N]) -> DeadlockReport {
    let numbered: Vec<_> = (0..)
        .zip(ranks)
        .map(|(rank, seen)| Observation { rank, ..seen })
        .collect();
    judge(&numbered)
}

#[test]
fn a_rank_behind_a_cycle_is_deadlocked_but_not_in_it() {
    let verdict = verdict([receive(1), receive(2), receive(1)]);
    assert_eq!(
        (verdict.deadlock, verdict.cycles),
        (Some(true), vec![vec![1, 2]])
    );
    assert!(verdict.ranks.iter().all(|rank| rank.deadlocked));
}

#[test]
fn a_chain_that_ends_at_a_running_rank_is_no_deadlock() {
    assert_eq!(
        verdict([receive(1), receive(2), running()]).deadlock,
        Some(false)
    );
    assert_eq!(
        verdict([receive(1), blocked("MPI_Wait", None), running()]).deadlock,
        None
    );
    assert_eq!(
        verdict([running(), blocked("MPI_Wait", None), running()]).deadlock,
        Some(false)
    );
}

#[test]
fn a_wildcard_is_released_by_any_rank() {
    let wildcard = || message(false, None, None);
    assert_eq!(
        verdict([wildcard(), receive(0), running()]).deadlock,
        Some(false)
    );
    assert_eq!(
        verdict([wildcard(), receive(0), receive(1)]).deadlock,
        Some(true)
    );
}

#[test]
fn a_barrier_is_held_up_by_any_rank() {
    let verdict = verdict([collective("MPI_Barrier"), receive(0), running()]);
    assert_eq!(verdict.ranks[0].waits_for, Some(vec![1, 2]));
    assert_eq!(verdict.cycles, [[0, 1]]);
}

#[test]
fn a_rank_may_have_left_a_broadcast_already() {
    assert_eq!(
        verdict([collective("MPI_Bcast"), receive(0), running()]).deadlock,
        Some(false)
    );
}

#[test]
fn matching_calls_may_be_a_long_transfer() {
    let sending = |tag| verdict([message(true, Some(1), tag), receive(0), running()]).deadlock;
    assert_eq!(
        [Some(0), None, Some(7)].map(sending),
        [None, None, Some(true)]
    );
    assert_eq!(verdict(["MPI_Bcast"; 3].map(collective)).deadlock, None);
}

#[test]
fn a_rank_that_was_not_seen_is_not_called_missing() {
    let verdict = verdict(["MPI_Barrier"; 2].map(collective));
    assert_eq!(
        (verdict.deadlock, &verdict.ranks[0].waits_for),
        (None, &None)
    );
}

#[test]
fn a_doubt_about_one_rank_leaves_the_cycle_unproven() {
    let threaded = Observation {
        other_threads: true,
        ..receive(0)
    };
    let unwatched = Observation {
        state: State::Waiting,
        ..receive(0)
    };
    for doubtful in [threaded, unwatched] {
        assert_eq!(verdict([receive(1), doubtful, running()]).deadlock, None);
    }
}
