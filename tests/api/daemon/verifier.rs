//! An access token of which the daemon has only the hash.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use serde_json::json;

use super::startup::assert_refuses_to_start;
use crate::support::{Daemon, eventually, host};

const LIST: &str = "/v1/isolated/sessions";

pub fn hash_of(token: &str) -> String {
    host(Path::new("/"), &format!("printf {token} | sha256sum"))[..64].into()
}

/// The headers that a server behind `/proxy` gets.
fn proxied_headers(daemon: &Daemon, headers: &[(&str, &str)]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let path = format!("/proxy/{}/", listener.local_addr().unwrap().port());
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let head: String =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").unwrap();
        head
    });
    daemon.request("GET", &path, headers, b"").json(200);
    server.join().unwrap()
}

/// Checks each place that compares, withholds or hands out the token.
#[track_caller]
pub fn assert_only_token(daemon: &mut Daemon, token: &str, refused: &[&str]) {
    daemon.token = None;
    let status = |path, name, value: &str| daemon.request("GET", path, &[(name, value)], b"").status;
    for (given, expected) in refused.iter().map(|given| (*given, 401)).chain([(token, 200)]) {
        assert_eq!(status(LIST, "X-EXECD-ACCESS-TOKEN", given), expected, "{given}");
        assert_eq!(status(LIST, "OPEN-SANDBOX-API-KEY", given), expected, "{given}");
        assert_eq!(status("/metrics/prometheus", "Authorization", &format!("Bearer {given}")), expected);
    }
    assert_eq!(["/ping", "/ready", LIST].map(|path| daemon.get(path).status), [200, 200, 401]);

    let endpoint =
        daemon.request("GET", "/v1/sandboxes/local/endpoints/44772", &[("OPEN-SANDBOX-API-KEY", token)], b"");
    assert_eq!(endpoint.json(200)["headers"], json!({ "X-EXECD-ACCESS-TOKEN": token }));
    daemon.token = Some(token.into());
    assert!(!proxied_headers(daemon, &[("OPEN-SANDBOX-API-KEY", token)]).contains(token));
    assert!(proxied_headers(daemon, &[("OPEN-SANDBOX-API-KEY", "theirs")]).contains("theirs"));
    assert!(
        !daemon.stream("/command", json!({ "command": "env" })).finish().stdout().contains("ACCESS_TOKEN")
    );
}

#[test]
fn a_verifier_admits_its_token_and_never_itself() {
    let hash = hash_of("sesame");
    for verifier in [format!("sha256:{hash}"), format!(" sha256:key:nonce:{}\n", hash.to_uppercase())] {
        let mut daemon = Daemon::builder().env("EXECD_ACCESS_TOKEN", &verifier).start();
        assert_only_token(&mut daemon, "sesame", &[verifier.trim(), &hash, "sesam", ""]);

        let execctl = format!("{} --url http://{} ls", env!("CARGO_BIN_EXE_execctl"), daemon.address);
        let said =
            host(Path::new("/"), &format!("{execctl} --token sesame; ! {execctl} --token '{verifier}' 2>&1"));
        assert!(said.contains("give the token itself"), "{said}");
    }
}

#[test]
fn a_malformed_verifier_stops_the_start_and_is_not_reloaded() {
    let hash = hash_of("sesame");
    for verifier in
        ["sha256:", "sha256:abc", &format!("sha256::nonce:{hash}"), &format!("sha256:+{}", &hash[1..])]
    {
        assert_refuses_to_start(
            Daemon::builder().env("EXECD_ACCESS_TOKEN", verifier),
            "access_token: a verifier",
        );
    }
    let builder = Daemon::builder().args(["--config={dir}/execd.yaml"]);
    std::fs::write(builder.path("execd.yaml"), format!("access_token: sha256:{hash}")).unwrap();
    let mut daemon = builder.start();
    host(&daemon.path(""), "echo access_token: sha256:abc >new; mv new execd.yaml");
    eventually("it is refused", || daemon.log().contains("reload failed"));
    assert_only_token(&mut daemon, "sesame", &["sha256:abc"]);
}

#[test]
fn under_a_plain_token_only_ready_is_open_and_overload_does_not_refuse_it() {
    let mut daemon =
        Daemon::builder().env("EXECD_ACCESS_TOKEN", "sesame").args(["--max-connections=1"]).start();
    let _idle = std::net::TcpStream::connect(&daemon.address).unwrap();
    assert_eq!(daemon.get(LIST).status, 429);
    daemon.token = None;
    assert_eq!(daemon.get("/ping").status, 401);
    assert_eq!(daemon.get("/ready").json(200), json!({ "initialized": true }));
}
