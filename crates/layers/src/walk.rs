//! Reads a stack of layers as a list of changes to what lies beneath, in name order, parents first.
//!
//! With `lookup`, it interprets how an overlay records deletions, replaced directories and renamed ones.
//! The content of a renamed directory is still beneath, under its old name; the walk lists it under the
//! new one. Only the upper layer can hold a rename: see `materialize_renames`.
//!
//! Each frame also has its *base*: the same directory in the state that the changes are relative to. That
//! is the workspace, a stack of stored layers, or a checkpoint's layers on either of those.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use execd_sys::IoContext;
use execd_sys::fs::{Meta, Time};

use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::frame::{Frame, Leaf};
use crate::layer::Layer;
use crate::lookup::{LevelDir, Lookup};
use crate::merged::MergedDir;
use crate::overlay::UPPER;
use crate::selection::{Scope, Selection};
use crate::store::LowerLayer;

/// Each level holds an fd for the workspace, and one for each layer that has it.
pub const MAX_DEPTH: usize = 6000;

pub enum Visit {
    /// The frame is now a new directory. The root comes first.
    Enter,
    /// Anything but a directory.
    Leaf(Leaf),
    /// A whiteout, with the time from which an older layer may have hidden the workspace's entry, or
    /// `Time::MAX`.
    Deleted(OsString, Time),
    /// The frame is about to go back to its parent.
    Leave,
}

pub struct Walk {
    lookup: Lookup,
    /// The layers above this level are reported. The rest only show through.
    reported: usize,
    /// The first level under the session's own layers.
    bottom_level: usize,
    /// The directories that are listed as they are entered. Any other seems empty until `list` is called.
    listed_on_entry: Option<Rc<Selection>>,
    /// Whether the base has layers that the session lacks.
    base_diverges: bool,
    protected: Vec<PathBuf>,
    frames: Vec<Frame>,
    path: PathBuf,
    last: Option<LastVisit>,
}

#[derive(PartialEq)]
enum LastVisit {
    Leave,
    Other,
}

impl Walk {
    /// All that the session changed. `protected` are paths in the workspace whose content must stay
    /// unread and unchanged. They are the host's, so they do not apply over stored layers.
    pub fn new(layer: &Layer, protected: &[PathBuf]) -> Result<Self, LayerError> {
        Self::of_levels(layer, protected, 0..layer.bottom_level())
    }

    /// What these levels change. The upper layer is level 0, and the lower layers follow.
    pub fn of_levels(
        layer: &Layer,
        protected: &[PathBuf],
        levels: std::ops::Range<usize>,
    ) -> Result<Self, LayerError> {
        let mut walk = Self {
            listed_on_entry: Some(Rc::new(Selection::All)),
            ..Self::unlisted(layer, protected, levels, &[], layer.bottom_level())?
        };
        walk.list()?;
        Ok(walk)
    }

    /// Where the session may differ from the state that had `checkpoint` as its lower layers, newest first.
    /// It lists only the directories for which `list` is called.
    pub fn since(
        layer: &Layer,
        protected: &[PathBuf],
        checkpoint: &[Arc<LowerLayer>],
    ) -> Result<Self, LayerError> {
        // A rollback, a copy or a merge leaves a checkpoint with layers that the session does not have.
        let oldest_first = layer.lower_layers.iter().rev().zip(checkpoint.iter().rev());
        let shared = oldest_first.take_while(|(ours, theirs)| Arc::ptr_eq(ours, theirs)).count();
        let shared_level = layer.bottom_level() - shared;
        Self::unlisted(
            layer,
            protected,
            0..shared_level,
            &checkpoint[..checkpoint.len() - shared],
            shared_level,
        )
    }

    /// The base is `base_only` over the session's levels from `shared_level` on.
    fn unlisted(
        layer: &Layer,
        protected: &[PathBuf],
        levels: std::ops::Range<usize>,
        base_only: &[Arc<LowerLayer>],
        shared_level: usize,
    ) -> Result<Self, LayerError> {
        let lookup = layer.lookup();
        let bottom_level = layer.bottom_level();
        let bottom = layer.origin.lower.open_levels(bottom_level)?;
        let open = |level| Ok(LevelDir { level, directory: Rc::new(layer.open_level(level)?) });
        let mut dirs = (levels.start..bottom_level).map(open).collect::<io::Result<Vec<_>>>()?;
        dirs.extend(bottom);

        let mut base = Vec::new();
        for lower in base_only {
            let root =
                Directory::open(&lower.directory().join(UPPER), Need::Read).context("open the layer")?;
            // Any level would do that the two stacks do not share.
            base.push(LevelDir { level: 0, directory: Rc::new(root) });
        }
        base.extend(dirs.iter().filter(|dir| dir.level >= shared_level).cloned());
        let workspace =
            base.first().filter(|dir| dir.level == lookup.workspace_level).map(|dir| dir.directory.clone());
        let base = MergedDir::new(lookup, base);
        let protected = if layer.is_stored() { &[] } else { protected };
        Ok(Self {
            lookup,
            reported: levels.end,
            bottom_level,
            listed_on_entry: None,
            base_diverges: !base_only.is_empty(),
            protected: protected.iter().chain(&layer.origin.covered).cloned().collect(),
            frames: vec![Frame::new(OsString::new(), dirs[0].directory.meta()?, dirs, base, workspace)],
            path: PathBuf::new(),
            last: None,
        })
    }

