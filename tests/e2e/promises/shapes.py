"""JSON without what differs from one run to the next."""

import re
from collections.abc import Iterator
from typing import Any

_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}

# Programs branch on these, and they show what the config's defaults do.
_STEADY = re.compile(
    r"(.*\.)?(job|outcome|trigger|bookmark|occasion|kind|format|type|name|ok|dry_run|suspended"
    r"|count|rows|written|rescued|listed|ingested|skipped|failed|held|ignored|files_removed)"
    r"|\.state"
)


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, dict):
        for name, field in value.items():
            yield from _walk(field, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _walk(item, f"{path}[]")


def shape(value: Any) -> dict[str, str]:
    """Each field's path with its types, and with its values if those are steady."""
    found: dict[str, set[str]] = {}
    for path, field in _walk(value, ""):
        is_steady = isinstance(field, int) or (isinstance(field, str) and "/" not in field)
        shown = f" {field}" if is_steady and _STEADY.fullmatch(path) else ""
        found.setdefault(path or ".", set()).add(_TYPES[type(field)] + shown)
    return {path: ", ".join(sorted(kinds)) for path, kinds in found.items()}
