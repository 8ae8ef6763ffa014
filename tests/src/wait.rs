//! Waiting, always with a deadline.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// Far beyond what any step takes on a busy machine: it only turns a hang into a failure.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);
const POLL_PERIOD: Duration = Duration::from_millis(5);

/// Polls until there is a value.
#[track_caller]
pub fn wait_for<T>(what: &str, poll: impl FnMut() -> Option<T>) -> T {
    wait_within(DEADLINE, what, poll)
}

#[track_caller]
pub(crate) fn wait_within<T>(
    deadline: Duration,
    what: &str,
    mut poll: impl FnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < deadline, "gave up waiting for {what}");
        sleep(POLL_PERIOD);
    }
}

/// Polls until the condition holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}
