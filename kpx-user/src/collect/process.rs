//! Folds one process's events into records.

mod sampling;

use std::collections::BTreeMap;

use kpx_common::events::{Enter, Exit, Header, Named, Sample, kind, slot};
use rustc_hash::FxHashMap;

use super::blocking;
use super::event::{self, decode};
use super::ledger::{Cpu, Instrument, Ledger};
use super::mpi::{CallBook, Invocation};
use super::stacks::{Code, Tools};
use super::thread::Thread;
use crate::job::address_space::read_memory;
use crate::probes::calibration::{CallCost, Costs};
use crate::probes::placer::Target;
use crate::recording::{self, Content, Hits, Interval, Mark, mark};
use crate::runtimes::accessors;
use crate::runtimes::calls::{FunctionId, Operation};

/// What booking a call needs of its process.
pub struct Books {
    id: u32,
    pub code: Code,
    pub calls: CallBook,
}

impl Books {
    /// Ends the thread's open call, with its exit if that was seen.
    fn finish_call(&mut self, thread: &mut Thread, exit: Option<&Exit>, tools: &mut Tools) {
        let Some(mut open) = thread.open.take() else {
            return;
        };
        self.calls.book_time(&mut open, thread.ledger.leave_call());
        let code = &self.code;
        let abi = code.library.as_ref().and_then(|library| library.abi);
        let call = Invocation {
            call: open.id.call(),
            abi,
            enter: &open.enter,
            exit,
            arrays: &thread.arrays,
        };
        self.calls
            .finish(&open, &call, &mut thread.log, |communicator| {
                let object = &code.library.as_ref()?.object;
                let bias = code
                    .space
                    .loaded()
                    .iter()
                    .find(|loaded| loaded.object.id == object.id)?
                    .bias;
                let read = |address| {
                    let mut word = [0; 8];
                    (read_memory(code.pid as i32, address, &mut word) > 0)
                        .then_some(u64::from_ne_bytes(word))
                };
                accessors::neighbours(&object.image, bias, communicator, &read)
            });
        if thread.log.is_full() {
            self.write_log(thread, open.enter.header.tid, tools);
        }
    }

    fn write_log(&mut self, thread: &mut Thread, tid: u32, tools: &mut Tools) {
        for communicator in self.calls.new_communicators.drain(..) {
            tools
                .sink
                .put(Content::Communicator(recording::Communicator {
                    process: self.id,
                    ..communicator
                }));
        }
        if let Some(calls) = thread.log.take(self.id, tid) {
            tools.sink.put_calls(calls);
        }
    }
}

pub struct Process {
    pub record: recording::Process,
    pub target: Target,
    pub books: Books,
    pub threads: FxHashMap<u32, Thread>,
    /// Its mappings have to be read again.
    pub stale: bool,
    /// A rank's child has the rank's mappings and variables, but is no rank.
    pub forked_from_rank: bool,
    /// How often a sample outside all known code has had the mappings read again.
    rereads: u32,
    interval: Interval,
    hits: BTreeMap<u32, u64>,
    /// The call that its main thread was in when it ended.
    last_call: u32,
}

impl Process {
    pub fn new(record: recording::Process, from_ns: u64) -> Self {
        let (id, pid) = (record.id, record.pid);
        Self {
            record,
            target: Target::new(pid),
            books: Books {
                id,
                code: Code::new(pid),
                calls: CallBook::default(),
            },
            threads: FxHashMap::default(),
            stale: true,
            forked_from_rank: false,
            rereads: 0,
            interval: Interval {
                process: id,
                from_ns,
                ..Interval::default()
            },
            hits: BTreeMap::new(),
            last_call: 0,
        }
    }

    /// Takes in the threads that /proc lists and no event has announced.
    pub fn adopt_threads(&mut self, time_ns: u64, tools: &mut Tools) {
        let tasks = procfs::process::Process::new(self.record.pid as i32)
            .and_then(|process| process.tasks());
        for task in tasks.into_iter().flatten().flatten() {
            if let (false, Ok(stat)) = (self.threads.contains_key(&(task.tid as u32)), task.stat())
                && !matches!(stat.state, 'Z' | 'X')
            {
                self.add_thread(
                    task.tid as u32,
                    stat.comm,
                    Ledger::new(time_ns, blocking::current_state(&task)),
                    tools,
                );
            }
        }
    }

    fn add_thread(&mut self, tid: u32, name: String, ledger: Ledger, tools: &mut Tools) {
        self.threads.entry(tid).or_insert(Thread::new(ledger));
        self.name_thread(tid, name, tools);
    }

