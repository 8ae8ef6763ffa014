//! Names the cause of each wait in MPI, from the single calls as they stream past.
//!
//! ```text
//! Calls -> decoder -> matching -> replay -> results
//! ```
//! At each `Progress` the calls are worked through in slices of time. What is kept between slices
//! is what is in flight, and a bounded past. Other analyses follow along as a `ReplayObserver`.
//!
//! The replay runs one slice behind, on a second thread, while the next slice is decoded and matched.
//! The two share nothing meanwhile, so no result depends on which is faster.

pub mod call_cursor;
pub(crate) mod communicator;
pub(crate) mod coverage;
mod decoder;
pub(crate) mod directory;
mod finalize;
pub(crate) mod kinds;
mod lineage;
mod matcher;
pub(crate) mod matching;
pub(crate) mod observer;
pub(crate) mod processes;
pub(crate) mod replay;
mod resolver;
pub mod results;
mod spawns;
#[cfg(test)]
mod tests;
mod uncertainty;
mod unseen_sends;

use rustc_hash::FxHashMap;

pub use self::replay::event_log;

use kpx_records::{CallGap, Calls, Content, Mark, Progress, Timeline, Underway, mark, parallel};

use self::call_cursor::{CallCursor, LATEST_NS};
use self::coverage::ProbeCoverage;
use self::kinds::CallKinds;
use self::matcher::{Matcher, Slice};
use self::observer::ReplayObserver;
use self::processes::{ProcessTable, UnfinishedCall};
use self::replay::{CallingThread, Replay, ReplayThread};

/// A call is stamped before it is written, so the last moments before a `Progress` may lack some.
const UNSETTLED_NS: u64 = 50_000_000;
/// Enough calls to align on, and to pay for bringing a thread's state into the cache.
const SLICE_CALLS: usize = 8192;
const SLICE_CALLS_PER_THREAD: usize = 256;
/// Fewer are replayed sooner than a thread is started.
const FEWEST_STEPS_FOR_A_THREAD: usize = 4096;
/// A call that lacks a match result is given up when so many wait behind it, or after so long.
const MOST_KEPT_STEPS: usize = 1 << 17;
const MOST_KEPT_STEPS_PER_THREAD: usize = 1024;
const LONGEST_STALL_NS: u64 = 60_000_000_000;
/// Far more than a collector takes in between two `Progress` records.
const MOST_QUEUED_CALLS: usize = 1 << 23;

#[derive(Clone, Default)]
pub(crate) struct WaitAnalyzer {
    pub(crate) coverage: ProbeCoverage,
    pub(crate) processes: ProcessTable,
    pub(crate) matcher: Matcher,
    pub(crate) replay: Replay,
    /// The end of the slice that the replay has been given, and has yet to run. `coverage` must not
    /// change until it has.
    unreplayed_ns: Option<u64>,
    /// By process id and tid: the thread's index in the replay, and its cursor's in the process.
    threads: FxHashMap<(u32, u32), (u32, Option<usize>)>,
    /// By thread, since the last `Progress`.
    underway: FxHashMap<u32, Option<Underway>>,
    queued_calls: usize,
    pub(crate) sample_period_ns: u64,
    /// The calls that began before this have been taken in.
    now_ns: u64,
    progress_ns: u64,
    pub(crate) has_finished: bool,
}

impl WaitAnalyzer {
    /// For a run on several hosts.
    pub fn set_clock_error(&mut self, error_ns: u64) {
        self.replay.clock_error_ns = error_ns.min(LATEST_NS / 4);
        self.matcher.operations.clock_error_ns = self.replay.clock_error_ns;
    }

    /// Has single events kept from now on.
    pub fn open_event_log(&mut self, event_log: event_log::EventLog) {
        self.replay.event_log = Some(Box::new(event_log));
        self.matcher.communicators.kept = Some(FxHashMap::default());
    }

