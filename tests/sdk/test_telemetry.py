"""The daemon's metrics, as promtool, a real Prometheus and OpenTelemetry's own schema read them."""

import contextlib
import gzip
import http.server
import json
import os
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from code_support import PATIENCE, Server, certify, eventually
from conftest import BINARY, TOKEN, running_daemon
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.metrics.v1 import metrics_pb2

SESSION = "/v1/isolated/session"


def tool(name):
    path = Path(sys.executable).with_name(name)
    assert path.exists(), f"{name} IS MISSING: run these tests with `make test`"
    return path


@contextlib.contextmanager
def daemon_client(directory, *args, **variables):
    with running_daemon(directory, *args, **variables) as address:
        headers = {"X-EXECD-ACCESS-TOKEN": TOKEN}
        with httpx.Client(
            base_url=f"http://{address}", headers=headers, timeout=PATIENCE, trust_env=False
        ) as client:
            yield client


def create(client, workspace, **fields):
    reply = client.post(SESSION, json={"workspace": {"path": str(workspace)}, **fields}).raise_for_status()
    return f"{SESSION}/{reply.json()['session_id']}"


def samples(client):
    lines = client.get("/metrics/prometheus").raise_for_status().text.splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


def operations(operation, result="success"):
    return f'execd_operation_duration_seconds_count{{operation="{operation}",result="{result}"}}'


