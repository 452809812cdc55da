//! How far each layer of a pull or a push has come.

use std::sync::Arc;

use tokio::sync::watch;

use crate::Digest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerState {
    Waiting,
    Transferring,
    Done,
    /// The other side had it already.
    Present,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerProgress {
    pub digest: Digest,
    pub state: LayerState,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

/// It keeps only the latest state, so a slow reader costs nothing.
#[derive(Clone)]
pub struct Progress {
    layers: watch::Sender<Vec<LayerProgress>>,
    count_bytes: Arc<dyn Fn(u64) + Send + Sync>,
}

impl Progress {
    /// `count_bytes` is told of all that is transferred.
    pub fn new(count_bytes: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { layers: watch::Sender::new(Vec::new()), count_bytes: Arc::new(count_bytes) }
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<LayerProgress>> {
        self.layers.subscribe()
    }

    /// Starts afresh with these digests and sizes, and gives a reporter for each.
    pub(super) fn begin(&self, layers: impl Iterator<Item = (Digest, u64)>) -> Vec<Reporter> {
        let waiting = |(digest, total_bytes)| LayerProgress {
            digest,
            state: LayerState::Waiting,
            done_bytes: 0,
            total_bytes,
        };
        let layers: Vec<_> = layers.map(waiting).collect();
        let reporters = (0..layers.len()).map(|index| Reporter { progress: self.clone(), index }).collect();
        self.layers.send_replace(layers);
        reporters
    }
}

/// Reports on one layer.
#[derive(Clone)]
pub struct Reporter {
    progress: Progress,
    index: usize,
}

impl Reporter {
    fn update(&self, change: impl FnOnce(&mut LayerProgress)) {
        self.progress.layers.send_modify(|layers| {
            if let Some(layer) = layers.get_mut(self.index) {
                change(layer);
            }
        });
    }

    pub fn set(&self, state: LayerState) {
        self.update(|layer| {
            layer.state = state;
            let is_whole = matches!(state, LayerState::Done | LayerState::Present);
            layer.done_bytes = if is_whole { layer.total_bytes } else { 0 };
        });
    }

    pub fn advance(&self, bytes: usize) {
        (self.progress.count_bytes)(bytes as u64);
        self.update(|layer| layer.done_bytes += bytes as u64);
    }

    pub fn done_bytes(&self) -> u64 {
        self.progress.layers.borrow().get(self.index).map_or(0, |layer| layer.done_bytes)
    }
}
