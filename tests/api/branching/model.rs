//! Random edits, checkpoints, rollbacks, forks, commits and deletes, against plain directories.

use std::collections::BTreeSet;
use std::path::PathBuf;

use fastrand::Rng;
use serde_json::json;

use super::checkpoints::lower_layers;
use crate::support::{Daemon, Session, apply_layer, assert_same, each_identity, eventually, host, seeds};

const SEEDS: u64 = 2;
const MOVES: usize = 40;

/// One line for each path, with all that matters of it. A file's is followed by one with its content.
const LOOK: &str = r"{ find . -mindepth 1 -printf '%P %y %m %l\n'; grep -r '' . | cut -c3- | sed 's/:/ = /'; } | LC_ALL=C sort";

fn script(random: &mut Rng) -> String {
    let mut path = || {
        let depth = random.choice([1, 1, 2, 2, 3]).unwrap();
        (0..depth).map(|_| random.choice(["a", "b", "c"]).unwrap()).collect::<Vec<_>>().join("/")
    };
    let paths: Vec<_> = (0..8).map(|_| (path(), path())).collect();
    let operations = paths.into_iter().map(|(p, q)| match (random.u8(..12), random.u32(..)) {
        (0..=2, _) => format!("mkdir -p {p}"),
        (3..=5, n) => format!("echo {n} >{p}"),
        (6, _) => format!("rm -rf {p}"),
        (7, _) => format!("rm -rf {p}; mkdir {p}"),
        (8 | 9, _) => format!("test -e {q} || mv -T {p} {q}"),
        (10, n) => format!("rm -rf {p}; ln -s nowhere/{n} {p}"),
        (_, n) => format!("test -d {p} && chmod {} {p}", ["700", "755", "770"][n as usize % 3]),
    });
    format!("{{ {}; true; }} 2>/dev/null", operations.collect::<Vec<_>>().join("; "))
}

fn files(look: &str) -> BTreeSet<&str> {
    look.lines().filter(|line| line.contains(" = ")).collect()
}

/// What a session or a checkpoint should show.
#[derive(Clone)]
struct Expected {
    look: String,
    /// The workspace when `look` was taken. Any later commit shows through where the two agree.
    beneath: String,
    commits_before: usize,
    /// Whether it has seen all that is in the workspace, so that a commit makes the two equal.
    has_seen_all: bool,
}

struct Branch<'a> {
    session: Session<'a>,
    expected: Expected,
    checkpoints: Vec<(String, Expected)>,
}

struct Model<'a> {
    daemon: &'a Daemon,
    workspace: PathBuf,
    beneath: String,
    commits: usize,
    branches: Vec<Branch<'a>>,
    story: String,
}

