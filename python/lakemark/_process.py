"""Running the `lakemark` binary."""

from __future__ import annotations

import json
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from importlib import metadata
from pathlib import Path
from typing import Any

from lakemark._errors import ConfigError, LakemarkError

_BAD_USAGE = 2
_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING}
_log = logging.getLogger("lakemark")


def find_binary() -> Path:
    """The wheel's own comes first: a scheduler's PATH often lacks its environment's scripts."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("lakemark") or ():
            path = Path(str(file.locate()))
            if file.name == "lakemark" and path.is_file():
                return path
    if found := shutil.which("lakemark"):
        return Path(found)
    raise LakemarkError("there is no lakemark binary. Install the wheel, or put one on PATH")


def call(command: Sequence[str | Path]) -> Any:
    """The JSON that `command` prints. Its messages are logged as they come."""
    with tempfile.TemporaryFile() as output:
        try:
            code, errors = _run(command, output.fileno())
        except (FileNotFoundError, PermissionError) as cause:
            raise LakemarkError(f"cannot run {command[0]}: {cause.strerror}") from cause
        output.seek(0)
        try:
            # A float would round a decimal column's values.
            answer = json.loads(output.read(), parse_float=Decimal)
        except ValueError:
            answer = None

    if code == 0 and answer is not None:
        return answer
    message = (
        "\n".join(errors) or "\n".join(_findings(answer)) or f"lakemark ended with exit code {code}"
    )
    raise (ConfigError if code == _BAD_USAGE else LakemarkError)(message, answer)


def _run(command: Sequence[str | Path], output: int) -> tuple[int, list[str]]:
    """The exit code, and the messages of errors."""
    errors: list[str] = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            for line in filter(None, map(str.rstrip, process.stderr or ())):
                label, _, text = line.partition(": ")
                _log.log(_LEVELS.get(label, logging.INFO), "%s", text if label in _LEVELS else line)
                if label == "error":
                    errors.append(text)
                elif errors and line.startswith(" "):
                    errors[-1] += f"\n{line}"
        except BaseException:
            # A scheduler's time-out arrives as an exception. Told to stop, the run gives up its
            # claims, so that the retry need not wait for them to expire.
            process.terminate()
            raise
    return process.returncode, errors


def _findings(answer: Any) -> list[str]:
    """A check that fails, or a run that is cancelled, says so only in its answer."""
    if answer is None:
        return []
    if answer.get("outcome", "succeeded") != "succeeded":
        return [f"run {answer['run_id']} of job {answer['job']!r} ended as {answer['outcome']}"]
    findings = [check["problem"] for check in answer.get("checks", ()) if not check["ok"]]
    for key in ("differences", "kept", "not_erased"):
        findings += [
            f"{it.get('file', it.get('job'))}: {it['reason']}" for it in answer.get(key, ())
        ]
    for key in ("jobs", "members", "runs"):
        findings += [finding for part in answer.get(key, ()) for finding in _findings(part)]
    return findings
