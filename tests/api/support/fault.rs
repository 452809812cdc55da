//! Makes one system call of a running daemon fail, or kills it there.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};

use super::Daemon;

pub struct Fault {
    strace: Child,
    trace: BufReader<ChildStderr>,
}

impl Fault {
    /// `fault` is as for strace, such as `error=EIO`. It strikes the `nth` use of `call` in each thread.
    pub fn inject(daemon: &Daemon, call: &str, fault: &str, nth: usize) -> Self {
        let mut strace = Command::new("strace")
            .args(["-f", "-b", "execve", "-p", &daemon.pid().to_string()])
            .args([format!("--trace={call}"), format!("--inject={call}:{fault}:when={nth}")])
            .stderr(Stdio::piped())
            .spawn()
            .expect("THESE TESTS NEED strace");
        let (mut trace, mut line) = (BufReader::new(strace.stderr.take().unwrap()), String::new());
        trace.read_line(&mut line).unwrap();
        assert!(line.contains("attached"), "strace says: {line}");
        Self { strace, trace }
    }

    /// Returns whether a call was made to fail.
    pub fn end(mut self) -> bool {
        // Asked politely, strace can wait for ever to detach from a process that is dying.
        self.strace.kill().unwrap();
        let mut trace = String::new();
        self.trace.read_to_string(&mut trace).unwrap();
        self.strace.wait().unwrap();
        trace.contains("(INJECTED)")
    }
}
