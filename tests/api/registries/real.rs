//! Debian's `docker-registry`, with skopeo as the other client.

use std::fs;

use serde_json::json;

use super::mock::Mock;
use super::{
    Transfer, assert_no_secrets, assert_store_is_empty, builder, encoded_credentials, metric, names, pull,
    pull_as, push,
};
use crate::support::{Builder, Daemon, PASSWORD, Registry, USERNAME, host, test_image};

fn load_busybox(daemon: &Daemon) -> String {
    let archive = fs::read(test_image("busybox.tar")).unwrap();
    let loaded = daemon.request("POST", "/v1/images/load?uri=busybox", &[], &archive).json(200);
    loaded["images"][0]["digest"].as_str().unwrap().into()
}

fn trusting(registry: &Registry) -> Builder {
    builder().env("EXECD_REGISTRY_CA_FILE", registry.ca_file().to_str().unwrap())
}

/// Gives the daemon a name for loopback that does not look like loopback, and no other way to look one up.
fn with_remote_name(builder: Builder) -> Builder {
    let prelude = "echo '127.0.0.1 localhost registry.test' >hosts; mount --bind hosts /etc/hosts
        sed 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf >nsswitch; mount --bind nsswitch /etc/nsswitch.conf";
    builder.prelude(prelude).env("EXECD_ALLOWED_REGISTRIES", "registry.test")
}

fn remote(uri: &str) -> String {
    uri.replace("127.0.0.1", "registry.test")
}

