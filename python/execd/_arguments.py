"""Checks keyword arguments against the types in `options`, at any depth."""

import difflib
import functools
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def checked(kind: type, arguments: Mapping[str, object]) -> dict[str, Any]:
    """Returns `arguments` as they are sent. One that is `None` counts as omitted."""
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        return dict(_adapter(kind).validate_python(given, extra="forbid"))
    except ValidationError as invalid:
        errors = invalid.errors()
    # A misspelt name also makes the right one missing, and a union gives an error for each of its types.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    place = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        raise ValueError(f"invalid argument {place}: {error['msg'].removeprefix('Value error, ')}")
    schema = _adapter(kind).json_schema()
    objects = [schema] if len(error["loc"]) == 1 else schema["$defs"].values()
    known = [name for fields in objects for name in fields.get("properties", ())]
    meant = difflib.get_close_matches(str(error["loc"][-1]), known, n=1)
    raise TypeError(f"unknown argument {place}" + (f"; did you mean {meant[0]}?" if meant else ""))
