//! Gives a context switch the cause that perf events leave out. Whenever the tracer is awake, it looks at the
//! threads that have blocked, and what it sees of one stands for its waits until the next look.

use std::hash::BuildHasher;

use bytemuck::{Zeroable, bytes_of};
use kpx_binary::address_space::read_memory;
use kpx_common::events::{
    Blocked, Header, RED_ZONE, SAMPLE_STACK_BYTES, Sample, SystemCall, decode, kind,
};
use procfs::process::{Process, Syscall};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::tasks::TaskEvents;
use crate::job::system_call;

/// The time from one look to the next, on average and at the least. Each costs about ten microseconds.
const LOOK_PERIOD_NS: u64 = 20_000_000;
const MOST_LOOKS_AT_ONCE: u64 = 64;

#[derive(Default)]
pub struct WaitSampler {
    /// By tid: the fingerprint of its stack, and its system call.
    seen: FxHashMap<u32, (u32, SystemCall)>,
    paid_ns: u64,
}

impl WaitSampler {
    pub fn look_at_blocked(&mut self, events: &mut TaskEvents) {
        let mut latest = FxHashMap::<u32, (Header, u64)>::default();
        for event in events
            .waiting()
            .filter(|it| matches!(it.kind, kind::BLOCKED | kind::SWITCH_IN))
        {
            latest.entry(event.tid).or_insert((event, event.time_ns)).0 = event;
        }
        let now_ns = events.whole_until_ns;
        self.paid_ns = self
            .paid_ns
            .max(now_ns.saturating_sub(MOST_LOOKS_AT_ONCE * LOOK_PERIOD_NS));
        for (event, first_ns) in latest.into_values().filter(|it| it.0.kind == kind::BLOCKED) {
            if self.paid_ns < now_ns {
                self.paid_ns += LOOK_PERIOD_NS;
                self.look(
                    Header {
                        time_ns: first_ns - 1,
                        ..event
                    },
                    events,
                );
            }
        }
    }

    fn look(&mut self, event: Header, events: &mut TaskEvents) -> Option<()> {
        let task = Process::new(event.pid as i32)
            .ok()?
            .task_from_tid(event.tid as i32)
            .ok()?;
        let state = task.syscall().ok()?;
        let Syscall::Blocked {
            stack_pointer,
            program_counter,
            ..
        } = state
        else {
            return None;
        };
        let (fingerprint, call) = (
            FxBuildHasher.hash_one((event.tid, stack_pointer, program_counter)) as u32,
            system_call::describe(&task, Some(state))?,
        );
        if self
            .seen
            .insert(event.tid, (fingerprint, call))
            .is_none_or(|it| it.0 != fingerprint)
        {
            let mut stack = vec![0; SAMPLE_STACK_BYTES];
            let length = read_memory(
                event.pid as i32,
                stack_pointer.wrapping_sub(RED_ZONE),
                &mut stack,
            );
            let sample = Sample {
                header: Header {
                    kind: kind::WAIT_STACK,
                    detail: fingerprint,
                    ..event
                },
                instruction_pointer: program_counter,
                stack_pointer,
                call,
                stack_bytes: length as u32,
                ..Sample::zeroed()
            };
            events.put(&[bytes_of(&sample), &stack[..length]]);
        }
        Some(())
    }

    /// For each event, as it is taken.
    pub fn complete(&mut self, event: &mut [u8]) {
        let header: Header = decode(event);
        match (header.kind, self.seen.get(&header.tid)) {
            (kind::BLOCKED, Some(&(detail, call))) => event.copy_from_slice(bytes_of(&Blocked {
                header: Header { detail, ..header },
                call,
            })),
            (kind::THREAD_END | kind::PROCESS_END | kind::EXEC, _) => {
                _ = self.seen.remove(&header.tid)
            }
            _ => {}
        }
    }
}
