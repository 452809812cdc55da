//! Gives every actor a failpoint. A release build has none of this.

use execd_sys::failpoint;
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};

/// Hits a failpoint that is named after the actor's type before each message.
pub struct WithFailpoint<A>(pub A);

type Outcome<T = ()> = Result<T, ActorProcessingErr>;

impl<A: Actor> Actor for WithFailpoint<A> {
    type Msg = A::Msg;
    type State = A::State;
    type Arguments = A::Arguments;

    async fn pre_start(&self, myself: ActorRef<A::Msg>, arguments: A::Arguments) -> Outcome<A::State> {
        self.0.pre_start(myself, arguments).await
    }

    async fn post_start(&self, myself: ActorRef<A::Msg>, state: &mut A::State) -> Outcome {
        self.0.post_start(myself, state).await
    }

    async fn post_stop(&self, myself: ActorRef<A::Msg>, state: &mut A::State) -> Outcome {
        self.0.post_stop(myself, state).await
    }

    async fn handle(&self, myself: ActorRef<A::Msg>, message: A::Msg, state: &mut A::State) -> Outcome {
        failpoint::hit(std::any::type_name::<A>().rsplit("::").next().unwrap_or_default());
        self.0.handle(myself, message, state).await
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<A::Msg>,
        event: SupervisionEvent,
        state: &mut A::State,
    ) -> Outcome {
        self.0.handle_supervisor_evt(myself, event, state).await
    }
}