#[test]
fn an_image_is_pulled_in_either_format_by_tag_or_digest_and_its_layer_comes_once() {
    let registry = Registry::plain();
    let oci = registry.upload(&test_image("busybox.tar"), "tasks/one:oci", "oci");
    let docker = registry.upload(&test_image("busybox.tar"), "tasks/one:latest", "v2s2");
    let daemon = builder().start();

    let first = pull(&daemon, &registry.uri("tasks/one"));
    assert_eq!(first.texts("init"), [registry.uri("tasks/one:latest")]);
    assert_eq!((first.digest(), first.states()), (&*docker, vec!["done"]));
    let progress = first.0.iter().rfind(|event| event["type"] == "progress").unwrap();
    assert_eq!(progress["done_bytes"], progress["total_bytes"]);

    let by_digest = registry.uri(&format!("tasks/one@{oci}"));
    for (uri, digest) in
        [(registry.uri("tasks/one"), &docker), (registry.uri("tasks/one:oci"), &oci), (by_digest, &oci)]
    {
        let again = pull(&daemon, &uri);
        assert_eq!((again.digest(), again.states()), (&**digest, vec!["present"]), "{uri}");
    }
    assert_eq!(progress["total_bytes"], metric(&daemon, r#"execd_registry_bytes_total{operation="pull"}"#));
    let pulls = r#"execd_image_transfer_duration_seconds_count{operation="pull",result="success"}"#;
    assert_eq!(metric(&daemon, pulls), 4);
    assert_eq!(metric(&daemon, r#"execd_images{kind="image"}"#), 3);
    let listed = &daemon.get("/v1/images").json(200)["images"][0];
    assert_eq!(
        (&listed["uri"], &listed["digest"]),
        (&json!(registry.uri("tasks/one:latest")), &json!(docker))
    );
    assert!(listed["size_bytes"].as_u64().unwrap() > 1 << 20 && listed["last_used_at"].is_string());

    pull(&daemon, &registry.uri("tasks/one:2")).assert_error("IMAGE_NOT_FOUND", "tasks/one:2");
    pull(&daemon, &registry.uri("tasks/two")).assert_error("IMAGE_NOT_FOUND", "manifest unknown");
    for name in names(&daemon) {
        daemon.delete(&format!("/v1/images?uri={name}")).json(200);
        daemon.delete(&format!("/v1/images?uri={name}")).assert_error(404, "IMAGE_NOT_FOUND", &name);
    }
    assert_store_is_empty(&daemon);
}

#[test]
fn a_pushed_image_keeps_its_digest_and_only_missing_layers_are_sent() {
    let registry = Registry::plain();
    let daemon = builder().start();
    let digest = load_busybox(&daemon);
    let first = push(&daemon, "busybox", &registry.uri("a:1"), None);
    assert_eq!((first.digest(), first.states()), (&*digest, vec!["done"]));
    assert_eq!(push(&daemon, "busybox", &registry.uri("a:2"), None).states(), ["present"]);

    let second = builder().unprivileged(true).start();
    assert_eq!(pull(&second, &registry.uri("a:2")).digest(), digest);
    // The registry has the layer in another repository, and takes it from there.
    assert_eq!(push(&second, &registry.uri("a:2"), &registry.uri("b:1"), None).states(), ["present"]);
    assert_eq!(metric(&second, r#"execd_registry_bytes_total{operation="push"}"#), 0);
    registry.download("b:1", &format!("oci:{}:b", daemon.path("layout").display()));
    let run = "umoci unpack --image layout:b bundle; chroot bundle/rootfs /bin/echo it runs";
    assert_eq!(host(&daemon.path(""), run), "it runs\n");

    let wrong_digest = registry.uri(&format!("a@sha256:{}", "0".repeat(64)));
    push(&daemon, "busybox", &wrong_digest, None).assert_error("INVALID_IMAGE", &digest);
    let missing = daemon.post(super::PUSH, json!({ "source": "missing", "uri": registry.uri("a:3") }));
    missing.assert_error(404, "IMAGE_NOT_FOUND", "missing");
}

#[test]
fn a_private_registry_needs_its_authority_and_the_right_password() {
    let registry = Registry::with_tls_and_password();
    let uri = registry.uri("private:1");
    pull_as(&builder().start(), &uri, PASSWORD).assert_error("REGISTRY_ERROR", "registry_ca_file");

    let daemon = trusting(&registry).start();
    let digest = load_busybox(&daemon);
    push(&daemon, "busybox", &uri, None).assert_error("REGISTRY_DENIED", "needs credentials");
    assert_eq!(push(&daemon, "busybox", &uri, Some(PASSWORD)).digest(), digest);
    daemon.delete("/v1/images?uri=busybox").json(200);
    // The login that has just worked must serve no other request.
    pull(&daemon, &uri).assert_error("REGISTRY_DENIED", "needs credentials");
    pull_as(&daemon, &uri, "wrong-9c1d").assert_error("REGISTRY_DENIED", "the credentials are wrong");
    assert_store_is_empty(&daemon);
    assert_eq!(pull_as(&daemon, &uri, PASSWORD).digest(), digest);
    assert_no_secrets(daemon, &["wrong-9c1d"]);
}

#[test]
fn the_daemon_reads_dockers_config_anew_for_each_pull_and_runs_its_helpers() {
    let registry = Registry::with_tls_and_password();
    let digest = registry.upload(&test_image("busybox.tar"), "private:1", "oci");
    let uri = registry.uri("private:1");
    let daemon = trusting(&registry).env("PATH", "{dir}/home:/usr/bin:/bin").start();
    let reply = json!({ "Username": USERNAME, "Secret": PASSWORD });
    fs::write(daemon.path("home/reply"), reply.to_string()).unwrap();
    let helpers = r#"mkdir .docker
        printf '#!/bin/sh\ncat >/dev/null; cat ~/reply; exit %s\n' 0 >docker-credential-good
        printf '#!/bin/sh\ncat >/dev/null; cat ~/reply; exit %s\n' 1 >docker-credential-bad
        chmod +x docker-credential-*"#;
    host(&daemon.path("home"), helpers);
    let pull_with = |config: String| {
        fs::write(daemon.path("home/.docker/config.json"), config).unwrap();
        pull(&daemon, &uri)
    };
    let stored = |registry: &str| json!({ "auths": { registry: { "auth": encoded_credentials() } } });
    let helper = |name: &str| json!({ "credHelpers": { &registry.address: name } }).to_string();

    assert_eq!(pull_with(format!("\u{feff}{}\r\n\r\n", stored(&registry.address))).digest(), digest);
    pull_as(&daemon, &uri, "wrong").assert_error("REGISTRY_DENIED", "the credentials are wrong");
    pull_with(stored("127.0.0.1:1").to_string()).assert_error("REGISTRY_DENIED", "needs credentials");
    pull_with(format!("{{{PASSWORD}")).assert_error("REGISTRY_DENIED", "config.json");
    assert_eq!(pull_with(helper("good")).digest(), digest);
    pull_with(helper("bad")).assert_error("REGISTRY_DENIED", "docker-credential-bad failed");
    assert_no_secrets(daemon, &[]);
}

#[test]
fn a_remote_registry_is_reached_through_the_proxy_that_the_environment_names() {
    let registry = Registry::with_tls_and_password();
    let digest = registry.upload(&test_image("busybox.tar"), "private:1", "oci");
    let uri = remote(&registry.uri("private:1"));
    for (no_proxy, is_proxied) in [("other.test", true), ("registry.test", false)] {
        let proxy = Mock::start();
        let builder = with_remote_name(trusting(&registry)).env("NO_PROXY", no_proxy);
        let daemon = builder.env("HTTPS_PROXY", &format!("http://{}", proxy.address)).start();
        assert_eq!(pull_as(&daemon, &uri, PASSWORD).digest(), digest);
        let seen = proxy.requests("");
        assert_eq!(!seen.is_empty(), is_proxied);
        for request in seen {
            assert_eq!((&*request.method, &request.target), ("CONNECT", &remote(&registry.address)));
            assert_eq!(request.header("authorization"), None);
        }
    }
}

#[test]
fn a_remote_registry_gets_plain_http_only_if_it_is_listed_as_insecure() {
    let registry = Registry::plain();
    let digest = registry.upload(&test_image("busybox.tar"), "a:1", "oci");
    let uri = remote(&registry.uri("a:1"));
    pull(&with_remote_name(builder()).start(), &uri).assert_error("REGISTRY_ERROR", "insecure_registries");
    let daemon = with_remote_name(builder()).env("EXECD_INSECURE_REGISTRIES", "registry.test").start();
    assert_eq!(pull(&daemon, &uri).digest(), digest);
}
