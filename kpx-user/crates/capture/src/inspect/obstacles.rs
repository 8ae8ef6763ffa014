//! Says what a sleeping thread waits for, from its system call.

use kpx_binary::symbols::names;
use kpx_common::events::SystemCall;
use kpx_records::Cause;
use kpx_records::observation::{Obstacle, ObstacleKind};
use kpx_records::site::GIL;
use procfs::process::{Process, Task};

use super::descriptors::Holders;
use super::process::RankProcess;
use super::stacks::{RunState, ThreadStack};
use crate::collect::blocking;
use crate::collect::futexes::Futexes;
use crate::job::{file_calls, system_call};

/// Where glibc's mutex has the thread that holds it.
const MUTEX_OWNER: u64 = 8;
const MOST_POLLED: usize = 256;
const MOST_NAMED: usize = 3;
const FUTEX_PRIVATE: u64 = 128;

/// It grows whenever a thread has slept anew.
pub fn switches(task: &Task) -> Option<u64> {
    task.status().ok()?.voluntary_ctxt_switches
}

/// `has_woken` says that it has not slept through all the looks. `None` if it runs.
pub fn obstacle(
    process: &RankProcess,
    (task, stack, has_woken): (&Task, &ThreadStack, bool),
    holders: &Holders,
) -> Option<Obstacle> {
    let call = system_call::current(task).filter(|_| stack.run_state != RunState::Running)?;
    let mut found = match blocking::cause_of(&call) {
        Cause::Futex => futex(process, &call, stack),
        Cause::Sleep if [libc::SYS_wait4, libc::SYS_waitid].contains(&call.number.into()) => {
            let children =
                Vec::from_iter(task.children().into_iter().flatten().map(|it| it as i32));
            Obstacle {
                is_firm: !children.is_empty(),
                peers: children,
                ..unnamed(ObstacleKind::Child)
            }
        }
        Cause::Sleep if call.number < 0 => unnamed(ObstacleKind::Other),
        Cause::Sleep => unnamed(ObstacleKind::Timer),
        _ => descriptors(process, &call, holders),
    };
    found.is_firm &= !has_woken;
    Some(found)
}

fn unnamed(kind: ObstacleKind) -> Obstacle {
    Obstacle {
        kind,
        object: None,
        holder: None,
        peers: Vec::new(),
        is_firm: false,
    }
}

fn futex(process: &RankProcess, call: &SystemCall, stack: &ThreadStack) -> Obstacle {
    let [address, operation, expected] = call.arguments;
    let cause = Futexes::default().cause(&process.space, &stack.frames, call);
    let (kind, holder) = match cause {
        Cause::Mutex => (
            ObstacleKind::Lock,
            process.word(address.wrapping_add(MUTEX_OWNER)),
        ),
        Cause::Join => (ObstacleKind::Thread, Some(expected)),
        Cause::Condition | Cause::Barrier => (ObstacleKind::Condition, None),
        _ => (ObstacleKind::Lock, None),
    };
    let is_thread =
        |tid: &i32| std::path::Path::new(&format!("/proc/{}/task/{tid}", process.pid)).exists();
    let holder = holder.map(|it| it as i32).filter(is_thread);
    let variable = (process.space.loaded().iter())
        .find(|it| it.object.image.spans(address.wrapping_sub(it.bias)))
        .and_then(|it| it.object.image.symbol_around(address.wrapping_sub(it.bias)));
    let is_gil = process
        .python
        .as_ref()
        .is_some_and(|it| it.gil_at(address).is_some());
    Obstacle {
        object: match variable {
            _ if is_gil => Some(GIL.to_owned()),
            _ if kind == ObstacleKind::Thread => None,
            Some(name) => Some(names::display(name)),
            None => Some(format!("{address:#x}")),
        },
        holder,
        // Any process may share a futex that is not private.
        is_firm: stack.run_state == RunState::Parked
            && (holder.is_some() || operation & FUTEX_PRIVATE != 0),
        ..unnamed(if is_gil { ObstacleKind::Lock } else { kind })
    }
}

/// Those that a call waits on.
fn watched(process: &RankProcess, call: &SystemCall) -> Vec<i32> {
    let [first, second, _] = call.arguments;
    let in_epoll = || {
        let info = std::fs::read_to_string(format!("/proc/{}/fdinfo/{first}", process.pid)).ok()?;
        let targets = info.lines().filter_map(|it| {
            it.strip_prefix("tfd:")?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        });
        Some(Vec::from_iter(targets.take(MOST_POLLED))).filter(|it| !it.is_empty())
    };
    let word = |start: u64, place: u64| process.word(start.wrapping_add(8 * place));
    let places = |count: u64| 0..u64::from(count as u32).min(MOST_POLLED as u64);
    let polled = || Vec::from_iter(places(second).filter_map(|it| Some(word(first, it)? as i32)));
    let selected = || {
        let is_set = |bit: &u64| word(second, bit / 64).is_some_and(|it| it >> (bit % 64) & 1 != 0);
        Vec::from_iter(places(first).filter(is_set).map(|it| it as i32))
    };
    match i64::from(call.number) {
        libc::SYS_ppoll => polled(),
        libc::SYS_pselect6 => selected(),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => polled(),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => selected(),
        _ => in_epoll().unwrap_or_else(|| vec![first as i32]),
    }
}

fn descriptors(process: &RankProcess, call: &SystemCall, holders: &Holders) -> Obstacle {
    let Ok(files) = Process::new(process.pid) else {
        return unnamed(ObstacleKind::Other);
    };
    let mut all = Vec::from_iter(
        watched(process, call)
            .into_iter()
            .filter_map(|it| holders.describe(&files, it)),
    );
    // A loop that waits for events also listens, and has a pipe to wake itself.
    if all.iter().any(|it| !it.peers.is_empty()) {
        all.retain(|it| !it.peers.is_empty() || it.name.contains('→'));
    }
    let Some(kind) = all
        .iter()
        .map(|it| it.kind)
        .max_by_key(|it| *it == ObstacleKind::Socket)
    else {
        let is_on_file = blocking::cause_of(call) == Cause::File;
        return unnamed(if is_on_file {
            ObstacleKind::File
        } else {
            ObstacleKind::Other
        });
    };
    all.retain(|it| it.kind == kind);
    let mut peers = Vec::from_iter(all.iter().flat_map(|it| &it.peers).copied());
    peers.sort_unstable();
    peers.dedup();
    let more = all
        .len()
        .checked_sub(MOST_NAMED)
        .filter(|&it| it > 0)
        .map(|it| format!("{it} more"));
    let names = all
        .into_iter()
        .take(MOST_NAMED)
        .map(|it| it.name)
        .chain(more);
    Obstacle {
        object: Some(Vec::from_iter(names).join(", ")),
        // A poll or a socket may have a time limit.
        is_firm: kind == ObstacleKind::Pipe
            && !peers.is_empty()
            && file_calls::of(call.number).is_some(),
        peers,
        ..unnamed(kind)
    }
}
