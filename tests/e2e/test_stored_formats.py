"""What earlier versions stored still opens, and what later versions store is refused."""

import io
import json
import shutil
import sqlite3
import tomllib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import boto3
import pytest
from pyarrow import parquet
from pyiceberg.table import StaticTable

from harness.data import csv_of
from harness.job import Job, Run, counts
from harness.ledger import DynamoLedger
from harness.places import Folder, Place
from harness.sandbox import Sandbox
from harness.table import Table
from stored_formats import FIXTURES, JOBS, NAME, SALES_HEADER, copy, empty_aws

STORED = sorted(path.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("format-*/*"))
WITH_FEATURES = [name for name in STORED if (FIXTURES / name / "features.toml").exists()]


@dataclass(frozen=True)
class Restored:
    sandbox: Sandbox
    files: Place

    def answer(self, *arguments: str) -> Any:
        return json.loads(self.sandbox.lakemark(*arguments, "--json").expect(0).stdout)

    def location(self, name: str) -> str:
        return f"{self.files.location.rstrip('/')}/{name}"

    def rows(self, table: str) -> list[dict[str, Any]]:
        """As a reader that is not Lakemark sees them, whatever the table's format."""
        folder = f"lake/{table}"
        names = [name for name in self.files.names() if name.startswith(f"{folder}/")]
        if any("/_delta_log/" in name for name in names):
            return Table(self.location(folder)).rows()
        if (hint := f"{folder}/metadata/version-hint.text") in names:
            metadata = f"{folder}/metadata/v{int(self.files.read(hint))}.metadata.json"
            endpoint = self.sandbox.environment["AWS_ENDPOINT_URL"]
            options = {"s3.endpoint": endpoint, "s3.region": "us-east-1"}
            iceberg = StaticTable.from_metadata(self.location(metadata), options)
            return list(iceberg.scan().to_arrow().to_pylist())
        return [
            row | dict(part.split("=") for part in name.split("/") if "=" in part)
            for name in names
            for row in parquet.read_table(io.BytesIO(self.files.read(name))).to_pylist()
        ]

    def tuples(self, table: str, *columns: str) -> list[tuple[Any, ...]]:
        return sorted(tuple(row[name] for name in columns) for row in self.rows(table))

    def ids(self, job: str) -> list[int]:
        return sorted(row["id"] for row in self.rows(job))


@pytest.fixture(params=STORED)
def restored(
    request: pytest.FixtureRequest, emulator: str, home: Path, cleanup: ExitStack
) -> Restored:
    fixture, sandbox = Folder(FIXTURES / request.param), Sandbox(home, emulator, cleanup)
    copy(fixture, Folder(home))
    if fixture.path.name == "sqlite":
        return Restored(sandbox, Folder(home))
    bucket, ledger = empty_aws()
    copy(Folder(fixture.path / "bucket"), bucket)
    for item in json.loads(fixture.read("items.json")):
        ledger.dynamodb.put_item(TableName=ledger.name, Item=item)
    return Restored(sandbox, bucket)


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_project_opens_and_continues(restored: Restored, name: str) -> None:
    assert restored.ids(name) == [1, 2, 3, 4]
    first_run = restored.answer("runs", name)["runs"][-1]["run_id"]
    assert "note" in [column["name"] for column in restored.answer("schema", name)["columns"]]
    assert "never closed" in restored.sandbox.lakemark("status", name).expect(0).stdout

    # Folders' files also have new times, as after any checkout, and are known by their content.
    restored.files.put("in/held.csv", b"id,region,amount\n6,eu,6.5\n")
    restored.files.put("in/new.csv", b"id,region,amount\n7,us,7.5\n")
    run = Run.of(restored.sandbox.lakemark("run", name, "--json"))
    assert run.files == counts(ingested=2, skipped=3)
    assert restored.ids(name) == [1, 2, 3, 4, 6, 7]

    restored.answer("rewind", name, "--to", first_run, "--yes")
    assert restored.ids(name) == [1, 2]

    restored.answer("run", name)
    restored.answer("compact", name)
    restored.answer("verify", name)
    assert restored.ids(name) == [1, 2, 3, 4, 6, 7]


