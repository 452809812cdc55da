//! Pulls an image into the store.

use std::sync::Arc;

use futures_util::future::join_all;
use reqwest::Method;
use reqwest::header::ACCEPT;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::download::Download;
use super::endpoint::{Endpoint, sources};
use super::progress::{LayerState, Progress, Reporter};
use super::repository::{Document, Repository, Request};
use super::{Credentials, ErrorKind, Registries, RegistryError, Result};
use crate::{Config, Descriptor, Digest, Image, Index, Ingest, Layer, Manifest, NewImage, Reference, Store};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
                              application/vnd.oci.image.manifest.v1+json, \
                              application/vnd.docker.distribution.manifest.list.v2+json, \
                              application/vnd.docker.distribution.manifest.v2+json";
/// The size that the distribution specification asks registries to accept.
const MAX_MANIFEST_BYTES: usize = 4 << 20;
const MAX_CONFIG_BYTES: usize = 16 << 20;
const MAX_INDEX_DEPTH: usize = 4;

/// The manifest for this platform.
struct Resolved {
    manifest: Document,
    /// Of the index that the reference names, if it names one.
    index_digest: Option<Digest>,
}

impl Registries {
    /// Stores the image that `reference` names now, under that name. It downloads only what the store lacks.
    pub async fn pull(
        &self,
        store: &Arc<Store>,
        reference: &Reference,
        credentials: Option<&Credentials>,
        progress: &Progress,
    ) -> Result<Arc<Image>> {
        let mut failure: Option<RegistryError> = None;
        for endpoint in sources(reference.registry(), &self.settings.get())? {
            let error = match self.pull_from(&endpoint, store, reference, credentials, progress).await {
                Ok(image) => return Ok(image),
                Err(error) => error,
            };
            if endpoint.is_mirror {
                tracing::info!(%reference, mirror = endpoint.name, %error, "a mirror did not serve an image");
            }
            let is_final = matches!(error.kind, ErrorKind::Local | ErrorKind::TooLarge);
            failure = Some(match failure {
                Some(earlier) => error.note(format_args!("before that, {earlier}")),
                None => error,
            });
            if is_final {
                break;
            }
        }
        Err(failure.expect("there is at least one source").context(format_args!("cannot pull {reference}")))
    }

    async fn pull_from(
        &self,
        endpoint: &Endpoint,
        store: &Arc<Store>,
        reference: &Reference,
        credentials: Option<&Credentials>,
        progress: &Progress,
    ) -> Result<Arc<Image>> {
        let repository =
            Repository::open(self, endpoint, reference.repository(), "pull", credentials).await?;
        let Resolved { manifest: document, index_digest } = resolve(&repository, reference).await?;
        let manifest = Manifest::parse(&document.bytes)?;
        let reporters =
            progress.begin(manifest.layers.iter().map(|layer| (layer.digest.clone(), layer.size)));
        let uri = reference.to_string();
        let digest = Digest::of(&document.bytes);
        // A digest also finds an image by its tag. It needs a name of its own, since the tag may move.
        if reference.digest().is_none()
            && let Some(image) = store.find(&uri).filter(|image| image.digest() == Some(&digest))
        {
            reporters.iter().for_each(|reporter| reporter.set(LayerState::Present));
            return Ok(image);
        }

        let request = Request::new(Method::GET, repository.url(&format!("blobs/{}", manifest.config.digest)));
        let config = repository.fetch(&request, MAX_CONFIG_BYTES, "the config").await?;
        verify(&config, &manifest.config.digest, "the config")?;
        // This refuses another architecture before any layer is downloaded.
        Config::parse(&config.bytes)?;

        let ingest = Arc::new(store.ingest());
        let layers = self.pull_layers(&repository, &ingest, &manifest.layers, &reporters).await?;
        let image = NewImage {
            uri,
            manifest: document.bytes,
            config: config.bytes,
            layers,
            index_digest,
            is_pulled: true,
        };
        Ok(spawn_blocking(move || ingest.finish(image)).await??)
    }

