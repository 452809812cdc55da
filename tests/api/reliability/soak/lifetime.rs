//! One session's life of random steps, checked against a model of its files and its shell.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::files::client::Files;
use crate::support::{Daemon, Session, eventually};

pub const IMAGE: &str = "busybox";
const NAMES: [&str; 3] = ["a", "b", "c"];
const SHOW: &str = r#"for f in a b c; do [ -e $f ] && echo "$f=$(cat $f)"; done; echo "V=$V""#;

type Contents = BTreeMap<&'static str, u32>;

#[derive(Clone, Default)]
struct Model {
    files: Contents,
    variable: String,
}

impl Model {
    fn shown(&self) -> String {
        let files: String = self.files.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
        format!("{files}V={}\n", self.variable)
    }
}

struct Lifetime<'a> {
    session: Session<'a>,
    workspace: &'a Path,
    random: Rng,
    model: Model,
    checkpoint: Option<(String, Model)>,
}

pub fn live(daemon: &Daemon, workspace: &Path, seed: u64) {
    let mut random = Rng::with_seed(seed);
    fs::create_dir_all(workspace).unwrap();
    NAMES.iter().for_each(|name| drop(fs::remove_file(workspace.join(name))));
    fs::write(workspace.join("a"), "0").unwrap();
    let model = Model { files: [("a", 0)].into(), ..Model::default() };
    let persist = random.u8(..4) > 0;
    let mut body = json!({ "workspace": { "path": workspace, "mode": "overlay", "persist": persist } });
    match random.u8(..6) {
        0 | 1 => body["image"] = IMAGE.into(),
        2 => body["network"] = json!({ "defaultAction": "deny" }),
        _ => {}
    }
    match random.u8(..20) {
        0 => {
            let run = daemon.stream("/v1/isolated/run", json!({ "code": SHOW, "session": body }));
            return assert_eq!(run.finish().stdout(), model.shown());
        }
        1 => return hang_up(daemon, "/v1/isolated/run", &json!({ "code": "sleep 300", "session": body })),
        _ => {}
    }
    let mut life = Lifetime { session: daemon.create(body), workspace, random, model, checkpoint: None };
    for _ in 0..life.random.u8(..6) {
        life.step();
    }
    life.end(persist);
}

/// What `code` prints in a session that starts from a snapshot of this one. Both are then deleted.
pub fn through_snapshot(session: &Session, code: &str) -> String {
    let daemon = session.daemon;
    let id = session.post("/snapshots", json!({})).json(201)["snapshot_id"].as_str().unwrap().to_owned();
    let copy = daemon.create(json!({ "snapshot_id": id }));
    let printed = copy.ok(code);
    copy.delete("").json(200);
    assert!(daemon.delete(&format!("/v1/snapshots/{id}")).status < 300);
    printed
}

/// Connects through the relay to a server on the host's loopback, which answers with `value`.
fn through_relay(session: &Session, value: u32) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let policy = json!({ "defaultAction": "deny", "host_ports": [port] });
    let url = format!("{}/network", session.url);
    session.daemon.request("PUT", &url, &[], policy.to_string().as_bytes()).json(200);
    let code = match session.created["image"].is_null() {
        true => format!("cat </dev/tcp/127.0.0.1/{port}"),
        false => format!("nc 127.0.0.1 {port}"),
    };
    let run = session.start(json!({ "code": code }));
    writeln!(listener.accept().unwrap().0, "{value}").unwrap();
    assert_eq!(run.finish().stdout(), format!("{value}\n"));
}

/// Sends a request, and leaves without its reply.
fn hang_up(daemon: &Daemon, path: &str, body: &Value) {
    let body = body.to_string();
    let request =
        format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    TcpStream::connect(&daemon.address).unwrap().write_all(request.as_bytes()).unwrap();
}

