//! `stuck` shows where a job hangs and why, and calls nothing else a deadlock.

use std::process::Command;

use kpx_tests::{
    Job, Json, Mpi, Program, Signal, Stage, kpx_trace, marked_line, run, signal, source, wait_for,
};
use serde_json::{Value, json};

use crate::checks::assert_mentions;

fn stuck(pid: i32) -> Command {
    let mut command = kpx_trace();
    command.args(["stuck", "-d", "200ms", "-p", &pid.to_string()]);
    command
}

fn look(command: &mut Command) -> Value {
    serde_json::from_str(&run(command.args(["--format", "json"]))).unwrap()
}

fn of_ranks(verdict: &Value, key: &str) -> Value {
    verdict["ranks"]
        .items()
        .iter()
        .map(|rank| rank[key].clone())
        .collect()
}

/// The first verdict for which the ranks had reached the given states.
fn settled(job: &Job, states: &[&str]) -> Value {
    wait_for(&format!("the ranks to be {states:?}"), || {
        Some(look(&mut stuck(job.launcher.pid())))
            .filter(|verdict| of_ranks(verdict, "state") == json!(states))
    })
}

fn hang(mpi: &Mpi, optimisation: &str, way: &str, ranks: usize) -> Job {
    let program = Program::new("hangs.c").flag(optimisation).build(mpi);
    Job::start(mpi.mpirun(ranks, program).arg(way), ranks)
}

/// Starts the job on every MPI, with and without optimisation.
fn each_build(way: &str, ranks: usize) -> impl Iterator<Item = Job> {
    Mpi::all().flat_map(move |mpi| {
        ["-O0", "-O2"]
            .into_iter()
            .map(move |optimisation| hang(&mpi, optimisation, way, ranks))
    })
}

#[track_caller]
fn assert_cycle(job: &Job, call: &str, cycle: &[usize]) -> Value {
    let verdict = settled(job, &vec!["blocked"; cycle.len()]);
    assert_eq!(verdict["deadlock"], true, "{verdict:#}");
    assert_eq!(verdict["cycles"], json!([cycle]), "{verdict:#}");
    for (&rank, &next) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
        assert_eq!(verdict["ranks"][rank]["call"], call);
        assert_eq!(verdict["ranks"][rank]["pid"], job.pids[rank]);
        assert_eq!(verdict["ranks"][rank]["waits_for"], json!([next]));
    }
    verdict
}

#[track_caller]
fn assert_site(rank: &Value, file: &str, marker: &str) {
    assert!(rank["site"]["file"].text().ends_with(file), "{rank:#}");
    assert_eq!(rank["site"]["line"], marked_line(file, marker), "{rank:#}");
}

#[test]
fn shows_a_ring_of_receives() {
    for job in each_build("ring", 3) {
        let verdict = assert_cycle(&job, "MPI_Recv", &[0, 1, 2]);
        assert_site(&verdict["ranks"][2], "hangs.c", "ring");
    }
}

#[test]
fn a_stripped_function_goes_by_its_start_and_its_named_caller() {
    let (mpi, stage) = (Mpi::mpich(), Stage::default());
    let whole = Program::new("hangs.c").flag("-O0").flag("-rdynamic");
    let program = stage.copy_in(&whole.build(&mpi), "app");
    let symbols = run(Command::new("nm").arg(&program));
    let mut starts = symbols.lines();
    let start = starts.find_map(|it| it.strip_suffix(" t receive_in_a_ring"));
    let name = format!("app+0x{}", start.unwrap().trim_start_matches('0'));
    run(Command::new("strip").arg(&program));
    let job = Job::start_on(stage, mpi.mpirun(2, &program).arg("ring"), 2);
    let site = &assert_cycle(&job, "MPI_Recv", &[0, 1])["ranks"][0]["site"];
    assert_eq!(site["function"], name);
    assert_eq!(
        site["near"],
        json!({"relation": "caller", "function": "main"})
    );
}

