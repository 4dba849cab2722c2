"""`widen`: columns that grow when a file needs it."""

from contextlib import ExitStack
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import duckdb
import pyarrow
import pytest

from harness.destinations import Receiver
from harness.pipeline import Pipeline
from harness.repair import parquet_of

LARGE = 2**53 + 1
EXACT = "0.12345678901234567891"


@pytest.fixture
def jobs(local: Pipeline) -> Pipeline:
    local.configure("orders", widen=True)
    return local


def put(jobs: Pipeline, number: int, value: object) -> None:
    jobs.source.put(f"{number}.csv", f"id,v\n{number},{value}\n".encode())


def load(jobs: Pipeline, number: int, value: object, exit_code: int = 0) -> Any:
    put(jobs, number, value)
    return jobs.ask("run", "orders", exit_code=exit_code)


@pytest.mark.parametrize("in_one_run", [False, True])
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([100, 99.5], "double"),
        ([LARGE, 99.5], "decimal(38,1)"),
        ([99.5, LARGE], "decimal(38,1)"),
        ([1, 2**64], "decimal(38,0)"),
        ([1, 0.1, EXACT], "decimal(38,20)"),
        ([2**64, 0.5, 0.125], "decimal(38,3)"),
    ],
)
def test_the_new_type_holds_every_value(
    jobs: Pipeline, values: list[object], kind: str, in_one_run: bool
) -> None:
    for number, value in enumerate(values):
        (put if in_one_run else load)(jobs, number, value)
    jobs.ask("run")

    assert jobs.table.types()["v"] == kind
    found = [Decimal(str(row["v"])) for row in jobs.table.records()]
    assert found == [Decimal(str(value)) for value in values]
    protocol = jobs.table.delta().protocol()
    assert (protocol.min_reader_version, protocol.min_writer_version) == (1, 2)
    assert jobs.ask("verify")["ok"]


def test_it_is_foretold_and_reported(jobs: Pipeline, cleanup: ExitStack) -> None:
    receiver = Receiver(cleanup)
    jobs.configure("orders", notify=[receiver.webhook("schema_change")])
    load(jobs, 1, 100)
    put(jobs, 2, 0.5)
    words = "v from long to double"

    assert words in jobs.say("preview", f"{jobs.source.location}/2.csv", "--job", "orders")
    assert jobs.ask("run")["widened"] == [words]
    assert words in jobs.say("schema", "orders")
    [message] = receiver.messages("schema_change")
    assert message["details"] == [f"widened {words}"]


def test_a_date_becomes_its_midnight_even_in_the_quarantine(jobs: Pipeline) -> None:
    rule = {"check": "id > 1", "action": "quarantine"}
    jobs.configure("orders", time_zone="Asia/Tokyo", expect={"r": rule}, partition_by=["day(v)"])
    for number, value in enumerate(["2026-10-17", "2026-10-17", "2026-10-17 09:00"], 1):
        load(jobs, number, value)
    jobs.configure("orders", expect={"r": rule | {"check": "id > 0"}})
    jobs.ask("quarantine", "orders", "--replay")

    midnight = datetime(2026, 10, 16, 15, tzinfo=UTC)
    assert jobs.table.values("v") == [midnight, midnight, datetime(2026, 10, 17, tzinfo=UTC)]
    assert {str(day) for day in jobs.table.values("v_day")} == {"2026-10-17"}


def test_a_day_without_a_midnight_starts_an_hour_later(jobs: Pipeline) -> None:
    jobs.configure("orders", time_zone="America/Santiago")
    load(jobs, 1, "2024-09-08")
    load(jobs, 2, "2024-10-01 10:00")

    assert jobs.table.values("v")[0] == datetime(2024, 9, 8, 4, tzinfo=UTC)


