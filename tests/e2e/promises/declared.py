"""What a version says of itself: in its help, its config's schema, its manual and its template."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from harness.sandbox import Sandbox

_OPTION = re.compile(r"^ +(?:(-\w), )?(--[\w-]+)( <\S+>)?(.*)$", re.MULTILINE)
_POSITIONAL = re.compile(r"^  ([<\[]\S+)(.*)$", re.MULTILINE)


def commands(sandbox: Sandbox) -> dict[str, Any]:
    overview = sandbox.lakemark("--help").expect(0).stdout
    names = re.findall(r"^  ([a-z][a-z-]*)  ", overview, re.MULTILINE)
    # `help` is clap's own, and has no help.
    helps = {name: sandbox.lakemark(name, "--help") for name in names if name != "help"}
    texts = {name: process.expect(0).stdout for name, process in helps.items()}
    return {name: _command(text) for name, text in ({"lakemark": overview} | texts).items()}


def _command(text: str) -> dict[str, Any]:
    [usage] = re.findall(r"^Usage: (.*)", text, re.MULTILINE)
    found: dict[str, Any] = {"@demands": re.findall(r"--[\w-]+", usage)}
    for short, long, value, meaning in _OPTION.findall(text):
        for flag in filter(None, (short, long)):
            found[flag] = {"takes_value": bool(value)} | _shown(meaning)
    # A program knows a positional by its place, and not by its name.
    for place, (name, meaning) in enumerate(_POSITIONAL.findall(text), 1):
        found[f"argument {place}"] = {"@most": None if "..." in name else 1} | _shown(meaning)
        if name.startswith("<"):
            found["@demands"].append(f"argument {place}")
    return found


def _shown(meaning: str) -> dict[str, Any]:
    default = re.search(r"\[default: (.*?)\]", meaning)
    values = re.search(r"\[possible values: (.*?)\]", meaning)
    facts: dict[str, Any] = {"@allows": values[1].split(", ") if values else None}
    return facts | ({"default": default[1]} if default else _stated_default(meaning))


def _stated_default(meaning: str) -> dict[str, str]:
    """Only literals, so that the sentence around them can be reworded."""
    stated = meaning.partition("Default: ")[2]
    literal = re.match(r"`[^`]+`|\d+(\.\d+)?|detected|inferred", stated)
    return {"default": literal[0].strip("`")} if literal else {}


def config(sandbox: Sandbox) -> dict[str, Any]:
    schema = json.loads(sandbox.lakemark("config-schema").expect(0).stdout)
    return dict(_keys(schema["$defs"], schema, "lakemark.toml", ()))


def _forms(definitions: Any, node: Any) -> Iterator[Any]:
    if "$ref" in node:
        yield from _forms(definitions, definitions[node["$ref"].rpartition("/")[2]])
    elif choices := node.get("anyOf") or node.get("oneOf"):
        for choice in choices:
            yield from _forms(definitions, choice)
    elif node.get("type") != "null":
        yield node


def _keys(
    definitions: Any, node: Any, path: str, above: tuple[Any, ...]
) -> Iterator[tuple[str, Any]]:
    forms = list(_forms(definitions, node))
    types = [form["type"] if isinstance(form["type"], list) else [form["type"]] for form in forms]
    values = [form.get("enum") or ([form["const"]] if "const" in form else []) for form in forms]
    facts: dict[str, Any] = {
        # TOML has no null, so it only says that the key may be left out.
        "@accepts": sorted({name for names in types for name in names} - {"null"}),
        "@allows": [value for some in values for value in some] if all(values) else None,
    } | _stated_default(node.get("description", ""))
    # The schema lacks the default of a key that a preset may fill, so then the prose counts.
    if node.get("default") not in (None, [], {}):
        facts["default"] = json.dumps(node["default"]).strip('"')
    for form in forms:
        if {"integer", "number"} & set(facts["@accepts"]):
            facts |= {"@least": form.get("minimum"), "@most": form.get("maximum")}
        if "properties" in form:
            facts["@demands"] = form.get("required", [])
    yield path.removeprefix("lakemark.toml."), facts

    # A family's `overrides` hold a job's keys again.
    for form in (form for form in forms if form not in above):
        children = {f".{name}": child for name, child in form.get("properties", {}).items()}
        children |= {".*": form.get("additionalProperties"), "[]": form.get("items")}
        for step, child in children.items():
            if child:
                yield from _keys(definitions, child, path + step, (*above, form))


def variables(source: Path) -> dict[str, Any]:
    manual = (source / "docs/config.md").read_text("utf-8")
    section = manual.partition("## Environment variables")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    return dict.fromkeys(re.findall(r"`(\w+)`", first_cells), "documented")


def template(source: Path) -> dict[str, Any]:
    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_multi_constructor("!", lambda *_: None)
    whole = yaml.load((source / "infra/template.yaml").read_text("utf-8"), loader)
    declared = whole["Parameters"]
    parameters = {
        name: {
            "type": parameter["Type"],
            "default": parameter.get("Default"),
            "@allows": parameter.get("AllowedValues"),
            "@pattern": parameter.get("AllowedPattern"),
            "@least": parameter.get("MinValue", parameter.get("MinLength")),
            "@most": parameter.get("MaxValue", parameter.get("MaxLength")),
        }
        for name, parameter in declared.items()
    }
    return {
        "@demands": [name for name in declared if "Default" not in declared[name]],
        "parameters": parameters,
        "outputs": {
            name: {"@demands": [output["Condition"]] if "Condition" in output else []}
            for name, output in whole["Outputs"].items()
        },
    }
