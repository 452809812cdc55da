//! Three sessions and the host work on one workspace at random. Every write is a line of its own, so
//! a line that vanishes can be traced to whoever removed it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::files::client::Files;
use crate::support::{Daemon, Session, each_identity, host, seeds};

const SEEDS: u64 = 9;
const MOVES: usize = 45;
const FILES: [&str; 6] = ["a", "b", "d/a", "d/b", "d/e/a", "g/a"];
const DIRECTORIES: [&str; 3] = ["d", "d/e", "g"];

type Lines = BTreeSet<String>;
/// The lines of each file.
type Tree = BTreeMap<PathBuf, Lines>;

fn lines_of(tree: &Tree) -> Lines {
    tree.values().flatten().cloned().collect()
}

fn read_tree(root: &Path, directory: &Path, tree: &mut Tree) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            read_tree(root, &path, tree);
        } else {
            let lines = fs::read_to_string(&path).unwrap().lines().map(Into::into).collect();
            tree.insert(path.strip_prefix(root).unwrap().into(), lines);
        }
    }
}

/// What a session has done since its layer was last empty.
#[derive(Clone, Default)]
struct History {
    /// The paths at and below which it shows its own files.
    own_paths: BTreeSet<PathBuf>,
    /// The lines that it saw and then removed.
    removed: Lines,
    /// The lines that it wrote and has not committed.
    pending: Lines,
}

struct User<'a> {
    session: Session<'a>,
    history: History,
    has_files_open: bool,
    checkpoints: Vec<(String, History)>,
    /// The lines of each file that its commits have put. A commit after a rollback may replace them.
    committed: Lines,
}

struct Model<'a> {
    daemon: &'a Daemon,
    workspace: PathBuf,
    users: [User<'a>; 3],
    random: Rng,
    writes: usize,
    /// The file that edits go to, instead of a random one.
    contested: Option<&'static str>,
    story: String,
    /// How many `fail-on-conflict` commits were applied, and how many refused.
    verdicts: [usize; 2],
}

