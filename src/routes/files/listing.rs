//! Describes files: named ones, a directory's, or those that match a pattern.

use std::collections::BTreeMap;
use std::io::{self, Write};

use execd_api::Time;
use execd_api::files::{self as api, EntryType, Mode};
use execd_files::{Entry, Error, Kind};
use hyper::StatusCode;

use super::target::Target;
use crate::http::request::Query;
use crate::http::transfer::ResponseWriter;
use crate::http::{Answer, json_reply};

fn describe(Entry { path, kind, size, modified, changed, owner, group, mode }: Entry) -> api::Entry {
    api::Entry {
        path,
        r#type: match kind {
            Kind::File => EntryType::File,
            Kind::Directory => EntryType::Directory,
            Kind::Symlink => EntryType::Symlink,
            Kind::Other => EntryType::Other,
        },
        size,
        modified_at: Time(modified),
        created_at: Time(changed),
        owner,
        group,
        mode: Mode { bits: mode },
    }
}

pub async fn info(target: Target, query: Query) -> Answer {
    let answer = target.serve(move |ops, _| {
        let described = query.all("path").map(|path| Ok((path, describe(ops.info(path)?))));
        Ok(json_reply(StatusCode::OK, &described.collect::<Result<BTreeMap<_, _>, Error>>()?))
    });
    answer.await
}

pub async fn list(target: Target, query: Query) -> Answer {
    let path = query.required("path")?.to_owned();
    let depth = query.parse("depth", "a number from 0")?.unwrap_or(1);
    target.serve(move |ops, writer| send_array(writer, |visit| ops.list(&path, depth, visit))).await
}

pub async fn search(target: Target, query: Query) -> Answer {
    let path = query.required("path")?.to_owned();
    let pattern = query.get("pattern").unwrap_or("**").to_owned();
    target.serve(move |ops, writer| send_array(writer, |visit| ops.search(&path, &pattern, visit))).await
}

/// Sends each entry as `walk` finds it.
fn send_array(
    writer: &mut ResponseWriter,
    walk: impl FnOnce(&mut dyn FnMut(Entry) -> io::Result<()>) -> Result<(), Error>,
) -> Answer {
    writer.content_type("application/json");
    let mut text = Vec::new();
    walk(&mut |entry| {
        let separator = if text.is_empty() { b'[' } else { b',' };
        text.clear();
        text.push(separator);
        serde_json::to_writer(&mut text, &describe(entry))?;
        writer.write_all(&text)
    })?;
    writer.write_all(if text.is_empty() { b"[]" } else { b"]" }).map_err(Error::Io)?;
    writer.finish()
}
