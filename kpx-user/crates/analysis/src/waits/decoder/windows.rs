//! Follows one-sided calls through each kind of synchronization.

use kpx_records::calls::WindowCall;
use kpx_records::{NO_PEER, Outcome, RequestChange};

use super::CallDecoder;
use super::requests::{Epochs, Posting, let_go};
use crate::waits::call_cursor::{CallRow, Envelope, RequestRow};
use crate::waits::communicator::{Channel, CommunicatorId};
use crate::waits::directory::ProcessIndex;
use crate::waits::kinds::{Flow, SendMode};
use crate::waits::matching::{CallEntry, Lock, Operation, Release, Side, TargetNeed};
use crate::waits::observer::{Access, Action, PostedOperation, ReplayObserver};
use crate::waits::replay::Completions;

/// A shorter call has waited for nothing worth the search.
const SHORTEST_NS: u64 = 3_000;
const MOST_TARGETS: u32 = 64;

/// A call, with its window and the target that it names.
#[derive(Clone, Copy)]
struct Site<'a> {
    row: &'a CallRow,
    entry: CallEntry,
    window: CommunicatorId,
    target: Option<ProcessIndex>,
}

impl<O: ReplayObserver> CallDecoder<'_, '_, O> {
    pub(super) fn apply_to_window(
        &mut self,
        call: WindowCall,
        row: &CallRow,
        changes: &[RequestRow],
        entry: CallEntry,
        needed: &mut Completions,
    ) {
        let has_succeeded = row.outcome != Outcome::Failed;
        // An earlier release recorded no window.
        if call == WindowCall::Transfer
            && has_succeeded
            && row.communicator != 0
            && row.send.peer != NO_PEER
        {
            for (bytes, is_fetched) in [(row.send.bytes, false), (row.receive.bytes, true)]
                .into_iter()
                .filter(|it| it.0 != 0)
            {
                self.count_message(
                    row.communicator,
                    Envelope { bytes, ..row.send },
                    is_fetched,
                    row,
                );
            }
        }
        let request = changes.iter().find(|it| it.change == RequestChange::Posted);
        let site = self.site(row, entry).filter(|_| has_succeeded);
        let mut postings = Vec::from_iter((call == WindowCall::Fence).then(|| {
            // Assertions allow a fence to return at once.
            let flow = if row.send.tag == 0 {
                Flow::Barrier
            } else {
                Flow::AmongSome
            };
            self.post_collective(flow, row, None, entry)
        }));
        match site {
            Some(site) => self.synchronize(call, site, (changes, request.is_some()), &mut postings),
            None if call == WindowCall::Fence => {}
            None => postings.push(Posting::UNKNOWN),
        }
        match request {
            Some(request) => self.await_all(request.request, postings, row),
            None if row.outcome == Outcome::Unfinished => self.await_all(0, postings, row),
            None => self.complete_all(postings, row, entry, needed),
        }
    }

