//! The list of changes, and the patch.

use serde_json::json;

use crate::support::{Daemon, RENAME, each_identity, host};

#[test]
fn changes_lists_what_differs_and_nothing_else() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace(
            "mkdir -p d/sub kept type; echo 1 | tee same edited mode d/sub/x kept/k type/t touched; ln -s a link",
        );
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session
            .ok("echo 1 >same; touch touched kept/k passing; echo 2 >edited; chmod +x mode; ln -sfn b link");
        session.checkpoint();
        session.ok("rm -r d type passing; echo four >type; mkdir n; mkfifo n/pipe; touch n.txt");
        let expected = [
            "deleted d",
            "deleted d/sub",
            "deleted d/sub/x",
            "modified edited",
            "modified link",
            "modified mode",
            "added n",
            "added n.txt",
            "added n/pipe",
            "modified type",
            "deleted type/t",
        ];
        assert_eq!(session.changes(), expected);
        let listed = session.get("/changes").json(200)["changes"].clone();
        assert_eq!(listed[0], json!({ "path": "d", "change": "deleted", "type": "directory", "size": 0 }));
        assert_eq!(listed[9], json!({ "path": "type", "change": "modified", "type": "file", "size": 5 }));
        assert_eq!([&listed[4]["type"], &listed[8]["type"]], ["symlink", "fifo"]);
        session.commit();
        assert!(session.changes().is_empty());
    });
}

#[test]
fn a_renamed_directory_is_listed_at_both_names() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("mkdir d; touch d/x owner");
    session.ok(&format!("{RENAME} d e; chown 7 owner"));
    assert_eq!(session.changes(), ["deleted d", "deleted d/x", "added e", "added e/x", "modified owner"]);
}

#[test]
fn git_applies_the_patch_and_takes_it_back() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session(
        r"git init -q; seq 100 >text; printf 'a\r\nb\rc' >endings; head -c 3000 /dev/urandom | tee binary >gone.bin
        seq 3 | tee mode 'sp ace' emptied to-link to-directory >gone; touch gone.empty; ln -s text link
        mkdir -p d/sub to-file; echo x | tee d/sub/x >to-file/x",
    );
    let look = r"find . -name .git -prune -o \( -type f -o -type l \) -printf '%P %y %m %l\n' | sort | cat -v
        find . -name .git -prune -o -type f -print0 | sort -z | xargs -0 md5sum | cat -v";
    let before = host(&workspace, look);
    session.ok(
        r#"sed -i '1d; 50s/$/!/; 60a new' text; echo 101 >>text; printf 'a\r\nB\rc' >endings; printf '\0' >>binary
        chmod +x mode; echo 4 >>'sp ace'; : >emptied; rm gone*; ln -sfn other link; ln -sf text to-link; mv d e
        rm -r to-file to-directory; echo y >to-file; mkdir to-directory; echo y >to-directory/y; touch new.empty
        echo odd >$'a"b\\c\n\xff'; head -c 9M /dev/urandom >large; printf 'no end' >unended
        mkdir hollow; mkfifo pipe; git add text"#,
    );
    let patch = session.save_patch();
    let skipped = host(&workspace, &format!("grep -a '^# ' {}", patch.display()));
    let named = [
        "# skipped .git: git's own files",
        "# skipped hollow: an empty directory",
        "# skipped pipe: a special file",
    ];
    assert_eq!(skipped.lines().collect::<Vec<_>>(), named);
    let (seen, copy) = (session.ok(look), daemon.workspace(&format!("cp -a {}/. .", workspace.display())));
    let apply =
        |flag| host(&copy, &format!("git apply --whitespace=nowarn {flag} {}; {look}", patch.display()));
    assert_eq!(apply(""), seen);
    assert_eq!(apply("--reverse"), before);
    assert_eq!(
        host(&workspace, &format!("git apply --numstat {} | grep -w text", patch.display())),
        "3\t2\ttext\n"
    );
}

#[test]
fn a_patch_honours_the_size_limit_and_names_its_formats() {
    let daemon = Daemon::builder().args(["--diff-max-bytes", "1MiB"]).start();
    let (session, _) = daemon.session("");
    assert_eq!(session.get("/diff?format=patch").text(), "");
    session.ok("truncate -s 100G sparse");
    session.get("/diff?format=patch").assert_error(413, "LIMIT_EXCEEDED", "diff_max_bytes");
    session.get("/diff?format=zip").assert_error(400, "INVALID_REQUEST_BODY", "\"patch\"");
}
