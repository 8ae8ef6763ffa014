//! Takes threads' stacks without stopping them: a sleeper's from `/proc`, a runner's by one sample.

use std::time::{Duration, Instant};

use crate::job::privileges;
use anyhow::{Context, Result};
use kpx_binary::address_space::{AddressSpace, read_memory};
use kpx_binary::unwind::{FrameRegisters, RED_ZONE, StackSnapshot, Unwinder};
use perf_event_open::config::{Cpu, Opts, Proc, RegsMask, SampleOn, Size};
use perf_event_open::count::Counter;
use perf_event_open::event::sw::Software;
use perf_event_open::sample::Sampler;
use perf_event_open::sample::record::Record;

/// The registers to sample, which come in this order.
#[cfg(target_arch = "x86_64")]
mod sampled {
    /// rbx, rbp, rsp, rip and r12 to r15.
    pub const MASK: u64 = 1 << 1 | 0b111 << 6 | 0b1111 << 20;
    pub const BP_SP_IP: [usize; 3] = [1, 2, 3];
    pub const CALLEE_SAVED: &[usize] = &[0, 1, 4, 5, 6, 7];
}

#[cfg(target_arch = "aarch64")]
mod sampled {
    /// x29, sp and pc.
    pub const MASK: u64 = 1 << 29 | 0b11 << 31;
    pub const BP_SP_IP: [usize; 3] = [0, 1, 2];
    pub const CALLEE_SAVED: &[usize] = &[];
}

const SAMPLED_STACK_BYTES: u32 = 30 << 10;
/// The ring has 2 to this power pages.
const RING_ORDER: u8 = 4;
const STACK_BYTES: usize = 256 << 10;
const SAMPLE_AFTER: Duration = Duration::from_micros(200);
/// How long a runnable thread may take to get a CPU.
const PATIENCE: Duration = Duration::from_secs(1);
/// Each needs a file descriptor.
const THREADS_AT_ONCE: usize = 256;

#[derive(Clone, Copy)]
pub struct InspectedThread<'a> {
    pub pid: i32,
    pub tid: i32,
    pub space: &'a AddressSpace,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunState {
    Running,
    /// On a futex with no timeout, so only another thread can wake it.
    Parked,
    Asleep,
}

pub struct ThreadStack {
    pub run_state: RunState,
    /// The leaf's address, then each caller's return address less 1.
    pub frames: Vec<u64>,
    /// Whether the frames reach the thread's start.
    pub complete: bool,
    pub registers: FrameRegisters,
    /// From the stack pointer up.
    pub bytes: Vec<u8>,
}

impl ThreadStack {
    pub fn word(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.registers.sp)?).ok()?;
        Some(u64::from_le_bytes(
            *self.bytes.get(offset..)?.first_chunk()?,
        ))
    }
}

/// Hands `take` the index and stack of each thread that shows one in time.
pub fn take_all(
    threads: &[InspectedThread],
    unwinder: &mut Unwinder,
    mut take: impl FnMut(usize, ThreadStack),
) -> Result<()> {
    for first in (0..threads.len()).step_by(THREADS_AT_ONCE) {
        let mut pending = Vec::new();
        for (index, thread) in threads.iter().enumerate().skip(first).take(THREADS_AT_ONCE) {
            match of_sleeper(thread, unwinder) {
                Some(stack) => take(index, stack),
                None => pending.extend(ask_for_sample(thread.tid)?.map(|sampler| (index, sampler))),
            }
        }
        let deadline = Instant::now() + PATIENCE;
        while !pending.is_empty() && Instant::now() < deadline {
            std::thread::sleep(5 * SAMPLE_AFTER);
            pending.retain(|(index, sampler)| {
                let thread = &threads[*index];
                let stack =
                    of_sample(thread, sampler, unwinder).or_else(|| of_sleeper(thread, unwinder));
                stack.map(|stack| take(*index, stack)).is_none()
            });
        }
    }
    Ok(())
}

