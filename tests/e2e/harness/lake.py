"""A project whose job `t` has a table of any format, as an independent reader sees it."""

import shutil
from pathlib import Path
from typing import Any

import duckdb
import pytest

from harness.iceberg import IcebergFolder
from harness.project import Project

every_format = pytest.mark.parametrize("table_format", ["delta", "parquet", "iceberg"])


class Lake:
    def __init__(self, project: Project, table_format: str = "delta", options: str = "") -> None:
        self.project, self.table_format = project, table_format
        self.home: Path = project.sandbox.home
        self.configure(options)

    def configure(self, options: str, name: str = "t", source: str = "in") -> None:
        """`options` may go on with other jobs."""
        job = f'[jobs.{name}]\nsource = "{source}"\ntarget = "lake/t"\n'
        self.project.configure(f'{job}table_format = "{self.table_format}"\n{options}\n')

    def load(self, name: str, text: str, exit_code: int = 0) -> Any:
        self.project.put(name, text)
        return self.do("run", exit_code=exit_code)

    def do(self, command: str, *arguments: str, exit_code: int = 0) -> Any:
        return self.project.json(command, "t", *arguments, exit_code=exit_code)

    def refusal(self, command: str, *arguments: str, exit_code: int = 2) -> str:
        return self.project.cli(command, "t", *arguments, exit_code=exit_code).stderr

    def lose_ledger(self) -> None:
        shutil.rmtree(self.home / ".lakemark")

    def records(self) -> list[dict[str, Any]]:
        """In the order of their ids."""
        target = self.home / "lake/t"
        rows: list[dict[str, Any]]
        if self.table_format == "delta":
            rows = self.project.table("t").rows()
        elif self.table_format == "iceberg":
            rows = IcebergFolder(target).table().scan().to_arrow().to_pylist()
        else:
            files = [str(path) for path in target.rglob("*.parquet")]
            read = duckdb.connect().read_parquet
            if not files:
                return []
            rows = (
                read(files, union_by_name=True, hive_partitioning=True).to_arrow_table().to_pylist()
            )
        return sorted(rows, key=lambda row: row["id"])

    def rows(self, *columns: str) -> list[tuple[Any, ...]]:
        return [tuple(row[column] for column in columns) for row in self.records()]

    def assert_holds(self, *ids: int) -> None:
        """The table has exactly these rows, and `verify` agrees."""
        assert [row["id"] for row in self.records()] == list(ids)
        assert self.do("verify")["rows"] == len(ids)
