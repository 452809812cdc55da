//! What a layer held when it was last committed, so that the next commit applies only the rest.
//!
//! The file is the postcard encoding of `Ledger` and then of its `Baselines`, which 0.1.1 did not
//! write. It is part of the state directory's format: add variants at the end, and change no field.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::fs::{Meta, Time};
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::baseline::Baselines;
use crate::error::LayerError;
use crate::frame::Leaf;
use crate::walk::{Visit, Walk};

pub const FILE_NAME: &str = "ledger";

/// What the layer held at one path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stamp {
    /// A whiteout, with whether the workspace had anything there.
    Deleted(bool),
    Leaf(LeafStamp),
    Directory(DirectoryStamp),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeafStamp {
    pub inode: u64,
    pub mtime: Time,
    pub ctime: Time,
    /// XXH3 of its content and attributes.
    pub digest: u128,
    /// When the workspace got it. `Time::MAX` while the commit is in progress.
    pub put_at: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryStamp {
    /// As `Frame::identity`.
    pub identity: (u64, Option<Time>),
    pub attributes: Attributes,
    pub mtime: Time,
    /// Whether it hides the workspace's directory, instead of adding to it.
    pub replaces: bool,
    /// Whether it hid any entry. Diff still marks it opaque once commit has removed them.
    pub hid_entries: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// By path from the workspace. The root's path is empty.
    stamps: BTreeMap<OsString, Stamp>,
    /// When the layer was last committed as a whole, or emptied.
    pub settled_at: Option<Time>,
    /// Whether processes were running at a commit, and so may have had files mapped.
    pub had_writers: bool,
    /// When each failed commit since the last reset was undone, from and to.
    undone: Vec<(Time, Time)>,
    /// What a rollback brought back from before `settled_at`, by `sort_key`, with the time that holds for it.
    revived: BTreeMap<Vec<u8>, Time>,
    #[serde(skip)]
    pub baselines: Baselines,
}

impl Ledger {
    /// For the empty layer that takes the place of the one at `old`.
    pub fn after_reset(old: Option<&Path>) -> Self {
        // A reset needs nothing of the old layer, so it goes ahead even if that is damaged.
        old.and_then(|old| Self::load(old).ok()).unwrap_or_default().emptied()
    }

    fn emptied(self) -> Self {
        let now = Time::mark();
        Self { settled_at: Some(now), baselines: self.baselines.reset(now), ..Self::default() }
    }

    /// What a commit of the whole layer starts from.
    pub fn without_stamps(&self) -> Self {
        Self { undone: self.undone.clone(), baselines: self.baselines.clone(), ..Self::default() }
    }

    pub fn open(layer: &Path) -> io::Result<Option<File>> {
        match File::open(layer.join(FILE_NAME)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).context("read the ledger"),
        }
    }

    pub fn load(layer: &Path) -> io::Result<Self> {
        Self::read(Self::open(layer)?.as_ref())
    }

    /// From an open file, which others may be reading too.
    pub fn read(file: Option<&File>) -> io::Result<Self> {
        let Some(file) = file else { return Ok(Self::default()) };
        fs::read(fd_path(file))
            .and_then(|bytes| Self::decode(&bytes).map_err(io::Error::other))
            .context("read the ledger")
    }

    fn decode(bytes: &[u8]) -> postcard::Result<Self> {
        let (ledger, rest): (Self, _) = postcard::take_from_bytes(bytes)?;
        let baselines = if rest.is_empty() { ledger.infer_baselines() } else { postcard::from_bytes(rest)? };
        Ok(Self { baselines, ..ledger })
    }

    /// 0.1.1 kept one time for both resets and whole commits. Only a commit leaves stamps.
    fn infer_baselines(&self) -> Baselines {
        let puts = self.stamps.iter().filter_map(|(path, stamp)| match stamp {
            Stamp::Leaf(leaf) => Some((path.clone(), leaf.put_at)),
            _ => None,
        });
        let reset_at = self.settled_at.filter(|_| !self.has_stamps());
        Baselines::from_old_ledger(reset_at, self.revived.clone(), puts)
    }

    /// Writes a new file, and does not flush it.
    pub fn write(&self, path: &Path) -> io::Result<File> {
        let write = || {
            let mut file = File::create(path)?;
            file.write_all(&postcard::to_stdvec(&(self, &self.baselines)).map_err(io::Error::other)?)
                .map(|()| file)
        };
        write().context("write the ledger")
    }

    /// Writes it for a layer that has no ledger yet.
    pub fn write_first(&self, layer: &Path) -> io::Result<()> {
        self.write(&layer.join(FILE_NAME)).map(drop)
    }

    /// Gives a new layer the ledger of another.
    pub fn share(from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from.join(FILE_NAME), to.join(FILE_NAME)).context("link the ledger")
    }

    /// The same from an open file, which may have lost its name.
    pub fn duplicate(file: &File, to: &Path) -> io::Result<()> {
        fs::copy(fd_path(file), to.join(FILE_NAME)).map(drop).context("copy the ledger")
    }

    /// Records an undo that started at `began`. Moving files back changed their ctimes,
    /// which must not pass for someone else's work.
    pub fn note_undo(layer: &Path, draft: &Path, began: Time) -> io::Result<()> {
        Self::update(layer, draft, |ledger| ledger.undone.push((began, Time::strict_mark())))
    }

    /// Replaces the ledger of `layer` with a changed one, through the temporary file `draft`.
    pub fn update(layer: &Path, draft: &Path, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        let mut ledger = Self::load(layer)?;
        change(&mut ledger);
        ledger.write(draft)?.sync_data().and_then(|()| fs::rename(draft, layer.join(FILE_NAME)))
    }

    /// When someone last changed this entry of the workspace, not counting an undo.
    pub fn last_change(&self, meta: &Meta) -> Time {
        match self.undone.iter().find(|(from, to)| *from < meta.ctime && meta.latest_ctime() <= *to) {
            // The undo has erased the ctime, but the mtime still shows an earlier write.
            Some((from, _)) if !meta.is_dir() && meta.mtime <= *from => meta.mtime,
            Some(_) => Time::MIN,
            None => meta.latest_ctime(),
        }
    }

    /// `Time::MIN` if `time` lies within an undo.
    pub fn unless_undo(&self, time: Time) -> Time {
        if self.undone.iter().any(|(from, to)| *from < time && time <= *to) { Time::MIN } else { time }
    }

    /// The same as `last_change`, and not counting a directory's gaining or losing entries.
    pub fn last_own_change(&self, meta: &Meta) -> Time {
        if meta.only_gained_or_lost_entries() { Time::MIN } else { self.last_change(meta) }
    }

    pub fn is_blank(&self) -> bool {
        self.stamps.is_empty()
            && self.settled_at.is_none()
            && self.undone.is_empty()
            && self.baselines.is_blank()
    }

    pub fn has_stamps(&self) -> bool {
        !self.stamps.is_empty()
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Path, &Stamp) -> bool) {
        self.stamps.retain(|path, stamp| keep(Path::new(path), stamp));
    }

    /// Sets `put_at` for the files that the commit has just written.
    pub fn date(&mut self, now: Time) {
        for stamp in self.stamps.values_mut() {
            if let Stamp::Leaf(LeafStamp { put_at, .. }) = stamp {
                *put_at = now.min(*put_at);
            }
        }
    }

    /// When the layer last held nothing uncommitted at `path`. Conflicts go by `baselines` instead.
    pub fn fresh_at(&self, path: &Path, began: Time) -> Time {
        began.max(covering(&self.revived, path).copied().or(self.settled_at).unwrap_or(Time::MIN))
    }

    /// For a rollback to the layers of `walk`, whose ledger was `then`. The session sees the workspace
    /// again wherever they hold nothing, and may change those paths anew. What they do hold is as
    /// old as it was, whatever has been committed or reset since.
    pub fn rewind(&mut self, mut walk: Walk, then: &Self) -> Result<(), LayerError> {
        let mut held = BTreeMap::new();
        let mut merging = HashSet::<PathBuf>::new();
        let mut baselines = BTreeMap::new();
        while let Some(visit) = walk.next()? {
            let path = match visit {
                Visit::Enter if walk.frame().hidden_since.is_some() => {
                    walk.skip_content();
                    walk.path().into()
                }
                Visit::Enter => {
                    merging.insert(walk.path().into());
                    continue;
                }
                Visit::Leaf(Leaf { name, .. }) | Visit::Deleted(name, _) => walk.path().join(name),
                Visit::Leave => continue,
            };
            held.insert(sort_key(&path), then.fresh_at(&path, Time::MIN));
            baselines.insert(sort_key(&path), then.baselines.of_tree(&path));
        }
        self.baselines.rewind(baselines, &then.baselines);
        self.retain(|path, stamp| match stamp {
            Stamp::Directory(directory) if merging.contains(path) => !directory.replaces,
            _ => covering(&held, path).is_some(),
        });
        held.retain(|_, fresh_at| Some(*fresh_at) < self.settled_at);
        self.revived = held;
        Ok(())
    }

    pub fn get(&self, path: &Path) -> Option<&Stamp> {
        self.stamps.get(path.as_os_str())
    }

    pub fn directory(&self, path: &Path) -> Option<&DirectoryStamp> {
        match self.get(path) {
            Some(Stamp::Directory(stamp)) => Some(stamp),
            _ => None,
        }
    }

    pub fn leaf(&self, path: &Path) -> Option<&LeafStamp> {
        match self.get(path) {
            Some(Stamp::Leaf(stamp)) => Some(stamp),
            _ => None,
        }
    }

    /// Whether the layer already hid the workspace's `path` from the session at the last commit.
    pub fn was_hidden(&self, path: &Path) -> bool {
        self.get(path)
            .is_some_and(|stamp| !matches!(stamp, Stamp::Directory(directory) if !directory.replaces))
    }

    /// Whether the last commit left something of this session's at `path`.
    pub fn has_content(&self, path: &Path) -> bool {
        self.get(path).is_some_and(|stamp| !matches!(stamp, Stamp::Deleted(_)))
    }

    /// Whether the session has committed anything but deletions below the directory `path`.
    pub fn has_content_below(&self, path: &Path) -> bool {
        let prefix = sort_key(path);
        let later = self.stamps.range(OsStr::from_bytes(&prefix).to_owned()..);
        let mut below = later.take_while(|(other, _)| other.as_bytes().starts_with(&prefix));
        below.any(|(_, stamp)| !matches!(stamp, Stamp::Deleted(_)))
    }

    pub fn insert(&mut self, path: &Path, stamp: Stamp) {
        self.stamps.insert(path.into(), stamp);
    }
}

/// With a slash at its end, a path sorts directly before all that lies below it.
pub fn sort_key(path: &Path) -> Vec<u8> {
    [path.as_os_str().as_encoded_bytes(), b"/"].concat()
}

/// The time of `path` or of its ancestor, among paths of which none lies below another.
pub fn covering<'a>(paths: &'a BTreeMap<Vec<u8>, Time>, path: &Path) -> Option<&'a Time> {
    let key = sort_key(path);
    let (before, time) = paths.range::<Vec<u8>, _>(..=&key).next_back()?;
    key.starts_with(before).then_some(time)
}