def test_metrics_count_what_happened_and_pass_promtool(tmp_path, workspace):
    with daemon_client(tmp_path, "--upper-max-bytes=4MiB", "--pool-size=1") as client:
        kept, full, deleted = (create(client, workspace) for _ in range(3))
        create(client, workspace, idle_timeout_seconds=1)
        client.post(f"{kept}/run", json={"code": "head -c 1M /dev/zero >big"})
        client.post(f"{kept}/run", json={"code": "sleep 60", "timeout_seconds": 1})
        client.get(f"{kept}/diff").raise_for_status()
        client.post(f"{kept}/commit").raise_for_status()
        client.post(f"{full}/run", json={"code": "head -c 5M /dev/zero >huge"})
        client.delete(deleted).raise_for_status()
        eventually("a session idles out", lambda: samples(client)['execd_session_kills_total{reason="idle"}'])
        # The counter moves just before the state does.
        eventually("it is not active", lambda: samples(client)['execd_sessions{state="active"}'] == 1)

        found = samples(client)
        expected = {
            'execd_sessions{state="active"}': 1,
            'execd_sessions{state="dead"}': 1,
            'execd_session_kills_total{reason="quota"}': 1,
            'execd_session_kills_total{reason="deleted"}': 1,
            'execd_session_kills_total{reason="crashed"}': 0,
            'execd_run_kills_total{reason="timeout"}': 1,
            'execd_run_kills_total{reason="quota"}': 1,
            operations("create"): 4,
            operations("run"): 1,
            operations("run", "error"): 2,
            operations("diff"): 1,
            operations("commit"): 1,
            'execd_mailbox_wait_seconds_count{work="run"}': 3,
            'execd_mailbox_wait_seconds_count{work="exclusive"}': 1,
        }
        assert {name: found.get(name) for name in expected} == expected
        assert sum(found[f'execd_pool_claims_total{{result="{name}"}}'] for name in ("hit", "miss")) == 4
        assert 5 << 20 <= found['execd_layer_bytes{medium="disk"}'] < 7 << 20
        # A stream is timed to its end, and one of the runs lasted a second.
        labels = f'method="POST",route="{SESSION}/:sessionId/run",status="200"'
        assert found[f"execd_http_request_duration_seconds_sum{{{labels}}}"] >= 1

        def hits_the_pool():
            client.delete(create(client, workspace))
            return samples(client)['execd_pool_claims_total{result="hit"}'] > 0

        eventually("a create hits the pool", hits_the_pool)
        text = client.get("/metrics/prometheus").text
    check = subprocess.run([tool("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert (check.returncode, check.stdout + check.stderr) == (0, "")


def test_clients_cannot_add_label_values(tmp_path):
    with daemon_client(tmp_path) as client:
        for n in range(5):
            client.get(f'/odd"{n}')
            client.request(f"ODD{n}", "/ping")
            client.get(f"/pty/odd{n}")
            client.get(f"/proxy/odd{n}/")
            client.get(f"/proxy/{client.base_url.port}/command/odd{n}/logs")
        client.get("/ping")
        counts = {name: n for name, n in samples(client).items() if "request_duration_seconds_count" in name}
    assert {tuple(name.split('"')[1:4:2]): count for name, count in counts.items()} == {
        ("GET", "unknown"): 5,
        ("other", "unknown"): 5,
        ("GET", "/pty/:sessionId"): 5,
        ("GET", "/proxy/:port"): 5,
        ("GET", "/command/:id/logs"): 5,
        ("GET", "/ping"): 1,
    }


def test_accept_chooses_the_format_and_a_bearer_token_opens_only_metrics(tmp_path):
    with daemon_client(tmp_path, "--metrics-token=scraper") as client:
        for accept, kind in [
            ("*/*", "application/json"),
            ("application/json, text/plain, */*", "application/json"),
            ("text/plain;q=0", "application/json"),
            ("text/plain", "text/plain"),
            ("application/json;q=0.1, application/openmetrics-text; version=1.0.0", "text/plain"),
        ]:
            assert client.get("/metrics", headers={"Accept": accept}).headers["Content-Type"].startswith(kind)
        client.headers.clear()
        for path, header, value, status in [
            ("/metrics/prometheus", "Authorization", "Bearer scraper", 200),
            ("/metrics", "Authorization", f"bearer {TOKEN}", 200),
            ("/metrics", "Authorization", "Bearer scrape", 401),
            ("/ping", "Authorization", "Bearer scraper", 401),
            ("/ping", "X-EXECD-ACCESS-TOKEN", "scraper", 401),
        ]:
            assert client.get(path, headers={header: value}).status_code == status


def test_prometheus_scrapes_both_paths(tmp_path, workspace):
    with daemon_client(tmp_path, "--metrics-token=scraper") as client, Server(tmp_path) as prometheus:
        create(client, workspace)
        target = {
            "authorization": {"credentials": "scraper"},
            "static_configs": [{"targets": [client.base_url.netloc.decode()]}],
        }
        jobs = [
            {"job_name": path, "metrics_path": path, **target} for path in ("/metrics", "/metrics/prometheus")
        ]
        (tmp_path / "prometheus.yml").write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs})
        )
        address = f"127.0.0.1:{prometheus.port}"
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            f"--web.listen-address={address}",
        ]
        prometheus.launch([tool("prometheus"), *flags])

        def query(expression):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
            return (
                [series["value"][1] for series in reply.json()["data"]["result"]] if reply.is_success else []
            )

        eventually("both jobs are scraped", lambda: len(query("up")) == 2)
        assert query("up") == query('execd_sessions{state="active"}') == ["1", "1"]
        assert query('execd_operation_duration_seconds_bucket{operation="create",le="+Inf"}') == ["1", "1"]


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_gzipped = self.headers["Content-Encoding"] == "gzip"
        export = ExportMetricsServiceRequest.FromString(gzip.decompress(body) if is_gzipped else body)
        status = self.server.script.pop(0) if self.server.script else self.server.status
        self.server.received.append((status, self.path, self.headers, export))
        if status == "silence":
            self.rfile.read()
            return
        self.send_response(status)
        for name, value in self.server.reply_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(self.server.reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.status, server.received, server.url = 200, [], f"http://127.0.0.1:{server.server_port}"
        server.script, server.reply_headers, server.reply = [], {}, b""
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


def metrics_of(export):
    return {metric.name: metric for metric in export.resource_metrics[0].scope_metrics[0].metrics}


def pings(export):
    requests = metrics_of(export).get("execd.http.request.duration", metrics_pb2.Metric())
    return sum(
        point.count for point in requests.histogram.data_points if attributes(point)["http_route"] == "/ping"
    )


def test_otlp_has_the_references_names_and_is_sent_at_shutdown(tmp_path, workspace, collector):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/base/",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%20b",
        "OPENSANDBOX_ID": "box",
        "OPENSANDBOX_EXECD_METRICS_EXTRA_ATTRS": "team=a=b, broken ,sandbox_id=other",
    }
    with daemon_client(tmp_path, "--host=127.0.0.1", "--otlp-interval-ms=3600000", **variables) as client:
        session = create(client, workspace)
        assert "x-key" not in client.post(f"{session}/run", json={"code": "env; sleep .1"}).text
        client.post(f"{session}/run", json={"code": "false"})
        client.post("/command", json={"command": "false"})
        shell = client.post("/session", json={}).json()["session_id"]
        client.post(f"/session/{shell}/run", json={"command": "true"})
        client.get("/directories/list", params={"path": str(workspace)}).raise_for_status()
        client.get(f"{session}/files/download", params={"path": "missing"})

    [(_, path, headers, export)] = collector.received
    assert (path, headers["Content-Type"], headers["X-Key"]) == (
        "/base/v1/metrics",
        "application/x-protobuf",
        "a b",
    )
    assert attributes(export.resource_metrics[0].resource)["service.name"].startswith("opensandbox-execd-")
    assert export.resource_metrics[0].scope_metrics[0].scope.name == "opensandbox/execd"
    metrics, kinds, labels = metrics_of(export), {}, {}
    for name, metric in metrics.items():
        short, kind = name.removeprefix("execd."), metric.WhichOneof("data")
        kinds[short], labels[short] = kind, []
        for point in getattr(metric, kind).data_points:
            own = attributes(point)
            assert (own.pop("sandbox_id"), own.pop("team")) == ("box", "a=b")
            assert 0 < point.start_time_unix_nano < point.time_unix_nano
            labels[short].append(own)
            if kind == "histogram":
                assert (metric.unit, metric.histogram.aggregation_temporality) == (
                    "ms",
                    metrics_pb2.AGGREGATION_TEMPORALITY_DELTA,
                )
                assert sum(point.bucket_counts) == point.count > 0
                assert len(point.bucket_counts) == len(point.explicit_bounds) + 1

    timed = "http.request execution filesystem.operations isolation.run"
    gauges = "isolation.session.count isolation.upper.usage_bytes system.process.count system.cpu.usage"
    gauges += " system.memory.usage_bytes system.network.connections.active"
    assert kinds == {
        **{f"{name}.duration": "histogram" for name in timed.split()},
        **dict.fromkeys(gauges.split(), "gauge"),
        "system.network.io.bytes": "sum",
    }
    for name, wanted in [
        ("http.request.duration", {"http_method": "POST", "http_route": "/command", "http_status_code": 200}),
        ("execution.duration", {"operation": "run_command", "result": "failure"}),
        ("execution.duration", {"operation": "run_in_session", "result": "success"}),
        ("filesystem.operations.duration", {"operation": "listdir", "result": "success"}),
        ("filesystem.operations.duration", {"operation": "download", "result": "failure"}),
        ("isolation.run.duration", {"result": "error"}),
        ("system.network.io.bytes", {"direction": "out"}),
        ("system.network.connections.active", {"protocol": "udp"}),
    ]:
        assert wanted in labels[name], name
    runs = metrics["execd.isolation.run.duration"].histogram.data_points
    [slept] = (point for point in runs if attributes(point)["result"] == "success")
    bucket, bounds = list(slept.bucket_counts).index(1), [0, *slept.explicit_bounds]
    assert 100 <= bounds[bucket] < slept.sum <= bounds[bucket + 1]
    traffic = metrics["execd.system.network.io.bytes"].sum
    assert (
        traffic.is_monotonic
        and traffic.aggregation_temporality == metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
    )


