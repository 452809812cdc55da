//! Sessions whose root is an image.

mod branching;
mod mounts;
mod network;
mod pool;
mod root;

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::support::images::{TestImage, scripted_layer};
use crate::support::{Daemon, Session};

/// The first layer of most images here: BusyBox with the accounts `root` and `user`, who is also in `staff`.
const BASE: &str = r#"mkdir -p bin etc root home/user var/tmp; mkdir -m 1777 tmp; chown 1000:1000 home/user
cp "$BUSYBOX" bin; for name in $(bin/busybox --list); do [ $name = busybox ] || ln -s busybox bin/$name; done
printf 'root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n' >etc/passwd
printf 'root:x:0:\nuser:x:1000:\nstaff:x:50:user\n' >etc/group"#;

static BASE_LAYER: LazyLock<Vec<u8>> = LazyLock::new(|| scripted_layer(BASE));

/// Loads an image with this `config` and one layer for each script, which fills the layer's directory.
fn load(daemon: &Daemon, name: &str, config: Value, layers: &[&str]) {
    let layer = |script: &&str| if *script == BASE { BASE_LAYER.clone() } else { scripted_layer(script) };
    let mut image = TestImage::new(layers.iter().map(layer));
    image.config["config"] = config;
    daemon.load(name, &image.archive());
}

fn on_image<'a>(daemon: &'a Daemon, name: &str) -> Session<'a> {
    daemon.create(json!({ "image": name }))
}

fn each_daemon(test: impl Fn(&Daemon)) {
    for unprivileged in [false, true] {
        eprintln!("unprivileged: {unprivileged}");
        let builder = Daemon::builder().unprivileged(unprivileged).env("EXECD_ALLOWED_WRITABLE", "{dir}");
        test(&builder.env("FROM_DAEMON", "1").start());
    }
}
