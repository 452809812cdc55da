//! `--image` on `create` and `try`.

use super::User;
use crate::support::{Daemon, Registry, test_image};

#[test]
fn create_pulls_a_missing_image_and_mounts_only_a_directory_that_is_named() {
    let registry = Registry::plain();
    registry.upload(&test_image("busybox.tar"), "task:1", "oci");
    let uri = registry.uri("task:1");
    let daemon = Daemon::start();
    let user = User::of(&daemon, "echo mine >file");
    let look = format!("echo $PWD $(cat {}/file 2>/dev/null)", user.project().display());
    let run_in = |options: &str| user.ok(&format!("execctl run $(execctl create {options}) -c '{look}'"));
    assert_eq!(run_in(&format!("--image {uri} --retain 1h")), "/\n");
    user.fails(&format!("execctl create --image {uri}0"), 1, "task:10");
    drop(registry);
    assert_eq!(run_in(&format!("--image {uri} .")), format!("{} mine\n", user.project().display()));
    assert!(user.ok("execctl ls").contains(&format!("project in {uri}")));
    user.fails(&format!("execctl create --image {uri} --mode rw"), 1, "need a directory");
}

#[test]
fn try_takes_the_running_daemons_image_or_else_pulls_it_and_commits_only_the_directory() {
    let registry = Registry::plain();
    registry.upload(&test_image("busybox.tar"), "task:1", "oci");
    let daemon = Daemon::start();
    daemon.load("stored", &std::fs::read(test_image("busybox.tar")).unwrap());
    for (unprivileged, uri) in [(false, "stored".into()), (true, registry.uri("task:1"))] {
        let mut user = User::new(unprivileged, "echo old >file");
        user.env.extend([
            ("EXECD_URL", daemon.address.clone()),
            ("EXECD_ALLOWED_REGISTRIES", "127.0.0.1".into()),
        ]);
        let code = "cat >file; ls /bin/busybox >>file; rm /bin/vi";
        let report = user.json(&format!("echo new | execctl try --image {uri} --commit --json -c '{code}'"));
        assert_eq!(report["changes"].as_array().unwrap().len(), 1, "{report}");
        assert_eq!(user.read("file").unwrap(), "new\n/bin/busybox\n");
        user.fails("execctl try --image 'no such' -- true", 125, "no such");
        assert!(user.is_tidy());
    }
}