#[test]
fn shows_two_synchronous_sends() {
    for job in each_build("ssend", 2) {
        let verdict = assert_cycle(&job, "MPI_Ssend", &[0, 1]);
        assert_site(&verdict["ranks"][0], "hangs.c", "ssend");
    }
}

#[test]
fn finds_a_peer_that_only_the_library_remembers() {
    for mpi in Mpi::debian() {
        assert_cycle(&hang(&mpi, "-O2", "result", 3), "MPI_Recv", &[0, 1, 2]);
    }
}

#[test]
fn gives_the_peers_on_another_communicator_as_world_ranks() {
    for job in each_build("reversed", 3) {
        assert_cycle(&job, "MPI_Recv", &[0, 2, 1]);
    }
}

#[test]
fn shows_exchanges_whose_tags_do_not_match() {
    for (way, call) in [("waitall", "MPI_Waitall"), ("sendrecv", "MPI_Sendrecv")] {
        for job in each_build(way, 2) {
            assert_cycle(&job, call, &[0, 1]);
        }
    }
}

#[test]
fn a_wildcard_waits_for_any_other_rank() {
    for mpi in Mpi::debian() {
        let verdict = settled(&hang(&mpi, "-O2", "anyone", 3), &["blocked"; 3]);
        assert_eq!(verdict["deadlock"], true);
        assert_eq!(
            of_ranks(&verdict, "waits_for"),
            json!([[1, 2], [0, 2], [0, 1]])
        );
        assert_eq!(verdict["ranks"][0]["needs"], "any");
    }
}

#[test]
fn names_the_slow_rank_that_a_barrier_lacks_and_leaves_the_job_unharmed() {
    for (way, state) in [("asleep", "asleep"), ("spinning", "running")] {
        for mut job in each_build(way, 3) {
            let verdict = settled(&job, &["blocked", state, "blocked"]);
            assert_eq!(verdict["deadlock"], false, "{verdict:#}");
            assert_eq!(
                of_ranks(&verdict, "call"),
                json!(["MPI_Barrier", null, "MPI_Barrier"])
            );
            assert_eq!(of_ranks(&verdict, "waits_for"), json!([[1], [], [1]]));
            assert!(
                verdict["ranks"][1]["site"]["line"].is_number(),
                "{verdict:#}"
            );
            job.finish();
        }
    }
}

