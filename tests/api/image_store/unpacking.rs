//! A session's root is the tree that umoci makes of the same image.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd_images::Digest;
use execd_sys::fs::xattr;
use rustix::fs::{Mode, OFlags};

use super::{builder, counts, in_root, remove, shown, wait_for_counts};
use crate::support::images::{TestImage, gzip};
use crate::support::{Daemon, FIRST_SUBORDINATE_ID, UNPRIVILEGED, assert_same, host, seeds, test_image};

/// `cap_net_raw` and capability 1 and 3, which together are a newline.
const CAPABILITY: &str = "0x010000020a200000000000000000000000000000";
/// It lets the user 7 read.
const ACL: &str =
    "0x0200000001000600ffffffff020004000700000004000400ffffffff10000400ffffffff20000400ffffffff";

/// All lies in `t`, apart from what a sandbox supplies.
fn sample() -> TestImage {
    let long = ["long".repeat(50).as_str(); 3].join("/");
    let bottom = format!(
        "dir ./; dir t; file t/kept text=kept time=1234567890.123456789; file t/old time=-86400
        file t/gone text=1; dir t/gone-tree; dir t/gone-tree/a; file t/gone-tree/a/f
        dir t/opaque mode=700; file t/opaque/hidden; dir t/opaque/sub; file t/opaque/sub/hidden
        dir t/late-opaque; file t/late-opaque/hidden; dir t/remade; file t/remade/hidden
        dir t/to-file; file t/to-file/hidden; file t/to-dir; symlink t/link-to-dir to=opaque
        dir t/private mode=700 owner=1000:1001 user.note=private; file t/private/f mode=600 owner=1000:1001
        dir t/shared mode=3777 owner=0:50; dir t/locked mode=0; file t/locked/f mode=0 text=secret user.k=v
        dir t/usr; dir t/usr/bin; symlink t/bin to=usr/bin owner=7:8; symlink t/absolute to=/t/usr
        file t/usr/bin/su mode=4755 text=su; file t/usr/bin/wall mode=2755 owner=0:5
        file t/usr/bin/ping mode=755 security.capability={CAPABILITY}; file t/acl system.posix_acl_access={ACL}
        file t/first text=linked owner=3:4 user.k=v; link t/usr/second to=t/first; link t/third to=./t/first
        file t/pair text=old; link t/pair-too to=t/pair; fifo t/fifo mode=640 owner=9:9
        file t/twice text=1; file t/twice text=2; file t/{long}/f text=deep; file 0x742fff text=latin1
        dir t/chmod user.old=1; file t/chmod/f; dir t/emptied; file t/emptied/f; file /t/rooted"
    );
    // It means the same on any layers.
    let independent = "dir t; file t/.wh.gone; file t/.wh.gone-tree; file t/.wh.never-there
        dir t/opaque; file t/opaque/.wh..wh..opq; dir t/opaque/sub; file t/opaque/new
        dir t/late-opaque; file t/late-opaque/new; file t/late-opaque/.wh..wh..opq
        file t/.wh.remade; dir t/remade; file t/remade/new; file t/own text=own; file t/.wh.own
        file t/to-file text=file; dir t/to-dir; file t/to-dir/new; dir t/link-to-dir; file t/link-to-dir/new
        file t/pair text=new; dir t/chmod mode=711 owner=2:2 user.new=2; file t/emptied/.wh.f
        dir t/fresh; file t/fresh/.wh.nothing";
    let linking = "link t/fourth to=t/first; link t/kept-too to=t/kept; link t/su to=t/bin/su";
    let without_parents = "file t/private/g; file t/shared/g; file t/locked/g; file t/new/deep/g";
    let through_symlinks = "file t/bin/tool text=1; file t/absolute/bin/other text=2; file t/bin/.wh.wall";
    TestImage::of(&[&bottom, independent, linking, "", without_parents, through_symlinks, independent])
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ids {
    All,
    Subordinate,
    One,
}

impl Ids {
    fn start(self) -> Daemon {
        match self {
            Self::All => builder(),
            Self::Subordinate => builder().with_subordinate_ids(),
            Self::One => builder().unprivileged(true),
        }
        .start()
    }

    /// The host's id for one of an image.
    fn on_host(self, id: u32) -> u32 {
        match self {
            Self::All => id,
            Self::Subordinate if id > 0 => FIRST_SUBORDINATE_ID + id - 1,
            _ => UNPRIVILEGED,
        }
    }

    /// What an attribute is compared by. The kernel writes the host's ids into some.
    fn xattr(self, name: &str, value: &[u8]) -> Option<String> {
        match self {
            _ if self == Self::All || name.starts_with("user.") => Some(format!("{name}={value:x?}")),
            Self::One => None,
            _ => Some(name.into()),
        }
    }
}

/// A line for each path below `root`, with all that an image says about it.
fn describe(root: &Path, ids: Ids, owner: impl Fn(u32) -> u32) -> BTreeMap<PathBuf, String> {
    let mut lines = BTreeMap::new();
    let mut first_names = HashMap::new();
    let mut unvisited = vec![root.to_owned()];
    while let Some(path) = unvisited.pop() {
        let name = path.strip_prefix(root).unwrap().to_owned();
        let meta = path.symlink_metadata().unwrap();
        let mut line = format!("{name:?} {:o} {}:{}", meta.mode(), owner(meta.uid()), owner(meta.gid()));
        let fd = rustix::fs::open(&path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
            .unwrap();
        for key in xattr::names(&fd).unwrap() {
            line.extend(ids.xattr(&format!("{}", key.display()), &xattr::value(&fd, &key).unwrap()));
        }
        if meta.is_dir() {
            let mut children: Vec<_> = path.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
            children.sort();
            unvisited.extend(children);
        } else {
            let first_name = first_names.entry((meta.dev(), meta.ino())).or_insert(name.clone());
            let content = meta.is_file().then(|| Digest::of(&fs::read(&path).unwrap()));
            line += &format!(
                " {:?} {:?} {content:?} = {first_name:?}",
                meta.modified().unwrap(),
                path.read_link().ok()
            );
        }
        lines.insert(name, line);
    }
    lines
}

/// Compares these directories of a session on `image` with those of `model`.
#[track_caller]
fn assert_equal(daemon: &Daemon, ids: Ids, image: &str, model: &Path, directories: &[&str], context: &str) {
    let text = |lines: BTreeMap<PathBuf, String>| {
        let is_supplied = |path: &Path| {
            ["hosts", "hostname", "resolv.conf", "mtab"].iter().any(|name| path == Path::new(name))
        };
        lines
            .into_iter()
            .filter(|(path, _)| !is_supplied(path))
            .map(|(_, line)| line + "\n")
            .collect::<String>()
    };
    in_root(daemon, image, |root| {
        for directory in directories {
            let found = text(describe(&root.join(directory), ids, |id| id));
            let expected = text(describe(&model.join(directory), ids, |id| ids.on_host(id)));
            assert_same(&found, &expected, &format!("{context}: {directory}, with ids {ids:?}"));
        }
    });
}

/// Leaves the archive as `oci.tar` in `scratch`, and returns umoci's tree.
fn unpack_with_umoci(scratch: &Path, archive: &[u8]) -> PathBuf {
    fs::write(scratch.join("oci.tar"), archive).unwrap();
    let unpack = "umoci raw unpack --image layout:latest model";
    host(
        scratch,
        &format!("umask 022; rm -rf layout model; mkdir layout; tar xf oci.tar -C layout; {unpack}"),
    );
    scratch.join("model")
}

#[test]
fn every_format_gives_umocis_tree_with_any_ids() {
    let scratch = tempfile::tempdir().unwrap();
    let model = unpack_with_umoci(scratch.path(), &sample().archive());
    host(
        scratch.path(),
        "copy='skopeo copy --quiet oci:layout:latest'
        $copy docker-archive:docker.tar
        $copy oci-archive:zstd.tar --dest-compress-format zstd
        $copy oci-archive:gzip.tar --dest-compress-format gzip",
    );
    let all = ["oci.tar", "docker.tar", "zstd.tar", "gzip.tar"];
    for (ids, formats) in [(Ids::All, &all[..]), (Ids::Subordinate, &all[1..3]), (Ids::One, &all[1..3])] {
        let daemon = ids.start();
        for format in formats {
            daemon.load("sample", &fs::read(scratch.path().join(format)).unwrap());
            assert_equal(&daemon, ids, "sample", &model, &["t"], format);
            // So that the next format is unpacked anew.
            remove(&daemon, "sample");
            wait_for_counts(&daemon, [0; 4]);
        }
    }
}

#[test]
fn debian_gives_umocis_tree() {
    let daemon = Ids::All.start();
    daemon.load("debian", &fs::read(test_image("debian.tar")).unwrap());
    let peak_kb = daemon.memory_kb("VmHWM");
    assert!(peak_kb < 100 << 10, "the daemon took {peak_kb} kB");
    host(&daemon.path(""), &format!("umoci raw unpack --image {:?}:debian model", test_image("layout")));
    assert_equal(&daemon, Ids::All, "debian", &daemon.path("model"), &["etc", "usr", "var"], "Debian");
}

/// Layers that change a few names in every way. Each entry's parent is a directory at that moment.
fn random_layers(seed: u64) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut kinds = BTreeMap::from([("t".to_owned(), "dir")]);
    let mut layers = vec!["dir t".to_owned()];
    for _ in 0..5 {
        let mut entries = String::new();
        for step in 0..10 {
            let of_kind = |wanted: &str| -> Vec<String> {
                kinds.iter().filter(|(_, kind)| **kind == wanted).map(|(path, _)| path.clone()).collect()
            };
            let parent = random.choice(of_kind("dir")).unwrap();
            let name = random.char('a'..='c');
            let path = format!("{parent}/{name}");
            let target = random.choice(of_kind("file")).filter(|target| !target.starts_with(&path));
            let attributes = format!(
                "mode={} owner={}:1 user.k={step}",
                random.choice([755, 750]).unwrap(),
                random.u8(..3)
            );
            // A whiteout applies only to lower layers, so each layer has its own first.
            let (entry, emptied, kind) = match (step < 2, random.u8(..6), target) {
                (true, 0, _) => (format!("file {parent}/.wh..wh..opq"), format!("{parent}/"), None),
                (true, ..) => (format!("file {parent}/.wh.{name}"), path.clone(), None),
                (_, 0, Some(target)) => (format!("link {path} to={target}"), path.clone(), Some("file")),
                (_, 1, _) => (format!("symlink {path} to=elsewhere"), path.clone(), Some("symlink")),
                (_, 2, _) => {
                    (format!("file {path} text={} {attributes}", random.u16(..)), path.clone(), Some("file"))
                }
                _ => (format!("dir {path} {attributes}"), "nothing".into(), Some("dir")),
            };
            // Engines disagree on a directory that only a whiteout in it implies, if the same layer deletes it.
            if step == 1 && entries.starts_with(&format!("file {emptied}")) {
                continue;
            }
            kinds.retain(|known, _| !known.starts_with(&emptied));
            kinds.extend(kind.map(|kind| (path, kind)));
            entries += &format!("{entry}\n");
        }
        layers.push(entries);
    }
    layers
}

#[test]
fn random_layers_give_umocis_tree() {
    let daemon = Ids::All.start();
    for seed in seeds(12) {
        let layers = random_layers(seed);
        let archive = TestImage::of(&Vec::from_iter(layers.iter().map(String::as_str))).archive();
        let model = unpack_with_umoci(&daemon.path(""), &archive);
        daemon.load("random", &archive);
        assert_equal(
            &daemon,
            Ids::All,
            "random",
            &model,
            &["t"],
            &format!("seed {seed}:\n{}", layers.join("--\n")),
        );
    }
}

#[test]
fn a_layer_is_stored_once_and_fits_each_image_that_has_it() {
    let daemon = builder().start();
    let shared = "file bin/tool text=tool";
    daemon.load("plain", &TestImage::of(&["dir bin", shared]).archive());
    daemon.load("other", &TestImage::of(&["file other", shared]).archive());
    assert_eq!(counts(&daemon), [2, 2, 3, 3]);
    // The same tars in other blobs.
    daemon.load("packed", &TestImage::of(&["dir bin", shared]).map_blobs(gzip).archive());
    wait_for_counts(&daemon, [3, 3, 5, 3]);
    daemon.load("merged", &TestImage::of(&["dir usr/bin; symlink bin to=usr/bin", shared]).archive());
    assert_eq!(shown(&daemon, "merged", "readlink bin; cat usr/bin/tool"), "usr/bin\ntool");
    for name in ["plain", "other", "merged"] {
        remove(&daemon, name);
    }
    wait_for_counts(&daemon, [1, 1, 2, 2]);
    assert_eq!(shown(&daemon, "packed", "cat bin/tool"), "tool");
}

#[test]
fn an_opaque_root_hides_all_lower_layers() {
    let daemon = builder().start();
    daemon.load(
        "app",
        &TestImage::of(&["file t/old", "file .wh..wh..opq; dir t time=86400; file t/new"]).archive(),
    );
    assert_eq!(shown(&daemon, "app", "ls t; stat -c %Y t"), "new\n86400\n");
}

#[test]
fn an_owner_beyond_the_subordinate_ids_becomes_root_without_setuid() {
    let daemon = Ids::Subordinate.start();
    daemon.load("app", &TestImage::of(&["file f mode=6755 owner=4000000:5"]).archive());
    let expected = format!("2755 {UNPRIVILEGED}:{}\n", Ids::Subordinate.on_host(5));
    assert_eq!(shown(&daemon, "app", "stat -c '%a %u:%g' f"), expected);
}

#[test]
fn neither_sessions_nor_the_hosts_users_reach_the_store() {
    let builder = builder();
    // As an operator might have made them.
    host(&builder.path(""), "mkdir -m 755 state state/images");
    let daemon = builder.start();
    daemon.load("app", &TestImage::of(&["file su mode=4755"]).archive());
    let program = host(&daemon.path(""), "find $PWD/state/images -perm 4755 -user root");
    File::open(program.trim()).unwrap();
    let as_user = format!("setpriv --reuid={UNPRIVILEGED} --regid={UNPRIVILEGED} --clear-groups");
    let refusal = host(Path::new("/"), &format!("! {as_user} stat {} 2>&1", program.trim()));
    assert!(refusal.contains("Permission denied"), "{refusal}");
    // This profile shows the host's /tmp, in which the state directory lies.
    let session = daemon
        .create(serde_json::json!({ "workspace": { "path": daemon.workspace("") }, "profile": "balanced" }));
    session.ok(&format!("test -e {:?} && ! test -e {:?}", daemon.path("execd"), daemon.path("state/images")));
}
