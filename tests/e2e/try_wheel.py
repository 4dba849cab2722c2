"""Installs a wheel in a new environment with no Rust on its PATH, and follows the manual with it.

python3 tests/e2e/try_wheel.py dist/lakemark-*.whl
"""

import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from harness.manual import expect, follow
from harness.process import ROOT

PAGES = ("getting-started.md", "python.md")


def main(wheel: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        venv.create(scratch / "venv", with_pip=True)
        environment = {"PATH": f"{scratch}/venv/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
        expect("! command -v cargo rustc", [], scratch, environment)
        expect("mkdir in && printf 'id\\n1\\n' > in/a.csv", [], scratch, environment)

        started = time.monotonic()
        install = ["pip", "install", "--quiet", "--no-index", str(wheel)]
        subprocess.run(install, env=environment, check=True)
        expect("lakemark run --source in --target lake", [], scratch, environment)
        expect("lakemark show lake", ["1 row in …"], scratch, environment)
        print(f"from the install to the first table: {time.monotonic() - started:.1f} s")

        for page in PAGES:
            (scratch / page).mkdir()
            follow(ROOT / "docs" / page, scratch / page, environment)
            print(f"{page} goes as it is shown")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
