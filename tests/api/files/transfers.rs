//! Uploads and downloads, whole and broken.

use std::io::Read;

use serde_json::json;

use super::client::{FORM, Files, part, requests_in_progress, succeeds, under_each_prefix};
use crate::support::{Daemon, eventually, host};

#[test]
fn downloads_come_whole_by_range_or_by_lines() {
    let code =
        r"printf 0123456789 >f; touch -d 2020-01-02T03:04:05Z f; printf 'a\r\n\nb\rc\r\r\nd\n' >t; : >é";
    under_each_prefix(code, |files, _| {
        let whole = files.download("f").headers;
        let header =
            ["content-type", "content-length", "accept-ranges", "last-modified", "content-disposition"];
        let date = "Thu, 02 Jan 2020 03:04:05 GMT";
        assert_eq!(
            header.map(|name| &whole[name]),
            ["application/octet-stream", "10", "bytes", date, "attachment; filename=\"f\""]
        );
        assert_eq!(
            files.download("é").headers["content-disposition"],
            "attachment; filename=\"%C3%A9\"; filename*=UTF-8''%C3%A9"
        );

        let get = |more, headers: &[(&str, &str)]| {
            files.daemon.request("GET", &files.url("/files/download", "f", more), headers, b"")
        };
        for (range, text, served) in
            [("2-4", "234", "2-4"), ("8-", "89", "8-9"), ("-3", "789", "7-9"), ("20-,9-99,0-1", "9", "9-9")]
        {
            let reply = get(&[], &[("Range", &format!("bytes={range}")), ("If-Range", date)]);
            assert_eq!((reply.status, reply.text()), (206, text.into()));
            assert_eq!(reply.headers["content-range"], format!("bytes {served}/10"));
        }
        for range in ["bytes=10-", "bytes=4-2", "bytes=-0", "bytes=x", "bytes=99999999999999999999-"] {
            get(&[], &[("Range", range)]).assert_error(416, "INVALID_RANGE", "10 bytes");
        }
        assert_eq!(get(&[], &[("Range", "bytes=1-"), ("If-Range", "another date")]).status, 200);
        assert_eq!(get(&[], &[("Range", "lines=1-2")]).text(), "0123456789");
        assert_eq!(get(&[], &[("Range", "Bytes=8-99999999999999999999")]).text(), "89");
        get(&[("limit", "1")], &[("Range", "bytes=0-1")]).assert_error(400, "INVALID_REQUEST_BODY", "Range");
        get(&[("offset", "0")], &[]).assert_error(400, "INVALID_REQUEST_BODY", "offset");

        for (offset, limit, text) in
            [("1", "", "a\n\nb\rc\nd"), ("", "2", "a\n"), ("3", "1", "b\rc"), ("5", "", "")]
        {
            let reply = files.get("/files/download", "t", &[("offset", offset), ("limit", limit)]);
            assert_eq!((reply.status, reply.text()), (200, text.into()));
            assert_eq!(reply.headers["content-type"], "text/plain; charset=utf-8");
        }
    });
}

#[test]
fn large_files_stream_in_flat_memory() {
    let mut block = vec![0; 1_000_003];
    fastrand::Rng::with_seed(1).fill(&mut block);
    let content = block.repeat(48);
    under_each_prefix("head -c 48M /dev/zero >line", |files, _| {
        let peak_before = files.daemon.memory_kb("VmHWM");
        files.write("big", &content);
        assert!(files.download("big").body == content);
        let url = files.url("/files/download", "big", &[]);
        assert!(
            files.daemon.request("GET", &url, &[("Range", "bytes=7-900000")], b"").body
                == content[7..=900_000]
        );
        assert_eq!(files.get("/files/download", "line", &[("limit", "1")]).body.len(), 48 << 20);
        let (heap, peak) = (files.daemon.memory_kb("RssAnon"), files.daemon.memory_kb("VmHWM"));
        assert!(
            heap < 24 << 10 && peak < peak_before + (24 << 10),
            "{heap} kB; {peak_before} kB, then {peak} kB"
        );
    });
}

#[test]
fn a_file_that_misstates_its_size_is_read_to_its_end() {
    let daemon = Daemon::start();
    assert!(Files::host(&daemon, "/proc/self".as_ref()).read("status").contains("VmRSS"));
}

