//! Finds directories by their absolute paths, in a session's overlays or else on the host. A repository's
//! files may lie in either.

use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use execd_sys::IoContext;

use super::Filters;
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::layer::Layer;
use crate::lookup::{LevelDir, Lookup};
use crate::markers::Markers;
use crate::merged::MergedDir;
use crate::walk::Walk;

/// The most that one of git's text files may hold, such as a `.gitignore`.
const MAX_FILE_MIB: u64 = 4;

#[derive(Clone, Copy)]
pub enum State {
    Now,
    /// The state that the session is compared with.
    Before,
}

pub struct SessionFiles<'a> {
    filters: &'a Filters,
    /// The layer that is being compared comes first. Each has a walk once it has been read.
    overlays: Vec<(&'a Layer, Option<Walk>)>,
}

impl<'a> SessionFiles<'a> {
    pub fn new(layer: &'a Layer, filters: &'a Filters) -> Self {
        // A workspace belongs to a repository of the host, even where it is mounted in an image.
        let is_other = |other: &&Layer| {
            other.origin.workspace != layer.origin.workspace && (layer.is_stored() || !other.is_stored())
        };
        let layers = [layer].into_iter().chain(filters.overlays.iter().filter(is_other));
        Self { filters, overlays: layers.map(|layer| (layer, None)).collect() }
    }

    /// The innermost overlay that holds `path`, and the path in it.
    fn locate<'p>(&self, path: &'p Path) -> Option<(usize, &'p Path)> {
        let holding = self.overlays.iter().enumerate().filter_map(|(index, (layer, _))| {
            let within = path.strip_prefix(&layer.origin.workspace).ok()?;
            let is_covered = layer.origin.covered.iter().any(|covered| within.starts_with(covered));
            (layer.is_stored() || !is_covered).then_some((index, within))
        });
        holding.min_by_key(|(_, within)| within.as_os_str().len())
    }

    pub fn is_in_overlay(&self, path: &Path) -> bool {
        self.locate(path).is_some()
    }

    /// It follows no symlink.
    pub fn directory(&mut self, path: &Path, state: State) -> Result<MergedDir, LayerError> {
        let Some((index, within)) = self.locate(path) else { return Ok(on_host(path)?) };
        let since = self.filters.since.as_deref().filter(|_| index == 0).unwrap_or_default();
        let walk = match &mut self.overlays[index] {
            (_, Some(walk)) => walk,
            (layer, none) => none.insert(Walk::since(layer, &[], since)?),
        };
        walk.return_to_root();
        if let State::Before = state {
            return Ok(within
                .iter()
                .try_fold(walk.frame().base.clone(), |parent, name| parent.child(name))?);
        }
        for name in within {
            if !walk.enter_named(name)? {
                return Ok(plain(None));
            }
        }
        Ok(walk.merged())
    }

    /// The directory as it is now or, if the session has removed it, as it was.
    pub fn latest(&mut self, path: &Path) -> Result<MergedDir, LayerError> {
        let now = self.directory(path, State::Now)?;
        if now.exists() { Ok(now) } else { self.directory(path, State::Before) }
    }
}

fn plain(directory: Option<Directory>) -> MergedDir {
    let dirs = directory.map(|directory| LevelDir { level: 0, directory: Rc::new(directory) });
    MergedDir::new(
        Lookup { markers: Markers::of_this_daemon(), workspace_level: 0 },
        dirs.into_iter().collect(),
    )
}

/// The host's own directory. One that the daemon may not read counts as absent.
pub fn on_host(path: &Path) -> io::Result<MergedDir> {
    let relative = Path::new(".").join(path.strip_prefix("/").unwrap_or(path));
    match Directory::open(Path::new("/"), Need::Read)?.child(relative, Need::Read) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(plain(None)),
        opened => opened.map(plain).context(format_args!("open {path:?}")),
    }
}

/// The content of a regular file. It is empty for anything else.
pub fn read_text(directory: &MergedDir, name: &str) -> Result<Vec<u8>, LayerError> {
    let mut content = Vec::new();
    if let Some((holder, meta)) = directory.entry(name.as_ref())?.filter(|(_, meta)| meta.kind.is_file()) {
        if meta.size > MAX_FILE_MIB << 20 {
            return Err(LayerError::Refused(format!(
                "git: a file {name:?} is larger than {MAX_FILE_MIB} MiB"
            )));
        }
        let opened = holder.directory.open_file(name.as_ref());
        opened
            .and_then(|(file, ..)| file.take(meta.size).read_to_end(&mut content))
            .context(format_args!("read {name:?}"))?;
    }
    Ok(content)
}
