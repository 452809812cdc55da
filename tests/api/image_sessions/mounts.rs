//! Workspaces, binds and hidden paths in a session on an image.

use serde_json::json;

use super::{BASE, each_daemon, load};
use crate::support::host;

#[test]
fn mounts_get_their_targets_and_only_a_workspace_is_committed() {
    each_daemon(|daemon| {
        load(daemon, "base", json!({ "WorkingDir": "/root" }), &[BASE]);
        let workspace = daemon.workspace("echo old >a; mkdir private; touch private/key");
        let data = daemon.workspace("echo data >file");
        let session = daemon.create(json!({
            "image": "base",
            "workspace": { "path": workspace },
            "binds": [
                { "source": data, "dest": "/mnt/deep/data" },
                { "source": data.join("file"), "dest": "/run/secrets/file", "readonly": true },
            ],
            "hide": [workspace.join("private"), "/home"],
        }));
        assert_eq!(
            session.ok("pwd; cat a /run/secrets/file; find private /home -mindepth 1; ls .."),
            format!("{}\nold\ndata\n{}\n", workspace.display(), workspace.file_name().unwrap().display())
        );
        session.ok("echo new >a; echo >/root/own; echo direct >/mnt/deep/data/out");
        let checkpoint = session.checkpoint();
        session.ok("echo later >a; rm /root/own");
        session.roll_back(&checkpoint);
        assert_eq!(
            session.ok("cat a /mnt/deep/data/out; ls /root; find private /home -mindepth 1"),
            "new\ndirect\nown\n"
        );

        assert_eq!(session.changes(), ["modified a"]);
        assert!(session.get("/changes?path=/").text().contains("root/own"));
        assert_eq!(session.commit()["modified"], 1);
        assert_eq!(host(&workspace, "cat a"), "new\n");
        assert!(!std::path::Path::new("/root/own").exists());
    });
}

#[test]
fn a_symlink_in_the_image_leads_a_target_only_to_the_image() {
    each_daemon(|daemon| {
        let decoy = daemon.workspace("");
        let data = daemon.workspace("touch shown; mkdir private; touch private/key");
        let links = format!(
            "ln -s {0} absolute; ln -s ../../../../..{0}/up climbing; ln -s /proc/self/root{0} magic; ln -s /run run-link
            ln -s /sys/kernel kernel; ln -s loop loop; touch file; mkdir -p hop x/y; ln -s /hop/link far; ln -s /x/y hop/link",
            decoy.display()
        );
        load(daemon, "links", json!({}), &[BASE, &links]);
        let bound = |dests: &[&str]| {
            let binds: Vec<_> = dests.iter().map(|dest| json!({ "source": data, "dest": dest })).collect();
            json!({ "image": "links", "binds": binds, "hide": [data.join("private")] })
        };
        // In the second, the later mount covers the symlink that led the first one to its place.
        for (dests, real) in [
            (&["/absolute/a", "/climbing/b"][..], format!("{0}/a {0}/up/b", decoy.display())),
            (&["/far", "/hop"], "/x/y /hop".into()),
        ] {
            let session = daemon.create(bound(dests));
            assert_eq!(session.ok(&format!("find {real} -type f | sed 's|.*/||'")), "shown\nshown\n");
        }
        for (dests, cause) in [
            (&["/magic/c"][..], "/proc"),
            (&["/run-link"], "the sandbox needs"),
            (&["/kernel"], "the sandbox needs"),
            (&["/loop/d"], "symbolic links"),
            (&["/file"], "no directory"),
            (&["/far", "/x"], "covers"),
        ] {
            daemon.try_create(bound(dests)).assert_error(400, "INVALID_REQUEST_BODY", cause);
        }
        assert_eq!(host(&decoy, "ls -A"), "");
    });
}

#[test]
fn a_mount_that_holds_the_state_directory_does_not_show_it() {
    each_daemon(|daemon| {
        load(daemon, "base", json!({}), &[BASE]);
        let all = daemon.path("");
        for (body, inside) in [
            (json!({ "image": "base", "workspace": { "path": all, "mode": "ro" } }), all.clone()),
            (json!({ "image": "base", "binds": [{ "source": all }] }), all.clone()),
            (json!({ "image": "base", "binds": [{ "source": all, "dest": "/all" }] }), "/all".into()),
        ] {
            assert_eq!(
                daemon.create(body).ok(&format!("cd {}; ls execd; ls -A state", inside.display())),
                "execd\n"
            );
        }
    });
}
