//! An upload leaves the old file or the new one, wherever it is killed or a call fails.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use super::client::{END, FORM, Files, part};
use crate::layers::look;
use crate::support::{Daemon, Fault, assert_same, host};

const FILL: &str = "echo old >a; setfattr -n user.k -v 1 a";

/// Whether it succeeded, or `None` if the daemon went away first.
fn try_upload(files: &Files, name: &str) -> Option<bool> {
    let metadata = files.metadata(name, json!({ "mode": 640 }));
    let (body, (key, value)) = ([&metadata, &part("file", "new"), END].concat(), FORM);
    let head =
        format!("POST /files/upload HTTP/1.0\r\n{key}: {value}\r\nContent-Length: {}\r\n\r\n", body.len());
    let (mut stream, mut status) = (TcpStream::connect(&files.daemon.address).unwrap(), [0; 12]);
    stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
    stream.read_exact(&mut status).ok().map(|()| status.ends_with(b"200"))
}

/// Returns how many faults struck.
fn at_every_step(fault: &str) -> usize {
    let (mut daemon, mut faults) = (Daemon::builder().env("EXECD_POOL_SIZE", "0").start(), 0);
    let uploads: [(_, &[_]); 2] = [
        ("a", &["setxattr", "fchmodat", "linkat", "renameat"]),
        ("n/m/a", &["fchmodat", "mkdirat", "linkat"]),
    ];
    for (name, calls) in uploads {
        let model = daemon.workspace(FILL);
        let old = look(&model);
        host(&model, &format!("mkdir -p $(dirname {name}); echo new >{name}; chmod 640 {name}"));
        let new = look(&model);
        for call in calls {
            for nth in 1.. {
                let (base, context) = (daemon.workspace(FILL), format!("{fault} at {call} {nth} for {name}"));
                let injection = Fault::inject(&daemon, call, fault, nth);
                let outcome = try_upload(&Files::host(&daemon, &base), name);
                let has_struck = injection.end();
                match outcome {
                    Some(true) => assert_same(&look(&base), &new, &context),
                    Some(false) => assert_same(&look(&base), &old, &context),
                    None => {
                        daemon.signal(Signal::KILL);
                        daemon = daemon.builder.clone().start();
                        // A kill may leave the new parents, or the whole file under its temporary name.
                        host(&base, "rm -f .execd-*; find . -type d -empty -delete");
                        assert_same(&look(&base), &old, &context);
                    }
                }
                if !has_struck && outcome.is_some() {
                    assert_eq!(outcome, Some(true), "{context}");
                    break;
                }
                faults += 1;
            }
        }
    }
    faults
}

#[test]
fn a_fault_at_any_step_of_an_upload_leaves_the_old_file_or_the_new() {
    for fault in ["signal=KILL", "error=EIO", "error=ENOSPC"] {
        assert!(at_every_step(fault) > 6);
    }
}
