"""What AWS DMS writes to S3, in any order of arrival."""

import io
import os
import random
import time
from typing import Any

import pyarrow
import pyarrow.parquet
import pytest

from harness import events
from harness.job import NAME, Job
from harness.project import FOLDERS, Project
from harness.table import Table

# The operation, which a full load lacks, the id and the state.
Change = tuple[str | None, int, str | None]


def history(seed: int) -> tuple[dict[str, list[Change]], list[tuple[int, str]]]:
    """Files in the source's order, and the rows that they leave."""
    chance, rows = random.Random(seed), dict.fromkeys(range(10), "loaded")
    files: dict[str, list[Change]] = {
        f"LOAD0000000{part + 1}": [(None, n, rows[n]) for n in range(part, 10, 2)]
        for part in range(2)
    }
    for number in range(10):
        changes = files[f"2026/10/{10 + number}/202610{10 + number}-091500123"] = []
        for step in range(chance.randint(1, 12)):
            n = chance.randrange(16)
            if n in rows and chance.random() < 0.5:
                del rows[n]
                changes.append(("D", n, None))
            else:
                changes.append(("U" if n in rows else "I", n, f'v{number},"{step}"'))
                rows[n] = f'v{number},"{step}"'
    return files, sorted(rows.items())


def encode(changes: list[Change], extension: str) -> bytes:
    if extension == "csv":
        lines = (
            (f"{op}," if op else "")
            + f"{n},"
            + ('"' + state.replace('"', '""') + '"' if state else "")
            for op, n, state in changes
        )
        return "".join(f"{line}\n" for line in lines).encode()
    schema = pyarrow.schema({"Op": "string", "id": "int32", "state": "string"})
    table = pyarrow.table(list(map(list, zip(*changes, strict=True))), schema=schema)
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table if changes[0][0] else table.drop_columns("Op"), buffer)
    return buffer.getvalue()


def current_table(job: Job, **options: Any) -> None:
    compaction = {
        "compaction.min_files": 2,
        "compaction.min_age": "0s",
        "compaction.retention": "0s",
    }
    job.configure(
        **{"preset": "dms", "write_mode": "upsert", "primary_key": ["id"]} | compaction | options
    )


def states(job: Job) -> list[tuple[int, str]]:
    return sorted((row["id"], row["state"]) for row in job.table.rows())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_a_shuffled_history_ends_as_if_applied_in_order(
    folder_job: Job, extension: str, seed: int
) -> None:
    job, (files, expected), chance = folder_job, history(seed), random.Random(seed)
    current_table(job, column_names=["id", "state"] if extension == "csv" else [])

    for count, name in enumerate(chance.sample(list(files), len(files)), 1):
        job.source.put(f"{name}.{extension}", encode(files[name], extension))
        if chance.random() < 0.7:
            job.run()
        if count % 4 == 0:
            job.sandbox.lakemark("compact", NAME).expect(0)
    job.run()

    assert states(job) == expected
    job.sandbox.lakemark("verify", NAME).expect(0)


def test_events_that_come_backwards_and_twice(aws_job: Job) -> None:
    job, (files, expected) = aws_job, history(2)
    current_table(job, column_names=["id", "state"])
    for name, changes in files.items():
        job.source.put(f"{name}.csv", encode(changes, "csv"))
    ingest = job.function("ingest")

    for name in [*reversed(files), *list(files)[:3]]:
        ingest.invoke(events.s3(job.url(f"{name}.csv")))

    assert states(job) == expected


def test_a_late_change_does_not_undo_a_delete_after_compaction(folder_job: Job) -> None:
    job = folder_job
    current_table(job, column_names=["id", "state"])
    for second, lines in [(1, b"I,1,a\n"), (2, b"I,2,a\n"), (5, b"D,1,\nI,3,a\n"), (6, b"I,4,a\n")]:
        job.source.put(f"20261017-09150{second}000.csv", lines)
        job.run()
    for _ in range(2):
        job.sandbox.lakemark("compact", NAME).expect(0)
    assert len(job.table.data_files()) == 1

    job.source.put("20261017-091503000.csv", b"U,1,late\n")
    job.source.put("LOAD00000001.csv", b"1,loaded\n")
    job.run()

    assert job.table.ids() == [2, 3, 4]


@pytest.mark.parametrize(
    ("options", "load", "changes"),
    [
        ({}, b"id,state\n1,a\n2,a\n", b"Op,id,state\nU,1,b\nD,2,\n"),
        (
            {"column_names": ["id", "state"], "op_in_full_load": True},
            b"I,1,a\nI,2,a\n",
            b"U,1,b\nD,2,\n",
        ),
    ],
    ids=["AddColumnName", "IncludeOpForFullLoad"],
)
def test_endpoint_settings(
    folder_job: Job, options: dict[str, Any], load: bytes, changes: bytes
) -> None:
    current_table(folder_job, **options)
    folder_job.source.put("LOAD00000001.csv", load)
    folder_job.source.put("20261017-091500123.csv", changes)

    folder_job.run()

    assert states(folder_job) == [(1, "b")]


