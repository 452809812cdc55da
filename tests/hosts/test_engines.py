"""The deployment files under the real systemd, Docker, OpenSandbox server and kubelet, on Linux 6.12."""

import json
import re
import shlex

import pytest
import yaml
from client import TOKEN, Client, main_job
from guest import BUILT, HERE, REPOSITORY, Guest, eventually, make_payload

FILES = [
    *(BUILT / "engines", HERE / "make_images.sh", HERE / "through_sdk.py"),
    *(REPOSITORY / name for name in ("Dockerfile", "LICENSE", "conf/execd.example.yaml")),
]
CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/pause:latest"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
"""
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "bridge",
    "isGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "staticPodPath": "/etc/pods",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "runtimeRequestTimeout": "10m",
    "enableServer": False,
    "address": "127.0.0.1",
    "readOnlyPort": 10255,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "makeIPTablesUtilChains": False,
}


def write(guest, path, text):
    guest.sh(f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} >{path}")


def start_service(guest, name, command, is_ready):
    options = f"-p DefaultDependencies=no -p Delegate=yes -p StandardOutput=file:/var/log/{name}"
    guest.sh(f"systemd-run --quiet --collect --unit test-{name} {options} {command}")
    has_ended = f"! test -d /sys/fs/cgroup/system.slice/test-{name}.service"
    eventually(f"{name} starts", lambda: guest.call(script=f"{is_ready} || {has_ended}")[0] == 0)
    assert guest.call(script=is_ready)[0] == 0, guest.sh(f"tail -30 /var/log/{name}")


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    assert (BUILT / "engines/built").exists(), "THESE TESTS NEED THE ENGINES: run them with `make test-hosts`"
    directory = tmp_path_factory.mktemp("engines")
    with Guest("6.12", make_payload(directory, FILES), directory) as guest:
        yield guest
    for disk in [guest.payload, *guest.disks]:
        disk.unlink()


@pytest.fixture(scope="module")
def docker(guest):
    """The guest, with Docker running and the images built."""
    guest.sh("modprobe overlay; mount -t overlay engines -o lowerdir=/payload/engines/usr:/usr /usr")
    guest.sh("cp -r /payload/engines/etc/apparmor* /etc")
    write(guest, "/etc/containerd/config.toml", CONTAINERD)
    write(guest, "/etc/cni/net.d/pods.conf", json.dumps(POD_NETWORK))
    start_service(guest, "containerd", "containerd", "test -S /run/containerd/containerd.sock")
    start_service(
        guest,
        "docker",
        "dockerd --containerd /run/containerd/containerd.sock --exec-opt native.cgroupdriver=cgroupfs",
        "curl -fs --unix-socket /run/docker.sock localhost/_ping",
    )
    guest.sh("/payload/make_images.sh")
    return guest


def assert_memory_kills_only_its_session(client, workspace, megabytes, **options):
    with client.create(workspace={"path": workspace}) as neighbour:
        neighbour.ok("A=kept")
        with client.create(workspace={"path": workspace}, **options) as hog:
            _, last = hog.run(f"dd if=/dev/zero of=/dev/null bs={megabytes}M count=1")
            assert (last["exit_code"], last.get("reason")) == (137, "memory")
            assert hog.ok("echo alive") == "alive\n"
        assert neighbour.ok("echo $A") == "kept\n"


def test_the_systemd_unit(guest):
    guest.sh(f"""install -d -m 700 /etc/execd; cp /payload/execd.example.yaml /etc/execd/execd.yaml
        echo EXECD_ACCESS_TOKEN={TOKEN} >/etc/execd/token.env
        cp /payload/deploy/execd.service /etc/systemd/system; systemctl enable --now execd""")
    client = Client(guest)
    eventually("the daemon listens", client.is_up)
    main_job(client, "/srv/work")
    assert_memory_kills_only_its_session(client, "/srv/work", 200, limits={"memory_bytes": 64 << 20})
    state = guest.sh("systemctl stop execd; systemctl show execd -p Result -p NRestarts")
    assert sorted(state.split()) == ["NRestarts=0", "Result=success"]


def test_the_image_in_docker_by_the_manuals_command(docker):
    manual = (REPOSITORY / "docs/deployment.md").read_text()
    command = re.search(r"^docker run (.*?)\n```", manual, re.MULTILINE | re.DOTALL)[1]
    docker.sh(f"mkdir /srv/w; cd /srv/w; EXECD_ACCESS_TOKEN={TOKEN} docker run -d --name execd {command}")
    client = Client(docker)
    eventually("the daemon listens", client.is_up)
    main_job(client, "/workspace")
    assert docker.sh("cat /srv/w/a") == "new\n"
    with client.create(workspace={"path": "/workspace"}, network={}) as session:
        assert session.ok("ls /sys/class/net") == "lo\n"
    assert docker.sh("docker stop -t 300 execd >/dev/null; docker wait execd") in ("0\n", "143\n")


def test_opensandboxs_server_through_the_official_sdk(docker):
    ours = (REPOSITORY / "deploy/opensandbox.toml").read_text()
    settings = re.sub('execd_image = ".*"', 'execd_image = "execd"', ours)
    settings += f'[server]\nhost = "127.0.0.1"\napi_key = "{TOKEN}"\n[docker]\nnetwork_mode = "bridge"\n'
    write(docker, "/etc/sandbox.toml", settings)
    python = "env HOME=/root PYTHONPATH=/payload/engines/python python3"
    server = f"{python} /payload/engines/python/bin/opensandbox-server --config /etc/sandbox.toml"
    start_service(docker, "server", server, "curl -fs 127.0.0.1:8080/health")
    status, output = docker.call(script=f"{python} /payload/through_sdk.py 2>/var/log/sdk")
    log = docker.sh("systemctl stop test-server; cat /var/log/server")
    assert (status, output.split()) == (0, ["execd", "old", "new", "old"]), docker.sh(
        "tail -n 30 /var/log/{sdk,server}"
    )
    # It warns of what it grants, and must find nothing missing from the image.
    assert [line for line in log.splitlines() if "WARNING" in line and "granting" not in line] == []


def static_pod(guest):
    """The manifest's pod. With no API server, its Secret and ConfigMap have to be written out."""
    manifest = yaml.safe_load_all((REPOSITORY / "deploy/kubernetes/execd.yaml").read_text())
    objects = {item["kind"]: item for item in manifest}
    write(guest, "/etc/settings/execd.yaml", objects["ConfigMap"]["data"]["execd.yaml"])
    spec = objects["StatefulSet"]["spec"]["template"]["spec"]
    for volume in spec["volumes"]:
        if volume.pop("configMap", None):
            volume["hostPath"] = {"path": "/etc/settings"}
    (container,) = spec["containers"]
    for variable in container["env"]:
        if variable.pop("valueFrom", None):
            variable["value"] = TOKEN if variable["name"] == "EXECD_ACCESS_TOKEN" else "metrics"
    # The guest is smaller than a node.
    resources = {"requests": {"memory": "1536Mi"}, "limits": {"memory": "1536Mi"}}
    container.update(image="docker.io/library/execd:latest", imagePullPolicy="Never", resources=resources)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "execd"}, "spec": spec}


def test_the_manifests_pod_under_a_kubelet(docker):
    docker.sh("docker save execd pause | ctr --namespace k8s.io images import -")
    write(docker, "/etc/pods/execd.json", json.dumps(static_pod(docker)))
    write(docker, "/etc/kubelet.json", json.dumps(KUBELET))
    start_service(docker, "kubelet", "kubelet --config /etc/kubelet.json", "curl -fs 127.0.0.1:10255/pods")

    def status():
        pods = Client(docker, "127.0.0.1:10255").json("GET", "/pods")["items"]
        return pods[0]["status"] if pods else {}

    def container():
        return status().get("containerStatuses", [{}])[0]

    eventually(
        "the probes pass or it restarts", lambda: container().get("ready") or container().get("restartCount")
    )
    assert container()["ready"], docker.sh("tail -n 20 /var/log/kubelet /var/log/pods/*/*/*")
    client = Client(docker, f"{status()['podIP']}:44772")
    main_job(client, "/workspace")
    # More than the whole pod may have.
    assert_memory_kills_only_its_session(client, "/workspace", 2000)
    assert (container()["ready"], container()["restartCount"]) == (True, 0)
