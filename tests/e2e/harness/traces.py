"""Searching every stored byte for a value."""

import io
from pathlib import Path

import pyarrow.parquet
from pyiceberg.avro.file import AvroFile
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.typedef import Record


def _decoded(path: Path, data: bytes) -> str:
    if path.suffix == ".parquet":
        return str(pyarrow.parquet.read_table(io.BytesIO(data)).to_pylist())
    if path.suffix == ".avro":
        file: AvroFile[Record] = AvroFile(PyArrowFileIO().new_input(str(path)))
        with file as records:
            return str(list(records))
    return ""


def traces(home: Path, source: Path, text: str) -> list[str]:
    """The paths below `home`, but for the source's, that have `text` in them or in their files."""
    found = []
    for path in home.rglob("*"):
        data = path.read_bytes() if path.is_file() else b""
        has_it = text in path.name or text.encode() in data or text in _decoded(path, data)
        if has_it and source not in path.parents:
            found.append(str(path.relative_to(home)))
    return found
