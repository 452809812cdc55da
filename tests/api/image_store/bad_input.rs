//! A bad archive or layer gets an error that names the cause, or is made harmless. The store stays as it was.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use execd_images::Digest;
use serde_json::json;

use super::{builder, counts, names, remove, shown, wait_for_counts};
use crate::support::images::{TestImage, archive_of, gzip, layer, scripted_layer};
use crate::support::{Builder, Daemon, eventually, host};

const BASE: &str = "file base text=base";

/// It has the image `app`, which each refused load would have replaced.
fn start(builder: Builder) -> Daemon {
    let daemon = builder.start();
    daemon.load("app", &TestImage::of(&[BASE]).archive());
    daemon
}

#[track_caller]
fn assert_refused(daemon: &Daemon, archive: &[u8], status: u16, cause: &str) {
    let digest = || daemon.get("/v1/images").json(200)["images"][0]["digest"].take();
    let before = digest();
    let code = match status {
        400 => "INVALID_IMAGE",
        413 => "LIMIT_EXCEEDED",
        _ => "RUNTIME_ERROR",
    };
    eprintln!("expecting: {cause}");
    daemon.try_load("app", archive).assert_error(status, code, cause);
    assert_eq!((digest(), names(daemon).len()), (before, 1), "{cause}");
    wait_for_counts(daemon, [1; 4]);
}

/// An image with the stored layer, a good new one, and `tar`.
fn with_layer(tar: Vec<u8>) -> TestImage {
    TestImage::new([layer(BASE), layer("file good; symlink loop to=loop"), tar])
}

#[test]
fn a_malformed_entry_is_refused() {
    let long_name = format!("file {}", "n".repeat(256));
    let long_path = format!("file {}f", "d/".repeat(2048));
    let huge_header = format!("file f user.k={}", "v".repeat(1 << 20));
    let huge_xattr = format!("file f user.k={}", "v".repeat(70_000));
    let cases = [
        ("file ../f", "climbs out"),
        ("file a/../../f", "climbs out"),
        ("file /../f", "climbs out"),
        ("link l to=../../format", "climbs out"),
        ("link l to=missing", "which the image does not have"),
        ("dir d; link l to=d", "hard link to the directory"),
        ("link l to=/", "hard link to the root"),
        ("file d/f; link d to=d/f", "which it replaces"),
        ("file .wh...", "a whiteout must name an entry"),
        ("file d/.wh..", "a whiteout must name an entry"),
        ("symlink . to=/", "root must be a directory"),
        ("file f; file f/below", "is not a directory"),
        ("file loop/f", "too many symlinks"),
        ("symlink l to=", "target is empty"),
        ("file 0x610062", "NUL byte"),
        ("file f owner=4294967295:0", "malformed owner"),
        ("file f time=soon", "malformed time"),
        ("file f system.posix_acl_access=0x0200000001", "extended attribute is malformed"),
        (long_name.as_str(), "longer than 255"),
        (long_path.as_str(), "a path than 4095"),
        (huge_header.as_str(), "name and attributes exceed"),
        (huge_xattr.as_str(), "extended attribute is malformed or too large"),
    ];
    for unprivileged in [false, true] {
        let daemon = start(builder().unprivileged(unprivileged));
        for (entries, cause) in cases {
            assert_refused(&daemon, &with_layer(layer(entries)).archive(), 400, cause);
        }
    }
}

