//! Takes what is known of the threads and processes that went unannounced: samples, and the probes' sums.
//!
//! A child that has run another program has code of its own, which can be read only while it lives.
//! The probes wake the tracer for some such samples, and each of those stands for the ones before it.

use kpx_binary::address_space::AddressSpace;
use kpx_common::events::{BriefSums, Header, Sample, start};
use rustc_hash::FxHashMap;

use super::code::ProcessCode;
use super::event::{self, decode};
use super::process::WatchedProcess;
use super::regions::Team;
use super::stack_walker::StackWalker;
use super::writer::RecordWriter;
use crate::runtimes::runtime::{Runtime, StackClass};

pub const SUMMED: &str = "threads or processes started too fast to follow one by one, so those that ended within 0.1 s are summed: their time is estimated from samples, and their waits are not seen; --exact follows all";

/// Whose code a sample is in.
pub enum BriefCode {
    Owners,
    /// Empty if the process was gone.
    Own(AddressSpace),
    Unread,
}

#[derive(Default)]
pub struct BriefTasks {
    /// Some have been summed outside the ranks, which matters if there never are any.
    pub has_summed: bool,
    /// By tid: the owner and the code of the thread whose sample comes next.
    expected: FxHashMap<u32, (u32, BriefCode)>,
    /// By owner: the samples in unread code since the last in code that was read.
    unread: FxHashMap<u32, u32>,
    /// By owner and CPU, as they were last read.
    sums: FxHashMap<[u32; 2], BriefSums>,
}

impl BriefTasks {
    pub fn expect(&mut self, event: &Header, read: impl FnOnce() -> Option<AddressSpace>) {
        let code = if event.subject & start::AWAITED != 0 {
            BriefCode::Own(read().unwrap_or_default())
        } else if event.subject & start::EXECED != 0 {
            BriefCode::Unread
        } else {
            BriefCode::Owners
        };
        self.expected.insert(event.tid, (event.detail, code));
    }

    /// The owner of the thread that a sample is of, and its code. `None` for one that is past its end.
    pub fn owner_of(&mut self, sample: &Header) -> Option<(u32, BriefCode)> {
        self.expected.remove(&sample.tid)
    }

    pub fn record_sample(
        &mut self,
        bytes: &[u8],
        (owner, code): (&mut WatchedProcess, BriefCode),
        walker: &mut StackWalker,
        out: &mut RecordWriter,
    ) {
        let (sample, stack): (Sample, _) = (decode(bytes), event::sampled_stack(bytes));
        match code {
            BriefCode::Owners => {
                let code = &mut owner.code;
                walker.unwind_sample(&code.space, &sample, stack);
                let class = code.runtimes.classify(&code.space, &walker.frames);
                let frame = code.record_stack(walker, &class, &sample.header, out);
                let team = owner.regions.team(class.region, code, out);
                owner.add_brief_samples(frame, team, sample.weight);
            }
            BriefCode::Own(space) => {
                let mut code = ProcessCode::new(sample.header.pid);
                code.space = space;
                walker.unwind_sample(&code.space, &sample, stack);
                let frame = code.record_stack(walker, &StackClass::default(), &sample.header, out);
                let unread = self.unread.remove(&owner.record.pid).unwrap_or(0);
                owner.add_brief_samples(frame, Team::default(), sample.weight + unread);
            }
            BriefCode::Unread => *self.unread.entry(owner.record.pid).or_default() += sample.weight,
        }
    }

    /// Takes the sums since the start, and returns their owners and their growth.
    pub fn growth(&mut self, sums: Vec<([u32; 2], BriefSums)>) -> Vec<(u32, BriefSums)> {
        let before = std::mem::replace(&mut self.sums, sums.into_iter().collect());
        let growth = self.sums.iter().map(|(key, now)| {
            let (mut growth, before) = (*now, before.get(key).copied().unwrap_or_default());
            let words: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut growth));
            for (word, before) in words
                .iter_mut()
                .zip(bytemuck::cast_slice::<_, u64>(&[before]))
            {
                *word = word.saturating_sub(*before);
            }
            (key[0], growth)
        });
        growth.filter(|it| it.1 != BriefSums::default()).collect()
    }

    pub fn forget(&mut self, owner: u32) {
        self.unread.remove(&owner);
    }
}
