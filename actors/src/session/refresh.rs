//! Keeps a session's overlays up to date with what the daemon writes to their workspaces.

use std::path::Path;

use execd_bwrap::Access;

use super::Session;
use crate::host_writes;

impl Session {
    /// Records that work in this session may have written to the host paths that it can change directly.
    pub fn record_host_writes(&self) {
        let footing = self.footing();
        let Some(blueprint) = &footing.blueprint else { return };
        for workspace in blueprint.layout.workspaces.iter().filter(|one| one.access == Access::ReadWrite) {
            host_writes::record(&workspace.path);
        }
        for bind in blueprint.layout.binds.iter().filter(|bind| bind.writable) {
            host_writes::record(&bind.source);
        }
        if blueprint.kind.base.share_tmp {
            host_writes::record(Path::new("/tmp"));
        }
    }
}
