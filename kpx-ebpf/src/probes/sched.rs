//! Hooks: `sched_switch`, and `sched_waking`, which unlike `sched_wakeup` runs in the waker.
//! Outputs: `PREEMPTED`, `BLOCKED`, `SWITCH_IN`, `WAKEUP`, `DISPLACED` and `BEHIND_TRACER`.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use bytemuck::Zeroable;
use kpx_common::events::{Blocked, Header, Named, Wakeup, holder, kind};

use super::lifecycle::unannounced;
use super::maps::{CpuState, file_subject, is_watched, may_be_watched, setting, this_cpu};
use super::memory::opaque;
use super::output::{header, now, pace, send, send_prefix};
use super::registers::{FUTEX, SYSCALL_ARGUMENTS};
use super::sample::{Occasion, fingerprint_stack};
use super::system_call;
use super::task::{Ids, Task, current_cpu};

/// The idle task counts as an outsider here, as telling it apart would cost every switch.
#[inline(always)]
fn holder_of(pid: u32) -> u16 {
    if pid == setting!(tracer_pid) {
        holder::TRACER
    } else if is_watched(pid) {
        holder::WATCHED
    } else {
        holder::OUTSIDER
    }
}

/// Every switch on the host runs this much, so it has no frame to set up and calls nothing.
#[raw_tracepoint(tracepoint = "sched_switch")]
fn on_switch(context: RawTracePointContext) {
    let (previous, next) = (Task(context.arg(1)), Task(context.arg(2)));
    let matters = |pid| pid == setting!(tracer_pid) || may_be_watched(pid);
    if matters(previous.pid()) || matters(next.pid()) {
        report_switch(previous, next, context.arg::<u64>(0) as u8 != 0);
    }
}

#[inline(never)]
fn report_switch(previous: Task, next: Task, involuntary: bool) -> Option<()> {
    let (leaving, arriving_pid) = (previous.ids(), next.pid());
    let (from, to) = (holder_of(leaving.pid), holder_of(arriving_pid));
    if from == holder::OUTSIDER && to == holder::OUTSIDER {
        return None;
    }
    let (cpu, time_ns) = (this_cpu()?, now());
    if from != holder::TRACER && to == holder::TRACER {
        cpu.tracer_since_ns = time_ns;
    } else if from == holder::TRACER && to != holder::TRACER {
        end_tracers_turn(cpu, (to == holder::WATCHED).then_some(next), time_ns);
    }
    if from == holder::WATCHED {
        if involuntary || previous.is_runnable() {
            let event = header(kind::PREEMPTED, leaving, 0, time_ns);
            send_with_holder(cpu, &event, next, to);
            if to == holder::TRACER {
                cpu.displaced = event;
            }
        } else {
            send_blocked(cpu, leaving, time_ns);
        }
    }
    if to == holder::WATCHED {
        let ids = Ids {
            pid: arriving_pid,
            tid: next.tid(),
        };
        let event = header(kind::SWITCH_IN, ids, current_cpu(), time_ns);
        send_with_holder(cpu, &event, previous, from);
    }
    Some(())
}

/// The tracer's time on a CPU counts once: against the thread from which it took the CPU or, if it
/// took it from none, against the one that has come to wait for it.
#[inline(always)]
fn end_tracers_turn(cpu: &mut CpuState, next: Option<Task>, time_ns: u64) {
    let event = match next {
        _ if cpu.displaced.time_ns != 0 => Header {
            kind: kind::DISPLACED,
            time_ns,
            ..cpu.displaced
        },
        Some(next) => header(kind::BEHIND_TRACER, next.ids(), 0, cpu.tracer_since_ns),
        None => return,
    };
    send(&event, event.pid);
    cpu.displaced.time_ns = 0;
}

#[inline(always)]
fn send_with_holder(cpu: &mut CpuState, event: &Header, task: Task, holder: u16) {
    let is_idle = holder == holder::OUTSIDER && task.is_idle();
    let mut named = Named {
        header: *event,
        name: [0; 16],
    };
    named.header.subject = match holder {
        _ if is_idle => holder::NOBODY,
        holder::OUTSIDER if unannounced(task.pid()).is_some() => holder::WATCHED,
        _ => holder,
    };
    if !is_idle {
        named.name = task.leader().name();
    }
    send_prefix(&named, size_of::<Named>() as u64, event.pid, pace(cpu, 1));
}

#[inline(always)]
fn send_blocked(cpu: &mut CpuState, ids: Ids, time_ns: u64) {
    let Some(registers) = Task::current_user_registers() else {
        return;
    };
    let mut event = Blocked {
        header: header(kind::BLOCKED, ids, 0, time_ns),
        call: Zeroable::zeroed(),
    };
    let file = opaque(system_call::describe(registers, &mut event.call));
    let place = file_subject(event.call.number);
    system_call::name_file(&mut event.call, file, place, &event.header);
    event.header.detail =
        fingerprint_stack(cpu, registers, &event.header, (0, Occasion::Scheduling));
    event.header.subject = Task::current().is_uninterruptible().into();
    send_prefix(&event, size_of::<Blocked>() as u64, ids.pid, pace(cpu, 1));
}

#[raw_tracepoint(tracepoint = "sched_waking")]
fn on_waking(context: RawTracePointContext) {
    let task = Task(context.arg(0));
    if may_be_watched(task.pid()) {
        report_waking(task);
    }
}

#[inline(never)]
fn report_waking(task: Task) -> Option<()> {
    let pid = task.pid();
    if holder_of(pid) != holder::WATCHED {
        return None;
    }
    let (cpu, waker, tid) = (this_cpu()?, Task::current().ids(), task.tid());
    let mut event = Wakeup {
        header: header(kind::WAKEUP, Ids { pid, tid }, 0, now()),
        futex: 0,
        waker: waker.tid.into(),
    };
    let registers = Task::current_user_registers()?;
    let mut bytes = size_of::<Header>();
    if waker.pid == pid && system_call::number(registers) == FUTEX {
        let of_waker = Header {
            tid: waker.tid,
            ..event.header
        };
        event.header.detail =
            fingerprint_stack(cpu, registers, &of_waker, (0, Occasion::Scheduling));
        event.futex = registers.get(SYSCALL_ARGUMENTS[0]);
        bytes = size_of::<Wakeup>();
    }
    send_prefix(&event, bytes as u64, pid, pace(cpu, 1));
    Some(())
}
