//! Reads a layer as a list of changes to its workspace, in name order, parents first.
//!
//! This is the one place that knows how an overlay records deletions, replaced directories and
//! renamed ones. The content of a renamed directory is still in the workspace, under its old
//! name; the walk lists it under the new one.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::FileType;

use super::directory::{Directory, Need};
use super::meta::{Attributes, Markers, Meta, Time};
use super::{Layer, LayerError};
use crate::Context;

/// Each level holds up to three descriptors.
const MAX_DEPTH: usize = 6000;

pub enum Visit {
    /// The frame is now a new directory. The root comes first.
    Enter,
    /// Anything but a directory.
    Leaf(Leaf),
    Deleted(OsString),
    /// The frame is about to go back to its parent.
    Leave,
}

pub struct Leaf {
    pub name: OsString,
    pub meta: Meta,
    pub in_layer: bool,
}

/// A directory as the session sees it.
pub struct Frame {
    pub name: OsString,
    pub meta: Meta,
    /// Absent for a directory that only came along with a renamed one.
    pub upper: Option<Directory>,
    /// The workspace's directory that shows through it, and that one's path.
    lower: Option<(Rc<Directory>, PathBuf)>,
    /// The workspace's directory at the same path.
    pub target: Option<Rc<Directory>>,
    /// Set if it replaces `target` instead of adding to it: since when that has been out of sight.
    pub hidden_since: Option<Time>,
    /// Sorted, each with whether it is in the layer.
    names: Vec<(OsString, bool)>,
    visited: usize,
}

impl Frame {
    /// The directory that holds a leaf, or this frame's own attributes.
    pub fn source(&self, in_layer: bool) -> &Directory {
        let lower = self.lower.as_ref().map(|(directory, _)| &**directory);
        self.upper.as_ref().filter(|_| in_layer).or(lower).expect("every entry lies in one of the two")
    }

    pub fn attributes(&self) -> io::Result<Attributes> {
        Attributes::read(self.source(true), &self.meta)
    }

    /// Where in the workspace its content is, if that is elsewhere.
    pub fn moved_from(&self) -> Option<&Path> {
        self.lower.as_ref().filter(|_| self.hidden_since.is_some()).map(|(_, origin)| origin.as_path())
    }

    /// The entries of `target` that this directory hides, with nothing in their place.
    pub fn hidden_names(&self) -> io::Result<Vec<OsString>> {
        let (Some(target), Some(_)) = (&self.target, self.hidden_since) else { return Ok(Vec::new()) };
        let names = target.entries()?.into_iter().map(|(name, _)| name);
        Ok(names.filter(|name| self.names.binary_search_by_key(&name, |(name, _)| name).is_err()).collect())
    }

    fn listed(mut self) -> io::Result<Self> {
        let mut whiteouts = Vec::new();
        if let Some(upper) = &self.upper {
            for (name, kind) in upper.entries()? {
                // In a replaced directory, a deletion is just an absence.
                let may_be_absent = self.hidden_since.is_some()
                    && matches!(kind, FileType::CharacterDevice | FileType::Unknown);
                if may_be_absent && upper.stat(&name)?.is_some_and(|meta| meta.is_whiteout()) {
                    whiteouts.push(name);
                } else {
                    self.names.push((name, true));
                }
            }
        }
        if let Some((lower, _)) = self.lower.as_ref().filter(|_| self.hidden_since.is_some()) {
            whiteouts.sort();
            let shown =
                lower.entries()?.into_iter().filter(|(name, _)| whiteouts.binary_search(name).is_err());
            self.names.extend(shown.map(|(name, _)| (name, false)));
        }
        // The sort is stable, so the layer's entry is the one that stays.
        self.names.sort_by(|a, b| a.0.cmp(&b.0));
        self.names.dedup_by(|later, earlier| later.0 == earlier.0);
        Ok(self)
    }
}