impl Model<'_> {
    fn tree(&self) -> Tree {
        let mut tree = Tree::new();
        read_tree(&self.workspace, &self.workspace, &mut tree);
        tree
    }

    /// Runs `code` in the workspace's root, and leaves the session's shell where it stands.
    fn run(&self, user: usize, code: &str) -> String {
        self.users[user].session.ok(&format!("(cd {}; {code}) 2>/dev/null; true", self.workspace.display()))
    }

    fn view(&self, user: usize) -> Tree {
        let mut tree = Tree::new();
        for found in self.run(user, "grep -r ''").lines() {
            let (path, line) = found.split_once(':').unwrap();
            tree.entry(path.into()).or_default().insert(line.into());
        }
        tree
    }

    /// Code that changes one file or directory. It prints `own PATH` for each path that it takes over,
    /// and `removed LINE` for each line that it sees before removing it.
    fn edit(&mut self) -> (String, String) {
        self.writes += 1;
        let line = format!("line{}", self.writes);
        let file = self.contested.or(self.random.choice(FILES)).unwrap();
        let directory = self.random.choice(DIRECTORIES).unwrap();
        let parents = |path: &str| {
            format!("mkdir -pv $(dirname {path}) | sed \"s/.*'\\(.*\\)'/own \\1/\"; echo own {path}")
        };
        let see = |path: &str| format!("grep -rh '' {path} | sed 's/^/removed /'");
        let code = match self.random.u8(..if self.contested.is_some() { 8 } else { 12 }) {
            0..=3 => format!("{}; echo {line} >>{file}", parents(file)),
            4 | 5 => format!("{}; {{ cat {file}; echo {line}; }} >draft; mv draft {file}", parents(file)),
            6 => format!("{}; {}; echo {line} >{file}", parents(file), see(file)),
            7 => format!("{}; rm {file} && echo own {file}", see(file)),
            8 => format!("{}; rm -r {directory} && echo own {directory}", see(directory)),
            9 => format!(
                "{}; {}; rm -r {directory}; mkdir {directory}; echo {line} >{directory}/a",
                parents(directory),
                see(directory)
            ),
            10 => format!(
                "{}; {}; mkdir draft; echo {line} >draft/a; rm -r {directory}; mv draft {directory}",
                parents(directory),
                see(directory)
            ),
            _ => "test -e g || { mv d g && echo own d && echo own g; }".into(),
        };
        (code, line)
    }

    fn edit_in_session(&mut self, user: usize) {
        let (code, line) = self.edit();
        self.story += &format!("\n{user}: {code}");
        let printed = self.run(user, &code);
        let history = &mut self.users[user].history;
        history.pending.insert(line);
        for (kind, text) in printed.lines().map(|line| line.split_once(' ').unwrap()) {
            match kind {
                "own" => history.own_paths.insert(text.into()),
                _ => history.removed.insert(text.into()),
            };
        }
    }

    fn edit_on_host(&mut self, user: usize) {
        let (code, line) = self.edit();
        let code = format!("({code}) >/dev/null 2>&1 || true");
        match self.random.u8(..3) {
            0 => {
                let file = self.random.choice(FILES).unwrap();
                self.story += &format!("\nupload {line} as {file}");
                Files::host(self.daemon, &self.workspace).write(file, line + "\n");
            }
            // Files that root made would be closed to an unprivileged daemon.
            1 if self.daemon.is_root() => {
                self.story += &format!("\noutside, then refresh: {code}");
                host(&self.workspace, &code);
                assert_eq!(self.users[user].session.post("/refresh", json!({})).status, 200);
            }
            _ => {
                self.story += &format!("\nhost command: {code}");
                let command = json!({ "command": code, "cwd": self.workspace });
                assert_eq!(self.daemon.stream("/command", command).finish().exit_code(), 0);
            }
        }
    }

    fn open_or_close(&mut self, user: usize) {
        let root = self.workspace.display();
        let file = self.random.choice(FILES).unwrap();
        let directory = self.random.choice(DIRECTORIES).unwrap();
        let (code, is_open) = match self.random.u8(..7) {
            0 => (format!("{{ sleep 300 & }} <{root}/{file}"), true),
            1 => (format!("test -e {root}/{file} && exec 7<{root}/{file}"), true),
            2 => (format!("cd {root}/{directory} && {{ sleep 300 & cd {root}; }}"), true),
            3 | 4 => (format!("cd {root}/{directory}"), self.users[user].has_files_open),
            _ => ("exec 7<&-; kill -9 $(jobs -p); wait".into(), false),
        };
        self.story += &format!("\n{user}: {code}");
        self.users[user].session.run(&code);
        self.users[user].has_files_open = is_open;
    }

    fn commit(&mut self, user: usize) {
        let strategies =
            ["fail-on-conflict", "fail-on-conflict", "fail-on-conflict", "overwrite", "skip-existing"];
        let strategy = self.random.choice(strategies).unwrap();
        let mut body = json!({ "strategy": strategy });
        match self.random.u8(..6) {
            0 => body["paths"] = json!([self.random.choice(["a", "d", "d/a", "g"])]),
            1 | 2 if strategy != "skip-existing" && !self.users[user].has_files_open => {
                body["reset_upper_after"] = true.into()
            }
            _ => {}
        }
        let before = self.tree();
        let view = self.view(user);
        let renamed: Lines = view
            .iter()
            .filter(|(path, _)| path.starts_with("g"))
            .flat_map(|(_, lines)| lines.clone())
            .collect();
        let pending = &lines_of(&view) & &self.users[user].history.pending;
        let reply = self.users[user].session.post("/commit", body.clone());
        self.story += &format!("\n{user}: commit {body}: {}", reply.text());
        let after = self.tree();
        if strategy == "fail-on-conflict" {
            self.verdicts[usize::from(reply.status == 409)] += 1;
        }
        if reply.status == 409 {
            let is_conflict = strategy == "fail-on-conflict" && reply.json(409)["code"] == "COMMIT_CONFLICT";
            let is_held = self.users[user].has_files_open && reply.text().contains("a process still uses it");
            assert!(is_conflict || is_held, "{}", self.story);
            assert_eq!(after, before, "a refused commit changed the workspace: {}", self.story);
            if self.random.bool() {
                self.reset(user);
            }
            return;
        }
        assert_eq!(reply.status, 200, "{}", self.story);
        let User { history, committed, .. } = &mut self.users[user];
        let put = after.iter().filter(|(path, lines)| before.get(*path) != Some(lines));
        committed.extend(put.flat_map(|(_, lines)| lines.clone()));
        let gone = &lines_of(&before) - &lines_of(&after);
        let lost = match strategy {
            // Where `paths` names half of a rename, the session still has the lines under the new name.
            "fail-on-conflict" if body["paths"] == json!(["d"]) || body["paths"] == json!(["d/a"]) => {
                &(&gone - &history.removed) - &renamed
            }
            "fail-on-conflict" => &gone - &history.removed,
            "skip-existing" => gone,
            _ => Lines::new(),
        };
        assert!(lost.is_empty(), "the commit lost {lost:?}, from {before:?} to {after:?}: {}", self.story);
        history.pending = &history.pending - &lines_of(&after);
        if strategy != "skip-existing" && body["paths"] == Value::Null {
            let missing = &pending - &lines_of(&after);
            assert!(missing.is_empty(), "the commit left out {missing:?}: {}", self.story);
        }
        if body["reset_upper_after"] == true {
            *history = History::default();
        }
    }

    fn reset(&mut self, user: usize) {
        self.story += &format!("\n{user}: reset");
        let User { session, history, has_files_open, .. } = &mut self.users[user];
        assert_eq!(session.post("/reset", json!({})).status, 200);
        *history = History::default();
        *has_files_open = false;
    }

    fn checkpoint_or_roll_back(&mut self, user: usize) {
        let User { session, history, has_files_open, checkpoints, committed } = &mut self.users[user];
        let index = self.random.usize(..=checkpoints.len());
        let Some((id, then)) = checkpoints.get(index) else {
            self.story += &format!("\n{user}: checkpoint {index}");
            checkpoints.push((session.checkpoint(), history.clone()));
            return;
        };
        self.story += &format!("\n{user}: roll back to {index}");
        session.roll_back(id);
        *history = History {
            own_paths: then.own_paths.clone(),
            removed: &then.removed | committed,
            pending: &then.pending & &history.pending,
        };
        *has_files_open = false;
    }

    /// Chance alone seldom gives these steps in a row: a session holds a file that another one
    /// commits, and commits something else before it edits its stale copy.
    fn contest(&mut self, user: usize) {
        let file = self.random.choice(FILES).unwrap();
        let other = (user + 1) % self.users.len();
        self.story += &format!("\n{user}: hold {file}");
        self.users[user].session.run(&format!("{{ sleep 300 & }} <{}/{file}", self.workspace.display()));
        self.users[user].has_files_open = true;
        self.contested = Some(file);
        self.edit_in_session(other);
        self.commit(other);
        self.commit(user);
        self.edit_in_session(user);
        self.commit(user);
        self.contested = None;
    }

    /// Looking also fills the overlay's cache, which the next write makes stale.
    fn look(&mut self, user: usize) {
        self.story += &format!("\n{user}: look");
        self.run(user, &format!("cat {}", FILES.join(" ")));
        let mut trees = [self.view(user), self.tree()];
        let User { history, has_files_open, .. } = &self.users[user];
        for tree in &mut trees {
            tree.retain(|path, _| !history.own_paths.iter().any(|own| path.starts_with(own)));
        }
        assert!(
            *has_files_open || trees[0] == trees[1],
            "it sees {:?} for {:?}: {}",
            trees[0],
            trees[1],
            self.story
        );
    }

    fn advance(&mut self) {
        let user = self.random.usize(..self.users.len());
        match self.random.u8(..23) {
            0..=5 => self.edit_in_session(user),
            6 | 7 => self.edit_on_host(user),
            8..=10 => self.open_or_close(user),
            11..=15 => self.commit(user),
            16 | 17 => self.checkpoint_or_roll_back(user),
            18 => self.contest(user),
            _ => self.look(user),
        }
    }
}

