"""A program that was written against a release works with this version too."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from harness.process import ROOT
from harness.sandbox import Sandbox
from promises import declared, observed
from promises.compare import breaks
from stored_formats import FIXTURES

RELEASES = sorted(FIXTURES.glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request: pytest.FixtureRequest) -> Path:
    return Path(request.param)


def promised(release: Path, part: str) -> Any:
    return json.loads((release / "interface.json").read_bytes())[part]


def assert_kept(release: Path, part: str, now: dict[str, Any]) -> None:
    broken = list(breaks(promised(release, part), now))
    assert not broken, "\n".join(broken)


def test_the_first_release_has_a_record() -> None:
    assert FIXTURES / "release-0.1.0" in RELEASES


def test_commands_keep_their_arguments_and_defaults(release: Path, sandbox: Sandbox) -> None:
    assert_kept(release, "commands", declared.commands(sandbox))


def test_config_keys_keep_their_types_values_and_defaults(release: Path, sandbox: Sandbox) -> None:
    assert_kept(release, "config", declared.config(sandbox))


def test_environment_variables_stay(release: Path) -> None:
    assert_kept(release, "variables", declared.variables(ROOT))


def test_the_template_keeps_its_parameters_and_outputs(release: Path) -> None:
    assert_kept(release, "template", declared.template(ROOT))


def test_answers_exit_codes_and_notifications_stay(
    release: Path, emulator: str, home: Path, cleanup: ExitStack
) -> None:
    sandbox, commands = Sandbox(home, emulator, cleanup), promised(release, "commands")

    assert_kept(release, "session", observed.session(sandbox, cleanup, commands))


def test_the_functions_answer_released_events_alike(release: Path, sandbox: Sandbox) -> None:
    assert_kept(release, "functions", observed.functions(sandbox, release / "events"))


@pytest.mark.parametrize(
    ("fact", "narrow", "wide"),
    [
        ("key", {}, {"field": "string"}),
        ("@accepts", ["string"], ["string", "array"]),
        ("@demands", ["--to"], []),
        ("@allows", ["a"], ["a", "b"]),
        ("@allows", ["a"], None),
        ("@least", 2, 1),
        ("@most", 1, 2),
        ("@pattern", "a+", "a+|b+"),
    ],
)
def test_a_promise_may_grow_and_may_not_shrink(fact: str, narrow: Any, wide: Any) -> None:
    assert not list(breaks({fact: narrow}, {fact: wide}))
    assert list(breaks({fact: wide}, {fact: narrow}))
