//! Labels, and the list of sessions that filters by them.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::Daemon;

/// The `name` label of each session that `query` selects.
fn names(daemon: &Daemon, query: &str) -> String {
    let listed = daemon.get(&format!("/v1/isolated/sessions?{query}")).json(200);
    listed["sessions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|brief| brief["labels"]["name"].as_str().unwrap_or("-"))
        .collect()
}

#[test]
fn labels_are_inherited_filtered_by_and_retained() {
    let mut daemon = Daemon::start();
    let workspace = daemon.workspace("");
    let labels = json!({ "name": "a", "example.org/task": "x=1, é\n", "empty": "" });
    let parent = daemon.create(json!({ "workspace": { "path": workspace }, "labels": labels }));
    assert_eq!((&parent.created["labels"], &parent.get("").json(200)["labels"]), (&labels, &labels));
    parent.ok("touch file");
    let fork = parent.fork(json!({ "labels": { "name": "b", "role": "rollout" } })).remove(0);
    assert_eq!(fork.created["labels"].as_object().unwrap().len(), 4);
    assert_eq!(daemon.session_on(&workspace).created.get("labels"), None);

    let task = "label=example.org/task%3Dx%3D1,+%C3%A9%0A";
    let cases = [
        ("", "ab-"),
        (task, "ab"),
        ("label=name", "ab"),
        ("label=name=a", "a"),
        ("label=name=", ""),
        ("label=empty=&label=role", "b"),
        ("label=name=a&label=role", ""),
    ];
    for (query, expected) in cases {
        assert_eq!(names(&daemon, query), expected, "{query}");
    }
    for query in ["label=", "label==a"] {
        daemon.get(&format!("/v1/isolated/sessions?{query}")).assert_error(
            400,
            "INVALID_REQUEST_BODY",
            "label",
        );
    }

    daemon.signal(Signal::TERM);
    let daemon = daemon.builder.clone().start();
    assert_eq!(names(&daemon, &format!("all=true&{task}")), "ab");
}

#[test]
fn bad_labels_are_refused_before_any_side_effect() {
    let daemon = Daemon::start();
    let many = |count: usize| Value::from_iter((0..count).map(|index| (index.to_string(), "")));
    let refused = [
        (many(65), "at most 64 labels"),
        (json!({ "": "a" }), "1 to 512 bytes"),
        (json!({ "a=b": "" }), "a=b"),
        (json!({ "a\n": "" }), "control character"),
        (json!({ "a": "x".repeat(8192) }), "8192 bytes"),
        (json!({ "a": 1 }), "labels.a"),
    ];
    let missing = daemon.path("missing");
    for (labels, cause) in refused {
        let request = json!({ "isolation": { "workspace": { "path": missing } }, "labels": labels });
        daemon.try_create(request).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    assert!(!missing.exists());
    let full = daemon.create(json!({ "workspace": { "path": missing }, "labels": many(64) }));
    full.post("/fork", json!({ "labels": { "more": "" } })).assert_error(
        400,
        "INVALID_REQUEST_BODY",
        "64 labels",
    );
}
