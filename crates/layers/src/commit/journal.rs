//! A commit's record of what it is about to do, from which it is undone or cleared up.
//!
//! The file grows by three records, each flushed before anything relies on it: the targets, the
//! steps, and an empty one that means done. A record is its length and its XXH3, as little-endian
//! 64-bit numbers, and then its postcard encoding. A torn record counts as absent.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::{Time, Times, set_times};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::step::Step;
use super::undo::undo;
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::flush::flush;
use crate::layer::Layer;
use crate::ledger::{self, Ledger};
use crate::lower::HostDir;
use crate::random_name::{is_random_name, random_name};
use crate::tree;
use crate::workspace::DirectoryId;

/// Where one layer, or one of its regions, is being committed. This is part of the state directory's format.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommitTarget {
    workspace: PathBuf,
    /// The workspace's inode and btime.
    identity: (u64, Option<Time>),
    /// The times of the workspace's root, before the commit.
    times: Times,
    layer: PathBuf,
    /// Names its staging directory and its ledger's draft.
    token: String,
    pub has_steps: bool,
    /// The workspace's device. It is not stored, since a reboot may change it.
    #[serde(skip)]
    device: Option<u64>,
}

impl CommitTarget {
    pub fn new(layer: &Layer, directory: &Path, has_steps: bool) -> Result<Self, LayerError> {
        let workspace = layer.origin.lower.host_dir().expect("a commit refuses stored layers");
        let DirectoryId { device, inode, btime } = workspace.id();
        Ok(Self {
            workspace: workspace.path().into(),
            identity: (inode, btime),
            times: workspace.open(Need::Read)?.meta()?.times(),
            layer: directory.into(),
            token: random_name(),
            has_steps,
            device,
        })
    }

    /// The target of the region at `path` in this workspace.
    pub fn for_region(&self, path: &Path) -> Result<Self, LayerError> {
        let top = self.open()?.existing_child(path.as_os_str(), Need::Read)?.meta()?;
        Ok(Self {
            workspace: self.workspace.join(path),
            identity: (top.inode, top.btime),
            times: top.times(),
            layer: self.layer.clone(),
            token: random_name(),
            has_steps: true,
            device: Some(top.dev),
        })
    }

    /// Opens the workspace for writing. Refuses if it has been removed or replaced.
    pub fn open(&self) -> Result<Directory, LayerError> {
        let (inode, btime) = self.identity;
        let id = DirectoryId { device: self.device, inode, btime };
        HostDir::new(self.workspace.clone(), id).open(Need::Write)
    }

    pub fn stage_name(&self) -> OsString {
        format!(".execd-commit-{}", self.token).into()
    }

    pub fn ledger_draft(&self) -> PathBuf {
        self.layer.join(ledger::FILE_NAME).with_extension(&self.token)
    }

    /// Installs the new ledger if the commit `is_done`, and otherwise undoes its steps. Then it removes the
    /// staging directory. Repeating this does no harm. `is_nested` is set for a region below the root.
    fn conclude(&self, steps: &[Step], is_done: bool, is_nested: bool) -> Result<(), LayerError> {
        let draft = self.ledger_draft();
        let settled = match is_done {
            true => fs::rename(draft, self.layer.join(ledger::FILE_NAME))
                .and_then(|()| flush(File::open(&self.layer)?)),
            false => fs::remove_file(draft),
        };
        match settled {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            outcome => outcome.context("settle the ledger")?,
        }
        if !self.has_steps {
            return Ok(());
        }
        let name = self.stage_name();
        let stage = self.open()?.child(&name, Need::Write)?;
        let undo_began = (stage.is_some() && !is_done).then(Time::strict_mark);
        // Without this, the next commit only errs on the side of keeping files.
        let note_undo =
            || undo_began.map(|began| Ledger::note_undo(&self.layer, &self.ledger_draft(), began));
        if let Some(stage) = stage.as_ref().filter(|_| !is_done) {
            undo(self.open()?, stage, steps).context("undo the commit")?;
            if !steps.is_empty() {
                note_undo();
            }
        }
        let root = self.open()?;
        let discarded = OsString::from_iter([name.clone(), ".old".into()]);
        let times = if is_done { root.meta()?.times() } else { self.times };
        if stage.is_some() {
            // It is renamed first, or a second undo would take the missing slots of a half-removed one for
            // steps that were done.
            rustix::fs::renameat(&root, &name, &root, &discarded).context("remove the staging directory")?;
        }
        tree::remove(&root, &discarded).context("remove the staging directory")?;
        let _ = set_times(&root, times);
        if is_nested {
            // That has changed its ctime, which would pass for someone's chmod or move.
            note_undo();
        }
        Ok(flush(&root)?)
    }
}

pub struct Journal {
    path: PathBuf,
    file: File,
    targets: Vec<CommitTarget>,
    /// For each target. Empty until all is staged.
    steps: Vec<Vec<Step>>,
    is_done: bool,
}

impl Journal {
    pub fn targets(&self) -> &[CommitTarget] {
        &self.targets
    }

    pub fn steps(&self) -> &[Vec<Step>] {
        &self.steps
    }

    pub fn record_steps(&mut self, steps: Vec<Vec<Step>>) -> io::Result<()> {
        append(&mut self.file, &steps).map(|()| self.steps = steps)
    }

    /// After this, the commit stands.
    pub fn record_done(&mut self) -> io::Result<()> {
        append(&mut self.file, &()).map(|()| self.is_done = true)
    }

