"""The daemon on Debian's kernels: under each identity and on each filesystem, though not in every pairing."""

import pytest
from client import Daemon, Session, main_job
from guest import eventually

HOSTS = [
    ("6.1", "root", "xfs"),
    pytest.param(("6.1", "user", "ext4"), marks=pytest.mark.short),
    ("6.1", "userns", "btrfs"),
    ("6.12", "root", "ext4"),
    ("6.12", "user", "btrfs"),
    ("6.12", "userns", "xfs"),
]
DISKS = {"ext4": "/dev/vdb", "xfs": "/dev/vdc", "btrfs": "/dev/vdd"}
TREE = "mkdir d gone; echo old | tee a d/old >gone/old"
# Each step needs the overlay to mark a directory as opaque.
REPLACE = "rm -r d gone && mkdir d && touch d/new && echo d/* gon*"
CGROUPS = "/sys/fs/cgroup/system.slice/daemon.service/execd-session-*"
# The guest has no network device, so another namespace is the outside, with a web server at two addresses.
OUTSIDE = """test ! -e /run/netns/outside || exit 0
ip netns add outside
ip link add out type veth peer name in netns outside
ip address add 10.9.0.1/24 dev out; ip link set out up
for last in 2 3; do ip -n outside address add 10.9.0.$last/24 dev in; done; ip -n outside link set in up
printf '10.9.0.2 allowed.test\\n10.9.0.3 denied.test\\n' >>/etc/hosts
mkdir /srv/www; echo served >/srv/www/index.html
ip netns exec outside busybox httpd -h /srv/www"""


def start(guest, identity, filesystem):
    guest.sh(f"mkdir -p /data/{filesystem}; mount -t {filesystem} {DISKS[filesystem]} /data/{filesystem}")
    return Daemon(guest, identity, f"/data/{filesystem}/{identity}")


@pytest.fixture(scope="module", params=HOSTS, ids="-".join)
def daemon(request, guests):
    kernel, identity, filesystem = request.param
    guest = guests(kernel)
    guest.sh(f"mkfs.{filesystem} -q {DISKS[filesystem]}")
    daemon = start(guest, identity, filesystem)
    daemon.filesystem = filesystem
    daemon.curl("-X POST -T /payload/busybox-docker.tar", "/v1/images/load")
    yield daemon
    guest.sh(f"systemctl stop daemon; umount /data/{filesystem}")


@pytest.fixture(autouse=True)
def log(daemon):
    """pytest shows it if the test fails."""
    yield
    print(daemon.log()[-4000:])


def test_the_host_lacks_nothing(daemon):
    assert daemon.guest.sh("uname -r").startswith(daemon.guest.kernel + ".")
    assert daemon.guest.sh("findmnt -nt cgroup,cgroup2 -o FSTYPE") == "cgroup2\n"
    found = daemon.json("GET", "/v1/isolated/capabilities")
    assert found["available"] and found["persist"]["available"] and found["network_supported"], found
    assert found["isolator"] == "bwrap", found
    assert all(found["limits"][name] for name in ("memory_bytes", "cpus", "pids")), found


def test_the_main_job(daemon):
    main_job(daemon, daemon.workspace())


@pytest.mark.parametrize("persist", [True, False], ids=["stored", "in_memory"])
def test_branching(daemon, persist):
    with daemon.create(workspace={"path": daemon.workspace(TREE), "persist": persist}) as parent:
        assert parent.ok(f"A=1; {REPLACE}") == "d/new gon*\n"
        checkpoint = parent.post("/checkpoints")["checkpoint_id"]
        parent.ok("rm -r a d; A=2")
        parent.post("/rollback", checkpoint_id=checkpoint)
        with parent.fork() as fork:
            assert fork.ok("echo $A * d/*; rm a") == "1 a d d/new\n"
        assert parent.changes() == ["added d/new", "deleted d/old", "deleted gone", "deleted gone/old"]
        parent.post("/reset")
        assert parent.ok("echo */*") == "d/old gone/old\n"


def test_uploads_and_edits_from_outside_show_in_a_session(daemon):
    workspace = daemon.workspace(TREE)
    with daemon.create(workspace={"path": workspace}) as session:
        session.ok("cat a; test ! -e later")
        daemon.guest.sh(f"cd {workspace}; echo outside >next; mv next a; touch later")
        session.post("/refresh")
        daemon.curl(
            f"""-F 'metadata={{"path": "{workspace}/d/old"}}' -F file=@/etc/hostname""",
            f"{session.url}/files/upload",
        )
        assert session.ok("cat a later d/old") == "outside\nguest\n"


def test_map_owner(daemon):
    body = {"workspace": {"path": daemon.workspace(TREE), "map_owner": True}, "uid": 5001}
    if daemon.identity != "root":
        status, text = daemon.request("POST", "/v1/isolated/session", body)
        assert status == 503 and "NOT_SUPPORTED" in text, text
        return
    with daemon.create(**body) as session:
        assert session.ok(f"{REPLACE}; stat -c %u a") == "d/new gon*\n5001\n"
        session.post("/checkpoints")
        session.post("/commit")
    assert daemon.guest.sh(f"cd {body['workspace']['path']}; stat -c '%n %u' */*") == "d/new 0\n"


def test_xino_is_off_where_the_kernels_default_is_on(daemon):
    daemon.guest.sh("echo 1 >/sys/module/overlay/parameters/xino_auto")
    # The kernel shows the option only if the layers lie on several filesystems.
    with daemon.create(workspace={"path": "/usr/share"}) as session:
        assert "xino=off" in session.ok("grep ' /usr/share ' /proc/mounts")


