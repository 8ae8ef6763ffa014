//! Follows one thread over several looks, to tell a call that hangs from calls that return.
//!
//! Samples alone cannot: a healthy exchange may be in the same call at every look. So a hardware
//! breakpoint that counts once, and neither stops nor signals the thread, watches the return address.

use kpx_records::observation::State;
use perf_event_open::config::{Cpu, Opts, Proc, SampleOn};
use perf_event_open::count::Counter;
use perf_event_open::event::bp::{Breakpoint, Type};

use super::process::{MpiFrame, RankProcess};
use super::stacks::{RunState, ThreadStack};

/// The fewest looks that must find a thread in one call before it counts as blocked.
const FEWEST_LOOKS: usize = 3;

#[derive(Default)]
pub struct ProgressCheck {
    /// Every look that found it inside MPI.
    pub inside: Vec<(ThreadStack, MpiFrame)>,
    /// The latest other one.
    outside: Option<ThreadStack>,

    looks_outside: usize,
    has_moved: bool,
    return_breakpoint: Option<Counter>,
    /// Whether it was seen running, or in a sleep that can end by itself, in the program's code.
    is_active: bool,
}

impl ProgressCheck {
    pub fn note(&mut self, process: &RankProcess, tid: i32, stack: ThreadStack) {
        let is_programs = stack
            .frames
            .iter()
            .any(|&address| process.is_program(address));
        self.is_active |= is_programs && stack.run_state != RunState::Parked;
        let Some(mpi_frame) = process.mpi_frame(&stack) else {
            // A stack that is cut short may yet be inside the call.
            if stack.complete
                || stack
                    .frames
                    .first()
                    .is_some_and(|&leaf| process.is_program(leaf))
            {
                self.looks_outside += 1;
            }
            self.outside = Some(stack);
            return;
        };
        let callers = &stack.frames[mpi_frame.index + 1..];
        match self.inside.last() {
            Some((earlier, was)) => {
                let earlier = &earlier.frames[was.index + 1..];
                self.has_moved |= earlier
                    .iter()
                    .zip(callers)
                    .any(|(before, now)| before != now);
            }
            None => {
                self.return_breakpoint = callers
                    .first()
                    .and_then(|call| return_breakpoint(tid, call.wrapping_add(1)).ok())
            }
        }
        self.inside.push((stack, mpi_frame));
    }

    /// The latest stack outside MPI, even if it is cut short.
    pub fn outside(&self) -> Option<&ThreadStack> {
        self.outside.as_ref()
    }

    pub fn may_call_mpi(&self) -> bool {
        self.is_active || !self.inside.is_empty()
    }

    /// Whether the call has returned, as 0 or 1; `None` without a breakpoint.
    pub fn returns(&self) -> Option<u64> {
        Some(self.return_breakpoint.as_ref()?.stat().ok()?.count)
    }

    pub fn conclude(&self) -> (State, Option<&ThreadStack>, Option<MpiFrame>) {
        let returns = self.returns();
        let has_moved =
            self.has_moved || self.looks_outside > 0 || returns.is_some_and(|count| count > 0);
        match (self.inside.last(), &self.outside) {
            (Some((stack, mpi_frame)), _) if self.inside.len() >= self.looks_outside => {
                let state = match returns {
                    _ if has_moved => State::Progressing,
                    Some(_) if self.inside.len() >= FEWEST_LOOKS => State::Blocked,
                    _ => State::Waiting,
                };
                (state, Some(stack), Some(*mpi_frame))
            }
            (_, Some(stack)) if self.looks_outside > 0 => {
                let state = if stack.run_state == RunState::Running {
                    State::Running
                } else {
                    State::Asleep
                };
                (state, Some(stack), None)
            }
            _ => (State::Unknown, None, None),
        }
    }
}

fn return_breakpoint(tid: i32, address: u64) -> std::io::Result<Counter> {
    let options = Opts {
        sample_on: SampleOn::Count(1),
        ..Opts::default()
    };
    let counter = Counter::new(
        Breakpoint {
            ty: Type::X,
            addr: address,
        },
        (Proc(tid as u32), Cpu::ALL),
        options,
    )?;
    counter.sampler(0)?.enable_counter_with(1)?;
    Ok(counter)
}
