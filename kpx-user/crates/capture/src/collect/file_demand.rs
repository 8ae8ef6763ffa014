//! Decides whether file calls are worth counting, as their tracepoint slows every process on the host.

use kpx_common::events::{Blocked, Header, Sample, decode, kind};
use kpx_records::Cause;

use super::blocking;

/// The tracepoint goes after this long, or after this many other system calls, without a file call.
const QUIET_NS: u64 = 1_500_000_000;
const MOST_OTHER_CALLS: u32 = 20_000;
/// It then stays away for at least this long.
const SHORTEST_PAUSE_NS: u64 = 900_000_000;

#[derive(Default)]
pub struct FileDemand {
    /// Of the latest file call that was counted, sampled or waited in.
    used_ns: u64,
    other_calls: u32,
    /// When it went, unless it is there.
    dropped_ns: Option<u64>,
}

impl FileDemand {
    /// Samples and waits show file calls even without the tracepoint.
    pub fn note_event(&mut self, header: &Header, bytes: &[u8]) {
        let call = match header.kind {
            kind::SAMPLE => decode::<Sample>(bytes).call,
            kind::BLOCKED => decode::<Blocked>(bytes).call,
            _ => return,
        };
        if blocking::cause_of(&call) == Cause::File {
            self.note_use(header.time_ns);
        }
    }

    pub fn note_use(&mut self, time_ns: u64) {
        (self.used_ns, self.other_calls) = (self.used_ns.max(time_ns), 0);
    }

    pub fn note_other_calls(&mut self, calls: u32) {
        self.other_calls = self.other_calls.saturating_add(calls);
    }

    pub fn is_wanted(&mut self, now_ns: u64) -> bool {
        let is_quiet = now_ns >= self.used_ns + QUIET_NS || self.other_calls >= MOST_OTHER_CALLS;
        self.dropped_ns = match self.dropped_ns {
            None => is_quiet.then_some(now_ns),
            Some(since_ns) => {
                Some(since_ns).filter(|_| is_quiet || now_ns < since_ns + SHORTEST_PAUSE_NS)
            }
        };
        self.dropped_ns.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_goes_when_files_rest_and_comes_back_with_them() {
        const SECOND: u64 = 1_000_000_000;
        let mut demand = FileDemand::default();
        assert!(
            demand.is_wanted(SECOND)
                && !demand.is_wanted(2 * SECOND)
                && !demand.is_wanted(9 * SECOND)
        );
        demand.note_use(9 * SECOND);
        assert!(demand.is_wanted(10 * SECOND));
        demand.note_other_calls(MOST_OTHER_CALLS);
        assert!(!demand.is_wanted(10 * SECOND));
        demand.note_use(10 * SECOND);
        assert!(!demand.is_wanted(10 * SECOND + 1) && demand.is_wanted(11 * SECOND));
    }
}
