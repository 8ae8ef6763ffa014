//! Samples and context switches of the user's own threads. See perf_event_open(2).
//!
//! A thread passes its events on to those that it starts only if each is for one CPU. So a thread gets two
//! for every CPU, and all of a CPU's write to one ring, which is what an ordinary user may lock in memory.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use bytemuck::{Zeroable, bytes_of};
use kpx_common::events::{
    Blocked, Header, Named, RED_ZONE, Sample, SystemCall, decode, holder, kind,
};
use perf_event_open::config::{
    Clock, Cpu, Inherit, Opts, Proc, RegsMask, SampleOn, Size, WakeUpOn,
};
use perf_event_open::count::Counter;
use perf_event_open::event::sw::Software;
use perf_event_open::sample::Sampler;

use super::tasks::{TaskEvents, header, name_of};
use crate::probes::loader::online_cpus;

/// A sample always takes this much of the ring.
pub const STACK_BYTES: u32 = 16 << 10;
/// A system call's first argument, the frame pointer, the stack pointer and the instruction pointer.
const REGISTERS: u64 = 0b1111 << 5;
/// 2 to these powers of pages: what `perf_event_mlock_kb` allows for each CPU, and less for a second tracer.
const RING_ORDERS: [u8; 3] = [7, 6, 5];
const PAGE_BYTES: u32 = 4096;

mod record {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const SWITCH: u32 = 14;
    /// In the header's flags: of an exec, or of a switch away.
    pub const EXEC_OR_OUT: u16 = 1 << 13;
    pub const PREEMPTED: u16 = 1 << 14;
    /// And where the CPU was.
    pub const MODES: u16 = 7;
    pub const IN_KERNEL: u16 = 1;
    /// The thread, the time and the CPU, which begin a sample and end any other record.
    pub const ID_BYTES: usize = 24;
}

nix::ioctl_write_int_bad!(set_output, nix::request_code_none!(b'$', 5));

fn options(with_kernel: bool) -> Opts {
    let mut options = Opts {
        enable: true,
        record_id_all: true,
        timer: Some(Clock::Monotonic),
        ..Opts::default()
    };
    (options.exclude.kernel, options.exclude.hv) = (!with_kernel, true);
    let ids = &mut options.record_id_format;
    (ids.task, ids.time, ids.cpu) = (true, true, true);
    options
}

pub fn sampling(period_ns: u64, with_kernel: bool) -> Opts {
    let mut options = Opts {
        sample_on: SampleOn::Count(period_ns),
        ..options(with_kernel)
    };
    options.sample_format.user_regs = Some(RegsMask(REGISTERS));
    options.sample_format.user_stack = Some(Size(STACK_BYTES));
    options
}

fn on_own_thread(options: Opts) -> io::Result<Counter> {
    Counter::new(Software::CpuClock, (Proc::CURRENT, Cpu::ALL), options)
}

pub fn check_perf_events() -> io::Result<()> {
    on_own_thread(options(false)).map(drop)
}

/// Goes on until the result is dropped.
pub fn sample_own_thread(period_ns: u64) -> io::Result<impl Sized> {
    let counter = on_own_thread(sampling(period_ns, false))?;
    Ok((
        RING_ORDERS
            .iter()
            .find_map(|&order| counter.sampler(order).ok()),
        counter,
    ))
}

pub struct PerfEvents {
    /// Each with its CPU, and the event that owns it.
    rings: Vec<(u32, Counter, Sampler)>,
    timers: Vec<Counter>,
    switches: Vec<Counter>,
    shows_switches: bool,
    /// Up to `perf_event_paranoid` 1, a sample may fall in a system call.
    with_kernel: bool,
    /// `None` until the sampling starts.
    pub period_ns: Option<u64>,
    pub lost: u64,
    /// The records that have been copied from the rings.
    records: Vec<u8>,
}

