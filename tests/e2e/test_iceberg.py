"""Iceberg tables hold what their Delta twins hold, by two other readers' accounts."""

import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import pyarrow
import pyarrow.parquet
import pytest

from harness.database import Database
from harness.iceberg import IcebergFolder
from harness.project import Project

EAGER = 'compaction = { min_files = 2, min_age = "0s", retention = "0s" }'
FIRST = datetime(1969, 12, 31, 23, 59, 59, 999_999, UTC)
SECOND = datetime(2026, 10, 17, 9, 30, 0, 123_456, UTC)
EVERY_TYPE: dict[str, tuple[Any, list[Any]]] = {
    "id": (pyarrow.int64(), [1, 2, 3]),
    "flag": (pyarrow.bool_(), [False, True, None]),
    "tiny": (pyarrow.int8(), [-128, 127, None]),
    "small": (pyarrow.int16(), [-300, 300, None]),
    "whole": (pyarrow.int32(), [-70_000, 70_000, None]),
    "single": (pyarrow.float32(), [-1.5, 2.25, None]),
    "wide": (pyarrow.float64(), [-0.1, 1e300, None]),
    "price": (pyarrow.decimal128(9, 2), [Decimal("-1.28"), Decimal("1.28"), None]),
    "vast": (pyarrow.decimal128(38, 4), [Decimal("-1e20"), Decimal("1e20"), None]),
    "text": (pyarrow.string(), ["a/b %20", "東京", None]),
    "raw": (pyarrow.binary(), [b"a", b"b", None]),
    "born": (pyarrow.date32(), [date(1969, 12, 31), date(2026, 10, 17), None]),
    "at": (pyarrow.timestamp("us", "UTC"), [FIRST, SECOND, None]),
    "tags": (pyarrow.list_(pyarrow.string()), [["a", None], [], ["b"]]),
    "who": (pyarrow.struct({"age": pyarrow.int64()}), [{"age": 1}, {"age": 2}, {"age": None}]),
    "pairs": (pyarrow.map_(pyarrow.string(), pyarrow.int64()), [[("a", 1)], [], [("b", None)]]),
}


def twins(project: Project, options: str = "") -> IcebergFolder:
    job = '[jobs.{0}]\nsource = "in"\ntarget = "lake/{0}"\ntable_format = "{0}"\n'
    project.configure(
        "".join(f"{job.format(it)}{EAGER}\n{options}\n" for it in ("delta", "iceberg"))
    )
    return IcebergFolder(project.sandbox.home / "lake/iceberg")


def for_both(project: Project, command: str, *arguments: str) -> None:
    for job in ("delta", "iceberg"):
        project.cli(command, job, *arguments)


def load_every_type(project: Project) -> None:
    """A data file for each row."""
    rows = pyarrow.table({name: pyarrow.array(all, ty) for name, (ty, all) in EVERY_TYPE.items()})
    for row in range(3):
        file = io.BytesIO()
        pyarrow.parquet.write_table(rows.slice(row, 1), file)
        project.source.put(f"{row}.parquet", file.getvalue())
        project.cli("run")


def test_every_type_is_read_and_pruned_as_in_delta(project: Project) -> None:
    table = twins(project)
    load_every_type(project)

    assert table.tuples(*EVERY_TYPE) == project.table("delta").tuples("id", *list(EVERY_TYPE)[1:])
    names = [name for name in EVERY_TYPE if name != "raw"]
    assert [tuple(row.values()) for row in table.in_clickhouse(", ".join(names))] == table.tuples(
        *names
    )
    assert (
        project.json("schema", "iceberg")["columns"] == project.json("schema", "delta")["columns"]
    )
    for where in (
        "tiny > 0", "small > 0", "whole > 0", "single > 0", "wide > 0", "price > 1.27",
        "vast > 0.0000", "text > 'b'", "born > '2000-01-01'", "who.age > 1",
    ):  # fmt: skip
        assert len(list(table.table().scan(where).plan_files())) == 1, where
        assert table.tuples("id", where=where) == [(2,)], where
        assert table.in_clickhouse("id", where) == [{"id": 2}], where
    assert table.tuples("id", where=f"at == '{SECOND.isoformat()}'") == [(2,)]

    for_both(project, "compact")
    assert len(list(table.table().scan().plan_files())) == 1
    assert table.tuples(*EVERY_TYPE) == project.table("delta").tuples(*EVERY_TYPE)


