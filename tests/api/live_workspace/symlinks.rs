//! A workspace, or a parent of it, that becomes a symlink after the allowlist check.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::process::Signal;
use serde_json::json;

use crate::support::{Daemon, Fault, host, tree};

/// A daemon that allows only `allowed`, and the directory that holds that and `outside`.
fn start() -> (Daemon, PathBuf) {
    let builder = Daemon::builder().env("EXECD_ALLOWED_WORKSPACES", "{dir}/allowed");
    let root = builder.path("");
    host(&root, "mkdir -p allowed/parent/w outside; echo old >allowed/parent/w/a");
    (builder.start(), root)
}

fn exchange(a: &Path, b: &Path) {
    renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).unwrap();
}

#[test]
fn a_workspace_that_has_moved_out_of_the_allowlist_is_not_reached_through_a_link() {
    for (moved, now_at) in [("parent/w", "outside/moved"), ("parent", "outside/moved/w")] {
        let (daemon, root) = start();
        let session = daemon.session_on(&root.join("allowed/parent/w"));
        session.ok("echo new >a");
        let checkpoint = session.checkpoint();
        host(&root, &format!("mv allowed/{moved} outside/moved; ln -s $PWD/outside/moved allowed/{moved}"));
        host(&root.join(now_at), "echo private >a");

        session.post("/commit", json!({})).assert_error(409, "LAYER_REFUSED", "symlink");
        let rollback = session.post("/rollback", json!({ "checkpoint_id": checkpoint }));
        rollback.assert_error(409, "LAYER_REFUSED", "symlink");
        let patch = std::fs::read_to_string(session.save_patch()).unwrap();
        assert!(patch.contains("+new") && !patch.contains("private"), "{patch}");
        assert_eq!(host(&root.join(now_at), "cat a"), "private\n");
    }
}

#[test]
fn an_interrupted_commit_is_not_undone_through_a_link() {
    let (mut daemon, root) = start();
    let workspace = root.join("allowed/parent/w");
    let session = daemon.session_on(&workspace);
    session.ok("echo new | tee a >b");
    let fault = Fault::inject(&daemon, "renameat2", "signal=KILL", 2);
    assert_eq!(daemon.try_post(&format!("{}/commit", session.url), json!({})), None);
    fault.end();
    daemon.signal(Signal::KILL);
    let interrupted = tree(&workspace);
    assert!(interrupted.contains(".execd-commit-"), "{interrupted}");

    host(&root, "mv allowed/parent outside; ln -s $PWD/outside/parent allowed/parent");
    drop(daemon.builder.clone().start());
    assert_eq!(tree(&root.join("outside/parent/w")), interrupted);

    host(&root, "rm allowed/parent; mv outside/parent allowed");
    drop(daemon.builder.clone().start());
    assert_eq!(host(&workspace, "ls -A; cat a"), "a\nold\n");
}

#[test]
fn a_link_that_comes_and_goes_during_creates_leads_none_of_them_outside() {
    let (daemon, root) = start();
    host(&root, "mkdir outside/w; ln -s $PWD/outside allowed/other");
    let parent = root.join("allowed/parent");
    let other = root.join("allowed/other");
    let is_done = AtomicBool::new(false);
    let replies = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) && root.exists() {
                exchange(&parent, &other);
            }
        });
        let create = scope.spawn(|| {
            let names = (0..40).flat_map(|round| ["w".into(), format!("missing-{round}/w")]);
            let create =
                |name: String| daemon.try_create(json!({ "workspace": { "path": parent.join(name) } }));
            names.map(create).collect::<Vec<_>>()
        });
        let replies = create.join();
        is_done.store(true, Relaxed);
        replies.unwrap()
    });
    if !parent.is_symlink() {
        exchange(&parent, &other);
    }
    let sessions =
        replies.iter().filter(|reply| reply.status == 201).map(|reply| daemon.attach(reply.json(201)));
    let commits: Vec<_> = sessions.map(|session| session.post("/commit", json!({})).status).collect();
    let accepted = commits.iter().filter(|status| **status != 409).count();
    assert_eq!((accepted, tree(&root.join("outside"))), (0, "w\n".into()));
}

#[test]
fn a_copy_of_the_volume_is_another_workspace_only_while_the_session_holds_the_first() {
    let builder = Daemon::builder();
    host(
        &builder.path(""),
        "mkdir -p volume content/w; truncate -s 2M disk; mkfs.ext4 -q -I 256 -O ^has_journal -d content disk
        cp disk copy",
    );
    let volume = builder.path("volume");
    let daemon = builder.prelude("mount -o loop disk volume").start();
    let persist = json!({ "enabled": true, "retain_seconds": 600 });
    let session = daemon.create(json!({ "workspace": { "path": volume.join("w"), "persist": persist } }));
    session.ok("echo new >a");

    // Its directories have the same inode numbers and btimes, on another device.
    daemon.in_namespace(&format!("mount -o loop {:?} {volume:?}", daemon.path("copy")));
    session.post("/commit", json!({})).assert_error(409, "LAYER_REFUSED", "has been replaced");

    // Now it cannot be told from the first volume, mounted again under another device number.
    session.delete("").json(200);
    session.commit();
    assert_eq!(daemon.in_namespace(&format!("cat {volume:?}/w/a")), "new\n");
}
