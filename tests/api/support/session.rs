//! An isolated session, as a test drives it.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::daemon::Daemon;
use super::host;
use super::http::{Events, Reply, Transcript};

pub struct Session<'a> {
    pub daemon: &'a Daemon,
    pub url: String,
    /// The reply to its create.
    pub created: Value,
}

impl Daemon {
    pub fn try_create(&self, body: Value) -> Reply {
        self.post("/v1/isolated/session", body)
    }

    #[track_caller]
    pub fn create(&self, body: Value) -> Session<'_> {
        self.attach(self.try_create(body).json(201))
    }

    pub fn attach(&self, created: Value) -> Session<'_> {
        Session {
            daemon: self,
            url: format!("/v1/isolated/session/{}", created["session_id"].as_str().unwrap()),
            created,
        }
    }

    /// A session with the default settings.
    #[track_caller]
    pub fn session_on(&self, workspace: &Path) -> Session<'_> {
        self.create(json!({ "workspace": { "path": workspace } }))
    }

    /// A default session on a new workspace that `code` fills.
    #[track_caller]
    pub fn session(&self, code: &str) -> (Session<'_>, PathBuf) {
        let workspace = self.workspace(code);
        (self.session_on(&workspace), workspace)
    }
}

impl Session<'_> {
    pub fn get(&self, suffix: &str) -> Reply {
        self.daemon.get(&format!("{}{suffix}", self.url))
    }

    pub fn post(&self, suffix: &str, body: Value) -> Reply {
        self.daemon.post(&format!("{}{suffix}", self.url), body)
    }

    pub fn delete(&self, suffix: &str) -> Reply {
        self.daemon.delete(&format!("{}{suffix}", self.url))
    }

    #[track_caller]
    pub fn start(&self, body: Value) -> Events {
        self.daemon.stream(&format!("{}/run", self.url), body)
    }

    #[track_caller]
    pub fn run(&self, code: &str) -> Transcript {
        self.start(json!({ "code": code })).finish()
    }

    /// The output of `code`, which must succeed.
    #[track_caller]
    pub fn ok(&self, code: &str) -> String {
        let run = self.run(code);
        assert_eq!(run.exit_code(), 0, "`{code}` printed {:?}", run.stdout());
        run.stdout()
    }

    /// The output of `code`, which must run and fail. A missing program or a signal does not count.
    #[track_caller]
    pub fn fails(&self, code: &str) -> String {
        let run = self.run(code);
        let status = run.exit_code();
        assert!((1..126).contains(&status), "`{code}` ended with {status} and printed {:?}", run.stdout());
        run.stdout()
    }

    /// Starts a background run, and returns the suffix of its URL.
    #[track_caller]
    pub fn background(&self, code: &str) -> String {
        format!(
            "/runs/{}",
            self.post("/run", json!({ "code": code, "background": true })).json(202)["run_id"]
                .as_str()
                .unwrap()
        )
    }

    #[track_caller]
    pub fn commit(&self) -> Value {
        self.post("/commit", json!({})).json(200)
    }

    /// Saves the diff, and returns where.
    #[track_caller]
    pub fn save_diff(&self) -> PathBuf {
        let (diff, path) = (
            self.get("/diff"),
            self.daemon.path(&format!("{}.tgz", self.created["session_id"].as_str().unwrap())),
        );
        assert_eq!(diff.status, 200, "{}", diff.text());
        std::fs::write(&path, diff.body).unwrap();
        path
    }

    /// The names in the diff, as GNU tar reads them.
    #[track_caller]
    pub fn diff_names(&self) -> Vec<String> {
        host(Path::new("/"), &format!("tar tzf {}", self.save_diff().display()))
            .lines()
            .map(Into::into)
            .collect()
    }
}

impl<'a> Session<'a> {
    /// Returns its id.
    #[track_caller]
    pub fn checkpoint(&self) -> String {
        self.post("/checkpoints", json!({})).json(201)["checkpoint_id"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn roll_back(&self, checkpoint: &str) {
        self.post("/rollback", json!({ "checkpoint_id": checkpoint })).json(200);
    }

    #[track_caller]
    pub fn fork(&self, body: Value) -> Vec<Session<'a>> {
        let reply = self.post("/fork", body).json(201);
        reply["sessions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|created| self.daemon.attach(created.clone()))
            .collect()
    }

    /// Each as "added a/b".
    #[track_caller]
    pub fn changes(&self) -> Vec<String> {
        let describe = |item: &Value| ["change", "path"].map(|key| item[key].as_str().unwrap()).join(" ");
        self.get("/changes").json(200)["changes"].as_array().unwrap().iter().map(describe).collect()
    }

    /// Saves the patch, and returns where.
    #[track_caller]
    pub fn save_patch(&self) -> PathBuf {
        let (patch, path) = (self.get("/diff?format=patch"), self.daemon.path("changes.patch"));
        assert_eq!(patch.status, 200, "{}", patch.text());
        std::fs::write(&path, patch.body).unwrap();
        path
    }
}
