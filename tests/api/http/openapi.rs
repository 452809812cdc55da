//! The router and its OpenAPI description name the same operations.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::support::{Daemon, eventually, host};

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

    /// The status, and the error's code if there is one.
    fn ask(&self, method: &str, path: &str) -> (u16, String) {
        let request = ureq::http::Request::builder().method(method);
        let request = request.uri(format!("http://{}{path}", self.daemon.address)).body("").unwrap();
        let mut reply = self.agent.run(request).unwrap();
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
    for path in
        prober.paths.keys().filter(|template| !template.starts_with("/proxy/")).map(|path| sample(path))
    {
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

/// warp cannot list its routes. So this takes each piece of a path that the source names, joins the
/// pieces in every way that filters can, and asks the daemon which of the results it serves.
#[test]
fn every_served_operation_is_described() {
    let source = host(Path::new(env!("CARGO_MANIFEST_DIR")), "find src/routes -name '*.rs' -exec cat {} +");
    let (mut prefixes, mut endings) = (BTreeSet::from([String::new()]), BTreeSet::from([String::new()]));
    for (call, is_whole) in [("path!(", true), ("path(", false)] {
        for arguments in source.split(call).skip(1).map(|rest| rest.split(')').next().unwrap().trim()) {
            let parts = arguments.split('/').map(str::trim).filter(|part| *part != "..");
            let parts = parts.map(|part| if part.starts_with('"') { part.trim_matches('"') } else { ANY });
            let piece: String = parts.flat_map(|part| ["/", part]).collect();
            if is_whole && !arguments.ends_with("..") {
                endings.insert(piece);
            } else if arguments.starts_with('"') {
                prefixes.insert(piece);
            }
        }
    }
    let join = |heads: &BTreeSet<String>, tails: &BTreeSet<String>| -> BTreeSet<String> {
        heads.iter().flat_map(|head| tails.iter().map(move |tail| format!("{head}{tail}"))).collect()
    };
    let (prober, candidates) = (Prober::of(Daemon::start()), join(&join(&prefixes, &prefixes), &endings));
    for template in prober.paths.keys().filter(|template| !template.starts_with("/proxy/")) {
        assert!(candidates.contains(&sample(template)), "this search would miss a route like {template}");
    }
    for path in candidates.iter().filter(|path| !path.is_empty()) {
        let served = prober.served(path);
        if !served.is_empty() {
            assert_eq!(served, prober.described(path), "served and described at {path}");
        }
    }
}

fn sample(template: &str) -> String {
    template
        .split('/')
        .map(|part| if part.starts_with(['{', ':']) { ANY } else { part })
        .collect::<Vec<_>>()
        .join("/")
}
