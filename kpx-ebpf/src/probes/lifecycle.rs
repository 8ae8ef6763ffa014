//! Hooks: the fork, exec, exit and rename tracepoints.
//! Outputs: `THREAD_START`, `EXEC`, `THREAD_END`, `PROCESS_END`, `RENAMED` and `BRIEF_TASK`.
//!
//! Threads and processes that start faster than their pace allows go *unannounced*. One that is
//! sampled after `BRIEF_NS` is announced then. The others are only added to the sums of their
//! *owner*: their process, or its nearest ancestor that was announced.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::btf_maps::{Array, HashMap};
use aya_ebpf::helpers::bpf_probe_read_kernel_str_bytes;
use aya_ebpf::macros::{btf_map, raw_tracepoint};
use aya_ebpf::programs::RawTracePointContext;
use bytemuck::Zeroable;
use kpx_common::events::{BRIEF_NS, BriefSums, Ended, Header, Named, USAGE_COUNTERS, kind, start};
use kpx_common::pace::paced;
use kpx_common::settings::{HINTS, at_load};

use super::maps::{NEW_PROCESS, PROCESSES, WATCH_HINTS, is_in_pace, setting, watched};
use super::output::{Wake, count_loss, header, now, send, send_prefix};
use super::task::{Ids, Task, current_cpu};
use super::thread_state::ThreadState;

const SLOTS: u32 = 4096;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UnannouncedProcess {
    owner: u32,
    /// `start::EXECED`, or 0.
    execed: u32,
}

/// Unlike `PROCESSES` it is allocated once, and its values are small.
#[btf_map]
static UNANNOUNCED_PROCESSES: HashMap<u32, UnannouncedProcess, 8192> = HashMap::new();
/// The tid, at its hash. A thread that loses its slot ends with an event, which does no harm.
#[btf_map]
static UNANNOUNCED_THREADS: Array<u32, { SLOTS as usize }> = Array::new();
/// By owner and CPU.
#[btf_map]
static BRIEF_SUMS: HashMap<[u32; 2], BriefSums, 4096> = HashMap::new();

#[inline(always)]
pub fn unannounced(pid: u32) -> Option<&'static mut UnannouncedProcess> {
    // SAFETY: the map's values are never freed, and any bytes are valid in them.
    (UNANNOUNCED_PROCESSES.get_ptr_mut(pid)).map(|process| unsafe { &mut *process })
}

#[inline(always)]
fn slot_of(tid: u32) -> Option<&'static mut u32> {
    // SAFETY: as above.
    (UNANNOUNCED_THREADS.get_ptr_mut(tid % SLOTS)).map(|slot| unsafe { &mut *slot })
}

/// Watches a process with every gate shut, until the tracer has screened it.
#[inline(always)]
fn start_afresh(pid: u32) {
    WATCH_HINTS.set(pid % HINTS, 1, 0).ok();
    if let Some(settings) = NEW_PROCESS.get(0)
        && PROCESSES.insert(pid, settings, 0).is_err()
    {
        count_loss(pid);
    }
}

