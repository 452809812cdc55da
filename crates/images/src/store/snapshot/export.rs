//! Turns a snapshot that was made here into the config and the blobs of an ordinary image.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_conf::is_daemon_variable;
use execd_layers::{Placement, Stored, write_stack};
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};
use tokio_util::sync::CancellationToken;

use super::description::CONFIG_FIELD;
use super::{Exported, OwnLayer, OwnRecord, Snapshot, set_variables};
use crate::allowance::Allowance;
use crate::compression::Compression;
use crate::digest::Hasher;
use crate::error::ImageError;
use crate::oci::{self, Config, MAX_DOCUMENT_BYTES};
use crate::store::Store;
use crate::store::files::BLOBS;
use crate::store::image::Image;
use crate::store::layer::{Blob, BlobFacts};

const BUFFER_BYTES: usize = 120 << 10;
/// A variable looks like a secret if a word of its name ends in one of these.
const SECRET_ENDINGS: [&str; 9] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS", "APIKEY", "AUTH"];

/// This is stricter than the filter on what a session inherits, since an image may become public.
fn stays_here(name: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    let is_secret = |word: &str| word == "KEY" || SECRET_ENDINGS.iter().any(|ending| word.ends_with(ending));
    upper.split('_').any(is_secret) || execd_conf::is_secret_variable(name) || is_daemon_variable(name)
}

/// Whether `text` holds a URL with a password, as in `postgres://user:password@host`.
fn has_password(text: &str) -> bool {
    text.split("://").skip(1).any(|rest| {
        let authority = rest.split(['/', ' ', '\n']).next().unwrap_or_default();
        authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'))
    })
}

impl Store {
    /// The config, and the layers with the bottom one first. `config` and `own` are from the image's record.
    pub(in crate::store) fn export_snapshot(
        &self,
        image: &Image,
        config: &str,
        own: OwnRecord,
        cancel: &CancellationToken,
    ) -> Result<(Vec<u8>, Vec<Arc<Blob>>), ImageError> {
        let snapshot = image.snapshot().expect("its record is a snapshot's");
        oci::check_layer_count(image.layers.len() + snapshot.generations.len() + snapshot.overlays.len())?;
        let allowance = Allowance::new(self.settings.get().max_image_bytes.ceiling(), u64::MAX);
        let mut layers: Vec<_> = image.layers.iter().map(|(blob, _)| blob.clone()).collect();
        for generation in &snapshot.generations {
            layers.push(self.blob_of(generation, None, (&allowance, cancel))?);
        }
        let paths: Vec<&Path> =
            snapshot.description.overlays.iter().map(|facts| facts.path.as_path()).collect();
        let mut places = vec![(0, PathBuf::new()); paths.len()];
        // An overlay's layer replaces its whole directory, so one inside it must come later.
        let mut order: Vec<usize> = (0..paths.len()).collect();
        order.sort_by_key(|index| paths[*index].components().count());
        for index in order {
            let (real, parents) = locate(image, snapshot, paths[index])?;
            let parents = parents.iter().map(|(path, meta)| (path.as_path(), meta.clone())).collect();
            let placement = Placement { directory: &real, parents };
            let blob = self.blob_of(&snapshot.overlays[index].own, Some(placement), (&allowance, cancel))?;
            places[index] = (layers.len(), real);
            layers.push(blob);
        }
        let config = write_config(config, own, &layers, image.layers.len(), places)?;
        if config.len() as u64 > MAX_DOCUMENT_BYTES {
            let cause =
                format!("the shell's state takes the snapshot's config past {MAX_DOCUMENT_BYTES} bytes");
            return Err(ImageError::TooLarge(cause));
        }
        Ok((config, layers))
    }

    /// No record names the blob, so a restart removes it. It then comes out the same again.
    fn blob_of(
        &self,
        own: &OwnLayer,
        placement: Option<Placement>,
        bounds: Bounds,
    ) -> Result<Arc<Blob>, ImageError> {
        let mut made = own.blob.lock();
        if let Some(blob) = made.upgrade() {
            return Ok(blob);
        }
        let file = self.files.reserve(BLOBS);
        let write = || {
            let compressed = Hashing::new(File::create_new(file.path())?, None);
            let encoder = GzEncoder::new(compressed, flate2::Compression::new(4));
            let mut tar = BufWriter::with_capacity(BUFFER_BYTES, Hashing::new(encoder, Some(bounds)));
            if let Err(error) = write_stack(&own.directories(), placement, &mut tar) {
                return Err(tar.get_mut().refusal.take().unwrap_or_else(|| error.into()));
            }
            let tar = tar.into_inner().map_err(io::IntoInnerError::into_error)?;
            let Hashing { hasher, size, .. } = tar.sink.finish()?;
            Ok(BlobFacts {
                digest: hasher.finish(),
                size,
                compression: Compression::Gzip,
                diff_id: tar.hasher.finish(),
            })
        };
        let facts = write().inspect_err(|_: &ImageError| file.remove_now())?;
        let blob = Arc::new(Blob { file: file.counted(facts.size), facts });
        *made = Arc::downgrade(&blob);
        Ok(blob)
    }
}

