//! What a session on an image costs to create, beside `podman run --rm`.

use std::thread::sleep;

use serde_json::json;

use crate::baselines::{bash, succeed};
use crate::client::Client;
use crate::daemon::Daemon;
use crate::podman::{DEBIAN, Podman, built_image};
use crate::report::{Samples, header, row};
use crate::sessions::PAUSE;

const ROUNDS: usize = 50;
const LAYERS: usize = 20;
const STORED_IMAGES: usize = 1000;

/// Loads `count` images named `NAME:1` and so on. Each is Debian with `more_layers` small ones on top, and
/// has a config of its own.
fn load(daemon: &Daemon, name: &str, count: usize, more_layers: usize) {
    let script = format!(
        r#"set -e; cp -r "$LAYOUT" layout; umoci rm --image layout:busybox
        for n in $(seq {more_layers}); do
            mkdir -p files/{{etc,usr/bin,usr/lib}}; tee files/{{etc,usr/bin,usr/lib}}/layer$n <<<$n >/dev/null
            tar -C files -cf layer.tar .; rm -r files; umoci raw add-layer --image layout:debian layer.tar
        done
        for n in $(seq {count}); do umoci config --image layout:debian --tag {name}:$n --config.env N=$n; done
        umoci rm --image layout:debian; tar -C layout -cf images.tar .; rm -r layout"#
    );
    let scratch = daemon.workspace(name, 0);
    succeed(bash(&script).env("LAYOUT", built_image("layout")).current_dir(&scratch));
    daemon.load(&scratch.join("images.tar"));
}

fn create_and_run(client: &mut Client, image: &str, samples: &mut Samples) {
    let body = json!({ "image": image });
    sleep(PAUSE);
    let session = samples.time(|| {
        let session = client.create(&body);
        client.run(&session, "true");
        session
    });
    client.call("DELETE", &session, "");
}

pub fn create() {
    let daemons = [
        ("one layer".to_owned(), ROUNDS + 1, 0),
        (format!("{LAYERS} layers"), ROUNDS + 1, LAYERS - 1),
        (format!("{STORED_IMAGES} images stored"), STORED_IMAGES, 0),
    ]
    .map(|(kind, count, more_layers)| {
        let daemon = Daemon::start(&[]);
        load(&daemon, "task", count, more_layers);
        (kind, daemon)
    });
    rustix::fs::sync();
    let mut samples = <[[Samples; 2]; 3]>::default();
    let mut clients = daemons.each_ref().map(|(_, daemon)| daemon.client());
    for client in &mut clients {
        (0..3).for_each(|_| create_and_run(client, "task:1", &mut Samples::default()));
    }
    // The kinds take turns, so that a drift in the machine's speed touches all alike.
    for round in 0..ROUNDS {
        for (client, [used, unused]) in clients.iter_mut().zip(&mut samples) {
            create_and_run(client, "task:1", used);
            create_and_run(client, &format!("task:{}", round + 2), unused);
        }
    }

    let podman = Podman::start();
    let mut baseline = Samples::default();
    for _ in 0..ROUNDS / 2 {
        sleep(PAUSE);
        baseline.time(|| succeed(podman.run().args(["--rm", DEBIAN, "bash", "-c", "true"])));
    }
    header();
    row("`podman run --rm`, with no network (baseline)", &baseline, None);
    for (index, history) in ["used before", "not used before"].into_iter().enumerate() {
        for ((kind, _), samples) in daemons.iter().zip(&samples) {
            let work = format!("Create and a first `true` on an image {history}, {kind}");
            row(&work, &samples[index], Some(&baseline));
        }
    }
    println!();
    for ((kind, _), own) in daemons.iter().zip(&samples).skip(1) {
        let [used, unused] = [0, 1].map(|index| own[index].median_ms() / samples[0][index].median_ms());
        println!(
            "With {kind} it takes {used:.2} times as long if used before, and {unused:.2} times if not."
        );
    }
}
