//! One process as /proc shows it at each tick: its threads, its execs, its end, and the work of
//! the threads and children that came and went in between.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use kpx_common::events::RED_ZONE;
use procfs::process::{Process, Stat, StatFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::pace::Pace;
use super::thread::SampledThread;
use crate::collect::event::monotonic_ns;
use crate::collect::process::WatchedProcess;
use crate::collect::scanner::LibraryScanner;
use crate::collect::stack_walker::StackWalker;
use crate::collect::writer::RecordWriter;
use crate::job::discovery::{self, age_ns, nanoseconds};
use crate::job::system_call;
use crate::runtimes::library::Role;
use crate::runtimes::runtime::Runtime;
use crate::unprivileged::TimerSample;

/// /proc counts in hundredths of a second, and for each of four sums.
const LEAST_UNSEEN_NS: u64 = 50_000_000;
/// After the first few, a process whose size keeps changing has its code read at one tick in so many.
const TICKS_PER_SCAN: u32 = 32;

/// What the sampler's processes share.
pub struct Tools {
    pub scanner: LibraryScanner,
    pub out: RecordWriter,
    pub pace: Pace,
    pub walker: StackWalker,
    /// A sample's stack, after the red zone.
    pub stack: Vec<u8>,
}

pub struct SampledProcess {
    proc: Process,
    /// Readable once it has ended, and when that was seen.
    pub end: Option<OwnedFd>,
    pub ended_ns: Option<u64>,
    /// As of the last tick.
    stat: Stat,
    pub threads: BTreeMap<u32, SampledThread>,
    /// The part of its own CPU time and its reaped children's that is recorded, or came before.
    pub explained_ns: u64,
    has_unseen_work: bool,
    ticks: u32,
    scanned_bytes: u64,
    /// Of its main thread's latest sample.
    last_call: u32,
    /// A sample has shown its main thread in the program's own code, or in another MPI call than before.
    pub has_moved: bool,
    /// A child of it has ended in the last span.
    pub has_reaped: bool,
}

/// A process takes a while to give back its memory.
fn is_exiting(stat: &Stat) -> bool {
    stat.flags & StatFlags::PF_EXITING.bits() != 0 || stat.signal & 1 << (libc::SIGKILL - 1) != 0
}

/// Whether it belongs to a step, and is not the job's script or something that this has started itself.
pub fn is_task(process: &WatchedProcess) -> bool {
    process.is_in_rank() || process.record.launcher_rank.is_some()
}

fn cpu_ns(stat: &Stat) -> u64 {
    nanoseconds((stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime))
}

impl SampledProcess {
    /// `None` unless it is this user's.
    pub fn open(pid: u32, uid: u32) -> Option<Self> {
        let proc = Process::new(pid as i32).ok()?;
        let stat = proc.stat().ok().filter(discovery::is_running)?;
        (discovery::owner(pid) == Some(uid)).then(|| Self {
            proc,
            end: Pid::from_raw(pid as i32).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok()),
            ended_ns: None,
            explained_ns: 0,
            scanned_bytes: stat.vsize,
            stat,
            threads: BTreeMap::new(),
            has_unseen_work: false,
            ticks: 0,
            last_call: 0,
            has_moved: false,
            has_reaped: false,
        })
    }

    pub fn parent(&self) -> u32 {
        self.stat.ppid as u32
    }

    pub fn born_ticks(&self) -> u64 {
        self.stat.starttime
    }

    /// Its time counts from its birth, if that was after `earliest_ns`, and otherwise from now.
    pub fn begin(&mut self, process: &mut WatchedProcess, earliest_ns: u64, tools: &mut Tools) {
        let now_ns = monotonic_ns();
        let born_ns = now_ns.saturating_sub(age_ns(&self.stat));
        let from_ns = if born_ns >= earliest_ns {
            born_ns
        } else {
            now_ns
        };
        process.begin(from_ns);
        self.find_threads(process, from_ns, tools);
        if born_ns < earliest_ns {
            // Read before the threads' totals, it would leave work that none of them explains.
            self.explained_ns = cpu_ns(self.proc.stat().as_ref().unwrap_or(&self.stat));
        }
        self.fit_timers(process, &tools.pace);
        self.look(process, |_| true, tools);
    }

    /// Those that were born after `from_ns`, where the open interval begins, count from their birth.
    fn find_threads(&mut self, process: &mut WatchedProcess, from_ns: u64, tools: &mut Tools) {
        let (pid, now_ns) = (process.record.pid, monotonic_ns());
        let tasks = self.proc.tasks().into_iter().flatten().flatten();
        let new = Vec::from_iter(tasks.filter(|it| !self.threads.contains_key(&(it.tid as u32))));
        for stat in new
            .iter()
            .filter_map(|it| it.stat().ok())
            .filter(|it| !is_exiting(it))
        {
            let (tid, age_ns) = (stat.pid as u32, age_ns(&stat));
            let born_ns = now_ns.saturating_sub(age_ns);
            // /proc rounds a birth down.
            let from_birth = born_ns + nanoseconds(1) >= from_ns;
            if let Some(thread) = SampledThread::new(pid, tid, age_ns, from_birth) {
                self.threads.insert(tid, thread);
                process.add_running_thread(tid, stat.comm, born_ns.max(from_ns), &mut tools.out);
            }
        }
    }

    pub fn fit_timers(&mut self, process: &WatchedProcess, pace: &Pace) {
        for (&tid, thread) in &mut self.threads {
            thread.fit_timer(tid == process.record.pid && is_task(process), pace);
        }
    }

    pub fn take_samples(&mut self, process: &mut WatchedProcess, tools: &mut Tools) {
        for (&tid, thread) in &mut self.threads {
            let Some(timer) = thread.timer.take() else {
                continue;
            };
            let mut is_spent = timer.is_spent;
            timer.drain(|taken| {
                thread.count_sample(taken.sample.header.detail);
                is_spent |= timer.is_single;
                let call = take_sample(process, tid, taken, tools);
                if let Some(call) = call.filter(|_| tid == process.record.pid) {
                    self.has_moved |=
                        std::mem::replace(&mut self.last_call, call) != call || call == 0;
                }
            });
            thread.timer = (!is_spent).then_some(timer);
        }
    }

    /// Looks at the threads for which `is_due` holds, and notes what each is blocked on, if anything.
    pub fn look(
        &mut self,
        process: &mut WatchedProcess,
        is_due: fn(&SampledThread) -> bool,
        tools: &mut Tools,
    ) {
        for (&tid, thread) in self
            .threads
            .iter_mut()
            .filter(|it| it.1.wants_look() && is_due(it.1))
        {
            let task = self.proc.task_from_tid(tid as i32).ok();
            let call = task.and_then(|it| system_call::current(&it));
            let wait = call
                .zip(process.threads.get(&tid))
                .and_then(|(call, watched)| {
                    let (code, regions) = (&mut process.code, &mut process.regions);
                    (process.scheduling).sleepers_wait(
                        (tid, watched),
                        &call,
                        code,
                        regions,
                        &mut tools.walker,
                        &mut tools.out,
                    )
                });
            wait.into_iter()
                .for_each(|(block, kind)| thread.note_wait(block, kind));
        }
    }

    /// Reads the kernel's totals up to now. Returns when the process ended, if it has.
    pub fn read(
        &mut self,
        process: &mut WatchedProcess,
        uid: u32,
        now_ns: u64,
        tools: &mut Tools,
    ) -> Option<u64> {
        let code = |it: &Stat| (it.startcode, it.endcode, it.startstack);
        let has_thread = || {
            self.proc
                .tasks()
                .into_iter()
                .flatten()
                .flatten()
                .any(|it| it.stat().is_ok_and(|it| !is_exiting(&it)))
        };
        let stat = self
            .proc
            .stat()
            .ok()
            .filter(|it| !is_exiting(it) || has_thread());
        // A main thread that has ended has no code.
        let has_execed = stat
            .as_ref()
            .is_some_and(|it| it.startcode != 0 && code(it) != code(&self.stat));
        let stat =
            stat.filter(|_| !has_execed || discovery::owner(process.record.pid) == Some(uid));
        let Some(stat) = stat else {
            // The last of its unseen work cannot be told any more, and that time must not pass for idle.
            return Some(if self.has_unseen_work {
                process.interval_from_ns()
            } else {
                self.ended_ns.unwrap_or(now_ns)
            });
        };
        let from_ns = process.interval_from_ns();
        if has_execed {
            // The span goes to the new program.
            process.exec(from_ns, &mut tools.out);
            self.threads.retain(|&tid, _| tid == process.record.pid);
        }
        if stat.comm != self.stat.comm {
            process.name_thread(process.record.pid, stat.comm.clone(), &mut tools.out);
        }
        self.ticks = if has_execed { 1 } else { self.ticks + 1 };
        let is_due = self.ticks.is_power_of_two() || self.ticks.is_multiple_of(TICKS_PER_SCAN);
        if has_execed || is_due && stat.vsize != self.scanned_bytes && !process.is_rank() {
            (process.needs_scan, self.scanned_bytes) = (true, stat.vsize);
        }
        let has_lost_thread = self.threads.values().any(|it| it.ended_ns.is_some());
        if has_lost_thread || stat.num_threads != self.threads.len() as i64 {
            self.find_threads(process, from_ns, tools);
        }
        self.has_reaped = stat.cminflt != self.stat.cminflt;
        self.stat = stat;
        None
    }

    /// Ends the threads' spans. Returns those that have ended, each with its time.
    pub fn read_threads(&mut self, process: &WatchedProcess, to_ns: u64) -> Vec<(u32, u64)> {
        let ended = self.threads.iter_mut().filter_map(|(&tid, thread)| {
            let from_ns = process.threads.get(&tid)?.account.since_ns();
            let end_ns = thread
                .ended_ns
                .map_or(to_ns, |it| it.min(to_ns))
                .max(from_ns);
            let is_there = thread.read(end_ns - from_ns);
            self.explained_ns += thread.running_ns();
            (!is_there).then_some((tid, end_ns))
        });
        ended.collect()
    }

    /// Whether some thread of it wanted a CPU for so much of the last span, and it has not been seen to end.
    pub fn is_busy(&self, least: f64) -> bool {
        self.ended_ns.is_none() && self.threads.values().any(|it| it.wanted_share() >= least)
    }

    /// Takes up to so much of the CPU time that no thread's totals have shown.
    pub fn take_unseen_ns(&mut self, most_ns: u64) -> u64 {
        let unseen_ns = cpu_ns(&self.stat).saturating_sub(self.explained_ns);
        self.has_unseen_work = unseen_ns >= LEAST_UNSEEN_NS;
        let taken_ns = u64::from(self.has_unseen_work) * unseen_ns.min(most_ns);
        self.explained_ns += taken_ns;
        taken_ns
    }
}