/// `None` if the thread has ended.
fn ask_for_sample(tid: i32) -> Result<Option<Sampler>> {
    let mut options = Opts {
        sample_on: SampleOn::Count(SAMPLE_AFTER.as_nanos() as u64),
        ..Opts::default()
    };
    // Without root no sample may fall in the kernel.
    options.exclude.kernel = !privileges::are_met(&privileges::TRACING);
    options.sample_format.user_regs = Some(RegsMask(sampled::MASK));
    options.sample_format.user_stack = Some(Size(SAMPLED_STACK_BYTES));
    let sampler = Counter::new(Software::CpuClock, (Proc(tid as u32), Cpu::ALL), options)
        .and_then(|counter| counter.sampler(RING_ORDER))
        .and_then(|sampler| sampler.enable_counter_with(1).map(|()| sampler));
    match sampler {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        sampler => sampler.map(Some).with_context(|| {
            format!(
                "cannot sample thread {tid}; use sudo, or have kernel.perf_event_paranoid set to 2"
            )
        }),
    }
}

fn of_sample(
    thread: &InspectedThread,
    sampler: &Sampler,
    unwinder: &mut Unwinder,
) -> Option<ThreadStack> {
    let sample = sampler.iter()?.find_map(|(_, record)| match record {
        Record::Sample(sample) => Some(sample),
        _ => None,
    })?;
    let (values, _) = sample.user_regs?;
    let [bp, sp, ip] = sampled::BP_SP_IP.map(|index| values.get(index).copied());
    let (bp, sp, ip) = (bp?, sp?, ip?);
    let saved =
        std::array::from_fn(|index| values.get(*sampled::CALLEE_SAVED.get(index)?).copied());
    // A sample lacks the red zone. The frames beyond its end change far more slowly than the leaf.
    let mut bytes = [vec![0; RED_ZONE], sample.user_stack?].concat();
    extend(&mut bytes, thread.tid, sp.checked_sub(RED_ZONE as u64)?);
    let mut frames = Vec::new();
    let snapshot = StackSnapshot {
        ip,
        sp,
        bp,
        stack: &bytes,
        hijacked: None,
    };
    let complete = unwinder.unwind(thread.space, &snapshot, &mut frames);
    bytes.drain(..RED_ZONE);
    Some(ThreadStack {
        run_state: RunState::Running,
        frames,
        complete,
        registers: FrameRegisters { sp, saved },
        bytes,
    })
}

fn of_sleeper(thread: &InspectedThread, unwinder: &mut Unwinder) -> Option<ThreadStack> {
    let &InspectedThread { pid, tid, space } = thread;
    let state = || std::fs::read_to_string(format!("/proc/{pid}/task/{tid}/syscall")).ok();
    let before = state()?;
    let words: Vec<_> = before.split_whitespace().collect();
    let [number, arguments @ .., sp, _ip] = words.as_slice() else {
        return None;
    };
    let sp = u64::from_str_radix(sp.strip_prefix("0x")?, 16).ok()?;
    let mut bytes = Vec::new();
    extend(&mut bytes, tid, sp);
    let mut frames = Vec::new();
    let complete = unwinder.unwind_sleeper(space, pid, tid, &mut frames)?;
    let is_parked = number.parse() == Ok(libc::SYS_futex) && arguments.get(3) == Some(&"0x0");
    (state()? == before).then_some(ThreadStack {
        run_state: if is_parked {
            RunState::Parked
        } else {
            RunState::Asleep
        },
        frames,
        complete,
        registers: FrameRegisters {
            sp,
            saved: [None; 6],
        },
        bytes,
    })
}

/// Continues a copy of the stack that starts at `start` with what is there now.
fn extend(bytes: &mut Vec<u8>, tid: i32, start: u64) {
    let copied = bytes.len();
    bytes.resize(STACK_BYTES, 0);
    let more = read_memory(tid, start.wrapping_add(copied as u64), &mut bytes[copied..]);
    bytes.truncate(copied + more);
    bytes.shrink_to_fit();
}
