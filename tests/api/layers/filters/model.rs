//! Random edits, against git and against plain directories.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::json;

use super::git::{STAGED_TREE, tree_from_patch};
use super::{GIT_COMMIT, changes, save};
use crate::support::{Daemon, apply_layer, assert_same, host, seeds};

/// One line for each path outside `.git`, with all that matters of it. A file's size stands for its content.
const LOOK: &str = r"find . -mindepth 1 -name .git -prune -o -type d -printf '%P d %m\n' -o -printf '%P %y %m %s %l.\n' | LC_ALL=C sort";
const NAMES: [&str; 4] = ["a", "b", "c.o", "d e"];
const RULES: [&str; 14] = [
    "a", "/b", "a/", "*.o", "!c.o", "!a", "!b/", "a/b", "**/b/a", "a/**", "b/*", "[ab]/c.?", "d\\ e", "!/a/a",
];

fn path(random: &mut Rng) -> String {
    let depth = random.choice([1, 1, 2, 2, 3]).unwrap();
    format!("'{}'", (0..depth).map(|_| random.choice(NAMES).unwrap()).collect::<Vec<_>>().join("/"))
}

/// No two writes of one test have the same `size`.
fn edits(random: &mut Rng, size: &mut usize, count: usize) -> String {
    let operation = |_| {
        *size += 1;
        let p = path(random);
        let q = path(random);
        let rule = random.choice(RULES).unwrap();
        match random.u8(..16) {
            0..=2 => format!("mkdir -p {p}"),
            3..=7 => format!("mkdir -p \"$(dirname {p})\"; test -L {p} || printf '%{size}s\\n' x >{p}"),
            8 => format!("rm -rf {p}"),
            9 => format!("rm -rf {p}; mkdir {p}"),
            10 => format!("test -e {q} || mv -T {p} {q}"),
            11 => format!("rm -rf {p}; ln -s nowhere/{size} {p}"),
            12 => format!("chmod {} {p}", random.choice(["700", "755", "775"]).unwrap()),
            13 => format!("printf '%s\\n#%{size}s\\n' '{rule}' >.gitignore"),
            _ => format!("printf '%s\\n#%{size}s\\n' '{rule}' >>\"$(dirname {p})/.gitignore\""),
        }
    };
    format!("{{ {}; }} 2>/dev/null || true", (0..count).map(operation).collect::<Vec<_>>().join("; "))
}

#[test]
fn git_true_is_what_git_add_stages() {
    let daemon = Daemon::start();
    for seed in seeds(12) {
        let mut random = Rng::with_seed(seed);
        let mut size = 0;
        // Some tracked files are ignored, and the untracked `x.tmp` always is.
        let (session, workspace) = daemon.session(&format!(
            "git init -q; touch first; {}; git add -Af; {GIT_COMMIT}; echo '*.tmp' >.git/info/exclude
            touch x.tmp a/x.tmp 2>/dev/null || true",
            edits(&mut random, &mut size, 30)
        ));
        let mut story = format!("seed {seed}");
        for _ in 0..2 {
            let code = edits(&mut random, &mut size, 12);
            story += &format!("\n{code}");
            session.ok(&code);
            if random.bool() {
                session.checkpoint();
            }
        }
        let staged_tree = session.ok(STAGED_TREE);
        let staged = session.ok("GIT_INDEX_FILE=/tmp/index git diff --cached --no-renames --name-status");
        let describe = |line: &str| match line.split_once('\t').unwrap() {
            ("A", path) => format!("added {path}"),
            ("D", path) => format!("deleted {path}"),
            (_, path) => format!("modified {path}"),
        };
        assert_eq!(
            changes(&session, "git=true"),
            staged.lines().map(describe).collect::<Vec<_>>(),
            "{story}"
        );
        assert_eq!(tree_from_patch(&session, "git=true", &workspace, ""), staged_tree, "{story}");

        let seen = session.ok(LOOK);
        let reply = session.post("/commit?git=true", json!({}));
        if reply.status == 200 {
            let all = "cp .git/index ../index; export GIT_INDEX_FILE=../index; git add -Af . ':!*.tmp'; git write-tree";
            assert_eq!(host(&workspace, all), staged_tree, "{story}");
        } else {
            reply.assert_error(409, "LAYER_REFUSED", "the filters leave out");
        }
        assert_same(&session.ok(LOOK), &seen, &story);
        session.commit();
        assert_same(&host(&workspace, LOOK), &seen, &story);
        session.delete("").json(200);
    }
}

