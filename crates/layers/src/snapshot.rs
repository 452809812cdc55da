//! Takes images of a layer, and starts layers from them.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_sys::IoContext;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::directory::Need;
use crate::layer::{Layer, LayerError, Origin, UPPER, UpperLocation, WORK, make_home};
use crate::ledger::{self, Ledger};
use crate::rename::{MountContext, detach};
use crate::squash::squash;
use crate::store::{LayerStore, LowerLayer};
use crate::tree::{self, remove_tree};
use crate::walk::Walk;

/// The most frozen layers under one top. Each slows every look-up of a missing name a little.
const MAX_FROZEN: usize = 16;

/// A session's changes to one workspace, as of one moment.
#[derive(Clone)]
pub struct LayerSnapshot {
    origin: Arc<Origin>,
    /// Newest first.
    pub frozen: Vec<Arc<LowerLayer>>,
    /// What had been committed by then. A commit replaces the file, so this one stays as it is.
    /// It is a hard link on the shelf, since an open file for each checkpoint would use up the descriptors.
    ledger: Option<Arc<LowerLayer>>,
}

/// What taking an image may use.
#[derive(Clone, Copy)]
pub struct Budget<'a> {
    pub shelf: &'a Arc<LayerStore>,
    /// The most bytes that it may add to the frozen layers.
    pub room: u64,
}

/// A layer that has taken another's place on disk, but not yet in the sandbox.
pub struct LayerSwap {
    pub new: Layer,
    /// Its top has moved to the shelf.
    pub old: Layer,
    _displaced: Option<Arc<LowerLayer>>,
}

impl LayerSwap {
    /// Puts the old layer back in its place.
    pub fn revert(self) -> io::Result<()> {
        self.new.directory().zip(self.old.directory()).map_or(Ok(()), |(new, old)| exchange(new, old))
    }
}

fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).context("replace the layer")
}

impl LayerSnapshot {
    /// Refuses if its workspace has gone.
    pub fn check(&self) -> Result<(), LayerError> {
        self.origin.open_workspace(Need::Read).map(drop)
    }

    /// A layer for another session, which is about to mount `workspace`.
    pub fn fork(
        &self,
        top: UpperLocation,
        workspace: &Path,
        shelf: &LayerStore,
    ) -> Result<Layer, LayerError> {
        if workspace != self.origin.workspace {
            let cause =
                format!("the link to the workspace {:?} now leads to {workspace:?}", self.origin.workspace);
            return Err(LayerError::Refused(cause));
        }
        let layer = self.start(top, shelf)?;
        if let Some((ledger, directory)) = self.open_ledger()?.zip(layer.directory()) {
            Ledger::duplicate(&ledger, directory)?;
        }
        Ok(layer)
    }

    fn open_ledger(&self) -> io::Result<Option<File>> {
        self.ledger.as_ref().map(|link| File::open(link.directory())).transpose().context("read the ledger")
    }

    fn start(&self, top: UpperLocation, shelf: &LayerStore) -> Result<Layer, LayerError> {
        let mut layer = Layer { origin: self.origin.clone(), top, frozen: self.frozen.clone() };
        let root = layer.open_workspace(Need::Read)?;
        let Some(directory) = layer.directory().map(Path::to_owned) else { return Ok(layer) };
        make_home(&directory, &if layer.frozen.is_empty() { root } else { layer.open_level(1)? })?;
        if !layer.frozen.is_empty() && !shelf.stacks_on(&layer.origin.workspace) {
            let walk = Walk::of_levels(&layer, &[], 1..layer.frozen.len() + 1)?;
            squash(walk, layer.origin.markers, &directory, u64::MAX)?;
            layer.frozen.clear();
        }
        layer.record()?;
        Ok(layer)
    }
}

impl Layer {
    /// An image of the frozen layers, if the top adds nothing to them.
    pub fn ready_image(&self, shelf: &Arc<LayerStore>) -> io::Result<Option<LayerSnapshot>> {
        let top = self.open_level(0)?;
        if !top.is_empty()? {
            return Ok(None);
        }
        let beneath = match self.frozen.first() {
            Some(_) => self.open_level(1)?.attributes()?,
            None => self.origin.root.clone(),
        };
        (top.attributes()? == beneath).then(|| self.image_of(self.frozen.clone(), shelf)).transpose()
    }

    fn image_of(&self, frozen: Vec<Arc<LowerLayer>>, shelf: &Arc<LayerStore>) -> io::Result<LayerSnapshot> {
        let mut ledger = None;
        if let Some(path) = self.directory().map(|directory| directory.join(ledger::FILE_NAME))
            && path.try_exists().context("read the ledger")?
        {
            let link = shelf.reserve().share(0);
            fs::hard_link(path, link.directory()).context("link the ledger")?;
            ledger = Some(link);
        }
        Ok(LayerSnapshot { origin: self.origin.clone(), frozen, ledger })
    }

    /// Whether frozen layers can lie between this one and its workspace.
    pub fn can_stack(&self, shelf: &LayerStore) -> bool {
        shelf.stacks_on(&self.origin.workspace)
    }

    /// Takes an image by copying the top, which stays in use. Nothing may write to it meanwhile.
    pub fn copy_image(&self, protected: &[PathBuf], budget: Budget) -> Result<LayerSnapshot, LayerError> {
        if self.directory().is_none() && !self.can_stack(budget.shelf) {
            return Err(LayerError::Refused(format!(
                "upper_root lies inside {:?}, so a checkpoint there takes `persist`",
                self.origin.workspace
            )));
        }
        Ok(self.image_of(
            self.squashed(0..1 + self.due_for_merging(budget.room), protected, budget)?,
            budget.shelf,
        )?)
    }