class Upgraded:
    """A job that 0.1.0 stored, and the rows that it should have. Each step uses a later feature."""

    def __init__(self, restored: Restored, name: str) -> None:
        self.stored, self.name, self.table = restored, name, name
        self._config = restored.sandbox.home / "lakemark.toml"
        config = tomllib.loads(self._config.read_text("utf-8"))
        self._state, self._options = config["state"], config["jobs"][name]
        del self._options["compaction"]
        self._other_jobs = ""
        self.configure()
        self.rows: dict[int, dict[str, Any]] = {
            1: {"region": "eu", "amount": 1.5, "note": None},
            2: {"region": "us", "amount": 2.5, "note": None},
            3: {"region": "eu", "amount": None, "note": "抹茶"},
            4: {"region": "eu", "amount": 4.5, "note": "tea"},
        }
        # `verify` would rightly tell of this file.
        restored.files.put("in/held.csv", b"id,region,amount\n")

    def configure(self, **options: Any) -> None:
        self._options |= options
        keys = (f"{key} = {json.dumps(value)}" for key, value in self._options.items())
        lines = [f'state = "{self._state}"', f"[jobs.{self.name}]", *keys, self._other_jobs]
        self._config.write_text("\n".join(lines), "utf-8")

    def do(self, command: str, *arguments: str) -> Any:
        return self.stored.answer(command, self.name, *arguments)

    def land(self, number: int, amount: str = "0.5") -> None:
        csv = f"id,region,amount\n{number},us,{amount}\n"
        self.stored.files.put(f"in/{number}.csv", csv.encode())
        self.rows[number] = self.rows[2] | {"amount": Decimal(amount)}

    def check(self) -> None:
        rows = sorted(self.stored.rows(self.table), key=lambda row: row["id"])
        # An older file of a plain folder lacks the columns that came later.
        columns = {key for row in rows for key in row if not key.startswith("_")}
        found = [{key: row.get(key) for key in columns} for row in rows]
        assert found == [{"id": number} | self.rows[number] for number in sorted(self.rows)]

    def query(self) -> None:
        answer = self.stored.answer("sql", f"select id from {self.name} order by id")
        assert [row["id"] for row in answer["rows"]] == sorted(self.rows)

    def shape_and_quarantine(self) -> None:
        self.configure(
            sql="select * from source where id <> 11",
            **{"expect.small.check": "id < 10", "expect.small.action": "quarantine"},
        )
        self.stored.files.put("in/filtered.csv", b"id,region,amount\n11,us,0.5\n")
        self.land(10)
        self.do("run")
        assert 10 not in self.stored.ids(self.table)
        self.configure(**{"expect.small.check": "id < 100"})
        self.do("quarantine", "--replay")

    def follow_and_derive(self) -> None:
        # A plain folder can be read as a table, but its corrections cannot be followed.
        removal = "follow" if self.table == "delta" else "rebuild"
        self._other_jobs = f"""
            [jobs.follower]
            source = "table:{self.name}"
            target = "{self.stored.location("lake/follower")}"
            table_format = "iceberg"
            on_upstream_removal = "{removal}"
            sql = "select id, id * 2 as twice from source"
            [jobs.derived]
            target = "{self.stored.location("lake/derived")}"
            sql = "select sum(id) as total from {self.name}"
        """
        self.configure()
        self.stored.answer("run")
        self.check_downstream()

    def check_downstream(self) -> None:
        doubled = [(number, number * 2) for number in sorted(self.rows)]
        assert self.stored.tuples("follower", "id", "twice") == doubled
        assert self.stored.tuples("derived", "total") == [(sum(self.rows),)]

    def widen(self) -> None:
        self.configure(widen=True)
        self.land(20, "12345678901234567.25")
        assert self.do("run")["widened"]

    def reload(self) -> None:
        self.configure(**{"constants.channel": "web"})
        self.do("reload", "--outdated", "--yes")
        for row in self.rows.values():
            row["channel"] = "web"

    def repartition(self) -> None:
        self.configure(partition_by=[] if self.table == "delta" else ["region"])
        self.do("repartition", "--yes")

    def rename_and_drop(self) -> None:
        self.do("schema", "--rename", "note=remark", "--drop", "amount", "--yes")
        for row in self.rows.values():
            row["remark"] = row.pop("note")
            del row["amount"]

    def erase(self) -> None:
        self.do("erase", "id=4", "--yes")
        del self.rows[4]
        # Its file is still in the source, so this would bring the row back.
        self.do("reload", "b.csv", "--yes")

    def recover(self) -> None:
        if isinstance(self.stored.files, Folder):
            shutil.rmtree(self.stored.files.path / "state")
        else:
            DynamoLedger(boto3.client("dynamodb"), NAME).clear()
        for name in tomllib.loads(self._config.read_text("utf-8"))["jobs"]:
            self.stored.answer("recover", name, "--yes")

    def rename_the_job(self) -> None:
        self.name = "renamed"
        self._other_jobs = self._other_jobs.replace(f":{self.table}", ":renamed")
        self._other_jobs = self._other_jobs.replace(f"from {self.table}", "from renamed")
        self.configure(renamed_from=self.table)

    def repair(self) -> None:
        for name in self.stored.files.names():
            if name.startswith(f"lake/{self.table}/") and "/part-" in name:
                self.stored.files.delete(name)
        self.do("repair", "--yes")
        self.do("run", "--reconcile")