    /// `None` unless the call is followed, and its window and its target are known.
    fn site<'a>(&self, row: &'a CallRow, entry: CallEntry) -> Option<Site<'a>> {
        let (_, window) = (self.communicator(row.communicator, row))
            .filter(|_| self.follows(self.context.view.messages, row))?;
        let target = match row.send.peer {
            NO_PEER => None,
            peer => Some(
                self.context
                    .directory
                    .find(self.process.job, window.world_rank(peer)?)?,
            ),
        };
        Some(Site {
            row,
            entry,
            window: window.identity?,
            target,
        })
    }

    /// Of a lock. It may be on all the window's ranks, of which the first few have to stand for the rest.
    fn targets_of(&self, site: Site) -> Vec<Option<ProcessIndex>> {
        let window = self
            .communicator(site.row.communicator, site.row)
            .filter(|_| site.target.is_none());
        let find = |rank| {
            self.context
                .directory
                .find(self.process.job, window?.1.world_rank(rank)?)
        };
        let ranks = window.map_or(0, |it| it.1.size.min(MOST_TARGETS));
        Vec::from_iter(
            (0..ranks as i32)
                .map(find)
                .chain(window.is_none().then_some(site.target)),
        )
    }

    fn epochs(&mut self, site: Site) -> &mut Epochs {
        self.requests
            .epochs
            .entry(site.row.communicator)
            .or_default()
    }

    fn tell(&mut self, site: Site, action: Action) {
        self.context.observer.access(Access {
            window: site.window.number(),
            target: site.target,
            action,
        });
    }

    fn synchronize(
        &mut self,
        call: WindowCall,
        site: Site,
        (changes, has_request): (&[RequestRow], bool),
        postings: &mut Vec<Posting>,
    ) {
        let row = site.row;
        match call {
            WindowCall::Transfer => postings.extend(self.transfer(site, has_request)),
            WindowCall::Fence => {
                self.tell(site, Action::Complete { at_target: false });
                self.epochs(site).unflushed.clear();
            }
            WindowCall::Post => {
                let mut exposure = self.exchange(None, group(changes).as_deref(), site);
                exposure.extend(self.exchange(None, group(changes).as_deref(), site));
                exposure.push(Posting::NOTHING);
                let stale = std::mem::replace(&mut self.epochs(site).exposure, exposure);
                stale
                    .into_iter()
                    .for_each(|it| let_go(it, self.context.operations));
            }
            WindowCall::Wait => {
                postings.append(&mut self.epochs(site).exposure);
                postings.extend(postings.is_empty().then_some(Posting::UNKNOWN));
            }
            WindowCall::Start => {
                let targets = group(changes);
                postings.extend(self.exchange(Some(SendMode::Opening), targets.as_deref(), site));
                self.epochs(site).access = targets;
            }
            WindowCall::Complete => {
                self.tell(site, Action::Complete { at_target: false });
                self.epochs(site).unflushed.clear();
                let targets = self.epochs(site).access.take();
                postings.extend(self.exchange(Some(SendMode::Closing), targets.as_deref(), site));
            }
            WindowCall::Lock => {
                let is_exclusive = row.send.tag == 1;
                let lock = Lock {
                    holder: self.index,
                    target: site.target,
                    is_exclusive,
                    asked_ns: row.start_ns,
                };
                self.epochs(site).locks.insert(site.target, lock);
                self.tell(site, Action::Lock { is_exclusive });
                let targets = self.targets_of(site);
                postings.extend(
                    targets
                        .into_iter()
                        .filter_map(|it| self.need(Site { target: it, ..site }, 0, false)),
                );
            }
            WindowCall::Flush { is_local } => self.flush(site, !is_local, postings),
            WindowCall::Unlock => {
                self.flush(site, true, postings);
                self.tell(site, Action::Unlock);
                if let Some(lock) = self.epochs(site).locks.remove(&site.target) {
                    let release = Release {
                        lock,
                        entry: site.entry,
                        end_ns: row.end_ns,
                    };
                    self.context.targets.release(site.window, release);
                }
            }
            WindowCall::Make | WindowCall::Free | WindowCall::SetInfo | WindowCall::Sync => {}
        }
    }

    /// Posts an empty message to each member of a group, or else a receive from it.
    fn exchange(
        &mut self,
        send: Option<SendMode>,
        group: Option<&[i32]>,
        site: Site,
    ) -> Vec<Posting> {
        let Some(group) = group else {
            return vec![self.miss_partners(Channel::Plain, site.row)];
        };
        let post = |&peer: &i32| {
            self.post_to_partner(
                (send, Channel::Plain),
                Envelope {
                    peer,
                    tag: 0,
                    bytes: 0,
                },
                site.row,
                site.entry,
            )
        };
        group.iter().map(post).collect()
    }

    fn transfer(&mut self, site: Site, has_request: bool) -> Option<Posting> {
        let (target, [sent, received]) =
            (site.target?, [site.row.send.bytes, site.row.receive.bytes]);
        let actions = [(sent, Action::Put(sent)), (received, Action::Get(received))];
        (actions.into_iter().filter(|it| it.0 != 0)).for_each(|it| self.tell(site, it.1));
        let bytes = sent.max(0).saturating_add(received.max(0));
        let unflushed = self.epochs(site).unflushed.entry(target).or_default();
        *unflushed = unflushed.saturating_add(bytes);
        self.need(site, bytes, has_request)
    }

    fn flush(&mut self, site: Site, at_target: bool, postings: &mut Vec<Posting>) {
        self.tell(site, Action::Complete { at_target });
        let unflushed = &mut self.epochs(site).unflushed;
        let targets = match site.target {
            Some(target) => [(target, unflushed.remove(&target).unwrap_or(0))].into(),
            None => std::mem::take(unflushed),
        };
        let bytes = targets
            .values()
            .fold(0, |sum: i64, &it| sum.saturating_add(it));
        let need = |target| {
            self.need(
                Site {
                    target: Some(target),
                    ..site
                },
                bytes,
                false,
            )
        };
        postings.extend(targets.into_keys().filter_map(need));
    }

    /// What the call, or its request, may wait for while so many bytes move.
    fn need(&mut self, site: Site, bytes: i64, has_request: bool) -> Option<Posting> {
        (has_request || site.row.end_ns - site.row.start_ns >= SHORTEST_NS).then_some(())?;
        let locks = &self.epochs(site).locks;
        let lock = locks.get(&site.target).or(locks.get(&None)).copied();
        let mut operation = Operation::new(Side::Target, site.entry, site.row.end_ns);
        operation.bytes = bytes;
        let outgoing = self.context.operations.add(operation);
        self.context
            .observer
            .post(outgoing, PostedOperation::Target { has_request });
        self.context.targets.need(TargetNeed {
            operation: outgoing,
            window: site.window,
            target: site.target.filter(|&it| it != self.index),
            lock,
        });
        Some(Posting {
            outgoing,
            ..Posting::NOTHING
        })
    }
}

/// `None` if it is not known.
fn group(changes: &[RequestRow]) -> Option<Vec<i32>> {
    let (_end, members) = changes.split_last()?;
    Some(members.iter().map(|it| it.status.peer).collect())
}
