//! Hooks: `sched_switch` and `sched_wakeup`.
//! Outputs: `PREEMPTED`, `BLOCKED`, `SWITCH_IN`, `WAKEUP` and `DISPLACED`.

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::{btf_map, raw_tracepoint};
use aya_ebpf::programs::RawTracePointContext;
use kpx_common::events::{Blocked, Header, Named, kind};

use super::maps::{setting, watched};
use super::output::{header, now, send};
use super::registers::{SYSCALL, SYSCALL_ARGUMENTS};
use super::task::{Ids, Task};

/// The thread from which the tracer took this CPU, and when; a time of 0 for none.
#[btf_map]
static DISPLACED: PerCpuArray<Header, 1> = PerCpuArray::new();

#[raw_tracepoint(tracepoint = "sched_switch")]
fn on_switch(context: RawTracePointContext) {
    let involuntary = context.arg::<u64>(0) as u8 != 0;
    let (previous, next) = (Task(context.arg(1)), Task(context.arg(2)));
    let (leaving, arriving_pid) = (Ids::current(), next.pid());
    let tracer = setting!(tracer_pid);

    if leaving.pid == tracer {
        if arriving_pid != tracer {
            end_displacement();
        }
    } else if watched(leaving.pid).is_some() {
        if involuntary || previous.is_runnable() {
            let header = header(
                kind::PREEMPTED,
                leaving,
                (arriving_pid == tracer).into(),
                now(),
            );
            send(
                &Named {
                    header,
                    name: next.leader().name(),
                },
                leaving.pid,
            );
            if arriving_pid == tracer {
                DISPLACED.set(0, header, 0).ok();
            }
        } else {
            send_blocked(leaving);
        }
    }
    if arriving_pid != tracer && watched(arriving_pid).is_some() {
        let ids = Ids {
            pid: arriving_pid,
            tid: next.tid(),
        };
        send(&header(kind::SWITCH_IN, ids, 0, now()), ids.pid);
    }
}

/// The saved registers name the system call, which spares the host a syscall tracepoint.
#[inline(always)]
fn send_blocked(ids: Ids) {
    let registers = Task::current_user_registers();
    let event = Blocked {
        header: header(kind::BLOCKED, ids, 0, now()),
        syscall: (registers.get(SYSCALL) as i32).into(),
        arguments: [
            registers.get(SYSCALL_ARGUMENTS[0]),
            registers.get(SYSCALL_ARGUMENTS[1]),
        ],
    };
    send(&event, ids.pid);
}

#[inline(always)]
fn end_displacement() {
    // SAFETY: the value is this CPU's own, and interrupts are off during a switch.
    let Some(victim) = DISPLACED
        .get_ptr_mut(0)
        .map(|victim| unsafe { &mut *victim })
    else {
        return;
    };
    if victim.time_ns != 0 {
        send(
            &Header {
                kind: kind::DISPLACED,
                time_ns: now(),
                ..*victim
            },
            victim.pid,
        );
        victim.time_ns = 0;
    }
}

#[raw_tracepoint(tracepoint = "sched_wakeup")]
fn on_wakeup(context: RawTracePointContext) {
    let task = Task(context.arg(0));
    let pid = task.pid();
    if pid != setting!(tracer_pid) && watched(pid).is_some() {
        send(
            &header(
                kind::WAKEUP,
                Ids {
                    pid,
                    tid: task.tid(),
                },
                0,
                now(),
            ),
            pid,
        );
    }
}
