//! The stream of file changes.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::{Daemon, Events, Session, each_identity};

fn watch(session: &Session) -> Events {
    session.daemon.open("GET", &format!("{}/watch", session.url), &[], b"").into()
}

/// Runs `code`, and returns the first event for each path, as "added a".
#[track_caller]
fn caused_by(session: &Session, events: &mut Events, code: &str) -> Vec<String> {
    // Events that are read together come in order of their paths.
    let mark = format!("~{}", fastrand::u64(..));
    session.ok(&format!("{code}; : >'{mark}'"));
    let (mut paths, mut described) = (BTreeSet::new(), BTreeSet::new());
    for event in events.take_while(|event| event["path"] != *mark) {
        match (event["type"].as_str().unwrap(), event["path"].as_str()) {
            ("change", Some(path)) if !path.starts_with('~') && paths.insert(path.to_owned()) => {
                described.insert(format!("{} {path}", event["change"].as_str().unwrap()));
            }
            ("missed", _) => drop(described.insert("missed".into())),
            _ => {}
        }
    }
    described.into_iter().collect()
}

#[test]
fn changes_arrive_across_checkpoints_and_a_rollback_says_that_some_were_missed() {
    each_identity(|daemon, uid_mode| {
        for persist in [true, false] {
            let workspace = daemon.workspace("mkdir -p d/sub; touch a gone d/sub/x");
            let session = daemon.create(
                json!({ "workspace": { "path": workspace, "persist": persist }, "uid_mode": uid_mode }),
            );
            session.ok("mkdir before; touch before/old");
            let events = &mut watch(&session);
            let code = "echo 1 | tee a d/sub/x before/old; rm gone; mkdir -p n/deep; touch n/deep/y";
            let expected = [
                "added n",
                "added n/deep",
                "added n/deep/y",
                "deleted gone",
                "modified a",
                "modified before/old",
                "modified d/sub/x",
            ];
            assert_eq!(caused_by(&session, events, code), expected);

            let checkpoint = session.checkpoint();
            assert_eq!(
                caused_by(&session, events, "echo 2 >n/deep/y; mv a b"),
                ["added b", "deleted a", "modified n/deep/y"]
            );
            session.roll_back(&checkpoint);
            assert_eq!(caused_by(&session, events, "touch c"), ["added c", "missed"]);
            session.delete("").json(200);
            assert!(events.last().unwrap()["error"]["evalue"].as_str().unwrap().contains("deleted"));
        }
    });
}

#[test]
fn a_client_that_does_not_read_is_told_what_it_missed() {
    let daemon = Daemon::start();
    let session = daemon.create(json!({ "workspace": { "path": daemon.workspace(""), "persist": false } }));
    let mut events = watch(&session);
    // Long names fill the connection's buffers soon.
    session.ok("d=$(printf '%0200d/' 1 2 3 4 5); mkdir -p $d; cd $d; sleep .1; seq 50000 | xargs touch");
    let missed = events.find(|event| event["type"] == "missed").unwrap();
    assert!(missed["reason"].is_string(), "{missed}");
}

#[test]
fn a_directory_that_takes_the_place_of_something_is_reported() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("mkdir d; touch d/x f");
    let mut events = watch(&session);
    session.ok("python3 -Sc 'from os import *; remove(\"d/x\"); rmdir(\"d\"); mkdir(\"d\"); remove(\"f\"); mkdir(\"f\")'");
    let seen = caused_by(&session, &mut events, "true");
    assert!([" d", " f"].iter().all(|path| seen.iter().any(|event| event.ends_with(path))), "{seen:?}");
}
