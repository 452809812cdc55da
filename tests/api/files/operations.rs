//! What each operation does, which is the same under every prefix.

use serde_json::json;

use super::client::{Files, succeeds, under_each_prefix};
use crate::support::{Daemon, host};

#[test]
fn info_describes_each_kind_without_following_links() {
    let code = "printf abc >f; chmod 640 f; touch -d 2020-01-02T03:04:05Z f; mkdir -m 1777 d; ln -s gone l
        mkfifo p; touch -d 1960-01-01 old";
    under_each_prefix(code, |files, shell| {
        let info = files.info("d/../f");
        assert_eq!(
            (&info["path"], &info["size"], &info["mode"]),
            (&json!(files.path("f")), &json!(3), &json!(640))
        );
        assert_eq!(info["modified_at"], "2020-01-02T03:04:05.000000Z");
        assert_eq!(info["owner"], if shell("stat -c %u f") == "0\n" { "root" } else { "4242" });
        assert_eq!(
            ["f", "d", "l", "p"].map(|name| files.info(name)["type"].take()),
            ["file", "directory", "symlink", "other"]
        );
        assert_eq!(files.info("d")["mode"], 1777);
        assert_eq!(files.info("old")["modified_at"], "1970-01-01T00:00:00.000000Z");
        for missing in ["none", "none/x", "f/x"] {
            files.get("/files/info", "f", &[("path", &files.path(missing))]).assert_error(
                404,
                "FILE_NOT_FOUND",
                missing,
            );
        }
    });
}

#[test]
fn listing_and_search_go_depth_first_in_byte_order() {
    let code =
        "mkdir -p a/sub a.d sub; touch .h.txt B.txt a/x.txt a/sub/y.txt a.d/z.rs sub/w.txt; ln -s a link";
    under_each_prefix(code, |files, _| {
        let list = |depth| files.names("/directories/list", &[("depth", depth)]).join(" ");
        assert_eq!(list(""), ".h.txt B.txt a a.d link sub");
        assert_eq!(list("2"), ".h.txt B.txt a a/sub a/x.txt a.d a.d/z.rs link sub sub/w.txt");
        assert_eq!(list("0"), "");
        for (name, depth, cause) in
            [("link", "1", "symlink"), ("B.txt", "1", "not a directory"), ("a", "-1", "depth")]
        {
            files.get("/directories/list", name, &[("depth", depth)]).assert_error(
                400,
                "INVALID_REQUEST_BODY",
                cause,
            );
        }

        let search = |pattern| files.names("/files/search", &[("pattern", pattern)]).join(" ");
        assert_eq!(search(""), ".h.txt B.txt a/sub/y.txt a/x.txt a.d/z.rs link sub/w.txt");
        assert_eq!(search("*.txt"), ".h.txt B.txt a/sub/y.txt a/x.txt sub/w.txt");
        assert_eq!(search("**/*.txt"), search("*.txt"));
        assert_eq!(search("sub/*.txt"), "sub/w.txt");
        assert_eq!(search("**/sub/*"), "a/sub/y.txt sub/w.txt");
        assert_eq!(search("[x-z].{rs,txt}"), "a/sub/y.txt a/x.txt a.d/z.rs");
        assert_eq!(files.get("/files/search", "link", &[]).json(200)[0]["type"], "symlink");
        files.get("/files/search", "a", &[("pattern", "[a")]).assert_error(
            500,
            "RUNTIME_ERROR",
            "not closed",
        );
        for route in ["/files/search", "/directories/list", "/files/download"] {
            files.get(route, "none", &[]).assert_error(404, "FILE_NOT_FOUND", "none");
            files.daemon.get(&format!("{}{route}", files.prefix)).assert_error(400, "MISSING_QUERY", "path");
        }
    });
}

#[test]
fn long_listings_and_deep_trees_are_whole() {
    let daemon = Daemon::start();
    let code = "seq -w 5000 | xargs touch; mkdir -p $(printf 'd/%.0s' {1..1500}); touch $(printf 'd/%.0s' {1..1500})z";
    let files = Files::host(&daemon, &daemon.workspace(code));
    let names = files.names("/files/search", &[]);
    assert_eq!((names.len(), names.is_sorted()), (5001, true));
    succeeds(files.delete("/directories", "d"));
    assert!(!files.base.join("d").exists());
}

#[test]
fn deleting_takes_links_and_spares_their_targets() {
    under_each_prefix(
        "mkdir -p d/e keep; touch f g keep/k d/e/x; ln -s keep l; ln -s ../keep d/l; ln -s no n",
        |files, shell| {
            files.delete("/files", "d").assert_error(500, "RUNTIME_ERROR", "directory");
            for name in ["f", "l", "n", "none", "none/x"] {
                succeeds(files.delete("/files", name));
            }
            for name in ["d", "g", "none"] {
                succeeds(files.delete("/directories", name));
            }
            files.daemon.delete(&format!("{}/directories?path=", files.prefix)).assert_error(
                400,
                "INVALID_REQUEST_BODY",
                "empty",
            );
            assert_eq!(shell("find . | sort"), ".\n./keep\n./keep/k\n");
        },
    );
}

