"""Reads from a daemon's OpenAPI document what each of its routes takes."""

import re
from collections.abc import Iterator
from typing import Any

# These fields hold the user's own keys.
_MAPS = {"labels", "envs"}


def accepted_names(document: dict[str, Any]) -> dict[tuple[str, str], frozenset[str]]:
    """By method and path: the query parameters, and the fields of the body at any depth."""
    return {
        (method.upper(), re.sub(r"\{\w+\}", "{}", path)): frozenset(
            _names([operation.get("parameters"), operation.get("requestBody")], document, set())
        )
        for path, item in document["paths"].items()
        for method, operation in item.items()
        if isinstance(operation, dict)
    }


def _names(node: Any, document: dict[str, Any], seen: set[str]) -> Iterator[str]:
    if isinstance(node, dict):
        if node.get("in") == "query":
            yield node["name"]
        yield from node.get("properties", ())
        reference = node.get("$ref")
        if reference and reference not in seen:
            seen.add(reference)
            target = document
            for key in reference.split("/")[1:]:
                target = target[key]
            yield from _names(target, document, seen)
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _names(child, document, seen)


def field_names(body: object) -> Iterator[str]:
    if isinstance(body, dict):
        for name, value in body.items():
            if value is not None:
                yield name
            if name not in _MAPS:
                yield from field_names(value)
    elif isinstance(body, list | tuple):
        for item in body:
            yield from field_names(item)
