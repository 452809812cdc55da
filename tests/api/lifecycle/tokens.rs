//! What a sandbox's token opens.

use serde_json::json;

use super::{Sandbox, create, start};
use crate::support::Daemon;

const HEADER: &str = "X-EXECD-ACCESS-TOKEN";

#[test]
fn a_sandboxs_token_opens_only_its_own_endpoints() {
    let mut daemon = start(Daemon::builder().env("EXECD_ACCESS_TOKEN", "daemons-token"));
    let ids = [(); 2].map(|()| create(&daemon, json!({})).id);
    let endpoint =
        daemon.get(&format!("/v1/sandboxes/{}/endpoints/44772?use_server_proxy=false", ids[0])).json(200);
    let token = endpoint["headers"][HEADER].as_str().unwrap();
    let routes = daemon.get("/openapi.json").json(200)["paths"].as_object().unwrap().clone();
    daemon.token = None;
    let [own, other] = [0, 1].map(|index| Sandbox::with_id(&daemon, &ids[index]));
    assert_eq!(endpoint["endpoint"], format!("{}{}", daemon.address, own.api));
    let status = |method: &str, path: &str| daemon.request(method, path, &[(HEADER, token)], b"").status;
    let port = daemon.address.rsplit(':').next().unwrap();

    assert_eq!(status("GET", &format!("{}/ping", own.api)), 200);
    assert_eq!(status("GET", &format!("{}/proxy/18080/policy", own.url)), 200);
    daemon.get(&format!("{}/ping", own.api)).assert_error(401, "INVALID_API_KEY", HEADER);
    for path in [
        "/ping".into(),
        own.url.clone(),
        own.session.clone(),
        format!("{}/endpoints/44772", own.url),
        format!("{}/networkpolicy", own.url),
        format!("{}/ping", other.api),
        format!("/proxy/{port}{}/ping", own.api),
    ] {
        assert_eq!(status("GET", &path), 401, "{path}");
    }
    assert_eq!(status("PUT", &format!("{}/proxy/18080/policy", own.url)), 405);
    assert_eq!(status("GET", &format!("{}/proxy/18080{}", own.url, other.url)), 404);
    assert_eq!(status("GET", &format!("{}/../../../{}/proxy/44772/ping", own.api, other.id)), 404);

    // Whatever route the daemon gains stays closed at the endpoint until it is listed here.
    let open = [
        "/ping",
        "/command",
        "/session",
        "/code",
        "/pty",
        "/files",
        "/directories",
        "/v1/filesystem/",
        "/proxy/",
    ];
    for (template, item) in &routes {
        if open.iter().any(|start| template.starts_with(start))
            || ["/metrics", "/metrics/watch"].contains(&&**template)
        {
            continue;
        }
        let path = template
            .replace("{port}", "80")
            .replace("{session_id}", &other.id)
            .replace("{sandbox_id}", &other.id);
        let path = format!("{}{}", own.api, path.replace(['{', '}'], ""));
        for method in
            ["get", "post", "put", "patch", "delete"].into_iter().filter(|method| item.get(method).is_some())
        {
            assert!([404, 501].contains(&status(&method.to_uppercase(), &path)), "{method} {path}");
        }
    }
}

#[test]
fn no_token_reaches_a_server_in_the_sandbox() {
    let mut daemon = start(Daemon::builder().env("EXECD_ACCESS_TOKEN", "daemons-token"));
    let sandbox = create(&daemon, json!({}));
    let script = r"printf '#!/bin/sh\necho; env\n' >/www/cgi-bin/env";
    sandbox.ok(&format!("mkdir -p /www/cgi-bin; {script}; chmod +x /www/cgi-bin/env; httpd -p 80 -h /www"));
    let endpoint = daemon.get(&format!("{}/endpoints/80", sandbox.url)).json(200);
    let token = endpoint["headers"][HEADER].as_str().unwrap();
    let path = format!("{}/proxy/80/cgi-bin/env", sandbox.url);
    daemon.token = None;
    let headers = [(HEADER, token), ("OPEN-SANDBOX-API-KEY", "daemons-token"), ("X-Other", "passed")];
    let seen = daemon.request("GET", &path, &headers, b"").text();
    assert!(seen.contains("passed") && !seen.contains(token) && !seen.contains("daemons-token"), "{seen}");
}
