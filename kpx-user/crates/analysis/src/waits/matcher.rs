//! Takes a slice of time from its calls to the steps and the match results that the replay needs.

use super::coverage::{CoverageSpan, CoverageView};
use super::decoder::{self, DecoderContext, Requests};
use super::kinds::CallKinds;
use super::matching::{
    CallEntry, Collectives, Mailbox, MatchContext, MatchQueues, Operations, Targets,
};
use super::observer::ReplayObserver;
use super::processes::ProcessTable;
use super::replay::{CallingThread, NO_SPAN, Replay};
use super::resolver::CommunicatorResolver;
use super::results::Activity;

/// A span of time in which what is seen does not change.
#[derive(Clone, Copy)]
pub struct Slice {
    pub view: CoverageView,
    pub until_ns: u64,
}

#[derive(Clone, Default)]
pub struct Matcher {
    pub kinds: CallKinds,
    pub communicators: CommunicatorResolver,
    /// These two are by process.
    requests: Vec<Requests>,
    mailboxes: Vec<Mailbox>,
    pub operations: Operations,
    pub queues: MatchQueues,
    pub collectives: Collectives,
    targets: Targets,
    /// Numbered as the replay numbers them.
    pub threads: Vec<CallingThread>,
    /// The latest span in which everything is seen, and its number in the replay.
    span: Option<(u32, CoverageSpan)>,
    forgotten_ns: u64,
}

impl Matcher {
    /// Returns the number of calls.
    pub fn take_calls(
        &mut self,
        processes: &mut ProcessTable,
        Slice { view, until_ns }: Slice,
        observer: &mut impl ReplayObserver,
    ) -> usize {
        if view.everything.is_seen {
            let number = self.span.map_or(0, |(number, last)| {
                number + u32::from(last.from_ns != view.everything.from_ns)
            });
            self.span = Some((number, view.everything));
        }
        if self.threads.is_empty() {
            return 0;
        }
        self.operations.tidy();
        let mut context = DecoderContext {
            kinds: &self.kinds,
            directory: &processes.directory,
            communicators: &self.communicators,
            operations: &mut self.operations,
            queues: &mut self.queues,
            collectives: &mut self.collectives,
            targets: &mut self.targets,
            span: self.span.map_or(NO_SPAN, |it| it.0),
            threads: &mut self.threads,
            observer,
            view,
        };
        let count = processes.list.len();
        self.requests.resize_with(count, Requests::default);
        self.mailboxes.resize_with(count, Mailbox::default);
        let pending = self.requests.iter_mut().zip(&mut self.mailboxes);
        (processes.list.iter_mut().zip(0..).zip(pending))
            .map(|(process, pending)| decoder::take_calls(&mut context, process, pending, until_ns))
            .sum()
    }

    /// What began before `overdue_ns`, and still has no partner, is given up.
    pub fn match_calls(
        &mut self,
        processes: &mut ProcessTable,
        Slice { view, until_ns }: Slice,
        overdue_ns: u64,
        observer: &mut impl ReplayObserver,
    ) {
        let operations = &mut self.operations;
        operations.log.is_on = observer.wants_matches();
        for (mailbox, index) in self.mailboxes.iter_mut().zip(0..) {
            let receiver = (index, processes.list[index as usize].is_threaded);
            mailbox.place(operations, overdue_ns, |posted, operations| {
                self.queues.receive(posted, receiver, operations);
            });
        }
        let preempted_ns = |thread: u32, from_ns, to_ns| {
            let Some(thread) = self.threads.get(thread as usize) else {
                return 0;
            };
            (thread.absences.within(from_ns, to_ns))
                .filter(|it| matches!(it.activity.kind, Activity::Preempted | Activity::Tracing))
                .fold(0, |sum: u64, it| {
                    sum.saturating_add(it.overlap_ns(from_ns, to_ns))
                })
        };
        let context = |is_last| MatchContext {
            now_ns: until_ns,
            overdue_ns,
            is_last,
            processes: &processes.list,
            mailboxes: &self.mailboxes,
            preempted_ns: &preempted_ns,
        };
        let ends_messages = until_ns >= view.messages.to_ns;
        self.queues.advance(&context(ends_messages), operations);
        let ends_collectives = until_ns >= view.collectives.to_ns;
        self.collectives
            .advance(&context(ends_collectives), ends_messages, operations);
        let latest_step = |process: u32| {
            let thread = processes.list[process as usize].cursors.first()?.thread;
            Some(CallEntry {
                time_ns: 0,
                thread,
                step: self.threads[thread as usize].next_step,
            })
        };
        self.targets
            .advance(&context(ends_messages), latest_step, operations);
        observer.take_matches(operations);
        operations.log.clear();
        for (index, process) in processes.list.iter_mut().enumerate() {
            process.uncertain_spans.clear();
            if ends_messages && index < self.mailboxes.len() {
                self.mailboxes[index].clear(operations);
                self.requests[index].abandon(operations);
                (process.traffic.values_mut()).for_each(|sent| sent.lately = 0);
            }
        }
        self.take_results(overdue_ns);
    }

    /// A step that ended before `overdue_ns` goes on without the match results that it lacks.
    pub fn take_results(&mut self, overdue_ns: u64) {
        for thread in &mut self.threads {
            thread.take_results(&mut self.operations, &self.queues, overdue_ns);
        }
    }

    /// Gives the replay all that is ready for it.
    pub fn hand_over(&mut self, replay: &mut Replay, processes: &ProcessTable) {
        if let Some((number, span)) = self.span {
            replay.set_span(number, span);
        }
        let new = &self.threads[replay.threads.len()..];
        (replay.threads).extend(new.iter().map(CallingThread::start_replay));
        for (own, thread) in self.threads.iter_mut().zip(&mut replay.threads) {
            own.hand_over(thread);
            thread.clock.began_ns = processes.list[own.process as usize].began_ns();
        }
        self.collectives.hand_over(&mut replay.instances);
    }

    /// Lets go of what the replay is done with.
    pub fn follow(&mut self, replay: &mut Replay) {
        (self.operations.left_instances).append(&mut replay.left_instances);
        let settled_ns = replay.path.settled_ns;
        if std::mem::replace(&mut self.forgotten_ns, settled_ns) != settled_ns {
            (self.threads.iter_mut()).for_each(|it| it.forget_until(settled_ns));
        }
    }
}