    /// Makes the directories outside `selection` seem empty, so that they cost nothing.
    pub fn within(self, selection: &Rc<Selection>) -> Self {
        Self { listed_on_entry: Some(selection.clone()), ..self }
    }

    /// Lists the frame's directory. Call it once, and only in a walk that `since` made.
    pub fn list(&mut self) -> io::Result<()> {
        let frame = self.frames.last_mut().expect("a visit has a frame");
        let step = format_args!("read {:?}", self.path);
        frame.list(self.reported, self.lookup.workspace_level).context(step)?;
        if self.base_diverges {
            frame.list_uncovered(self.reported).context(step)?;
        }
        Ok(())
    }

    pub fn frame(&self) -> &Frame {
        self.frames.last().expect("a visit has a frame")
    }

    /// The frame's directory as the session sees it.
    pub fn merged(&self) -> MergedDir {
        MergedDir::new(self.lookup, self.frame().dirs.clone())
    }

    pub fn parent(&self) -> Option<&Frame> {
        self.frames.iter().nth_back(1)
    }

    /// The frame's path from the workspace; empty for the root.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_at_root(&self) -> bool {
        self.frames.len() == 1
    }

    pub fn protected(&self) -> &[PathBuf] {
        &self.protected
    }

    /// Refuses if `path` is or holds a protected path.
    pub fn check_unprotected(&self, path: &Path) -> Result<(), LayerError> {
        match self.protected.iter().find(|protected| protected.starts_with(path)) {
            Some(inner) => Err(LayerError::Refused(format!(
                "the session moved or replaced {path:?}, but {inner:?} is a mount point or one of the daemon's own files"
            ))),
            None => Ok(()),
        }
    }

    /// Makes `Leave` the next visit.
    pub fn skip_content(&mut self) {
        self.frames.last_mut().expect("a visit has a frame").skip_content();
    }

    /// As `Frame::retain`, but `is_wanted` gets each entry's path.
    pub fn retain(&mut self, is_wanted: impl Fn(&Path) -> bool) {
        let mut path = self.path.clone();
        self.frames.last_mut().expect("a visit has a frame").retain(|name| {
            path.clone_from(&self.path);
            path.push(name);
            is_wanted(&path)
        });
    }

    pub fn next(&mut self) -> Result<Option<Visit>, LayerError> {
        match self.last.replace(LastVisit::Other) {
            None => return Ok(Some(Visit::Enter)),
            Some(LastVisit::Leave) => {
                self.frames.pop();
                self.path.pop();
            }
            Some(LastVisit::Other) => {}
        }
        while let Some(frame) = self.frames.last_mut() {
            let Some((name, dir)) = frame.advance() else {
                self.last = Some(LastVisit::Leave);
                return Ok(Some(Visit::Leave));
            };
            let in_layer = dir.level < self.lookup.workspace_level;
            // A running process may remove an entry at any time.
            match dir.directory.stat(&name)? {
                None => {}
                Some(meta) if in_layer && meta.is_whiteout() => {
                    let since = self.covered_since(&name, dir.level)?;
                    return Ok(Some(Visit::Deleted(name, since)));
                }
                Some(meta) if !meta.is_dir() => {
                    return Ok(Some(Visit::Leaf(Leaf { name, meta, parent: dir, in_layer })));
                }
                Some(meta) => {
                    let true = self.enter(&name, meta)? else { continue };
                    return Ok(Some(Visit::Enter));
                }
            }
        }
        Ok(None)
    }

    /// When a layer below `level` first put something of its own at this name.
    fn covered_since(&self, name: &OsStr, level: usize) -> io::Result<Time> {
        let is_between = |dir: &&LevelDir| (level + 1..self.bottom_level).contains(&dir.level);
        for LevelDir { directory, .. } in self.frame().dirs.iter().rev().filter(is_between) {
            let Some(meta) = directory.stat(name)? else { continue };
            let btime = match directory.child(name, Need::Read)? {
                Some(child) if self.lookup.markers.is_opaque(&child)? => {
                    self.lookup.markers.btime(&child)?.or(meta.btime)
                }
                None if !meta.is_whiteout() => meta.btime,
                _ => None,
            };
            return Ok(btime.unwrap_or(Time::MAX));
        }
        Ok(Time::MAX)
    }

    /// Goes straight into a directory of the frame. Returns false if there is none of that name.
    pub fn enter_named(&mut self, name: &OsStr) -> Result<bool, LayerError> {
        match self.frame().newest(name)? {
            Some((_, meta)) if meta.is_dir() => self.enter(name, meta),
            _ => Ok(false),
        }
    }

    /// Undoes `enter_named`.
    pub fn return_to_root(&mut self) {
        self.frames.truncate(1);
        self.path.clear();
    }

    /// Returns false if the directory has just gone.
    fn enter(&mut self, name: &OsStr, meta: Meta) -> Result<bool, LayerError> {
        if self.frames.len() > MAX_DEPTH {
            return Err(LayerError::Refused(format!("the layer is more than {MAX_DEPTH} directories deep")));
        }
        let path = self.path.join(name);
        let Some(frame) = self.open(name, meta, &path).context(format_args!("read {path:?}"))? else {
            return Ok(false);
        };
        if let Some(old_path) = &frame.moved_from {
            self.check_unprotected(old_path)?;
        }
        self.frames.push(frame);
        self.path = path;
        if self.listed_on_entry.as_ref().is_some_and(|listed| listed.scope(&self.path) != Scope::Outside) {
            self.list()?;
        }
        Ok(true)
    }

    fn open(&self, name: &OsStr, meta: Meta, path: &Path) -> io::Result<Option<Frame>> {
        let parent = self.frame();
        let (upper, lower) = parent.dirs.split_at(usize::from(parent.upper().is_some()));
        let mut merged = self.lookup.child(upper, name)?;
        let mut moved_from = None;
        if merged.hiding_level.is_none() {
            let redirect = merged.dirs.first().map(|upper| self.lookup.markers.redirect(&upper.directory));
            let redirect = redirect.transpose()?.flatten().map(PathBuf::from);
            let lower_path = redirect.as_deref().unwrap_or(Path::new(name));
            let (beneath, old_path) = match lower_path.strip_prefix("/") {
                Ok(from_root) => {
                    (self.lookup.path(self.frames[0].dirs[1..].to_vec(), from_root)?, from_root.into())
                }
                Err(_) => (
                    self.lookup.child(lower, lower_path.as_os_str())?,
                    parent.moved_from.as_deref().unwrap_or(&self.path).join(lower_path),
                ),
            };
            let is_elsewhere = old_path != path || redirect.is_some() && parent.hidden_since.is_some();
            let is_moved = parent.moved_from.is_some() || is_elsewhere;
            moved_from = (is_moved && (redirect.is_some() || !beneath.dirs.is_empty())).then_some(old_path);
            merged.dirs.extend(beneath.dirs);
            merged.hiding_level = beneath.hiding_level;
        }
        let reported = merged.dirs.iter().rfind(|dir| dir.level < self.reported);
        let Some(oldest) = reported.filter(|_| moved_from.is_none()).or(merged.dirs.first()) else {
            return Ok(None);
        };
        let oldest_meta = oldest.directory.meta()?;
        let btime = self.lookup.markers.btime(&oldest.directory)?.or(oldest_meta.btime);
        let replaces = moved_from.is_some() || merged.hiding_level.is_some_and(|level| level < self.reported);

        let in_place = |dir: &&LevelDir| dir.level == self.lookup.workspace_level && moved_from.is_none();
        let workspace_dir = match (merged.dirs.last().filter(in_place), &parent.workspace_dir) {
            (_, None) => None,
            (Some(dir), _) => Some(dir.directory.clone()),
            (None, Some(workspace_dir)) => workspace_dir.child(name, Need::Read)?.map(Rc::new),
        };
        let base = if parent.workspace_dir.is_some() {
            let level = self.lookup.workspace_level;
            MergedDir::new(
                self.lookup,
                workspace_dir
                    .iter()
                    .map(|directory| LevelDir { level, directory: directory.clone() })
                    .collect(),
            )
        } else {
            parent.base.child(name)?
        };
        let mut frame = Frame::new(name.into(), meta, merged.dirs, base, workspace_dir);
        frame.identity = (if btime.is_some() { 0 } else { oldest_meta.inode }, btime);
        frame.hidden_since = parent.hidden_since.or(replaces.then(|| btime.unwrap_or(Time::MAX)));
        frame.moved_from = moved_from;
        Ok(Some(frame))
    }
}
