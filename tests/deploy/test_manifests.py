"""The Kubernetes manifests and the systemd unit, checked without a cluster or a running systemd."""

import os
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

CHECKOUT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", CHECKOUT / "target")) / "debug" / "execd"
OBJECTS = {
    item["kind"]: item for item in yaml.safe_load_all((CHECKOUT / "deploy/kubernetes/execd.yaml").read_text())
}
POD = OBJECTS["StatefulSet"]["spec"]["template"]


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_the_strict_schema(version):
    for item in OBJECTS.values():
        assert kubernetes_validate.validate(item, version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**OBJECTS["Service"], "spec": {"clusterIp": "None"}}, version, True)


def test_the_objects_refer_to_one_another():
    service, container = OBJECTS["Service"], POD["spec"]["containers"][0]
    assert OBJECTS["StatefulSet"]["spec"]["serviceName"] == service["metadata"]["name"]
    assert service["spec"]["selector"].items() <= POD["metadata"]["labels"].items()
    assert service["spec"]["ports"][0]["targetPort"] == container["ports"][0]["name"]

    volumes = {volume["name"]: volume for volume in POD["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    settings = Path(next(item["value"] for item in container["env"] if item["name"] == "EXECD_CONFIG"))
    assert mounted[str(settings.parent)]["configMap"]["name"] == OBJECTS["ConfigMap"]["metadata"]["name"]
    assert settings.name in OBJECTS["ConfigMap"]["data"]


def test_the_daemon_accepts_the_settings_and_arguments(tmp_path):
    (tmp_path / "execd.yaml").write_text(OBJECTS["ConfigMap"]["data"]["execd.yaml"])
    command = [BINARY, *POD["spec"]["containers"][0]["args"], "--config", tmp_path / "execd.yaml"]
    printed = yaml.safe_load(subprocess.check_output([*command, "--print-config"], env={}))
    assert (printed["init"], printed["allowed_workspaces"]) == (True, ["/workspace"])


def test_the_unit_passes_systemd_analyze(tmp_path):
    unit = (CHECKOUT / "deploy/execd.service").read_text()
    # It insists that the program exists.
    (tmp_path / "execd.service").write_text(unit.replace("/usr/local/bin/execd", str(BINARY)))
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "execd.service"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "execd.service" not in result.stderr
