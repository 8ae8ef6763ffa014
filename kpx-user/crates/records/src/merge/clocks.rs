//! Puts the hosts' times on the first host's clock.
//!
//! Every piece of evidence bounds the offset between two clocks at one time: a question to the front
//! end, which was answered before the answer came; and a collective call, which no rank leaves
//! before all have entered. The bounds of each stretch of time are intersected, and the offset is
//! interpolated between the stretches, which follows any drift.

use crate::{Clock, Header};

const STRETCH_NS: i64 = 2_000_000_000;
/// How fast a clock may drift while it is steered, in parts of a million.
const MOST_DRIFT_PPM: i64 = 100;
/// What is assumed of wall clocks, where the hosts' clocks were not compared.
pub const WALL_CLOCK_ERROR_NS: i64 = 10_000_000;
/// A stretch whose answers all came this much later than usual was congested.
const CONGESTED: i64 = 4;
/// Keeps sums of times from a damaged file within range.
const LATEST_NS: u64 = 1 << 60;

pub fn signed(time_ns: u64) -> i64 {
    time_ns.min(LATEST_NS) as i64
}

/// At `time_ns`, what has to be added to one clock to get another.
#[derive(Clone, Copy, Debug)]
struct OffsetBounds {
    time_ns: i64,
    low_ns: i64,
    high_ns: i64,
}

impl OffsetBounds {
    fn middle_ns(self) -> i64 {
        self.low_ns.midpoint(self.high_ns)
    }

    fn error_ns(self) -> i64 {
        (self.high_ns - self.low_ns + 1) / 2
    }

    /// The same knowledge, at another time.
    fn at(self, time_ns: i64) -> Self {
        let slack_ns = (time_ns - self.time_ns).abs() / 1_000_000 * MOST_DRIFT_PPM;
        Self {
            time_ns,
            low_ns: self.low_ns - slack_ns,
            high_ns: self.high_ns + slack_ns,
        }
    }

    /// Ignores evidence that contradicts it.
    fn narrowed(self, other: Self) -> Self {
        let other = other.at(self.time_ns);
        let both = Self {
            low_ns: self.low_ns.max(other.low_ns),
            high_ns: self.high_ns.min(other.high_ns),
            ..self
        };
        if both.low_ns <= both.high_ns {
            both
        } else {
            self
        }
    }
}

/// A rank's entry into and exit from a synchronising call on `MPI_COMM_WORLD`.
pub type SyncSpan = [i64; 2];

/// Maps one clock to another. Its knots are in the order of their times, and never none.
#[derive(Clone, Debug)]
pub struct ClockMapping(Vec<OffsetBounds>);

impl ClockMapping {
    pub fn identity() -> Self {
        Self(vec![OffsetBounds {
            time_ns: 0,
            low_ns: 0,
            high_ns: 0,
        }])
    }

    pub fn to_wall_clock(header: &Header) -> Self {
        // The epoch is moved so that the offset stays well within range.
        let offset_ns =
            signed(header.start_unix_ns / 2) * 2 - signed(header.start_ns) - LATEST_NS as i64;
        let error_ns = WALL_CLOCK_ERROR_NS / 2;
        Self(vec![OffsetBounds {
            time_ns: signed(header.start_ns),
            low_ns: offset_ns - error_ns,
            high_ns: offset_ns + error_ns,
        }])
    }

    pub fn to_front_end(readings: &[Clock]) -> Option<Self> {
        let bounds = |it: &Clock| {
            let [asked, answered, reference] =
                [it.asked_ns, it.answered_ns, it.reference_ns].map(signed);
            (asked <= answered).then_some(OffsetBounds {
                time_ns: asked.midpoint(answered),
                low_ns: reference - answered,
                high_ns: reference - asked,
            })
        };
        let mut knots = Self::through(readings.iter().filter_map(bounds).collect())?.0;
        let mut errors_ns: Vec<i64> = knots.iter().map(|it| it.error_ns()).collect();
        errors_ns.sort_unstable();
        knots.retain(|it| {
            it.error_ns() <= errors_ns[(errors_ns.len() - 1) / 2].saturating_mul(CONGESTED)
        });
        Some(Self(knots))
    }

    /// From the same synchronising calls on two hosts, in order. `None` if there are none, or they contradict
    /// each other and so are not the same.
    pub fn between(own: &[SyncSpan], theirs: &[SyncSpan]) -> Option<Self> {
        let bounds =
            |(&[entry, exit], &[their_entry, their_exit]): (&SyncSpan, &SyncSpan)| OffsetBounds {
                time_ns: exit,
                low_ns: their_entry - exit,
                high_ns: their_exit - entry,
            };
        let all = Vec::from_iter(own.iter().zip(theirs).map(bounds));
        let mapping = Self::through(all.clone())?;
        let agrees = |it: &OffsetBounds| {
            let known = mapping.0[0].at(it.time_ns);
            it.low_ns <= known.high_ns && known.low_ns <= it.high_ns
        };
        all.iter().all(agrees).then_some(mapping)
    }

    /// Each stretch gets a knot, at its tightest bounds.
    fn through(mut all: Vec<OffsetBounds>) -> Option<Self> {
        all.sort_by_key(|it| it.time_ns);
        let first_ns = all.first()?.time_ns;
        let stretch = |it: &OffsetBounds| (it.time_ns - first_ns) / STRETCH_NS;
        let knot = |bounds: &[OffsetBounds]| {
            let tightest = *bounds.iter().min_by_key(|it| it.error_ns())?;
            Some(
                bounds
                    .iter()
                    .copied()
                    .fold(tightest, OffsetBounds::narrowed),
            )
        };
        let mut knots: Vec<OffsetBounds> = all
            .chunk_by(|a, b| stretch(a) == stretch(b))
            .filter_map(knot)
            .collect();
        // Close knots would turn their errors into a steep drift.
        knots.dedup_by(|later, earlier| {
            let is_close = later.time_ns - earlier.time_ns < STRETCH_NS / 4;
            if is_close {
                *earlier = earlier.narrowed(*later);
            }
            is_close
        });
        Some(Self(knots))
    }

