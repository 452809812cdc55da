//! The image store: what it makes of layers and archives, and what is left after a failure.

mod archives;
mod bad_input;
mod recovery;
mod unpacking;

use std::path::Path;

use serde_json::json;

use crate::support::{Builder, Daemon, eventually, host};

/// Without a pool, no waiting sandbox holds an image.
fn builder() -> Builder {
    Daemon::builder().env("EXECD_POOL_SIZE", "0")
}

/// Calls `look` with the host's path to what a new session on the image sees as `/`.
fn in_root<T>(daemon: &Daemon, image: &str, look: impl FnOnce(&Path) -> T) -> T {
    let earlier = daemon.descendants_named("execd-init");
    let session = daemon.create(json!({ "image": image }));
    let init = daemon.descendants_named("execd-init").into_iter().find(|pid| !earlier.contains(pid));
    let seen = look(Path::new(&format!("/proc/{}/root/", init.unwrap())));
    session.delete("?purge=true").json(200);
    seen
}

/// What `code` prints on the host, in the root of a session on the image.
fn shown(daemon: &Daemon, image: &str, code: &str) -> String {
    in_root(daemon, image, |root| host(root, code))
}

/// Each image's name, without the registry that a short name gets.
fn names(daemon: &Daemon) -> Vec<String> {
    let list = daemon.get("/v1/images").json(200);
    let uris = list["images"].as_array().unwrap().iter().map(|image| image["uri"].as_str().unwrap());
    uris.map(|uri| uri.trim_start_matches("docker.io/library/").into()).collect()
}

fn remove(daemon: &Daemon, name: &str) {
    daemon.delete(&format!("/v1/images?uri={name}")).json(200);
}

/// How many names, records, blobs and unpacked layers are on disk.
fn counts(daemon: &Daemon) -> [usize; 4] {
    // Only the daemon's mount namespace may have the store, and the daemon may just have been killed.
    let store = daemon.path("state/images");
    let in_namespace =
        Path::new(&format!("/proc/{}/root", daemon.pid())).join(store.strip_prefix("/").unwrap());
    ["names", "records", "blobs", "layers"].map(|kind| {
        let entries = in_namespace.join(kind).read_dir().or_else(|_| store.join(kind).read_dir());
        let paths = entries.unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_none_or(|extension| extension != "flushed")).count()
    })
}

/// Files are removed after the reply.
#[track_caller]
fn wait_for_counts(daemon: &Daemon, expected: [usize; 4]) {
    eventually(&format!("the store has {expected:?} entries"), || counts(daemon) == expected);
}