impl Lifetime<'_> {
    fn step(&mut self) {
        let (session, model) = (&self.session, &mut self.model);
        let (name, value) = (NAMES[self.random.usize(..NAMES.len())], self.random.u32(1..));
        match self.random.u8(..15) {
            0 | 1 => {
                session.ok(&format!("printf {value} >{name}; V={value}"));
                model.files.insert(name, value);
                model.variable = value.to_string();
            }
            2 => {
                Files::of(session).write(name, value.to_string());
                model.files.insert(name, value);
            }
            3 => {
                session.ok(&format!("rm -f {name}"));
                model.files.remove(name);
            }
            4 => {
                let reply = Files::of(session).download(name);
                match model.files.get(name) {
                    Some(value) => assert_eq!((reply.status, reply.text()), (200, value.to_string())),
                    None => assert_eq!(reply.status, 404, "{}", reply.text()),
                }
            }
            5 => self.checkpoint = Some((session.checkpoint(), model.clone())),
            6 => {
                let (id, then) = self.checkpoint.get_or_insert_with(|| (session.checkpoint(), model.clone()));
                session.ok(&format!("printf {value} >{name}; V={value}; sleep 300 &"));
                session.roll_back(id);
                *model = then.clone();
            }
            7 => {
                for fork in session.fork(json!({ "count": self.random.u8(1..3) })) {
                    assert_eq!(fork.ok(&format!("{SHOW}; printf 0 >{name}")), model.shown());
                    fork.delete("").json(200);
                }
            }
            8 => {
                let mut run = session.start(json!({ "code": "sleep 300" }));
                let url = format!("/runs/{}", run.id());
                drop(run);
                eventually("the run is stopped", || session.get(&url).json(200)["reason"] == "interrupted");
            }
            9 => assert_eq!(session.run("kill -9 $$").exit_code(), 137),
            10 => {
                let run = session.background("sleep 300");
                if self.random.bool() {
                    session.delete(&run).json(200);
                    assert_eq!(session.get(&run).json(200)["running"], false);
                }
            }
            11 => drop(Files::of(session).begin_upload(name, b"cut off")),
            12 => assert_eq!(through_snapshot(session, SHOW), model.shown()),
            13 if !session.created["network"].is_null() => through_relay(session, value),
            _ => {
                assert_eq!(session.run(&format!("exit {}", value % 100)).exit_code(), i64::from(value % 100))
            }
        }
    }

    fn end(mut self, persist: bool) {
        let session = &self.session;
        assert_eq!(session.ok(SHOW), self.model.shown());
        let ending = self.random.u8(..10);
        if ending == 0 {
            self.kill_sandbox();
        }
        let committed = persist && self.random.bool();
        if committed {
            session.commit();
        }
        let read = |name| Some((name, fs::read_to_string(self.workspace.join(name)).ok()?.parse().unwrap()));
        let on_host: Contents = NAMES.into_iter().filter_map(read).collect();
        assert_eq!(on_host, if committed { self.model.files.clone() } else { [("a", 0)].into() });
        assert_eq!(fs::read_dir(self.workspace).unwrap().count(), on_host.len(), "there is a stray file");

        let unheard =
            |route| hang_up(session.daemon, &format!("{}/{route}", session.url), &json!({ "code": "yes" }));
        let running = (ending == 1).then(|| session.start(json!({ "code": "sleep 300" })));
        match ending {
            2 => unheard("run"),
            3 => unheard("checkpoints"),
            4 => unheard("reset"),
            _ => {}
        }
        session.delete("").json(200);
        if let Some(run) = running {
            assert_eq!(run.finish().last()["error"]["evalue"], "session terminated");
        }
        assert_eq!(session.get("").status, 404);
    }

    /// Kills the process that is PID 1 of the session's namespace, and is the daemon's descendant.
    fn kill_sandbox(&self) {
        let namespace = self.session.ok("readlink /proc/self/ns/pid");
        let is_init = |pid: &i32| {
            let status = || fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            fs::read_link(format!("/proc/{pid}/ns/pid")).is_ok_and(|link| link == Path::new(namespace.trim()))
                && status().lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
        };
        // The kernel's lists of children can miss some while others come and go.
        eventually("its init is found", || {
            let init = self.session.daemon.descendants().into_iter().find(is_init).and_then(Pid::from_raw);
            init.is_some_and(|init| kill_process(init, Signal::KILL).is_ok())
        });
        eventually("the session is dead", || self.session.get("").json(200)["status"] == "dead");
    }
}
