//! The export: its limits, and that a broken one never looks whole.

use std::io::Read;

use serde_json::json;

use crate::support::{Daemon, host};

#[test]
fn gnu_tar_restores_what_the_session_made() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let look = "find . -mindepth 1 -printf '%P %y %m %U:%G %n %T@ %l\\n' | sort | cat -v; getfattr -d f";
    let seen = session.ok(&format!(
        r#"long=$(printf 'n%.0s' {{1..200}}); mkdir -p $long/$long; echo 1 >$long/$long/f; ln $long/$long/f hard
        ln -s ./$long//x/ link; mkfifo pipe; touch f $'\xff\n'; setfattr -n user.k -v v f; chown 12:34 f; chmod 1750 $long; {look}"#
    ));
    let unpack = format!("tar xzpf {} --xattrs --numeric-owner; {look}", session.save_diff().display());
    assert_eq!(host(&daemon.workspace(""), &unpack), seen);
}

#[test]
fn a_long_name_that_is_not_utf8_is_marked_as_binary() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.ok(r"long=$(printf 'n%.0s' {1..200}); touch $long $long$'\xff'");
    let diff = session.save_diff();
    let code =
        format!("tar xzf {0}; ls -b | cut -c200-; zcat {0} | grep -ao 'hdrcharset=.*'", diff.display());
    assert_eq!(host(&daemon.workspace(""), &code), "n\nn\\377\nhdrcharset=BINARY\n");
}

#[test]
fn only_a_persisted_overlay_has_a_diff() {
    let daemon = Daemon::start();
    let path = daemon.workspace("");
    for body in [
        json!({ "isolation": { "workspace": { "path": path } } }),
        json!({ "workspace": { "path": path, "mode": "rw" } }),
    ] {
        let session = daemon.create(body);
        assert_eq!(session.created["artifacts"], json!(null));
        session.get("/diff").assert_error(404, "SESSION_NOT_FOUND", "persist");
        session.post("/commit", json!({})).assert_error(404, "SESSION_NOT_FOUND", "persist");
    }
}

#[test]
fn what_cannot_be_exported_is_refused_before_the_first_byte() {
    let daemon = Daemon::builder().args(["--diff-max-bytes", "1MiB"]).start();
    let (session, workspace) = daemon.session("");
    session.ok("truncate -s 100G sparse");
    session.get("/diff").assert_error(413, "LIMIT_EXCEEDED", "diff_max_bytes");
    session.ok("rm sparse; touch .wh.real");
    session.get("/diff").assert_error(409, "LAYER_REFUSED", ".wh.real");
    session.commit();
    assert!(workspace.join(".wh.real").exists());
}

#[test]
fn a_large_export_takes_little_memory_and_a_broken_one_is_cut_off() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.ok("head -c 32M /dev/urandom >big");
    let before = daemon.memory_kb("VmHWM");
    assert_eq!(session.diff_names(), ["big"]);
    assert!(daemon.memory_kb("VmHWM") < before + 16_000);

    let mut download =
        daemon.open("GET", &format!("{}/diff", session.url), &[], b"").into_body().into_reader();
    let mut received = vec![0; 1024];
    download.read_exact(&mut received).unwrap();
    session.ok(": >big");
    assert!(download.read_to_end(&mut received).is_err(), "the transfer ended cleanly");
    assert!(flate2::read::GzDecoder::new(&received[..]).read_to_end(&mut Vec::new()).is_err());
}

#[test]
fn a_stalled_download_holds_off_neither_commit_nor_delete() {
    let daemon = Daemon::builder().args(["--stall-timeout", "300ms"]).start();
    let (session, _) = daemon.session("");
    session.ok("head -c 32M /dev/urandom >big");
    let download = || daemon.open("GET", &format!("{}/diff", session.url), &[], b"");
    let _stalled = download();
    assert_eq!(session.commit()["added"], 1);
    let _stalled = download();
    session.delete("").json(200);
}
