//! When calls went unseen: before the attach, while probes were shed, and when events were lost
//! or their records dropped.

use kpx_records::{CallGap, Coverage};

use super::kinds::CallKinds;

/// The governor makes three in two seconds, so this lasts a day. With the replay's spans,
/// they then take some 20 MiB.
const MOST_GAPS: usize = 1 << 17;

/// A longest span that is seen throughout, or not at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CoverageSpan {
    pub is_seen: bool,
    pub from_ns: u64,
    pub to_ns: u64,
}

impl CoverageSpan {
    #[inline]
    pub fn sees(self, from_ns: u64, to_ns: u64) -> bool {
        self.is_seen && self.from_ns <= from_ns && to_ns <= self.to_ns
    }
}

/// In order, and apart. The last one may have no end yet.
#[derive(Clone, Default)]
pub struct CoverageGaps(Vec<(u64, u64)>);

impl CoverageGaps {
    /// A gap that comes out of order swallows the later ones, which errs on the safe side.
    fn add(&mut self, mut from_ns: u64, mut to_ns: u64) {
        while let Some(last) = self.0.pop_if(|last| last.1 >= from_ns) {
            (from_ns, to_ns) = (from_ns.min(last.0), to_ns.max(last.1));
        }
        if from_ns < to_ns {
            self.0.push((from_ns, to_ns));
        }
    }

    fn set(&mut self, time_ns: u64, is_unseen: bool) {
        if is_unseen {
            self.add(time_ns, u64::MAX);
        } else if let Some((from_ns, _)) = self.0.pop_if(|last| last.1 == u64::MAX) {
            self.add(from_ns, time_ns);
        }
    }

    #[inline]
    pub fn around(&self, time_ns: u64) -> CoverageSpan {
        let next = self.0.partition_point(|gap| gap.1 <= time_ns);
        match self.0.get(next) {
            Some(&(from_ns, to_ns)) if from_ns <= time_ns => CoverageSpan {
                is_seen: false,
                from_ns,
                to_ns,
            },
            later => CoverageSpan {
                is_seen: true,
                from_ns: next.checked_sub(1).map_or(0, |last| self.0[last].1),
                to_ns: later.map_or(u64::MAX, |gap| gap.0),
            },
        }
    }

    /// The parts of a span that were seen.
    pub fn seen(&self, mut from_ns: u64, to_ns: u64) -> impl Iterator<Item = (u64, u64)> {
        std::iter::from_fn(move || {
            while from_ns < to_ns {
                let span = self.around(from_ns);
                let part = (from_ns, span.to_ns.min(to_ns));
                from_ns = part.1;
                if span.is_seen {
                    return Some(part);
                }
            }
            None
        })
    }

    /// 1 for an empty span.
    pub fn share_seen(&self, from_ns: u64, to_ns: u64) -> f64 {
        let seen_ns: u64 = self.seen(from_ns, to_ns).map(|(from, to)| to - from).sum();
        if from_ns < to_ns {
            seen_ns as f64 / (to_ns - from_ns) as f64
        } else {
            1.0
        }
    }
}

#[derive(Clone, Default)]
pub struct ProbeCoverage {
    pub messages: CoverageGaps,
    pub collectives: CoverageGaps,
    /// Frees of communicators, without which a handle may mean another one.
    pub frees: CoverageGaps,
    /// The gaps of all the others.
    pub everything: CoverageGaps,
    /// Only where the recording lacks single calls that were probed.
    pub dropped: CoverageGaps,
    has_ended: bool,
    /// Whether it ended for having too many gaps.
    pub has_overflowed: bool,
}

/// What is seen at one time.
#[derive(Clone, Copy, Default)]
pub struct CoverageView {
    pub messages: CoverageSpan,
    pub collectives: CoverageSpan,
    pub frees: CoverageSpan,
    pub everything: CoverageSpan,
}

