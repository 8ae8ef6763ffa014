//! Shows where the processes of a job without MPI stand, with like threads together.

use std::collections::BTreeMap;

use kpx_analysis::deadlock::DeadlockReport;
use kpx_records::library::Library;
use kpx_records::observation::{Obstacle, ObstacleKind, State, ThreadObservation};
use kpx_records::site::Site;
use kpx_records::wording::{self, list_text, plain};

use super::MOST_SHOWN;

const MOST_FRAMES: usize = 6;

pub fn named(pids: impl Iterator<Item = i32>) -> String {
    let mut pids = Vec::from_iter(pids.map(i32::cast_unsigned));
    pids.sort_unstable();
    // Its plural takes a letter more.
    list_text(
        if pids.len() > 1 {
            "processe"
        } else {
            "process"
        },
        &pids,
    )
}

/// `waits for the mutex first, which thread 7 holds`.
pub fn waits(obstacle: &Obstacle) -> String {
    let object = obstacle.object.as_deref().map(plain);
    let of = |noun: &str| {
        object
            .as_ref()
            .map_or_else(|| format!("a {noun}"), |it| format!("the {noun} {it}"))
    };
    let peers = (!obstacle.peers.is_empty()).then(|| named(obstacle.peers.iter().copied()));
    let other_end = peers
        .as_ref()
        .map(|it| format!(", which leads to {it}"))
        .unwrap_or_default();
    match (obstacle.kind, obstacle.holder) {
        (ObstacleKind::Lock, Some(holder)) => {
            format!("waits for {}, which thread {holder} holds", of("lock"))
        }
        (ObstacleKind::Lock, None) => format!("waits for {}", of("lock")),
        (ObstacleKind::Condition, _) => format!("waits on {}", of("condition variable")),
        (ObstacleKind::Thread, Some(tid)) => format!("waits for thread {tid} to end"),
        (ObstacleKind::Thread, None) => "waits for a thread to end".to_owned(),
        (ObstacleKind::Child, _) => {
            format!("waits for {} to end", peers.as_deref().unwrap_or("a child"))
        }
        (ObstacleKind::Pipe, _) => format!(
            "waits on {}{other_end}",
            object.as_deref().unwrap_or("a pipe")
        ),
        (ObstacleKind::Socket, _) => format!("waits on {}{other_end}", of("socket")),
        (ObstacleKind::File, _) => format!("waits on {}", of("file")),
        (ObstacleKind::Other, _) => format!("waits on {}", object.as_deref().unwrap_or("an event")),
        (ObstacleKind::Timer, _) => "sleeps".to_owned(),
    }
}

/// The innermost function of a library that tells something, the call into the libraries, and the program's own frames.
fn frames(stack: &[Site]) -> Vec<String> {
    let (below, above) = stack.split_at(
        stack
            .iter()
            .position(|it| !it.is_system())
            .unwrap_or(stack.len()),
    );
    let is_telling = |it: &&Site| it.is_named() && it.library() != Some(Library::Language);
    let entry = below.last().filter(|it| it.is_named() && !above.is_empty());
    let mut shown = Vec::from_iter(below.iter().find(is_telling).into_iter().chain(entry));
    shown.dedup();
    // Without its symbol, `_start` looks like the program's own.
    let own = above
        .iter()
        .take_while(|it| it.function.as_deref() != Some("__libc_start_main"));
    shown.extend(own.filter(|it| !it.is_system()).take(MOST_FRAMES));
    shown.into_iter().map(wording::site).collect()
}

/// Libraries keep idle threads, which tell nothing unless they serve a connection.
fn is_telling(thread: &ThreadObservation) -> bool {
    thread.stack.iter().any(|it| !it.is_system())
        || (thread.blocked_on.as_ref()).is_none_or(|it| !it.peers.is_empty())
}

pub fn lines(verdict: &DeadlockReport) -> Vec<String> {
    // Main threads first. Each has its process's number and pid.
    let mut groups = BTreeMap::<_, Vec<(u32, i32, &ThreadObservation)>>::new();
    let mut lines = Vec::new();
    for seen in verdict.ranks.iter().map(|it| &it.seen) {
        match seen.state {
            State::Stopped => lines.push(format!("process {} is stopped", seen.pid)),
            _ if seen.threads.is_empty() => lines.push(format!(
                "process {} was not seen: it has ended, or its stack cannot be read",
                seen.pid
            )),
            _ => {}
        }
        for thread in seen
            .threads
            .iter()
            .filter(|it| it.tid == seen.pid || is_telling(it))
        {
            let key = (thread.tid != seen.pid, &thread.name, frames(&thread.stack));
            groups
                .entry(key)
                .or_default()
                .push((seen.rank, seen.pid, thread));
        }
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|((is_helper, ..), members)| (*is_helper, members[0].0, members[0].2.tid));
    for ((is_helper, name, frames), members) in groups {
        let mut pids = Vec::from_iter(members.iter().map(|it| it.1));
        pids.dedup();
        let mut tids = Vec::from_iter(members.iter().map(|it| it.2.tid.cast_unsigned()));
        tids.sort_unstable();
        let threads = is_helper.then(|| format!("{} of ", list_text("thread", &tids)));
        lines.push(format!(
            "{}{} ({}):",
            threads.unwrap_or_default(),
            named(pids.into_iter()),
            plain(name)
        ));
        let doing = |thread: &ThreadObservation| {
            thread
                .blocked_on
                .as_ref()
                .map_or_else(|| "runs".to_owned(), waits)
        };
        if members.iter().all(|it| doing(it.2) == doing(members[0].2)) {
            lines.push(format!(
                "    {}{}",
                if members.len() > 1 { "each " } else { "" },
                doing(members[0].2)
            ));
        } else {
            lines.extend(
                (members.iter().take(MOST_SHOWN))
                    .map(|it| format!("    {} {}", it.2.tid, doing(it.2))),
            );
            lines.extend(
                (members.len() > MOST_SHOWN)
                    .then(|| "    and so on; --format json lists every thread".to_owned()),
            );
        }
        let words = std::iter::once("  in").chain(std::iter::repeat("from"));
        lines.extend(
            words
                .zip(frames)
                .map(|(word, frame)| format!("    {word} {frame}")),
        );
    }
    lines
}
