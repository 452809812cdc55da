//! Makes small images as archives, and loads them.

use std::fs;
use std::io::Write;

use execd_images::Digest;
use serde_json::{Value, json};
use tar::{EntryType, Header};

use super::{Daemon, Reply, host, test_image};

/// A layer's tar, with one entry for each line or `;` of `entries`, exactly as written:
/// `KIND PATH [KEY=VALUE]...`. The kinds are dir, file, symlink, link, fifo, char and block. The keys are mode,
/// owner (`uid:gid`), time, text, to, and the names of extended attributes. A value `0x...` is hexadecimal.
pub fn layer(entries: &str) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for entry in entries.split([';', '\n']).filter(|entry| !entry.trim().is_empty()) {
        let mut words = entry.split_whitespace();
        let kind = match words.next().unwrap() {
            "dir" => EntryType::Directory,
            "file" => EntryType::Regular,
            "symlink" => EntryType::Symlink,
            "link" => EntryType::Link,
            "fifo" => EntryType::Fifo,
            "char" => EntryType::Char,
            "block" => EntryType::Block,
            other => panic!("{other:?} is no kind of entry"),
        };
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_path("entry").unwrap();
        header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_000_000_000);
        // Those of /dev/null, if it is a character device.
        header.set_device_major(1).unwrap();
        header.set_device_minor(3).unwrap();
        let mut records = vec![("path".to_owned(), bytes_of(words.next().unwrap()))];
        let mut content = Vec::new();
        for (key, value) in words.map(|word| word.split_once('=').unwrap()) {
            match key {
                "mode" => header.set_mode(u32::from_str_radix(value, 8).unwrap()),
                "owner" => {
                    let (uid, gid) = value.split_once(':').unwrap();
                    records.extend([("uid".into(), uid.into()), ("gid".into(), gid.into())]);
                }
                "time" => records.push(("mtime".into(), value.into())),
                "text" => content = bytes_of(value),
                "to" => records.push(("linkpath".into(), bytes_of(value))),
                name => records.push((format!("SCHILY.xattr.{name}"), bytes_of(value))),
            }
        }
        tar.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))
            .unwrap();
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, content.as_slice()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn bytes_of(value: &str) -> Vec<u8> {
    let Some(hex) = value.strip_prefix("0x") else { return value.into() };
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

/// The tar of a directory that `script` fills. `$BUSYBOX` is a static BusyBox there.
pub fn scripted_layer(script: &str) -> Vec<u8> {
    let scratch = tempfile::tempdir().unwrap();
    let mut prelude = String::new();
    if script.contains("BUSYBOX") {
        let archive = test_image("busybox-docker.tar");
        prelude = format!(
            "mkdir base; tar xOf {archive:?} --wildcards --no-wildcards-match-slash '*.tar' | tar xC base
            BUSYBOX=$PWD/base/bin/busybox"
        );
    }
    let pack = "tar --numeric-owner --xattrs --xattrs-include='*' --sort=name -C root -cf layer.tar .";
    host(scratch.path(), &format!("umask 022\n{prelude}\nmkdir root; (cd root\n{script}\n)\n{pack}"));
    fs::read(scratch.path().join("layer.tar")).unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// An image's parts. A test may spoil any of them before it asks for the archive.
#[derive(Clone)]
pub struct TestImage {
    /// The whole config document.
    pub config: Value,
    /// Bottom first, each with the digest that the manifest gives it.
    pub blobs: Vec<(Digest, Vec<u8>)>,
}

impl TestImage {
    /// It has these tars as uncompressed layers.
    pub fn new(tars: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let blobs: Vec<_> = tars.into_iter().map(|tar| (Digest::of(&tar), tar)).collect();
        let diff_ids: Vec<_> = blobs.iter().map(|(digest, _)| digest).collect();
        let config = json!({
            "architecture": execd_images::oci::architecture(),
            "os": "linux",
            "config": {},
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        });
        Self { config, blobs }
    }

    /// Each is as for `layer`.
    pub fn of(layers: &[&str]) -> Self {
        Self::new(layers.iter().copied().map(layer))
    }

    /// Replaces each blob, and its digest in the manifest.
    pub fn map_blobs(self, change: impl Fn(&[u8]) -> Vec<u8>) -> Self {
        let blobs = self.blobs.iter().map(|(_, blob)| change(blob));
        Self { blobs: blobs.map(|blob| (Digest::of(&blob), blob)).collect(), ..self }
    }

    /// An OCI archive in which the image has the tag `latest` and no name.
    pub fn archive(&self) -> Vec<u8> {
        let mut files = Vec::new();
        let mut add = |kind: &str, digest: &Digest, content: &[u8]| {
            files.push((format!("blobs/sha256/{}", digest.hex()), content.to_vec()));
            json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": content.len() })
        };
        let add_layer = |(digest, blob): &(Digest, Vec<u8>)| match blob[..] {
            [0x1f, 0x8b, ..] => add("layer.v1.tar+gzip", digest, blob),
            _ => add("layer.v1.tar", digest, blob),
        };
        let layers: Vec<_> = self.blobs.iter().map(add_layer).collect();
        let mut add_json = |kind: &str, document: &Value| {
            let text = document.to_string();
            add(kind, &Digest::of(text.as_bytes()), text.as_bytes())
        };
        let config = add_json("config.v1+json", &self.config);
        let mut entry =
            add_json("manifest.v1+json", &json!({ "schemaVersion": 2, "config": config, "layers": layers }));
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": "latest" });
        files.push(("oci-layout".into(), br#"{"imageLayoutVersion":"1.0.0"}"#.into()));
        files.push((
            "index.json".into(),
            json!({ "schemaVersion": 2, "manifests": [entry] }).to_string().into(),
        ));
        archive_of(files)
    }
}

/// A tar of these names and contents.
pub fn archive_of(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = Header::new_gnu();
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, path, content.as_slice()).unwrap();
    }
    tar.into_inner().unwrap()
}

impl Daemon {
    pub fn try_load(&self, name: &str, archive: &[u8]) -> Reply {
        self.request("POST", &format!("/v1/images/load?uri={name}"), &[], archive)
    }

    /// Returns the image as the list shows it.
    #[track_caller]
    pub fn load(&self, name: &str, archive: &[u8]) -> Value {
        self.try_load(name, archive).json(200)["images"][0].take()
    }
}