#[test]
fn parts_pair_up_in_any_order() {
    under_each_prefix("", |files, shell| {
        let (meta, file) =
            (|name| files.metadata(name, json!({ "owner": null, "extra": 1 })), |text| part("file", text));
        succeeds(files.send_form(&[
            meta("a"),
            meta("b"),
            file("1"),
            part("other", "?"),
            file(""),
            file("3"),
            meta("c"),
        ]));
        assert_eq!(files.begin_upload("d", b"4").finish_upload(), "200");
        assert_eq!(shell("tail a b c d | tr -d '\\n'"), "==> a <==1==> b <====> c <==3==> d <==4");

        for (parts, code, cause) in [
            (vec![file("x")], "INVALID_FILE_METADATA", "no `metadata`"),
            (vec![part("metadata", "{"), file("x")], "INVALID_FILE_METADATA", "JSON"),
            (vec![part("metadata", "{}"), file("x")], "INVALID_FILE_METADATA", "path"),
            (vec![files.metadata("e", json!({ "mode": 999 })), file("x")], "INVALID_FILE_METADATA", "octal"),
            (vec![meta("e")], "INVALID_FILE_CONTENT", "no `file`"),
            (vec![meta("a"), file("x"), meta("e")], "INVALID_FILE", "2 `metadata`"),
        ] {
            files.send_form(&parts).assert_error(400, code, cause);
        }
        let url = format!("{}/files/upload", files.prefix);
        files.daemon.post(&url, json!({})).assert_error(400, "INVALID_FILE", "multipart");
        files.daemon.request("POST", &url, &[FORM], &[meta("e"), file("x")].concat()).assert_error(
            400,
            "INVALID_FILE",
            "ends",
        );
        assert_eq!(shell("ls -A"), "a\nb\nc\nd\n");
    });
}

#[test]
fn an_upload_keeps_what_it_does_not_name() {
    let code = "echo old >f; chmod 640 f; ln -s f l; ln -s sub/made dangling
        python3 -c 'import os; os.setxattr(\"f\", \"user.note\", b\"kept\")'";
    under_each_prefix(code, |files, shell| {
        let before = shell("stat -c '%a %u %g' f");
        files.write("l", "new");
        files.write("dangling", "!");
        assert_eq!(shell("stat -c '%a %u %g' f; cat f sub/made"), before + "new!");
        assert_eq!(shell("python3 -c 'import os; print(os.getxattr(\"f\", \"user.note\"))'"), "b'kept'\n");
        succeeds(files.upload_with("f", json!({ "mode": 4500 }), "x"));
        assert_eq!(files.info("f")["mode"], 4500);
        assert_eq!(files.info("sub/made")["mode"], if files.prefix.contains("session") { 644 } else { 755 });
    });
}

#[test]
fn parallel_uploads_share_their_new_parents() {
    let daemon = Daemon::start();
    let files = &Files::host(&daemon, &daemon.workspace(""));
    std::thread::scope(|scope| {
        for number in 0..8 {
            let owner = json!({ "owner": "nobody", "group": "77" });
            scope.spawn(move || succeeds(files.upload_with(&format!("a/b/{number}"), owner, "x")));
        }
    });
    files.write("a/b/0", "keeps its owner");
    assert_eq!(host(&files.base, "find a -printf '%u:%G\\n'"), "nobody:77\n".repeat(10));
}

#[test]
fn a_cut_off_upload_leaves_no_trace() {
    under_each_prefix("echo old >f", |files, shell| {
        eventually("the daemon is at rest", || requests_in_progress(files.daemon) == 0);
        let uploads = ["f", "new/g"].map(|name| files.begin_upload(name, &[7; 1 << 20]));
        eventually("both have begun", || requests_in_progress(files.daemon) == 2);
        assert_eq!(shell("cat f"), "old\n");
        drop(uploads);
        eventually("both have ended", || requests_in_progress(files.daemon) == 0);
        assert_eq!(shell("ls -A; cat f"), "f\nold\n");
    });
}

/// Has the daemon's `openat` answer `O_TMPFILE` as an overlay does before Linux 6.10.
const NO_UNNAMED_FILES: &str = r#"exec python3 -c '
import ctypes, errno, os, struct, sys
openat = {"x86_64": 257, "aarch64": 56}[os.uname().machine]
steps = [(0x20, 0, 0, 0), (0x15, 0, 3, openat), (0x20, 0, 0, 32), (0x45, 0, 1, os.O_TMPFILE & ~os.O_DIRECTORY),
    (6, 0, 0, 0x50000 | errno.ENOTSUP), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])' "$@""#;

