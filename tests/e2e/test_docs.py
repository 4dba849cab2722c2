"""The manual is true: its configs are sound, its commands work and its references are current."""

import json
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path
from typing import Any

import jsonschema
import pytest

import reference
from harness.data import csv_of
from harness.job import Job
from harness.manual import blocks, expect, follow
from harness.places import Folder
from harness.process import ROOT, binary
from harness.repair import parquet_of
from harness.sandbox import Sandbox

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def doc(name: str) -> str:
    return (ROOT / "docs" / name).read_text("utf-8")


CONFIGS = {
    f"{page.name}-{number}": config
    for page in PAGES
    for number, config in enumerate(blocks(page, "toml"), 1)
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_passes_check_and_the_schema(sandbox: Sandbox, name: str) -> None:
    (sandbox.home / "lakemark.toml").write_text(CONFIGS[name], "utf-8")
    config = tomllib.loads(CONFIGS[name])
    has_transforms = any("transforms" in job for job in config.get("jobs", {}).values())
    program = binary("examples/transform" if has_transforms else "lakemark")

    expect(shlex.join([str(program), "check"]), [], sandbox.home, sandbox.environment)
    jsonschema.validate(config, json.loads(reference.lakemark("config-schema")))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name
)
def test_a_page_goes_as_it_is_shown(sandbox: Sandbox, page: Path) -> None:
    programs = [binary("lakemark").parent, Path(sys.executable).parent, os.environ["PATH"]]
    environment = {"PATH": os.pathsep.join(map(str, programs)), "PYTHONPATH": str(ROOT / "python")}

    follow(page, sandbox.home, sandbox.environment | environment)


@pytest.mark.parametrize("page", reference.PAGES)
def test_a_reference_is_current(page: str) -> None:
    assert doc(page) == reference.current(page), "run `python3 tests/e2e/reference.py`"


def test_every_environment_variable_is_listed() -> None:
    sources = (file for folder in ("cli", "shared") for file in (ROOT / folder).rglob("*.rs"))
    code = "".join(file.read_text("utf-8") for file in sources)
    table = doc("config.md").partition("## Environment variables")[2].partition("## Keys")[0]

    listed = set(re.findall(r"`(LAKEMARK_\w+?)(?:(?<=_VAR_)NAME)?`", table))

    assert listed == set(re.findall(r'"(LAKEMARK_(?!TEST_)\w+)"', code))


def test_every_field_of_a_run_is_listed(folder_job: Job) -> None:
    folder_job.source.put("a.csv", csv_of([1]))
    summary: dict[str, Any] = folder_job.run().summary
    groups = {f"{group}.{name}" for group in ("files", "rows") for name in summary.pop(group)}
    table = doc("cli.md").partition("## The JSON of `run`")[2].partition("## ")[0]

    first_cells = "".join(re.findall(r"^\|([^|]+)", table, re.MULTILINE))

    assert set(re.findall(r"`(.+?)`", first_cells)) == {*summary, *groups}


def test_every_field_of_the_other_commands_is_listed(sandbox: Sandbox) -> None:
    Folder(sandbox.home / "in").put("a.csv", csv_of([1]))
    Folder(sandbox.home / "old").put("a.parquet", parquet_of(id=[1]))
    arguments = {
        "init": "in",
        "explain": "in a.csv",
        "preview": "in/a.csv",
        "schema --retype": "id=string --dry-run",
        "unload": "in a.csv --dry-run",
        "skip": "--dry-run",
        "sql": "values(1)",
        "adopt": "--dry-run --source in --target old",
        "rewind": "--to 2020-01-01 --dry-run",
        "reset": "--dry-run",
        "repartition": "--dry-run",
        "reload": "--dry-run",
        "erase": "in id=1 --dry-run",
        "recover": "--dry-run",
    }
    table = doc("cli.md").partition("## The JSON of other commands")[2].partition("## ")[0]
    rows = re.findall(r"^\| (`.+?) \| (.+) \|$", table, re.MULTILINE)
    assert rows

    for commands, fields in rows:
        # What is within a field is in brackets.
        listed = set(re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", fields)))
        for command in re.findall(r"`(.+?)`", commands):
            words = f"{command} {arguments.get(command, '')} --json".split()
            assert set(json.loads(sandbox.lakemark(*words).expect(0).stdout)) == listed, command
            if command == "init":
                sandbox.lakemark("run").expect(0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page: Path) -> None:
    def exists(path: str, anchor: str) -> bool:
        target = page.parent / path if path else page
        if not anchor or not target.is_file():
            return target.exists()
        headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
        return anchor in (re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings)

    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8"))

    assert [link for link in links if not exists(*link)] == []
