//! Loading, naming, saving and removing images.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{builder, counts, names, remove, shown, wait_for_counts};
use crate::support::images::{TestImage, archive_of, gzip, layer};
use crate::support::{Daemon, Reply, host, test_image};

fn load_unnamed(daemon: &Daemon, archive: &[u8]) -> Reply {
    daemon.request("POST", "/v1/images/load", &[], archive)
}

/// An archive as `docker save` writes it, with one layer in each image.
fn docker_archive(images: &[(Value, &str)]) -> Vec<u8> {
    let mut files = Vec::new();
    let mut listing = Vec::new();
    for (index, (tags, entries)) in images.iter().enumerate() {
        let [config, tar] = ["config", "layer.tar"].map(|name| format!("{index}/{name}"));
        listing.push(json!({ "Config": config, "RepoTags": tags, "Layers": [tar] }));
        files.extend([(config, TestImage::of(&[*entries]).config.to_string().into()), (tar, layer(entries))]);
    }
    // As an editor on Windows would save it.
    let listing = format!("\u{feff}{:#}\n\n", json!(listing)).replace('\n', "\r\n");
    files.push(("./manifest.json".into(), listing.into()));
    archive_of(files)
}

#[test]
fn an_archive_names_its_images_or_is_given_a_name() {
    let daemon = builder().start();
    let two = docker_archive(&[(json!(["a:1", "a:2"]), "file f text=a"), (json!(["b:1"]), "file f text=b")]);
    daemon.try_load("both", &two).assert_error(400, "INVALID_IMAGE", "several images");
    assert_eq!(load_unnamed(&daemon, &two).json(200)["images"].as_array().unwrap().len(), 3);
    load_unnamed(&daemon, &fs::read(test_image("busybox-docker.tar")).unwrap()).json(200);
    for unnamed in [docker_archive(&[(Value::Null, "file f")]), TestImage::of(&["file f"]).archive()] {
        load_unnamed(&daemon, &unnamed).assert_error(400, "INVALID_IMAGE", "give it a name with `uri`");
        daemon.load("given", &unnamed);
    }
    assert_eq!(names(&daemon), ["a:1", "a:2", "b:1", "busybox:latest", "given:latest"]);
    assert_eq!(["a:2", "b:1"].map(|name| shown(&daemon, name, "cat f")), ["a", "b"]);
    daemon.delete("/v1/images?uri=c:1").assert_error(404, "IMAGE_NOT_FOUND", "c:1");
}

#[test]
fn an_archive_may_be_compressed() {
    let daemon = builder().start();
    let plain = TestImage::of(&["file f text=hello"]).archive();
    let (head, tail) = plain.split_at(700);
    let digest = daemon.load("app", &plain)["digest"].take();
    let in_members = [gzip(head), gzip(tail)].concat();
    let padded = [gzip(&plain), vec![0; 9000]].concat();
    for packed in [gzip(&plain), in_members, padded, zstd::encode_all(plain.as_slice(), 1).unwrap()] {
        assert_eq!(daemon.load("app", &packed)["digest"], digest);
    }
    wait_for_counts(&daemon, [1; 4]);
}

#[test]
fn a_saved_image_keeps_its_digest_and_other_tools_read_it() {
    let daemon = builder().start();
    let image =
        TestImage::of(&["file f text=1; file gone", "file .wh.gone", "file f text=1; file gone", "file g"]);
    let digest = daemon.load("app:1", &image.map_blobs(gzip).archive())["digest"].take();
    let saved = daemon.get("/v1/images/save?source=app:1");
    assert_eq!(saved.status, 200, "{}", saved.text());
    fs::write(daemon.path("saved.tar"), &saved.body).unwrap();
    for source in ["oci-archive:saved.tar", "docker-archive:saved.tar:app:1"] {
        let unpack = "umoci raw unpack --image layout:copy tree; ls tree; rm -r tree layout";
        let listed =
            host(&daemon.path(""), &format!("skopeo copy --quiet {source} oci:layout:copy; {unpack}"));
        assert_eq!(listed, "f\ng\ngone\n", "{source}");
    }
    let other = builder().start();
    assert_eq!(load_unnamed(&other, &saved.body).json(200)["images"][0]["digest"], digest);
    assert_eq!(names(&other), ["app:1"]);
    daemon.get("/v1/images/save?source=app:2").assert_error(404, "IMAGE_NOT_FOUND", "app:2");
}

#[test]
fn names_outlast_the_daemon_and_loaded_images_are_never_evicted() {
    let mut daemon = builder().env("EXECD_IMAGES_MAX_BYTES", "1").start();
    daemon.load("a", &TestImage::of(&["file base", "file f text=old"]).archive());
    daemon.load("b", &TestImage::of(&["file base", "file f text=b"]).archive());
    daemon.load("a", &TestImage::of(&["file base", "file f text=new"]).archive());
    wait_for_counts(&daemon, [2, 2, 3, 3]);
    let facts = |daemon: &Daemon| {
        let list = daemon.get("/v1/images").json(200);
        [0, 1].map(|index| ["uri", "digest", "size_bytes"].map(|key| list["images"][index][key].clone()))
    };
    let before = facts(&daemon);
    for signal in [Signal::KILL, Signal::TERM] {
        daemon.signal(signal);
        daemon = daemon.builder.clone().start();
        assert_eq!((facts(&daemon), counts(&daemon)), (before.clone(), [2, 2, 3, 3]));
        assert_eq!(shown(&daemon, "a", "cat base f"), "new");
    }
    remove(&daemon, "a");
    wait_for_counts(&daemon, [1, 1, 2, 2]);
}
