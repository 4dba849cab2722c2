"""A config of any jobs, whose tables are in one folder."""

import json
from typing import Any

from harness.database import Database
from harness.places import Folder
from harness.process import Process
from harness.sandbox import Sandbox
from harness.servers import PASSWORD
from harness.table import OWN_COLUMNS, Table

FOLDERS = '[jobs.shop]\nsource = "in/{table}"\ntarget = "lake/{table}"\n'


class Project:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.source = Folder(sandbox.home / "in")
        self.source.path.mkdir()
        self.config = sandbox.home / "lakemark.toml"

    def configure(self, text: str) -> None:
        self.config.write_text(text, "utf-8")

    def read_from(self, database: Database, options: str, target: str = "lake/{table}") -> None:
        """Makes `shop` a job or a family that reads the database."""
        self.sandbox.environment["DB_PASSWORD"] = PASSWORD
        login = f'source = "{database.url()}"\npassword = "env:DB_PASSWORD"\ntls = "disable"'
        self.configure(f'[jobs.shop]\n{login}\ntarget = "{target}"\n{options}\n')

    def capture(self, database: Database, options: str = "") -> None:
        database.allow_capture()
        self.read_from(database, f'tables = ["public.*"]\ncapture = "log"\n{options}')

    def put(self, name: str, text: str) -> None:
        self.source.put(name, text.encode())

    def cli(self, *arguments: str, exit_code: int = 0) -> Process:
        return self.sandbox.lakemark(*arguments).expect(exit_code)

    def json(self, *arguments: str, exit_code: int = 0) -> Any:
        return json.loads(self.cli(*arguments, "--json", exit_code=exit_code).stdout)

    def run(self, exit_code: int = 0) -> Any:
        return self.json("run", "shop", exit_code=exit_code)

    def table(self, name: str) -> Table:
        return Table(str(self.sandbox.home / "lake" / name))

    def tables(self) -> list[str]:
        folders = (self.sandbox.home / "lake").glob("*/_delta_log")
        return sorted(folder.parent.name for folder in folders)

    def assert_mirrors(self, database: Database, *names: str) -> None:
        """Each table has the columns and the rows that the database's has."""
        for name in names:
            table = self.table(name)
            columns = [one for one in table.types() if one not in (*OWN_COLUMNS, "_sequence")]
            theirs = database.execute(
                f"SELECT attname FROM pg_attribute WHERE attrelid = '{name}'::regclass "
                "AND attnum > 0 AND NOT attisdropped"
            )
            assert sorted(columns) == sorted(column for (column,) in theirs)
            rows = database.execute(f"SELECT {', '.join(columns)} FROM {name}")
            ours = table.tuples(*columns)
            assert ours == sorted(rows, key=lambda row: [(it is not None, it) for it in row])