impl PerfEvents {
    pub fn new() -> Result<Self> {
        let cpus = online_cpus()?;
        let ring = |cpu: u32, order: u8| {
            let mut options = options(false);
            options.wake_up.on = WakeUpOn::Bytes((PAGE_BYTES << order) / 2);
            let owner = Counter::new(Software::Dummy, (Proc::CURRENT, Cpu(cpu)), options)?;
            owner.sampler(order).map(|ring| (cpu, owner, ring))
        };
        let mut attempts = RING_ORDERS
            .iter()
            .map(|&order| cpus.iter().map(|&cpu| ring(cpu, order)).collect());
        let rings = attempts.find_map(io::Result::ok).context(
            "cannot lock the memory for the samples; end other tracers, or raise `ulimit -l`",
        )?;
        Ok(Self {
            rings,
            timers: Vec::new(),
            switches: Vec::new(),
            shows_switches: true,
            with_kernel: on_own_thread(options(true)).is_ok(),
            period_ns: None,
            lost: 0,
            records: Vec::new(),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(|it| it.1.file().as_fd())
    }

    pub fn follow(&mut self, tids: &[u32]) -> Result<()> {
        let mut timer = Opts {
            inherit: Some(Inherit::NewChild),
            ..sampling(self.period_ns.unwrap_or(0), self.with_kernel)
        };
        let wanted = &mut timer.extra_record;
        (wanted.task, wanted.comm, wanted.mmap.code) = (true, true, true);
        let mut switches = Opts {
            inherit: Some(Inherit::NewChild),
            enable: self.shows_switches,
            ..options(false)
        };
        switches.extra_record.ctx_switch = true;
        for (&tid, (cpu, owner, _)) in tids
            .iter()
            .flat_map(|tid| self.rings.iter().map(move |ring| (tid, ring)))
        {
            for (event, options, kept) in [
                (Software::CpuClock, &timer, &mut self.timers),
                (Software::Dummy, &switches, &mut self.switches),
            ] {
                let counter = match Counter::new(event, (Proc(tid), Cpu(*cpu)), options) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
                    Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                        anyhow::bail!(
                            "the job has too many threads for the limit on open files; launch it with kpx-trace, or use sudo"
                        )
                    }
                    other => other.with_context(|| {
                        format!(
                            "cannot sample thread {tid}, which may be of a setuid program; use sudo"
                        )
                    })?,
                };
                // SAFETY: the request takes a descriptor, and both are open.
                unsafe { set_output(counter.file().as_raw_fd(), owner.file().as_raw_fd()) }?;
                kept.push(counter);
            }
        }
        Ok(())
    }

    /// It reaches the events that were inherited too.
    pub fn show_switches(&mut self, are_wanted: bool) {
        if std::mem::replace(&mut self.shows_switches, are_wanted) != are_wanted {
            self.switches.iter().for_each(|it| {
                drop(if are_wanted {
                    it.enable()
                } else {
                    it.disable()
                })
            });
        }
    }

    /// A thread moves among the CPUs, so its records are put in order before they are understood.
    pub fn drain(&mut self, events: &mut TaskEvents) {
        let (now_ns, mut places) = ((events.monotonic_ns)(), Vec::new());
        self.records.clear();
        for mut records in self
            .rings
            .iter()
            .filter_map(|it| Some(it.2.iter()?.into_cow()))
        {
            while let Some(record) = records.lending_next() {
                let bytes = record.as_raw().as_bytes();
                if let Some(TimerSample { sample, stack, .. }) = TimerSample::read(bytes) {
                    events.put(&[bytes_of(&sample), &[0; RED_ZONE as usize], stack]);
                } else if let Some(ids) = bytes.last_chunk::<{ record::ID_BYTES }>() {
                    places.push((
                        decode::<u64>(&ids[8..]),
                        self.records.len()..self.records.len() + bytes.len(),
                    ));
                    self.records.extend_from_slice(bytes);
                }
            }
        }
        places.sort_by_key(|it| it.0);
        for (_, place) in places {
            self.lost += put_other(&self.records[place], events).unwrap_or(0);
        }
        events.whole_until_ns = now_ns;
    }
}

