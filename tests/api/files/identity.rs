//! `/v1/filesystem/{uid}/{gid}`: the kernel decides what the identity may do.

use serde_json::json;

use super::client::{Files, GUEST, succeeds};
use crate::support::{Daemon, UNPRIVILEGED, host};

#[test]
fn an_identity_has_only_its_own_rights() {
    let daemon = Daemon::start();
    let code = "mkdir -m 700 closed; mkdir -m 777 open; touch closed/x; echo s >secret; chmod 640 secret
        echo r >open/theirs; echo w | tee shared >open/shared; chmod 666 shared open/shared";
    let files = Files::identity(&daemon, GUEST, &daemon.workspace(code));
    for reply in [
        files.download("secret"),
        files.download("closed/x"),
        files.get("/directories/list", "closed", &[]),
        files.upload("new", ""),
        files.upload("open/theirs", ""),
        files.post("/files/replace", "open/theirs", json!({ "old": "r", "new": "" })),
        files.delete("/files", "secret"),
        files.rename("secret", "open/mine"),
    ] {
        reply.assert_error(500, "RUNTIME_ERROR", "Permission denied");
    }
    files.upload_with("open/gift", json!({ "owner": "root" }), "").assert_error(
        500,
        "RUNTIME_ERROR",
        "not permitted",
    );
    assert_eq!(files.names("/files/search", &[]), ["open/shared", "open/theirs", "secret", "shared"]);

    for name in ["open/d/mine", "shared", "open/shared"] {
        files.write(name, "new");
        assert_eq!(files.read(name), "new");
    }
    assert_eq!(
        host(&files.base, "stat -c %u:%g open/d open/d/mine shared open/shared"),
        "4242:4242\n4242:4242\n0:0\n0:0\n"
    );
    assert_eq!(Files::host(&daemon, &files.base).read("secret"), "s\n");
    assert_eq!(Files::identity(&daemon, 0, &files.base).read("secret"), "s\n");
}

#[test]
fn an_account_brings_its_groups_and_home() {
    let prelude = "echo guest:x:4242:4242::{dir}/home:/bin/sh >passwd; echo club:x:77:guest >group
        mount --bind passwd /etc/passwd; mount --bind group /etc/group
        echo s >home/f; chgrp 77 home/f; chmod 640 home/f";
    let daemon = Daemon::builder().prelude(prelude).start();
    let files = Files::identity(&daemon, GUEST, "".as_ref());
    assert_eq!((files.read("~/f"), files.info("~/f")["group"].take()), ("s\n".into(), json!("club")));
    assert_eq!(Files::identity(&daemon, GUEST + 1, "".as_ref()).info("~")["path"], "/");
}

#[test]
fn an_identity_that_cannot_be_had_is_refused() {
    let daemon = Daemon::builder().unprivileged(true).start();
    let base = daemon.workspace("");
    for ids in ["x/0", "0/-1", "4294967295/0"] {
        daemon.get(&format!("/v1/filesystem/{ids}/files/info")).assert_error(
            400,
            "INVALID_REQUEST_BODY",
            "id must",
        );
    }
    for id in [0, GUEST] {
        Files::identity(&daemon, id, &base).upload("f", "").assert_error(
            503,
            "FILESYSTEM_IDENTITY_UNAVAILABLE",
            "uid",
        );
    }
    succeeds(Files::identity(&daemon, UNPRIVILEGED, &base).upload("own", ""));
    assert_eq!(host(&base, "ls"), "own\n");
}
