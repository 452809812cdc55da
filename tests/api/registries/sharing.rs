//! Transfers at the same time, and clients that leave.

use serde_json::json;

use super::mock::{Image, Mock};
use super::{Gate, PULL, PUSH, Transfer, auth, builder, metric, names, pull, start_pull};
use crate::support::eventually;

const TRANSFERS: &str = r#"execd_budget_used{setting="max_image_transfers"}"#;

/// Holds up the requests whose target holds `part`.
fn hold(registry: &Mock, part: &str) -> Gate {
    let gate = Gate::default();
    let held = gate.clone();
    registry.set_rule_for(part, move |_, reply| {
        held.wait();
        reply
    });
    gate
}

#[test]
fn callers_with_the_same_credentials_share_a_pull_and_images_share_a_layer() {
    let (first, second) = (Image::of(&[1, 2]), Image::of(&[1, 3]));
    let registry = Mock::with(&first);
    registry.add("2", &second);
    let gate = hold(&registry, &first.layer_digest(0));
    let daemon = builder().start();
    let mut same: Vec<_> = (0..8).map(|_| start_pull(&daemon, &registry.uri("a:1"))).collect();
    same.push(daemon.stream(PULL, json!({ "uri": registry.uri("a:1"), "auth": auth("other") })));
    let other = start_pull(&daemon, &registry.uri("a:2"));
    assert_eq!(metric(&daemon, TRANSFERS), 3);
    // The layers behind the one that is held up do not wait for it.
    eventually("they are asked for", || !registry.requests(&second.layer_digest(1)).is_empty());
    gate.open();
    for events in same {
        assert_eq!(events.finish().digest(), first.digest());
    }
    assert_eq!(other.finish().digest(), second.digest());
    assert_eq!(registry.requests("/manifests/1").len(), 2);
    assert_eq!(registry.requests(&first.layer_digest(0)).len(), 1);
    assert_eq!(metric(&daemon, TRANSFERS), 0);
}

#[test]
fn a_pull_outlasts_its_client_and_a_push_does_not() {
    let image = Image::of(&[1]);
    let registry = Mock::with(&image);
    let gate = hold(&registry, "/blobs/");
    let daemon = builder().env("EXECD_MAX_IMAGE_TRANSFERS", "1").start();
    drop(start_pull(&daemon, &registry.uri("a:1")));
    daemon.post(PULL, json!({ "uri": registry.uri("a:2") })).assert_error(
        429,
        "LIMIT_EXCEEDED",
        "max_image_transfers",
    );
    gate.open();
    eventually("it ends", || metric(&daemon, TRANSFERS) == 0);
    assert_eq!(names(&daemon), [registry.uri("a:1")]);

    let target = Mock::start();
    let gate = hold(&target, "digest=");
    let events = daemon.stream(PUSH, json!({ "source": registry.uri("a:1"), "uri": target.uri("b:1") }));
    eventually("it uploads", || !target.requests("digest=").is_empty());
    drop(events);
    eventually("it stops", || metric(&daemon, TRANSFERS) == 0);
    gate.open();
    assert!(target.requests("/manifests/").is_empty());
}

#[test]
fn a_pull_follows_a_tag_that_has_moved_and_takes_only_the_new_layers() {
    let (old, new) = (Image::of(&[1, 2]), Image::of(&[1, 3, 1]));
    let registry = Mock::with(&old);
    let daemon = builder().env("EXECD_MAX_LAYER_TRANSFERS", "1").start();
    assert_eq!(pull(&daemon, &registry.uri("a:1")).digest(), old.digest());
    registry.add("1", &new);
    assert_eq!(pull(&daemon, &registry.uri("a:1")).states(), ["present", "done"]);
    let list = daemon.get("/v1/images").json(200);
    assert_eq!(list["images"][0]["digest"], new.digest());
    assert_eq!(list["images"].as_array().unwrap().len(), 1);
}
