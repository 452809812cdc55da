//! Takes snapshots of a session's layers for a checkpoint, and starts layers from them for a fork or a
//! rollback.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_sys::IoContext;
use execd_sys::fs::Time;
use execd_sys::process::SubordinateIds;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::error::LayerError;
use crate::layer::{Layer, UpperLocation, create_layer_dir};
use crate::ledger::{self, Ledger};
use crate::origin::LayerOrigin;
use crate::overlay::{UPPER, WORK};
use crate::rename::{MountContext, materialize_renames};
use crate::squash::squash;
use crate::store::{LayerStore, LowerLayer};
use crate::tree::{self, remove_tree};
use crate::walk::Walk;

/// The most lower layers under one upper layer. Each slows every look-up of a missing name a little.
const MAX_LOWER_LAYERS: usize = 16;

/// A session's changes to one workspace, as of one moment.
#[derive(Clone)]
pub struct LayerSnapshot {
    pub(crate) origin: Arc<LayerOrigin>,
    /// Newest first.
    pub lower_layers: Vec<Arc<LowerLayer>>,
    /// What had been committed by then. A commit replaces the file, so this one stays as it is.
    /// It is a hard link in the store, since an open file for each checkpoint would use up the fds.
    ledger: Option<Arc<LowerLayer>>,
}

/// Where a snapshot is stored, and how much it may add there.
#[derive(Clone, Copy)]
pub struct SnapshotSpace<'a> {
    pub layer_store: &'a Arc<LayerStore>,
    /// The most bytes that it may add to the lower layers.
    pub room: u64,
}

/// Two layers whose directories have been exchanged on disk. The sandbox has yet to mount the new one.
pub struct LayerSwap {
    pub new: Layer,
    /// Its directory is now where the new layer was made.
    pub old: Layer,
    _displaced: Option<Arc<LowerLayer>>,
}

impl LayerSwap {
    /// Puts the old layer back in its place.
    pub fn revert(self) -> io::Result<()> {
        self.new.directory().zip(self.old.directory()).map_or(Ok(()), |(new, old)| exchange(new, old))
    }
}

/// The upper layer with which a rollback starts again. Dropping it removes it.
pub struct NextUpper {
    layer: Layer,
    reserved: Arc<LowerLayer>,
    /// That of the workspace's root before the layer was made.
    root_ctime: Time,
}

impl NextUpper {
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// Whether a new one would be the same. It may have taken its root's attributes from the workspace.
    pub fn is_current(&self) -> bool {
        let Ok(root) = self.layer.origin.lower.open() else { return false };
        !self.layer.lower_layers.is_empty() || root.meta().is_ok_and(|meta| meta.ctime == self.root_ctime)
    }
}

fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).context("replace the layer")
}

impl LayerSnapshot {
    /// Refuses if its workspace has gone, or cannot be reached. It blocks only through `lookup`.
    pub fn check(&self) -> Result<(), LayerError> {
        self.origin
            .lower
            .host_dir()
            .map_or(Ok(()), |directory| directory.id().check(directory.path()).map(drop))
    }

    /// A layer for another session, which is about to mount `workspace`.
    pub fn fork(
        &self,
        upper: UpperLocation,
        workspace: &Path,
        layer_store: &LayerStore,
    ) -> Result<Layer, LayerError> {
        if workspace != self.origin.workspace {
            let cause =
                format!("the link to the workspace {:?} now leads to {workspace:?}", self.origin.workspace);
            return Err(LayerError::Refused(cause));
        }
        let layer = Self { origin: Arc::new(self.origin.fork(self.lower_layers.clone())), ..self.clone() }
            .start(upper, layer_store)?;
        layer.check_git_index();
        if let Some((ledger, directory)) = self.open_ledger()?.zip(layer.directory()) {
            Ledger::duplicate(&ledger, directory)?;
        }
        Ok(layer)
    }

    fn open_ledger(&self) -> io::Result<Option<File>> {
        self.ledger.as_ref().map(|link| File::open(link.directory())).transpose().context("read the ledger")
    }

    /// An empty upper layer for a later rollback to this snapshot. There is none if the snapshot would have to
    /// be copied into it.
    pub fn next_upper(&self, layer_store: &Arc<LayerStore>) -> Result<Option<NextUpper>, LayerError> {
        if !self.origin.lower.allows_layers_from(layer_store.path()) {
            return Ok(None);
        }
        self.make_upper(layer_store).map(Some)
    }

    fn make_upper(&self, layer_store: &Arc<LayerStore>) -> Result<NextUpper, LayerError> {
        let root_ctime = self.origin.lower.open()?.meta()?.ctime;
        let reserved = layer_store.reserve().share(0);
        let layer = self.start_unrecorded(UpperLocation::Disk(reserved.directory()), layer_store)?;
        Ok(NextUpper { layer, reserved, root_ctime })
    }

