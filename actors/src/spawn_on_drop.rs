//! Work that its holder may begin, and that then goes on as a task of its own.

use std::panic::AssertUnwindSafe;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

/// Dropping it spawns what is left of the work, even if the holder was cancelled. The runtime starts that on
/// the same thread, after the holder's turn. So work that the sender of a reply drops cannot delay the reply.
pub struct SpawnOnDrop(Option<BoxFuture<'static, ()>>);

impl SpawnOnDrop {
    /// As in a task, a panic ends only the work.
    pub fn new(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Some(AssertUnwindSafe(work).catch_unwind().map(drop).boxed()))
    }

    /// For work that is dropped by the sender of a reply. The kernel tends to wake a local client on the
    /// sender's core, where it would wait for that work.
    pub fn after_reply(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::new(async {
            std::thread::yield_now();
            work.await;
        })
    }

    /// Does the work in the caller's task until `event` has happened, which saves two switches between tasks.
    pub async fn run_until<T>(mut self, mut event: impl Future<Output = T> + Unpin) -> T {
        let poll = |context: &mut Context| -> Poll<T> {
            self.0.take_if(|work| work.poll_unpin(context).is_ready());
            event.poll_unpin(context)
        };
        std::future::poll_fn(poll).await
    }
}

impl Drop for SpawnOnDrop {
    fn drop(&mut self) {
        if let (Some(work), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(work);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn work_goes_on_after_its_event_and_after_its_holder_is_cancelled() {
        for has_event in [true, false] {
            let (begun, event) = oneshot::channel();
            let (go_on, may_go_on) = oneshot::channel();
            let (done, is_done) = oneshot::channel();
            let work = SpawnOnDrop::new(async move {
                let _unsent = if has_event { begun.send(()).err().and(None) } else { Some(begun) };
                done.send(may_go_on.await).unwrap();
            });
            assert_eq!(work.run_until(event).now_or_never().is_some(), has_event);
            go_on.send(7).unwrap();
            assert_eq!(is_done.await, Ok(Ok(7)));
        }
    }

    #[tokio::test]
    async fn a_panic_does_not_reach_the_holder() {
        let (begun, event) = oneshot::channel::<()>();
        let work = SpawnOnDrop::new(async move {
            let _begun = begun;
            panic!("asked to panic");
        });
        assert!(work.run_until(event).await.is_err());
    }
}
