//! `since`, `path`, `exclude` and `git`, on changes, diff and commit.

mod git;
mod model;
mod paths;

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::Session;

/// Each as "added a/b".
#[track_caller]
fn changes(session: &Session, query: &str) -> Vec<String> {
    let describe = |item: &Value| ["change", "path"].map(|key| item[key].as_str().unwrap()).join(" ");
    let reply = session.get(&format!("/changes?{query}")).json(200);
    reply["changes"].as_array().unwrap().iter().map(describe).collect()
}

/// Saves the diff, and returns where.
#[track_caller]
fn save(session: &Session, query: &str) -> PathBuf {
    let diff = session.get(&format!("/diff?{query}"));
    assert_eq!(diff.status, 200, "{}", diff.text());
    let path = session.daemon.path("filtered");
    std::fs::write(&path, diff.body).unwrap();
    path
}

/// The numbers added, modified and deleted.
#[track_caller]
fn commit(session: &Session, query: &str) -> [u64; 3] {
    let report =
        session.post(&format!("/commit?{query}"), json!({ "strategy": "fail-on-conflict" })).json(200);
    ["added", "modified", "deleted"].map(|key| report[key].as_u64().unwrap())
}

/// Commits all that is staged.
const GIT_COMMIT: &str = "git -c user.name=n -c user.email=e commit -q --allow-empty -m m";