pub struct Walk {
    workspace: Rc<Directory>,
    markers: Markers,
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
    /// `protected` are paths in the workspace whose content must stay unread and unchanged.
    pub fn new(layer: &Layer, protected: &[PathBuf]) -> Result<Self, LayerError> {
        let (upper, workspace) = (layer.open_upper()?, Rc::new(layer.open_workspace(Need::Read)?));
        let root = Frame {
            name: OsString::new(),
            meta: upper.meta()?,
            upper: Some(upper),
            lower: Some((workspace.clone(), PathBuf::new())),
            target: Some(workspace.clone()),
            hidden_since: None,
            names: Vec::new(),
            visited: 0,
        };
        let protected = protected.iter().chain(&layer.origin.covered).cloned().collect();
        Ok(Self {
            workspace,
            markers: layer.origin.markers,
            protected,
            frames: vec![root.listed()?],
            path: PathBuf::new(),
            last: None,
        })
    }

    pub fn frame(&self) -> &Frame {
        self.frames.last().expect("a visit has a frame")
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
            let Some((name, in_layer)) = frame.names.get(frame.visited).cloned() else {
                self.last = Some(LastVisit::Leave);
                return Ok(Some(Visit::Leave));
            };
            frame.visited += 1;
            // A running process may remove an entry at any time.
            match frame.source(in_layer).stat(&name)? {
                None => {}
                Some(meta) if in_layer && meta.is_whiteout() => return Ok(Some(Visit::Deleted(name))),
                Some(meta) if !meta.is_dir() => return Ok(Some(Visit::Leaf(Leaf { name, meta, in_layer }))),
                Some(meta) => {
                    if self.frames.len() > MAX_DEPTH {
                        return Err(LayerError::Refused(format!(
                            "the layer is more than {MAX_DEPTH} directories deep"
                        )));
                    }
                    let path = self.path.join(&name);
                    let Some(frame) =
                        self.open(&name, meta, in_layer, &path).step(format_args!("read {path:?}"))?
                    else {
                        continue;
                    };
                    if let Some(origin) = frame.moved_from() {
                        self.check_unprotected(origin)?;
                    }
                    self.frames.push(frame);
                    self.path = path;
                    return Ok(Some(Visit::Enter));
                }
            }
        }
        Ok(None)
    }

    fn open(&self, name: &OsStr, meta: Meta, in_layer: bool, path: &Path) -> io::Result<Option<Frame>> {
        let parent = self.frame();
        let upper = if in_layer { parent.source(true).child(name, Need::Read)? } else { None };
        let (opaque, redirect) = match &upper {
            Some(upper) => (self.markers.is_opaque(upper)?, self.markers.redirect(upper)?.map(PathBuf::from)),
            None => (false, None),
        };
        let below = |directory: &Directory, path: &Path| {
            Ok::<_, io::Error>(directory.child(path, Need::Read)?.map(Rc::new))
        };
        let target = parent.target.as_ref().map_or(Ok(None), |target| below(target, Path::new(name)))?;

        // Where the lower directory is: a start, the start's path, and the way from there.
        let route = match (&redirect, &parent.lower) {
            _ if opaque => None,
            (Some(from), _) if from.has_root() => {
                from.strip_prefix("/").ok().map(|way| (&self.workspace, Path::new(""), way))
            }
            (from, Some((lower, at))) => {
                Some((lower, at.as_path(), from.as_deref().unwrap_or(Path::new(name))))
            }
            (_, None) => None,
        };
        let origin = route.map(|(_, at, way)| at.join(way));
        let in_place = origin.as_deref() == Some(path);
        let lower = match route {
            Some(_) if in_place => target.clone(),
            Some((start, _, way)) => below(start, way)?,
            None => None,
        };
        if upper.is_none() && (in_layer || lower.is_none()) {
            return Ok(None);
        }
        let replaces = opaque || redirect.is_some() && !in_place;
        let hidden_since = parent.hidden_since.or(replaces.then(|| meta.born.unwrap_or(Time::NEVER)));
        let lower = lower.zip(origin);
        Frame { name: name.into(), meta, upper, lower, target, hidden_since, names: Vec::new(), visited: 0 }
            .listed()
            .map(Some)
    }
}
