//! Where the requests for a registry go, and which of them may go without TLS.

use std::net::IpAddr;

use execd_conf::Settings;
use reqwest::Url;

use super::{ErrorKind, RegistryError, Result};
use crate::Reference;
use crate::reference::{DOCKER_HUB, is_authority, is_repository, registry_name, split_port};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";

/// A registry, or a mirror of one.
#[derive(Debug)]
pub struct Endpoint {
    /// The name under which its credentials are kept.
    pub name: String,
    /// Its `/v2/`, with each scheme that it may use, in the order in which to try them.
    pub urls: Vec<Url>,
    /// What a mirror puts before the name of a repository.
    pub prefix: String,
    pub is_mirror: bool,
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

/// The host, and the port unless it is the scheme's own.
pub fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port().map_or_else(|| host.into(), |port| format!("{host}:{port}"))
}

/// An entry with no port stands for every port of its host.
fn is_listed(list: &[String], registry: &str) -> bool {
    list.iter()
        .map(|entry| registry_name(entry))
        .any(|entry| entry == registry || entry == split_port(registry).0)
}

fn is_insecure(url: &Url, settings: &Settings) -> bool {
    let port = url.port_or_known_default().unwrap_or_default();
    is_listed(&settings.insecure_registries, &format!("{}:{port}", url.host_str().unwrap_or_default()))
}

/// Checks a URL that the registry at `base` gave: a redirect, its token service or an upload's location.
pub fn check_target(base: &Url, target: &Url, settings: &Settings) -> Result<()> {
    let fault = match target.scheme() {
        _ if !target.username().is_empty() || target.password().is_some() => "with credentials in the URL",
        // Services there, the daemon among them, trust their callers.
        _ if is_loopback(target) && !is_loopback(base) => "which is this host's loopback",
        "https" => return Ok(()),
        "http" if is_loopback(target) || is_insecure(target, settings) => return Ok(()),
        "http" => "over plain HTTP, and that is not in insecure_registries",
        _ => "with a scheme that is not HTTP",
    };
    Err(RegistryError::new(
        ErrorKind::Forbidden,
        format!("{} points to {}, {fault}", authority(base), authority(target)),
    ))
}

/// The registry itself.
pub fn origin(registry: &str, settings: &Settings) -> Result<Endpoint> {
    if settings.allowed_registries.as_ref().is_some_and(|allowed| !is_listed(allowed, registry)) {
        return Err(RegistryError::new(
            ErrorKind::Forbidden,
            format!("{registry} is not in allowed_registries"),
        ));
    }
    let host = if registry == DOCKER_HUB { DOCKER_HUB_HOST } else { registry };
    let url = |scheme| {
        Url::parse(&format!("{scheme}://{host}/v2/")).map_err(|error| {
            RegistryError::new(ErrorKind::Invalid, format!("{registry} is not a host: {error}"))
        })
    };
    let (plain, secure) = (url("http")?, url("https")?);
    let urls = if is_loopback(&plain) {
        // Nobody can listen in, and this spares reading the certificate authorities.
        vec![plain, secure]
    } else if is_insecure(&plain, settings) {
        vec![secure, plain]
    } else {
        vec![secure]
    };
    Ok(Endpoint { name: registry.into(), urls, prefix: String::new(), is_mirror: false })
}

/// Reads an entry of `registry_mirrors`. An error does not quote it, since it may hold a password.
fn mirror(entry: &str, settings: &Settings) -> std::result::Result<(String, Endpoint), String> {
    let (registry, url) = entry.split_once('=').unwrap_or((DOCKER_HUB, entry));
    let url = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url
        .filter(|url| is_authority(registry.trim()) && url.query().is_none())
        .ok_or("each entry must be as in docker.io=https://mirror.example.org")?;
    let name = authority(&url);
    if !url.username().is_empty() || url.password().is_some() {
        return Err(format!("the credentials for {name} belong in registry_auth_file"));
    }
    if url.scheme() == "http" && !is_loopback(&url) && !is_insecure(&url, settings) {
        return Err(format!("{name} uses plain HTTP, so it must be in insecure_registries"));
    }
    let prefix = match url.path().trim_matches('/') {
        "" | "v2" => String::new(),
        path if is_repository(path) => format!("{path}/"),
        _ => return Err(format!("the path after {name} is not a repository's name")),
    };
    url.set_path("/v2/");
    Ok((registry_name(registry.trim()), Endpoint { name, urls: vec![url], prefix, is_mirror: true }))
}

/// Where to pull from, in order: the mirrors, and then the registry if it is allowed. There is at least one.
pub fn sources(registry: &str, settings: &Settings) -> Result<Vec<Endpoint>> {
    let mirrors = settings.registry_mirrors.iter().filter_map(|entry| mirror(entry, settings).ok());
    let mut sources: Vec<_> = mirrors.filter(|(of, _)| of == registry).map(|(_, mirror)| mirror).collect();
    match origin(registry, settings) {
        Ok(origin) => sources.push(origin),
        Err(error) if sources.is_empty() => return Err(error),
        Err(_) => {}
    }
    Ok(sources)
}

