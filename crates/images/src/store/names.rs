//! The names of images, and the eviction of those that were pulled.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use execd_sys::{IoContext, failpoint};
use serde::{Deserialize, Serialize};

use super::Store;
use super::files::{NAMES, write_durably};
use super::image::Image;
use crate::digest::Digest;
use crate::error::ImageError;

/// The content of a file in `names/`. Its mtime is when the name was last used.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NameRecord {
    pub uri: String,
    /// The image's id.
    pub image: String,
    pub index_digest: Option<Digest>,
    pub is_pulled: bool,
}

pub(super) struct Name {
    pub record: NameRecord,
    pub image: Arc<Image>,
    pub last_used_at: SystemTime,
    /// Whether its file has an older time.
    pub is_use_unsaved: bool,
}

pub struct Listed {
    pub uri: String,
    /// That of the manifest.
    pub digest: Digest,
    pub size_bytes: u64,
    pub last_used_at: SystemTime,
}

impl Name {
    fn listed(&self) -> Listed {
        Listed {
            uri: self.record.uri.clone(),
            digest: self.image.digest.clone().expect("only an image with a manifest gets a name"),
            size_bytes: self.image.size_bytes(),
            last_used_at: self.last_used_at,
        }
    }

    fn has_digest(&self, digest: &str) -> bool {
        self.record.index_digest.iter().chain(self.image.digest()).any(|own| own.as_str() == digest)
    }
}

/// A reference without its digest, as the repository and the tag.
pub(crate) fn split_tag(uri: &str) -> (&str, Option<&str>) {
    let uri = uri.split_once('@').map_or(uri, |(name, _)| name);
    match uri.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
        _ => (uri, None),
    }
}

impl Store {
    /// The image of that name, which then counts as used. A reference with a digest also finds an image that
    /// has another name in the same repository. This does not block.
    pub fn find(&self, uri: &str) -> Option<Arc<Image>> {
        let mut catalog = self.catalog.lock();
        let name = if catalog.names.contains_key(uri) {
            catalog.names.get_mut(uri)
        } else {
            let digest = uri.split_once('@')?.1;
            let is_meant = |name: &&mut Name| {
                name.has_digest(digest) && split_tag(&name.record.uri).0 == split_tag(uri).0
            };
            catalog.names.values_mut().find(is_meant)
        }?;
        name.last_used_at = SystemTime::now();
        name.is_use_unsaved = true;
        let image = name.image.clone();
        catalog.has_unsaved_uses = true;
        Some(image)
    }

    /// In the order of their names. This does not block.
    pub fn list(&self) -> Vec<Listed> {
        self.catalog.lock().names.values().map(Name::listed).collect()
    }

    /// The names of the images that have a blob with this digest. This does not block.
    pub fn names_with_layer(&self, digest: &Digest) -> Vec<String> {
        let has_it = |name: &&Name| name.image.layers.iter().any(|(blob, _)| blob.digest() == digest);
        self.catalog.lock().names.values().filter(has_it).map(|name| name.record.uri.clone()).collect()
    }

    /// Drops a name. The image goes once nothing uses it.
    pub fn remove(&self, uri: &str) -> Result<(), ImageError> {
        let _writing = self.writing.lock();
        // A name whose image could not be read at the start has only its file.
        if !self.name_path(uri).try_exists()? && !self.catalog.lock().names.contains_key(uri) {
            return Err(ImageError::NotFound(format!("there is no image {uri}")));
        }
        Ok(self.unname(uri)?)
    }

    fn name_path(&self, uri: &str) -> PathBuf {
        self.files.root.join(NAMES).join(Digest::of(uri.as_bytes()).hex())
    }

    pub(crate) fn name(&self, record: NameRecord, image: &Arc<Image>) -> io::Result<Listed> {
        let _writing = self.writing.lock();
        let path = self.name_path(&record.uri);
        if let Err(error) = write_durably(&path, &record) {
            // The file may be in place all the same, and its image is about to go.
            let old = self.catalog.lock().names.get(&record.uri).map(|name| name.record.clone());
            let _ = old.map_or_else(|| fs::remove_file(&path), |old| write_durably(&path, &old));
            return Err(error);
        }
        let name =
            Name { record, image: image.clone(), last_used_at: SystemTime::now(), is_use_unsaved: false };
        let listed = name.listed();
        let _replaced = self.catalog.lock().names.insert(listed.uri.clone(), name);
        Ok(listed)
    }

    /// The caller holds `writing`.
    fn unname(&self, uri: &str) -> io::Result<()> {
        // The name must be gone from the disk before any of the image's files are.
        let removed = match fs::remove_file(self.name_path(uri)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        };
        removed.and_then(|()| self.files.flush(NAMES)).context(format_args!("remove the image {uri}"))?;
        failpoint::hit("image-unnamed");
        let _removed = self.catalog.lock().names.remove(uri);
        Ok(())
    }

    pub(super) fn is_over_total(&self) -> bool {
        self.files.bytes.load(Relaxed) > self.settings.get().images_max_bytes.ceiling()
    }

    /// Drops pulled images that are not in use, the least recently used first, until the store fits its total.
    pub(crate) fn evict(&self) {
        let _writing = self.writing.lock();
        while self.is_over_total()
            && let Some(uris) = self.least_recently_used()
        {
            for uri in uris {
                if let Err(error) = self.unname(&uri) {
                    tracing::warn!(%error, "the image store stays above images_max_bytes");
                    return;
                }
                tracing::info!(uri, "evicted an image");
            }
            self.evictions.fetch_add(1, Relaxed);
        }
    }

    /// All the names of the next image to evict.
    fn least_recently_used(&self) -> Option<Vec<String>> {
        let catalog = self.catalog.lock();
        let mut names: Vec<&Name> = catalog.names.values().collect();
        names.sort_by(|a, b| a.image.id().cmp(b.image.id()));
        let is_unused = |names: &&[&Name]| {
            Arc::strong_count(&names[0].image) == names.len()
                && names.iter().all(|name| name.record.is_pulled)
        };
        let images = names.chunk_by(|a, b| Arc::ptr_eq(&a.image, &b.image)).filter(is_unused);
        let oldest = images.min_by_key(|names| names.iter().map(|name| name.last_used_at).max())?;
        Some(oldest.iter().map(|name| name.record.uri.clone()).collect())
    }

    /// Writes down when each name was last used. Losing that only changes the order of eviction.
    pub(super) fn save_uses(&self) {
        let mut catalog = self.catalog.lock();
        catalog.has_unsaved_uses = false;
        let take = |name: &mut Name| {
            std::mem::take(&mut name.is_use_unsaved).then(|| (name.record.uri.clone(), name.last_used_at))
        };
        let uses: Vec<_> = catalog.names.values_mut().filter_map(take).collect();
        drop(catalog);
        for (uri, time) in uses {
            let _ = File::open(self.name_path(&uri)).and_then(|file| file.set_modified(time));
        }
    }
}
