//! What the collector keeps for one thread.

use std::collections::BTreeMap;
use std::mem::take;

use kpx_common::events::SystemCall;
use kpx_records::{
    BlindTotals, Block, Cause, FileAccess, FileCall, FileUse, Samples, ThreadInterval,
};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use super::blocking;
use super::mpi::{Arrays, CallLog, OpenCall};
use super::off_cpu::OffCpuTracker;
use super::regions::Team;
use super::schedstat::SchedstatTracker;
use super::time_account::{CpuState, ThreadTimeAccount, WaitKind};
use super::timeline::TimelineBuilder;

/// Past this many rows in an interval, further files go unnamed.
const MOST_FILE_ROWS: usize = 4096;

pub type Threads = FxHashMap<u32, WatchedThread>;

pub struct WatchedThread {
    /// What the records call it.
    pub row: u32,
    pub account: ThreadTimeAccount,
    started_ns: u64,
    pub schedstat: SchedstatTracker,
    /// It has taken a sample since the kernel's totals of it were last wanted.
    has_run: bool,
    pub off_cpu: OffCpuTracker,
    pub open: Option<OpenCall>,
    pub arrays: Arrays,
    pub log: CallLog,
    pub timeline: TimelineBuilder,
    /// By leaf frame and team: outside and inside probed calls.
    samples: BTreeMap<(u32, Team), [u32; 2]>,
    skipped_samples: u32,
    blind_samples: u32,
    pub blind_totals: Option<BlindTotals>,
    /// By use and stack: the calls, their bytes and the samples.
    files: FxHashMap<(FileAccess, u32), [u64; 3]>,
    /// By leaf frame.
    paging: BTreeMap<u32, u32>,
    file_samples: u32,
    socket_samples: u32,
    allowed: CpuSet,
    newly_allowed: Vec<u32>,
    /// The system call of its present wait, if no stack is known for that.
    pub unexamined: Option<SystemCall>,
    pub has_entered_mpi: bool,
    /// Where nothing can be sampled: the sample period, and the share of a CPU that it last had. The
    /// kernel's totals then say how many samples it would have taken.
    pub unsampled: Option<(u64, f64)>,
}

impl WatchedThread {
    pub fn new(row: u32, account: ThreadTimeAccount) -> Self {
        Self {
            row,
            started_ns: account.since_ns(),
            schedstat: SchedstatTracker::default(),
            has_run: false,
            account,
            off_cpu: OffCpuTracker::default(),
            open: None,
            arrays: Arrays::default(),
            log: CallLog::default(),
            timeline: TimelineBuilder::default(),
            samples: BTreeMap::new(),
            skipped_samples: 0,
            blind_samples: 0,
            blind_totals: None,
            files: FxHashMap::default(),
            paging: BTreeMap::new(),
            file_samples: 0,
            socket_samples: 0,
            allowed: CpuSet::new(),
            newly_allowed: Vec::new(),
            unexamined: None,
            has_entered_mpi: false,
            unsampled: None,
        }
    }

    /// `is_timed` says that it fell in a call that is measured, if without events.
    pub fn add_sample(
        &mut self,
        tid: u32,
        (frame, team): (u32, Team),
        is_timed: bool,
        call: &SystemCall,
        weight: u32,
    ) {
        if self.samples.is_empty() {
            self.read_affinity(tid);
        }
        self.has_run = true;
        self.skipped_samples += weight.saturating_sub(1);
        let inside = self.open.is_some() || is_timed;
        self.samples.entry((frame, team)).or_default()[usize::from(inside)] += weight;
        self.blind_samples +=
            weight * u32::from(!inside && self.account.cpu() == CpuState::Unknown);
        match blocking::cause_of(call) {
            Cause::File => self.file_samples += weight,
            Cause::Socket => self.socket_samples += weight,
            _ => {}
        }
    }

    /// Takes calls, their bytes and samples.
    pub fn add_file_use(&mut self, mut access: FileAccess, frame: u32, amounts: [u64; 3]) {
        if self.files.len() >= MOST_FILE_ROWS && !self.files.contains_key(&(access, frame)) {
            access.file = 0;
        }
        let totals = self.files.entry((access, frame)).or_default();
        (totals.iter_mut().zip(amounts)).for_each(|(total, more)| *total += more);
    }

    /// For a sample that has been added, and was in the kernel.
    pub fn add_kernel_sample(
        &mut self,
        frame: u32,
        access: Option<FileAccess>,
        is_paging: bool,
        weight: u32,
    ) {
        match access {
            Some(access) if access.call() != FileCall::Fault || !access.not_stored => {
                self.file_samples += weight * u32::from(access.call() == FileCall::Fault);
                self.add_file_use(access, frame, [0, 0, weight.into()]);
            }
            _ if is_paging => *self.paging.entry(frame).or_default() += weight,
            _ => {}
        }
    }

    pub fn begin_wait(&mut self, time_ns: u64, block: Block, wait: WaitKind) {
        self.account.change(time_ns, CpuState::Blocked(wait));
        self.off_cpu.begin_wait(block, &mut self.account);
    }

    fn read_affinity(&mut self, tid: u32) {
        if let Ok(allowed) = sched_getaffinity(Pid::from_raw(tid as i32))
            && allowed != self.allowed
        {
            let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
            (self.allowed, self.newly_allowed) = (allowed, cpus.map(|cpu| cpu as u32).collect());
        }
    }

    /// For now, and no earlier time. Only threads with samples are read, so this costs less than those do.
    pub fn read_schedstat(&mut self, pid: u32, tid: u32, now_ns: u64) {
        if take(&mut self.has_run) || self.unsampled.is_some() {
            self.account.advance(now_ns);
            self.blind_totals = self.schedstat.read(pid, tid, self.account.totals);
        }
    }

    /// Ends the interval that began at `from_ns`.
    pub fn close(&mut self, from_ns: u64, time_ns: u64) -> ThreadInterval {
        let samples = |((frame, team), [outside, inside]): ((u32, Team), [u32; 2])| Samples {
            frame,
            outside,
            inside,
            region: team.region,
            leads: team.leads,
        };
        let file_use = |((access, frame), [calls, bytes, samples]): (_, [u64; 3])| FileUse {
            access: Some(access),
            frame,
            calls,
            bytes,
            samples: samples as u32,
        };
        let paging = |(frame, outside)| Samples {
            frame,
            outside,
            ..Samples::default()
        };
        let times = self.off_cpu.close(&mut self.account, time_ns);
        if let Some((period_ns, cpu_share)) = &mut self.unsampled {
            *cpu_share = self
                .blind_totals
                .map_or(*cpu_share, |it| it.running_ns as f64 / it.time_ns as f64);
            self.blind_samples =
                (*cpu_share * times.blind_ns as f64 / *period_ns as f64).round() as u32;
        }
        ThreadInterval {
            tid: self.row,
            started_late_ns: self.started_ns.saturating_sub(from_ns),
            blind_totals: self.blind_totals.take(),
            samples: take(&mut self.samples).into_iter().map(samples).collect(),
            files: take(&mut self.files).into_iter().map(file_use).collect(),
            paging: take(&mut self.paging).into_iter().map(paging).collect(),
            skipped_samples: take(&mut self.skipped_samples),
            blind_samples: take(&mut self.blind_samples),
            file_samples: take(&mut self.file_samples),
            socket_samples: take(&mut self.socket_samples),
            allowed_cpus: take(&mut self.newly_allowed),
            ..times
        }
    }
}