    /// The first failure stops the others. It returns once all have ended and removed what they had written.
    async fn pull_layers(
        &self,
        repository: &Repository<'_>,
        ingest: &Arc<Ingest>,
        blobs: &[Descriptor],
        reporters: &[Reporter],
    ) -> Result<Vec<Layer>> {
        let failed = CancellationToken::new();
        let mut pulls = Vec::new();
        for (blob, reporter) in blobs.iter().zip(reporters) {
            let failed = &failed;
            pulls.push(async move {
                let pulled = self.pull_layer(repository, ingest, blob, reporter, failed).await;
                pulled.inspect_err(|_| failed.cancel())
            });
        }
        let pulled: Result<Vec<_>> = join_all(pulls).await.into_iter().collect();
        Ok(pulled?.into_iter().flatten().collect())
    }

    /// Gives `None` if another layer has `failed`.
    async fn pull_layer(
        &self,
        repository: &Repository<'_>,
        ingest: &Arc<Ingest>,
        blob: &Descriptor,
        reporter: &Reporter,
        failed: &CancellationToken,
    ) -> Result<Option<Layer>> {
        let Some(_lock) = failed.run_until_cancelled(self.lock_download(&blob.digest)).await else {
            return Ok(None);
        };
        if let Some(layer) = ingest.stored(&blob.digest) {
            reporter.set(LayerState::Present);
            return Ok(Some(layer));
        }
        let Some(_permit) = failed.run_until_cancelled(self.layer_permit()).await else { return Ok(None) };
        reporter.set(LayerState::Transferring);
        let (download, reader) = Download::new(repository, blob, reporter);
        let unpacking = spawn_blocking({
            let ingest = ingest.clone();
            let blob = blob.clone();
            move || ingest.layer(reader, Some(&blob))
        });
        let downloaded = failed.run_until_cancelled(download.run()).await;
        let unpacked = unpacking.await?;
        let Some(downloaded) = downloaded else { return Ok(None) };
        downloaded.map_err(|error| error.context(format_args!("layer {}", blob.digest)))?;
        let layer = unpacked?;
        reporter.set(LayerState::Done);
        Ok(Some(layer))
    }
}

async fn resolve(repository: &Repository<'_>, reference: &Reference) -> Result<Resolved> {
    #[derive(Deserialize)]
    struct Shape {
        manifests: Option<IgnoredAny>,
    }
    let mut wanted = reference.digest().cloned();
    let mut index_digest = None;
    for _ in 0..=MAX_INDEX_DEPTH {
        let version = wanted.as_ref().map_or_else(|| reference.version(), ToString::to_string);
        let request = Request::new(Method::GET, repository.url(&format!("manifests/{version}")))
            .header(ACCEPT, MANIFEST_TYPES)?;
        let document = repository.fetch(&request, MAX_MANIFEST_BYTES, "the manifest").await?;
        if let Some(digest) = &wanted {
            verify(&document, digest, "the manifest")?;
        }
        if !serde_json::from_slice(&document.bytes).is_ok_and(|shape: Shape| shape.manifests.is_some()) {
            return Ok(Resolved { manifest: document, index_digest });
        }
        index_digest.get_or_insert_with(|| Digest::of(&document.bytes));
        wanted = Some(Index::parse(&document.bytes)?.for_this_platform()?.digest.clone());
    }
    Err(RegistryError::new(ErrorKind::Invalid, format!("its indexes nest deeper than {MAX_INDEX_DEPTH}")))
}

fn verify(document: &Document, expected: &Digest, what: &str) -> Result<()> {
    let found = Digest::of(&document.bytes);
    if found == *expected {
        return Ok(());
    }
    Err(RegistryError::new(ErrorKind::Invalid, format!("{what} has the digest {found}, not {expected}")))
}
