//! What the supervisor adds to every actor: a failpoint, and a prompt drop of its state.

use execd_sys::failpoint;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};

pub struct Supervised<A>(pub A);

type Handled<T = ()> = Result<T, ActorProcessingErr>;

const RUNNING: &str = "an actor has its state until post_stop";

/// The last name in the actor's type, such as `Pool`, or `Gc` for `Periodic<Gc>`.
fn failpoint_name<A>() -> &'static str {
    std::any::type_name::<A>().rsplit("::").next().unwrap_or_default().trim_end_matches('>')
}

impl<A: Actor> Actor for Supervised<A> {
    type Msg = A::Msg;
    type State = Option<A::State>;
    type Arguments = A::Arguments;

    async fn pre_start(&self, myself: ActorRef<A::Msg>, arguments: A::Arguments) -> Handled<Self::State> {
        self.0.pre_start(myself, arguments).await.map(Some)
    }

    async fn post_start(&self, myself: ActorRef<A::Msg>, state: &mut Self::State) -> Handled {
        self.0.post_start(myself, state.as_mut().expect(RUNNING)).await
    }

    /// ractor sends a stopped actor's state to the supervisor, which would drop it some time after
    /// `stop_and_wait` has returned. Dropping it here frees its reservations and processes before that.
    async fn post_stop(&self, myself: ActorRef<A::Msg>, state: &mut Self::State) -> Handled {
        let stopped = self.0.post_stop(myself, state.as_mut().expect(RUNNING)).await;
        *state = None;
        stopped
    }

    async fn handle(&self, myself: ActorRef<A::Msg>, message: A::Msg, state: &mut Self::State) -> Handled {
        if cfg!(debug_assertions) {
            failpoint::hit(failpoint_name::<A>());
        }
        self.0.handle(myself, message, state.as_mut().expect(RUNNING)).await
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<A::Msg>,
        event: SupervisionEvent,
        state: &mut Self::State,
    ) -> Handled {
        self.0.handle_supervisor_evt(myself, event, state.as_mut().expect(RUNNING)).await
    }
}
