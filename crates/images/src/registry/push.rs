//! Pushes an image or a snapshot to a registry.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::stream;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, StatusCode, Url};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::endpoint::{Endpoint, origin};
use super::progress::{LayerState, Progress, Reporter};
use super::repository::{Repository, Request};
use super::retry::retrying;
use super::{Credentials, ErrorKind, Registries, RegistryError, Result};
use crate::{Blob, Digest, Image, Reference, Store};

const CHUNK_BYTES: u64 = 256 << 10;
/// How many times `stall_timeout` a registry may take to store a layer, once it has all of it.
const COMMIT_TIMEOUT_FACTOR: u32 = 10;

struct Push<'a> {
    registries: &'a Registries,
    store: &'a Store,
    endpoint: &'a Endpoint,
    credentials: Option<&'a Credentials>,
    repository: Repository<'a>,
}

impl Registries {
    /// Sends what the registry lacks of `image`, and names it `target`. Returns the manifest's digest.
    pub async fn push(
        &self,
        store: &Arc<Store>,
        image: Arc<Image>,
        target: &Reference,
        credentials: Option<&Credentials>,
        progress: &Progress,
    ) -> Result<Digest> {
        let pushing = async {
            let endpoint = &origin(target.registry(), &self.settings.get())?;
            let repository =
                Repository::open(self, endpoint, target.repository(), "pull,push", credentials).await?;
            let push = Push { registries: self, store, endpoint, credentials, repository };
            push.run(store.clone(), image, target, progress).await
        };
        pushing.await.map_err(|error| error.context(format_args!("cannot push {target}")))
    }
}

