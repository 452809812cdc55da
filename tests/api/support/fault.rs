//! Makes one system call of a running daemon fail, or kills it there.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};

use syscalls::Sysno;

use super::daemon::Daemon;

pub struct Fault {
    strace: Child,
    trace: BufReader<ChildStderr>,
}

impl Fault {
    /// `fault` is as for strace, such as `error=EIO`. It strikes the `nth` use of `call` in each thread.
    pub fn inject(daemon: &Daemon, call: &str, fault: &str, nth: usize) -> Self {
        Self::inject_into(daemon.pid().cast_signed(), call, fault, nth)
    }

    /// The same for another process, such as a sandbox's init.
    pub fn inject_into(pid: i32, call: &str, fault: &str, nth: usize) -> Self {
        let mut strace = Command::new("strace")
            .args(["-f", "-b", "execve", "-p", &pid.to_string()])
            .args([format!("--trace={call}"), format!("--inject={call}:{fault}:when={nth}")])
            .stderr(Stdio::piped())
            .spawn()
            .expect("THESE TESTS NEED strace");
        let (mut trace, mut line) = (BufReader::new(strace.stderr.take().unwrap()), String::new());
        trace.read_line(&mut line).unwrap();
        assert!(line.contains("attached"), "strace says: {line}");
        Self { strace, trace }
    }

    /// Waits until strace prints `text`.
    pub fn wait_for(&mut self, text: &str) {
        let mut lines = self.trace.by_ref().lines().map_while(Result::ok);
        assert!(lines.any(|line| line.contains(text)), "strace never said {text:?}");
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

/// A prelude under which `call` fails with `errno`: always, or only with this first argument.
pub fn refusing(call: Sysno, argument: Option<u32>, errno: u32) -> String {
    let (number, refuse, allow) = (call.id(), 0x5_0000 | errno, 0x7fff_0000);
    // Any argument is at least 0.
    let comparison = argument.map_or("0x35,0,1,0".into(), |value| format!("0x15,0,1,{value}"));
    let load = format!(
        r#"$f = pack("(SCCL)*", 0x20,0,0,0, 0x15,0,3,{number}, 0x20,0,0,16, {comparison}, 6,0,0,{refuse}, 6,0,0,{allow});
        $p = pack("S x![P] P", 6, $f); syscall({}, 22, 2, $p) == 0 or die $!; exec @ARGV"#,
        Sysno::prctl.id()
    );
    format!("set -- perl -e '{load}' \"$@\"")
}