/// The list of changes that leads from one `LOOK` to another.
fn differences(old: &str, new: &str) -> Vec<String> {
    let [old, new] = [old, new].map(|look| {
        let entry = |line: &str| {
            let line = line.replace("d e", "d~e");
            let (path, rest) = line.split_once(' ').unwrap();
            (path.replace('~', " "), rest.to_owned())
        };
        look.lines().map(entry).collect::<BTreeMap<_, _>>()
    });
    let paths: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let describe = |path: &String| match (old.get(path), new.get(path)) {
        (None, _) => Some(format!("added {path}")),
        (_, None) => Some(format!("deleted {path}")),
        (old, new) => (old != new).then(|| format!("modified {path}")),
    };
    paths.into_iter().filter_map(describe).collect()
}

#[test]
fn since_any_checkpoint_leads_from_it_to_the_session() {
    let daemon = Daemon::start();
    for seed in seeds(3) {
        let mut random = Rng::with_seed(seed);
        let mut size = 0;
        let (session, workspace) = daemon.session(&edits(&mut random, &mut size, 20));
        let mut checkpoints: Vec<(String, String, std::path::PathBuf)> = Vec::new();
        for round in 0..6 {
            let story = format!("seed {seed}, round {round}");
            match random.u8(..4) {
                0 if round > 0 => session.roll_back(&random.choice(&checkpoints).unwrap().0),
                // With a process in the workspace, a checkpoint is a copy, which the session does not lie on.
                1 => drop(session.ok("sleep 1000 >/dev/null 2>&1 &")),
                _ => {}
            }
            session.ok(&edits(&mut random, &mut size, 10));
            let seen = session.ok(LOOK);
            for (id, look, _) in &checkpoints {
                assert_eq!(changes(&session, &format!("since={id}")), differences(look, &seen), "{story}");
            }
            if let Some((id, _, files)) = random.choice(&checkpoints) {
                let copy = daemon.workspace(&format!("cp -a {}/. .", files.display()));
                apply_layer(&save(&session, &format!("since={id}")), &copy);
                assert_same(&host(&copy, LOOK), &seen, &story);
            }
            let files = daemon.workspace(&format!("cp -a {}/. .", workspace.display()));
            apply_layer(&session.save_diff(), &files);
            checkpoints.push((session.checkpoint(), seen, files));
        }
        session.delete("").json(200);
    }
}

#[test]
fn filtered_commits_in_any_order_lose_nothing() {
    let daemon = Daemon::start();
    for seed in seeds(6) {
        let mut random = Rng::with_seed(seed);
        let mut size = 0;
        let (session, workspace) = daemon.session(&edits(&mut random, &mut size, 25));
        let mut story = format!("seed {seed}");
        for _ in 0..3 {
            let code = edits(&mut random, &mut size, 8);
            let query = format!("exclude={}", random.choice(["a", "/b", "a/", "*.o", "a/b", "b/*"]).unwrap());
            story += &format!("\n{code}\n{query}");
            session.ok(&code);
            let seen = session.ok(LOOK);
            let chosen = changes(&session, &query);
            let before = host(&workspace, LOOK);
            let reply = session.post(&format!("/commit?{query}"), json!({}));
            let done = differences(&before, &host(&workspace, LOOK));
            if reply.status == 200 {
                let paths = |list: &[String]| -> Vec<String> {
                    list.iter().map(|item| item.split_once(' ').unwrap().1.into()).collect()
                };
                assert_eq!(paths(&done), paths(&chosen), "{story}");
            } else {
                reply.assert_error(409, "LAYER_REFUSED", "the filters leave out");
                assert!(done.is_empty(), "{story}");
            }
            assert_same(&session.ok(LOOK), &seen, &story);
        }
        let seen = session.ok(LOOK);
        session.commit();
        assert_same(&host(&workspace, LOOK), &seen, &story);
        session.delete("").json(200);
    }
}
