//! Waiting on conditions.

use std::time::{Duration, Instant};

/// How long anything may take unless a test says otherwise. Only a hang should reach it.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Probes until there is a value or the deadline passes.
pub(crate) fn poll<T>(deadline: Instant, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let mut pause = Duration::from_millis(1);
    loop {
        let late = Instant::now() >= deadline;
        match probe() {
            None if !late => std::thread::sleep(pause),
            outcome => return outcome,
        }
        pause = (pause * 2).min(Duration::from_millis(20));
    }
}

/// Waits for `condition`, and panics naming `what` if it does not come to hold within a minute.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let held = poll(Instant::now() + DEFAULT_TIMEOUT, || condition().then_some(()));
    assert!(held.is_some(), "timed out waiting until {what}");
}
