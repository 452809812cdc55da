//! An image as the documents and blobs that a registry or an archive holds.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::sync::Arc;

use execd_sys::IoContext;
use serde_json::json;
use tar::Header;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::Store;
use super::image::{Image, Record};
use super::layer::Blob;
use super::names::split_tag;
use crate::digest::Digest;
use crate::error::ImageError;
use crate::load::{IMAGE_NAME, REF_NAME};
use crate::oci::{Descriptor, Manifest, OCI_INDEX, OCI_MANIFEST};

pub struct Export {
    /// That of the manifest.
    pub media_type: String,
    pub manifest: Vec<u8>,
    pub config: Vec<u8>,
    /// Bottom first.
    pub layers: Vec<Arc<Blob>>,
}

impl Store {
    /// What was pulled or loaded keeps its bytes, and so its digests. Dropping the future stops the packing
    /// of a snapshot's layers.
    pub async fn export(self: Arc<Self>, image: Arc<Image>) -> Result<Export, ImageError> {
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.clone().drop_guard();
        spawn_blocking(move || self.export_until(&image, &cancel)).await.map_err(io::Error::from)?
    }

    fn export_until(&self, image: &Image, cancel: &CancellationToken) -> Result<Export, ImageError> {
        let record = Record::read(image.record.path()).context("read the image's record")?;
        let (config, layers) = match record.snapshot {
            Some(own) => self.export_snapshot(image, &record.config, own, cancel)?,
            None => (record.config.into_bytes(), image.layers.iter().map(|(blob, _)| blob.clone()).collect()),
        };
        let manifest = record.manifest.map_or_else(|| oci_manifest(&config, &layers), String::into_bytes);
        Ok(Export { media_type: Manifest::parse(&manifest)?.media_type, manifest, config, layers })
    }
}

fn oci_manifest(config: &[u8], layers: &[Arc<Blob>]) -> Vec<u8> {
    Manifest::write(config, layers.iter().map(|blob| blob.descriptor()).collect())
}

fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

impl Export {
    /// Writes an OCI archive. Like that of `docker save`, it also has Docker's `manifest.json`.
    /// After an error, `sink` holds an archive without an index.
    pub fn write_archive(&self, name: Option<&str>, mut sink: impl Write) -> io::Result<()> {
        // podman takes only OCI manifests from such an archive.
        let is_oci = self.media_type == OCI_MANIFEST;
        let manifest = if is_oci { self.manifest.clone() } else { oci_manifest(&self.config, &self.layers) };
        let mut entry = Descriptor::of(OCI_MANIFEST, &manifest);
        let tagged = name.map(split_tag).and_then(|(repository, tag)| Some((repository, tag?)));
        entry.annotations.extend(name.map(|name| (IMAGE_NAME.into(), name.into())));
        entry.annotations.extend(tagged.map(|(_, tag)| (REF_NAME.into(), tag.into())));
        let config_path = blob_path(&Digest::of(&self.config));
        let docker = json!([{
            "Config": config_path,
            "RepoTags": Vec::from_iter(tagged.map(|(repository, tag)| format!("{repository}:{tag}"))),
            "Layers": self.layers.iter().map(|blob| blob_path(blob.digest())).collect::<Vec<_>>(),
        }]);

        let mut written = HashSet::new();
        for blob in self.layers.iter().filter(|blob| written.insert(blob.digest())) {
            append(&mut sink, &blob_path(blob.digest()), blob.size(), blob.open()?)?;
        }
        let index = json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": [entry]});
        for (path, content) in [
            (config_path.as_str(), self.config.as_slice()),
            (&blob_path(&entry.digest), &manifest),
            ("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#),
            ("index.json", index.to_string().as_bytes()),
            ("manifest.json", docker.to_string().as_bytes()),
        ] {
            append(&mut sink, path, content.len() as u64, content)?;
        }
        sink.write_all(&[0; 1024])?;
        sink.flush()
    }
}

fn append(sink: &mut impl Write, path: &str, size: u64, content: impl Read) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_path(path)?;
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    sink.write_all(header.as_bytes())?;
    if io::copy(&mut io::BufReader::with_capacity(120 << 10, content.take(size)), sink)? < size {
        return Err(io::Error::other(format!("the stored {path} is truncated")));
    }
    io::copy(&mut io::repeat(0).take(size.wrapping_neg() % 512), sink).map(drop)
}
