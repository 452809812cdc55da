//! The requests that change files without sending any. A batch stops at its first failure.

use std::collections::BTreeMap;

use execd_files::{Error, FileOps, Permissions};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::{Prefix, Target};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, done, json_reply};

/// Octal digits that are written as a decimal number: 755 is `0o755`. Zero is none.
#[derive(Deserialize)]
#[serde(try_from = "i64")]
pub struct Mode(Option<u32>);

impl TryFrom<i64> for Mode {
    type Error = String;

    fn try_from(digits: i64) -> Result<Self, String> {
        match u32::from_str_radix(&digits.to_string(), 8) {
            Ok(mode @ ..=0o7777) => Ok(Self(Some(mode).filter(|mode| *mode != 0))),
            _ => Err(format!("must be up to four octal digits, such as 644, not {digits}")),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct PermissionFields {
    owner: Option<String>,
    group: Option<String>,
    mode: Option<Mode>,
}

impl From<PermissionFields> for Permissions {
    fn from(PermissionFields { owner, group, mode }: PermissionFields) -> Self {
        Self { owner, group, mode: mode.and_then(|mode| mode.0) }
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Move {
    src: String,
    dest: String,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Replacement {
    old: String,
    new: Option<String>,
}

async fn each<T: Send + 'static>(
    target: Target,
    items: Vec<T>,
    work: impl Fn(&FileOps, T) -> Result<(), Error> + Send + 'static,
) -> Answer {
    let answer = target.serve(move |tree, _| {
        items.into_iter().try_for_each(|item| work(tree, item))?;
        done()
    });
    answer.await
}

/// In byte order, which puts a directory before what is in it.
fn permissions_by_path(body: Body) -> Result<Vec<(String, Permissions)>, ApiError> {
    let given: BTreeMap<String, Option<PermissionFields>> = body.json()?;
    Ok(given.into_iter().map(|(path, fields)| (path, fields.unwrap_or_default().into())).collect())
}

fn paths(query: &Query) -> Vec<String> {
    query.all("path").map(Into::into).collect()
}

pub(super) async fn remove_files(target: Target, query: Query) -> Answer {
    each(target, paths(&query), |tree, path| tree.remove_file(&path)).await
}

pub(super) async fn remove_trees(target: Target, query: Query) -> Answer {
    each(target, paths(&query), |tree, path| tree.remove_tree(&path)).await
}

pub(super) async fn make_directories(target: Target, body: Body) -> Answer {
    each(target, permissions_by_path(body)?, |tree, (path, wanted)| tree.make_directory(&path, &wanted)).await
}

pub(super) async fn set_permissions(target: Target, body: Body) -> Answer {
    each(target, permissions_by_path(body)?, |tree, (path, wanted)| tree.set_permissions(&path, &wanted))
        .await
}

pub(super) async fn rename(target: Target, body: Body) -> Answer {
    each(target, body.json()?, |tree, Move { src, dest }| tree.rename(&src, &dest)).await
}

pub(super) async fn replace(target: Target, query: Query, body: Body) -> Answer {
    let replacements: BTreeMap<String, Replacement> = body.json()?;
    // For a session, the Python SDK expects the counts without asking for them.
    let by_default = matches!(target.prefix, Prefix::Session(_));
    let is_verbose = query.get("verbose").map_or(by_default, |value| value.eq_ignore_ascii_case("true"));
    let answer = target.serve(move |tree, _| {
        let mut counts = BTreeMap::new();
        for (path, Replacement { old, new }) in replacements {
            let count = tree.replace(&path, old.as_bytes(), new.unwrap_or_default().as_bytes())?;
            counts.insert(path, json!({ "replacedCount": count }));
        }
        if is_verbose { Ok(json_reply(StatusCode::OK, &counts)) } else { done() }
    });
    answer.await
}