def test_nested_fields_and_typed_files_widen(jobs: Pipeline) -> None:
    for number, (price, kind) in enumerate([(1, pyarrow.int8()), (2**40, pyarrow.int64())]):
        items = pyarrow.array([[{"price": price}]], pyarrow.list_(pyarrow.struct({"price": kind})))
        jobs.source.put(f"{number}.parquet", parquet_of(id=[number], items=items))
        jobs.ask("run")
    jobs.source.put("2.json", b'{"id": 2, "items": [{"price": 0.5}, null]}')

    assert jobs.ask("run")["widened"] == ["items[].price from long to double"]
    assert [row["items"][0]["price"] for row in jobs.table.records()] == [1, 2**40, 0.5]


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({}, 1, "n/a"),
        ({}, LARGE, "1e300"),
        ({"columns": {"v": "long"}}, 1, 0.5),
        ({"partition_by": ["v"]}, 1, 0.5),
        ({"write_mode": "upsert", "primary_key": ["v"]}, 1, 0.5),
        ({"write_mode": "upsert", "primary_key": ["id"], "order_by": "v"}, 1, 0.5),
        ({"widen": False}, 1, 0.5),
    ],
)
def test_what_may_not_widen_holds_its_file(
    jobs: Pipeline, options: dict[str, Any], first: int, second: object
) -> None:
    jobs.configure("orders", **options)
    load(jobs, 1, first)

    assert "widened" not in load(jobs, 2, second, exit_code=1)
    assert jobs.table.values("v") == [first]
    assert jobs.table.types()["v"] == "long"


def test_a_plain_folder_has_one_type_in_every_file(jobs: Pipeline) -> None:
    jobs.configure("orders", table_format="parquet")
    for number, value in enumerate([1, 2, 0.5]):
        load(jobs, number, value)

    found = duckdb.read_parquet(f"{jobs.table.location}/**/*.parquet").select("v").order("v")
    assert found.fetchall() == [(0.5,), (1,), (2,)]


def test_a_value_late_in_a_large_file_and_racing_workers(jobs: Pipeline) -> None:
    jobs.configure("orders", max_concurrent_runs=3)
    load(jobs, 0, 1)
    rows = "".join(f"{number},1\n" for number in range(10, 800_000))
    jobs.source.put("large.csv", f"id,v\n{rows}1,0.25\n".encode())
    put(jobs, 2, 0.5)

    for process in [jobs.start("run") for _ in range(3)]:
        process.expect(0)

    values = jobs.table.values("v")
    assert (len(values), values[:3]) == (799_993, [0.25, 0.5, 1])


def test_a_query_and_a_follower_widen_too(jobs: Pipeline) -> None:
    jobs.configure("orders", sql="select id, v * 2 as v from source")
    clean = jobs.add("clean", source="table:orders", on_upstream_removal="follow", widen=True)
    for number, value in enumerate([1, 0.25]):
        load(jobs, number, value)
        jobs.ask("run", "clean")

    assert clean.tuples("id", "v") == jobs.table.tuples("id", "v") == [(0, 2), (1, 0.5)]


@pytest.mark.parametrize("widen", [False, True])
def test_a_double_is_not_rounded_to_a_float(jobs: Pipeline, widen: bool) -> None:
    jobs.configure("orders", widen=widen, max_rescued=1.0)
    single, double = pyarrow.float32(), pyarrow.float64()
    for number, (kind, values) in enumerate([(single, [1.5]), (double, [0.1, 0.25])]):
        pair = pyarrow.struct({"kept": single, "v": kind})
        columns = {
            "v": pyarrow.array(values, kind),
            "pair": pyarrow.array([{"kept": 0.1, "v": it} for it in values], pair),
        }
        jobs.source.put(f"{number}.parquet", parquet_of(**columns))
        jobs.ask("run")

    rows = jobs.table.rows()
    expected = {1.5, 0.25, 0.1 if widen else None}
    assert {row["v"] for row in rows} == {row["pair"]["v"] for row in rows} == expected
    assert {row["pair"]["kept"] for row in rows} == {pyarrow.scalar(0.1, single).as_py()}
    rescued = [row["_rescued"] for row in rows if row["_rescued"]]
    assert rescued == ([] if widen else ['{"v":"0.1","pair.v":"0.1"}'])