#[test]
fn no_link_leads_out_of_a_layer() {
    let daemon = start(builder());
    let outside = daemon.workspace("echo secret >file; mkdir directory; touch directory/file");
    let look = || host(&outside, "find . -printf '%p %m %U %n %s %C@\\n' | sort; getfattr -Rd -m- .");
    let before = look();
    let climbing = format!("{}{}", "../".repeat(30), outside.display());
    for target in [outside.to_str().unwrap(), &climbing] {
        let links =
            format!("symlink out to={target} owner=7:7 trusted.k=v; symlink file to={target}/file mode=4777");
        let writes = "file out/new text=new; file out/.wh.file; dir out/directory mode=0 owner=7:7
            file out/directory/.wh..wh..opq; link copy to=file; file file text=replaced; dir out mode=777";
        for layers in [vec![format!("{links}; {writes}").as_str()], vec![links.as_str(), writes]] {
            daemon.load("links", &TestImage::of(&layers).archive());
            let seen =
                shown(&daemon, "links", &format!("cat file .{}/new; readlink copy", outside.display()));
            assert_eq!(seen, format!("replacednew{target}/file\n"));
            remove(&daemon, "links");
            wait_for_counts(&daemon, [1; 4]);
        }
        for stealing in ["out/file", &format!("{}/file", outside.display())] {
            let image = with_layer(layer(&format!("{links}; link stolen to={stealing}")));
            assert_refused(&daemon, &image.archive(), 400, "which the image does not have");
        }
    }
    assert_eq!(look(), before);
}

#[test]
fn device_nodes_and_overlay_attributes_are_left_out() {
    let bottom = "file t/d/kept; file t/secret/f; file t/f text=lower; file t/replaced";
    let smuggled = |names: &[&str]| {
        let each = names.iter().map(|name| format!("trusted.overlay.{name} user.overlay.{name} "));
        each.collect::<String>()
    };
    let top = format!(
        "char t/null mode=666; block t/disk mode=666; link t/disk-too to=t/disk; char t/replaced
        dir t/d {}; dir t/moved {}; file t/f {} user.kept=1; file t/empty {}",
        smuggled(&["opaque=y"]),
        smuggled(&["redirect=/t/secret"]),
        smuggled(&["metacopy=", "redirect=/t/secret/f"]),
        smuggled(&["whiteout=", "overlay.opaque=y"]),
    );
    for unprivileged in [false, true] {
        let daemon = builder().unprivileged(unprivileged).start();
        daemon.load("app", &TestImage::of(&[bottom, &top]).archive());
        let seen = shown(&daemon, "app", "find t | sort | xargs; cat t/f; getfattr -Rd -m- t");
        assert_eq!(
            seen,
            "t t/d t/d/kept t/empty t/f t/moved t/secret t/secret/f\n# file: t/f\nuser.kept=\"1\"\n\n"
        );
        // What remains are whiteouts, which are no device.
        let devices = "find state/images -type b,c -exec stat -c %t:%T {} + | sort -u";
        assert_eq!(host(&daemon.path(""), devices), "0:0\n");
    }
}