def test_otlp_has_the_id_and_attributes_of_a_runtime_init(tmp_path, collector):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OPENSANDBOX_ID": "pool",
        "OPENSANDBOX_EXECD_METRICS_EXTRA_ATTRS": "team=old,zone=a",
    }
    with daemon_client(tmp_path, "--host=127.0.0.1", **variables) as client:
        telemetry = {"attributes": {"team": "new", "sandbox_id": "forged"}}
        reply = client.post(
            "/internal/init", json={"sandboxId": "box", "generation": 3, "telemetry": telemetry}
        )
        assert "sandbox_id" in reply.json()["warning"][0]

    point = metrics_of(collector.received[-1][3])["execd.isolation.session.count"].gauge.data_points[0]
    assert attributes(point) == {"sandbox_id": "box", "generation": "3", "team": "new", "zone": "a"}


def test_otlp_counts_each_request_once_across_an_outage(tmp_path, workspace, collector):
    def await_exports():
        wanted = len(collector.received) + 2
        eventually("two more exports come", lambda: len(collector.received) >= wanted)

    variables = {
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{collector.url}/exact",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/ignored",
        "OTEL_METRIC_EXPORT_INTERVAL": "100",
    }
    with daemon_client(tmp_path, **variables) as client:
        create(client, workspace)
        for collector.status in 200, 503, 200:
            client.get("/ping")
            await_exports()
        assert (
            metrics_of(collector.received[-1][3])["execd.isolation.session.count"].gauge.data_points[0].as_int
            == 1
        )

    assert {path for _, path, _, _ in collector.received} == {"/exact"}
    assert sum(pings(export) for status, _, _, export in collector.received if status == 200) == 3


