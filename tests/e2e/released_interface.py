"""Records what a release lets programs rely on, for later versions to be held to.

"$(scripts/venv tests)/bin/python" tests/e2e/emulator.py \\
  "$(scripts/venv tests)/bin/python" tests/e2e/released_interface.py BINARIES SOURCE

BINARIES is a folder with the release's lakemark, ingest, tick and compact, and SOURCE is its source
tree. The record goes to tests/fixtures/release-VERSION/. Once that version is released, leave its
record as it is.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from harness.environment import EMULATOR_VARIABLE
from harness.release import ReleaseSandbox
from promises import declared, observed
from stored_formats import FIXTURES

# These print no result of a job, so the session has no step for them.
_NOT_ASKED = {"lakemark", "config-schema", "completions"}


def main(binaries: Path, source: Path) -> None:
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))

        def sandbox() -> ReleaseSandbox:
            home = Path(tempfile.mkdtemp(dir=scratch))
            return ReleaseSandbox(binaries, home, os.environ[EMULATOR_VARIABLE], cleanup)

        version = sandbox().lakemark("--version").expect(0).stdout.split()[1]
        commands = declared.commands(sandbox())
        interface = {
            "commands": commands,
            "config": declared.config(sandbox()),
            "variables": declared.variables(source),
            "template": declared.template(source),
            "session": observed.session(sandbox(), cleanup, commands),
            "functions": observed.functions(sandbox(), source / "events"),
        }

    asked = {step.split()[1] for step in interface["session"]["answers"]}
    if missing := set(commands) - asked - _NOT_ASKED:
        sys.exit(f"add steps for {sorted(missing)} to LATER in promises/observed.py")
    record = FIXTURES / f"release-{version}"
    shutil.rmtree(record, ignore_errors=True)
    shutil.copytree(source / "events", record / "events")
    (record / "interface.json").write_text(json.dumps(interface, indent=1) + "\n", "utf-8")
    print(record)


if __name__ == "__main__":
    if len(sys.argv) != 3 or EMULATOR_VARIABLE not in os.environ:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
