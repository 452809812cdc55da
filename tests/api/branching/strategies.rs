//! Commits that leave something out, or refuse.

use serde_json::{Value, json};

use crate::support::{Daemon, RENAME, Session, each_identity, host, tree};

pub fn carefully(session: &Session) -> crate::support::Reply {
    session.post("/commit", json!({ "strategy": "fail-on-conflict" }))
}

fn counts(reply: &Value) -> [u64; 4] {
    ["added", "modified", "deleted", "skipped"].map(|key| reply[key].as_u64().unwrap())
}

#[test]
fn skip_existing_only_adds_and_leaves_the_rest_for_later() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("mkdir d; echo old | tee a d/a gone >file");
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session.ok("rm gone file; mkdir file n; echo new | tee a d/a d/b file/x >n/x; chmod 700 d");
        let reply = session.post("/commit", json!({ "strategy": "skip-existing" })).json(200);
        assert_eq!(counts(&reply), [3, 0, 0, 4]);
        assert_eq!(
            host(&workspace, "cat a d/a d/b gone file n/x | xargs; stat -c %a d"),
            "old old new old old new\n755\n"
        );
        carefully(&session).json(200);
        assert_eq!(
            host(&workspace, "cat a d/a file/x | xargs; stat -c %a d; ls | xargs"),
            "new new new\n700\na d file n\n"
        );
    });
}

#[test]
fn paths_commits_only_what_it_names() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("mkdir d gone m; touch d/{a,b} gone/{a,b} m/x src src.bak");
    session.ok(&format!(
        "rm -r gone d/a; mkdir -p n/sub; echo new | tee d/b n/{{sub/,}}x src >src.bak; {RENAME} m moved"
    ));
    let paths = json!(["./d/a", "gone/a", "n/sub/", workspace.join("src"), "moved", "unchanged"]);
    assert_eq!(counts(&session.post("/commit", json!({ "paths": paths })).json(200)), [5, 1, 2, 0]);
    assert_eq!(tree(&workspace), "d d/b gone gone/b m m/x moved moved/x n n/sub n/sub/x src src.bak\n");
    assert_eq!(host(&workspace, "cat src src.bak d/b"), "new\n");
    assert_eq!(
        session.changes(),
        [
            "modified d/b",
            "deleted gone",
            "deleted gone/b",
            "deleted m",
            "deleted m/x",
            "added n/x",
            "modified src.bak"
        ]
    );

    host(&workspace, "echo host >src");
    carefully(&session).json(200);
    assert_eq!(session.changes(), ["modified src"]);
    for (body, cause) in [
        (json!({ "paths": [] }), "empty"),
        (json!({ "paths": ["../x"] }), "`..`"),
        (json!({ "paths": ["/etc"] }), "lies in no overlay"),
        (json!({ "paths": ["d"], "reset_upper_after": true }), "would discard"),
        (json!({ "strategy": "skip-existing", "reset_upper_after": true }), "would discard"),
    ] {
        session.post("/commit", body).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
}

#[test]
fn a_conflict_is_named_and_nothing_is_written() {
    // What the session does, then the host, and the conflicts.
    let stories: [(&str, &str, &[&str]); 12] = [
        ("echo session >a", "echo host >a", &["a"]),
        ("echo session >a", "echo host >t; touch -d @5 t; mv t a", &["a"]),
        ("echo session >>a", "rm a", &["a"]),
        ("echo session >new", "echo host >new", &["new"]),
        ("rm a", "echo host >a", &["a"]),
        ("rm -r d", "echo host >d/x; touch d/y", &["d/x", "d/y"]),
        ("rm -r d; touch d", "touch d/y", &["d/y"]),
        ("mkdir new", "touch new", &["new"]),
        ("echo session >d/x", "echo host >a; touch d/y", &[]),
        ("echo same >a; rm d/x", "echo same >a; rm d/x", &[]),
        ("mv a b", "touch other", &[]),
        ("mkdir new; touch new/ours", "mkdir new; touch new/theirs", &[]),
    ];
    each_identity(|daemon, uid_mode| {
        for (ours, theirs, conflicts) in stories {
            let workspace = daemon.workspace("mkdir d; echo old | tee a >d/x");
            let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
            session.ok(&format!("touch unrelated; {ours}"));
            host(
                &workspace,
                &format!("{theirs}; find . ! -uid $(stat -c %u .) -exec chown --reference . {{}} +"),
            );
            let look = "find . -printf '%p %T@ %C@\\n' | sort";
            let (before, reply) = (host(&workspace, look), carefully(&session));
            if conflicts.is_empty() {
                reply.json(200);
            } else {
                reply.assert_error(409, "COMMIT_CONFLICT", "nothing was committed");
                assert_eq!(reply.json(409)["conflicts"], json!(conflicts), "{ours} against {theirs}");
                assert_eq!(host(&workspace, look), before);
                session.commit();
            }
            assert!(workspace.join("unrelated").exists(), "{ours} against {theirs}");
            session.delete("").json(200);
        }
    });
}

#[test]
fn a_sessions_own_commits_are_no_conflict_but_what_follows_them_is() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("touch b");
    for code in ["echo 1 >a", "echo 2 >a"] {
        session.ok(code);
        carefully(&session).json(200);
    }
    host(&workspace, "echo host | tee a >b");
    session.ok("touch c");
    carefully(&session).json(200);
    // That commit was of another path, so it settled neither.
    session.ok("echo 3 | tee a >b");
    assert_eq!(carefully(&session).json(409)["conflicts"], json!(["a", "b"]));

    host(&workspace, "echo host >a");
    session.post("/reset", json!({})).json(200);
    session.ok("echo 4 >a");
    carefully(&session).json(200);
}

#[test]
fn a_conflict_in_one_overlay_keeps_all_from_being_written() {
    let daemon = Daemon::start();
    let [first, second] = [(); 2].map(|()| daemon.workspace("touch a"));
    let session = daemon.create(json!({ "overlays": [{ "path": first }, { "path": second }] }));
    session.ok(&format!("echo session | tee a {}/a", second.display()));
    host(&second, "echo host >a");
    carefully(&session).json(409);
    assert_eq!(host(&first, "cat a"), "");
}

#[test]
fn commits_to_one_workspace_never_interleave() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("");
    for strategy in ["overwrite", "fail-on-conflict"] {
        let sessions = [0, 1, 2, 3].map(|index| {
            let session = daemon.session_on(&workspace);
            session.ok(&format!("for n in $(seq 200); do echo {strategy} {index} >$n; done"));
            session
        });
        let mut statuses = std::thread::scope(|scope| {
            let commit = |session| {
                scope.spawn(move || Session::post(session, "/commit", json!({ "strategy": strategy })).status)
            };
            sessions.each_ref().map(commit).map(|thread| thread.join().unwrap())
        });
        statuses.sort();
        assert_eq!(statuses, if strategy == "overwrite" { [200; 4] } else { [200, 409, 409, 409] });
        assert_eq!(host(&workspace, "ls -A | wc -l; sort -u * | wc -l"), "200\n1\n");
    }
}