@pytest.mark.parametrize("collector_status", [400, 500, "silence"])
def test_otlp_never_repeats_what_was_refused_or_may_have_been_counted(tmp_path, collector, collector_status):
    collector.status = collector_status
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_TIMEOUT": "300"}
    with daemon_client(tmp_path, "--otlp-interval-ms=100", **variables) as client:
        client.get("/ping")
        eventually(
            "another export follows", lambda: any(pings(export) for *_, export in collector.received[:-1])
        )
    assert sum(pings(export) for *_, export in collector.received) == 1


def test_otlp_obeys_retry_after(tmp_path, collector):
    collector.status, collector.reply_headers = 429, {"Retry-After": "3600"}
    with daemon_client(tmp_path, "--otlp-interval-ms=100", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url):
        eventually("an export comes", lambda: collector.received)
    assert len(collector.received) == 1


def test_otlp_logs_a_partial_success(tmp_path, collector):
    partial = {"rejected_data_points": 2, "error_message": "too many labels"}
    collector.reply = ExportMetricsServiceResponse(partial_success=partial).SerializeToString()
    log = tmp_path / "log"
    flags = ["--port=0", f"--upper-root={tmp_path}/state", "--pool-size=0", "--otlp-interval-ms=100"]
    with (
        log.open("w") as output,
        subprocess.Popen(
            [BINARY, *flags, f"--otlp-endpoint={collector.url}"],
            env={"PATH": os.environ["PATH"]},
            stdout=output,
        ) as daemon,
    ):
        try:
            eventually("it is logged", lambda: "rejected 2 points: too many labels" in log.read_text())
        finally:
            daemon.terminate()


def test_otlp_follows_opentelemetrys_variables_over_tls_and_retries_at_shutdown(tmp_path, collector):
    ca_file, context = certify(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    collector.get_request = lambda: (
        context.wrap_socket(collector.socket.accept()[0], server_side=True),
        None,
    )
    collector.script = [503]
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url.replace("http", "https"),
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=all",
        "OTEL_EXPORTER_OTLP_METRICS_HEADERS": "x-key=metrics",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
        "OTEL_EXPORTER_OTLP_METRICS_COMPRESSION": "GZIP",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "soon",
        "OTEL_RESOURCE_ATTRIBUTES": "team=a%2Cb,service.name=workload",
    }
    with daemon_client(tmp_path, **variables):
        pass
    assert collector.received == []
    with daemon_client(tmp_path, OTEL_EXPORTER_OTLP_CERTIFICATE=str(ca_file), **variables) as client:
        client.get("/ping")
    [_, (status, _, headers, export)] = collector.received
    assert (status, headers["X-Key"], headers["Content-Encoding"], pings(export)) == (
        200,
        "metrics",
        "gzip",
        1,
    )
    resource = attributes(export.resource_metrics[0].resource)
    assert resource["team"] == "a,b" and resource["service.name"].startswith("opensandbox-execd-")


def test_otlp_can_be_cumulative(tmp_path, collector):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "Cumulative",
    }
    with daemon_client(tmp_path, "--otlp-interval-ms=100", **variables) as client:
        for total in 1, 2:
            client.get("/ping")
            eventually(
                "it is counted", lambda total=total: total in (pings(got[3]) for got in collector.received)
            )
    histogram = metrics_of(collector.received[-1][3])["execd.http.request.duration"].histogram
    assert histogram.aggregation_temporality == metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE


@pytest.mark.parametrize("variables", [{"OTEL_SDK_DISABLED": "True"}, {"OTEL_METRICS_EXPORTER": "none"}])
def test_otlp_can_be_turned_off(tmp_path, collector, variables):
    with daemon_client(tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, **variables) as client:
        client.get("/ping").raise_for_status()
    assert collector.received == []


def test_an_endpoint_meant_for_the_workload_does_not_stop_the_daemon(tmp_path, collector):
    with daemon_client(tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url.replace("http", "grpc")) as client:
        client.get("/ping").raise_for_status()
    assert collector.received == []


def test_code_that_cannot_run_counts_as_an_error(tmp_path):
    with (
        Server(tmp_path) as down,
        daemon_client(tmp_path, f"--sql-url=mysql://127.0.0.1:{down.port}/d") as client,
    ):
        client.post("/code", json={"code": "select 1", "context": {"language": "sql"}})
        assert (
            samples(client)['execd_execution_duration_seconds_count{operation="run_code",result="error"}']
            == 1
        )
