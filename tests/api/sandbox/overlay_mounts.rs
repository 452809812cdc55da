//! Overlays in a user namespace, on old kernels and on failing disks. `tests/hosts/` boots the real kernels.

use serde_json::json;
use syscalls::Sysno;

use super::host_kinds::main_job;
use crate::support::images::{TestImage, layer};
use crate::support::{Builder, Daemon, eventually, host, refusing, test_image};

/// Each step needs the overlay to mark a directory as opaque.
const REPLACE: &str = "rm -r d gone && mkdir d && touch d/new && find . -mindepth 1 | sort | xargs";
const TREE: &str = "mkdir d gone; touch d/old gone/old";

/// A daemon that is root only in a user namespace with 65,536 ids, as in a rootless container.
fn in_user_namespace() -> Builder {
    // Only a process outside can write such maps.
    let prelude = r#"mkfifo entered mapped
        (read <entered; for map in uid_map gid_map; do echo 0 0 65536 >/proc/$$/$map; done; echo >mapped) >/dev/null &
        set -- unshare --user --mount --keep-caps sh -c 'echo >entered; read _ <mapped; exec "$@"' - "$@""#;
    // From there it cannot look into this process, to tell it from a session.
    Daemon::builder().prelude(prelude).env("EXECD_ACCESS_TOKEN", "sesame")
}

#[test]
fn root_in_a_user_namespace_has_overlays_and_images() {
    let daemon = in_user_namespace().start();
    main_job(&daemon, daemon.path("w").to_str().unwrap());
    assert_eq!(daemon.session(TREE).0.ok(REPLACE), "./d ./d/new\n");

    let mapped = json!({ "workspace": { "path": daemon.workspace(""), "map_owner": true }, "uid": 5001 });
    daemon.try_create(mapped).assert_error(503, "NOT_SUPPORTED", "on the host");

    let layers =
        ["dir d; file d/old", "file d/.wh..wh..opq; file d/near owner=7:8; file d/far owner=70000:9"];
    let busybox = host(
        &daemon.path(""),
        &format!("tar -xf {:?}; ls -S blobs/*/* | head -1", test_image("busybox.tar")),
    );
    host(&daemon.path(""), &format!("zcat {} >base.tar", busybox.trim()));
    let base = std::fs::read(daemon.path("base.tar")).unwrap();
    daemon.load("layered", &TestImage::new([base].into_iter().chain(layers.map(layer))).archive());
    let session = daemon.create(json!({ "image": "layered", "share_net": false }));
    assert_eq!(session.ok("stat -c '%n %u:%g' /d/*"), "/d/far 0:9\n/d/near 7:8\n");
    session.ok("rm -r /d; mkdir /d; touch /d/new");
    let snapshot = session.post("/snapshots", json!({})).json(201)["snapshot_id"].take();
    assert_eq!(daemon.create(json!({ "snapshot_id": snapshot, "share_net": false })).ok("ls /d"), "new\n");
}

#[test]
fn layers_that_a_tmpfs_cannot_hold_go_to_disk_under_the_cap_and_are_discarded() {
    const ENOSYS: u32 = 38;
    // The daemon tries the markers on a memfd.
    let prelude = format!(
        "(cd home; {TREE}; chown -R --reference=. .); {}",
        refusing(Sysno::memfd_create, None, ENOSYS)
    );
    let builder = Daemon::builder().unprivileged(true).prelude(&prelude);
    let daemon = builder.args(["--pool-size", "0", "--upper-max-bytes", "8MiB"]).start();
    let on_disk = |name: &str| {
        host(&daemon.path(""), &format!("find state/frozen -name '{name}' 2>/dev/null | wc -l"))
            .trim()
            .to_owned()
    };
    let create = |mode| {
        daemon.create(json!({ "workspace": { "path": daemon.workspace(TREE), "mode": mode, "persist": (mode == "overlay").then_some(false) } }))
    };

    let session = create("overlay");
    assert_eq!(session.ok(&format!("{REPLACE}; (cd; {REPLACE})")), "./d ./d/new\n".repeat(2));
    assert_eq!(on_disk("new"), "2");
    assert_eq!(session.changes(), ["added d/new", "deleted d/old", "deleted gone", "deleted gone/old"]);
    let checkpoint = session.checkpoint();
    session.ok("touch later");
    session.roll_back(&checkpoint);
    assert_eq!((session.ok("ls . d | xargs"), on_disk("later")), (".: d d: new\n".into(), "0".into()));
    session.delete("").json(200);
    eventually("its layers are gone", || on_disk("new") == "0");

    let writer = create("ro");
    assert_eq!(writer.run("head -c 9M /dev/zero >~/big; sleep 300").last()["reason"], "quota");
    eventually("its home is gone", || on_disk("big") == "0");
}

#[test]
fn a_state_directory_that_cannot_hold_markers_is_refused_with_the_cause() {
    let daemon = Daemon::builder().prelude("mkdir state; mount -t ramfs r state").start();
    let body = json!({ "workspace": { "path": daemon.workspace(TREE), "persist": true } });
    daemon.try_create(body).assert_error(503, "NOT_SUPPORTED", "lacks the extended attributes");
    assert_eq!(daemon.session(TREE).0.ok(REPLACE), "./d ./d/new\n");
}

#[test]
fn a_refused_overlay_says_where_the_reason_is() {
    let prelude = "mkdir a b c one two; mount -t overlay o -o lowerdir=a:b one; mount -t overlay o -o lowerdir=one:c two";
    let daemon = Daemon::builder().prelude(prelude).start();
    let reply = daemon.try_create(json!({ "workspace": { "path": daemon.path("two") } }));
    reply.assert_error(500, "RUNTIME_ERROR", "lies on two overlays");
}

#[test]
fn after_a_failed_write_to_the_layers_disk_new_sessions_start_and_can_sync() {
    // The disk's blocks are allotted only as they are written, and so can run out underneath it.
    let prelude = "mkdir thin state; mount -t tmpfs -o size=16M t thin; truncate -s 256M thin/image
        mkfs.ext4 -q -O ^has_journal -E lazy_itable_init=0,nodiscard -N 1000 thin/image
        mount -o loop,errors=continue thin/image state";
    let daemon = Daemon::builder().prelude(prelude).args(["--pool-size", "0"]).start();
    let earlier = daemon.session("").0;
    earlier.ok("touch a; sync a");
    let rolled_back = daemon.session("").0;
    let start = rolled_back.checkpoint();
    rolled_back.roll_back(&start);
    let look = format!(
        "cd {}; ls */origin.json */work/work/incompat/volatile/dirty 2>&- | cut -d/ -f2",
        daemon.path("state/frozen").display()
    );
    eventually("only its next upper layer is in the store", || daemon.in_namespace(&look) == "work\n");
    // An fsync reports the error for its own file, and leaves that of the filesystem unseen.
    daemon.in_namespace(&format!(
        "cd {}; head -c 32M /dev/zero >state/big; if sync state/big; then exit 1; fi; mount -o remount,size=256M thin",
        daemon.path("").display()
    ));
    daemon.session("").0.ok("touch a; sync a");
    earlier.fails("sync a");
    earlier.checkpoint();
    earlier.ok("touch b; sync b");
    rolled_back.roll_back(&start);
    rolled_back.ok("touch b; sync b");
}