STEPS = (
    Upgraded.query,
    Upgraded.shape_and_quarantine,
    Upgraded.follow_and_derive,
    Upgraded.reload,
    Upgraded.widen,
    Upgraded.repartition,
    Upgraded.rename_and_drop,
    Upgraded.erase,
    Upgraded.recover,
    Upgraded.rename_the_job,
    Upgraded.repair,
)


# Most steps rewrite the table, so only the first step of a chain meets the files of 0.1.0.
@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("restored", ["format-1/sqlite"], indirect=True)
def test_each_later_feature_works_on_what_the_first_release_stored(
    restored: Restored, name: str, step: Callable[[Upgraded], None]
) -> None:
    job = Upgraded(restored, name)

    step(job)

    job.do("run")
    job.check()
    job.do("verify")


@pytest.mark.parametrize("restored", ["format-1/sqlite", "format-1/dynamodb"], indirect=True)
def test_a_job_of_the_first_release_goes_through_every_later_feature(restored: Restored) -> None:
    job = Upgraded(restored, "delta")

    for step in STEPS:
        step(job)
        job.check()

    restored.answer("run")
    job.check()
    job.check_downstream()
    restored.answer("verify")


@pytest.mark.parametrize("restored", WITH_FEATURES, indirect=True)
def test_stored_upserts_rules_chains_and_erasures_continue(restored: Restored) -> None:
    config = restored.sandbox.home / "features.toml"
    restored.sandbox.environment["LAKEMARK_CONFIG"] = str(config)

    def assert_sales(amounts: dict[int, int]) -> None:
        sales = sorted(amounts.items())
        assert restored.tuples("sales", "id", "amount") == sales
        assert restored.tuples("doubled", "id", "twice") == [(n, 2 * amount) for n, amount in sales]
        assert restored.tuples("total", "twice") == [(2 * sum(amounts.values()),)]
        if "[jobs.ice]" in config.read_text():
            assert restored.tuples("ice", "id", "amount") == sales

    assert_sales({1: 10, 3: 30})
    assert restored.tuples("people", "id", "name") == [(1, "Anna")]

    # Both changes are older than what is stored, and only its tombstone says so of the second.
    restored.files.put("changes/3.csv", b"id,version,op,name\n1,2,U,An\n2,2,U,Bo\n3,1,I,Cy\n")
    restored.files.put("sales/a.csv", SALES_HEADER + b"1,ana@example.com,11,Bergen,x\n")
    restored.files.put("sales/d.csv", SALES_HEADER + b"5,bo@example.com,50,Rome,x\n")
    restored.files.put("feeds/shops/b.csv", b"id\n2\n")
    restored.files.put("feeds/towns/a.csv", b"id\n3\n")
    config.write_text(config.read_text().replace("amount < 100", "amount < 1000"))
    restored.answer("quarantine", "sales", "--replay")
    restored.answer("run")

    assert_sales({1: 11, 3: 30, 4: 400})
    assert restored.tuples("sales", "id", "city") == [(1, "Bergen"), (3, "Bern"), (4, "Graz")]
    assert not {"town", "fax"} & set(restored.rows("sales")[0])
    assert restored.tuples("people", "id", "name") == [(1, "Anna"), (3, "Cy")]
    assert (restored.ids("feeds/shops"), restored.ids("feeds/towns")) == ([1, 2], [3])
    restored.answer("verify")


def change_format(state: Folder | DynamoLedger, by: int) -> int:
    """Raises the format of every item, and returns the new one."""
    if isinstance(state, Folder):
        with closing(sqlite3.connect(state.path / "ledger.sqlite")) as database, database:
            database.execute("UPDATE items SET format = format + ?", [by])
            return int(database.execute("SELECT max(format) FROM items").fetchone()[0])
    for item in state.dynamodb.scan(TableName=state.name)["Items"]:
        version = int(item["format"]["N"]) + by
        state.dynamodb.put_item(TableName=state.name, Item=item | {"format": {"N": str(version)}})
    return version


def test_the_current_format_has_a_fixture(folder_job: Job) -> None:
    folder_job.source.put("a.csv", csv_of([1]))
    folder_job.run()

    version = change_format(folder_job.state, 0)

    assert {f"format-{version}/sqlite", f"format-{version}/dynamodb"} <= set(STORED)


def test_a_ledger_from_a_newer_version_is_refused_by_name(job: Job) -> None:
    job.source.put("a.csv", csv_of([1]))
    job.run()
    job.source.put("b.csv", csv_of([2]))
    version, files = change_format(job.state, 1), job.target.names()

    for command in ("run", "status", "runs", "compact", "verify", "reset --yes", "suspend"):
        stderr = job.sandbox.lakemark(*command.split()).expect(1).stderr
        assert f"format {version}, written by a newer Lakemark" in stderr, command

    assert job.target.names() == files
    change_format(job.state, -1)
    assert job.run().files == counts(ingested=1, skipped=1)
