//! `sandbox.json`: what a restart needs in order to list a session as a sandbox. Add only fields that have
//! a default. Variables and hooks may hold secrets, so they are not in it.

use std::path::PathBuf;
use std::{fs, io};

use execd_api::lifecycle::{Metadata, Platform};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::services::Services;

/// The SDKs send this to keep a container alive. A sandbox lives without it.
pub const IDLE_ENTRYPOINT: [&str; 3] = ["tail", "-f", "/dev/null"];
const MAX_MAP_ENTRIES: usize = 256;
const MAX_MAP_BYTES: usize = 64 << 10;

#[derive(Clone, Deserialize, Serialize)]
pub struct Record {
    pub image: Option<String>,
    pub snapshot_id: Option<String>,
    pub platform: Option<Platform>,
    pub entrypoint: Vec<String>,
    pub metadata: Metadata,
    pub extensions: Metadata,
}

impl Record {
    /// The entrypoint, unless it needs no process.
    pub fn program(&self) -> Option<&[String]> {
        (self.entrypoint != IDLE_ENTRYPOINT).then_some(&self.entrypoint)
    }

    /// `None` if the session is no sandbox. This blocks.
    pub fn read(services: &Services, id: Uuid) -> Option<Self> {
        let bytes = fs::read(path(services, id)?).ok()?;
        let warn =
            |error: &serde_json::Error| tracing::warn!(%id, %error, "a sandbox is listed only as a session");
        serde_json::from_slice(&bytes).inspect_err(warn).ok()
    }

    /// Does nothing for a session that has no directory. This blocks.
    pub fn write(&self, services: &Services, id: Uuid) -> io::Result<()> {
        let Some(path) = path(services, id) else { return Ok(()) };
        let draft = path.with_extension("new");
        match fs::write(&draft, serde_json::to_vec(self)?).and_then(|()| fs::rename(&draft, &path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            written => written,
        }
    }
}

fn path(services: &Services, id: Uuid) -> Option<PathBuf> {
    Some(services.sessions.shared.store()?.path().join(id.to_string()).join("sandbox.json"))
}

/// For `metadata` and `extensions`.
pub fn check_map(field: &str, map: &Metadata) -> Result<(), String> {
    let bytes: usize = map.iter().map(|(key, value)| key.len() + value.len()).sum();
    if map.len() > MAX_MAP_ENTRIES || bytes > MAX_MAP_BYTES {
        return Err(format!("{field} takes at most {MAX_MAP_ENTRIES} entries and {MAX_MAP_BYTES} bytes"));
    }
    if map.contains_key("") { Err(format!("{field} has an empty key")) } else { Ok(()) }
}
