//! Loads an OCI archive, or one from `docker save`, in one pass.
//!
//! Such an archive usually has its index last. So each member is taken for what it looks like: JSON is kept
//! in memory, and anything else is stored as a layer, which goes again unless an image lists it.

use std::collections::HashMap;
use std::io::{self, BufReader, Cursor, Read};
use std::sync::Arc;

use serde::Deserialize;

use crate::compression::{decompress, read_head};
use crate::digest::Digest;
use crate::error::{ImageError, invalid};
use crate::oci::{self, Descriptor, Index, MAX_DOCUMENT_BYTES, Manifest, Platform};
use crate::store::snapshot::Exported;
use crate::store::{Ingest, Layer, Listed, NameRecord, Store};
use crate::tar_reader::{Entry, TarReader};

/// The annotation with an image's whole name.
pub(crate) const IMAGE_NAME: &str = "io.containerd.image.name";
/// The annotation in which some tools put the whole name, and others only the tag.
pub(crate) const REF_NAME: &str = "org.opencontainers.image.ref.name";
/// The annotation of an attestation or a signature, which Docker lists beside the image that it is about.
const SUBJECT: &str = "io.containerd.manifest.subject";

const MAX_MEMBERS: usize = 16384;
/// The most memory for an archive's JSON documents and the names of its members.
const MAX_HELD_BYTES: u64 = 64 << 20;
/// An image counts once for each of its names.
const MAX_IMAGES: usize = 1024;
/// The most links to follow, and indexes within indexes.
const MAX_HOPS: usize = 8;

enum Member {
    Document(Vec<u8>),
    Layer(Layer),
    /// The path of another member.
    Link(String),
    /// Why it is not a layer. That matters only if an image lists it.
    Unusable(String),
}

/// An image in the archive.
struct Found {
    names: Vec<String>,
    manifest: Vec<u8>,
    config: Vec<u8>,
    layers: Vec<Layer>,
    index_digest: Option<Digest>,
}

impl Store {
    /// Stores every image of an archive under the names that the archive gives it, and under `uri`.
    /// A snapshot is also listed as one, and needs no name: its id stands in for that in the result.
    /// `normalize` makes a name into the form in which it is looked up.
    pub fn load(
        self: &Arc<Self>,
        source: impl Read,
        uri: Option<&str>,
        normalize: &dyn Fn(&str) -> Result<String, ImageError>,
    ) -> Result<Vec<Listed>, ImageError> {
        let uri = uri.map(normalize).transpose()?;
        let ingest = self.ingest();
        let mut source = Watched { source, failure: None };
        let archive =
            Archive::read(&mut source, &ingest).map_err(|error| match (source.failure.take(), error) {
                (Some(failure), _) => ImageError::Source(failure),
                (None, ImageError::Source(error)) => {
                    ImageError::Invalid(format!("the archive is truncated or damaged: {error}"))
                }
                (None, other) => other,
            })?;
        let found = archive.images()?;
        if uri.is_some() && found.iter().any(|image| image.manifest != found[0].manifest) {
            invalid!("the archive holds several images, so `uri` cannot name it");
        }

        let mut named = Vec::new();
        let mut snapshots = Vec::new();
        for Found { names, manifest, config, layers, index_digest } in found {
            let own = names.iter().map(|name| normalize(name));
            let uris: Vec<String> = match &uri {
                Some(uri) => [uri.clone()].into_iter().chain(own.flatten()).collect(),
                None => own.collect::<Result<_, _>>()?,
            };
            let snapshot = Exported::find(&config)?;
            if uris.is_empty() && snapshot.is_none() {
                invalid!("the archive does not name its image; give it a name with `uri`");
            }
            // What may not be loaded under its own name may not come as part of a snapshot either.
            if let Some(base) = snapshot.as_ref().and_then(|snapshot| snapshot.description.image.as_ref())
                && uris.is_empty()
            {
                normalize(base)?;
            }
            let image = ingest.assemble(manifest, config, layers)?;
            snapshots.extend(snapshot.map(|_| (image.clone(), uris.is_empty())));
            for uri in uris {
                let index_digest = index_digest.clone();
                named.push((
                    NameRecord { uri, image: image.id().into(), index_digest, is_pulled: false },
                    image.clone(),
                ));
            }
        }
        let mut listed: Vec<Listed> = Vec::new();
        for (record, image) in named {
            if !listed.iter().any(|earlier| earlier.uri == record.uri) {
                listed.push(self.name(record, &image)?);
            }
        }
        for (image, is_unnamed) in snapshots {
            let uri = self.keep_snapshot(&image)?.to_string();
            if let Some(digest) = image.digest().filter(|_| is_unnamed).cloned() {
                let last_used_at = std::time::SystemTime::now();
                listed.push(Listed { uri, digest, size_bytes: image.size_bytes(), last_used_at });
            }
        }
        drop(archive);
        self.evict();
        Ok(listed)
    }
}