    /// Ends the analysis.
    pub fn close_event_log(
        &mut self,
        observer: &mut impl ReplayObserver,
    ) -> Option<event_log::EventLog> {
        self.finish(observer);
        let mut event_log = *self.replay.event_log.take()?;
        event_log.threads = vec![(0, 0); self.replay.threads.len()];
        for (&thread, &(index, _)) in &self.threads {
            event_log.threads[index as usize] = thread;
        }
        Some(event_log)
    }

    /// Moves out of a record what is of no use to any other analysis.
    pub fn take(&mut self, record: &mut Content, observer: &mut impl ReplayObserver) {
        if self.has_finished {
            return;
        }
        let (processes, communicators) = (&mut self.processes, &mut self.matcher.communicators);
        match record {
            Content::Header(header) if self.now_ns == 0 => {
                self.matcher.kinds = CallKinds::new(&header.call_names);
                self.sample_period_ns = header.sample_period_ns;
                self.replay.waited_steps = observer.wants_matches().then(Vec::new);
                self.replay.call_cost_ns = header.call_cost_ns.min(LATEST_NS);
                self.now_ns = header.start_ns.min(LATEST_NS);
                self.replay.path.settled_ns = self.now_ns;
                self.coverage.miss(0, self.now_ns);
            }
            Content::Process(record) => {
                let index = self.processes.index(record.id);
                let process = &mut self.processes.list[index as usize];
                (process.pid, process.job) = (record.pid, record.job);
                process.is_spawned = record.spawned;
                process.launched_ranks = record.launch.and_then(|it| it.ranks);
                process.world_rank = record.world_rank.or(process.world_rank);
                if record.mpi.is_some() {
                    self.processes.register_rank(index, false);
                }
            }
            Content::Interval(interval) => {
                let dropped = interval.dropped_calls.map(|it| (it.from_ns, it.to_ns));
                let has_losses = interval.lost_events > 0 || interval.lost_counts;
                if let Some((from_ns, to_ns)) = has_losses
                    .then_some((interval.from_ns, interval.to_ns))
                    .or(dropped)
                {
                    self.catch_up(observer);
                    self.coverage.lose(from_ns, to_ns);
                }
                let process = self.processes.with_id(interval.process);
                process.alive_until_ns = interval.to_ns;
                if !interval.parts.is_empty() {
                    (process.unseen_sends.get_or_insert_default()).add_interval(interval);
                }
            }
            Content::Calls(calls) => self.take_calls(std::mem::take(calls), observer),
            Content::Timeline(timeline) => self.take_timeline(timeline),
            Content::Communicator(shape) => communicators.take_shape(*shape, processes),
            Content::Membership(it) => communicators.take_reading(std::mem::take(it), processes),
            Content::Birth(birth) => communicators.take_birth(*birth, processes),
            Content::Mark(mark) => self.take_mark(mark),
            Content::Coverage(change) => {
                self.catch_up(observer);
                self.coverage.take_coverage(change, &self.matcher.kinds);
            }
            Content::Progress(progress) => self.take_progress(progress, observer),
            _ => {}
        }
    }

    fn take_mark(&mut self, mark: &Mark) {
        match mark.kind() {
            mark::Kind::MpiProbed => self.processes.with_id(mark.process).probed_ns = mark.time_ns,
            mark::Kind::InitReturn => {
                self.processes.with_id(mark.process).init_return_ns = mark.time_ns
            }
            _ => {}
        }
    }

    fn thread(&mut self, process: u32, tid: u32) -> &mut (u32, Option<usize>) {
        self.threads.entry((process, tid)).or_insert_with(|| {
            let index = self.processes.index(process);
            let is_main = self.processes.list[index as usize].pid == tid;
            let thread = CallingThread::new(index, is_main, self.replay.call_cost_ns);
            self.matcher.threads.push(thread);
            (self.matcher.threads.len() as u32 - 1, None)
        })
    }

