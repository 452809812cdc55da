//! Describes files: named ones, a directory's, or those that match a pattern.

use std::collections::BTreeMap;
use std::io::{self, Write};

use execd_files::{Entry, Error, Kind};
use hyper::StatusCode;
use serde::Serialize;
use serde::ser::SerializeStruct;

use super::Target;
use crate::http::request::Query;
use crate::http::transfer::ResponseWriter;
use crate::http::{Answer, json_reply, rfc3339};

struct FileInfo(Entry);

impl Serialize for FileInfo {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Entry { path, kind, size, modified, changed, owner, group, mode } = &self.0;
        let kind = match kind {
            Kind::File => "file",
            Kind::Directory => "directory",
            Kind::Symlink => "symlink",
            Kind::Other => "other",
        };
        // On the wire, a mode is its octal digits read as a decimal number.
        let digits = [9, 6, 3, 0].iter().fold(0, |digits, shift| digits * 10 + (mode >> shift & 7));
        let mut fields = serializer.serialize_struct("FileInfo", 8)?;
        fields.serialize_field("path", path)?;
        fields.serialize_field("type", kind)?;
        fields.serialize_field("size", size)?;
        fields.serialize_field("modified_at", &rfc3339(*modified))?;
        fields.serialize_field("created_at", &rfc3339(*changed))?;
        fields.serialize_field("owner", owner)?;
        fields.serialize_field("group", group)?;
        fields.serialize_field("mode", &digits)?;
        fields.end()
    }
}

pub(super) async fn info(target: Target, query: Query) -> Answer {
    let answer = target.serve(move |tree, _| {
        let described = query.all("path").map(|path| Ok((path, FileInfo(tree.info(path)?))));
        Ok(json_reply(StatusCode::OK, &described.collect::<Result<BTreeMap<_, _>, Error>>()?))
    });
    answer.await
}

pub(super) async fn list(target: Target, query: Query) -> Answer {
    let (path, depth) =
        (query.required("path")?.to_owned(), query.parse("depth", "a number from 0")?.unwrap_or(1));
    target.serve(move |tree, writer| send_array(writer, |visit| tree.list(&path, depth, visit))).await
}

pub(super) async fn search(target: Target, query: Query) -> Answer {
    let (path, pattern) =
        (query.required("path")?.to_owned(), query.get("pattern").unwrap_or("**").to_owned());
    target.serve(move |tree, writer| send_array(writer, |visit| tree.search(&path, &pattern, visit))).await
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
        serde_json::to_writer(&mut text, &FileInfo(entry))?;
        writer.write_all(&text)
    })?;
    writer.write_all(if text.is_empty() { b"[]" } else { b"]" }).map_err(Error::Io)?;
    writer.finish()
}