const NO_CALL: SystemCall = SystemCall {
    number: -1,
    mode: 0,
    inode: 0,
    arguments: [0; 3],
    file: 0,
};

fn header_from(kind: u16, ids: &[u8]) -> Header {
    let [pid, tid, _, _, cpu, _]: [u32; 6] = decode(ids);
    Header {
        detail: cpu,
        ..header(kind, (pid, tid), decode::<[u64; 2]>(ids)[1])
    }
}

pub struct TimerSample<'a> {
    /// Its `stack_bytes` count the red zone, which perf does not copy.
    pub sample: Sample,
    pub stack: &'a [u8],
    /// If the thread was in the kernel: what would be a system call's first argument.
    pub argument: Option<u64>,
}

impl<'a> TimerSample<'a> {
    /// `None` for any other record.
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        (decode::<u32>(bytes) == record::SAMPLE).then_some(())?;
        let (ids, rest) = bytes.get(8..)?.split_at_checked(record::ID_BYTES)?;
        let (words, rest) = rest.split_at_checked(6 * 8)?;
        let [
            _,
            argument,
            frame_pointer,
            stack_pointer,
            instruction_pointer,
            _,
        ]: [u64; 6] = decode(words);
        let stack = rest.get(..u64::from_ne_bytes(*rest.last_chunk()?) as usize)?;
        let sample = Sample {
            header: Header {
                subject: 1,
                ..header_from(kind::SAMPLE, ids)
            },
            instruction_pointer,
            stack_pointer,
            frame_pointer,
            call: NO_CALL,
            stack_bytes: (RED_ZONE as usize + stack.len()) as u32,
            weight: 1,
            ..Sample::zeroed()
        };
        let is_in_kernel = decode::<u16>(&bytes[4..]) & record::MODES == record::IN_KERNEL;
        Some(Self {
            sample,
            stack,
            argument: is_in_kernel.then_some(argument),
        })
    }
}

/// Returns how many records it says were lost.
fn put_other(bytes: &[u8], events: &mut TaskEvents) -> Option<u64> {
    let (body, ids) = bytes.get(8..)?.split_last_chunk::<{ record::ID_BYTES }>()?;
    let (flags, own) = (decode::<u16>(&bytes[4..]), header_from(0, ids));
    let (is_out, time_ns) = (flags & record::EXEC_OR_OUT != 0, own.time_ns);
    let switch = |kind| Named {
        header: Header {
            kind,
            subject: holder::UNKNOWN,
            ..own
        },
        name: [0; 16],
    };
    match (decode::<u32>(bytes), decode::<[u32; 4]>(body)) {
        (record::LOST, _) => return Some(decode::<[u64; 2]>(body)[1]),
        (record::SWITCH, _) if !is_out => events.put(&[bytes_of(&switch(kind::SWITCH_IN))]),
        (record::SWITCH, _) if flags & record::PREEMPTED != 0 => {
            events.put(&[bytes_of(&switch(kind::PREEMPTED))])
        }
        (record::SWITCH, _) => events.put(&[bytes_of(&Blocked {
            header: Header {
                kind: kind::BLOCKED,
                detail: 0,
                ..own
            },
            call: NO_CALL,
        })]),
        (record::FORK, [pid, parent, tid, parent_tid]) => {
            let name = events
                .processes
                .get(&parent)
                .and_then(|it| it.threads.get(&parent_tid).copied());
            events.start(
                Header {
                    detail: parent,
                    ..header(kind::THREAD_START, (pid, tid), time_ns)
                },
                name.unwrap_or_default(),
            );
        }
        (record::EXIT, [pid, _, tid, _]) => events.end((pid, tid), time_ns)?,
        (record::COMM, [pid, ..]) if is_out => events.exec(pid, name_of(body.get(8..)?), time_ns),
        (record::COMM, [pid, tid, ..]) => {
            events.rename((pid, tid), name_of(body.get(8..)?), time_ns)
        }
        (record::MMAP, [pid, tid, ..]) => events.load((pid, tid), time_ns),
        _ => {}
    }
    None
}