    fn start(&self, upper: UpperLocation, layer_store: &LayerStore) -> Result<Layer, LayerError> {
        let layer = self.start_unrecorded(upper, layer_store)?;
        layer.record()?;
        Ok(layer)
    }

    fn start_unrecorded(&self, upper: UpperLocation, layer_store: &LayerStore) -> Result<Layer, LayerError> {
        let mut layer = Layer { origin: self.origin.clone(), upper, lower_layers: self.lower_layers.clone() };
        let root = layer.origin.lower.open()?;
        let Some(directory) = layer.directory().map(Path::to_owned) else { return Ok(layer) };
        create_layer_dir(
            &directory,
            &if layer.lower_layers.is_empty() { root } else { layer.open_level(1)? },
        )?;
        if !layer.lower_layers.is_empty() && !layer.can_stack(layer_store) {
            let walk = Walk::of_levels(&layer, &[], 1..layer.lower_layers.len() + 1)?;
            squash(walk, layer.origin.markers, &directory, u64::MAX)?;
            layer.lower_layers.clear();
        }
        Ok(layer)
    }
}

impl Layer {
    /// A snapshot of the lower layers, if the upper layer adds nothing to them.
    pub fn snapshot_if_unchanged(&self, layer_store: &Arc<LayerStore>) -> io::Result<Option<LayerSnapshot>> {
        let upper = self.open_level(0)?;
        if !upper.is_empty()? {
            return Ok(None);
        }
        let beneath = match self.lower_layers.first() {
            Some(_) => self.open_level(1)?.attributes()?,
            None => self.origin.root.clone(),
        };
        (upper.attributes()? == beneath)
            .then(|| self.snapshot_of(self.lower_layers.clone(), layer_store))
            .transpose()
    }

    fn snapshot_of(
        &self,
        lower_layers: Vec<Arc<LowerLayer>>,
        layer_store: &Arc<LayerStore>,
    ) -> io::Result<LayerSnapshot> {
        let mut ledger = None;
        if let Some(path) = self.directory().map(|directory| directory.join(ledger::FILE_NAME))
            && path.try_exists().context("read the ledger")?
        {
            let link = layer_store.reserve().share(0);
            fs::hard_link(path, link.directory()).context("link the ledger")?;
            ledger = Some(link);
        }
        Ok(LayerSnapshot { origin: self.origin.clone(), lower_layers, ledger })
    }

    /// Whether lower layers can lie between this one and its workspace.
    pub fn can_stack(&self, layer_store: &LayerStore) -> bool {
        self.origin.lower.allows_layers_from(layer_store.path())
    }

    /// Takes a snapshot by copying the upper layer, which stays in use. Nothing may write to it meanwhile.
    pub fn snapshot_by_copy(
        &self,
        protected: &[PathBuf],
        space: SnapshotSpace,
    ) -> Result<LayerSnapshot, LayerError> {
        if self.directory().is_none() && !self.can_stack(space.layer_store) {
            return Err(LayerError::Refused(format!(
                "upper_root lies inside {:?}, so a checkpoint there takes `persist`",
                self.origin.workspace
            )));
        }
        Ok(self.snapshot_of(
            self.squashed(0..1 + self.due_for_merging(space.room), protected, space)?,
            space.layer_store,
        )?)
    }

    /// Takes a snapshot by making the upper layer a lower one, under a new and empty upper layer.
    /// Nothing may write to the layer meanwhile, nor to the old upper layer ever again,
    /// unless the swap is reverted.
    pub fn rotate_upper(
        &self,
        context: MountContext,
        space: SnapshotSpace,
    ) -> Result<(LayerSnapshot, LayerSwap), LayerError> {
        let Some(directory) = self.directory() else {
            let snapshot = self.snapshot_by_copy(context.protected, space)?;
            let new = snapshot.start(self.upper.clone(), space.layer_store)?;
            return Ok((snapshot, LayerSwap { new, old: self.clone(), _displaced: None }));
        };
        // It marks directories, which a container's users may own.
        SubordinateIds::with_access(|| materialize_renames(self, context, Some(space.room)))?;
        let bytes = self.usage();
        let space = SnapshotSpace { room: space.room.saturating_sub(bytes), ..space };
        let mut lower_layers = match self.due_for_merging(space.room) {
            0 => self.lower_layers.clone(),
            count => self.squashed(1..1 + count, context.protected, space)?,
        };
        // The new upper layer is made where the old one will lie, so that one exchange moves both.
        let reserved = space.layer_store.reserve().share(bytes);
        lower_layers.insert(0, reserved.clone());
        let snapshot = self.snapshot_of(lower_layers.clone(), space.layer_store)?;
        let new = Self {
            origin: self.origin.clone(),
            upper: UpperLocation::Disk(reserved.directory()),
            lower_layers,
        };
        create_layer_dir(&reserved.directory(), &self.open_level(0)?)?;
        new.record()?;
        if snapshot.ledger.is_some() {
            Ledger::share(directory, &reserved.directory())?;
        }
        Ok((snapshot, self.swap_in(new, reserved)?))
    }

