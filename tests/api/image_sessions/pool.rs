//! The sandboxes that wait on images.

use std::collections::HashSet;

use serde_json::json;

use super::{BASE, load, on_image};
use crate::support::{Daemon, eventually};

/// The ids of the sessions on disk, which include the pool's.
fn stored(daemon: &Daemon) -> HashSet<String> {
    let entries = std::fs::read_dir(daemon.path("state/sessions")).unwrap().flatten();
    entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

#[test]
fn images_in_use_have_ready_sandboxes_within_a_total_until_they_are_deleted() {
    let daemon = Daemon::start();
    let names: Vec<_> = (0..12).map(|n| format!("task{n}")).collect();
    for name in &names {
        load(&daemon, name, json!({ "Env": [format!("TASK={name}")] }), &[BASE]);
        eventually("a ready sandbox is claimed", || {
            let waiting = stored(&daemon);
            let session = on_image(&daemon, name);
            assert_eq!(session.ok("echo $TASK /tmp/*; touch /tmp/used"), format!("{name} /tmp/*\n"));
            session.delete("").json(200);
            waiting.contains(session.created["session_id"].as_str().unwrap())
        });
    }
    // With a `pool_size` of 1, all images together have eight.
    eventually("the pool is within its total", || stored(&daemon).len() <= 8);
    for name in &names {
        daemon.delete(&format!("/v1/images?uri={name}")).json(200);
    }
    eventually("no sandbox waits on an image", || stored(&daemon).is_empty());
}