/// Returns the number of the MPI call that the sample is in, or 0 for none. `None` if its stack does not tell.
fn take_sample(
    process: &mut WatchedProcess,
    tid: u32,
    taken: TimerSample,
    tools: &mut Tools,
) -> Option<u32> {
    let TimerSample {
        mut sample,
        stack,
        argument,
    } = taken;
    let (pid, address) = (process.record.pid, sample.instruction_pointer);
    (sample.header.pid, sample.header.tid) = (pid, tid);
    process.needs_scan |= process.samples.asks_for_scan(address, &process.code.space);
    if process.needs_scan && tools.pace.allows_one_off_work() {
        tools.scanner.examine(process, &mut tools.out);
    }
    process.samples.count(&sample);
    tools.stack.resize(RED_ZONE as usize, 0);
    tools.stack.extend_from_slice(stack);
    let (code, walker) = (&mut process.code, &mut tools.walker);
    walker.unwind_sample(&code.space, &sample, &tools.stack);
    let class = code.runtimes.classify(&code.space, &walker.frames);
    if let Some(argument) = argument.filter(|_| class.leaf.is_none()) {
        sample.call =
            system_call::returning_to(pid as i32, address, argument).unwrap_or(sample.call);
    }
    process.record_sample(&sample, sample.weight, walker, class, &mut tools.out);
    // A deep stack is cut short in the program. One that could not be followed may be inside MPI.
    let (code, outermost) = (&process.code, walker.frames.last().copied().unwrap_or(0));
    let is_programs = code
        .space
        .locate(outermost)
        .is_some_and(|it| !it.object.is_system() && code.runtimes.mpi.role_of(it) == Role::Program);
    let is_outside = walker.is_complete || is_programs && walker.frames.len() > 1;
    (class.leaf.map(|it| it.frame.call)).or(is_outside.then_some(0))
}
