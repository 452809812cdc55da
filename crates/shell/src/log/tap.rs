//! The queue through which one reader gets output as it is read, and holds back the writer.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

pub fn channel<T>() -> (Tap<T>, TapReader<T>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let state = Arc::<TapState>::default();
    (Tap { sender, state: state.clone() }, TapReader { receiver, state })
}

#[derive(Default)]
struct TapState {
    unread: AtomicUsize,
    item_read: Notify,
    replaced: CancellationToken,
}

/// The writing end. The writer bounds the queue, by waiting before it reads more output.
#[derive(Clone)]
pub struct Tap<T> {
    sender: mpsc::UnboundedSender<T>,
    state: Arc<TapState>,
}

impl<T> Tap<T> {
    /// Returns false if the reader has gone.
    pub fn send(&self, item: T) -> bool {
        self.state.unread.fetch_add(1, SeqCst);
        self.sender.send(item).is_ok()
    }

    pub fn unread(&self) -> usize {
        self.state.unread.load(SeqCst)
    }

    pub fn is_open(&self) -> bool {
        !self.sender.is_closed()
    }

    /// Waits until the reader takes an item, goes or is replaced. It may also return early.
    pub async fn changed(&self) {
        tokio::select! {
            biased;
            () = self.state.item_read.notified() => {}
            () = self.sender.closed() => {}
            () = self.state.replaced.cancelled() => {}
        }
    }

    pub fn mark_replaced(self) {
        self.state.replaced.cancel();
    }
}

pub struct TapReader<T> {
    receiver: mpsc::UnboundedReceiver<T>,
    state: Arc<TapState>,
}

impl<T> TapReader<T> {
    /// `None` once the writing end is dropped and the queue is empty. This is cancel safe.
    pub async fn next(&mut self) -> Option<T> {
        let item = self.receiver.recv().await?;
        self.state.unread.fetch_sub(1, SeqCst);
        self.state.item_read.notify_one();
        Some(item)
    }

    pub fn replaced(&self) -> CancellationToken {
        self.state.replaced.clone()
    }
}
