//! How often a failed request to the hub is repeated, and after how long.

use std::time::Duration;

use super::hub_errors::{HubError, HubErrorKind};
use super::hub_events::{HubEvent, OnHubEvent};
use crate::cancel::CancelToken;

pub const ATTEMPTS: u32 = 3;
const ATTEMPTS_WHEN_BUSY: u32 = 7;
/// Each further pause is twice as long.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of this length.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub fn with_retries<T>(
    notify: &OnHubEvent,
    cancel: &CancelToken,
    attempt: impl Fn() -> Result<T, HubError>,
) -> Result<T, HubError> {
    let mut failures = 0;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => {
                failures += 1;
                pause_or_give_up(error, failures, notify, cancel)?;
            }
        }
    }
}

/// Returns when it is time for the next attempt. `failures` includes this one.
pub fn pause_or_give_up(
    error: HubError,
    failures: u32,
    notify: &OnHubEvent,
    cancel: &CancelToken,
) -> Result<(), HubError> {
    let attempts = match error.kind {
        HubErrorKind::Transient => ATTEMPTS,
        HubErrorKind::Busy(_) => ATTEMPTS_WHEN_BUSY,
        _ => return Err(error),
    };
    if failures >= attempts {
        return Err(error);
    }
    let mut pause = FIRST_PAUSE * (1 << (failures - 1));
    if let HubErrorKind::Busy(Some(wait)) = error.kind {
        let request = format!("{error}, and asks to wait {} s", wait.as_secs());
        if wait > LONGEST_WAIT {
            let limit = LONGEST_WAIT.as_secs();
            return Err(HubError::transient(format!(
                "{request}; qbuild waits {limit} s at most"
            )));
        }
        notify(HubEvent::Warning(&request));
        pause += wait;
    }
    cancel.sleep(pause);
    if cancel.is_cancelled() {
        return Err(error);
    }
    Ok(())
}