# pyiceberg rounds a manifest's doubles to floats.
@pytest.mark.parametrize(
    "column", ["flag", "small", "single", "price", "vast", "text", "born", "at"]
)
def test_any_type_divides_a_table(project: Project, column: str) -> None:
    table = twins(project, f'partition_by = ["{column}"]')
    load_every_type(project)

    partitions = table.table().inspect.partitions().to_pylist()
    assert {it["partition"][column] for it in partitions} == set(EVERY_TYPE[column][1])
    project.cli("unload", "iceberg", "0.parquet", "--yes")
    assert table.tuples("id", column) == project.table("delta").tuples("id", column)[1:]
    assert table.tuples("id", where=f"{column} IS NULL") == [(3,)]


@pytest.mark.parametrize("part", ["year", "month", "day", "hour"])
def test_a_date_part_is_a_hidden_partition(project: Project, part: str) -> None:
    table = twins(project, f'partition_by = ["{part}(at)"]')
    load_every_type(project)
    project.put("more.csv", f"id,at\n4,{SECOND.isoformat()}\n5,{FIRST.isoformat()}\n")
    project.cli("run")
    for_both(project, "compact")

    assert [str(field.transform) for field in table.table().spec().fields] == [part]
    assert f"at_{part}" not in table.table().schema().column_names
    assert table.tuples("id", where=f"at == '{FIRST.isoformat()}'") == [(1,), (5,)]
    assert table.in_clickhouse("id", "at > '2026-10-17 09:00:00'") == [{"id": 2}, {"id": 4}]
    query = f"select id, at_{part} from {{}} order by id"
    ours, theirs = (project.json("sql", query.format(job))["rows"] for job in ("iceberg", "delta"))
    assert ours == theirs

    twins(project, f'partition_by = ["{part}(at)"]\ntime_zone = "Asia/Tokyo"')
    assert "in UTC" in project.cli("doctor", "iceberg", exit_code=1).stdout


def test_a_date_part_in_another_zone_is_a_column(project: Project) -> None:
    table = twins(project, 'partition_by = ["day(at)"]\ntime_zone = "Asia/Tokyo"')
    project.put("a.csv", "id,at\n1,2026-10-17T20:00:00Z\n")
    project.cli("run")

    assert table.tuples("id", where="at_day == '2026-10-18'") == [(1,)]


def test_columns_grow_widen_and_are_retyped(project: Project) -> None:
    table = twins(project, 'widen = true\npartition_by = ["day(on)"]')
    for number, text in enumerate(
        [
            '{"id":1,"n":1,"on":"2026-01-02","u":{"a":1},"l":[{"x":1}],"code":"7"}',
            '{"id":2,"n":1.5,"on":"2026-01-03T04:00:00Z","u":{"a":0.5,"b":"x"},"l":[{"y":"z"}]}',
            '{"id":3,"late":true,"on":"2026-01-03T05:00:00Z","u":{"b":"y"},"l":[]}',
        ]
    ):
        project.put(f"{number}.json", text)
        project.cli("run")
    for_both(project, "schema", "--retype", "code=long", "--yes")

    names = ("id", "n", "on", "u", "l", "code", "late")
    assert table.tuples(*names) == project.table("delta").tuples(*names)
    assert [tuple(row.values()) for row in table.in_clickhouse("id, n, code")] == table.tuples(
        "id", "n", "code"
    )
    assert table.tuples("id", where="code == 7") == [(1,)]
    project.cli("verify", "iceberg")


