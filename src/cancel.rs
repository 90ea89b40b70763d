//! Stops a build from another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const LONGEST_NAP: Duration = Duration::from_millis(50);

/// Stops the builds that were given it, or a clone of it.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<AtomicBool>);

#[derive(Debug, thiserror::Error)]
#[error("the build was cancelled")]
pub struct Cancelled;

impl CancelToken {
    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns at once. The token stays cancelled, so a later build needs a new one.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Ends early if the token is cancelled.
    pub(crate) fn sleep(&self, pause: Duration) {
        let started = Instant::now();
        while let Some(left) = pause.checked_sub(started.elapsed())
            && !self.is_cancelled()
        {
            std::thread::sleep(left.min(LONGEST_NAP));
        }
    }

    pub(crate) fn check(&self) -> Result<(), Cancelled> {
        if self.is_cancelled() {
            return Err(Cancelled);
        }
        Ok(())
    }
}