/// Refuses a pull for which the settings leave no registry.
pub fn check_pull(reference: &Reference, settings: &Settings) -> Result<()> {
    let step = |error: RegistryError| error.context(format_args!("cannot pull {reference}"));
    sources(reference.registry(), settings).map(drop).map_err(step)
}

/// Refuses a push to a registry that the settings do not allow.
pub fn check_push(reference: &Reference, settings: &Settings) -> Result<()> {
    let step = |error: RegistryError| error.context(format_args!("cannot push {reference}"));
    origin(reference.registry(), settings).map(drop).map_err(step)
}

/// Returns the key of a bad setting, and the cause.
pub fn check_settings(settings: &Settings) -> std::result::Result<(), (&'static str, String)> {
    let allowed = settings.allowed_registries.as_deref().unwrap_or_default();
    for (key, list) in
        [("allowed_registries", allowed), ("insecure_registries", &settings.insecure_registries[..])]
    {
        if !list.iter().all(|entry| is_authority(entry)) {
            return Err((key, "each entry must be a host or host:port, with no scheme or path".into()));
        }
    }
    if settings.max_layer_transfers == 0 {
        return Err(("max_layer_transfers", "it must be at least 1".into()));
    }
    let mut mirrors = settings.registry_mirrors.iter();
    mirrors
        .try_for_each(|entry| mirror(entry, settings).map(drop))
        .map_err(|cause| ("registry_mirrors", cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(insecure: &str, mirrors: &str) -> Settings {
        Settings {
            insecure_registries: insecure.parse().unwrap(),
            registry_mirrors: mirrors.parse().unwrap(),
            ..Settings::default()
        }
    }

    fn urls(registry: &str, settings: &Settings) -> Vec<String> {
        let sources = sources(registry, settings).unwrap();
        sources
            .iter()
            .flat_map(|source| source.urls.iter().map(|url| format!("{url}{}", source.prefix)))
            .collect()
    }

    #[test]
    fn plain_http_is_only_for_loopback_and_insecure_registries() {
        let settings = settings("a.test:5000,B.test", "");
        assert_eq!(urls("docker.io", &settings), ["https://registry-1.docker.io/v2/"]);
        assert_eq!(urls("a.test:5000", &settings), ["https://a.test:5000/v2/", "http://a.test:5000/v2/"]);
        assert_eq!(urls("b.test:1", &settings).len(), 2);
        for local in ["localhost:1", "127.0.0.2:1", "[::1]:1"] {
            assert_eq!(
                urls(local, &settings),
                [format!("http://{local}/v2/"), format!("https://{local}/v2/")]
            );
        }
        for remote in ["a.test", "a.test:5001", "localhost.test", "127.0.0.1.test", "192.0.2.1:5000"] {
            assert_eq!(urls(remote, &settings), [format!("https://{remote}/v2/")]);
        }
    }

    #[test]
    fn mirrors_come_first_and_serve_a_registry_that_is_not_allowed() {
        let mut settings =
            settings("", "https://m.test,a.test=https://n.test/cache/a/,index.docker.io=https://o.test");
        assert_eq!(urls("a.test", &settings), ["https://n.test/v2/cache/a/", "https://a.test/v2/"]);
        settings.allowed_registries = Some("a.test".parse().unwrap());
        assert_eq!(urls("docker.io", &settings), ["https://m.test/v2/", "https://o.test/v2/"]);
        assert_eq!(sources("b.test", &settings).unwrap_err().kind, ErrorKind::Forbidden);
    }

    #[test]
    fn a_bad_setting_is_named_and_its_password_is_not() {
        for mirror in
            ["m.test", "http://m.test", "https://user:hunter2@m.test", "a/b=https://m.test", "ftp://m.test"]
        {
            let (key, cause) = check_settings(&settings("", mirror)).unwrap_err();
            assert_eq!(key, "registry_mirrors");
            assert!(!cause.contains("hunter2"), "{cause}");
        }
        assert_eq!(check_settings(&settings("http://a.test", "")).unwrap_err().0, "insecure_registries");
        assert_eq!(check_settings(&settings("m.test", "http://m.test")), Ok(()));
    }

    #[test]
    fn a_registry_cannot_point_to_plain_http_or_into_this_host() {
        let allows = |base: &str, target: &str| {
            check_target(&base.parse().unwrap(), &target.parse().unwrap(), &settings("lan.test", "")).is_ok()
        };
        for target in ["https://cdn.test/a?signature=1", "http://lan.test:81/a"] {
            assert!(allows("https://a.test", target), "{target}");
        }
        for target in
            ["http://a.test", "http://127.1:1", "https://localhost", "file:///a", "https://u:p@cdn.test"]
        {
            assert!(!allows("https://a.test", target), "{target}");
        }
        assert!(allows("http://127.0.0.1:1", "http://127.0.0.1:2"));
    }
}
