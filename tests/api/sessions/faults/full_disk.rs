//! The state directory's disk runs out of blocks or inodes.

use serde_json::json;

use crate::support::{Builder, Daemon, Session, eventually, host};

const TMPFS: &str = "mount -t tmpfs -o size=16M,nr_inodes=1000 none disk";
const EXT4: &str = "truncate -s 24M image; mkfs.ext4 -q -m 0 -b 4096 -N 1000 image; mount -o loop image disk";
/// Each fills the disk from the current directory. Small writes take the blocks that large ones leave.
const FILL_BLOCKS: &str = "for size in 1M 4k; do dd if=/dev/zero bs=$size >>filler 2>/dev/null || :; done";
const FILL_INODES: &str = "seq -f filler%g 1000 | xargs touch 2>/dev/null || :";

fn on_disk(mount: &str, then: &str) -> Builder {
    let builder = Daemon::builder().env("EXECD_UPPER_ROOT", "{dir}/disk/state");
    builder.prelude(&format!("mkdir -p disk; {mount}; (cd disk; {then})"))
}

fn run_on_disk(daemon: &Daemon, code: &str) -> String {
    daemon.in_namespace(&format!("cd {}; {code}", daemon.path("disk").display()))
}

fn can_persist(daemon: &Daemon) -> bool {
    daemon.get("/v1/isolated/capabilities").json(200)["persist"]["available"] == true
}

#[test]
fn a_daemon_that_started_on_a_full_disk_stores_layers_once_there_is_room() {
    let laid_out = "mkdir -p state/{sessions,frozen,journals}; echo 1 >state/format; touch state/lock";
    for (mount, before, fill) in
        [(TMPFS, ":", FILL_BLOCKS), (TMPFS, ":", FILL_INODES), (EXT4, laid_out, FILL_BLOCKS)]
    {
        let daemon = on_disk(mount, &format!("{before}; {fill}")).start();
        let workspace = daemon.workspace("");
        assert!(!can_persist(&daemon));
        daemon.try_create(json!({ "workspace": { "path": workspace } })).assert_error(
            503,
            "NOT_SUPPORTED",
            "No space",
        );
        daemon.create(json!({ "workspace": { "path": workspace, "persist": false } })).ok("touch a");
        run_on_disk(&daemon, "rm filler*");
        if fill == FILL_INODES {
            eventually("it notices with no create", || can_persist(&daemon));
        }
        let session = daemon.session_on(&workspace);
        session.ok("echo 1 >a");
        session.checkpoint();
        session.commit();
        assert_eq!(host(&workspace, "cat a"), "1\n");
    }
}

fn roll_back_or_reset(session: &Session, route: &str, checkpoint: &str) {
    session.post(route, json!({ "checkpoint_id": checkpoint })).json(200);
}

#[test]
fn reset_and_rollback_free_a_disk_that_their_session_has_filled() {
    for mount in [TMPFS, EXT4] {
        let daemon = on_disk(mount, ":").start();
        let (session, _) = daemon.session("");
        session.ok("echo 1 >kept");
        session.commit();
        let checkpoint = session.checkpoint();
        let keep_filling = format!("{FILL_BLOCKS}; while :; do {FILL_BLOCKS}; done &");
        for fill in [FILL_BLOCKS, FILL_INODES, &keep_filling] {
            for route in ["/rollback", "/reset"] {
                session.ok(fill);
                roll_back_or_reset(&session, route, &checkpoint);
                assert_eq!(session.ok("ls"), "kept\n", "{route} after `{fill}`");
                let write = "head -c 10M /dev/zero >big && touch {1..500} && rm big {1..500}";
                eventually("the space is free", || session.run(write).exit_code() == 0);
            }
        }
    }
}

#[test]
fn reset_and_rollback_work_on_a_disk_that_something_else_has_filled() {
    for route in ["/rollback", "/reset"] {
        let daemon = on_disk(TMPFS, ":").start();
        let (session, _) = daemon.session("");
        let checkpoint = session.checkpoint();
        session.ok("touch a");
        run_on_disk(&daemon, FILL_BLOCKS);
        roll_back_or_reset(&session, route, &checkpoint);
        assert_eq!(session.ok("echo 1 >b; ls"), "b\n");
        run_on_disk(&daemon, "rm filler");
        eventually("the reserve is back", || run_on_disk(&daemon, "ls state").contains("reserve"));
    }
}

#[test]
fn a_create_on_a_disk_that_fills_gives_a_stored_writable_layer_or_an_error() {
    for (fill, free_one) in
        [(FILL_BLOCKS, "truncate -s -4096 filler"), (FILL_INODES, "set -- filler*; rm $1")]
    {
        let daemon = on_disk(TMPFS, ":").args(["--pool-size=0"]).start();
        let workspace = daemon.workspace("");
        let is_empty = || run_on_disk(&daemon, "ls state/sessions").is_empty();
        eventually("the probe's layer is gone", is_empty);
        run_on_disk(&daemon, fill);
        // Each round frees a little more, so that each step in turn is the one that fails.
        let session = loop {
            let reply = daemon.try_create(json!({ "workspace": { "path": workspace } }));
            if reply.status == 201 {
                break daemon.attach(reply.json(201));
            }
            eventually("its layer is removed", is_empty);
            run_on_disk(&daemon, free_one);
        };
        // This waits for the first attempt to record the session.
        session.ok(":");
        run_on_disk(&daemon, "rm filler*");
        session.ok("touch a");
        assert_eq!(session.diff_names(), ["a"]);
        eventually("it is recorded", || {
            !run_on_disk(&daemon, "cat state/sessions/*/session.json").is_empty()
        });
    }
}

#[test]
fn a_reset_works_when_the_stored_layers_have_reached_their_total() {
    let daemon = Daemon::builder().args(["--upper-total-max-bytes=1MiB"]).start();
    let (session, _) = daemon.session("");
    session.ok("head -c 2M /dev/zero >big");
    let create = || daemon.try_create(json!({ "workspace": { "path": daemon.workspace("") } })).status;
    eventually("the total is reached", || create() == 429);
    session.post("/reset", json!({})).json(200);
    eventually("there is room again", || create() == 201);
}