def test_the_change_log_sorts_into_the_sources_order(folder_job: Job) -> None:
    job, (files, _) = folder_job, history(3)
    job.configure(preset="dms")
    for names in (list(files)[6:], list(files)[:6]):
        for name in names:
            job.source.put(f"{name}.parquet", encode(files[name], "parquet"))
        job.run()

    rows = sorted(job.table.rows(), key=lambda row: row["_sequence"])

    logged = [(row["Op"], row["id"], row["state"]) for row in rows]
    assert logged == [change for changes in files.values() for change in changes]


def test_a_file_of_deletes_may_come_first(folder_job: Job) -> None:
    current_table(folder_job, column_names=["id", "state"])
    for name, lines in [("20261017-091500123", b"D,1,\n"), ("LOAD00000001", b"1,a\n2,a\n")]:
        folder_job.source.put(f"{name}.csv", lines)
        folder_job.run()

    assert states(folder_job) == [(2, "a")]


def test_a_headerless_file_with_an_added_column_is_held(folder_job: Job) -> None:
    current_table(folder_job, column_names=["id", "state"])
    folder_job.source.put("20261017-091500123.csv", b"I,1,a,more\n")

    assert folder_job.run(exit_code=1).files["failed"] == 1


def test_a_second_job_keeps_the_current_table_from_the_change_log(folder_job: Job) -> None:
    job, home = folder_job, folder_job.sandbox.home
    job.configure(preset="dms", column_names=["id", "state"])
    with (home / "lakemark.toml").open("a") as config:
        config.write(
            f'[jobs.current]\nsource = "table:{NAME}"\ntarget = "current"\nwrite_mode = "upsert"\n'
            'primary_key = ["id"]\norder_by = "_sequence"\n'
        )

    for name, lines in [("20261017-091500123", b"U,1,new\n"), ("LOAD00000001", b"1,old\n")]:
        job.source.put(f"{name}.csv", lines)
        job.run()
        job.sandbox.lakemark("run", "current").expect(0)

    assert Table(str(home / "current")).values("state") == ["new"]


def write_at(project: Project, seconds_ago: int, name: str, text: str) -> None:
    project.put(name, text)
    os.utime(project.source.path / name, (time.time() - seconds_ago,) * 2)


@pytest.fixture
def task(project: Project) -> Project:
    """A DMS task's output for two tables, of which `orders` has a full load in three files."""
    options = """
        preset = "dms"
        write_mode = "upsert"
        header = true
        primary_key = ["id"]
        overrides.stock.primary_key = ["sku"]
    """
    project.configure(FOLDERS.replace("in/{table}", "in/{schema}/{table}") + options)
    for name, text in {
        "sales/orders/LOAD00000001.csv": "id,state\n1,old\n2,old\n",
        "sales/orders/LOAD00000002.csv": "id,state\n3,old\n",
        "sales/orders/LOAD00000003.csv": "id,state\n4,old\n",
        "sales/orders/20261017-090000000.csv": "Op,id,state\nU,1,changed\nD,2,\nI,5,new\n",
        "sales/stock/LOAD00000001.csv": "sku,n\na,1\n",
        "sales/awsdms_status/LOAD00000001.csv": "task\nt\n",
    }.items():
        write_at(project, 900, name, text)
    project.run()
    assert project.tables() == ["orders", "stock"]
    return project


def test_a_reload_replaces_all_that_came_before_it(task: Project) -> None:
    orders = task.table("orders")
    write_at(task, 800, "sales/orders/20261017-100000000.csv", "Op,id,state\nI,6,outdated\n")
    write_at(task, 500, "sales/orders/20261017-120000000.csv", "Op,id,state\nU,3,latest\n")
    task.cli("run", "shop.orders", "--prefix", "20261017-12")
    version = orders.version()
    # Its first file has the same bytes as before, and it has no third.
    write_at(task, 700, "sales/orders/LOAD00000001.csv", "id,state\n1,old\n2,old\n")
    write_at(task, 600, "sales/orders/LOAD00000002.csv", "id,state\n3,again\n7,again\n")

    assert any("loaded the table again" in warning for warning in task.run()["warnings"])

    expected = [(1, "old"), (2, "old"), (3, "latest"), (7, "again")]
    assert orders.tuples("id", "state") == expected
    assert orders.version() == version + 1
    task.cli("verify", "shop")

    # The same reload goes on.
    write_at(task, 550, "sales/orders/LOAD00000003.csv", "id,state\n4,old\n")
    task.run()
    assert orders.ids() == [1, 2, 3, 4, 7]
    task.cli("reset", "shop.orders", "--force", "--yes")
    task.run()
    assert orders.tuples("id", "state") == sorted([*expected, (4, "old")])

    write_at(task, 100, "sales/orders/LOAD00000001.csv", "id,state\n8,third\n")
    task.run()
    assert orders.ids() == [8]


def test_a_full_load_that_is_only_copied_again_is_no_reload(task: Project) -> None:
    before = task.table("orders").tuples("id", "state")
    write_at(task, 100, "sales/orders/LOAD00000001.csv", "id,state\n1,old\n2,old\n")

    task.run()

    assert task.table("orders").tuples("id", "state") == before
