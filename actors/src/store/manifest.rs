//! `session.json`: what a restart needs to know about a stored session.

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;
use std::{fs, io};

use execd_layers::Time;
use serde::{Deserialize, Serialize};

use crate::spec::SessionSpec;

pub(super) const MANIFEST: &str = "session.json";

static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into());

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub spec: Arc<SessionSpec>,
    pub created_at: SystemTime,
    /// A change to the workspace after this time may conflict with the session's. A fork inherits it.
    pub began: Time,
    /// Set when the session ends.
    pub retained_until: Option<SystemTime>,
    boot_id: String,
}

impl Manifest {
    pub fn new(spec: Arc<SessionSpec>) -> Self {
        Self {
            spec,
            created_at: SystemTime::now(),
            began: Time::mark(),
            retained_until: None,
            boot_id: BOOT_ID.clone(),
        }
    }

    pub fn for_fork(&self, spec: Arc<SessionSpec>) -> Self {
        Self { spec, created_at: SystemTime::now(), ..self.clone() }
    }

    /// `None` if the session in `directory` was never recorded.
    pub(super) fn read(directory: &Path) -> io::Result<Option<Self>> {
        match fs::read(directory.join(MANIFEST)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Ok(bytes) if bytes.is_empty() => Ok(None),
            read => Ok(Some(serde_json::from_slice(&read?)?)),
        }
    }

    pub(super) fn is_of_this_boot(&self) -> bool {
        self.boot_id == *BOOT_ID
    }
}
