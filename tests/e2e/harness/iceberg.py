"""An Iceberg table as pyiceberg and ClickHouse read it, and as pyiceberg writes it."""

import shutil
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chdb
import pyarrow
import pyarrow.parquet
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestWriterV2,
)
from pyiceberg.table import StaticTable, Table
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update.snapshot import _FastAppendFiles

_DELETES = pyarrow.schema(
    [
        pyarrow.field("file_path", "string", False, {"PARQUET:field_id": "2147483546"}),
        pyarrow.field("pos", "int64", False, {"PARQUET:field_id": "2147483545"}),
    ]
)


def tuples(table: Table, *columns: str, where: str = "true") -> list[tuple[Any, ...]]:
    """In order of the first column."""
    rows = table.scan(where).to_arrow().to_pylist()
    return sorted((tuple(row[name] for name in columns) for row in rows), key=lambda row: row[0])


@dataclass(frozen=True)
class IcebergFolder:
    path: Path

    def table(self) -> Table:
        return StaticTable.from_metadata(str(self.path))

    def tuples(self, *columns: str, where: str = "true") -> list[tuple[Any, ...]]:
        return tuples(self.table(), *columns, where=where)

    def ids(self) -> list[int]:
        return [number for (number,) in self.tuples("id")]

    def in_clickhouse(self, columns: str, where: str = "true") -> list[dict[str, Any]]:
        query = f"SELECT {columns} FROM icebergLocal('{self.path}') WHERE {where} ORDER BY id"
        # It reads only below its working folder.
        with chdir(self.path.parent):
            return list(chdb.query(query, "ArrowTable").to_pylist())

    @contextmanager
    def edited(self) -> Iterator[Table]:
        """The table for pyiceberg to change. What it does becomes the folder's next version."""
        catalog = SqlCatalog("own", uri="sqlite://", warehouse=str(self.path))
        catalog.create_namespace("db")
        table = catalog.register_table("db.t", self.table().metadata_location)
        yield table
        hint = self.path / "metadata/version-hint.text"
        number = int(hint.read_text()) + 1
        made = catalog.load_table("db.t").metadata_location.removeprefix("file://")
        shutil.copy(made, self.path / f"metadata/v{number}.metadata.json")
        hint.write_text(str(number))


class _DeleteManifest(ManifestWriterV2):
    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return super()._meta | {"content": "deletes"}


class _AddDeletes(_FastAppendFiles):
    """pyiceberg rewrites data files to delete rows, so this adds delete files as Athena does."""

    def new_manifest_writer(self, spec: Any) -> Any:
        schema, output = self._transaction.table_metadata.schema(), self.new_manifest_output()
        return _DeleteManifest(spec, schema, output, self._snapshot_id, "deflate")


def delete_by_position(table: Table, *ids: int, content: int = 1) -> None:
    """With `content=2` the delete files claim to be equality deletes."""
    with (
        table.transaction() as transaction,
        _AddDeletes(Operation.DELETE, transaction, table.io) as commit,
    ):
        for task in table.scan().plan_files():
            path = task.file.file_path
            with table.io.new_input(path).open() as stored:
                own = pyarrow.parquet.read_table(stored)["id"].to_pylist()
            rows = [{"file_path": path, "pos": row} for row, it in enumerate(own) if it in ids]
            if not rows:
                continue
            output = table.io.new_output(f"{path}-{min(ids)}-deletes")
            with output.create() as stream:
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, _DELETES), stream)
            described = DataFile.from_args(
                content=DataFileContent(content),
                file_path=output.location,
                file_format=FileFormat.PARQUET,
                partition=task.file.partition,
                record_count=len(rows),
                file_size_in_bytes=len(output),
            )
            described.spec_id = task.file.spec_id
            commit.append_data_file(described)
