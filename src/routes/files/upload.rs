//! Receives files. The nth `metadata` part and the nth `file` part form a pair.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};

use bytes::{Buf, Bytes};
use execd_api::ErrorCode;
use execd_api::files::UploadMetadata;
use execd_files::{Draft, Error, FileOps, Permissions};
use futures_util::Stream;
use hyper::HeaderMap;
use hyper::header::CONTENT_TYPE;

use super::edits::wanted_permissions;
use super::target::Target;
use crate::http::request::{Body, IgnoredFields};
use crate::http::transfer::{self, CHUNK_BYTES, Multipart, malformed, receive_chunks};
use crate::http::{Answer, ApiError, done};

const MAX_METADATA_BYTES: usize = 32 << 10;
/// How many parts of one kind may wait for their partners.
const MAX_UNPAIRED: usize = 1024;
/// Content that comes before its metadata waits in the temporary directory, outside any quota.
const MAX_EARLY_BYTES: usize = 1 << 30;

pub async fn upload(
    target: Target,
    headers: HeaderMap,
    ignored: IgnoredFields,
    body: impl Stream<Item = Result<impl Buf + Send + 'static, warp::Error>> + Send + 'static,
) -> Answer {
    let mut chunks = receive_chunks(body, target.app.settings.get().stall_timeout.0).await?;
    let boundary = headers.get(CONTENT_TYPE).and_then(|value| transfer::boundary(value.to_str().ok()?));
    let boundary = boundary
        .ok_or_else(|| malformed("the body must be multipart/form-data, with a boundary"))?
        .to_owned();
    let answer = target.serve(move |ops, writer| {
        let form = Multipart::new(&boundary, || writer.waiter.wait(chunks.recv())?.transpose());
        Upload { ops, form, ignored, metadata: VecDeque::new(), early: VecDeque::new(), early_bytes: 0 }
            .receive()?;
        done()
    });
    answer.await
}

fn bad_metadata(message: impl Into<String>) -> ApiError {
    ApiError::of(ErrorCode::InvalidFileMetadata, message)
}

fn over_limit(what: String) -> ApiError {
    let message = format!("{what}; send each `metadata` part just before its `file` part");
    ApiError::too_large(message)
}

struct Upload<'a, S> {
    ops: &'a FileOps,
    form: Multipart<S>,
    ignored: IgnoredFields,
    /// At most one of these two queues holds anything.
    metadata: VecDeque<(String, Permissions)>,
    early: VecDeque<File>,
    early_bytes: usize,
}

impl<S: FnMut() -> Result<Option<Bytes>, ApiError>> Upload<'_, S> {
    fn receive(mut self) -> Result<(), ApiError> {
        let mut described = 0u64;
        let mut files = 0u64;
        while let Some(name) = self.form.next_part()? {
            match name.as_str() {
                "metadata" => self.receive_metadata().map(|()| described += 1)?,
                "file" => self.receive_file().map(|()| files += 1)?,
                _ => {}
            }
            if self.metadata.len() + self.early.len() > MAX_UNPAIRED {
                return Err(over_limit(format!("more than {MAX_UNPAIRED} parts wait for their partners")));
            }
        }
        match (described, files) {
            (0, _) => Err(bad_metadata("there is no `metadata` part")),
            (_, 0) => Err(ApiError::of(ErrorCode::InvalidFileContent, "there is no `file` part")),
            _ if described == files => Ok(()),
            _ => Err(malformed(format!("there are {described} `metadata` parts and {files} `file` parts"))),
        }
    }

    fn receive_metadata(&mut self) -> Result<(), ApiError> {
        let mut text = Vec::new();
        while let Some(piece) = self.form.content()? {
            text.extend_from_slice(&piece);
            if text.len() > MAX_METADATA_BYTES {
                return Err(bad_metadata(format!("a `metadata` part exceeds {MAX_METADATA_BYTES} bytes")));
            }
        }
        let UploadMetadata { path, permissions } =
            Body::part(text, self.ignored.clone()).json().map_err(|error| bad_metadata(error.message()))?;
        let path =
            path.filter(|path| !path.is_empty()).ok_or_else(|| bad_metadata("the metadata lacks `path`"))?;
        let permissions = wanted_permissions(permissions);
        match self.early.pop_front() {
            Some(content) => copy(content, self.ops.draft(&path, &permissions)?)?,
            None => self.metadata.push_back((path, permissions)),
        }
        Ok(())
    }

    fn receive_file(&mut self) -> Result<(), ApiError> {
        let Some((path, permissions)) = self.metadata.pop_front() else { return self.keep_early_file() };
        let mut draft = self.ops.draft(&path, &permissions)?;
        while let Some(piece) = self.form.content()? {
            draft.write(&piece)?;
        }
        Ok(draft.finish()?)
    }

    fn keep_early_file(&mut self) -> Result<(), ApiError> {
        let failed =
            |error| Error::Io(io::Error::other(format!("cannot keep a file for its metadata: {error}")));
        let mut file = tempfile::tempfile().map_err(failed)?;
        while let Some(piece) = self.form.content()? {
            self.early_bytes += piece.len();
            if self.early_bytes > MAX_EARLY_BYTES {
                return Err(over_limit(format!("over {MAX_EARLY_BYTES} bytes came before their metadata")));
            }
            file.write_all(&piece).map_err(failed)?;
        }
        self.early.push_back(file);
        Ok(())
    }
}

fn copy(mut content: File, mut draft: Draft) -> Result<(), Error> {
    content.rewind()?;
    let mut content = BufReader::with_capacity(CHUNK_BYTES, content);
    while !content.fill_buf()?.is_empty() {
        draft.write(content.buffer())?;
        content.consume(content.buffer().len());
    }
    draft.finish()
}