    /// Undoes the commit unless it is done, and removes all trace of it.
    pub fn conclude(self) -> Result<(), LayerError> {
        // One target that has gone must not leave the others half committed.
        let mut outcome = Ok(());
        for (index, target) in self.targets.iter().enumerate().rev() {
            let is_nested = self.targets[..index].iter().any(|earlier| earlier.layer == target.layer);
            let steps = self.steps.get(index).map_or(&[][..], Vec::as_slice);
            outcome = outcome.and(target.conclude(steps, self.is_done, is_nested));
        }
        outcome?;
        Ok(fs::remove_file(&self.path).context("remove the journal")?)
    }
}

fn append(file: &mut File, record: &impl Serialize) -> io::Result<()> {
    let start = file.stream_position()?;
    let body = postcard::to_stdvec(record).map_err(io::Error::other)?;
    let header = [body.len() as u64, xxh3_64(&body)].map(u64::to_le_bytes).concat();
    let written = file.write_all(&[header, body].concat()).and_then(|()| file.sync_data());
    // A record that could not be flushed may still be readable, and must not be believed.
    if written.is_err() {
        let _ = file.set_len(start);
    }
    written.context("write the commit's journal")
}

/// `None` at the end, or at a torn record.
fn next_record<T: DeserializeOwned>(mut input: impl Read) -> io::Result<Option<T>> {
    let mut header = Vec::new();
    let mut body = Vec::new();
    input.by_ref().take(16).read_to_end(&mut header)?;
    let (&[length, hash], _) = header.as_chunks() else { return Ok(None) };
    let [length, hash] = [length, hash].map(u64::from_le_bytes);
    input.take(length).read_to_end(&mut body)?;
    let is_whole = body.len() as u64 == length && xxh3_64(&body) == hash;
    is_whole.then(|| postcard::from_bytes(&body).map_err(io::Error::other)).transpose()
}

/// The directory of journals. It is empty while no commit is in progress.
pub struct Journals(PathBuf);

impl Journals {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).map(|()| Self(path))
    }

    /// Reads a journal's records as recovery does, and acts on none. This is for the fuzzer.
    #[doc(hidden)]
    pub fn says_done(mut journal: &[u8]) -> io::Result<bool> {
        Ok(next_record::<Vec<CommitTarget>>(&mut journal)?.is_some()
            && next_record::<Vec<Vec<Step>>>(&mut journal)?.is_some()
            && next_record::<()>(&mut journal)?.is_some())
    }

    pub(super) fn begin(&self, targets: Vec<CommitTarget>) -> io::Result<Journal> {
        let path = self.0.join(random_name());
        let mut file = File::create_new(&path).context("write the commit's journal")?;
        append(&mut file, &targets)
            .and_then(|()| File::open(&self.0).and_then(flush).context("write the commit's journal"))
            .inspect_err(|_| {
                let _ = fs::remove_file(&path);
            })?;
        Ok(Journal { path, file, targets, steps: Vec::new(), is_done: false })
    }

    /// Concludes every commit that an earlier daemon left unfinished.
    pub fn recover_all(&self) -> io::Result<()> {
        let mut outcome = Ok(());
        for entry in fs::read_dir(&self.0)? {
            let path = entry?.path();
            outcome = outcome.and(recover(&path, |_| true));
        }
        outcome
    }

    /// The same for the commits to workspaces that `is_ours` picks. None of them may be in progress.
    pub(super) fn recover(&self, is_ours: impl Fn(&Path) -> bool) -> io::Result<()> {
        let pick = |targets: Option<&[CommitTarget]>| {
            targets.unwrap_or_default().iter().any(|target| is_ours(&target.workspace))
        };
        fs::read_dir(&self.0)?.try_for_each(|entry| recover(&entry?.path(), pick))
    }
}

/// `pick` gets the journal's targets, if it got as far as naming them.
fn recover(path: &Path, pick: impl Fn(Option<&[CommitTarget]>) -> bool) -> io::Result<()> {
    if !path.file_name().is_some_and(is_random_name) {
        return Ok(());
    }
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    let targets: Option<Vec<CommitTarget>> = next_record(&file)?;
    if !pick(targets.as_deref()) {
        return Ok(());
    }
    let steps: Option<_> = next_record(&file)?;
    let is_done = steps.is_some() && next_record::<()>(&file)?.is_some();
    let targets = targets.unwrap_or_default();
    let steps = steps.unwrap_or_default();
    let workspaces: Vec<_> = targets.iter().map(|target| &target.workspace).collect();
    tracing::warn!(?workspaces, "{} an interrupted commit", if is_done { "finishing" } else { "undoing" });
    match (Journal { path: path.into(), file, targets, steps, is_done }).conclude() {
        // Its volume may not be mounted yet, so the journal stays.
        Err(LayerError::Refused(cause)) => {
            tracing::warn!(cause, "the interrupted commit must wait");
            Ok(())
        }
        outcome => outcome.map_err(io::Error::other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_cut_or_changed_anywhere_counts_as_absent() {
        let mut file = tempfile::tempfile().unwrap();
        append(&mut file, &"steps").unwrap();
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        assert_eq!(next_record::<String>(&bytes[..]).unwrap().unwrap(), "steps");
        for index in 0..bytes.len() {
            assert_eq!(next_record::<String>(&bytes[..index]).unwrap(), None);
            let mut changed = bytes.clone();
            changed[index] ^= 0x80;
            assert_eq!(next_record::<String>(&changed[..]).unwrap(), None);
        }
    }
}
