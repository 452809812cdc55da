//! After random file operations, commit and diff both reproduce what the session saw.

use fastrand::Rng;
use serde_json::json;

use crate::support::{Daemon, apply_layer, assert_same, each_identity, host, seeds};

const SEEDS: u64 = 5;
const ROUNDS: usize = 3;
const OPERATIONS: usize = 40;

/// Everything about a tree that should survive: names, types, modes, owners, times, link targets,
/// content and attributes.
const LOOK: &str = r"export LC_ALL=C
    find . -mindepth 1 -printf '%P %y %m %U:%G %T@ %l\n' | sort | cat -v
    find . -type f -print0 | sort -z | xargs -0r md5sum | cat -v
    find . \( -type f -o -type d \) -print0 | sort -z | xargs -0r getfattr -d -m '^user\.k|^system\.posix' | cat -v";

/// A few names at a few depths, so that operations often collide.
fn path(random: &mut Rng) -> String {
    let names = ["a", "b", "c", r"$'\xff *'"];
    (0..random.choice([1, 1, 2, 2, 3]).unwrap())
        .map(|_| random.choice(names).unwrap())
        .collect::<Vec<_>>()
        .join("/")
}

fn operation(random: &mut Rng, may_chown: bool) -> String {
    let (p, q, n) = (path(random), path(random), random.u32(..));
    match random.u8(..18) {
        0..=2 => format!("mkdir -p {p}"),
        3 | 4 => format!("test -p {p} || echo {n} >{p}"),
        5 => format!("test -p {p} || echo {n} >>{p}"),
        6 => format!("rm -rf {p}"),
        7 => format!("rm -rf {p}; mkdir {p}"),
        8..=10 => format!("mv -T {p} {q}"),
        11 => format!("mv -T {p} swap && mv -T {q} {p}; mv -T swap {q}"),
        12 => format!(
            "rm -rf {p}; {}",
            random.choice([format!("ln -s nowhere/{n} {p}"), format!("mkfifo {p}")]).unwrap()
        ),
        13 => format!("ln -T {p} {q}"),
        14 => format!("chmod {} {p}", random.choice(["700", "755", "1777", "555", "500"]).unwrap()),
        15 => format!("touch -chd @{n}.5 {p}"),
        16 if may_chown => format!("chown -h {}:{} {p}", n % 5, n % 7),
        _ => random
            .choice([format!("setfattr -hn user.k{} -v {n} {p}", n % 2), format!("setfattr -hx user.k0 {p}")])
            .unwrap(),
    }
}

fn operations(random: &mut Rng, may_chown: bool) -> String {
    let script: Vec<_> = (0..OPERATIONS).map(|_| operation(random, may_chown)).collect();
    format!("{{\n{}\ntrue; }} 2>/dev/null", script.join("\n"))
}

fn check(daemon: &Daemon, uid_mode: &str, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let may_chown = uid_mode == "setpriv" && daemon.is_root();
    let workspace = daemon.workspace(&format!("set +e; {}", operations(&mut random, may_chown)));
    let session =
        daemon.create(json!({ "workspace": { "path": workspace, "persist": {} }, "uid_mode": uid_mode }));
    for round in 0..ROUNDS {
        let script = operations(&mut random, may_chown);
        let context = format!("seed {seed}, round {round}, {uid_mode}, root: {}\n{script}", daemon.is_root());
        session.ok(&script);
        let seen = session.ok(&format!("({LOOK})"));
        let is_last = round + 1 == ROUNDS;
        if is_last && seed.is_multiple_of(2) {
            // A retained layer is committed without a mount.
            session.delete("").json(200);
        }

        let (copy, diff) =
            (daemon.workspace(&format!("cp -a {}/. .", workspace.display())), session.save_diff());
        apply_layer(&diff, &copy);
        assert_same(&host(&copy, LOOK), &seen, &format!("the diff is wrong: {context}"));

        let (exported, reset) = (std::fs::read(diff).unwrap(), random.u8(..4) == 0);
        session.post("/commit", json!({ "reset_upper_after": reset })).json(200);
        assert_same(&host(&workspace, LOOK), &seen, &format!("the commit is wrong: {context}"));
        assert!(
            reset || std::fs::read(session.save_diff()).unwrap() == exported,
            "the commit changed the diff: {context}"
        );
        if !is_last {
            assert_same(
                &session.ok(&format!("({LOOK})")),
                &seen,
                &format!("the commit changed the session's view: {context}"),
            );
        }
    }
    session.delete("?purge=true").json(200);
}

#[test]
fn commit_and_diff_reproduce_the_sessions_view() {
    each_identity(|daemon, uid_mode| seeds(SEEDS).for_each(|seed| check(daemon, uid_mode, seed)));
}

#[test]
fn links_lists_and_locked_modes_are_committed() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("mkdir locked; touch locked/old; chmod 555 locked");
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session.ok("mkdir n; echo 1 >a; ln a n/b; setfacl -m u:$UID:r a; setfacl -dm u:$UID:r n");
        session.commit();
        session.ok("mv n m; chmod 755 locked; rm locked/old; echo 2 >locked/new; chmod 0 locked/new locked");
        assert!(session.diff_names().contains(&"locked/new".into()));
        session.commit();
        let look = "test a -ef m/b; getfacl -cs a m | grep -c ':[0-9a-z]\\+:r--'; stat -c '%n %a' locked locked/*; cat locked/new";
        assert_eq!(host(&workspace, look), "2\nlocked 0\nlocked/new 0\n2\n");
        session.delete("").json(200);
    });
}
