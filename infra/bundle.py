"""Zips the built functions, and writes a template that deploys those zips with no Rust build.

python3 infra/bundle.py x86_64|arm64 FOLDER_OF_BINARIES OUTPUT_FOLDER
"""

import re
import sys
import zipfile
from pathlib import Path

FUNCTIONS = ("ingest", "tick", "compact")
TEMPLATE = Path(__file__).with_name("template.yaml")
EXECUTABLE = 0o100755

# What Lambda takes in a direct upload, and what it unpacks.
MAX_ZIP_BYTES = 50_000_000
MAX_BYTES = 250_000_000


def write_zip(binary: Path, archive: Path) -> None:
    # With no time in it, the same binary gives the same zip, which a deployment then skips.
    entry = zipfile.ZipInfo("bootstrap")
    entry.external_attr = EXECUTABLE << 16
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr(entry, binary.read_bytes(), zipfile.ZIP_DEFLATED)

    size, zipped = binary.stat().st_size, archive.stat().st_size
    sizes = f"{binary}: {size / 1e6:.1f} MB, {zipped / 1e6:.1f} MB as a zip"
    if size > MAX_BYTES or zipped > MAX_ZIP_BYTES:
        sys.exit(f"{sizes}, which is too large for Lambda")
    print(sizes)


def template_for(architecture: str) -> str:
    """The template with a zip in place of each build, and with only the zips' architecture."""
    edits = [
        (r"    CodeUri: \.\.\n", ""),
        (
            r"    Default: x86_64\n    AllowedValues: .*\n    Description: .*\n",
            f"    Default: {architecture}\n    AllowedValues: [{architecture}]\n"
            "    Description: That of the zips.\n",
        ),
    ]
    edits += [
        (
            rf"    Metadata:\n.*\n.*Binary: {name} }}\n    Properties:\n",
            f"    Properties:\n      CodeUri: {name}-{architecture}.zip\n",
        )
        for name in FUNCTIONS
    ]

    text = TEMPLATE.read_text("utf-8")
    for pattern, replacement in edits:
        text, count = re.subn(pattern, replacement, text)
        if count != 1:
            sys.exit(f"{TEMPLATE} has {count} matches of {pattern!r}, where one is expected")
    return text


def main(architecture: str, binaries: str, output: str) -> None:
    for name in FUNCTIONS:
        write_zip(Path(binaries, name), Path(output, f"{name}-{architecture}.zip"))
    Path(output, f"template-{architecture}.yaml").write_text(template_for(architecture), "utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
