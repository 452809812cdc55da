"""The synchronous Python SDK."""

import subprocess
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from code_support import eventually
from opensandbox import (
    AcquirePolicy,
    InMemoryPoolStateStore,
    PoolCreationSpec,
    SandboxManagerSync,
    SandboxPoolSync,
    SandboxSync,
)
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.execd import RunCommandOpts
from opensandbox.models.filesystem import SearchEntry, WriteEntry
from opensandbox.models.sandboxes import (
    PVC,
    CredentialProxyConfig,
    Host,
    LifecycleHook,
    NetworkPolicy,
    NetworkRule,
    SandboxFilter,
    SandboxLifecycle,
    SnapshotFilter,
    Volume,
)

from .conftest import inside, network_namespace, output


def status_of(call, *arguments, **options):
    with pytest.raises(SandboxApiException) as refusal:
        call(*arguments, **options)
    return refusal.value.status_code


@pytest.mark.parametrize("use_server_proxy", [False, True])
def test_create_use_and_kill(server, use_server_proxy):
    config = server.config(use_server_proxy=use_server_proxy)
    with server.create(env={"A": "é"}, metadata={"a/b": "c d"}, connection_config=config) as sandbox:
        info = sandbox.get_info()
        assert (info.status.state, info.image.image, info.metadata) == ("Running", "busybox", {"a/b": "c d"})
        assert info.entrypoint == ["tail", "-f", "/dev/null"]
        assert abs(info.expires_at - info.created_at - timedelta(minutes=10)) < timedelta(minutes=2)

        assert output(sandbox.commands.run("echo $A; ls /usr 2>/dev/null; id -u")) == "é\n0\n"
        options = RunCommandOpts(uid=1000, gid=1000, working_directory="/home/user", envs={"B": "b"})
        assert output(sandbox.commands.run("echo $(whoami) $PWD $B", opts=options)) == "user /home/user b\n"
        assert sandbox.commands.run("exit 3").exit_code == 3

        sandbox.files.write_files([WriteEntry(path="/srv/a/b.txt", data="text", mode=640, owner="user")])
        assert output(sandbox.commands.run("stat -c '%a %U' /srv/a/b.txt")) == "640 user\n"
        assert sandbox.files.read_file("/srv/a/b.txt") == "text"
        found = sandbox.files.search(SearchEntry(path="/srv", pattern="*.txt"))
        assert [entry.path for entry in found] == ["/srv/a/b.txt"]
        assert status_of(sandbox.files.read_file, __file__) == 404

        metrics = sandbox.get_metrics()
        assert (metrics.cpu_count, metrics.memory_total_in_mib) == (1, 2048)

        sandbox.kill()
        assert status_of(sandbox.get_info) == 404
        assert not sandbox.is_healthy()


def test_background_commands_shell_sessions_and_variables(server):
    with server.create() as sandbox:
        commands = sandbox.commands
        job = commands.run("echo one; echo two >&2; exit 7", opts=RunCommandOpts(background=True))
        eventually("it ends", lambda: not commands.get_command_status(job.id).running)
        assert commands.get_command_status(job.id).exit_code == 7
        assert commands.get_background_command_logs(job.id).content == "one\ntwo\n"

        shell = commands.create_session(working_directory="/home")
        output(commands.run_in_session(shell, "cd user; A=kept"))
        assert output(commands.run_in_session(shell, "echo $A $PWD")) == "kept /home/user\n"
        commands.delete_session(shell)

        commands.set_env("LATER", "set")
        assert output(commands.run("echo $LATER")) == "set\n"


def test_each_sandbox_has_its_own_ports_and_token(server):
    def serve(text):
        entrypoint = ["sh", "-c", f"echo {text} >/tmp/index.html; exec httpd -f -p 8000 -h /tmp"]
        with server.create(entrypoint=entrypoint) as sandbox:
            return sandbox.get_endpoint(8000)

    def get(endpoint, headers):
        return httpx.get(f"http://{endpoint.endpoint}/", headers=headers, timeout=None)

    first, second = serve("first"), serve("second")
    eventually("both serve", lambda: all(get(each, each.headers).is_success for each in (first, second)))
    assert [get(each, each.headers).text for each in (first, second)] == ["first\n", "second\n"]
    assert [get(first, headers).status_code for headers in ({}, second.headers)] == [401, 401]