#[test]
fn uploads_are_as_safe_where_every_file_needs_a_name() {
    let daemon = Daemon::builder().prelude(NO_UNNAMED_FILES).args(["--upper-max-bytes", "8MiB"]).start();
    let (session, _) = daemon.session("echo old >f");
    let files = Files::of(&session);
    let upload = files.begin_upload("f", b"half");
    eventually("it has a temporary name", || session.ok("ls -A").contains(".execd-"));
    drop(upload);
    files.upload("f", vec![0; 9 << 20]).assert_error(413, "LIMIT_EXCEEDED", "cap");
    eventually("both have ended", || requests_in_progress(&daemon) == 0);
    assert_eq!(session.ok("ls -A; cat f"), "f\nold\n");
    files.write("f", vec![0; 7 << 20]);
    files.write("d/g", "new");
    assert_eq!(session.ok("ls -A; wc -c <f; cat d/g"), "d\nf\n7340032\nnew");
}

#[test]
fn a_full_disk_leaves_the_old_file_whole() {
    let prelude = "mkdir d; mount -t tmpfs -o size=1m none d; echo old >d/f; echo old >d/g; touch d/bound; mount --bind d/g d/bound";
    let daemon = Daemon::builder().prelude(prelude).start();
    let (files, large) = (Files::host(&daemon, &daemon.path("d")), "x".repeat(8 << 20));
    for name in ["f", "bound"] {
        files.upload(name, &large).assert_error(500, "RUNTIME_ERROR", "No space");
        files.post("/files/replace", name, json!({ "old": "o", "new": large })).assert_error(
            500,
            "RUNTIME_ERROR",
            "No space",
        );
        assert_eq!(files.read(name), "old\n");
    }
    files.write("bound", "1");
    assert_eq!(files.read("g"), "1");
    assert_eq!(files.names("/directories/list", &[]), ["bound", "f", "g"]);
}

#[test]
fn stalled_transfers_hold_off_a_commit_only_until_they_time_out() {
    let daemon = Daemon::builder().args(["--stall-timeout", "1s", "--commit-wait", "50s"]).start();
    let (session, _) = daemon.session("truncate -s 1G big");
    let files = Files::of(&session);
    let mut download = files.connect(&format!("GET {}", files.url("/files/download", "big", &[])), "");
    assert_eq!(download.status(), "200");
    let mut upload = files.begin_upload("new", b"half");
    assert_eq!(session.commit()["added"], 0);
    assert_eq!(upload.status(), "408");
    assert!(download.0.read_to_end(&mut Vec::new()).unwrap() < 1 << 30);
}

#[test]
fn transfers_exclude_a_commit_but_not_a_run_or_a_delete() {
    let daemon = Daemon::builder().args(["--stall-timeout", "1h", "--commit-wait", "200ms"]).start();
    let (session, _) = daemon.session("truncate -s 1G big");
    let files = Files::of(&session);
    let _download = files.connect(&format!("GET {}", files.url("/files/download", "big", &[])), "");
    let mut upload = files.begin_upload("new", b"half");
    eventually("both have begun", || requests_in_progress(&daemon) == 2);
    session.ok("test ! -e new");
    session.post("/commit", json!({})).assert_error(409, "SESSION_BUSY", "transfer");
    session.delete("").json(200);
    assert_eq!(upload.status(), "409");
    eventually("both have ended", || requests_in_progress(&daemon) == 0);
}

#[test]
fn a_download_resumes_only_under_the_tag_of_the_same_content() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("printf 0123 >f; touch -d 2020-01-01 f");
    let url = format!("/files/download?path={}/f", workspace.display());
    let head = daemon.request("HEAD", &url, &[], b"");
    assert_eq!((head.status, head.headers["content-length"].as_bytes()), (200, &b"4"[..]));
    let tag = head.headers["etag"].to_str().unwrap();
    let resume = || daemon.request("GET", &url, &[("Range", "bytes=2-"), ("If-Range", tag)], b"").text();
    assert_eq!(resume(), "23");
    // A kernel's clock for files may stand still for some milliseconds.
    host(
        &workspace,
        "old=$(stat -c %z f); while [ \"$(stat -c %z f)\" = \"$old\" ]; do printf abcd >f; done; touch -d 2020-01-01 f",
    );
    assert_eq!(resume(), "abcd");
}
