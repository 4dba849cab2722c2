"""A config's jobs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lakemark._errors import ConfigError, LakemarkError, RunError
from lakemark._process import call, find_binary
from lakemark._results import QueryResult, Run, Status


class Project:
    """The jobs of one config. Nothing is read until a method is called.

    `config`, `state` and `variables` are the command line's `--config`, `--state` and `--var`.
    `binary` is a `lakemark` of your own, such as one with transforms.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | None = None,
        *,
        state: str | os.PathLike[str] | None = None,
        variables: Mapping[str, str] | None = None,
        binary: str | os.PathLike[str] | None = None,
    ) -> None:
        self._binary = binary
        self._options = _flags(config=config, state=state)
        self._options += [f"--var={name}={value}" for name, value in (variables or {}).items()]

    def run(self, job: str, *, prefix: str | None = None, max_files: int | None = None) -> Run:
        """Loads what is new, and waits for that. Raises `RunError` if a file or the run fails."""
        return Run.of(self._run(*_flags(prefix=prefix, max_files=max_files), "--", job))

    def run_all(self) -> list[Run]:
        """Runs every job, each after those whose tables it reads."""
        answer = self._run()
        return [Run.of(run) for run in answer.get("runs", [answer])]

    def status(self, job: str) -> Status:
        """For a family, the sum of its tables."""
        return Status.of(self.command("status", "--", job)["jobs"])

    def sql(self, query: str) -> QueryResult:
        """Answers a SELECT, in which a table has its job's name. All rows are held in memory."""
        answer = self.command("sql", "--", query)
        try:
            return QueryResult.of(answer)
        except ValueError as cause:
            raise LakemarkError(str(cause)) from cause

    def command(self, *arguments: str) -> Any:
        """Runs any command, such as `command("verify", "orders")`, and returns its JSON."""
        binary = Path(self._binary) if self._binary else find_binary()
        return call([binary, *arguments[:1], *self._options, "--json", *arguments[1:]])

    def _run(self, *arguments: str) -> Any:
        try:
            return self.command("run", *arguments)
        except LakemarkError as error:
            if error.answer is None or isinstance(error, ConfigError):
                raise
            raise RunError(str(error), error.answer) from None


def _flags(**values: str | int | os.PathLike[str] | None) -> list[str]:
    """Each is one argument, so that no value can be taken for a flag."""
    return [
        f"--{name.replace('_', '-')}={value if isinstance(value, int) else os.fspath(value)}"
        for name, value in values.items()
        if value is not None
    ]
