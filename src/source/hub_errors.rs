//! Turns a failed request to the hub into a message, and says whether asking again could help.

use std::time::{Duration, SystemTime};

use ureq::Body;
use ureq::http::Response;

use super::hub_settings;

const LONGEST_MESSAGE: usize = 500;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct HubError {
    pub kind: HubErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HubErrorKind {
    /// The connection failed, or the server did.
    Transient,
    /// The server has too much to do, and may have said for how long.
    Busy(Option<Duration>),
    /// A 404 without the hub's error code. It may be a mirror's word for a missing file, or come from
    /// a proxy that knows nothing of the file.
    BareNotFound,
    NoSuchRevision,
    /// Any other answer that asking again would not change.
    Refused,
}

impl HubError {
    pub fn transient(message: impl Into<String>) -> Self {
        Self {
            kind: HubErrorKind::Transient,
            message: message.into(),
        }
    }

    pub fn refused(message: impl Into<String>) -> Self {
        Self {
            kind: HubErrorKind::Refused,
            message: message.into(),
        }
    }

    pub fn of_response(response: &Response<Body>) -> Self {
        let status = response.status();
        let code = header(response, "x-error-code");
        let kind = match (status.as_u16(), code) {
            (_, Some("RevisionNotFound")) => HubErrorKind::NoSuchRevision,
            (404, None) => HubErrorKind::BareNotFound,
            (408 | 429 | 502..=504, _) => HubErrorKind::Busy(requested_wait(response)),
            (500.., _) => match requested_wait(response) {
                Some(wait) => HubErrorKind::Busy(Some(wait)),
                None => HubErrorKind::Transient,
            },
            _ => HubErrorKind::Refused,
        };
        let advice = match (status.as_u16(), code) {
            (_, Some("GatedRepo")) => "; ask for access on the repository's page, and set HF_TOKEN",
            (401 | 403, _) => {
                "; check the repository's name, and set HF_TOKEN if it is private or gated"
            }
            (404, None) => " without an error code, as a proxy or a mirror might",
            (404, _) => "; check the repository's name and the revision",
            _ => "",
        };
        let quotation = match response.headers().get("x-error-message") {
            Some(text) => format!(" ({})", plain_text(text.as_bytes())),
            None => String::new(),
        };
        Self {
            kind,
            message: format!("the hub answered {status}{quotation}{advice}"),
        }
    }
}

impl From<ureq::Error> for HubError {
    fn from(error: ureq::Error) -> Self {
        match error {
            // A certificate or a proxy's address is at fault.
            ureq::Error::Other(cause) => Self::refused(cause.to_string()),
            ureq::Error::TooManyRedirects => Self::refused("the hub redirects in a circle"),
            ureq::Error::Http(_) | ureq::Error::BadUri(_) => {
                Self::refused(format!("{error}; check HF_ENDPOINT and HF_TOKEN"))
            }
            ureq::Error::Timeout(_) => Self::transient(
                "the hub stalled; HF_HUB_DOWNLOAD_TIMEOUT and HF_HUB_ETAG_TIMEOUT set how many \
                 seconds to wait",
            ),
            _ => Self::transient(error.into_io().to_string()),
        }
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A server's words, fit for a terminal and a log.
fn plain_text(bytes: &[u8]) -> String {
    let mut text = String::from_utf8_lossy(bytes).replace('\t', " ");
    text.retain(|character| !character.is_control());
    if let Some(token) = hub_settings::token() {
        text = text.replace(&token, "***");
    }
    text.trim().chars().take(LONGEST_MESSAGE).collect()
}

fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    if response.status() == 429
        && let Some(wait) = header(response, "ratelimit").and_then(until_limit_resets)
    {
        return Some(wait);
    }
    let retry_after = header(response, "retry-after")?.trim();
    if let Ok(seconds) = retry_after.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let then = httpdate::parse_http_date(retry_after).ok()?;
    // The server's clock may differ from this machine's.
    let now = header(response, "date").and_then(|date| httpdate::parse_http_date(date).ok());
    then.duration_since(now.unwrap_or_else(SystemTime::now))
        .ok()
}

/// In `"api";r=0;t=55`, no requests remain for the next 55 seconds.
fn until_limit_resets(limits: &str) -> Option<Duration> {
    for limit in limits.replace(' ', "").split(',') {
        let parameter = |name: &str| limit.split(';').find_map(|part| part.strip_prefix(name));
        if parameter("r=") == Some("0") {
            return Some(Duration::from_secs(parameter("t=")?.parse().ok()?));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_server_says_how_long_to_wait() {
        let date = ("date", "Sun, 06 Nov 1994 08:49:30 GMT");
        let retry_after = |text| ("retry-after", text);
        let limit = |text| ("ratelimit", text);
        for (headers, seconds) in [
            ([date, retry_after("12")], Some(12)),
            (
                [date, retry_after("Sun, 06 Nov 1994 08:49:37 GMT")],
                Some(7),
            ),
            ([date, retry_after("Sun, 06 Nov 1994 08:00:00 GMT")], None),
            ([date, retry_after("soon")], None),
            ([limit("\"api\"; r=0; t=55"), retry_after("1")], Some(55)),
            ([limit("\"api\";r=9;t=55"), retry_after("1")], Some(1)),
            ([limit("\"a\";r=9;t=5, \"b\";r=0;t=8"), date], Some(8)),
        ] {
            let mut response = Response::builder().status(429);
            for (name, value) in headers {
                response = response.header(name, value);
            }
            let error = HubError::of_response(&response.body(Body::builder().data("")).unwrap());
            let wait = seconds.map(Duration::from_secs);
            assert_eq!(error.kind, HubErrorKind::Busy(wait), "{headers:?}");
        }
    }
}