#[test]
fn modes_apply_to_new_directories_and_through_links() {
    under_each_prefix("mkdir -m 1777 shared; touch f; ln -s f l", |files, shell| {
        succeeds(files.post("/directories", "a/b", json!({ "mode": 2770, "owner": null, "group": "" })));
        succeeds(files.post("/directories", "shared", json!({ "mode": 755 })));
        succeeds(files.post("/files/permissions", "l", json!({ "mode": 4750 })));
        succeeds(files.post("/files/permissions", "f", json!({ "mode": 0 })));
        assert_eq!(shell("stat -c %a a a/b shared f"), "755\n2770\n1777\n4750\n");
        for mode in [json!(789), json!(17777), json!(-1), json!("644")] {
            files.post("/files/permissions", "f", json!({ "mode": mode })).assert_error(
                400,
                "INVALID_REQUEST_BODY",
                "mode",
            );
        }
        files.post("/files/permissions", "f", json!({ "owner": "no-one" })).assert_error(
            500,
            "RUNTIME_ERROR",
            "no-one",
        );
        files.post("/files/permissions", "none", json!({ "mode": 600 })).assert_error(
            500,
            "RUNTIME_ERROR",
            "No such",
        );
        files.post("/directories", "f", json!({})).assert_error(500, "RUNTIME_ERROR", "exists");
        files.post("/directories", "f/x", json!({})).assert_error(500, "RUNTIME_ERROR", "Not a directory");
    });
}

#[test]
fn a_move_makes_parents_and_overwrites_only_in_a_session() {
    under_each_prefix("mkdir d; echo 1 >d/x; echo a >a; echo b >b", |files, shell| {
        files.rename("d", "d/in/side").assert_error(400, "INVALID_REQUEST_BODY", "itself");
        files.rename("none", "p/q").assert_error(404, "FILE_NOT_FOUND", "none");
        succeeds(files.rename("d", "new/e"));
        assert_eq!(shell("ls . new/e"), ".:\na\nb\nnew\n\nnew/e:\nx\n");
        if files.prefix.contains("session") {
            succeeds(files.rename("a", "b"));
            assert_eq!(files.read("b"), "a\n");
        } else {
            files.rename("a", "b").assert_error(500, "RUNTIME_ERROR", "exists");
            assert_eq!(files.read("b"), "b\n");
        }
    });
}

#[test]
fn a_move_to_another_filesystem_is_whole_or_not_at_all() {
    let daemon =
        Daemon::builder().prelude("mkdir {dir}/small; mount -t tmpfs -o size=1m none {dir}/small").start();
    let code = "mkdir -p d/e big; echo x >d/e/f; chown 7:8 d/e/f; chmod 4750 d/e/f; ln -s e/f d/l; mkfifo d/p; chmod 550 d/e
        echo y >big/a; head -c 2M /dev/zero >big/z";
    let (files, small) = (Files::host(&daemon, &daemon.workspace(code)), daemon.path("small"));
    let describe = "find d -printf '%p %y %m %U %G %T@ %l\\n' | sort; cat d/l";
    let before = host(&files.base, describe);
    succeeds(files.rename("d", "../small/d"));
    files.rename("big", "../small/big").assert_error(500, "RUNTIME_ERROR", "No space");
    assert_eq!(daemon.in_namespace(&format!("cd {small:?}; ls -A; {describe}")), format!("d\n{before}"));
    assert_eq!(host(&files.base, "ls . big"), ".:\nbig\n\nbig:\na\nz\n");
    files.delete("/directories", "../small").assert_error(400, "INVALID_REQUEST_BODY", "mount point");
}

#[test]
fn a_move_to_another_filesystem_keeps_holes_and_attributes() {
    let daemon =
        Daemon::builder().prelude("mkdir {dir}/small; mount -t tmpfs -o size=16m none {dir}/small").start();
    // `long` has more data in one extent than the copy takes in one step.
    let code = "mkdir d; cd d; touch empty; truncate -s 20M hole middle last long; echo x >first; truncate -s 20M first
        echo x | dd of=middle bs=1M seek=7 conv=notrunc status=none; echo x >>last
        head -c 9M /dev/urandom | dd of=long bs=1M seek=3 conv=notrunc status=none
        setfacl -m u:7:r middle .";
    let files = Files::host(&daemon, &daemon.workspace(code));
    let small = daemon.path("small");
    let describe = "cksum d/*; getfacl -n d d/middle";
    let before = host(&files.base, describe);
    succeeds(files.rename("d", "../small/d"));
    assert_eq!(daemon.in_namespace(&format!("cd {small:?}; {describe}")), before);
}

