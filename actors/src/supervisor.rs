//! The root of the supervision tree. A child that ends or panics never disturbs another.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::oneshot;

use crate::supervised::Supervised;

/// The first restart is immediate. The second waits this long, and each further one twice as long.
const MIN_RESTART_DELAY: Duration = Duration::from_millis(50);
/// An actor that has run for this long counts as healthy again.
const MAX_RESTART_DELAY: Duration = Duration::from_secs(5);

/// What to do after a child has panicked or failed.
type Recovery = Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()> + Send>> + Send>;

#[derive(Clone)]
pub struct Supervisor(ActorRef<(ActorId, Recovery)>);

impl Supervisor {
    pub async fn start() -> io::Result<Self> {
        Ok(Self(Actor::spawn(None, Root, ()).await.map_err(io::Error::other)?.0))
    }

    /// Starts a child, whose state is dropped as soon as it stops. If it panics or fails, `recover` runs.
    pub async fn spawn<A: Actor, F: Future<Output = ()> + Send + 'static>(
        &self,
        actor: A,
        arguments: A::Arguments,
        recover: impl FnOnce() -> F + Send + 'static,
    ) -> io::Result<ActorRef<A::Msg>> {
        let actor = Supervised(actor);
        let (child, _) =
            Actor::spawn_linked(None, actor, arguments, self.0.get_cell()).await.map_err(io::Error::other)?;
        let _ = self.0.cast((child.get_id(), Box::new(move || Box::pin(recover()))));
        Ok(child)
    }

    /// Starts a child from `make`, and another whenever that one fails or does not start. `started`
    /// is given each. This returns after the first attempt.
    pub async fn keep_running<A: Actor>(
        &self,
        make: Arc<dyn Fn() -> (A, A::Arguments) + Send + Sync>,
        started: Arc<dyn Fn(ActorRef<A::Msg>) + Send + Sync>,
    ) {
        let supervisor = self.clone();
        let (attempted, first_attempt) = oneshot::channel::<()>();
        let mut attempted = Some(attempted);
        tokio::spawn(async move {
            let mut delay = Duration::ZERO;
            loop {
                let began = Instant::now();
                let (actor, arguments) = make();
                let (failed, failure) = oneshot::channel();
                let report = async move || {
                    let _ = failed.send(());
                };
                let spawned = supervisor.spawn(actor, arguments, report).await.map(&*started);
                drop(attempted.take());
                match spawned {
                    Ok(()) => {
                        // The sender is dropped if the actor was asked to stop.
                        let Ok(()) = failure.await else { return };
                    }
                    Err(error) => {
                        tracing::error!(%error, actor = std::any::type_name::<A>(), "an actor does not start");
                    }
                }
                if began.elapsed() > MAX_RESTART_DELAY {
                    delay = Duration::ZERO;
                }
                tokio::time::sleep(delay).await;
                delay = (delay * 2).clamp(MIN_RESTART_DELAY, MAX_RESTART_DELAY);
            }
        });
        let _ = first_attempt.await;
    }
}

enum Child {
    Running(Recovery),
    /// Supervision events overtake messages, so a child's end can be heard of before its start.
    Ended {
        failed: bool,
    },
}

struct Root;

impl Actor for Root {
    type Msg = (ActorId, Recovery);
    type State = HashMap<ActorId, Child>;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Self::Msg>, (): ()) -> Result<Self::State, ActorProcessingErr> {
        Ok(HashMap::new())
    }

    async fn handle(
        &self,
        _: ActorRef<Self::Msg>,
        (id, recovery): Self::Msg,
        children: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        record_child(children, id, Child::Running(recovery));
        Ok(())
    }

    // The default would stop this actor, and so every other child.
    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Self::Msg>,
        event: SupervisionEvent,
        children: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        match event {
            SupervisionEvent::ActorTerminated(child, ..) => {
                record_child(children, child.get_id(), Child::Ended { failed: false })
            }
            SupervisionEvent::ActorFailed(child, error) => {
                tracing::error!(%error, "an actor failed");
                record_child(children, child.get_id(), Child::Ended { failed: true });
            }
            _ => {}
        }
        Ok(())
    }
}