    fn name_thread(&mut self, tid: u32, name: String, tools: &mut Tools) {
        if tid == self.record.pid && name != self.record.name {
            self.record.name.clone_from(&name);
            self.write_record(tools);
        }
        tools.sink.put(Content::Thread(recording::Thread {
            process: self.record.id,
            tid,
            name,
        }));
    }

    pub fn write_record(&self, tools: &mut Tools) {
        tools.sink.put(Content::Process(self.record.clone()));
    }

    /// Discards the time before the trace's start.
    pub fn begin(&mut self, start_ns: u64) {
        self.interval.from_ns = start_ns;
        self.threads
            .values_mut()
            .for_each(|thread| drop(thread.ledger.close(start_ns)));
    }

    /// Returns the cost of a probe that fired, for the governor.
    pub fn take_event(
        &mut self,
        header: &Header,
        bytes: &[u8],
        costs: &Costs,
        tools: &mut Tools,
    ) -> Option<u64> {
        let time_ns = header.time_ns;
        match header.kind {
            kind::ENTER => return self.enter(decode(bytes), costs, tools),
            kind::EXIT => self.exit(&decode(bytes), costs, tools),
            kind::ARRAY => self.threads.get_mut(&header.tid)?.arrays.store(
                header.subject,
                header.detail,
                event::array_payload(bytes),
            ),
            kind::HIT => {
                let function = FunctionId(header.subject);
                *self.hits.entry(function.counter()?).or_default() += 1;
                let cost_ns = costs
                    .adjusted(self.cost(function), header.detail.into())
                    .total_ns();
                let ledger = &mut self.threads.get_mut(&header.tid)?.ledger;
                ledger.change(time_ns, Cpu::Running);
                ledger.owe(Instrument::Probe, cost_ns);
                return Some(cost_ns);
            }
            kind::SAMPLE => self.sample(
                &decode(bytes),
                event::payload::<Sample>(bytes),
                costs,
                tools,
            ),
            kind::THREAD_START => {
                let name = event::text(&decode::<Named>(bytes).name);
                self.add_thread(
                    header.tid,
                    name,
                    Ledger::new(time_ns.max(self.interval.from_ns), Cpu::Runnable(None)),
                    tools,
                );
            }
            kind::RENAMED => {
                self.name_thread(header.tid, event::text(&decode::<Named>(bytes).name), tools)
            }
            kind::THREAD_END => self.end_thread(header.tid, time_ns, tools),
            _ => self
                .threads
                .get_mut(&header.tid)?
                .schedule(header, bytes, costs),
        }
        None
    }

    fn cost(&self, function: FunctionId) -> CallCost {
        self.target
            .costs
            .get(function.index())
            .copied()
            .unwrap_or_default()
    }

    fn enter(&mut self, enter: Enter, costs: &Costs, tools: &mut Tools) -> Option<u64> {
        let Header {
            subject,
            detail,
            tid,
            time_ns,
            ..
        } = enter.header;
        let (id, cost) = (
            FunctionId(subject).call_id()?,
            costs.adjusted(self.cost(FunctionId(subject)), enter.warm_up_ns),
        );
        let thread = self.threads.get_mut(&tid)?;
        thread.has_entered_mpi = true;
        thread.ledger.change(time_ns, Cpu::Running);
        self.books.finish_call(thread, None, tools);
        let Some(location) =
            self.books
                .code
                .call_site(&enter, thread.arrays.get(slot::CALLER_STACK, detail), tools)
        else {
            thread.ledger.owe(Instrument::Probe, cost.total_ns());
            return Some(cost.total_ns());
        };
        thread.open = Some(self.books.calls.begin(enter, id, location));
        thread.ledger.enter_call();
        if enter.timed == 0 {
            thread.ledger.owe(Instrument::Probe, cost.total_ns());
            self.books.finish_call(thread, None, tools);
        } else {
            thread.ledger.owe(Instrument::Probe, cost.inside_ns.into());
        }
        match id.call().operation {
            Operation::Init => self.mark(mark::Kind::InitEntry, time_ns, tools),
            Operation::Finalize => self.mark(mark::Kind::FinalizeEntry, time_ns, tools),
            _ => {}
        }
        Some(cost.total_ns())
    }

