//! Reads a session's layers without their workspace, once that has been removed or replaced.

use std::fs::File;
use std::path::Path;

use execd_sys::IoContext;

use crate::error::LayerError;
use crate::layer::Layer;
use crate::walk::Walk;
use crate::workspace::LostWorkspace;

impl Layer {
    /// Why its workspace cannot be used, if it is lost.
    pub fn lost_workspace(&self) -> Option<LostWorkspace> {
        self.origin.lower.lost()
    }

    /// The same layers over nothing, for an export. Whatever is at the workspace's path stays unread.
    pub fn without_workspace(&self) -> Self {
        self.with_lower(self.origin.lower.left_out())
    }

    /// The regular file that the layers hold at a path relative to the workspace. It follows no symlink.
    pub fn open_own_file(&self, path: &Path) -> Result<Option<File>, LayerError> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
        let mut walk = Walk::new(&self.without_workspace(), &[])?;
        for name in parent {
            if !walk.enter_named(name)? {
                return Ok(None);
            }
        }
        match walk.frame().newest(name)? {
            Some((holder, meta)) if meta.kind.is_file() => {
                Ok(Some(holder.open_file(name).context(format_args!("open {path:?}"))?.0))
            }
            _ => Ok(None),
        }
    }
}
