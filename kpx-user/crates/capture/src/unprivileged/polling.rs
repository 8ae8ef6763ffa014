//! Finds the starts, execs, library loads and ends of the watched tasks by looking at /proc.

use kpx_common::events::{Header, kind, start};
use procfs::process::{Process, Task};

use super::tasks::{Name, TaskEvents, header, name_of};

fn threads_of(pid: u32) -> Vec<(Task, Name)> {
    let tasks = Process::new(pid as i32).and_then(|it| it.tasks());
    let named = |task: Task| {
        let stat = task
            .stat()
            .ok()
            .filter(|it| !matches!(it.state, 'Z' | 'X'))?;
        Some((task, name_of(stat.comm.as_bytes())))
    };
    tasks
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(named)
        .collect()
}

fn code_of(pid: u32) -> Option<(std::path::PathBuf, u64)> {
    let process = Process::new(pid as i32).ok()?;
    Some((process.exe().ok()?, process.status().ok()?.vmlib?))
}

/// For a process whose threads the collector reads itself.
pub fn adopt(pid: u32, events: &mut TaskEvents) {
    let known = events.processes.entry(pid).or_default();
    known.code = code_of(pid);
    for (task, name) in threads_of(pid) {
        if known.threads.insert(task.tid as u32, name).is_none() {
            events.unfollowed.insert(task.tid as u32);
        }
    }
}

pub fn poll(events: &mut TaskEvents) {
    let now_ns = (events.monotonic_ns)();
    let mut pending = Vec::from_iter(events.processes.keys().map(|&pid| (pid, 0)));
    while let Some((pid, parent)) = pending.pop() {
        let (threads, code) = (threads_of(pid), code_of(pid));
        let before = events.processes.get(&pid).and_then(|it| it.code.clone());
        match (before.zip(code.as_ref()), threads.first()) {
            (Some((before, now)), Some(&(_, name))) if before.0 != now.0 => {
                events.exec(pid, name, now_ns)
            }
            (Some((before, now)), _) if before.1 != now.1 => events.load((pid, pid), now_ns),
            _ => {}
        }
        for (task, name) in &threads {
            let ids = (pid, task.tid as u32);
            if events
                .processes
                .get(&pid)
                .is_none_or(|it| !it.threads.contains_key(&ids.1))
            {
                events.unfollowed.insert(ids.1);
                events.start(
                    Header {
                        subject: start::LATE | start::EXECED,
                        detail: parent,
                        ..header(kind::THREAD_START, ids, now_ns)
                    },
                    *name,
                );
            }
            events.rename(ids, *name, now_ns);
            let children = task.children().into_iter().flatten();
            pending.extend(
                children
                    .filter(|it| !events.processes.contains_key(it))
                    .map(|child| (child, pid)),
            );
        }
        let Some(known) = events.processes.get_mut(&pid) else {
            continue;
        };
        known.code = code;
        let has_ended = |tid: &u32| threads.iter().all(|it| it.0.tid as u32 != *tid);
        for tid in Vec::from_iter(known.threads.keys().copied().filter(has_ended)) {
            events.end((pid, tid), now_ns);
        }
    }
    events.whole_until_ns = events.whole_until_ns.max(now_ns);
}
