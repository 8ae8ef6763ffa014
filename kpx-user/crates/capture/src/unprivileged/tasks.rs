//! The threads that are watched, and their events until those are taken.

use std::collections::VecDeque;

use bytemuck::bytes_of;
use kpx_common::events::{Header, Named, decode, kind, load};
use rustc_hash::{FxHashMap, FxHashSet};

pub type Name = [u8; 16];

pub fn name_of(text: &[u8]) -> Name {
    let text = text.split(|&it| it == 0).next().unwrap_or_default();
    std::array::from_fn(|place| text.get(place).copied().unwrap_or(0))
}

#[derive(Default)]
pub struct WatchedTasks {
    pub threads: FxHashMap<u32, Name>,
    /// What /proc last said of its program, and of the size of its libraries.
    pub code: Option<(std::path::PathBuf, u64)>,
}

pub struct TaskEvents {
    pub monotonic_ns: fn() -> u64,
    pub processes: FxHashMap<u32, WatchedTasks>,
    /// Threads that were found through /proc, and so have inherited no perf events.
    pub unfollowed: FxHashSet<u32>,
    /// Each event's time, and where it lies in `bytes`.
    queue: VecDeque<(u64, std::ops::Range<usize>)>,
    bytes: Vec<u8>,
    is_sorted: bool,
    /// Up to here no ring can still hold an earlier event.
    pub whole_until_ns: u64,
}

pub fn header(kind: u16, (pid, tid): (u32, u32), time_ns: u64) -> Header {
    Header {
        kind,
        subject: 0,
        detail: 0,
        pid,
        tid,
        time_ns,
    }
}

impl TaskEvents {
    pub fn new(monotonic_ns: fn() -> u64) -> Self {
        Self {
            monotonic_ns,
            processes: FxHashMap::default(),
            unfollowed: FxHashSet::default(),
            queue: VecDeque::new(),
            bytes: Vec::new(),
            is_sorted: true,
            whole_until_ns: 0,
        }
    }

    pub fn take_unfollowed(&mut self) -> Vec<u32> {
        self.unfollowed.drain().collect()
    }

    /// The first part starts with the event's header.
    pub fn put(&mut self, parts: &[&[u8]]) {
        let start = self.bytes.len();
        parts.iter().for_each(|it| self.bytes.extend_from_slice(it));
        self.queue.push_back((
            decode::<Header>(&self.bytes[start..]).time_ns,
            start..self.bytes.len(),
        ));
        self.is_sorted = false;
    }

    pub fn start(&mut self, header: Header, name: Name) {
        if self
            .processes
            .entry(header.pid)
            .or_default()
            .threads
            .insert(header.tid, name)
            .is_none()
        {
            self.put(&[bytes_of(&Named { header, name })]);
        }
    }

    pub fn rename(&mut self, (pid, tid): (u32, u32), name: Name, time_ns: u64) {
        let known = self
            .processes
            .get_mut(&pid)
            .and_then(|it| it.threads.get_mut(&tid));
        if known.is_some_and(|it| std::mem::replace(it, name) != name) {
            self.put(&[bytes_of(&Named {
                header: header(kind::RENAMED, (pid, tid), time_ns),
                name,
            })]);
        }
    }

    pub fn exec(&mut self, pid: u32, name: Name, time_ns: u64) {
        self.rename((pid, pid), name, time_ns);
        self.processes.entry(pid).or_default().threads = FxHashMap::from_iter([(pid, name)]);
        self.put(&[bytes_of(&header(kind::EXEC, (pid, pid), time_ns))]);
    }

    /// Nothing says how the code has changed, so all the mappings are read again.
    pub fn load(&mut self, ids: (u32, u32), time_ns: u64) {
        for subject in [load::UNLOADED, load::LOADED] {
            self.put(&[bytes_of(&Header {
                subject,
                ..header(kind::LIBRARY_LOAD, ids, time_ns)
            })]);
        }
    }

    pub fn end(&mut self, (pid, tid): (u32, u32), time_ns: u64) -> Option<()> {
        let threads = &mut self.processes.get_mut(&pid)?.threads;
        threads.remove(&tid)?;
        let kind = if threads.is_empty() {
            kind::PROCESS_END
        } else {
            kind::THREAD_END
        };
        if kind == kind::PROCESS_END {
            self.processes.remove(&pid);
        }
        self.put(&[bytes_of(&header(kind, (pid, tid), time_ns))]);
        Some(())
    }

    pub fn waiting(&mut self) -> impl DoubleEndedIterator<Item = Header> {
        if !std::mem::replace(&mut self.is_sorted, true) {
            self.queue.make_contiguous().sort_by_key(|it| it.0);
        }
        self.queue
            .iter()
            .map(|it| decode(&self.bytes[it.1.clone()]))
    }

    pub fn has_due(&mut self) -> bool {
        let until_ns = self.whole_until_ns;
        self.waiting()
            .next()
            .is_some_and(|it| it.time_ns <= until_ns)
    }

    /// Returns whether more are due.
    pub fn take(&mut self, most: usize, mut take: impl FnMut(&mut [u8])) -> bool {
        for _ in 0..most {
            let Some((_, place)) = self.has_due().then(|| self.queue.pop_front()).flatten() else {
                break;
            };
            take(&mut self.bytes[place]);
        }
        let has_more = self.has_due();
        if !has_more {
            let taken = self
                .queue
                .iter()
                .map(|it| it.1.start)
                .min()
                .unwrap_or(self.bytes.len());
            self.bytes.drain(..taken);
            (self.queue.iter_mut()).for_each(|(_, it)| *it = it.start - taken..it.end - taken);
        }
        has_more
    }
}
