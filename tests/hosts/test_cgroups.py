"""Limits in cgroup v2 groups that are made by hand, shared with other processes, or out of reach."""

import pytest
from client import TOKEN, Client
from guest import eventually

TOP = "/sys/fs/cgroup/by-hand"
GROUP = f"{TOP}/group"
AS_USER = "setpriv --reuid=user --regid=user --clear-groups"
WITH_COMPANION = """sh -c 'sleep 1000 & exec "$@"' sh"""


@pytest.fixture
def guest(guests):
    """It has `GROUP`, which is delegated to the user."""
    guest = guests("6.12")
    guest.sh(f"""mkdir -p {GROUP}; install -d -o user -g user /srv/by-hand
        for group in {TOP}/.. {TOP}; do echo +cpu +memory +pids >$group/cgroup.subtree_control; done
        chown user: {GROUP} {GROUP}/cgroup.{{procs,subtree_control,threads}}""")
    yield guest
    print(guest.sh("cat /var/log/by-hand-*"))
    guest.sh(f"""echo 1 >{TOP}/cgroup.kill; until grep -q 'populated 0' {TOP}/cgroup.events; do sleep .1; done
        find {TOP} -type d -delete; rm -r /srv/by-hand /var/log/by-hand-*""")


class Daemon(Client):
    """It starts in `group`, under `wrapper`."""

    def __init__(self, guest, wrapper=AS_USER, arguments="", group=GROUP, port=45000):
        super().__init__(guest, f"127.0.0.1:{port}")
        self.pid = int(
            guest.sh(f"""(echo $BASHPID >{group}/cgroup.procs
                export EXECD_ACCESS_TOKEN={TOKEN} HOME=/srv/by-hand
                exec {wrapper} execd --port {port} --upper-root /srv/by-hand/{port} {arguments}
                ) >/var/log/by-hand-{port} 2>&1 & echo $!""")
        )
        eventually("the daemon listens", lambda: self.is_up() or self.has_ended())
        self.found = self.json("GET", "/v1/isolated/capabilities")

    def has_ended(self):
        return self.guest.call(script=f"grep -q '^State:.[^Z]' /proc/{self.pid}/status")[0] != 0

    def stop(self, signal="TERM"):
        self.guest.sh(f"kill -{signal} {self.pid}")
        eventually("the daemon ends", self.has_ended)

    def assert_limits_work(self):
        assert all(self.found["limits"].values()), self.found
        session = self.create(workspace={"path": "/usr/share", "mode": "ro"}, limits={"pids": 17})
        session.ok("true")
        assert "17" in self.guest.sh(f"find {TOP} -path '*/execd-session-*/pids.max' | xargs cat").split()

    def assert_no_limits(self, cause, remedy):
        assert not any(self.found["limits"].values()) and cause in self.found["message"], self.found
        assert remedy in self.guest.sh(f"EXECD_ACCESS_TOKEN={TOKEN} execctl --url {self.address} doctor")


def assert_as_found(guest):
    assert guest.sh(f"cat {GROUP}/cgroup.subtree_control; find {GROUP} -mindepth 1 -type d").strip() == ""
    guest.sh(f"echo $$ >{GROUP}/cgroup.procs")


def test_the_last_daemon_leaves_the_group_as_it_was_found(guest):
    first = Daemon(guest)
    first.assert_limits_work()
    second = Daemon(guest, group=f"{GROUP}/execd-daemon", port=45001)
    first.stop()
    second.assert_limits_work()
    second.stop()
    assert_as_found(guest)


def test_a_daemon_restores_the_group_of_one_that_was_killed(guest):
    Daemon(guest).stop("KILL")
    Daemon(guest, group=f"{GROUP}/execd-daemon").stop()
    assert_as_found(guest)


def test_other_processes_move_only_in_a_group_that_is_the_daemons_to_manage(guest):
    daemon = Daemon(guest, f"{AS_USER} {WITH_COMPANION}")
    daemon.assert_no_limits("other processes share", "Delegate=yes")
    daemon.stop()
    assert_as_found(guest)

    daemon = Daemon(guest, arguments=f"--cgroup-root {GROUP}")
    daemon.assert_limits_work()
    daemon.stop()
    assert_as_found(guest)
    assert guest.sh(f"for pid in $(cat {GROUP}/cgroup.procs); do cat /proc/$pid/comm; done") == "sleep\n"


def test_limits_work_beside_a_containers_first_process(guest):
    # An engine stays outside the group, and mounts the tree for the container.
    join = f'echo 0 >{GROUP}/cgroup.procs; exec unshare --cgroup "$@"'
    enter = f"unshare --pid --fork --mount-proc sh -c '{join}' sh"
    container = """sh -c 'umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; "$@" & wait' sh"""
    guest.sh(f"mkdir {TOP}/engine")
    Daemon(guest, f"{enter} {container}", group=f"{TOP}/engine").assert_limits_work()


def test_limits_work_beside_other_processes_of_a_delegated_unit(guest):
    guest.sh(f"mkdir {TOP}/caller")
    scope = "systemd-run --quiet --collect --scope --unit shared -p Delegate=yes"
    daemon = Daemon(guest, f"{scope} {WITH_COMPANION}", group=f"{TOP}/caller")
    guest.sh("systemctl stop shared.scope")
    assert all(daemon.found["limits"].values()), daemon.found


def test_a_user_outside_its_cgroup_root_is_offered_no_limits(guest):
    guest.sh(f"mkdir {TOP}/outside")
    daemon = Daemon(guest, arguments=f"--cgroup-root {GROUP}", group=f"{TOP}/outside")
    daemon.assert_no_limits("cannot join the session's cgroup", "inside the delegated tree")
    daemon.stop()
    assert_as_found(guest)
