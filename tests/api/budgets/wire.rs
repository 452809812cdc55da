//! Raw connections and budget metrics, for clients that an HTTP library will not play.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::{Daemon, TIMEOUT};

pub fn connect(daemon: &Daemon, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&daemon.address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.set_write_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

/// Sends the head of a request. `framing` is a `Content-Length` or `Transfer-Encoding` header.
pub fn send_head(daemon: &Daemon, target: &str, framing: &str) -> TcpStream {
    connect(
        daemon,
        &format!("{target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{framing}\r\n\r\n"),
    )
}

/// Sends a request, and reads nothing.
pub fn send(daemon: &Daemon, target: &str, body: &str) -> TcpStream {
    let mut stream = send_head(daemon, target, &format!("Content-Length: {}", body.len()));
    stream.write_all(body.as_bytes()).unwrap();
    stream
}

#[track_caller]
pub fn assert_reply(mut stream: TcpStream, status: u16, cause: &str) {
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with(&format!("HTTP/1.1 {status}")) && reply.contains(cause), "{reply}");
}

/// `execd_budget_<name>` for `setting`.
pub fn metric(daemon: &Daemon, name: &str, setting: &str) -> u64 {
    let prefix = format!("execd_budget_{name}{{setting=\"{setting}\"}} ");
    let text = daemon.get("/metrics/prometheus").text();
    let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
    value.unwrap_or_else(|| panic!("no {prefix} in {text}")).parse().unwrap()
}