def test_the_entrypoint_ends_its_sandbox(server):
    hooks = SandboxLifecycle(pre_start=LifecycleHook(command=["mkfifo", "/tmp/code"]))
    for code, state in [(0, "Terminated"), (3, "Failed")]:
        entrypoint = ["sh", "-c", "read code </tmp/code; exit $code"]
        with server.create(entrypoint=entrypoint, lifecycle=hooks) as sandbox:
            # The sandbox may end before this is answered, and a command would have to report that.
            server.http.post(
                f"/v1/isolated/session/{sandbox.id}/run", json={"code": f"echo {code} >/tmp/code"}
            )
            eventually("it ends", lambda: sandbox.get_info().status.state != "Running")
            assert sandbox.get_info().status.state == state


def test_pause_resume_and_connect(server):
    with server.create() as sandbox:
        job = sandbox.commands.run("sleep 600", opts=RunCommandOpts(background=True))
        sandbox.pause()
        assert sandbox.get_info().status.state == "Paused"
        assert status_of(sandbox.commands.run, "true") == 409
    with SandboxSync.resume(sandbox.id, connection_config=server.config()) as resumed:
        assert resumed.commands.get_command_status(job.id).running
    with SandboxSync.connect(sandbox.id, connection_config=server.config()) as connected:
        assert output(connected.commands.run("echo again")) == "again\n"


def test_the_manager_lists_changes_and_kills(server):
    ids = []
    for team in ["a b", "a b", "c&d"]:
        with server.create(metadata={"example.org/team": team}, timeout=None) as sandbox:
            ids.append(sandbox.id)
    with SandboxManagerSync.create(server.config()) as manager:

        def listed(**filters):
            return {info.id for info in manager.list_sandbox_infos(SandboxFilter(**filters)).sandbox_infos}

        assert listed(metadata={"example.org/team": "a b"}) == set(ids[:2])
        assert listed(metadata={"example.org/team": "c&d"}) == {ids[2]}
        pages = [manager.list_sandbox_infos(SandboxFilter(page=page, page_size=2)) for page in (1, 2)]
        assert [(page.pagination.total_items, page.pagination.has_next_page) for page in pages] == [
            (3, True),
            (3, False),
        ]
        assert {info.id for page in pages for info in page.sandbox_infos} == set(ids)

        manager.pause_sandbox(ids[0])
        assert (listed(states=["Paused"]), listed(states=["Paused", "Running"])) == ({ids[0]}, set(ids))
        manager.resume_sandbox(ids[0])
        patched = manager.patch_sandbox_metadata(ids[0], {"example.org/team": None, "new": "1"})
        assert (patched.metadata, patched.expires_at) == ({"new": "1"}, None)

        renewed = manager.renew_sandbox(ids[0], timedelta(hours=2))
        assert renewed.expires_at > datetime.now(UTC) + timedelta(hours=1)
        assert manager.get_sandbox_info(ids[0]).expires_at == renewed.expires_at
        manager.kill_sandbox(ids[1])
        assert listed(states=["Running"]) == {ids[0], ids[2]}


def test_a_snapshot_outlasts_its_sandbox(server):
    with server.create() as sandbox, SandboxManagerSync.create(server.config()) as manager:
        output(sandbox.commands.run("echo kept >/etc/note; rm /bin/vi"))
        snapshot = sandbox.create_snapshot("prepared")
        output(sandbox.commands.run("echo later >/etc/note"))
        sandbox.kill()
        assert manager.get_snapshot(snapshot.id).status.state == "Ready"
        found = manager.list_snapshots(SnapshotFilter(sandbox_id=sandbox.id)).snapshot_infos
        assert [(each.id, each.name) for each in found] == [(snapshot.id, "prepared")]

        with server.create(None, snapshot_id=snapshot.id) as restored:
            assert restored.get_info().snapshot_id == snapshot.id
            manager.delete_snapshot(snapshot.id)
            assert output(restored.commands.run("cat /etc/note; ! test -e /bin/vi")) == "kept\n"
        assert status_of(manager.get_snapshot, snapshot.id) == 404
        assert status_of(server.create, None, snapshot_id=snapshot.id) in (400, 404)


