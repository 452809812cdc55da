//! Sends an actor a message that it answers.

use ractor::{ActorRef, Message, RpcReplyPort};
use tokio::sync::oneshot;

/// Sends the message at once, whether or not the answer is awaited. The answer is an error if the
/// actor has stopped or drops the reply port.
pub fn ask<M: Message, T>(
    actor: &ActorRef<M>,
    message: impl FnOnce(RpcReplyPort<T>) -> M,
) -> oneshot::Receiver<T> {
    let (reply, answer) = oneshot::channel();
    let _ = actor.cast(message(reply.into()));
    answer
}