    fn exit(&mut self, exit: &Exit, costs: &Costs, tools: &mut Tools) {
        let Header {
            subject,
            detail,
            tid,
            time_ns,
            ..
        } = exit.header;
        let cost = self.cost(FunctionId(subject));
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        let Some(open) = &thread.open else { return };
        let cost = costs.adjusted(cost, open.enter.warm_up_ns);
        let (operation, is_its_exit) =
            (open.id.call().operation, open.enter.header.detail == detail);
        thread.ledger.change(time_ns, Cpu::Running);
        thread.ledger.owe(Instrument::Probe, cost.outside_ns.into());
        self.books
            .finish_call(thread, is_its_exit.then_some(exit), tools);
        match operation {
            Operation::Init => self.mark(mark::Kind::InitReturn, time_ns, tools),
            Operation::Finalize => self.mark(mark::Kind::FinalizeReturn, time_ns, tools),
            _ => {}
        }
    }

    /// Gives up on the open calls whose exit will not come.
    pub fn abandon_calls(
        &mut self,
        is_lost: impl Fn(&Enter) -> bool,
        time_ns: u64,
        tools: &mut Tools,
    ) {
        for thread in self.threads.values_mut() {
            if thread
                .open
                .as_ref()
                .is_some_and(|open| is_lost(&open.enter))
            {
                thread.ledger.change(time_ns, thread.ledger.cpu());
                self.books.finish_call(thread, None, tools);
            }
        }
    }

    pub fn note_loss(&mut self, events: u64, time_ns: u64, tools: &mut Tools) {
        self.interval.lost_events += events;
        self.books.calls.lose_track(true);
        self.adopt_threads(time_ns, tools);
    }

    fn end_thread(&mut self, tid: u32, time_ns: u64, tools: &mut Tools) {
        let Some(mut thread) = self.threads.remove(&tid) else {
            return;
        };
        let times = thread.close(tid, time_ns);
        if let Some(open) = thread
            .open
            .as_ref()
            .filter(|_| tid == self.record.pid || self.last_call == 0)
        {
            self.last_call = open.id.number();
        }
        self.books.finish_call(&mut thread, None, tools);
        self.books.write_log(&mut thread, tid, tools);
        self.interval.threads.push(times);
    }

    /// An exec leaves one thread, with the process's id, and nothing of MPI.
    pub fn exec(&mut self, time_ns: u64, tools: &mut Tools) {
        let pid = self.record.pid;
        for tid in self.threads.keys().copied().collect::<Vec<_>>() {
            self.end_thread(tid, time_ns, tools);
        }
        self.cut(time_ns, tools);
        self.add_thread(
            pid,
            self.record.name.clone(),
            Ledger::new(time_ns.max(self.interval.from_ns), Cpu::Running),
            tools,
        );
        self.target = Target::new(pid);
        self.books.code = Code::new(pid);
        self.books.calls = CallBook::default();
        (self.stale, self.forked_from_rank, self.last_call) = (true, false, 0);
    }

    /// `wait_status` is `None` if the end was not seen.
    pub fn end(mut self, wait_status: Option<i32>, time_ns: u64, tools: &mut Tools) {
        for tid in self.threads.keys().copied().collect::<Vec<_>>() {
            self.end_thread(tid, time_ns, tools);
        }
        self.cut(time_ns, tools);
        self.record.end = Some(recording::End {
            status: wait_status
                .filter(|&status| libc::WIFEXITED(status))
                .map(|status| libc::WEXITSTATUS(status)),
            signal: wait_status
                .filter(|&status| libc::WIFSIGNALED(status))
                .map(|status| libc::WTERMSIG(status)),
            in_call: self.last_call,
        });
        self.write_record(tools);
    }

    pub fn mark(&mut self, kind: mark::Kind, time_ns: u64, tools: &mut Tools) {
        self.cut(time_ns, tools);
        tools.sink.put(Content::Mark(Mark {
            process: self.record.id,
            time_ns: self.interval.from_ns,
            kind: kind.into(),
        }));
    }

    /// Ends the interval.
    pub fn cut(&mut self, time_ns: u64, tools: &mut Tools) {
        let to_ns = time_ns.max(self.interval.from_ns);
        let next = Interval {
            process: self.record.id,
            from_ns: to_ns,
            ..Interval::default()
        };
        let mut interval = Interval {
            to_ns,
            ..std::mem::replace(&mut self.interval, next)
        };
        for (&tid, thread) in &mut self.threads {
            interval.threads.push(thread.close(tid, to_ns));
            if let Some(open) = &mut thread.open {
                self.books.calls.book_time(open, thread.ledger.call_ns());
            }
            self.books.write_log(thread, tid, tools);
        }
        interval.sites = self.books.calls.take_sites();
        interval.hits = std::mem::take(&mut self.hits)
            .into_iter()
            .map(|(counter, count)| Hits { counter, count })
            .collect();
        tools.sink.put(Content::Interval(interval));
    }
}
