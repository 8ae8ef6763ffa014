//! Finds how far apart the counts of two sides are, after a gap.
//!
//! Each side has an unbroken sequence of operations, and `right[j]` belongs to `left[j + offset]`.
//! An operation that needs its partner cannot end before the partner begins. So the right side's
//! bound the offset from above and the left side's from below, and where the bounds meet it is proven.
//!
//! Eager messages give the upper bound only: it is the offset at which the queue was once empty.
//! That is accepted on evidence that it was. A receive that runs idle until a send begins, and then
//! ends, had no earlier message to take:
//!
//! ```text
//! left   --------------------|send|------
//! right  ---|receive                |----
//!           |<---- idle ---->|<after>
//! ```
//! A call that is held up for another reason ends so soon after a send with a chance of about
//! after / idle. The bits of those chances add up, and slow calls that do not fit count against them.

use super::operations::NEVER;

const ENOUGH_BITS: f64 = 10.0;
const MOST_BITS_OF_ONE: f64 = 12.0;
/// For a call that may have waited for another partner, which arrived at about the same time.
const MOST_BITS_IF_SHARED: f64 = 1.25;
/// For a call that ends just after its partner begins. Without a cause, some would end just before.
const CLOSE_CALL_BITS: f64 = 0.25;
const MISFIT_BITS: f64 = 2.0;
/// How much more evidence one offset needs than another.
const DOMINANCE: f64 = 3.0;
/// What a transfer may take, and the least that the probes can resolve.
const PROMPT_NS: u64 = 20_000;
const NS_PER_BYTE: u64 = 2;
const RESOLUTION_NS: u64 = 1_000;
/// Sizes are evidence if they rule out every backlog up to this length.
const BACKLOGS_RULED_OUT: std::ops::RangeInclusive<usize> = 32..=256;

/// How long a thread was kept off its CPU between two times.
pub type PreemptionLookup<'a> = &'a dyn Fn(u32, u64, u64) -> u64;

/// Whether an operation can end before its partner begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MayBlock {
    No,
    /// A send that some libraries buffer.
    Perhaps,
    /// A send that none is known to buffer, or a collective call that need not be a barrier.
    Likely,
    Surely,
}

#[derive(Clone, Copy, Debug)]
pub struct OpTiming {
    pub posted_ns: u64,
    pub blocked_ns: u64,
    pub end_ns: u64,
    pub thread: u32,
    pub may_block: MayBlock,
    /// Whether its call also depends on others.
    pub is_shared: bool,
    pub bytes: u64,
    /// Partners' ranges overlap. They hold a message's possible sizes, or a collective's call and root.
    pub signature: [u64; 2],
}

impl OpTiming {
    pub fn of_call(from_ns: u64, to_ns: u64, call: u32, may_block: MayBlock) -> Self {
        Self {
            posted_ns: from_ns,
            blocked_ns: from_ns,
            end_ns: to_ns,
            thread: 0,
            may_block,
            is_shared: false,
            bytes: 0,
            signature: [call.into(); 2],
        }
    }
}

pub struct Sequence {
    /// In the order of their posting.
    pub timings: Vec<OpTiming>,
    /// Every operation that was posted before this is there.
    pub known_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alignment {
    pub offset: isize,
    pub is_inferred: bool,
}

/// For each operation of `own` that has ended: its place, and that of the last of `other` to have
/// begun by then, or -1.
fn latest_partners<'a>(
    own: &'a Sequence,
    other: &'a Sequence,
    may_block: MayBlock,
) -> impl Iterator<Item = (isize, isize, &'a OpTiming)> {
    let counts = move |timing: &OpTiming| {
        timing.may_block >= may_block && timing.end_ns < other.known_ns.min(NEVER)
    };
    let ended = (0..)
        .zip(&own.timings)
        .filter(move |(_, timing)| counts(timing));
    ended.map(|(place, timing)| {
        let begun = other
            .timings
            .partition_point(|it| it.posted_ns <= timing.end_ns);
        (place, begun as isize - 1, timing)
    })
}

/// The most by which a partner's place can exceed that of an operation of `own`.
pub fn bound(own: &Sequence, other: &Sequence, may_block: MayBlock) -> Option<isize> {
    let leads = latest_partners(own, other, may_block).map(|(place, latest, _)| latest - place);
    leads.min()
}

/// When the queue was empty, if the partners of `own` do `lead` by as much as they can: at the end of
/// each call during which its partner began.
pub fn empty_times_ns<'a>(
    own: &'a Sequence,
    other: &'a Sequence,
    lead: isize,
) -> impl Iterator<Item = u64> {
    latest_partners(own, other, MayBlock::Surely).filter_map(move |(place, latest, timing)| {
        let partner = other.timings.get(usize::try_from(latest).ok()?)?;
        (latest - place == lead && partner.posted_ns > timing.blocked_ns).then_some(timing.end_ns)
    })
}

