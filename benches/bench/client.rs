//! A minimal HTTP/1.1 client on one connection, so that its own cost stays out of the figures.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::LazyLock;

use serde_json::Value;

/// For a peer that has a token. Our own daemons inherit the same variable.
static TOKEN_LINE: LazyLock<String> = LazyLock::new(|| {
    std::env::var("EXECD_ACCESS_TOKEN")
        .map(|token| format!("X-EXECD-ACCESS-TOKEN: {token}\r\n"))
        .unwrap_or_default()
});

pub struct Client(BufReader<TcpStream>);

impl Client {
    pub fn connect(address: &str) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::with_capacity(256 << 10, stream))
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.0.read_line(&mut line).unwrap(), 0, "the daemon closed the connection");
        line.trim_end().to_ascii_lowercase()
    }

    /// Sends a request, which must succeed, and copies the reply to `sink` to its last byte.
    pub fn copy(&mut self, method: &str, path: &str, body: &str, sink: &mut impl Write) {
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\n{}Content-Length: {}\r\n\r\n{body}",
            *TOKEN_LINE,
            body.len()
        );
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let status = self.line();
        let mut length = status.starts_with("http/1.1 204").then_some(0);
        while let Some(header) = Some(self.line()).filter(|header| !header.is_empty()) {
            length = length.or(header.strip_prefix("content-length: ").map(|text| text.parse().unwrap()));
        }
        if let Some(length) = length {
            io::copy(&mut (&mut self.0).take(length), sink).unwrap();
        } else {
            loop {
                let length = u64::from_str_radix(&self.line(), 16).unwrap();
                io::copy(&mut (&mut self.0).take(length), sink).unwrap();
                if self.line().is_empty() && length == 0 {
                    break;
                }
            }
        }
        assert!(status.starts_with("http/1.1 2"), "{method} {path}: {status}");
    }

    pub fn call(&mut self, method: &str, path: &str, body: &str) -> String {
        let mut reply = Vec::new();
        self.copy(method, path, body, &mut reply);
        String::from_utf8(reply).unwrap()
    }

    /// Returns the new session's URL.
    pub fn create(&mut self, body: &Value) -> String {
        let reply: Value =
            serde_json::from_str(&self.call("POST", "/v1/isolated/session", &body.to_string())).unwrap();
        format!("/v1/isolated/session/{}", reply["session_id"].as_str().unwrap())
    }

    /// Runs `code`, which must succeed.
    pub fn run(&mut self, session: &str, code: &str) {
        let events =
            self.call("POST", &format!("{session}/run"), &serde_json::json!({ "code": code }).to_string());
        assert!(events.contains("execution_complete"), "{events}");
    }
}