#[test]
fn the_text_groups_like_ranks_and_shows_the_cycle() {
    let job = hang(&Mpi::mpich(), "-O2", "skipped", 3);
    settled(&job, &["blocked"; 3]);
    // A rank's pid stands for its job.
    let text = wait_for("a look that sees every rank blocked", || {
        Some(run(&mut stuck(job.pids[2]))).filter(|text| text.matches(": blocked").count() == 2)
    });
    for expected in [
        "Deadlock: ranks 0-2 cannot go on.\nCycle: 0 → 1 → 0\n",
        "ranks 0, 2: blocked in MPI_Barrier at ",
        "    ranks 0, 2 wait for rank 1\nrank 1: blocked in MPI_Recv at skip_a_barrier (hangs.c:",
    ] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn a_healthy_exchange_is_no_deadlock_even_with_one_rank_stopped() {
    for mpi in Mpi::debian() {
        let mut job = hang(&mpi, "-O2", "healthy", 2);
        assert_eq!(settled(&job, &["progressing"; 2])["deadlock"], false);
        signal(job.pids[1], Signal::SIGSTOP);
        assert_eq!(settled(&job, &["blocked", "stopped"])["deadlock"], false);
        signal(job.pids[1], Signal::SIGCONT);
        job.finish();
    }
}

#[test]
fn a_cycle_that_another_thread_may_break_is_not_called_a_deadlock() {
    for mpi in Mpi::debian() {
        let mut job = hang(&mpi, "-O2", "thread", 2);
        let verdict = settled(&job, &["blocked"; 2]);
        assert_eq!(verdict["deadlock"], Value::Null, "{verdict:#}");
        assert_eq!(of_ranks(&verdict, "other_threads"), json!([true, true]));
        job.finish();
    }
}

#[test]
fn one_rank_alone_shows_its_peer_but_no_verdict() {
    let job = hang(&Mpi::open_mpi(), "-O2", "ssend", 2);
    let verdict = wait_for("the rank to block", || {
        Some(look(stuck(job.pids[1]).arg("--only")))
            .filter(|verdict| verdict["ranks"][0]["state"] == "blocked")
    });
    assert_eq!(verdict["deadlock"], Value::Null);
    assert_eq!(of_ranks(&verdict, "waits_for"), json!([[0]]));
}

#[test]
fn sees_through_the_fortran_and_python_bindings() {
    for mpi in Mpi::debian() {
        let job = Job::start(&mut mpi.mpirun(2, Program::new("hangs.f90").build(&mpi)), 2);
        let verdict = assert_cycle(&job, "MPI_Recv", &[0, 1]);
        assert_site(&verdict["ranks"][0], "hangs.f90", "receive");
    }
    let job = Job::start(
        Mpi::open_mpi()
            .mpirun(2, "/usr/bin/python3")
            .arg(source("hangs.py")),
        2,
    );
    let verdict = assert_cycle(&job, "MPI_Recv", &[0, 1]);
    assert_site(&verdict["ranks"][0], "hangs.py", "receive");
}

#[test]
fn a_process_that_sleeps_is_no_deadlock() {
    let sleeper = Stage::default().spawn(Command::new("sleep").arg("600"));
    let verdict = wait_for("it to sleep", || {
        Some(look(&mut stuck(sleeper.pid())))
            .filter(|it| it["ranks"][0]["blocked_on"]["kind"] == "timer")
    });
    assert_eq!(verdict["deadlock"], false);
}

#[test]
fn threads_that_cross_their_locks_are_deadlocked_though_another_runs() {
    let stage = Stage::default();
    let job = stage.spawn(&mut Command::new(
        Program::new("crossed_locks.c").build_without_mpi(),
    ));
    let verdict = wait_for("the deadlock", || {
        Some(look(&mut stuck(job.pid()))).filter(|it| it["deadlock"] == true)
    });
    let process = &verdict["ranks"][0];
    assert_site(process, "crossed_locks.c", "forwards");
    let lock = &process["blocked_on"];
    assert_eq!(
        (&lock["kind"], &lock["object"]),
        (&json!("lock"), &json!("second"))
    );
    let holder = process["threads"].item("tid", lock["holder"].clone());
    assert_eq!(holder["blocked_on"]["holder"], job.pid());
    assert_mentions(
        &run(&mut stuck(job.pid())),
        &[
            "Deadlock",
            "waits for the lock first",
            "backwards (crossed_locks.c",
        ],
    );
}

#[test]
fn python_workers_are_grouped_with_the_pipe_socket_or_lock_on_which_they_wait() {
    for (way, marker, deadlock) in [
        ("pipe", "fill", json!(true)),
        ("socket", "receive", Value::Null),
        ("lock", "lock", json!(true)),
    ] {
        let stage = Stage::default();
        let parent = stage.spawn(
            Command::new("/usr/bin/python3")
                .arg(source("hung.py"))
                .arg(way),
        );
        let verdict = wait_for(way, || {
            let verdict = look(&mut stuck(parent.pid()));
            let kinds = verdict["ranks"]
                .items()
                .iter()
                .map(|it| &it["blocked_on"]["kind"]);
            (kinds.eq(["child", way, way]) && verdict["deadlock"] == deadlock).then_some(verdict)
        });
        assert_site(&verdict["ranks"][0], "hung.py", "wait");
        assert_site(&verdict["ranks"][2], "hung.py", marker);
        let peers = verdict["ranks"][2]["blocked_on"]["peers"].items();
        assert_eq!(
            peers.contains(&json!(parent.pid())),
            way != "lock",
            "{verdict}"
        );
        let text = run(&mut stuck(parent.pid()));
        assert_eq!(
            text.matches(&format!("hung.py:{})", marked_line("hung.py", marker)))
                .count(),
            1,
            "{text}"
        );
    }
}
