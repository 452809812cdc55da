//! Registries that are busy, break off or send the wrong bytes, and a daemon that dies or has no room.

use std::time::{Duration, Instant};

use execd_images::oci::architecture;
use rustix::process::Signal;

use super::mock::{Image, Mock, Reply, digest};
use super::{Transfer, assert_store_is_empty, builder, metric, names, pull, push, start_pull};
use crate::support::eventually;

fn busy(seconds: u32) -> Reply {
    Reply::new(429, r#"{"errors": [{"message": "too many pulls"}]}"#).header("Retry-After", seconds)
}

#[test]
fn a_busy_registry_is_asked_again_no_sooner_than_it_says() {
    let image = Image::of(&[1]);
    let registry = Mock::with(&image);
    let daemon = builder().start();
    registry.set_rule_for("/manifests/", |_, _| busy(3600));
    pull(&daemon, &registry.uri("a:1"))
        .assert_error("LIMIT_EXCEEDED", "(too many pulls); it asks for a wait of 3600 s");
    assert_eq!(registry.requests("/manifests/").len(), 1);

    registry.set_rule_for(&image.layer_digest(0), |earlier, reply| match earlier {
        0 => busy(1),
        1 => Reply::new(503, ""),
        _ => reply,
    });
    let began = Instant::now();
    assert_eq!(pull(&daemon, &registry.uri("a:1")).digest(), image.digest());
    assert!(began.elapsed() >= Duration::from_secs(1));

    let target = Mock::start();
    target.set_rule_for(&image.layer_digest(0).replace(':', "%3A"), |earlier, reply| match earlier {
        0 => busy(0),
        _ => reply,
    });
    assert_eq!(push(&daemon, &registry.uri("a:1"), &target.uri("b:1"), None).digest(), image.digest());
    assert_eq!(target.requests("digest=").len(), 3);
    assert!(target.get(&image.layer_digest(0)).as_ref() == Some(&image.layers[0]));
}

#[test]
fn a_registry_that_keeps_failing_or_redirecting_is_given_up() {
    let registry = Mock::start();
    let daemon = builder().start();
    registry.set_rule_for("/manifests/", |_, _| Reply::new(500, ""));
    pull(&daemon, &registry.uri("a:1")).assert_error("REGISTRY_ERROR", "it was tried 5 times");
    registry.set_rule_for("/manifests/", |_, _| Reply::new(302, "").header("Location", "1"));
    pull(&daemon, &registry.uri("a:1")).assert_error("REGISTRY_ERROR", "redirects more than 10 times");
    let failures = r#"execd_image_transfer_duration_seconds_count{operation="pull",result="error"}"#;
    assert_eq!(metric(&daemon, failures), 2);
}

#[test]
fn a_cut_download_goes_on_where_it_stopped() {
    let image = Image::of(&[1]);
    let registry = Mock::with(&image);
    let daemon = builder().start();
    // There are more cuts than a request has attempts.
    registry.set_rule_for(&image.layer_digest(0), |_, reply| reply.cut_after(30_000));
    assert_eq!(pull(&daemon, &registry.uri("a:1")).digest(), image.digest());
    let requests = registry.requests(&image.layer_digest(0));
    assert!(requests.len() > 5 && requests[1..].iter().all(|request| request.header("range").is_some()));
    assert_eq!(metric(&daemon, r#"execd_registry_bytes_total{operation="pull"}"#), image.layers[0].len());

    // This server knows no ranges, and starts again.
    let image = Image::of(&[2]);
    registry.add("2", &image);
    let whole = image.layers[0].clone();
    registry.set_rule_for(&image.layer_digest(0), move |earlier, _| {
        Reply::new(200, &*whole).cut_after(80_000 * (earlier + 1))
    });
    assert_eq!(pull(&daemon, &registry.uri("a:2")).digest(), image.digest());
}

#[test]
fn a_download_that_stalls_is_taken_up_on_a_new_connection() {
    let image = Image::of(&[1]);
    let registry = Mock::with(&image);
    registry.set_rule_for(&image.layer_digest(0), |earlier, reply| match earlier {
        0 => reply.stall_after(1000),
        _ => reply,
    });
    let daemon = builder().env("EXECD_STALL_TIMEOUT", "4s").start();
    assert_eq!(pull(&daemon, &registry.uri("a:1")).digest(), image.digest());
    assert_eq!(registry.requests(&image.layer_digest(0))[1].header("range"), Some("bytes=1000-"));
}

#[test]
fn wrong_bytes_are_named_and_leave_the_store_as_it_was() {
    let image = Image::of(&[1, 2, 3]);
    let registry = Mock::with(&image);
    let daemon = builder().start();
    let layer = &image.layers[1];
    let mut altered = layer.clone();
    altered[100_000] ^= 1;
    let by_digest = format!("a@{}", image.digest());
    for (name, part, bytes, code, cause) in [
        ("a:1", digest(layer), altered, "INVALID_IMAGE", "digest"),
        ("a:1", digest(layer), Image::of(&[4]).layers.remove(0), "INVALID_IMAGE", "digest"),
        ("a:1", digest(layer), layer[..1000].to_vec(), "INVALID_IMAGE", "truncated"),
        ("a:1", digest(layer), [layer, &b"more"[..]].concat(), "INVALID_IMAGE", "longer than"),
        ("a:1", digest(&image.config), b"{}".to_vec(), "INVALID_IMAGE", "the config has the digest"),
        (
            &*by_digest,
            image.digest(),
            Image::of(&[4]).manifest,
            "INVALID_IMAGE",
            "the manifest has the digest",
        ),
        ("a:1", "/manifests/".into(), b"<html>".to_vec(), "INVALID_IMAGE", "manifest is malformed"),
        ("a:1", "/manifests/".into(), br#"{"schemaVersion": 1}"#.to_vec(), "INVALID_IMAGE", "schema 1"),
        ("a:1", "/manifests/".into(), vec![b' '; 5 << 20], "LIMIT_EXCEEDED", "the manifest has over"),
    ] {
        registry.set_rule_for(&part, move |_, _| Reply::new(200, &*bytes));
        pull(&daemon, &registry.uri(name)).assert_error(code, cause);
        assert_store_is_empty(&daemon);
    }
    registry.set_rule_for(&digest(layer), |_, _| Reply::new(404, ""));
    pull(&daemon, &registry.uri("a:1")).assert_error("IMAGE_NOT_FOUND", &digest(layer));
    assert_store_is_empty(&daemon);
    registry.behave();
    assert_eq!(pull(&daemon, &registry.uri("a:1")).states(), ["done"; 3]);
}

#[test]
fn only_this_machines_architecture_is_pulled() {
    let (own, foreign) = (Image::of(&[1]), Image::build(&[2], 10, "s390x"));
    let registry = Mock::with(&foreign);
    registry.add_index("foreign", &[("s390x", &foreign)]);
    let index = registry.add_index("both", &[("s390x", &foreign), (architecture(), &own)]);
    let daemon = builder().start();
    for name in ["a:1", "a:foreign"] {
        pull(&daemon, &registry.uri(name)).assert_error("INVALID_IMAGE", "linux/s390x");
    }
    for name in ["a:both", &format!("b@{index}")] {
        assert_eq!(pull(&daemon, &registry.uri(name)).digest(), own.digest());
    }
    assert!(registry.requests(&foreign.layer_digest(0)).is_empty());
}

#[test]
fn an_image_that_is_too_large_for_the_limit_or_the_disk_is_refused_and_leaves_room() {
    let registry = Mock::with(&Image::of(&[1]));
    registry.add("large", &Image::build(&[2, 3], 3 << 20, architecture()));
    let limited = builder().env("EXECD_MAX_IMAGE_BYTES", "4MiB");
    let cramped = builder().prelude("mkdir state; mount -t tmpfs -o size=8M none state");
    for (builder, code, cause) in
        [(limited, "LIMIT_EXCEEDED", "max_image_bytes"), (cramped, "RUNTIME_ERROR", "No space")]
    {
        let daemon = builder.start();
        pull(&daemon, &registry.uri("a:large")).assert_error(code, cause);
        assert_store_is_empty(&daemon);
        eventually("a small one fits", || pull(&daemon, &registry.uri("a:1")).last()["type"] != "error");
    }
}

#[test]
fn a_pull_that_the_daemons_end_cuts_short_leaves_nothing() {
    let image = Image::of(&[1, 2]);
    let registry = Mock::with(&image);
    registry.set_rule_for(&image.layer_digest(1), |_, reply| reply.stall_after(150_000));
    let mut daemon = builder().start();
    for signal in [Signal::KILL, Signal::TERM] {
        let mut events = start_pull(&daemon, &registry.uri("a:1"));
        assert!(events.any(|event| event["state"] == "done"));
        drop(events);
        assert_eq!(daemon.signal(signal).success(), signal == Signal::TERM);
        daemon = daemon.builder.clone().start();
        assert_store_is_empty(&daemon);
    }
    registry.behave();
    assert_eq!(pull(&daemon, &registry.uri("a:1")).states(), ["done"; 2]);
    daemon.signal(Signal::KILL);
    assert_eq!(names(&daemon.builder.clone().start()), [registry.uri("a:1")]);
}
