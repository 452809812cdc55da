//! Lets tests cause a panic at a named place. A release build has none of this.
//!
//! A place panics once for each file of its name in the directory that `EXECD_TRIPWIRES` names.

#[cfg(not(debug_assertions))]
#[inline(always)]
pub fn pass(_place: &str) {}

#[cfg(debug_assertions)]
pub(crate) use armed::Wired;
#[cfg(debug_assertions)]
pub use armed::pass;

#[cfg(debug_assertions)]
mod armed {
    use std::ffi::OsString;
    use std::path::Path;
    use std::sync::LazyLock;

    use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};

    static DIRECTORY: LazyLock<Option<OsString>> = LazyLock::new(|| std::env::var_os("EXECD_TRIPWIRES"));

    pub fn pass(place: &str) {
        let is_set = |directory| std::fs::remove_file(Path::new(directory).join(place)).is_ok();
        assert!(!DIRECTORY.as_ref().is_some_and(is_set), "a test tripped {place}");
    }

    /// Passes a place named after the actor's type before each message.
    pub struct Wired<A>(pub A);

    type Outcome<T = ()> = Result<T, ActorProcessingErr>;

    impl<A: Actor> Actor for Wired<A> {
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
            pass(std::any::type_name::<A>().rsplit("::").next().unwrap_or_default());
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
}
