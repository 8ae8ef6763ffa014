//! Divides a site's time in the calls that came between the windows.
//!
//! The windows stand for those calls only if they are like them. Otherwise the samples do, and
//! without samples the time stays unexplained.

use kpx_records::calls::{Mode, WindowCall};

use super::split::{Delay, SiteSplit, SiteWait, SplitInputs};
use crate::sampled_waits::{SiteId, SiteSamples};
use crate::stats::{ranked, total};
use crate::time::seconds;
use crate::waits::kinds::{CallKind, Flow, Role};
use crate::waits::replay::{SiteTimes, WaitCause};
use crate::waits::results::{Activity, WaitKind};

/// Windows are better than samples if they hold so many of the site's calls, explain this share
/// of their time, and give the site a share of the run that is right within this factor.
const FEWEST_CALLS: u64 = 32;
const LEAST_EXPLAINED: f64 = 0.9;
const ALIKE_WITHIN: f64 = 3.0;
/// Beyond this factor they say nothing of the rest.
const USABLE_WITHIN: f64 = 10.0;
/// The probes' cost is an estimate, and is taken to leave the program this share of a window.
const LEAST_UNPROBED: f64 = 0.1;

/// What is known of one rank's calls at one site.
pub struct UnseenCalls<'a> {
    pub inputs: &'a SplitInputs<'a>,
    pub kind: CallKind,
    /// Those that were followed.
    pub seen: &'a [&'a SiteTimes],
    /// Those that were not.
    pub samples: &'a [(SiteId, &'a SiteSamples)],
    /// Of the window.
    pub seen_share: f64,
    /// What the probes of all its calls cost the rank.
    pub probes_s: f64,
}

impl UnseenCalls<'_> {
    pub fn seen_s(&self, part: fn(&SiteTimes) -> u64) -> f64 {
        total(self.seen.iter().map(|it| seconds(part(it))))
    }

    /// Adds all but the transfer in `unseen_s` to the split.
    pub fn divide(&self, unseen_s: f64, split: &mut SiteSplit) {
        let own_s =
            self.seen_s(|it| it.own_ns) - total(self.causes(true).map(|it| it.time_ns)) / 1e9;
        let is_explained = self.seen_s(|it| it.unknown_ns) < (1.0 - LEAST_EXPLAINED) * own_s;
        let calls: u64 = self.seen.iter().map(|it| it.calls).sum();
        let difference = self.difference(own_s, unseen_s);
        let is_typical = is_explained && calls >= FEWEST_CALLS && difference <= ALIKE_WITHIN;
        match self.usual_wait() {
            _ if self.kind.role == Role::Opaque => split.time.unknown_s += unseen_s,
            _ if split.is_polling && is_explained => self.by_windows(unseen_s / own_s, split),
            _ if split.is_polling => split.time.polling_s += unseen_s,
            None => {}
            Some(kind) if !is_typical && !self.samples.is_empty() => {
                self.by_samples(unseen_s, kind, split)
            }
            _ if difference <= USABLE_WITHIN => self.by_windows(unseen_s / own_s, split),
            _ => split.time.unknown_s += unseen_s,
        }
    }

    /// Those that are the tracer's doing, or the others. It is busiest in its windows, which says
    /// nothing of the time between them.
    fn causes(&self, of_tracer: bool) -> impl Iterator<Item = &WaitCause> {
        (self.seen.iter().flat_map(|it| &it.causes))
            .filter(move |it| self.inputs.is_for_tracer(it) == of_tracer)
    }

    /// By what factor the site's share of the windows differs from its share of the rest.
    fn difference(&self, own_s: f64, unseen_s: f64) -> f64 {
        if own_s <= 0.0 {
            return f64::INFINITY;
        }
        let window_s = self.inputs.window.seconds();
        let windows_s = self.seen_share * window_s;
        let between = unseen_s / (window_s - windows_s);
        // What the probes took is known roughly, so the windows have the benefit of the doubt.
        let unprobed_s = (windows_s - self.probes_s).max(LEAST_UNPROBED * windows_s);
        let most = self.seen_s(|it| it.measured_ns) / unprobed_s;
        (own_s / windows_s / between).max(between / most)
    }

    /// `None` for a call that never waits.
    fn usual_wait(&self) -> Option<WaitKind> {
        if self.kind.mode != Mode::Blocking || self.kind.starts_requests {
            return None;
        }
        let by_call = match self.kind.role {
            Role::Collective(Flow::FromRoot) => WaitKind::LateBroadcast,
            Role::Collective(Flow::ToRoot { .. }) => WaitKind::EarlyReduce,
            Role::Collective(_) | Role::Neighbours | Role::Window(WindowCall::Fence) => {
                WaitKind::WaitAtCollective
            }
            Role::Window(WindowCall::Start) => WaitKind::LatePost,
            Role::Window(WindowCall::Wait) => WaitKind::LateComplete,
            Role::Window(WindowCall::Post) => return None,
            Role::Window(_) => WaitKind::LateTarget,
            Role::Message {
                receives: false, ..
            } => WaitKind::LateReceiver,
            Role::Message { .. } | Role::Probe { .. } | Role::Requests => WaitKind::LateSender,
            _ => return None,
        };
        let kinds = ranked(self.causes(false).map(|it| (it.kind, it.time_ns)));
        Some(kinds.first().map_or(by_call, |it| it.0))
    }

    fn by_windows(&self, scale: f64, split: &mut SiteSplit) {
        let waits = self.inputs.waits;
        // The windows' few samples do not tell what a rank computed between them.
        let between = |(_, origin): (u32, u32)| {
            let origin = &waits.replay.origins.list[origin as usize];
            let process = waits.replay.threads[origin.thread as usize].process;
            let process = waits.processes.list[process as usize].id;
            (origin.activity.kind == Activity::Compute).then_some(Delay::Scaled { process })
        };
        split.add_waits(self.causes(false).map(|cause| {
            let wait = self.inputs.wait(cause, scale);
            let delay = cause.source.and_then(between).or(wait.delay);
            SiteWait { delay, ..wait }
        }));
        split.time.polling_s += scale * self.seen_s(|it| it.polling_ns);
        split.time.unknown_s += scale * self.seen_s(|it| it.unknown_ns);
    }

    fn by_samples(&self, unseen_s: f64, kind: WaitKind, split: &mut SiteSplit) {
        let each_s = unseen_s / self.samples.iter().map(|it| it.1.count).sum::<u64>() as f64;
        let (ranks, before_s) = (
            &self.inputs.ranks,
            split.time.waiting_s - split.for_tracer_s,
        );
        for &(waited_at, samples) in self.samples {
            split.add_waits(samples.waits.iter().map(|(&(late, activity), &count)| {
                let caused_by = late.and_then(|it| ranks.get(&it).copied());
                SiteWait {
                    kind,
                    // With more ranks, the delay may have come through others.
                    waited_for: caused_by.filter(|_| ranks.len() == 2),
                    caused_by,
                    delay: late
                        .zip(activity)
                        .map(|(process, activity)| Delay::Sampled {
                            process,
                            waited_at,
                            activity,
                        }),
                    is_for_tracer: activity == Some(Activity::Tracing),
                    time_s: each_s * count as f64,
                }
            }));
        }
        split.sampled_s = split.time.waiting_s - split.for_tracer_s - before_s;
    }
}
