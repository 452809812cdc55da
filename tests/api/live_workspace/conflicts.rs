//! A commit loses no one's write, and does not take its own for someone else's.

use std::path::Path;

use serde_json::json;

use crate::layers::layer_bytes;
use crate::support::{Daemon, RENAME, Session, each_identity, eventually, host, tree};

/// Plays a story of one step to a line, on a workspace that `fill` makes:
///
/// - `A: code` runs in session A, `B: code` in session B, and `host: code` outside the daemon.
/// - `A commit` overwrites. `A commit BODY` sends that body, and `A reset` resets.
/// - `A careful` commits with `fail-on-conflict`. `A careful x y` expects conflicts at those paths.
/// - `A refresh` catches up with what the host has written.
/// - `A checkpoint`, `A rollback N` and `A fork`, after which A is the fork.
/// - `tree …` and `text …` give the workspace's paths, and the text of its files.
pub fn play(daemon: &Daemon, uid_mode: &str, fill: &str, story: &str) {
    let workspace = daemon.workspace(fill);
    let on_host = |code: &str| {
        let owners = "find . ! -uid $(stat -c %u .) -exec chown -h --reference . {} +";
        // Before Linux 6.13, file times advance in ticks.
        host(&workspace, &format!("sleep .01; {code}\n{owners}; sleep .01"))
    };
    play_on(daemon, uid_mode, &workspace, &on_host, story);
}

fn play_on(daemon: &Daemon, uid_mode: &str, workspace: &Path, on_host: &dyn Fn(&str) -> String, story: &str) {
    let create = || daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
    let mut sessions: Vec<Session> = (0..=usize::from(story.contains('B'))).map(|_| create()).collect();
    let mut checkpoints = Vec::new();
    for step in story.lines().map(str::trim) {
        let context = format!("at `{step}` in:\n{story}");
        let (who, rest) = step.split_once(' ').unwrap();
        let (verb, argument) = rest.split_once(' ').unwrap_or((rest, ""));
        let session = &mut sessions[usize::from(who.starts_with('B'))];
        match (who, verb) {
            ("A:" | "B:", _) => drop(session.ok(rest)),
            ("host:", _) => drop(on_host(rest)),
            ("tree", _) => {
                assert_eq!(
                    on_host("find . -mindepth 1 -printf '%P\\n' | sort | xargs").trim(),
                    rest,
                    "{context}"
                )
            }
            ("text", _) => {
                assert_eq!(on_host("find . -type f | sort | xargs cat | xargs").trim(), rest, "{context}")
            }
            (_, "commit") => {
                let body = if argument.is_empty() { json!({}) } else { argument.parse().unwrap() };
                let reply = session.post("/commit", body);
                assert_eq!(reply.status, 200, "{} {context}", reply.text());
            }
            (_, "careful") => {
                let reply = session.post("/commit", json!({ "strategy": "fail-on-conflict" }));
                let expected: Vec<_> = argument.split_whitespace().collect();
                assert_eq!(
                    reply.status,
                    if expected.is_empty() { 200 } else { 409 },
                    "{} {context}",
                    reply.text()
                );
                if !expected.is_empty() {
                    assert_eq!(reply.json(409)["conflicts"], json!(expected), "{context}");
                }
            }
            (_, "reset") => drop(session.post("/reset", json!({})).json(200)),
            (_, "refresh") => assert_eq!(session.post("/refresh", json!({})).status, 200, "{context}"),
            (_, "checkpoint") => checkpoints.push(session.checkpoint()),
            (_, "rollback") => session.roll_back(&checkpoints[argument.parse::<usize>().unwrap()]),
            (_, "fork") => *session = session.fork(json!({})).remove(0),
            _ => panic!("no such step {context}"),
        }
    }
    sessions.iter().for_each(|session| drop(session.delete("").json(200)));
}

const FILES: &str = "mkdir d; echo old | tee f >d/f";

#[test]
fn a_commit_of_other_paths_hides_no_conflict() {
    let daemon = Daemon::start();
    let commits = [
        "careful",
        r#"commit {"paths":["other"]}"#,
        r#"commit {"strategy":"skip-existing"}"#,
        "careful\nA fork",
    ];
    for commit in commits {
        let story = format!(
            "A: {{ sleep 300 & }} <f
            B: echo B >>f
            B careful
            A: touch other
            A {commit}
            A: echo A >>f
            A careful f
            text old old B"
        );
        play(&daemon, "setpriv", FILES, &story);
    }
}

#[test]
fn a_change_made_from_a_stale_copy_is_a_conflict() {
    each_identity(|daemon, uid_mode| {
        for (theirs, ours, conflict) in [
            ("echo B >>f", "sed -i s/old/A/ f", "f"),
            ("echo B >>f", "cat /tmp/copy >f", "f"),
            ("echo B >>f", "mv f g", "f"),
            ("echo B >>d/f", "rm -r d", "d/f"),
            ("rm f", "echo A >>f", "f"),
            ("mv f g", "echo A >>f", "f"),
            ("rm f", "cp /tmp/copy new; mv new f", "f"),
        ] {
            let story = format!(
                "A: cp f /tmp/copy; exec 7<f
                B: {theirs}
                B careful
                A: touch other
                A careful
                A: {ours}
                A careful {conflict}"
            );
            play(daemon, uid_mode, FILES, &story);
        }
    });
}

