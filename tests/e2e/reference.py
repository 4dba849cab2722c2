"""Rewrites the generated ends of docs/config.md and docs/cli.md from the built `lakemark`.

cargo build --bin lakemark && python3 tests/e2e/reference.py
"""

import json
import re
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

from harness.process import ROOT, binary

MARKER = "<!-- The rest of this page is written by tests/e2e/reference.py. -->\n"

# The schema has a job's keys in order but not in groups. Each of these starts one.
GROUPS = {
    "source": "Source and table",
    "include": "Which files load",
    "format": "Reading files",
    "columns": "Columns and rows",
    "primary_key": "Upserts",
    "table": "Databases and upstream tables",
    "schedule": "Triggers and runs",
    "notify": "Notifications and upkeep",
}
TABLES = {
    "ColumnDetails": "columns.NAME",
    "RuleFile": "expect.NAME",
    "ArrivalFile": "on_arrival",
    "UpdateFile": "on_update",
    "NotifyFile": "notify",
    "CompactionFile": "compaction",
}
TYPES = {"string": "text", "boolean": "boolean", "integer": "integer", "number": "number"}
GLOBAL_OPTIONS = re.compile(r"^Options of every command:\n(.+\n)+\n?", re.MULTILINE)
HELP_OPTION = re.compile(r"^(Options:\n  -h, --help.*\n\n|  -h, --help.*\n)", re.MULTILINE)


def lakemark(*arguments: str) -> str:
    return subprocess.check_output([binary("lakemark"), *arguments], encoding="utf-8")


def values(schema: Any, definitions: Any) -> str:
    """What a key may be set to, in words."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name in TABLES:
            return f"[table](#{TABLES[name].replace('.', '').lower()})"
        return "a job's keys" if name == "JobFile" else values(definitions[name], definitions)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return ", ".join(values(one, definitions) for one in choices if one.get("type") != "null")
    if words := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{word}`" for word in words)
    if "items" in schema:
        return f"list of {values(schema['items'], definitions)}"
    if "additionalProperties" in schema:
        return f"names with {values(schema['additionalProperties'], definitions)}"
    kind = schema["type"]
    return TYPES[kind if isinstance(kind, str) else kind[0]]


def keys(table: Any, definitions: Any, headings: Callable[[int, str], str | None]) -> Iterator[str]:
    for index, (name, schema) in enumerate(table["properties"].items()):
        if heading := headings(index, name):
            yield f"\n### {heading}\n\n| Key | Value | Meaning |\n| --- | --- | --- |"
        meaning = schema["description"].replace("\n", " ").replace("|", "\\|")
        yield f"| `{name}` | {values(schema, definitions)} | {meaning} |"


def config_reference() -> str:
    schema = json.loads(lakemark("config-schema"))
    definitions = schema["$defs"]

    def titled(table: Any, title: str) -> Iterator[str]:
        return keys(table, definitions, lambda index, _: None if index else title)

    lines = ["\n## Keys", *titled(schema, "Top level")]
    lines += keys(definitions["JobFile"], definitions, lambda _, name: GROUPS.get(name))
    for name, key in TABLES.items():
        lines += titled(definitions[name], f"`{key}`")
    return "\n".join(lines) + "\n"


def cli_reference() -> str:
    overview = lakemark("--help")
    commands = re.findall(r"^  ([a-z-]+)  ", overview.partition("Options:")[0], re.MULTILINE)
    sections = [f"\n## Commands\n\n```text\n{overview}```\n"]
    for command in commands:
        if command != "help":
            text = HELP_OPTION.sub("", GLOBAL_OPTIONS.sub("", lakemark(command, "--help")))
            sections.append(f"\n### `{command}`\n\n```text\n{text.rstrip()}\n```\n")
    return "".join(sections)


PAGES = {"config.md": config_reference, "cli.md": cli_reference}


def current(page: str) -> str:
    """The page as it should be."""
    written = (ROOT / "docs" / page).read_text("utf-8").partition(MARKER)[0]
    return written + MARKER + PAGES[page]()


if __name__ == "__main__":
    for page in PAGES:
        (ROOT / "docs" / page).write_text(current(page), "utf-8")