impl ProbeCoverage {
    pub fn take_coverage(&mut self, change: &Coverage, kinds: &CallKinds) {
        if self.has_ended {
            return;
        }
        let shed = || change.shed_calls.iter().map(|&call| kinds.of(call));
        let messages = shed().any(|kind| kind.hides_messages);
        let collectives = shed().any(|kind| kind.hides_collectives());
        let frees = shed().any(|kind| kind.frees);
        self.messages.set(change.time_ns, messages);
        self.collectives.set(change.time_ns, collectives);
        self.frees.set(change.time_ns, frees);
        self.everything.set(change.time_ns, messages || collectives);
        self.end_if_too_many(change.time_ns);
    }

    pub fn miss(&mut self, from_ns: u64, to_ns: u64) {
        for gaps in [
            &mut self.messages,
            &mut self.collectives,
            &mut self.everything,
        ] {
            gaps.add(from_ns, to_ns);
        }
    }

    /// For lost events, which may have been of any kind.
    pub fn lose(&mut self, from_ns: u64, to_ns: u64) {
        self.miss(from_ns, to_ns);
        self.frees.add(from_ns, to_ns);
        self.end_if_too_many(from_ns);
    }

    /// For calls that the recording lacks. Nothing changes before `earliest_ns`.
    pub fn take_call_gap(&mut self, gap: CallGap, earliest_ns: u64) {
        let from_ns = gap.from_ns.max(earliest_ns);
        if gap.to_ns == u64::MAX {
            self.end(from_ns);
        }
        // Every `Progress` repeats the gap, which would swallow what has been seen since.
        let is_seen = |gaps: &CoverageGaps| gaps.seen(from_ns, gap.to_ns).next().is_some();
        if [&self.messages, &self.collectives, &self.frees]
            .into_iter()
            .any(is_seen)
        {
            self.lose(from_ns, gap.to_ns);
        }
        let is_full = self.dropped.0.len() >= MOST_GAPS;
        self.dropped
            .add(gap.from_ns, if is_full { u64::MAX } else { gap.to_ns });
    }

    /// Gaps cannot be summed up instead, since the window that cuts them is known only at the end.
    fn end_if_too_many(&mut self, time_ns: u64) {
        let lists = [
            &self.messages,
            &self.collectives,
            &self.frees,
            &self.everything,
        ];
        if lists.iter().any(|gaps| gaps.0.len() > MOST_GAPS) {
            self.end(time_ns);
            self.frees.add(time_ns, u64::MAX);

            self.has_overflowed = true;
        }
    }

    /// No single calls are kept from this time on.
    pub fn end(&mut self, time_ns: u64) {
        self.miss(time_ns, u64::MAX);
        self.has_ended = true;
    }

    /// Since when the calls that led up to a time were seen: all of them, or else those of one class.
    pub fn known_from_ns(&self, time_ns: u64) -> u64 {
        let classes = [&self.messages, &self.collectives].map(|it| it.around(time_ns));
        let seen = classes.iter().filter(|it| it.is_seen);
        seen.map(|it| it.from_ns).max().unwrap_or(time_ns)
    }

    pub fn view(&self, time_ns: u64) -> CoverageView {
        CoverageView {
            messages: self.messages.around(time_ns),
            collectives: self.collectives.around(time_ns),
            frees: self.frees.around(time_ns),
            everything: self.everything.around(time_ns),
        }
    }
}

impl CoverageView {
    /// When what is seen next changes.
    pub fn until_ns(&self) -> u64 {
        let spans = [self.messages, self.collectives, self.frees, self.everything];
        spans.iter().fold(u64::MAX, |end, it| end.min(it.to_ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_reported_late_joins_the_gaps_that_it_touches() {
        let mut gaps = CoverageGaps::default();
        for (time_ns, is_unseen) in [(10, true), (20, false), (30, true), (40, false), (70, true)] {
            gaps.set(time_ns, is_unseen);
        }
        gaps.add(35, 80);
        gaps.set(90, false);
        let seen: Vec<_> = gaps.seen(5, 100).collect();
        assert_eq!(seen, [(5, 10), (20, 30), (90, 100)]);
        assert_eq!(gaps.share_seen(0, 100), 0.3);
    }
}