/// Pairs a child's start with its end, whichever is reported first, and recovers from a failure.
fn record_child(children: &mut HashMap<ActorId, Child>, id: ActorId, report: Child) {
    match (children.remove(&id), report) {
        (None, report) => {
            children.insert(id, report);
        }
        (Some(Child::Running(recover)), Child::Ended { failed: true })
        | (Some(Child::Ended { failed: true }), Child::Running(recover)) => {
            tokio::spawn(recover());
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use ractor::RpcReplyPort;
    use tokio::sync::mpsc;

    use super::*;

    /// Answers a port, and panics at `None`.
    struct Fragile;

    impl Actor for Fragile {
        type Msg = Option<RpcReplyPort<()>>;
        type State = ();
        type Arguments = ();

        async fn pre_start(&self, _: ActorRef<Self::Msg>, (): ()) -> Result<(), ActorProcessingErr> {
            Ok(())
        }

        async fn handle(
            &self,
            _: ActorRef<Self::Msg>,
            port: Self::Msg,
            (): &mut (),
        ) -> Result<(), ActorProcessingErr> {
            Ok(port.expect("asked to panic").send(())?)
        }
    }

    /// Fails to start, or panics in doing so, as it is told.
    struct Unstartable;

    impl Actor for Unstartable {
        type Msg = ();
        type State = ();
        type Arguments = usize;

        async fn pre_start(&self, _: ActorRef<()>, attempt: usize) -> Result<(), ActorProcessingErr> {
            assert_ne!(attempt, 1, "asked to panic");
            if attempt < 3 { Err("asked to fail".into()) } else { Ok(()) }
        }
    }

    #[tokio::test]
    async fn an_actor_that_does_not_start_is_tried_again_after_longer_and_longer_delays() {
        let supervisor = Supervisor::start().await.unwrap();
        let (announce, mut started) = mpsc::unbounded_channel();
        let attempts = AtomicUsize::new(0);
        let make = move || (Unstartable, attempts.fetch_add(1, Relaxed));
        let began = Instant::now();
        supervisor.keep_running(Arc::new(make), Arc::new(move |child| announce.send(child).unwrap())).await;
        started.recv().await.unwrap();
        assert!(began.elapsed() >= MIN_RESTART_DELAY * 3);
    }

    /// Keeps its argument as its state.
    struct Keeper;

    impl Actor for Keeper {
        type Msg = ();
        type State = Arc<()>;
        type Arguments = Arc<()>;

        async fn pre_start(&self, _: ActorRef<()>, state: Arc<()>) -> Result<Arc<()>, ActorProcessingErr> {
            Ok(state)
        }
    }

    #[tokio::test]
    async fn a_stopped_actor_does_not_leave_its_state_to_the_supervisor() {
        /// Never handles a supervision event, so it keeps whatever one carries.
        struct Stuck;

        impl Actor for Stuck {
            type Msg = (ActorId, Recovery);
            type State = ();
            type Arguments = ();

            async fn pre_start(&self, _: ActorRef<Self::Msg>, (): ()) -> Result<(), ActorProcessingErr> {
                Ok(())
            }

            async fn post_start(
                &self,
                _: ActorRef<Self::Msg>,
                (): &mut (),
            ) -> Result<(), ActorProcessingErr> {
                std::future::pending().await
            }
        }

        let supervisor = Supervisor(Actor::spawn(None, Stuck, ()).await.unwrap().0);
        let state = Arc::new(());
        let child = supervisor.spawn(Keeper, state.clone(), async || {}).await.unwrap();
        child.stop_and_wait(None, None).await.unwrap();
        assert_eq!(Arc::strong_count(&state), 1);
    }

    #[tokio::test]
    async fn a_panic_restarts_its_actor_and_spares_the_others() {
        let supervisor = Supervisor::start().await.unwrap();
        let sibling = supervisor.spawn(Fragile, (), async || {}).await.unwrap();
        let (announce, mut started) = mpsc::unbounded_channel();
        supervisor
            .keep_running(Arc::new(|| (Fragile, ())), Arc::new(move |child| announce.send(child).unwrap()))
            .await;
        for _ in 0..2 {
            started.recv().await.unwrap().cast(None).unwrap();
        }
        for actor in [started.recv().await.unwrap(), sibling] {
            assert!(actor.call(Some, None).await.unwrap().is_success());
        }
    }
}