#[test]
fn a_move_between_two_mounts_of_one_directory_loses_nothing() {
    let daemon = Daemon::builder().args(["--allowed-writable", "{dir}"]).start();
    let workspace = daemon.workspace("mkdir d; echo x | tee f >d/g");
    let binds = json!([{ "source": workspace, "dest": "/tmp/again" }]);
    let session = daemon.create(json!({ "workspace": { "path": workspace, "mode": "rw" }, "binds": binds }));
    let files = Files::of(&session);
    files.rename("f", "/tmp/again/f").assert_error(400, "INVALID_REQUEST_BODY", "same file");
    files.rename("d", "/tmp/again/d/e").assert_error(400, "INVALID_REQUEST_BODY", "itself");
    assert_eq!(host(&workspace, "find . | sort; cat f"), ".\n./d\n./d/g\n./f\nx\n");
}

#[test]
fn replace_is_literal_and_binary_safe() {
    under_each_prefix(r"printf 'a.*\xff\0a.*\r\n' >f; chmod 750 f; ln -s f l", |files, shell| {
        let edit = |route, old| files.post(route, "l", json!({ "old": old, "new": "$1é" }));
        let counts = |count| json!({ files.path("l"): { "replacedCount": count } });
        assert_eq!(edit("/files/replace?verbose=true", "a.*").json(200), counts(2));
        assert_eq!(edit("/files/replace?verbose=true", "a.*").json(200), counts(0));
        succeeds(edit("/files/replace?verbose=false", "zz"));
        assert_eq!(edit("/files/replace", "zz").body.is_empty(), !files.prefix.contains("session"));
        assert_eq!(files.download("f").body, b"$1\xc3\xa9\xff\0$1\xc3\xa9\r\n");
        assert_eq!(shell("stat -c '%a %F' f l"), "750 regular file\n777 symbolic link\n");
        edit("/files/replace", "").assert_error(400, "INVALID_REQUEST_BODY", "old");
        files.post("/files/replace", "none", json!({ "old": "a", "new": "b" })).assert_error(
            404,
            "FILE_NOT_FOUND",
            "none",
        );

        shell("echo one >h; chmod 666 h; ln h twin");
        files.post("/files/replace", "h", json!({ "old": "one", "new": "1" })).json(200);
        assert_eq!(files.read("twin"), "1\n");
    });
}

#[test]
fn parallel_replacements_in_one_file_all_count() {
    under_each_prefix("printf '<%s>' {1..16} >f", |files, _| {
        std::thread::scope(|scope| {
            for number in 1..=16 {
                let edit = json!({ "old": format!("<{number}>"), "new": "." });
                scope.spawn(|| files.post("/files/replace", "f", edit).json(200));
            }
        });
        assert_eq!(files.read("f"), ".".repeat(16));
    });
}

#[test]
fn any_name_makes_the_round_trip() {
    let longest = "é".repeat(127) + "x";
    let names = [
        "A$B.class",
        "${X",
        "~x",
        " a+b %41&#?=; ",
        "q\"\\'",
        "line\r\nbreak\t\x7f",
        "-rf",
        "日本語",
        "*[{",
        &longest,
    ];
    under_each_prefix("", |files, _| {
        for name in names {
            files.write(name, "old");
            files.write(name, name);
            assert_eq!(files.names("/files/search", &[]), [name]);
            assert_eq!(files.read(name), name);
            succeeds(files.delete("/files", name));
        }
        files.upload("a\0b", "").assert_error(400, "INVALID_REQUEST_BODY", "NUL");
        files.upload("dir/", "").assert_error(400, "INVALID_REQUEST_BODY", "directory");
    });
}

#[test]
fn fifos_devices_and_loops_fail_at_once() {
    under_each_prefix("mkfifo -m 666 pipe; mknod -m 666 zero c 1 5; ln -s loop loop", |files, _| {
        for (name, cause) in [("pipe", "regular"), ("zero", "regular"), ("loop", "symlinks")] {
            let edit = files.post("/files/replace", name, json!({ "old": "a", "new": "b" }));
            for reply in [files.download(name), files.upload(name, "x"), edit] {
                assert!(reply.status >= 400 && reply.text().contains(cause), "{}", reply.text());
            }
        }
        assert_eq!(files.names("/files/search", &[]), ["loop", "pipe", "zero"]);
    });
}

#[test]
fn host_paths_expand_variables_and_the_home() {
    let daemon = Daemon::builder().env("PLACE", "{dir}/home").start();
    let files = Files::host(&daemon, "".as_ref());
    files.write("~/f", "x");
    for path in ["$PLACE/f", "${PLACE}/./f", "home/f", "~/none/../f"] {
        assert_eq!(files.info(path)["path"], json!(daemon.path("home/f")));
    }
    Files::identity(&daemon, 0, "".as_ref()).download("$PLACE/f").assert_error(
        404,
        "FILE_NOT_FOUND",
        "\"/$PLACE/f",
    );
}