    fn bounds(&self, time_ns: i64) -> OffsetBounds {
        let next = self.0.partition_point(|it| it.time_ns <= time_ns);
        let (before, after) = (
            self.0[next.saturating_sub(1)],
            self.0[next.min(self.0.len() - 1)],
        );
        let share =
            (time_ns - before.time_ns) as f64 / (after.time_ns - before.time_ns).max(1) as f64;
        let between = |from: i64, to: i64| from + ((to - from) as f64 * share) as i64;
        OffsetBounds {
            time_ns,
            low_ns: between(before.low_ns, after.low_ns),
            high_ns: between(before.high_ns, after.high_ns),
        }
    }

    pub fn map(&self, time_ns: u64) -> u64 {
        let time_ns = signed(time_ns);
        (time_ns + self.bounds(time_ns).middle_ns()).max(0) as u64
    }

    pub fn error_ns(&self) -> u64 {
        self.0.iter().map(|it| it.error_ns()).max().unwrap_or(0) as u64
    }

    /// In parts of a million; `None` if the errors could hide a whole one.
    pub fn drift_ppm(&self) -> Option<f64> {
        let (first, last) = (self.0.first()?, self.0.last()?);
        let millions = (last.time_ns - first.time_ns) as f64 / 1e6;
        let is_resolved =
            millions * MOST_DRIFT_PPM as f64 / 10.0 > (first.error_ns() + last.error_ns()) as f64;
        is_resolved.then(|| (first.middle_ns() - last.middle_ns()) as f64 / millions)
    }

    /// From two mappings to the same clock, the one from this one's clock to the other's.
    pub fn relative_to(&self, other: &Self) -> Self {
        let knot = |own: &OffsetBounds| {
            let theirs = other.bounds(own.time_ns + own.middle_ns() - other.0[0].middle_ns());
            OffsetBounds {
                time_ns: own.time_ns,
                low_ns: own.low_ns - theirs.high_ns,
                high_ns: own.high_ns - theirs.low_ns,
            }
        };
        Self(self.0.iter().map(knot).collect())
    }

    /// Both lists are in order. A span counts only where the clocks leave it a single partner.
    pub fn tightened(self, own: &[SyncSpan], theirs: &[SyncSpan]) -> Self {
        let evidence = |&[entry, exit]: &SyncSpan| {
            let known = self.bounds(exit);
            let first = theirs.partition_point(|it| it[1] < entry + known.low_ns);
            let after = theirs.partition_point(|it| it[0] <= exit + known.high_ns);
            let &[[their_entry, their_exit]] = theirs.get(first..after)? else {
                return None;
            };
            Some(known.narrowed(OffsetBounds {
                time_ns: exit,
                low_ns: their_entry - exit,
                high_ns: their_exit - entry,
            }))
        };
        let all = own
            .iter()
            .filter_map(evidence)
            .chain(self.0.iter().copied());
        Self::through(all.collect()).unwrap_or(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// The front end's clock is 5 s ahead, and 50 ppm faster.
    fn truth(time_ns: u64) -> u64 {
        5 * SECOND + time_ns + time_ns / 20_000
    }

    /// The way there takes 30 µs, and the way back 170 µs or, for a time, far longer.
    fn compared() -> ClockMapping {
        let reading = |second: u64| Clock {
            asked_ns: second * SECOND,
            reference_ns: truth(second * SECOND + 30_000),
            answered_ns: second * SECOND
                + if (20..30).contains(&second) {
                    80_000_000
                } else {
                    200_000
                },
        };
        ClockMapping::to_front_end(&(1..=60).map(reading).collect::<Vec<_>>()).unwrap()
    }

    #[track_caller]
    fn assert_within_its_error(mapping: &ClockMapping, most_ns: u64) {
        assert!(mapping.error_ns() <= most_ns, "{mapping:?}");
        for time_ns in (2..58).map(|second| second * SECOND + 7) {
            assert!(
                mapping.map(time_ns).abs_diff(truth(time_ns)) <= mapping.error_ns(),
                "{time_ns}"
            );
        }
    }

    #[test]
    fn offset_and_drift_are_found_through_congestion() {
        assert_within_its_error(&compared(), 100_000);
        assert!((compared().drift_ppm().unwrap() + 50.0).abs() < 1.0);
    }

    #[test]
    fn collective_calls_tighten_the_bounds() {
        // The two ranks take turns at being last, and leave 5 µs after that.
        let sync_span = |round: u64, is_last: bool, clock: fn(u64) -> u64| {
            let time_ns = SECOND + round * 10_000_000;
            [
                time_ns - if is_last { 0 } else { 3_000_000 },
                time_ns + 5_000,
            ]
            .map(|it| clock(it) as i64)
        };
        let own: Vec<_> = (0..5900)
            .map(|it| sync_span(it, it % 2 == 0, |time| time))
            .collect();
        let theirs: Vec<_> = (0..5900)
            .map(|it| sync_span(it, it % 2 == 1, truth))
            .collect();
        assert_within_its_error(&compared().tightened(&own, &theirs), 10_000);
    }
}