#[test]
fn a_sessions_own_commits_are_no_conflict() {
    let stories = [
        // Each overwritten conflict is settled, and only that one.
        "host: echo host | tee f >d/f
        A: echo 1 >f
        A commit
        A: echo 2 >f; echo 2 >d/f
        A careful d/f",
        "A: rm -r f d
        A careful
        A: mkdir d; echo 1 | tee f >d/f
        A careful
        A: rm -r f d
        A careful",
        "A: touch d/new new
        A careful
        A: mv f g; mv d/f d/g; echo 1 | tee -a g d/g
        A careful
        tree d d/g d/new g new",
        "A checkpoint
        A: mkdir n; echo 1 | tee f >n/f; chmod 700 d
        A careful
        A: touch other
        A careful
        A rollback 0
        A: rm -r n; echo 2 >>f; chmod 750 d
        A careful
        text old 1 2",
        "A: echo 1 >f
        A careful
        A checkpoint
        A reset
        A rollback 0
        A: echo 2 >>f
        A careful",
        // Removing one name of a file changes the ctime of the others.
        "host: ln f g; ln f h
        A reset
        A: rm f; echo 1 >a; ln a b
        A careful
        A: rm g b
        A careful
        A: rm h a
        A careful",
    ];
    let daemon = Daemon::start();
    stories.iter().for_each(|story| play(&daemon, "setpriv", FILES, story));
}

#[test]
fn a_rollback_does_not_undo_what_the_session_merged_later() {
    let story = "A checkpoint
        A: echo A >>f
        A checkpoint
        A rollback 0
        B: echo B >>f
        B careful
        A: echo A >>f
        A commit
        A rollback 1
        A careful f
        text old old B A";
    play(&Daemon::start(), "setpriv", FILES, story);
}

#[test]
fn what_the_session_deleted_goes_whoever_has_added_a_neighbour() {
    let fill = "mkdir -p d/sub; touch d/old d/sub/old";
    each_identity(|daemon, uid_mode| {
        for commit in ["commit", "careful", r#"commit {"paths":["d"]}"#] {
            let story = format!(
                "A: rm -r d; mkdir d; touch d/r; sleep .01
                B: touch d/n
                B careful
                A {commit}
                tree d d/n d/r"
            );
            play(daemon, uid_mode, fill, &story);
        }
    });
    let daemon = Daemon::start();
    for (theirs, left) in [
        ("B: touch d/sub/n top\nB careful\nB: touch d/n\nB careful", "d d/n d/r d/sub d/sub/n top"),
        ("host: touch d/sub/n top", "d d/r d/sub d/sub/n top"),
        ("host: touch d/n; touch -d @5 d", "d d/n d/r"),
        ("host: chmod 700 d/sub", "d d/r d/sub"),
    ] {
        let story = format!("A: rm -r d; mkdir d; touch d/r; sleep .01\n{theirs}\nA careful\ntree {left}");
        play(&daemon, "setpriv", fill, &story);
    }
}

#[test]
fn a_neighbours_commit_keeps_no_mode_from_being_committed() {
    let story = "A: chmod 700 d
        B: touch d/n
        B careful
        A careful
        host: test $(stat -c %a d) = 700";
    play(&Daemon::start(), "setpriv", FILES, story);
}

/// All of its file times are older than the sessions.
const TWO_TREES: &str = "mkdir -p {.,x/y}/conf{,.new}/sub
    for d in {.,x/y}/conf{,.new}; do echo $d | tee $d/a >$d/sub/a; done";

#[test]
fn a_change_under_a_swapped_directory_is_a_conflict() {
    let swap = "host: rm -r conf; mv conf.new conf";
    each_identity(|daemon, uid_mode| {
        for story in [
            format!("A: echo A >>conf/a\n{swap}\nA careful conf/a"),
            format!("A: touch conf/sub/new; mkdir conf/made\n{swap}\nA careful conf/made conf/sub/new"),
        ] {
            play(daemon, uid_mode, TWO_TREES, &story);
        }
    });
    let daemon = Daemon::start();
    for story in [
        format!("A: sed -i s/c/A/ conf/sub/a; rm conf/a\n{swap}\nA careful conf/a conf/sub/a"),
        format!("A: rm -r conf\n{swap}\nA careful conf/a conf/sub/a"),
        format!("A: cat conf/a\n{swap}\nA: touch other\nA careful\nA: echo A >conf/a\nA careful conf/a"),
        format!("A: echo A >>conf/a\n{swap}\nB: touch conf/n\nB commit\nA careful conf/a"),
        format!(
            "A: echo A >>conf/a\nA careful\n{swap}; touch conf/n\nA: echo A | tee conf/a conf/sub/a\nA careful conf/a conf/sub/a"
        ),
        format!("A: echo A >>conf/a\n{swap}\nA commit\nA: echo A | tee conf/a conf/new\nA careful"),
        "A: echo A >>x/y/conf/sub/a\nhost: cd x/y; mv conf gone; mv conf.new conf\nA careful x/y/conf/sub/a"
            .into(),
        "A: touch conf/new\nhost: mv conf gone; mkdir conf\nA careful conf/new".into(),
    ] {
        play(&daemon, "setpriv", TWO_TREES, &story);
    }
}