@pytest.mark.parametrize(
    "options",
    [
        'write_mode = "overwrite"',
        'write_mode = "overwrite_partitions"\npartition_by = ["k"]',
        'write_mode = "upsert"\nprimary_key = ["id"]\npartition_by = ["k"]',
        'on_overwrite = "replace"',
        'sql = "select id, upper(k) as k from source where id > 1"',
    ],
)
def test_every_write_mode_agrees_with_delta(project: Project, options: str) -> None:
    table = twins(project, options)
    for name, text in [("a", "1,x\n2,y"), ("b", "3,y\n4,z"), ("a", "2,w\n5,x")]:
        project.put(f"{name}.csv", f"id,k\n{text}\n")
        project.cli("run")
        assert sorted(table.tuples("id", "k")) == project.table("delta").tuples("id", "k")
    project.cli("verify", "iceberg")


def test_a_log_is_captured_into_iceberg(project: Project, postgres: Database) -> None:
    postgres.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, n smallint)",
        "INSERT INTO orders VALUES (1, 1), (2, 2)",
        "CREATE PUBLICATION lakemark FOR ALL TABLES",
    )
    project.capture(postgres, 'table_format = "iceberg"')
    table = IcebergFolder(project.sandbox.home / "lake/orders")
    for change in (
        "SELECT 1",
        "DELETE FROM orders WHERE id = 1",
        "ALTER TABLE orders ALTER n TYPE text",
    ):
        postgres.execute(change)
        project.run()
        assert table.tuples("id", "n") == postgres.execute("SELECT * FROM orders ORDER BY id")
    project.cli("verify")


def test_upkeep_leaves_only_what_the_table_needs(project: Project) -> None:
    table = twins(project)
    for number in range(20):
        project.put(f"{number}.csv", f"id\n{number}\n")
        project.cli("run", "iceberg")
    current = table.table().current_snapshot()
    assert current
    assert len(current.manifests(table.table().io)) < 8
    with table.edited() as theirs:
        theirs.manage_snapshots().create_tag(current.snapshot_id, "audit").commit()

    assert '"audit"' in project.cli("compact", "iceberg").stderr
    assert len(table.table().scan(snapshot_id=current.snapshot_id).to_arrow()) == 20
    with table.edited() as theirs:
        theirs.manage_snapshots().remove_tag("audit").commit()
    project.cli("compact", "iceberg")

    assert len(list((table.path / "data").iterdir())) == 1
    assert len(table.table().snapshots()) <= 2
    assert table.ids() == list(range(20))


def test_what_lakemark_cannot_write_is_refused_by_name(project: Project) -> None:
    table = twins(project)
    project.put("a.csv", "id\n1\n")
    project.cli("run", "iceberg")
    project.put("b.csv", "id\n2\n")
    file = table.path / "metadata/v1.metadata.json"
    sound = json.loads(file.read_text())
    bucket = {"name": "b", "transform": "bucket[4]", "source-id": 5, "field-id": 1000}
    before = sorted(table.path.rglob("*"))

    for words, change in {
        "format version 3": {"format-version": 3},
        "bucket[4]": {
            "partition-specs": [*sound["partition-specs"], {"spec-id": 1, "fields": [bucket]}],
            "default-spec-id": 1,
        },
        "paths are absolute": {"location": "file:///elsewhere"},
    }.items():
        file.write_text(json.dumps(sound | change))
        assert words in project.cli("run", "iceberg", exit_code=1).stderr
        assert sorted(table.path.rglob("*")) == before


def test_a_tag_keeps_a_partition_column_from_being_retyped(project: Project) -> None:
    table = twins(project, 'partition_by = ["day(seen)"]')
    project.put("a.csv", "id,seen\n1,2026-10-17\n")
    project.cli("run", "iceberg")
    current = table.table().current_snapshot()
    assert current
    with table.edited() as theirs:
        theirs.manage_snapshots().create_tag(current.snapshot_id, "audit").commit()

    retype = ["schema", "iceberg", "--retype", "seen=timestamp", "--yes"]
    assert '"audit"' in project.cli(*retype, exit_code=1).stderr
    with table.edited() as theirs:
        theirs.manage_snapshots().remove_tag("audit").commit()
    project.cli(*retype)
    assert table.ids() == [1]