def test_directories_in_the_home_can_be_replaced(daemon):
    home = "/root" if daemon.owner == "root" else "/home/user"
    daemon.guest.sh(f"cd {home}; rm -rf d gone; {TREE}; chown -R {daemon.owner}: .")
    with daemon.create(workspace={"path": daemon.workspace()}) as session:
        assert session.ok(f"cd; {REPLACE}") == "d/new gon*\n"
    assert daemon.guest.sh(f"cd {home}; echo d/* gone/*") == "d/old gone/old\n"


def test_limits(daemon):
    limits = {"memory_bytes": 64 << 20, "cpus": 1.5, "pids": 12}
    with daemon.create(workspace={"path": daemon.workspace()}, limits=limits) as session:
        written = daemon.guest.sh(f"cd {CGROUPS}; cat memory.max memory.swap.max cpu.max pids.max")
        assert written.splitlines() == ["67108864", "0", "150000 100000", "12"]
        _, last = session.run("dd if=/dev/zero of=/dev/null bs=200M count=1")
        assert (last["exit_code"], last.get("reason")) == (137, "memory")
        assert "can't fork" in session.run("busybox sh -c 'for _ in $(seq 20); do sleep 600 & done'")[0]
        # A commit freezes those that started.
        session.ok(": >a")
        assert session.post("/commit")["added"] == 1
        usage = session.get()["usage"]
        assert 8 <= usage["pids"] <= 12 and usage["cpu_microseconds"] > 0 and usage["memory_bytes"] > 0
    eventually("its cgroup is gone", lambda: daemon.guest.call(script=f"test -d {CGROUPS}")[0] == 1)


def test_an_image_with_a_network_policy_and_a_snapshot(daemon):
    daemon.guest.sh(OUTSIDE)
    policy = {"egress": [{"action": "allow", "target": "allowed.test"}]}
    with daemon.create(image="busybox", network=policy) as session:
        assert session.ok("wget -qO- http://allowed.test") == "served\n"
        session.ok("! wget -qO- http://denied.test && ! wget -qO- http://10.9.0.3")
        denied = {item.get("name") or item["address"] for item in session.get("/network/denied")["denied"]}
        assert denied == {"denied.test", "10.9.0.3"}
        session.ok(
            "rm -r /home; mkdir -p /home/new; chown 1000:1000 /home/new; su user -c 'touch /home/new/a'"
        )
        checkpoint = session.post("/checkpoints")["checkpoint_id"]
        session.ok("rm -r /home")
        session.post("/rollback", checkpoint_id=checkpoint)
        session.ok("export MODE=test")
        snapshot = session.post("/snapshots")["snapshot_id"]
    with daemon.create(snapshot_id=snapshot) as session:
        assert session.ok("echo $MODE /home/* $(stat -c %u /home/new/a)") == "test /home/new 1000\n"


def test_a_sandbox_of_the_lifecycle_api(daemon):
    body = {
        "image": {"uri": "busybox"},
        "entrypoint": ["httpd", "-f", "-p", "8000", "-h", "/tmp"],
        "resourceLimits": {"cpu": "1", "memory": "256Mi"},
        "lifecycle": {"preStart": {"command": ["sh", "-c", "echo ready >/tmp/page"], "timeoutSeconds": 600}},
    }
    sandbox_id = daemon.json("POST", "/v1/sandboxes", body)["id"]
    url = f"/v1/sandboxes/{sandbox_id}"

    def wait_for(state):
        eventually(
            "it settles",
            lambda: not daemon.json("GET", url)["status"]["state"].endswith(("Pending", "ausing", "uming")),
        )
        assert daemon.json("GET", url)["status"]["state"] == state, daemon.json("GET", url)

    wait_for("Running")
    eventually(
        "its server answers", lambda: daemon.request("GET", f"{url}/proxy/8000/page") == (200, "ready\n")
    )
    daemon.json("POST", f"{url}/pause")
    wait_for("Paused")
    assert daemon.guest.sh(f"cat {CGROUPS}/cgroup.freeze") == "1\n"
    daemon.json("POST", f"{url}/resume")
    wait_for("Running")
    output, _ = daemon.stream(f"{url}/proxy/44772/command", {"command": "id -u", "uid": 1000})
    assert output.strip() == "1000"
    assert "added tmp/page" in Session(daemon, sandbox_id).changes()
    daemon.json("DELETE", url)


def restart_after_a_power_cut(daemon):
    daemon.guest.cut_power()
    daemon.guest.boot()
    start(daemon.guest, daemon.identity, daemon.filesystem)


def test_a_power_cut_after_a_commit(daemon):
    workspace = daemon.workspace(TREE)
    daemon.guest.sh("sync")
    session = daemon.create(workspace={"path": workspace})
    expected = session.ok(f"{REPLACE} >/dev/null; seq 100000 >a; ln -s a link; ls -AR; cksum link")
    session.post("/commit")
    restart_after_a_power_cut(daemon)
    assert daemon.guest.sh(f"cd {workspace}; ls -AR; cksum link") == expected


def test_a_power_cut_after_a_snapshot(daemon):
    session = daemon.create(image="busybox", workspace={"path": daemon.workspace(TREE)})
    describe = "echo $MODE; ls -AR . /home; md5sum a /big"
    expected = session.ok(
        f"{REPLACE} >/dev/null; rm -r /home/user; seq 100000 >/big; export MODE=test; {describe}"
    )
    snapshot = session.post("/snapshots")["snapshot_id"]
    restart_after_a_power_cut(daemon)
    with daemon.create(snapshot_id=snapshot) as session:
        assert session.ok(describe) == expected
