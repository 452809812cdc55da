//! The router and its OpenAPI description name the same operations.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Daemon, eventually};

const METHODS: [&str; 5] = ["GET", "POST", "PUT", "PATCH", "DELETE"];
/// Fills every parameter. It is no one's id, and a number where one is needed.
const ANY: &str = "4242";

struct Prober {
    daemon: Daemon,
    agent: ureq::Agent,
    paths: serde_json::Map<String, Value>,
}

impl Prober {
    fn of(daemon: Daemon) -> Self {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let paths = daemon.get("/openapi.json").json(200)["paths"].as_object().unwrap().clone();
        Self { daemon, agent: config.build().new_agent(), paths }
    }

    fn send(&self, method: &str, path: &str) -> ureq::http::Response<ureq::Body> {
        let request = ureq::http::Request::builder().method(method);
        let request = request.uri(format!("http://{}{path}", self.daemon.address)).body("").unwrap();
        self.agent.run(request).unwrap()
    }

    /// The status, and the error's code if there is one.
    fn ask(&self, method: &str, path: &str) -> (u16, String) {
        let mut reply = self.send(method, path);
        // A success may be an endless stream.
        let error =
            if reply.status().is_success() { Vec::new() } else { reply.body_mut().read_to_vec().unwrap() };
        let error: Value = serde_json::from_slice(&error).unwrap_or_default();
        (reply.status().as_u16(), error["code"].as_str().unwrap_or_default().into())
    }

    fn served(&self, path: &str) -> Vec<&str> {
        let is_served =
            |method: &&str| !matches!(&*self.ask(method, path).1, "NOT_FOUND" | "METHOD_NOT_ALLOWED");
        // No route takes OPTIONS, so this tells in one request whether the path has any.
        if self.ask("OPTIONS", path).0 == 404 {
            Vec::new()
        } else {
            METHODS.into_iter().filter(is_served).collect()
        }
    }

    fn described(&self, path: &str) -> Vec<&str> {
        let fits = |template: &str| {
            template.split('/').count() == path.split('/').count()
                && template
                    .split('/')
                    .zip(path.split('/'))
                    .all(|(part, given)| part == given || part.starts_with('{'))
        };
        let has = |method: &&str| {
            self.paths
                .iter()
                .any(|(template, item)| fits(template) && item.get(method.to_lowercase()).is_some())
        };
        METHODS.into_iter().filter(has).collect()
    }
}

#[test]
fn every_described_operation_is_served() {
    check_operations(&Prober::of(Daemon::start()));
}

#[test]
fn the_statuses_of_a_host_without_isolation_are_described() {
    let daemon = Daemon::builder().args(["--isolator=bwrap", "--bwrap-path=/missing/bwrap"]).start();
    assert_eq!(daemon.get("/v1/isolated/sessions").status, 503);
    check_operations(&Prober::of(daemon));
}

fn check_operations(prober: &Prober) {
    let own_port = prober.daemon.address.rsplit(':').next().unwrap();
    for (template, item) in &prober.paths {
        if template.starts_with("/proxy/") {
            // It comes before the router. Through the daemon's own port, it leads back to that.
            assert_eq!(
                prober.served(&template.replace("{port}", own_port).replace("{rest}", "ping")),
                ["GET"]
            );
            continue;
        }
        let path = sample(template);
        if is_proxy(template) {
            for method in METHODS {
                let (status, code) = prober.ask(method, &path);
                assert!(status == 503 || code.ends_with("_NOT_FOUND"), "{method} {template} gives {code}");
            }
            continue;
        }
        assert_eq!(prober.served(&path), prober.described(&path), "served and described at {template}");
        for method in prober.described(&path) {
            let status = prober.ask(method, &path).0.to_string();
            let responses = &item[method.to_lowercase()]["responses"];
            assert!(responses.get(&status).is_some(), "{method} {template} gives {status}");
        }
    }
}

#[test]
fn every_described_operation_has_a_label_in_the_metrics() {
    let prober = Prober::of(Daemon::start());
    let mut described = BTreeSet::new();
    for path in prober.paths.keys().filter(|template| !is_proxy(template)).map(|path| sample(path)) {
        for method in prober.described(&path) {
            prober.ask(method, &path);
            described.insert((method.to_owned(), path.clone()));
        }
    }
    let labelled = || -> BTreeSet<_> {
        let metrics = prober.daemon.get("/metrics/prometheus").text();
        let label =
            |line: &str, name| Some(line.split_once(&format!("{name}=\""))?.1.split('"').next()?.to_owned());
        metrics
            .lines()
            .filter_map(|line| Some((label(line, "method")?, sample(&label(line, "route")?))))
            .collect()
    };
    // A request is recorded when its reply ends, which for a stream is after we hang up.
    eventually("all are recorded", || {
        let found = labelled();
        found.len() >= described.len() || found.iter().any(|(_, route)| route == "unknown")
    });
    assert_eq!(labelled(), described);
}

#[test]
fn allow_names_the_described_methods() {
    let prober = Prober::of(Daemon::start());
    for path in prober.paths.keys().filter(|template| !is_proxy(template)).map(|path| sample(path)) {
        for path_as_sent in [path.clone(), format!("{path}/")] {
            let reply = prober.send("OPTIONS", &path_as_sent);
            assert_eq!(reply.status(), 405, "{path_as_sent}");
            assert_eq!(reply.headers()["allow"], prober.described(&path).join(", "), "{path_as_sent}");
        }
    }
}

#[test]
fn a_path_that_nearly_fits_a_route_is_unknown() {
    let prober = Prober::of(Daemon::start());
    for path in [
        "/",
        "//ping",
        "/ping//",
        "/pingx",
        "/ping/x",
        "/pty//ws",
        "/v1/isolated",
        "/v1/isolated/session//run",
        "/v1/isolated/session/x/runs",
        "/v1/filesystem/0/files",
        "/v1/filesystem/0/0/ping",
        "/v1/sandboxes/local/endpoints/http",
        "/v1/sandboxes/local/endpoints/65536",
    ] {
        for method in METHODS {
            assert_eq!(prober.ask(method, path), (404, "NOT_FOUND".into()), "{method} {path}");
        }
    }
}

/// A proxy takes any method and any path, ahead of the router.
fn is_proxy(template: &str) -> bool {
    template.ends_with("/proxy/{port}/{rest}")
}

fn sample(template: &str) -> String {
    template
        .split('/')
        .map(|part| if part.starts_with(['{', ':']) { ANY } else { part })
        .collect::<Vec<_>>()
        .join("/")
}
