//! Polls a connection again at once if it has woken itself.
//!
//! hyper does that whenever it passes a request's body on. tokio takes it for a yield, and wakes another
//! thread, which on a virtual machine costs a tenth of a short request.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Wake, Waker};

use futures_util::task::AtomicWaker;

const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;

#[derive(Default)]
struct Relay {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.compare_exchange(POLLING, WOKEN, SeqCst, SeqCst) == Err(IDLE) {
            self.task.wake();
        }
    }
}

/// It polls only once more in each turn, so a future that means to yield still does.
pub async fn repoll_on_self_wake<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let relay = Arc::<Relay>::default();
    let waker = Waker::from(relay.clone());
    poll_fn(|task| {
        relay.task.register(task.waker());
        let mut context = Context::from_waker(&waker);
        relay.state.store(POLLING, SeqCst);
        let polled = future.as_mut().poll(&mut context);
        let was_woken = relay.state.swap(IDLE, SeqCst) == WOKEN;
        if was_woken && polled.is_pending() { future.as_mut().poll(&mut context) } else { polled }
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::task::Poll;

    use futures_util::FutureExt;

    use super::*;

    fn waking_itself(mut times: usize) -> impl Future<Output = ()> {
        poll_fn(move |context| {
            let Some(left) = times.checked_sub(1) else { return Poll::Ready(()) };
            times = left;
            context.waker().wake_by_ref();
            Poll::Pending
        })
    }

    #[tokio::test]
    async fn one_self_wake_takes_no_second_turn_and_more_are_not_lost() {
        assert!(repoll_on_self_wake(waking_itself(1)).now_or_never().is_some());
        assert!(repoll_on_self_wake(waking_itself(2)).now_or_never().is_none());
        repoll_on_self_wake(waking_itself(9)).await;
    }
}
