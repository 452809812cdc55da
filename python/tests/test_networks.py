import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import urllib3
from conftest import eventually


def test_a_policy_is_applied_read_and_changed(daemon, workspace):
    (workspace / "page").write_text("from the host")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=workspace)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        policy = {"defaultAction": "deny", "host_ports": [server.server_port]}
        with daemon.create(workspace=workspace, network=policy) as session:
            assert session.run(f"curl -s 127.0.0.1:{server.server_port}/page").stdout == "from the host"
            session.run("getent hosts denied.test.")
            assert {denial.name for denial in session.network.denied()} == {"denied.test"}

            rule = {"action": "allow", "target": "allowed.test"}
            assert session.network.add_rules(rule)["egress"] == [rule]
            assert not session.network.remove_rules("allowed.test", drop_established=True).get("egress")
            session.network.replace({"defaultAction": "deny"})
            assert not session.network.policy().get("host_ports")


def test_the_proxy_reaches_a_server_inside(daemon, workspace):
    (workspace / "page").write_text("from the session")
    with daemon.create(workspace=workspace, share_net=False) as session:
        session.start("busybox httpd -f -p 127.0.0.1:8000")
        url, headers = session.proxy(8000)
        eventually(lambda: urllib3.request("GET", f"{url}/page", headers=headers).data == b"from the session")
