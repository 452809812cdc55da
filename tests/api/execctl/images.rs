//! `images`, `pull`, `push`, `load`, `save` and `rmi`.

use serde_json::Value;

use super::User;
use super::screen::Screen;
use crate::registries::mock::{Image, Mock};
use crate::support::{Daemon, PASSWORD, Registry, USERNAME, test_image};

fn user_with_archive(daemon: &Daemon) -> User {
    User::of(daemon, &format!("cp {} docker.tar", test_image("busybox-docker.tar").display()))
}

#[test]
fn an_image_is_loaded_listed_saved_and_removed() {
    let daemon = Daemon::start();
    let user = user_with_archive(&daemon);
    assert_eq!(user.ok("execctl load docker.tar"), "docker.io/library/busybox:latest\n");
    let table = user.ok("execctl images");
    let digest =
        user.json("execctl images --json")["images"][0]["digest"].as_str().unwrap()[7..19].to_owned();
    assert!(table.starts_with("IMAGE ") && table.contains(&digest) && table.contains(" MiB "), "{table}");

    let bytes = user.json("execctl save busybox --name a.test/copy:1 -o copy.tar --json")["bytes"].clone();
    assert_eq!(user.ok("stat -c %s copy.tar"), format!("{bytes}\n"));
    assert_eq!(user.json("skopeo inspect oci-archive:copy.tar")["Os"], "linux");
    assert_eq!(user.ok("execctl load -i copy.tar"), "a.test/copy:1\n");
    assert!(
        user.ok("execctl save busybox | gzip -1 | execctl load --name piped").contains("/piped:latest\n")
    );

    user.fails("head -c 900000 docker.tar | execctl load", 1, "truncated");
    user.fails("head -c 9000000 /dev/urandom | execctl load", 1, "archive");
    user.fails("execctl load missing.tar", 1, "cannot read \"missing.tar\"");
    user.fails("execctl load .", 1, "is a directory");
    user.fails("execctl save missing -o copy.tar", 1, "no image or snapshot \"missing\"");
    assert_eq!(user.ok("stat -c %s copy.tar"), format!("{bytes}\n"));

    user.fails("execctl rmi piped missing busybox", 1, "no image docker.io/library/missing:latest");
    assert_eq!(user.ok("execctl images -q"), "a.test/copy:1\n");
}

#[test]
fn push_and_pull_read_the_password_from_standard_input() {
    let registry = Registry::with_tls_and_password();
    let daemon =
        Daemon::builder().env("EXECD_REGISTRY_CA_FILE", registry.ca_file().to_str().unwrap()).start();
    let user = user_with_archive(&daemon);
    let uri = registry.uri("task:1");
    let logged_in =
        |words: String| format!("printf '{PASSWORD}\\r\\n' | execctl {words} -u {USERNAME} --password-stdin");
    let digest =
        user.json("execctl load docker.tar --json")["images"][0]["digest"].as_str().unwrap().to_owned();
    user.fails(&format!("execctl push busybox {uri}"), 1, "needs credentials");
    user.fails(&format!("execctl push busybox {uri} -u {USERNAME}"), 2, "--password-stdin");
    assert_eq!(user.ok(&logged_in(format!("push busybox {uri}"))), format!("{uri}@{digest}\n"));

    let partly = user.fails(&logged_in(format!("pull {uri}0 {uri}")), 1, "task:10");
    assert_eq!(partly.stdout, format!("{uri}@{digest}\n"));
    let events = user.ok(&logged_in(format!("pull --json {uri}")));
    let events: Vec<Value> = events.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(events[0]["type"], "init");
    assert_eq!(events.last().unwrap()["digest"], digest);
}

#[test]
fn a_terminal_gets_a_bar_and_no_archive() {
    let daemon = Daemon::start();
    let user = user_with_archive(&daemon);
    let mut screen = Screen::open(&user, "execctl load; execctl load docker.tar; execctl save busybox");
    screen.expect("name an archive");
    assert!(screen.expect("docker.io/library/busybox:latest").contains(" MiB"));
    screen.expect("an archive is not for a terminal");
    assert_eq!(screen.finish(), 1);
}

#[test]
fn a_pull_shows_a_bar_for_a_layer_on_its_way() {
    let image = Image::of(&[1]);
    let registry = Mock::with(&image);
    registry.set_rule_for("/blobs/", |_, reply| reply.stall_after(100 << 10));
    let daemon = Daemon::start();
    let user = User::of(&daemon, "");
    let mut screen = Screen::open(&user, &format!("trap : INT; execctl pull {}; exit", registry.uri("a:1")));
    screen.expect(&image.layer_digest(0)[7..19]);
    screen.press("\x03");
    assert_eq!(screen.finish(), 130);
}
