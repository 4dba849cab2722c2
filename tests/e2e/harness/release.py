"""The binaries of another release, in the place of those that were just built."""

from contextlib import ExitStack
from pathlib import Path

from harness.process import Process
from harness.sandbox import Sandbox


class ReleaseSandbox(Sandbox):
    def __init__(self, binaries: Path, home: Path, aws_endpoint: str, cleanup: ExitStack) -> None:
        super().__init__(home, aws_endpoint, cleanup)
        self._binaries = binaries.resolve()

    def _start(self, name: str, arguments: tuple[str, ...], variables: dict[str, str]) -> Process:
        return super()._start(str(self._binaries / name), arguments, variables)
