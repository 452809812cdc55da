//! What file requests hold counts against the daemon's totals.

use super::client::{Files, requests_in_progress, succeeds};
use crate::support::{Daemon, eventually};

#[test]
fn a_request_past_max_file_requests_is_refused_until_another_ends() {
    let daemon = Daemon::builder().env("EXECD_MAX_FILE_REQUESTS", "2").start();
    let (session, workspace) = daemon.session("echo old >a");
    let on_host = Files::host(&daemon, &workspace);
    let in_session = Files::of(&session);
    let uploads = [on_host.begin_upload("b", b"host"), in_session.begin_upload("c", b"session")];
    eventually("both are in progress", || requests_in_progress(&daemon) == 2);
    for files in [&on_host, &in_session] {
        files.download("a").assert_error(429, "LIMIT_EXCEEDED", "max_file_requests (2)");
    }
    assert_eq!(uploads.map(|upload| upload.finish_upload()), ["200", "200"]);
    eventually("both have ended", || requests_in_progress(&daemon) == 0);
    assert_eq!(in_session.read("c"), "session");
}

#[test]
fn the_names_that_a_listing_sorts_count_and_a_delete_holds_none() {
    let daemon = Daemon::builder().env("EXECD_STREAMS_TOTAL_MAX_BYTES", "2MiB").start();
    // Each name takes about 300 bytes, so all of them do not fit, and a tenth does.
    let workspace = daemon.workspace(
        "mkdir flat split split/{0..9}; touch file
        python3 -c 'import os
for n in range(8000):
    for directory in (\"flat\", f\"split/{n % 10}\"): os.link(\"file\", f\"{directory}/{n:0250}\")'",
    );
    let files = Files::host(&daemon, &workspace);
    for route in ["/directories/list", "/files/search"] {
        files.get(route, "flat", &[]).assert_error(429, "LIMIT_EXCEEDED", "streams_total_max_bytes");
    }
    let count = |name, pattern| {
        files.get("/files/search", name, &[("pattern", pattern)]).json(200).as_array().unwrap().len()
    };
    assert_eq!(count("flat", "*00"), 80);
    assert_eq!(count("split", "*"), 8000);
    succeeds(files.delete("/directories", "flat"));
    assert!(!workspace.join("flat").exists());
}