impl Push<'_> {
    async fn run(
        &self,
        store: Arc<Store>,
        image: Arc<Image>,
        target: &Reference,
        progress: &Progress,
    ) -> Result<Digest> {
        let export = store.export(image).await?;
        let digest = Digest::of(&export.manifest);
        if target.digest().is_some_and(|named| *named != digest) {
            return Err(RegistryError::new(
                ErrorKind::Invalid,
                format!("the source has the digest {digest}"),
            ));
        }

        // The config goes first, so that a refusal comes before any large upload.
        let config_digest = Digest::of(&export.config);
        if !self.has(&config_digest).await? {
            let config = Bytes::from(export.config);
            let body = || Ok(Body::from(config.clone()));
            retrying(|| async {
                let request = self.begin_upload(&config_digest, config.len() as u64, &body).await?;
                self.repository.send(&request).await
            })
            .await?;
        }

        let mut blobs: Vec<&Blob> = Vec::new();
        for blob in &export.layers {
            if blobs.iter().all(|listed| listed.digest() != blob.digest()) {
                blobs.push(blob);
            }
        }
        let reporters = progress.begin(blobs.iter().map(|blob| (blob.digest().clone(), blob.size())));
        let mut uploads = Vec::new();
        for (blob, reporter) in blobs.into_iter().zip(&reporters) {
            uploads.push(self.layer(blob, reporter));
        }
        try_join_all(uploads).await?;

        let manifest = Bytes::from(export.manifest);
        let body = || Ok(Body::from(manifest.clone()));
        let url = self.repository.url(&format!("manifests/{}", target.version()));
        let request = Request { body: Some(&body), ..Request::new(Method::PUT, url) }
            .header(CONTENT_TYPE, &export.media_type)?;
        retrying(|| self.repository.send(&request)).await?;
        Ok(digest)
    }

    async fn layer(&self, blob: &Blob, reporter: &Reporter) -> Result<()> {
        let _permit = self.registries.layer_permit().await;
        if self.has(blob.digest()).await? || self.mount(blob.digest()).await.unwrap_or(false) {
            reporter.set(LayerState::Present);
            return Ok(());
        }
        let uploaded = retrying(|| self.upload(blob, reporter)).await;
        uploaded.map_err(|error| error.context(format_args!("layer {}", blob.digest())))?;
        reporter.set(LayerState::Done);
        Ok(())
    }

    async fn has(&self, digest: &Digest) -> Result<bool> {
        let request = Request::new(Method::HEAD, self.repository.url(&format!("blobs/{digest}")));
        match retrying(|| self.repository.send(&request)).await {
            Ok(_) => Ok(true),
            // Some registries deny all reads of a repository that does not exist yet.
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Denied) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Asks the registry to take a layer from another of its repositories, if a stored name suggests one.
    async fn mount(&self, digest: &Digest) -> Result<bool> {
        let names = self.store.names_with_layer(digest);
        let source = names.iter().filter_map(|name| name.parse::<Reference>().ok()).find(|source| {
            source.registry() == self.endpoint.name && source.repository() != self.repository.name
        });
        let Some(source) = source else { return Ok(false) };
        // It logs in apart, since a token service may refuse all scopes if it refuses one.
        let mut repository = Repository::open(
            self.registries,
            self.endpoint,
            &self.repository.name,
            "pull,push",
            self.credentials,
        )
        .await?;
        repository.login.add_source(source.repository());
        let mut url = repository.url("blobs/uploads/");
        url.query_pairs_mut()
            .append_pair("mount", &digest.to_string())
            .append_pair("from", source.repository());
        Ok(repository.send(&empty_post(url)?).await?.status() == StatusCode::CREATED)
    }

    /// Opens an upload, and returns the request that sends the whole blob and completes it.
    async fn begin_upload<'b>(
        &self,
        digest: &Digest,
        size: u64,
        body: &'b (dyn Fn() -> Result<Body> + Sync),
    ) -> Result<Request<'b>> {
        let opened = self.repository.send(&empty_post(self.repository.url("blobs/uploads/"))?).await?;
        let mut url = self.repository.location(&opened)?;
        url.query_pairs_mut().append_pair("digest", &digest.to_string());
        Request { body: Some(body), ..Request::new(Method::PUT, url) }
            .header(CONTENT_TYPE, "application/octet-stream")?
            .header(CONTENT_LENGTH, size)
    }

    async fn upload(&self, blob: &Blob, reporter: &Reporter) -> Result<()> {
        let body = || {
            reporter.set(LayerState::Transferring);
            let file = blob.open().map_err(|error| RegistryError::new(ErrorKind::Local, error))?;
            Ok(stream_file(file, blob.size(), reporter.clone()))
        };
        let request =
            Request { is_upload: true, ..self.begin_upload(blob.digest(), blob.size(), &body).await? };
        let mut sending = pin!(self.repository.send(&request));
        loop {
            let sent = reporter.done_bytes();
            let factor = if sent == blob.size() { COMMIT_TIMEOUT_FACTOR } else { 1 };
            match timeout(self.repository.settings.stall_timeout.0 * factor, &mut sending).await {
                Ok(response) => return response.map(drop),
                Err(_) if reporter.done_bytes() != sent => {}
                Err(_) => return Err(RegistryError::stalled(&self.repository.registry)),
            }
        }
    }
}

/// Some front ends refuse a POST that states no length.
fn empty_post(url: Url) -> Result<Request<'static>> {
    Request::new(Method::POST, url).header(CONTENT_LENGTH, 0)
}

fn stream_file(file: File, size: u64, reporter: Reporter) -> Body {
    let file = Arc::new(file);
    Body::wrap_stream(stream::try_unfold(0, move |offset: u64| {
        let file = file.clone();
        let reporter = reporter.clone();
        async move {
            let length = usize::try_from((size - offset).min(CHUNK_BYTES)).expect("a chunk fits in memory");
            if length == 0 {
                return Ok::<_, io::Error>(None);
            }
            let read = move || {
                let mut chunk = vec![0; length];
                file.read_exact_at(&mut chunk, offset).map(|()| chunk)
            };
            let chunk = spawn_blocking(read).await??;
            reporter.advance(length);
            Ok(Some((Bytes::from(chunk), offset + length as u64)))
        }
    }))
}
