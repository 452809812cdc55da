//! A kill or a failed call at any step leaves the old image or the new one, whole, and nothing else.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;

use super::{builder, counts, names, remove, shown, wait_for_counts};
use crate::support::images::{TestImage, gzip};
use crate::support::{Daemon, Fault, eventually, host};

const LOOK: &str = "cat t/*";

fn old_image() -> Vec<u8> {
    TestImage::of(&["file t/a text=a", "file t/v text=old"]).archive()
}

/// It shares a layer with the old one, and has one that is unpacked twice.
fn new_image() -> Vec<u8> {
    TestImage::of(&["file t/a text=a", "file t/v text=new; link t/b to=t/a"]).archive()
}

/// The start of the reply, which is empty if the daemon went away.
fn try_request(daemon: &Daemon, method: &str, path: &str, body: &[u8]) -> String {
    let mut stream = TcpStream::connect(&daemon.address).unwrap();
    let head =
        format!("{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", body.len());
    let mut reply = String::new();
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
    let _ = stream.take("HTTP/1.1 200".len() as u64).read_to_string(&mut reply);
    reply
}

fn has_ended(daemon: &Daemon) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    status.contains("State:\tZ")
}

/// Tries `fault` at every use of each of `calls` by a request that replaces the old image with `new`, or
/// removes it. Returns how many faults struck.
fn at_every_step(fault: &str, calls: &[&str], new: Option<&[u8]>) -> usize {
    let mut daemon = builder().start();
    let mut faults = 0;
    for call in calls {
        for nth in 1.. {
            let context = format!("{fault} at {call} {nth}");
            daemon.load("app", &old_image());
            wait_for_counts(&daemon, [1, 1, 2, 2]);
            let injection = Fault::inject(&daemon, call, fault, nth);
            let reply = match new {
                Some(archive) => try_request(&daemon, "POST", "/v1/images/load?uri=app", archive),
                None => try_request(&daemon, "DELETE", "/v1/images?uri=app", b""),
            };
            let is_acknowledged = reply.ends_with("200");
            let settled = if new.is_some() || !is_acknowledged { [1, 1, 2, 2] } else { [0; 4] };
            let is_killing = fault.contains("KILL");
            if is_killing {
                eventually("it has ended or cleared up", || {
                    has_ended(&daemon) || is_acknowledged && counts(&daemon) == settled
                });
            }
            let was_killed = has_ended(&daemon);
            let has_struck = injection.end() || was_killed;
            assert!(has_struck || is_acknowledged, "{context}: {reply}");
            // After a failed call too, the disk must agree with what the client was told.
            daemon.signal(Signal::KILL);
            daemon = daemon.builder.clone().start();
            let found = names(&daemon).first().map(|name| shown(&daemon, name, LOOK));
            let is_new = found.as_deref() == new.map(|_| "aanew");
            let is_old = found.as_deref() == Some("aold");
            let is_right = if is_acknowledged { is_new } else { is_old || is_new && was_killed };
            assert!(is_right, "{context}: after {reply:?} it has {found:?}");
            wait_for_counts(&daemon, if found.is_some() { [1, 1, 2, 2] } else { [0; 4] });
            if !has_struck {
                break;
            }
            faults += 1;
        }
    }
    faults
}

const RENAME: &str = "?rename,?renameat,renameat2";

#[test]
fn a_kill_at_any_step_of_a_load() {
    let calls = ["?mkdir,mkdirat", "linkat", "fsync", RENAME, "unlinkat"];
    let faults = at_every_step("signal=KILL", &calls, Some(&new_image()));
    assert!(faults >= 12, "{faults}");
}

#[test]
fn a_kill_at_any_step_of_a_removal() {
    let faults = at_every_step("signal=KILL", &["?unlink,unlinkat", "fsync", RENAME], None);
    assert!(faults >= 3, "{faults}");
}

#[test]
fn a_failed_flush_at_any_step_of_a_load() {
    let faults = at_every_step("error=EIO", &["fsync"], Some(&new_image()));
    assert!(faults >= 6, "{faults}");
}

/// Does to the store what a host crash may: the boot is another, and what was not flushed is lost.
fn crash(daemon: &Daemon) {
    let lose = "for tree in layers/*/; do [ -e ${tree%/}.flushed ] || find $tree -type f -exec truncate -s0 {} +; done";
    host(&daemon.path("state/images"), &format!("echo earlier >boot_id; {lose}"));
}

#[test]
fn after_a_host_crash_only_layers_that_were_not_flushed_are_unpacked_again() {
    for builder in [builder(), builder().with_subordinate_ids()] {
        let mut daemon = builder.start();
        let layers = ["dir t mode=700 owner=5:5; file t/a text=a", "file t/v text=new; link t/b to=t/a"];
        daemon.load("app", &TestImage::of(&layers).map_blobs(gzip).archive());
        for (signal, unpacked) in [(Signal::KILL, 2), (Signal::TERM, 0)] {
            daemon.signal(signal);
            crash(&daemon);
            daemon = daemon.builder.clone().start();
            assert_eq!(shown(&daemon, "app", LOOK), "aanew");
            assert_eq!(daemon.log().matches("unpacking a layer again").count(), unpacked);
        }
    }
}

#[test]
fn a_damaged_record_costs_only_its_image() {
    let mut daemon = builder().start();
    daemon.load("broken", &new_image());
    host(&daemon.path("state/images"), "truncate -s 100 records/*");
    daemon.load("app", &old_image());
    wait_for_counts(&daemon, [2, 2, 3, 3]);
    daemon.signal(Signal::KILL);
    daemon = daemon.builder.clone().start();
    assert!(daemon.log().contains("a record of the image store cannot be used"));
    assert_eq!(names(&daemon), ["app:latest"]);
    assert_eq!(shown(&daemon, "app", LOOK), "aold");
    // The record might be repaired, so its files stay until its name is dropped.
    assert_eq!(counts(&daemon), [2, 2, 3, 3]);
    remove(&daemon, "broken");
    daemon.signal(Signal::KILL);
    daemon = daemon.builder.clone().start();
    assert_eq!(counts(&daemon), [1, 1, 2, 2]);
}
