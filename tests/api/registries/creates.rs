//! Sessions on pulled images, and what a kill during a pull leaves of those.

use std::thread;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::mock::{Image, Mock};
use super::{PULL, Transfer, assert_no_secrets, assert_store_is_empty, auth, builder, metric, names, pull};
use crate::support::{Daemon, Fault, PASSWORD, Registry, host, test_image};

fn on(image: impl Into<Value>) -> Value {
    json!({ "image": image.into(), "share_net": false })
}

/// `uri` names `Image::of(seeds)`.
#[track_caller]
fn assert_whole(daemon: &Daemon, uri: &str, seeds: &[u64]) {
    let session = daemon.create(on(uri));
    for seed in seeds {
        let file = session.get(&format!("/files/download?path=/{seed}"));
        assert!(file.body == Image::content(*seed, Image::LAYER_BYTES), "{uri} has another /{seed}");
    }
    session.delete("?purge=true").json(200);
}

#[test]
fn creates_pull_a_missing_image_once_and_keep_no_credentials() {
    let registry = Registry::with_tls_and_password();
    registry.upload(&test_image("busybox.tar"), "task:1", "v2s2");
    let uri = registry.uri("task:1");
    let daemon = builder().env("EXECD_REGISTRY_CA_FILE", registry.ca_file().to_str().unwrap()).start();
    let logged_in = |uri: &str| on(json!({ "uri": uri, "auth": auth(PASSWORD) }));
    daemon.try_create(on(&*uri)).assert_error(403, "REGISTRY_DENIED", "needs credentials");
    daemon.try_create(logged_in(&registry.uri("task:2"))).assert_error(404, "IMAGE_NOT_FOUND", "task:2");
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let session = daemon.create(logged_in(&uri));
                assert_eq!(session.ok("cat /etc/group").lines().next(), Some("root:x:0:"));
                assert!(!session.get("").text().contains(PASSWORD));
            });
        }
    });
    let pulls = r#"execd_image_transfer_duration_seconds_count{operation="pull",result="success"}"#;
    assert_eq!(metric(&daemon, pulls), 1);
    drop(registry);
    daemon.create(on(&*uri)).ok("true");
    assert_no_secrets(daemon, &[]);
}

#[test]
fn an_image_pulled_by_digest_stays_when_its_tag_moves() {
    let old = Image::of(&[1]);
    let registry = Mock::with(&old);
    let daemon = builder().start();
    let pinned = registry.uri(&format!("a@{}", old.digest()));
    pull(&daemon, &registry.uri("a:1")).digest();
    pull(&daemon, &pinned).digest();
    registry.add("1", &Image::of(&[2]));
    pull(&daemon, &registry.uri("a:1")).digest();
    registry.behave();
    assert_whole(&daemon, &pinned, &[1]);
    assert_whole(&daemon, &registry.uri("a:1"), &[2]);
    assert!(registry.requests("").is_empty());
}

#[test]
fn a_kill_at_any_step_of_a_pull_and_its_eviction_leaves_only_whole_images() {
    let registry = Mock::start();
    let images = [("a:old", [1, 2]), ("a:new", [1, 3])];
    for (name, seeds) in images {
        registry.add(&name[2..], &Image::of(&seeds));
    }
    // A layer is stored twice, so there is room for one of these images.
    let builder = builder().env("EXECD_IMAGES_MAX_BYTES", &(5 * Image::LAYER_BYTES).to_string());
    let mut daemon = builder.clone().start();
    for calls in ["fsync", "/^rename", "/^unlink"] {
        for nth in 1.. {
            pull(&daemon, &registry.uri("a:old")).digest();
            let fault = Fault::inject(&daemon, calls, "signal=KILL", nth);
            let request = json!({ "uri": registry.uri("a:new") });
            let curl = format!("curl -s --noproxy '*' {}{PULL} -d '{request}' || :", daemon.address);
            let is_acknowledged = host(&daemon.path(""), &curl).contains("execution_complete");
            fault.end();
            daemon.signal(Signal::KILL);

            // With no limit, nothing is evicted while the test looks.
            daemon = builder.clone().env("EXECD_IMAGES_MAX_BYTES", "0").start();
            let stored = names(&daemon);
            assert!(!is_acknowledged || stored == [registry.uri("a:new")], "{stored:?}");
            for (name, seeds) in images.iter().filter(|(name, _)| stored.contains(&registry.uri(name))) {
                assert_whole(&daemon, &registry.uri(name), seeds);
                daemon.delete(&format!("/v1/images?uri={}", registry.uri(name))).json(200);
            }
            assert_store_is_empty(&daemon);
            daemon.signal(Signal::KILL);
            daemon = builder.clone().start();
            if is_acknowledged {
                assert!(nth > 1, "no call fits {calls}");
                break;
            }
        }
    }
}
