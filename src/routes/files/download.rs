//! Sends a file: whole, one range of its bytes, or some of its lines.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::num::NonZeroU64;
use std::ops::Range;
use std::time::UNIX_EPOCH;

use execd_api::ErrorCode;
use execd_files::{Entry, Error, FileOps, copy_lines};
use execd_sys::IoContext;
use hyper::header::{
    ACCEPT_RANGES, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_RANGE, LAST_MODIFIED, RANGE,
};
use hyper::{HeaderMap, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use warp::Reply;
use warp::reply::with_header;

use super::target::Target;
use crate::http::request::Query;
use crate::http::transfer::{CHUNK_BYTES, ResponseWriter, first_range, is_in_bytes};
use crate::http::{Answer, ApiError};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub async fn download(target: Target, query: Query, headers: HeaderMap) -> Answer {
    let path = query.required("path")?.to_owned();
    let number = |key| query.parse::<NonZeroU64>(key, "a number from 1").map(|number| number.map(u64::from));
    let offset = number("offset")?;
    let limit = number("limit")?;
    let by_lines = offset.is_some() || limit.is_some();
    if by_lines && headers.contains_key(RANGE) {
        return Err(ApiError::invalid("`offset` and `limit` cannot be combined with a Range header"));
    }
    let send = move |ops: &FileOps, writer: &mut ResponseWriter| {
        let (file, entry) = ops.read(&path)?;
        let sent = if by_lines {
            writer.content_type("text/plain; charset=utf-8");
            copy_lines(file, offset.unwrap_or(1) - 1, limit.unwrap_or(u64::MAX), writer)
        } else {
            let modified = httpdate::fmt_http_date(entry.modified);
            let tag = entity_tag(&entry);
            // The rest of a download that is being resumed is of no use if the file has changed.
            let is_same = headers.get(IF_RANGE).is_none_or(|known| *known == tag || *known == modified);
            let range = headers.get(RANGE).filter(|range| is_same && is_in_bytes(range.as_bytes()));
            let range = match range.map(|range| first_range(range.to_str().ok()?, entry.size)) {
                Some(None) => return Ok(unsatisfiable(entry.size)),
                range => range.flatten(),
            };
            writer.header(LAST_MODIFIED, modified);
            writer.header(ETAG, tag);
            send_bytes(file, &entry, range, writer)
        };
        sent.context(format_args!("send {:?}", entry.path)).map_err(Error::Io)?;
        writer.finish()
    };
    target.serve(send).await
}

/// Unlike the date, it tells apart two versions of one second, and one whose mtime was put back.
fn entity_tag(entry: &Entry) -> String {
    let changed = entry.changed.duration_since(UNIX_EPOCH).unwrap_or_default();
    format!("\"{:x}-{:x}\"", changed.as_nanos(), entry.size)
}

fn send_bytes(
    mut file: File,
    entry: &Entry,
    range: Option<Range<u64>>,
    writer: &mut ResponseWriter,
) -> io::Result<()> {
    writer.content_type("application/octet-stream");
    writer.header(ACCEPT_RANGES, "bytes");
    writer.header(CONTENT_DISPOSITION, disposition(entry.path.rsplit('/').next().unwrap_or_default()));
    let length = match range {
        Some(Range { start, end }) => {
            writer.status = StatusCode::PARTIAL_CONTENT;
            writer.header(CONTENT_RANGE, format!("bytes {start}-{}/{}", end - 1, entry.size));
            file.seek(SeekFrom::Start(start))?;
            end - start
        }
        // The files of /proc and /sys misstate their size. A short reply gets its length anyway.
        None if entry.size < CHUNK_BYTES as u64 => return writer.copy(&file, u64::MAX).map(drop),
        None => entry.size,
    };
    writer.header(CONTENT_LENGTH, length);
    if writer.copy(&file, length)? < length { Err(io::Error::other("it has just shrunk")) } else { Ok(()) }
}

fn unsatisfiable(size: u64) -> warp::reply::Response {
    let message = format!("the Range header is malformed, or lies past the file's {size} bytes");
    let error = ApiError::of(ErrorCode::InvalidRange, message);
    with_header(error, CONTENT_RANGE, format!("bytes */{size}")).into_response()
}

fn disposition(name: &str) -> String {
    if name.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        format!("attachment; filename=\"{}\"", name.replace('\\', r"\\").replace('"', "\\\""))
    } else {
        let encoded = utf8_percent_encode(name, ESCAPED);
        format!("attachment; filename=\"{encoded}\"; filename*=UTF-8''{encoded}")
    }
}