/// Keeps its source's error, which a decompressor would pass off as its own.
struct Watched<R> {
    source: R,
    failure: Option<io::Error>,
}

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.source.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(self.failure.get_or_insert(error).kind().into()),
                read => return read,
            }
        }
    }
}

/// A member's path without `.` and `..`. It is only ever a key.
fn key(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part == ".." {
            parts.pop();
        } else {
            parts.push(part);
        }
    }
    parts.join("/")
}

/// The digest that a member's path promises.
fn digest_in(path: &str) -> Option<Digest> {
    let hex = path.strip_prefix("blobs/sha256/").or_else(|| path.strip_suffix(".json"))?;
    format!("sha256:{hex}").parse().ok()
}

/// The index is the one file that people edit, and no digest covers it.
fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)
}

fn too_large(what: String) -> ImageError {
    ImageError::TooLarge(format!("the archive has more than {what}"))
}

#[derive(Default)]
struct Archive {
    members: HashMap<String, Member>,
    held_bytes: u64,
}

impl Archive {
    fn read(source: impl Read, ingest: &Ingest) -> Result<Self, ImageError> {
        let about_archive = |error: ImageError| error.within("the archive");
        let plain = decompress(source).map_err(about_archive)?.1;
        let mut tar = TarReader::new(BufReader::with_capacity(120 << 10, plain));
        let mut archive = Self::default();
        let mut count = 0;
        let mut bytes = 0_u64;
        while let Some(entry) = tar.next_entry().map_err(about_archive)? {
            count += 1;
            if count > MAX_MEMBERS {
                return Err(too_large(format!("{MAX_MEMBERS} members")));
            }
            bytes = bytes.saturating_add(entry.size);
            ingest.allowance.check_bytes(bytes)?;
            archive.hold((entry.path.len() + entry.link.len()) as u64)?;
            let path = key(&String::from_utf8_lossy(&entry.path));
            let link = String::from_utf8_lossy(&entry.link);
            let member = match entry.kind {
                tar::EntryType::Symlink => Member::Link(key(&format!("{path}/../{link}"))),
                tar::EntryType::Link => Member::Link(key(&link)),
                tar::EntryType::Regular => archive.read_member(&path, &entry, &mut tar, ingest)?,
                _ => continue,
            };
            archive.members.insert(path, member);
        }
        // The client is still sending the padding, and a compressed archive has its checksum there.
        io::copy(&mut tar.into_inner().take(1 << 20), &mut io::sink()).map_err(ImageError::Source)?;
        Ok(archive)
    }

    fn hold(&mut self, bytes: u64) -> Result<(), ImageError> {
        self.held_bytes += bytes;
        if self.held_bytes > MAX_HELD_BYTES {
            return Err(too_large(format!("{} MiB of names and JSON", MAX_HELD_BYTES >> 20)));
        }
        Ok(())
    }

    fn read_member(
        &mut self,
        path: &str,
        entry: &Entry,
        content: &mut impl Read,
        ingest: &Ingest,
    ) -> Result<Member, ImageError> {
        let mut head = read_head(content, 512).map_err(ImageError::Source)?;
        let digest = digest_in(path);
        let is_tar = head.get(257..262) == Some(b"ustar");
        if !is_tar && matches!(without_bom(&head).trim_ascii_start(), [b'{' | b'[', ..]) {
            if entry.size > MAX_DOCUMENT_BYTES {
                return Ok(Member::Unusable(format!("{path} is larger than {MAX_DOCUMENT_BYTES} bytes")));
            }
            self.hold(entry.size)?;
            content.read_to_end(&mut head).map_err(ImageError::Source)?;
            return Ok(match digest.map_or(Ok(()), |digest| digest.check(&Digest::of(&head))) {
                Ok(()) => Member::Document(head),
                Err(error) => Member::Unusable(error.within(path).to_string()),
            });
        }
        let content = Cursor::new(head).chain(content);
        let stored = match digest {
            Some(digest) => match ingest.stored(&digest) {
                Some(layer) => Digest::of_stream(content)
                    .map_err(ImageError::Source)
                    .and_then(|found| digest.check(&found).map_err(|error| error.within(path)))
                    .map(|()| layer),
                None => ingest.layer(content, Some(&Descriptor::new("", digest, entry.size))),
            },
            None => ingest.layer(content, None).map_err(|error| error.within(format_args!("layer {path}"))),
        };
        match stored {
            Err(ImageError::Invalid(cause)) => {
                self.hold(cause.len() as u64)?;
                Ok(Member::Unusable(cause))
            }
            stored => stored.map(Member::Layer),
        }
    }