#[inline(always)]
fn send_start(task: Task, ids: Ids, parent: u32, how: u16, wake: Wake) {
    let event = Named {
        header: Header {
            subject: how,
            ..header(kind::THREAD_START, ids, parent, now())
        },
        name: task.name(),
    };
    send_prefix(&event, size_of::<Named>() as u64, ids.pid, wake);
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn on_fork(context: RawTracePointContext) -> Option<()> {
    let (parent, child) = (Task::current(), Task(context.arg(1)));
    let (parent_pid, ids) = (parent.pid(), child.ids());
    let is_thread = ids.pid == parent_pid;
    if watched(parent_pid).is_none() || parent_pid == setting!(tracer_pid) {
        let inherited = *unannounced(parent_pid).filter(|_| !is_thread)?;
        return UNANNOUNCED_PROCESSES.insert(ids.pid, inherited, 0).ok();
    }
    // Launch mode has to know what it follows with ptrace, and has its own limit on that.
    let may_announce = |kind| parent.is_ptraced() || is_in_pace(kind, child.started_ns(), 1);
    if is_thread {
        let slot = slot_of(ids.tid)?;
        if !may_announce(paced::THREADS) {
            *slot = ids.tid;
            return None;
        }
        if *slot == ids.tid {
            *slot = 0;
        }
    } else {
        let process = UnannouncedProcess {
            owner: parent_pid,
            execed: 0,
        };
        if !may_announce(paced::PROCESSES)
            && UNANNOUNCED_PROCESSES.insert(ids.pid, process, 0).is_ok()
        {
            return None;
        }
        start_afresh(ids.pid);
        if let Some(process) = watched(ids.pid) {
            process.code_pages = child.code_pages();
        }
    }
    send_start(child, ids, parent_pid, 0, Wake::IfFilling);
    Some(())
}

/// A process that has the loader's probe may have others, which have to go at once.
#[inline(always)]
fn wake_for(at_load: u16) -> Wake {
    match at_load {
        at_load::UNPROBED => Wake::IfFilling,
        _ => Wake::Now,
    }
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn on_exec(context: RawTracePointContext) -> Option<()> {
    let ids = Ids::current();
    let Some(process) = watched(ids.pid) else {
        unannounced(ids.pid)?.execed = start::EXECED.into();
        return None;
    };
    let wake = wake_for(process.at_load);
    start_afresh(ids.pid);
    ThreadState::forget(context.arg::<u64>(1) as u32);
    let event = header(kind::EXEC, ids, 0, now());
    send_prefix(&event, size_of::<Header>() as u64, ids.pid, wake);
    Some(())
}

#[inline(always)]
fn usage(task: Task) -> [u64; USAGE_COUNTERS] {
    // Each offset is read apart, for the verifier to know it.
    macro_rules! read {
        ($($place:literal)*) => {[$(match setting!(kernel.task_usage[$place]) {
            0 => 0,
            offset => task.field(offset),
        }),*]};
    }
    read!(0 1 2 3 4 5 6 7)
}

#[inline(always)]
fn add_to_sums(owner: u32, task: Task) -> Option<&'static mut BriefSums> {
    let key = [owner, current_cpu()];
    let sums = BRIEF_SUMS.get_ptr_mut(key).or_else(|| {
        (BRIEF_SUMS.insert(key, BriefSums::zeroed(), BPF_NOEXIST.into())).ok()?;
        BRIEF_SUMS.get_ptr_mut(key)
    })?;
    // SAFETY: the value is this CPU's own, is never freed, and any bytes are valid in it.
    let sums = unsafe { &mut *sums };
    for (total, more) in sums.usage.iter_mut().zip(usage(task)) {
        *total += more;
    }
    sums.tasks += 1;
    Some(sums)
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn on_exit(_context: RawTracePointContext) -> Option<()> {
    let task = Task::current();
    let ids = task.ids();
    // Even if its process is no longer watched, as its last thread may have overtaken this one.
    let had_state = ThreadState::forget(task.host_tid());
    let Some(process) = watched(ids.pid) else {
        let UnannouncedProcess { owner, execed } = *unannounced(ids.pid)?;
        let sums = add_to_sums(owner, task);
        if task.is_last_thread() {
            UNANNOUNCED_PROCESSES.remove(ids.pid).ok();
            let sums = sums?;
            sums.processes += 1;
            sums.execs += u64::from(execed != 0);
        }
        return None;
    };
    let (is_last, mut wake) = (task.is_last_thread(), Wake::IfFilling);
    // The tracer takes in a thread that has run into a probe.
    if !had_state
        && !is_last
        && *slot_of(ids.tid)? == ids.tid
        && now() < task.started_ns() + BRIEF_NS
        && add_to_sums(ids.pid, task).is_some()
    {
        return None;
    }
    let mut event = Ended {
        header: header(kind::THREAD_END, ids, task.wait_status(), now()),
        usage: usage(task),
        peak_pages: task.peak_pages(),
    };
    if is_last {
        (event.header.kind, wake) = (kind::PROCESS_END, wake_for(process.at_load));
        // Forgotten here and now, since the pid may be reused before the tracer hears of it.
        PROCESSES.remove(ids.pid).ok();
    }
    send_prefix(&event, size_of::<Ended>() as u64, ids.pid, wake);
    Some(())
}

#[raw_tracepoint(tracepoint = "task_rename")]
fn on_rename(context: RawTracePointContext) {
    let ids = Task(context.arg(0)).ids();
    if watched(ids.pid).is_some() && slot_of(ids.tid).is_none_or(|slot| *slot != ids.tid) {
        let mut event = Named {
            header: header(kind::RENAMED, ids, 0, now()),
            name: [0; 16],
        };
        // SAFETY: the helper checks the address, and writes within the slice.
        unsafe {
            bpf_probe_read_kernel_str_bytes(context.arg::<u64>(1) as *const u8, &mut event.name)
        }
        .ok();
        send(&event, ids.pid);
    }
}

/// Tells the tracer whose stack comes next, if the current thread is unannounced.
#[inline(never)]
pub fn introduce(event: &Header) -> Option<()> {
    let (task, Header { pid, tid, .. }) = (Task::current(), *event);
    let (ids, time_ns) = (Ids { pid, tid }, event.time_ns);
    let is_brief = |task: Task| time_ns < task.started_ns() + BRIEF_NS;
    let UnannouncedProcess { owner, execed } = if watched(pid).is_some() {
        let slot = slot_of(tid).filter(|slot| **slot == tid && tid != pid)?;
        if !is_brief(task) {
            *slot = 0;
            send_start(task, ids, pid, start::LATE, Wake::IfFilling);
            return None;
        }
        UnannouncedProcess {
            owner: pid,
            execed: 0,
        }
    } else {
        *unannounced(pid)?
    };
    let how = execed as u16;
    if owner != pid && !is_brief(task.leader()) {
        // Of two threads, one gets here.
        UNANNOUNCED_PROCESSES.remove(pid).ok()?;
        start_afresh(pid);
        let main = Ids { pid, tid: pid };
        send_start(
            task.leader(),
            main,
            owner,
            how | start::LATE,
            Wake::IfFilling,
        );
        return None;
    }
    if event.kind != kind::SAMPLE {
        return None;
    }
    // Its own code can be read only while it lives.
    let wakes = execed != 0 && is_in_pace(paced::WAKES, time_ns, 1);
    let event = Header {
        subject: how | if wakes { start::AWAITED } else { 0 },
        ..header(kind::BRIEF_TASK, ids, owner, time_ns)
    };
    let wake = if wakes { Wake::Now } else { Wake::Never };
    send_prefix(&event, size_of::<Header>() as u64, pid, wake);
    Some(())
}
