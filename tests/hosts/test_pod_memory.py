"""A daemon whose cgroup is as a kubelet leaves it: limited, read-only, and killed as a whole."""

import pytest
from client import TOKEN, Client
from guest import eventually

GROUP = "/sys/fs/cgroup/pod"
HOG = "dd if=/dev/zero of=/dev/null bs=700M count=1"
WORKSPACE = {"path": "/usr/share", "mode": "ro"}


@pytest.fixture
def guest(guests):
    guest = guests("6.12")
    guest.sh(f"""mkdir {GROUP}; echo +cpu +memory +pids >{GROUP}/../cgroup.subtree_control
        echo 400M >{GROUP}/memory.max; echo 1 >{GROUP}/memory.oom.group""")
    yield guest
    print(guest.sh("cat /var/log/pod"))
    guest.sh(f"""echo 1 >{GROUP}/cgroup.kill
        until grep -q 'populated 0' {GROUP}/cgroup.events; do sleep .1; done
        find {GROUP} -type d -delete; rm -r /srv/pod""")


def is_empty(guest):
    return "populated 0" in guest.sh(f"cat {GROUP}/cgroup.events")


def start(guest, arguments=""):
    """Only the daemon joins the group, as PID 1."""
    guest.sh(f"""cat >/tmp/join <<'END'
echo 0 >{GROUP}/cgroup.procs
exec unshare --cgroup sh -c 'umount /sys/fs/cgroup
    mount -t cgroup2 -o ro none /sys/fs/cgroup; exec "$@"' sh "$@"
END
        EXECD_ACCESS_TOKEN={TOKEN} unshare --pid --fork --mount-proc sh /tmp/join \\
            execd --init=true --port 45100 --pool-size 0 --upper-root /srv/pod {arguments} \\
            >/var/log/pod 2>&1 &""")
    client = Client(guest, "127.0.0.1:45100")
    eventually("the daemon listens", client.is_up)
    return client


def test_an_unclaimed_group_dies_whole_as_the_start_warns(guest):
    client = start(guest)
    assert "memory.oom.group is set" in guest.sh("cat /var/log/pod")
    session = client.create(workspace=WORKSPACE)
    client.request("POST", f"{session.url}/run", {"code": HOG, "background": True})
    eventually("the daemon is killed", lambda: is_empty(guest))


def test_in_a_claimed_group_a_hog_dies_alone_at_either_limit(guest):
    client = start(guest, "--claim-cgroup=true --session-memory 100MiB")
    assert "memory.oom.group" not in guest.sh("cat /var/log/pod")
    neighbour = client.create(workspace=WORKSPACE)
    neighbour.ok("A=kept")
    # The second has no limit of its own, and so reaches the pod's.
    for limits in [{}, {"memory_bytes": 0}]:
        with client.create(workspace=WORKSPACE, limits=limits) as hog:
            assert hog.run(HOG)[1]["exit_code"] == 137
        assert neighbour.ok("echo $A") == "kept\n"
    assert "\noom 0\n" not in guest.sh(f"cat {GROUP}/memory.events.local")
