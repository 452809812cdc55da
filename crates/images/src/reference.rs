//! An image's name, read as Docker reads it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::{Digest, ImageError};

pub(crate) const DOCKER_HUB: &str = "docker.io";
const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

/// It prints whole: `python` as `docker.io/library/python:latest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    registry: String,
    repository: String,
    version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// A host, perhaps with a port.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    pub fn digest(&self) -> Option<&Digest> {
        if let Version::Digest(digest) = &self.version { Some(digest) } else { None }
    }

    /// The tag or the digest.
    pub fn version(&self) -> String {
        match &self.version {
            Version::Tag(tag) => tag.clone(),
            Version::Digest(digest) => digest.to_string(),
        }
    }

    /// Whether `pattern`, in which `*` is any text, fits the whole reference, with or without its version.
    pub fn matches(&self, pattern: &str) -> bool {
        fits(pattern, &self.to_string()) || fits(pattern, &format!("{}/{}", self.registry, self.repository))
    }
}

fn fits(pattern: &str, text: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(rest) = pieces.next().and_then(|first| text.strip_prefix(first)) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    pieces
        .try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))
        .is_some_and(|rest| rest.ends_with(last))
}

impl FromStr for Reference {
    type Err = ImageError;

    fn from_str(text: &str) -> Result<Self, ImageError> {
        // Such text may hold a password, so the error does not quote it.
        if text.contains("://") || text.split_once('@').is_some_and(|(_, rest)| rest.contains('/')) {
            return Err(ImageError::Invalid(
                "an image's reference has no scheme and no credentials; write it as host/name:tag".into(),
            ));
        }
        parse(text)
            .map_err(|cause| ImageError::Invalid(format!("{text:?} is not an image's reference: {cause}")))
    }
}

fn parse(text: &str) -> Result<Reference, &'static str> {
    let (tagged, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
    let (name, tag) = match tagged.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ => (tagged, "latest"),
    };
    let (registry, path) = match name.split_once('/') {
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (registry_name(host), path),
        _ => (DOCKER_HUB.into(), name),
    };
    if !is_authority(&registry) {
        return Err("its registry is not a host, or a host and a port");
    }
    if !is_repository(path) {
        return Err("a name has lower-case letters and digits, joined by `/`, `.`, `_` or `-`");
    }
    if name.len() > MAX_NAME_BYTES {
        return Err("a name has at most 255 characters");
    }
    if !is_tag(tag) {
        return Err(
            "a tag has 1 to 128 letters, digits, `_`, `.` and `-`, and starts with neither of the last two",
        );
    }
    let is_official = registry == DOCKER_HUB && !path.contains('/');
    let repository = if is_official { format!("library/{path}") } else { path.into() };
    // As in Docker, a digest overrides a tag.
    let version = match digest {
        Some(digest) => {
            Version::Digest(digest.parse().map_err(|_| "a digest is `sha256:` and 64 hexadecimal digits")?)
        }
        None => Version::Tag(tag.into()),
    };
    Ok(Reference { registry, repository, version })
}

/// The one spelling of a registry's host and port.
pub(crate) fn registry_name(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        other => other.into(),
    }
}

/// The host, with its brackets if it is an IPv6 address, and the port.
pub(crate) fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port)),
        _ => (authority, None),
    }
}

pub(crate) fn is_authority(text: &str) -> bool {
    let (host, port) = split_port(text);
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok())
}

pub(crate) fn is_repository(path: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_separator = |text: &str| matches!(text, "." | "_" | "__") || text.bytes().all(|byte| byte == b'-');
    path.split('/').all(|part| {
        part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(is_separator)
    })
}

fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG_BYTES).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.digest().is_some() { '@' } else { ':' };
        write!(formatter, "{}/{}{separator}{}", self.registry, self.repository, self.version())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed_as_docker_does() {
        let digest = Digest::of(b"");
        for (given, whole) in [
            ("python", "docker.io/library/python:latest"),
            ("python:3.12-slim", "docker.io/library/python:3.12-slim"),
            ("index.docker.io/python", "docker.io/library/python:latest"),
            ("swebench/sweb.eval.x86_64.a__b-1:V1", "docker.io/swebench/sweb.eval.x86_64.a__b-1:V1"),
            ("localhost/a", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("Example.ORG:5000/a/b--c", "example.org:5000/a/b--c:latest"),
            ("[::1]:5000/a:1", "[::1]:5000/a:1"),
            ("[::1]/a", "[::1]/a:latest"),
            (&format!("a:1@{digest}"), &format!("docker.io/library/a@{digest}")),
        ] {
            let reference: Reference = given.parse().unwrap();
            assert_eq!(reference.to_string(), whole);
            assert_eq!(whole.parse::<Reference>().unwrap(), reference);
        }
    }

    #[test]
    fn text_that_could_change_a_url_is_refused() {
        let (long_name, long_tag) = ("a".repeat(256), format!("a:{}", "b".repeat(129)));
        let names =
            ["", " a", "A", "a/", "/a", "a//b", "a.b/../c", "a?b", "a#b", "a%2fb", "é", "a..b", "a___b"];
        let versions = ["a:", "a:-1", "a:..", "a:b c", "a@", "a@sha256:12", "a@md5:00"];
        let hosts = ["a.b:99999/c", "a.b:/c", "a..b/c", "a.b\\c/d", "[1]:2/a", "::1/a"];
        for bad in names.into_iter().chain(versions).chain(hosts).chain([&*long_name, &*long_tag]) {
            assert!(bad.parse::<Reference>().is_err(), "{bad}");
        }
        for with_password in ["https://user:hunter2@a.b/c", "user:hunter2@a.b/c"] {
            assert!(!with_password.parse::<Reference>().unwrap_err().to_string().contains("hunter2"));
        }
    }

    #[test]
    fn a_pattern_fits_the_whole_reference() {
        let reference: Reference = "a.org/tasks/x:1".parse().unwrap();
        for pattern in ["*", "a.org/*", "a.org/tasks/x", "a.org/tasks/x:1", "a.org/*/x:*", "*.org/*:1"] {
            assert!(reference.matches(pattern), "{pattern}");
        }
        for pattern in ["", "a.org", "a.org/tasks", "tasks/*", "a.org/tasks/x:2", "*:2", "a.org/tasks/x:1*1"]
        {
            assert!(!reference.matches(pattern), "{pattern}");
        }
    }
}