    /// How many of the newest lower layers to merge before another is added. Past the first two, a
    /// layer is merged only if the newer ones add up to half its size, so that a large one is seldom
    /// copied, and only if the copy fits in `room`.
    fn due_for_merging(&self, room: u64) -> usize {
        if self.lower_layers.len() < MAX_LOWER_LAYERS {
            return 0;
        }
        let mut merged = 0;
        let joins = |(index, layer): &(usize, &Arc<LowerLayer>)| {
            let before = merged;
            merged += layer.bytes();
            *index < 2 || layer.bytes() <= 2 * before && merged <= room
        };
        self.lower_layers.iter().enumerate().take_while(joins).count()
    }

    /// The lower layers, with one new one in place of `levels`.
    fn squashed(
        &self,
        levels: Range<usize>,
        protected: &[PathBuf],
        SnapshotSpace { layer_store, room }: SnapshotSpace,
    ) -> Result<Vec<Arc<LowerLayer>>, LayerError> {
        let reserved = layer_store.reserve();
        let rest = &self.lower_layers[levels.end - 1..];
        let upper = reserved.directory().join(UPPER);
        fs::create_dir_all(&upper).context("make a layer")?;
        squash(Walk::of_levels(self, protected, levels)?, self.origin.markers, &reserved.directory(), room)?;
        Ok([&[reserved.share(tree::usage(&upper))], rest].concat())
    }

    /// Starts again from `snapshot`, and remembers what was committed since. `next` must be of that snapshot.
    pub fn roll_back(
        &self,
        snapshot: &LayerSnapshot,
        next: Option<NextUpper>,
        layer_store: &Arc<LayerStore>,
    ) -> Result<LayerSwap, LayerError> {
        let Some(directory) = self.directory() else {
            let new = snapshot.start(self.upper.clone(), layer_store)?;
            return Ok(LayerSwap { new, old: self.clone(), _displaced: None });
        };
        let NextUpper { layer: new, reserved, .. } =
            next.map_or_else(|| snapshot.make_upper(layer_store), Ok)?;
        // Only now, since what the origin knows of the git index may have changed.
        new.record()?;
        new.check_git_index();
        let mut ledger = Ledger::load(directory)?;
        if !ledger.is_blank() {
            ledger.rewind(Walk::new(&new, &[])?, &Ledger::read(snapshot.open_ledger()?.as_ref())?)?;
            ledger.write_first(&reserved.directory())?;
        }
        Ok(self.swap_in(new, reserved)?)
    }

    /// Starts again from the workspace as it is now.
    pub fn empty(&self, layer_store: &Arc<LayerStore>) -> io::Result<LayerSwap> {
        let reserved = layer_store.reserve().share(0);
        let upper = UpperLocation::Disk(reserved.directory());
        let LayerOrigin { workspace, covered, .. } = &*self.origin;
        let new = match self.stored() {
            Some(stored) => Self::create_on(upper, workspace, stored.clone(), covered.clone())?,
            None => Self::create(upper, workspace, covered.clone())?,
        };
        Ledger::after_reset(self.directory()).write_first(&reserved.directory())?;
        self.swap_in(new, reserved)
    }

    /// Exchanges this layer's directory with that of `fresh`, which another sandbox has mounted.
    pub fn replace_with(&self, fresh: Self) -> io::Result<LayerSwap> {
        if let Some(directory) = fresh.directory() {
            Ledger::after_reset(self.directory()).write_first(directory)?;
        }
        self.exchange_with(fresh)
    }

    fn swap_in(&self, new: Self, reserved: Arc<LowerLayer>) -> io::Result<LayerSwap> {
        Ok(LayerSwap { _displaced: Some(reserved), ..self.exchange_with(new)? })
    }

    fn exchange_with(&self, mut new: Self) -> io::Result<LayerSwap> {
        let mut old = self.clone();
        if let (UpperLocation::Disk(ours), UpperLocation::Disk(theirs)) = (&mut old.upper, &mut new.upper) {
            exchange(ours, theirs)?;
            std::mem::swap(ours, theirs);
        }
        Ok(LayerSwap { new, old, _displaced: None })
    }
}

/// Removes the mark by which a volatile overlay keeps its layer from being mounted again.
pub fn allow_remount(directory: &Path) -> io::Result<()> {
    remove_tree(&directory.join(WORK).join(WORK))
}
