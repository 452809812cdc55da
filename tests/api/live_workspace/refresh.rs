//! Sessions see what others have written to their workspace.

use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::files::client::Files;
use crate::support::{Daemon, Session, each_identity, eventually, host};

/// Prints `a` and `b`, and makes the overlay cache both names, also a missing one.
const READ: &str = "cat a b 2>/dev/null; true";

fn session_as<'a>(daemon: &'a Daemon, workspace: &Path, uid_mode: &str) -> Session<'a> {
    daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }))
}

#[track_caller]
fn run_at(daemon: &Daemon, route: &str, body: Value) {
    assert_eq!(daemon.stream(route, body).finish().exit_code(), 0);
}

#[test]
fn a_session_sees_uploads_and_commits_on_top_of_them() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("echo old >a");
        let session = session_as(daemon, &workspace, uid_mode);
        assert_eq!(session.ok(READ), "old\n");
        let files = Files::host(daemon, &workspace);
        files.write("a", "new\n");
        files.write("b", "made\n");
        assert_eq!(session.ok(READ), "new\nmade\n");
        session.ok("echo more >>a");
        session.commit();
        assert_eq!(host(&workspace, "cat a"), "new\nmore\n");
    });
}

#[test]
fn every_write_through_the_daemon_is_seen_by_the_next_run_and_file_request() {
    let daemon = Daemon::builder().args(["--allowed-writable", "{dir}"]).start();
    let workspace = daemon.workspace("echo old >a");
    let files = Files::host(&daemon, &workspace);
    let replace = |text: &str| format!("cd {}; echo {text} >new; mv new a", workspace.display());
    let shell = daemon.post("/session", json!({})).json(200)["session_id"].as_str().unwrap().to_owned();
    let direct = daemon.create(json!({ "workspace": { "path": workspace, "mode": "rw" } }));
    let elsewhere = json!({ "path": daemon.workspace("") });
    let bound = daemon.create(json!({ "workspace": elsewhere, "extra_writable": [workspace] }));
    let sharing_tmp = daemon.create(json!({ "workspace": elsewhere, "profile": "balanced" }));
    type Write<'a> = &'a dyn Fn(&str);
    let writers: [(&str, Write); 9] = [
        ("upload", &|text| files.write("a", format!("{text}\n"))),
        ("identity", &|text| Files::identity(&daemon, 0, &workspace).write("a", format!("{text}\n"))),
        ("command", &|text| run_at(&daemon, "/command", json!({ "command": replace(text) }))),
        ("shell", &|text| {
            run_at(&daemon, &format!("/session/{shell}/run"), json!({ "command": replace(text) }))
        }),
        ("terminal", &|text| {
            assert_eq!(daemon.terminal(json!({ "command": replace(text) })).connect("").exit_code(), 0)
        }),
        ("rw-run", &|text| drop(direct.ok(&replace(text)))),
        ("rw-upload", &|text| Files::of(&direct).write("a", format!("{text}\n"))),
        ("bind", &|text| drop(bound.ok(&replace(text)))),
        ("tmp", &|text| drop(sharing_tmp.ok(&replace(text)))),
    ];
    let runner = daemon.session_on(&workspace);
    let downloader = daemon.session_on(&workspace);
    runner.ok(READ);
    Files::of(&downloader).read("a");
    for (name, write) in writers {
        write(name);
        assert_eq!(runner.ok(READ), format!("{name}\n"));
        assert_eq!(Files::of(&downloader).read("a"), format!("{name}\n"));
    }
    assert_eq!(files.rename("a", "b").status, 200);
    assert_eq!(runner.ok("ls; cat b; test ! -e a"), "b\ntmp\n");
}

#[test]
fn a_refresh_shows_edits_from_outside() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("echo old >a");
        let [first, second] = [(); 2].map(|()| session_as(daemon, &workspace, uid_mode));
        assert_eq!([first.ok(READ), second.ok(READ)], ["old\n"; 2]);
        host(&workspace, "echo new >c; mv c a; echo made >b");
        assert_eq!(first.post("/refresh", json!({})).status, 200);
        assert_eq!([first.ok(READ), second.ok(READ)], ["new\nmade\n"; 2]);
        first.delete("");
        first.post("/refresh", json!({})).assert_error(404, "SESSION_NOT_FOUND", "no session");
    });
}