impl Model<'_> {
    fn check(&mut self, index: usize) {
        let Branch { session, expected, .. } = &mut self.branches[index];
        let look = session.ok(LOOK);
        if expected.commits_before == self.commits {
            assert_same(&look, &expected.look, &self.story);
        } else {
            let own = &files(&expected.look) - &files(&expected.beneath);
            assert!(own.is_subset(&files(&look)), "it lost some of {own:?}:\n{look}\n{}", self.story);
            *expected = Expected {
                look,
                beneath: self.beneath.clone(),
                commits_before: self.commits,
                has_seen_all: false,
            };
        }
    }

    /// The list of changes, the diff and the patch all lead from the workspace to the session's view.
    fn check_exports(&self, Branch { session, expected, .. }: &Branch) {
        let [ours, theirs] =
            [&expected.look, &self.beneath].map(|look| look.lines().collect::<BTreeSet<_>>());
        let differing: BTreeSet<_> =
            (&ours ^ &theirs).iter().map(|line| line.split(' ').next().unwrap()).collect();
        let changes = session.changes();
        let listed: BTreeSet<_> = changes.iter().map(|change| change.split(' ').nth(1).unwrap()).collect();
        assert_eq!(listed, differing, "{}", self.story);

        let copy = || self.daemon.workspace(&format!("cp -a {}/. .", self.workspace.display()));
        let unpacked = copy();
        apply_layer(&session.save_diff(), &unpacked);
        assert_same(&host(&unpacked, LOOK), &expected.look, &format!("the diff is wrong: {}", self.story));
        let apply = format!(
            "find . -type d -empty -delete 2>&-||:; git apply --allow-empty {}",
            session.save_patch().display()
        );
        let patched = host(&copy(), &format!("touch .keep; {apply}; {LOOK}"));
        assert_eq!(files(&patched), files(&expected.look), "the patch is wrong: {}", self.story);
    }

    fn commit(&mut self, index: usize, reset: bool) {
        let Branch { session, expected, .. } = &self.branches[index];
        session.post("/commit", json!({ "reset_upper_after": reset })).json(200);
        let (workspace, view) = (host(&self.workspace, LOOK), session.ok(LOOK));
        if expected.has_seen_all {
            assert_same(&workspace, &expected.look, &format!("the commit is wrong: {}", self.story));
        }
        assert_same(&view, if reset { &workspace } else { &expected.look }, &self.story);
        let has_seen_all = expected.has_seen_all || reset;
        (self.beneath, self.commits) = (workspace.clone(), self.commits + 1);
        self.branches[index].expected =
            Expected { look: view, beneath: workspace, commits_before: self.commits, has_seen_all };
    }

    fn advance(&mut self, random: &mut Rng) {
        let (index, choice, count) =
            (random.usize(..self.branches.len()), random.u8(..20), self.branches.len());
        self.check(index);
        let branch = &mut self.branches[index];
        let checkpoint = random.choice(branch.checkpoints.clone());
        self.story += &format!(
            "\nsession {index}: move {choice}, checkpoint {:?}",
            checkpoint.as_ref().map(|(id, _)| id)
        );
        match (choice, checkpoint) {
            (0..=3, _) => {
                branch.checkpoints.push((branch.session.checkpoint(), branch.expected.clone()));
                self.story += &format!(" made {}", branch.checkpoints.last().unwrap().0);
            }
            (4 | 5, Some((id, expected))) => {
                branch.session.roll_back(&id);
                branch.expected = expected;
            }
            (6 | 7, checkpoint) if count < 4 => {
                let (id, expected) = checkpoint.filter(|_| choice == 6).unzip();
                let session = branch.session.fork(json!({ "checkpoint_id": id })).remove(0);
                let expected = expected.unwrap_or_else(|| branch.expected.clone());
                self.branches.push(Branch { session, expected, checkpoints: Vec::new() });
            }
            (8, _) => self.commit(index, random.u8(..4) == 0),
            (9, _) if count > 1 => drop(self.branches.remove(index).session.delete("").json(200)),
            (10, Some((id, _))) => {
                branch.session.delete(&format!("/checkpoints/{id}")).json(200);
                branch.checkpoints.retain(|(other, _)| *other != id);
            }
            (11, _) => self.check_exports(&self.branches[index]),
            (12, _) => {
                // A process in the workspace makes the checkpoint copy.
                branch.session.ok("sleep 300 &");
                branch.checkpoints.push((branch.session.checkpoint(), branch.expected.clone()));
                branch.session.ok("kill $!; wait");
            }
            _ => {
                let script = script(random);
                self.story += &format!(" {script}");
                let on_a_copy = format!(
                    "rm -rf /tmp/copy; cp -a . /tmp/copy; (cd /tmp/copy; {script}; {LOOK}); {script}"
                );
                branch.expected.look = branch.session.ok(&on_a_copy);
            }
        }
    }
}

#[test]
fn branches_behave_as_copies_of_a_directory() {
    each_identity(|daemon, uid_mode| {
        for seed in seeds(SEEDS) {
            let mut random =
                Rng::with_seed(seed * 3 + u64::from(daemon.is_root()) + u64::from(uid_mode == "userns"));
            let workspace =
                daemon.workspace(&format!("set +e; {}; {}", script(&mut random), script(&mut random)));
            let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
            let beneath = host(&workspace, LOOK);
            let expected = Expected {
                look: beneath.clone(),
                beneath: beneath.clone(),
                commits_before: 0,
                has_seen_all: true,
            };
            let (branches, story) =
                (vec![Branch { session, expected, checkpoints: Vec::new() }], format!("seed {seed}"));
            let mut model = Model { daemon, workspace, beneath, commits: 0, branches, story };
            (0..MOVES).for_each(|_| model.advance(&mut random));
            for index in 0..model.branches.len() {
                model.check(index);
                model.check_exports(&model.branches[index]);
            }
            model.commit(model.branches.len() - 1, false);
            model.branches.iter().for_each(|branch| drop(branch.session.delete("").json(200)));
        }
        eventually("every layer is freed", || lower_layers(daemon) == 0);
    });
}
