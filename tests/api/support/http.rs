//! Requests, replies and event streams.

use std::io::{BufRead, BufReader, Read};

use serde_json::Value;
use ureq::http::{HeaderMap, Request, Response};

use super::TIMEOUT;
use super::daemon::Daemon;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The JSON body, given that the status is right.
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text());
        if self.body.is_empty() { Value::Null } else { serde_json::from_slice(&self.body).unwrap() }
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str, cause: &str) {
        let error = self.json(status);
        assert_eq!(error["code"], code, "{error}");
        assert!(error["message"].as_str().unwrap().contains(cause), "no {cause:?} in {error}");
    }
}

impl Daemon {
    /// Sends a request on a connection of its own, and leaves the body unread.
    pub fn open(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Response<ureq::Body> {
        self.try_open(method, path, headers, body).unwrap()
    }

    fn try_open(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Response<ureq::Body>, ureq::Error> {
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            // Each request has its own, and an unoptimised build is slow to fill them.
            .input_buffer_size(32 << 10)
            .output_buffer_size(16 << 10)
            .timeout_global(Some(TIMEOUT * 2));
        let mut request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        for (name, value) in
            self.token.as_deref().map(|token| ("X-EXECD-ACCESS-TOKEN", token)).iter().chain(headers)
        {
            request = request.header(*name, *value);
        }
        let agent = config.build().new_agent();
        if body.is_empty() {
            agent.run(request.body(()).unwrap())
        } else {
            agent.run(request.body(body).unwrap())
        }
    }

    /// The reply's status, or `None` if the daemon went away first.
    pub fn try_post(&self, path: &str, body: Value) -> Option<u16> {
        self.try_open("POST", path, &[], body.to_string().as_bytes())
            .ok()
            .map(|reply| reply.status().as_u16())
    }

    /// As `try_post`.
    pub fn try_delete(&self, path: &str) -> Option<u16> {
        self.try_open("DELETE", path, &[], &[]).ok().map(|reply| reply.status().as_u16())
    }

    pub fn request(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let (head, stream) = self.open(method, path, headers, body).into_parts();
        let mut body = Vec::new();
        stream.into_reader().read_to_end(&mut body).unwrap();
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub fn get(&self, path: &str) -> Reply {
        self.request("GET", path, &[], b"")
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.request("DELETE", path, &[], b"")
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.request("POST", path, &[], body.to_string().as_bytes())
    }

    /// Posts `body` and follows the events of the reply.
    #[track_caller]
    pub fn stream(&self, path: &str, body: Value) -> Events {
        self.open("POST", path, &[], body.to_string().as_bytes()).into()
    }
}

impl From<Response<ureq::Body>> for Events {
    #[track_caller]
    fn from(mut response: Response<ureq::Body>) -> Self {
        assert_eq!(response.status(), 200, "{:?}", response.body_mut().read_to_string());
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Events(BufReader::new(response.into_body().into_reader()))
    }
}

/// Dropping it closes the connection.
pub struct Events(BufReader<ureq::BodyReader<'static>>);

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let mut frame = String::new();
        if self.0.read_line(&mut frame).unwrap() == 0 {
            return None;
        }
        self.0.read_line(&mut frame).unwrap();
        assert!(frame.ends_with("}\n\n"), "bad framing: {frame:?}");
        let event: Value = serde_json::from_str(&frame).unwrap();
        assert!(event["type"].is_string() && event["timestamp"].is_u64(), "{event}");
        Some(event)
    }
}

impl Events {
    /// Reads on to the next line of standard output.
    pub fn next_line(&mut self) -> String {
        self.find(|event| event["type"] == "stdout").expect("the stream ended")["text"]
            .as_str()
            .unwrap()
            .into()
    }

    pub fn finish(self) -> Transcript {
        Transcript(self.collect())
    }
}

#[derive(Debug)]
pub struct Transcript(pub Vec<Value>);

impl Transcript {
    pub fn texts(&self, kind: &str) -> Vec<&str> {
        self.0
            .iter()
            .filter(|event| event["type"] == kind)
            .map(|event| event["text"].as_str().unwrap())
            .collect()
    }

    pub fn stdout(&self) -> String {
        self.texts("stdout").concat()
    }

    pub fn last(&self) -> &Value {
        self.0.last().expect("there was no event")
    }

    /// Found as the SDKs find it.
    pub fn exit_code(&self) -> i64 {
        match self.last()["type"].as_str() {
            Some("execution_complete") => 0,
            _ => {
                self.last()["error"]["exit_code"].as_i64().unwrap_or_else(|| panic!("no outcome in {self:?}"))
            }
        }
    }
}
