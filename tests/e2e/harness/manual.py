"""Follows a page of the manual as a reader would, from top to bottom, in one folder.

A block whose introduction ends in "as `PATH`:" is saved there. In a `console` block, each line
after `$ ` is run, and the lines below it must be in its output; `…` stands for any text. A command
must fail if one of those lines starts with `error:`, and succeed otherwise.
"""

import re
import subprocess
import textwrap
from collections.abc import Mapping
from pathlib import Path

from harness.process import PATIENCE_SECONDS

BLOCK = re.compile(
    r"(?:\bas\s+`(?P<path>[^`]+)`:\n\n)?^ *```(?P<language>\w+)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


def blocks(page: Path, language: str) -> list[str]:
    found = BLOCK.finditer(page.read_text("utf-8"))
    return [textwrap.dedent(block["text"]) for block in found if block["language"] == language]


def follow(page: Path, folder: Path, environment: Mapping[str, str]) -> None:
    for block in BLOCK.finditer(page.read_text("utf-8")):
        text = textwrap.dedent(block["text"])
        if block["path"]:
            file = folder / block["path"]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
        elif block["language"] == "console":
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, *shown = step.replace("\\\n", "").splitlines()
                expect(command, shown, folder, environment)


def expect(command: str, shown: list[str], folder: Path, environment: Mapping[str, str]) -> None:
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=PATIENCE_SECONDS,
    )

    fails = any(line.startswith("error:") for line in shown)
    assert done.returncode == int(fails), f"$ {command}\n{done.stdout}"
    for line in shown:
        pattern = ".*".join(map(re.escape, line.split("…")))
        found = re.search(f"^{pattern} *$", done.stdout, re.MULTILINE)
        assert found, f"$ {command}\nlacks: {line}\n{done.stdout}"