#[test]
fn a_name_that_was_in_use_is_refreshed_once_it_is_released() {
    let holds = [
        ("exec 7<d/f; sleep 300 & exec 7<&-", "kill $!; wait"),
        ("exec 7<d/f", "exec 7<&-"),
        ("cd d; sleep 300 & cd ..", "kill $!; wait"),
    ];
    each_identity(|daemon, uid_mode| {
        for (hold, release) in holds {
            let workspace = daemon.workspace("mkdir d; echo old >d/f");
            let [holder, writer] = [(); 2].map(|()| session_as(daemon, &workspace, uid_mode));
            holder.ok(hold);
            writer.ok("rm -r d");
            writer.commit();
            writer.ok("mkdir d; echo new >d/f");
            writer.commit();
            holder.ok("true");
            holder.ok(release);
            assert_eq!(holder.ok("cat d/f"), "new\n", "after `{hold}`");
        }
    });
}

#[test]
fn a_file_that_a_run_holds_during_a_commit_is_new_afterwards() {
    let daemon = Daemon::start();
    let (holder, workspace) = daemon.session("echo old >f");
    let writer = daemon.session_on(&workspace);
    let mut run = holder.start(json!({ "code": "{ echo held; until [ -e go ]; do sleep .01; done; } <f" }));
    assert_eq!(run.next_line(), "held\n");
    // The run ends only if it is refreshed while it runs.
    writer.ok("echo new >f; touch go");
    writer.commit();
    assert_eq!(run.finish().exit_code(), 0);
    assert_eq!(holder.ok("cat f"), "new\n");
}

#[test]
fn a_job_that_outlived_its_run_sees_a_commit() {
    let daemon = Daemon::start();
    let (waiter, workspace) = daemon.session("");
    waiter.ok("test ! -e go; { until [ -e go ]; do sleep .01; done; exec tail -f /dev/null; } >/dev/null &");
    let writer = daemon.session_on(&workspace);
    writer.ok("touch go");
    writer.commit();
    eventually("the job goes on", || !daemon.descendants_named("tail").is_empty());
}

#[test]
fn the_idle_shells_directory_is_not_in_use() {
    each_identity(|daemon, uid_mode| {
        for looks_meanwhile in [false, true] {
            let workspace = daemon.workspace("mkdir out; touch out/old keep");
            let [idle, writer] = [(); 2].map(|()| session_as(daemon, &workspace, uid_mode));
            idle.ok("cd out; ls");
            writer.ok("rm -r out");
            writer.commit();
            if looks_meanwhile {
                // It must not find itself in the workspace's root.
                assert_eq!(idle.ok("ls 2>/dev/null; true"), "");
            }
            writer.ok("mkdir out; touch out/new");
            writer.commit();
            assert_eq!(idle.ok("ls; echo $OLDPWD $PWD"), format!("new\n{0} {0}/out\n", workspace.display()));
        }
    });
}

#[test]
fn a_command_typed_in_a_terminal_sees_the_latest_upload() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("echo 0 >a");
    let terminal = daemon.terminal(json!({ "isolated_session_id": session.created["session_id"] }));
    let mut client = terminal.connect("");
    for round in 0..4 {
        assert_eq!(client.ask("$(cat a)"), round.to_string());
        Files::host(&daemon, &workspace).write("a", (round + 1).to_string());
    }
}

#[test]
fn a_commit_waits_for_no_other_session() {
    let daemon = Daemon::builder().args(["--pool-size", "0"]).start();
    let (bystander, workspace) = daemon.session("echo old >a");
    bystander.ok(READ);
    let [init] = daemon.descendants_named("execd-init")[..] else { panic!("one sandbox has one init") };
    let init = Pid::from_raw(init).unwrap();
    kill_process(init, Signal::STOP).unwrap();
    let writer = daemon.session_on(&workspace);
    writer.ok("echo new >a");
    // If each waited for that init to time out, the harness would give up first.
    std::thread::scope(|scope| {
        let commits = scope.spawn(|| (0..4).for_each(|_| drop(writer.commit())));
        eventually("the commits are answered", || commits.is_finished());
    });
    kill_process(init, Signal::CONT).unwrap();
    assert_eq!(bystander.ok(READ), "new\n");
}

#[test]
fn a_shell_can_climb_out_of_a_directory_that_it_removed() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("mkdir build; touch keep");
    session.ok("cd build; rm -r ../build");
    run_at(&daemon, "/command", json!({ "command": "true" }));
    assert_eq!(session.ok("cd ..; ls; pwd"), format!("keep\n{}\n", workspace.display()));
}
