//! Event streams: how output and outcomes go over the wire, for every route that streams.

mod encoder;
mod frames;
mod id;
mod lines;
mod output_stream;

use std::convert::Infallible;

use bytes::Bytes;
use execd_api::Event;
use execd_shell::Outcome;
use futures_util::{Stream, StreamExt, stream};
use hyper::header::{CACHE_CONTROL, CONNECTION, CONTENT_TYPE, HeaderName, HeaderValue};
use serde::Serialize;
use warp::Reply;
use warp::reply::Response;

pub use self::encoder::OutputEncoder;
pub use self::frames::Frames;
pub use self::id::EventId;
pub use self::lines::LineSplitter;
pub use self::output_stream::OutputSource;
use self::output_stream::{OutputEnd, OutputStream};
use super::reply_body::Producer;

/// Streams `init`, then each batch of events from `source` until it ends, with pings in between.
pub fn pinged_stream<E: Serialize>(
    mut frames: Frames,
    init: Event,
    source: impl Stream<Item = Vec<E>> + Send + Sync + 'static,
) -> Response {
    let pings = frames.start(Some(init));
    let opening = frames.take();
    let rest =
        stream::unfold((Box::pin(source), frames, pings), |(mut source, mut frames, mut pings)| async {
            tokio::select! {
                // The source comes first, so that no ping follows the last event.
                biased;
                events = source.next() => events?.iter().for_each(|event| frames.write(event)),
                _ = pings.tick() => frames.ping(),
            }
            Some((frames.take(), (source, frames, pings)))
        });
    event_stream(stream::iter([opening]).chain(rest))
}

/// Streams `init`, which a resumed stream lacks, then a process's output with pings in between, and
/// then `last_event`.
pub fn output_stream(
    init: impl Into<Option<Event>>,
    source: impl OutputSource,
    mut encoder: OutputEncoder,
    last_event: impl FnOnce(Outcome) -> Event + Send + Sync + 'static,
) -> Response {
    let pings = encoder.frames.start(init.into());
    let opening = encoder.frames.take();
    let output = OutputStream::new(source, encoder, pings);
    let rest = stream::unfold(Some((output, last_event)), |state| async move {
        let (mut output, last_event) = state?;
        let end = output.advance().await;
        let frames = &mut output.encoder.frames;
        match end {
            None => return Some((frames.take(), Some((output, last_event)))),
            Some(OutputEnd::Finished(outcome)) => {
                frames.event_id = frames.event_id.map(|_| EventId::End);
                frames.write(&last_event(outcome));
            }
            Some(OutputEnd::Expired) => {
                frames
                    .write(&Event::error("OutputExpired", "this reader fell behind the output that is kept"));
            }
        }
        Some((frames.take(), None))
    });
    event_stream(stream::iter([opening]).chain(rest))
}

/// The reply that carries frames, with no pings of its own.
pub fn event_stream(frames: impl Stream<Item = Bytes> + Send + Sync + 'static) -> Response {
    let mut response = warp::reply::stream(frames.map(Ok::<_, Infallible>)).into_response();
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        (CONNECTION, "keep-alive"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response.extensions_mut().insert(Producer::Events);
    response
}
