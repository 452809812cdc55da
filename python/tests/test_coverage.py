"""Fails if the package lacks something in the daemon's OpenAPI document, which is derived from crates/api."""

import inspect
import re
import typing

import pytest
import urllib3

import execd
import execd.aio
from execd import _routes, errors, models, options

ROUTES = {
    (route.method, route.path): route for route in vars(_routes).values() if type(route) is _routes.Route
}
# Parameters that choose another framing, and a filter on a state that our snapshots always have.
UNUSED_PARAMETERS = {"sse", "state"}

# Each schema's type here, and the fields that the package sets or reads by itself.
TYPES = {
    "CreateRequest": (options.CreateOptions, "isolation"),
    "MountRequest": (options.Mount, ""),
    "Persist": (options.Retention, ""),
    "BindSpec": (options.Bind, ""),
    "EnvRequest": (options.EnvPassthrough, ""),
    "EnvPassthrough": (options.EnvPassthrough, ""),
    "LimitsRequest": (options.Limits, ""),
    "PullRequest": (options.ImageSource, ""),
    "PushRequest": (options.ImageSource, "source"),
    "ForkRequest": (options.ForkOptions, "count"),
    "RunRequest": (options.RunOptions, "code background encoding"),
    "RunOnceRequest": (options.RunOptions, "code background encoding session"),
    "CommitRequest": (options.CommitOptions, ""),
    "Session": (models.SessionInfo, "isolation"),
    "Output": (models.Output, "encoding"),
    "Mount": (models.MountInfo, ""),
    "Limits": (models.LimitsInfo, ""),
    "TimestampedWatchEvent": (models.WatchEvent, "text error timestamp event_id"),
    "TimestampedTransferEvent": (
        models.LayerProgress,
        "type text uri digest execution_time error timestamp event_id",
    ),
    # `execution_count` and `results` come only from a Jupyter cell.
    "TimestampedEvent": (
        models.RunResult,
        "type text encoding session_id execution_time timestamp event_id execution_count results",
    ),
}
# Envelopes, and objects whose fields are a method's own arguments.
PLAIN = {
    "Error": "code message conflicts",
    "Unauthorized": "error code message",
    "Failure": "ename evalue exit_code traceback",
    "Isolation": "profile workspace",
    "SessionList": "sessions",
    "Forks": "sessions",
    "ChangeList": "changes",
    "CheckpointList": "checkpoints",
    "DenialList": "denied",
    "ImageList": "images",
    "SnapshotPage": "items pagination",
    "Pagination": "page pageSize totalItems totalPages hasNextPage",
    "RollbackRequest": "checkpoint_id",
    "SnapshotRequest": "name checkpoint_id",
    "SessionSnapshot": "snapshot_id name session_id created_at image paths size_bytes",
    "UploadForm": "metadata file",
    "UploadMetadata": "path mode owner group",
    "Permissions": "mode owner group",
    "Move": "src dest",
    "Replacement": "old new",
    "ReplacementCount": "replacedCount",
}


@pytest.fixture(scope="module")
def document(daemon):
    headers = {"X-EXECD-ACCESS-TOKEN": daemon.token}
    return urllib3.request("GET", f"{daemon.url}/openapi.json", headers=headers).json()


@pytest.fixture(scope="module")
def operations(document):
    """The routes for the host's own shell and files, and the lifecycle API, are the official SDK's."""
    return {
        (method.upper(), re.sub(r"\{\w+\}", "{}", path)): operation
        for path, item in document["paths"].items()
        for method, operation in item.items()
        if path.startswith(("/v1/isolated", "/v1/images", "/v1/snapshots"))
        and "/proxy/" not in path
        and isinstance(operation, dict)
    }


def walk(node):
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from walk(child)


def own_fields(schema):
    variants = [variant for key in ("oneOf", "anyOf", "allOf") for variant in schema.get(key, ())]
    return set(schema.get("properties", ())).union(*map(own_fields, variants))


def python_fields(kind):
    if hasattr(kind, "model_fields"):
        return {field.alias or name for name, field in kind.model_fields.items()}
    return set(typing.get_type_hints(kind))


def test_every_route_and_parameter(operations):
    assert operations.keys() == ROUTES.keys() - {("GET", "/openapi.json")}
    for key, operation in operations.items():
        parameters = {each["name"] for each in operation.get("parameters", ()) if each.get("in") == "query"}
        # A commit describes `since` only to refuse it.
        unused = UNUSED_PARAMETERS | ({"since"} if ROUTES[key] is _routes.COMMIT else set())
        assert parameters - unused == set(ROUTES[key].parameters), key
    assert python_fields(options.Filters) == set(_routes.CHANGES.parameters)


def test_every_field(document, operations):
    schemas, reached, waiting = document["components"]["schemas"], set(), list(operations.values())
    while waiting:
        for node in walk(waiting.pop()):
            if "$ref" in node and node["$ref"] not in reached:
                reached.add(node["$ref"])
                *_, kind, name = node["$ref"].split("/")
                waiting.append(document["components"][kind][name])
    missing = {}
    for name in (reference.split("/")[-1] for reference in reached if "/schemas/" in reference):
        kind, own = TYPES.get(name) or (
            getattr(models, name, getattr(options, name, None)),
            PLAIN.get(name, ""),
        )
        known = set(own.split()) | (python_fields(kind) if inspect.isclass(kind) else set())
        if lacking := own_fields(schemas[name]) - known:
            missing[name] = lacking
    assert missing == {}
    assert {f"#/components/schemas/{name}" for name in TYPES} <= reached


def test_every_error_code(document):
    assert set(document["components"]["schemas"]["ErrorCode"]["enum"]) == errors.ApiError.by_code.keys()


@pytest.mark.parametrize("name", [name for name in execd.aio.__all__ if name.startswith("Async")])
def test_the_sync_api_has_every_method(name):
    def public(kind):
        return {member for member in dir(kind) if not member.startswith("_")}

    assert public(getattr(execd.aio, name)) <= public(getattr(execd, name.removeprefix("Async")))
