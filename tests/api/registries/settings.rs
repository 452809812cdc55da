//! Mirrors, the lists of what is allowed, and eviction.

use std::fs;

use serde_json::json;

use super::mock::{Image, Mock, Reply};
use super::{PULL, PUSH, Transfer, builder, metric, names, pull};
use crate::support::{eventually, test_image};

#[test]
fn a_short_name_is_completed_and_served_by_the_first_mirror_that_has_it() {
    let image = Image::of(&[1]);
    let (empty, damaged, mirror) = (Mock::start(), Mock::with(&image), Mock::with(&image));
    damaged.set_rule_for(&image.layer_digest(0), |_, _| Reply::new(200, "junk"));
    let mirrors = format!(
        "http://{},http://{},docker.io=http://{}/hub",
        empty.address, damaged.address, mirror.address
    );
    // Docker Hub itself is not in allowed_registries.
    let daemon = builder().env("EXECD_REGISTRY_MIRRORS", &mirrors).start();
    assert_eq!(pull(&daemon, "python:1").digest(), image.digest());
    assert_eq!(names(&daemon), ["docker.io/library/python:1"]);
    assert_eq!(empty.requests("")[0].target, "/v2/library/python/manifests/1");
    assert_eq!(mirror.requests("")[0].target, "/v2/hub/library/python/manifests/1");
    pull(&daemon, "python:2").assert_error("IMAGE_NOT_FOUND", &empty.address);
    let push = daemon.post(PUSH, json!({ "source": "python:1", "uri": "python:2" }));
    push.assert_error(403, "FORBIDDEN", "docker.io is not in allowed_registries");
    daemon.delete("/v1/images?uri=python:1").json(200);
}

#[test]
fn the_registry_serves_what_its_mirror_lacks() {
    let image = Image::of(&[1]);
    let (registry, mirror) = (Mock::with(&image), Mock::start());
    let mirrors = format!("{}=http://{}", registry.address, mirror.address);
    let daemon = builder().env("EXECD_REGISTRY_MIRRORS", &mirrors).start();
    assert_eq!(pull(&daemon, &registry.uri("a:1")).digest(), image.digest());
    assert_eq!(mirror.requests("").len(), 1);
}

#[test]
fn what_is_not_allowed_is_refused_before_any_request() {
    let (registry, other) = (Mock::with(&Image::of(&[1])), Mock::start());
    let builder = builder().env("EXECD_ALLOWED_IMAGES", "*/tasks/*");
    let daemon = builder.env("EXECD_ALLOWED_REGISTRIES", &registry.address).start();
    let allowed = registry.uri("tasks/a:1");
    pull(&daemon, &allowed).digest();
    registry.behave();
    for (uri, setting) in
        [(registry.uri("a:1"), "allowed_images"), (other.uri("tasks/a:1"), "allowed_registries")]
    {
        daemon.post(PULL, json!({ "uri": uri })).assert_error(403, "FORBIDDEN", setting);
        daemon.post(PUSH, json!({ "source": allowed, "uri": uri })).assert_error(403, "FORBIDDEN", setting);
    }
    assert!(registry.requests("").is_empty() && other.requests("").is_empty());

    let archive = fs::read(test_image("busybox-docker.tar")).unwrap();
    let load = |uri: &str| daemon.request("POST", &format!("/v1/images/load?uri={uri}"), &[], &archive);
    load("a").assert_error(403, "FORBIDDEN", "allowed_images");
    load("").assert_error(400, "INVALID_IMAGE", "allowed_images");
    load("a.test/tasks/b").json(200);
    assert_eq!(names(&daemon), [&*allowed, "a.test/tasks/b:latest"]);
}

#[test]
fn a_bad_reference_or_setting_is_refused_with_its_cause() {
    let registry = Mock::start();
    let daemon = builder().env("EXECD_REGISTRY_CA_FILE", "{dir}/ca.pem").start();
    for (name, cause) in
        [("Upper", "lower-case"), ("a/../b", "lower-case"), ("a:", "a tag"), ("a@md5:0", "sha256")]
    {
        daemon.post(PULL, json!({ "uri": registry.uri(name) })).assert_error(
            400,
            "INVALID_REQUEST_BODY",
            cause,
        );
    }
    daemon.post(PULL, json!({})).assert_error(400, "INVALID_REQUEST_BODY", "uri");
    daemon.delete("/v1/images").assert_error(400, "MISSING_QUERY", "uri");
    daemon.get("/v1/images/save?source=missing").assert_error(404, "IMAGE_NOT_FOUND", "missing");
    // That is how a server with TLS answers plain HTTP.
    registry.set_rule(|_, _| Reply::new(400, ""));
    fs::write(daemon.path("ca.pem"), "no certificate").unwrap();
    pull(&daemon, &registry.uri("a")).assert_error("RUNTIME_ERROR", "registry_ca_file");

    for (variable, value, cause) in [
        ("EXECD_REGISTRY_MIRRORS", "http://mirror.test", "insecure_registries"),
        ("EXECD_INSECURE_REGISTRIES", "http://a.test", "no scheme"),
    ] {
        let output = builder().env(variable, value).args(["--check-config"]).command().output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[test]
fn the_pulled_image_that_was_used_longest_ago_is_evicted() {
    let registry = Mock::start();
    for seed in 1..=3 {
        registry.add(&seed.to_string(), &Image::of(&[seed]));
    }
    // An image takes twice its layer's size: once as it came, and once unpacked.
    let daemon = builder().env("EXECD_IMAGES_MAX_BYTES", &(5 * Image::LAYER_BYTES).to_string()).start();
    for tag in ["a:1", "a:2", "a:1", "a:3"] {
        pull(&daemon, &registry.uri(tag)).digest();
    }
    eventually("one has gone", || metric(&daemon, "execd_image_evictions_total") == 1);
    assert_eq!(names(&daemon), [registry.uri("a:1"), registry.uri("a:3")]);
    assert_eq!(pull(&daemon, &registry.uri("a:2")).states(), ["done"]);
}
