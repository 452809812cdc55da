//! The requests that change files without sending any. A batch stops at its first failure.

use execd_api::files::{self as api, Move, Replacement, ReplacementCount, ReplacementCounts};
use execd_files::{Error, FileOps, Permissions};
use hyper::StatusCode;

use super::target::{Prefix, Target};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, done, json_reply};

/// A mode of 0 changes nothing.
pub fn wanted_permissions(api::Permissions { owner, group, mode }: api::Permissions) -> Permissions {
    Permissions { owner, group, mode: mode.map(|mode| mode.bits).filter(|bits| *bits != 0) }
}

async fn each<T: Send + 'static>(
    target: Target,
    items: Vec<T>,
    work: impl Fn(&FileOps, T) -> Result<(), Error> + Send + 'static,
) -> Answer {
    let answer = target.serve(move |ops, _| {
        items.into_iter().try_for_each(|item| work(ops, item))?;
        done()
    });
    answer.await
}

/// In byte order, which puts a directory before what is in it.
fn permissions_by_path(body: Body) -> Result<Vec<(String, Permissions)>, ApiError> {
    let given: api::PermissionsByPath = body.json()?;
    Ok(given
        .into_iter()
        .map(|(path, fields)| (path, wanted_permissions(fields.unwrap_or_default())))
        .collect())
}

fn paths(query: &Query) -> Vec<String> {
    query.all("path").map(Into::into).collect()
}

pub async fn remove_files(target: Target, query: Query) -> Answer {
    each(target, paths(&query), |ops, path| ops.remove_file(&path)).await
}

pub async fn remove_trees(target: Target, query: Query) -> Answer {
    each(target, paths(&query), |ops, path| ops.remove_tree(&path)).await
}

pub async fn make_directories(target: Target, body: Body) -> Answer {
    each(target, permissions_by_path(body)?, |ops, (path, wanted)| ops.make_directory(&path, &wanted)).await
}

pub async fn set_permissions(target: Target, body: Body) -> Answer {
    each(target, permissions_by_path(body)?, |ops, (path, wanted)| ops.set_permissions(&path, &wanted)).await
}

pub async fn rename(target: Target, body: Body) -> Answer {
    each(target, body.json()?, |ops, Move { src, dest }| ops.rename(&src, &dest)).await
}

pub async fn replace(target: Target, query: Query, body: Body) -> Answer {
    let replacements: api::Replacements = body.json()?;
    // For a session, the Python SDK expects the counts without asking for them.
    let by_default = matches!(target.prefix, Prefix::Session(_));
    let is_verbose = query.get("verbose").map_or(by_default, |value| value.eq_ignore_ascii_case("true"));
    let answer = target.serve(move |ops, _| {
        let mut counts = ReplacementCounts::new();
        for (path, Replacement { old, new }) in replacements {
            let replaced_count = ops.replace(&path, old.as_bytes(), new.unwrap_or_default().as_bytes())?;
            counts.insert(path, ReplacementCount { replaced_count });
        }
        if is_verbose { Ok(json_reply(StatusCode::OK, &counts)) } else { done() }
    });
    answer.await
}