#[test]
fn no_write_is_lost_and_no_view_stays_stale() {
    let verdicts = std::cell::Cell::new([0; 2]);
    each_identity(|daemon, uid_mode| {
        // The three identities share the seeds out.
        let share = u64::from(daemon.is_root()) + u64::from(uid_mode == "userns");
        for seed in seeds(SEEDS).filter(|seed| seed % 3 == share) {
            let workspace =
                daemon.workspace("mkdir -p d/e; for f in a b d/a d/e/a; do echo first-$f >$f; done");
            let users = [(); 3].map(|()| User {
                session: daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode })),
                history: History::default(),
                has_files_open: false,
                checkpoints: Vec::new(),
                committed: Lines::new(),
            });
            let random = Rng::with_seed(seed);
            let story = format!("seed {seed}");
            let mut model = Model {
                daemon,
                workspace,
                users,
                random,
                writes: 0,
                contested: None,
                story,
                verdicts: verdicts.get(),
            };
            (0..MOVES).for_each(|_| model.advance());
            for user in 0..model.users.len() {
                model.look(user);
                assert_eq!(model.users[user].session.delete("").status, 200);
            }
            verdicts.set(model.verdicts);
        }
    });
    // Refusing every commit would lose nothing either.
    let [applied, refused] = verdicts.get();
    eprintln!("fail-on-conflict: {applied} applied, {refused} refused");
    assert!(refused > 0 && applied > refused / 2, "{applied} commits were applied, and {refused} refused");
}