    /// Takes an image that an empty top can go on from. Nothing may write to the layer meanwhile,
    /// nor to its old top ever again, unless the swap is reverted.
    pub fn freeze(
        &self,
        surroundings: MountContext,
        budget: Budget,
    ) -> Result<(LayerSnapshot, LayerSwap), LayerError> {
        let Some(directory) = self.directory() else {
            let image = self.copy_image(surroundings.protected, budget)?;
            let new = image.start(self.top.clone(), budget.shelf)?;
            return Ok((image, LayerSwap { new, old: self.clone(), _displaced: None }));
        };
        detach(self, surroundings, Some(budget.room))?;
        let bytes = self.usage();
        let budget = Budget { room: budget.room.saturating_sub(bytes), ..budget };
        let mut frozen = match self.due_for_merging(budget.room) {
            0 => self.frozen.clone(),
            count => self.squashed(1..1 + count, surroundings.protected, budget)?,
        };
        // The new top is made where the old one will lie, so that one exchange moves both.
        let place = budget.shelf.reserve().share(bytes);
        frozen.insert(0, place.clone());
        let image = self.image_of(frozen.clone(), budget.shelf)?;
        let new = Self { origin: self.origin.clone(), top: UpperLocation::Disk(place.directory()), frozen };
        make_home(&place.directory(), &self.open_level(0)?)?;
        new.record()?;
        if image.ledger.is_some() {
            Ledger::share(directory, &place.directory())?;
        }
        Ok((image, self.hand_over(new, place)?))
    }

    /// How many of the newest frozen layers to merge before another is added. A layer joins only
    /// those that together are at least half its size, so a large one is seldom copied, and only
    /// if there is `room`.
    fn due_for_merging(&self, room: u64) -> usize {
        if self.frozen.len() < MAX_FROZEN {
            return 0;
        }
        let mut merged = 0;
        let joins = |(index, layer): &(usize, &Arc<LowerLayer>)| {
            let before = merged;
            merged += layer.bytes();
            *index < 2 || layer.bytes() <= 2 * before && merged <= room
        };
        self.frozen.iter().enumerate().take_while(joins).count()
    }

    /// The frozen layers, with one new one in place of `levels`.
    fn squashed(
        &self,
        levels: Range<usize>,
        protected: &[PathBuf],
        Budget { shelf, room }: Budget,
    ) -> Result<Vec<Arc<LowerLayer>>, LayerError> {
        let (place, rest) = (shelf.reserve(), &self.frozen[levels.end - 1..]);
        let upper = place.directory().join(UPPER);
        fs::create_dir_all(&upper).context("make a layer")?;
        squash(Walk::of_levels(self, protected, levels)?, self.origin.markers, &place.directory(), room)?;
        Ok([&[place.share(tree::usage(&upper))], rest].concat())
    }

    /// Starts again from `image`, and remembers what was committed since.
    pub fn roll_back(&self, image: &LayerSnapshot, shelf: &Arc<LayerStore>) -> Result<LayerSwap, LayerError> {
        let Some(directory) = self.directory() else {
            let new = image.start(self.top.clone(), shelf)?;
            return Ok(LayerSwap { new, old: self.clone(), _displaced: None });
        };
        let place = shelf.reserve().share(0);
        let new = image.start(UpperLocation::Disk(place.directory()), shelf)?;
        let mut ledger = Ledger::load(directory)?;
        if !ledger.is_blank() {
            ledger.rewind(Walk::new(&new, &[])?, &Ledger::read(image.open_ledger()?.as_ref())?)?;
            ledger.write_first(&place.directory())?;
        }
        Ok(self.hand_over(new, place)?)
    }

    /// Starts again from the workspace as it is now.
    pub fn empty(&self, shelf: &Arc<LayerStore>) -> io::Result<LayerSwap> {
        let place = shelf.reserve().share(0);
        let new = Self::create(
            UpperLocation::Disk(place.directory()),
            &self.origin.workspace,
            self.origin.covered.clone(),
        )?;
        Ledger::after_reset(self.directory()).write_first(&place.directory())?;
        self.hand_over(new, place)
    }

    /// Gives this layer's place to `fresh`, which another sandbox has mounted, and takes its place.
    pub fn replace_with(&self, fresh: Self) -> io::Result<LayerSwap> {
        if let Some(directory) = fresh.directory() {
            Ledger::after_reset(self.directory()).write_first(directory)?;
        }
        self.exchange_with(fresh)
    }

    fn hand_over(&self, new: Self, place: Arc<LowerLayer>) -> io::Result<LayerSwap> {
        Ok(LayerSwap { _displaced: Some(place), ..self.exchange_with(new)? })
    }

    fn exchange_with(&self, mut new: Self) -> io::Result<LayerSwap> {
        let mut old = self.clone();
        if let (UpperLocation::Disk(ours), UpperLocation::Disk(theirs)) = (&mut old.top, &mut new.top) {
            exchange(ours, theirs)?;
            std::mem::swap(ours, theirs);
        }
        Ok(LayerSwap { new, old, _displaced: None })
    }
}

/// A volatile overlay leaves a mark that keeps its layer from being mounted again.
pub fn allow_remount(directory: &Path) -> io::Result<()> {
    remove_tree(&directory.join(WORK).join(WORK))
}