#[test]
fn a_damaged_image_is_refused() {
    let daemon = start(builder());
    let tar = layer(&format!("file f text={}", "x".repeat(5000)));
    let good = with_layer(tar.clone());
    let spoiled = |spoil: &dyn Fn(&mut TestImage)| {
        let mut image = good.clone();
        spoil(&mut image);
        image.archive()
    };
    let with_blob = |blob: &[u8]| spoiled(&|image| image.blobs[2] = (Digest::of(blob), blob.into()));
    let packed = gzip(&tar);
    let mut wrong_checksum = packed.clone();
    wrong_checksum[packed.len() - 6] ^= 1;
    let zstd = zstd::encode_all(tar.as_slice(), 1).unwrap();
    let whole = good.archive();
    host(&daemon.path(""), "truncate -s 1G hole; tar cSf sparse.tar hole");
    let file = |name: &str, content: &str| archive_of([(name.into(), content.into())]);
    let cases = [
        (spoiled(&|image| image.blobs[2].1 = layer("file other")), "the content has the digest"),
        // The store has a layer with the promised digest.
        (spoiled(&|image| image.blobs[0].1 = layer("file other")), "the content has the digest"),
        (with_blob(&layer("file other")), "the content has the digest"),
        (spoiled(&|image| image.blobs.truncate(2)), "config lists 3 layers, but it has 2"),
        (spoiled(&|image| image.config["architecture"] = json!("s390x")), "linux/s390x"),
        (spoiled(&|image| image.config["os"] = json!("windows")), "windows/"),
        (spoiled(&|image| image.config["rootfs"] = json!(7)), "config is malformed"),
        (with_layer(tar[..3000].into()).archive(), "truncated"),
        (with_blob(&packed[..packed.len() / 2]), "truncated or damaged"),
        (with_blob(&wrong_checksum), "truncated or damaged"),
        (with_blob(&zstd[..zstd.len() - 5]), "truncated or damaged"),
        (with_blob(b"\xfd7zXZ\0 and so on"), "xz"),
        (with_blob(&[b'x'; 2000]), "tar"),
        (with_layer(fs::read(daemon.path("sparse.tar")).unwrap()).archive(), "sparse"),
        (whole[..9000].into(), "truncated"),
        (gzip(&whole)[..300].into(), "truncated"),
        (b"<html>Not found</html>".into(), "not a tar archive"),
        (layer("file bin/sh"), "neither index.json nor manifest.json"),
        (file("index.json", "{"), "index is malformed"),
        (file("manifest.json", "[]"), "holds no image"),
        (file("manifest.json", r#"[{"Config": "../../format"}]"#), "lacks ../../format"),
    ];
    for (archive, cause) in cases {
        assert_refused(&daemon, &archive, 400, cause);
    }
}

#[test]
fn an_image_past_a_limit_is_refused() {
    let daemon = start(builder().args(["--max-image-bytes=1MiB", "--max-image-entries=200"]));
    let zeros = |name: &str, kib: u32| scripted_layer(&format!("truncate -s {kib}K {name}"));
    let many_layers = TestImage::new(vec![layer("file f"); 128]);
    let cases = [
        (with_layer(zeros("f", 2000)), "max_image_bytes"),
        (with_layer(zeros("f", 2000)).map_blobs(gzip), "max_image_bytes"),
        (TestImage::new([zeros("a", 600), zeros("b", 600)]).map_blobs(gzip), "max_image_bytes"),
        (with_layer([layer("file f"), vec![0; 2 << 20]].concat()).map_blobs(gzip), "max_image_bytes"),
        (with_layer(scripted_layer("touch $(seq 200)")), "max_image_entries"),
        (with_layer(layer(&format!("file {}f", "d/".repeat(200)))), "max_image_entries"),
        (many_layers, "128 layers; the most is 127"),
    ];
    for (image, cause) in cases {
        assert_refused(&daemon, &image.archive(), 413, cause);
    }
}

#[test]
fn a_full_disk_is_named_and_nothing_stays_on_it() {
    let daemon = start(
        builder().prelude("mkdir -p state/images; mount -t tmpfs -o size=2m,nr_inodes=100 t state/images"),
    );
    let large = with_layer(scripted_layer("truncate -s 3M f"));
    let numerous = with_layer(scripted_layer("touch $(seq 100)"));
    // The first fails in its blob, and the others in their trees.
    for image in [large.clone(), large.map_blobs(gzip), numerous] {
        assert_refused(&daemon, &image.archive(), 500, "No space left on device");
    }
    daemon.load("app", &with_layer(scripted_layer("truncate -s 1500K f")).map_blobs(gzip).archive());
    assert_eq!(shown(&daemon, "app", "cat base; wc -c <f"), "base1536000\n");
}

#[test]
fn a_client_that_leaves_midway_leaves_nothing() {
    let daemon = start(builder());
    let archive = with_layer(scripted_layer("truncate -s 2M f")).archive();
    let mut client = TcpStream::connect(&daemon.address).unwrap();
    let head = format!(
        "POST /v1/images/load?uri=app HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n",
        archive.len()
    );
    client.write_all(&[head.as_bytes(), &archive[..1 << 20]].concat()).unwrap();
    eventually("the last layer has begun", || counts(&daemon) == [1, 1, 3, 3]);
    drop(client);
    wait_for_counts(&daemon, [1; 4]);
}