def test_volumes(server):
    (server.directory / "given").write_text("from the host\n")
    volumes = [
        Volume(name="host", host=Host(path=str(server.directory)), mount_path="/data", read_only=True),
        Volume(name="cache", pvc=PVC(claim_name="cache"), mount_path="/cache"),
    ]
    with server.create(volumes=volumes) as sandbox:
        output(sandbox.commands.run("cp /data/given /cache && ! touch /data/new"))
        sandbox.kill()
    with server.create(volumes=volumes[1:]) as sandbox:
        assert sandbox.files.read_file("/cache/given") == "from the host\n"


@pytest.fixture
def site(server, tmp_path):
    """The address of a web server in a second namespace. It is one of those set aside for documentation."""
    (tmp_path / "index.html").write_text("welcome\n")
    with network_namespace() as far:
        link = f"ip link add wan type veth peer name wan netns {far}"
        configure = "ip address add 203.0.113.{}/24 dev wan; ip link set wan up"
        subprocess.run(["sh", "-ec", f"{link}; {configure.format(2)}"], check=True)
        with inside(far):
            subprocess.run(["sh", "-ec", configure.format(10)], check=True)
            httpd = subprocess.Popen(["busybox", "httpd", "-f", "-h", tmp_path])
        try:
            probe = ["curl", "-qso/dev/null", "203.0.113.10"]
            eventually("it serves", lambda: subprocess.run(probe).returncode == 0)
            yield "203.0.113.10"
        finally:
            httpd.kill()
            httpd.wait()


def test_the_egress_policy_is_enforced_and_changes(server, site):
    def reaches(sandbox):
        return sandbox.commands.run(f"wget -qO- {site} | grep welcome").exit_code == 0

    with server.create() as sandbox:
        assert sandbox.get_egress_policy().default_action == "allow" and reaches(sandbox)
    named = NetworkRule(action="allow", target="*.site.test")
    with server.create(network_policy=NetworkPolicy(defaultAction="deny", egress=[named])) as sandbox:
        assert not reaches(sandbox)
        sandbox.patch_egress_rules([NetworkRule(action="allow", target=site, ports=[80])])
        assert reaches(sandbox)
        assert [rule.target for rule in sandbox.get_egress_policy().egress] == [site, named.target]
        sandbox.delete_egress_rules([site])
        assert not reaches(sandbox)
        policy = sandbox.get_egress_policy()
        assert (policy.default_action, policy.egress) == ("deny", [named])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"resource": {"gpu": "1"}}, "gpu"),
        ({"resource": {"memory": "plenty"}}, "plenty"),
        ({"credential_proxy": CredentialProxyConfig(enabled=True)}, "credentialProxy"),
        ({"network_policy": NetworkPolicy(egress=[NetworkRule(action="allow", target="a..b")])}, "a..b"),
        ({"volumes": [Volume(name="etc", host=Host(path="/etc"), mount_path="/mnt")]}, "allowed_writable"),
    ],
)
def test_a_refusal_reaches_the_caller_with_its_cause(server, options, cause):
    with pytest.raises(SandboxApiException, match=cause):
        server.create(**options)
    assert server.sandboxes() == []


def test_the_pool_keeps_prepared_sandboxes(server):
    pool = SandboxPoolSync(
        pool_name="sync",
        max_idle=2,
        state_store=InMemoryPoolStateStore(),
        connection_config=server.config(),
        creation_spec=PoolCreationSpec(image=server.image("busybox")),
        warmup_sandbox_preparer=lambda sandbox: sandbox.files.write_file("/prepared", "yes"),
    )
    pool.start()
    try:
        eventually("the pool is full", lambda: pool.snapshot().idle_count == 2)
        with pool.acquire(timedelta(minutes=5), AcquirePolicy.FAIL_FAST) as sandbox:
            assert output(sandbox.commands.run("cat /prepared")).strip() == "yes"
        eventually("it is full again", lambda: pool.snapshot().idle_count == 2)
    finally:
        pool.shutdown()
    assert sandbox.id in [each["id"] for each in server.sandboxes()]
