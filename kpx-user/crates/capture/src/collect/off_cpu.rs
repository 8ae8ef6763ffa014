//! Says why one thread was off its CPU: what it was blocked on, who ended the wait, and who had the
//! CPU that it wanted. The time account does the timing.

use std::mem::take;

use kpx_common::events::{Named, holder};
use kpx_records::preemption::Holder;
use kpx_records::{Block, Preemption, Release, ThreadInterval};
use rustc_hash::FxHashMap;

use super::event;
use super::time_account::{CpuState, ThreadTimeAccount};

/// Past this many rows in an interval, further futexes and processes go unnamed.
const MOST_ROWS: usize = 256;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Preemptor {
    holder: Holder,
    name: [u8; 16],
}

impl From<&Named> for Preemptor {
    fn from(event: &Named) -> Self {
        let holder = match event.header.subject {
            holder::OUTSIDER => Holder::Outsider,
            holder::WATCHED => Holder::Watched,
            holder::NOBODY => Holder::Nobody,
            _ => return Self::default(),
        };
        Self {
            holder,
            name: event.name,
        }
    }
}

#[derive(Default)]
pub struct OffCpuTracker {
    /// The present wait, or the last one. In keys, the time and the count are 0.
    pub block: Block,
    /// Its length so far, and whether it is yet to be counted.
    waited_ns: u64,
    uncounted: bool,
    release: Option<Release>,
    /// Who took the CPU, if the thread did not give it up.
    preemptor: Option<Preemptor>,
    last_cpu: Option<u32>,
    blocks: FxHashMap<Block, (u64, u64)>,
    releases: FxHashMap<Release, u64>,
    preemptions: FxHashMap<(Preemptor, bool), u64>,
    switches: u64,
    migrations: u64,
    forced_migrations: u64,
    migrating_ns: u64,
}

impl OffCpuTracker {
    /// The time account has been told already.
    pub fn begin_wait(&mut self, block: Block, account: &mut ThreadTimeAccount) {
        self.record_wait(account);
        (self.block, self.waited_ns, self.uncounted) = (block, 0, true);
        (self.release, self.preemptor) = (None, None);
        self.switches += 1;
    }

    pub fn preempt(&mut self, event: &Named) {
        self.preemptor = Some(event.into());
        self.switches += 1;
    }

    pub fn release(&mut self, futex: u64, by_tid: u32, frame: u32) {
        // An interrupt can wake the thread while another is in a futex call of its own.
        if futex == self.block.object {
            self.release = Some(Release {
                futex,
                by_tid,
                frame,
                time_ns: 0,
            });
        }
    }

    pub fn switch_in(&mut self, event: &Named, account: &mut ThreadTimeAccount) {
        self.record_wait(account);
        if let Some(release) = self
            .release
            .take()
            .filter(|_| self.releases.len() < MOST_ROWS)
        {
            *self.releases.entry(release).or_default() += self.waited_ns;
        }
        let cpu = event.header.detail;
        let has_moved = self.last_cpu.replace(cpu).is_some_and(|last| last != cpu);
        self.migrations += u64::from(has_moved);
        if has_moved && self.preemptor.is_some() {
            self.forced_migrations += 1;
            self.migrating_ns += account.queued_ns;
        }
        // Only the first and the last holder of the CPU are seen, and they share the blame. Another
        // CPU's last holder has none, and a CPU that went idle was nobody's all along.
        let known = |preemptor: &Preemptor| preemptor.holder != Holder::Unknown;
        let first = self.preemptor.take().filter(known);
        let last =
            Some(Preemptor::from(event)).filter(|it| known(it) && !(has_moved && first.is_some()));
        let idle = first
            .into_iter()
            .chain(last)
            .find(|it| it.holder == Holder::Nobody);
        let queued_ns = take(&mut account.queued_ns);
        self.record_queueing(idle.or(first).or(last), queued_ns / 2, account);
        self.record_queueing(idle.or(last).or(first), queued_ns - queued_ns / 2, account);
    }

    /// Without the scheduler's events: the account's latest time blocked was in so many such waits.
    pub fn add_waits(&mut self, block: Block, count: u64, account: &mut ThreadTimeAccount) {
        (self.block, self.uncounted) = (block, false);
        self.record_wait(account);
        self.blocks.entry(block).and_modify(|it| it.1 += count);
    }

    /// The same for what the kernel's totals and the samples tell.
    pub fn add_switches(&mut self, switches: u64, migrations: u64) {
        self.switches += switches;
        self.migrations += migrations;
    }

    /// For when switches go unseen.
    pub fn lose_track(&mut self) {
        (self.last_cpu, self.preemptor, self.release) = (None, None, None);
    }

    /// For a possible start of the window, in which a wait that is under way counts afresh.
    pub fn restart_wait(&mut self) {
        (self.waited_ns, self.uncounted) = (0, true);
    }

    fn record_wait(&mut self, account: &mut ThreadTimeAccount) {
        let blocked_ns = take(&mut account.blocked_ns);
        if blocked_ns == 0 {
            return;
        }
        self.waited_ns += blocked_ns;
        let mut key = self.block;
        if self.blocks.len() >= MOST_ROWS && !self.blocks.contains_key(&key) {
            key.object = 0;
        }
        let (time_ns, count) = self.blocks.entry(key).or_default();
        *time_ns += blocked_ns;
        *count += u64::from(take(&mut self.uncounted));
    }

    fn record_queueing(
        &mut self,
        preemptor: Option<Preemptor>,
        time_ns: u64,
        account: &ThreadTimeAccount,
    ) {
        if time_ns > 0 {
            let preemptor = preemptor.filter(|_| self.preemptions.len() < MOST_ROWS);
            let key = (preemptor.unwrap_or_default(), account.is_in_call());
            *self.preemptions.entry(key).or_default() += time_ns;
        }
    }

    /// Closes the time account's interval, and explains it.
    pub fn close(&mut self, account: &mut ThreadTimeAccount, time_ns: u64) -> ThreadInterval {
        let times = account.close(time_ns);
        self.record_wait(account);
        let preemptor = self
            .preemptor
            .filter(|_| account.cpu() == CpuState::Runnable);
        self.record_queueing(preemptor, take(&mut account.queued_ns), account);
        let preemption = |((preemptor, inside), time_ns): ((Preemptor, bool), u64)| Preemption {
            by: event::text(&preemptor.name),
            time_ns,
            holder: preemptor.holder.into(),
            inside,
        };
        let block = |(key, (time_ns, count))| Block {
            time_ns,
            count,
            ..key
        };
        let release = |(key, time_ns)| Release { time_ns, ..key };
        ThreadInterval {
            preemptions: self.preemptions.drain().map(preemption).collect(),
            blocks: self.blocks.drain().map(block).collect(),
            releases: self.releases.drain().map(release).collect(),
            switches: take(&mut self.switches),
            migrations: take(&mut self.migrations),
            forced_migrations: take(&mut self.forced_migrations),
            migrating_ns: take(&mut self.migrating_ns),
            ..times
        }
    }
}