    fn take_calls(&mut self, calls: Calls, observer: &mut impl ReplayObserver) {
        if !call_cursor::is_well_formed(&calls) || self.queued_calls > MOST_QUEUED_CALLS {
            self.catch_up(observer);
            return self.coverage.end(self.now_ns);
        }
        let cursors = self.processes.with_id(calls.process).cursors.len();
        let (thread, cursor) = self.thread(calls.process, calls.tid);
        let (thread, cursor) = (*thread, *cursor.get_or_insert(cursors));
        let process = self.processes.with_id(calls.process);
        if cursor == cursors {
            process.cursors.push(CallCursor::new(thread));
            process.is_threaded |= cursor > 0;
        }
        self.queued_calls += calls.call.len();
        observer.hidden_wildcards(calls.hidden_wildcards);
        process.cursors[cursor].push(calls);
    }

    fn take_timeline(&mut self, timeline: &Timeline) {
        let index = self.thread(timeline.process, timeline.tid).0;
        let thread = &mut self.matcher.threads[index as usize];
        thread.take_timeline(timeline, |absence| self.replay.origins.activity(absence));
        // A mark cuts an interval too, and the call may have ended since.
        self.underway.insert(index, timeline.underway);
    }

    fn take_progress(&mut self, progress: &Progress, observer: &mut impl ReplayObserver) {
        if progress.call_gap.is_some() || progress.calls_until_ns.is_some() {
            self.catch_up(observer);
        }
        if let Some(gap) = progress.call_gap {
            self.take_call_gap(gap, observer);
        } else if let Some(until_ns) = progress.calls_until_ns {
            self.coverage.end(until_ns.max(self.now_ns));
        }
        let earlier_ns = self.progress_ns;
        self.progress_ns = progress.time_ns.clamp(earlier_ns, LATEST_NS);
        self.note_unfinished_calls();
        if progress.finished {
            return self.finish(observer);
        }
        let times = [earlier_ns, self.progress_ns];
        let readable_ns = (self.matcher.communicators).resolve(
            &mut self.processes,
            &self.coverage.collectives,
            times,
        );
        self.advance(
            readable_ns.min(self.progress_ns.saturating_sub(UNSETTLED_NS)),
            observer,
        );
    }

    fn take_call_gap(&mut self, gap: CallGap, observer: &mut impl ReplayObserver) {
        let next_ns = self.now_ns + 1;
        self.coverage.take_call_gap(gap, next_ns);
        // A dropped call may have been under way for long. The matching has to end while that call
        // still counts as unfinished, or its absence would pass for knowledge.
        if (gap.from_ns..gap.to_ns).contains(&self.now_ns) {
            self.advance(next_ns, observer);
        }
    }

    fn note_unfinished_calls(&mut self) {
        for thread in &mut self.matcher.threads {
            thread.unfinished_ns = None;
            self.processes.list[thread.process as usize]
                .unfinished
                .clear();
        }
        for (index, call) in self.underway.drain() {
            let Some(call) = call else { continue };
            let thread = &mut self.matcher.threads[index as usize];
            thread.unfinished_ns = Some(call.start_ns);
            let process = &mut self.processes.list[thread.process as usize];
            let local = process.communicators.get(&call.communicator);
            let communicator = local.and_then(|local| local.resolved.as_ref()?.identity);
            process.is_threaded |= process.cursors.iter().any(|cursor| cursor.thread != index);
            process.unfinished.push(UnfinishedCall {
                kind: self.matcher.kinds.of(call.call),
                start_ns: call.start_ns,
                communicator,
                receive_tag: call.receive_tag,
            });
        }
    }

    /// Gives every call its match result, with what has come so far.
    pub(crate) fn finish(&mut self, observer: &mut impl ReplayObserver) {
        if std::mem::replace(&mut self.has_finished, true) {
            return;
        }
        self.catch_up(observer);
        let (end_ns, gaps) = (
            self.progress_ns.max(self.now_ns + 1),
            &self.coverage.collectives,
        );
        (self.matcher.communicators).resolve(&mut self.processes, gaps, [u64::MAX, end_ns]);
        self.coverage.end(end_ns);
        self.advance(end_ns, observer);
        self.catch_up(observer);
        self.matcher.take_results(u64::MAX);
        self.matcher.hand_over(&mut self.replay, &self.processes);
        self.replay.run(&self.coverage);
        self.tell_waits(observer);
        let processes = &self.processes.list;
        let until_ns = |thread: &ReplayThread| {
            let process = &processes[thread.process as usize];
            let finalized_ns = process.finalize.map(|(_, call)| call.start_ns);
            let stopped_ns = finalized_ns.or(thread.unfinished_ns);
            stopped_ns.unwrap_or(process.alive_until_ns).min(end_ns)
        };
        observer.finish(&self.replay, &until_ns);
        finalize::add_waits(&mut self.replay, processes, until_ns, &self.coverage);
        self.replay.finish(until_ns, &self.coverage.everything);
    }