/// The evidence, in bits, that the partners of `own` do `lead` by as much as they can.
fn evidence(own: &Sequence, other: &Sequence, lead: isize, preempted_ns: PreemptionLookup) -> f64 {
    let (mut bits, mut most) = (0.0_f64, 0.0_f64);
    for (place, latest, timing) in latest_partners(own, other, MayBlock::Perhaps) {
        let begun_ns =
            |place: isize| Some(other.timings.get(usize::try_from(place).ok()?)?.posted_ns);
        let on_cpu_ns = |from_ns: u64, to_ns: u64| {
            let away_ns = preempted_ns(timing.thread, from_ns, to_ns);
            to_ns.saturating_sub(from_ns).saturating_sub(away_ns)
        };
        let release_ns = begun_ns(place + lead).unwrap_or(0).max(timing.blocked_ns);
        let idle_from_ns = begun_ns(place + lead - 1)
            .unwrap_or(0)
            .max(timing.blocked_ns);
        let idle_ns = on_cpu_ns(idle_from_ns, release_ns);
        let after_ns = on_cpu_ns(release_ns, timing.end_ns).max(RESOLUTION_NS);
        let is_tight = idle_ns > 0 && latest - place == lead;
        let transfer_ns = PROMPT_NS.saturating_add(timing.bytes.saturating_mul(NS_PER_BYTE));
        let (idle_ns, after_ns) = (other.timings.get((place + lead) as usize))
            .and_then(|partner| joint_end(timing, partner))
            .filter(|_| idle_ns / 2 < after_ns)
            .unwrap_or((idle_ns, after_ns));
        if idle_ns / 2 >= after_ns {
            let most_bits = if timing.is_shared {
                MOST_BITS_IF_SHARED
            } else {
                MOST_BITS_OF_ONE
            };
            bits += (idle_ns as f64 / after_ns as f64).log2().min(most_bits);
        } else if after_ns > transfer_ns && !timing.is_shared {
            bits = (bits - MISFIT_BITS).max(0.0);
        } else if is_tight && after_ns <= PROMPT_NS {
            bits += CLOSE_CALL_BITS;
        }
        most = most.max(bits);
    }
    most
}

/// A send that is not buffered ends with its receive. Returns for how long both were under way, and
/// how far apart they ended, if that is much less.
fn joint_end(send: &OpTiming, receive: &OpTiming) -> Option<(u64, u64)> {
    let from_ns = send.blocked_ns.max(receive.blocked_ns);
    let together_ns = send.end_ns.min(receive.end_ns).checked_sub(from_ns)?;
    let apart_ns = send.end_ns.abs_diff(receive.end_ns).max(RESOLUTION_NS);
    (send.may_block < MayBlock::Surely && together_ns / 2 >= apart_ns)
        .then_some((together_ns, apart_ns))
}

/// Whether the signatures of all the pairs agree.
pub fn agrees(left: &Sequence, right: &Sequence, offset: isize) -> bool {
    let lefts = left.timings.iter().skip(offset.max(0) as usize);
    let rights = right.timings.iter().skip((-offset).max(0) as usize);
    lefts.zip(rights).all(|(left, right)| {
        left.signature[0] <= right.signature[1] && right.signature[0] <= left.signature[1]
    })
}

fn sizes_single_out(left: &Sequence, right: &Sequence, offset: isize) -> bool {
    let backlogs = (right.timings.len() / 2).min(*BACKLOGS_RULED_OUT.end());
    BACKLOGS_RULED_OUT.contains(&backlogs)
        && (1..=backlogs as isize).all(|backlog| !agrees(left, right, offset - backlog))
}

pub fn align(
    left: &Sequence,
    right: &Sequence,
    preempted_ns: PreemptionLookup,
) -> Option<Alignment> {
    let surely_highest = bound(right, left, MayBlock::Surely);
    let highest = surely_highest.or_else(|| bound(right, left, MayBlock::Likely));
    let [lowest, likely_lowest, perhaps_lowest] =
        [MayBlock::Surely, MayBlock::Likely, MayBlock::Perhaps]
            .map(|may_block| bound(left, right, may_block).map(|lead| -lead));
    if lowest.zip(highest).is_some_and(|(low, high)| low > high) {
        return None;
    }
    let is_proven = surely_highest.is_some() && lowest == highest;
    let offset = if is_proven || highest.is_some() && likely_lowest == highest {
        highest?
    } else {
        // A send can also be held up by full buffers, but then not every one overlaps a receive.
        let waits_at = perhaps_lowest.filter(|&low| [lowest, highest].contains(&Some(low)));
        let for_high = highest.map_or(0.0, |high| evidence(right, left, high, preempted_ns));
        let for_low = waits_at.map_or(0.0, |low| evidence(left, right, -low, preempted_ns));
        let wins = |bits: f64, other: f64| {
            bits >= ENOUGH_BITS && (waits_at == highest || bits >= DOMINANCE * other)
        };
        if wins(for_high, for_low) {
            highest?
        } else if wins(for_low, for_high) {
            waits_at?
        } else {
            highest.filter(|&high| sizes_single_out(left, right, high))?
        }
    };
    agrees(left, right, offset).then_some(Alignment {
        offset,
        is_inferred: !is_proven,
    })
}