type Parents = Vec<(PathBuf, execd_sys::fs::Meta)>;

/// Where in the image the overlay at `path` lies, and the directories on the way, relative to the root.
fn locate(image: &Image, snapshot: &Snapshot, path: &Path) -> io::Result<(PathBuf, Parents)> {
    let resolve =
        |directories: &[PathBuf], path: &Path| Stored::new(directories.into(), Arc::new(())).resolve(path);
    let relative = |path: &Path| path.iter().skip(1).collect::<PathBuf>();
    // A symlink in the image may have led the mount elsewhere.
    let real =
        resolve(image.directories(), path)?.map(|(real, _)| real).filter(|real| real.parent().is_some());
    let real = real.unwrap_or_else(|| path.into());
    let mut parents = Parents::new();
    for parent in real.ancestors().skip(1).filter(|parent| parent.parent().is_some()) {
        let outer = parent
            .ancestors()
            .find_map(|top| Some((snapshot.directories_at(top)?, parent.strip_prefix(top).ok()?)));
        let (directories, inner) = outer.unwrap_or((image.directories(), parent));
        parents.extend(
            resolve(directories, inner)?
                .filter(|(_, meta)| meta.is_dir())
                .map(|(_, meta)| (relative(parent), meta)),
        );
    }
    parents.reverse();
    Ok((relative(&real), parents))
}

/// `base` is the config of the image that the first `base_layers` are from.
fn write_config(
    base: &str,
    OwnRecord { description, variables, user, mut shell, .. }: OwnRecord,
    layers: &[Arc<Blob>],
    base_layers: usize,
    places: Vec<(usize, PathBuf)>,
) -> Result<Vec<u8>, ImageError> {
    let mut document: Map<String, Value> = oci::parse("image's config", base.as_bytes())?;
    let mut env = Config::parse(base.as_bytes())?.env;
    let travels = |name: &str, text: &str| !stays_here(name) && !has_password(text);
    let travelling =
        variables.iter().filter(|(name, value)| value.as_ref().is_none_or(|text| travels(name, text)));
    set_variables(&mut env, travelling);
    let mut config = document.get("config").and_then(Value::as_object).cloned().unwrap_or_default();
    config.insert("Env".into(), env.into());
    config.extend(user.map(|user| ("User".into(), user.into())));
    document.insert("config".into(), config.into());

    let created = humantime::format_rfc3339(description.created_at).to_string();
    // Container engines refuse a history that does not list each layer once.
    if let Some(Value::Array(mut history)) = document.remove("history")
        && history.iter().filter(|step| step["empty_layer"] != true).count() == base_layers
    {
        history.extend(
            (base_layers..layers.len()).map(|_| json!({"created": created, "created_by": "execd snapshot"})),
        );
        document.insert("history".into(), history.into());
    }
    document.insert("created".into(), created.into());
    let diff_ids: Vec<_> = layers.iter().map(|blob| &blob.facts.diff_id).collect();
    document.insert("rootfs".into(), json!({"type": "layers", "diff_ids": diff_ids}));

    shell.retain(|statement| {
        statement.variable.as_deref().is_none_or(|name| travels(name, &statement.text()))
    });
    let exported = Exported { description, layers: layers.len(), places, shell };
    document.insert(CONFIG_FIELD.into(), serde_json::to_value(exported).map_err(io::Error::from)?);
    Ok(Value::Object(document).to_string().into_bytes())
}

/// What ends the writing of a tar early.
type Bounds<'a> = (&'a Allowance, &'a CancellationToken);

/// Hashes and counts what is written through it.
struct Hashing<'a, W> {
    sink: W,
    hasher: Hasher,
    size: u64,
    bounds: Option<Bounds<'a>>,
    /// The tar's writer would pass this off as its own.
    refusal: Option<ImageError>,
}

impl<'a, W> Hashing<'a, W> {
    fn new(sink: W, bounds: Option<Bounds<'a>>) -> Self {
        Self { sink, hasher: Hasher::default(), size: 0, bounds, refusal: None }
    }
}

impl<W: Write> Write for Hashing<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some((allowance, cancel)) = self.bounds {
            if cancel.is_cancelled() {
                return Err(io::Error::other("the export was cancelled"));
            }
            if let Err(refusal) = allowance.spend_bytes(bytes.len() as u64) {
                self.refusal = Some(refusal);
                return Err(io::ErrorKind::FileTooLarge.into());
            }
        }
        self.sink.write_all(bytes)?;
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
