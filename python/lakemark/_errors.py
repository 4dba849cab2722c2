"""The exceptions. Each has the command line's own message."""

from __future__ import annotations

from typing import Any

from lakemark._results import Run


class LakemarkError(Exception):
    """A command failed. `answer` is the JSON that it printed nevertheless, if any."""

    def __init__(self, message: str, answer: Any = None) -> None:
        super().__init__(message)
        self.answer = answer


class ConfigError(LakemarkError):
    """The arguments or the config are wrong, so trying again will not help."""


class RunError(LakemarkError):
    """A run started and did not succeed. Its other files may have been loaded."""

    @property
    def runs(self) -> list[Run]:
        """All runs of the command, those that succeeded too."""
        return [Run.of(run) for run in self.answer.get("runs", [self.answer])]
