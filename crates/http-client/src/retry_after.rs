//! Reads a `Retry-After` header.

use std::time::{Duration, SystemTime};

use hyper::header::{HeaderMap, RETRY_AFTER};

/// The wait that a reply asks for, in seconds or as a date. Zero if it asks for none.
pub fn retry_after(headers: &HeaderMap) -> Duration {
    let text = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()).unwrap_or_default().trim();
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let wait = |text: &str| retry_after(&HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]));
        assert_eq!(wait("7"), Duration::from_secs(7));
        assert!(wait("Fri, 31 Dec 9999 23:59:59 GMT") > Duration::from_secs(1 << 30));
        for none in ["", "-1", "soon", "Thu, 01 Jan 1970 00:00:01 GMT"] {
            assert_eq!(wait(none), Duration::ZERO, "{none}");
        }
    }
}
