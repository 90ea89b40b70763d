//! Tells a server's passing trouble, which is worth waiting out, from a server that is down.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// For a server that is busy, fails, or drops connections.
const PATIENCE: Duration = Duration::from_secs(8);
/// For one that has never taken a connection. Its address is wrong, or the machine is offline.
const PATIENCE_IF_NEVER_REACHED: Duration = Duration::from_millis(500);

/// One clock for all requests to a server, so that a build waits out an outage only once.
#[derive(Debug)]
pub struct Outage {
    patience: Duration,
    state: Mutex<Health>,
}

#[derive(Debug)]
enum Health {
    NeverReached { since: Instant },
    Working,
    Failing { since: Instant },
}

impl Outage {
    /// The waiting ends well before the caller's `timeout`, so that it hears of the real error.
    pub fn new(timeout: Duration) -> Self {
        let since = Instant::now();
        Self {
            patience: PATIENCE.min(timeout / 2),
            state: Mutex::new(Health::NeverReached { since }),
        }
    }

    pub fn end(&self) {
        *self.state.lock() = Health::Working;
    }

    pub fn is_ongoing(&self) -> bool {
        matches!(*self.state.lock(), Health::Failing { .. })
    }

    /// Notes a failure. Returns whether the request should be tried again.
    pub fn allows_retry(&self, has_connected: bool) -> bool {
        let mut state = self.state.lock();
        match *state {
            Health::NeverReached { since } if !has_connected => {
                since.elapsed() < PATIENCE_IF_NEVER_REACHED
            }
            Health::Failing { since } => since.elapsed() < self.patience,
            Health::NeverReached { .. } | Health::Working => {
                let since = Instant::now();
                *state = Health::Failing { since };
                true
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_outage_has_its_own_patience() {
        let outage = Outage::new(Duration::ZERO);
        assert!(outage.allows_retry(true));
        assert!(!outage.allows_retry(true));
        outage.end();
        assert!(outage.allows_retry(false));
        assert!(!outage.allows_retry(false));
    }

    #[test]
    fn only_a_server_that_has_taken_a_connection_is_waited_for_long() {
        let since = Instant::now() - PATIENCE_IF_NEVER_REACHED;
        let outage = Outage {
            patience: Duration::MAX,
            state: Mutex::new(Health::NeverReached { since }),
        };
        assert!(!outage.allows_retry(false));
        assert!(outage.allows_retry(true));
        assert!(outage.allows_retry(false));
    }
}