    fn member(&self, path: &str) -> Result<&Member, ImageError> {
        let mut member = self.members.get(&key(path));
        for _ in 0..MAX_HOPS {
            match member {
                Some(Member::Link(target)) => member = self.members.get(target),
                Some(Member::Unusable(cause)) => invalid!("{cause}"),
                Some(member) => return Ok(member),
                None => break,
            }
        }
        invalid!("the archive lacks {path}")
    }

    fn document(&self, path: &str) -> Result<&[u8], ImageError> {
        let Member::Document(bytes) = self.member(path)? else {
            invalid!("{path} in the archive is not JSON")
        };
        Ok(bytes)
    }

    fn layer(&self, path: &str) -> Result<Layer, ImageError> {
        let Member::Layer(layer) = self.member(path)? else {
            invalid!("{path} in the archive is not a layer")
        };
        Ok(layer.clone())
    }

    /// At least one.
    fn images(&self) -> Result<Vec<Found>, ImageError> {
        let images = if self.members.contains_key("index.json") {
            self.oci_images()?
        } else if self.members.contains_key("manifest.json") {
            self.docker_images()?
        } else {
            invalid!("the archive is no image: it has neither index.json nor manifest.json");
        };
        if images.is_empty() {
            invalid!("the archive holds no image");
        }
        Ok(images)
    }

    /// Refuses a list of images whose copies of their documents would take too much memory.
    fn collect(images: impl Iterator<Item = Result<Found, ImageError>>) -> Result<Vec<Found>, ImageError> {
        let mut found = Vec::new();
        let mut bytes = 0;
        let mut count = 0;
        for image in images {
            let image = image?;
            bytes += (image.manifest.len() + image.config.len()) as u64;
            count += image.names.len().max(1);
            found.push(image);
            if count > MAX_IMAGES || bytes > MAX_HELD_BYTES {
                return Err(too_large(format!(
                    "{MAX_IMAGES} images, or {} MiB of JSON",
                    MAX_HELD_BYTES >> 20
                )));
            }
        }
        Ok(found)
    }

    fn oci_images(&self) -> Result<Vec<Found>, ImageError> {
        let index = Index::parse(without_bom(self.document("index.json")?))?;
        if !index.manifests.is_empty() {
            index.for_this_platform()?;
        }
        let fits = |entry: &&Descriptor| {
            entry.platform.as_ref().is_none_or(Platform::is_this_one)
                && !entry.annotations.contains_key(SUBJECT)
        };
        Self::collect(index.manifests.iter().filter(fits).map(|entry| self.oci_image(entry)))
    }

    fn oci_image(&self, entry: &Descriptor) -> Result<Found, ImageError> {
        let path = |descriptor: &Descriptor| format!("blobs/sha256/{}", descriptor.digest.hex());
        let mut chosen = entry.clone();
        for _ in 0..MAX_HOPS {
            if chosen.is_index() {
                chosen = Index::parse(self.document(&path(&chosen))?)?.for_this_platform()?.clone();
            }
        }
        let bytes = self.document(&path(&chosen))?;
        let manifest = Manifest::parse(bytes)?;
        let whole_ref_name = entry.annotations.get(REF_NAME).filter(|name| name.contains(['/', ':']));
        Ok(Found {
            names: entry.annotations.get(IMAGE_NAME).or(whole_ref_name).cloned().into_iter().collect(),
            manifest: bytes.into(),
            config: self.document(&path(&manifest.config))?.into(),
            layers: manifest.layers.iter().map(|layer| self.layer(&path(layer))).collect::<Result<_, _>>()?,
            index_digest: entry.is_index().then(|| entry.digest.clone()),
        })
    }

    fn docker_images(&self) -> Result<Vec<Found>, ImageError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Listing {
            config: String,
            #[serde(default, deserialize_with = "oci::or_default")]
            repo_tags: Vec<String>,
            #[serde(default, deserialize_with = "oci::or_default")]
            layers: Vec<String>,
        }
        let image = |Listing { config, repo_tags, layers }| {
            oci::check_layer_count(layers.len())?;
            let config = self.document(&config)?;
            let layers = layers.iter().map(|path| self.layer(path)).collect::<Result<Vec<_>, _>>()?;
            let manifest =
                Manifest::write(config, layers.iter().map(|layer| layer.blob().descriptor()).collect());
            Ok(Found { names: repo_tags, manifest, config: config.into(), layers, index_digest: None })
        };
        let text = without_bom(self.document("manifest.json")?);
        Self::collect(oci::parse::<Vec<Listing>>("archive's manifest.json", text)?.into_iter().map(image))
    }
}