#[test]
fn a_swap_is_noticed_although_a_new_entry_has_erased_its_times() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session(TWO_TREES);
    session.ok("echo A >>x/y/conf/a; head -c 1M /dev/zero >large");
    eventually("the layer is scanned", || layer_bytes(&daemon) >= 1 << 20);
    host(&workspace, "cd x/y; rm -r conf; mv conf.new conf; touch conf/new");
    let reply = session.post("/commit", json!({ "strategy": "fail-on-conflict" }));
    assert_eq!(reply.json(409)["conflicts"], json!(["x/y/conf/a"]));
}

#[test]
fn a_directory_that_only_got_new_times_or_a_mode_is_not_swapped() {
    for theirs in [
        "mkdir -p $PWD.other/d; touch $PWD.other/{top,d/h}; cp -a $PWD.other/. .",
        "chmod -R u+w d; touch top",
    ] {
        let daemon = Daemon::start();
        let (session, workspace) = daemon.session(FILES);
        session.ok("echo A >d/g; head -c 1M /dev/zero >large");
        eventually("the layer is scanned", || layer_bytes(&daemon) >= 1 << 20);
        host(&workspace, &format!("sleep .01; {theirs}"));
        session.post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
        assert_eq!(host(&workspace, "cat d/f d/g"), "old\nA\n", "{theirs}");
    }
}

#[test]
fn work_beside_a_change_is_no_swap() {
    each_identity(|daemon, uid_mode| {
        let story = "A: echo A | tee -a conf/a x/y/conf/sub/a conf/new
            B: echo B | tee -a conf/sub/a x/y/conf/a top; mkdir made; touch made/b
            B careful
            host: touch conf/host x/host host
            A: touch made/a
            A careful";
        play(daemon, uid_mode, TWO_TREES, story);
    });
}

#[test]
fn a_renamed_directory_that_is_held_and_stale_is_named() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session(FILES);
    session.ok(&format!("{RENAME} d e; exec 7<e"));
    host(&workspace, "rm -r d; mkdir d; touch d/new");
    session.post("/commit", json!({})).assert_error(409, "LAYER_REFUSED", r#"renamed "d" to "e""#);
    session.ok("exec 7<&-");
    session.commit();
    assert_eq!(tree(&workspace), "e e/new f\n");
}

#[test]
fn whole_second_times_hide_no_change_and_make_up_none() {
    let prelude = "truncate -s 16M disk; mkfs.ext4 -q -I 128 disk >/dev/null 2>&1; mkdir coarse; mount -o loop disk coarse
        for w in coarse/{0..9}; do mkdir -p $w/d; echo old | tee $w/f >$w/d/f; done";
    let builder = Daemon::builder();
    let state = builder.path("coarse/state");
    let daemon = builder.env("EXECD_UPPER_ROOT", state.to_str().unwrap()).prelude(prelude).start();
    let coarse = daemon.path("coarse");
    assert!(daemon.in_namespace(&format!("stat -c %z {}", coarse.display())).contains(".000000000"));
    // What was written in the second in which a session began counts as a change.
    daemon.in_namespace(&format!(
        "until test $(date +%s) -gt $(stat -c %Z {}/9/d/f); do sleep .05; done",
        coarse.display()
    ));
    let stories = [
        "host: echo new >f\nA: echo A >f\nA careful f",
        "A: echo A >>f\nhost: rm f\nA careful f",
        "A: echo 1 >f\nA careful\nhost: echo 2 >f\nA: echo 3 >f\nA careful f",
        "A: echo 1 | tee f d/f\nA careful\nA: echo 2 | tee f d/f d/n\nA careful\ntext 2 2 2\nA: rm -r d\nA careful\ntree f",
        "A: echo 1 >d/f\nA careful\nA reset\nA: echo 2 >d/f\nA careful\ntext 2 old",
        "A: echo 1 >d/f\nB: echo 2 >d/n\nB careful\nA careful\ntext 1 2 old",
    ];
    for (index, story) in stories.iter().enumerate() {
        let workspace = coarse.join(index.to_string());
        let on_host = |code: &str| daemon.in_namespace(&format!("cd {}; {code}", workspace.display()));
        play_on(&daemon, "setpriv", &workspace, &on_host, story);
    }
}