    fn advance(&mut self, until_ns: u64, observer: &mut impl ReplayObserver) {
        let slice_calls = SLICE_CALLS.max(SLICE_CALLS_PER_THREAD * self.matcher.threads.len());
        let slices = (self.queued_calls / slice_calls).max(1) as u64;
        let length_ns = until_ns.saturating_sub(self.now_ns).div_ceil(slices);
        while self.now_ns < until_ns {
            let view = self.coverage.view(self.now_ns);
            self.now_ns = until_ns.min(view.until_ns()).min(self.now_ns + length_ns);
            let slice = Slice {
                view,
                until_ns: self.now_ns,
            };
            self.match_beside_replay(slice, observer);
            self.hand_over();
            // Replaying can only shorten a stall, so one that is short already needs no closer look.
            if self.long_stall_ns().is_some() {
                self.catch_up(observer);
                self.give_up_long_stall(slice, observer);
            }
        }
    }

    fn match_beside_replay(&mut self, slice: Slice, observer: &mut impl ReplayObserver) {
        let is_worth_a_thread = self.replay.pending_steps() >= FEWEST_STEPS_FOR_A_THREAD;
        let mut match_slice = || {
            self.queued_calls -= (self.matcher).take_calls(&mut self.processes, slice, observer);
            (self.matcher).match_calls(&mut self.processes, slice, 0, observer);
        };
        let Some(end_ns) = self.unreplayed_ns.take() else {
            return match_slice();
        };
        let mut replay = || (self.replay).run_slice(end_ns, &self.coverage);
        if is_worth_a_thread {
            parallel::join(match_slice, replay);
        } else {
            replay();
            match_slice();
        }
        self.matcher.follow(&mut self.replay);
        self.tell_waits(observer);
    }

    fn tell_waits(&mut self, observer: &mut impl ReplayObserver) {
        (self
            .replay
            .waited_steps
            .iter_mut()
            .flat_map(|it| it.drain(..)))
        .for_each(|it| observer.wait(it));
    }

    fn hand_over(&mut self) {
        self.matcher.hand_over(&mut self.replay, &self.processes);
        self.unreplayed_ns = Some(self.now_ns);
    }

    /// Replays the last slice now, and not beside the next.
    fn catch_up(&mut self, observer: &mut impl ReplayObserver) {
        if let Some(end_ns) = self.unreplayed_ns.take() {
            self.replay.run_slice(end_ns, &self.coverage);
            self.tell_waits(observer);
            self.matcher.follow(&mut self.replay);
        }
    }

    /// Since when the replay has been stalled, if that is too long.
    fn long_stall_ns(&self) -> Option<u64> {
        let most_steps = MOST_KEPT_STEPS + MOST_KEPT_STEPS_PER_THREAD * self.replay.threads.len();
        Some(self.replay.stalled_ns()).filter(|&stalled_ns| {
            stalled_ns < self.now_ns
                && (self.now_ns - stalled_ns > LONGEST_STALL_NS
                    || self.replay.kept_steps() > most_steps)
        })
    }

    /// Gives up on the older half of a stall that has grown too long.
    fn give_up_long_stall(&mut self, slice: Slice, observer: &mut impl ReplayObserver) {
        if let Some(stalled_ns) = self.long_stall_ns() {
            let overdue_ns = stalled_ns.midpoint(self.now_ns) + 1;
            (self.matcher).match_calls(&mut self.processes, slice, overdue_ns, observer);
            self.hand_over();
            self.catch_up(observer);
        }
    }
}
