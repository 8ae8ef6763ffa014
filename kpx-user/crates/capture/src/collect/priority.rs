//! The scheduling of the tracer's own threads. Where the kernel refuses, the defaults serve.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;

use rustix::process::{getpriority_process, setpriority_process};

const NICE: i32 = -10;
/// The shortest slice that EEVDF allows. A shorter slice than the running task's wins the CPU.
const SLICE_NS: u64 = 100_000;

/// Lets the calling thread, and those that it starts, preempt a spinning rank as soon as they wake.
/// A window that closes a tick late would cost a third of the budget.
pub fn wake_promptly() {
    // Anyone may have the slice.
    schedule(libc::SCHED_OTHER, 0, SLICE_NS);
    schedule(libc::SCHED_OTHER, NICE, SLICE_NS);
}

/// Does `work` as a real-time thread, as are the threads that it starts. Only such a thread gets
/// a lock at once from readers that keep taking it.
pub fn urgently<T>(work: impl FnOnce() -> T) -> T {
    stay_urgent();
    let result = work();
    // Apart, since the kernel may allow this and refuse the next.
    wait_in_turn();
    wake_promptly();
    result
}

/// Makes the calling thread a real-time one, which runs whatever else wants its CPU.
pub fn stay_urgent() {
    schedule(libc::SCHED_FIFO, 0, 0);
}

/// For work that is in no hurry.
pub fn wait_in_turn() {
    schedule(libc::SCHED_OTHER, 0, 0);
}

/// A slice of 0 is the kernel's default.
fn schedule(policy: i32, nice: i32, slice_ns: u64) {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: policy as u32,
        sched_flags: 0,
        sched_nice: nice,
        sched_priority: (policy == libc::SCHED_FIFO).into(),
        sched_runtime: slice_ns,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads the structure, whose size it is told.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

/// Whether a thread that this one makes idle can be hurried later. That takes the right to lower a nice value.
pub fn may_end_idling() -> bool {
    getpriority_process(None).is_ok_and(|nice| {
        setpriority_process(None, nice - 1).is_ok() && setpriority_process(None, nice).is_ok()
    })
}

/// An idle thread gets next to no time on a CPU that a rank wants.
pub fn set_idle(thread: &JoinHandle<()>, idle: bool) {
    let policy = if idle {
        libc::SCHED_IDLE
    } else {
        libc::SCHED_OTHER
    };
    // SAFETY: the thread has not been joined, and zeroes are valid parameters for both policies.
    unsafe {
        libc::pthread_setschedparam(
            thread.as_pthread_t() as libc::pthread_t,
            policy,
            &std::mem::zeroed(),
        )
    };
}

/// For a thread of any process.
pub fn end_idling(tid: i32) {
    // SAFETY: zeroes are valid parameters for the policy, and the kernel only reads them.
    unsafe { libc::sched_setscheduler(tid, libc::SCHED_OTHER, &std::mem::zeroed()) };
}

pub fn cpu_time_ns(thread: &JoinHandle<()>) -> u64 {
    let mut clock = 0;
    // SAFETY: the thread has not been joined, and `clock` is a valid place for the result.
    let failed = unsafe {
        libc::pthread_getcpuclockid(thread.as_pthread_t() as libc::pthread_t, &raw mut clock)
    } != 0;
    if failed {
        0
    } else {
        super::event::clock_ns(nix::time::ClockId::from_raw(clock))
    }
}
