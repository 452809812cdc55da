//! Reads a stack of layers as a list of changes to what lies beneath, in name order, parents first.
//!
//! This is the one place that knows how an overlay records deletions, replaced directories and
//! renamed ones. The content of a renamed directory is still beneath, under its old name; the walk
//! lists it under the new one. Only the top layer can hold a rename: see `detach`.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_sys::IoContext;

use crate::directory::Need;
use crate::frame::{Frame, Leaf, Source};
use crate::layer::{Layer, LayerError};
use crate::meta::{Markers, Meta, Time};

/// Each level holds a descriptor for the workspace, and one for each layer that has it.
const MAX_DEPTH: usize = 6000;

pub enum Visit {
    /// The frame is now a new directory. The root comes first.
    Enter,
    /// Anything but a directory.
    Leaf(Leaf),
    /// With the time from which an older layer may have hidden the workspace's entry, or `NEVER`.
    Deleted(OsString, Time),
    /// The frame is about to go back to its parent.
    Leave,
}

pub struct Walk {
    markers: Markers,
    /// The layers above this level are reported. The rest only show through.
    reported: usize,
    workspace_level: usize,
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

/// The directories that merge into one.
#[derive(Default)]
struct Merged {
    sources: Vec<Source>,
    /// The level below which nothing shows through.
    floor: Option<usize>,
}

impl Walk {
    /// All that the session changed. `protected` are paths in the workspace whose content must stay
    /// unread and unchanged.
    pub fn new(layer: &Layer, protected: &[PathBuf]) -> Result<Self, LayerError> {
        Self::of_levels(layer, protected, 0..layer.frozen.len() + 1)
    }

    /// What these levels change. The top layer is level 0, and the frozen ones follow.
    pub fn of_levels(
        layer: &Layer,
        protected: &[PathBuf],
        levels: std::ops::Range<usize>,
    ) -> Result<Self, LayerError> {
        let workspace =
            (!layer.origin.is_lost).then(|| layer.open_workspace(Need::Read)).transpose()?.map(Rc::new);
        let workspace_level = layer.frozen.len() + 1;
        let open = |level| Ok(Source { level, directory: Rc::new(layer.open_level(level)?) });
        let mut sources = (levels.start..workspace_level).map(open).collect::<io::Result<Vec<_>>>()?;
        sources.extend(workspace.clone().map(|directory| Source { level: workspace_level, directory }));
        let root = Frame::new(OsString::new(), sources[0].directory.meta()?, sources, workspace);
        Ok(Self {
            markers: layer.origin.markers,
            reported: levels.end,
            workspace_level,
            protected: protected.iter().chain(&layer.origin.covered).cloned().collect(),
            frames: vec![root.listed(levels.end, workspace_level)?],
            path: PathBuf::new(),
            last: None,
        })
    }

