"""A daemon in a guest, and its sessions, as a test drives them."""

import json

TOKEN = "sesame"
USER = "-p User=user"
# Who runs the daemon: systemd's options, and what comes before the binary.
IDENTITIES = {
    "root": ("-p User=root", ""),
    "user": (USER, ""),
    # As in a rootless container, or under `podman unshare`.
    "userns": (USER, "unshare --map-root-user --map-auto --mount"),
}


class Client:
    def __init__(self, guest, address="127.0.0.1:44772"):
        self.guest, self.address = guest, address

    def request(self, method, path, body=None):
        headers = {"X-EXECD-ACCESS-TOKEN": TOKEN}
        body = None if body is None else json.dumps(body)
        return self.guest.call(address=self.address, method=method, path=path, body=body, headers=headers)

    def json(self, method, path, body=None):
        """The reply, which must be a success."""
        status, text = self.request(method, path, body)
        assert 200 <= status < 300, f"{method} {path} gave {status}: {text}"
        return json.loads(text) if text else None

    def stream(self, path, body):
        """The output of a run, and its last event."""
        status, text = self.request("POST", path, body)
        assert status == 200, f"{path} gave {status}: {text}"
        events = [json.loads(line) for line in text.splitlines() if line]
        return "".join(event["text"] for event in events if event["type"] in ("stdout", "stderr")), events[-1]

    def on_its_host(self, command):
        output, last = self.stream("/command", {"command": command})
        assert last["type"] == "execution_complete", (output, last)
        return output

    def is_up(self):
        return self.request("GET", "/v1/isolated/capabilities")[0] == 200

    def create(self, **body):
        return Session(self, self.json("POST", "/v1/isolated/session", body)["session_id"])


class Session:
    def __init__(self, client, session_id):
        self.client, self.url = client, f"/v1/isolated/session/{session_id}"

    def get(self, suffix=""):
        return self.client.json("GET", self.url + suffix)

    def post(self, suffix, **body):
        return self.client.json("POST", self.url + suffix, body)

    def run(self, code, **options):
        return self.client.stream(f"{self.url}/run", {"code": code, **options})

    def ok(self, code):
        output, last = self.run(code)
        assert last.get("exit_code") == 0, f"`{code}` printed {output!r}, and ended with {last}"
        return output

    def changes(self):
        return [f"{item['change']} {item['path']}" for item in self.get("/changes")["changes"]]

    def fork(self, **body):
        return Session(self.client, self.post("/fork", **body)["sessions"][0]["session_id"])

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure is None:
            self.client.json("DELETE", self.url)


class Daemon(Client):
    """It runs under systemd in a delegated cgroup. Its state and its workspaces lie in `directory`."""

    def __init__(self, guest, identity, directory, arguments=""):
        super().__init__(guest)
        self.identity, self.directory, self.workspaces = identity, directory, 0
        self.owner = "root" if identity == "root" else "user"
        options, wrapper = IDENTITIES[identity]
        guest.sh(f"""install -d -o {self.owner} -g {self.owner} {directory}; : >/var/log/execd
            systemd-run --quiet --collect --unit daemon {options} -p DefaultDependencies=no -p Delegate=yes \\
                -p OOMPolicy=continue -p KillMode=mixed -p StandardOutput=append:/var/log/execd \\
                -E EXECD_ACCESS_TOKEN={TOKEN} -E EXECD_ALLOWED_REGISTRIES=127.0.0.1 \\
                {wrapper} execd --log-format text --pool-size 0 --upper-root {directory}/state {arguments}""")
        # This also returns if the daemon ends.
        guest.sh("""pid=$(systemctl show daemon --value -p MainPID)
            [ $pid = 0 ] || grep -q listening <(tail -n +1 -f --pid $pid /var/log/execd) || true""")
        assert self.is_up(), self.log()

    def log(self):
        return self.guest.sh("cat /var/log/execd")

    def workspace(self, code=":"):
        """A new directory, filled by `code` and owned by the daemon's user."""
        self.workspaces += 1
        path = f"{self.directory}/w{self.workspaces}"
        self.guest.sh(f"mkdir {path}; cd {path}; {code}; chown -hR {self.owner}: .")
        return path

    def curl(self, options, path):
        """For a request whose body is a file of the guest."""
        self.guest.sh(
            f"curl -sS --fail-with-body -H 'X-EXECD-ACCESS-TOKEN: {TOKEN}' {options} {self.address}{path}"
        )


def main_job(client, workspace):
    """Edit, look at the changes and commit them."""
    client.on_its_host(
        f"mkdir -p {workspace}/d {workspace}/gone; cd {workspace}; echo old | tee a d/x >gone/x"
    )
    with client.create(workspace={"path": workspace}) as session:
        session.ok("echo new >a; rm -r gone; mv d e; mkdir d")
        assert session.changes() == [
            *("modified a", "deleted d/x", "added e", "added e/x", "deleted gone", "deleted gone/x")
        ]
        assert client.request("GET", f"{session.url}/files/download?path={workspace}/a") == (200, "new\n")
        assert "-old\n+new\n" in client.request("GET", f"{session.url}/diff?format=patch")[1]
        assert client.on_its_host(f"cat {workspace}/a").strip() == "old"
        session.post("/commit", strategy="fail-on-conflict")
    listing = client.on_its_host(f"cd {workspace}; echo $(find . -mindepth 1 | sort) $(cat a e/x)")
    assert listing.strip() == "./a ./d ./e ./e/x new old"
