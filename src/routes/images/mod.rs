//! `/v1/images`: the stored images. This file has their rows of the route table.

mod archives;
mod transfers;

use std::sync::Arc;

use execd_api::{Time, Timestamped, images as api, paths};
use execd_images::Listed;
use hyper::StatusCode;
use serde_json::json;
use warp::Filter;

use super::{body, with};
use crate::App;
use crate::http::request::{Query, query};
use crate::http::{Answer, Group, Operation, Route, done, json_reply};

const NO_SOURCE: &str = "There is no such image or snapshot";
const MALFORMED: &str = "A parameter is missing or malformed";

pub fn routes(app: &Arc<App>) -> Group {
    let load = query().and(with(app)).and(warp::body::stream()).then(archives::load);
    let routes = vec![
        Route::get(paths::IMAGES, with(app).then(list), |doc| {
            doc.id("listImages")
                .summary("List the stored images")
                .json::<api::ImageList>(200, "Sorted by `uri`")
        }),
        Route::delete(paths::IMAGES, query().and(with(app)).then(remove), |doc| {
            doc.id("deleteImage")
                .summary("Drop an image's name")
                .required_query("uri", "Its reference")
                .status(200, "The name is gone. Its layers go when nothing uses them")
                .status(400, MALFORMED)
                .status(404, "There is no such image")
        }),
        Route::post(paths::PULL_IMAGE, query().and(body(app)).and(with(app)).then(transfers::pull), |doc| {
            transfer(doc)
                .id("pullImage")
                .summary("Pull an image from its registry")
                .description("The pull goes on if the client hangs up.")
                .body::<api::PullRequest>()
        }),
        Route::post(paths::PUSH_IMAGE, query().and(body(app)).and(with(app)).then(transfers::push), |doc| {
            transfer(doc)
                .id("pushImage")
                .summary("Push an image or a snapshot to a registry")
                .description("Hanging up stops the push.")
                .body::<api::PushRequest>()
                .status(404, NO_SOURCE)
        }),
        Route::post(paths::LOAD_IMAGE, load, |doc| {
            doc.id("loadImage")
                .summary("Store the images in a `docker save` or OCI archive, plain or compressed")
                .query::<String>("uri", "The name that the image gets. By default, the one in the archive")
                .binary_body()
                .json::<api::ImageList>(200, "What was stored")
                .status(400, "The archive is damaged, names no image, or holds one that cannot run here")
                .status(413, "An image is past a limit")
        }),
        Route::get(paths::SAVE_IMAGE, query().and(with(app)).then(archives::save), |doc| {
            let text = "An OCI archive. If reading fails part way, the connection is cut";
            doc.id("saveImage")
                .summary("Download an image or a snapshot")
                .required_query("source", "An image's reference, or a snapshot's id or name")
                .query::<String>("uri", "The name that it has in the archive. By default, an image's own")
                .response(200, json!({ "description": text, "content": { "application/x-tar": {} } }))
                .status(400, MALFORMED)
                .status(404, NO_SOURCE)
        }),
    ];
    Group::new("images", routes)
        .describe(|doc| doc.status(500, "I/O failed").status(503, "The state directory cannot be used"))
}

fn transfer(doc: Operation) -> Operation {
    doc.sse()
        .events::<Timestamped<api::TransferEvent>>(200, "The progress of each layer, and then the outcome")
        .status(403, "`allowed_images` or `allowed_registries` forbids it, or the caller is a session")
}

fn list_reply(images: Vec<Listed>) -> Answer {
    let describe = |image: Listed| api::Image {
        uri: image.uri,
        digest: image.digest.to_string(),
        size_bytes: image.size_bytes,
        last_used_at: Time(image.last_used_at),
    };
    Ok(json_reply(StatusCode::OK, &api::ImageList { images: images.into_iter().map(describe).collect() }))
}

async fn list(app: Arc<App>) -> Answer {
    list_reply(app.sessions.images().list()?)
}

async fn remove(query: Query, app: Arc<App>) -> Answer {
    app.sessions.remove_image(query.required("uri")?).await?;
    done()
}