    pub fn frame(&self) -> &Frame {
        self.frames.last().expect("a visit has a frame")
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
            let Some((name, source)) = frame.advance() else {
                self.last = Some(LastVisit::Leave);
                return Ok(Some(Visit::Leave));
            };
            let in_layer = source.level < self.workspace_level;
            // A running process may remove an entry at any time.
            match source.directory.stat(&name)? {
                None => {}
                Some(meta) if in_layer && meta.is_whiteout() => {
                    let since = self.covered_since(&name, source.level)?;
                    return Ok(Some(Visit::Deleted(name, since)));
                }
                Some(meta) if !meta.is_dir() => {
                    return Ok(Some(Visit::Leaf(Leaf { name, meta, source, in_layer })));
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
        let is_between = |source: &&Source| (level + 1..self.workspace_level).contains(&source.level);
        for Source { directory, .. } in self.frame().sources.iter().rev().filter(is_between) {
            let Some(meta) = directory.stat(name)? else { continue };
            let born = match directory.child(name, Need::Read)? {
                Some(child) if self.markers.is_opaque(&child)? => self.markers.born(&child)?.or(meta.born),
                None if !meta.is_whiteout() => meta.born,
                _ => None,
            };
            return Ok(born.unwrap_or(Time::NEVER));
        }
        Ok(Time::NEVER)
    }

    /// Goes straight into a directory of the frame. Returns false if there is none of that name.
    pub fn enter_named(&mut self, name: &OsStr) -> Result<bool, LayerError> {
        match self.frame().newest(name)? {
            Some((_, meta)) if meta.is_dir() => self.enter(name, meta),
            _ => Ok(false),
        }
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
        if let Some(origin) = &frame.moved_from {
            self.check_unprotected(origin)?;
        }
        self.frames.push(frame);
        self.path = path;
        Ok(true)
    }

    fn open(&self, name: &OsStr, meta: Meta, path: &Path) -> io::Result<Option<Frame>> {
        let parent = self.frame();
        let (top, lower) = parent.sources.split_at(usize::from(parent.top().is_some()));
        let mut merged = self.merge(top, name)?;
        let mut moved_from = None;
        if merged.floor.is_none() {
            let redirect = merged.sources.first().map(|top| self.markers.redirect(&top.directory));
            let redirect = redirect.transpose()?.flatten().map(PathBuf::from);
            let way = redirect.as_deref().unwrap_or(Path::new(name));
            let (beneath, origin) = match way.strip_prefix("/") {
                Ok(from_root) => (self.resolve(from_root)?, from_root.into()),
                Err(_) => (
                    self.merge(lower, way.as_os_str())?,
                    parent.moved_from.as_deref().unwrap_or(&self.path).join(way),
                ),
            };
            let is_detour = origin != path || redirect.is_some() && parent.hidden_since.is_some();
            let is_moved = parent.moved_from.is_some() || is_detour;
            moved_from = (is_moved && (redirect.is_some() || !beneath.sources.is_empty())).then_some(origin);
            merged.sources.extend(beneath.sources);
            merged.floor = beneath.floor;
        }
        let reported = merged.sources.iter().rfind(|source| source.level < self.reported);
        let Some(oldest) = reported.filter(|_| moved_from.is_none()).or(merged.sources.first()) else {
            return Ok(None);
        };
        let oldest_meta = oldest.directory.meta()?;
        let born = self.markers.born(&oldest.directory)?.or(oldest_meta.born);
        let replaces = moved_from.is_some() || merged.floor.is_some_and(|level| level < self.reported);

        let in_place = |source: &&Source| source.level == self.workspace_level && moved_from.is_none();
        let target = match (merged.sources.last().filter(in_place), &parent.target) {
            (Some(source), _) => Some(source.directory.clone()),
            (None, Some(target)) => target.child(name, Need::Read)?.map(Rc::new),
            (None, None) => None,
        };
        let mut frame = Frame::new(name.into(), meta, merged.sources, target);
        frame.identity = (if born.is_some() { 0 } else { oldest_meta.inode }, born);
        frame.hidden_since = parent.hidden_since.or(replaces.then(|| born.unwrap_or(Time::NEVER)));
        frame.moved_from = moved_from;
        frame.listed(self.reported, self.workspace_level).map(Some)
    }

    /// Looks `name` up as the overlay does.
    fn merge(&self, parents: &[Source], name: &OsStr) -> io::Result<Merged> {
        let mut merged = Merged::default();
        for &Source { level, ref directory } in parents {
            let (child, in_layer) = (directory.child(name, Need::Read)?, level < self.workspace_level);
            let is_floor = match &child {
                Some(child) => in_layer && self.markers.is_opaque(child)?,
                None => in_layer && directory.stat(name)?.is_some(),
            };
            merged.sources.extend(child.map(|child| Source { level, directory: Rc::new(child) }));
            if is_floor {
                merged.floor = Some(level);
                break;
            }
        }
        Ok(merged)
    }

    /// Looks a path up beneath the top layer.
    fn resolve(&self, path: &Path) -> io::Result<Merged> {
        let root = Merged { sources: self.frames[0].sources[1..].to_vec(), floor: None };
        path.iter().try_fold(root, |parent, name| self.merge(&parent.sources, name))
    }
}
