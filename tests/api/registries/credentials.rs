//! Tokens and redirects: who gets the credentials, and who does not.

use std::fs;

use serde_json::json;

use super::mock::{Image, Mock, Reply, Request};
use super::{PULL, Transfer, assert_no_secrets, builder, encoded_credentials, pull, pull_as, push};
use crate::support::{Builder, PASSWORD};

const TOKEN: &str = "token-5e8b";

fn basic() -> String {
    format!("Basic {}", encoded_credentials())
}

fn challenge(service: &Mock) -> Reply {
    let challenge = format!(r#"Bearer realm="http://{}/token",service="the registry""#, service.address);
    Reply::new(401, "").header("WWW-Authenticate", challenge)
}

/// Makes `registry` take only `TOKEN`. Returns its token service, which gives that to a request that `is_known`.
fn require_token(registry: &Mock, is_known: fn(&Request) -> bool) -> Mock {
    let service = Mock::start();
    service.set_rule(move |request, _| match is_known(request) {
        true => Reply::new(200, json!({ "access_token": TOKEN }).to_string()),
        false => Reply::new(401, ""),
    });
    let named = service.clone();
    registry.set_rule(move |request, reply| match request.header("authorization") {
        Some(header) if header == format!("Bearer {TOKEN}") => reply,
        _ => challenge(&named),
    });
    service
}

/// Makes `registry` take only the password, and then apply `rule`.
fn require_password(registry: &Mock, rule: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) {
    registry.set_rule(move |request, reply| match request.header("authorization") {
        Some(header) if header == basic() => rule(request, reply),
        _ => Reply::new(401, "").header("WWW-Authenticate", r#"Basic realm="test""#),
    });
}

#[track_caller]
fn assert_asked_without_credentials(server: &Mock) {
    let requests = server.requests("");
    assert!(!requests.is_empty());
    assert!(requests.iter().all(|request| request.header("authorization").is_none()));
}

fn with_auth_file(auths: serde_json::Value) -> Builder {
    let builder = builder().env("EXECD_REGISTRY_AUTH_FILE", "{dir}/keys/auth.json");
    fs::create_dir(builder.path("keys")).unwrap();
    fs::write(builder.path("keys/auth.json"), json!({ "auths": auths }).to_string()).unwrap();
    builder
}

#[test]
fn a_public_image_takes_one_anonymous_token_for_all_its_layers() {
    let image = Image::of(&[1, 2, 3]);
    let registry = Mock::with(&image);
    let service = require_token(&registry, |_| true);
    let daemon = builder().start();
    // Some clients always send `auth`.
    let request = json!({ "uri": registry.uri("a/b:1"), "auth": { "username": "", "password": "" } });
    assert_eq!(daemon.stream(PULL, request).finish().digest(), image.digest());
    let [asked] = &service.requests("")[..] else { panic!("it did not ask exactly once") };
    assert_eq!(asked.query("scope").unwrap(), "repository:a/b:pull");
    assert_eq!(asked.query("service").unwrap(), "the registry");
    assert_asked_without_credentials(&service);
}

#[test]
fn the_password_goes_to_the_token_service_and_the_token_to_the_registry() {
    let image = Image::of(&[1, 2]);
    let daemon = builder().start();
    let knows_password = |request: &Request| request.header("authorization") == Some(&basic());
    let source = Mock::with(&image);
    require_token(&source, knows_password);
    pull_as(&daemon, &source.uri("a:1"), "wrong")
        .assert_error("REGISTRY_DENIED", "the credentials are wrong");
    assert_eq!(pull_as(&daemon, &source.uri("a:1"), PASSWORD).digest(), image.digest());
    assert!(!source.requests("").iter().any(knows_password));

    let target = Mock::start();
    let service = require_token(&target, knows_password);
    assert_eq!(
        push(&daemon, &source.uri("a:1"), &target.uri("b:2"), Some(PASSWORD)).digest(),
        image.digest()
    );
    assert_eq!(service.requests("")[0].query("scope").unwrap(), "repository:b:pull,push");
    assert!(target.get("2") == Some(image.manifest.clone()));
    assert!(target.get(&image.layer_digest(1)).as_ref() == Some(&image.layers[1]));
    assert_no_secrets(daemon, &[TOKEN]);
}

#[test]
fn a_token_that_expires_during_a_pull_is_renewed() {
    let image = Image::of(&[1, 2, 3]);
    let (registry, service) = (Mock::with(&image), Mock::start());
    service.set_rule_for("/token", |earlier, _| Reply::new(200, format!(r#"{{"token": "t{earlier}"}}"#)));
    let (named, config) = (service.clone(), super::mock::digest(&image.config));
    registry.set_rule(move |request, reply| {
        let is_layer = request.target.contains("/blobs/") && !request.target.ends_with(&config);
        let valid = if is_layer { "Bearer t1" } else { "Bearer t0" };
        if request.header("authorization") == Some(valid) { reply } else { challenge(&named) }
    });
    assert_eq!(pull(&builder().start(), &registry.uri("a:1")).digest(), image.digest());
    assert_eq!(service.requests("").len(), 2);
}

#[test]
fn an_identity_token_from_the_auth_file_is_exchanged_and_no_session_can_read_it() {
    let image = Image::of(&[1]);
    let registry = Mock::with(&image);
    require_token(&registry, |request| {
        String::from_utf8_lossy(&request.body).contains("refresh_token=id-41aa")
    });
    let builder = with_auth_file(json!({ &registry.address: { "identitytoken": "id-41aa" } }));
    let daemon = builder.start();
    assert_eq!(pull(&daemon, &registry.uri("a:1")).digest(), image.digest());
    fs::write(daemon.path("keys/note"), "visible").unwrap();
    assert_eq!(daemon.session_on(&daemon.path("keys")).ok("cat * 2>/dev/null || :").trim(), "visible");
    assert_no_secrets(daemon, &["id-41aa", TOKEN]);
}

#[test]
fn a_redirect_to_another_host_carries_no_credentials() {
    let image = Image::of(&[1]);
    let (registry, storage) = (Mock::with(&image), Mock::with(&image));
    let elsewhere = storage.address.clone();
    require_password(&registry, move |request, reply| {
        let moved = |place: String| Reply::new(307, "").header("Location", place);
        match request.target.split_once("/v2/a/") {
            Some((_, "manifests/1")) => moved("/v2/moved/manifests/1".into()),
            Some((_, blob)) => moved(format!("http://{elsewhere}/{blob}?signature=sig-d02f")),
            None => reply,
        }
    });
    let daemon = builder().start();

    // The challenge of that host could name a token service of its own.
    let service = Mock::start();
    let named = service.clone();
    storage.set_rule(move |_, _| challenge(&named));
    let denied = pull_as(&daemon, &registry.uri("a:1"), PASSWORD);
    denied.assert_error("REGISTRY_DENIED", &storage.address);
    assert!(!denied.last().to_string().contains("sig-d02f") && service.requests("").is_empty());
    assert_asked_without_credentials(&storage);

    storage.behave();
    assert_eq!(pull_as(&daemon, &registry.uri("a:1"), PASSWORD).digest(), image.digest());
    assert_asked_without_credentials(&storage);

    let (target, uploads) = (Mock::start(), Mock::start());
    let place = format!("http://{}/upload", uploads.address);
    require_password(&target, move |request, reply| match &*request.method {
        "POST" => Reply::new(202, "").header("Location", &place),
        _ => reply,
    });
    assert_eq!(
        push(&daemon, &registry.uri("a:1"), &target.uri("b:1"), Some(PASSWORD)).digest(),
        image.digest()
    );
    assert!(uploads.get(&image.layer_digest(0)).is_some());
    assert_asked_without_credentials(&uploads);
    assert_no_secrets(daemon, &["sig-d02f"]);
}

#[test]
fn a_mirror_gets_its_own_credentials_and_not_those_of_the_request() {
    let image = Image::of(&[1]);
    let (registry, mirror) = (Mock::start(), Mock::with(&image));
    require_password(&mirror, |_, reply| reply);
    let mirrors = format!("{}=http://{}", registry.address, mirror.address);
    let daemon = with_auth_file(json!({})).env("EXECD_REGISTRY_MIRRORS", &mirrors).start();
    pull_as(&daemon, &registry.uri("a:1"), PASSWORD).assert_error("IMAGE_NOT_FOUND", "401");
    assert_asked_without_credentials(&mirror);
    let auths = json!({ "auths": { &mirror.address: { "auth": encoded_credentials() } } });
    fs::write(daemon.path("keys/auth.json"), auths.to_string()).unwrap();
    assert_eq!(pull(&daemon, &registry.uri("a:1")).digest(), image.digest());
}

#[test]
fn an_error_quotes_no_password_whoever_has_put_it_there() {
    let registry = Mock::start();
    require_password(&registry, |request, _| {
        let message = format!("{} with {PASSWORD}\nis banned", request.headers["authorization"]);
        Reply::new(403, json!({ "errors": [{ "message": message }] }).to_string())
    });
    let daemon = builder().start();
    pull_as(&daemon, &registry.uri("a:1"), PASSWORD).assert_error("REGISTRY_DENIED", "<hidden> is banned");
    for request in [
        json!({ "uri": format!("ada:{PASSWORD}@{}", registry.uri("a")) }),
        json!({ "uri": registry.uri("a"), "auth": format!("ada:{PASSWORD}") }),
        json!({ "uri": registry.uri("a"), "auth": { "username": "ada", "password": [PASSWORD] } }),
    ] {
        assert!(!daemon.post(PULL, request).json(400).to_string().contains(PASSWORD));
    }
    assert_no_secrets(daemon, &[]);
}
